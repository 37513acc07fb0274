//! Limit rules as they are declared (CORE-040).

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, MapAccess, Visitor, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Limits by path: `field`, `a.b`, `a[*]` or `a[3]`.
pub type LimitMap = BTreeMap<String, Limit>;

const OPERATOR_REQUIRED: &str = "operator_required";

#[derive(Clone, Debug, PartialEq)]
pub enum Limit {
    /// Nothing may be set here until site limits give a bound.
    OperatorRequired,
    Rule(Box<LimitRule>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitRule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<Bound>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<Bound>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<LimitSource>,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub names: Option<Vec<String>>,
    /// Makes `max` a budget over this window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per: Option<Window>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a number, or a list with one number for each element"
)]
pub enum Bound {
    Scalar(f64),
    PerElement(Vec<f64>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LimitSource {
    VendorDoc,
    UpstreamCode,
    ClassDefault,
    Operator,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum Window {
    #[serde(rename = "session")]
    Session,
    #[serde(rename = "rolling_1h")]
    Hour,
    #[serde(rename = "rolling_24h")]
    Day,
    #[serde(rename = "rolling_7d")]
    Week,
}

impl Window {
    /// None for a window that lasts as long as its session.
    pub fn length_ms(self) -> Option<u64> {
        const HOUR_MS: u64 = 3_600_000;
        match self {
            Self::Session => None,
            Self::Hour => Some(HOUR_MS),
            Self::Day => Some(24 * HOUR_MS),
            Self::Week => Some(7 * 24 * HOUR_MS),
        }
    }
}

impl std::fmt::Display for Window {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl From<LimitRule> for Limit {
    fn from(rule: LimitRule) -> Self {
        Self::Rule(Box::new(rule))
    }
}

impl JsonSchema for Limit {
    fn schema_name() -> Cow<'static, str> {
        "DeclaredLimit".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let rule = generator.subschema_for::<LimitRule>();
        json_schema!({"anyOf": [{"type": "string", "const": OPERATOR_REQUIRED}, rule]})
    }
}

impl Serialize for Limit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::OperatorRequired => serializer.serialize_str(OPERATOR_REQUIRED),
            Self::Rule(rule) => rule.serialize(serializer),
        }
    }
}

// Written out, not `untagged`, so that a misspelt member is reported by name.
impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LimitVisitor)
    }
}

struct LimitVisitor;

impl<'de> Visitor<'de> for LimitVisitor {
    type Value = Limit;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a limit rule or \"{OPERATOR_REQUIRED}\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Limit, E> {
        if text == OPERATOR_REQUIRED {
            return Ok(Limit::OperatorRequired);
        }
        Err(E::invalid_value(de::Unexpected::Str(text), &self))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Limit, A::Error> {
        LimitRule::deserialize(MapAccessDeserializer::new(map)).map(Limit::from)
    }
}
