//! From a command's claim to its dispatch: the envelope, the durable intent, and the envelope again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_access::quota::{AuditEvent, Limit};
use fabric_envelope::contract::{Checked, Course};
use fabric_schemas::manifest::Concurrency;
use fabric_schemas::principal::WirePrincipal;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::StepKind;
use fabric_schemas::{CapabilityId, Code, MhsError, json};
use serde_json::json;

use super::job::{Dispatch, Job, setting_of};
use super::needs;
use crate::context::{Context, Step, Ticket};
use crate::device::{Controller, Device, Interruption, PendingInterlocks, PendingScan, Scan};
use crate::envelope::{self, Interlocks, Moment, Occupancy, Part};
use crate::journal::{Entry, Intent};
use crate::safety::{safe_state, trips};

/// If writing the intent takes longer, the device is read again before dispatch.
const STILL_FRESH: Duration = Duration::from_millis(100);

/// Why a command ends without having actuated.
pub enum Halt {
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

pub struct Admission {
    checked: Arc<Checked>,
    /// False if the command needs the device lock and another has it. That refusal comes last in
    /// the order of checks, but the lock is taken first, so that what is read stays true.
    has_lock: bool,
    /// It waits for the device's turn once its intent is durable.
    takes_turn: bool,
    /// The envelope has passed it once, and it has spent what it draws.
    is_admitted: bool,
    /// The device as it was last read.
    scan: Scan,
    interlocks: Interlocks,
    /// Once the start of a ramp is admitted: its course, and its first step.
    ramp: Option<(Course, Arc<Checked>)>,
    phase: Phase,
}

enum Phase {
    AwaitingLock,
    ReadingState(PendingScan),
    ReadingInterlocks(PendingInterlocks),
    /// The envelope comes next: for the first time, or just before dispatch.
    Checking,
    WritingIntent {
        ticket: Ticket,
        since: Instant,
    },
    AwaitingTurn,
}

impl Admission {
    /// Runs the checks that need no instrument.
    pub fn begin(
        job: &mut Job,
        checked: Result<Arc<Checked>, MhsError>,
        device: &mut Device,
        cx: &mut Context,
    ) -> Result<Self, Halt> {
        let class = job.class;
        if !class.urgent {
            device.check_serving(&job.installed)?;
        }
        let request = job.request(device, cx);
        envelope::screen(device.rules(), device.ledger(), request, cx.now.running_ms)?;
        let checked = checked?;
        if let Some(ramp) = job.command.ramp {
            job.binding.check_ramp(&checked, ramp)?;
        }
        if let Some(objection) = job.command.clearance.objection.take()
            && !class.urgent
        {
            return Err(objection.into());
        }
        if !class.urgent && !job.switches_off {
            // Early too, so that a session that has ended does not use up the news of a cut.
            (cx.sessions).check(&job.command.by.session_id, cx.now.instant)?;
            count_in_workload(job, device, cx)?;
        }
        if let Some(holder) = &job.lease_holder {
            let lease = json!({"lease": holder.lease, "epoch": holder.epoch});
            let notes = &mut device.open[job.id].receipt_mut().vendor.other;
            notes.insert("lease".to_owned(), lease);
        }

        let concurrency = concurrency_beside_ramps(job, device, cx);
        let mut admission = Self {
            takes_turn: class.effectful
                && !class.long_running
                && concurrency == Concurrency::Shared,
            ..Self::new(checked, cx)
        };
        match concurrency {
            _ if class.urgent => {}
            Concurrency::Shared => {}
            Concurrency::Exclusive => admission.has_lock = device.locks.try_lock(job.stamp),
            Concurrency::Serialized => {
                device.locks.queue_for_lock(job.stamp);
                return Ok(admission);
            }
        }
        admission.phase = admission.read_state(job, device, cx);
        Ok(admission)
    }

    /// For a step of a ramp, which holds the device already.
    pub fn of_step(job: &Job, step: Arc<Checked>, device: &Device, cx: &mut Context) -> Self {
        let mut admission = Self::new(step, cx);
        admission.phase = admission.read_state(job, device, cx);
        admission
    }

    /// The device as it was last read.
    pub fn scan(&self) -> &Scan {
        &self.scan
    }

