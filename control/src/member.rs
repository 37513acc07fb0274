//! A running member: what it serves to callers, benches and other members.

mod access;
mod admin;
mod approvals;
mod archive;
mod artifacts;
mod backup;
mod benches;
mod conformance;
mod custody;
mod cuts;
mod endpoint;
mod export;
mod extensions;
mod gauges;
mod leases;
mod lineage;
mod notices;
mod orders;
mod plans;
mod quotas;
mod recorder;
mod roster;
mod search;
mod service;
mod sessions;
mod tasks;
mod versions;
mod withdrawal;

use std::sync::{Arc, Weak};
use std::time::Duration;

use fabric_control_core::acts::ClusterAct;
use fabric_control_core::state::{Change, Outcome};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::{Authority, Identity};
use serde::Serialize;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::benches::Benches;
use self::cuts::ToldCuts;
pub use self::gauges::MemberGauges;
use self::notices::Notices;
use self::recorder::Recorder;
use self::search::Searches;
use self::tasks::Tasks;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::store::{LogStore, Shelf, StoreError};

pub struct Member {
    me: Weak<Self>,
    identity: Identity,
    authority: Authority,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) benches: Benches,
    recorder: Recorder,
    notices: Notices,
    told_cuts: ToldCuts,
    shelf: Shelf,
    backups: Arc<Semaphore>,
    /// Held by whoever is copying artifacts.
    copying: tokio::sync::Mutex<()>,
    pub(crate) searches: Searches,
    tasks: Tasks,
    /// The members whose messages a test drops.
    #[cfg(test)]
    pub(crate) deaf_to: parking_lot::RwLock<Vec<Name>>,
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
        let cluster = Arc::new(cluster);
        let tasks = Tasks::new(shutdown);
        let benches = Benches::start(cluster.clone(), log, tasks.clone())?;
        let notices = shelf.notices().unwrap_or_else(|error| {
            tracing::error!(%error, "the refusals that were not yet committed cannot be read");
            Vec::new()
        });
        let member = Arc::new_cyclic(|me| Self {
            me: me.clone(),
            identity,
            authority,
            recorder: Recorder::new(cluster.clone()),
            cluster,
            benches,
            notices: Notices::resume(notices),
            told_cuts: ToldCuts::default(),
            shelf,
            backups: Arc::new(Semaphore::new(1)),
            copying: tokio::sync::Mutex::default(),
            searches: Searches::default(),
            tasks,
            #[cfg(test)]
            deaf_to: Default::default(),
        });
        member.detach(|member| async move { member.cluster.keep_lease().await });
        member.detach(|member| async move { member.cluster.keep_settled().await });
        member.detach(|member| async move { member.cluster.keep_comparing_heads().await });
        member.detach(|member| async move { member.cluster.keep_compact().await });
        member.detach(|member| async move { member.cluster.reconcile_membership().await });
        member.detach(|member| async move { member.keep_recording().await });
        member.detach(|member| async move { member.keep_notices_stored().await });
        member.detach(|member| async move { member.report_own_version().await });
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
        self.tasks.spawn_to_end(task);
    }

    /// Runs work until it ends, or shutdown cuts it short.
    pub fn detach<F>(&self, work: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let member = self.me.upgrade().expect("a member lives in its Arc");
        self.tasks.spawn(work(member));
    }

    /// Ends the member's tasks and raft, and waits for them.
    pub async fn finish(&self) {
        self.tasks.finish().await;
        if let Err(error) = self.cluster.raft.shutdown().await {
            tracing::error!(%error, "raft did not end cleanly");
        }
        self.cluster.settle().await;
    }

    fn receipt(&self, act: ClusterAct, by: Principal) -> Receipt {
        self.recorder.receipt_of(act, by)
    }

    fn account(&self, by: &Principal, class: &'static str, input: impl Serialize) -> Receipt {
        self.recorder.receipt(by, class, input)
    }

    fn principal(&self) -> Principal {
        self.recorder.own_principal()
    }

    async fn enact(&self, change: Change, receipt: &Receipt) -> Result<Outcome, MhsError> {
        self.recorder.commit(change, receipt).await
    }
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
