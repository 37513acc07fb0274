//! The order of checks (CORE-060, steps 5 to 12), as plain functions of a device's ledger,
//! a command and what was just read. Nothing here has a clock, a lock or a socket.

mod guards;
mod ledger;
mod meter;
mod release;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use fabric_schemas::contract::{BindingContract, Checked, Contract, Purpose};
use fabric_schemas::manifest::{Authority, InterlockReading, InterlockState, Mode};
use fabric_schemas::{Code, CommandId, MhsError, OperationId, SessionId};
use serde_json::Value;

pub use self::guards::{Readings, Shown, read_back};
pub use self::ledger::{Disturbance, Latch, Ledger, Spent, Unsettled};
pub use self::release::{Release, check_release};

/// Interlock states by id. One that is missing is unknown.
pub type Interlocks = BTreeMap<String, InterlockState>;

/// What never changes about a device while its bench runs.
pub struct Rules {
    pub contract: Contract,
    pub armed: bool,
}

/// A command whose binding has been resolved, without its input.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub binding: &'a BindingContract,
    pub command_id: CommandId,
    pub session_id: &'a SessionId,
    pub expected_revision: Option<u64>,
    pub lease: Option<&'a str>,
    /// It left its member before the device's latest stop.
    pub sent_before_stop: bool,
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

/// Steps 5 to 9: all that can be decided without asking the instrument.
pub fn screen(
    rules: &Rules,
    latch: Option<&Latch>,
    request: Request,
    input: Value,
) -> Result<Checked, MhsError> {
    check_latch(latch, request)?;
    check_mode(rules, request.binding)?;
    request.binding.check(input)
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
    check_latch(ledger.latch.as_ref(), request)?;
    let swings = guards::check_slew(ledger, binding, command, moment)?;
    let mut draws = guards::check_rates(ledger, binding, command, moment.now_ms)?;
    check_permit(request)?;
    draws.extend(meter::check_budgets(
        &rules.contract,
        ledger,
        request,
        command,
        moment.now_ms,
    )?);
    confirm(rules, ledger, request, command, moment)?;
    Ok(ledger.spend(request, swings, draws, moment.now_ms))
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
    check_latch(ledger.latch.as_ref(), request)?;
    let blocking = not_closed(&rules.contract, &binding.interlocks, moment.interlocks);
    if !blocking.is_empty() {
        return Err(interlock_error(blocking));
    }
    guards::check_preconditions(binding, command, moment.readings)?;
    check_hold(ledger, binding)?;
    check_occupancy(binding, moment.occupancy)?;
    check_revision(request.expected_revision, moment.revision)?;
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
        let message = format!(
            "{} stopped the device at {}: {}",
            latch.engaged_by, latch.engaged_at, latch.reason
        );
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

fn check_mode(rules: &Rules, binding: &BindingContract) -> Result<(), MhsError> {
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
    if description.mode.is_physical() && !rules.armed {
        let message = "the device is not armed, so nothing may move it";
        return Err(MhsError::new(Code::HardwareDisabled, message).reason("not_armed"));
    }
    Ok(())
}

pub fn read_only() -> MhsError {
    MhsError::new(Code::ReadOnly, "a replay device only plays its recording")
}

/// This version issues neither permits nor leases, so whatever needs or names one is refused.
fn check_permit(request: Request) -> Result<(), MhsError> {
    if request.binding.purpose != Purpose::Effect {
        return Ok(());
    }
    if request.binding.requires_permit {
        let message = format!(
            "{} needs a permit, and the bench holds none for this command",
            request.binding.capability_id
        );
        return Err(MhsError::new(Code::PermitInvalid, message).reason("permit_required"));
    }
    if request.lease.is_some() {
        let mut error = MhsError::new(Code::LeaseConflict, "the bench knows no such lease");
        error.retryable = false;
        return Err(error.remedy("Send the command without `lease`."));
    }
    Ok(())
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

fn check_occupancy(binding: &BindingContract, occupancy: &Occupancy) -> Result<(), MhsError> {
    match occupancy {
        Occupancy::Securing if binding.purpose != Purpose::Effect => Ok(()),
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
