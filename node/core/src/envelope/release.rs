//! When a latch may be released (CORE-080, CORE-083, CORE-087).

use fabric_envelope::contract::Contract;
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError};

use super::{Interlocks, Latch, Ledger, describe_interlocks, not_closed, overdue};

/// A reset, and the device at the moment of decision.
#[derive(Clone, Copy)]
pub struct Release<'a> {
    pub by: &'a Principal,
    pub interlocks: &'a Interlocks,
    /// The stop path has started since the bench did.
    pub stop_path_started: bool,
    pub stop_path_running: bool,
    pub operation_running: bool,
    /// A stop arrived after the reset left its member.
    pub sent_before_stop: bool,
    /// The stop epoch that its caller was shown.
    pub epoch: Option<u64>,
    pub overdue: bool,
}

pub fn check_release(
    contract: &Contract,
    ledger: &Ledger,
    release: Release,
) -> Result<(), MhsError> {
    let refuse = |reason, message: &str| MhsError::new(Code::ResetRefused, message).reason(reason);
    let description = contract.description();
    if description.mode.is_physical() && !release.by.is_operator() {
        let message = "only an operator may reset a device that drives hardware";
        return Err(MhsError::new(Code::Forbidden, message).reason("operator_required"));
    }
    if ledger.latch.is_none() {
        let error = refuse("not_latched", "the device is not stopped");
        return Err(error.remedy("Nothing needs to be reset: send your command."));
    }
    if let Some(why) = &description.safety.estop.terminal
        && release.stop_path_started
    {
        return Err(
            refuse("terminal_estop", "this device's stop cannot be undone")
                .detail("terminal", why)
                .detail("latched", true)
                .remedy("Restart the bench, and reset the device then."),
        );
    }
    if release.sent_before_stop {
        let message = "the device was stopped again after this reset was sent";
        return Err(refuse("estop_during_reset", message));
    }
    if release
        .epoch
        .is_some_and(|shown| shown != ledger.stop_epoch)
    {
        let message = "the device has been stopped again since you were shown its stops";
        let stops = ledger.latch.as_ref().map(Latch::stops);
        return Err(refuse("estop_during_reset", message)
            .detail("stops", stops)
            .remedy("Look at each stop's reason, and reset again if all are dealt with."));
    }
    if release.operation_running {
        let message = "a command that the stop cancelled has not ended yet";
        return Err(refuse("operation_running", message));
    }
    let interlocks = description.safety.interlocks.iter();
    let required = interlocks.filter(|interlock| !interlock.reset_exempt);
    let blocking = not_closed(contract, required.map(|i| &i.id), release.interlocks);
    if !blocking.is_empty() {
        let mut error = refuse("interlock_open", &describe_interlocks(&blocking));
        error.interlocks = blocking;
        return Err(error);
    }
    if release.stop_path_running {
        let message = "the instrument has not answered the stop yet";
        return Err(refuse("stop_path_pending", message));
    }
    if release.overdue {
        return Err(overdue());
    }
    Ok(())
}
