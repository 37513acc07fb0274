//! The capability classes of OpenMHS 0.9, from the files in `catalogue/`.

mod effects;
mod fields;
#[cfg(test)]
mod tests;
mod units;

use std::sync::LazyLock;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

pub use self::effects::{effect, is_effect};
pub use self::units::check_unit;
use crate::CapabilityId;
use crate::manifest::{Binding, DEFAULT_MAX_DURATION_MS, Description};
use crate::manifest::{Concurrency, DeterminismKind, LimitMap, Mode, RiskClass, Verb};

/// The schema keyword that gives a number's UCUM unit.
pub const UNIT: &str = "x-mhs-unit";
/// The schema keyword that marks an object as free-form on purpose.
pub const OPEN: &str = "x-mhs-open";

const FAMILIES: [&str; 14] = [
    include_str!("../catalogue/actuation.toml"),
    include_str!("../catalogue/compute.toml"),
    include_str!("../catalogue/device.toml"),
    include_str!("../catalogue/fluid.toml"),
    include_str!("../catalogue/imaging.toml"),
    include_str!("../catalogue/manipulation.toml"),
    include_str!("../catalogue/measure.toml"),
    include_str!("../catalogue/motion.toml"),
    include_str!("../catalogue/optics.toml"),
    include_str!("../catalogue/process.toml"),
    include_str!("../catalogue/sample.toml"),
    include_str!("../catalogue/sensing.toml"),
    include_str!("../catalogue/thermal.toml"),
    include_str!("../catalogue/world.toml"),
];

/// One kind of thing that devices do. A binding may narrow its class, never widen it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    pub id: CapabilityId,
    pub title: String,
    pub summary: String,
    pub tags: Vec<String>,
    #[serde(default)]
    pub status: Status,
    /// The method to call instead of a deprecated class.
    pub replaced_by: Option<String>,
    pub verb: Verb,
    pub risk_floor: RiskClass,
    #[serde(default)]
    pub requires_permit: bool,
    pub resource_kinds: Vec<String>,
    #[serde(default = "live_modes")]
    pub modes: Vec<Mode>,
    pub effects: Vec<String>,
    #[serde(default)]
    pub hazards: Vec<String>,
    pub determinism: DeterminismKind,
    pub concurrency: Concurrency,
    #[serde(default)]
    pub cancellable: bool,
    pub typical_duration_ms: Option<u64>,
    pub max_duration_ms: u64,
    pub rate_limit: Option<RateLimit>,
    #[serde(rename = "input", deserialize_with = "fields::schema")]
    #[serde(default = "fields::none")]
    pub input_schema: Value,
    #[serde(rename = "output", deserialize_with = "fields::schema")]
    pub output_schema: Value,
    /// A rule with only a `reason` bounds nothing: it marks a field that each device must bound.
    #[serde(default)]
    pub limits: LimitMap,
}

impl Class {
    /// An extension has no class of its own, so its binding says all that is known (CAP-039).
    pub fn of_extension(device: &Description, binding: &Binding) -> Self {
        let (id, semantics) = (&binding.capability_id, &binding.semantics);
        let title = binding.title.clone().unwrap_or_else(|| id.to_string());
        let resource = device.resource(&binding.resource);
        let determinism = device.fidelity.as_ref().map(|it| it.determinism.kind);
        let constraints = binding.constraints;
        Self {
            id: id.clone(),
            summary: semantics
                .summary
                .clone()
                .unwrap_or_else(|| format!("The extension {id}.")),
            title,
            tags: semantics.tags.clone(),
            status: Status::Experimental,
            replaced_by: None,
            verb: binding.required_right(),
            risk_floor: semantics.risk_class.unwrap_or_default(),
            requires_permit: binding.requires_permit,
            resource_kinds: resource.map(|it| it.kind.clone()).into_iter().collect(),
            modes: vec![device.mode],
            effects: semantics.effects.clone(),
            hazards: semantics.hazards.clone(),
            determinism: determinism.unwrap_or(DeterminismKind::None),
            concurrency: constraints.concurrency.unwrap_or(Concurrency::Exclusive),
            cancellable: constraints.cancellable == Some(true),
            typical_duration_ms: None,
            max_duration_ms: (constraints.max_duration_ms).unwrap_or(DEFAULT_MAX_DURATION_MS),
            rate_limit: None,
            input_schema: fields::none(),
            output_schema: fields::none(),
            limits: binding.limits.clone(),
        }
    }

    /// Whether a resource of this kind may offer the class.
    pub fn binds_to(&self, kind: &str) -> bool {
        let mut kinds = self.resource_kinds.iter();
        kinds.any(|listed| listed == "*" || listed == kind)
    }
}

/// The class document that `mhs.schema.get` serves (CAP-033).
impl Serialize for Class {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Constraints {
            cancellable: bool,
            max_duration_ms: u64,
            #[serde(skip_serializing_if = "Option::is_none")]
            rate_limit: Option<RateLimit>,
        }
        let constraints = Constraints {
            cancellable: self.cancellable,
            max_duration_ms: self.max_duration_ms,
            rate_limit: self.rate_limit,
        };
        let mut document = serializer.serialize_map(None)?;
        document.serialize_entry("capability_id", &self.id)?;
        document.serialize_entry("title", &self.title)?;
        document.serialize_entry("summary", &self.summary)?;
        document.serialize_entry("tags", &self.tags)?;
        document.serialize_entry("status", &self.status)?;
        if let Some(method) = &self.replaced_by {
            document.serialize_entry("x-mhs-replaced-by", method)?;
        }
        document.serialize_entry("verb", &self.verb)?;
        document.serialize_entry("risk_class", &self.risk_floor)?;
        document.serialize_entry("requires_permit", &self.requires_permit)?;
        document.serialize_entry("resource_kinds", &self.resource_kinds)?;
        document.serialize_entry("modes", &self.modes)?;
        document.serialize_entry("effects", &self.effects)?;
        document.serialize_entry("hazards", &self.hazards)?;
        document.serialize_entry("determinism", &self.determinism)?;
        document.serialize_entry("concurrency", &self.concurrency)?;
        document.serialize_entry("constraints", &constraints)?;
        if let Some(duration_ms) = &self.typical_duration_ms {
            document.serialize_entry("typical_duration_ms", duration_ms)?;
        }
        document.serialize_entry("input_schema", &self.input_schema)?;
        document.serialize_entry("output_schema", &self.output_schema)?;
        document.serialize_entry("limits", &self.limits)?;
        document.end()
    }
}

fn live_modes() -> Vec<Mode> {
    vec![Mode::Hardware, Mode::Simulated, Mode::Hybrid]
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Stable,
    /// Its schemas may change without a new version.
    Experimental,
    Deprecated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub max_per_second: u32,
    pub burst: u32,
}

/// Every class, in the order of their ids.
pub fn classes() -> &'static [Class] {
    #[derive(Deserialize)]
    struct Family {
        class: Vec<Class>,
    }

    static CLASSES: LazyLock<Vec<Class>> = LazyLock::new(|| {
        let read = |text| toml::from_str::<Family>(text).expect("the built-in catalogue parses");
        let families = FAMILIES.into_iter().map(read);
        let mut classes: Vec<_> = families.flat_map(|family| family.class).collect();
        classes.sort_by(|a, b| a.id.cmp(&b.id));
        classes
    });
    &CLASSES
}

/// None for an extension, and for the `cap.internal` ids, which only receipts carry.
pub fn class(id: &CapabilityId) -> Option<&'static Class> {
    classes().iter().find(|class| class.id == *id)
}
