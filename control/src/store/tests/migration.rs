//! The power fails at each sync of the migration from format 2.

use std::fs;
use std::sync::Arc;

use fabric_control_core::heads::Fingerprint;
use fastrand::Rng;
use openraft::RaftLogReader;
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::folder_of_format_2;
use crate::store::*;

#[derive(Debug)]
struct Drive {
    syncs_left: usize,
    has_power: bool,
    files: [Content; 2],
}

#[derive(Debug, Default)]
struct Content {
    cached: Vec<u8>,
    durable: Vec<u8>,
}

impl Content {
    /// Each page that was written since the last sync has reached the disk, or has not.
    fn after_the_cut(&self, share_that_arrives: f64, random: &mut Rng) -> Vec<u8> {
        let mut left = self.durable.clone();
        left.resize(left.len().max(self.cached.len()), 0);
        for (left, cached) in left.chunks_mut(4096).zip(self.cached.chunks(4096)) {
            if random.f64() < share_that_arrives {
                left.copy_from_slice(cached);
            }
        }
        left
    }
}

#[derive(Debug)]
struct FileOn(Arc<Mutex<Drive>>, usize);

impl FileOn {
    fn with<T>(&self, work: impl FnOnce(&mut Content) -> T) -> Result<T, BackendError> {
        let mut drive = self.0.lock();
        match drive.has_power {
            true => Ok(work(&mut drive.files[self.1])),
            false => Err(io::Error::other("the power has failed").into()),
        }
    }
}

impl StorageBackend for FileOn {
    fn len(&self) -> Result<u64, BackendError> {
        self.with(|file| file.cached.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.with(|file| out.copy_from_slice(&file.cached[offset as usize..][..out.len()]))
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.with(|file| file.cached.resize(len as usize, 0))
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.with(|file| file.cached[offset as usize..][..data.len()].copy_from_slice(data))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        {
            let mut drive = self.0.lock();
            drive.has_power = drive.syncs_left > 0;
            drive.syncs_left = drive.syncs_left.saturating_sub(1);
        }
        self.with(|file| file.durable.clone_from(&file.cached))
    }
}

async fn contents(folder: &Path) -> String {
    let mut store = Store::reopen(folder).unwrap();
    let view = store.machine.views().borrow().clone();
    let contents = (
        store.log.vote().unwrap(),
        store.log.try_get_log_entries(..).await.unwrap(),
        Fingerprint::of(view.applied, &view.state),
        store.machine.record().len().unwrap(),
        store.file_store.notices().unwrap().len(),
        store.file_store.losses(1),
    );
    format!("{contents:?}")
}

#[tokio::test]
async fn a_power_cut_at_any_sync_of_the_migration_loses_nothing() {
    const FILES: [&str; 2] = [LOG_FILE, STATE_FILE];
    let whole = contents(folder_of_format_2().path()).await;
    let released = folder_of_format_2();
    let released = FILES.map(|name| fs::read(released.path().join(name)).unwrap());
    let mut random = Rng::with_seed(1);
    let mut stamps_seen = std::collections::BTreeSet::new();
    for syncs_left in 0..100 {
        let folder = tempfile::tempdir().unwrap();
        let drive = Arc::new(Mutex::new(Drive {
            syncs_left,
            has_power: true,
            files: released.clone().map(|cached| Content {
                durable: cached.clone(),
                cached,
            }),
        }));
        let open = |file: usize| {
            let disk = Box::new(FileOn(drive.clone(), file));
            fabric_storage::open_backend(CACHE_BYTES, Path::new(FILES[file]), disk)
        };
        let migrate = || Store::of(folder.path(), open(0)?, open(1)?);
        if migrate().is_ok() {
            assert_eq!(Vec::from_iter(stamps_seen), [[2, 2], [3, 2], [3, 3]]);
            return;
        }
        for share_that_arrives in [0.0, 0.5, 1.0] {
            let stamps = [0, 1].map(|file| {
                let left = drive.lock().files[file].after_the_cut(share_that_arrives, &mut random);
                fs::write(folder.path().join(FILES[file]), left).unwrap();
                let (database, _) = open_database(folder.path(), FILES[file]).unwrap();
                get::<u32>(&database, FORMAT_KEY).unwrap().unwrap()
            });
            stamps_seen.insert(stamps);
            let after = contents(folder.path()).await;
            assert!(after == whole, "after {syncs_left} syncs");
        }
    }
    panic!("the migration never ended");
}
