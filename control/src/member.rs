//! A running member: what it serves to callers, benches and other members.

mod access;
mod admin;
mod approvals;
mod archive;
mod artifacts;
mod backup;
mod conformance;
mod custody;
mod cuts;
mod endpoint;
mod export;
mod extensions;
mod gauges;
mod held;
mod leases;
mod lineage;
mod links;
mod notices;
mod orders;
mod plans;
mod quotas;
mod revocations;
mod roster;
mod search;
mod service;
mod sessions;
mod stops;
mod withdrawal;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::state::{Change, Outcome, Proposal};
use fabric_facade::Errand;
use fabric_proto::Role;
use fabric_schemas::ids::IdSource;
use fabric_schemas::principal::Principal;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, Name, RawJson, json};
use fabric_trust::{Authority, Identity};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::cuts::ToldCuts;
pub use self::gauges::MemberGauges;
pub use self::held::HeldStop;
use self::held::HeldStops;
use self::lineage::Runs;
use self::links::Linked;
use self::notices::Notices;
use self::search::Searches;
use crate::cluster::Cluster;
use crate::store::{LogStore, Shelf, StoreError};

/// How long a request waits to catch up with the leader. It outlasts an election.
const CATCH_UP_WITHIN: Duration = Duration::from_secs(5);

pub struct Member {
    me: Weak<Self>,
    identity: Identity,
    authority: Authority,
    pub(crate) cluster: Cluster,
    pub(crate) links: RwLock<BTreeMap<Name, Arc<Linked>>>,
    stops: HeldStops,
    notices: Notices,
    told_cuts: ToldCuts,
    shelf: Shelf,
    backups: Arc<Semaphore>,
    /// Held by whoever is copying artifacts.
    copying: tokio::sync::Mutex<()>,
    runs: Runs,
    pub(crate) searches: Searches,
    tasks: TaskTracker,
    shutdown: CancellationToken,
    /// The members whose messages a test drops.
    #[cfg(test)]
    pub(crate) deaf_to: RwLock<Vec<Name>>,
}

impl Member {
    pub fn start(
        identity: Identity,
        authority: Authority,
        cluster: Cluster,
        log: LogStore,
        shelf: Shelf,
        shutdown: CancellationToken,
    ) -> Result<Arc<Self>, StoreError> {
        let stops = HeldStops::load(log)?;
        let notices = shelf.notices().unwrap_or_else(|error| {
            tracing::error!(%error, "the refusals that were not yet committed cannot be read");
            Vec::new()
        });
        let member = Arc::new_cyclic(|me| Self {
            me: me.clone(),
            identity,
            authority,
            cluster,
            links: RwLock::default(),
            stops,
            notices: Notices::resume(notices),
            told_cuts: ToldCuts::default(),
            shelf,
            backups: Arc::new(Semaphore::new(1)),
            copying: tokio::sync::Mutex::default(),
            runs: Runs::default(),
            searches: Searches::default(),
            tasks: TaskTracker::new(),
            shutdown,
            #[cfg(test)]
            deaf_to: RwLock::default(),
        });
        member.detach(|member| async move { member.cluster.keep_lease().await });
        member.detach(|member| async move { member.cluster.keep_settled().await });
        member.detach(|member| async move { member.cluster.keep_compact().await });
        member.detach(|member| async move { member.cluster.tend_membership().await });
        member.detach(|member| async move { member.stops.keep_stored().await });
        member.detach(|member| async move { member.offer_stops().await });
        member.detach(|member| async move { member.commit_stops().await });
        member.detach(|member| async move { member.keep_recording().await });
        member.detach(|member| async move { member.keep_notices_stored().await });
        member.detach(|member| async move { member.keep_certified().await });
        member.detach(|member| async move { member.keep_archive().await });
        member.detach(|member| async move { member.keep_artifacts().await });
        member.detach(|member| async move { member.keep_withdrawing().await });
        member.detach(Self::keep_plans);
        Ok(member)
    }

    pub fn name(&self) -> &Name {
        self.identity.name()
    }

    /// Runs a task that ends by itself at shutdown.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Runs work that outlives whoever asked for it. Shutdown cuts it short, and it yields None.
    pub fn detach<F>(&self, work: impl FnOnce(Arc<Self>) -> F) -> JoinHandle<Option<F::Output>>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let member = self.me.upgrade().expect("a member lives in its Arc");
        let shutdown = self.shutdown.clone();
        self.tasks
            .spawn(shutdown.run_until_cancelled_owned(work(member)))
    }

    /// Ends the member's tasks and raft, and waits for them.
    pub async fn finish(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.links.write().clear();
        if let Err(error) = self.cluster.raft.shutdown().await {
            tracing::error!(%error, "raft did not end cleanly");
        }
        self.cluster.settle().await;
    }

    fn receipt(&self, act: ClusterAct, by: Principal) -> Receipt {
        let cluster = &self.cluster;
        let now = cluster.clock.now();
        act.receipt(
            &cluster.endpoint_id,
            &cluster.state(),
            by,
            now,
            &mut IdSource::random(),
        )
    }

    /// The receipt of something that `by` does, with `input` as its account.
    fn account(&self, by: &Principal, class: &'static str, input: impl Serialize) -> Receipt {
        let input = json::to_value(&input);
        self.receipt(ClusterAct::Of { class, input }, by.clone())
    }

    /// Who acts when nobody asked.
    fn principal(&self) -> Principal {
        acts::process(Role::Control, self.name())
    }

    /// Applies a command at every member in touch, and records it if it changed anything.
    async fn enact(&self, command: Change, receipt: &Receipt) -> Result<Outcome, MhsError> {
        self.cluster
            .write_everywhere(&Proposal::recorded(command, receipt))
            .await
    }
}

type Answer = Result<RawJson, MhsError>;

fn answer(result: impl Serialize) -> Answer {
    Ok(json::to_raw(&result))
}

/// Params that are a `T` with a `reason` beside its members.
fn with_reason<T: DeserializeOwned>(errand: &Errand<'_>) -> Result<(T, Option<Reason>), MhsError> {
    #[derive(Deserialize)]
    struct Why {
        reason: Option<Reason>,
    }
    let (Why { reason }, mut rest) = (errand.params()?, errand.params.clone());
    rest.remove("reason");
    let params = &rest;
    Ok((Errand { params, ..*errand }.params()?, reason))
}

/// A lifetime that a caller asked for.
fn lifetime(ttl_s: u64, most_s: u64) -> Result<Duration, MhsError> {
    match ttl_s {
        1.. if ttl_s <= most_s => Ok(Duration::from_secs(ttl_s)),
        _ => Err(fabric_facade::invalid_param(
            "ttl_s",
            &format!("it is {ttl_s}, not 1 to {most_s}"),
        )),
    }
}

/// For an outcome that the state machine does not give to that kind of command.
fn unexpected_outcome() -> MhsError {
    let message = "the cluster answered a write with the outcome of another kind";
    MhsError::new(Code::Internal, message)
}
