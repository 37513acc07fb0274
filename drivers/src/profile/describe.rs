//! The device that a profile describes.

use std::collections::BTreeMap;

use fabric_schemas::manifest::{self as m, Binding, Description, Limit, LimitMap, Mode};
use fabric_schemas::{CapabilityId, Object, ResourceId, catalogue, json};
use serde_json::{Value, json};

use super::driver::SAMPLED_AT;
use super::file::{Action, File, Interlock, Kind, Output, Property, Resource, Shape};
use super::{arrays, world};
use crate::faults::Injection;

/// What a stop is allowed beyond the waits that its profile asks for.
const STOP_MARGIN_MS: u64 = 1000;
const DEFAULT_SAMPLE_HZ: f64 = 1.0;
/// What a profile with no action and nothing to write offers.
pub const READ_CLASSES: [&str; 2] = ["cap.sensing.read.v1", "x-cap.labfabric.read.v1"];

pub fn describe(file: &File, mode: Mode) -> Description {
    let mut capabilities = Vec::new();
    for resource in &file.resources {
        capabilities.extend(configure(file, resource));
        capabilities.extend(resource.actions.iter().map(|a| action(file, resource, a)));
    }
    capabilities.extend(
        file.world()
            .into_iter()
            .flat_map(|it| world::bindings(file, it)),
    );
    // A manifest must offer something, so one that could only be read offers a read with a receipt.
    if capabilities.is_empty() {
        let readable = file.resources.iter().filter(|it| !it.properties.is_empty());
        capabilities.extend(readable.map(recorded_read));
    }
    let takes_faults = file.simulation.as_ref().is_some_and(|s| s.wire.is_some());
    if let Some(resource) = file.resources.first()
        && takes_faults
        && mode == Mode::Simulated
    {
        capabilities.push(Injection::binding(resource.name.clone()));
    }
    Description {
        display_name: file.title.clone(),
        vendor: file.vendor.clone().map(|name| m::Vendor { name }),
        model: file.model.clone(),
        mode,
        models: Vec::new(),
        profile: m::Overview {
            title: file.title.clone(),
            summary: file.summary.clone(),
            tags: file.tags.clone(),
            operating_notes: file.notes.clone(),
        },
        resources: file.resources.iter().map(resource).collect(),
        safety: safety(file, mode, &capabilities),
        capabilities,
        fidelity: fidelity(file, mode),
        provenance: Some(m::Provenance {
            adapter_id: Some(format!("labfabric.profile.{}", file.name)),
            ..m::Provenance::default()
        }),
        watchdog_ms: file.watchdog_ms,
        fabric: m::DeviceAdditions {
            facts: file.facts.clone(),
            alarms: file.alarms.clone(),
            link_loss: file.link_loss,
            when_abandoned: file.when_abandoned,
            only_measures: has_no_output(file),
            safe_values: file.resources.iter().filter_map(safe_values).collect(),
            stays_on: marked(&file.resources, |it| it.stays_on),
            metrics: marked(&file.resources, |it| it.metric),
            sampling: sampled_fields(file),
            ..m::DeviceAdditions::default()
        },
    }
}

/// A slow property would keep commands waiting, so it has a history only if its profile wants one.
fn sampled_fields(file: &File) -> m::SampledFields {
    let mut sampled = m::SampledFields {
        period_ms: file.sample_ms,
        ..m::SampledFields::default()
    };
    for resource in &file.resources {
        for property in &resource.properties {
            let is_wanted = property.metric || property.sample == Some(true);
            let is_slow = property.is_costly() && property.kind != Kind::Array;
            let period_ms = property.sample_ms.or((is_slow && !is_wanted).then_some(0));
            if property.sample == Some(false) {
                sampled.set(&resource.name, &property.name, None);
            } else if period_ms.is_some() {
                sampled.set(&resource.name, &property.name, period_ms);
            }
        }
    }
    sampled
}

fn has_no_output(file: &File) -> bool {
    let has_model = file.resources.iter().any(Resource::is_model);
    file.stop.is_none() && !has_model && (file.only_measures || !file.actuates())
}

fn safe_values(resource: &Resource) -> Option<(ResourceId, Object)> {
    let properties = resource.properties.iter();
    let values: Object =
        (properties.filter_map(|p| Some((p.name.clone(), p.safe.clone()?)))).collect();
    (!values.is_empty()).then(|| (resource.name.clone(), values))
}

/// The properties that have a mark, by resource.
fn marked(
    resources: &[Resource],
    has_mark: fn(&Property) -> bool,
) -> BTreeMap<ResourceId, Vec<String>> {
    let fields_of = |resource: &Resource| {
        let marked = resource.properties.iter().filter(|it| has_mark(it));
        let fields: Vec<_> = marked.map(|it| it.name.clone()).collect();
        (!fields.is_empty()).then(|| (resource.name.clone(), fields))
    };
    resources.iter().filter_map(fields_of).collect()
}

