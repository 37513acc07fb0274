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
    /// a ULID, which says when it was made.
    pub fn may_have_lost(&self, command: CommandId) -> bool {
        let Some(consent) = &self.consent else {
            return true;
        };
        let made_at = Timestamp::from_ms((command.as_u128() >> 80) as u64);
        // A bench whose clock is ahead must not go on refusing new ids.
        let until = self.found_at.max(self.ended_at).min(consent.at);
        made_at.plus(ID_AGE) >= self.whole_until.min(until) && made_at <= until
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
