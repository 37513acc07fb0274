//! A write or an action, from its arrival to its dispatch: the runtime around [`envelope`].

mod execute;
mod outcome;
mod ownership;
mod readback;

use std::sync::Arc;
use std::time::Duration;

use fabric_envelope::contract::{BindingContract, Checked};
use fabric_fault_points::{CrashPoint, reach};
use fabric_proto::bench::Command;
use fabric_proto::orders::Tenant;
use fabric_schemas::manifest::{Concurrency, DEFAULT_MAX_DURATION_MS};
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{Act, Receipt, StepKind};
use fabric_schemas::secrets::redact_value;
use fabric_schemas::stop::{MAX_REASON_CHARS, StopOrder};
use fabric_schemas::time::millis;
use fabric_schemas::{Code, MhsError, RawJson, StopId, json};
use serde_json::{Value, json};
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep_until};

pub use self::outcome::write_output;
use self::ownership::Former;
pub use self::readback::is_verifiable;
use crate::context::Arrival;
use crate::device::{Device, Driving, Live, Look, reject};
use crate::envelope::{self, Interlocks, Moment, Request, Spent};
use crate::journal::{Entry, Filing, Intent, Ticket};
use crate::operation::{Interruption, Nature, Operation};
use crate::sessions::Tenure;
use crate::workload::Place;

/// In canonical form, which can be longer than what was sent.
const MAX_INPUT_BYTES: usize = 1024 * 1024;
/// If writing the intent takes longer, the device is read again before dispatch.
const STILL_FRESH: Duration = Duration::from_millis(100);

impl Device {
    pub async fn submit(
        self: &Arc<Self>,
        mut command: Command,
        arrival: Arrival,
    ) -> Result<RawJson, MhsError> {
        let contract = &self.rules.contract;
        let binding = contract.resolve(&command.capability_id, command.resource.as_ref());
        let by = command.by.clone();
        let act = Act {
            command_id: command.command_id,
            resource: (binding.as_ref())
                .map_or(command.resource.clone(), |b| Some(b.resource.clone())),
            ..self.act(by, command.capability_id.clone(), command.input.clone())
        };
        let is_bound = |b: &Arc<BindingContract>| b.capability_id == act.capability_id;
        if (contract.bindings()).any(|b| is_bound(b) && b.purpose == Purpose::EmergencyStop) {
            return self.stop_by_command(act, arrival).await;
        }
        if json::canonical_value(&command.input).len() > MAX_INPUT_BYTES {
            let message = format!("an input may take {MAX_INPUT_BYTES} bytes in canonical form");
            return Err(MhsError::new(Code::PayloadTooLarge, message));
        }
        let binding = match binding {
            Ok(binding) => binding.clone(),
            Err(error) if error.code.area() == "PROTOCOL" => return Err(error),
            Err(error) => return self.refuse(self.bench.begin(act), error).await,
        };
        if command.clearance.term.is_some() {
            self.update(|live| live.dirty |= live.ledger.standing.note_term(&command));
        }
        let (safe, sent) = (&binding.safe_inputs, &command.input);
        let switches_off = binding.purpose == Purpose::Effect && safe.switches_off(sent);
        let sets_safe_value =
            (sent.as_object()).is_some_and(|it| safe.made_safe(it).next().is_some());
        if switches_off {
            command.clearance.permit = None;
        }
        let operation = Operation::new(&self.bench, act, nature(&binding, switches_off));
        operation.trace(command.traceparent.as_deref(), command.trace_id.take());
        operation.amend(|receipt| {
            self.note_terms(receipt, &command, &binding);
            if binding.long_running {
                let notes = &mut receipt.vendor.other;
                notes.insert("long_running".to_owned(), true.into());
                notes.insert(
                    "max_duration_ms".to_owned(),
                    max_duration_ms(&binding).into(),
                );
            }
        });
        let input = command.input.take();
        let job = Job {
            device: self.clone(),
            binding,
            operation: operation.clone(),
            tenant: self
                .tenant_of(&command)
                .filter(|_| operation.nature.effectful),
            session: self.bench.sessions.follow(&command.by, arrival),
            command,
            arrival,
            switches_off,
            sets_safe_value,
        };
        self.once(operation, arrival, Box::pin(job.run(input)))
            .await
    }

