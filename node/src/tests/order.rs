//! CORE-060 from a real HTTP request to the driver: of two faults, the earlier step's is named.

use std::sync::Arc;

use fabric_facade::client::Client;
use fabric_proto::Role;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::{CommandId, MhsError, Name, SessionId, Timestamp};
use fabric_server::ServeOptions;
use fabric_trust::Authority;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::instrument::Next;
use super::rig::{DOSE, Rig, as_hardware};
use crate::local::LocalEndpoint;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Token,
    Session,
    Binding,
    CommandId,
    Latch,
    Arming,
    Structure,
    Limit,
    SchemaBound,
    Slew,
    Rate,
    Permit,
    Budget,
    Interlock,
    Precondition,
    Hold,
    Lock,
    Revision,
}

/// In order, each with the code and the `details.kind` or `details.reason` that it is refused by.
const STEPS: [(Fault, &str, Option<&str>); 18] = [
    (Fault::Token, "MHS.AUTH.UNAUTHENTICATED", None),
    (Fault::Session, "MHS.SESSION.UNKNOWN", None),
    (Fault::Binding, "MHS.CAPABILITY.NOT_BOUND", None),
    (Fault::CommandId, "MHS.CONFLICT.COMMAND_ID_REUSE", None),
    (Fault::Latch, "MHS.SAFETY.ESTOP_ENGAGED", None),
    (
        Fault::Arming,
        "MHS.AUTH.HARDWARE_DISABLED",
        Some("not_armed"),
    ),
    (Fault::Structure, "MHS.CAPABILITY.INPUT_INVALID", None),
    (Fault::Limit, "MHS.SAFETY.ENVELOPE_VIOLATION", Some("max")),
    (Fault::SchemaBound, "MHS.CAPABILITY.INPUT_INVALID", None),
    (Fault::Slew, "MHS.SAFETY.ENVELOPE_VIOLATION", Some("slew")),
    (Fault::Rate, "MHS.LIMIT.RATE_EXCEEDED", None),
    (Fault::Permit, "MHS.SAFETY.PERMIT_INVALID", None),
    (Fault::Budget, "MHS.SAFETY.CUMULATIVE_LIMIT", None),
    (Fault::Interlock, "MHS.SAFETY.INTERLOCK_OPEN", None),
    (
        Fault::Precondition,
        "MHS.DEVICE.PRECONDITION_UNMET",
        Some("precondition"),
    ),
    (
        Fault::Hold,
        "MHS.DEVICE.PRECONDITION_UNMET",
        Some("outcome_unresolved"),
    ),
    (Fault::Lock, "MHS.DEVICE.BUSY", None),
    (Fault::Revision, "MHS.CONFLICT.REVISION", None),
];

/// A device that sets the traps of `faults`.
async fn device_with(faults: &[Fault]) -> Rig {
    let has = |fault| faults.contains(&fault);
    let declare = |needs_permit: bool| {
        move |device: &mut Value| {
            as_hardware(device);
            device["capabilities"][0]["constraints"]["concurrency"] = "exclusive".into();
            let dose = &mut device["capabilities"][1];
            dose["requires_permit"] = needs_permit.into();
            dose["input_schema"]["properties"]["tension"] =
                json!({ "type": "number", "x-mhs-unit": "V" });
            dose["limits"]["tension"] = json!({ "min": 0, "max": 100 });
            dose["x-fabric"] = json!({
                "slew": { "tension": { "max_change": 1, "per_ms": 1000, "state_field": "level" } },
                "rates": [{ "max_calls": if has(Fault::Rate) { 1 } else { 9 }, "per_ms": 3_600_000 }],
                "preconditions": [
                    { "field": "ready", "equals": true, "max_age_ms": 60_000, "description": "it is ready" }
                ],
            });
            let budget = if has(Fault::Budget) { 5 } else { 500 };
            device["safety"]["envelope"][DOSE] =
                json!({ "volume": { "max": budget, "per": "rolling_1h" } });
        }
    };
    let mut rig = Rig::armed(!has(Fault::Arming), declare(false)).await;
    if has(Fault::Rate) {
        rig.send(&rig.dose(1.0)).await;
    }
    if has(Fault::Permit) {
        rig = rig.redescribed(declare(true)).await;
    }
    if has(Fault::Hold) {
        rig.instrument.next(Next::ActsUnheard);
        rig.send(&rig.dose(1.0)).await;
    }
    if has(Fault::Lock) {
        rig.start(&rig.write(0.5), Next::Lingers).await;
    }
    rig
}

