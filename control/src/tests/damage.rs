//! Seeded harm to each kind of file that a member has. No trial may end in a wrong answer.
//!
//! The search index has its trials beside its own tests, and `repair` runs whole members.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use fabric_control_core::acts::ClusterAct;
use fabric_control_core::fixtures::stop_order;
use fabric_control_core::heads::Fingerprint;
use fabric_control_core::state::{Change, Maintenance, Proposal, RequestId};
use fabric_evidence::{ARCHIVED, Marker, archive_name};
use fabric_schemas::ids::IdSource;
use fabric_schemas::receipt::ArtifactRef;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Digest, ReceiptId};
use fabric_trust::{Authority, Identity, RootKey};
use fastrand::Rng;
use openraft::storage::RaftStateMachine;
use openraft::{RaftLogReader, RaftSnapshotBuilder};

use super::facility::{Facility, eventually, patiently};
use super::harm::{Image, harm, seeds};
use crate::keys::Keys;
use crate::store::backup::last_change;
use crate::store::{FileChecks, Store, StoreError, StoredFile, check_snapshot, recovery, spare};

const BACKUP: &str = "facility.backup";
/// It is made after the start, under a name of its own.
const SNAPSHOT: &str = "snapshots";

fn artifact() -> Vec<u8> {
    (0..150_000u32).map(|n| (n % 251) as u8).collect()
}

/// Gives the facility's first member an artifact, an archive file and receipts after that.
/// The result is the paths of the two files.
pub async fn fill(lab: &Facility) -> [PathBuf; 2] {
    let bench = lab.add_bench("b1").await;
    let (bytes, cluster) = (artifact(), &lab.any().cluster);
    let digest = Digest::of_bytes(&bytes);
    bench.artifact.lock().clone_from(&bytes);
    let (uplink, _linked) = lab.link(&bench).await;
    bench.journal.lock().write(|receipt| {
        receipt.artifacts.push(ArtifactRef {
            name: "frame.png".to_owned(),
            digest,
            media_type: "image/png".to_owned(),
            size_bytes: bytes.len() as u64,
        });
    });
    bench.journal.lock().grow(39);
    let ship = async |after, end| {
        let batch = bench.journal.lock().batch(after, end);
        patiently(async || uplink.append(batch.clone()).await)
            .await
            .unwrap();
    };
    ship(0, 4).await;
    patiently(async || cluster.catch_up(crate::cluster::CATCH_UP_WITHIN).await)
        .await
        .unwrap();
    let state = cluster.state();
    let archived = state.facility().unwrap().head;
    let marker = Marker {
        first: 1,
        through: archived,
    };
    let (by, ids) = (stop_order().principal, &mut IdSource::random());
    let marker = ClusterAct::of(ARCHIVED, marker);
    let marker = marker.receipt(&cluster.endpoint_id, &state, by, cluster.now(), ids);
    let marker = Proposal::recorded(Change::Maintenance(Maintenance::Archive(archived)), &marker);
    patiently(async || cluster.write(&marker).await)
        .await
        .unwrap();
    for after in (4..40).step_by(4) {
        ship(after, after + 4).await;
    }

    let artifact = Path::new("artifacts").join(digest.to_string().replace("sha256:", ""));
    for (name, member) in &lab.members {
        let has_both = || {
            let is_archived = member.cluster.record.floor().unwrap() == archived;
            let is_copied = member.cluster.record.count_wanted().unwrap() == 0;
            is_archived && is_copied && lab.folder(name).join(&artifact).exists()
        };
        eventually(async || has_both().then_some(())).await;
    }
    let archive = cluster.record.noted_archives().unwrap().pop_first();
    let Some(StoredFile::Archive { first, last }) = archive else {
        panic!("there is no archive file");
    };
    let archive = Path::new("archive").join(archive_name(first, last));
    [artifact, archive]
}

