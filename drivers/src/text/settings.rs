//! A profile's `[text]`.

mod check;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::SHARED_PORT_WAIT_MS;
use super::checksum::Checksum;
use super::terminal::Terminal;
use crate::Site;
use crate::wire::MAX_WAIT_MS;
use crate::wire::{
    self, CheckResult, Field, Format, Message, Outgoing, Pattern, Protocol, Template,
};
use crate::wire::{Transport, TransportNeeds, from_latin1, one_or_more, one_or_more_schema};

/// The placeholders of a frame.
pub const TEXT: &str = "text";
pub const ADDRESS: &str = "address";
pub const CHECKSUM: &str = "checksum";

/// A profile's `[text]`: how the instrument talks.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "TextSettings")]
pub struct Settings {
    pub send_terminator: String,
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<String>")]
    pub reply_terminator: Vec<String>,
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<String>")]
    pub prompt: Vec<String>,
    /// The prompt stays at the end of each reply, because it says something.
    pub keep_prompt: bool,
    pub reply_length: Option<ReplyLength>,
    pub encoding: Encoding,
    /// What stands around each command, with `{text}` for the command.
    pub send_frame: Option<Template>,
    pub reply_frame: Option<Template>,
    pub checksum: Option<Checksum>,
    /// What `{address}` in a frame stands for, unless the device's address says otherwise.
    pub address: Option<String>,
    pub idle_gap_ms: Option<u32>,
    pub echo: bool,
    #[schemars(range(min = 1))]
    pub timeout_ms: u32,
    pub min_gap_ms: u32,
    pub gap_after_set_ms: u32,
    pub startup_ms: u32,
    /// Commands without which the instrument would not answer the identity query.
    pub wake: Vec<Message>,
    pub identity: Option<Identity>,
    /// Commands that set the instrument up, once its identity is known.
    pub on_connect: Vec<Message>,
    pub fetch: Option<Fetch>,
    /// Lines that the instrument sends by itself, and that are skipped.
    pub unasked: Vec<Pattern>,
    /// Replies by which the instrument says that it failed.
    pub errors: Vec<Pattern>,
    /// Replies by which it says that it is occupied, and did nothing.
    pub busy: Vec<Pattern>,
    /// Replies by which it says that it has no value.
    pub no_value: Vec<Pattern>,
    /// The query that takes one entry from SCPI's error queue.
    pub error_queue: Option<String>,
    /// Its answer when the queue is empty, if that has no code 0.
    pub no_error: Option<Pattern>,
    pub complete: Option<Completion>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    #[default]
    Utf8,
    Latin1,
    /// Each byte is one character, and blanks are data.
    Binary,
}

/// How many bytes a reply has.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a number of bytes, or `{ at = 2, plus = 4 }`"
)]
pub enum ReplyLength {
    Fixed(u16),
    /// The byte `at`, counted from 0, holds a number, and the reply is longer than that by `plus`.
    Counted {
        at: u8,
        plus: u8,
    },
}

/// The instrument answers a query with `after`, and gives the value only when it is sent `send`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fetch {
    pub after: Pattern,
    /// It goes out as it is, with no frame and no terminator.
    pub send: String,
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
    /// The answer has this in it, or one of these.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<String>")]
    pub contains: Vec<String>,
}

