//! The line to one instrument: opened when needed, and honest about what became of a command.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use fabric_schemas::{Code, Digest};
use serde_json::Value;
use tokio::time::Instant;

use super::{Fault, Field, Identity, Order, Reply, Transport, quote};
use crate::profile::Kind;
use crate::{Address, Artifact, DriverError};

/// After a failure to reach the instrument, callers are refused at once for a while, instead of
/// each waiting out a timeout of its own. The while doubles with each failure.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_millis(3200);

pub struct Line {
    transport: Box<dyn Transport>,
    address: Option<Address>,
    identity: Option<Identity>,
    /// The connection on which the identity was last right.
    identified: Option<u64>,
    failure: Option<Failure>,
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
    pub fn new(
        transport: Box<dyn Transport>,
        address: Option<Address>,
        identity: Option<Identity>,
    ) -> Self {
        Self {
            transport,
            address,
            identity,
            identified: None,
            failure: None,
        }
    }

    /// Names the present connection, if it is known to lead to the right instrument.
    pub fn connection(&self) -> Option<u64> {
        let open = self.transport.connection();
        open.filter(|_| self.identity.is_none() || open == self.identified)
    }

    pub fn is_quarantined(&self) -> bool {
        self.transport.is_quarantined()
    }

    /// Does all the waiting that comes before a command. It actuates nothing.
    pub async fn prepare(&mut self) -> Result<(), DriverError> {
        self.transport.hurry(false);
        self.brace().await
    }

    async fn brace(&mut self) -> Result<(), DriverError> {
        self.reach().await?;
        let braced = self.transport.brace().await;
        braced.map_err(|why| DriverError::Unreachable(self.says(&why)))
    }

    async fn reach(&mut self) -> Result<(), DriverError> {
        if let Some(failure) = (self.failure.as_ref()).filter(|it| it.at.elapsed() < it.pause) {
            return Err(failure.error.clone());
        }
        let reached = self.identify().await;
        let reached = reached.map_err(|why| DriverError::Unreachable(self.says(&why)));
        let longer = |last: &Failure| (last.pause * 2).min(SLOWEST_RETRY);
        self.failure = reached.clone().err().map(|error| Failure {
            at: Instant::now(),
            pause: self.failure.as_ref().map_or(FIRST_RETRY, longer),
            error,
        });
        reached
    }

    async fn identify(&mut self) -> Result<(), String> {
        self.transport.reach().await?;
        let Some(identity) = self
            .identity
            .as_ref()
            .filter(|_| self.connection().is_none())
        else {
            return Ok(());
        };
        let field = identity.field();
        let reply = self.transport.ask(&identity.query, &field).await;
        let reply = reply.map_err(Fault::into_words)?.text.unwrap_or_default();
        let answer = field.interpret(Kind::String, &reply).unwrap_or_default();
        if !answer
            .as_str()
            .is_some_and(|answer| identity.accepts(answer))
        {
            return Err(format!(
                "answered {} with {}: it is not the instrument of this profile",
                quote(&identity.query),
                quote(&reply),
            ));
        }
        self.identified = self.transport.connection();
        Ok(())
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
            read.values.push(value);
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
        self.reach().await?;
        let reply = self.transport.ask(query, field).await;
        reply.map_err(|fault| self.blame(fault))
    }

    /// Sends a command, once. [`Line::prepare`] comes first.
    pub async fn send(&mut self, order: &Order<'_>) -> Result<Reply, DriverError> {
        let sent = order.to_string();
        let reply = match self.transport.send(order).await {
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
        if self.connection().is_none() {
            self.reach().await?;
        }
        // A stop may be repeated: first for its effect, then for its acknowledgements.
        self.transport.hasten(orders).await;
        let mut stopped = Ok(());
        for order in orders {
            // Something may have been sent, so silence no longer means that nothing happened.
            (self.brace().await).map_err(|error| DriverError::Unknown(error.to_string()))?;
            stopped = stopped.and(self.send(order).await.map(drop));
        }
        stopped
    }

    /// For a fault of a request that actuated nothing.
    fn blame(&self, fault: Fault) -> DriverError {
        match fault {
            Fault::Unsent(why) | Fault::Unanswered(why) => {
                DriverError::Unreachable(self.says(&why))
            }
            Fault::Refused(why) => DriverError::Failed(Code::DeviceFailed, self.says(&why)),
            Fault::Busy(why) => DriverError::Busy(self.says(&why)),
        }
    }

    fn nonsense(&mut self, sent: &str, reply: &str, expected: &str) -> String {
        self.transport.doubt();
        let (sent, reply) = (quote(sent), quote(reply));
        self.says(&format!(
            "answered {sent} with {reply}, which is not {expected}"
        ))
    }

    fn says(&self, what: &str) -> String {
        // The address is this host's affair, and errors go to callers (PROTO-042).
        let address = self.address.as_ref().map(ToString::to_string);
        tracing::debug!(address, "the instrument {what}");
        format!("the instrument {what}")
    }
}