    fn new(checked: Arc<Checked>, cx: &mut Context) -> Self {
        Self {
            checked,
            has_lock: true,
            takes_turn: false,
            is_admitted: false,
            scan: Scan::empty(cx),
            interlocks: Interlocks::new(),
            ramp: None,
            phase: Phase::AwaitingLock,
        }
    }

    pub fn step(
        &mut self,
        job: &mut Job,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Result<Step<Dispatch>, Halt>> {
        let next = match &mut self.phase {
            Phase::AwaitingLock => {
                let is_held = device.locks.has_lock(job.stamp);
                is_held.then(|| self.read_state(job, device, cx))
            }
            Phase::AwaitingTurn => {
                let is_held = device.locks.has_turn(job.stamp);
                is_held.then(|| self.read_state(job, device, cx))
            }
            Phase::ReadingState(scan) => scan.poll(&mut device.instrument, cx).and_then(|scan| {
                trips::notice_scan(device, &scan, cx);
                self.scan = scan;
                let is_in_time = cx.now.instant < job.arrival.deadline;
                is_in_time.then(|| read_interlocks(job, device, cx))
            }),
            Phase::ReadingInterlocks(interlocks) => interlocks.poll(cx).map(|states| {
                device.activity.note_interlocks(states, cx);
                self.interlocks.clone_from(states);
                Phase::Checking
            }),
            Phase::Checking if self.is_admitted => {
                return Some(self.dispatch(job, device, cx).map(Step::Finished));
            }
            Phase::Checking => match self.admit(job, device, cx) {
                Ok(next) => Some(next),
                Err(refusal) => return Some(Err(refusal.into())),
            },
            // Neither a stop nor the deadline ends this wait: the receipt must follow the intent.
            Phase::WritingIntent { ticket, since } => {
                if let Err(error) = ticket.poll(cx)? {
                    return Some(Err(Halt::Unrecorded(error)));
                }
                device.open[job.id].note_step(StepKind::Journalled, cx);
                Some(if self.takes_turn {
                    device.locks.queue_for_turn(job.stamp);
                    Phase::AwaitingTurn
                } else if cx.since(*since) > STILL_FRESH {
                    self.read_state(job, device, cx)
                } else {
                    Phase::Checking
                })
            }
        };
        match next {
            Some(next) => {
                self.phase = next;
                Some(Ok(Step::Moved))
            }
            None => give_up_waiting(job, device, cx).map(|refusal| Err(refusal.into())),
        }
    }

    /// Reads what the checks need. The last read before dispatch also shows later whether the
    /// command changed anything.
    fn read_state(&self, job: &Job, device: &Device, cx: &mut Context) -> Phase {
        let (guards, purpose) = (&job.binding.guards, job.binding.purpose);
        let is_guarded = !guards.slew.is_empty() || !guards.preconditions.is_empty();
        let may_be_last = self.is_admitted || self.has_lock && !self.takes_turn;
        let shows_change = may_be_last && matches!(purpose, Purpose::Effect | Purpose::TestHook);
        match is_guarded || shows_change || job.part.is_ramp_start() {
            true => {
                let mut needed = envelope::guarded_fields(&job.binding, &self.checked);
                if job.part.is_ramp_start() {
                    for field in self.checked.fields().keys() {
                        needed.insert(job.binding.shown_as(field).to_owned());
                        if job.is_permit_waived {
                            needed.insert(setting_of(&job.binding, field).to_owned());
                        }
                    }
                }
                let deadline = Some(job.arrival.deadline);
                let instrument = &device.instrument;
                let Some(fields) = needs::before(job, &self.checked, device, cx) else {
                    return Phase::ReadingState(instrument.scan_for(&needed, deadline, cx));
                };
                let conditions = guards.preconditions.iter();
                let guarded = conditions.filter_map(|it| it.resource.as_ref());
                let guarded = guarded.chain([&job.binding.resource]);
                Phase::ReadingState(instrument.scan_only(fields, guarded, &needed, deadline, cx))
            }
            false => read_interlocks(job, device, cx),
        }
    }

    fn moment<'a>(
        &'a self,
        job: &Job,
        device: &Device,
        occupancy: &'a Occupancy,
        cx: &Context,
    ) -> Moment<'a> {
        Moment {
            now_ms: cx.now.running_ms,
            revision: device.record.revision,
            readings: &self.scan.readings,
            interlocks: &self.interlocks,
            occupancy,
            overdue: cx.now.instant >= job.arrival.deadline,
        }
    }

