//! What all protocols have in common: a profile's `wire` keys, and the line that carries them.
//!
//! A protocol only moves text and values. Spelling, scaling, identity, back-off and what a
//! fault says about a command are decided here, once.

mod condition;
mod conversion;
mod decimal;
mod expected;
mod extraction;
mod field;
mod kind;
mod line;
mod message;
mod notation;
mod pattern;
mod spelling;
mod stop_burst;
mod values;

use std::ops::RangeInclusive;
use std::time::Duration;

use async_trait::async_trait;
use fabric_envelope::instrument::Blob;
use fabric_schemas::json;

pub use self::condition::Condition;
pub use self::conversion::{Conversion, NoValue, Table, Term};
pub use self::expected::Expected;
pub use self::extraction::spellings;
pub use self::field::{ByteOrder, Commands, Field, Format, Identity};
pub use self::kind::Kind;
pub use self::line::{Line, Reader, Reading, Watch};
pub use self::message::{Encoded, Message, Outgoing};
pub use self::notation::{Piece, SERIAL, Template, VALUE, from_latin1, latin1, with_bytes};
pub use self::notation::{one_or_more, one_or_more_schema};
pub use self::pattern::{BLOCK_MARK, Pattern, number};
pub use self::spelling::MAX_NUMBER_CHARS;
pub use self::stop_burst::StopBurst;
pub use self::values::plain;
use crate::Site;
use crate::port::SerialSettings;

pub const MAX_WAIT_MS: u32 = 120_000;
/// The longest wait for one reply that the profile says is slow.
pub const MAX_SLOW_REPLY_MS: u32 = 3_600_000;
/// How long a stop waits for an answer that it can do without, before it goes on.
pub const BRIEF_WAIT_MS: u32 = 250;
pub const MAX_REPLY_BYTES: usize = 64 * 1024;
pub const MAX_BLOCK_BYTES: usize = 32 * 1024 * 1024;

/// A profile's protocol table. It knows its own notation, and opens its own transport.
pub trait Protocol: Send + Sync {
    /// The table's key.
    fn name(&self) -> &'static str;

    /// Which of the keys that only some protocols have are this one's.
    fn keys(&self) -> &'static [&'static str];

    fn check(&self) -> CheckResult;

    fn check_query(&self, query: &str, format: Option<Format>) -> Result<(), String>;

    /// Why a value cannot be spelled so in this protocol.
    fn check_field(&self, _field: &Field) -> Result<(), String> {
        Ok(())
    }

    fn check_message(&self, message: &Message) -> Result<(), String>;

    /// Why a command, with a caller's values in it, cannot be sent faithfully.
    fn check_order(&self, _order: &Outgoing) -> Result<(), String> {
        Ok(())
    }

    /// Why the driver would read its own command back, in a profile with these queries.
    fn check_loop(&self, _message: &Message, _queries: &[&str]) -> Result<(), String> {
        Ok(())
    }

    /// A command in the protocol's own table, and its key.
    fn own_message(&self) -> Option<(&'static str, &Message)> {
        None
    }

    /// The identity query that [`Line`] sends on each new connection, if the profile has one.
    fn identity(&self) -> Option<&Identity>;

    /// False if a successful send shows only that something in between, such as a broker, has the
    /// command.
    fn hears_the_instrument(&self) -> bool {
        true
    }

    /// Whether this command succeeds only on an answer that the instrument itself must give.
    fn is_answered(&self, command: &str, ack: Option<&Pattern>) -> bool {
        ack.is_some_and(|ack| ack.is_more_than_an_echo_of(command))
    }

    /// Whether a command's `to` is also a query.
    fn can_read_targets(&self) -> bool {
        false
    }

    /// The longest that a stop of so many commands and queries can wait by design.
    fn stop_waits_ms(&self, _commands: usize, _queries: usize) -> u64 {
        0
    }

    /// Builds the transport without connecting. An error says what is wrong with the site.
    fn transport(&self, site: &Site, needs: &TransportNeeds) -> Result<Box<dyn Transport>, String>;
}

/// What a transport needs of its profile, beyond its own table.
pub struct TransportNeeds<'a> {
    pub serial: SerialSettings,
    pub queries: Vec<&'a str>,
    pub has_safe_values: bool,
    pub origin: &'a crate::origin::Origin,
}

