//! Waiting until the instrument has carried out a command, without shutting out a stop.
//!
//! Under IEEE 488.2, `*OPC?` is answered only when all work is done, and many instruments take
//! no other command until then: a stop would wait behind it. `*OPC` has no answer, and sets bit 0
//! of the event status register when the work is done. `*ESR?` reads and clears that register at
//! once, so it can be polled.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Terminal;
use crate::text::settings::Completion;
use crate::wire::{self, Fault, Transport, millis, quote};

const BLOCKING_QUERY: &str = "*OPC?";
const SET_BIT_WHEN_DONE: &str = "*OPC";
const READ_EVENTS: &str = "*ESR?";
const POLL: Duration = Duration::from_millis(25);
/// How long the first command waits to learn whether there is an event register. An instrument
/// without one does not answer.
const MAX_TRIAL_MS: u32 = 2000;

/// Some instruments put the query's header before the number.
fn number(reply: &str) -> Option<u8> {
    let number = wire::number(reply.split_whitespace().last()?)?;
    (f64::from(number as u8) == number).then_some(number as u8)
}

fn has_done_bit(reply: &str) -> Option<bool> {
    number(reply).map(|events| events & 1 == 1)
}

impl Terminal {
    /// Finds out, before the first command, whether the event status register can be polled.
    /// Some instruments have `*OPC?` alone, and some have a register that never changes.
    pub(super) async fn try_event_register(&mut self) -> Result<(), Fault> {
        let settings = self.settings.clone();
        let is_due = self.has_event_register.is_none() && !self.is_stop;
        let is_blocking = |it: &&Completion| it.query.eq_ignore_ascii_case(BLOCKING_QUERY);
        let Some(complete) = settings
            .complete
            .as_ref()
            .filter(is_blocking)
            .filter(|_| is_due)
        else {
            return Ok(());
        };
        let mut is_set = match self.tell(SET_BIT_WHEN_DONE).await {
            Ok(()) => self.read_done_bit().await,
            Err(_) => None,
        };
        if is_set == Some(false) {
            // Earlier work may still be running.
            self.poll(&complete.query, complete.timeout_ms).await?;
            is_set = self.read_done_bit().await;
        }
        if is_set.is_none() {
            // Silence means "no register" only if the instrument is still there, so check that it
            // is.
            self.mark_out_of_step();
            self.open().await.map_err(Fault::Unanswered)?;
            self.poll(&complete.query, complete.timeout_ms).await?;
        }
        self.has_event_register = Some(is_set == Some(true));
        if is_set != Some(true) {
            let warning = "the instrument has no working *ESR?, so a stop may wait behind *OPC?";
            tracing::warn!(address = %self.bus.address(), "{warning}");
        }
        Ok(())
    }

    async fn read_done_bit(&mut self) -> Option<bool> {
        let timeout_ms = self.settings.timeout_ms.min(MAX_TRIAL_MS);
        let reply = self.read_events(timeout_ms).await;
        has_done_bit(&reply.ok()?)
    }

    /// Reading the register clears it, so its other bits are kept for [`Self::with_kept_events`].
    async fn read_events(&mut self, timeout_ms: u32) -> Result<String, Fault> {
        let reply = self.query(READ_EVENTS, timeout_ms).await?;
        self.kept_events = number(&reply).unwrap_or_default() & !1;
        Ok(reply)
    }

    /// The answer that `query` would have had without the polling: a profile may read errors there.
    pub(super) fn with_kept_events(&mut self, query: &str, reply: String) -> String {
        match number(&reply) {
            Some(events) if self.kept_events != 0 && query.eq_ignore_ascii_case(READ_EVENTS) => {
                let header = reply.trim_end_matches(|it: char| !it.is_whitespace());
                format!("{header}{}", events | std::mem::take(&mut self.kept_events))
            }
            _ => reply,
        }
    }

    /// Returns once the commands that were sent have been carried out.
    pub(super) async fn await_completion(&mut self, complete: &Completion) -> Result<(), Fault> {
        if self.has_event_register != Some(true) {
            return self.poll(&complete.query, complete.timeout_ms).await;
        }
        // Work that a stop interrupted may have set the bit since it was last read.
        self.is_done(READ_EVENTS, complete.timeout_ms).await?;
        self.tell(SET_BIT_WHEN_DONE).await?;
        self.poll(READ_EVENTS, complete.timeout_ms).await
    }

    async fn poll(&mut self, query: &str, timeout_ms: u32) -> Result<(), Fault> {
        let give_up = Instant::now() + millis(timeout_ms);
        loop {
            if self.is_done(query, timeout_ms).await? {
                return Ok(());
            }
            if Instant::now() >= give_up {
                return Err(Fault::Unanswered(format!(
                    "had not finished after {timeout_ms} ms"
                )));
            }
            sleep(POLL).await;
        }
    }

    /// Any other reply, such as a refusal of the command, leaves the line out of step.
    async fn is_done(&mut self, query: &str, timeout_ms: u32) -> Result<bool, Fault> {
        let reply = match query {
            READ_EVENTS => self.read_events(timeout_ms).await?,
            _ => self.query(query, timeout_ms).await?,
        };
        let is_done = match query {
            READ_EVENTS => has_done_bit(&reply),
            _ => number(&reply).filter(|n| *n <= 1).map(|n| n == 1),
        };
        is_done.ok_or_else(|| {
            self.mark_out_of_step();
            let (query, reply) = (quote(query), quote(&reply));
            Fault::Garbled(format!(
                "answered {query} with {reply}, which does not say whether it has finished"
            ))
        })
    }

    /// Sends a line that has no answer.
    async fn tell(&mut self, line: &str) -> Result<(), Fault> {
        let exchange = self.prepared().map_err(Fault::Unanswered)?;
        exchange.pause().await;
        exchange
            .send_command(line, None)
            .await
            .map_err(Fault::Unanswered)?;
        exchange.skip_prompt_or_echo(line).await
    }
}
