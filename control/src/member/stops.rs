//! Stops. They go straight to the benches; the disk and the cluster follow.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_control_core::acts;
use fabric_facade::read_answer;
use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::{DeviceStop, Receipt, Status};
use fabric_schemas::stop::{MAX_REASON_CHARS, StopOrder, summarise};
use fabric_schemas::{Code, MhsError, Name, RawJson, ReceiptId, json};
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::links::offline;
use super::{Answer, HeldStop, Member};
use crate::peer::{self, Request, as_json};

/// How long the answer to a stop waits for its receipt to be committed.
const COMMIT_WAIT: Duration = Duration::from_secs(1);
/// How long it waits for a bench that only another member can reach.
const RELAY_WITHIN: Duration = Duration::from_secs(3);

/// A bench's answer to a stop, as another member passes it back.
#[derive(Serialize, Deserialize)]
pub(super) struct Relayed(#[serde(with = "as_json")] Vec<DeviceStop>);

/// The order that repeats a stop of one device. For a stop that was sent as a command, the bench
/// made the order, and its receipt names that.
fn order_of(stop: &BenchCall, receipt: Option<Receipt>) -> Option<StopOrder> {
    match stop {
        BenchCall::Stop { device_id, order } => Some(StopOrder {
            only: Some(device_id.clone()),
            ..order.clone()
        }),
        BenchCall::Command(command) => {
            let receipt = receipt?;
            let (by, notes) = (command.by.clone(), receipt.vendor.fabric);
            let reason = notes.input["reason"].as_str().unwrap_or("no reason given");
            Some(StopOrder {
                id: notes.stop_id?,
                command_id: command.command_id,
                principal: by.principal,
                session_id: by.session_id,
                labels: by.labels,
                reason: json::abridge(reason, MAX_REASON_CHARS),
                ordered_at: receipt.accepted_at,
                only: Some(command.device_id.clone()),
            })
        }
        _ => None,
    }
}

impl Member {
    pub(super) async fn stop_facility(
        &self,
        mut order: StopOrder,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let (began, now) = (Instant::now(), self.cluster.clock.now());
        order.ordered_at = order.ordered_at.max(now);
        // Before the links are listed: a bench that links later is told of it in its welcome.
        self.forewarn(&order);
        let state = self.cluster.state();
        let mut benches: BTreeSet<Name> = state.benches.keys().cloned().collect();
        benches.extend(self.links.read().keys().cloned());
        let answers = benches
            .iter()
            .map(|bench| self.stop_bench(bench, &order, deadline));
        let answers = join_all(answers).await;

        let (mut devices, mut confirmed) = (Vec::new(), BTreeSet::new());
        for (bench, answer) in benches.into_iter().zip(answers) {
            match answer {
                Ok(mut stopped) => {
                    stopped.retain(|device| device.device_id.bench().as_ref() == Some(&bench));
                    if stopped.iter().all(|device| device.receipt_id.is_some()) {
                        confirmed.insert(bench);
                    }
                    devices.extend(stopped);
                }
                Err(error) => devices.extend(state.devices_of(&bench).map(|device| DeviceStop {
                    device_id: device.device_id.clone(),
                    status: Status::Failed,
                    receipt_id: None,
                    safe_state_achieved: false,
                    error: Some(error.clone()),
                })),
            }
        }
        let (endpoint, mode) = (&self.cluster.endpoint_id, acts::facility_mode(&state));
        let act = order.act(endpoint.clone(), endpoint.control_device(), mode);
        let mut receipt = Receipt::begin(ReceiptId::generate(), act, now);
        summarise(&mut receipt, order.id, devices, began.elapsed());
        tracing::warn!(by = order.principal.id, status = %receipt.status, "facility stop");

        let (id, body) = (receipt.receipt_id, json::canonical(&receipt));
        let unlinked = json::to_raw(&receipt);
        self.stops.hold(HeldStop {
            order,
            confirmed,
            receipt,
            awaits_summary_until: None,
        });
        match timeout(COMMIT_WAIT, self.settled(id)).await {
            Ok(Some(link)) => link.attach(&body).map_err(|error| {
                MhsError::new(
                    Code::Internal,
                    format!("the stop's receipt is malformed: {error}"),
                )
            }),
            _ => Ok(unlinked),
        }
    }

    /// A stop of one device that may be latched in its bench's memory alone would be lost at a
    /// restart. The cluster keeps it, as it does a facility stop, until the bench's receipt is in
    /// the record.
    pub(super) async fn keep_unless_stored(&self, stop: &BenchCall, answer: &Answer) {
        let receipt = answer
            .as_ref()
            .ok()
            .and_then(|it| read_answer::<Receipt>(it).ok());
        let is_at_risk = match answer {
            Ok(_) => receipt.as_ref().is_some_and(|it| it.evidence.is_none()),
            Err(error) => error.code == Code::OutcomeUnknown,
        };
        if let Some(order) = is_at_risk.then(|| order_of(stop, receipt)).flatten() {
            let id = self.hold_for_bench(order);
            let _committed_or_held = timeout(COMMIT_WAIT, self.settled(id)).await;
        }
    }

    /// On this member's own link, or else through whichever other member has one.
    async fn stop_bench(
        &self,
        bench: &Name,
        order: &StopOrder,
        deadline: Instant,
    ) -> Result<Vec<DeviceStop>, MhsError> {
        if let Some(linked) = self.link_to(bench) {
            return linked.stop(order, deadline).await;
        }
        let peers = &self.cluster.peers;
        let members = peers.linked().borrow().clone();
        let request = Request::StopBench(bench.clone(), order.clone());
        let within = RELAY_WITHIN.min(deadline - Instant::now());
        let mut relays: FuturesUnordered<_> = members
            .iter()
            .map(|member| peer::ask(peers, member, &request, within))
            .collect();
        while let Some(answer) = relays.next().await {
            if let Ok(Relayed(devices)) = answer {
                return Ok(devices);
            }
        }
        Err(offline(bench))
    }

    pub(super) async fn relay_stop(
        &self,
        bench: &Name,
        order: &StopOrder,
    ) -> Result<Relayed, MhsError> {
        let linked = self.link_to(bench).ok_or_else(|| offline(bench))?;
        let deadline = Instant::now() + RELAY_WITHIN;
        linked.stop(order, deadline).await.map(Relayed)
    }
}
