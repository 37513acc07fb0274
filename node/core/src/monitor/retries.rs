//! What is tried again until the instrument answers: a stop, and the readback of an unknown outcome.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fabric_schemas::CommandId;
use fabric_schemas::backoff::Backoff;

use crate::context::Context;
use crate::device::Device;
use crate::query::{Refile, SettleByReading};
use crate::safety::safe_state;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);

/// The wait before the next attempt.
struct Pause {
    backoff: Backoff,
    until: Option<Instant>,
}

impl Pause {
    fn new(cx: &mut Context) -> Self {
        Self {
            backoff: Backoff::new(FIRST_RETRY, SLOWEST_RETRY, cx.new_seed()),
            until: None,
        }
    }

    /// A pause begins with the first call after the last one ended, and is longer than that.
    fn wait(&mut self, cx: &mut Context) -> Option<()> {
        let until = (self.until).get_or_insert_with(|| cx.after(self.backoff.next_delay()));
        cx.wait_until(*until)?;
        self.until = None;
        Some(())
    }

    fn reset(&mut self) {
        self.backoff.reset();
        self.until = None;
    }
}

/// CORE-077: a failed stop is tried again until it succeeds or the device is reset.
pub struct StopRetry(Pause);

impl StopRetry {
    pub fn new(cx: &mut Context) -> Self {
        Self(Pause::new(cx))
    }

    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) {
        if !device.ledger().owes_safe_state {
            self.0.reset();
            safe_state::confirm(device, cx);
        } else if !device.stop_path.is_running() && self.0.wait(cx).is_some() {
            device.stop_path.start(&device.instrument, cx);
        }
    }
}

/// Settles unknown outcomes by reading, as soon as the device answers again.
pub struct ReadbackRetry {
    pause: Pause,
    /// Those that no reading can settle.
    inconclusive: BTreeSet<CommandId>,
    /// Those that this round has yet to try.
    round: Vec<CommandId>,
    /// The instrument or the disk has failed in this round.
    has_failed: bool,
    current: Option<(CommandId, Attempt)>,
}

enum Attempt {
    LookingUp(Refile),
    Reading(Box<SettleByReading>),
}

impl ReadbackRetry {
    pub fn new(cx: &mut Context) -> Self {
        Self {
            pause: Pause::new(cx),
            inconclusive: BTreeSet::new(),
            round: Vec::new(),
            has_failed: false,
            current: None,
        }
    }

    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        loop {
            if let Some((id, attempt)) = &mut self.current {
                match attempt.poll(device, cx)? {
                    true => drop(self.inconclusive.insert(*id)),
                    false => self.has_failed = true,
                }
                self.current = None;
                if self.round.is_empty() {
                    self.end_round(device);
                }
            }
            if self.round.is_empty() {
                let listed = device.ledger().unsettled.iter().map(|it| it.command_id);
                let untried = listed.filter(|id| !self.inconclusive.contains(id));
                untried.clone().next()?;
                self.pause.wait(cx)?;
                self.round = untried.rev().collect();
            }
            let id = self.round.pop()?;
            self.current = Some((id, Attempt::LookingUp(Refile::begin(device, id, cx))));
        }
    }

    fn end_round(&mut self, device: &Device) {
        (self.inconclusive).retain(|id| device.ledger().disturbance_of(*id).is_some());
        if !std::mem::take(&mut self.has_failed) {
            self.pause.reset();
        }
    }
}

impl Attempt {
    /// False if a later attempt might still settle it.
    fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<bool> {
        loop {
            *self = match self {
                Self::LookingUp(lookup) => {
                    let Ok(unknown) = lookup.poll(device, cx)? else {
                        return Some(false);
                    };
                    match SettleByReading::begin(device, unknown, None, cx) {
                        Some(reading) => Self::Reading(Box::new(reading)),
                        None => return Some(true),
                    }
                }
                Self::Reading(reading) => return Some(reading.poll(device, cx)?.is_ok()),
            };
        }
    }
}
