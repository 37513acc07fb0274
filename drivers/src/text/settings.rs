//! A profile's `[text]`, and the mistakes that can be made in it.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::terminal::Terminal;
use crate::Site;
use crate::wire::{
    self, CheckResult, Format, Message, Outgoing, Pattern, Protocol, Transport, TransportNeeds,
};
use crate::wire::{MAX_WAIT_MS, require, require_ms};

const MAX_END_BYTES: usize = 32;

/// A profile's `[text]`: how the instrument talks.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "TextSettings")]
pub struct Settings {
    pub send_terminator: String,
    pub reply_terminator: Option<String>,
    pub prompt: Option<String>,
    pub idle_gap_ms: Option<u32>,
    pub echo: bool,
    #[schemars(range(min = 1))]
    pub timeout_ms: u32,
    pub min_gap_ms: u32,
    pub gap_after_set_ms: u32,
    pub startup_ms: u32,
    pub identity: Option<Identity>,
    /// Replies by which the instrument says that it failed.
    pub errors: Vec<Pattern>,
    /// Replies by which it says that it is occupied, and did nothing.
    pub busy: Vec<Pattern>,
    /// Replies by which it says that it has no value.
    pub no_value: Vec<Pattern>,
    /// The query that takes one entry from SCPI's error queue.
    pub error_queue: Option<String>,
    pub complete: Option<Completion>,
}

/// A query that is answered with 1 once the commands before it have been carried out.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Completion {
    pub query: String,
    #[serde(default = "wire::default_timeout_ms")]
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub timeout_ms: u32,
}

/// A query whose answer names the instrument, and looks like no other answer.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "TextIdentity")]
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
            timeout_ms: wire::default_timeout_ms(),
            min_gap_ms: 0,
            gap_after_set_ms: 0,
            startup_ms: 0,
            identity: None,
            errors: Vec::new(),
            busy: Vec::new(),
            no_value: Vec::new(),
            error_queue: None,
            complete: None,
        }
    }
}

impl Settings {
    /// What ends a reply, unless a pause does.
    pub(super) fn reply_end(&self) -> Option<&str> {
        let declared = self.prompt.as_deref().or(self.reply_terminator.as_deref());
        self.idle_gap_ms
            .is_none()
            .then_some(declared.unwrap_or("\n"))
    }

    /// Whether the echo of `command` would pass for what the instrument answers to it.
    pub(super) fn echo_could_answer(&self, command: &str, ack: Option<&Pattern>) -> bool {
        let line = format!("{command}{}", self.send_terminator);
        match ack {
            Some(ack) => !ack.is_more_than_an_echo_of(command),
            None => (self.prompt.as_ref()).is_some_and(|prompt| line.contains(prompt)),
        }
    }

    /// Whether the instrument could take `command` for more than one.
    fn splits(&self, command: &str) -> bool {
        let end = &self.send_terminator;
        command.contains(['\r', '\n']) || !end.is_empty() && command.contains(end)
    }

    fn one_command(&self, command: &str) -> Result<(), String> {
        let is_foreign = |c: &char| !c.is_ascii() && !c.is_alphanumeric() && *c != '°';
        if let Some(c) = command.chars().find(is_foreign) {
            let code = u32::from(c);
            return Err(format!(
                "`{c}` (U+{code:04X}) only looks like a plain character; type it again"
            ));
        }
        if command.trim().is_empty() || self.splits(command) {
            return Err("write one command, without its terminator".into());
        }
        Ok(())
    }

    fn check_ends(&self) -> CheckResult {
        for (key, end, least) in [
            ("send_terminator", Some(&self.send_terminator), 0),
            ("reply_terminator", self.reply_terminator.as_ref(), 1),
            ("prompt", self.prompt.as_ref(), 1),
        ] {
            let Some(end) = end else { continue };
            let message = format!("write {least} to {MAX_END_BYTES} characters");
            require(
                (least..=MAX_END_BYTES).contains(&end.len()),
                &[key],
                message,
            )?;
            require(
                !end.contains("\\r") && !end.contains("\\n"),
                &[key],
                "this is a backslash and a letter; write \"\\r\" or \"\\n\" in double quotes",
            )?;
        }
        let Some(gap) = self.idle_gap_ms else {
            return Ok(());
        };
        require(
            self.prompt.is_none() && self.reply_terminator.is_none(),
            &["idle_gap_ms"],
            "a reply ends either in a pause, or in `reply_terminator` or `prompt`; remove one",
        )?;
        require(
            gap < self.timeout_ms,
            &["idle_gap_ms"],
            "write less than `timeout_ms`",
        )
    }
}

