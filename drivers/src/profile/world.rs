//! A world: a simulator in an adapter, in which time passes only when it is stepped.
//!
//! Its profile has one resource, whose writable properties are the simulator's controls. This
//! module adds the catalogue's classes for reset, seed and step, each of which is one command of
//! the adapter.

use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{self as m, Binding};
use fabric_schemas::{CapabilityId, Code, Digest, Object};
use serde_json::{Value, json};

use super::describe::{field_schema, in_unit, object_schema};
use super::file::{File, Property, Resource, Simulation, World};
use super::run::Run;
use crate::wire::{Message, Outgoing};
use crate::{DriverError, Output};

pub const KIND: &str = "world.sim";
pub const STEP: &str = "cap.world.step.v1";
const RESET: &str = "cap.world.reset.v1";
const SEED: &str = "cap.world.seed.v1";

/// The controls that a step may set on its way. A control with a guard beyond its limit is left
/// out, because only a write passes through that guard.
fn controls<'a>(file: &File, world: &'a Resource) -> impl Iterator<Item = &'a Property> {
    let are_all_guarded =
        world.requires_permit || !world.preconditions.is_empty() || !file.interlocks.is_empty();
    world.properties.iter().filter(move |it| {
        let is_guarded = it.slew.is_some() || it.rate.is_some() || !it.preconditions.is_empty();
        it.wire.set.is_some() && !is_guarded && !are_all_guarded
    })
}

pub fn bindings(file: &File, world: &Resource) -> [Binding; 3] {
    let bind = |class| Binding::new(CapabilityId::literal(class), world.name.clone());
    let input = |fields: Value| {
        Some(json!({"type": "object", "additionalProperties": false, "properties": fields}))
    };
    let mut reset = bind(RESET);
    reset.input_schema = input(json!({"seed": {"default": 0}}));
    reset.guards.idempotent = Some(true);

    let (mut step, mut action) = (bind(STEP), Object::new());
    for control in controls(file, world) {
        let (name, shape) = (&control.name, control.shape());
        action.insert(name.clone(), field_schema(&shape));
        let limit = control.limit.clone().map(|limit| in_unit(limit, &shape));
        (step.limits).extend(limit.map(|limit| (format!("action.{name}"), limit)));
    }
    step.input_schema = input(json!({"ticks": {"default": 1}, "action": object_schema(action)}));
    [reset, bind(SEED), step]
}

pub fn fidelity(simulation: &Simulation, world: &World) -> m::Fidelity {
    m::Fidelity {
        engine: simulation.engine.clone(),
        fidelity_level: world.fidelity_level,
        determinism: world.determinism.clone(),
        timestep_ms: world.timestep_ms,
        realtime_factor: 0.0,
        clock: Some(m::SimulationClock::Lockstep),
        reset: m::ResetSupport::Full,
        snapshot_restore: world.snapshot_restore,
        authority: Default::default(),
        validation: world.validation.clone(),
        gaps: simulation.gaps.clone(),
    }
}

/// Carries out a reset, a seed or a step. None for any other class.
pub async fn execute(
    world: &Resource,
    command: &Checked,
    run: &mut Run<'_>,
) -> Result<Option<Output>, DriverError> {
    let mut input = command.fields().clone();
    let name = match command.capability_id().as_str() {
        RESET => "reset",
        SEED => "seed",
        STEP => "step",
        _ => return Ok(None),
    };
    if let Some(Value::Object(action)) = input.get_mut("action") {
        *action = in_adapter_s_terms(world, action)?;
    }
    let mut answer = send(name, input, run).await?;
    let seed = answer.get("seed").and_then(Value::as_u64);
    if name == "step" {
        // A step's class has the seed only in the receipt.
        answer.remove("seed");
    }
    Ok(Some(Output {
        seed,
        ..Value::from(answer).into()
    }))
}

/// Each value as a write would send it, under the name of that write's command.
fn in_adapter_s_terms(world: &Resource, action: &Object) -> Result<Object, DriverError> {
    let mut sent = Object::new();
    for Property { name, wire, .. } in &world.properties {
        if let Some((value, set)) = action.get(name).zip(wire.set.as_ref()) {
            let spelled = wire.spell(value);
            let spelled = spelled.map_err(|why| DriverError::Invalid(format!("{name} {why}")))?;
            sent.insert(set.to.written.clone(), spelled.value);
        }
    }
    Ok(sent)
}

/// Sends one of the world's commands, and returns the adapter's answer.
pub async fn send(name: &str, input: Object, run: &mut Run<'_>) -> Result<Object, DriverError> {
    let message = Message::plain(name).map_err(DriverError::Invalid)?;
    let order = Outgoing {
        value: Some(input.into()),
        ..message.constant().map_err(DriverError::Invalid)?
    };
    let reply = run.actuate(&[order]).await?;
    serde_json::from_str(&reply.text.unwrap_or_default()).map_err(|_| {
        let message = format!("the adapter's answer to `{name}` is not a JSON object");
        DriverError::Failed(Code::OutputInvalid, message)
    })
}

/// The hash that the bench computes of this state, which a step's class repeats in its output.
pub fn state_hash(world: &m::Resource, mut state: Object) -> Digest {
    state.retain(|field, _| !world.hash_exclusions.contains(&format!("/{field}")));
    Digest::of_json(&json!({world.resource_id.as_str(): state}))
}
