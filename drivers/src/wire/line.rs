//! The line to one instrument: opened when needed, and honest about what became of a command.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use fabric_schemas::backoff::Backoff;
use fabric_schemas::{Code, Digest};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::{
    Fault, Field, GLANCE_MS, Identity, Message, Order, Recognition, Reply, Transport, millis, quote,
};
use crate::profile::Kind;
use crate::{Address, Artifact, Credentials, DriverError, Site};

/// After a failure to reach the instrument, callers are refused at once for a while, instead of
/// each waiting out a timeout of its own. That pause grows with each failure.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_millis(3200);

pub struct Line {
    transport: Box<dyn Transport>,
    address: Option<Address>,
    credentials: Credentials,
    identity: Option<Identity>,
    /// The connection on which the identity was last right, unless it has been wrong since.
    identified: Option<u64>,
    /// The identity is to be asked for again, on the same connection.
    is_unsure: bool,
    /// It lasts until a request gets out, so that the pause grows.
    failure: Option<Failure>,
    backoff: Backoff,
}

struct Failure {
    at: Instant,
    pause: Duration,
    error: DriverError,
}

/// Some fields, as just read.
#[derive(Default)]
pub struct Values {
    /// Null for a field that has no usable value, and the digest for a block.
    pub values: Vec<Value>,
    /// One for each block, in order, and as yet unnamed.
    pub blocks: Vec<Artifact>,
    /// Of the oldest.
    pub age: Duration,
}