/// A member's folder as a clean shutdown leaves it, and as SIGKILL does.
async fn images() -> ([Image; 2], RootKey) {
    let mut lab = Facility::of(&["c1"]).await;
    let folder = lab.folder("c1");
    fill(&lab).await;
    eventually(async || {
        spare::saved_state(&folder)
            .ok()?
            .benches
            .get("b1")
            .map(drop)
    })
    .await;
    lab.stop("c1").await;
    fs::remove_dir_all(folder.join("search-index")).unwrap();
    let mut backup = Vec::new();
    eventually(async || crate::back_up(&folder, |part| backup.write_all(&part)).ok()).await;
    fs::write(folder.join(BACKUP), backup).unwrap();

    let mut store = Store::reopen(&folder).unwrap();
    let notice = Proposal::new(RequestId::generate(), Change::Note);
    store.file_store.put_notices(&[notice]).unwrap();
    store
        .log
        .set_stop(ReceiptId::generate(), Some(&stop_order()))
        .unwrap();
    // The last commit before the crash is one that redb could take for torn.
    let mut entry = store
        .log
        .try_get_log_entries(..)
        .await
        .unwrap()
        .pop()
        .unwrap();
    entry.log_id.index += 1;
    store.log.push(&[entry]).unwrap();
    let killed = Image::of(&folder);
    drop(store);
    ([Image::of(&folder), killed], lab.root_key())
}

/// All that the databases can be asked, through each of their indexes.
async fn ask_databases(store: &mut Store) -> Result<String, StoreError> {
    let (record, view) = (
        store.machine.record(),
        store.machine.views().borrow().clone(),
    );
    let mut answers = format!(
        "{:?}",
        (
            store.log.vote()?,
            store.log.stops::<StopOrder>()?,
            store.log.try_get_log_entries(..).await?,
            store.machine.applied_state().await?,
            Fingerprint::of(view.applied, &view.state),
            (record.floor()?, record.len()?, record.count_wanted()?),
            (record.noted_archives()?, record.next_artifact(None)?),
        )
    );
    for run in record.runs_after(0, usize::MAX)? {
        if let Some(span) = &run.bench {
            answers += &record.passes(Some(span.chain), span.end)?.to_string();
        }
        for (id, body) in &run.receipts {
            answers += &format!("{body}{:?}", record.find(*id)?.map(|(_, place)| place));
        }
    }
    Ok(answers)
}

fn ask_keys(folder: &Path) -> (Identity, String) {
    let identity = spare::load_key(folder, Identity::load).unwrap().unwrap();
    let authority = spare::load_key(folder, Authority::load).unwrap().unwrap();
    let answers = format!(
        "{:?}",
        (
            identity.signing_key().to_bytes(),
            (identity.certificate_pem(), identity.ca_pem()),
            (identity.seeds(), identity.invited_at()),
            identity.revoked_before(),
            (authority.ca_pem(), authority.key_pem()),
        )
    );
    (identity, answers)
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Unharmed,
    Repaired,
    Alarm,
}

/// The right answers.
struct Sound {
    image: Image,
    databases: String,
    keys: String,
    root: RootKey,
}

impl Sound {
    async fn of(image: Image, root: RootKey) -> Self {
        let folder = image.unpack();
        let mut store = Store::reopen(folder.path()).unwrap();
        Self {
            databases: ask_databases(&mut store).await.unwrap(),
            keys: ask_keys(folder.path()).1,
            image,
            root,
        }
    }

    /// Harms one file, before the start or after it, and then uses everything.
    async fn trial(&self, name: &Path, random: &mut Rng) -> Ending {
        let scratch = self.image.unpack();
        let (folder, path) = (scratch.path(), scratch.path().join(name));
        let is_running = random.bool();
        let mut harm_now = |path: &Path| println!("{name:?}: {}", harm(path, random));
        if name == BACKUP {
            harm_now(&path);
            let backup = fs::read(&path).unwrap_or_default();
            assert!(last_change(&backup[..], Some(&self.root)).is_err());
            return Ending::Alarm;
        }
        if name == SNAPSHOT {
            let mut machine = Store::reopen(folder).unwrap().machine;
            machine
                .get_snapshot_builder()
                .await
                .build_snapshot()
                .await
                .unwrap();
            let mut files = fs::read_dir(&path).unwrap();
            harm_now(&files.next().unwrap().unwrap().path());
            let sent = machine.get_current_snapshot().await.unwrap().unwrap();
            check_snapshot(&sent.snapshot).unwrap();
            return Ending::Repaired;
        }

        if !is_running {
            harm_now(&path);
        }
        let mut store = recovery::open_or_stand_in(folder).unwrap();
        if is_running {
            harm_now(&path);
        }
        if let Some(damage) = self.use_databases(&mut store).await {
            assert_eq!(damage.file, path);
            // It can still tell who may stop what.
            let state = store.machine.views().borrow().state.clone();
            assert!(!state.access.tokens.is_empty() && !state.benches.is_empty());
            return Ending::Alarm;
        }
        let ending = self.use_files(&store, folder);
        let is_database = name.extension().is_some_and(|it| it == "redb");
        let (mut lost, more) = store.file_store.losses(1);
        match lost.pop() {
            Some(loss) => {
                assert_eq!((loss, more), (path, 0));
                Ending::Alarm
            }
            None if is_database => Ending::Unharmed,
            None => {
                assert_eq!(ending, Ending::Repaired);
                ending
            }
        }
    }

