//! Files that never change: archived pages of the record, and copies of artifacts.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use fabric_control_core::state::Proposal;
use fabric_evidence::{Verifier, archive_name, archive_span, read_pages};
use fabric_schemas::{Code, Digest, MhsError};
use serde::{Deserialize, Serialize};

use super::{StoreError, create_private};

const NOTICES: &str = "notices.json";
const ARCHIVE: &str = "archive";
const ARTIFACTS: &str = "artifacts";
const DRAFT: &str = ".draft";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StoredFile {
    /// These receipts of the facility chain, as one signed page of evidence.
    Archive {
        first: u64,
        last: u64,
    },
    Artifact(Digest),
}

impl StoredFile {
    /// Whether these bytes are the file that its name promises.
    pub fn check(self, bytes: &[u8], ca_pem: &str) -> Result<(), MhsError> {
        let is_sound = match self {
            Self::Artifact(digest) => Digest::of_bytes(bytes) == digest,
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

/// Whole and durable on return. Each folder has one writer, and so needs one draft.
fn put(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    let mut draft = File::create(path.with_file_name(DRAFT))?;
    draft.write_all(bytes)?;
    draft.sync_all()?;
    fs::rename(path.with_file_name(DRAFT), path)?;
    Ok(File::open(path.with_file_name("."))?.sync_all()?)
}

#[derive(Clone)]
pub struct FileStore(PathBuf);

impl FileStore {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        create_private(&folder.join(ARCHIVE))?;
        create_private(&folder.join(ARTIFACTS))?;
        Ok(Self(folder.to_owned()))
    }

    fn path(&self, file: StoredFile) -> PathBuf {
        self.0.join(match file {
            StoredFile::Archive { first, last } => {
                format!("{ARCHIVE}/{}", archive_name(first, last))
            }
            StoredFile::Artifact(digest) => format!("{ARTIFACTS}/{digest}").replace("sha256:", ""),
        })
    }

    pub fn put(&self, file: StoredFile, bytes: &[u8]) -> Result<(), StoreError> {
        put(&self.path(file), bytes)
    }

    /// Replaces the receipts of refusals and alerts that may not be in the record yet.
    pub fn put_notices(&self, notices: &[Proposal]) -> Result<(), StoreError> {
        put(&self.0.join(NOTICES), &serde_json::to_vec(notices)?)
    }

    pub fn notices(&self) -> Result<Vec<Proposal>, StoreError> {
        match fs::read(self.0.join(NOTICES)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            read => Ok(serde_json::from_slice(&read?)?),
        }
    }

    /// Makes way for a sound copy, and keeps what is left of this one.
    pub fn set_aside(&self, file: StoredFile) -> io::Result<()> {
        fs::rename(self.path(file), self.path(file).with_extension("damaged"))
    }

    pub fn has(&self, file: StoredFile) -> bool {
        self.path(file).exists()
    }

    /// The file's size, and up to `most` bytes from `offset`. None if it is not here.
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

    fn list(
        &self,
        folder: &str,
        named: fn(&str) -> Option<StoredFile>,
    ) -> io::Result<impl Iterator<Item = io::Result<StoredFile>> + use<>> {
        let entries = fs::read_dir(self.0.join(folder))?;
        Ok(entries
            .filter_map(move |entry| entry.map(|it| named(it.file_name().to_str()?)).transpose()))
    }
}
