//! What an endpoint is, and which devices it serves.

use std::sync::Arc;

use fabric_schemas::manifest::{DeterminismKind, FidelityLevel, Manifest, Mode, RiskClass};
use fabric_schemas::principal::Principal;
use fabric_schemas::{
    DeviceId, Digest, EndpointId, InstanceId, Name, Object, ResourceId, Timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::params::or_absent;
use crate::request::{IntoRequest, Request};

/// Describes the endpoint. In `x-fabric` are the `member` or `bench` that answered, and the
/// caller's `principal`. No other method needs it first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Hello {
    /// must include a 1.x
    pub protocol_versions: Option<Vec<String>>,
    #[serde(default, deserialize_with = "or_absent")]
    pub client: Option<Product>,
}

/// Any OpenMHS endpoint may answer, so only `endpoint_id` must be there.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Greeting {
    pub endpoint_id: EndpointId,
    #[serde(default)]
    pub server: Product,
    #[serde(default)]
    pub implementation: Product,
    #[serde(default)]
    pub spec_version: String,
    #[serde(default)]
    pub mhs_version: String,
    #[serde(default)]
    pub protocol_versions: Vec<String>,
    #[serde(default)]
    pub devices: Vec<DeviceSummary>,
    #[serde(default)]
    pub limits: Object,
    #[serde(default)]
    pub time: EndpointTime,
    #[serde(default)]
    pub started_at: Timestamp,
    #[serde(default)]
    pub conformance: Vec<Value>,
    #[serde(default)]
    pub features: Vec<String>,
    #[serde(default)]
    pub safety: SafetyDisclosure,
    #[schemars(with = "Parties")]
    #[serde(rename = "x-fabric", default)]
    pub parties: Option<Parties>,
}

/// Which process answered, and whose token it was shown.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Parties {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bench: Option<Name>,
    pub principal: Principal,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Product {
    pub name: String,
    pub version: String,
}

impl Product {
    pub fn labfabric() -> Self {
        Self {
            name: "labfabric".to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EndpointTime {
    pub now: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SafetyDisclosure {
    pub certified: bool,
    pub notice: String,
}

/// Lists the devices that the caller may read, as summaries or as manifests.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListDevices {
    pub detail: Detail,
    /// in `capability`, `*` is any text
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<DeviceFilter>,
}

impl ListDevices {
    pub fn summaries() -> Request<DeviceList<DeviceSummary>> {
        Self::default().read_as()
    }

    /// `T` is a [`Manifest`], perhaps in a [`Document`](crate::Document).
    pub fn manifests<T>() -> Request<DeviceList<T>> {
        let full = Self {
            detail: Detail::Full,
            filter: None,
        };
        full.read_as()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    #[default]
    Summary,
    Full,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeviceFilter {
    pub mode: Option<Mode>,
    pub risk_class: Option<RiskClass>,
    /// An id or a pattern.
    pub capability: Option<String>,
    pub tag: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeviceList<T = ListedDevice> {
    pub devices: Vec<T>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum ListedDevice {
    Full(Arc<Manifest>),
    Summary(DeviceSummary),
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeviceSummary {
    pub device_id: DeviceId,
    pub instance_id: Option<InstanceId>,
    #[serde(default)]
    pub display_name: String,
    pub mode: Mode,
    #[serde(default)]
    pub risk_class: RiskClass,
    #[serde(default)]
    pub profile: ProfileSummary,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fidelity: Option<FidelitySummary>,
}

impl DeviceSummary {
    pub fn of(device: &Manifest) -> Self {
        let description = &device.description;
        Self {
            device_id: device.device_id.clone(),
            instance_id: Some(device.instance_id),
            display_name: description.display_name.clone(),
            mode: description.mode,
            risk_class: description.safety.risk_class,
            profile: ProfileSummary {
                title: description.profile.title.clone(),
                tags: description.profile.tags.clone(),
            },
            fidelity: FidelitySummary::of(device),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ProfileSummary {
    pub title: String,
    pub tags: Vec<String>,
}

/// What a host shows of a simulation before it is used (FID-005).
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FidelitySummary {
    pub fidelity_level: FidelityLevel,
    pub engine: String,
    pub determinism: DeterminismKind,
    pub gap_count: usize,
}

impl FidelitySummary {
    pub fn of(device: &Manifest) -> Option<Self> {
        let fidelity = device.description.fidelity.as_ref()?;
        Some(Self {
            fidelity_level: fidelity.fidelity_level,
            engine: fidelity.engine.clone(),
            determinism: fidelity.determinism.kind,
            gap_count: fidelity.gaps.len(),
        })
    }
}

/// Gives a device's manifest, with its effective limits. `x-fabric-digest` is of the manifest
/// without state. A resource that cannot be read within 2 s has no `state`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetDevice {
    pub device_id: Option<DeviceId>,
    /// true
    pub include_state: Option<bool>,
}

impl GetDevice {
    /// The manifest without state, which needs no bench.
    pub fn manifest(device: &DeviceId) -> Request<Manifest> {
        let params = Self {
            device_id: Some(device.clone()),
            include_state: Some(false),
        };
        params.read_as()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DescribedDevice {
    #[serde(flatten)]
    pub manifest: Manifest,
    /// Of the manifest without state (PROTO-021).
    #[serde(rename = "x-fabric-digest")]
    pub digest: Option<Digest>,
}

/// Gives a schema that the endpoint validates against.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetSchema {
    #[serde(rename = "ref")]
    pub reference: String,
    pub device_id: Option<DeviceId>,
    pub resource: Option<ResourceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SchemaDocument {
    pub digest: Digest,
    pub schema: Value,
    #[serde(rename = "ref")]
    pub reference: String,
    pub media_type: String,
}
