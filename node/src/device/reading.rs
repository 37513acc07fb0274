//! Reading a device, and announcing what changed.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fabric_drivers::{DriverError, Sample};
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::manifest::{Authority, DeviceState, Mode, ReadingSource};
use fabric_schemas::reading::{FieldReading, Reading, ReadingNotes};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, Digest, MhsError, Object, ResourceId, Timestamp, json};
use futures::FutureExt;
use futures::future::join_all;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Device, Live, contained};
use crate::envelope::{Interlocks, Readings};

/// No read of an instrument waits longer, whatever its driver does.
const READ_LIMIT: Duration = Duration::from_secs(10);
/// An interlock that takes longer to read counts as unknown.
const INTERLOCK_LIMIT: Duration = Duration::from_secs(2);
/// A larger state is left out of receipts, which keep only its hash.
const MAX_RECORDED_STATE_BYTES: usize = 64 * 1024;

/// Every resource, read at about one time.
pub struct Look {
    pub readings: Readings,
    pub began: Instant,
    aged: Instant,
}

impl Look {
    /// One that read nothing.
    pub fn blind() -> Self {
        Self {
            readings: Readings::new(),
            began: Instant::now(),
            aged: Instant::now(),
        }
    }

    /// Brings every sample's age up to now.
    pub fn age(&mut self) {
        let now = Instant::now();
        for sample in self.readings.values_mut().flatten() {
            sample.age += now - self.aged;
        }
        self.aged = now;
    }

    pub fn state(&self) -> Result<DeviceState, MhsError> {
        let readings = self.readings.iter();
        let states = readings.map(|(resource, reading)| match reading {
            Ok(sample) => Ok((resource.clone(), sample.state.clone())),
            Err(error) => Err(error.clone()),
        });
        states.collect()
    }
}

impl Device {
    pub async fn sample(&self, resource: &ResourceId) -> Result<Sample, MhsError> {
        let sample = self.try_to_sample(resource).await;
        let is_offline = sample
            .as_ref()
            .is_err_and(|it| it.code == Code::DeviceOffline);
        self.seat
            .is_unreachable
            .store(is_offline, Ordering::Relaxed);
        sample
    }

    async fn try_to_sample(&self, resource: &ResourceId) -> Result<Sample, MhsError> {
        let failure = match timeout(READ_LIMIT, contained(self.driver.read(resource))).await {
            Ok(Ok(sample)) => {
                self.rules.contract.check_state(resource, &sample.state)?;
                return Ok(sample);
            }
            Ok(Err(failure)) => failure,
            Err(_) => DriverError::Unreachable(format!("no answer in {READ_LIMIT:?}")),
        };
        let code = match &failure {
            DriverError::Failed(code, _) => code.clone(),
            DriverError::Busy(_) => Code::DeviceBusy,
            _ => Code::DeviceOffline,
        };
        Err(MhsError::new(
            code,
            format!("`{resource}` cannot be read: {failure}"),
        ))
    }

    pub async fn look(&self) -> Look {
        let blind = Look::blind();
        let resources = self.description().resources.iter();
        let reads = resources.map(|resource| async {
            let id = &resource.resource_id;
            (id.clone(), self.sample(id).await)
        });
        Look {
            readings: join_all(reads).await.into_iter().collect(),
            ..blind
        }
    }

    /// None unless every resource was read.
    pub fn hash(&self, look: &Look) -> Option<Digest> {
        let state = look.state().ok().filter(|state| !state.is_empty())?;
        Some(self.rules.contract.state_hash(&state))
    }

    /// Whatever is not reported in time is missing, and so unknown.
    pub async fn interlocks(&self, deadline: Instant) -> Interlocks {
        if self.description().safety.interlocks.is_empty() {
            return Interlocks::new();
        }
        let deadline = deadline.min(Instant::now() + INTERLOCK_LIMIT);
        let read = AssertUnwindSafe(self.driver.interlocks()).catch_unwind();
        match timeout_at(deadline, read).await {
            Ok(Ok(states)) => states,
            _ => Interlocks::new(),
        }
    }

    /// Enters in a receipt what a command left behind, and announces it.
    pub fn record_state(&self, live: &mut Live, receipt: &mut Receipt, after: &Look) {
        for (resource, reading) in &after.readings {
            if let Ok(sample) = reading {
                self.announce_state(live, resource, &sample.state, after.began);
            }
        }
        receipt.state_hash_after = self.hash(after);
        if receipt.state_revision_after != receipt.state_revision_before {
            receipt.vendor.fabric.state = recordable(after);
        }
    }