fn resource(resource: &Resource) -> m::Resource {
    let properties = resource.properties.iter().map(|property| {
        let mut schema = field_schema(&property.shape());
        if !property.is_writable() {
            schema["readOnly"] = true.into();
        }
        (property.name.clone(), schema)
    });
    let drifting = resource
        .properties
        .iter()
        .filter(|p| p.drifts || p.kind == Kind::Array);
    let sampling = match (resource.is_model(), resource.telemetry) {
        (_, true) => m::SamplingMode::Periodic,
        (true, _) => m::SamplingMode::OnChange,
        (false, _) => m::SamplingMode::Poll,
    };
    m::Resource {
        resource_id: resource.name.clone(),
        kind: resource.kind.clone(),
        title: resource.title.clone(),
        state_schema: object_schema(properties.collect()),
        state: None,
        revision: None,
        sampling: Some(m::Sampling {
            mode: sampling,
            rate_hz: (sampling != m::SamplingMode::OnChange)
                .then_some(resource.sample_hz.unwrap_or(DEFAULT_SAMPLE_HZ)),
        }),
        hash_exclusions: drifting.map(|p| format!("/{}", p.name)).collect(),
    }
}

pub fn field_schema(shape: &Shape) -> Value {
    let mut schema = json!({"type": shape.kind});
    if let Some(unit) = shape.unit {
        schema[catalogue::UNIT] = unit.into();
    }
    if let Some(summary) = shape.summary {
        schema["description"] = summary.into();
    }
    if shape.kind == Kind::Array {
        schema["items"] = json!({"type": ["number", "null"]});
    }
    if shape.kind == Kind::String && !shape.wire.words.is_empty() {
        schema["enum"] = shape.wire.words.keys().cloned().collect();
    }
    schema
}

pub fn object_schema(properties: Object) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// An object that has each of these fields, and no other.
fn record_schema<'a>(shapes: impl Iterator<Item = Shape<'a>>) -> Value {
    let properties: Object = shapes.map(|s| (s.name.into(), field_schema(&s))).collect();
    let required: Value = properties.keys().cloned().collect();
    let mut schema = object_schema(properties);
    schema["required"] = required;
    schema
}

/// A large array is absent, and its artifact's digest is there instead.
fn output_schema(action: &Action) -> Value {
    let mut schema = record_schema(action.outputs.iter().map(|it| it.shape()));
    let (arrays, others): (Vec<_>, Vec<_>) =
        action.outputs.iter().partition(|it| it.kind == Kind::Array);
    if !arrays.is_empty() {
        schema["required"] = others.iter().map(|it| it.name.clone()).collect();
    }
    for Output { name, .. } in arrays {
        let summary = format!("The digest of `{name}.npy`, which holds `{name}` if that is large.");
        schema["properties"][arrays::reference_to(name)] =
            json!({"type": "string", "description": summary});
    }
    schema
}

/// Narrows a class's output to what the action gives, so that no plan counts on the rest.
fn outputs_given(action: &Action) -> Option<Value> {
    let schema = &catalogue::class(&action.capability)?.output_schema;
    let required = schema["required"].as_array().into_iter().flatten();
    let has_array = action.outputs.iter().any(|it| it.kind == Kind::Array);
    let is_given = |name: &&String| {
        action.outputs.iter().any(|it| it.name == **name)
            || required.clone().any(|it| it == *name)
            || *name == SAMPLED_AT
            || has_array && *name == arrays::CLASS_REFERENCE
    };
    let given = schema["properties"].as_object()?.keys().filter(is_given);
    let properties: Object = given.map(|name| (name.clone(), json!({}))).collect();
    let is_closed = schema["additionalProperties"] == false;
    is_closed.then(|| json!({"properties": properties, "additionalProperties": false}))
}

/// The catalogue's class where it suits the resource, and else one of the same shape.
fn recorded_read(resource: &Resource) -> Binding {
    let mut id = CapabilityId::literal(READ_CLASSES[0]);
    let class = catalogue::class(&id);
    let suits = class.is_some_and(|class| class.binds_to(&resource.kind));
    if !suits {
        id = CapabilityId::literal(READ_CLASSES[1]);
    }
    let mut binding = Binding::new(id, resource.name.clone());
    binding.input_schema = Some(object_schema(Object::new()));
    binding.output_schema = class.filter(|_| !suits).map(|it| it.output_schema.clone());
    binding.semantics.summary = Some("Reads every property, and keeps them in a receipt.".into());
    binding.semantics.risk_class = Some(m::RiskClass::R0);
    binding.constraints.concurrency = Some(m::Concurrency::Shared);
    binding.constraints.max_duration_ms = Some(m::DEFAULT_MAX_DURATION_MS);
    binding.guards.idempotent = Some(true);
    binding
}

