//! A folder that one `init` or `up` has to itself.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use tempfile::NamedTempFile;

pub struct Folder {
    /// Absolute, and text, because it goes into JSON, TOML and command lines.
    path: String,
    /// Holds the lock, which ends with the process however that ends.
    handle: File,
}

#[derive(Clone, Copy)]
pub enum Readers {
    Anyone = 0o644,
    Owner = 0o600,
}

impl Folder {
    /// Creates the folder if need be, and locks it.
    pub fn claim(path: &Path) -> anyhow::Result<Self> {
        let open = || -> io::Result<_> {
            fs::create_dir_all(path)?;
            Ok((path.canonicalize()?, File::open(path)?))
        };
        let (path, handle) =
            open().with_context(|| format!("cannot use {} as a folder", path.display()))?;
        let Some(path) = path
            .to_str()
            .filter(|text| !text.contains(char::is_control))
        else {
            bail!("the path {path:?} is not plain text; choose another folder");
        };
        match handle.try_lock() {
            Ok(()) => Ok(Self {
                path: path.to_owned(),
                handle,
            }),
            Err(TryLockError::WouldBlock) => bail!(
                "{path} is in use by another `labfabric up` or `init`; \
                 stop that one, or choose another folder"
            ),
            Err(TryLockError::Error(error)) => bail!("cannot lock {path}: {error}"),
        }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// The absolute path of something inside.
    pub fn at(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    pub fn has(&self, name: &str) -> bool {
        Path::new(&self.at(name)).exists()
    }

    /// Refuses to go on if that would overwrite a file of someone else's.
    pub fn expect_none_of(&self, names: &[&str]) -> anyhow::Result<()> {
        match names.iter().find(|name| self.has(name)) {
            Some(name) => bail!("{} exists already; choose an empty folder", self.at(name)),
            None => Ok(()),
        }
    }

    /// Replaces a file whole and durably: a crash leaves the old text or the new.
    pub fn write(&self, name: &str, text: &str, readers: Readers) -> anyhow::Result<()> {
        let target = self.at(name);
        let write = || -> io::Result<()> {
            let parent = Path::new(&target).parent().unwrap_or(self.path.as_ref());
            fs::create_dir_all(parent)?;
            let mut draft = NamedTempFile::new_in(parent)?;
            draft.write_all(text.as_bytes())?;
            draft
                .as_file()
                .set_permissions(Permissions::from_mode(readers as u32))?;
            draft.as_file().sync_all()?;
            draft.persist(&target)?;
            File::open(parent)?.sync_all()
        };
        write().with_context(|| format!("cannot write {target}"))
    }

    /// Durably moves `name`, which is directly inside, to `new_name`.
    pub fn rename(&self, name: &str, new_name: &str) -> anyhow::Result<()> {
        let target = self.at(new_name);
        let rename = || -> io::Result<()> {
            let parent = Path::new(&target).parent().unwrap_or(self.path.as_ref());
            fs::create_dir_all(parent)?;
            fs::rename(self.at(name), &target)?;
            File::open(parent)?.sync_all()?;
            self.handle.sync_all()
        };
        rename().with_context(|| format!("cannot create {target}"))
    }
}
