//! P13 at a bench: whatever is done to its files, it is unharmed, repaired, or in an alarm.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use ed25519_dalek::SigningKey;
use fabric_drivers::{Artifact, Output};
use fabric_proto::bench::{ArtifactChunk, BenchCall, Command, RecoveryOrder, RecoveryReport};
use fabric_proto::orders::Orders;
use fabric_proto::{LineageCursor, LineagePage, Role};
use fabric_schemas::chain::Head;
use fabric_schemas::custody::{DeviceControls, OperatorNote};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, Code, Digest, MhsError, Name, RawJson, Timestamp};
use fabric_trust::{Authority, Identity};
use fastrand::Rng;
use serde_json::json;
use tempfile::TempDir;

use super::instrument::Next;
use super::rig::*;
use crate::bench::FacilityRecord;
use crate::journal::test_disk::{Health, TestDisk};
use crate::journal::{DATABASE, Disk, LOG_FILES, RecordedSpan};
use crate::keys;
use crate::sealing::{seal, seal_unbroken};

const DOSES: usize = 8;
const VOLUME: f64 = 5.0;

/// A bench that has dosed, been locked out and been stopped, and all that it told its callers.
struct Scene {
    rig: Rig,
    doses: Vec<(Command, Receipt)>,
    artifacts: Vec<Vec<u8>>,
    chain: Vec<RawJson>,
    /// As a kill left it: the later half of the doses is only in the log.
    killed: TestDisk,
}

impl Scene {
    async fn new() -> Self {
        let rig = Rig::new(|device| {
            device["safety"]["envelope"][DOSE] =
                json!({ "volume": { "max": 60, "per": "rolling_1h" } });
        })
        .await;
        let (mut doses, mut artifacts) = (Vec::new(), Vec::new());
        for n in 0..DOSES {
            if n == DOSES / 2 {
                rig.chain().await;
            }
            if n % 4 == 1 {
                let bytes = Vec::from_iter((0..110_000 * n).map(|it| (it % 251) as u8));
                rig.instrument.next(Next::Gives(with_artifact(&bytes)));
                artifacts.push(bytes);
            }
            let dose = rig.dose(VOLUME);
            let receipt = rig.send(&dose).await;
            assert_eq!(verdict(&receipt), COMPLETED);
            doses.push((dose, receipt));
        }
        tell_lockouts(&rig, 1, &["rewiring"]).await;
        rig.stop().await;
        let killed = rig.disk.after_kill();
        let journal = &rig.bench.context.journal;
        let chain = journal.read(|view| view.after(0, usize::MAX, usize::MAX));
        let chain = chain.await.unwrap();
        let chain = chain.iter().map(|it| it.raw().unwrap()).collect();
        Self {
            rig,
            doses,
            artifacts,
            chain,
            killed,
        }
    }

    /// The facility's record, once the first `receipts` have been shipped.
    fn record(&self, receipts: usize) -> Shipped {
        let receipts = self.chain[..receipts].to_vec();
        let last = receipts.last().map(|it| parse(it).evidence.unwrap());
        let genesis = self.rig.bench.context.journal.genesis().head();
        Shipped {
            end: last.map_or(genesis, |link| Head {
                seq: link.seq,
                digest: link.digest,
            }),
            receipts,
        }
    }

    /// A start after one bit has flipped in every frame of the log that has this dose's id.
    async fn without_dose(&self, dose: usize) -> Rig {
        let (disk, id) = (self.killed.after_kill(), self.doses[dose].0.command_id);
        disk.edit(LOG_FILES[0], |log| flip_in_each(log, &id.to_string()));
        self.rig.restarted_on(disk).await
    }

    async fn assert_artifacts(&self, rig: &Rig, may_be_unknown: bool) {
        for wanted in &self.artifacts {
            match fetch(rig, Digest::of_bytes(wanted)).await {
                Ok(bytes) => assert!(bytes == *wanted),
                Err(error) if error.has_reason("artifact_unknown") => assert!(may_be_unknown),
                Err(error) => assert!(error.has_reason("damaged"), "{error}"),
            }
        }
    }

    async fn assert_nothing_is_forgotten(&self, rig: &Rig) {
        let status = rig.status().await;
        assert!(status.estop.engaged);
        assert_eq!(
            (status.custody.lockouts.len(), used(rig).await),
            (1, VOLUME * DOSES as f64)
        );
        for (dose, given) in &self.doses {
            assert_eq!(rig.send(dose).await, replayed(given));
        }
        let given = Vec::from_iter(self.chain.iter().map(parse));
        assert!(rig.chain().await.starts_with(&given));
        self.assert_artifacts(rig, false).await;
    }

