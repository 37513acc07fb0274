//! This member's part in raft: getting writes agreed, and knowing how fresh its own copy is.

mod api_urls;
pub mod compaction;
mod condition;
mod heads;
mod leadership;
mod lease;
mod lookup;
mod membership;
mod raft_network;
mod raft_server;
mod time;
mod versions;
mod writes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::heads::HeadComparison;
use fabric_control_core::state::{NodeId, PublicKey, State};
use fabric_link::{FacilityClock, Peers};
use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::backoff::Backoff;
use fabric_schemas::{Code, EndpointId, MhsError, Name};
use fabric_trust::Identity;
use openraft::async_runtime::WatchReceiver;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, timeout_at};

pub use self::lease::AUTHORITY_LEASE;
use self::raft_network::Network;
use self::raft_server::{Raft, RaftServer};
use self::time::Timekeeping;
use crate::ControlError;
use crate::peer::Condition;
use crate::raft::{self, Metrics};
use crate::store::{
    FileStore, Health, LogStore, MachineStore, Recent, Record, Store, StoreError, View, blocking,
};

/// How long a request waits to catch up with the leader. It outlasts an election.
pub const CATCH_UP_WITHIN: Duration = Duration::from_secs(5);

/// The pauses before something that failed for want of a leader is tried again. A hand-over takes
/// milliseconds, and an election about two seconds.
fn backoff() -> Backoff {
    Backoff::random(Duration::from_millis(20), Duration::from_millis(200))
}

pub struct Cluster {
    pub id: NodeId,
    pub name: Name,
    pub endpoint_id: EndpointId,
    pub raft: Raft,
    pub raft_server: RaftServer,
    pub peers: Peers,
    time: Timekeeping,
    pub record: Record,
    pub recent: Arc<Recent>,
    pub health: Health,
    file_store: FileStore,
    log: LogStore,
    machine: MachineStore,
    views: watch::Receiver<View>,
    /// When the latest successful catch-up began.
    caught_up: watch::Sender<Option<Instant>>,
    catch_up_wanted: Notify,
    write_slots: Semaphore,
    heads: RwLock<HeadComparison>,
    /// What each other member answered when it was last asked.
    conditions: RwLock<BTreeMap<Name, Condition>>,
    has_resigned: Mutex<bool>,
    /// What the tasks that keep its history and its API's certificate have found.
    noted_alarms: Mutex<BTreeMap<AlarmKind, Alarm>>,
}

impl Cluster {
    pub async fn start(
        identity: &Identity,
        store: Store,
        peers: Peers,
        clock: FacilityClock,
    ) -> Result<Self, ControlError> {
        let id = PublicKey::from(&identity.signing_key().verifying_key()).node_id();
        let views = store.machine.views();
        let record = store.machine.record();
        let recent = store.machine.recent();
        let network = Network {
            peers: peers.clone(),
            record: record.clone(),
        };
        let config = Arc::new(raft::config());
        let Store {
            log,
            machine,
            file_store,
            health,
        } = store;
        let outvoted_at = log
            .outvoted_at()
            .map_err(|error| ControlError::Raft(error.to_string()))?;
        let raft = Raft::new(id, config, network, log.clone(), machine.clone()).await;
        let raft = raft.map_err(|error| ControlError::Raft(error.to_string()))?;
        Ok(Self {
            id,
            name: identity.name().clone(),
            endpoint_id: identity.endpoint_id(),
            raft_server: RaftServer::new(raft.clone(), machine.clone()),
            raft,
            peers,
            time: Timekeeping::new(clock),
            record,
            recent,
            health,
            file_store,
            log,
            machine,
            views,
            caught_up: watch::Sender::new(None),
            catch_up_wanted: Notify::new(),
            heads: RwLock::new(HeadComparison::resume(outvoted_at)),
            conditions: RwLock::default(),
            has_resigned: Mutex::new(false),
            noted_alarms: Mutex::default(),
            write_slots: Semaphore::new(writes::MAX_OPEN_WRITES),
        })
    }

    /// This member's copy, which may be behind the leader's.
    pub fn state(&self) -> State {
        self.views.borrow().state.clone()
    }

    pub fn views(&self) -> watch::Receiver<View> {
        self.views.clone()
    }

    /// As [`Self::views`], but batches of evidence change it at most twice a second. A task that
    /// runs for each link watches this one, so that it does not wake for every batch.
    pub fn synced_views(&self) -> watch::Receiver<View> {
        self.machine.synced_views()
    }

    /// Whether the copy came to meet `condition` by `deadline`.
    pub async fn until(&self, deadline: Instant, condition: impl FnMut(&View) -> bool) -> bool {
        let mut views = self.views();
        let met = timeout_at(deadline, views.wait_for(condition)).await;
        met.is_ok_and(|view| view.is_ok())
    }

    pub async fn with_record<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Record) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, MhsError> {
        let record = self.record.clone();
        blocking(move || work(&record)).await.map_err(|error| {
            if self.health.damage().is_some()
                && let Err(damaged) = self.check_copy()
            {
                return damaged;
            }
            tracing::error!(%error, "the record cannot be used");
            MhsError::new(
                Code::Internal,
                "this member cannot use its copy of the record",
            )
        })
    }

    pub fn metrics(&self) -> Metrics {
        self.raft.metrics().borrow_watched().clone()
    }

    pub fn is_online(&self, member: &Name) -> bool {
        *member == self.name || self.peers.linked().borrow().contains(member)
    }
}

fn no_quorum() -> MhsError {
    let message = "this member is not in touch with a leader that a majority follows";
    MhsError::new(Code::Unavailable, message)
        .reason("no_quorum")
        .remedy("Try another member. If that fails too, start the members that are down.")
}
