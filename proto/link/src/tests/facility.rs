//! Starts scripted members and benches, and waits for what they do.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fabric_proto::Role;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CommandId, Name, SessionId, StopId, Timestamp};
use fabric_trust::{Authority, Identity, JoinToken};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::scripted::{ScriptedBench, ScriptedMember};
use crate::*;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const YEAR: Duration = Duration::from_secs(365 * 86_400);

pub fn far_deadline() -> Instant {
    Instant::now() + PATIENCE
}

pub async fn until<T: Clone>(mut watched: watch::Receiver<T>, holds: impl Fn(&T) -> bool) -> T {
    let waited = timeout(PATIENCE, watched.wait_for(holds)).await;
    waited.expect("the condition never held").unwrap().clone()
}

pub async fn until_linked(linked: watch::Receiver<BTreeSet<Name>>, names: &[&str]) {
    until(linked, |all| all.iter().eq(names.iter())).await;
}

pub fn seeds(addresses: &[&str]) -> Discovery {
    Discovery {
        mdns: Mdns::Off,
        seeds: addresses.iter().map(|&seed| seed.to_owned()).collect(),
    }
}

pub fn multicast() -> Discovery {
    Discovery {
        mdns: Mdns::Loopback,
        seeds: Vec::new(),
    }
}

pub fn stop_order() -> StopOrder {
    StopOrder {
        id: StopId::generate(),
        command_id: CommandId::generate(),
        principal: Principal::new("operator:local", PrincipalKind::Operator),
        session_id: SessionId::transient(),
        labels: Default::default(),
        reason: "smoke".to_owned(),
        ordered_at: Timestamp::now(),
        only: None,
    }
}

pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

pub struct Facility {
    pub authority: Authority,
    pub clock: FacilityClock,
}

/// Runs until it is dropped.
pub struct Member {
    pub address: String,
    pub script: Arc<ScriptedMember>,
    pub peers: Peers,
    _running: DropGuard,
}

/// Runs until it is dropped.
pub struct Bench {
    pub script: Arc<ScriptedBench>,
    pub uplink: Uplink,
    pub clock: FacilityClock,
    _running: DropGuard,
}

impl Facility {
    pub fn new() -> Self {
        Self::founded(Timestamp::now())
    }

    pub fn founded(now: Timestamp) -> Self {
        let clock = FacilityClock::new(now);
        clock.observe(now);
        let authority = Authority::create(&Name::literal("lab"), now).unwrap();
        Self { authority, clock }
    }

    pub fn enrol(&self, role: Role, name: &'static str) -> Identity {
        let (name, now) = (Name::literal(name), self.clock.read());
        self.authority.enrol(role, &name, now).unwrap()
    }

    pub async fn member(&self, name: &'static str, discovery: Discovery) -> Member {
        let identity = self.enrol(Role::Control, name);
        self.serve(identity, discovery, None).await
    }

    pub async fn serve(
        &self,
        identity: Identity,
        discovery: Discovery,
        advertise: Option<String>,
    ) -> Member {
        let (listener, address) = listen().await;
        let (local, cancel) = (listener.local_addr().unwrap(), CancellationToken::new());
        let (authority, clock) = (self.authority.clone(), self.clock.clone());
        let script = ScriptedMember::new(authority, clock.clone());
        let peers = Peers::start(identity, clock, discovery, local, advertise, cancel.clone());
        let peers = peers.unwrap();
        tokio::spawn(serve_member(listener, peers.clone(), script.clone()));
        Member {
            address,
            script,
            peers,
            _running: cancel.drop_guard(),
        }
    }

    pub fn bench(&self, name: &'static str, discovery: Discovery) -> Bench {
        Bench::start(self.enrol(Role::Bench, name), discovery)
    }
}

impl Member {
    pub fn seed(&self) -> Discovery {
        seeds(&[&self.address])
    }

    pub fn token(&self, role: Role, name: &'static str) -> JoinToken {
        let (name, now) = (Name::literal(name), self.script.clock.now());
        let token = JoinToken::new(
            &self.script.authority,
            role,
            name,
            now,
            self.peers.addresses(),
        );
        self.script.secrets.send_modify(|secrets| {
            secrets.insert(token.secret_digest(), None);
        });
        token
    }

    /// The link of the `n`th hello, counting from 0.
    pub async fn link(&self, n: usize) -> BenchLink {
        until(self.script.links.subscribe(), |links| links.len() > n).await[n].clone()
    }
}

impl Bench {
    pub fn start(identity: Identity, discovery: Discovery) -> Self {
        Self::scripted(ScriptedBench::of(&identity), identity, discovery)
    }

    pub fn scripted(script: ScriptedBench, identity: Identity, discovery: Discovery) -> Self {
        let (script, cancel) = (Arc::new(script), CancellationToken::new());
        let clock = FacilityClock::new(identity.issued());
        let uplink = Uplink::start(
            identity,
            clock.clone(),
            discovery,
            script.clone(),
            cancel.clone(),
        );
        Self {
            script,
            uplink: uplink.unwrap(),
            clock,
            _running: cancel.drop_guard(),
        }
    }
}

/// Everything that this crate logs in this process. Each test looks for words of its own.
pub struct Log;

static LOGGED: Mutex<Option<watch::Sender<String>>> = Mutex::new(None);

impl Log {
    pub fn capture() -> watch::Receiver<String> {
        let mut logged = LOGGED.lock();
        let logged = logged.get_or_insert_with(|| {
            let format = tracing_subscriber::fmt().with_ansi(false);
            format.with_writer(|| Log).init();
            watch::Sender::default()
        });
        logged.subscribe()
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(logged) = &*LOGGED.lock() {
            logged.send_modify(|text| text.push_str(&String::from_utf8_lossy(bytes)));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
