//! Each file in `samples/` holds a `bare` document, with no optional member, and a `full` one.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::*;
use crate::events::Event;
use crate::manifest::Manifest;
use crate::reading::Snapshot;
use crate::receipt::Receipt;
use crate::{MhsError, catalogue};

const RECEIPT: &str = include_str!("samples/receipt.json");
const DEVICE: &str = include_str!("samples/device.json");

/// The bare and the full sample, as `T` writes them.
fn written<T: Debug + Serialize + DeserializeOwned>(samples: &str) -> [Value; 2] {
    let samples: Value = serde_json::from_str(samples).unwrap();
    let read = |which: &str| serde_json::from_str::<T>(&samples[which].to_string()).unwrap();
    let (bare, full) = (read("bare"), read("full"));
    // So a member that is added to the type cannot escape the schema.
    let members = format!("{full:#?}");
    let empty = [": None,", ": [],", ": {},", ": false,"];
    let unset = |line: &&str| empty.iter().any(|it| line.ends_with(it));
    let unset: Vec<_> = members.lines().filter(unset).map(str::trim).collect();
    assert!(unset.is_empty(), "the full sample does not set {unset:?}");
    assert_eq!(json!(full), samples["full"]);
    [json!(bare), json!(full)]
}

/// `document` with the member at `pointer` set, or removed if `value` is null.
fn with(document: &Value, pointer: &str, value: Value) -> Value {
    let mut document = document.clone();
    let (parent, name) = pointer.rsplit_once('/').unwrap();
    let members = document
        .pointer_mut(parent)
        .unwrap()
        .as_object_mut()
        .unwrap();
    match value {
        Value::Null => members.remove(name),
        value => members.insert(name.to_owned(), value),
    };
    document
}

fn assert_valid(name: &str, documents: impl IntoIterator<Item = Value>) {
    for document in documents {
        assert_eq!(validate(name, &document), Ok(()));
    }
}

fn assert_each_breaks(name: &str, document: &Value, changes: &[(&str, Value)]) {
    assert_eq!(validate(name, document), Ok(()));
    for (pointer, value) in changes {
        let changed = with(document, pointer, value.clone());
        assert!(validate(name, &changed).is_err(), "{pointer} = {value}");
    }
}

#[test]
fn every_schema_is_2020_12_and_stands_alone() {
    for name in names() {
        let schema = schema(name).unwrap();
        assert!(jsonschema::draft202012::meta::is_valid(schema), "{name}");
        assert!(!schema.to_string().contains(".schema.json"), "{name}");
        assert!(validate(name, &json!({})).is_err(), "{name}");
    }
}

#[test]
fn an_unknown_name_is_answered_with_the_known_ones() {
    assert_eq!(schema("definitions"), None);
    let error = validate("reciept", &json!({})).unwrap_err();
    assert!(error.contains("receipt, reference"), "{error}");
}

#[test]
fn receipts_errors_and_snapshots_hold_to_their_schemas() {
    assert_valid("receipt", written::<Receipt>(RECEIPT));
    assert_valid(
        "error",
        written::<MhsError>(include_str!("samples/error.json")),
    );
    assert_valid(
        "snapshot",
        written::<Snapshot>(include_str!("samples/snapshot.json")),
    );
}

#[test]
fn an_event_holds_to_its_schema_once_it_has_a_place_in_a_subscription() {
    for mut event in written::<Event>(include_str!("samples/event.json")) {
        event["subscription_id"] = json!("sub_1");
        event["seq"] = json!(1);
        assert_each_breaks(
            "event",
            &event,
            &[("/seq", Value::Null), ("/type", json!("gap"))],
        );
    }
}

#[test]
fn a_manifest_holds_to_its_schema_unless_its_stop_is_both_final_and_undoable() {
    let [bare, full] = written::<Manifest>(DEVICE);
    let without = |name| with(&full, &format!("/safety/estop/{name}"), Value::Null);
    assert_valid("device", [bare, without("terminal"), without("reenable")]);
    assert!(validate("device", &full).is_err());
}

