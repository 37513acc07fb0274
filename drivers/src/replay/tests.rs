use std::sync::Arc;

use fabric_evidence::{Bundle, Genesis, PageNotes};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::{ReceiptSubject, Status};
use fabric_schemas::{CommandId, EndpointId, InstanceId, RawJson, ReceiptId, SessionId, Timestamp};
use serde_json::{Value, json};

use super::*;
use crate::rig::Rig;
use crate::virtual_lab;

/// Writes a chain as a bench does.
struct Recorder {
    genesis: Genesis,
    head: Head,
    receipts: Vec<RawJson>,
    revision: u64,
}

fn device(name: &str) -> DeviceId {
    format!("mhs://demo/b1/{name}").parse().unwrap()
}

fn rig(kind: &str) -> Rig {
    Rig::new(virtual_lab::build(kind).unwrap())
}

impl Recorder {
    fn new() -> Self {
        let genesis = Genesis::of_facility(EndpointId::literal("mhs://demo"), Timestamp::default());
        Self {
            head: genesis.head(),
            genesis,
            receipts: Vec::new(),
            revision: 0,
        }
    }

    async fn receipt(&mut self, name: &str, rig: &Rig, capability: &'static str) -> Receipt {
        let act = ReceiptSubject {
            endpoint_id: self.genesis.endpoint_id.clone(),
            device_id: device(name),
            mode: Mode::Simulated,
            principal: Principal::deserialize(json!({"id": "agent:demo", "kind": "agent"}))
                .unwrap(),
            session_id: SessionId::transient(),
            labels: Default::default(),
            command_id: CommandId::generate(),
            capability_id: CapabilityId::literal(capability),
            resource: None,
            input: json!({}),
        };
        let resource = rig.driver.description().resources[0].resource_id.clone();
        let state = DeviceState::from([(resource, rig.read().await.unwrap().state)]);
        self.revision += 1;
        let mut receipt = Receipt::begin(ReceiptId::generate(), act, Timestamp::default());
        receipt.status = Status::Completed;
        receipt.state_revision_after = Some(self.revision);
        receipt.state_hash_after = Some(rig.contract.state_hash(&state));
        receipt.vendor.fabric.state = Some(state);
        receipt
    }

    fn append(&mut self, receipt: &Receipt) {
        let body = json::canonical(receipt);
        self.receipts
            .push(self.head.append(&body).attach(&body).unwrap());
    }

    async fn describe(&mut self, name: &str, rig: &Rig) {
        let mut receipt = self.receipt(name, rig, CapabilityId::DESCRIBED).await;
        receipt.output = Some(json!(
            rig.contract.manifest(device(name), InstanceId::generate())
        ));
        self.append(&receipt);
    }

    async fn write(&mut self, name: &str, register: &Rig, value: u32) {
        register.write(json!({"value": value})).await.unwrap();
        let receipt = self.receipt(name, register, CapabilityId::CONFIGURE).await;
        self.append(&receipt);
    }

    fn export(&self) -> String {
        let (genesis, receipts) = (&self.genesis, self.receipts.clone());
        let page = Bundle::page(
            genesis,
            genesis.head(),
            receipts,
            self.head.digest,
            PageNotes::default(),
            Timestamp::default(),
        );
        serde_json::to_string(&page).unwrap()
    }
}

async fn two_writes() -> (Recorder, Rig) {
    let (mut recorder, register, other) = (Recorder::new(), rig("register"), rig("register"));
    recorder.describe("register", &register).await;
    recorder.write("register", &register, 11).await;
    recorder.describe("other", &other).await;
    recorder.write("other", &other, 99).await;
    recorder.write("register", &register, 22).await;
    (recorder, register)
}

fn play(export: &str) -> Result<Replay, String> {
    Replay::play(export.as_bytes(), &device("register"))
}

fn values(replay: &Replay) -> Value {
    let states = replay.recording().unwrap().iter();
    states
        .map(|(revision, state)| json!([revision, state["main"]["value"]]))
        .collect()
}

#[tokio::test]
async fn it_serves_each_recorded_revision_and_changes_none() {
    let (recorder, _) = two_writes().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{}\r\n", recorder.export())).unwrap();
    let replay = Replay::load(file.path(), &device("register")).unwrap();
    assert_eq!(values(&replay), json!([[1, 0], [2, 11], [5, 22]]));

    let replay = Rig::new(Arc::new(replay));
    assert_eq!(replay.write(json!({"value": 1})).await, Err(read_only()));
    assert_eq!(replay.value("value").await, 22);
    let served = replay.contract.description();
    assert_eq!(
        (served.mode, &served.models),
        (Mode::Replay, &vec![device("register")])
    );
    assert_eq!(
        served.provenance.as_ref().unwrap().evidence,
        [recorder.head.digest.to_string()]
    );
}

#[tokio::test]
async fn every_virtual_device_can_be_replayed_without_its_hooks() {
    for kind in virtual_lab::KINDS {
        let (mut recorder, live) = (Recorder::new(), rig(kind));
        recorder.describe(kind, &live).await;
        let replay = Replay::play(recorder.export().as_bytes(), &device(kind)).unwrap();
        let replay = Rig::new(Arc::new(replay));
        assert_eq!(replay.state_hash().await, live.state_hash().await, "{kind}");
        assert!(
            !replay
                .contract
                .bindings()
                .any(|binding| binding.capability_id.matches(TEST_HOOKS))
        );
    }
}

#[tokio::test]
async fn history_outlasts_a_new_manifest_only_if_the_resources_are_the_same() {
    let (mut recorder, register) = two_writes().await;
    recorder.describe("register", &register).await;
    assert_eq!(play(&recorder.export()).unwrap().recording.len(), 4);
    recorder.describe("register", &rig("laser")).await;
    assert_eq!(play(&recorder.export()).unwrap().recording.len(), 1);
}

#[tokio::test]
async fn a_recording_that_cannot_be_trusted_is_refused() {
    let (mut recorder, register) = two_writes().await;
    let refusal = |export: &str| play(export).err().unwrap();
    let whole = recorder.export();
    let altered = refusal(&whole.replace("\"value\":11", "\"value\":12"));
    assert!(
        altered.starts_with("receipt 2") && altered.contains("altered"),
        "{altered}"
    );
    assert!(refusal(&whole[..whole.len() / 2]).contains("cut off"));
    assert!(refusal(&Recorder::new().export()).contains("no state of mhs://demo/b1/register"));

    let mut forged = recorder
        .receipt("register", &register, CapabilityId::CONFIGURE)
        .await;
    forged.state_hash_after = Some(recorder.head.digest);
    recorder.append(&forged);
    assert!(refusal(&recorder.export()).starts_with("receipt 6: its state contradicts"));
    recorder.receipts.pop();
    assert!(refusal(&recorder.export()).contains("missing after receipt 5"));
}
