//! A plan learns that an output which it switched on has been cut (P11).

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_control_core::state::{Attempt, AttemptResult, PlanProgress, stopped};
use fabric_schemas::owner::{Cut, INTERRUPTED, Recipient, check_uninterrupted};
use fabric_schemas::receipt::Status;
use fabric_schemas::{DeviceId, MhsError, json};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::after;
use super::conductor::Conductor;
use super::tries::Patience;

const ASK_EVERY: Duration = Duration::from_millis(200);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

impl Conductor {
    pub(super) fn as_owner(&self) -> Recipient {
        let session = &self.spec.session;
        Recipient {
            principal: session.principal.id.clone(),
            client: Some(session.id.to_string()),
        }
    }

    /// Performs a turn. A wait ends at a cut; a command runs to its end, and then carries the cut
    /// as its error. The cuts come back too: they count as told once the ending is committed.
    pub(super) async fn perform_watching(
        &self,
        progress: &PlanProgress,
        attempt: &Attempt,
        is_resumed: bool,
    ) -> (AttemptResult, Vec<Cut>) {
        let is_wait = attempt.command_id.is_none();
        let ending = tokio::select! {
            ending = self.perform(progress, attempt, is_resumed) => ending,
            cuts = self.until_cut(), if is_wait => return (interrupted(None, &cuts), cuts),
        };
        if attempt.is_undo {
            return (ending, Vec::new());
        }
        if ending.status != Status::Completed {
            let (cuts, _silent_or_not) = self.cuts().await;
            return (mentioning(ending, &cuts), cuts);
        }
        // An earlier step can leave a silent bench to a later one. The last step cannot.
        let is_last = attempt.step + 1 == self.spec.plan.steps.len();
        let (mut patience, command) = (Patience::default(), (!is_wait).then(|| ending.clone()));
        loop {
            let (cuts, silence) = self.cuts().await;
            if !cuts.is_empty() {
                return (interrupted(command, &cuts), cuts);
            }
            let Some(mut silence) = silence.filter(|_| is_last) else {
                return (ending, cuts);
            };
            let Some(pause) = patience.pause() else {
                let cause = &silence.message;
                silence.message = format!("it is not known whether its outputs held: {cause}");
                return (spoiled(command, silence), cuts);
            };
            sleep(pause).await;
        }
    }

    async fn until_cut(&self) -> Vec<Cut> {
        loop {
            sleep(ASK_EVERY).await;
            let (cuts, _silent_or_not) = self.cuts().await;
            if !cuts.is_empty() {
                return cuts;
            }
        }
    }

    /// The cuts that the plan has not been told of, and why a bench could not be asked.
    /// An instrument gets a moment to confirm a cut, because the plan's error will stand for good.
    async fn cuts(&self) -> (Vec<Cut>, Option<MhsError>) {
        let until = after(ANSWER_WITHIN);
        loop {
            let (cuts, silence) = self.ask_benches().await;
            if cuts.iter().all(|cut| !cut.unconfirmed) || Instant::now() >= until {
                return (cuts, silence);
            }
            sleep(ASK_EVERY).await;
        }
    }

    async fn ask_benches(&self) -> (Vec<Cut>, Option<MhsError>) {
        let (state, owner) = (self.member.cluster.state(), self.as_owner());
        let has_outputs = |id: &&DeviceId| {
            (state.directory.get(*id)).is_none_or(|it| it.description.has_stop_path())
        };
        let devices = self.spec.acted_on.iter().filter(has_outputs);
        let benches: BTreeSet<_> = devices.filter_map(DeviceId::bench).collect();
        let deadline = after(ANSWER_WITHIN);
        let asked = benches.iter();
        let asked = asked.map(|bench| self.member.untold_cuts(bench, &owner, deadline));
        let (mut cuts, mut silence) = (Vec::new(), None);
        for (bench, answer) in benches.iter().zip(join_all(asked).await) {
            match answer {
                Ok(untold) => cuts.extend(untold),
                // A bench that shut down has left its cuts in the record.
                Err(error) => {
                    cuts.extend(self.member.listed_cuts(&owner, |home| home == bench));
                    silence = Some(error);
                }
            }
        }
        (cuts, silence)
    }
}

/// A stop ends the plan at once, whatever its `on_failure`, and whichever news of it comes first.
fn interrupted(command: Option<AttemptResult>, cuts: &[Cut]) -> AttemptResult {
    let stop = cuts.iter().find(|cut| cut.by_stop);
    let stop = stop.map(|cut| stopped(cut.device_id.path()));
    match stop.or(check_uninterrupted(cuts).err()) {
        Some(error) => spoiled(command, error),
        None => command.unwrap_or_else(|| AttemptResult::completed(None)),
    }
}

/// Whoever decides about a step that failed by itself must know what else has happened.
fn mentioning(mut ending: AttemptResult, cuts: &[Cut]) -> AttemptResult {
    if let (Some(error), Err(cut)) = (&mut ending.error, check_uninterrupted(cuts)) {
        error.message = format!("{}; {}", error.message, json::abridge(&cut.message, 400));
        (error.details).insert(INTERRUPTED.to_owned(), json::to_value(&cut));
    }
    ending
}

/// A wait fails. A command that completed stays so, because it must not be sent again.
fn spoiled(command: Option<AttemptResult>, error: MhsError) -> AttemptResult {
    let failed = AttemptResult::by_error(Status::Failed, error);
    match command {
        Some(completed) => AttemptResult {
            error: failed.error,
            ..completed
        },
        None => failed,
    }
}
