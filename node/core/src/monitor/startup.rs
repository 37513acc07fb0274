//! A device enters service: it finishes what was left undone, is read, and the record is told.

use std::time::{Duration, Instant};

use fabric_schemas::{CapabilityId, json};
use serde_json::json;

use crate::context::{Context, Ticket};
use crate::device::{Device, PendingScan, RunWait, Scan};
use crate::journal::{Entry, Filing};
use crate::safety::{safe_state, trips};

/// An instrument that takes longer is served without having been read.
const FIRST_READ: Duration = Duration::from_millis(250);

pub struct Startup {
    at: Instant,
    phase: Phase,
    introduction: Option<Ticket>,
    is_ready: bool,
}

enum Phase {
    Waiting,
    Securing(Option<RunWait>),
    Reading { scan: PendingScan, revision: u64 },
    Done,
}

impl Startup {
    pub fn new(at: Instant) -> Self {
        Self {
            at,
            phase: Phase::Waiting,
            introduction: None,
            is_ready: false,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// None until the device has been introduced. A slow instrument's state follows in a second receipt.
    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        let scan = self.poll_read(device, cx).flatten();
        if self.introduction.is_none() {
            if !matches!(self.phase, Phase::Done) {
                cx.wait_until(self.at + FIRST_READ)?;
            }
            let entry = introduce(device, scan.as_ref(), cx);
            self.introduction = Some(device.commit(entry, cx));
        } else if scan.is_some() {
            let entry = introduce(device, scan.as_ref(), cx);
            device.record.save(entry, cx);
        }
        if !self.is_ready {
            // Stops are served even if the disk refuses it.
            self.is_ready = self.introduction.as_mut()?.poll(cx).is_some();
        }
        Some(())
    }

    /// It gives the first reading once, if that may stand in the record.
    fn poll_read(&mut self, device: &mut Device, cx: &mut Context) -> Option<Option<Scan>> {
        loop {
            self.phase = match &mut self.phase {
                Phase::Waiting => {
                    cx.wait_until(self.at)?;
                    Phase::Securing(resume_stop(device, cx))
                }
                Phase::Securing(run) => {
                    if let Some(run) = run {
                        let _in_its_own_receipt = device.stop_path.result(*run, cx)?;
                    }
                    Phase::Reading {
                        scan: device.instrument.scan(cx),
                        revision: device.record.revision,
                    }
                }
                Phase::Reading { scan, revision } => {
                    let scan = scan.poll(&mut device.instrument, cx)?;
                    trips::notice_scan(device, &scan, cx);
                    // A state stands in the record only under the revision at which it was read.
                    let is_current = device.open.is_empty() && *revision == device.record.revision;
                    self.phase = Phase::Done;
                    return Some((is_current && scan.is_whole()).then_some(scan));
                }
                Phase::Done => return None,
            };
        }
    }
}

/// Nobody watched the instrument while its bench was down, so a latched one is stopped again.
/// A stop that cannot be undone is the exception: repeating it would bar the reset for good.
fn resume_stop(device: &mut Device, cx: &mut Context) -> Option<RunWait> {
    let is_repeatable = device.description().safety.estop.terminal.is_none();
    let reason = if device.ledger().owes_safe_state {
        "the bench restarted before the device was known to be safe"
    } else if device.ledger().latch.is_some() && is_repeatable {
        "the device is latched, and its stop is confirmed anew"
    } else {
        return None;
    };
    Some(safe_state::secure_unasked(device, reason, cx))
}

/// The receipt holds the manifest and the configuration's files, if the record lacks them.
/// It also makes the revision durable, and a replay starts from it.
pub fn introduce(device: &mut Device, scan: Option<&Scan>, cx: &mut Context) -> Entry {
    let mut receipt = device.own_receipt(CapabilityId::DESCRIBED, json!({}), cx);
    let installed = device.installed().clone();
    let instance = (device.contract().digest(), installed.manifest.instance_id);
    let configuration = device.configuration();
    let ledger = device.record.ledger_mut();
    if ledger.instance.replace(instance) != Some(instance) {
        receipt.output = Some(json::to_value(&installed.manifest));
    }
    if ledger.configuration.replace(configuration) != Some(configuration) {
        let files = installed.config.files.clone();
        (receipt.vendor.other).insert("configuration".to_owned(), files);
    }
    receipt.state_hash_after = scan.and_then(|it| it.hash(device.contract()));
    receipt.vendor.fabric.state = scan.and_then(Scan::recordable);
    device.advance_revision(&mut receipt, false);
    Entry::receipt(receipt, Filing::Note)
}
