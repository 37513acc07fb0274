//! The order of checks (CORE-060, steps 5 to 12), as plain functions of a device's ledger,
//! a command and what was just read. Nothing here has a clock, a lock or a socket.

mod cuts;
mod guards;
mod ledger;
mod meter;
mod output;
mod permit;
mod release;
mod settings;
mod showing;
mod standing;
#[cfg(test)]
mod tests;
mod twin;

use std::collections::BTreeMap;

use fabric_envelope::contract::{BindingContract, Checked, Contract};
use fabric_proto::bench::Command;
use fabric_schemas::manifest::{
    Authority, Calibration, InterlockReading, InterlockState, Mode, WhenOverdue,
};
use fabric_schemas::owner::check_uninterrupted;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::status::ActiveStop;
use fabric_schemas::{CapabilityId, Code, Digest, MhsError, OperationId, Timestamp};

pub use self::cuts::UntoldCuts;
pub use self::guards::{Readings, Shown, guarded_fields, read_back, why_not_good};
pub use self::guards::{is_slew, may_show, passes_after, present_number};
pub use self::ledger::{Disturbance, Latch, Ledger, Spent, Unsettled};
pub use self::output::{Aim, Left, Output, Owner};
pub use self::release::{Release, check_release};
pub use self::settings::{excess, settings_put_to_work};
use self::showing::SafeFields;
pub use self::showing::Showing;
pub use self::twin::Twin;

/// Interlock states by id. One that is missing is unknown.
pub type Interlocks = BTreeMap<String, InterlockState>;

/// What only a reload changes about a device.
pub struct Rules {
    pub contract: Contract,
    /// What the bench's file says. An operator's word stands in its place.
    pub armed: bool,
    pub(crate) safe_fields: SafeFields,
}

impl Rules {
    pub fn new(contract: Contract, armed: bool) -> Self {
        Self {
            safe_fields: SafeFields::of(contract.description()),
            contract,
            armed,
        }
    }

    pub fn overdue_calibration(&self, date: Timestamp) -> Option<Calibration> {
        let calibration = self.contract.description().fabric.calibration;
        calibration.filter(|calibration| calibration.is_overdue(date))
    }
}

/// How much of a command is being checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole,
    /// It spends the permit, and is refused if the ramp's first step would be for good.
    RampStart {
        /// Every step is nearer to the safe state than the last, so it needs no permit.
        ends_safe: bool,
    },
    /// What concerns the caller was checked at the start. From then on a ramp is supervised as other
    /// long work is.
    RampStep,
}

impl Part {
    pub fn is_ramp_start(self) -> bool {
        matches!(self, Self::RampStart { .. })
    }
}

/// A command whose binding has been resolved.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub binding: &'a BindingContract,
    /// Its input has been taken out, to be checked.
    pub command: &'a Command,
    pub input_digest: Digest,
    pub part: Part,
    /// The lease that it names, or that its session held when it arrived.
    pub lease: Option<&'a str>,
    pub cuts: &'a UntoldCuts,
    /// Since it left its member.
    pub age_ms: u64,
    /// It left its member before the device's latest stop.
    pub sent_before_stop: bool,
    /// It sets only safe values, so none of the guards against doing harm applies to it.
    pub switches_off: bool,
    /// The later of the facility's date and this host's. Only a calibration is held to it.
    pub date: Timestamp,
}

/// The device at the moment of decision.
#[derive(Clone, Copy)]
pub struct Moment<'a> {
    /// On the bench's running-time clock, which stands still while the bench is down.
    pub now_ms: u64,
    pub revision: u64,
    pub readings: &'a Readings,
    pub interlocks: &'a Interlocks,
    pub occupancy: &'a Occupancy,
    pub overdue: bool,
}

/// Whether the command has the device to the degree that its concurrency class needs.
#[derive(Clone, Debug, PartialEq)]
pub enum Occupancy {
    Free,
    /// Another command holds the device lock.
    Busy(Option<OperationId>),
    /// The stop path is running, or has yet to succeed.
    Securing,
}

