//! Reading a request's params, with errors that name the parameter.

use std::collections::BTreeMap;

use fabric_access::rights::invalid_param;
use fabric_schemas::secrets::holds_token;
use fabric_schemas::{Code, MhsError, Object, json};
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize, forward_to_deserialize_any};
use serde_json::Value;

/// Any call may carry these, and any whose name starts with `x-`.
const COMMON_PARAMS: [&str; 3] = ["session_id", "deadline_ms", "trace_id"];

/// Reads `params` as a `T`. The common params are left out unless `T` has them as fields, so `T`
/// can refuse all that it does not know: a misspelt `scopes` must not give an unrestricted token.
pub fn parse_params<T: DeserializeOwned>(params: &Object) -> Result<T, MhsError> {
    serde_path_to_error::deserialize(OwnParams(params)).map_err(|error| {
        let cause = json::abridge(&error.inner().to_string(), 300);
        match error.path().iter().next() {
            None => MhsError::new(Code::InvalidParams, cause),
            Some(_) => invalid_param(&json::abridge(&error.path().to_string(), 80), &cause),
        }
    })
}

/// Reads one value as the parameter `name`, with the error that an endpoint would give for it.
pub fn parse_param<T: DeserializeOwned>(name: &str, value: impl Serialize) -> Result<T, MhsError> {
    let params = Object::from_iter([(name.to_owned(), json::to_value(&value))]);
    let mut parsed: BTreeMap<String, T> = parse_params(&params).map_err(MhsError::redacted)?;
    parsed
        .remove(name)
        .ok_or_else(|| invalid_param(name, "it is missing"))
}

/// Refuses params that hold a token. They are recorded whole, and the record can never be edited.
pub fn refuse_tokens(params: &Object) -> Result<(), MhsError> {
    let mut recorded = params.iter().filter(|(name, _)| !name.starts_with("x-"));
    match recorded.find(|(_, value)| holds_token(value)) {
        Some((name, _)) => {
            let cause = "it holds a token, which would stand in the record";
            Err(invalid_param(&json::abridge(name, 80), cause).reason("holds_token"))
        }
        None => Ok(()),
    }
}

/// For a parameter that must not hold up a stop or a cancel: if it is malformed, it counts as absent.
pub(crate) fn or_absent<'de, T, D>(deserializer: D) -> Result<Option<T>, D::Error>
where
    T: DeserializeOwned,
    D: Deserializer<'de>,
{
    Ok(T::deserialize(Value::deserialize(deserializer)?).ok())
}

struct OwnParams<'a>(&'a Object);

impl<'de> Deserializer<'de> for OwnParams<'de> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        let is_common = |name: &str| name.starts_with("x-") || COMMON_PARAMS.contains(&name);
        let all = self.0.iter().map(|(name, value)| (name.as_str(), value));
        let own = all.filter(|(name, _)| !is_common(name) || fields.contains(name));
        visitor.visit_map(MapDeserializer::new(own))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
