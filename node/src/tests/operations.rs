//! Work that outlasts its answer, large outputs, and simulations that are saved and restored.

use std::time::Duration;

use fabric_drivers::{Artifact, Output, virtual_lab};
use fabric_proto::bench::{ArtifactChunk, BenchCall, Command, OperationSummary, SessionTally};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, CommandId, Digest, Object, published};
use serde_json::{Value, json};

use super::instrument::Next;
use super::rig::*;

/// The answer that a lingering command gives at its deadline, once it gets as far as dispatch.
async fn answer_at_deadline(rig: &Rig, command: &Command) -> Receipt {
    rig.instrument.next(Next::Lingers);
    for wait_ms in [200, 2000, 20_000] {
        let answer = rig
            .try_send(command, within(Duration::from_millis(wait_ms)))
            .await;
        if let Some(receipt) = answer
            .ok()
            .filter(|receipt| receipt.status != Status::Rejected)
        {
            return receipt;
        }
    }
    panic!("the command was never dispatched");
}

#[tokio::test]
async fn a_long_command_answers_running_and_can_be_followed_and_cancelled() {
    let rig = Rig::new(|_| {}).await;
    let dose = rig.dose(1.0);
    let running = answer_at_deadline(&rig, &dose).await;
    assert_eq!((running.status, running.evidence), (Status::Running, None));
    let operation_id = running.operation_id.unwrap();

    let retry = rig.send(&dose).await;
    assert_eq!((retry.status, retry.replayed), (Status::Running, true));
    assert_eq!(retry.progress.unwrap().percent, Some(40.0));
    let busy = rig.send(&rig.dose(1.0)).await.error.unwrap();
    assert_eq!(busy.details["operation_id"], json!(operation_id));

    let cancel = |principal| {
        let call = BenchCall::CancelOperation {
            reason: None,
            principal,
            operation_id: operation_id.clone(),
        };
        rig.receipt(call, within(PATIENCE))
    };
    let stranger = Principal::new("agent:b", PrincipalKind::Agent);
    assert_eq!(
        cancel(stranger.clone()).await.unwrap_err().code,
        Code::OperationUnknown
    );
    let cancelled = cancel(agent()).await.unwrap();
    assert_eq!(
        (cancelled.status, rig.instrument.stops()),
        (Status::Cancelled, 1)
    );
    assert_eq!(cancel(agent()).await.unwrap(), cancelled);
    assert_eq!(
        cancel(stranger).await.unwrap_err().code,
        Code::OperationUnknown
    );

    let list = BenchCall::ListOperations {
        session_id: rig.session.clone(),
    };
    let listed: Vec<OperationSummary> = rig.after_power_cut().await.ask(list).await.unwrap();
    assert!(
        listed
            .iter()
            .any(|s| s.operation_id == operation_id && s.state == Status::Cancelled)
    );
}

#[tokio::test]
async fn closing_a_session_cancels_its_work_and_counts_its_receipts() {
    let rig = Rig::new(|_| {}).await;
    rig.send(&rig.write(1.0)).await;
    rig.send(&rig.write(101.0)).await;
    let running = rig.start(&rig.dose(1.0), Next::Lingers).await;
    let close = BenchCall::SessionClosed {
        end: fabric_schemas::owner::End::InOrder,
        session_id: rig.session.clone(),
    };
    let tally: SessionTally = rig.ask(close).await.unwrap();
    let head = running.await.unwrap().evidence.map(|link| link.digest);
    let expected = SessionTally {
        commands: 3,
        completed: 1,
        rejected: 1,
        cancelled: 1,
        receipts_head: head,
        ..SessionTally::default()
    };
    assert_eq!(tally, expected);
    assert_eq!(
        verdict(&rig.send(&rig.write(2.0)).await),
        (Status::Rejected, "MHS.SESSION.CLOSED")
    );
}

