//! A bench's closed files. A file's name has its times and its digest, and its folder says how far
//! it has come. So there is no list that could disagree with them.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use fabric_schemas::history::HistoryFile;
use fabric_schemas::{Digest, Timestamp};

use crate::file::{self, FileError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Closed,
    /// Its receipt is in the bench's chain.
    Recorded,
    /// A member has it.
    Shipped,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Closed, Self::Recorded, Self::Shipped];

    fn folder(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Recorded => "recorded",
            Self::Shipped => "shipped",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ClosedFile {
    pub first: Timestamp,
    pub last: Timestamp,
    pub digest: Digest,
    pub size_bytes: u64,
    pub stage: Stage,
}

impl ClosedFile {
    /// Oldest first. Whatever has another name is left alone.
    pub fn list(folder: &Path) -> io::Result<Vec<Self>> {
        let mut files = Vec::new();
        for stage in Stage::ALL {
            let entries = match fs::read_dir(folder.join(stage.folder())) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries {
                let entry = entry?;
                let size_bytes = entry.metadata()?.len();
                files.extend(Self::named(
                    &entry.file_name().to_string_lossy(),
                    size_bytes,
                    stage,
                ));
            }
        }
        files.sort_by_key(|it| it.first);
        Ok(files)
    }

    fn named(name: &str, size_bytes: u64, stage: Stage) -> Option<Self> {
        let mut parts = name.strip_suffix(".parquet")?.split('-');
        let mut time = || parts.next()?.parse().ok().map(Timestamp::from_ms);
        Some(Self {
            first: time()?,
            last: time()?,
            digest: format!("sha256:{}", parts.next()?).parse().ok()?,
            size_bytes,
            stage,
        })
    }

    pub fn path(&self, folder: &Path) -> PathBuf {
        let (first, last) = (self.first.as_ms(), self.last.as_ms());
        let name = format!("{first}-{last}-{}.parquet", self.digest.hex());
        folder.join(self.stage.folder()).join(name)
    }

    /// Where it is: in an earlier stage's folder, if it could not be moved.
    pub fn find(&self, folder: &Path) -> PathBuf {
        let paths = Stage::ALL.map(|stage| Self { stage, ..*self }.path(folder));
        let found = paths.into_iter().find(|it| it.exists());
        found.unwrap_or_else(|| self.path(folder))
    }

    /// The whole file, if it matches its digest. It may have moved on since it was listed.
    pub fn read(&self, folder: &Path) -> Result<(HistoryFile, Bytes), FileError> {
        for stage in Stage::ALL {
            match fs::read(Self { stage, ..*self }.path(folder)) {
                Ok(bytes) if Digest::of_bytes(&bytes) == self.digest => {
                    let bytes = bytes.into();
                    return Ok((file::describe(&bytes)?, bytes));
                }
                Ok(_) => break,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if fabric_storage::is_bad_sector(&error) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Err(FileError::Mismatch)
    }
}
