//! What a bench needs from an instrument.
//!
//! A driver translates. It never checks a limit, clamps a value, repeats an actuation or
//! writes a receipt: the bench does the first and last, and nobody does the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
pub use fabric_envelope::instrument::SampleRead;
pub use fabric_envelope::instrument::{Artifact, DriverError, Output, Recording, Sample};
use fabric_schemas::manifest::{Description, DeviceState, InterlockState};
use fabric_schemas::receipt::Progress;
use fabric_schemas::{Code, Object, ResourceId};
use tokio_util::sync::CancellationToken;

/// Any method may be called while others run, and any future may be dropped unfinished.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Known without reaching the instrument, so that a missing one delays nothing.
    fn description(&self) -> &Description;

    /// Reads one resource's present state.
    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError>;

    /// Reads it for the bench's own checks, as before and after each command. Of the fields that are
    /// not `needed`, a driver may leave out those that are large or slow, and give as `BAD` those
    /// that have lately been silent. With `only`, it may leave out all that are not named there.
    async fn read_briefly(
        &self,
        resource: &ResourceId,
        _needed: &BTreeSet<String>,
        _only: Option<&BTreeSet<String>>,
    ) -> Result<Sample, DriverError> {
        self.read(resource).await
    }

    /// Reads it for the bench's sampler, which must not get in the way of other work. Once
    /// `execution` is cancelled, a driver that holds a line asks nothing more, and gives `Cancelled`.
    /// It gives that too if it has nothing that it may ask.
    async fn sample(
        &self,
        read: &SampleRead,
        _execution: &Execution,
    ) -> Result<Sample, DriverError> {
        match read.fields.is_empty() && read.exempt.contains_key(&read.resource) {
            true => Err(DriverError::Cancelled),
            false => self.read(&read.resource).await,
        }
    }

    /// Empties the instrument's error queue, if it has one, and returns what was in it.
    async fn queued_errors(&self) -> Result<Vec<String>, DriverError> {
        Ok(Vec::new())
    }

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