    /// Enters in a receipt what its command was allowed by, and what its reader should be told.
    fn note_terms(&self, receipt: &mut Receipt, command: &Command, binding: &BindingContract) {
        (receipt.vendor.fabric.extensions).clone_from(&command.extensions);
        let (clearance, notes) = (&command.clearance, &mut receipt.vendor.other);
        if let Some((permit, _)) = &clearance.permit
            && binding.purpose == Purpose::Effect
        {
            receipt.approvals.clone_from(&permit.approvals);
        }
        if let Some(overridden) = &clearance.overridden {
            notes.insert("override".to_owned(), json::to_value(overridden));
        }
        if let Some(calibration) = self.rules.overdue_calibration(receipt.accepted_at) {
            let due = calibration.due.to_string();
            notes.insert("calibration_overdue".to_owned(), due.into());
        }
    }

    /// The lease that the command arrives under.
    fn tenant_of(&self, command: &Command) -> Option<Tenant> {
        let (live, now_ms) = (self.live(), self.bench.journal.running_ms());
        let (named, is_step) = (command.lease.as_deref(), command.clearance.term.is_some());
        let held = (live.ledger.standing).check_lease(&command.by, named, is_step, now_ms);
        held.ok().flatten().cloned()
    }

    /// `cap.motion.estop.v1` is the emergency stop itself, whatever its input (CORE-074).
    async fn stop_by_command(
        self: &Arc<Self>,
        mut act: Act,
        arrival: Arrival,
    ) -> Result<RawJson, MhsError> {
        act.input = redact_value(act.input);
        let reason = act.input["reason"].as_str().unwrap_or("no reason given");
        let order = StopOrder {
            id: StopId::generate(),
            command_id: act.command_id,
            principal: act.principal.clone(),
            session_id: act.session_id.clone(),
            labels: act.labels.clone(),
            reason: json::abridge(reason, MAX_REASON_CHARS),
            ordered_at: self.bench.now(),
            only: None,
        };
        Ok(self
            .stop(&order, Some(act), arrival.deadline)
            .await?
            .answer
            .clone())
    }
}

fn nature(binding: &BindingContract, switches_off: bool) -> Nature {
    Nature {
        effectful: binding.purpose == Purpose::Effect,
        urgent: matches!(binding.purpose, Purpose::Stop | Purpose::SafeState),
        long_running: binding.long_running,
        cancellable: binding.cancellable,
        gates: match switches_off {
            true => Vec::new(),
            false => binding.interlocks.clone(),
        },
    }
}

fn max_duration_ms(binding: &BindingContract) -> u64 {
    binding.max_duration_ms.unwrap_or(DEFAULT_MAX_DURATION_MS)
}

struct Job {
    device: Arc<Device>,
    binding: Arc<BindingContract>,
    operation: Arc<Operation>,
    command: Command,
    /// If the lease ends, so does the command.
    tenant: Option<Tenant>,
    session: Tenure,
    arrival: Arrival,
    /// Every field of its input is a safe value.
    switches_off: bool,
    /// At least one is.
    sets_safe_value: bool,
}

/// What a command holds until its receipt is filed.
#[derive(Default)]
struct Held<'a> {
    lock: Option<MutexGuard<'a, ()>>,
    turn: Option<MutexGuard<'a, ()>>,
    spent: Spent,
    place: Option<Place>,
}

/// The device as it was read for a decision.
struct Seen {
    look: Look,
    interlocks: Interlocks,
}

/// A command that may go to its driver now.
struct Cleared {
    command: Checked,
    before: Look,
    /// The device's count of effectful dispatches, this one included.
    dispatches: u64,
    former: Option<Former>,
}

enum Halt {
    /// A `rejected` receipt.
    Refused(MhsError),
    /// The disk failed, so there can be no receipt.
    Unrecorded(MhsError),
}

impl From<MhsError> for Halt {
    fn from(refusal: MhsError) -> Self {
        Self::Refused(refusal)
    }
}

