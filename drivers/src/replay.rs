//! A read-only device that shows what an evidence file recorded of another (FID-021 to FID-028).
//!
//! The file's hash chain is checked, and every state against its receipt. Its signatures are
//! not: that takes the facility's CA, and is what `labfabric evidence verify` does.

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use async_trait::async_trait;
use fabric_envelope::contract::{Checked, Contract};
use fabric_envelope::site_limits::Overlay;
use fabric_evidence::{follow_receipt, read_pages};
use fabric_schemas::chain::Head;
use fabric_schemas::manifest::{
    Description, Determinism, DeterminismKind, DeviceState, Estop, Fidelity, FidelityLevel,
    Manifest, Mode, Provenance, Quality, ResetSupport, SafeState, Safety,
};
use fabric_schemas::purpose::TEST_HOOKS;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, Code, DeviceId, ResourceId, json};
use fabric_source::Mistake;
use serde::Deserialize;

use crate::{Driver, DriverError, Execution, Output, Recording, Sample};

/// The file is streamed, so this bounds only how long a bench takes to start.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// The states are held in memory.
const MAX_STATES: usize = 100_000;
const MAX_STATE_BYTES: usize = 16 << 20;
const SHORTER: &str = "replay one page of it, from `mhs.evidence.export` with a `limit`";

pub struct Replay {
    description: Description,
    /// Never empty.
    recording: Recording,
}

impl Replay {
    pub fn load(evidence_file: &Path, device: &DeviceId) -> Result<Self, Mistake> {
        let mistake = |why: String| Mistake::new(evidence_file.display().to_string(), why);
        let opened = File::open(evidence_file).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (length, file) = opened.map_err(|error| mistake(format!("cannot read it: {error}")))?;
        if length > MAX_FILE_BYTES {
            return Err(mistake(format!(
                "it is over {} MiB; {SHORTER}",
                MAX_FILE_BYTES >> 20
            )));
        }
        Self::play(BufReader::new(file.take(MAX_FILE_BYTES)), device).map_err(mistake)
    }

    fn play(evidence: impl BufRead, device: &DeviceId) -> Result<Self, String> {
        let (mut end, mut tape) = (None::<Head>, History::default());
        for page in read_pages(evidence) {
            let page = page.map_err(|error| error.message.clone())?;
            if end.is_none() && page.truncation.is_some() {
                return Err(
                    "it starts in the middle of the history; export from the beginning".to_owned(),
                );
            }
            let head = end.get_or_insert(page.genesis.genesis_document.head());
            for text in &page.receipts {
                let receipt =
                    follow_receipt(text.get(), head).map_err(|error| error.message.clone())?;
                if receipt.device_id == *device {
                    tape.record(receipt)
                        .map_err(|why| format!("receipt {}: {why}", head.seq))?;
                }
            }
            if head.digest != page.head_digest {
                return Err(format!(
                    "receipts are missing after receipt {}; export it again",
                    head.seq
                ));
            }
        }
        let recorded = tape.contract.filter(|_| !tape.states.is_empty());
        let Some((contract, end)) = recorded.zip(end) else {
            return Err(format!(
                "it records no state of {device}; check the id against `labfabric devices`"
            ));
        };
        Ok(Self {
            description: as_replay(contract.description().clone(), device, end),
            recording: tape.states,
        })
    }
}

/// One device's history, since its resources last changed.
#[derive(Default)]
struct History {
    contract: Option<Contract>,
    states: Recording,
    state_bytes: usize,
}

impl History {
    fn record(&mut self, receipt: Receipt) -> Result<(), String> {
        if let Some(manifest) = receipt
            .output
            .as_ref()
            .filter(|_| receipt.capability_id == CapabilityId::DESCRIBED)
        {
            let manifest = Manifest::deserialize(manifest)
                .map_err(|error| format!("its manifest cannot be read: {error}"))?;
            self.describe(manifest.description, receipt.state_revision_after)?;
        }
        let (Some(contract), Some(revision), Some(mut state)) = (
            &self.contract,
            receipt.state_revision_after,
            receipt.vendor.fabric.state,
        ) else {
            return Ok(());
        };
        if let Some(carried) = receipt.vendor.fabric.carried {
            // Its values were too many for the receipt.
            if carried.state.is_empty() {
                return Ok(());
            }
            for (resource, fields) in carried.state {
                state.entry(resource).or_default().extend(fields);
            }
        }
        if receipt
            .state_hash_after
            .is_some_and(|hash| hash != contract.state_hash(&state))
        {
            return Err(
                "its state contradicts its state_hash_after, so the recording is corrupt"
                    .to_owned(),
            );
        }
        // Only a hash ties a state to its receipt, so a state without one is skipped.
        if receipt.state_hash_after.is_none() || self.states.contains_key(&revision) {
            return Ok(());
        }
        // A write does not read the fields that change by themselves, so they have no value here.
        for resource in &contract.description().resources {
            let drifting = resource.hash_exclusions.iter();
            let drifting = drifting.map(|pointer| pointer.trim_start_matches('/'));
            let fields = state.entry(resource.resource_id.clone()).or_default();
            for field in drifting.filter(|it| resource.fields().any(|(name, _)| name == it)) {
                fields.entry(field).or_insert(serde_json::Value::Null);
            }
        }
        self.state_bytes += json::to_raw(&state).get().len();
        if self.states.len() == MAX_STATES || self.state_bytes > MAX_STATE_BYTES {
            let mib = MAX_STATE_BYTES >> 20;
            return Err(format!(
                "a replay holds at most {MAX_STATES} states and {mib} MiB; {SHORTER}"
            ));
        }
        self.states.insert(revision, state);
        Ok(())
    }