    async fn assert_latched(&self, rig: &Rig) {
        eventually(async || rig.status().await.estop.engaged).await;
        for (dose, given) in &self.doses {
            let retried = rig.try_send(dose, within(PATIENCE)).await;
            assert!(retried.is_err(), "{retried:?}");
            let asked = BenchCall::GetCommand(rig.about(dose, agent()));
            match rig.receipt(asked, within(PATIENCE)).await {
                Ok(found) => assert_eq!(found.evidence, given.evidence),
                Err(error) => assert_ne!(error.code, Code::EvidenceUnknown, "{error}"),
            }
        }
        assert_eq!(verdict(&rig.stop().await), COMPLETED);
    }

    /// Retries every dose on a device that would dose. Returns how many got their receipt again.
    async fn retry_all(&self, rig: &Rig) -> usize {
        tell_lockouts(rig, 2, &[]).await;
        eventually(async || {
            !rig.status().await.estop.engaged || verdict(&rig.reset().await) == COMPLETED
        })
        .await;
        let mut known = 0;
        for (dose, given) in &self.doses {
            match rig.try_send(dose, within(PATIENCE)).await {
                Ok(receipt) if receipt.status == Status::Unknown => assert!(receipt.replayed),
                Ok(mut receipt) => {
                    receipt.evidence = given.evidence;
                    assert_eq!(receipt, replayed(given));
                    known += 1;
                }
                Err(error) => assert_eq!(error.code, Code::OutcomeUnknown, "{error}"),
            }
        }
        assert_eq!(rig.instrument.actuations(), DOSES);
        let used = used(rig).await;
        assert!(VOLUME * known as f64 <= used && used <= VOLUME * DOSES as f64);
        known
    }
}

struct Shipped {
    receipts: Vec<RawJson>,
    end: Head,
}

#[async_trait]
impl FacilityRecord for Shipped {
    async fn end(&self) -> Result<Head, MhsError> {
        Ok(self.end)
    }

    async fn page(&self, from: LineageCursor) -> Result<Option<LineagePage>, MhsError> {
        let receipts = self.receipts.iter().skip(from.seq as usize).take(4);
        let page = LineagePage {
            receipts: receipts.cloned().collect(),
            ended_at: Timestamp::now(),
            next: LineageCursor {
                seq: from.seq + 4,
                ..from
            },
        };
        Ok(Some(page).filter(|it| !it.receipts.is_empty()))
    }
}

struct NoCluster;

#[async_trait]
impl FacilityRecord for NoCluster {
    async fn end(&self) -> Result<Head, MhsError> {
        Err(MhsError::new(Code::Unavailable, "no member is linked"))
    }

    async fn page(&self, _: LineageCursor) -> Result<Option<LineagePage>, MhsError> {
        self.end().await.map(|_| None)
    }
}

fn parse(raw: &RawJson) -> Receipt {
    serde_json::from_str(raw.get()).unwrap()
}

fn replayed(given: &Receipt) -> Receipt {
    Receipt {
        replayed: true,
        ..given.clone()
    }
}

fn with_artifact(bytes: &[u8]) -> Output {
    let artifact = Artifact {
        name: "frame".into(),
        media_type: "image/png".into(),
        bytes: bytes.to_vec().into(),
    };
    Output {
        artifacts: vec![artifact],
        ..json!({}).into()
    }
}

fn flip_in_each(file: &mut [u8], text: &str) {
    let places = Vec::from_iter(memchr::memmem::find_iter(file, text));
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| file[at] ^= 1);
}

async fn used(rig: &Rig) -> f64 {
    rig.status().await.cumulative[0].used
}

async fn tell_lockouts(rig: &Rig, version: u64, reasons: &[&str]) {
    let lockout = |reason: &&str| OperatorNote {
        by: operator().id,
        at: Timestamp::default(),
        reason: serde_json::from_value((*reason).into()).unwrap(),
    };
    let controls = DeviceControls {
        lockouts: reasons.iter().map(lockout).collect(),
        ..DeviceControls::default()
    };
    let orders = Orders {
        version,
        custody: [(rig.device_id(), controls)].into(),
        ..Orders::default()
    };
    let durably = true;
    (rig.ask::<()>(BenchCall::Orders { orders, durably }).await).unwrap();
}

async fn fetch(rig: &Rig, digest: Digest) -> Result<Vec<u8>, MhsError> {
    let mut bytes = Vec::new();
    loop {
        let call = BenchCall::Artifact {
            owner: None,
            device_id: rig.device_id(),
            digest,
            offset: bytes.len() as u64,
        };
        let chunk = ArtifactChunk::try_from(rig.bench.call(call, within(PATIENCE)).await?)?;
        bytes.extend_from_slice(&chunk.data);
        if bytes.len() as u64 >= chunk.size_bytes {
            return Ok(bytes);
        }
    }
}

