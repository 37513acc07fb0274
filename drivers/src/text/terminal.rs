//! Queries and commands as lines of text, with SCPI's completion query and error queue.

mod completion;

use std::sync::Arc;

use async_trait::async_trait;

use super::Settings;
use super::exchange::Exchange;
use crate::port::{self, SerialSettings};
use crate::wire::{Fault, Field, Outgoing, Pattern, Reply, Transport, millis, quote};
use crate::{Address, Tap};

/// An error queue that is longer than this is taken never to end.
const MAX_QUEUED_ERRORS: usize = 64;

/// The reply of a command that is known to be complete, as `*OPC?` gives it.
const DONE: &str = "1";

pub struct Terminal {
    pub(super) address: Address,
    pub(super) serial: SerialSettings,
    pub(super) settings: Arc<Settings>,
    pub(super) tap: Tap,
    pub(super) exchange: Option<Exchange>,
    pub(super) openings: u64,
    /// Whether `*ESR?` shows when work is done. None until that was tried.
    pub(super) has_event_register: Option<bool>,
    /// The bits that polling has cleared from that register, and that nobody has asked for yet.
    pub(super) kept_events: u8,
    pub(super) has_safe_values: bool,
    pub(super) is_stop: bool,
    /// A reply never came, and with no identity query to mark the place, it may come yet.
    pub(super) is_reply_owed: bool,
}

impl Terminal {
    async fn open(&mut self) -> Result<(), String> {
        self.close_if_broken();
        if let Some(exchange) = &mut self.exchange {
            let was_identified = exchange.is_identified();
            let prepared = exchange.prepare().await;
            if !(was_identified && exchange.is_broken()) {
                return prepared;
            }
            self.close_if_broken();
        }
        let time_limit = millis(self.settings.timeout_ms);
        let port = port::open(&self.address, &self.serial, time_limit).await;
        let port = port.map_err(|error| format!("cannot be reached: {error}"))?;
        self.openings += 1;
        let exchange = Exchange::new(port, self.settings.clone(), self.tap.clone());
        self.exchange.insert(exchange).prepare().await
    }

    /// A dead port is closed at once: while it is held, its adapter returns under another name.
    fn close_if_broken(&mut self) {
        // A serial server may pass a late reply on to the next connection.
        self.is_reply_owed |= self.exchange.as_mut().is_some_and(Exchange::take_overdue);
        if let Some(exchange) = self.exchange.take_if(|exchange| exchange.is_broken()) {
            exchange.abandon();
        }
    }

    fn prepared(&mut self) -> Result<&mut Exchange, String> {
        self.exchange.as_mut().ok_or("is not connected".into())
    }

    async fn query(&mut self, query: &str, timeout_ms: u32) -> Result<String, String> {
        let exchange = self.prepared()?;
        exchange.pause().await;
        exchange.send_query(query).await?;
        let reply = exchange.reply(query, timeout_ms).await?;
        Ok(self.with_kept_events(query, reply))
    }

    /// An answer that may be the late reply to an earlier request is not believed.
    async fn query_in_step(&mut self, query: &str) -> Result<String, String> {
        let timeout_ms = self.settings.timeout_ms;
        let reply = self.query(query, timeout_ms).await?;
        if !std::mem::take(&mut self.is_reply_owed) {
            return Ok(reply);
        }
        self.mark_out_of_step();
        self.open().await?;
        self.query(query, timeout_ms).await
    }

    async fn command(&mut self, order: &Outgoing<'_>) -> Result<String, String> {
        let (settings, command) = (self.settings.clone(), &order.to);
        // Work that began before a stop may run on long after the output is off. So a stop that
        // safe values can confirm does not wait for it.
        let waits_for_work = !(self.is_stop && self.has_safe_values);
        let exchange = self.prepared()?;
        exchange.send_command(command, order.ack).await?;
        if order.ack.is_some() {
            return exchange.reply(command, settings.timeout_ms).await;
        }
        let Some(complete) = settings.complete.as_ref().filter(|_| waits_for_work) else {
            return exchange.follow_up(command).await;
        };
        exchange.skip_prompt_or_echo(command).await?;
        self.await_completion(complete).await?;
        Ok(DONE.into())
    }