impl Line {
    pub fn new(transport: Box<dyn Transport>, site: Site, identity: Option<Identity>) -> Self {
        Self {
            transport,
            address: site.address,
            credentials: site.credentials,
            identity,
            identified: None,
            is_unsure: false,
            failure: None,
            backoff: Backoff::random(FIRST_RETRY, SLOWEST_RETRY),
        }
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Names the present connection, if it is known to lead to the right instrument.
    pub fn connection(&self) -> Option<u64> {
        let open = self.transport.connection();
        open.filter(|_| self.identity.is_none() || open == self.identified)
    }

    pub fn is_quarantined(&self) -> bool {
        self.transport.is_quarantined()
    }

    /// For how long callers are still refused at once.
    pub fn pause_left(&self) -> Duration {
        let left = |it: &Failure| it.pause.saturating_sub(it.at.elapsed());
        self.failure.as_ref().map(left).unwrap_or_default()
    }

    /// Does all the waiting that comes before a command. It actuates nothing.
    pub async fn prepare(&mut self) -> Result<(), DriverError> {
        self.transport.hurry(false);
        self.grow_unsure();
        self.brace(false).await
    }

    /// Returns whether it was unsure already.
    fn grow_unsure(&mut self) -> bool {
        let is_unsure = self.transport.recognition() == Recognition::Request;
        std::mem::replace(&mut self.is_unsure, is_unsure)
    }

    async fn brace(&mut self, is_known: bool) -> Result<(), DriverError> {
        self.reach(is_known).await?;
        let braced = self.transport.brace().await;
        braced.map_err(|why| DriverError::Unreachable(self.says(&why)))
    }

    /// With `is_known`, it does not ask for the identity.
    async fn reach(&mut self, is_known: bool) -> Result<(), DriverError> {
        if let Some(failure) = (self.failure.as_ref()).filter(|it| it.at.elapsed() < it.pause) {
            return Err(failure.error.clone());
        }
        let mut reached = self.transport.reach().await;
        if reached.is_ok() && !is_known {
            reached = self.identify().await;
        }
        reached.map_err(|why| self.back_off(&why))
    }

    fn back_off(&mut self, why: &str) -> DriverError {
        let error = DriverError::Unreachable(self.says(why));
        if self.failure.is_none() {
            self.backoff.reset();
        }
        self.failure = Some(Failure {
            at: Instant::now(),
            pause: self.backoff.next_delay(),
            error: error.clone(),
        });
        error
    }

    async fn identify(&mut self) -> Result<(), String> {
        let is_due = self.is_unsure || self.connection().is_none();
        let Some(identity) = self.identity.as_ref().filter(|_| is_due) else {
            return Ok(());
        };
        let field = identity.field();
        let reply = self.transport.ask(&identity.query, &field).await;
        if matches!(reply, Err(Fault::Refused(_))) {
            self.identified = None;
        }
        let reply = reply.map_err(Fault::into_words)?.text.unwrap_or_default();
        let answer = field.interpret(Kind::String, &reply).unwrap_or_default();
        if !answer
            .as_str()
            .is_some_and(|answer| identity.accepts(answer))
        {
            self.identified = None;
            return Err(format!(
                "answered {} with {}: it is not the instrument of this profile",
                quote(&identity.query),
                self.credentials.quote(&reply),
            ));
        }
        (self.identified, self.is_unsure) = (self.transport.connection(), false);
        Ok(())
    }

    /// Whether a stop may go out with no further question. Silence must not hold it back.
    async fn is_known_to_a_stop(&mut self) -> bool {
        match self.transport.recognition() {
            Recognition::Topic => self.identified.is_some(),
            Recognition::Request if self.connection().is_some() => {
                self.grow_unsure();
                let _only_a_wrong_answer_counts = timeout(millis(GLANCE_MS), self.identify()).await;
                self.connection().is_some()
            }
            _ => false,
        }
    }

    /// Takes note of how a request ended. One that is dropped leaves the line unsure.
    fn note(&mut self, reply: &Result<Reply, Fault>, was_unsure: bool) {
        if !matches!(reply, Err(Fault::Unanswered(_))) {
            self.is_unsure = was_unsure;
        }
        if !matches!(reply, Err(Fault::Unsent(_))) {
            self.failure = None;
        }
    }

    pub async fn read(&mut self, fields: &[(Kind, &Field)]) -> Result<Values, DriverError> {
        self.transport.hurry(false);
        self.confirm(fields).await
    }

    /// Reads with the precedence of the stop that was just sent, if one was.
    /// Fields that share a query are read from one reply.
    pub async fn confirm(&mut self, fields: &[(Kind, &Field)]) -> Result<Values, DriverError> {
        let (mut replies, mut read) = (BTreeMap::new(), Values::default());
        for (kind, field) in fields {
            let query = field.query.as_deref().unwrap_or_default();
            if let Some(media_type) = &field.block {
                let bytes = self.ask(query, field).await?.block;
                read.values
                    .push(Digest::of_bytes(&bytes).to_string().into());
                read.blocks.push(Artifact {
                    name: String::new(),
                    media_type: media_type.clone(),
                    bytes,
                });
                continue;
            }
            let key = (query, field.format);
            if let Entry::Vacant(unasked) = replies.entry(key) {
                unasked.insert(self.ask(query, field).await?);
            }
            read.age = read.age.max(replies[&key].age);
            let value = self.interpret(*kind, field, query, &replies[&key]);
            let value = value.map_err(|why| DriverError::Failed(Code::DeviceFailed, why))?;
            read.values.push(self.credentials.redact_value(value));
        }
        Ok(read)
    }

    fn interpret(
        &mut self,
        kind: Kind,
        field: &Field,
        asked: &str,
        reply: &Reply,
    ) -> Result<Value, String> {
        let Some(text) = &reply.text else {
            return Ok(Value::Null);
        };
        (field.interpret(kind, text)).map_err(|expected| self.nonsense(asked, text, &expected))
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, DriverError> {
        self.reach(false).await?;
        let was_unsure = self.grow_unsure();
        let reply = self.transport.ask(query, field).await;
        self.note(&reply, was_unsure);
        reply.map_err(|fault| self.blame(fault))
    }

    /// Sends a command, once. [`Line::prepare`] comes first.
    pub async fn send(&mut self, order: &Order<'_>) -> Result<Reply, DriverError> {
        let sent = order.to_string();
        let was_unsure = self.grow_unsure();
        let reply = self.transport.send(order).await;
        self.note(&reply, was_unsure);
        let reply = match reply {
            Ok(reply) => reply,
            Err(Fault::Unanswered(why)) => {
                let message = format!("{} was sent, and {}", quote(&sent), self.says(&why));
                return Err(DriverError::Unknown(message));
            }
            Err(fault) => return Err(self.blame(fault)),
        };
        let text = reply.text.as_deref().unwrap_or_default();
        match order.ack {
            Some(ack) if !ack.matches(text) => {
                let message = self.nonsense(&sent, text, &quote(&ack.written));
                Err(DriverError::Unknown(message))
            }
            _ => Ok(reply),
        }
    }

    /// Sends the stop's commands. No back-off and no refusal of one holds the others back.
    pub async fn stop(&mut self, orders: &[Order<'_>]) -> Result<(), DriverError> {
        self.transport.hurry(true);
        self.failure = None;
        let is_known = self.is_known_to_a_stop().await;
        if self.connection().is_none() {
            self.reach(is_known).await?;
        }
        // A stop may be repeated: first for its effect, then for its acknowledgements.
        self.transport.hasten(orders).await;
        let mut stopped = Ok(());
        for order in orders {
            self.failure = None;
            // Something may have been sent, so silence no longer means that nothing happened.
            (self.brace(is_known).await)
                .map_err(|error| DriverError::Unknown(error.to_string()))?;
            stopped = stopped.and(self.send(order).await.map(drop));
        }
        stopped
    }

    /// Asks for the identity, though it is known.
    pub async fn identify_again(&mut self) -> Result<(), DriverError> {
        self.is_unsure = true;
        self.reach(false).await
    }

    /// Reads what `command` writes. A refusal is an answer too.
    pub async fn read_target(&mut self, command: &Message) -> Result<(), DriverError> {
        let field = Field {
            format: command.formats.first().copied(),
            ..Field::default()
        };
        match self.ask(&command.to.written, &field).await {
            Ok(_) | Err(DriverError::Failed(..) | DriverError::Busy(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// For a fault of a request that actuated nothing.
    fn blame(&mut self, fault: Fault) -> DriverError {
        match fault {
            Fault::Unsent(why) => self.back_off(&why),
            Fault::Unanswered(why) => DriverError::Unreachable(self.says(&why)),
            Fault::Refused(why) => DriverError::Failed(Code::DeviceFailed, self.says(&why)),
            Fault::Busy(why) => DriverError::Busy(self.says(&why)),
        }
    }

    fn nonsense(&mut self, sent: &str, reply: &str, expected: &str) -> String {
        self.transport.doubt();
        let (sent, reply) = (quote(sent), self.credentials.quote(reply));
        self.says(&format!(
            "answered {sent} with {reply}, which is not {expected}"
        ))
    }

    fn says(&self, what: &str) -> String {
        let what = self.credentials.redact(what);
        // The address is this host's affair, and errors go to callers (PROTO-042).
        let address = self.address.as_ref().map(ToString::to_string);
        tracing::debug!(address, "the instrument {what}");
        format!("the instrument {what}")
    }
}
