//! A folder in memory, on a disk that can fail, hang and lose power.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fabric_storage::{Checker, Damage, OpenError};
use parking_lot::{Condvar, Mutex};
use redb::{BackendError, Database, StorageBackend};

use super::disk::{DATABASE, Disk, File};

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
/// So small that damage to a running database is met by its reads.
const CACHE_BYTES: usize = 16 * BLOCK_BYTES;

#[derive(Clone, Debug, Default)]
struct Content {
    cached: Arc<Vec<u8>>,
    synced: Arc<Vec<u8>>,
    /// Which blocks have been written.
    allocated: Vec<bool>,
    syncs: usize,
}

#[derive(Debug, Default)]
struct Folder {
    /// An open file stays here when it loses its name.
    contents: Vec<Content>,
    names: BTreeMap<String, usize>,
    health: Health,
    database_health: Health,
    /// If present, it gains what a power cut would leave after each step that changes that.
    power_cuts: Option<Vec<TestDisk>>,
}

impl Folder {
    fn health_of(&self, file: usize) -> Health {
        match self.names.get(DATABASE) == Some(&file) {
            true => self.database_health,
            false => self.health,
        }
    }

    fn copy(&self, survives: impl Fn(&Content) -> &Arc<Vec<u8>>) -> TestDisk {
        let mut copy = Self::default();
        for (name, file) in &self.names {
            let content = &self.contents[*file];
            copy.names.insert(name.clone(), copy.contents.len());
            copy.contents.push(Content {
                cached: survives(content).clone(),
                synced: survives(content).clone(),
                allocated: content.allocated.clone(),
                syncs: 0,
            });
        }
        TestDisk(Arc::new((Mutex::new(copy), Condvar::new())))
    }

    fn note_step(&mut self) {
        if let Some(mut cuts) = self.power_cuts.take() {
            cuts.push(self.copy(|it| &it.synced));
            self.power_cuts = Some(cuts);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct TestDisk(Arc<(Mutex<Folder>, Condvar)>);

#[derive(Debug)]
struct TestFile(TestDisk, usize);

impl TestDisk {
    pub fn opener(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    pub fn set(&self, health: Health) {
        self.0.0.lock().health = health;
        self.set_database(health);
    }

    pub fn set_database(&self, health: Health) {
        self.0.0.lock().database_health = health;
        self.0.1.notify_all();
    }

    pub fn syncs(&self) -> usize {
        self.0.0.lock().contents.iter().map(|it| it.syncs).sum()
    }

    pub fn names(&self) -> Vec<String> {
        self.0.0.lock().names.keys().cloned().collect()
    }

    pub fn bytes(&self, name: &str) -> Arc<Vec<u8>> {
        let folder = self.0.0.lock();
        folder.contents[folder.names[name]].cached.clone()
    }

    /// Changes a file behind the journal's back.
    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let folder = &mut *self.0.0.lock();
        let file = &mut folder.contents[folder.names[name]];
        change(Arc::make_mut(&mut file.cached));
        file.synced = file.cached.clone();
    }

    /// The disk as a power cut at this moment would leave it: with only what was synced.
    pub fn after_power_cut(&self) -> Self {
        self.0.0.lock().copy(|it| &it.synced)
    }

    /// As the end of the process alone would leave it: with all that was written.
    pub fn after_kill(&self) -> Self {
        self.0.0.lock().copy(|it| &it.cached)
    }

    /// The disk after a power cut at each step of `work`.
    pub fn power_cuts_during(&self, work: impl FnOnce()) -> Vec<Self> {
        self.0.0.lock().power_cuts = Some(Vec::new());
        work();
        self.0.0.lock().power_cuts.take().unwrap()
    }

    fn change_names(&self, change: impl FnOnce(&mut Folder)) -> io::Result<()> {
        let mut folder = self.0.0.lock();
        if folder.health == Health::Failing {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        change(&mut folder);
        folder.note_step();
        Ok(())
    }
}

impl Disk for TestDisk {
    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    fn exists(&self, name: &str) -> io::Result<bool> {
        let folder = format!("{name}/");
        Ok((self.names().iter()).any(|it| it == name || it.starts_with(&folder)))
    }

    fn open(&self, name: &str) -> io::Result<Option<File>> {
        let file = self.0.0.lock().names.get(name).copied();
        Ok(file.map(|file| Box::new(TestFile(self.clone(), file)) as _))
    }

    fn create(&self, name: &str) -> io::Result<File> {
        self.change_names(|folder| {
            folder.names.insert(name.to_owned(), folder.contents.len());
            folder.contents.push(Content::default());
        })?;
        Ok(self.open(name)?.unwrap())
    }

    fn open_database(&self) -> Result<(Database, Checker), OpenError> {
        let path = self.path(DATABASE);
        match self.open(DATABASE)?.filter(|it| it.len().unwrap() > 0) {
            Some(file) => fabric_storage::open_backend(CACHE_BYTES, &path, file),
            None => Err(Damage::new(&path, "it is missing or empty").into()),
        }
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.change_names(|folder| {
            let file = folder.names.remove(from).unwrap();
            folder.names.insert(to.to_owned(), file);
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change_names(|folder| folder.names.retain(|it, _| it != name))
    }
}

impl TestFile {
    fn with<T>(&self, visit: impl FnOnce(&mut Content, Health) -> T) -> T {
        let mut folder = self.0.0.0.lock();
        let health = folder.health_of(self.1);
        visit(&mut folder.contents[self.1], health)
    }
}

impl StorageBackend for TestFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.with(|file, _| file.cached.len() as u64))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.with(|file, _| {
            let stored = file
                .cached
                .get(offset as usize..offset as usize + out.len());
            out.copy_from_slice(stored.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
            Ok(())
        })
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.with(|file, _| {
            let zeros = vec![0; (len as usize).saturating_sub(file.cached.len())];
            let bytes = Arc::make_mut(&mut file.cached);
            bytes.extend_from_slice(&zeros);
            bytes.truncate(len as usize);
        });
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (start, end) = (offset as usize, offset as usize + data.len());
        if end as u64 > self.len()? {
            self.set_len(end as u64)?;
        }
        self.with(|file, health| {
            (file.allocated).resize(file.cached.len().div_ceil(BLOCK_BYTES), false);
            let blocks = &mut file.allocated[start / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES)];
            if health == Health::Full && blocks.contains(&false) || health == Health::Failing {
                return Err(io::Error::from(io::ErrorKind::StorageFull).into());
            }
            blocks.fill(true);
            Arc::make_mut(&mut file.cached)[start..end].copy_from_slice(data);
            Ok(())
        })
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let (folder, recovered) = &*self.0.0;
        let mut folder = folder.lock();
        let hangs = |folder: &mut Folder| folder.health_of(self.1) == Health::Hanging;
        recovered.wait_while_for(&mut folder, hangs, LONGEST_HANG);
        let is_database = folder.names.get(DATABASE) == Some(&self.1);
        let file = &mut folder.contents[self.1];
        file.synced = file.cached.clone();
        file.syncs += 1;
        // redb syncs twice for one commit, and only the second makes it count.
        let counts = !is_database || file.syncs.is_multiple_of(2);
        folder.note_step();
        match folder.health_of(self.1) {
            Health::Lying if counts => Err(io::Error::other("lost").into()),
            _ => Ok(()),
        }
    }
}
