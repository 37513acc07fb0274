//! The methods that remove a member and retire a bench.

use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::{Change, Maintenance};
use fabric_evidence::key_id;
use fabric_facade::methods::{RemoveMember, RemovedMember, RetireBench, RetiredBench, Retirement};
use fabric_facade::{AdminRequest, Handler, read_answer};
use fabric_proto::bench::BenchCall;
use fabric_schemas::display::count;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, MhsError, Name};
use futures::future::join_all;
use tokio::time::Instant;

use super::artifacts::Artifacts;
use super::benches::Benches;
use super::collector::Collector;
use super::history::Histories;
use super::recorder::Recorder;
use super::transfers::Transfers;
use crate::cluster::Cluster;

const MEMBER_REMOVED: &str = "x-cap.labfabric.member_removed.v1";
const BENCH_RETIRED: &str = "x-cap.labfabric.bench_retired.v1";

/// For each of stopping a bench that retires, and copying its last history and artifacts.
const RETIRE_STEP_WITHIN: Duration = Duration::from_secs(3);

pub struct Departures {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    benches: Benches,
    collector: Collector,
    artifacts: Arc<Artifacts>,
    transfers: Transfers,
    histories: Histories,
}

impl Departures {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        collector: &Collector,
        artifacts: &Arc<Artifacts>,
        transfers: &Transfers,
        histories: &Histories,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            benches: benches.clone(),
            collector: collector.clone(),
            artifacts: artifacts.clone(),
            transfers: transfers.clone(),
            histories: histories.clone(),
        }
    }

    /// A new member votes before it has copied every file, so a leaver may hold the only copy.
    async fn check_handed_over(&self, leaver: &Name, staying: &[&Name]) -> Result<(), MhsError> {
        if !self.cluster.is_online(leaver) {
            return Ok(());
        }
        let mut last_copies = self.transfers.files_of(leaver).await?;
        for other in staying.iter().filter(|it| self.cluster.is_online(it)) {
            if !last_copies.is_empty()
                && let Ok(held) = self.transfers.files_of(other).await
            {
                last_copies.retain(|file| !held.contains(file));
            }
        }
        if last_copies.is_empty() {
            return Ok(());
        }
        let message = format!(
            "{leaver} has the only copy of {} of the archive, artifacts or history",
            count(last_copies.len(), "file")
        );
        Err(MhsError::new(Code::InvalidParams, message)
            .reason("files_not_copied")
            .remedy(
                "Try again later. Restarting a member makes it look for missing files at once.",
            ))
    }
}

impl Handler<RemoveMember> for Departures {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        leaver: RemoveMember,
    ) -> Result<RemovedMember, MhsError> {
        let state = self.cluster.state();
        state.check_removable(&leaver.name)?;
        let staying: Vec<_> = state.voters_without(&leaver.name).collect();
        let online = staying
            .iter()
            .filter(|name| self.cluster.is_online(name))
            .count();
        if online <= staying.len() / 2 {
            let message = format!(
                "only {online} of the {} members that would stay are online",
                staying.len()
            );
            let error = MhsError::new(Code::InvalidParams, message).reason("would_lose_quorum");
            return Err(error.remedy("Start or remove the members that are down first."));
        }
        self.check_handed_over(&leaver.name, &staying).await?;
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, MEMBER_REMOVED, &leaver);
        self.recorder
            .commit(
                Change::Maintenance(Maintenance::RemoveMember(leaver.name.clone())),
                &receipt,
            )
            .await?;
        let voters = staying.into_iter().cloned().collect();
        Ok(RemovedMember {
            name: leaver.name,
            voters,
        })
    }
}

/// Facility stops will no longer reach the bench, so it is left stopped if it can be reached.
impl Handler<RetireBench> for Departures {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RetireBench,
    ) -> Result<RetiredBench, MhsError> {
        let RetireBench { name, reason } = params;
        let state = self.cluster.state();
        if !state.benches.contains_key(&name) && state.retired.contains_key(&name) {
            return Ok(RetiredBench {
                name,
                was_retired: true,
                retirement: None,
            });
        }
        let (key, by) = (state.bench(&name)?.key, &request.caller.principal);
        let order = StopOrder::new(
            by.clone(),
            "the bench is being retired",
            self.cluster.wall(),
        );
        let deadline = Instant::now() + RETIRE_STEP_WITHIN;
        let stops = state.devices_of(&name).map(async |device| {
            let (device_id, order) = (device.device_id.clone(), order.clone());
            let stopped = self
                .benches
                .call(&name, &BenchCall::Stop { device_id, order }, deadline)
                .await;
            let receipt = stopped.and_then(|reply| read_answer(&reply.try_into()?));
            receipt.is_ok_and(is_completed)
        });
        let stopped = !join_all(stops).await.contains(&false);
        let deadline = Instant::now() + RETIRE_STEP_WITHIN;
        if !self
            .histories
            .close(vec![name.clone()], deadline)
            .await
            .is_empty()
        {
            tracing::warn!(bench = %name, "its newest samples stay in its own data folder");
        }
        let collected = self.collector.collect(&name).await;
        if !collected {
            self.collector.collect_from_members().await;
        }
        let _copied_or_not =
            tokio::time::timeout(RETIRE_STEP_WITHIN, self.artifacts.copy_missing()).await;

        let retirement = Retirement {
            reason,
            key_id: key.verifying_key().map(|key| key_id(&key)),
            stopped,
            collected,
        };
        let retired = RetiredBench {
            name: name.clone(),
            was_retired: false,
            retirement: Some(retirement),
        };
        let receipt = self.recorder.receipt(by, BENCH_RETIRED, &retired);
        self.recorder
            .commit(
                Change::Maintenance(Maintenance::Retire(name, key)),
                &receipt,
            )
            .await?;
        Ok(retired)
    }
}

fn is_completed(receipt: Receipt) -> bool {
    receipt.status == Status::Completed
}
