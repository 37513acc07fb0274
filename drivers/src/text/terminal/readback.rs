//! A write's readback as its acknowledgement, which saves asking for the identity after it.

use super::Terminal;
use crate::wire::{Expected, Fault, Outgoing, Reply};

impl Terminal {
    /// The readback of a command that only the identity would acknowledge.
    ///
    /// The instrument must be known to say nothing to a command. Otherwise its `1` for "done" could
    /// pass for the reading, and the reading for the answer to the next query.
    pub(super) fn readback_of<'a>(&self, order: &Outgoing<'a>) -> Option<Expected<'a>> {
        let has_own_check = order.ack.is_some()
            || order.message.wait_ms.is_some()
            || self.settings.complete.is_some()
            || self.settings.error_queue.is_some();
        let is_safe = self.is_silent_after_commands == Some(true) && !has_own_check;
        order.expected.filter(|_| is_safe)
    }

    /// Takes note of what the instrument `said` between a command and its identity.
    pub(super) fn note_said(&mut self, said: &str) {
        let is_followed_by_identity =
            self.settings.identity.is_some() && !self.settings.answers_every_command();
        if is_followed_by_identity && !self.is_stop && !self.settings.is_refusal(said) {
            *self.is_silent_after_commands.get_or_insert(true) &= said.is_empty();
        }
    }

    /// Sends a command and its readback's query. Any answer but the expected one may have been the
    /// instrument's reply to the command, so the identity then marks the place as usual.
    pub(super) async fn command_and_read(
        &mut self,
        order: &Outgoing<'_>,
        expected: Expected<'_>,
    ) -> Result<Reply, Fault> {
        let (settings, query) = (self.settings.clone(), expected.query().unwrap_or_default());
        let exchange = self.prepared().map_err(Fault::Unanswered)?;
        let sent = exchange.send_command(&order.to, None).await;
        sent.map_err(Fault::Unanswered)?;
        let first = exchange.query(query, settings.timeout_ms, false).await.ok();
        let reading = (first.clone())
            .filter(|text| !settings.is_refusal(text) && !settings.means_no_value(text));
        if let Some(shown) = reading.and_then(|text| expected.shown_in(&text.into())) {
            return Ok(Reply {
                shown: Some(shown),
                ..Reply::default()
            });
        }
        let second = (exchange.follow_up(&order.to, false, settings.timeout_ms)).await?;
        // A single reply is the query's.
        let said = first.filter(|_| !second.is_empty()).unwrap_or_default();
        self.note_said(&said);
        self.rule_out_refusal(&order.to, &said)?;
        Ok(said.into())
    }
}
