//! What a receipt can be found by.

use std::collections::BTreeMap;

use fabric_facade::methods::SearchEvidence;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Digest, Timestamp};
use serde::{Deserialize, Serialize};

/// The members of a receipt's body that a query can name. Reading them skips all the rest.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub device_id: Option<DeviceId>,
    pub command_id: Option<CommandId>,
    pub accepted_at: Timestamp,
    capability_id: String,
    status: Option<Status>,
    principal: Named,
    #[serde(rename = "x-vendor")]
    vendor: Vendor,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Vendor {
    fabric: Origin,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Origin {
    labels: BTreeMap<String, String>,
    step: Option<Step>,
}

#[derive(Deserialize)]
struct Step {
    plan_id: String,
}

impl Facts {
    /// The cluster checks only a body's device. One that is odd otherwise is found by that alone.
    pub fn of(body: &str) -> Self {
        #[derive(Deserialize)]
        struct Checked {
            device_id: DeviceId,
        }
        serde_json::from_str(body).unwrap_or_else(|_| Self {
            device_id: (serde_json::from_str(body).ok()).map(|it: Checked| it.device_id),
            ..Self::default()
        })
    }

    pub fn meet(&self, query: &SearchEvidence) -> bool {
        let has_label = |label| self.labels().any(|it| it == label);
        let has_status = self.status.is_some_and(|it| query.statuses.contains(&it));
        // A lease is renewed every few seconds, which would bury all else.
        let shows_renewals =
            query.renewals || query.capability_id.is_some() || query.command_id.is_some();
        query.labels.iter().all(has_label)
            && (shows_renewals || self.capability_id != CapabilityId::LEASE_RENEWED)
            && !(query.labelled && self.labels().next().is_none())
            && (query.statuses.is_empty() || has_status)
            && (query.device_id.is_none() || query.device_id == self.device_id)
            && (query.command_id.is_none() || query.command_id == self.command_id)
            && (query.principal.as_ref()).is_none_or(|id| *id == self.principal.id)
            && (query.capability_id.as_ref()).is_none_or(|id| id.as_str() == self.capability_id)
            && query.since.is_none_or(|since| self.accepted_at >= since)
            && query.until.is_none_or(|until| self.accepted_at < until)
    }

    pub fn terms(&self) -> impl Iterator<Item = Term> {
        let own = [
            self.device_id.as_ref().map(Term::device),
            self.command_id.map(Term::command),
            self.status.map(Term::status),
            Some(Term::principal(&self.principal.id)),
            Some(Term::capability(&self.capability_id)),
            self.labels().next().map(|_| Term::LABELLED),
        ];
        let labels = self.labels().map(|(key, value)| Term::label(key, value));
        own.into_iter().flatten().chain(labels)
    }

    /// A plan's step is found by its plan even if its caller's labels left no room for that one.
    fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let Origin { labels, step } = &self.vendor.fabric;
        let unlabelled = step
            .iter()
            .filter(|it| labels.get("plan") != Some(&it.plan_id));
        let own = labels
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()));
        own.chain(unlabelled.map(|it| ("plan", it.plan_id.as_str())))
    }
}

/// One value of one fact: a kind and a short hash. A collision only adds a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term(pub u8, pub [u8; 8]);

impl Term {
    const LABELLED: Self = Self(b'L', [0; 8]);

    fn of(kind: u8, text: &str) -> Self {
        Self(kind, short_hash(text.as_bytes()))
    }

    pub fn device(id: &DeviceId) -> Self {
        Self::of(b'd', id.as_str())
    }

    fn principal(id: &str) -> Self {
        Self::of(b'p', id)
    }

    fn capability(id: &str) -> Self {
        Self::of(b'c', id)
    }

    fn status(status: Status) -> Self {
        Self::of(b's', &status.to_string())
    }

    fn label(key: &str, value: &str) -> Self {
        Self::of(b'l', &format!("{key}={value}"))
    }

    /// The four seconds in which the ULID was made. A key for each id would cost more than all
    /// other terms together, so a [`fingerprint`] tells those of one such time apart.
    fn command(id: CommandId) -> Self {
        let made_at_ms = (id.as_u128() >> 80) as u64;
        Self(b'i', (made_at_ms >> 12).to_be_bytes())
    }

    /// A match has at least one term of each of these lists.
    pub fn required_by(query: &SearchEvidence) -> Vec<Vec<Self>> {
        let single = [
            query.labelled.then_some(Self::LABELLED),
            query.command_id.map(Self::command),
            query.device_id.as_ref().map(Self::device),
            query.principal.as_deref().map(Self::principal),
            (query.capability_id.as_ref()).map(|id| Self::capability(id.as_str())),
        ];
        let labels = (query.labels.iter()).map(|(key, value)| Self::label(key, value));
        let single = labels.chain(single.into_iter().flatten());
        let mut required: Vec<_> = single.map(|term| vec![term]).collect();
        if !query.statuses.is_empty() {
            required.push(query.statuses.iter().copied().map(Self::status).collect());
        }
        required
    }
}

pub fn fingerprint(id: CommandId) -> u16 {
    let [high, low, ..] = short_hash(&id.as_u128().to_be_bytes());
    u16::from_be_bytes([high, low])
}

pub fn short_hash(bytes: &[u8]) -> [u8; 8] {
    let digest = Digest::of_bytes(bytes).0;
    std::array::from_fn(|place| digest[place])
}
