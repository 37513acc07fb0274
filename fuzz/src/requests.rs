//! The body of a JSON-RPC request.

use fabric_facade::rpc::decode::{Message, Request, STOP_METHOD, decode};
use fabric_schemas::json;
use serde_json::Value;

use super::assert_brief;

pub fn accepts(input: &[u8]) -> bool {
    let (requests, fault) = match decode(input) {
        Message::Single(request) => (vec![request], None),
        Message::Batch(requests) => (requests, None),
        Message::Refused { fault, stops } => {
            assert!(stops.iter().all(Request::is_stop));
            (stops, Some(fault))
        }
    };
    let stops = requests.iter().filter(|request| request.is_stop()).count();
    assert!(stops >= stops_written(input), "a stop was lost");

    let faults: Vec<_> = (requests.iter().map(|request| &request.fault))
        .chain([&fault])
        .flatten()
        .collect();
    faults.iter().for_each(|fault| assert_brief(&fault.message));
    let sound = |request: &&Request| request.fault.is_none() && !request.is_stop();
    for request in requests.iter().filter(sound) {
        assert_can_be_recorded(request);
    }
    faults.is_empty()
}

/// The stops that a forgiving reader finds.
fn stops_written(input: &[u8]) -> usize {
    let is_stop = |request: &&Value| request["method"] == STOP_METHOD;
    match serde_json::from_slice(input) {
        Ok(Value::Array(batch)) => batch.iter().filter(is_stop).count(),
        Ok(single) => usize::from(is_stop(&&single)),
        Err(_) => 0,
    }
}

/// An input stands in its receipt, which a verifier reads strictly and hashes again.
fn assert_can_be_recorded(request: &Request) {
    let hashed = json::canonical(&request.params);
    let exported = json::respell_large_numbers(&hashed);
    let read = json::parse(exported.as_bytes()).expect("a verifier reads it");
    assert_eq!(json::canonical(&read), hashed);
}
