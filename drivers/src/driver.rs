//! What a bench needs from an instrument.
//!
//! A driver translates. It never checks a limit, clamps a value, repeats an actuation or
//! writes a receipt: the bench does the first and last, and nobody does the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{Description, DeviceState, InterlockState, Quality};
use fabric_schemas::receipt::Progress;
use fabric_schemas::{Code, Object, ResourceId};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

/// Any method may be called while others run, and any future may be dropped unfinished.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Known without reaching the instrument, so that a missing one delays nothing.
    fn description(&self) -> &Description;

    /// Reads one resource's present state.
    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError>;

    /// Carries out one command and returns when its effect is complete.
    ///
    /// Nothing may be actuated once `execution` is cancelled: a driver checks that while it
    /// holds whatever [`Driver::stop`] needs to send, so no actuation can follow a stop.
    /// A cancelled command returns promptly; the bench then calls `stop`.
    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError>;

    /// What can be read of a command's outputs after it was cancelled or failed, such as how much
    /// of a dose went in. The bench asks once it has made the device safe.
    async fn outputs_so_far(&self, _command: &Checked) -> Object {
        Object::new()
    }

    /// The native stop: halts the instrument and leaves it in its declared safe state.
    /// It goes ahead of everything else that wants the instrument, and may be repeated.
    async fn stop(&self) -> Result<(), DriverError>;

    /// Undoes a latch that `stop` set in the instrument. It resumes nothing. The bench calls it
    /// after its own latch is reset, and after a safe state that did not latch.
    async fn release(&self) -> Result<(), DriverError> {
        Ok(())
    }

    /// Whether it has given up on its process, so that only a new driver will do.
    fn is_quarantined(&self) -> bool {
        false
    }

    /// The declared interlocks, by id. One that is missing counts as unknown.
    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        BTreeMap::new()
    }

    /// Replaces the whole state. Only asked of a device that declares `snapshot_restore`.
    async fn restore(&self, _state: &DeviceState) -> Result<(), DriverError> {
        Err(DriverError::Failed(
            Code::RestoreUnsupported,
            "this device cannot be restored".into(),
        ))
    }

    /// What a `replay` device plays.
    fn recording(&self) -> Option<&Recording> {
        None
    }
}

/// A recorded device's state at each of its revisions.
pub type Recording = BTreeMap<u64, DeviceState>;

/// One resource's state, as just read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// A field with no usable value is null.
    pub state: Object,
    /// The fields that are not `GOOD`.
    pub quality: BTreeMap<String, Quality>,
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

/// What a command produced. For a write the bench fills in the value itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    pub value: Value,
    pub artifacts: Vec<Artifact>,
    /// The seed that the outcome depends on.
    pub seed: Option<u64>,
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
    pub bytes: Vec<u8>,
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

/// A running command's line to its bench.
#[derive(Clone)]
pub struct Execution {
    cancel: CancellationToken,
    report: Arc<dyn Fn(Progress) + Send + Sync>,
}

impl Execution {
    pub fn new(
        cancel: CancellationToken,
        report: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Self {
        Self {
            cancel,
            report: Arc::new(report),
        }
    }

    /// One that nobody watches or cancels.
    pub fn unattended() -> Self {
        Self::new(CancellationToken::new(), drop)
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_cancelled()
    }

    pub async fn cancelled(&self) {
        self.cancel.cancelled().await;
    }

    pub fn report(&self, progress: Progress) {
        (self.report)(progress);
    }
}
