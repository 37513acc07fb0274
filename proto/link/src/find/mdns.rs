//! Members announce themselves by multicast DNS, under their CA's fingerprint.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use fabric_config::Mdns;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::{Digest, Name};
use fabric_trust::Identity;
use mdns_sd::{IfKind, Receiver, ResolvedService, ServiceDaemon, ServiceEvent, ServiceInfo};
use tokio::time::timeout;

use super::directory::{MAX_ANNOUNCED_ADDRESSES, MAX_ANNOUNCEMENTS};
use crate::LinkError;

const SERVICE: &str = "_labfabric._tcp.local.";
/// The daemon's pauses between queries double up to an hour. That is too long to wait after a lost
/// answer, so browsing starts afresh this often.
const ASK_AGAIN_EVERY: Duration = Duration::from_secs(30);
/// Long enough for three questions: at once, after 1 s and after 3 s.
const ASK_FOR_ADDRESSES_MS: u64 = 4000;

pub struct Responder {
    daemon: ServiceDaemon,
    events: Receiver<ServiceEvent>,
    ca: String,
}

impl From<mdns_sd::Error> for LinkError {
    fn from(error: mdns_sd::Error) -> Self {
        Self::Mdns(error.to_string())
    }
}

impl Responder {
    pub fn start(mdns: Mdns, ca: Digest) -> Result<Option<Self>, LinkError> {
        Self::open(mdns, ca.to_string())
    }

    fn open(mdns: Mdns, ca: String) -> Result<Option<Self>, LinkError> {
        if mdns == Mdns::Off {
            return Ok(None);
        }
        let daemon = ServiceDaemon::new()?;
        if mdns == Mdns::Loopback {
            daemon.disable_interface(IfKind::All)?;
            daemon.enable_interface(IfKind::LoopbackV4)?;
        }
        let events = daemon.browse(SERVICE)?;
        Ok(Some(Self { daemon, events, ca }))
    }

    pub fn announce(&self, member: &Identity, listen: SocketAddr) -> Result<(), LinkError> {
        // A fresh name for each run meets no stale record, and needs no probing for conflicts.
        let instance = format!("labfabric-{:016x}", u64::from_ne_bytes(random_bytes()));
        let host = format!("{instance}.local.");
        let text = [
            ("ca", self.ca.as_str()),
            ("facility", member.facility().as_str()),
            ("member", member.name().as_str()),
        ];
        let (ip, port) = (listen.ip(), listen.port());
        let mut service = if ip.is_unspecified() {
            ServiceInfo::new(SERVICE, &instance, &host, (), port, &text[..])?.enable_addr_auto()
        } else {
            ServiceInfo::new(SERVICE, &instance, &host, ip, port, &text[..])?
        };
        service.set_requires_probe(false);
        Ok(self.daemon.register(service)?)
    }

    /// Reports each instance of this facility with its addresses, or with none when it has gone.
    pub async fn browse(&self, heard: impl Fn(String, Vec<String>)) {
        let mut events = self.events.clone();
        while timeout(ASK_AGAIN_EVERY, self.report(&events, &heard))
            .await
            .is_err()
            && let Ok(anew) = self.daemon.browse(SERVICE)
        {
            events = anew;
        }
    }

    async fn report(&self, events: &Receiver<ServiceEvent>, heard: &impl Fn(String, Vec<String>)) {
        while let Ok(event) = events.recv_async().await {
            match event {
                ServiceEvent::ServiceResolved(service)
                    if service.get_property_val_str("ca") == Some(&self.ca) =>
                {
                    self.ask_for_ipv4(&service);
                    heard(service.fullname.clone(), addresses(&service));
                }
                ServiceEvent::ServiceRemoved(_, instance) => heard(instance, Vec::new()),
                _ => {}
            }
        }
    }

    /// An answer over IPv6 holds only IPv6 addresses, and a member does not repeat an answer that
    /// the asker has. So its IPv4 addresses are asked for by host name, which resolves it again.
    fn ask_for_ipv4(&self, service: &ResolvedService) {
        if service.get_addresses_v4().is_empty()
            && let Ok(answers) =
                (self.daemon).resolve_hostname(&service.host, Some(ASK_FOR_ADDRESSES_MS))
        {
            // The daemon asks only while somebody listens.
            tokio::spawn(async move { while answers.recv_async().await.is_ok() {} });
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        // It fails only if the daemon has ended already.
        self.daemon.shutdown().ok();
    }
}

/// What members announce within `patience`: those under `ca`, or without one, all.
pub async fn listen_for_members(
    mdns: Mdns,
    ca: Option<Digest>,
    patience: Duration,
) -> Result<BTreeMap<Name, Vec<String>>, LinkError> {
    let (ca, mut heard) = (ca.map(|ca| ca.to_string()), BTreeMap::<_, Vec<_>>::new());
    let Some(responder) = Responder::open(mdns, ca.clone().unwrap_or_default())? else {
        return Ok(heard);
    };
    let listen = async {
        while let Ok(event) = responder.events.recv_async().await {
            if let ServiceEvent::ServiceResolved(service) = event
                && (ca.is_none() || service.get_property_val_str("ca") == ca.as_deref())
                && let Some(Ok(name)) = service.get_property_val_str("member").map(str::parse)
                && heard.len() < MAX_ANNOUNCEMENTS
            {
                responder.ask_for_ipv4(&service);
                let known = heard.entry(name).or_default();
                known.extend(addresses(&service));
                known.sort();
                known.dedup();
                known.truncate(MAX_ANNOUNCED_ADDRESSES);
            }
        }
    };
    timeout(patience, listen).await.ok();
    Ok(heard)
}

/// IPv4 first. A link-local IPv6 address cannot be dialled without its interface.
fn addresses(service: &ResolvedService) -> Vec<String> {
    let all = service.get_addresses().iter().map(|ip| ip.to_ip_addr());
    let mut ips: Vec<IpAddr> = all
        .filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect();
    ips.sort();
    let with_port = |ip| SocketAddr::new(ip, service.port).to_string();
    ips.into_iter().map(with_port).collect()
}
