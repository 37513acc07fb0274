//! An artifact or a file of history outlives its bench, the member that first copied it, and the
//! whole cluster.

use fabric_control_core::fixtures::name;
use fabric_facade::Endpoint;
use fabric_proto::bench::{ArtifactChunk, BenchCall};
use fabric_schemas::history::{DAY_MS, HistoryFile};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::ArtifactRef;
use fabric_schemas::{CapabilityId, Digest, Timestamp, json};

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
        Some(&lab.root_key()),
        &name("new"),
        operator,
    )
    .unwrap();
    assert_eq!(restored.contents.artifacts_missing, 0);
    assert!(copied(&lab, "new").await == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_stays_while_it_has_the_last_copy_of_a_file_however_many_the_other_has() {
    let lab = Facility::of(&["c1", "c2"]).await;
    let bench = lab.add_bench("b1").await;
    let day_at = |member, day: u64| {
        lab.folder(member)
            .join(format!("history/1970-01-0{}", day + 1))
    };
    for (day, holder, other) in [(0, "c1", "c2"), (1, "c2", "c1")] {
        let (at, digest) = (
            Timestamp::from_ms(day * DAY_MS),
            Digest::of_bytes(holder.as_bytes()),
        );
        let path = day_at(holder, day).join(format!("{}.parquet", digest.hex()));
        std::fs::create_dir_all(day_at(holder, day)).unwrap();
        std::fs::write(path, holder).unwrap();
        // A folder in the place of the draft keeps the other member from storing a copy.
        std::fs::create_dir_all(day_at(other, day).join(".draft")).unwrap();
        let file = HistoryFile {
            first: at,
            last: at,
            samples: 1,
            size_bytes: 2,
            digest,
            footer_digest: digest,
        };
        bench.journal.lock().write(|receipt| {
            receipt.device_id = receipt.endpoint_id.history_device(&name("b1"));
            receipt.capability_id = CapabilityId::literal(HistoryFile::CLOSED);
            receipt.vendor.fabric.input = json::to_value(&file);
        });
    }
    let (uplink, _linked) = lab.link(&bench).await;
    let batch = bench.journal.lock().batch(0, 2);
    (patiently(async || uplink.append(batch.clone()).await).await).unwrap();
    for member in lab.members.values() {
        let lists_both = || member.cluster.record.history_files().unwrap().len() == 2;
        eventually(async || lists_both().then_some(())).await;
    }

    let leaver = serde_json::json!({"name": "c2", "reason": "moved"});
    let remove = async || {
        lab.administer("x-fabric.members.remove", leaver.clone())
            .await
    };
    assert!(remove().await.unwrap_err().has_reason("files_not_copied"));
    std::fs::remove_dir(day_at("c1", 1).join(".draft")).unwrap();
    eventually(async || remove().await.ok()).await;
}