    async fn use_databases(&self, store: &mut Store) -> Option<fabric_storage::Damage> {
        if store.health.damage().is_none() {
            match ask_databases(store).await {
                Ok(answers) => assert!(answers == self.databases, "a wrong answer"),
                Err(error) => assert!(store.health.damage().is_some(), "{error}"),
            }
        }
        for checker in store.health.checkers() {
            let mut next = Some(0);
            while let Some(offset) = next {
                next = checker.scrub(offset, 1 << 20).ok().flatten();
            }
        }
        store.health.damage()
    }

    /// `Repaired` if the keys are whole again, and the spare state is or would be.
    fn use_files(&self, store: &Store, folder: &Path) -> Ending {
        let (identity, keys) = ask_keys(folder);
        assert_eq!(keys, self.keys);
        let record = store.machine.record();
        let checks = FileChecks::new(&record, &store.file_store, identity.ca_pem());
        for archive in record.noted_archives().unwrap() {
            if let Some(bytes) = checks.read_whole(archive).unwrap() {
                assert!(self.image.0.values().any(|sound| *sound == bytes));
            }
        }
        let digest = record.next_artifact(None).unwrap().unwrap();
        if let Some((_, chunk)) = checks.read_artifact(digest, 100, 1000).unwrap() {
            assert_eq!(chunk, artifact()[100..1100]);
        }
        let notices = store.file_store.notices().unwrap();
        assert!(notices.len() == 1 || !store.file_store.losses(1).0.is_empty());

        Keys::load(folder, identity).unwrap().mend().unwrap();
        let is_spare_harmed = spare::saved_state(folder).is_err();
        let is_as_it_was = |(name, sound): (&PathBuf, &Vec<u8>)| {
            let is_excused = name.extension().is_some_and(|it| it == "redb")
                || (is_spare_harmed && name == "spare/state");
            is_excused || fs::read(folder.join(name)).is_ok_and(|now| now == *sound)
        };
        match self.image.0.iter().all(is_as_it_was) {
            true => Ending::Repaired,
            false => Ending::Alarm,
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn harm_to_any_file_ends_unharmed_repaired_or_in_an_alarm() {
    let ([stopped, killed], root) = images().await;
    let sound = [
        Sound::of(stopped, root.clone()).await,
        Sound::of(killed, root).await,
    ];
    let mut names: Vec<PathBuf> = sound[0].image.0.keys().cloned().collect();
    assert_eq!(names.len(), 13, "{names:?}");
    names.push(SNAPSHOT.into());
    // The databases have the most ways to go wrong, so they get half of the trials.
    names.extend(
        ["raft-log.redb", "state.redb"]
            .repeat(5)
            .iter()
            .map(PathBuf::from),
    );

    let mut counts = BTreeMap::<_, u64>::new();
    for seed in seeds(3 * names.len() as u64) {
        print!("seed {seed}, ");
        let mut random = Rng::with_seed(seed);
        let name = &names[seed as usize % names.len()];
        let ending = sound[random.usize(..2)].trial(name, &mut random).await;
        *counts.entry((name, ending)).or_default() += 1;
    }
    for ((name, ending), count) in counts {
        println!("{count:5} {ending:?} {}", name.display());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_database_that_was_put_back_from_an_older_copy_is_damage() {
    let mut lab = Facility::of(&["c1"]).await;
    let folder = lab.folder("c1");
    lab.stop("c1").await;
    drop(eventually(async || Store::reopen(&folder).ok()).await);
    let older = Image::of(&folder);

    // A restart begins a new term.
    lab.start("c1", None).await.unwrap();
    lab.join_token("bench", "b1").await;
    lab.stop("c1").await;
    let mut store = eventually(async || Store::reopen(&folder).ok()).await;
    let (applied, _) = store.machine.applied_state().await.unwrap();
    store.log.drop_through(applied.unwrap()).unwrap();
    drop(store);

    for name in ["raft-log.redb", "state.redb"].map(Path::new) {
        let copy = Image::of(&folder).unpack();
        fs::write(copy.path().join(name), &older.0[name]).unwrap();
        let refusal = Store::reopen(copy.path()).err().unwrap();
        assert!(matches!(refusal, StoreError::DamagedFile(it) if it.file.ends_with(name)));
    }
}
