//! Reads that leave a receipt.

use std::sync::Arc;

use fabric_proto::bench::{Actor, BenchCall};
use fabric_schemas::manifest::Quality;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::step::StepMark;
use fabric_schemas::{CapabilityId, Code, CommandId, MhsError};
use serde_json::{Value, json};

use super::rig::*;

fn keep(rig: &Rig, fields: &[&str]) -> Result<Value, MhsError> {
    keep_as(rig, fields, rig.actor(agent()))
}

fn keep_as(rig: &Rig, fields: &[&str], by: Actor) -> Result<Value, MhsError> {
    rig.ask(BenchCall::KeepRead {
        device_id: rig.device_id(),
        resource: rig.instrument.description.resources[0].resource_id.clone(),
        fields: fields.iter().map(ToString::to_string).collect(),
        by,
    })
}

fn kept(rig: &Rig) -> Vec<Receipt> {
    let world = rig.world.borrow();
    let receipts = world.disk.chain.iter().map(|(_, it)| it.receipt.clone());
    (receipts.filter(|it| it.capability_id == CapabilityId::READ)).collect()
}

#[test]
fn a_reading_is_on_disk_with_its_quality_and_unit_before_it_is_given() {
    let rig = Rig::new(|_| {});
    (rig.instrument.panel().quality).insert("level".to_owned(), Quality::Uncertain);
    let reading = keep(&rig, &["level"]).unwrap()["reading"].take();
    let receipt = kept(&rig.after_power_cut()).remove(0);
    assert_eq!(reading["x-fabric"]["receipt_id"], json!(receipt.receipt_id));
    assert_eq!(reading["state"], json!({"level": 0.0}));
    let output = receipt.output.unwrap();
    assert_eq!(output["state"]["level"].as_f64(), Some(0.0));
    assert_eq!(output["readings"]["level"]["quality"], "UNCERTAIN");
    assert_eq!(
        json!(receipt.vendor.fabric.units.output),
        json!({"level": "V"})
    );
}

#[test]
fn a_read_that_fails_is_recorded_and_a_failing_disk_fails_only_a_plans_step() {
    let rig = Rig::new(|_| {});
    rig.instrument.panel().offline = true;
    assert_eq!(keep(&rig, &[]).unwrap_err().code, Code::DeviceOffline);
    rig.eventually(|| kept(&rig).iter().any(|it| it.status == Status::Failed));

    rig.instrument.panel().offline = false;
    rig.world.borrow_mut().is_disk_failing = true;
    let reading = keep(&rig, &["level"]).unwrap();
    assert_eq!(reading["state"], json!({"level": 0.0}));
    assert_eq!(reading["x-fabric"]["receipt_id"], Value::Null);

    let mut step = rig.actor(agent());
    step.step = Some(Arc::new(StepMark {
        plan_id: CommandId::from_u128(1),
        name: "look".to_owned(),
        path: "look".to_owned(),
        position: vec![0],
        loops: Vec::new(),
        attempt: 0,
        undo: false,
    }));
    let error = keep_as(&rig, &[], step).unwrap_err();
    assert!(error.has_reason("journal_write_failed"), "{error}");
}

#[test]
fn a_long_array_is_kept_beside_the_receipt_and_the_numbers_in_it() {
    let rig = Rig::new(|device| {
        device["resources"][0]["state_schema"]["properties"]["trace"] =
            json!({"type": "array", "items": {"type": "integer"}, "readOnly": true});
    });
    let trace = Value::from_iter(0..20_000);
    (rig.instrument.panel().state).insert("trace".to_owned(), trace.clone());
    assert_eq!(keep(&rig, &[]).unwrap()["reading"]["state"]["trace"], trace);
    let receipt = kept(&rig).remove(0);
    let state = &receipt.output.as_ref().unwrap()["state"];
    assert_eq!(
        (&state["ready"], &state["trace"]),
        (&json!(true), &Value::Null)
    );
    assert!(receipt.artifacts[0].size_bytes > 100_000);
}
