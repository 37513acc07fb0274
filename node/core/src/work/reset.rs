//! Releasing a latch. Nothing resumes: the device waits for a new command.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_proto::bench::Actor;
use fabric_schemas::CommandId;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::receipt::{Effect, Status};
use fabric_schemas::status::ActiveStop;
use serde_json::{Value, json};

use crate::config::Installed;
use crate::context::{Context, Step};
use crate::device::{Device, FinalWrite, PendingInterlocks};
use crate::envelope::{Interlocks, Release, check_release};
use crate::event::Arrival;
use crate::journal::{Filing, RequestId};
use crate::safety::safe_state;

/// A reset that follows its stop at once waits this long for cancelled work to end.
const WIND_DOWN: Duration = Duration::from_secs(2);

pub struct Reset {
    id: CommandId,
    by: Actor,
    /// The stop epoch that its caller was shown.
    epoch: Option<u64>,
    arrival: Arrival,
    installed: Arc<Installed>,
    phase: Phase,
}

enum Phase {
    Arrived,
    AwaitingQuiet {
        until: Instant,
    },
    ReadingInterlocks(PendingInterlocks),
    /// The device's latch is off. An instrument with a latch of its own follows.
    ReleasingInstrument {
        request: RequestId,
        final_write: Option<FinalWrite>,
    },
}

impl Reset {
    pub fn new(
        device: &Device,
        id: CommandId,
        by: Actor,
        epoch: Option<u64>,
        arrival: Arrival,
    ) -> Self {
        Self {
            id,
            by,
            epoch,
            arrival,
            installed: device.installed().clone(),
            phase: Phase::Arrived,
        }
    }

    pub fn step(&mut self, device: &mut Device, cx: &mut Context) -> Option<Step<FinalWrite>> {
        self.phase = match &mut self.phase {
            Phase::Arrived => Phase::AwaitingQuiet {
                until: cx.after(WIND_DOWN.min(cx.until(self.arrival.deadline) / 2)),
            },
            Phase::AwaitingQuiet { until } => {
                let is_busy = device.stop_path.is_running() || device.open.is_any_acting();
                if is_busy && device.ledger().latch.is_some() {
                    cx.wait_until(*until)?;
                }
                let deadline = self.arrival.deadline;
                Phase::ReadingInterlocks(device.instrument.read_interlocks(deadline, cx))
            }
            Phase::ReadingInterlocks(interlocks) => {
                let interlocks = interlocks.poll(cx)?.clone();
                let final_write = self.decide(&interlocks, device, cx);
                if device.ledger().latch.is_some() {
                    return Some(Step::Finished(final_write));
                }
                Phase::ReleasingInstrument {
                    request: device.stop_path.release(&device.instrument, cx),
                    final_write: Some(final_write),
                }
            }
            Phase::ReleasingInstrument {
                request,
                final_write,
            } => {
                // The disk may answer before the instrument does.
                final_write.as_mut()?.ticket.poll(cx);
                let is_released = !device.stop_path.is_releasing(*request);
                return final_write.take_if(|_| is_released).map(Step::Finished);
            }
        };
        Some(Step::Moved)
    }

    fn decide(&self, interlocks: &Interlocks, device: &mut Device, cx: &mut Context) -> FinalWrite {
        let release = Release {
            by: &self.by.principal,
            interlocks,
            stop_path_started: device.stop_path.has_run(),
            stop_path_running: device.stop_path.is_running(),
            operation_running: device.open.is_any_acting(),
            sent_before_stop: device.safety.has_overtaken(self.arrival),
            epoch: self.epoch,
            overdue: cx.now.instant >= self.arrival.deadline,
        };
        let allowed = (device.check_serving(&self.installed))
            .and_then(|()| check_release(device.contract(), device.ledger(), release));
        if let Err(refusal) = allowed {
            return device.commit_refusal(self.id, refusal, cx);
        }
        safe_state::confirm(device, cx);
        cx.cuts.mark_told(&self.by.recipient(), |cut| {
            cut.by_stop && cut.device_id == *device.id()
        });
        let ledger = device.record.ledger_mut();
        let released = ledger.latch.take().map(|latch| latch.stops());
        ledger.owes_safe_state = false;

        let mut receipt = device.open[self.id].draft_final(cx);
        device.advance_revision(&mut receipt, true);
        receipt.status = Status::Completed;
        receipt.output = Some(output(device, interlocks, released));
        receipt.effects = vec![Effect {
            kind: "safety.reset".to_owned(),
            summary: "the latch was released; nothing resumed".to_owned(),
            reversible: true,
            severity: Default::default(),
            irreversible_reason: None,
        }];
        device.announce_safety("reset", &format!("by {}", self.by.principal.id), cx);
        device.commit_final(receipt, Filing::Outcome, Vec::new(), cx)
    }
}

fn output(device: &Device, interlocks: &Interlocks, released: Option<Vec<ActiveStop>>) -> Value {
    let closed = (interlocks.iter()).filter(|(_, state)| **state == InterlockState::Closed);
    let mut output = json!({
        "reset": true,
        "estop": "released",
        "latched": false,
        "cleared_interlocks": closed.map(|(id, _)| id).collect::<Vec<_>>(),
        "resumed": false,
        "released": released,
    });
    if let Some(class) = &device.description().safety.estop.reenable {
        output["reenable"] = class.as_str().into();
    }
    output
}
