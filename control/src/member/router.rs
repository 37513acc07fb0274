//! The way of a call from the API to its bench. It passes on this member's own copy of the
//! state, without raft.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_control_core::state::{Change, Proposal, State};
use fabric_control_methods::runtime::BenchLinks;
use fabric_facade::{despite_damage, read_answer};
use fabric_proto::bench::{BenchCall, HistoryPart, Origin};
use fabric_proto::reply::BenchReply;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::owner::tells_of_cuts;
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, Digest, MhsError, Name, RawJson};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::artifacts::Artifacts;
use super::benches::Benches;
use super::cuts::Cuts;
use super::history::Histories;
use super::recorder::Recorder;
use super::withdrawal::Withdrawals;
use crate::cluster::Cluster;
use crate::store::Record;

/// A reading waits no longer for the note that it has no receipt.
const NOTE_WITHIN: Duration = Duration::from_secs(5);

pub struct Router {
    cluster: Arc<Cluster>,
    benches: Benches,
    cuts: Arc<Cuts>,
    artifacts: Arc<Artifacts>,
    histories: Histories,
    withdrawals: Withdrawals,
}

impl Router {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        cuts: &Arc<Cuts>,
        artifacts: &Arc<Artifacts>,
        histories: &Histories,
        withdrawals: &Withdrawals,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            cuts: cuts.clone(),
            artifacts: artifacts.clone(),
            histories: histories.clone(),
            withdrawals: withdrawals.clone(),
        }
    }

    pub async fn ask(
        &self,
        bench: &Name,
        mut call: BenchCall,
        origin: Origin,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        if !despite_damage::serves_call(&call) {
            self.cluster.check_copy()?;
        }
        if call.discloses() && origin.token_id.is_some() && self.cluster.authority().is_err() {
            self.withdrawals
                .check_rights_version(bench, &call, deadline)
                .await?;
        }
        if let BenchCall::QueryHistory(selection) = call {
            let history = self.histories.query(selection, origin, deadline).await?;
            let files = Vec::new();
            return Ok(HistoryPart { history, files }.into());
        }
        if let Some(chunk) = self.artifacts.serve_copy(&call).await.transpose()? {
            // With no authority it may have missed a revocation, which the bench would know of.
            if self.cluster.authority().is_err()
                && let Err(error) = self.benches.call_for(origin, bench, &call, deadline).await
                && error.code == Code::Unauthenticated
            {
                return Err(error);
            }
            return Ok(chunk);
        }
        if let BenchCall::Command(command) = &mut call {
            command.clearance.awaits_quorum = self.cluster.state().awaits_quorum();
            if !command.clearance.makes_safe {
                command.clearance.cuts = self.cuts.at_other_benches(bench, command, deadline).await;
            }
        }
        let answer = self.benches.call_for(origin, bench, &call, deadline).await;
        if call.is_stop() {
            self.benches.keep_unless_stored(&call, &answer).await;
        }
        let answer = answer?;
        // If the command was a retry, or was refused for something else, the cuts are still news.
        if let BenchCall::Command(command) = &call
            && !command.clearance.cuts.is_empty()
            && let BenchReply::Receipt(receipt) = &answer
            && read_answer::<Receipt>(receipt).is_ok_and(|it| tells_of_cuts(&it))
        {
            self.cuts
                .mark_told(&command.by.recipient(), &command.clearance.cuts)
                .await;
        }
        match answer {
            BenchReply::Receipt(receipt) if !call.is_urgent() => {
                Ok(self.await_quorum(bench, receipt, deadline).await?.into())
            }
            BenchReply::KeptReading(kept) => {
                // Reads go on without a quorum. Only a plan's step needs its receipt.
                let is_step = matches!(&call, BenchCall::KeepRead { by, .. } if by.step.is_some());
                let is_worth_waiting = is_step || self.cluster.authority().is_ok();
                let until = if is_worth_waiting {
                    deadline
                } else {
                    Instant::now()
                };
                match self.await_quorum(bench, kept.receipt.clone(), until).await {
                    Ok(_) => Ok(kept.into()),
                    Err(error) if is_step => Err(error),
                    Err(_) => {
                        let mut reading: Reading = read_answer(&kept.reading.text)?;
                        reading.fabric.receipt_id = None;
                        Ok(reading.into())
                    }
                }
            }
            reading @ BenchReply::Reading(_) => {
                self.note_if_unkept(&call, deadline).await;
                Ok(reading)
            }
            other => Ok(other),
        }
    }

    /// A bench whose disk fails still gives a labelled reading, with no receipt. The record must say
    /// so, or the run's table would lack it and pass for whole.
    async fn note_if_unkept(&self, call: &BenchCall, deadline: Instant) {
        let BenchCall::KeepRead {
            device_id,
            resource,
            by,
            ..
        } = call
        else {
            return;
        };
        let state = self.cluster.state();
        let device = state.directory.get(device_id);
        let is_wanted = !by.labels.is_empty() && self.cluster.authority().is_ok();
        let Some(device) = device.filter(|_| is_wanted) else {
            return;
        };
        let recorder = Recorder::new(self.cluster.clone());
        let input = serde_json::json!({ "device_id": device_id });
        let message = "it was read, and its bench could not record the reading";
        let mut receipt = Receipt {
            status: Status::Failed,
            error: Some(MhsError::new(Code::Internal, message).reason("journal_write_failed")),
            session_id: by.session_id.clone(),
            resource_ids: vec![resource.clone()],
            mode: device.description.mode,
            ..recorder.receipt(&by.principal, fabric_table::UNKEPT_READ, input)
        };
        receipt.vendor.fabric.labels = by.labels.clone();
        receipt.vendor.fabric.turn = by.turn.clone();
        let proposal = Proposal::recorded(Change::Note, &receipt);
        let give_up = deadline.min(Instant::now() + NOTE_WITHIN);
        let _the_caller_is_told_anyway = timeout_at(give_up, self.cluster.write(&proposal)).await;
    }

    /// With `durability = "quorum"`, holds a bench's receipt back until the record has it.
    async fn await_quorum(
        &self,
        bench: &Name,
        given: RawJson,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        #[derive(Deserialize)]
        struct Placed {
            evidence: Link,
            #[serde(rename = "x-vendor")]
            vendor: Vendor,
        }
        #[derive(Deserialize)]
        struct Vendor {
            fabric: Place,
        }
        #[derive(Deserialize)]
        struct Place {
            chain: Digest,
        }
        if !self.cluster.state().awaits_quorum() {
            return Ok(given);
        }
        // A receipt that is still `running` has no link, and promises nothing.
        let Ok(Placed { evidence, vendor }) = serde_json::from_str(given.get()) else {
            return Ok(given);
        };
        let (chain, head) = (
            vendor.fabric.chain,
            Head {
                seq: evidence.seq,
                digest: evidence.digest,
            },
        );
        // An inherited receipt came from the record in the first place.
        if self
            .benches
            .link_to(bench)
            .is_ok_and(|linked| linked.chain != chain)
        {
            return Ok(given);
        }
        let reaching = |state: &State| {
            let (_, held) = state.holder_of(bench, chain)?;
            (held.head.seq >= head.seq).then(|| held.clone())
        };
        self.cluster
            .until(deadline, |view| reaching(&view.state).is_some())
            .await;
        // A clone may have had another receipt recorded under this number.
        let is_recorded = match reaching(&self.cluster.state()) {
            None => false,
            Some(held) if held.head == head || self.cluster.recent.holds(head.digest) => true,
            Some(held) => {
                let holds =
                    move |record: &Record| {
                        Ok(record.passes(Some(chain), head)?
                            || head.seq <= record.start_of(&held)?.seq)
                    };
                self.cluster.with_record(holds).await == Ok(true)
            }
        };
        is_recorded.then_some(given).ok_or_else(|| {
            let message = "the bench has a receipt, but no quorum had it by the deadline";
            MhsError::new(Code::OutcomeUnknown, message)
                .reason("not_replicated")
                .remedy("Send it again with the same `command_id`, which returns that receipt.")
        })
    }
}

#[async_trait]
impl BenchLinks for Router {
    fn ready(&self) -> BTreeSet<Name> {
        self.benches.ready()
    }

    async fn call(
        &self,
        bench: &Name,
        call: BenchCall,
        within: Duration,
    ) -> Result<BenchReply, MhsError> {
        let now = Instant::now();
        self.ask(bench, call, Origin::unasked(now), now + within)
            .await
    }
}
