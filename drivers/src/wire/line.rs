//! The connection to one instrument. It is opened when needed, checks the identity, and decides
//! what a fault means for the outcome of a command.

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
    BRIEF_WAIT_MS, Fault, Field, Identity, IdentityScope, Message, Outgoing, Reply, Transport,
    millis, quote,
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
    /// The identity must be asked for again, though the connection has not changed.
    is_identity_due: bool,
    /// The latest request got an answer, if only a refusal or nonsense.
    was_answered: bool,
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
    /// The age of the oldest value.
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
            is_identity_due: false,
            was_answered: false,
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
        self.transport.set_stop_mode(false);
        self.expire_identity();
        self.prepare_write(false).await
    }

    /// Makes the identity due again, if an answer to it holds for only one request. Returns whether
    /// it was due already.
    fn expire_identity(&mut self) -> bool {
        let is_identity_due = self.transport.identity_scope() == IdentityScope::Request;
        std::mem::replace(&mut self.is_identity_due, is_identity_due)
    }

    async fn prepare_write(&mut self, skip_identity: bool) -> Result<(), DriverError> {
        self.ensure_connected(skip_identity).await?;
        let braced = self.transport.prepare_write().await;
        braced.map_err(|why| DriverError::Unreachable(self.describe(&why)))
    }

    /// With `skip_identity`, it does not ask for the identity.
    async fn ensure_connected(&mut self, skip_identity: bool) -> Result<(), DriverError> {
        if let Some(failure) = (self.failure.as_ref()).filter(|it| it.at.elapsed() < it.pause) {
            return Err(failure.error.clone());
        }
        let mut reached = self.transport.ensure_connected().await;
        if reached.is_ok() && !skip_identity {
            reached = self.identify().await;
        }
        reached.map_err(|why| self.back_off(&why))
    }

    fn back_off(&mut self, why: &str) -> DriverError {
        let error = DriverError::Unreachable(self.describe(why));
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
        let is_due = self.is_identity_due || self.connection().is_none();
        let Some(identity) = self.identity.as_ref().filter(|_| is_due) else {
            return Ok(());
        };
        let field = identity.field();
        let reply = self.transport.ask(&identity.query, &field).await;
        if matches!(reply, Err(Fault::Refused(_))) {
            self.identified = None;
        }
        let reply = reply.map_err(Fault::into_message)?.text.unwrap_or_default();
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
        (self.identified, self.is_identity_due) = (self.transport.connection(), false);
        Ok(())
    }

    /// Whether a stop may skip the identity query. Only a wrong answer holds a stop back: an
    /// instrument that is too busy to answer must still get it.
    async fn stop_may_skip_identity(&mut self) -> bool {
        match self.transport.identity_scope() {
            IdentityScope::Topic => self.identified.is_some(),
            IdentityScope::Request if self.connection().is_some() => {
                self.expire_identity();
                let _only_a_wrong_answer_counts =
                    timeout(millis(BRIEF_WAIT_MS), self.identify()).await;
                self.connection().is_some()
            }
            _ => false,
        }
    }

    /// Records how a request ended. If its future is dropped this never runs, so the identity stays
    /// due.
    fn note(&mut self, reply: &Result<Reply, Fault>, was_identity_due: bool) {
        self.was_answered = !matches!(reply, Err(Fault::Unsent(_) | Fault::Unanswered(_)));
        if !matches!(reply, Err(Fault::Unanswered(_))) {
            self.is_identity_due = was_identity_due;
        }
        if !matches!(reply, Err(Fault::Unsent(_))) {
            self.failure = None;
        }
    }

    pub async fn read(&mut self, fields: &[(Kind, &Field)]) -> Result<Values, DriverError> {
        self.transport.set_stop_mode(false);
        self.confirm(fields).await
    }

    /// Reads without leaving stop mode, so that the reads which confirm a stop keep its priority.
    /// Fields that share a query are read from one reply.
    pub async fn confirm(&mut self, fields: &[(Kind, &Field)]) -> Result<Values, DriverError> {
        let (mut replies, mut read) = (BTreeMap::new(), Values::default());
        for (kind, field) in fields {
            let query = field.query.as_deref().unwrap_or_default();
            if let Some(media_type) = &field.block {
                let blocks = self.ask(query, field).await?.blocks;
                let bytes = blocks.into_iter().next().unwrap_or_default();
                read.values
                    .push(Digest::of_bytes(&bytes).to_string().into());
                read.blocks.push(Artifact {
                    name: String::new(),
                    media_type: media_type.clone(),
                    bytes,
                });
                continue;
            }
            let key = field.request();
            if let Entry::Vacant(unasked) = replies.entry(key.clone()) {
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
        (field.interpret(kind, text))
            .map_err(|expected| self.unexpected_reply(asked, text, &expected))
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, DriverError> {
        self.ensure_connected(false).await?;
        let was_identity_due = self.expire_identity();
        let reply = self.transport.ask(query, field).await;
        self.note(&reply, was_identity_due);
        reply.map_err(|fault| self.unactuated(fault))
    }

    /// Sends a command, once. [`Line::prepare`] comes first.
    pub async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, DriverError> {
        let sent = order.to_string();
        let was_identity_due = self.expire_identity();
        let reply = self.transport.send(order).await;
        self.note(&reply, was_identity_due);
        let reply = match reply {
            Ok(reply) => reply,
            Err(Fault::Unanswered(why) | Fault::Garbled(why)) => {
                let message = format!("{} was sent, and {}", quote(&sent), self.describe(&why));
                return Err(DriverError::Unknown(message));
            }
            Err(fault) => return Err(self.unactuated(fault)),
        };
        let text = reply.text.as_deref().unwrap_or_default();
        match order.ack {
            Some(ack) if !ack.matches(text) => {
                let message = self.unexpected_reply(&sent, text, &quote(&ack.written));
                Err(DriverError::Unknown(message))
            }
            _ => Ok(reply),
        }
    }

    /// Sends the stop's commands. No back-off and no refusal of one holds the others back.
    ///
    /// With `has_safe_values`, any answer will do: an idle pump may refuse to stop, and the safe
    /// values then show whether it has.
    pub async fn stop(
        &mut self,
        orders: &[Outgoing<'_>],
        has_safe_values: bool,
    ) -> Result<(), DriverError> {
        self.transport.set_stop_mode(true);
        self.failure = None;
        let skip_identity = self.stop_may_skip_identity().await;
        if self.connection().is_none() {
            self.ensure_connected(skip_identity).await?;
        }
        // Repeating a stop is harmless. It is sent now for its effect, and again below for its
        // acknowledgements.
        self.transport.send_stop_now(orders).await;
        let mut stopped = Ok(());
        for order in orders {
            self.failure = None;
            // Something may have been sent, so silence no longer means that nothing happened.
            (self.prepare_write(skip_identity).await)
                .map_err(|error| DriverError::Unknown(error.to_string()))?;
            match self.send(order).await {
                Err(error) if has_safe_values && self.was_answered => {
                    tracing::info!(%error, "the safe values will show whether the stop worked");
                }
                sent => stopped = stopped.and(sent.map(drop)),
            }
        }
        stopped
    }

    /// Asks for the identity, though it is known.
    pub async fn identify_again(&mut self) -> Result<(), DriverError> {
        self.is_identity_due = true;
        self.ensure_connected(false).await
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

    /// The error for a fault after which nothing can have been actuated.
    fn unactuated(&mut self, fault: Fault) -> DriverError {
        match fault {
            Fault::Unsent(why) => self.back_off(&why),
            Fault::Unanswered(why) => DriverError::Unreachable(self.describe(&why)),
            Fault::Refused(why) | Fault::Garbled(why) => {
                DriverError::Failed(Code::DeviceFailed, self.describe(&why))
            }
            Fault::Busy(why) => DriverError::Busy(self.describe(&why)),
        }
    }

    fn unexpected_reply(&mut self, sent: &str, reply: &str, expected: &str) -> String {
        self.transport.mark_out_of_step();
        let (sent, reply) = (quote(sent), self.credentials.quote(reply));
        self.describe(&format!(
            "answered {sent} with {reply}, which is not {expected}"
        ))
    }

    fn describe(&self, what: &str) -> String {
        let what = self.credentials.redact(what);
        // Errors go to callers, who must not learn the instrument's address (PROTO-042). It goes
        // only to the log.
        let address = self.address.as_ref().map(ToString::to_string);
        tracing::debug!(address, "the instrument {what}");
        format!("the instrument {what}")
    }
}
