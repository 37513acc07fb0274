//! Taking a request's echo out of what an RTU bus receives.
//!
//! Many two-wire RS-485 adapters receive their own transmission. A unit confirms a write of one
//! coil or register by repeating the request byte for byte, so there the echo is a perfect
//! answer. Only other requests show whether a port echoes: no unit answers those with a copy.

use std::collections::VecDeque;

#[derive(Default)]
pub struct Echo {
    /// Whether the port echoes. None until a request has shown it.
    is_present: Option<bool>,
    /// The latest request was answered, so `is_present` has proved right.
    is_proven: bool,
    /// Whether the unit's answer to the present request is a copy of it.
    is_ambiguous: bool,
    /// Whether a copy of the present request is still to be taken out.
    is_watching: bool,
    was_heard: bool,
    sent: Vec<u8>,
    /// Received bytes that may be the start of the echo.
    held: Vec<u8>,
    /// Received bytes that are not the echo, for the Modbus client to read.
    pub passed: VecDeque<u8>,
}

impl Echo {
    pub fn is_known(&self) -> bool {
        self.is_present.is_some()
    }

    /// Before a request is sent. Unless the port is known not to echo, the first copy is the echo.
    pub fn begin(&mut self, is_ambiguous: bool) {
        let is_absent = self.is_present == Some(false) && (self.is_proven || is_ambiguous);
        *self = Self {
            is_present: self.is_present,
            is_watching: !is_absent,
            is_ambiguous,
            ..Self::default()
        };
    }

    pub fn note_sent(&mut self, bytes: &[u8]) {
        self.sent.extend(bytes);
    }

    pub fn note_received(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.held.push(byte);
            if self.is_watching && self.held == self.sent {
                self.held.clear();
                (self.is_watching, self.was_heard) = (false, true);
                if !self.is_ambiguous {
                    self.is_present = Some(true);
                }
            } else if !self.is_watching || !self.sent.starts_with(&self.held) {
                // Noise may come ahead of the echo. A frame that began like the request and
                // then differed is the unit's answer, unless the echo is certain to come first.
                self.is_watching &= self.held.len() == 1 || self.is_present == Some(true);
                let may_start_it = self.is_watching && self.sent.first() == Some(&byte);
                let settled = self.held.len() - usize::from(may_start_it);
                self.passed.extend(self.held.drain(..settled));
            }
        }
    }

    pub fn note_answer(&mut self) {
        self.is_proven = true;
        if self.was_heard || !self.is_ambiguous {
            self.is_present = Some(self.was_heard);
        }
    }

    /// Called after a request got no answer. An echo comes even with no unit there, so one that has
    /// not come by now never will.
    pub fn note_silence(&mut self) {
        if !self.is_ambiguous {
            self.is_present.get_or_insert(false);
        }
    }
}
