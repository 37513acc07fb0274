//! Files that only their owner may read, replaced whole or not at all. Those in JSON have a checksum.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;

use fabric_schemas::{Digest, json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::TrustError;

const VERSION: u32 = 1;

/// A file has one draft, so it takes one writer at a time.
static WRITER: Mutex<()> = Mutex::new(());

#[derive(Serialize, Deserialize)]
struct Versioned {
    version: u32,
    /// The first release wrote none.
    checksum: Option<Digest>,
    #[serde(flatten)]
    content: Value,
}

impl Versioned {
    fn digest(&self) -> Digest {
        Digest::of_bytes(format!("{}{}", self.version, self.content).as_bytes())
    }
}

pub fn write(dir: &Path, name: &str, text: &str) -> Result<(), TrustError> {
    replace(dir, name, text).map_err(|cause| TrustError::File {
        path: dir.join(name),
        cause,
    })
}

fn replace(dir: &Path, name: &str, text: &str) -> io::Result<()> {
    let _one_writer = WRITER.lock();
    if !dir.is_dir() {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        File::open(dir.join(".."))?.sync_all()?;
    }
    let draft = dir.join(format!("{name}.new"));
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600);
    let mut file = options.open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, dir.join(name))?;
    File::open(dir)?.sync_all()
}

pub fn read(path: &Path) -> Result<Option<String>, TrustError> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Err(damaged(path)(cause)),
        Err(cause) => Err(TrustError::File {
            path: path.to_owned(),
            cause,
        }),
    }
}

pub fn write_json(dir: &Path, name: &str, content: &impl Serialize) -> Result<(), TrustError> {
    let mut file = Versioned {
        version: VERSION,
        checksum: None,
        content: json::to_value(content),
    };
    file.checksum = Some(file.digest());
    write(dir, name, json::to_raw(&file).get())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, TrustError> {
    let Some(text) = read(path)? else {
        return Ok(None);
    };
    let file: Versioned = serde_json::from_str(&text).map_err(damaged(path))?;
    if file.checksum.is_some_and(|stated| stated != file.digest()) {
        return Err(damaged(path)("it does not match its checksum"));
    }
    if file.version > VERSION {
        return Err(TrustError::Newer {
            what: path.display().to_string(),
            found: file.version,
            known: VERSION,
        });
    }
    serde_json::from_value(file.content).map_err(damaged(path))
}

pub fn damaged<E: ToString>(path: &Path) -> impl Fn(E) -> TrustError {
    move |cause| TrustError::Damaged {
        path: path.to_owned(),
        cause: cause.to_string(),
    }
}
