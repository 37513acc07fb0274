//! The devices under test, and what the suite may do with each.

use std::sync::atomic::{AtomicUsize, Ordering};

use fabric_facade::client::Client;
use fabric_schemas::{CapabilityId, Code, MhsError};
use serde_json::{Value, json};

use crate::inputs::Inputs;
use crate::wire::{DEADLINE_MS, list, text};
use crate::{Fixture, Options};

const TEST_HOOKS: &str = "x-cap.mhs-test.";
const STOPS: [&str; 2] = ["cap.motion.stop.v1", "cap.motion.estop.v1"];

pub struct Device {
    pub id: String,
    pub manifest: Value,
    pub actions: Vec<Action>,
    /// Why the suite sends it no command.
    pub withheld: Option<String>,
}

/// One binding.
pub struct Action {
    pub capability: String,
    pub resource: String,
    /// Null if it is not served.
    pub class: Value,
    pub inputs: Inputs,
    /// It changes the device, and is neither a stop nor a test hook.
    pub is_effect: bool,
    pub is_gated: bool,
    pub is_long: bool,
    pub is_cancellable: bool,
    turn: AtomicUsize,
}

impl Device {
    pub fn mode(&self) -> &str {
        text(&self.manifest["mode"])
    }

    /// A mode that the suite does not know counts as hardware.
    pub fn is_physical(&self) -> bool {
        !matches!(self.mode(), "simulated" | "replay")
    }

    pub fn resources(&self) -> &[Value] {
        list(&self.manifest["resources"])
    }

    pub fn estop(&self) -> &Value {
        &self.manifest["safety"]["estop"]
    }

    pub fn action(&self, capability: &str) -> Option<&Action> {
        self.actions.iter().find(|it| it.capability == capability)
    }

    /// The effects for which there is an input.
    pub fn effects(&self) -> impl Iterator<Item = &Action> {
        (self.actions.iter()).filter(|it| it.is_effect && !it.inputs.gentle.is_empty())
    }
}

impl Action {
    pub fn is_write(&self) -> bool {
        self.capability == CapabilityId::CONFIGURE
    }

    /// A gentle input, and another than the last one if there are several.
    pub fn next_input(&self) -> Value {
        let (turn, gentle) = (
            self.turn.fetch_add(1, Ordering::Relaxed),
            &self.inputs.gentle,
        );
        (gentle.get(turn % gentle.len().max(1)).cloned()).unwrap_or_else(|| json!({}))
    }

    pub fn matches(&self, patterns: &Value) -> bool {
        let id = self.capability.parse::<CapabilityId>();
        id.is_ok_and(|id| {
            list(patterns)
                .iter()
                .any(|pattern| id.matches(text(pattern)))
        })
    }
}

pub async fn survey(
    client: &Client,
    hello: &Value,
    options: &Options<'_>,
) -> Result<Vec<Device>, MhsError> {
    let ids = Vec::from_iter(
        list(&hello["devices"])
            .iter()
            .map(|it| text(&it["device_id"])),
    );
    let unknown =
        |what: &str| MhsError::new(Code::DeviceUnknown, format!("the endpoint shows {what}"));
    let mut wanted = options
        .devices
        .iter()
        .chain(options.fixtures.iter().map(|it| &it.device));
    if let Some(name) = wanted.find(|name| !ids.iter().any(|id| is_named(id, name))) {
        return Err(unknown(&format!("no device {name:?}")));
    }
    let mut devices = Vec::new();
    for id in ids {
        if options.devices.is_empty() || options.devices.iter().any(|name| is_named(id, name)) {
            devices.push(meet(client, id, options).await?);
        }
    }
    for Fixture {
        device, capability, ..
    } in options.fixtures
    {
        let mut named = devices.iter().filter(|it| is_named(&it.id, device));
        if let Some(Device { id, .. }) = named.find(|it| it.action(capability).is_none()) {
            let message = format!("a fixture names {capability:?}, which {id} does not have");
            return Err(MhsError::new(Code::InvalidParams, message));
        }
    }
    match devices.is_empty() {
        true => Err(unknown("no device to this token")),
        false => Ok(devices),
    }
}

fn is_named(id: &str, name: &str) -> bool {
    id.strip_suffix(name)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
}

async fn meet(client: &Client, id: &str, options: &Options<'_>) -> Result<Device, MhsError> {
    let manifest = client
        .call("mhs.devices.get", json!({"device_id": id}))
        .await?;
    let mut actions = Vec::new();
    for binding in list(&manifest["capabilities"]) {
        let params = json!({"ref": binding["capability_id"], "device_id": id, "resource": binding["resource"]});
        let served = client.call("mhs.schema.get", params).await;
        let class = served.map_or(Value::Null, |mut served| served["schema"].take());
        actions.push(action(&manifest, binding, class, options));
    }
    let params = json!({"device_id": id, "deadline_ms": DEADLINE_MS});
    let status = client
        .call("mhs.safety.status", params)
        .await
        .unwrap_or_default();
    let mut device = Device {
        id: id.to_owned(),
        manifest,
        actions,
        withheld: None,
    };
    let why = match () {
        () if device.is_physical() && !options.allow_actuation => {
            "is hardware, and --allow-actuation was not given"
        }
        // The suite resets only the stops that it made.
        () if status["estop"]["engaged"] == true => "is stopped",
        () if status["armed"] == false && device.mode() != "replay" => "is not armed",
        () => return Ok(device),
    };
    device.withheld = Some(format!("{id} {why}"));
    Ok(device)
}

fn action(manifest: &Value, binding: &Value, class: Value, options: &Options) -> Action {
    let (capability, resource) = (text(&binding["capability_id"]), text(&binding["resource"]));
    let constraint = |name| {
        binding["constraints"]
            .get(name)
            .unwrap_or(&class["constraints"][name])
            == true
    };
    let owner = list(&manifest["resources"])
        .iter()
        .find(|it| it["resource_id"] == resource);
    let fixture = options.fixtures.iter().find(|fixture| {
        is_named(text(&manifest["device_id"]), &fixture.device) && fixture.capability == capability
    });
    let safety = &manifest["safety"];
    let mut action = Action {
        capability: capability.to_owned(),
        resource: resource.to_owned(),
        inputs: Inputs::of(binding, &class, owner.unwrap_or(&Value::Null), fixture),
        is_effect: class["verb"] != "read"
            && !capability.starts_with(TEST_HOOKS)
            && !STOPS.contains(&capability),
        is_gated: binding["requires_permit"] == true || class["requires_permit"] == true,
        is_long: constraint("long_running"),
        is_cancellable: constraint("cancellable"),
        class,
        turn: AtomicUsize::new(0),
    };
    action.is_gated |= action.matches(&safety["requires_permit"]);
    action.is_effect &= !action.matches(&safety["safe_state"]["achieved_by"]);
    action
}
