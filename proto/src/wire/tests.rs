//! Messages from builds that are newer, or wrong.

use fabric_evidence::{SealedBatch, Signature};
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, Timestamp};
use prost::Message;
use serde_json::json;

use super::*;
use crate::bench::BenchCall;
use crate::pb;

/// Field 100, holding the text "new".
const UNKNOWN_FIELD: &[u8] = b"\xa2\x06\x03new";
const DEVICE: &str = "mhs://lab/b1/psu";

/// A command with every optional field set.
fn command() -> BenchCall {
    let (at, id) = (Timestamp::from_ms(1000), "01J8ZQ3V6Y7M2N4P6R8S0T2V4Y");
    let subject = json!({
        "principal": "agent:a", "session_id": "mhs_s_1", "device_id": DEVICE,
        "capability_id": "cap.device.configure.v1", "resource": "output",
        "input_digest": Digest::of_bytes(b"input"), "stop_epoch": 3,
    });
    let consent = json!({
        "permit_id": "permit_1", "principal": "operator:o", "method": "dual_control",
        "approved_at": at, "evidence_ref": id,
    });
    let permit = json!({
        "id": "permit_1", "serial": 7, "subject": subject, "expires_at": at, "approvals": [consent],
        "counts_as": {"operator:o": "operator:local"},
    });
    let overridden = json!({
        "principal": "agent:a", "limit": "refusals", "device_id": DEVICE, "command_id": id,
        "reason": "a test", "issued_by": "operator:o", "expires_at": at,
    });
    let cut = json!({
        "device_id": DEVICE, "at": at, "cause": "a stop", "principal": "agent:a", "by_stop": true,
        "untold": [{"principal": "agent:a", "client": "script"}],
    });
    let clearance = json!({
        "approvers": 2, "permit": [permit, 500], "operations": {"soft": 1, "hard": 2},
        "overridden": overridden, "term": 0, "awaits_quorum": true, "cuts": [cut],
        "objection": MhsError::new(Code::Forbidden, "no").reason("why"),
    });
    let by = json!({
        "principal": {"id": "agent:a", "kind": "agent"}, "session_id": "mhs_s_1",
        "session_remaining_ms": 9, "labels": {"run": "é"}, "client": "",
    });
    let extension = json!({"uri": "urn:x", "version": "1.2.3", "critical": true, "data": [1]});
    let command = json!({
        "by": by, "device_id": DEVICE, "command_id": id, "capability_id": "cap.device.configure.v1",
        "resource": "output", "input": {"voltage": 0.1, "mode": null}, "expected_revision": 0,
        "ramp": {"over_ms": 1500},
        "permit_id": "permit_1", "lease": "lease_1", "trace_id": "t", "traceparent": "p",
        "extensions": [extension], "clearance": clearance,
    });
    BenchCall::Command(serde_json::from_value(command).unwrap())
}

fn read(bytes: &[u8]) -> Result<BenchCall, WireError> {
    decode::<pb::BenchCall, _>(bytes)
}

fn altered(change: impl FnOnce(&mut pb::Command)) -> Result<BenchCall, WireError> {
    let mut call: pb::BenchCall = command().to_wire();
    if let Some(pb::bench_call::Kind::Command(command)) = &mut call.kind {
        change(command);
    }
    read(&call.encode_to_vec())
}

#[test]
fn a_command_arrives_as_it_was_sent() {
    assert_eq!(read(&encode::<pb::BenchCall>(&command())), Ok(command()));
}

#[test]
fn fields_that_a_later_version_adds_are_skipped_at_every_depth() {
    let BenchCall::Command(inner) = command() else {
        unreachable!();
    };
    let inner = [&encode::<pb::Command>(&inner), UNKNOWN_FIELD].concat();
    let mut call = Vec::new();
    prost::encoding::bytes::encode(1, &inner, &mut call);
    call.extend(UNKNOWN_FIELD);
    assert_eq!(read(&call), Ok(command()));
}

#[test]
fn a_kind_that_a_later_version_adds_is_never_taken_for_another() {
    assert!(read(UNKNOWN_FIELD).unwrap_err().is_unknown_kind());
    for number in [0, 99] {
        let read = altered(|command| {
            let by = command.by.as_mut().unwrap();
            by.principal.as_mut().unwrap().kind = number;
        });
        assert!(read.unwrap_err().is_unknown_kind());
    }
}

#[test]
fn an_error_names_the_field() {
    let missing = altered(|command| command.clearance = None).unwrap_err();
    assert_eq!(missing.to_string(), "`Command.clearance` is missing");
    let invalid = altered(|command| command.by.as_mut().unwrap().session_id.clear());
    assert_eq!(
        invalid.unwrap_err().to_string(),
        "`Command.by.session_id` is invalid: \"\" is not a session id (mhs_s_…)"
    );
}

#[test]
fn a_batch_keeps_its_exact_bodies_and_cannot_unpack_without_bound() {
    let digest = Digest::of_bytes(b"chain");
    let batch = SealedBatch {
        chain: digest,
        after: Head { seq: 4, digest },
        bodies: vec!["{\"é\":1.0}".to_owned(), String::new(), "\n".repeat(9000)],
        signature: Signature::sign(&[1; 32].into(), &digest),
    };
    let mut wire: pb::SealedBatch = batch.to_wire();
    assert!(wire.bodies_lz4.len() < 200);
    assert_eq!(SealedBatch::from_wire(wire.clone()), Ok(batch));
    let too_large = lz4_flex::block::compress_prepend_size(&vec![0; 8 << 20]);
    wire.bodies_lz4 = too_large.into();
    let error = SealedBatch::from_wire(wire).unwrap_err();
    assert!(error.to_string().contains("is the most"), "{error}");
}

#[test]
fn a_reading_and_a_snapshot_pass_through_with_the_members_of_a_later_build() {
    use crate::reply::BenchReply;
    use pb::bench_reply::Kind;

    let document = json!({"revision": 1, "x-fabric": {"later": true}, "later": 2});
    for kind in [Kind::Reading, Kind::Snapshot] {
        let kind = Some(kind(document.to_wire()));
        let reply = BenchReply::from_wire(pb::BenchReply { kind }).unwrap();
        assert_eq!(reply.into_json().get(), document.to_string());
    }
}