    fn plan_ramp(&self, job: &Job) -> Result<Option<(Course, Arc<Checked>)>, MhsError> {
        let (Some(ramp), Part::RampStart { .. }) = (job.command.ramp, job.part) else {
            return Ok(None);
        };
        let (binding, readings) = (&job.binding, &self.scan.readings);
        let present = |field: &str| envelope::present_number(readings, &binding.resource, field);
        let course = binding.plan_ramp(&self.checked, ramp, present)?;
        let first = course.next_step(binding)?;
        if job.is_permit_waived {
            let setting = |input: &str| present(setting_of(binding, input));
            check_lowers(&first, &self.checked, setting)?;
        }
        Ok(Some((course, Arc::new(first))))
    }

    /// Passes the envelope, and writes the intent together with all that the command spends.
    fn admit(
        &mut self,
        job: &mut Job,
        device: &mut Device,
        cx: &mut Context,
    ) -> Result<Phase, MhsError> {
        self.scan.age(cx.now.instant);
        self.ramp = self.plan_ramp(job)?;
        let checked = self.ramp.as_ref().map_or(&self.checked, |(_, first)| first);
        let (rules, occupancy) = (device.rules().clone(), device.occupancy(self.has_lock));
        let moment = self.moment(job, device, &occupancy, cx);
        let request = job.request(device, cx);
        job.spent = device
            .record
            .spend(|ledger| envelope::admit(&rules, ledger, request, checked, moment))?;
        self.is_admitted = true;

        let operation = &mut device.open[job.id];
        operation.note_step(StepKind::Checked, cx);
        if !job.class.effectful {
            return Ok(Phase::Checking);
        }
        let intent = Intent {
            receipt: operation.receipt().clone(),
            idempotent: job.binding.idempotent,
        };
        // A ramp's own steps are no sign of life from its caller, and must not feed the watchdog.
        if job.part != Part::RampStep {
            device.activity.set_controller(Some(Controller {
                session_id: job.command.by.session_id.clone(),
                route: job.arrival.route,
                since: cx.now.instant,
            }));
        }
        Ok(Phase::WritingIntent {
            ticket: device.commit(Entry::Intent(intent), cx),
            since: cx.now.instant,
        })
    }

    /// Repeats the checks that can have gone stale. The driver is called in the same step, so a
    /// stop either refuses the command here, or finds it running and cancels it.
    fn dispatch(
        &mut self,
        job: &Job,
        device: &mut Device,
        cx: &mut Context,
    ) -> Result<Dispatch, Halt> {
        self.scan.age(cx.now.instant);
        let occupancy = device.occupancy(self.has_lock);
        let moment = self.moment(job, device, &occupancy, cx);
        let (ledger, request) = (device.ledger(), job.request(device, cx));
        envelope::confirm(device.rules(), ledger, request, &self.checked, moment)?;
        check_wanted(job, device, cx)?;

        let mut dispatch = Dispatch {
            checked: self.checked.clone(),
            before: match self.scan.is_partial {
                true => device.instrument.known_hash(cx),
                false => self.scan.hash(device.contract()),
            },
            number: device.activity.dispatches(),
            former: None,
            ramp: self.ramp.take(),
        };
        if job.part == Part::RampStep {
            device.open[job.id].note_step(StepKind::Dispatched, cx);
            return Ok(dispatch);
        }
        device.open[job.id].dispatch(cx);
        if job.class.effectful || job.class.urgent {
            device.activity.note_dispatch();
            (device.record).update(|ledger| ledger.overwrite(Some(&job.binding.resource)));
        }
        if job.class.urgent && device.open.is_any_acting() {
            let by = &job.command.by;
            let reason = format!("stopped by {}", job.binding.capability_id);
            let why = Interruption::new(&by.principal, reason).asked_by(Some(by.recipient()));
            let loss = safe_state::interrupt(device, &why, cx).loss;
            loss.enter_if_cut(device.open[job.id].receipt_mut());
        }
        dispatch.number = device.activity.dispatches();
        dispatch.former = job.take_output_over(device, cx);
        Ok(dispatch)
    }
}

