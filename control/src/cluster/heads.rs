//! The rounds in which members compare their heads, and what an outvoted member does.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_control_core::heads::{Divergence, Fingerprint};
use fabric_control_core::state::Feature;
use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::{Code, MhsError, Name};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::Cluster;
use crate::peer::{self, Request};
use crate::store::blocking;

const COMPARE_EVERY: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// How long an outvoted member leaves the election to the others.
const STAND_AFTER: Duration = Duration::from_secs(5);
const REMEDY: &str = "One that a majority contradicts repairs itself. If the alarm lasts, see \
    \"A member has diverged\" in the runbook.";

impl Cluster {
    pub(super) fn check_not_outvoted(&self) -> Result<(), MhsError> {
        let Some(applied) = self.heads.read().outvoted_at() else {
            return Ok(());
        };
        let message = Divergence::Outvoted { applied }.to_string();
        let error = MhsError::new(Code::Unavailable, message).reason("diverged");
        Err(error.remedy("Use another member. This one still passes stops."))
    }

    pub fn divergence_alarms(&self) -> Vec<Alarm> {
        let found = self.heads.read().divergences();
        let alarms = found.into_iter().map(|divergence| Alarm {
            kind: AlarmKind::Divergence,
            part: String::new(),
            message: divergence.to_string(),
            process: match divergence {
                Divergence::Differs { member, .. } => member,
                Divergence::Outvoted { .. } => self.name.clone(),
            },
            remedy: REMEDY.to_owned(),
        });
        alarms.collect()
    }

    pub fn agreed_at(&self, member: &Name) -> Option<u64> {
        self.heads.read().agreed_at(member)
    }

    pub async fn fingerprints(&self) -> Result<Vec<Fingerprint>, MhsError> {
        self.state().require(Feature::HeadComparison)?;
        self.check_log()?;
        let machine = self.machine.clone();
        self.with_record(move |_| Ok(machine.fingerprints())).await
    }

    pub async fn keep_comparing_heads(&self) {
        // What was found before a restart is logged again.
        let mut logged = Vec::new();
        let mut is_stored_as_outvoted = self.check_not_outvoted().is_err();
        let started = Instant::now();
        loop {
            if let Ok(own) = self.fingerprints().await {
                let mut round = self.fingerprints_of_others().await;
                round.insert(self.name.clone(), own);
                self.heads
                    .write()
                    .observe(&self.name, &round, &self.state());
            }
            logged = self.log_changes(&logged);

            let outvoted_at = self.heads.read().outvoted_at();
            if outvoted_at.is_some() != is_stored_as_outvoted {
                let log = self.log.clone();
                match blocking(move || log.set_outvoted_at(outvoted_at)).await {
                    Ok(()) => is_stored_as_outvoted = outvoted_at.is_some(),
                    Err(error) => {
                        tracing::error!(%error, "the comparison's result cannot be stored")
                    }
                }
            }
            // While its log is sound, it goes on voting. As a leader it would answer writes and send
            // snapshots from its copy. But if its log is the longest, nobody else can win: it then
            // stands, passes its log on, and hands over.
            let leader_seen_at = self.caught_up.borrow().unwrap_or(started);
            let is_sound = self.check_copy().is_ok();
            self.allow_elections(is_sound || leader_seen_at.elapsed() > STAND_AFTER);
            if !is_sound {
                self.hand_over().await;
            }
            sleep(COMPARE_EVERY).await;
        }
    }

    async fn fingerprints_of_others(&self) -> BTreeMap<Name, Vec<Fingerprint>> {
        let linked = self.peers.linked().borrow().clone();
        let answers = linked.into_iter().map(async |member| {
            let answer =
                peer::ask(&self.peers, &member, &Request::Fingerprints, ANSWER_WITHIN).await;
            Some((member, answer.ok()?))
        });
        join_all(answers).await.into_iter().flatten().collect()
    }

    /// Logs the alarms that began or ended since `logged`, and returns whom the present ones are about.
    fn log_changes(&self, logged: &[Name]) -> Vec<Name> {
        let mut subjects = Vec::new();
        for alarm in self.divergence_alarms() {
            let member = &alarm.process;
            if !logged.contains(member) {
                tracing::error!(%member, "{}", alarm.message);
            }
            subjects.push(member.clone());
        }
        for member in logged.iter().filter(|member| !subjects.contains(member)) {
            tracing::info!(%member, "the alarm about this member's copy has ended");
        }
        subjects
    }
}
