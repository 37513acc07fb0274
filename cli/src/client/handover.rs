//! The end of a `write` or a `call`: what it set stays on, and the person is told how things stand.

use fabric_facade::client::Client;
use fabric_schemas::bench::SafetyStatus;
use fabric_schemas::manifest::{Manifest, WhenAbandoned};
use fabric_schemas::owner::{OutputState, OutputStatus};
use fabric_schemas::{Code, DeviceId, MhsError};
use serde_json::json;

use super::failure::Exit;
use super::session::{Session, TTL_S};
use super::{Failure, output, outputs};

const STATUS_DEADLINE_MS: u64 = 3000;

/// Leaves the session of a command that may have changed `device`. With `json`, stdout is not used.
pub async fn hand_over(client: &Client, session: Session, device: &Manifest, json: bool) -> Exit {
    let (id, is_own) = (&device.device_id, session.is_own);
    let closed = session.leave_on().await;
    // The bench's word decides: it may have heard of a close whose answer was lost.
    let params = json!({"device_id": id, "deadline_ms": STATUS_DEADLINE_MS});
    let status = client.call_as::<SafetyStatus>("mhs.safety.status", params);
    let found = status.await.map(|status| status.output).ok();
    let holds = device.description.fabric.when_abandoned == WhenAbandoned::Hold;
    let can_go_off = device.description.has_stop_path() && !holds;
    if let Err(cause) = closed
        && let Some(fate) = fate(found.as_ref(), &cause).filter(|_| can_go_off)
    {
        let Failure { exit, error } = cause.into();
        output::note(format!("error: {} is NOT left on: {fate}", id.path()));
        output::note(format!("  Its session did not close in order: {error}"));
        output::note("  Set it again when `labfabric status` shows its bench online.");
        return exit;
    }
    if let Some(Some(on)) = found {
        let text = standing(id, &on, is_own);
        match json {
            true => output::note(text),
            false => output::line(text),
        }
    }
    Exit::Success
}

/// What becomes of the output of a session whose close failed. None if it has lost nothing by that.
fn fate(found: Option<&Option<OutputStatus>>, cause: &MhsError) -> Option<String> {
    let had_ended = matches!(cause.code, Code::SessionExpired | Code::SessionUnknown)
        || cause.code.area() == "AUTH";
    let within = |seconds| format!("whatever this switched on goes off within {seconds} s");
    match found {
        Some(Some(on)) if on.state == OutputState::Owned => {
            Some(within(on.remaining_ms?.div_ceil(1000)))
        }
        Some(None) if had_ended => Some("whatever this switched on has gone off".to_owned()),
        Some(_) => None,
        None => Some(within(TTL_S)),
    }
}

fn standing(device: &DeviceId, on: &OutputStatus, is_own_session: bool) -> String {
    let device = device.path();
    let state = match on.state {
        OutputState::LeftOn if is_own_session => "left on".to_owned(),
        _ => outputs::in_words(on),
    };
    match outputs::time_left(on) {
        Some(left) => format!("{device} is {state}; {left}."),
        None => format!("{device} is {state}; `labfabric safe {device}` switches it off."),
    }
}