#[tokio::test]
async fn large_outputs_are_kept_by_digest_beside_the_receipt() {
    let rig = Rig::new(|_| {}).await;
    let image: Vec<u8> = (0..600_000u32).map(|n| (n % 251) as u8).collect();
    let value = json!({ "trace": "x".repeat(70_000) });
    let artifacts = vec![Artifact {
        name: "frame".into(),
        media_type: "image/png".into(),
        bytes: image.clone().into(),
    }];
    rig.instrument.next(Next::Gives(Output {
        value: value.clone(),
        artifacts,
        ..Output::default()
    }));
    let receipt = rig.send(&rig.dose(1.0)).await;

    let rig = rig.after_power_cut().await;
    let wanted = [image, value.to_string().into_bytes()];
    assert_eq!(receipt.artifacts.len(), wanted.len());
    for (named, wanted) in receipt.artifacts.iter().zip(wanted) {
        let mut bytes = Vec::new();
        for _ in 0..2 {
            let fetch = |owner: Option<&str>| {
                rig.ask::<ArtifactChunk>(BenchCall::Artifact {
                    owner: owner.map(str::to_owned),
                    device_id: rig.device_id(),
                    digest: named.digest,
                    offset: bytes.len() as u64,
                })
            };
            let refusal = fetch(Some("agent:b")).await.unwrap_err();
            assert!(refusal.has_reason("artifact_unknown"));
            assert!(fetch(None).await.is_ok());
            let chunk = fetch(Some("agent:a")).await.unwrap();
            bytes.extend(chunk.data);
        }
        assert!(bytes == wanted && named.digest == Digest::of_bytes(&bytes));
    }
}

#[tokio::test]
async fn an_output_outside_its_schema_fails_the_command() {
    let rig = Rig::new(|_| {}).await;
    for value in [json!("text"), json!({ "count": u64::MAX })] {
        rig.instrument.next(Next::Gives(value.into()));
        let error = rig.send(&rig.dose(1.0)).await.error.unwrap();
        assert_eq!(error.code, Code::OutputInvalid);
    }
}

#[tokio::test]
async fn a_restored_world_repeats_and_an_altered_snapshot_is_refused() {
    let rig = Rig::driving(virtual_lab::build("world").unwrap()).await;
    let step = async || {
        rig.send(&rig.command("cap.world.step.v1", json!({ "ticks": 5 })))
            .await
    };
    let restore = async |snapshot: Value| {
        let snapshot: Object = serde_json::from_value(snapshot).unwrap();
        let (device_id, by) = (rig.device_id(), rig.actor(agent()));
        let call = BenchCall::Restore {
            device_id,
            by,
            command_id: CommandId::generate(),
            snapshot,
        };
        rig.receipt(call, within(PATIENCE)).await.unwrap()
    };
    step().await;
    let snapshot: Value = rig
        .ask(BenchCall::Snapshot {
            device_id: rig.device_id(),
        })
        .await
        .unwrap();
    published::validate("snapshot", &snapshot).unwrap();
    let next = step().await.state_hash_after;

    let altered = |pointer: &str, value: Value| {
        let mut altered = snapshot.clone();
        *altered.pointer_mut(pointer).unwrap() = value;
        restore(altered)
    };
    assert_eq!(
        verdict(&altered("/state/world/tick", json!(1)).await).1,
        "MHS.CONFLICT.STATE_HASH"
    );
    let other = json!("mhs://lab/b2/device");
    assert_eq!(
        verdict(&altered("/device_id", other).await).1,
        "MHS.CONFLICT.SNAPSHOT_MISMATCH"
    );
    assert_eq!(
        verdict(&altered("/mode", json!("hardware")).await).1,
        "MHS.MODE.RESTORE_UNSUPPORTED"
    );

    let restored = restore(snapshot.clone()).await;
    assert_eq!(
        (verdict(&restored), json!(restored.state_hash_after)),
        (COMPLETED, snapshot["state_hash"].clone())
    );
    assert_eq!(step().await.state_hash_after, next);
    rig.stop().await;
    assert_eq!(
        verdict(&restore(snapshot).await).1,
        "MHS.SAFETY.ESTOP_ENGAGED"
    );
}