/// Steps 5 and 6: whether this caller may use the device at all now. The input's own checks
/// (steps 7 to 9) follow, and need no instrument either.
pub fn screen(
    rules: &Rules,
    ledger: &Ledger,
    request: Request,
    now_ms: u64,
) -> Result<(), MhsError> {
    check_latch(ledger.latch.as_ref(), request)?;
    check_mode(rules, ledger, request.binding)?;
    if request.part == Part::RampStep {
        return Ok(());
    }
    if !request.binding.purpose.is_stop() && request.binding.purpose != Purpose::Read {
        let is_step = request.command.clearance.term.is_some();
        (ledger.standing).check_lease(&request.command.by, request.lease, is_step, now_ms)?;
        (ledger.standing).check_term(request.command)?;
    }
    check_calibration(rules, request)
}

/// Whether a permit for this input could be used as things stand.
pub fn preview(rules: &Rules, ledger: &Ledger, binding: &BindingContract) -> Result<(), MhsError> {
    check_unlatched(ledger.latch.as_ref(), false)?;
    check_mode(rules, ledger, binding)
}

/// The remaining steps. If they pass, the command's draws are entered in the ledger;
/// a refusal leaves the ledger as it was.
pub fn admit(
    rules: &Rules,
    ledger: &mut Ledger,
    request: Request,
    command: &Checked,
    moment: Moment,
) -> Result<Spent, MhsError> {
    let binding = request.binding;
    if request.switches_off {
        return confirm(rules, ledger, request, command, moment).map(|()| Spent::default());
    }
    screen(rules, ledger, request, moment.now_ms)?;
    let swings = guards::check_slew(ledger, binding, command, moment);
    let mut swings = unless_it_can_wait(request, swings)?;
    let draws = guards::check_rates(ledger, binding, command, moment.now_ms);
    let mut draws = unless_it_can_wait(request, draws)?;
    let permit = match request.part {
        Part::RampStep | Part::RampStart { ends_safe: true } => None,
        _ => permit::check(ledger, request)?,
    };
    draws.extend(meter::check_budgets(
        &rules.contract,
        ledger,
        request,
        command,
        moment.now_ms,
    )?);
    confirm(rules, ledger, request, command, moment)?;
    if request.part.is_ramp_start() {
        swings.clear();
        draws.clear();
    }
    Ok(ledger.spend(request, permit, swings, draws, moment.now_ms))
}

/// A ramp may start before its first step would pass.
fn unless_it_can_wait<T>(
    request: Request,
    verdict: Result<Vec<T>, MhsError>,
) -> Result<Vec<T>, MhsError> {
    match verdict {
        Err(it) if request.part.is_ramp_start() && passes_after(&it).is_some() => Ok(Vec::new()),
        other => other,
    }
}

/// The checks that can go stale while an intent is written: repeated just before dispatch.
pub fn confirm(
    rules: &Rules,
    ledger: &Ledger,
    request: Request,
    command: &Checked,
    moment: Moment,
) -> Result<(), MhsError> {
    let binding = request.binding;
    screen(rules, ledger, request, moment.now_ms)?;
    let is_new = request.part != Part::RampStep;
    if !request.switches_off {
        if is_new {
            permit::check_current(request)?;
        }
        check_interlocks(rules, binding, moment.interlocks)?;
        guards::check_preconditions(binding, command, moment.readings)?;
        check_hold(ledger, binding)?;
        if is_new {
            check_cuts(request)?;
            check_alarms(rules, ledger, request, command)?;
        }
        settings::check(&rules.contract, binding, command, moment.readings)?;
    }
    check_occupancy(request, moment.occupancy)?;
    let expected_revision = request.command.expected_revision.filter(|_| is_new);
    check_revision(expected_revision, moment.revision)?;
    if moment.overdue {
        return Err(overdue());
    }
    Ok(())
}

pub fn overdue() -> MhsError {
    let message = "the deadline passed before the command was dispatched; nothing was sent";
    MhsError::new(Code::OutcomeTimeout, message)
        .reason("deadline_exceeded_before_dispatch")
        .remedy("Send it again, with a longer `deadline_ms` if it must wait its turn.")
        .may_retry()
}

