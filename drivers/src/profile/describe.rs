//! The device that a profile describes.

use std::collections::BTreeMap;

use fabric_schemas::manifest::{self as m, Binding, Description, Limit, LimitMap, Mode};
use fabric_schemas::{CapabilityId, Object, ResourceId, catalogue, json};
use serde_json::{Value, json};

use super::file::{Action, File, Interlock, Kind, Property, Resource, Shape};
use crate::faults::Injection;

/// What a stop is allowed beyond the waits that its profile asks for.
const STOP_MARGIN_MS: u64 = 1000;
const DEFAULT_SAMPLE_HZ: f64 = 1.0;

pub fn describe(file: &File, mode: Mode) -> Description {
    let mut capabilities = Vec::new();
    for resource in &file.resources {
        capabilities.extend(configure(file, resource));
        capabilities.extend(resource.actions.iter().map(|a| action(file, resource, a)));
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
            link_loss: file.link_loss,
            when_abandoned: file.when_abandoned,
            safe_values: file.resources.iter().filter_map(safe_values).collect(),
            stays_on: marked(&file.resources, |it| it.stays_on),
            metrics: marked(&file.resources, |it| it.metric),
            ..m::DeviceAdditions::default()
        },
    }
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
    let drifting = resource.properties.iter().filter(|p| p.drifts);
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

fn field_schema(shape: &Shape) -> Value {
    let mut schema = json!({"type": shape.kind});
    if let Some(unit) = shape.unit {
        schema[catalogue::UNIT] = unit.into();
    }
    if let Some(summary) = shape.summary {
        schema["description"] = summary.into();
    }
    if shape.kind == Kind::String && !shape.wire.words.is_empty() {
        schema["enum"] = shape.wire.words.keys().cloned().collect();
    }
    schema
}

fn object_schema(properties: Object) -> Value {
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
    binding.constraints = m::Constraints {
        long_running: action.until.as_ref().map(|_| true),
        cancellable: None,
        max_duration_ms: action.max_duration_ms,
        concurrency: action.concurrency,
    };
    if catalogue::class(&action.capability).is_none() {
        binding.verb = Some(m::Verb::Invoke);
        binding.output_schema = Some(record_schema(action.outputs.iter().map(|o| o.shape())));
        binding.semantics.risk_class = Some(action.risk.unwrap_or(file.risk));
        binding.constraints.cancellable = Some(action.until.is_some());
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
    (guards.slew).extend(slew.clone().map(|slew| (name(), slew)));
    (guards.readback).extend(readback.clone().map(|readback| (name(), readback)));
}

/// A limit stands beside its field's unit, so it need not repeat it.
fn in_unit(mut limit: Limit, shape: &Shape) -> Limit {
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
        let native = "nothing to stop: the instrument is only read";
        return m::Estop::software((!file.actuates()).then_some(native));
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

/// A profile does not know how good its simulator is, so this claims the lowest fidelity that the
/// contract allows.
fn fidelity(file: &File, mode: Mode) -> Option<m::Fidelity> {
    let (engine, gaps) = match (mode, &file.simulation) {
        (Mode::Simulated, Some(known)) => (known.engine.as_str(), known.gaps.clone()),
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
