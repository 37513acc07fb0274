//! The steps that read: once for the record, or until a reading meets a condition.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_plan::{Condition, DEFAULT_EVERY_MS};
use fabric_schemas::manifest::Quality;
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::Status;
use fabric_schemas::step::StepMark;
use fabric_schemas::{Code, DeviceId, MhsError, ResourceId, json};

use super::io::{Exchange, Io};
use super::protocol::{ApiCall, Reply, Request, wrong_reply};
use super::retries::RetryBudget;
use crate::state::{AttemptResult, PlanSpec};

/// Reads one resource in the plan's name.
pub(super) struct Reader {
    spec: Arc<PlanSpec>,
    pub device: DeviceId,
    pub resource: ResourceId,
    exchange: Exchange,
}

impl Reader {
    pub fn new(
        spec: &Arc<PlanSpec>,
        device: &DeviceId,
        resource: Option<&ResourceId>,
    ) -> Result<Self, MhsError> {
        let unnamed = || fabric_access::rights::invalid_param("resource", "the step names none");
        Ok(Self {
            spec: spec.clone(),
            device: device.clone(),
            resource: resource.cloned().ok_or_else(unnamed)?,
            exchange: Exchange::default(),
        })
    }

    fn poll(
        &mut self,
        mark: Option<&Arc<StepMark>>,
        io: &mut Io,
    ) -> Option<Result<Reading, MhsError>> {
        let read = || {
            let read = ApiCall::Read(self.device.clone(), self.resource.clone(), mark.cloned());
            Request::CallApi(self.spec.clone(), read)
        };
        Some(self.exchange.poll(io, read)?.and_then(|reply| match reply {
            Reply::Reading(reading) => Ok(reading),
            _ => Err(wrong_reply()),
        }))
    }
}

fn may_pass(error: &MhsError) -> bool {
    error.retryable || error.code.area() == "OUTCOME"
}

fn quality(reading: &Reading, field: &str) -> Quality {
    let noted = reading.fabric.readings.get(field);
    noted.map(|it| it.quality).unwrap_or_default()
}

/// A field that is not GOOD is left out, so that no later step can act on it.
fn completed_with(reading: &Reading) -> AttemptResult {
    let mut state = reading.state.clone();
    state.retain(|field, _| quality(reading, field) == Quality::Good);
    AttemptResult::completed(Some(state))
}

pub(super) struct Read {
    pub reader: Reader,
    pub mark: Arc<StepMark>,
    pub budget: RetryBudget,
}

impl Read {
    pub fn poll(&mut self, io: &mut Io) -> Option<AttemptResult> {
        loop {
            let error = match self.reader.poll(Some(&self.mark), io)? {
                Ok(reading) => {
                    return Some(AttemptResult {
                        receipt_id: reading.fabric.receipt_id,
                        ..completed_with(&reading)
                    });
                }
                Err(error) => error,
            };
            match self.budget.next_pause().filter(|_| may_pass(&error)) {
                Some(pause) => self.reader.exchange.pause(pause, io),
                None => return Some(AttemptResult::by_error(Status::Failed, error)),
            }
        }
    }
}

/// What one reading says about a condition. A text tells a person what was seen.
pub(super) enum Seen {
    Holds(Reading),
    Fails(String),
    NoGoodReading(String),
    /// Reading again would not help.
    Refused(MhsError),
}

/// Reads again and again, and judges each reading by a condition.
pub(super) struct Watch {
    pub reader: Reader,
    pub condition: Condition,
    /// When the latest reading was asked for.
    pub asked_at: Instant,
    next_at: Instant,
}

impl Watch {
    pub fn new(reader: Reader, condition: Condition, io: &Io) -> Self {
        Self {
            reader,
            condition,
            asked_at: io.cx.now,
            next_at: io.cx.now,
        }
    }

    /// The next reading is asked for by this time, unless one is out then.
    pub fn hurry(&mut self, by: Instant) {
        self.next_at = self.next_at.min(by);
    }

    pub fn is_waiting(&self) -> bool {
        self.reader.exchange.is_waiting()
    }

    pub fn poll(&mut self, io: &mut Io) -> Option<Seen> {
        if !self.is_waiting() {
            io.wait_until(self.next_at)?;
            self.asked_at = io.cx.now;
        }
        let read = self.reader.poll(None, io)?;
        let every_ms = self.condition.every_ms.unwrap_or(DEFAULT_EVERY_MS);
        self.next_at = io.cx.now + Duration::from_millis(every_ms);
        let reading = match read {
            Ok(reading) => reading,
            Err(error) if may_pass(&error) => {
                return Some(Seen::NoGoodReading(error.message.clone()));
            }
            Err(error) => return Some(Seen::Refused(error)),
        };
        let field = &self.condition.field;
        let value = reading.state.get(field).cloned().unwrap_or_default();
        Some(match quality(&reading, field) {
            Quality::Good if self.condition.holds(&value) => Seen::Holds(reading),
            Quality::Good => Seen::Fails(format!("it reads {value}")),
            other => Seen::NoGoodReading(format!("its reading is {}", json::to_value(&other))),
        })
    }
}

pub(super) struct Until {
    pub watch: Watch,
    deadline: Instant,
    /// Every reading since then has met the condition. A new leader has seen none, and begins anew.
    held_since: Option<Instant>,
}

impl Until {
    pub fn new(watch: Watch, deadline: Instant) -> Self {
        Self {
            watch,
            deadline,
            held_since: None,
        }
    }

    /// With the reading that ended it, if one did.
    pub fn poll(&mut self, io: &mut Io) -> Option<(AttemptResult, Option<Reading>)> {
        let failed = |error| Some((AttemptResult::by_error(Status::Failed, error), None));
        let dwell_ms = self.watch.condition.for_ms.unwrap_or(0);
        loop {
            let finding = match self.watch.poll(io)? {
                Seen::Holds(reading) => {
                    let since = *self.held_since.get_or_insert(io.cx.now);
                    let enough = since + Duration::from_millis(dwell_ms);
                    if dwell_ms == 0 || self.watch.asked_at >= enough {
                        return Some((completed_with(&reading), Some(reading)));
                    }
                    self.watch.hurry(enough);
                    format!("that has not yet held for {dwell_ms} ms")
                }
                Seen::Fails(finding) | Seen::NoGoodReading(finding) => {
                    self.held_since = None;
                    finding
                }
                Seen::Refused(error) => return failed(error),
            };
            if io.cx.now >= self.deadline {
                let condition = &self.watch.condition;
                let waited = condition.timeout_ms;
                let message = format!("it waited {waited} ms until {condition}, and {finding}");
                return failed(
                    MhsError::new(Code::PreconditionUnmet, message).reason("until_timed_out"),
                );
            }
            self.watch.hurry(self.deadline);
        }
    }
}
