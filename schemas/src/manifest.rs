//! What a device is: the specification's device manifest, with our additions under `x-fabric`.

mod calibration;
mod fidelity;
mod guards;
mod limits;
mod outputs;
mod safety;
mod sampled;
mod steps;

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::calibration::*;
pub use self::fidelity::*;
pub use self::guards::*;
pub use self::limits::*;
pub use self::outputs::*;
pub use self::safety::*;
pub use self::sampled::*;
pub use self::steps::*;
use crate::alarm::AlarmRule;
use crate::{CapabilityId, DeviceId, Digest, InstanceId, Name, Object, ResourceId};

/// How long a command may run if its binding declares no bound (CORE-100).
pub const DEFAULT_MAX_DURATION_MS: u64 = 600_000;

/// Every resource's state document.
pub type DeviceState = BTreeMap<ResourceId, Object>;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Hardware,
    Simulated,
    Hybrid,
    Replay,
}

impl Mode {
    /// Whether a command can reach physical equipment.
    pub fn is_physical(self) -> bool {
        matches!(self, Self::Hardware | Self::Hybrid)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Read,
    Write,
    Invoke,
}

impl Verb {
    pub const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Invoke];
}

/// Ordered from the laxest to the strictest.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Concurrency {
    /// Takes no device lock.
    Shared,
    /// Waits its turn for the device lock.
    Serialized,
    /// Is refused if the device lock is held.
    Exclusive,
}

/// A device as an endpoint serves it: its description, made effective, under its identity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Manifest {
    pub mhs_version: String,
    pub device_id: DeviceId,
    pub instance_id: InstanceId,
    /// It binds a class whose schemas may still change (CAP-005).
    #[serde(
        rename = "x-mhs-experimental",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub experimental: bool,
    /// Every session meets the same device, simulated or not (SESS-009).
    #[serde(rename = "x-mhs-shared-state", default)]
    pub shared_state: bool,
    #[serde(flatten)]
    pub description: Description,
    /// The reference file (CORE-030).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<Value>,
}

/// A device as its driver declares it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Description {
    pub display_name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vendor: Option<Vendor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub mode: Mode,
    /// The devices that a simulation or a replay stands for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<DeviceId>,
    #[serde(default)]
    pub profile: Overview,
    pub resources: Vec<Resource>,
    pub capabilities: Vec<Binding>,
    pub safety: Safety,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fidelity: Option<Fidelity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provenance: Option<Provenance>,
    /// After a command, the device goes to its safe state if neither another command
    /// nor a heartbeat of that session follows within this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watchdog_ms: Option<u64>,
    #[serde(rename = "x-fabric", default)]
    pub fabric: DeviceAdditions,
}

impl Description {
    pub fn resource(&self, id: &ResourceId) -> Option<&Resource> {
        self.resources
            .iter()
            .find(|resource| resource.resource_id == *id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeviceAdditions {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub facts: Vec<Fact>,
    pub link_loss: LinkLoss,
    /// What the state shows once the device is in its safe state, by resource and field.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub safe_values: DeviceState,
    /// Those of them that drift, but are never meant to return to their safe value by themselves.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub stays_on: BTreeMap<ResourceId, Vec<String>>,
    #[serde(skip_serializing_if = "WhenAbandoned::is_safe")]
    pub when_abandoned: WhenAbandoned,
    /// It has no output, so nothing of it can be left on, and a stop has nothing to do.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub only_measures: bool,
    /// Resources that it has in common with other devices, on any bench.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Name>,
    /// Devices of its own bench that it disturbs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub affects: Vec<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
    /// The fields of each resource that its bench reports as metrics.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<ResourceId, Vec<String>>,
    /// Those that its profile declares.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alarms: Vec<AlarmRule>,
    #[serde(skip_serializing_if = "SampledFields::is_default")]
    pub sampling: SampledFields,
}

/// Something true of the instrument that its schemas cannot say (CORE-032).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fact {
    pub text: String,
    pub source: FactSource,
    #[serde(rename = "ref", default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FactSource {
    VendorDoc,
    UpstreamCode,
    Operator,
    Interview,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Vendor {
    #[serde(default)]
    pub name: String,
}

/// The manifest's `profile`: the device in words.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Overview {
    pub title: String,
    pub summary: String,
    pub tags: Vec<String>,
    pub operating_notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Provenance {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generated_by: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub evidence: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resource {
    pub resource_id: ResourceId,
    pub kind: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// Properties without `readOnly` are writable through `cap.device.configure.v1`.
    pub state_schema: Value,
    /// Present only in an answer that includes state, as is `revision`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<Object>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampling: Option<Sampling>,
    /// JSON pointers to fields that drift by themselves, and so stay out of the state hash.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hash_exclusions: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sampling {
    pub mode: SamplingMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate_hz: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SamplingMode {
    /// Only commands change the state.
    OnChange,
    /// While someone subscribes, every sample is a `telemetry` event.
    Periodic,
    /// While someone subscribes, the bench samples it to notice changes.
    Poll,
}

/// A capability class bound to one resource.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Binding {
    pub capability_id: CapabilityId,
    pub resource: ResourceId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verb: Option<Verb>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
    #[serde(default)]
    pub semantics: Semantics,
    #[serde(default)]
    pub constraints: Constraints,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: LimitMap,
    #[serde(default)]
    pub requires_permit: bool,
    #[serde(rename = "x-fabric", default)]
    pub guards: Guards,
    /// What the bench enforces, from all four sources. Present only in a served manifest.
    #[serde(
        rename = "x-mhs-effective-limits",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    pub effective_limits: Option<Value>,
    /// Pins an extension's schemas (CAP-037). Present only in a served manifest.
    #[serde(
        rename = "x-mhs-schema-digest",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    pub schema_digest: Option<Digest>,
}

impl Binding {
    /// A binding that takes everything from its class.
    pub fn new(capability_id: CapabilityId, resource: ResourceId) -> Self {
        Self {
            capability_id,
            resource,
            title: None,
            verb: None,
            input_schema: None,
            output_schema: None,
            semantics: Semantics::default(),
            constraints: Constraints::default(),
            limits: LimitMap::new(),
            requires_permit: false,
            guards: Guards::default(),
            effective_limits: None,
            schema_digest: None,
        }
    }

    /// The right that calling it needs. An extension's claim only to read is not trusted.
    pub fn required_right(&self) -> Verb {
        match self.verb {
            Some(Verb::Read) if self.capability_id.as_str().starts_with("cap.") => Verb::Read,
            Some(Verb::Write) => Verb::Write,
            _ => Verb::Invoke,
        }
    }
}

/// What a binding adds to its class's meaning. It may raise the risk, never lower it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Semantics {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub risk_class: Option<RiskClass>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub effects: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hazards: Vec<String>,
}

/// What is absent comes from the class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Constraints {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long_running: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cancellable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<Concurrency>,
}

/// How far a reading can be trusted. Only a `GOOD` one satisfies a precondition or a readback.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Quality {
    #[default]
    Good,
    Uncertain,
    Bad,
}

/// Where a reading came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReadingSource {
    Instrument,
    Model,
    Recording,
}
