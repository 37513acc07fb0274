//! The end of a `write` or a `call`: what it set stays on, and the person is told how things stand.

use std::time::Duration;

use fabric_facade::IntoRequest;
use fabric_facade::client::Client;
use fabric_facade::methods::GetSafetyStatus;
use fabric_schemas::manifest::{Manifest, WhenAbandoned};
use fabric_schemas::owner::{OutputState, OutputStatus};
use fabric_schemas::{Code, MhsError, SessionId};
use tokio::time::timeout;

use super::failure::Exit;
use super::session::{Session, TTL_S};
use super::{Failure, output, outputs};

const STATUS_DEADLINE_MS: u64 = 3000;
/// A command waits no longer to learn whose output it is about to change.
const OWNER_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

async fn output_of(client: &Client, device: &Manifest) -> Result<Option<OutputStatus>, MhsError> {
    let request = GetSafetyStatus::of(&device.device_id).deadline_ms(STATUS_DEADLINE_MS);
    Ok(client.send(request).await?.output)
}

/// The device's output, if a live session owns it.
pub async fn owned_output(client: &Client, device: &Manifest) -> Option<OutputStatus> {
    device.description.has_stop_path().then_some(())?;
    let found = timeout(OWNER_LOOKUP_TIMEOUT, output_of(client, device)).await;
    (found.ok()?.ok()?).filter(|on| on.state == OutputState::Owned)
}

/// Leaves the session of a command that may have changed `device`. With `json`, stdout is not used.
///
/// `before` is what [`owned_output`] gave before the command.
pub async fn hand_over(
    client: &Client,
    session: Session,
    device: &Manifest,
    before: Option<OutputStatus>,
    json: bool,
) -> Exit {
    let (id, is_own, session_id) = (&device.device_id, session.is_own, session.id.clone());
    let closed = session.leave_on().await;
    // The bench's word decides: it may have heard of a close whose answer was lost.
    let found = output_of(client, device).await.ok();
    let holds = device.description.fabric.when_abandoned == WhenAbandoned::Hold;
    let can_go_off = device.description.has_stop_path() && !holds;
    if let Err(cause) = closed
        && let Some(consequence) = consequence(found.as_ref(), &cause).filter(|_| can_go_off)
    {
        let Failure { exit, error } = cause.into();
        output::note(format!(
            "error: {} is NOT left on: {consequence}",
            id.path()
        ));
        output::note(format!("  Its session did not close in order: {error}"));
        output::note("  Set it again when `labfabric status` shows its bench online.");
        return exit;
    }
    if let Some(Some(on)) = found {
        let mut text = standing(device, &on, is_own);
        if let Some(before) = before.filter(|it| was_taken(it, &on, &session_id)) {
            text = format!("{text} {}", takeover(&before, can_go_off));
        }
        match json {
            true => output::note(text),
            false => output::line(text),
        }
    }
    Exit::Success
}

/// What becomes of the output of a session whose close failed. None if it has lost nothing by that.
fn consequence(found: Option<&Option<OutputStatus>>, cause: &MhsError) -> Option<String> {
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

/// Whether an output that another session owned has passed to `session`.
fn was_taken(before: &OutputStatus, now: &OutputStatus, session: &SessionId) -> bool {
    let is_ours = |it: &OutputStatus| it.session_id.as_ref() == Some(session);
    !is_ours(before) && (is_ours(now) || now.state == OutputState::LeftOn)
}

fn takeover(before: &OutputStatus, can_go_off: bool) -> String {
    let who = before.principal.as_deref().unwrap_or("somebody");
    let labels = (!before.labels.is_empty()).then(|| format!(" ({})", before.labels));
    let loss = can_go_off.then_some(", and no longer goes off if that session dies");
    let (labels, loss) = (labels.unwrap_or_default(), loss.unwrap_or_default());
    format!("It was TAKEN OVER from a live session of {who}{labels}{loss}.")
}

fn standing(device: &Manifest, on: &OutputStatus, is_own_session: bool) -> String {
    let has_watchdog = device.description.watchdog_ms.is_some();
    let device = device.device_id.path();
    let state = match on.state {
        OutputState::LeftOn if is_own_session => "left on".to_owned(),
        _ => outputs::describe(on),
    };
    match outputs::term(on, has_watchdog) {
        None if on.state == OutputState::SwitchingOff => format!("{device} is {state}."),
        Some(left) => format!("{device} is {state}; {left}."),
        None => format!("{device} is {state}; `labfabric safe {device}` switches it off."),
    }
}
