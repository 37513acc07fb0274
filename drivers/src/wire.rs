//! What all protocols have in common: a profile's `wire` keys, and the line that carries them.
//!
//! A protocol only moves text and values. Spelling, scaling, identity, back-off and what a
//! fault says about a command are decided here, once.

mod field;
mod line;
mod message;
mod notation;
mod values;
mod volley;

use std::ops::RangeInclusive;
use std::time::Duration;

use async_trait::async_trait;
use fabric_schemas::json;

pub use self::field::{Commands, Field, Format, Identity};
pub use self::line::{Line, Values};
pub use self::message::{Message, Order, Spelled};
pub use self::notation::{Pattern, SERIAL, Template, VALUE};
pub use self::values::plain;
pub use self::volley::Volley;
use crate::Site;
use crate::port::SerialSettings;

pub const MAX_WAIT_MS: u32 = 120_000;
/// For how long a stop waits for an answer that it can do without.
pub const GLANCE_MS: u32 = 250;
pub const MAX_REPLY_BYTES: usize = 64 * 1024;
pub const MAX_BLOCK_BYTES: usize = 32 * 1024 * 1024;

/// A profile's protocol table. It knows its own notation, and opens its own transport.
pub trait Protocol: Send + Sync {
    /// The table's key.
    fn name(&self) -> &'static str;

    /// Which of the keys that only some protocols have are this one's.
    fn keys(&self) -> &'static [&'static str];

    fn check(&self) -> Verdict;

    fn check_query(&self, query: &str, format: Option<Format>) -> Result<(), String>;

    fn check_message(&self, message: &Message) -> Result<(), String>;

    /// Why a command, with a caller's values in it, cannot be sent faithfully.
    fn check_order(&self, _order: &Order) -> Result<(), String> {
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

    /// One that the line is to ask for on each new connection.
    fn identity(&self) -> Option<&Identity>;

    /// False if a command that went through has only reached something on its way.
    fn hears_the_instrument(&self) -> bool {
        true
    }

    /// Whether this command is taken only on an answer that the instrument itself must give.
    fn is_answered(&self, command: &str, ack: Option<&Pattern>) -> bool {
        ack.is_some_and(|ack| ack.is_more_than_an_echo_of(command))
    }

    /// Whether a command's `to` is also a query.
    fn can_read_targets(&self) -> bool {
        false
    }

    /// How long a stop of so many commands and queries waits by design, at the worst.
    fn stop_waits_ms(&self, _commands: usize, _queries: usize) -> u64 {
        0
    }

    /// It contacts nothing yet. An error says what is wrong with the site.
    fn transport(&self, site: &Site, needs: &Needs) -> Result<Box<dyn Transport>, String>;
}

/// What a transport needs of its profile, beyond its own table.
pub struct Needs<'a> {
    pub serial: SerialSettings,
    pub queries: Vec<&'a str>,
    pub has_safe_values: bool,
    pub origin: &'a crate::profile::Origin,
}

/// A mistake in a protocol's table: the keys that lead to it, and the fix.
pub type Verdict = Result<(), (Vec<&'static str>, String)>;

pub fn require(holds: bool, keys: &[&'static str], message: impl Into<String>) -> Verdict {
    holds.then_some(()).ok_or((keys.to_vec(), message.into()))
}

pub fn require_ms(ms: u32, key: &'static str, allowed: RangeInclusive<u32>) -> Verdict {
    let (least, most) = (allowed.start(), allowed.end());
    let message = format!("write {least} to {most} milliseconds");
    require(allowed.contains(&ms), &[key], message)
}

/// One connection to one instrument. Any future may be dropped: a reply that is then
/// outstanding must never be taken for another request's. Errors are sentences whose subject
/// is the instrument.
#[async_trait]
pub trait Transport: Send {
    /// Names the open connection. Between two, the instrument may have been reset.
    fn connection(&self) -> Option<u64>;

    /// Does all the waiting that comes before a request. It actuates nothing.
    async fn reach(&mut self) -> Result<(), String>;

    /// What only a command needs on top of [`Self::reach`].
    async fn brace(&mut self) -> Result<(), String> {
        Ok(())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault>;

    /// Sends a command, once.
    async fn send(&mut self, order: &Order<'_>) -> Result<Reply, Fault>;

    /// Gets a stop's commands out ahead of any wait for a reply. They will be sent again.
    async fn hasten(&mut self, orders: &[Order<'_>]);

    fn recognition(&self) -> Recognition {
        Recognition::Connection
    }

    /// Says whether what follows is part of a stop.
    fn hurry(&mut self, _is_stop: bool) {}

    /// The last reply made no sense, so more of it may follow.
    fn doubt(&mut self) {}

    fn is_quarantined(&self) -> bool {
        false
    }
}

/// How far a right answer to the identity query holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Recognition {
    Connection,
    /// Any request may reach another instrument. So it is asked before each command, and after
    /// each request that went unanswered.
    Request,
    /// A topic is no cable. It is asked on each connection, but a stop does not ask again.
    Topic,
}

#[derive(Debug, Default)]
pub struct Reply {
    /// None if the instrument says that it has no usable value.
    pub text: Option<String>,
    /// The answer to a query for a block.
    pub block: Vec<u8>,
    pub age: Duration,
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
    /// It may have.
    Unanswered(String),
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

    pub fn into_words(self) -> String {
        let (Self::Unsent(why) | Self::Unanswered(why) | Self::Refused(why) | Self::Busy(why)) =
            self;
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
