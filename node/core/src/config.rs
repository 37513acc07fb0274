//! What the bench's files say: who it is, and which devices it has.

use std::sync::Arc;

use fabric_envelope::instrument::{Place, Sample};
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::manifest::WhenAbandoned;
use fabric_schemas::manifest::{Authority, Description, Manifest, Mode, ReadingSource};
use fabric_schemas::reading::{FieldReading, Reading, ReadingNotes};
use fabric_schemas::time::millis;
use fabric_schemas::{Code, DeviceId, Digest, EndpointId, MhsError, Name, Object};
use fabric_schemas::{ResourceId, Timestamp};
use serde_json::Value;

use crate::envelope::Rules;

#[derive(Clone, Debug)]
pub struct Identity {
    pub name: Name,
    pub endpoint_id: EndpointId,
    /// The digest of its chain's genesis.
    pub chain: Digest,
}

/// The runtime's name for one driver. It outlasts a reload that keeps the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DriverId(pub u64);

/// One device, as configured.
#[derive(Clone)]
pub struct DeviceConfig {
    pub name: Name,
    pub rules: Arc<Rules>,
    pub driver: DriverId,
    /// The texts that configure it, without secrets.
    pub files: Value,
    /// Of `files`.
    pub digest: Digest,
    /// Where its instrument is. None for a device that lives in the bench's process.
    pub place: Option<Place>,
    /// Those places in the bench's ledgers that lead to the same instrument as `place`.
    pub aliases: Vec<Place>,
    /// For a replay device: the last revision that was recorded.
    pub recorded_revision: Option<u64>,
}

impl DeviceConfig {
    /// False if either place is unknown.
    pub(crate) fn is_at(&self, place: Option<&Place>) -> bool {
        place.is_some_and(|it| self.place.as_ref() == Some(it) || self.aliases.contains(it))
    }

    pub(crate) fn holds_when_abandoned(&self) -> bool {
        self.rules.contract.description().fabric.when_abandoned == WhenAbandoned::Hold
    }
}

/// A device under one configuration. A reload makes another.
pub struct Installed {
    pub config: DeviceConfig,
    pub manifest: Arc<Manifest>,
}

impl Installed {
    pub fn id(&self) -> &DeviceId {
        &self.manifest.device_id
    }

    pub fn description(&self) -> &Description {
        self.config.rules.contract.description()
    }

    pub fn event(&self, stream: Stream, payload: Value, at: Timestamp) -> Event {
        Event {
            ts: at,
            stream,
            kind: None,
            device_id: self.id().clone(),
            resource_id: None,
            capability_id: None,
            revision: None,
            state_hash: None,
            payload,
        }
    }

    pub fn state_event(
        &self,
        stream: Stream,
        resource: &ResourceId,
        state: &Object,
        revision: u64,
        at: Timestamp,
    ) -> Event {
        Event {
            resource_id: Some(resource.clone()),
            revision: Some(revision),
            state_hash: Some(self.config.rules.contract.resource_hash(resource, state)),
            ..self.event(stream, Value::Object(state.clone()), at)
        }
    }

    pub fn check_resource(&self, resource: &ResourceId) -> Result<(), MhsError> {
        if self.description().resource(resource).is_some() {
            return Ok(());
        }
        let message = format!("{} has no resource `{resource}`", self.id());
        Err(MhsError::new(Code::ResourceUnknown, message))
    }

    /// The answer to `mhs.resource.read`, for a sample that was asked for `at` that time.
    pub fn reading(
        &self,
        resource: &ResourceId,
        sample: Sample,
        revision: u64,
        at: Timestamp,
    ) -> Reading {
        let sampled_at = Timestamp::from_ms(at.as_ms().saturating_sub(millis(sample.age)));
        let note = |field: &String| FieldReading {
            sampled_at,
            source: self.source(resource),
            quality: sample.quality.get(field).copied().unwrap_or_default(),
            reason: sample.reasons.get(field).cloned(),
        };
        let readings = sample.state.keys().map(|f| (f.clone(), note(f))).collect();
        let contract = &self.config.rules.contract;
        Reading {
            revision,
            state_hash: contract.resource_hash(resource, &sample.state),
            state: sample.state,
            sampled_at,
            fabric: ReadingNotes {
                readings,
                receipt_id: None,
            },
        }
    }

    fn source(&self, resource: &ResourceId) -> ReadingSource {
        let description = self.description();
        let authority = (description.fidelity.as_ref()).and_then(|f| f.authority.get(resource));
        match (description.mode, authority) {
            (Mode::Replay, _) => ReadingSource::Recording,
            (Mode::Simulated, _) | (_, Some(Authority::Model)) => ReadingSource::Model,
            _ => ReadingSource::Instrument,
        }
    }
}
