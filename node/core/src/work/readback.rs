//! Reading a device until it shows what it was sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_envelope::contract::BindingContract;
use fabric_envelope::instrument::Sample;
use fabric_schemas::{Code, MhsError, Object};

use crate::context::Context;
use crate::device::{Instrument, PendingRead};
use crate::envelope::{Shown, read_back, why_not_good};

const POLL: Duration = Duration::from_millis(50);

/// Whether a reading can show all that a command sent.
pub fn is_verifiable(binding: &BindingContract, sent: &Object) -> bool {
    let readback = &binding.guards.readback;
    !sent.is_empty() && sent.keys().all(|field| readback.contains_key(field))
}

pub struct Readback {
    binding: Arc<BindingContract>,
    /// When the command went to its driver.
    dispatched: Instant,
    began: Instant,
    give_up: Instant,
    /// Of the caller that it is done for, if any. No read outlasts that.
    deadline: Option<Instant>,
    phase: Phase,
}

enum Phase {
    /// The driver read this to see that the command had arrived.
    Shown(Sample),
    Waiting {
        until: Instant,
    },
    Reading(PendingRead),
}

impl Readback {
    pub fn begin(
        binding: Arc<BindingContract>,
        sent: &Object,
        dispatched: Instant,
        deadline: Option<Instant>,
        cx: &Context,
    ) -> Self {
        let declared = || sent.keys().filter_map(|it| binding.guards.readback.get(it));
        let after = |ms: Option<u64>| cx.after(Duration::from_millis(ms.unwrap_or(0)));
        Self {
            dispatched,
            began: cx.now.instant,
            give_up: after(declared().map(|it| it.timeout_ms).max()),
            phase: Phase::Waiting {
                until: after(declared().map(|it| it.settle_ms).max()),
            },
            deadline,
            binding,
        }
    }

    /// A reading that the driver took with the command counts, unless a value must settle first.
    pub fn beginning_with(mut self, shown: Option<Sample>) -> Self {
        if let Some(shown) = shown
            && matches!(self.phase, Phase::Waiting { until } if until == self.began)
        {
            self.phase = Phase::Shown(shown);
        }
        self
    }

    /// Ends as soon as the device agrees. Otherwise the last reading before the timeout
    /// decides: a mismatch, or an error if there was no `GOOD` one.
    pub fn poll(
        &mut self,
        sent: &Object,
        instrument: &mut Instrument,
        cx: &mut Context,
    ) -> Option<Result<Shown, MhsError>> {
        loop {
            self.phase = match &self.phase {
                Phase::Shown(sample) => match read_back(&self.binding, sent, sample) {
                    Shown::Sent => return Some(Ok(Shown::Sent)),
                    _ => Phase::Waiting { until: self.began },
                },
                Phase::Waiting { until } => {
                    cx.wait_until(*until)?;
                    let resource = &self.binding.resource;
                    let declared = self.binding.guards.readback.iter();
                    let declared = declared.filter(|(field, _)| sent.contains_key(*field));
                    let shown =
                        declared.map(|(field, it)| it.state_field.as_ref().unwrap_or(field));
                    let needed = shown.cloned().collect();
                    Phase::Reading(instrument.read_for(resource, needed, self.deadline, cx))
                }
                Phase::Reading(read) => {
                    let sample = read.poll(instrument, cx)?;
                    let shown = sample.and_then(|it| self.compare(sent, &it, read.began.at));
                    if shown == Ok(Shown::Sent) || cx.now.instant >= self.give_up {
                        return Some(shown);
                    }
                    let until = self.give_up.min(cx.after(POLL));
                    Phase::Waiting { until }
                }
            };
        }
    }

    /// An instrument may publish its new state before it acknowledges the command. A reading from
    /// between the two can confirm the command, but not refute it: it may have been on its way.
    /// Its age counts back from when it was `asked` for, however long the read then took.
    fn compare(&self, sent: &Object, sample: &Sample, asked: Instant) -> Result<Shown, MhsError> {
        match read_back(&self.binding, sent, sample) {
            Shown::Sent if sample.age <= asked - self.dispatched => Ok(Shown::Sent),
            _ if sample.age > asked - self.began => {
                Err(unusable("the only reading is older than the command"))
            }
            Shown::Nothing(field) => {
                let why = why_not_good(sample, &field);
                Err(unusable(format!("{field} has no GOOD reading{why}")))
            }
            shown => Ok(shown),
        }
    }
}

fn unusable(message: impl Into<String>) -> MhsError {
    MhsError::new(Code::DeviceNotReady, message)
}
