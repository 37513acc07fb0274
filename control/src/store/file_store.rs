//! Files that never change: archived pages of the record, copies of artifacts, and history.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::Proposal;
use fabric_evidence::{Verifier, archive_name, archive_span, read_pages};
use fabric_schemas::{Code, Digest, Digester, MhsError, Timestamp};
use fabric_storage::Damage;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{StoreError, create_private, framed, unframed};

const NOTICES: &str = "notices";
const ARCHIVE: &str = "archive";
const ARTIFACTS: &str = "artifacts";
const HISTORY: &str = "history";
const DRAFT: &str = ".draft";
/// The extension of what is left of a file that was damaged or missing.
const DAMAGED: &str = "damaged";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StoredFile {
    /// These receipts of the facility chain, as one signed page of evidence.
    Archive {
        first: u64,
        last: u64,
    },
    Artifact(Digest),
    /// It stands in the folder of the day of its `first` sample.
    History {
        first: Timestamp,
        digest: Digest,
    },
}

impl StoredFile {
    /// Whether these bytes are the file that its name promises.
    pub fn check(self, bytes: &[u8], ca_pem: &str) -> Result<(), MhsError> {
        let is_sound = match self {
            Self::Artifact(digest) | Self::History { digest, .. } => {
                Digest::of_bytes(bytes) == digest
            }
            Self::Archive { first, last } => {
                let mut verifier = Verifier::new(ca_pem)?;
                read_pages(bytes).try_for_each(|page| verifier.page(&page?))?;
                let page = verifier.finish()?;
                page.signed_by.is_some() && (page.start.seq + 1, page.head.seq) == (first, last)
            }
        };
        let unsound = || {
            MhsError::new(
                Code::ChainBroken,
                format!("{self:?} does not hold what its name says"),
            )
        };
        is_sound.then_some(()).ok_or_else(unsound)
    }

    fn of_archive(name: &str) -> Option<Self> {
        archive_span(name).map(|(first, last)| Self::Archive { first, last })
    }

    fn of_artifact(name: &str) -> Option<Self> {
        format!("sha256:{name}").parse().ok().map(Self::Artifact)
    }
}

/// Each folder has one writer, and so needs one draft.
fn begin_draft(path: &Path) -> io::Result<File> {
    create_private(&path.with_file_name(""))?;
    // A writer that was given up may still hold the old one.
    let _unless_there_is_none = fs::remove_file(path.with_file_name(DRAFT));
    File::create(path.with_file_name(DRAFT))
}

fn finish_draft(draft: &File, path: &Path) -> io::Result<()> {
    draft.sync_all()?;
    fs::rename(path.with_file_name(DRAFT), path)?;
    File::open(path.with_file_name("."))?.sync_all()
}

/// Whole and durable on return.
fn put(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    let mut draft = begin_draft(path)?;
    draft.write_all(bytes)?;
    Ok(finish_draft(&draft, path)?)
}

/// An artifact or a file of history that is arriving a chunk at a time.
pub struct FileDraft {
    store: FileStore,
    file: StoredFile,
    /// From the first chunk on.
    draft: Option<File>,
    written: Digester,
}

impl FileDraft {
    pub fn new(store: FileStore, file: StoredFile) -> Self {
        Self {
            store,
            file,
            draft: None,
            written: Digester::default(),
        }
    }

    pub fn add(mut self, chunk: &[u8]) -> Result<Self, StoreError> {
        let mut draft = match self.draft.take() {
            Some(draft) => draft,
            None => begin_draft(&self.store.path(self.file))?,
        };
        draft.write_all(chunk)?;
        self.written.add(chunk);
        self.draft = Some(draft);
        Ok(self)
    }

    /// Keeps it if it matches its digest, and says whether it did.
    pub fn finish(self) -> Result<bool, StoreError> {
        let (StoredFile::Artifact(digest) | StoredFile::History { digest, .. }) = self.file else {
            return Ok(false);
        };
        let is_sound = self.written.finish() == digest;
        let Some(draft) = self.draft.filter(|_| is_sound) else {
            return Ok(false);
        };
        finish_draft(&draft, &self.store.path(self.file))?;
        self.store.forget_loss(self.file);
        Ok(true)
    }
}