/// Sends a dose that has `faults`. None if it completed.
async fn refusal(faults: &[Fault]) -> Option<MhsError> {
    let has = |fault| faults.contains(&fault);
    let rig = device_with(faults).await;
    let mut command_id = CommandId::generate();
    if has(Fault::CommandId) {
        command_id = rig.send(&rig.write(0.5)).await.command_id;
    }
    if has(Fault::Latch) {
        rig.stop().await;
    }
    if has(Fault::Interlock) {
        rig.instrument.panel.lock().door = Some(InterlockState::Open);
    }
    rig.instrument.panel.lock().state["ready"] = (!has(Fault::Precondition)).into();

    let now = Timestamp::now();
    let authority = Authority::create(&Name::literal("lab"), now).unwrap();
    let identity = authority
        .enrol(Role::Bench, &Name::literal("b1"), now)
        .unwrap();
    let endpoint = Arc::new(LocalEndpoint::new(rig.bench.clone(), identity, "right"));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let ends = CancellationToken::new();
    tokio::spawn(fabric_server::serve(
        endpoint,
        listener,
        ServeOptions::default(),
        ends.clone(),
    ));
    let _ends_with_us = ends.drop_guard();
    let client = |token| Client::new([&url], Some(token), None).unwrap();
    let open = json!({ "device_ids": [], "capabilities": [], "mode": "hardware", "ttl_s": 600 });
    let opened = client("right")
        .call("mhs.session.open", open)
        .await
        .unwrap();

    let mut params = json!({
        "session_id": opened["session_id"],
        "device_id": rig.device_id(),
        "capability_id": DOSE,
        "command_id": command_id,
        "input": { "volume": 10 },
        "deadline_ms": 60_000,
    });
    for fault in faults {
        match fault {
            Fault::Session => params["session_id"] = json!(SessionId::generate()),
            Fault::Binding => params["resource"] = "other".into(),
            Fault::Structure => params["input"]["colour"] = "red".into(),
            Fault::Limit => params["input"]["volume"] = 51.into(),
            Fault::SchemaBound => params["input"]["speed"] = (-1).into(),
            Fault::Slew => params["input"]["tension"] = 50.into(),
            Fault::Revision => params["expected_revision"] = 77.into(),
            _ => {}
        }
    }
    let before = rig.instrument.actuations();
    let token = if has(Fault::Token) { "wrong" } else { "right" };
    let refusal = match client(token).call("mhs.command", params).await {
        Ok(receipt) => serde_json::from_value(receipt["error"].clone()).unwrap(),
        Err(error) => Some(error),
    };
    let reached = rig.instrument.actuations() - before;
    assert_eq!(reached, usize::from(refusal.is_none()), "{faults:?}");
    refusal
}

#[tokio::test]
async fn of_two_neighbouring_faults_the_earlier_is_refused() {
    assert_eq!(refusal(&[]).await, None);
    for (at, (fault, code, detail)) in STEPS.into_iter().enumerate() {
        let with_next = STEPS.get(at + 1).map(|(next, ..)| vec![fault, *next]);
        for faults in [vec![fault]].into_iter().chain(with_next) {
            let error = refusal(&faults)
                .await
                .unwrap_or_else(|| panic!("{faults:?} passed"));
            assert_eq!(error.code.as_str(), code, "{faults:?}: {error}");
            let given = error.details.get("kind").or(error.details.get("reason"));
            assert!(
                detail.is_none_or(|detail| given.unwrap() == detail),
                "{faults:?}: {error:?}"
            );
        }
    }
}
