//! Commands that only prepare the instrument: those on connecting, and those ahead of a request.

use super::Terminal;
use crate::wire::{Fault, Message, Transport, quote};

impl Terminal {
    /// Sends `on_connect`, if the instrument is new on the line or may have been off.
    pub(super) async fn set_up(&mut self) -> Result<(), String> {
        if self.prepared()?.is_set_up {
            return Ok(());
        }
        let settings = self.settings.clone();
        match self.run_steps(&settings.on_connect).await {
            Ok(()) => self.prepared()?.is_set_up = true,
            // An instrument that is too busy for these must still get its stop.
            Err(_) if self.is_stop => self.prepared()?.prepare().await?,
            Err(fault) => return Err(fault.into_message()),
        }
        Ok(())
    }

    /// Fails unless the instrument took each, since what follows could reach the wrong channel.
    pub(super) async fn run_steps(&mut self, steps: &[Message]) -> Result<(), Fault> {
        if steps.is_empty() {
            return Ok(());
        }
        self.log_old_errors().await?;
        for step in steps {
            let order = step.constant().map_err(Fault::Unsent)?;
            self.prepared().map_err(Fault::Unsent)?.pause().await;
            let text = self.command(&order).await?.text.unwrap_or_default();
            if let Some(ack) = order.ack.filter(|ack| !ack.matches(&text)) {
                self.mark_out_of_step();
                let (sent, text, ack) = (quote(&order.to), quote(&text), quote(&ack.written));
                let why = format!("answered {sent} with {text}, which is not {ack}");
                return Err(Fault::Garbled(why));
            }
        }
        self.prepared().map_err(Fault::Unsent)?.pause().await;
        Ok(())
    }
}