/// Reads, stops and safe-state actions pass a latch (CORE-075). So do test hooks, because
/// a simulated door must be able to close before a reset.
fn check_latch(latch: Option<&Latch>, request: Request) -> Result<(), MhsError> {
    match request.binding.purpose {
        Purpose::Effect => check_unlatched(latch, request.sent_before_stop),
        _ => Ok(()),
    }
}

pub fn check_unlatched(latch: Option<&Latch>, sent_before_stop: bool) -> Result<(), MhsError> {
    if let Some(latch) = latch {
        let describe = |stop: &ActiveStop| {
            let (by, at) = (&stop.engaged_by, stop.engaged_at);
            format!("{by} stopped the device at {at}: {}", stop.reason)
        };
        let shown = [&latch.first].into_iter().chain(latch.later.last());
        let message = Vec::from_iter(shown.map(describe)).join("; and ");
        return Err(MhsError::new(Code::EstopEngaged, message));
    }
    if sent_before_stop {
        let message = "the command was sent before the device's latest stop";
        return Err(MhsError::new(Code::EstopEngaged, message)
            .reason("sent_before_stop")
            .remedy("Read the device, and send a new command if it is still wanted."));
    }
    Ok(())
}

fn check_mode(rules: &Rules, ledger: &Ledger, binding: &BindingContract) -> Result<(), MhsError> {
    let description = rules.contract.description();
    if description.mode == Mode::Replay {
        return Err(read_only());
    }
    if matches!(
        binding.purpose,
        Purpose::Read | Purpose::Stop | Purpose::EmergencyStop
    ) {
        return Ok(());
    }
    let authority = description
        .fidelity
        .as_ref()
        .and_then(|fidelity| fidelity.authority.get(&binding.resource));
    if description.mode == Mode::Hybrid && authority != Some(&Authority::Model) {
        let message = format!(
            "the hardware is the authority for `{}` of this hybrid device, so it can only be read",
            binding.resource
        );
        return Err(MhsError::new(Code::EnvelopeViolation, message)
            .detail("authority", Authority::Hardware)
            .remedy("Send the command to the hardware device itself."));
    }
    match binding.purpose {
        Purpose::TestHook => Ok(()),
        _ => ledger.check_custody(rules),
    }
}

pub fn read_only() -> MhsError {
    MhsError::new(Code::ReadOnly, "a replay device only plays its recording")
}

/// A device can always be calibrated, and made safe.
fn check_calibration(rules: &Rules, request: Request) -> Result<(), MhsError> {
    let binding = request.binding;
    let relies_on_it = matches!(binding.purpose, Purpose::Effect | Purpose::Read)
        && binding.capability_id != CapabilityId::CALIBRATE
        && !request.switches_off;
    match rules.overdue_calibration(request.date) {
        Some(calibration) if relies_on_it && calibration.overdue == WhenOverdue::Refuse => {
            let message = format!("the device's calibration was due on {}", calibration.due);
            Err(MhsError::new(Code::PreconditionUnmet, message)
                .reason("calibration_overdue")
                .remedy("Have it calibrated, and the new date entered in the bench's file."))
        }
        _ => Ok(()),
    }
}

/// Those of the interlocks `ids` that do not read `closed`.
pub fn not_closed<'a>(
    contract: &Contract,
    ids: impl IntoIterator<Item = &'a String>,
    states: &Interlocks,
) -> Vec<InterlockReading> {
    let declared = &contract.description().safety.interlocks;
    let reading = |id: &String| InterlockReading {
        id: id.clone(),
        state: states.get(id).copied().unwrap_or_default(),
        description: (declared.iter().find(|interlock| interlock.id == *id))
            .map(|interlock| interlock.description.clone())
            .unwrap_or_default(),
    };
    let readings = ids.into_iter().map(reading);
    readings
        .filter(|reading| reading.state != InterlockState::Closed)
        .collect()
}

fn check_interlocks(
    rules: &Rules,
    binding: &BindingContract,
    states: &Interlocks,
) -> Result<(), MhsError> {
    let blocking = not_closed(&rules.contract, &binding.interlocks, states);
    match blocking.is_empty() {
        true => Ok(()),
        false => Err(interlock_error(blocking)),
    }
}

