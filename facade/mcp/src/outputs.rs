//! What an agent has switched on: until when it holds, keeping it on, and making it safe.

use fabric_facade::IntoRequest;
use fabric_facade::methods::{CloseSession, GetSafetyStatus, MakeSafe};
use fabric_schemas::manifest::{LinkLoss, Manifest, WhenAbandoned};
use fabric_schemas::owner::{OutputState, OutputStatus};
use fabric_schemas::{Code, DeviceId, MhsError, SessionId, Timestamp};
use serde::Deserialize;
use serde_json::json;

use super::command::ControlArguments;
use super::host::{Host, WaitArgument};
use super::repeats::Attempt;
use super::reply::{Answer, Reply};
use super::sessions::{Scope, VISIT_TTL_S, has_lapsed};
use super::{Presence, Projection};

/// A command's answer waits no longer to learn until when its output holds.
const STATUS_MS: u64 = 2000;
const UNCONFIRMED: &str =
    "has been sent to its safe state, has NOT confirmed that, and may still be on";

#[derive(Deserialize)]
pub struct Target {
    device_id: String,
    #[serde(default)]
    hand_over: bool,
}

/// For a tool's description: until when an output of `device` holds.
pub fn term(device: &Manifest, presence: Presence) -> String {
    let about = &device.description;
    let is_kept = about.fabric.when_abandoned == WhenAbandoned::Hold;
    match (presence, about.watchdog_ms) {
        (_, None) if is_kept => unattended(device),
        (Presence::Connected, None) => "holds while this host is connected".into(),
        (Presence::Connected, Some(ms)) => {
            format!("holds while this host is connected, which feeds its {ms} ms watchdog")
        }
        (Presence::Stateless, Some(ms)) if is_kept || ms < VISIT_TTL_S * 1000 => {
            format!("goes off {ms} ms after your last command or mhs__keep_on (a watchdog)")
        }
        (Presence::Stateless, _) => format!(
            "goes off at the time that the answer states, {} min or more from now, unless mhs__keep_on extends it",
            VISIT_TTL_S / 60 - 1
        ),
    }
}

/// What becomes of an output of `device`, which has no watchdog, once it is held or left on.
fn unattended(device: &Manifest) -> String {
    let about = &device.description;
    let has_interlock = !about.safety.interlocks.is_empty();
    let minds_link = matches!(about.fabric.link_loss, LinkLoss::StopAfterMs(_));
    let needs_bench =
        has_interlock || minds_link || about.fabric.when_abandoned != WhenAbandoned::Hold;
    let causes = [
        has_interlock.then_some("an open interlock"),
        minds_link.then_some("its bench's loss of the cluster"),
        needs_bench.then_some("its bench's shutdown"),
    ];
    let causes: String = causes
        .into_iter()
        .flatten()
        .flat_map(|it| [", ", it])
        .collect();
    format!("stays on after you have gone, but a command{causes} or a stop can switch it off")
}

impl Projection {
    /// None while the device is off.
    pub(super) async fn output(&self, device: &DeviceId) -> Result<Option<OutputStatus>, MhsError> {
        let request = GetSafetyStatus::of(device).deadline_ms(STATUS_MS);
        Ok(self.call(request).await?.output)
    }

    /// The session that owns `output`, if that is one of this host's, at whichever member.
    pub(super) fn owner_of(&self, output: Option<&OutputStatus>) -> Option<SessionId> {
        let is_own = |it: &&OutputStatus| {
            it.state == OutputState::Owned && it.client.as_ref() == Some(&self.memory.client)
        };
        output.filter(is_own)?.session_id.clone()
    }

    /// Adds until when the device's output holds, if it is on and this host's.
    pub(super) async fn with_term(&self, reply: Reply, device: &Manifest) -> Reply {
        let (name, presence) = (device.device_id.path(), self.memory.presence);
        let output = match self.output(&device.device_id).await {
            Ok(output) if self.owner_of(output.as_ref()).is_some() => output,
            Ok(Some(output)) if output.state == OutputState::SwitchingOff => {
                return reply.and(&format!("{name} {UNCONFIRMED}. Tell a person."));
            }
            Ok(_) => return reply,
            Err(_) => {
                return reply.and(&format!("An output of {name} {}.", term(device, presence)));
            }
        };
        let about = &device.description;
        let is_fed = about.watchdog_ms.is_some();
        if about.fabric.when_abandoned == WhenAbandoned::Hold && !is_fed {
            return reply.and(&format!("{name} is on, and {}.", term(device, presence)));
        }
        let is_leased = output.as_ref().is_some_and(|it| it.is_leased);
        let remaining = output.and_then(|it| it.remaining_ms);
        let mut reply = match remaining.filter(|_| presence == Presence::Stateless) {
            Some(ms) => {
                let until = Timestamp::from_ms(Timestamp::now().as_ms().saturating_add(ms));
                let said = format!(
                    "{name} is on, and holds for {:.1} s, until {until}. Then it goes off, unless mhs__keep_on extends that.",
                    ms as f64 / 1000.0
                );
                reply.and(&said).with("holds_until", json!(until))
            }
            None => reply.and(&format!("{name} is on, and {}.", term(device, presence))),
        };
        if is_leased {
            reply = reply.and("It also goes off if your lease expires.");
        }
        reply.and(match (is_fed, presence) {
            (false, _) => "To leave it on when you go, use mhs__keep_on with hand_over.",
            (true, Presence::Connected) => "",
            (true, Presence::Stateless) => {
                "That time is its watchdog's. A plan feeds that for you."
            }
        })
    }

