//! From bytes to requests.
//!
//! Reading is strict. But a stop is a stop however badly it is written (CORE-076), so
//! what can be made out of a faulty message is kept beside its fault.

use std::collections::BTreeMap;

use fabric_schemas::json::{self, JsonError};
use fabric_schemas::{CapabilityId, Code, MhsError, Object};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::limits::MAX_BATCH;
use crate::methods::MethodId;

pub const STOP_METHOD: &str = MethodId::EmergencyStop.name();

#[derive(Debug)]
pub enum Message {
    Single(Request),
    Batch(Vec<Request>),
    /// Refused as a whole. Only the stops in it are served.
    Refused {
        fault: MhsError,
        stops: Vec<Request>,
    },
}

#[derive(Debug, Default)]
pub struct Request {
    /// None for a notification; null if the request had an id that cannot be echoed.
    pub id: Option<Value>,
    pub method: String,
    /// Without null members: null says the same as leaving a parameter out.
    pub params: Object,
    pub fault: Option<MhsError>,
}

impl Request {
    pub fn is(&self, method: MethodId) -> bool {
        self.method == method.name()
    }

    /// None if there is no such method.
    pub fn method_id(&self) -> Option<MethodId> {
        MethodId::from_name(&self.method)
    }

    pub fn is_stop(&self) -> bool {
        let capability = self.params.get("capability_id");
        self.is(MethodId::EmergencyStop)
            || self.is(MethodId::SendCommand)
                && capability.is_some_and(|id| id == CapabilityId::MOTION_ESTOP)
    }

    fn read(value: Value) -> Self {
        let Value::Object(mut members) = value else {
            return Self {
                id: Some(Value::Null),
                fault: Some(invalid("a request is a JSON object")),
                ..Self::default()
            };
        };
        let mut faults = Vec::new();
        if members.get("jsonrpc").is_none_or(|given| given != "2.0") {
            faults.push(invalid("`jsonrpc` must be \"2.0\""));
        }
        let mut id = members.remove("id");
        if let Some(id) = &mut id
            && !(id.is_string() || id.is_i64() || id.is_u64())
        {
            faults.push(invalid("`id` must be a string or an integer"));
            *id = Value::Null;
        }
        let method = match members.remove("method") {
            Some(Value::String(method)) => method,
            _ => {
                faults.push(invalid("`method` must be a string"));
                // Without a method it is no notification either, so it gets an answer.
                id.get_or_insert_default();
                String::new()
            }
        };
        let mut params = match members.remove("params") {
            Some(Value::Object(params)) => params,
            None | Some(Value::Null) => Object::new(),
            Some(_) => {
                let message = "`params` must be an object";
                faults.push(MhsError::new(Code::InvalidParams, message));
                Object::new()
            }
        };
        params.retain(|_, value| !value.is_null());
        Self {
            id,
            method,
            params,
            fault: faults.into_iter().next(),
        }
    }

    /// Reads a request that the strict reader refused. A member that cannot be read is null.
    fn salvage(text: &RawValue) -> Self {
        let Some(members) = members(text) else {
            return Self::read(Value::Null);
        };
        let mut request = lenient(&members);
        let mut fault = None;
        if let Some(params) = members.get("params") {
            fault = json::parse(params.get().as_bytes()).err();
            if let Some(params) = self::members(params) {
                request.insert("params".to_owned(), lenient(&params).into());
            }
        }
        let mut request = Self::read(request.into());
        if !request.is_stop() {
            request.fault = request.fault.or(fault.map(MhsError::from));
        }
        request
    }
}

pub fn decode(bytes: &[u8]) -> Message {
    let error = match json::parse(bytes) {
        Ok(Value::Array(items)) => return batch(items.into_iter().map(Request::read)),
        Ok(value) => return Message::Single(Request::read(value)),
        Err(error) => error,
    };
    // Such a number spoils only the request that holds it.
    let readable = matches!(error, JsonError::Unfaithful(_));
    let text = null_for_non_finite(String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}'));
    let mut stops = Vec::new();
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(&text) {
        let requests = items.into_iter().map(Request::salvage);
        if readable {
            return batch(requests);
        }
        stops.extend(requests.filter(Request::is_stop));
    } else if let Ok(request) = serde_json::from_str(&text).map(Request::salvage)
        && (readable || request.is_stop())
    {
        return Message::Single(request);
    }
    let fault = if bytes.starts_with("\u{feff}".as_bytes()) {
        MhsError::new(Code::ParseError, "the JSON starts with a byte-order mark")
            .remedy("Send UTF-8 without a byte-order mark.")
    } else {
        error.into()
    };
    Message::Refused { fault, stops }
}

fn batch(requests: impl ExactSizeIterator<Item = Request>) -> Message {
    let fault = match requests.len() {
        0 => invalid("a batch holds at least one request"),
        1..=MAX_BATCH => return Message::Batch(requests.collect()),
        count => {
            let message = format!("the batch holds {count} requests, and the limit is {MAX_BATCH}");
            MhsError::new(Code::BatchTooLarge, message)
        }
    };
    let stops = requests.filter(Request::is_stop).collect();
    Message::Refused { fault, stops }
}

fn invalid(message: &str) -> MhsError {
    MhsError::new(Code::InvalidRequest, message)
}

fn members(text: &RawValue) -> Option<BTreeMap<String, &RawValue>> {
    serde_json::from_str(text.get()).ok()
}

fn lenient(members: &BTreeMap<String, &RawValue>) -> Object {
    let read = |text: &RawValue| serde_json::from_str(text.get()).unwrap_or_default();
    members
        .iter()
        .map(|(name, text)| (name.clone(), read(text)))
        .collect()
}

/// Replaces the literals that Python and JavaScript write for non-finite numbers.
fn null_for_non_finite(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(next) = rest.chars().next() {
        let literals = ["NaN", "Infinity", "-Infinity"];
        if !in_string && let Some(after) = literals.iter().find_map(|word| rest.strip_prefix(word))
        {
            result.push_str("null");
            rest = after;
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        result.push(next);
        rest = &rest[next.len_utf8()..];
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bare_non_finite_literals_become_null() {
        assert_eq!(
            null_for_non_finite(r#"[NaN, "NaN \" Infinity \\", -Infinity, "é"]"#),
            r#"[null, "NaN \" Infinity \\", null, "é"]"#
        );
    }

    #[test]
    fn a_number_that_would_be_rounded_spoils_only_its_own_request() {
        let text = r#"[
            {"jsonrpc": "2.0", "id": 18446744073709551615, "method": "a", "params": {"n": 1}},
            {"jsonrpc": "2.0", "id": 2, "method": "b", "params": {"n": [9007199254740993]}}
        ]"#;
        let Message::Batch(requests) = decode(text.as_bytes()) else {
            panic!("not read as a batch");
        };
        assert_eq!(requests[0].id, Some(u64::MAX.into()));
        assert_eq!(requests[0].fault, None);
        let fault = requests[1].fault.as_ref().unwrap();
        assert!(fault.has_reason("not_canonical_json"));
    }
}