/// Time enough for an action's slow replies, where the profile sets no limit.
fn slow_duration_ms(action: &Action) -> u64 {
    let of_outputs = action.measured().filter_map(|it| it.wire.timeout_ms);
    let of_commands = action
        .wire
        .send
        .iter()
        .filter_map(|_| action.wire.timeout_ms);
    m::DEFAULT_MAX_DURATION_MS + of_outputs.chain(of_commands).map(u64::from).sum::<u64>()
}

fn configure(file: &File, resource: &Resource) -> Option<Binding> {
    if !resource.properties.iter().any(|p| p.is_writable()) {
        return None;
    }
    let id = CapabilityId::literal(CapabilityId::CONFIGURE);
    let mut binding = Binding::new(id, resource.name.clone());
    binding.semantics.risk_class = Some(file.risk.max(class_floor(&binding)));
    binding.requires_permit = resource.requires_permit;
    binding.guards.preconditions = resource.preconditions.clone();
    for property in &resource.properties {
        let (limit, slew, readback) = (&property.limit, &property.slew, &property.readback);
        guard_field(&mut binding, &property.shape(), limit, slew, readback);
        let when_set = Some(property.name.clone());
        if let Some(mut rate) = property.rate.clone() {
            rate.when_set = when_set.clone();
            binding.guards.rates.push(rate);
        }
        for mut precondition in property.preconditions.clone() {
            precondition.when_set = when_set.clone();
            binding.guards.preconditions.push(precondition);
        }
    }
    Some(binding)
}

fn action(file: &File, resource: &Resource, action: &Action) -> Binding {
    let mut binding = Binding::new(action.capability.clone(), resource.name.clone());
    binding.input_schema = Some(record_schema(action.inputs.iter().map(|i| i.shape())));
    binding.semantics.summary = action.summary.clone();
    binding.semantics.risk_class = action.risk;
    binding.requires_permit = action.requires_permit;
    // Whoever stops waiting for long work is shown its progress, and not an unknown outcome.
    // A block alone does not make it so: long work that goes wrong costs the device its outputs.
    let is_slow = action.wire.timeout_ms.is_some()
        || (action.measured()).any(|it| it.kind == Kind::Array || it.wire.timeout_ms.is_some());
    let is_long = is_slow || action.has_an_end();
    let needs_time = is_slow && !action.has_an_end();
    binding.constraints = m::Constraints {
        long_running: is_long.then_some(true),
        cancellable: needs_time.then_some(true),
        max_duration_ms: (action.max_duration_ms).or(needs_time.then(|| slow_duration_ms(action))),
        concurrency: action.concurrency,
    };
    if catalogue::class(&action.capability).is_none() {
        binding.verb = Some(m::Verb::Invoke);
        binding.output_schema = Some(output_schema(action));
        binding.semantics.risk_class = Some(action.risk.unwrap_or(file.risk));
        binding.constraints.cancellable = Some(is_long);
    } else {
        binding.output_schema = outputs_given(action);
    }
    binding.guards.idempotent = action.idempotent;
    binding.guards.extension = action.extension.clone();
    binding.guards.rates.extend(action.rate.clone());
    binding.guards.preconditions = action.preconditions.clone();
    for input in &action.inputs {
        let (limit, slew, readback) = (&input.limit, &input.slew, &input.readback);
        guard_field(&mut binding, &input.shape(), limit, slew, readback);
    }
    binding
}

fn guard_field(
    binding: &mut Binding,
    shape: &Shape,
    limit: &Option<Limit>,
    slew: &Option<m::Slew>,
    readback: &Option<m::Readback>,
) {
    let name = || shape.name.to_owned();
    let guards = &mut binding.guards;
    (binding.limits).extend(limit.clone().map(|limit| (name(), in_unit(limit, shape))));
    // A value that is only read has no steps to keep to.
    let is_sent = shape.wire.set.is_some() || shape.wire.query.is_none();
    let steps = shape
        .wire
        .steps()
        .filter(|_| is_sent && shape.kind.is_numeric());
    (guards.steps).extend(steps.map(|steps| (name(), steps)));
    (guards.slew).extend(slew.clone().map(|slew| (name(), slew)));
    (guards.readback).extend(readback.clone().map(|readback| (name(), readback)));
}

