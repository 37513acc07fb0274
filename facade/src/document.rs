//! Reading results. A newer endpoint may add members to any object in them.

use std::borrow::Cow;
use std::ops::Deref;

use fabric_schemas::{Code, MhsError, RawJson, json};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// A type that a result, or a part of one, can be read as.
pub trait Readable: DeserializeOwned + JsonSchema {}

impl<T: DeserializeOwned + JsonSchema> Readable for T {}

/// A result as a `T` and as the endpoint gave it. It serialises as the latter, so it passes on
/// the members that this build does not know.
#[derive(Clone, Debug)]
pub struct Document<T> {
    pub typed: T,
    pub json: Value,
}

impl<T> Deref for Document<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.typed
    }
}

impl<T> Serialize for Document<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl<'de, T: Readable> Deserialize<'de> for Document<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        let typed = read_known(&json).map_err(D::Error::custom)?;
        Ok(Self { typed, json })
    }
}

impl<T> JsonSchema for Document<T> {
    fn schema_name() -> Cow<'static, str> {
        "Document".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        true.into()
    }
}

/// Reads a result, or a part of one.
pub fn decode<T: Readable>(answer: &Value) -> Result<T, MhsError> {
    read_known(answer).map_err(unreadable)
}

/// As [`decode`], from the result's text.
pub fn decode_raw<T: Readable>(answer: &RawJson) -> Result<T, MhsError> {
    serde_json::from_str(answer.get())
        .or_else(|_| read_known(&serde_json::from_str(answer.get())?))
        .map_err(unreadable)
}

pub(crate) fn unreadable(error: serde_json::Error) -> MhsError {
    let cause = json::abridge(&error.to_string(), 200);
    let message = format!("the endpoint's answer is not what OpenMHS specifies: {cause}");
    MhsError::new(Code::TransportProtocol, message)
}

/// Results hold types that people also write, such as grants and limits, and those refuse unknown
/// members. In a result such a member is no misspelling, so it is left out.
fn read_known<T: Readable>(answer: &Value) -> Result<T, serde_json::Error> {
    T::deserialize(answer).or_else(|_| {
        let schema = schemars::schema_for!(T).to_value();
        let mut known = answer.clone();
        drop_unknown(&mut known, &schema, &schema);
        T::deserialize(&known)
    })
}

/// Removes from `value` the members that `schema` forbids.
fn drop_unknown(value: &mut Value, schema: &Value, root: &Value) {
    let schema = resolve(schema, root);
    let kind = match value {
        Value::Object(_) => "object",
        Value::Array(_) => "array",
        _ => return,
    };
    let alternatives = ["anyOf", "oneOf"].map(|name| schema[name].as_array());
    let fitting: Vec<&Value> = (alternatives.into_iter().flatten().flatten())
        .filter(|alternative| resolve(alternative, root)["type"] == kind)
        .collect();
    // Of several alternatives, one may forbid what another needs.
    if let [only] = fitting[..] {
        drop_unknown(value, only, root);
    }
    let (named, others) = (&schema["properties"], &schema["additionalProperties"]);
    match value {
        Value::Object(members) => {
            if *others == false && schema.get("patternProperties").is_none() {
                members.retain(|name, _| named.get(name).is_some());
            }
            for (name, member) in members {
                drop_unknown(member, named.get(name).unwrap_or(others), root);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_unknown(item, &schema["items"], root);
            }
        }
        _ => {}
    }
}

fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let pointer = schema["$ref"].as_str().and_then(|it| it.strip_prefix('#'));
    pointer.and_then(|it| root.pointer(it)).unwrap_or(schema)
}

#[cfg(test)]
mod tests {
    use fabric_access::quota::Limit;
    use serde_json::json;

    use super::*;
    use crate::methods::{GrantExplanation, LimitList};

    #[test]
    fn a_newer_endpoints_members_are_skipped_and_still_passed_on() {
        let rate = json!({"soft": 1, "hard": 2, "burst": 3});
        let answer = json!({
            "defaults": {"request_rate": rate, "a_new_limit": rate},
            "default_max_priority": 0,
            "rules": {"agent:*": {"thresholds": {"sessions": rate}}},
        });
        let limits: Document<LimitList> = decode(&answer).unwrap();
        assert_eq!(limits.defaults[&Limit::RequestRate].hard, 2);
        assert_eq!(limits.rules["agent:*"].threshold(Limit::Sessions).soft, 1);
        assert_eq!(json::to_value(&limits), answer);
    }

    #[test]
    fn an_optional_strict_object_may_grow_but_not_lose_a_member() {
        let rule = json!({
            "id": "g", "principal": "*", "device": "*", "capability": "*", "ops": ["read"],
            "effect": "allow", "expires_at": "soon",
        });
        let verdict = json!({
            "capability_id": "cap.device.configure.v1", "op": "write", "decision": "allow",
            "approvers": 0, "rule": rule, "because": "",
        });
        let mut answer = json!({
            "principal": "a", "device_id": "mhs://f/b/d", "may_read": true, "may_lease": false,
            "capabilities": [verdict],
        });
        let explained: GrantExplanation = decode_raw(&json::to_raw(&answer)).unwrap();
        assert_eq!(explained.capabilities[0].rule.as_ref().unwrap().id, "g");

        answer["capabilities"][0]["rule"]["effect"] = Value::Null;
        let error = decode::<GrantExplanation>(&answer).unwrap_err();
        assert_eq!(error.code, Code::TransportProtocol);
    }
}
