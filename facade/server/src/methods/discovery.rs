//! What the endpoint is and which devices it serves. All of it works while benches are down.

use fabric_access::rights::only;
use fabric_facade::Role;
use fabric_facade::clearance::device_required;
use fabric_facade::limits::advertised;
use fabric_facade::methods::{
    DescribedDevice, Detail, DeviceFilter, DeviceList, DeviceSummary, EndpointTime,
};
use fabric_facade::methods::{
    GetDevice, Greeting, Hello, ListDevices, ListedDevice, Parties, Product, SafetyDisclosure,
};
use fabric_proto::bench::BenchCall;
use fabric_schemas::manifest::{Manifest, Resource};
use fabric_schemas::reading::Reading;
use fabric_schemas::{Code, DeviceId, Digest, MHS_VERSION, MhsError, NOT_CERTIFIED, SPEC_VERSION};
use futures::future::join_all;

use super::{Answer, Call, Serve};

impl Serve for Hello {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let major = |version: &str| version.split('.').next().map(str::to_owned);
        let is_ours = |version: &String| major(version) == major(MHS_VERSION);
        if self
            .protocol_versions
            .is_some_and(|offered| !offered.iter().any(is_ours))
        {
            let message = format!("this endpoint speaks only version {MHS_VERSION}");
            let error = MhsError::new(Code::VersionUnsupported, message);
            return Err(error.detail("supported", [MHS_VERSION]));
        }
        let (member, bench) = match call.endpoint.role() {
            Role::Member(name) => (Some(name), None),
            Role::Bench(name) => (None, Some(name)),
        };
        let devices = call.readable_devices();
        let greeting = Greeting {
            endpoint_id: call.endpoint.endpoint_id().clone(),
            server: Product::labfabric(),
            implementation: Product::labfabric(),
            spec_version: SPEC_VERSION.to_owned(),
            mhs_version: MHS_VERSION.to_owned(),
            protocol_versions: vec![MHS_VERSION.to_owned()],
            devices: devices.iter().map(|it| DeviceSummary::of(it)).collect(),
            limits: advertised(&call.caller.quota),
            time: EndpointTime {
                now: call.endpoint.now(),
            },
            started_at: call.dispatcher.started_at,
            conformance: Vec::new(),
            features: call
                .dispatcher
                .features()
                .into_iter()
                .map(str::to_owned)
                .collect(),
            safety: SafetyDisclosure {
                certified: false,
                notice: NOT_CERTIFIED.to_owned(),
            },
            parties: Some(Parties {
                member,
                bench,
                principal: call.caller.principal.clone(),
            }),
        };
        Ok(greeting.into())
    }
}

impl Serve for ListDevices {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let filter = self.filter.unwrap_or_default();
        let devices = call.readable_devices().into_iter();
        let listed = devices
            .filter(|device| passes(&filter, device))
            .map(|device| match self.detail {
                Detail::Full => ListedDevice::Full(device),
                Detail::Summary => ListedDevice::Summary(DeviceSummary::of(&device)),
            });
        let devices = listed.collect();
        Ok(DeviceList { devices }.into())
    }
}

impl Serve for GetDevice {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let device = match self.device_id {
            Some(id) => call.readable_device(&id)?,
            None => only(call.readable_devices()).ok_or_else(device_required)?,
        };
        let mut manifest = Manifest::clone(&device);
        if self.include_state.unwrap_or(true) {
            let resources = manifest.description.resources.iter_mut();
            join_all(resources.map(|resource| add_state(call, &device.device_id, resource))).await;
        }
        let digest = Some(Digest::of_json(&device));
        Ok(DescribedDevice { manifest, digest }.into())
    }
}

/// A resource that cannot be read in time stays without state.
async fn add_state(call: &Call<'_>, device: &DeviceId, resource: &mut Resource) {
    let read = BenchCall::Read {
        device_id: device.clone(),
        resource: resource.resource_id.clone(),
        revision: None,
    };
    if let Some(bench) = device.bench()
        && let Ok(reading) = call
            .ask::<Reading>(&bench, read, call.brief_deadline())
            .await
    {
        resource.state = Some(reading.state);
        resource.revision = Some(reading.revision);
    }
}

fn passes(filter: &DeviceFilter, device: &Manifest) -> bool {
    let device = &device.description;
    let binds = |pattern: &String| {
        let mut bindings = device.capabilities.iter();
        bindings.any(|binding| binding.capability_id.matches(pattern))
    };
    let has_tag = |tag: &String| device.profile.tags.contains(tag);
    filter.mode.is_none_or(|mode| mode == device.mode)
        && (filter.risk_class).is_none_or(|risk| risk == device.safety.risk_class)
        && filter.capability.as_ref().is_none_or(binds)
        && filter.tag.as_ref().is_none_or(has_tag)
}
