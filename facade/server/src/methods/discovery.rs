//! What the endpoint is and which devices it serves. All of it works while benches are down.

use std::sync::Arc;

use fabric_proto::bench::BenchCall;
use fabric_schemas::manifest::{DeterminismKind, FidelityLevel};
use fabric_schemas::manifest::{Manifest, Mode, Resource, RiskClass};
use fabric_schemas::principal::Principal;
use fabric_schemas::reading::Reading;
use fabric_schemas::{Code, DeviceId, Digest, EndpointId, InstanceId, MhsError, Timestamp, json};
use fabric_schemas::{MHS_VERSION, NOT_CERTIFIED, SPEC_VERSION};
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::call::{device_required, only};
use super::{Call, Outcome};
use fabric_facade::Role;
use fabric_facade::limits::{Advertised, advertised};

const PRODUCT: Product = Product {
    name: "labfabric",
    version: env!("CARGO_PKG_VERSION"),
};

#[derive(Serialize)]
struct Hello<'a> {
    server: Product,
    implementation: Product,
    spec_version: &'static str,
    mhs_version: &'static str,
    protocol_versions: [&'static str; 1],
    endpoint_id: &'a EndpointId,
    devices: Vec<Summary<'a>>,
    limits: Advertised,
    time: Time,
    started_at: Timestamp,
    conformance: [(); 0],
    features: Vec<&'static str>,
    safety: Disclosure,
    #[serde(rename = "x-fabric")]
    parties: Parties<'a>,
}

/// Which process answered, and whose token it was shown.
#[derive(Serialize)]
struct Parties<'a> {
    #[serde(flatten)]
    role: Role,
    principal: &'a Principal,
}

#[derive(Serialize)]
struct Product {
    name: &'static str,
    version: &'static str,
}

#[derive(Serialize)]
struct Time {
    now: Timestamp,
}

#[derive(Serialize)]
struct Disclosure {
    certified: bool,
    notice: &'static str,
}

#[derive(Serialize)]
struct Summary<'a> {
    device_id: &'a DeviceId,
    instance_id: InstanceId,
    display_name: &'a str,
    mode: Mode,
    risk_class: RiskClass,
    profile: Profile<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fidelity: Option<FidelitySummary>,
}

/// What a host shows of a simulation before it is used (FID-005).
#[derive(Serialize)]
pub struct FidelitySummary {
    fidelity_level: FidelityLevel,
    engine: String,
    determinism: DeterminismKind,
    gap_count: usize,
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

#[derive(Serialize)]
struct Profile<'a> {
    title: &'a str,
    tags: &'a [String],
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Filter {
    mode: Option<Mode>,
    risk_class: Option<RiskClass>,
    /// An id or a pattern.
    capability: Option<String>,
    tag: Option<String>,
}

pub async fn hello(call: &Call<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        protocol_versions: Option<Vec<String>>,
    }
    let Params { protocol_versions } = call.params()?;
    let major = |version: &str| version.split('.').next().map(str::to_owned);
    let is_ours = |version: &String| major(version) == major(MHS_VERSION);
    if protocol_versions.is_some_and(|offered| !offered.iter().any(is_ours)) {
        let message = format!("this endpoint speaks only version {MHS_VERSION}");
        let error = MhsError::new(Code::VersionUnsupported, message);
        return Err(error.detail("supported", [MHS_VERSION]));
    }
    Ok(json::to_raw(&Hello {
        server: PRODUCT,
        implementation: PRODUCT,
        spec_version: SPEC_VERSION,
        mhs_version: MHS_VERSION,
        protocol_versions: [MHS_VERSION],
        endpoint_id: call.endpoint.endpoint_id(),
        devices: summaries(&call.readable_devices()),
        limits: advertised(&call.caller.quota),
        time: Time {
            now: call.endpoint.now(),
        },
        started_at: call.dispatcher.started_at,
        conformance: [],
        features: call.dispatcher.features(),
        safety: Disclosure {
            certified: false,
            notice: NOT_CERTIFIED,
        },
        parties: Parties {
            role: call.endpoint.role(),
            principal: &call.caller.principal,
        },
    }))
}

pub async fn list(call: &Call<'_>) -> Outcome {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Params {
        detail: Detail,
        filter: Filter,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum Detail {
        #[default]
        Summary,
        Full,
    }
    #[derive(Serialize)]
    struct Listed<T> {
        devices: Vec<T>,
    }
    let Params { detail, filter } = call.params()?;
    let mut devices = call.readable_devices();
    devices.retain(|device| filter.passes(device));
    Ok(match detail {
        Detail::Full => json::to_raw(&Listed { devices }),
        Detail::Summary => json::to_raw(&Listed {
            devices: summaries(&devices),
        }),
    })
}

pub async fn get(call: &Call<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        include_state: Option<bool>,
    }
    #[derive(Serialize)]
    struct Described {
        #[serde(flatten)]
        manifest: Manifest,
        /// Of the manifest without state (PROTO-021).
        #[serde(rename = "x-fabric-digest")]
        digest: Digest,
    }
    let Params { include_state } = call.params()?;
    let device = match call.named_device()? {
        Some(id) => call.readable_device(&id)?,
        None => only(call.readable_devices()).ok_or_else(device_required)?,
    };
    let mut manifest = Manifest::clone(&device);
    if include_state.unwrap_or(true) {
        let resources = manifest.description.resources.iter_mut();
        join_all(resources.map(|resource| add_state(call, &device.device_id, resource))).await;
    }
    let digest = Digest::of_json(&device);
    Ok(json::to_raw(&Described { manifest, digest }))
}

/// A resource that cannot be read in time stays without state.
async fn add_state(call: &Call<'_>, device: &DeviceId, resource: &mut Resource) {
    let read = BenchCall::Read {
        device_id: device.clone(),
        resource: resource.resource_id.clone(),
        revision: None,
    };
    if let Some(bench) = device.bench()
        && let Ok(reading) = call.ask::<Reading>(&bench, read, call.briefly()).await
    {
        resource.state = Some(reading.state);
        resource.revision = Some(reading.revision);
    }
}

impl Filter {
    fn passes(&self, device: &Manifest) -> bool {
        let device = &device.description;
        let binds = |pattern: &String| {
            let mut bindings = device.capabilities.iter();
            bindings.any(|binding| binding.capability_id.matches(pattern))
        };
        self.mode.is_none_or(|mode| mode == device.mode)
            && self
                .risk_class
                .is_none_or(|risk| risk == device.safety.risk_class)
            && self.capability.as_ref().is_none_or(binds)
            && self
                .tag
                .as_ref()
                .is_none_or(|tag| device.profile.tags.contains(tag))
    }
}

fn summaries(devices: &[Arc<Manifest>]) -> Vec<Summary<'_>> {
    let summaries = devices.iter().map(|device| Summary {
        device_id: &device.device_id,
        instance_id: device.instance_id,
        display_name: &device.description.display_name,
        mode: device.description.mode,
        risk_class: device.description.safety.risk_class,
        profile: Profile {
            title: &device.description.profile.title,
            tags: &device.description.profile.tags,
        },
        fidelity: FidelitySummary::of(device),
    });
    summaries.collect()
}
