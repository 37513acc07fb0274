//! A write's readback as its acknowledgement, which saves asking for the identity after it.

use serde_json::Value;

use super::Terminal;
use crate::wire::{Expected, Fault, Outgoing, Reply};

/// What names the writes that an instrument treats alike: all numbers for one setting, or one
/// position of one switch. None for a text, which may be any command at all.
fn kind_of<'a>(order: &'a Outgoing<'_>) -> Option<&'a str> {
    match order.expected?.value {
        Value::Number(_) => Some(order.message.to.written.as_str()),
        Value::Bool(_) => Some(order.to.as_str()),
        _ => None,
    }
}

impl Terminal {
    /// The readback of a command that only the identity would acknowledge.
    ///
    /// The instrument must be known to say nothing to this kind of command. Otherwise its `1` for
    /// "done" could pass for the reading, and the reading for the answer to the next query.
    pub(super) fn readback_of<'a>(&self, order: &Outgoing<'a>) -> Option<Expected<'a>> {
        let has_own_check = order.ack.is_some()
            || order.message.wait_ms.is_some()
            || self.settings.complete.is_some()
            || self.settings.error_queue.is_some();
        let is_silent = self.is_silent_after.get(kind_of(order)?) == Some(&true);
        order.expected.filter(|_| is_silent && !has_own_check)
    }

    /// Takes note of what the instrument `said` between a command and its identity.
    pub(super) fn note_said(&mut self, order: &Outgoing<'_>, said: &str) {
        let is_followed_by_identity =
            self.settings.identity.is_some() && !self.settings.answers_every_command();
        if let Some(kind) = kind_of(order)
            && is_followed_by_identity
            && !self.settings.is_refusal(said)
        {
            *self.is_silent_after.entry(kind.to_owned()).or_insert(true) &= said.is_empty();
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
        self.note_said(order, &said);
        self.rule_out_refusal(&order.to, &said)?;
        Ok(said.into())
    }
}