/// A limit stands beside its field's unit, so it need not repeat it.
pub fn in_unit(mut limit: Limit, shape: &Shape) -> Limit {
    if let Limit::Rule(rule) = &mut limit {
        rule.unit = rule.unit.take().or(shape.unit.map(str::to_owned));
    }
    limit
}

fn class_floor(binding: &Binding) -> m::RiskClass {
    catalogue::class(&binding.capability_id).map_or(m::RiskClass::R0, |class| class.risk_floor)
}

fn safety(file: &File, mode: Mode, bindings: &[Binding]) -> m::Safety {
    // A path holds one rule, so budgets go into the envelope, beside the binding's limits.
    let mut envelope = BTreeMap::<String, LimitMap>::new();
    for action in file.resources.iter().flat_map(|r| &r.actions) {
        for input in &action.inputs {
            if let Some(budget) = input.budget.clone() {
                let limits = envelope.entry(action.capability.to_string()).or_default();
                limits.insert(input.name.clone(), in_unit(budget.into(), &input.shape()));
            }
        }
    }
    let risks = bindings
        .iter()
        .map(|binding| class_floor(binding).max(binding.semantics.risk_class.unwrap_or_default()));
    let safe_state = file.stop.as_ref().map(|stop| stop.safe_state.clone());
    m::Safety {
        risk_class: risks.fold(file.risk, Ord::max),
        envelope,
        interlocks: file.interlocks.iter().map(|i| interlock(i, mode)).collect(),
        requires_permit: Vec::new(),
        estop: estop(file),
        safe_state: m::SafeState {
            description: safe_state.unwrap_or_else(|| "The instrument stays as it is.".into()),
            achieved_by: Vec::new(),
        },
    }
}

fn estop(file: &File) -> m::Estop {
    let Some(stop) = &file.stop else {
        // An instrument that is only read must not make every facility stop a failed one.
        let native = match file.actuates() {
            false => Some("nothing to stop: the instrument is only read"),
            true => (file.only_measures).then_some("nothing to stop: the instrument only measures"),
        };
        return m::Estop::software(native);
    };
    let commands: Vec<_> = stop
        .wire
        .send
        .iter()
        .map(|c| c.to.written.as_str())
        .collect();
    let waits_ms = file
        .protocol()
        .stop_waits_ms(commands.len(), file.safe_readings().count());
    m::Estop {
        latency_ms: (stop.latency_ms).map_or(STOP_MARGIN_MS + waits_ms, u64::from),
        kind: match stop.physical {
            Some(_) => m::EstopKind::Both,
            None => m::EstopKind::Software,
        },
        physical_ref: stop.physical.clone(),
        ..m::Estop::software(Some(&json::abridge(&commands.join(", then "), 120)))
    }
}

fn interlock(interlock: &Interlock, mode: Mode) -> m::Interlock {
    m::Interlock {
        id: interlock.name.clone(),
        description: interlock.summary.clone(),
        source: match mode {
            Mode::Simulated => m::InterlockSource::Simulated,
            _ => m::InterlockSource::Hardware,
        },
        required_for: interlock.required_for.clone(),
        reset_exempt: interlock.reset_exempt,
    }
}

/// Unless it is of a world, a profile does not know how good its simulator is, so this claims the
/// lowest fidelity that the contract allows.
fn fidelity(file: &File, mode: Mode) -> Option<m::Fidelity> {
    let (engine, gaps) = match (mode, &file.simulation) {
        (Mode::Simulated, Some(known)) => match &known.world {
            Some(contract) => return Some(world::fidelity(known, contract)),
            None => (known.engine.as_str(), known.gaps.clone()),
        },
        (Mode::Simulated, None) => (
            "external simulator",
            vec!["The profile does not say what the simulator models.".into()],
        ),
        (Mode::Hybrid, _) => (
            "labfabric",
            vec!["A model resource holds what was last written, until the bench restarts.".into()],
        ),
        _ => return None,
    };
    let sides = file.resources.iter().filter(|_| mode == Mode::Hybrid);
    let authority = sides.map(|r| {
        (
            r.name.clone(),
            r.authority.unwrap_or(m::Authority::Hardware),
        )
    });
    Some(m::Fidelity {
        engine: engine.into(),
        fidelity_level: m::FidelityLevel::F0,
        determinism: m::Determinism {
            kind: m::DeterminismKind::None,
            seed_control: Some(m::SeedControl::None),
            notes: None,
        },
        timestep_ms: 1.0,
        realtime_factor: 1.0,
        clock: Some(m::SimulationClock::FreeRunning),
        reset: m::ResetSupport::None,
        snapshot_restore: false,
        authority: authority.collect(),
        validation: None,
        gaps,
    })
}
