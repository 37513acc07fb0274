//! A disk in memory that can fail, hang and lose power.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use redb::{BackendError, Database, StorageBackend};

use super::Disk;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Sound,
    /// Only blocks that have been written before take a write.
    Full,
    Failing,
    /// A sync reaches the platter and reports an error all the same.
    Lying,
    Hanging,
}

/// Past the patience of any test, so that one that fails can still end.
const LONGEST_HANG: Duration = Duration::from_secs(90);
const BLOCK_BYTES: usize = 4096;
/// Files are numbered as in [`super::FILES`].
pub const DATABASE: usize = 2;

#[derive(Clone, Debug, Default)]
struct Content {
    cached: Vec<u8>,
    synced: Vec<u8>,
    /// Which blocks have been written.
    allocated: Vec<bool>,
    health: Health,
    syncs: usize,
}

#[derive(Clone, Debug, Default)]
pub struct TestDisk(Arc<(Mutex<[Content; 3]>, Condvar)>);

#[derive(Debug)]
struct TestFile(TestDisk, usize);

impl TestDisk {
    pub fn opener(&self) -> Disk {
        let disk = self.clone();
        let open =
            move || Database::builder().create_with_backend(TestFile(disk.clone(), DATABASE));
        Disk {
            database: Box::new(open),
            segments: [0, 1].map(|file| Box::new(TestFile(self.clone(), file)) as _),
        }
    }

    pub fn set(&self, health: Health) {
        (0..=DATABASE).for_each(|file| self.set_file(file, health));
    }

    pub fn set_file(&self, file: usize, health: Health) {
        self.0.0.lock()[file].health = health;
        self.0.1.notify_all();
    }

    pub fn syncs(&self) -> usize {
        self.0.0.lock().iter().map(|file| file.syncs).sum()
    }

    /// Changes a file behind the journal's back.
    pub fn edit<T>(&self, file: usize, change: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let file = &mut self.0.0.lock()[file];
        let result = change(&mut file.synced);
        file.cached = file.synced.clone();
        result
    }

    /// The disk as a power cut at this moment would leave it: with only what was synced.
    pub fn after_power_cut(&self) -> Self {
        let files = self.0.0.lock().each_ref().map(|file| Content {
            cached: file.synced.clone(),
            synced: file.synced.clone(),
            allocated: file.allocated.clone(),
            ..Content::default()
        });
        Self(Arc::new((Mutex::new(files), Condvar::new())))
    }
}

impl TestFile {
    fn with<T>(&self, visit: impl FnOnce(&mut Content) -> T) -> T {
        visit(&mut self.0.0.0.lock()[self.1])
    }
}

impl StorageBackend for TestFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.with(|file| file.cached.len() as u64))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.with(|file| out.copy_from_slice(&file.cached[offset as usize..][..out.len()]));
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.with(|file| file.cached.resize(len as usize, 0));
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.with(|file| {
            file.allocated
                .resize(file.cached.len().div_ceil(BLOCK_BYTES), false);
            let (start, end) = (offset as usize, offset as usize + data.len());
            let blocks = &mut file.allocated[start / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES)];
            let lacks_room = file.health == Health::Full && blocks.contains(&false);
            if lacks_room || file.health == Health::Failing {
                return Err(io::Error::from(io::ErrorKind::StorageFull).into());
            }
            blocks.fill(true);
            file.cached[offset as usize..][..data.len()].copy_from_slice(data);
            Ok(())
        })
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let (files, recovered) = &*self.0.0;
        let mut files = files.lock();
        let hangs = |files: &mut [Content; 3]| files[self.1].health == Health::Hanging;
        recovered.wait_while_for(&mut files, hangs, LONGEST_HANG);
        let file = &mut files[self.1];
        file.synced.clone_from(&file.cached);
        file.syncs += 1;
        // redb syncs twice for one commit, and only the second makes it count.
        let counts = self.1 != DATABASE || file.syncs.is_multiple_of(2);
        match file.health {
            Health::Lying if counts => Err(io::Error::other("lost").into()),
            _ => Ok(()),
        }
    }
}
