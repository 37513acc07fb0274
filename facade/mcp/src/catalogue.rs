//! The devices that a token sees, and which of their capabilities are its tools.

use std::collections::{BTreeMap, HashMap};

use fabric_access::GrantEffect;
use fabric_facade::IntoRequest;
use fabric_facade::methods::{ExplainGrants, GetDevice, ListDevices};
use fabric_schemas::glob::glob;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::purpose::TEST_HOOKS;
use fabric_schemas::{Code, DeviceId, MhsError, json};
use rmcp::model::Tool;
use serde_json::Value;

use super::names::{may_name, tool_name};
use super::{Projection, describe, fixed};

const FIND_DEVICES: &str = "Find devices and their tools with mhs__search or mhs__devices.";

/// Every device that the token may read.
pub struct Catalogue {
    pub devices: Vec<Manifest>,
    /// How many bindings come to each name.
    names: HashMap<String, usize>,
}

/// A capability that the token may call.
pub struct Offer<'a> {
    pub binding: &'a Binding,
    /// None if another binding comes to the same name. Neither is then a tool (TPT-032).
    pub tool: Option<String>,
    pub needs_approval: bool,
}

impl Offer<'_> {
    /// A test hook breaks a simulated instrument on purpose. It can be called, but is never listed.
    pub fn is_listed(&self) -> bool {
        !self.binding.capability_id.matches(TEST_HOOKS)
    }
}

impl Catalogue {
    fn of(devices: Vec<Manifest>) -> Self {
        let mut names = HashMap::new();
        for device in &devices {
            for binding in bindings(device) {
                *names.entry(tool_name(device, binding)).or_default() += 1;
            }
        }
        Self { devices, names }
    }
}

pub fn bindings(device: &Manifest) -> impl Iterator<Item = &Binding> {
    let all = device.description.capabilities.iter();
    all.filter(|binding| !binding.capability_id.matches("cap.internal.*"))
}

pub fn is_among(patterns: &[String], device: &DeviceId) -> bool {
    let fits = |pattern: &String| glob(pattern, device.path()) || glob(pattern, device.as_str());
    patterns.is_empty() || patterns.iter().any(fits)
}

fn advise_search(error: MhsError) -> MhsError {
    match error.code {
        Code::DeviceUnknown => error.remedy(FIND_DEVICES),
        _ => error,
    }
}

impl Projection {
    pub(super) async fn manifests(&self) -> Result<Vec<Manifest>, MhsError> {
        Ok(self.call(ListDevices::manifests()).await?.devices)
    }

    pub(super) async fn device_ids(&self) -> Result<Vec<DeviceId>, MhsError> {
        let summaries = self.call(ListDevices::summaries()).await?.devices;
        Ok(summaries.into_iter().map(|it| it.device_id).collect())
    }

    pub(super) async fn catalogue(&self) -> Result<Catalogue, MhsError> {
        self.manifests().await.map(Catalogue::of)
    }

    /// A device is named by its id or as `bench/device`.
    pub(super) fn device_id(&self, name: &str) -> Result<DeviceId, MhsError> {
        let short = || {
            name.contains('/')
                .then(|| format!("{}/{name}", self.endpoint_id))
        };
        let id = name.parse().ok().or_else(|| short()?.parse().ok());
        id.ok_or_else(|| {
            let message = format!(
                "{:?} is not a device such as b1/psu",
                json::abridge(name, 80)
            );
            MhsError::new(Code::DeviceUnknown, message).remedy(FIND_DEVICES)
        })
    }

    /// The manifest with its state, as the endpoint gave it.
    pub(super) async fn describe(&self, name: &str) -> Result<Value, MhsError> {
        let params = GetDevice {
            device_id: Some(self.device_id(name)?),
            include_state: Some(true),
        };
        self.call(params.read_as()).await.map_err(advise_search)
    }

    pub(super) async fn manifest(&self, name: &str) -> Result<Manifest, MhsError> {
        let request = GetDevice::manifest(&self.device_id(name)?);
        self.call(request).await.map_err(advise_search)
    }

    pub(super) async fn offers<'a>(
        &self,
        catalogue: &Catalogue,
        device: &'a Manifest,
    ) -> Result<Vec<Offer<'a>>, MhsError> {
        let explain = ExplainGrants {
            device_id: device.device_id.clone(),
            capability_id: None,
            principal: None,
        };
        let verdicts = match self.call(explain).await {
            Ok(explained) => explained.capabilities,
            // A bench's own endpoint has no grants.
            Err(error) if error.code == Code::MethodNotFound => Vec::new(),
            Err(error) => return Err(error),
        };
        let offer = |binding: &'a Binding| {
            let verdict = verdicts
                .iter()
                .find(|it| it.capability_id == binding.capability_id);
            let decision = verdict.map_or(GrantEffect::Allow, |it| it.decision);
            let name = Some(tool_name(device, binding));
            (decision != GrantEffect::Deny).then(|| Offer {
                binding,
                tool: name.filter(|name| catalogue.names.get(name) == Some(&1)),
                needs_approval: binding.requires_permit || decision == GrantEffect::RequireApproval,
            })
        };
        Ok(bindings(device).filter_map(offer).collect())
    }

    /// By name. If they are too many or too long for a host, only the fixed ones.
    pub(super) async fn tools(&self) -> Result<BTreeMap<String, Tool>, MhsError> {
        let catalogue = self.catalogue().await?;
        let (mut tools, mut may_act) = (Vec::new(), false);
        let fits = |tools: &[Tool], may_act| {
            let all: Vec<_> = tools.iter().chain(fixed::tools(may_act)).collect();
            let max_bytes = self.options.max_list_bytes;
            all.len() <= self.options.max_tools
                && (max_bytes == usize::MAX || json::to_raw(&all).get().len() <= max_bytes)
        };
        for device in &catalogue.devices {
            let is_wanted = is_among(&self.options.devices, &device.device_id);
            let is_listed = is_wanted && fits(&tools, may_act);
            if may_act && !is_listed {
                continue;
            }
            let offers = self.offers(&catalogue, device).await?;
            may_act |= offers.iter().any(|offer| describe::acts(offer.binding));
            let listed = offers.iter().filter(|it| is_listed && it.is_listed());
            tools.extend(
                listed.filter_map(|offer| describe::tool(device, offer, self.memory.presence)),
            );
        }
        if !fits(&tools, may_act) {
            tools.clear();
        }
        let all = tools.into_iter().chain(fixed::tools(may_act).cloned());
        Ok(all.map(|tool| (tool.name.to_string(), tool)).collect())
    }

    /// The device and the binding that a tool stands for, whether or not it is listed.
    pub(super) async fn resolve(&self, tool: &str) -> Result<(Manifest, Binding), MhsError> {
        let mut found = Vec::new();
        for id in self.device_ids().await? {
            if may_name(tool, &id) {
                let device = self.manifest(id.as_str()).await?;
                let named = bindings(&device).filter(|it| tool_name(&device, it) == tool);
                found.extend(named.map(|binding| (device.clone(), binding.clone())));
            }
        }
        let (shown, count) = (json::abridge(tool, 80), found.len());
        let (message, remedy) = match found.pop() {
            Some(only) if count == 1 => return Ok(only),
            Some(_) => (
                format!("{count} capabilities come to the name {shown}, so it stands for none"),
                "Use mhs__call, which names the device and the capability.",
            ),
            None => (format!("there is no tool {shown:?}"), FIND_DEVICES),
        };
        Err(MhsError::new(Code::CapabilityUnknown, message).remedy(remedy))
    }
}
