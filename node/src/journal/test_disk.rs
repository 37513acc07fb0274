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
    Failing,
    /// A sync reaches the platter and reports an error all the same.
    Lying,
    Hanging,
    /// Only commits hang. The sync that grows the file passes, since readers wait for that one.
    HangingInCommits,
}

/// Past the patience of any test, so that one that fails can still end.
const LONGEST_HANG: Duration = Duration::from_secs(90);

#[derive(Debug, Default)]
struct Platter {
    cached: Vec<u8>,
    synced: Vec<u8>,
    health: Health,
    syncs: usize,
}

#[derive(Clone, Debug, Default)]
pub struct TestDisk(Arc<(Mutex<Platter>, Condvar)>);

impl TestDisk {
    pub fn opener(&self) -> Disk {
        let disk = self.clone();
        Box::new(move || Database::builder().create_with_backend(disk.clone()))
    }

    pub fn set(&self, health: Health) {
        self.0.0.lock().health = health;
        self.0.1.notify_all();
    }

    pub fn syncs(&self) -> usize {
        self.0.0.lock().syncs
    }

    /// The disk as a power cut at this moment would leave it: with only what was synced.
    pub fn after_power_cut(&self) -> Self {
        let synced = self.0.0.lock().synced.clone();
        let platter = Platter {
            cached: synced.clone(),
            synced,
            ..Platter::default()
        };
        Self(Arc::new((Mutex::new(platter), Condvar::new())))
    }
}

impl StorageBackend for TestDisk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.0.lock().cached.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        out.copy_from_slice(&self.0.0.lock().cached[offset as usize..][..out.len()]);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.0.lock().cached.resize(len as usize, 0);
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut platter = self.0.0.lock();
        if platter.health == Health::Failing {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        platter.cached[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let mut platter = self.0.0.lock();
        let hangs = |platter: &mut Platter| match platter.health {
            Health::HangingInCommits => platter.cached.len() == platter.synced.len(),
            health => health == Health::Hanging,
        };
        (self.0.1).wait_while_for(&mut platter, hangs, LONGEST_HANG);
        platter.synced = platter.cached.clone();
        platter.syncs += 1;
        // redb syncs twice for one commit, and only the second makes it count.
        match platter.health {
            Health::Lying if platter.syncs.is_multiple_of(2) => {
                Err(io::Error::other("lost").into())
            }
            _ => Ok(()),
        }
    }
}
