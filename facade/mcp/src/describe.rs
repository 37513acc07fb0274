//! A capability as a tool: its schema, its description and its hints (TPT-033 to TPT-035).

use std::collections::BTreeMap;

use fabric_envelope::contract::EffectiveLimits;
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::manifest::{Binding, Limit, Manifest, RiskClass, Verb};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{NOT_CERTIFIED, Object, json};
use rmcp::model::{MetaObject, Tool, ToolAnnotations};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::catalogue::Offer;
use super::{Presence, fixed, outputs};

/// CORE-133.
const MAX_DESCRIPTION_BYTES: usize = 2048;
/// So that one long list does not crowd out the sentences after it.
const MAX_SENTENCE_CHARS: usize = 400;

pub fn acts(binding: &Binding) -> bool {
    binding.required_right() != Verb::Read
}

pub fn tool(device: &Manifest, offer: &Offer, presence: Presence) -> Option<Tool> {
    let (binding, mode) = (offer.binding, device.description.mode);
    let risk = binding.semantics.risk_class.unwrap_or_default();
    let hints = ToolAnnotations::new()
        .read_only(!acts(binding))
        .destructive(acts(binding) && (risk >= RiskClass::R2 || mode.is_physical()))
        .idempotent(!acts(binding) || binding.guards.idempotent == Some(true))
        .open_world(mode.is_physical());
    let identity = json!({
        "device_id": device.device_id,
        "capability_id": binding.capability_id,
        "resource": binding.resource,
        "mode": mode,
        "risk_class": risk,
        "requires_permit": offer.needs_approval,
    });
    let meta = MetaObject(Object::from_iter([("x-mhs".to_owned(), identity)]));
    let tool = Tool::new(
        offer.tool.clone()?,
        description(device, offer, presence),
        input_schema(binding),
    );
    let tool = tool.with_raw_output_schema(fixed::receipt_schema());
    Some(tool.with_annotations(hints).with_meta(meta))
}

/// A field of the input keeps its name, even if a control has the same.
fn input_schema(binding: &Binding) -> Object {
    let own = binding.input_schema.as_ref().and_then(Value::as_object);
    let mut schema = own.cloned().unwrap_or_default();
    let mut properties = fixed::controls().clone();
    if let Some(Value::Object(fields)) = schema.remove("properties") {
        properties.extend(fields);
    }
    // It bounds the input, and would count the controls too.
    schema.remove("maxProperties");
    schema.insert("type".to_owned(), "object".into());
    schema.insert("properties".to_owned(), properties.into());
    schema
}

pub fn description(device: &Manifest, offer: &Offer, presence: Presence) -> String {
    let (binding, about) = (offer.binding, &device.description);
    let (semantics, class) = (&binding.semantics, &binding.capability_id);
    let summary = semantics.summary.as_ref().or(binding.title.as_ref());
    let mut sentences = vec![
        summary.map_or(class.to_string(), String::clone),
        format!(
            "On `{}` of {} ({})",
            binding.resource,
            device.device_id.path(),
            about.display_name
        ),
        format!("Mode: {}", about.mode),
        format!("Risk: {}", word(&semantics.risk_class.unwrap_or_default())),
    ];
    let has_output = about.has_stop_path() || about.watchdog_ms.is_some();
    if has_output && acts(binding) && Purpose::of(about, class) == Purpose::Effect {
        sentences.push(format!(
            "What it leaves on {}",
            outputs::term(device, presence)
        ));
    }
    let mut list = |label: &str, items: Vec<String>| {
        if !items.is_empty() {
            let items: Vec<_> = items.iter().map(|it| it.trim_end_matches('.')).collect();
            sentences.push(format!("{label}: {}", items.join("; ")));
        }
    };
    list("Units", units(binding));
    list("Limits", limits(binding));
    if let Some(fidelity) = &about.fidelity {
        list("Determinism", vec![word(&fidelity.determinism.kind)]);
        list("Fidelity gaps", fidelity.gaps.clone());
    }
    list("Needs", needs(device, offer));
    if binding.constraints.long_running == Some(true) {
        let ends = match binding.constraints.cancellable {
            Some(true) => "follow or cancel",
            _ => "follow",
        };
        list(
            "Long-running",
            vec![format!(
                "if it answers `running`, {ends} it with mhs__operations"
            )],
        );
    }
    list("Hazards", semantics.hazards.clone());
    list(
        "Facts",
        about
            .fabric
            .facts
            .iter()
            .map(|it| it.text.clone())
            .collect(),
    );
    let closing = format!("Limits and stops are software ({NOT_CERTIFIED}).");
    let mut text = String::new();
    for sentence in sentences {
        let sentence = json::abridge(sentence.trim_end_matches('.'), MAX_SENTENCE_CHARS) + ". ";
        let room = MAX_DESCRIPTION_BYTES - closing.len() - text.len();
        text.push_str(&sentence[..sentence.floor_char_boundary(room)]);
    }
    text + &closing
}

