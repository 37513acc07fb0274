//! The `text` keys of a profile.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::{Pattern, Template};

/// A profile's `[text]`: how the instrument talks.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub send_terminator: String,
    pub reply_terminator: Option<String>,
    pub prompt: Option<String>,
    pub idle_gap_ms: Option<u32>,
    pub echo: bool,
    pub timeout_ms: u32,
    pub min_gap_ms: u32,
    pub gap_after_set_ms: u32,
    pub startup_ms: u32,
    pub identity: Option<Identity>,
    /// Replies by which the instrument says that it failed.
    pub errors: Vec<Pattern>,
    /// Replies by which it says that it is occupied, and did nothing.
    pub busy: Vec<Pattern>,
}

/// A query whose answer names the instrument, and looks like no other answer.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    pub query: String,
    pub contains: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            send_terminator: "\n".into(),
            reply_terminator: None,
            prompt: None,
            idle_gap_ms: None,
            echo: false,
            timeout_ms: 2000,
            min_gap_ms: 0,
            gap_after_set_ms: 0,
            startup_ms: 0,
            identity: None,
            errors: Vec::new(),
            busy: Vec::new(),
        }
    }
}

pub(super) fn millis(ms: u32) -> Duration {
    Duration::from_millis(ms.into())
}

impl Settings {
    /// What ends a reply, unless a pause does.
    pub(super) fn reply_end(&self) -> Option<&str> {
        let declared = self.prompt.as_deref().or(self.reply_terminator.as_deref());
        self.idle_gap_ms
            .is_none()
            .then_some(declared.unwrap_or("\n"))
    }

    /// Whether the instrument could take `command` for more than one.
    pub fn splits(&self, command: &str) -> bool {
        let end = &self.send_terminator;
        command.contains(['\r', '\n']) || !end.is_empty() && command.contains(end)
    }

    /// How long a stop of so many commands and queries waits by design, at the worst:
    /// it may have to send its commands twice, and get back in step between.
    pub fn stop_waits_ms(&self, commands: usize, queries: usize) -> u64 {
        let after_set = u64::from(self.gap_after_set_ms.max(self.min_gap_ms));
        let for_quiet = match self.identity {
            Some(_) => 0,
            None => u64::from(self.timeout_ms),
        };
        let per_query = u64::from(self.min_gap_ms) + u64::from(self.idle_gap_ms.unwrap_or(0));
        (2 * commands as u64 + 1) * after_set
            + (queries + commands + 1) as u64 * per_query
            + for_quiet
    }
}

/// How one value is asked for, set and spelled.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Field {
    pub query: Option<String>,
    /// The whole reply is the value, if absent.
    pub reply: Option<Pattern>,
    pub set: Option<Template>,
    pub ack: Option<Pattern>,
    /// The instrument's word for each value.
    pub words: BTreeMap<String, String>,
    pub decimals: Option<u8>,
    /// How many of the instrument's units make one of the declared unit.
    pub scale: Option<f64>,
    /// Characters that a caller's text may hold besides the harmless ones.
    pub also_allow: String,
}

/// What an action or the stop sends.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Commands {
    pub send: Vec<Template>,
    /// The reply to each. The instrument gives none, if absent.
    pub ack: Option<Pattern>,
}
