//! The reference file (CORE-030): what a device measures, what can be adjusted and within which
//! limits, and what it can do. It is built from the very limits that the bench enforces.

mod markdown;

use fabric_schemas::catalogue;
use fabric_schemas::manifest::{
    Binding, Description, Estop, Fact, Fidelity, Interlock, Limit, Mode, RiskClass, SafeState, Verb,
};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{CapabilityId, DeviceId, Digest, ResourceId, SPEC_VERSION, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::markdown::markdown;
use crate::contract::field::{Content, Field, Leaf};
use crate::contract::path::{self, Step};
use crate::contract::schema::Kind;
use crate::contract::{BindingContract, Contract};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Reference {
    openmhs: String,
    device: Identity,
    measures: Vec<Entry>,
    adjusts: Vec<Entry>,
    actions: Vec<Action>,
    safety: Protections,
    facts: Vec<Fact>,
    tags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fidelity: Option<Fidelity>,
    overlay: Option<Narrowing>,
    #[serde(skip_deserializing)]
    provenance: Option<Generator>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Identity {
    id: String,
    kind: String,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    vendor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    mode: Mode,
    risk: RiskClass,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    models: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    resources: Vec<Part>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Part {
    id: ResourceId,
    kind: String,
}

/// A measure, an adjust, or a field of an action. Each fills in the members that suit it.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    items_type: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    length: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource: Option<ResourceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cap_id: Option<CapabilityId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    risk: Option<RiskClass>,
    #[serde(skip_serializing_if = "Option::is_none")]
    required: Option<bool>,
    #[serde(rename = "enum", skip_serializing_if = "Option::is_none")]
    choices: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<Limit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inputs: Vec<Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Action {
    name: String,
    cap_id: CapabilityId,
    #[serde(skip_serializing_if = "Option::is_none")]
    verb: Option<Verb>,
    #[serde(default)]
    status: Value,
    resource: Option<ResourceId>,
    #[serde(default)]
    description: String,
    inputs: Vec<Entry>,
    outputs: Vec<Entry>,
    #[serde(default)]
    long_running: bool,
    #[serde(default)]
    cancellable: bool,
    risk: RiskClass,
    #[serde(default)]
    requires_permit: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct Protections {
    estop: Estop,
    safe_state: SafeState,
    #[serde(default)]
    interlocks: Vec<Interlock>,
    #[serde(skip_serializing_if = "Option::is_none")]
    watchdog_ms: Option<u64>,
    #[serde(default)]
    operator_required: Vec<Unset>,
    not_certified: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct Unset {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Narrowing {
    digest: Digest,
    narrowed: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Generator {
    generated_by: &'static str,
    manifest_digest: Digest,
}

impl Reference {
    pub fn of(contract: &Contract, id: &DeviceId, overlay_digest: Option<Digest>) -> Self {
        let device = contract.description();
        let narrowed = contract
            .bindings()
            .flat_map(|binding| &binding.envelope.narrowed);
        let mut reference = Self {
            openmhs: SPEC_VERSION.to_owned(),
            device: Identity::of(device, id),
            measures: reported_fields(device),
            adjusts: Vec::new(),
            actions: Vec::new(),
            safety: Protections {
                estop: device.safety.estop.clone(),
                safe_state: device.safety.safe_state.clone(),
                interlocks: device.safety.interlocks.clone(),
                watchdog_ms: device.watchdog_ms,
                operator_required: Vec::new(),
                not_certified: true,
            },
            facts: device.fabric.facts.clone(),
            tags: device.profile.tags.clone(),
            fidelity: device.fidelity.clone(),
            overlay: overlay_digest.map(|digest| Narrowing {
                digest,
                narrowed: narrowed.map(|change| json::abridge(change, 299)).collect(),
            }),
            provenance: Some(Generator {
                generated_by: "labfabric",
                manifest_digest: contract.digest(),
            }),
        };
        for (declared, binding) in device.capabilities.iter().zip(contract.bindings()) {
            if binding.capability_id == CapabilityId::CONFIGURE {
                reference.add_adjusts(binding);
            } else {
                reference.add_command(declared, binding);
            }
        }
        reference
    }

    fn add_adjusts(&mut self, binding: &BindingContract) {
        for leaf in binding.envelope.input.leaves() {
            let adjust = Entry {
                name: dotted_name(&leaf),
                resource: Some(binding.resource.clone()),
                risk: Some(binding.risk),
                required: None,
                default: None,
                ..Entry::field(&leaf)
            };
            if adjust.limit == Some(Limit::OperatorRequired) {
                let name = adjust.name.clone();
                self.safety
                    .operator_required
                    .push(Unset { name, path: None });
            }
            self.adjusts.push(adjust);
        }
    }

    fn add_command(&mut self, declared: &Binding, binding: &BindingContract) {
        let id = &binding.capability_id;
        let name = command_name(id);
        let inputs = fields(&binding.envelope.input);
        let output = Field::of(declared.output_schema.as_ref().unwrap_or(&Value::Null));
        let summary = declared
            .semantics
            .summary
            .as_ref()
            .or(declared.title.as_ref());
        let description = json::abridge(summary.map_or("", String::as_str), 999);
        let needs_nothing = |input: &Entry| input.required != Some(true) && input.limit.is_none();
        if binding.purpose == Purpose::Read && inputs.iter().all(needs_nothing) {
            let value = output.child(Step::Member(name.rsplit('.').next().unwrap_or_default()));
            return self.measures.push(Entry {
                kind: Some(value.map_or(Kind::Object, |value| value.kind)),
                unit: value.and_then(|value| value.unit.clone()),
                name,
                description: Some(description),
                resource: Some(binding.resource.clone()),
                cap_id: Some(id.clone()),
                inputs,
                ..Entry::default()
            });
        }
        for input in inputs
            .iter()
            .filter(|input| input.limit == Some(Limit::OperatorRequired))
        {
            let (name, path) = (name.clone(), Some(input.name.clone()));
            self.safety.operator_required.push(Unset { name, path });
        }
        self.actions.push(Action {
            name,
            cap_id: id.clone(),
            verb: declared.verb,
            status: catalogue::class(id)
                .map_or("extension".into(), |class| json::to_value(&class.status)),
            resource: Some(binding.resource.clone()),
            description,
            inputs,
            outputs: fields(&output),
            long_running: binding.long_running,
            cancellable: binding.cancellable,
            risk: binding.risk,
            requires_permit: binding.requires_permit,
        });
    }
}

impl Identity {
    fn of(device: &Description, id: &DeviceId) -> Self {
        let parts = device.resources.iter().map(|resource| Part {
            id: resource.resource_id.clone(),
            kind: resource.kind.clone(),
        });
        // The reference schema lists resources only when there are two to eight.
        let listed = (2..=8).contains(&device.resources.len());
        Self {
            id: id.to_string(),
            kind: device
                .resources
                .first()
                .map(|main| main.kind.clone())
                .unwrap_or_default(),
            name: device.display_name.clone(),
            vendor: device.vendor.as_ref().map(|vendor| vendor.name.clone()),
            model: device.model.clone(),
            mode: device.mode,
            risk: device.safety.risk_class,
            models: device.models.iter().map(DeviceId::to_string).collect(),
            resources: parts.filter(|_| listed).collect(),
        }
    }
}

impl Entry {
    /// What a measure, an adjust and a field have in common.
    fn quantity(leaf: &Leaf<'_>) -> Self {
        let whole_array = leaf.path.0.last() == Some(&Step::Every);
        let length = match &leaf.named.content {
            Content::Array(elements) if whole_array => {
                elements.fixed_len.filter(|length| *length > 0)
            }
            _ => None,
        };
        let element = leaf
            .field
            .allowance()
            .and_then(|allowance| allowance.element_name.as_ref());
        let description = element.or(leaf.named.description.as_ref());
        Self {
            name: leaf.path.shortest(),
            kind: Some(if whole_array {
                Kind::Array
            } else {
                leaf.field.kind
            }),
            items_type: whole_array.then_some(leaf.field.kind),
            length,
            unit: leaf.field.unit.clone(),
            description: description.map(|text| json::abridge(text, 999)),
            ..Self::default()
        }
    }

    fn field(leaf: &Leaf<'_>) -> Self {
        let limit = leaf
            .field
            .allowance()
            .and_then(|allowance| match allowance.awaits_operator {
                true => Some(Limit::OperatorRequired),
                false => allowance.rule(leaf.field.unit.as_deref()).map(Limit::from),
            });
        Self {
            required: Some(leaf.required),
            choices: leaf.field.choices.clone(),
            default: leaf.field.default.clone(),
            limit,
            ..Self::quantity(leaf)
        }
    }
}

fn fields(document: &Field) -> Vec<Entry> {
    // Nothing restricts the keys of an output, and no path can name some of them.
    let nameable = |step: &Step<'_>| !matches!(step, Step::Member(name) if !path::is_name(name));
    let leaves = document.leaves();
    let leaves = leaves
        .iter()
        .filter(|leaf| leaf.path.0.iter().all(nameable));
    leaves.map(Entry::field).collect()
}

fn reported_fields(device: &Description) -> Vec<Entry> {
    let mut measures = Vec::new();
    for resource in &device.resources {
        let state = Field::of(&resource.state_schema);
        let reported = state
            .leaves()
            .into_iter()
            .filter(|leaf| leaf.field.read_only);
        measures.extend(reported.map(|leaf| Entry {
            name: dotted_name(&leaf),
            resource: Some(resource.resource_id.clone()),
            ..Entry::quantity(&leaf)
        }));
    }
    measures
}

/// The name of a measure or an adjust has no brackets: `a[*].b[3]` is `a.b.3`.
fn dotted_name(leaf: &Leaf<'_>) -> String {
    let path = leaf.path.to_string();
    path.replace("[*]", "").replace('[', ".").replace(']', "")
}

/// `cap.actuation.pump.v1` is `actuation.pump`.
fn command_name(id: &CapabilityId) -> String {
    let class = id.as_str().split_once('.').map_or("", |(_, class)| class);
    let name = class.rsplit_once('.').map_or(class, |(name, _)| name);
    if name.starts_with(|first: char| first.is_ascii_digit()) {
        return format!("_{name}");
    }
    name.to_owned()
}
