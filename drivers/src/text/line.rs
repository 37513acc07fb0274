//! The line to one instrument: opened when needed, and honest about what became of a command.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::Code;
use serde_json::Value;
use tokio::time::Instant;

use super::exchange::{Exchange, quote};
use super::settings::millis;
use super::{Commands, Field, Pattern, Settings};
use crate::port::{self, SerialSettings};
use crate::profile::Kind;
use crate::{Address, DriverError};

/// For this long after a failure to reach the instrument, callers are refused at once
/// instead of each waiting out a timeout of its own.
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// One command, ready to be sent.
pub struct Order<'a> {
    pub command: String,
    pub ack: Option<&'a Pattern>,
}

pub struct Line {
    address: Address,
    serial: SerialSettings,
    settings: Arc<Settings>,
    exchange: Option<Exchange>,
    openings: u64,
    failure: Option<(Instant, DriverError)>,
}

impl Line {
    pub fn new(address: Address, serial: SerialSettings, settings: Settings) -> Self {
        Self {
            address,
            serial,
            settings: Arc::new(settings),
            exchange: None,
            openings: 0,
            failure: None,
        }
    }

    /// Names the present connection. Between two, the instrument may have been reset.
    pub fn connection(&self) -> Option<u64> {
        let is_open = self.exchange.as_ref().is_some_and(Exchange::is_identified);
        is_open.then_some(self.openings)
    }

    /// Does all the waiting that comes before a command. It actuates nothing.
    pub async fn prepare(&mut self) -> Result<(), DriverError> {
        if let Some((at, error)) = &self.failure
            && at.elapsed() < RETRY_AFTER
        {
            return Err(error.clone());
        }
        let prepared = self.reach().await;
        self.close_if_broken();
        let prepared = prepared.map_err(|why| DriverError::Unreachable(self.says(&why)));
        self.failure = (prepared.clone().err()).map(|error| (Instant::now(), error));
        prepared
    }

    async fn reach(&mut self) -> Result<(), String> {
        self.close_if_broken();
        if let Some(exchange) = &mut self.exchange {
            let was_identified = exchange.is_identified();
            let prepared = exchange.prepare().await;
            if !(was_identified && exchange.is_broken()) {
                return prepared;
            }
            self.close_if_broken();
        }
        let opened = port::open(
            &self.address,
            &self.serial,
            millis(self.settings.timeout_ms),
        );
        let port = (opened.await).map_err(|error| format!("cannot be reached: {error}"))?;
        self.openings += 1;
        let exchange = Exchange::new(port, self.settings.clone());
        self.exchange.insert(exchange).prepare().await
    }

    fn close_if_broken(&mut self) {
        if let Some(exchange) = self.exchange.take_if(|exchange| exchange.is_broken()) {
            exchange.abandon();
        }
    }

    /// Reads each field. Those that share a query are read from one reply.
    pub async fn read(&mut self, fields: &[(Kind, &Field)]) -> Result<Vec<Value>, DriverError> {
        let mut replies = BTreeMap::new();
        let mut values = Vec::new();
        for (kind, field) in fields {
            let query = field.query.as_deref().unwrap_or_default();
            if !replies.contains_key(query) {
                replies.insert(query, self.ask(query).await?);
            }
            let reply = &replies[query];
            values.push(field.interpret(*kind, reply).map_err(|expected| {
                DriverError::Failed(Code::DeviceFailed, self.nonsense(query, reply, &expected))
            })?);
        }
        Ok(values)
    }

    async fn ask(&mut self, query: &str) -> Result<String, DriverError> {
        self.prepare().await?;
        let exchange = self.prepared()?;
        let asked = async {
            exchange.send_query(query).await?;
            exchange.reply(query).await
        };
        let reply = asked.await;
        let reply = reply.map_err(|why| DriverError::Unreachable(self.gave_up(&why)))?;
        self.check_refusal(query, &reply)?;
        Ok(reply)
    }

    /// Sends a command, once and at once. [`Line::prepare`] comes first.
    pub async fn send(&mut self, order: &Order<'_>) -> Result<(), DriverError> {
        let command = &order.command;
        let exchange = self.prepared()?;
        let sent = async {
            exchange.send_command(command).await?;
            match order.ack {
                Some(_) => exchange.reply(command).await,
                None => exchange.follow_up(command).await,
            }
        };
        let reply = sent.await.map_err(|why| {
            let why = self.gave_up(&why);
            DriverError::Unknown(format!("{} was sent, and {why}", quote(command)))
        })?;
        self.check_refusal(command, &reply)?;
        match order.ack {
            Some(ack) if !ack.matches(&reply) => Err(DriverError::Unknown(self.nonsense(
                command,
                &reply,
                &quote(&ack.written),
            ))),
            _ => Ok(()),
        }
    }

    /// Sends the stop's commands. No awaited reply holds any of them back.
    pub async fn stop(&mut self, stop: &Commands) -> Result<(), DriverError> {
        let orders = stop.send.iter().map(|template| {
            let Ok(command) = template.fill(|_| Ok::<_, Infallible>(String::new()));
            let ack = stop.ack.as_ref();
            Order { command, ack }
        });
        let orders: Vec<_> = orders.collect();
        self.failure = None;
        if self.connection().is_none() {
            self.prepare().await?;
        }
        let exchange = self.prepared()?;
        if orders.len() > 1 || exchange.is_in_step().await != Ok(true) {
            // A stop may be repeated: first for its effect, then for its acknowledgements.
            // It takes the connection of the last command, so it cannot overtake that.
            for order in &orders {
                exchange.pause().await;
                if exchange.is_broken() || exchange.send_command(&order.command).await.is_err() {
                    break;
                }
            }
        }
        let mut stopped = Ok(());
        for order in &orders {
            // Something may have been sent, so silence no longer means that nothing happened.
            (self.prepare().await).map_err(|error| DriverError::Unknown(error.to_string()))?;
            stopped = stopped.and(self.send(order).await);
        }
        stopped
    }

    fn prepared(&mut self) -> Result<&mut Exchange, DriverError> {
        let closed = || DriverError::Unreachable("the instrument is not connected".to_owned());
        self.exchange.as_mut().ok_or_else(closed)
    }

    fn check_refusal(&self, sent: &str, reply: &str) -> Result<(), DriverError> {
        let is_among = |patterns: &[Pattern]| patterns.iter().any(|p| p.matches(reply));
        let refusal = || self.says(&format!("refused {}: {}", quote(sent), quote(reply)));
        if is_among(&self.settings.busy) {
            return Err(DriverError::Busy(refusal()));
        }
        if is_among(&self.settings.errors) {
            return Err(DriverError::Failed(Code::DeviceFailed, refusal()));
        }
        Ok(())
    }

    fn nonsense(&mut self, sent: &str, reply: &str, expected: &str) -> String {
        if let Some(exchange) = &mut self.exchange {
            exchange.doubt();
        }
        let (sent, reply) = (quote(sent), quote(reply));
        self.says(&format!(
            "answered {sent} with {reply}, which is not {expected}"
        ))
    }

    /// Closes a dead port at once: while it is held, its adapter returns under another name.
    fn gave_up(&mut self, why: &str) -> String {
        self.close_if_broken();
        self.says(why)
    }

    fn says(&self, what: &str) -> String {
        // The address is this host's affair, and errors go to callers and the record (PROTO-042).
        tracing::debug!(address = %self.address, "the instrument {what}");
        format!("the instrument {what}")
    }
}
