//! Whether this member's copy can be trusted, and what the other members say of theirs.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::{Code, MhsError, Name};
use fabric_storage::Damage;
use fabric_telemetry::metrics::low_disk;
use futures::future::join_all;
use tokio::time::sleep;

use super::Cluster;
use crate::peer::{self, Condition, Request};

const ASK_EVERY: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// Of one other member.
const MAX_ALARMS: usize = 16;
/// A lost folder must not flood the list.
const MAX_FILE_ALARMS: usize = 4;

const REMEDY_WITH_OTHERS: &str = "It repairs itself once a majority of the voters is sound and in \
    touch. If the alarm lasts, see \"A member's database is damaged\" in the runbook.";
const REMEDY_ALONE: &str = "A repair takes at least two other members that are sound, so start \
    any that are down. A facility of one or two members needs a restore: see \"A member's \
    database is damaged\" in the runbook.";
const FILE_REMEDY: &str = "It takes a copy from a member or bench that has one. If the alarm \
    lasts, see \"A member has lost a file\" in the runbook.";

fn damaged(damage: Damage) -> MhsError {
    let error = MhsError::new(Code::Unavailable, damage.to_string()).reason(MhsError::DAMAGED);
    error.remedy("Use another member. This one still passes stops.")
}

impl Cluster {
    /// Refuses to let anything be served from a copy that is damaged, or that the majority contradicts.
    pub fn check_copy(&self) -> Result<(), MhsError> {
        match self.health.damage() {
            Some(damage) => Err(damaged(damage)),
            None => self.check_not_outvoted(),
        }
    }

    /// A member that may have lost its vote or its log must neither vote nor acknowledge an entry.
    pub fn check_log(&self) -> Result<(), MhsError> {
        self.health
            .log_damage()
            .map_or(Ok(()), |it| Err(damaged(it)))
    }

    /// This member takes no further part in raft under its present id.
    pub async fn leave_raft(&self) {
        self.resign().await;
        if let Err(error) = self.raft.shutdown().await {
            tracing::error!(%error, "raft did not end cleanly");
        }
    }

    /// It goes by who is in touch, since the list of the voters may be lost with the database.
    fn database_remedy(&self) -> &'static str {
        match self.sound_members().len() {
            0 | 1 => REMEDY_ALONE,
            _ => REMEDY_WITH_OTHERS,
        }
    }

    pub fn condition(&self) -> Condition {
        let alarm = |part, message, remedy: &str| Alarm {
            kind: AlarmKind::Damage,
            process: self.name.clone(),
            part,
            message,
            remedy: remedy.to_owned(),
        };
        let database = self.health.damage();
        let database =
            database.map(|damage| alarm(String::new(), damage.to_string(), self.database_remedy()));
        let (lost, more) = self.file_store.losses(MAX_FILE_ALARMS);
        let files = lost.iter().map(|path| {
            let mut message = format!("{} is damaged or missing", path.display());
            if more > 0 {
                message += &format!(", and so are {more} files that have no alarm yet");
            }
            alarm(Alarm::part_for(path), message, FILE_REMEDY)
        });
        let disk = low_disk(&self.name, self.file_store.folder());
        let noted = self.noted_alarms.lock().clone();
        Condition {
            has_authority: self.authority().is_ok(),
            alarms: database
                .into_iter()
                .chain(files)
                .chain(disk)
                .chain(noted.into_values())
                .collect(),
        }
    }

    pub fn note_alarm(&self, kind: AlarmKind, alarm: Option<Alarm>) {
        let mut noted = self.noted_alarms.lock();
        let known = noted.remove(&kind);
        if let Some(alarm) = alarm.as_ref().filter(|_| alarm != known) {
            tracing::error!("ALARM: {alarm}");
        }
        noted.extend(alarm.map(|alarm| (kind, alarm)));
    }

    /// This member's, and those of the members that it is in touch with.
    pub fn damage_alarms(&self) -> Vec<Alarm> {
        let mut alarms = self.condition().alarms;
        let others = self.conditions.read();
        alarms.extend(others.values().flat_map(|it| it.alarms.clone()));
        alarms
    }

    /// The other members that are sound, and in touch with a quorum.
    pub fn sound_members(&self) -> BTreeSet<Name> {
        let others = self.conditions.read();
        let sound = others.iter().filter(|(_, it)| it.has_authority);
        sound.map(|(name, _)| name.clone()).collect()
    }

    pub async fn keep_asking_conditions(&self) {
        loop {
            let linked = self.peers.linked().borrow().clone();
            let answers = linked.into_iter().map(async |member| {
                let asked = peer::ask(&self.peers, &member, &Request::Condition, ANSWER_WITHIN);
                let mut condition: Condition = asked.await.ok()?;
                condition.alarms.truncate(MAX_ALARMS);
                Some((member, condition))
            });
            let answers = join_all(answers).await;
            *self.conditions.write() = answers.into_iter().flatten().collect();
            sleep(ASK_EVERY).await;
        }
    }

    pub async fn watch_for_damage(&self) {
        let mut logged = None;
        loop {
            let damage = self.health.damage();
            if let Some(new) = damage.as_ref().filter(|_| damage != logged) {
                tracing::error!("ALARM: {new}. {}", self.database_remedy());
                logged = damage;
            }
            if self.check_log().is_err() {
                return self.leave_raft().await;
            }
            sleep(ASK_EVERY).await;
        }
    }
}