fn word(variant: &impl Serialize) -> String {
    json::canonical(variant).replace('"', "")
}

fn units(binding: &Binding) -> Vec<String> {
    fn collect(name: &str, schema: &Value, units: &mut BTreeMap<String, String>) {
        if let Some(unit) = schema[UNIT].as_str().filter(|unit| *unit != "1") {
            units.insert(name.to_owned(), unit.to_owned());
        }
        for (name, member) in schema["properties"].as_object().into_iter().flatten() {
            collect(name, member, units);
        }
        if let Some(items) = schema.get("items") {
            collect(name, items, units);
        }
    }
    let mut units = BTreeMap::new();
    for schema in binding.output_schema.iter().chain(&binding.input_schema) {
        collect("", schema, &mut units);
    }
    units
        .iter()
        .map(|(name, unit)| format!("{name} in {unit}"))
        .collect()
}

fn limits(binding: &Binding) -> Vec<String> {
    let served = binding.effective_limits.iter();
    let effective = served
        .flat_map(EffectiveLimits::deserialize)
        .next()
        .unwrap_or_default();
    let mut limits = Vec::new();
    for (path, limit) in &effective.limits {
        let Limit::Rule(rule) = limit else {
            continue;
        };
        let bounds = [
            rule.min
                .as_ref()
                .map(|min| format!("at least {}", word(min))),
            rule.max
                .as_ref()
                .map(|max| format!("at most {}", word(max))),
            rule.allowed
                .as_ref()
                .map(|all| format!("one of {}", word(all))),
        ];
        let bounds: Vec<_> = bounds.into_iter().flatten().collect();
        limits.extend((!bounds.is_empty()).then(|| format!("{path} {}", bounds.join(" and "))));
    }
    for path in effective.operator_required {
        limits.push(format!("{path} is refused until an operator bounds it"));
    }
    for budget in effective.cumulative {
        limits.push(format!(
            "{} totals at most {} per {}",
            budget.path, budget.limit, budget.window
        ));
    }
    for (field, slew) in &binding.guards.slew {
        limits.push(format!(
            "{field} changes by at most {} in {} ms",
            slew.max_change, slew.per_ms
        ));
    }
    for rate in &binding.guards.rates {
        limits.push(format!(
            "at most {} calls in {} ms",
            rate.max_calls, rate.per_ms
        ));
    }
    limits
}

fn needs(device: &Manifest, offer: &Offer) -> Vec<String> {
    let (about, class) = (&device.description, &offer.binding.capability_id);
    let is_exempt = matches!(
        Purpose::of(about, class),
        Purpose::TestHook | Purpose::EmergencyStop
    );
    let approval = "a person's approval, so get a permit_id from mhs__approval first (switching off needs none)";
    let mut needs = Vec::from_iter(offer.needs_approval.then(|| approval.to_owned()));
    for interlock in &about.safety.interlocks {
        if !is_exempt && interlock.required_for.iter().any(|it| class.matches(it)) {
            needs.push(format!("the interlock {} closed", interlock.id));
        }
    }
    needs.extend((offer.binding.guards.preconditions.iter()).map(|it| it.description.clone()));
    needs
}