pub fn interlock_error(blocking: Vec<InterlockReading>) -> MhsError {
    let mut error = MhsError::new(Code::InterlockOpen, describe_interlocks(&blocking));
    error.interlocks = blocking;
    error
}

fn describe_interlocks(blocking: &[InterlockReading]) -> String {
    let describe = |reading: &InterlockReading| match reading.state {
        InterlockState::Open => format!("the interlock `{}` is open", reading.id),
        _ => format!("the interlock `{}` cannot be read", reading.id),
    };
    let parts: Vec<String> = blocking.iter().map(describe).collect();
    parts.join(", and ")
}

fn check_hold(ledger: &Ledger, binding: &BindingContract) -> Result<(), MhsError> {
    let Some(earlier) = ledger.hold_on(binding) else {
        return Ok(());
    };
    let message = format!(
        "the outcome of the earlier command {} is unknown, and doing it twice is not harmless",
        earlier.command_id
    );
    Err(MhsError::new(Code::PreconditionUnmet, message)
        .reason("outcome_unresolved")
        .detail("command_id", earlier.command_id)
        .remedy("Call `x-fabric.commands.reconcile`, or have an operator look and resolve it."))
}

/// Neither acts nor measures for a caller who believes that an output is still on (P11).
fn check_cuts(request: Request) -> Result<(), MhsError> {
    let command = request.command;
    let is_due = !request.cuts.is_empty() || !command.clearance.cuts.is_empty();
    if !is_due || !matches!(request.binding.purpose, Purpose::Effect | Purpose::Read) {
        return Ok(());
    }
    let caller = command.by.recipient();
    let device = &command.device_id;
    let news = request.cuts.iter();
    let news = news.filter(|cut| cut.is_news_to(&caller, Some(device)));
    let (own, others): (Vec<_>, Vec<_>) = news.partition(|cut| cut.device_id == *device);
    check_uninterrupted(own.into_iter().chain(&command.clearance.cuts).chain(others))
}

fn check_alarms(
    rules: &Rules,
    ledger: &Ledger,
    request: Request,
    command: &Checked,
) -> Result<(), MhsError> {
    let binding = request.binding;
    let acting = ledger.acting_alarm();
    let Some(alarm) = acting.filter(|_| binding.purpose == Purpose::Effect) else {
        return Ok(());
    };
    let device = rules.contract.description();
    if request.part == Part::Whole && settings::ends_alarm(device, ledger, binding, command) {
        return Ok(());
    }
    let (id, found) = (&alarm.id, &alarm.message);
    let message = format!("the alarm `{id}` keeps the device in its safe state: {found}");
    Err(MhsError::new(Code::PreconditionUnmet, message)
        .reason("alarm_active")
        .detail("alarm", id)
        .remedy("It clears when the reading is back in range. A setpoint may be written back within its limits. For any other command, an operator must first run `labfabric alarm shelve` with `--suspend-action`."))
}

fn check_occupancy(request: Request, occupancy: &Occupancy) -> Result<(), MhsError> {
    let may_switch_on = request.binding.purpose == Purpose::Effect && !request.switches_off;
    match occupancy {
        Occupancy::Securing if !may_switch_on => Ok(()),
        other => other.check(),
    }
}

impl Occupancy {
    pub fn check(&self) -> Result<(), MhsError> {
        match self {
            Self::Free => Ok(()),
            Self::Busy(Some(operation)) => {
                let message = format!("the device is busy with the operation {operation}");
                Err(MhsError::new(Code::DeviceBusy, message).detail("operation_id", operation))
            }
            Self::Busy(None) => Err(MhsError::new(
                Code::DeviceBusy,
                "the device is busy with another command",
            )),
            Self::Securing => {
                let message = "the device has not yet confirmed its safe state";
                Err(MhsError::new(Code::DeviceNotReady, message).reason("safe_state_pending"))
            }
        }
    }
}

fn check_revision(expected: Option<u64>, revision: u64) -> Result<(), MhsError> {
    match expected {
        Some(expected) if expected != revision => {
            let message = format!("the device is at revision {revision}, not {expected}");
            let mut error = MhsError::new(Code::RevisionConflict, message);
            error.current_revision = Some(revision);
            Err(error)
        }
        _ => Ok(()),
    }
}
