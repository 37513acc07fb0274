//! Simulated instruments behind a real socket and a real serial port.
//!
//! They keep their state when a driver goes away, as instruments do.

mod psu;
pub(crate) mod pty;
mod pump;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

pub use self::psu::{Psu, Switcher, Switching};
pub use self::pump::Pump;
use crate::faults::{Fault, Injection};

const MAX_COMMAND_BYTES: u64 = 1024;
const GARBLED: &str = "#\u{7f}~?";
const MAX_LOGGED: usize = 16_384;

/// A command to act, as the instrument itself received it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Actuation {
    pub at: Instant,
    /// The volts that were set, or the microlitres of a dose. Switching an output is 0 or 1.
    pub amount: f64,
    pub fault: Option<Fault>,
}

impl Actuation {
    pub fn took_effect(&self) -> bool {
        self.fault.is_none_or(Fault::acts)
    }
}

/// An instrument's newest actuations or switchings, until someone takes them.
#[derive(Clone)]
pub struct Logbook<T = Actuation>(Arc<Mutex<VecDeque<T>>>);

impl<T> Default for Logbook<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Logbook<T> {
    pub fn take(&self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut *self.0.lock()).into_iter()
    }

    fn enter(&self, entry: T) {
        let mut entries = self.0.lock();
        if entries.len() == MAX_LOGGED {
            entries.pop_front();
        }
        entries.push_back(entry);
    }
}

trait Instrument {
    const COMMAND_END: u8;
    const REPLY_END: &str;

    fn answer(&mut self, command: &str, faults: &mut Faults) -> Option<String>;
}

#[derive(Default)]
struct Faults {
    waiting: Option<Fault>,
    /// The fault that applies to the present command.
    active_fault: Option<Fault>,
    logbook: Logbook,
}

impl Faults {
    /// Takes `name,1` or `name,0`.
    fn inject(&mut self, arguments: &str) -> Option<()> {
        let (name, enabled) = arguments.split_once(',')?;
        let injection = Injection {
            fault: serde_json::from_value(name.into()).ok()?,
            enabled: switch(enabled)?,
        };
        injection.apply(&mut self.waiting);
        Some(())
    }

    /// Lets the waiting fault hit an actuation, and says whether that still takes effect.
    fn let_act(&mut self, amount: f64) -> bool {
        self.active_fault = self.active_fault.or_else(|| self.waiting.take());
        let (at, fault) = (Instant::now(), self.active_fault);
        let actuation = Actuation { at, amount, fault };
        self.logbook.enter(actuation);
        actuation.took_effect()
    }
}

fn switch(word: &str) -> Option<bool> {
    match word.to_ascii_uppercase().as_str() {
        "1" | "ON" => Some(true),
        "0" | "OFF" => Some(false),
        _ => None,
    }
}

/// Answers commands until the other side goes away.
async fn serve_commands<I: Instrument>(
    shared: &Mutex<(I, Faults)>,
    commands: impl AsyncRead + Unpin,
    mut replies: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut commands = BufReader::new(commands);
    // A late reply comes at the worst moment: just ahead of the next one.
    let mut late = None;
    let mut is_whole = true;
    loop {
        let mut line = Vec::new();
        let mut bounded = (&mut commands).take(MAX_COMMAND_BYTES);
        if bounded.read_until(I::COMMAND_END, &mut line).await? == 0 {
            return Ok(());
        }
        // No piece of an overlong command is obeyed.
        let began_whole = std::mem::replace(&mut is_whole, line.ends_with(&[I::COMMAND_END]));
        if !(began_whole && is_whole) {
            continue;
        }
        let (reply, fault) = {
            let (instrument, faults) = &mut *shared.lock();
            let reply = instrument.answer(String::from_utf8_lossy(&line).trim(), faults);
            (reply, faults.active_fault.take())
        };
        let overdue = late.take();
        let reply = match fault {
            None | Some(Fault::Stuck) => reply,
            Some(Fault::LostReceipt | Fault::LostCommand) => None,
            Some(Fault::GarbledReply) => Some(GARBLED.into()),
            Some(Fault::LateReply) => {
                late = reply;
                None
            }
        };
        for reply in overdue.into_iter().chain(reply) {
            replies.write_all((reply + I::REPLY_END).as_bytes()).await?;
        }
    }
}