#[test]
fn every_class_holds_to_its_schema() {
    assert_valid(
        "capability",
        catalogue::classes().iter().map(|class| json!(class)),
    );
}

#[test]
fn a_receipt_is_closed_and_carries_what_its_status_needs() {
    let [bare, _] = written::<Receipt>(RECEIPT);
    let changes = [
        ("/bench", json!("b1")),
        ("/x-vendor/fabric/benhc", json!("b1")),
        ("/status", json!("running")),
        ("/status", json!("rejected")),
        ("/accepted_at", json!("yesterday")),
        ("/progress", json!({"percent": 101})),
        (
            "/principal",
            json!({"id": "operator:local", "kind": "operator"}),
        ),
    ];
    assert_each_breaks("receipt", &bare, &changes);
}

#[test]
fn a_manifest_that_would_lose_a_limit_or_hide_a_simulation_is_refused() {
    let [_, full] = written::<Manifest>(DEVICE);
    let changes = [
        ("/capabilities/0/limits/volume/maxx", json!(1)),
        ("/capabilities/0/limits/volume/ref", Value::Null),
        ("/capabilities/0/limits/volume", json!({})),
        ("/capabilities/0/limits/a..b", json!({"max": 1})),
        ("/capabilities/0/x-fabric/slwe", json!({})),
        ("/safety/envelope/pump", json!({})),
        ("/safety/interlocks/0/required_for", json!([])),
        ("/mode", json!("hardware")),
        ("/fidelity", Value::Null),
        ("/fidelity/authority", Value::Null),
        ("/reference/safety/not_certified", json!(false)),
        ("/reference/measures/0/limit", json!({"max": 1})),
    ];
    let manifest = with(&full, "/safety/estop/terminal", Value::Null);
    assert_each_breaks("device", &manifest, &changes);
}

#[test]
fn site_limits_must_give_a_bound_and_be_the_operators() {
    let pump = json!({"rate": {"max": 5}, "cap.actuation.pump.v1": {"volume": {"max": 5}}});
    let changes = [
        ("/devices/pump/rate", json!("operator_required")),
        ("/devices/pump/rate", json!({"reason": "too fast"})),
        ("/devices/pump/rate/source", json!("class_default")),
        ("/devices/pump/cap.actuation.pump", json!({"max": 5})),
        ("/devices/pump/cap.actuation.pump.v1", json!({"max": 5})),
    ];
    assert_each_breaks("site-limits", &json!({"devices": {"pump": pump}}), &changes);
}

#[test]
fn a_descriptor_has_no_room_for_additions() {
    let descriptor = json!({
        "mhs_version": "1.0", "endpoint_id": "mhs://demo", "devices": [],
        "transports": {"http": "/mhs/v1/rpc"},
    });
    let changes = [("/x-fabric", json!({})), ("/transports/http", Value::Null)];
    assert_each_breaks("endpoint-descriptor", &descriptor, &changes);
}

#[test]
fn a_refusal_names_the_place_briefly_and_in_plain_text() {
    let [bare, _] = written::<Receipt>(RECEIPT);
    let long = with(&bare, "/device_id", json!("x".repeat(100_000)));
    let error = validate("receipt", &long).unwrap_err();
    assert!(
        error.starts_with("receipt/device_id: \"xxx") && error.len() < 200,
        "{error}"
    );
    let error = validate("receipt", &with(&bare, "/\u{1b}[2J", json!(1))).unwrap_err();
    assert!(
        error.contains("[2J") && !error.contains('\u{1b}'),
        "{error}"
    );
}

#[test]
fn the_manual_lists_every_schema() {
    let page = include_str!("../../../docs/capabilities.md");
    for name in names() {
        assert!(page.contains(&format!("\n| `{name}` |")), "{name}");
    }
}