/// An operator accepts a loss by deleting what was set aside.
fn is_lost(path: &Path) -> bool {
    let is_replaced = path.exists() && !path.ends_with(NOTICES);
    path.with_extension(DAMAGED).exists() && !is_replaced
}

#[derive(Clone)]
pub struct FileStore {
    folder: PathBuf,
    /// The files that have been set aside, and may not have been replaced yet.
    lost: Arc<Mutex<BTreeSet<PathBuf>>>,
}

impl FileStore {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        create_private(&folder.join(ARCHIVE))?;
        create_private(&folder.join(ARTIFACTS))?;
        Ok(Self {
            folder: folder.to_owned(),
            lost: Arc::default(),
        })
    }

    /// The data folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn path(&self, file: StoredFile) -> PathBuf {
        self.folder.join(match file {
            StoredFile::Archive { first, last } => {
                format!("{ARCHIVE}/{}", archive_name(first, last))
            }
            StoredFile::Artifact(digest) => format!("{ARTIFACTS}/{digest}").replace("sha256:", ""),
            StoredFile::History { first, digest } => {
                let time = first.to_string();
                let day = time.split('T').next().unwrap_or_default();
                format!("{HISTORY}/{day}/{}.parquet", digest.hex())
            }
        })
    }

    pub fn put(&self, file: StoredFile, bytes: &[u8]) -> Result<(), StoreError> {
        put(&self.path(file), bytes)?;
        self.forget_loss(file);
        Ok(())
    }

    fn forget_loss(&self, file: StoredFile) {
        self.lost.lock().remove(&self.path(file));
        let _unless_it_was_never_lost = fs::remove_file(self.remains(file));
    }

    /// What is left of a lost file of history. It is hidden, so that pandas still opens the folder.
    fn remains(&self, file: StoredFile) -> PathBuf {
        let path = self.path(file);
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        path.with_file_name(format!(".{stem}.{DAMAGED}"))
    }

    /// Notes when a file of history was first found to have no sound copy.
    pub fn mark_lost(&self, file: StoredFile) -> io::Result<()> {
        let remains = self.remains(file);
        create_private(&remains.with_file_name(""))?;
        File::options()
            .create(true)
            .append(true)
            .open(remains)
            .map(drop)
    }

    /// How long ago a file of history was set aside or marked.
    pub fn lost_for(&self, file: StoredFile) -> Option<Duration> {
        let since = fs::metadata(self.remains(file)).ok()?.modified().ok()?;
        Some(since.elapsed().unwrap_or_default())
    }

    /// Deletes a file of history, and its day's folder if that is then empty.
    pub fn remove(&self, file: StoredFile) -> io::Result<()> {
        for path in [self.path(file), self.remains(file)] {
            match fs::remove_file(&path) {
                Ok(()) => drop(fs::remove_dir(path.with_file_name(""))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn open_file(&self, file: StoredFile) -> io::Result<File> {
        File::open(self.path(file))
    }

    /// Replaces the receipts of refusals and alerts that may not be in the record yet.
    pub fn put_notices(&self, notices: &[Proposal]) -> Result<(), StoreError> {
        put(
            &self.folder.join(NOTICES),
            &framed(&serde_json::to_vec(notices)?),
        )
    }

    /// From here on the file is always there, so that its loss shows.
    pub(super) fn begin_notices(&self) -> Result<(), StoreError> {
        match self.folder.join(NOTICES).exists() {
            true => Ok(()),
            false => self.put_notices(&[]),
        }
    }

    /// A damaged file is set aside. No other member has a copy of it.
    pub fn notices(&self) -> Result<Vec<Proposal>, StoreError> {
        let path = self.folder.join(NOTICES);
        let read = || -> Result<_, StoreError> {
            Ok(serde_json::from_slice(unframed(&fs::read(&path)?)?.0)?)
        };
        read().or_else(|problem| {
            self.set_aside_path(Damage::new(&path, problem))?;
            self.put_notices(&[]).map(|()| Vec::new())
        })
    }

    /// Makes way for a sound copy, and keeps what is left of this one.
    pub(super) fn set_aside(&self, file: StoredFile, problem: impl ToString) -> io::Result<()> {
        let damage = Damage::new(&self.path(file), problem);
        if !matches!(file, StoredFile::History { .. }) {
            return self.set_aside_path(damage);
        }
        tracing::error!("{damage}");
        fs::rename(&damage.file, self.remains(file))?;
        File::open(self.remains(file))?.set_modified(std::time::SystemTime::now())
    }

    fn set_aside_path(&self, damage: Damage) -> io::Result<()> {
        tracing::error!("{damage}");
        let aside = damage.file.with_extension(DAMAGED);
        if damage.file.exists() {
            fs::rename(&damage.file, aside)?;
        } else {
            create_private(&aside.with_file_name(""))?;
            File::options().create(true).append(true).open(aside)?;
        }
        self.lost.lock().insert(damage.file);
        Ok(())
    }

    /// Takes up what was set aside before this start.
    pub fn recall_losses(&self) -> io::Result<()> {
        let mut lost = BTreeSet::from([self.folder.join(NOTICES)]);
        for (folder, extension) in [(ARCHIVE, "json"), (ARTIFACTS, "")] {
            for entry in self.entries_of(folder)? {
                let path = entry?.path();
                if path.extension().is_some_and(|it| it == DAMAGED) {
                    lost.insert(path.with_extension(extension));
                }
            }
        }
        lost.retain(|path| is_lost(path));
        self.lost.lock().append(&mut lost);
        Ok(())
    }

    /// The first files that were set aside and have not been replaced, and how many more there are.
    pub fn losses(&self, most: usize) -> (Vec<PathBuf>, usize) {
        let mut lost = self.lost.lock();
        let mut first = Vec::new();
        while first.len() < most
            && let Some(path) = lost.pop_first()
        {
            first.extend(is_lost(&path).then_some(path));
        }
        let more = lost.len();
        lost.extend(first.iter().cloned());
        (first, more)
    }

    pub fn has_lost(&self, file: StoredFile) -> bool {
        self.lost.lock().contains(&self.path(file))
    }

    pub fn has_lost_an_archive(&self) -> bool {
        let archive = self.folder.join(ARCHIVE);
        let (first, _) = self.losses(1);
        // `archive` sorts before the other names.
        first.iter().any(|path| path.starts_with(&archive))
    }

    pub fn has(&self, file: StoredFile) -> bool {
        self.path(file).exists()
    }

    /// The file's size, and up to `most` bytes from `offset`. None if it is not here.
    /// The bytes are not checked.
    pub fn read(
        &self,
        file: StoredFile,
        offset: u64,
        most: u64,
    ) -> Result<Option<(u64, Vec<u8>)>, StoreError> {
        let mut file = match File::open(self.path(file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let (size, mut bytes) = (file.metadata()?.len(), Vec::new());
        file.seek(SeekFrom::Start(offset.min(size)))?;
        file.take(most).read_to_end(&mut bytes)?;
        Ok(Some((size, bytes)))
    }

    pub fn archives(&self) -> io::Result<impl Iterator<Item = io::Result<StoredFile>> + use<>> {
        self.list(ARCHIVE, StoredFile::of_archive)
    }

    pub fn artifacts(&self) -> io::Result<impl Iterator<Item = io::Result<StoredFile>> + use<>> {
        self.list(ARTIFACTS, StoredFile::of_artifact)
    }

    /// A folder that has disappeared is made again.
    fn entries_of(&self, folder: &str) -> io::Result<fs::ReadDir> {
        create_private(&self.folder.join(folder))?;
        fs::read_dir(self.folder.join(folder))
    }

    fn list(
        &self,
        folder: &str,
        named: fn(&str) -> Option<StoredFile>,
    ) -> io::Result<impl Iterator<Item = io::Result<StoredFile>> + use<>> {
        let entries = self.entries_of(folder)?;
        Ok(entries
            .filter_map(move |entry| entry.map(|it| named(it.file_name().to_str()?)).transpose()))
    }
}