    /// Reads every resource for the sake of those who subscribe.
    pub async fn refresh(&self) -> Look {
        let look = self.look().await;
        for (resource, reading) in &look.readings {
            if let Ok(sample) = reading {
                self.notice(resource, &sample.state, look.began);
            }
        }
        look
    }

    /// Announces a change that no command accounts for. While a short command acts, that
    /// command announces it, with the revision that it makes.
    pub(super) fn notice(&self, resource: &ResourceId, state: &Object, began: Instant) {
        let mut live = self.seat.live.lock();
        if live.acting().all(|operation| operation.nature.long_running) {
            self.announce_state(&mut live, resource, state, began);
        }
        if !self.description().fabric.safe_values.is_empty() && self.note_showing(&mut live) {
            self.seat.changed.send_replace(());
        }
    }

    fn announce_state(&self, live: &mut Live, id: &ResourceId, state: &Object, began: Instant) {
        match live.announced.get_mut(id) {
            Some((newest, _)) if *newest > began => {}
            Some((newest, known)) if known == state => *newest = began,
            _ => {
                live.announced.insert(id.clone(), (began, state.clone()));
                if self.bench.events.wanted(self.id(), &[Stream::State]) {
                    let event = self.state_event(Stream::State, id, state, live.revision);
                    self.bench.events.publish(event, None);
                }
            }
        }
    }

    pub(super) fn state_event(
        &self,
        stream: Stream,
        resource: &ResourceId,
        state: &Object,
        revision: u64,
    ) -> Event {
        Event {
            resource_id: Some(resource.clone()),
            revision: Some(revision),
            state_hash: Some(self.rules.contract.resource_hash(resource, state)),
            ..self.event(stream, Value::Object(state.clone()))
        }
    }

    /// Serves `mhs.resource.read`.
    pub async fn read(
        &self,
        resource: &ResourceId,
        seek: Option<u64>,
        deadline: Instant,
    ) -> Result<Reading, MhsError> {
        if self.description().resource(resource).is_none() {
            let message = format!("{} has no resource `{resource}`", self.id());
            return Err(MhsError::new(Code::ResourceUnknown, message));
        }
        // Taken first: a revision older than its state can only make a stale write fail.
        let revision = seek.unwrap_or_else(|| self.live().revision);
        let (began, now) = (Instant::now(), self.bench.now());
        let sample = match seek {
            Some(revision) => self.seek(resource, revision)?,
            None => {
                let sample = timeout_at(deadline, self.sample(resource)).await;
                let sample = sample.map_err(|_| read_timed_out())??;
                self.notice(resource, &sample.state, began);
                sample
            }
        };
        let sampled_at = Timestamp::from_ms(now.as_ms().saturating_sub(millis(sample.age)));
        let note = |field: &String| FieldReading {
            sampled_at,
            source: self.source(resource),
            quality: sample.quality.get(field).copied().unwrap_or_default(),
        };
        let readings = sample.state.keys().map(|f| (f.clone(), note(f))).collect();
        Ok(Reading {
            revision,
            state_hash: self.rules.contract.resource_hash(resource, &sample.state),
            state: sample.state,
            sampled_at,
            fabric: ReadingNotes { readings },
        })
    }

    fn source(&self, resource: &ResourceId) -> ReadingSource {
        let description = self.description();
        let authority = (description.fidelity.as_ref()).and_then(|f| f.authority.get(resource));
        match (description.mode, authority) {
            (Mode::Replay, _) => ReadingSource::Recording,
            (Mode::Simulated, _) | (_, Some(Authority::Model)) => ReadingSource::Model,
            _ => ReadingSource::Instrument,
        }
    }
}

/// The state as a receipt may hold it.
pub(super) fn recordable(look: &Look) -> Option<DeviceState> {
    look.state().ok().filter(|state| {
        let text = json::to_raw(state);
        !state.is_empty()
            && text.get().len() <= MAX_RECORDED_STATE_BYTES
            && json::parse(text.get().as_bytes()).is_ok()
    })
}

pub(super) fn read_timed_out() -> MhsError {
    let message = "the instrument did not answer before the deadline";
    MhsError::new(Code::OutcomeTimeout, message)
        .reason("deadline_exceeded")
        .remedy("Read again, with a longer `deadline_ms`.")
        .may_retry()
}