    /// New limits leave the history valid. Other resources, or revisions that start over, do not.
    fn describe(&mut self, description: Description, revision: Option<u64>) -> Result<(), String> {
        let contract = Contract::compile(description, &Overlay::default())
            .map_err(|error| error.message.clone())?;
        let same_resources =
            |old: &Contract| old.description().resources == contract.description().resources;
        let continues = self.states.keys().next_back().copied() < revision;
        if !(continues && self.contract.as_ref().is_some_and(same_resources)) {
            *self = Self::default();
        }
        self.contract = Some(contract);
        Ok(())
    }
}

/// The recorded device, without anything that would make it seem live.
fn as_replay(mut device: Description, source: &DeviceId, end: Head) -> Description {
    device.display_name = json::abridge(&format!("Replay of {}", device.display_name), 199);
    device.mode = Mode::Replay;
    device.models = vec![source.clone()];
    device.watchdog_ms = None;
    device.fabric.safe_values.clear();
    device
        .capabilities
        .retain(|binding| !binding.capability_id.matches(TEST_HOOKS));
    device
        .resources
        .iter_mut()
        .for_each(|resource| resource.sampling = None);
    let mut envelope = device.safety.envelope;
    envelope.retain(|key, _| {
        device
            .capabilities
            .iter()
            .any(|binding| binding.capability_id.matches(key))
    });
    device.safety = Safety {
        risk_class: device.safety.risk_class,
        envelope,
        interlocks: Vec::new(),
        requires_permit: Vec::new(),
        estop: Estop::software(None),
        safe_state: SafeState {
            description: "Any: a recording drives nothing.".to_owned(),
            achieved_by: Vec::new(),
        },
    };
    let recorded_gaps = device
        .fidelity
        .into_iter()
        .flat_map(|fidelity| fidelity.gaps);
    let gap = "Only the state as last read at each recorded revision: nothing in between, and no wall-clock pacing.";
    device.fidelity = Some(Fidelity {
        engine: "replay".to_owned(),
        fidelity_level: FidelityLevel::F0,
        determinism: Determinism {
            kind: DeterminismKind::Exact,
            seed_control: None,
            notes: Some("States are served as recorded, never computed.".to_owned()),
        },
        timestep_ms: 0.0,
        realtime_factor: 0.0,
        clock: None,
        reset: ResetSupport::None,
        snapshot_restore: true,
        authority: Default::default(),
        validation: None,
        gaps: [gap.to_owned()].into_iter().chain(recorded_gaps).collect(),
    });
    device.provenance = Some(Provenance {
        adapter_id: Some("labfabric.replay".to_owned()),
        generated_by: Some("labfabric".to_owned()),
        evidence: vec![end.digest.to_string()],
    });
    device
}

#[async_trait]
impl Driver for Replay {
    fn description(&self) -> &Description {
        &self.description
    }

    /// The last recorded state. Earlier ones are in [`Driver::recording`].
    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError> {
        let last = self.recording.values().next_back();
        let Some(state) = last.and_then(|state| state.get(resource)) else {
            return Err(DriverError::Failed(
                Code::ResourceUnknown,
                format!("the recording has no resource {resource}"),
            ));
        };
        let unusable = state.iter().filter(|(_, value)| value.is_null());
        Ok(Sample {
            quality: unusable
                .map(|(field, _)| (field.clone(), Quality::Bad))
                .collect(),
            ..state.clone().into()
        })
    }

    async fn execute(&self, _: &Checked, _: &Execution) -> Result<Output, DriverError> {
        Err(read_only())
    }

    async fn stop(&self) -> Result<(), DriverError> {
        Ok(())
    }

    async fn restore(&self, _: &DeviceState) -> Result<(), DriverError> {
        Err(read_only())
    }

    fn recording(&self) -> Option<&Recording> {
        Some(&self.recording)
    }
}

fn read_only() -> DriverError {
    DriverError::Failed(Code::ReadOnly, "a recording cannot be changed".to_owned())
}
