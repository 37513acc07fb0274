//! A file that appears whole, or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fabric_schemas::{Code, MhsError};
use tempfile::NamedTempFile;

use super::Failure;

/// Until [`Self::commit`], whatever is at the destination stays as it is.
pub struct Staged {
    file: NamedTempFile,
    destination: PathBuf,
}

impl Staged {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        let unusable = |why: String| {
            let message = format!("cannot write {}: {why}", path.display());
            Failure::usage(message, "Name a file in a folder that you may write to.")
        };
        // Through a link, it is the link's target that is replaced.
        let destination = (fs::canonicalize(path).or_else(|_| std::path::absolute(path)))
            .map_err(|error| unusable(error.to_string()))?;
        let existing = fs::metadata(&destination).ok();
        if existing
            .as_ref()
            .is_some_and(|existing| !existing.is_file())
        {
            return Err(unusable("it is not a regular file".to_owned()));
        }
        let mut builder = tempfile::Builder::new();
        if let Some(existing) = existing {
            builder.permissions(existing.permissions());
        }
        let file = (builder
            .prefix(".labfabric-")
            .tempfile_in(folder(&destination)))
        .map_err(|error| unusable(error.to_string()))?;
        Ok(Self { file, destination })
    }

    /// For its owner alone, whoever could read the file that it replaces.
    pub fn create_secret(path: &Path) -> Result<Self, Failure> {
        let staged = Self::create(path)?;
        let closed = staged
            .file
            .as_file()
            .set_permissions(Permissions::from_mode(0o600));
        closed.map_err(|error| failed(&staged.destination, &error))?;
        Ok(staged)
    }

    pub fn read_back(&self) -> Result<File, Failure> {
        self.file
            .reopen()
            .map_err(|error| failed(&self.destination, &error))
    }

    /// The file, with nothing in it.
    pub fn start_over(&self) -> io::Result<File> {
        let file = self.file.reopen()?;
        file.set_len(0).map(|()| file)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.write_with(|file| file.write_all(bytes))
    }

    pub fn write_with<T>(
        &mut self,
        write: impl FnOnce(&mut File) -> io::Result<T>,
    ) -> Result<T, Failure> {
        write(self.file.as_file_mut()).map_err(|error| failed(&self.destination, &error))
    }

    /// A nameless file on the same disk. The system's temporary folder may be in memory.
    pub fn scratch(&self) -> Result<File, Failure> {
        let file = tempfile::tempfile_in(folder(&self.destination));
        file.map_err(|error| failed(&self.destination, &error))
    }

    pub fn commit(self) -> Result<(), Failure> {
        let Self { file, destination } = self;
        (file.as_file().sync_all())
            .and_then(|()| Ok(file.persist(&destination)?))
            .and_then(|_| File::open(folder(&destination))?.sync_all())
            .map_err(|error| failed(&destination, &error))
    }
}

fn folder(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn failed(destination: &Path, error: &io::Error) -> Failure {
    let message = format!("cannot write {}: {error}", destination.display());
    let error = MhsError::new(Code::Internal, message);
    error.remedy("Check the disk and its free space.").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_file_stands_until_the_new_one_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record");
        fs::write(&path, "old").unwrap();
        let stage = || {
            let mut staged = Staged::create(&path).unwrap();
            staged.write(b"new").unwrap();
            staged
        };
        drop(stage());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        stage().commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert!(Staged::create(folder.path()).is_err());
    }
}
