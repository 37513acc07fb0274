//! A plan learns that an output which it switched on has been cut (P11).

use std::time::{Duration, Instant};

use fabric_schemas::owner::{Cut, INTERRUPTED, check_uninterrupted};
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, DeviceId, MhsError, json};

use super::io::{Exchange, Io};
use super::protocol::{FoundCuts, Reply, Request, wrong_reply};
use crate::state::{AttemptResult, PlanSpec, stopped};

pub(super) const ASK_EVERY: Duration = Duration::from_millis(200);
const CONFIRM_WITHIN: Duration = Duration::from_secs(2);
const MAX_MESSAGE_CHARS: usize = 400;

/// Asks the plan's benches for the cuts that it has not been told of.
#[derive(Default)]
pub(super) struct CutCheck {
    exchange: Exchange,
    /// The plan's error stays in the record for good. So an instrument gets until this time to
    /// confirm a cut, before the error says that it has not.
    confirm_by: Option<Instant>,
}

impl CutCheck {
    /// Delays the next check.
    pub fn pause(&mut self, pause: Duration, io: &Io) {
        self.exchange.pause(pause, io);
    }

    pub fn poll(&mut self, spec: &PlanSpec, io: &mut Io) -> Option<FoundCuts> {
        let cx = io.cx;
        loop {
            let ask = || {
                self.confirm_by.get_or_insert(cx.now + CONFIRM_WITHIN);
                let devices = spec.devices_with_outputs(cx.state);
                Request::UntoldCuts {
                    owner: spec.as_owner(),
                    benches: devices.filter_map(DeviceId::bench).collect(),
                }
            };
            let found = match self.exchange.poll(io, ask)? {
                Ok(Reply::Cuts(found)) => found,
                other => FoundCuts {
                    cuts: Vec::new(),
                    unreachable: Some(other.err().unwrap_or_else(wrong_reply)),
                },
            };
            let is_confirmed = found.cuts.iter().all(|cut| !cut.unconfirmed);
            if is_confirmed || self.confirm_by <= Some(cx.now) {
                self.confirm_by = None;
                return Some(found);
            }
            self.exchange.pause(ASK_EVERY, io);
        }
    }
}

/// The error for a step during which outputs were cut. If a stop cut one, it is the stop's error,
/// which ends the plan whatever its `on_failure`.
pub(super) fn interruption(cuts: &[Cut]) -> Option<MhsError> {
    match cuts.iter().find(|cut| cut.by_stop) {
        Some(cut) => Some(stopped(cut.device_id.path())),
        None => check_uninterrupted(cuts).err(),
    }
}

/// Whoever decides about a step that failed by itself must know that outputs were cut as well.
pub(super) fn mention_cuts(mut result: AttemptResult, cuts: &[Cut]) -> AttemptResult {
    if let (Some(error), Err(cut)) = (&mut result.error, check_uninterrupted(cuts)) {
        let also = json::abridge(&cut.message, MAX_MESSAGE_CHARS);
        error.message = format!("{}; {also}", error.message);
        error
            .details
            .insert(INTERRUPTED.to_owned(), json::to_value(&cut));
    }
    result
}

/// A wait fails with `error`. A `command` that completed only gains the error and keeps its
/// status, because it must not be sent again.
pub(super) fn with_error(command: Option<AttemptResult>, error: MhsError) -> AttemptResult {
    // A stop cancels a wait, whether the leader hears of it from the bench or from the record.
    let status = match error.code {
        Code::EstopEngaged => Status::Cancelled,
        _ => Status::Failed,
    };
    let failed = AttemptResult::by_error(status, error);
    match command {
        Some(completed) => AttemptResult {
            error: failed.error,
            ..completed
        },
        None => failed,
    }
}
