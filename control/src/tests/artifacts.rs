//! An artifact outlives its bench, the member that first copied it, and the whole cluster.

use fabric_control_core::fixtures::name;
use fabric_facade::Endpoint;
use fabric_proto::bench::{ArtifactChunk, BenchCall};
use fabric_schemas::Digest;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::ArtifactRef;

use super::facility::{Facility, deadline, eventually, patiently};

#[tokio::test(flavor = "multi_thread")]
async fn an_artifact_reaches_every_member_and_a_backup_and_stays_its_owners() {
    let mut lab = Facility::of(&["c1"]).await;
    let bench = lab.add_bench("b1").await;
    let bytes: Vec<u8> = (0..700_000u32).map(|n| (n % 251) as u8).collect();
    let digest = Digest::of_bytes(&bytes);
    bench.artifact.lock().clone_from(&bytes);
    let (uplink, linked) = lab.link(&bench).await;
    let receipt = bench.journal.lock().write(|receipt| {
        receipt.artifacts.push(ArtifactRef {
            name: "frame.png".to_owned(),
            digest,
            media_type: "image/png".to_owned(),
            size_bytes: bytes.len() as u64,
        });
    });
    let (batch, device) = (bench.journal.lock().batch(0, 1), receipt.device_id);
    patiently(async || uplink.append(batch.clone()).await)
        .await
        .unwrap();
    let copied = async |lab: &Facility, member: &str| {
        let file = lab
            .folder(member)
            .join("artifacts")
            .join(digest.to_string().replace("sha256:", ""));
        eventually(async || std::fs::read(&file).ok()).await
    };
    assert!(copied(&lab, "c1").await == bytes);
    drop(linked);

    lab.add_member("c2").await;
    assert!(copied(&lab, "c2").await == bytes);
    let ask = async |lab: &Facility, who: &str| {
        let call = BenchCall::Artifact {
            owner: Some(who.to_owned()),
            device_id: device.clone(),
            digest,
            offset: 0,
        };
        let chunk = lab.members["c2"]
            .api
            .ask(&name("b1"), call, super::facility::origin(), deadline())
            .await;
        chunk.map(|chunk| ArtifactChunk::try_from(chunk).unwrap().size_bytes)
    };
    assert_eq!(ask(&lab, "agent:a").await, Ok(bytes.len() as u64));
    assert!(ask(&lab, "agent:b").await.is_err());
    assert!(lab.client("c2").artifact(&device, digest).await.unwrap() == bytes);

    let (mut backup, mut file) = (
        patiently(async || lab.client("c2").backup().await)
            .await
            .unwrap(),
        Vec::new(),
    );
    while let Some(part) = backup.next_bytes().await.unwrap() {
        file.extend(part);
    }
    let operator = Principal::new("operator:o", PrincipalKind::Operator);
    let restored = crate::restore(
        &lab.folder("new"),
        vec![std::io::Cursor::new(file)],
        &name("new"),
        operator,
    )
    .unwrap();
    assert_eq!(restored.contents.artifacts_missing, 0);
    assert!(copied(&lab, "new").await == bytes);
}
