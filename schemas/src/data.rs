//! A run's data: what its receipts say of their order and units, and the columns of its table.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::catalogue::UNIT;

/// Where a call stands among those of its script or agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Turn {
    /// Who counts. Without it, the number is the time at which a member took the call, in µs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    /// Higher for each later call.
    pub number: u64,
}

/// UCUM units by field. A field inside another is named `outer.inner`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Units {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub input: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub output: BTreeMap<String, String>,
}

impl Units {
    pub fn is_empty(&self) -> bool {
        self.input.is_empty() && self.output.is_empty()
    }
}

/// The units that an object's schema gives to those of its fields that are `wanted`.
pub fn units_in(schema: &Value, wanted: &dyn Fn(&str) -> bool) -> BTreeMap<String, String> {
    let mut units = BTreeMap::new();
    let fields = schema["properties"].as_object().into_iter().flatten();
    for (name, field) in fields.filter(|(name, _)| wanted(name)) {
        if let Some(unit) = field[UNIT].as_str().or(field["items"][UNIT].as_str()) {
            units.insert(name.clone(), unit.to_owned());
        }
        for (inner, unit) in units_in(field, &|_| true) {
            units.insert(format!("{name}.{inner}"), unit);
        }
    }
    units
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Column {
    /// No other column has it. It ends with the unit, as in `measure.temperature [Cel]`.
    pub name: String,
    pub kind: ColumnKind,
    pub role: ColumnRole,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
}

/// What a column's cells hold, unless they are null.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ColumnKind {
    Boolean,
    Integer,
    Number,
    /// An array of numbers, of which some may be null.
    Numbers,
    Text,
    /// RFC 3339, in UTC.
    Time,
}

/// What a column tells. A table has its columns in this order, except that what was set and what
/// was measured stand in the order of the run.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum ColumnRole {
    Run,
    Loop,
    Label,
    /// A written value, or an action's input.
    Set,
    Measured,
    Quality,
    Status,
    Time,
    Receipts,
    /// A reading that the run did not ask for, from its bench's history.
    History,
}