    pub(super) async fn hold_output(
        &self,
        target: Target,
        patience: WaitArgument,
        host: &Host,
    ) -> Answer {
        let device = self.manifest(&target.device_id).await?;
        let output = self.output(&device.device_id).await?;
        let Some(session) = self.owner_of(output.as_ref()) else {
            return not_owned(&device, output, target.hand_over);
        };
        if target.hand_over {
            return self.hand_over(&device, &session).await;
        }
        let wait = host.wait(&patience, || async { Ok(((), false)) });
        tokio::select! {
            biased;
            waited = wait => waited?,
            never = self.feed_watchdog(&device, &session) => match never {},
        }
        self.renew(&session).await?;
        let output = self.output(&device.device_id).await?;
        if self.owner_of(output.as_ref()).is_none() {
            return not_owned(&device, output, false);
        }
        Ok(self
            .with_term(Reply::of(json!({"state": "owned"})), &device)
            .await)
    }

    /// A session commands one device, so its close touches no other output and no other work.
    async fn hand_over(&self, device: &Manifest, session: &SessionId) -> Answer {
        let name = device.device_id.path();
        if let Some(ms) = device.description.watchdog_ms {
            let message = format!(
                "{name} was not handed over: its watchdog switches it off {ms} ms after you go"
            );
            return Err(MhsError::new(Code::PreconditionUnmet, message)
                .reason("watchdog")
                .remedy("A plan feeds the watchdog for as long as it runs."));
        }
        if !self.is_idle(session).await? {
            let message =
                format!("{name} was not handed over, because that would cancel your work on it");
            return Err(MhsError::new(Code::DeviceBusy, message).remedy("Wait for its end."));
        }
        self.call_in(session, CloseSession::default()).await?;
        self.memory.sessions.forget(session);
        not_owned(device, self.output(&device.device_id).await?, true)
    }

    pub(super) async fn make_safe(
        &self,
        target: Target,
        controls: ControlArguments,
        host: &Host,
    ) -> Answer {
        let device = self.manifest(&target.device_id).await?;
        let attempt = Attempt::harmless(controls.chosen_id(host));
        let safe = MakeSafe {
            device_id: Some(device.device_id.clone()),
            command_id: Some(attempt.command_id),
            additions: Default::default(),
        };
        let request = safe.deadline_ms(self.options.wait_ms).verbatim();
        // One that is open already needs no quorum, and on R3 equipment no person's approval.
        let held = match self.memory.sessions.covering(&device.device_id) {
            Some(session) => Some(self.call_in(&session, request.clone()).await),
            None => None,
        };
        let outcome = match held.filter(|it| !it.as_ref().is_err_and(has_lapsed)) {
            Some(outcome) => outcome,
            None => self.call_within(&Scope::reading(&device), request).await,
        };
        self.answer(&attempt, &outcome, Some(&device)).await
    }
}

/// The answer about an output that is not this host's, or is no longer.
fn not_owned(device: &Manifest, output: Option<OutputStatus>, is_handed_over: bool) -> Answer {
    let name = device.device_id.path();
    let message = match output {
        Some(output) if output.state == OutputState::LeftOn && is_handed_over => {
            let said = format!("{name} {}.", unattended(device));
            return Ok(Reply::of(json!({"state": output.state})).and(&said));
        }
        Some(output) if output.state == OutputState::SwitchingOff => {
            format!("{name} {UNCONFIRMED}")
        }
        Some(_) => format!("{name} is on, but is not yours to keep on"),
        None => format!("{name} is off, so nothing was kept on"),
    };
    Err(MhsError::new(Code::PreconditionUnmet, message)
        .reason("not_owner")
        .remedy("mhs__safety shows who owns it, or what switched it off."))
}