/// Runs `work` beside the task that a real bench keeps for its damage.
async fn tended<T>(rig: &Rig, record: &dyn FacilityRecord, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = rig.bench.tend_damage(record) => unreachable!(),
        done = work => done,
    }
}

async fn recover(rig: &Rig, without_record: bool) -> Result<RecoveryReport, MhsError> {
    let order = RecoveryOrder {
        by: operator(),
        reason: "the disk was checked".into(),
        without_record,
        ordered_at: Timestamp::now(),
    };
    rig.ask(BenchCall::Recover(order)).await
}

#[tokio::test]
async fn a_frame_from_the_middle_of_the_log_comes_back_from_the_record() {
    let scene = Scene::new().await;
    let rig = scene.without_dose(5).await;
    assert!(rig.bench.alarms()[0].message.starts_with(LOG_FILES[0]));
    assert!(
        rig.bench
            .context
            .readiness()
            .unwrap_err()
            .has_reason("damaged")
    );
    scene.assert_latched(&rig).await;
    assert_eq!(rig.current(&scene.doses[7].0).await, scene.doses[7].1);

    let rig = rig.after_power_cut().await;
    let record = scene.record(7);
    let report = tended(&rig, &record, recover(&rig, false)).await.unwrap();
    assert_eq!((report.restored, report.lost, report.moved), (1, 0, 0));

    let rig = rig.after_power_cut().await;
    assert_eq!(rig.bench.alarms(), []);
    scene.assert_nothing_is_forgotten(&rig).await;
    let recovered = rig.recorded(CapabilityId::RECOVERED).await;
    assert_eq!(recovered[0].principal.as_ref().unwrap().id, operator().id);
    assert_eq!(scene.retry_all(&rig).await, DOSES);
    assert_eq!(verdict(&rig.send(&rig.dose(1.0)).await), COMPLETED);
}

#[tokio::test]
async fn with_no_cluster_a_bench_goes_on_and_joins_the_record_later() {
    let scene = Scene::new().await;
    let rig = scene.without_dose(5).await;
    let refusal = tended(&rig, &NoCluster, recover(&rig, false)).await;
    assert!(refusal.unwrap_err().has_reason("no_record"));
    tended(&rig, &NoCluster, recover(&rig, true)).await.unwrap();

    let rig = rig.after_power_cut().await;
    assert_eq!(scene.retry_all(&rig).await, DOSES - 1);
    let later = rig.send(&rig.dose(1.0)).await;
    assert_eq!((verdict(&later), rig.bench.alarms().len()), (COMPLETED, 1));

    let record = scene.record(3);
    let is_over = async || rig.bench.alarms().is_empty();
    tended(&rig, &record, eventually(is_over)).await;
    let doses = rig.recorded(DOSE).await;
    assert_eq!(doses.len(), DOSES);
    assert_eq!(doses[DOSES - 1].receipt_id, later.receipt_id);
    assert_eq!(used(&rig).await, VOLUME * DOSES as f64 + 1.0);
    assert!(!rig.status().await.estop.engaged);
}

#[tokio::test]
async fn a_damaged_former_journal_is_sealed_up_to_its_gap_and_from_there_on() {
    let scene = Scene::new().await;
    let rig = scene.without_dose(5).await;
    let (journal, key) = (&rig.bench.context.journal, SigningKey::from_bytes(&[1; 32]));
    assert!(seal(journal, 0, &key).await.is_err());

    let lost = scene.doses[5].1.evidence.unwrap().seq;
    let before = seal_unbroken(journal, 0, &key).await.unwrap().unwrap();
    assert_eq!(before.bodies.len() as u64, lost - 1);
    let behind = seal_unbroken(journal, lost, &key).await.unwrap().unwrap();
    assert_eq!(behind.after, scene.record(lost as usize).end);
}

#[tokio::test]
async fn receipts_that_an_earlier_chain_adds_later_are_inherited_once_and_with_no_stop() {
    let scene = Scene::new().await;
    let rig = scene.rig.restarted_on(TestDisk::default()).await;
    assert_eq!(verdict(&rig.send(&rig.dose(1.0)).await), COMPLETED);
    for known in [3, 3, scene.chain.len(), scene.chain.len()] {
        let page = LineagePage {
            receipts: scene.chain[..known].to_vec(),
            ended_at: Timestamp::now(),
            next: LineageCursor::default(),
        };
        rig.bench.take_news(page).await.unwrap();
    }
    let rig = rig.after_power_cut().await;
    assert!(!rig.status().await.estop.engaged);
    assert_eq!(used(&rig).await, VOLUME * DOSES as f64 + 1.0);
    for (dose, given) in &scene.doses {
        assert_eq!(rig.send(dose).await, replayed(given));
    }
    assert_eq!(rig.instrument.actuations(), DOSES + 1);
}

