//! One facility stop, from the order until every bench has answered or failed to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use fabric_schemas::receipt::{DeviceStop, Receipt, Status};
use fabric_schemas::stop::{StopOrder, summarise};
use fabric_schemas::{MhsError, Name, Timestamp};

use super::protocol::{HeldStop, Outbox};
use crate::{Context, acts};

type BenchAnswer = Result<Vec<DeviceStop>, MhsError>;

pub(super) struct FanOut {
    order: StopOrder,
    began: Instant,
    accepted_at: Timestamp,
    /// For each bench that has not answered, the number of routes on which it still may.
    open_routes: BTreeMap<Name, usize>,
    answers: BTreeMap<Name, BenchAnswer>,
}

impl FanOut {
    pub fn new(order: StopOrder, cx: Context) -> Self {
        Self {
            order,
            began: cx.now,
            accepted_at: cx.wall,
            open_routes: BTreeMap::new(),
            answers: BTreeMap::new(),
        }
    }

    /// The order has gone to `bench` on its own link, or through one other member.
    pub fn add_route(&mut self, bench: &Name) {
        *self.open_routes.entry(bench.clone()).or_default() += 1;
    }

    /// A bench's first success counts. It has failed once all of its routes have.
    pub fn on_answer(&mut self, bench: Name, answer: BenchAnswer) {
        match self.open_routes.get_mut(&bench) {
            Some(routes) if answer.is_err() && *routes > 1 => *routes -= 1,
            _ => {
                self.open_routes.remove(&bench);
                self.answers.entry(bench).or_insert(answer);
            }
        }
    }

    pub fn is_complete(&self) -> bool {
        self.open_routes.is_empty()
    }

    pub fn summarise(self, cx: Context, out: &mut Outbox) -> HeldStop {
        let mut devices = Vec::new();
        let mut confirmed = BTreeSet::new();
        for (bench, answer) in self.answers {
            match answer {
                Ok(mut stopped) => {
                    stopped.retain(|device| device.device_id.bench().as_ref() == Some(&bench));
                    if stopped.iter().all(|device| device.receipt_id.is_some()) {
                        confirmed.insert(bench);
                    }
                    devices.extend(stopped);
                }
                Err(error) => devices.extend(cx.state.devices_of(&bench).map(|it| DeviceStop {
                    device_id: it.device_id.clone(),
                    status: Status::Failed,
                    receipt_id: None,
                    safe_state_achieved: false,
                    error: Some(error.clone()),
                })),
            }
        }
        let order = self.order;
        let mode = acts::facility_mode(cx.state);
        let act = order.act(out.endpoint.clone(), out.endpoint.control_device(), mode);
        let mut receipt = Receipt::begin(out.ids.next(cx.wall), act, self.accepted_at);
        summarise(&mut receipt, order.id, devices, cx.now - self.began);
        tracing::warn!(by = order.principal.id, status = %receipt.status, "facility stop");
        HeldStop {
            order,
            confirmed,
            receipt,
            awaits_summary_until: None,
        }
    }
}