impl Identity {
    pub fn is_in(&self, reply: &str) -> bool {
        self.contains.iter().any(|part| reply.contains(part))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            send_terminator: "\n".into(),
            reply_terminator: Vec::new(),
            prompt: Vec::new(),
            keep_prompt: false,
            reply_length: None,
            encoding: Encoding::default(),
            send_frame: None,
            reply_frame: None,
            checksum: None,
            address: None,
            wake: Vec::new(),
            on_connect: Vec::new(),
            fetch: None,
            unasked: Vec::new(),
            no_error: None,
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
    /// What may end a reply, unless a pause or its length does.
    pub(super) fn reply_ends(&self) -> Vec<&str> {
        let declared = match self.prompt.is_empty() {
            true => &self.reply_terminator,
            false => &self.prompt,
        };
        match declared.is_empty() && self.idle_gap_ms.is_none() && self.reply_length.is_none() {
            true => vec!["\n"],
            false => declared.iter().map(String::as_str).collect(),
        }
    }

    pub(super) fn is_binary(&self) -> bool {
        self.encoding == Encoding::Binary
    }

    /// The checks have ruled out a character that the encoding lacks.
    pub(super) fn bytes(&self, text: &str) -> Vec<u8> {
        let bytes = from_latin1(text).filter(|_| self.encoding != Encoding::Utf8);
        bytes.unwrap_or_else(|| text.into())
    }

    pub(super) fn replies_have(&self, placeholder: &str) -> bool {
        (self.reply_frame.iter().flat_map(Template::placeholders)).any(|name| name == placeholder)
    }

    pub(super) fn is_refusal(&self, reply: &str) -> bool {
        self.errors
            .iter()
            .chain(&self.busy)
            .any(|it| it.matches(reply))
    }

    pub(super) fn means_no_value(&self, reply: &str) -> bool {
        self.no_value.iter().any(|it| it.matches(reply))
    }

    /// Whether some lines on the port are no replies of this instrument.
    pub(super) fn skips_lines(&self) -> bool {
        !self.unasked.is_empty() || self.replies_have(ADDRESS)
    }

    /// Whether a declared echo is looked for in the text of a reply. That of a frame or of binary
    /// data is taken out byte for byte, like an adapter's.
    pub(super) fn echoes_text(&self) -> bool {
        self.echo && self.send_frame.is_none() && !self.is_binary()
    }

    /// An undeclared echo is expected only of a line that ends in a control character. Otherwise a
    /// reply that begins like its query would look like one.
    pub(super) fn may_echo_bytes(&self, line: &[u8]) -> bool {
        match self.echo {
            true => !self.echoes_text(),
            false => !self.is_binary() && line.last().is_some_and(u8::is_ascii_control),
        }
    }

    pub(super) fn answers_every_command(&self) -> bool {
        !self.prompt.is_empty() || self.echoes_text()
    }

    /// Whether the echo of `command` would pass for what the instrument answers to it.
    pub(super) fn echo_could_answer(&self, command: &str, ack: Option<&Pattern>) -> bool {
        let line = format!("{command}{}", self.send_terminator);
        match ack {
            Some(ack) => !ack.is_more_than_an_echo_of(command),
            None => self.prompt.iter().any(|prompt| line.contains(prompt)),
        }
    }

    /// Whether the instrument could take `command` for more than one.
    fn splits(&self, command: &str) -> bool {
        let end = &self.send_terminator;
        !self.is_binary() && command.contains(['\r', '\n'])
            || !end.is_empty() && command.contains(end)
    }
}

impl Protocol for Settings {
    fn name(&self) -> &'static str {
        "text"
    }

    fn keys(&self) -> &'static [&'static str] {
        &["reply", "pointer", "ack", "block", "as", "before", "binary"]
    }

    fn check(&self) -> CheckResult {
        self.check_waits()?;
        self.check_ends()?;
        self.check_frames()?;
        self.check_own_commands()
    }

    fn check_field(&self, field: &Field) -> Result<(), String> {
        let message = if field.holds_array {
            "raw bytes would be taken for text; add `wire.reply = \"{value:block}\"` if they come \
             as a block, as in `#41000…`"
        } else {
            "raw bytes would be taken for text; add `encoding = \"binary\"` to `[text]`, \
             or `wire.hex = true` if they come as hexadecimal digits"
        };
        let is_raw = field.binary.is_some() && !field.hex && !field.is_binary();
        (!is_raw || self.is_binary())
            .then_some(())
            .ok_or(message.into())
    }

    fn check_query(&self, query: &str, format: Option<Format>) -> Result<(), String> {
        if format.is_some_and(|format| format != Format::Hex16) {
            return Err(
                "text has no types; remove `wire.as`, or write `wire.binary` for raw bytes".into(),
            );
        }
        match query.is_empty() && self.send_frame.is_some() {
            true => Ok(()),
            false => self.one_command(query),
        }
    }

    fn check_message(&self, message: &Message) -> Result<(), String> {
        if message.value.is_some() || message.on.is_some() || !message.formats.is_empty() {
            return Err(
                "write the command as one text, with `{value}` where the value goes".into(),
            );
        }
        if message.wait_ms > Some(MAX_WAIT_MS) {
            return Err(format!("write a `wait_ms` of up to {MAX_WAIT_MS}"));
        }
        self.one_command(&message.to.written)
    }

    fn check_order(&self, order: &Outgoing) -> Result<(), String> {
        if self.encoding != Encoding::Utf8 && from_latin1(&order.to).is_none() {
            return Err("the command has a character that does not fit in one byte".into());
        }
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
        let has_reply = ack.is_some() || !self.prompt.is_empty() || self.identity.is_some();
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
        let setup = self.wake.iter().chain(&self.on_connect);
        let for_setup: u64 = setup
            .map(|it| after_set + u64::from(it.wait_ms.unwrap_or(0)))
            .sum();
        // Another unit may have the port, and after it the line must fall silent.
        let for_others = match (&self.address, self.replies_have(ADDRESS)) {
            (None, _) => 0,
            (Some(_), true) => SHARED_PORT_WAIT_MS,
            (Some(_), false) => SHARED_PORT_WAIT_MS + self.timeout_ms,
        };
        (2 * commands as u64 + 1) * after_set
            + (queries + commands * per_command + 1) as u64 * per_query
            + for_quiet
            + for_setup
            + u64::from(for_others)
    }

    fn transport(&self, site: &Site, needs: &TransportNeeds) -> Result<Box<dyn Transport>, String> {
        Ok(Box::new(Terminal::new(
            Arc::new(self.clone()),
            site,
            needs,
        )?))
    }
}
