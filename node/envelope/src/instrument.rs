//! What a driver tells its bench: readings, results, failures, and where its instrument is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use fabric_schemas::manifest::{DeviceState, Quality};
use fabric_schemas::{Code, Digest, Object, ResourceId};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A recorded device's state at each of its revisions.
pub type Recording = BTreeMap<u64, DeviceState>;

/// One resource's state, as just read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// A field with no usable value is null.
    pub state: Object,
    /// The fields that are not `GOOD`.
    pub quality: BTreeMap<String, Quality>,
    /// Why they are not, where the driver knows.
    pub reasons: BTreeMap<String, String>,
    /// Those of them that were read without a fault, and that the instrument gives as not valid.
    pub declared_invalid: BTreeSet<String>,
    /// How old the values already were when the read began.
    pub age: Duration,
}

impl From<Object> for Sample {
    fn from(state: Object) -> Self {
        Self {
            state,
            ..Self::default()
        }
    }
}

/// What a bench's sampler asks of a driver.
#[derive(Clone, Debug)]
pub struct SampleRead {
    pub resource: ResourceId,
    /// With none, it only asks whether the instrument answers.
    pub fields: BTreeSet<String>,
    /// The fields of all resources that must not be read for it.
    pub exempt: BTreeMap<ResourceId, Vec<String>>,
}

/// What a command produced. For a write the bench fills in the value itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    pub value: Value,
    pub artifacts: Vec<Artifact>,
    /// The seed that the outcome depends on.
    pub seed: Option<u64>,
    /// Fields that were read after a write, to see that it had arrived. The bench need not read
    /// them again.
    pub shown: Option<Object>,
}

impl From<Value> for Output {
    fn from(value: Value) -> Self {
        Self {
            value,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Artifact {
    pub name: String,
    pub media_type: String,
    pub bytes: Blob,
}

/// Bytes that may be too many to hold in memory.
#[derive(Clone, Debug)]
pub struct Blob {
    digest: Digest,
    size: usize,
    source: Arc<dyn BlobSource>,
}

/// Where a [`Blob`]'s bytes are. Reading may wait for a disk, so the core never does.
pub trait BlobSource: fmt::Debug + Send + Sync {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()>;
}

impl BlobSource for Vec<u8> {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let part = self.get(offset..offset + out.len());
        out.copy_from_slice(part.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

impl Blob {
    pub fn new(digest: Digest, size: usize, source: impl BlobSource + 'static) -> Self {
        Self {
            digest,
            size,
            source: Arc::new(source),
        }
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Up to `most` bytes from `offset`.
    pub fn read(&self, offset: usize, most: usize) -> io::Result<Vec<u8>> {
        let mut part = vec![0; self.size.saturating_sub(offset).min(most)];
        self.source.read_at(offset, &mut part).map(|()| part)
    }
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(Digest::of_bytes(&bytes), bytes.len(), bytes)
    }
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

/// Each variant is a claim about what the instrument did, and becomes a receipt's status.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DriverError {
    /// Nothing was actuated: the instrument could not be reached. `rejected`.
    #[error("{0}")]
    Unreachable(String),
    /// Nothing was actuated: the instrument is occupied. `rejected`.
    #[error("{0}")]
    Busy(String),
    /// Nothing was actuated: the input cannot be sent faithfully. `rejected`, `INPUT_INVALID`.
    #[error("{0}")]
    Invalid(String),
    /// The instrument said that it failed, or answered a query with nonsense. `failed`.
    #[error("{1}")]
    Failed(Code, String),
    /// Something was sent, and what came of it is not known. `unknown`.
    #[error("{0}")]
    Unknown(String),
    /// It ended because it was cancelled. `cancelled`.
    #[error("cancelled")]
    Cancelled,
}

/// Where an instrument is. Store it as it is. `==` is too strict to recognise an instrument,
/// because one can have several addresses.
///
/// A serial port is kept as it was written, and its links are followed only when two places are
/// compared. A stored `/dev/ttyUSB0` for a `/dev/serial/by-id/…` name could be another
/// instrument's port after the next boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    address: String,
    /// What sets it apart from other instruments at that address: a Modbus unit, or the topics,
    /// paths or nodes that its commands go to. They are digests, because a path may hold a key.
    /// With none, it has the address to itself.
    parts: BTreeSet<String>,
}

impl Place {
    pub fn new(address: impl ToString, parts: impl IntoIterator<Item = String>) -> Self {
        let digest = |part: String| {
            let [a, b, c, d, e, f, g, h, ..] = Digest::of_bytes(part.as_bytes()).0;
            format!("{:016x}", u64::from_be_bytes([a, b, c, d, e, f, g, h]))
        };
        Self {
            address: address.to_string(),
            parts: parts.into_iter().map(digest).collect(),
        }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Whether the two would be one instrument if they had one address. One part in common is
    /// enough, so a profile can gain and lose commands.
    pub fn overlaps(&self, other: &Self) -> bool {
        let is_whole = self.parts.is_empty() || other.parts.is_empty();
        is_whole || !self.parts.is_disjoint(&other.parts)
    }
}