impl Protocol for Settings {
    fn name(&self) -> &'static str {
        "text"
    }

    fn keys(&self) -> &'static [&'static str] {
        &["reply", "pointer", "ack", "block", "as"]
    }

    fn check(&self) -> CheckResult {
        for (key, ms, least) in [
            ("timeout_ms", self.timeout_ms, 1),
            ("idle_gap_ms", self.idle_gap_ms.unwrap_or(1), 1),
            ("min_gap_ms", self.min_gap_ms, 0),
            ("gap_after_set_ms", self.gap_after_set_ms, 0),
            ("startup_ms", self.startup_ms, 0),
            (
                "complete",
                self.complete.as_ref().map_or(1, |it| it.timeout_ms),
                1,
            ),
        ] {
            require_ms(ms, key, least..=MAX_WAIT_MS)?;
        }
        self.check_ends()?;
        for (key, query) in [
            ("identity", self.identity.as_ref().map(|it| &it.query)),
            ("error_queue", self.error_queue.as_ref()),
            ("complete", self.complete.as_ref().map(|it| &it.query)),
        ] {
            let checked = query.map_or(Ok(()), |query| self.one_command(query));
            checked.map_err(|why| (vec![key, "query"], why))?;
        }
        let marks_its_place = |Identity { query, contains }: &Identity| {
            contains.trim().len() >= 3 && contains.trim() == contains && !query.contains(contains)
        };
        require(
            self.identity.iter().all(marks_its_place),
            &["identity", "contains"],
            "write at least 3 characters, without spaces around them, that are in the \
             instrument's answer to this query, in no other answer, and not in the query itself",
        )
    }

    fn check_query(&self, query: &str, format: Option<Format>) -> Result<(), String> {
        if format.is_some_and(|format| format != Format::Hex16) {
            return Err("text has no types; remove `wire.as`, unless it is \"hex16\"".into());
        }
        self.one_command(query)
    }

    fn check_message(&self, message: &Message) -> Result<(), String> {
        if message.value.is_some() || message.on.is_some() || !message.formats.is_empty() {
            return Err(
                "write the command as one text, with `{value}` where the value goes".into(),
            );
        }
        self.one_command(&message.to.written)
    }

    fn check_order(&self, order: &Outgoing) -> Result<(), String> {
        let message = "the input would put the instrument's terminator inside a command";
        (!self.splits(&order.to))
            .then_some(())
            .ok_or(message.into())
    }

    /// None: the exchange sends the identity query itself, because it also uses it to get in step.
    fn identity(&self) -> Option<&wire::Identity> {
        None
    }

    fn is_answered(&self, command: &str, ack: Option<&Pattern>) -> bool {
        let is_followed_up = self.error_queue.is_some() || ack.is_none() && self.complete.is_some();
        let has_reply = ack.is_some() || self.prompt.is_some() || self.identity.is_some();
        is_followed_up || has_reply && !self.echo_could_answer(command, ack)
    }

    /// A stop may have to send its commands twice, and get back in step between.
    fn stop_waits_ms(&self, commands: usize, queries: usize) -> u64 {
        let after_set = u64::from(self.gap_after_set_ms.max(self.min_gap_ms));
        let for_quiet = match self.identity {
            Some(_) => 0,
            None => u64::from(self.timeout_ms),
        };
        let per_query = u64::from(self.min_gap_ms) + u64::from(self.idle_gap_ms.unwrap_or(0));
        let per_command = 1 + 2 * usize::from(self.error_queue.is_some());
        (2 * commands as u64 + 1) * after_set
            + (queries + commands * per_command + 1) as u64 * per_query
            + for_quiet
    }

    fn transport(&self, site: &Site, needs: &TransportNeeds) -> Result<Box<dyn Transport>, String> {
        Ok(Box::new(Terminal {
            address: site.stream()?,
            serial: needs.serial,
            settings: Arc::new(self.clone()),
            tap: site.tap.clone(),
            exchange: None,
            openings: 0,
            has_event_register: None,
            kept_events: 0,
            has_safe_values: needs.has_safe_values,
            is_stop: false,
            is_reply_owed: false,
        }))
    }
}
