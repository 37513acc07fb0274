//! Spending a permit, once (P7).

use std::collections::BTreeSet;

use fabric_access::permit::Permit;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{Code, MhsError};
use serde::{Deserialize, Serialize};

use super::{Ledger, Request};

const MAX_REMEMBERED: usize = 256;

/// The serials of spent permits. It needs no clock to stay small: when it forgets a serial, it
/// refuses every permit up to that one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SpentPermits {
    up_to: u64,
    above: BTreeSet<u64>,
}

/// What a permit is spent by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stub {
    serial: u64,
    is_approved: bool,
}

impl Stub {
    pub(super) fn of(permit: &Permit) -> Self {
        Self {
            serial: permit.serial,
            is_approved: permit.approvers() > 0,
        }
    }
}

impl SpentPermits {
    fn check(&self, serial: u64) -> Result<(), MhsError> {
        if self.above.contains(&serial) {
            return Err(invalid("permit_spent", "the permit has been used"));
        }
        if serial <= self.up_to {
            let message = format!(
                "{MAX_REMEMBERED} later permits have been used on the device, \
                 so the bench can no longer tell whether this one was"
            );
            return Err(invalid("permit_superseded", message));
        }
        Ok(())
    }

    fn spend(&mut self, serial: u64) {
        self.above.insert(serial);
        if self.above.len() > MAX_REMEMBERED {
            self.up_to = self.above.pop_first().unwrap_or(self.up_to);
        }
    }
}

fn invalid(reason: &str, message: impl Into<String>) -> MhsError {
    MhsError::new(Code::PermitInvalid, message).reason(reason)
}

impl Ledger {
    pub fn check_unspent(&self, permit: &Permit) -> Result<(), MhsError> {
        if permit.subject.stop_epoch != self.stop_epoch {
            let message = "the device has been stopped since the permit was asked for";
            return Err(invalid("permit_revoked", message));
        }
        match Stub::of(permit).is_approved {
            true => self.permits.check(permit.serial),
            false => self.rule_permits.check(permit.serial),
        }
    }

    pub(super) fn spend_permit(&mut self, stub: Stub) {
        self.spent_like(stub).spend(stub.serial);
    }

    pub(super) fn give_permit_back(&mut self, stub: Stub) {
        self.spent_like(stub).above.remove(&stub.serial);
    }

    fn spent_like(&mut self, stub: Stub) -> &mut SpentPermits {
        match stub.is_approved {
            true => &mut self.permits,
            false => &mut self.rule_permits,
        }
    }
}

/// The permit that the command would spend. One that is named must hold, needed or not.
pub(super) fn check<'a>(
    ledger: &Ledger,
    request: Request<'a>,
) -> Result<Option<&'a Permit>, MhsError> {
    let (binding, command) = (request.binding, request.command);
    let needed = (command.clearance.approvers).max(binding.requires_permit.into());
    if binding.purpose != Purpose::Effect || needed == 0 && command.permit_id.is_none() {
        return Ok(None);
    }
    if command.permit_id.is_none() {
        let message = format!("{} needs a permit", binding.capability_id);
        return Err(invalid("permit_required", message));
    }
    let Some((permit, _)) = &command.clearance.permit else {
        let message = "this principal has no such permit, or it has expired";
        return Err(invalid("permit_unknown", message));
    };
    let subject = &permit.subject;
    let is_for_binding = subject.device_id == command.device_id
        && subject.capability_id == binding.capability_id
        && subject.resource.as_ref() == Some(&binding.resource);
    for (holds, what) in [
        (subject.principal == command.by.principal.id, "principal"),
        (
            subject.session_id.as_ref() == Some(&command.by.session_id),
            "session",
        ),
        (is_for_binding, "binding"),
        (subject.input_digest == request.input_digest, "input"),
    ] {
        if !holds {
            let message = format!("the permit is for another {what}");
            return Err(invalid("permit_mismatch", message).detail("mismatch", what));
        }
    }
    if permit.approvers() < needed.into() {
        let message = format!("the command needs a permit that {needed} operators approved");
        return Err(invalid("permit_unapproved", message));
    }
    ledger.check_unspent(permit)?;
    check_current(request)?;
    Ok(Some(permit))
}

/// A permit can run out while its command waits.
pub(super) fn check_current(request: Request) -> Result<(), MhsError> {
    match request.command.clearance.permit {
        Some((_, remaining_ms))
            if request.binding.purpose == Purpose::Effect && request.age_ms >= remaining_ms =>
        {
            Err(invalid("permit_expired", "the permit has expired"))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_that_is_forgotten_stays_spent() {
        let mut spent = SpentPermits::default();
        let serials = (1..=1000).map(|n| n * 7 % 1009);
        for serial in serials.clone() {
            if spent.check(serial).is_ok() {
                spent.spend(serial);
            }
        }
        assert!(serials.clone().all(|serial| spent.check(serial).is_err()));
        assert!(spent.above.len() <= MAX_REMEMBERED && spent.check(1009).is_ok());
    }
}
