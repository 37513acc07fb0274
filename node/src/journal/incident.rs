//! What the journal remembers of its latest damage, and of the recovery from it.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_schemas::principal::Principal;
use fabric_schemas::{CommandId, Timestamp};
use fabric_storage::Damage;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// How much older than its command an id is taken to be, at most.
const ID_AGE: Duration = Duration::from_secs(86_400);
/// The start of 2020. An id that claims to be older was not dated by a clock.
const EARLIEST_ID_MS: u64 = 1_577_836_800_000;
/// Others are found again once an operator has dealt with these.
const MAX_DAMAGED_ARTIFACTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// It also tells this incident from every other.
    pub found_at: Timestamp,
    /// It names the file.
    pub message: String,
    /// No receipt is missing from before this time.
    pub whole_until: Timestamp,
    /// The same, of all earlier incidents. Their recoveries have closed the gaps that showed it.
    pub formerly_whole_until: Option<Timestamp>,
    /// The time of the newest receipt from before the damage. No budget's window has run since.
    pub ended_at: Timestamp,
    /// It is a fact of its own, which counts only for the incident that it names.
    #[serde(skip)]
    pub consent: Option<Consent>,
}

/// An operator has agreed that the bench goes on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Consent {
    /// The incident's `found_at`.
    pub incident: Timestamp,
    pub by: Principal,
    pub reason: String,
    /// On the clock of the process that the operator asked.
    pub at: Timestamp,
    /// The journal has been brought into line with the facility's record.
    pub has_record: bool,
}

impl Incident {
    pub fn new(damage: &Damage, earlier: Option<&Self>) -> Self {
        let after_earlier = earlier.map(|it| it.found_at.plus(Duration::from_millis(1)));
        Self {
            found_at: Timestamp::now().max(after_earlier.unwrap_or_default()),
            message: damage.to_string(),
            whole_until: Timestamp::default(),
            formerly_whole_until: earlier.map(Self::first_loss_at),
            ended_at: Timestamp::default(),
            consent: None,
        }
    }

    /// False if the consent is to another incident.
    pub fn accept(&mut self, consent: Consent) -> bool {
        let is_its = consent.incident == self.found_at;
        if is_its {
            self.consent = Some(consent);
        }
        is_its
    }

    pub fn awaits_operator(&self) -> bool {
        self.consent.is_none()
    }

    pub fn is_over(&self) -> bool {
        self.consent.as_ref().is_some_and(|it| it.has_record)
    }

    /// Whether a command that the journal does not know may be among those that it lost. An id is
    /// a ULID, which says when it was made. One with no credible date, such as the hash of an
    /// agent's text, may be lost for as long as an id is taken to live.
    pub fn may_have_lost(&self, command: CommandId, now: Timestamp) -> bool {
        let Some(consent) = &self.consent else {
            return true;
        };
        let made_at = Timestamp::from_ms((command.as_u128() >> 80) as u64);
        // Not `found_at`: the clock of a bench that has just started may be anywhere.
        let until = consent.at;
        if made_at.as_ms() < EARLIEST_ID_MS || made_at > now.max(until).plus(ID_AGE) {
            return now <= until.plus(ID_AGE);
        }
        made_at.plus(ID_AGE) >= self.first_loss_at().min(until) && made_at <= until
    }

    fn first_loss_at(&self) -> Timestamp {
        let formerly = self.formerly_whole_until;
        formerly.map_or(self.whole_until, |it| it.min(self.whole_until))
    }
}

/// The damage that the running journal knows of.
pub struct Health {
    pub incident: watch::Sender<Option<Incident>>,
    /// By their names on the disk. They need no latch, because nothing is decided from an artifact.
    pub artifacts: Mutex<BTreeMap<String, Damage>>,
}

impl Health {
    pub fn new(incident: Option<Incident>) -> Self {
        Self {
            incident: watch::Sender::new(incident),
            artifacts: Mutex::default(),
        }
    }

    pub fn begin_incident(&self, damage: &Damage) {
        (self.incident).send_modify(|it| *it = Some(Incident::new(damage, it.as_ref())));
    }

    /// Takes the times that a rebuild has found, unless another incident has begun.
    pub fn revise(&self, revised: Incident) {
        self.incident.send_if_modified(|incident| {
            if let Some(same) = incident
                .as_mut()
                .filter(|it| it.found_at == revised.found_at)
            {
                (same.whole_until, same.ended_at) = (revised.whole_until, revised.ended_at);
            }
            false
        });
    }

    pub fn report_artifact(&self, name: String, damage: &Damage) {
        let mut known = self.artifacts.lock();
        if known.len() < MAX_DAMAGED_ARTIFACTS && known.insert(name, damage.clone()).is_none() {
            tracing::error!("ALARM: {damage}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::tests::rig::operator;

    fn day(number: u64) -> Timestamp {
        Timestamp::from_ms((20_000 + number) * 86_400_000)
    }

    fn id_of_day(number: u64) -> CommandId {
        CommandId::from_u128(u128::from(day(number).as_ms()) << 80)
    }

    /// Its last sound receipt is of the day `whole_until`, and the operator agrees two days later.
    fn recovered(whole_until: u64, found_at: Timestamp, earlier: Option<&Incident>) -> Incident {
        let damage = Damage::new(Path::new("journal.wal0"), "it is missing");
        Incident {
            found_at,
            whole_until: day(whole_until),
            ended_at: day(whole_until),
            consent: Some(Consent {
                incident: found_at,
                by: operator(),
                reason: "the disk was checked".into(),
                at: day(whole_until + 2),
                has_record: true,
            }),
            ..Incident::new(&damage, earlier)
        }
    }

    #[test]
    fn a_wrong_clock_at_the_bench_frees_no_lost_id_and_refuses_no_new_one() {
        for found_at in [Timestamp::default(), day(10), day(9000)] {
            let incident = recovered(10, found_at, None);
            let is_refused = [8, 11, 13].map(|it| incident.may_have_lost(id_of_day(it), day(13)));
            assert_eq!(is_refused, [false, true, false], "{found_at}");
        }
    }

    #[test]
    fn an_id_with_no_credible_date_is_refused_for_a_day() {
        let incident = recovered(10, day(12), None);
        for id in [7, u128::MAX / 3].map(CommandId::from_u128) {
            let is_refused = [12, 13, 14].map(|it| incident.may_have_lost(id, day(it)));
            assert_eq!(is_refused, [true, true, false]);
        }
    }

    #[test]
    fn later_damage_frees_no_id_that_was_lost_before() {
        let first = recovered(10, day(12), None);
        let second = recovered(20, day(22), Some(&first));
        let third = recovered(30, day(32), Some(&second));
        let is_refused = [8, 11, 21, 31, 33].map(|it| third.may_have_lost(id_of_day(it), day(33)));
        assert_eq!(is_refused, [false, true, true, true, false]);
    }
}