/// A mistake in a protocol's table: the keys that lead to it, and the fix.
pub type CheckResult = Result<(), (Vec<&'static str>, String)>;

pub fn require(holds: bool, keys: &[&'static str], message: impl Into<String>) -> CheckResult {
    holds.then_some(()).ok_or((keys.to_vec(), message.into()))
}

pub fn require_ms(ms: u32, key: &'static str, allowed: RangeInclusive<u32>) -> CheckResult {
    let (least, most) = (allowed.start(), allowed.end());
    let message = format!("write {least} to {most} milliseconds");
    require(allowed.contains(&ms), &[key], message)
}

/// One connection to one instrument. Any future may be dropped: a reply that is then
/// outstanding must never be taken for another request's. Errors are sentences whose subject
/// is the instrument.
#[async_trait]
pub trait Transport: Send {
    /// A number for the open connection. If it changes, the instrument may have been reset
    /// meanwhile.
    fn connection(&self) -> Option<u64>;

    /// Connects if need be, and waits until the next reply will belong to the next request. It
    /// actuates nothing.
    async fn ensure_connected(&mut self) -> Result<(), String>;

    /// What a command needs after [`Self::ensure_connected`] and a query does not, such as an empty error
    /// queue.
    async fn prepare_write(&mut self) -> Result<(), String> {
        Ok(())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault>;

    /// Sends a command, once.
    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault>;

    /// Sends a stop's commands at once, without waiting for replies, so that the instrument stops
    /// early. [`Line::stop`] then sends each again for its acknowledgement.
    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]);

    fn identity_scope(&self) -> IdentityScope {
        IdentityScope::Connection
    }

    /// Says whether the requests that follow belong to a stop, which goes ahead of other traffic.
    fn set_stop_mode(&mut self, _is_stop: bool) {}

    /// Called after a reply that made no sense. More of it may follow, and must not be taken for
    /// the next reply.
    fn mark_out_of_step(&mut self) {}

    /// The reply by which the instrument refused the latest request, if it did.
    fn refused_reply(&self) -> Option<&str> {
        None
    }

    /// Empties the instrument's error queue, if the profile names one, and returns what was in it.
    async fn queued_errors(&mut self) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    fn is_quarantined(&self) -> bool {
        false
    }
}

/// For how long a right answer to the identity query is trusted.
#[derive(Clone, Copy, PartialEq)]
pub enum IdentityScope {
    Connection,
    /// Each request has a connection of its own, and may reach another instrument. So the identity
    /// is asked before each command, and after each request that went unanswered.
    Request,
    /// The identity is asked on each connection to the broker. A new connection still leads to the
    /// same topics, so a stop does not wait to ask again.
    Topic,
}

#[derive(Debug, Default)]
pub struct Reply {
    /// None if the instrument says that it has no usable value.
    pub text: Option<String>,
    /// The blocks of binary data in it, if the query was for any.
    pub blocks: Vec<Blob>,
    pub age: Duration,
    /// What the instrument holds against its own value, such as an alarm. A value that comes with
    /// this is uncertain.
    pub doubt: Option<String>,
    /// Of a command: the value that was read back in place of an acknowledgement.
    pub shown: Option<serde_json::Value>,
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self {
            text: Some(text),
            ..Self::default()
        }
    }
}

#[derive(Debug)]
pub enum Fault {
    /// The request certainly did not reach the instrument.
    Unsent(String),
    /// The request may have reached the instrument, and no usable answer came.
    Unanswered(String),
    /// The instrument answered, and the answer was damaged on its way, or is of another kind.
    Garbled(String),
    /// The instrument said that it failed.
    Refused(String),
    /// The instrument said that it is occupied, and did nothing.
    Busy(String),
}

impl Fault {
    pub fn silence(asked: &str, waited_ms: u32) -> Self {
        let asked = quote(asked);
        Self::Unanswered(format!("did not answer {asked} within {waited_ms} ms"))
    }

    pub fn into_message(self) -> String {
        let (Self::Unsent(why)
        | Self::Unanswered(why)
        | Self::Garbled(why)
        | Self::Refused(why)
        | Self::Busy(why)) = self;
        why
    }
}

pub fn quote(reply: &str) -> String {
    format!("{:?}", json::abridge(reply, 120))
}

pub fn millis(ms: u32) -> Duration {
    Duration::from_millis(ms.into())
}

pub fn default_timeout_ms() -> u32 {
    2000
}