impl Job {
    async fn run(self, input: Value) -> Result<Ticket, MhsError> {
        let mut held = Held::default();
        let halt = match self.clear(input, &mut held).await {
            Ok(cleared) => match self.execute(&cleared.command).await {
                Ok(ending) => return Ok(self.record(ending, &cleared).await),
                Err(refusal) => {
                    self.device.update(|live| self.give_back(live, cleared));
                    Halt::Refused(refusal)
                }
            },
            Err(halt) => halt,
        };
        let (device, operation) = (&self.device, &self.operation);
        let mut receipt = operation.end();
        device.update(|live| {
            live.dirty |= live.ledger.refund(operation.command_id, &held.spent);
            match halt {
                Halt::Refused(mut refusal) => {
                    self.note_refusal(live, &mut refusal);
                    receipt.approvals.clear();
                    // The news of a cut is given once, so a retry whose first answer was lost
                    // must get it again, and not act.
                    let filing = match refusal.has_reason(INTERRUPTED) {
                        true => Filing::Outcome,
                        false => Filing::Withdrawn,
                    };
                    reject(&mut receipt, refusal, live.revision);
                    Ok(device.conclude(live, operation, receipt, filing))
                }
                Halt::Unrecorded(mut error) => {
                    self.note_refusal(live, &mut error);
                    device.file(live, Entry::checkpoint());
                    Err(error)
                }
            }
        })
    }

    /// Takes the command through the envelope and makes its intent durable.
    async fn clear<'a>(&'a self, input: Value, held: &mut Held<'a>) -> Result<Cleared, Halt> {
        let (device, operation, rules) = (&self.device, &self.operation, &self.device.rules);
        if !operation.nature.urgent {
            device.check_current()?;
        }
        {
            let (live, now_ms) = (device.live(), device.bench.journal.running_ms());
            envelope::screen(rules, &live.ledger, self.request(&live), now_ms)?;
        }
        let command = self.binding.check(input)?;
        if let Some(objection) = &self.command.clearance.objection
            && !operation.nature.urgent
        {
            return Err(objection.clone().into());
        }
        if !operation.nature.urgent && !self.switches_off {
            // Early too, so that a session that has ended does not use up the news of a cut.
            self.session.check()?;
            held.place = Some(device.take_place(&self.command)?);
        }
        if let Some(tenant) = &self.tenant {
            let lease = json!({"lease": tenant.lease, "epoch": tenant.epoch});
            operation.amend(|receipt| drop(receipt.vendor.other.insert("lease".to_owned(), lease)));
        }

        let has_lock = self.take_lock(held).await?;
        let takes_turn = operation.nature.effectful
            && !operation.nature.long_running
            && self.binding.concurrency == Concurrency::Shared;
        let mut seen = self.see(has_lock && !takes_turn).await?;
        let intent = operation.nature.effectful.then(|| {
            let (receipt, idempotent) = (operation.receipt(), self.binding.idempotent);
            Entry::intent(&Intent {
                receipt,
                idempotent,
            })
        });
        let ticket = self.decide(&mut seen, has_lock, |live, request, moment| {
            held.spent = envelope::admit(rules, &mut live.ledger, request, &command, moment)?;
            live.dirty |= held.spent.changed;
            self.drive(live);
            Ok(intent.map(|intent| device.file(live, intent)))
        })?;
        operation.step(StepKind::Checked);