#[tokio::test]
async fn a_recovery_leaves_no_gap_that_the_record_could_fill() {
    let scene = Scene::new().await;
    let rig = scene.without_dose(5).await;
    // As if that receipt had been there when the record was read, and had been damaged since.
    let (journal, end) = (&rig.bench.context.journal, scene.record(8).end);
    journal.begin_recall().await.unwrap();
    let merged = journal.merge(RecordedSpan { archived: 0, end }).await;
    assert!(merged.unwrap_err().message.contains("lost receipts"));

    let record = scene.record(8);
    tended(&rig, &record, recover(&rig, false)).await.unwrap();
    scene.assert_nothing_is_forgotten(&rig).await;
}

#[tokio::test]
async fn a_damaged_ledger_is_recounted_from_the_receipts() {
    let scene = Scene::new().await;
    let disk = scene.rig.after_power_cut().await.disk.after_power_cut();
    disk.edit(DATABASE, |file| flip_in_each(file, "\"meters\""));
    disk.edit(LOG_FILES[0], |file| flip_in_each(file, "\"meters\""));
    let rig = scene.rig.restarted_on(disk).await;
    assert!(rig.bench.alarms()[0].message.starts_with(DATABASE));
    let epoch = scene.rig.status().await.estop.epoch;
    assert!(
        rig.status().await.estop.epoch > epoch,
        "old permits are void"
    );
    let record = scene.record(0);
    tended(&rig, &record, recover(&rig, false)).await.unwrap();
    assert_eq!(used(&rig).await, VOLUME * DOSES as f64);
}

#[tokio::test]
async fn a_damaged_bench_on_a_full_disk_starts_and_stops_and_is_saved_later() {
    let scene = Scene::new().await;
    let disk = scene.killed.after_kill();
    disk.edit(DATABASE, |file| file[..512].fill(0));
    disk.set(Health::Full);
    let rig = scene.rig.restarted_on(disk).await;
    assert_eq!(rig.bench.alarms().len(), 1);
    scene.assert_latched(&rig).await;

    rig.disk.set(Health::Sound);
    eventually(async || rig.bench.context.journal.is_healthy()).await;
    let record = scene.record(0);
    tended(&rig, &record, recover(&rig, false)).await.unwrap();
    scene.assert_nothing_is_forgotten(&rig).await;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Unharmed,
    Repaired,
    AlarmThenWhole,
    /// Receipts or artifacts that nobody else had are gone, and the recovery says so.
    AlarmThenLoss,
}

/// Flips a bit, zeroes a sector or a page, or cuts the file short. False if it is to be deleted.
fn harm(file: &mut Vec<u8>, rng: &mut Rng) -> bool {
    // Most of a journal's files is zeros that nothing reads.
    let places = std::iter::repeat_with(|| rng.usize(..file.len()));
    let at = places.take(100_000).find(|at| file[*at] != 0).unwrap_or(0);
    match rng.u8(..10) {
        0 => return false,
        1 => file.truncate(at),
        2..5 => {
            let size = [512, 4096][rng.usize(..2)];
            let (start, end) = (at / size * size, file.len());
            file[start..end.min(start + size)].fill(0);
        }
        _ => file[at] ^= 1 << rng.u8(..8),
    }
    true
}

