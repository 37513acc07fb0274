//! Finding control members and staying linked to each, whatever its address is today.

mod dial;
mod directory;
mod mdns;
pub mod probe;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fabric_config::Discovery;
use fabric_schemas::backoff::Backoff;
use fabric_schemas::{Digest, Name, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsConnector;
use tonic::transport::Channel;

pub use self::dial::{DialError, dial};
use self::directory::Directory;
pub use self::directory::{MAX_ADDRESSES, Source};
pub use self::mdns::Responder;
use crate::tls;
use crate::{FacilityClock, LinkError};
use fabric_trust::{Identity, JoinToken};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const FIRST_WARNING: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// Dials every address that it hears of, and keeps one connection for each member's name.
pub struct Finder {
    connector: TlsConnector,
    directory: watch::Sender<Directory>,
    /// The members that some address has reached. Their other addresses stand by.
    reached: watch::Sender<BTreeSet<Name>>,
    /// A member's own addresses come back to it by mDNS and from other members.
    own_name: Option<Name>,
    responder: Option<Responder>,
    last_failure: Mutex<Option<String>>,
}

/// A connection to a member that has proved its name.
pub struct Found {
    pub name: Name,
    /// The date of its issuing key.
    pub generation: Timestamp,
    pub address: String,
    pub channel: Channel,
}

impl Finder {
    pub fn for_joiner(token: &JoinToken, discovery: &Discovery) -> Result<Self, LinkError> {
        let connector = tls::connector(token.ca, None, FacilityClock::new(token.issued_at))?;
        Self::new(connector, token.ca, discovery, &token.seeds)
    }

    pub fn for_holder(
        identity: &Identity,
        clock: FacilityClock,
        discovery: &Discovery,
    ) -> Result<Self, LinkError> {
        let ca = identity.ca().fingerprint();
        let connector = tls::connector(ca, Some(identity), clock)?;
        Self::new(connector, ca, discovery, identity.seeds())
    }

    fn new(
        connector: TlsConnector,
        ca: Digest,
        discovery: &Discovery,
        token_seeds: &[String],
    ) -> Result<Self, LinkError> {
        let mut directory = Directory::default();
        directory.set(Source::Configuration, discovery.seeds.clone());
        directory.set(Source::Token, token_seeds.to_vec());
        Ok(Self {
            connector,
            directory: watch::Sender::new(directory),
            reached: watch::Sender::default(),
            own_name: None,
            responder: Responder::start(discovery.mdns, ca)?,
            last_failure: Mutex::default(),
        })
    }

    /// Makes this a member's finder: it announces the member, and never links to it.
    pub fn announce(&mut self, member: &Identity, listen: SocketAddr) -> Result<(), LinkError> {
        self.own_name = Some(member.name().clone());
        match &self.responder {
            Some(responder) => responder.announce(member, listen),
            None => Ok(()),
        }
    }

    /// Replaces the addresses that `source` gave before.
    pub fn learn(&self, source: Source, addresses: Vec<String>) {
        let set = |directory: &mut Directory| directory.set(source, addresses);
        self.directory.send_if_modified(set);
    }

    pub fn addresses(&self) -> BTreeSet<String> {
        self.directory.borrow().addresses()
    }

    /// Cuts short the pause of every address that is waiting to be dialled again.
    pub fn redial_now(&self) {
        self.directory.send_modify(|_| ());
    }

    /// A second connection to the same member.
    pub async fn dial_again(&self, found: &Found) -> Result<Channel, String> {
        let again = dial(&self.connector, &found.address).await?;
        if (&again.name, again.generation) != (&found.name, found.generation) {
            return Err(format!("{} and {} share it", found.name, again.name));
        }
        Ok(again.channel)
    }

    /// Runs `link` for each member, again and again. `link` ends with the reason why it did.
    pub async fn keep_linked<F>(self: &Arc<Self>, link: impl Fn(Found) -> F + Send + Sync + 'static)
    where
        F: Future<Output = String> + Send + 'static,
    {
        let browse = async {
            if let Some(responder) = &self.responder {
                let heard = |instance, addresses| self.learn(Source::Mdns(instance), addresses);
                responder.browse(heard).await;
            }
        };
        tokio::join!(
            browse,
            self.warn_while_unlinked(),
            self.dial_all(Arc::new(link))
        );
    }

    async fn dial_all<F>(self: &Arc<Self>, link: Arc<impl Fn(Found) -> F + Send + Sync + 'static>)
    where
        F: Future<Output = String> + Send + 'static,
    {
        let mut directory = self.directory.subscribe();
        let mut tasks = JoinSet::new();
        let mut dialling = HashMap::new();
        loop {
            let addresses = directory.borrow_and_update().addresses();
            for address in addresses {
                dialling.entry(address.clone()).or_insert_with(|| {
                    let (finder, link) = (self.clone(), link.clone());
                    let task = async move { finder.keep_dialling(&address, &*link).await };
                    tasks.spawn(task).id()
                });
            }
            tokio::select! {
                _ = directory.changed() => {}
                Some(ended) = tasks.join_next_with_id() => {
                    let ended = ended.map_or_else(|error| error.id(), |(id, ())| id);
                    dialling.retain(|_, task| *task != ended);
                }
            }
        }
    }

    /// Dials one address for as long as it is listed. A link that is open stays open after that.
    async fn keep_dialling<F: Future<Output = String>>(
        &self,
        address: &str,
        link: &impl Fn(Found) -> F,
    ) {
        let mut directory = self.directory.subscribe();
        let mut backoff = Backoff::random(FIRST_PAUSE, LONGEST_PAUSE);
        let mut last_reason = String::new();
        while directory.borrow_and_update().lists(address) {
            let began = Instant::now();
            match dial(&self.connector, address).await {
                Err(error) => {
                    let reason = error.to_string();
                    match matches!(error, DialError::OtherVersion) && reason != last_reason {
                        true => tracing::warn!(address, reason, "cannot link to a member"),
                        false => tracing::debug!(address, reason, "no control member here"),
                    }
                    *self.last_failure.lock() = Some(format!("{address}: {reason}"));
                    last_reason = reason;
                }
                Ok(found) => match self.claim(&found.name) {
                    Some(claim) => {
                        let reason = link(found).await;
                        let lasted = began.elapsed() > LONGEST_PAUSE;
                        if lasted || reason != last_reason {
                            tracing::warn!(member = %claim.name, address, reason, "link ended");
                        }
                        if lasted {
                            backoff.reset();
                        }
                        last_reason = reason;
                    }
                    None => self.stand_by(found).await,
                },
            }
            tokio::select! {
                () = sleep_until(began + backoff.next_delay()) => {}
                _ = directory.changed() => {}
            }
        }
    }

    fn claim(&self, name: &Name) -> Option<Claim<'_>> {
        let claimed = self.own_name.as_ref() != Some(name)
            && self
                .reached
                .send_if_modified(|all| all.insert(name.clone()));
        claimed.then(|| Claim {
            reached: &self.reached,
            name: name.clone(),
        })
    }

    /// For a member that is linked through another address. Hangs up, and waits until that link
    /// ends or this address is no longer listed.
    async fn stand_by(&self, found: Found) {
        let Found { name, address, .. } = { found };
        let is_own = self.own_name.as_ref() == Some(&name);
        let (mut reached, mut directory) = (self.reached.subscribe(), self.directory.subscribe());
        tokio::select! {
            _ = reached.wait_for(|reached| !is_own && !reached.contains(&name)) => {}
            _ = directory.wait_for(|directory| !directory.lists(&address)) => {}
        }
    }

    /// Logs advice while no member answers. A member logs none, since it may be the only one.
    async fn warn_while_unlinked(&self) {
        if self.own_name.is_some() {
            return;
        }
        sleep(FIRST_WARNING).await;
        loop {
            if self.reached.borrow().is_empty() {
                let last_attempt = self.last_failure.lock().take();
                tracing::warn!(
                    last_attempt,
                    "waiting for a control member; if multicast does not reach one, set `seeds` \
                     under [discovery] to the members' link addresses (host:port)"
                );
            }
            sleep(WARNING_INTERVAL).await;
        }
    }
}

/// Held by the one address through which a member is linked, so that it gets no second link.
struct Claim<'a> {
    reached: &'a watch::Sender<BTreeSet<Name>>,
    name: Name,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.reached.send_if_modified(|all| all.remove(&self.name));
    }
}