        let admitted = Instant::now();
        if let Some(mut ticket) = ticket {
            reach(CrashPoint::BeforeIntent);
            ticket.written().await.map_err(Halt::Unrecorded)?;
            reach(CrashPoint::AfterIntent);
            operation.step(StepKind::Journalled);
        }
        if takes_turn {
            held.turn = Some(self.patiently(device.seat.turn.lock()).await?);
        }
        if takes_turn || admitted.elapsed() > STILL_FRESH {
            seen = self.see(true).await?;
        }
        let (dispatches, former) = self.decide(&mut seen, has_lock, |live, request, moment| {
            envelope::confirm(rules, &live.ledger, request, &command, moment)?;
            self.check_wanted()?;
            self.dispatch(live);
            Ok((live.dispatches, self.take_over(live)))
        })?;
        let before = seen.look;
        Ok(Cleared {
            command,
            before,
            dispatches,
            former,
        })
    }

    fn request(&self, live: &Live) -> Request<'_> {
        let held = self.tenant.as_ref().map(|tenant| tenant.lease.as_str());
        Request {
            binding: &self.binding,
            command: &self.command,
            input_digest: self.operation.input_digest,
            lease: held.or(self.command.lease.as_deref()),
            age_ms: millis(self.arrival.sent.elapsed()),
            date: self.device.bench.now(),
            sent_before_stop: live.stopped_since(self.arrival),
            switches_off: self.switches_off,
        }
    }

    fn decide<T>(
        &self,
        seen: &mut Seen,
        has_lock: bool,
        decision: impl FnOnce(&mut Live, Request, Moment) -> Result<T, MhsError>,
    ) -> Result<T, MhsError> {
        seen.look.age();
        self.device.update(|live| {
            let moment = Moment {
                now_ms: self.device.bench.journal.running_ms(),
                revision: live.revision,
                readings: &seen.look.readings,
                interlocks: &seen.interlocks,
                occupancy: &live.occupancy(has_lock),
                overdue: self.arrival.is_overdue(),
            };
            decision(live, self.request(live), moment)
        })
    }

    /// False if the command needs the device lock and another has it. That refusal comes last
    /// in the order of checks, but the lock comes first, so that what is read stays true.
    async fn take_lock<'a>(&'a self, held: &mut Held<'a>) -> Result<bool, MhsError> {
        held.lock = match self.binding.concurrency {
            _ if self.operation.nature.urgent => return Ok(true),
            Concurrency::Shared => return Ok(true),
            Concurrency::Serialized => Some(self.patiently(self.device.seat.lock.lock()).await?),
            Concurrency::Exclusive => self.device.seat.lock.try_lock().ok(),
        };
        Ok(held.lock.is_some())
    }

    /// Reads what the checks need and, if `for_revision`, what shows later whether it changed.
    async fn see(&self, for_revision: bool) -> Result<Seen, MhsError> {
        let (device, binding) = (&self.device, &self.binding);
        let guarded = !binding.guards.slew.is_empty() || !binding.guards.preconditions.is_empty();
        let compares =
            for_revision && matches!(binding.purpose, Purpose::Effect | Purpose::TestHook);
        let read = async {
            let look = match guarded || compares {
                true => device.refresh().await,
                false => Look::blind(),
            };
            let interlocks = match self.operation.nature.gates.is_empty() {
                true => Interlocks::new(),
                false => device.interlocks(self.arrival.deadline).await,
            };
            Seen { look, interlocks }
        };
        self.patiently(read).await
    }

    /// Waits for something before dispatch, unless the deadline or a stop comes first.
    async fn patiently<T>(&self, wait: impl Future<Output = T>) -> Result<T, MhsError> {
        tokio::select! {
            biased;
            done = wait => return Ok(done),
            () = self.operation.cancel.cancelled() => {}
            () = sleep_until(self.arrival.deadline) => {}
        }
        if self.operation.nature.effectful {
            let live = self.device.live();
            envelope::check_unlatched(
                live.ledger.latch.as_ref(),
                live.stopped_since(self.arrival),
            )?;
        }
        self.check_wanted()?;
        Err(envelope::overdue())
    }

    /// Nothing is dispatched for a session that ended, or after the device was made safe.
    fn check_wanted(&self) -> Result<(), MhsError> {
        if let Some(why) = self.operation.interruption() {
            let message = format!("nothing was sent, because of this: {}", why.reason);
            let aborted = MhsError::new(Code::OutcomeAborted, message);
            return Err(why
                .failure
                .unwrap_or(aborted.reason("cancelled_before_dispatch")));
        }
        match self.operation.nature.urgent {
            true => Ok(()),
            false => self.session.check(),
        }
    }

    fn drive(&self, live: &mut Live) {
        if self.operation.nature.effectful {
            live.driving = Some(Driving {
                session: self.session.clone(),
                route: self.arrival.route,
                since: Instant::now(),
            });
        }
    }

    fn dispatch(&self, live: &mut Live) {
        let nature = &self.operation.nature;
        self.operation.dispatch();
        if nature.effectful || nature.urgent {
            live.dispatches += 1;
            live.dirty |= live.ledger.overwrite(Some(&self.binding.resource));
        }
        if nature.urgent && live.acting().next().is_some() {
            let reason = format!("stopped by {}", self.binding.capability_id);
            let why = Interruption::new(&self.operation.principal, reason);
            let why = why.asked_by(Some(self.command.by.recipient()));
            let loss = self.device.interrupt(live, &why).loss;
            self.operation.amend(|receipt| loss.enter_if_cut(receipt));
        }
    }
}