async fn journal_trial(scene: &Scene, name: &str, rng: &mut Rng) -> Ending {
    let harm_disk = |disk: &TestDisk, rng: &mut Rng| {
        let mut is_kept = true;
        disk.edit(name, |file| is_kept = harm(file, rng));
        if !is_kept {
            disk.remove(name).unwrap();
        }
    };
    let (disk, is_running) = (scene.killed.after_kill(), rng.u8(..3) == 0);
    if !is_running {
        harm_disk(&disk, rng);
    }
    let mut rig = scene.rig.restarted_on(disk).await;
    if is_running {
        harm_disk(&rig.disk, rng);
    }
    let _cut_short_by_damage = rig.bench.context.journal.scrub(Duration::ZERO).await;
    if rig.bench.alarms().is_empty() && is_running {
        rig = rig.restarted_on(rig.disk.after_kill()).await;
    }
    let Some(alarm) = rig.bench.alarms().pop() else {
        scene.assert_nothing_is_forgotten(&rig).await;
        return Ending::Unharmed;
    };
    assert!(alarm.message.contains(&name[..8]), "{alarm}");

    let record = scene.record(rng.usize(..=scene.chain.len()));
    let recovery = async {
        match rig.bench.context.journal.is_sound() {
            true => scene.assert_nothing_is_forgotten(&rig).await,
            false => scene.assert_latched(&rig).await,
        }
        recover(&rig, false).await
    };
    let report = match tended(&rig, &record, recovery).await {
        Ok(report) => report,
        Err(error) => panic!("{error}, after {alarm}"),
    };
    let rig = rig.after_power_cut().await;
    rig.bench
        .context
        .journal
        .scrub(Duration::ZERO)
        .await
        .unwrap();
    assert_eq!(rig.bench.alarms(), []);
    assert!(rig.status().await.estop.engaged);
    let chain = rig.chain().await;
    assert!(chain.starts_with(&Vec::from_iter(record.receipts.iter().map(parse))));
    // A lost receipt whose intent is left comes back as an unknown outcome.
    let kept = Vec::from_iter(chain.iter().map(|it| (it.receipt_id, it.status)));
    let is_kept = |given: &&RawJson| kept.contains(&(parse(given).receipt_id, parse(given).status));
    let missing = scene.chain.len() - scene.chain.iter().filter(is_kept).count();
    assert!(
        missing as u64 <= report.lost,
        "{missing} are missing: {report:?}"
    );
    assert!(scene.retry_all(&rig).await + missing >= DOSES);
    scene.assert_artifacts(&rig, missing > 0).await;
    match report.lost + report.artifacts_set_aside {
        0 => Ending::AlarmThenWhole,
        _ => Ending::AlarmThenLoss,
    }
}

fn key_trial(name: &str, rng: &mut Rng) -> Ending {
    let (folder, now) = (TempDir::new().unwrap(), Timestamp::now());
    let authority = Authority::create(&Name::literal("lab"), now).unwrap();
    let identity = authority.enrol(Role::Bench, &Name::literal("b1"), now);
    identity.unwrap().save(folder.path()).unwrap();
    let start = |folder: &Path| {
        let identity: Identity = keys::load_identity(folder).unwrap().unwrap();
        keys::check_identity(folder, &identity);
        let key = identity.signing_key().to_bytes();
        let texts = [identity.certificate_pem(), identity.ca_pem().to_owned()];
        let token = keys::local_token(folder).unwrap();
        ((key, texts, identity.invited_at()), token)
    };
    let (identity, token) = start(folder.path());
    let path = folder.path().join(name);
    let mut bytes = fs::read(&path).unwrap();
    let is_kept = harm(&mut bytes, rng);
    match is_kept {
        true => fs::write(&path, &bytes).unwrap(),
        false => fs::remove_file(&path).unwrap(),
    }
    let after = start(folder.path());
    assert_eq!(after.0, identity);
    // Deleting the token is how an operator asks for a new one.
    assert_eq!(after.1 == token, is_kept || name != keys::LOCAL_TOKEN_FILE);
    match is_kept && fs::read(&path).unwrap() == bytes {
        true => Ending::Unharmed,
        false => Ending::Repaired,
    }
}

/// `DAMAGE_TRIALS` says how many, and `DAMAGE_SEED` is the first one's seed.
#[tokio::test]
async fn random_damage_to_any_file_never_gives_a_wrong_answer() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, trials): (u64, u64) = (setting("DAMAGE_SEED", 0), setting("DAMAGE_TRIALS", 30));
    let scene = Scene::new().await;
    let mut artifacts = scene.killed.names();
    artifacts.retain(|name| name.starts_with("artifacts/"));
    let mut endings = BTreeMap::<_, usize>::new();
    for seed in first..first + trials {
        let mut rng = Rng::with_seed(seed);
        let key_file = ["identity.key", "identity.json", "local.token"][rng.usize(..3)];
        let (kind, name) = match seed % 10 {
            0..4 => ("database", DATABASE.to_owned()),
            4..6 => ("log", LOG_FILES[0].to_owned()),
            6 => ("log", LOG_FILES[1].to_owned()),
            7 => ("artifact", rng.choice(&artifacts).unwrap().clone()),
            8 => ("key", key_file.to_owned()),
            _ => ("key", format!("spare/{key_file}")),
        };
        println!("seed {seed}: {name}");
        let ending = match kind {
            "key" => key_trial(&name, &mut rng),
            _ => journal_trial(&scene, &name, &mut rng).await,
        };
        *endings.entry((kind, ending)).or_default() += 1;
    }
    println!("{endings:#?}");
}
