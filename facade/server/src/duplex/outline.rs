//! What a connection must know of a message that it passes on.

use std::str::FromStr;

use fabric_schemas::manifest::Manifest;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{CapabilityId, SessionId};
use serde_json::Value;

use crate::methods::kind;
use fabric_facade::methods::{Kind, MethodId};
use fabric_facade::rpc::decode::{Message, Request, decode};

const ACTING: [MethodId; 3] = [
    MethodId::SendCommand,
    MethodId::WriteResource,
    MethodId::RestoreSnapshot,
];

/// An outline keeps no longer text, because its memory counts for no principal.
const MAX_TEXT_BYTES: usize = 1024;

pub struct Outline {
    /// What a refusal of the whole message answers to. None for a notification.
    pub id: Option<Value>,
    pub stops: bool,
    pub resets: bool,
    /// It waits for no other message, and is not refused for their number.
    pub overtakes: bool,
    /// It could set a device going.
    pub acts: bool,
    pub device: Option<String>,
    /// The capability of a single `mhs.command`.
    pub class: Option<CapabilityId>,
    /// The id and the session of each `mhs.subscribe`.
    pub subscribes: Vec<(Value, SessionId)>,
}

impl Outline {
    pub fn of(bytes: &[u8]) -> Self {
        let message = decode(bytes);
        let all = requests(&message);
        let single = match &message {
            Message::Single(request) => Some(request),
            _ => None,
        };
        let stops = all.iter().any(Request::is_stop);
        let cannot_wait =
            |it: &Request| kind(it.method_id()) == Kind::Urgent || it.is(MethodId::Heartbeat);
        let subscribes = all.iter().filter(|it| it.is(MethodId::Subscribe));
        Self {
            id: refusal_id(&message),
            stops,
            resets: !stops && all.iter().any(|it| it.is(MethodId::ResetStop)),
            overtakes: stops || single.is_some_and(cannot_wait),
            acts: all
                .iter()
                .any(|it| ACTING.iter().any(|acting| it.is(*acting))),
            device: single.and_then(|request| param(request, "device_id")),
            class: single
                .filter(|it| it.is(MethodId::SendCommand))
                .and_then(|it| param(it, "capability_id")),
            subscribes: subscribes
                .filter_map(|it| it.id.clone().zip(param(it, "session_id")))
                .collect(),
        }
    }
}

/// Whether `class` stops `device` or makes it safe. A command need not name its device.
pub fn stops_device(device: &Manifest, named: Option<&str>, class: &CapabilityId) -> bool {
    let about = &device.description;
    named.is_none_or(|id| device.device_id == id)
        && about
            .capabilities
            .iter()
            .any(|it| it.capability_id == *class)
        && Purpose::of(about, class).is_stop()
}

/// The requests of a message that will be served.
pub fn requests(message: &Message) -> &[Request] {
    match message {
        Message::Single(request) => std::slice::from_ref(request),
        Message::Batch(requests) => requests,
        Message::Refused { stops, .. } => stops,
    }
}

fn param<T: FromStr>(request: &Request, name: &str) -> Option<T> {
    let text = request.params.get(name)?.as_str()?;
    (text.len() <= MAX_TEXT_BYTES).then(|| text.parse().ok())?
}

/// The id that a refusal of the whole message answers to. None for a notification.
pub fn id_of(message: &[u8]) -> Option<Value> {
    refusal_id(&decode(message))
}

fn refusal_id(message: &Message) -> Option<Value> {
    let Message::Single(request) = message else {
        return Some(Value::Null);
    };
    match request.id.as_ref()? {
        Value::String(id) if id.len() > MAX_TEXT_BYTES => Some(Value::Null),
        id => Some(id.clone()),
    }
}

/// The identifier `member` of the result that `answer`, perhaps a batch, has for one request.
pub fn id_in<T: FromStr>(answer: &[u8], request_id: &Value, member: &str) -> Option<T> {
    let responses = match serde_json::from_slice(answer).ok()? {
        Value::Array(responses) => responses,
        response => vec![response],
    };
    let mut own = responses.iter().filter(|it| it["id"] == *request_id);
    own.find_map(|response| response["result"][member].as_str()?.parse().ok())
}