/// A ramp has its device to itself, since its next step would undo another's write. A write that
/// only switches off is never refused for it: it ends the ramp, and follows it.
fn concurrency_beside_ramps(job: &Job, device: &mut Device, cx: &mut Context) -> Concurrency {
    let ramps = device
        .open
        .iter()
        .filter(|it| it.is_ramp() && !it.has_ended());
    let ramps: Vec<_> = ramps.map(|it| it.receipt().command_id).collect();
    match job.binding.concurrency {
        usual if ramps.is_empty() || !job.class.effectful => usual,
        _ if job.switches_off => {
            let by = &job.command.by;
            let reason = format!("{} switched it off", by.principal.id);
            let why = Interruption::new(&by.principal, reason).asked_by(Some(by.recipient()));
            for ramp in ramps {
                safe_state::cancel(device, ramp, &why, cx);
            }
            // The safe state ends all of the device's commands, but this one asked for it.
            device.open[job.id].spare();
            Concurrency::Serialized
        }
        Concurrency::Shared => Concurrency::Exclusive,
        usual => usual,
    }
}

/// A ramp may start from a measurement, such as a furnace's temperature, that is further from the
/// safe value than the setting is. Its first step would then turn the device up.
fn check_lowers(
    first: &Checked,
    safe: &Checked,
    setting: impl Fn(&str) -> Result<f64, MhsError>,
) -> Result<(), MhsError> {
    for field in safe.fields().keys() {
        let (Some(step), Some(safe)) = (first.number(field), safe.number(field)) else {
            continue;
        };
        let setting = setting(field)?;
        if !(safe.min(setting)..=safe.max(setting)).contains(&step) {
            let message = format!(
                "{field} is set to {setting}, and the ramp would begin by setting {step}, which \
                 needs a permit"
            );
            let error = MhsError::new(Code::PermitInvalid, message).reason("permit_required");
            return Err(error.remedy("Write the safe value with no ramp."));
        }
    }
    Ok(())
}

fn read_interlocks(job: &Job, device: &Device, cx: &mut Context) -> Phase {
    if device.open[job.id].gates.is_empty() {
        return Phase::Checking;
    }
    Phase::ReadingInterlocks(device.instrument.read_interlocks(job.arrival.deadline, cx))
}

/// The refusal of a command that waits for its device, once a stop or its deadline has come.
fn give_up_waiting(job: &Job, device: &Device, cx: &mut Context) -> Option<MhsError> {
    if device.open[job.id].interruption().is_none() {
        cx.wait_until(job.arrival.deadline)?;
    }
    let latch = device.ledger().latch.as_ref();
    let stopped = envelope::check_unlatched(latch, device.safety.has_overtaken(job.arrival)).err();
    let refusal = stopped.filter(|_| job.class.effectful);
    let refusal = refusal.or_else(|| check_wanted(job, device, cx).err());
    Some(refusal.unwrap_or_else(envelope::overdue))
}

/// Nothing is dispatched for a session that ended, or after the device was made safe. Nor is
/// anything switched on during a shutdown, which may have found the device off already.
fn check_wanted(job: &Job, device: &Device, cx: &Context) -> Result<(), MhsError> {
    if let Some(why) = device.open[job.id].interruption() {
        let message = format!("nothing was sent, because of this: {}", why.reason);
        let aborted = MhsError::new(Code::OutcomeAborted, message);
        return Err((why.failure()).unwrap_or(aborted.reason("cancelled_before_dispatch")));
    }
    if job.class.effectful && !job.switches_off {
        cx.check_not_shutting_down()?;
    }
    match job.class.urgent || job.part == Part::RampStep {
        true => Ok(()),
        false => (cx.sessions).check(&job.command.by.session_id, cx.now.instant),
    }
}

fn count_in_workload(job: &mut Job, device: &mut Device, cx: &mut Context) -> Result<(), MhsError> {
    let alerts = cx.workload.enter(&job.command, cx.now.instant)?;
    job.is_counted = true;
    if alerts {
        let principal = &job.command.by.principal;
        let soft = job.command.clearance.operations.soft;
        let message = format!("{} has more than {soft} commands under way", principal.id);
        device.warn(&message, cx);
        let limit = Limit::Operations;
        let input = json::to_value(&AuditEvent::Alert { limit, soft });
        let mut receipt = device.own_receipt(CapabilityId::ALERT, input, cx);
        receipt.principal = Some(WirePrincipal::from(principal));
        device.save_note(receipt, cx);
    }
    Ok(())
}
