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
use crate::wire::{Transport, millis, quote};

const BLOCKING_QUERY: &str = "*OPC?";
const SET_BIT_WHEN_DONE: &str = "*OPC";
const READ_EVENTS: &str = "*ESR?";
const POLL: Duration = Duration::from_millis(25);
/// An instrument with no such register says nothing, and the first command waits for that.
const MAX_TRIAL_MS: u32 = 2000;

/// Some instruments put the query's header before the number.
fn number(reply: &str) -> Option<u8> {
    reply.split_whitespace().last()?.parse().ok()
}

fn has_done_bit(reply: &str) -> Option<bool> {
    number(reply).map(|events| events & 1 == 1)
}

impl Terminal {
    /// Finds out, before the first command, whether the event status register can be polled.
    /// Some instruments have `*OPC?` alone, and some have a register that never changes.
    pub(super) async fn try_event_register(&mut self) -> Result<(), String> {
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
            // The silence tells of the register only if the instrument is there.
            self.doubt();
            self.open().await?;
            self.poll(&complete.query, complete.timeout_ms).await?;
        }
        self.has_event_register = Some(is_set == Some(true));
        if is_set != Some(true) {
            let warning = "the instrument has no working *ESR?, so a stop may wait behind *OPC?";
            tracing::warn!(address = %self.address, "{warning}");
        }
        Ok(())
    }

    async fn read_done_bit(&mut self) -> Option<bool> {
        let patience_ms = self.settings.timeout_ms.min(MAX_TRIAL_MS);
        let reply = self.query(READ_EVENTS, patience_ms).await;
        has_done_bit(&reply.ok()?)
    }

    /// Returns once the commands that were sent have been carried out.
    pub(super) async fn await_completion(&mut self, complete: &Completion) -> Result<(), String> {
        if self.has_event_register != Some(true) {
            return self.poll(&complete.query, complete.timeout_ms).await;
        }
        // Work that a stop interrupted may have set the bit since it was last read.
        self.query(READ_EVENTS, complete.timeout_ms).await?;
        self.tell(SET_BIT_WHEN_DONE).await?;
        self.poll(READ_EVENTS, complete.timeout_ms).await
    }

    async fn poll(&mut self, query: &str, patience_ms: u32) -> Result<(), String> {
        let give_up = Instant::now() + millis(patience_ms);
        loop {
            let reply = self.query(query, patience_ms).await?;
            let is_done = match query {
                READ_EVENTS => has_done_bit(&reply),
                _ => number(&reply).filter(|n| *n <= 1).map(|n| n == 1),
            };
            match is_done {
                Some(true) => return Ok(()),
                Some(false) if Instant::now() < give_up => sleep(POLL).await,
                Some(false) => return Err(format!("had not finished after {patience_ms} ms")),
                None => {
                    self.doubt();
                    let (query, reply) = (quote(query), quote(&reply));
                    return Err(format!(
                        "answered {query} with {reply}, which does not say whether it has finished"
                    ));
                }
            }
        }
    }

    /// Sends a line that has no answer.
    async fn tell(&mut self, line: &str) -> Result<(), String> {
        let exchange = self.prepared()?;
        exchange.pause().await;
        exchange.send_command(line, None).await?;
        exchange.skip_prompt_or_echo(line).await
    }
}