    /// Empties the error queue, and returns what was in it.
    async fn queued_errors(&mut self) -> Result<Vec<String>, String> {
        let (settings, mut errors) = (self.settings.clone(), Vec::new());
        let Some(query) = &settings.error_queue else {
            return Ok(errors);
        };
        while errors.len() < MAX_QUEUED_ERRORS {
            let entry = self.query(query, settings.timeout_ms).await?;
            // Some instruments put the query's header before the code.
            let code = entry
                .split(',')
                .next()
                .and_then(|it| it.split_whitespace().last());
            match code.and_then(|code| code.parse::<i32>().ok()) {
                Some(0) => return Ok(errors),
                Some(_) => errors.push(entry),
                None => {
                    self.mark_out_of_step();
                    let (query, entry) = (quote(query), quote(&entry));
                    return Err(format!(
                        "answered {query} with {entry}, which has no error code"
                    ));
                }
            }
        }
        Err(format!("has over {MAX_QUEUED_ERRORS} errors in its queue"))
    }

    fn classify_reply(
        &mut self,
        sent: &str,
        reply: Result<String, String>,
    ) -> Result<Reply, Fault> {
        self.close_if_broken();
        let reply = reply.map_err(Fault::Unanswered)?;
        let is_among = |patterns: &[Pattern]| patterns.iter().any(|p| p.matches(&reply));
        let refusal = || format!("refused {}: {}", quote(sent), quote(&reply));
        if is_among(&self.settings.busy) {
            return Err(Fault::Busy(refusal()));
        }
        if is_among(&self.settings.errors) {
            return Err(Fault::Refused(refusal()));
        }
        Ok(reply.into())
    }
}

#[async_trait]
impl Transport for Terminal {
    fn connection(&self) -> Option<u64> {
        let is_open = self.exchange.as_ref().is_some_and(Exchange::is_identified);
        is_open.then_some(self.openings)
    }

    async fn ensure_connected(&mut self) -> Result<(), String> {
        let reached = self.open().await;
        self.close_if_broken();
        reached
    }

    /// Empties the error queue first, so that older errors are not blamed on this command.
    async fn prepare_write(&mut self) -> Result<(), String> {
        let errors = match self.try_event_register().await {
            Ok(()) => self.queued_errors().await,
            Err(why) => Err(why),
        };
        self.close_if_broken();
        for error in errors? {
            tracing::info!(address = %self.address, error, "from the instrument's error queue");
        }
        self.prepared()?.pause().await;
        Ok(())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        if field.block.is_none() {
            let reply = self.query_in_step(query).await;
            let mut reply = self.classify_reply(query, reply)?;
            (reply.text).take_if(|text| self.settings.no_value.iter().any(|p| p.matches(text)));
            return Ok(reply);
        }
        let block = self.prepared().map_err(Fault::Unsent)?.block(query).await;
        self.close_if_broken();
        Ok(Reply {
            block: block.map_err(Fault::Unanswered)?,
            ..Reply::default()
        })
    }

    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        let reply = self.command(order).await;
        let reply = self.classify_reply(&order.to, reply)?;
        if (order.ack).is_some_and(|ack| !reply.text.iter().any(|text| ack.matches(text))) {
            return Ok(reply);
        }
        let errors = self.queued_errors().await;
        self.close_if_broken();
        match errors.map_err(Fault::Unanswered)?.as_slice() {
            [] => Ok(reply),
            errors => {
                let (sent, errors) = (quote(&order.to), quote(&errors.join("; ")));
                Err(Fault::Refused(format!("refused {sent}: {errors}")))
            }
        }
    }

    /// The stop uses the same connection as the last command, so it cannot arrive before that
    /// command.
    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]) {
        let must_wait = orders.len() > 1 || self.settings.error_queue.is_some();
        let Some(exchange) = &mut self.exchange else {
            return;
        };
        if must_wait || exchange.is_in_step().await != Ok(true) {
            for order in orders {
                exchange.pause().await;
                if exchange.is_broken()
                    || exchange.send_command(&order.to, order.ack).await.is_err()
                {
                    break;
                }
            }
        }
    }

    fn set_stop_mode(&mut self, is_stop: bool) {
        self.is_stop = is_stop;
    }

    fn mark_out_of_step(&mut self) {
        self.exchange
            .iter_mut()
            .for_each(Exchange::mark_out_of_step);
    }
}
