//! Queries and commands as lines of text, with SCPI's completion query and error queue.

mod completion;
mod error_queue;
mod readback;
mod steps;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::sleep;

use super::bus::{BusUser, Turn, Urgency};
use super::exchange::Exchange;
use super::framing::{FLOW_CONTROL, Framing};
use super::link::Link;
use super::prologix;
use super::settings::{ADDRESS, Settings};
use crate::address::Station;
use crate::port::{Parity, SerialSettings};
use crate::wire::{
    BLOCK_MARK, BRIEF_WAIT_MS, Fault, Field, Outgoing, Reply, Transport, TransportNeeds,
};
use crate::wire::{millis, quote, with_bytes};
use crate::{Site, Tap};

/// The reply of a command that is known to be complete, as `*OPC?` gives it.
const DONE: &str = "1";
/// How often work that actuates nothing starts again, after a stop has taken the port from it.
const MAX_PREEMPTIONS: u32 = 8;
const PREEMPTED: &str = "had not answered when a stop needed the port that it shares";

pub struct Terminal {
    settings: Arc<Settings>,
    framing: Arc<Framing>,
    bus: BusUser,
    gpib: Option<u8>,
    tap: Tap,
    spool_dir: Option<PathBuf>,
    exchange: Option<Exchange>,
    openings: u64,
    /// Whether `*ESR?` shows when work is done. None until that was tried.
    has_event_register: Option<bool>,
    /// The bits that polling has cleared from that register, and that nobody has asked for yet.
    kept_events: u8,
    has_safe_values: bool,
    is_stop: bool,
    /// How often other instruments' stops have taken the port from the present stop.
    stop_preemptions: u32,
    /// A reply never came, and with no identity query to mark the place, it may come yet.
    is_reply_owed: bool,
    refused_reply: Option<String>,
    /// For each kind of write that was sent on this connection: whether the instrument has always
    /// taken it without a word.
    is_silent_after: BTreeMap<String, bool>,
}

/// Whether any text of the profile has XON or XOFF in it, as a prompt or a word may.
fn has_flow_control(value: &toml::Value) -> bool {
    match value {
        toml::Value::String(text) => {
            (with_bytes(text).bytes()).any(|byte| FLOW_CONTROL.contains(&byte))
        }
        toml::Value::Array(items) => items.iter().any(has_flow_control),
        toml::Value::Table(keys) => keys.values().any(has_flow_control),
        _ => false,
    }
}

impl Terminal {
    /// An error says what is wrong with the site.
    pub fn new(
        settings: Arc<Settings>,
        site: &Site,
        needs: &TransportNeeds,
    ) -> Result<Self, String> {
        let address = site.shared_stream()?;
        let (gpib, unit) = match address.station() {
            Some(Station::Gpib(gpib)) => (Some(*gpib), settings.address.clone()),
            Some(Station::Unit(unit)) if settings.address.is_some() => (None, Some(unit.clone())),
            Some(Station::Unit(_)) => {
                return Err(
                    "the profile has no `{address}` in its `send_frame`, so its instrument \
                            cannot share a port; remove `?address=`"
                        .into(),
                );
            }
            None => (None, settings.address.clone()),
        };
        let silence = match (gpib, &unit) {
            (Some(_), _) => Some(prologix::READ_ENDS_AFTER),
            (None, Some(_)) if settings.replies_have(ADDRESS) => Some(millis(BRIEF_WAIT_MS)),
            (None, Some(_)) => Some(millis(settings.timeout_ms)),
            (None, None) => None,
        };
        // The profile's `[serial]` is for the instrument's own port, and not for an adapter's.
        let serial = gpib.map_or(needs.serial, |_| SerialSettings::default());
        let profile = needs.origin.text.parse().map(toml::Value::Table);
        let framing = Framing::new(
            settings.clone(),
            unit.unwrap_or_default(),
            serial.parity != Parity::None,
            profile.is_ok_and(|profile| has_flow_control(&profile)),
        );
        Ok(Self {
            framing: Arc::new(framing),
            bus: BusUser::new(address.port().clone(), serial, site.tap.clone(), silence),
            tap: site.tap.clone(),
            spool_dir: site.spool_dir.clone(),
            exchange: None,
            openings: 0,
            has_event_register: None,
            kept_events: 0,
            has_safe_values: needs.has_safe_values,
            is_stop: false,
            stop_preemptions: 0,
            is_reply_owed: false,
            refused_reply: None,
            is_silent_after: BTreeMap::new(),
            settings,
            gpib,
        })
    }

    async fn open(&mut self) -> Result<(), String> {
        self.close_if_broken();
        if let Some(exchange) = &mut self.exchange {
            let was_identified = exchange.is_identified();
            let prepared = exchange.prepare().await;
            if !(was_identified && exchange.is_broken()) {
                prepared?;
                return self.set_up().await;
            }
            self.close_if_broken();
        }
        let port = self.bus.open(millis(self.settings.timeout_ms)).await;
        let port = port.map_err(|error| format!("cannot be reached: {error}"))?;
        self.openings += 1;
        // It may have been restarted, or replaced, and answer differently now.
        self.is_silent_after.clear();
        let link = Link::new(port, self.tap.clone(), self.gpib);
        let exchange = Exchange::new(link, self.settings.clone(), self.framing.clone());
        self.exchange.insert(exchange).prepare().await?;
        self.set_up().await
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

    /// How long a request may keep the port from another instrument's stop. For a stop it grows,
    /// so that slow instruments do not take the port from each other for ever.
    fn grace(&self) -> Duration {
        millis(BRIEF_WAIT_MS) * (1 + u32::from(self.is_stop) * self.stop_preemptions)
    }

    /// A turn at the port, in which the next reply will belong to the next request.
    async fn connected_turn(&mut self) -> Result<Turn, String> {
        let urgency = if self.is_stop {
            Urgency::Stop
        } else {
            Urgency::Work
        };
        for _ in 0..MAX_PREEMPTIONS {
            let turn = self.bus.take_turn(urgency).await;
            if turn.follows_another && self.settings.identity.is_some() {
                self.mark_out_of_step();
            }
            match turn.unless_preempted(self.grace(), self.open()).await {
                Some(Ok(())) => return Ok(turn),
                Some(Err(why)) => {
                    self.finish(turn);
                    return Err(why);
                }
                None => self.stop_preemptions += 1,
            }
        }
        Err(PREEMPTED.into())
    }

    /// A turn for a request that follows [`Transport::ensure_connected`]. Only on a shared port
    /// can anything have happened in between.
    async fn next_turn(&mut self) -> Result<Turn, String> {
        self.refused_reply = None;
        match self.bus.is_shared() {
            true => self.connected_turn().await,
            false => Ok(self.bus.take_turn(Urgency::Work).await),
        }
    }

    fn finish(&mut self, turn: Turn) {
        let is_answered = self.exchange.as_ref().is_none_or(Exchange::has_all_replies);
        self.close_if_broken();
        turn.finish(is_answered);
    }

    async fn query(&mut self, query: &str, timeout_ms: u32) -> Result<String, Fault> {
        let exchange = self.prepared().map_err(Fault::Unanswered)?;
        let reply = exchange.query(query, timeout_ms, false).await?;
        Ok(self.with_kept_events(query, reply))
    }

    async fn read_once(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        self.run_steps(&field.before).await?;
        let timeout_ms = field.timeout_ms.unwrap_or(self.settings.timeout_ms);
        if field.is_binary() {
            let spool_dir = self.spool_dir.clone();
            let exchange = self.prepared().map_err(Fault::Unanswered)?;
            return exchange
                .blocks(query, timeout_ms, spool_dir.as_deref())
                .await;
        }
        let exchange = self.prepared().map_err(Fault::Unanswered)?;
        let reply = exchange.query(query, timeout_ms, field.is_large()).await?;
        Ok(self.with_kept_events(query, reply).into())
    }

    async fn read(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        let mut reply = self.read_once(query, field).await?;
        // An answer that may be the late reply to an earlier request is not believed.
        if std::mem::take(&mut self.is_reply_owed) {
            self.mark_out_of_step();
            self.open().await.map_err(Fault::Unanswered)?;
            reply = self.read_once(query, field).await?;
        }
        let text = reply.text.as_deref().unwrap_or_default();
        self.rule_out_refusal(query, text)?;
        // Anything but a terminator after the block means that the length was not the block's.
        if field.block.is_some() && !(reply.blocks.len() == 1 && text.ends_with(BLOCK_MARK)) {
            self.mark_out_of_step();
            let (query, length) = (quote(query), reply.blocks.first().map_or(0, |it| it.size()));
            let why = format!("did not end its block for {query} after {length} bytes");
            return Err(Fault::Garbled(why));
        }
        reply
            .text
            .take_if(|text| self.settings.means_no_value(text));
        Ok(reply)
    }

    /// Sends a command, and returns the best sign of its arrival that the instrument offers.
    async fn deliver(&mut self, order: &Outgoing<'_>) -> Result<String, Fault> {
        let (settings, command, is_stop) = (self.settings.clone(), &order.to, self.is_stop);
        let timeout_ms = order.timeout_ms.unwrap_or(settings.timeout_ms);
        // Work that began before a stop may run on long after the output is off. So a stop that
        // safe values can confirm does not wait for it.
        let waits_for_work = !(is_stop && self.has_safe_values);
        let wait = async {
            if let Some(wait_ms) = order.message.wait_ms {
                sleep(millis(wait_ms)).await;
            }
        };
        let exchange = self.prepared().map_err(Fault::Unanswered)?;
        exchange
            .send_command(command, order.ack)
            .await
            .map_err(Fault::Unanswered)?;
        if order.ack.is_some() {
            let reply = exchange.acknowledgement(order, is_stop, timeout_ms).await?;
            wait.await;
            return Ok(reply);
        }
        wait.await;
        let Some(complete) = settings.complete.as_ref().filter(|_| waits_for_work) else {
            let said = exchange.follow_up(command, is_stop, timeout_ms).await?;
            self.note_said(order, &said);
            return Ok(said);
        };
        exchange.skip_prompt_or_echo(command).await?;
        self.await_completion(complete).await?;
        Ok(DONE.into())
    }

    /// Sends a command, and finds out whether the instrument refused it.
    async fn command(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        if let Some(expected) = self.readback_of(order) {
            return self.command_and_read(order, expected).await;
        }
        let reply = self.deliver(order).await?;
        self.rule_out_refusal(&order.to, &reply)?;
        if order.ack.is_some_and(|ack| !ack.matches(&reply)) {
            return Ok(reply.into());
        }
        match self.take_errors().await?.as_slice() {
            [] => Ok(reply.into()),
            errors => {
                let (sent, errors) = (quote(&order.to), quote(&errors.join("; ")));
                Err(Fault::Refused(format!("refused {sent}: {errors}")))
            }
        }
    }

    async fn actuate(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        self.run_steps(order.before)
            .await
            .map_err(|fault| match fault {
                // The command itself has not been sent, so its outcome is not in doubt.
                Fault::Unanswered(why) => Fault::Unsent(why),
                Fault::Garbled(why) => Fault::Refused(why),
                other => other,
            })?;
        self.command(order).await
    }

    fn rule_out_refusal(&mut self, sent: &str, reply: &str) -> Result<(), Fault> {
        if !self.settings.is_refusal(reply) {
            return Ok(());
        }
        self.refused_reply = Some(reply.into());
        let refusal = format!("refused {}: {}", quote(sent), quote(reply));
        Err(
            match self.settings.busy.iter().any(|it| it.matches(reply)) {
                true => Fault::Busy(refusal),
                false => Fault::Refused(refusal),
            },
        )
    }

    async fn prepare_command(&mut self) -> Result<(), Fault> {
        self.try_event_register().await?;
        self.log_old_errors().await?;
        self.prepared().map_err(Fault::Unanswered)?.pause().await;
        Ok(())
    }
}

#[async_trait]
impl Transport for Terminal {
    fn connection(&self) -> Option<u64> {
        let is_open = self.exchange.as_ref().is_some_and(Exchange::is_identified);
        is_open.then_some(self.openings)
    }

    async fn ensure_connected(&mut self) -> Result<(), String> {
        let turn = self.connected_turn().await?;
        self.finish(turn);
        Ok(())
    }

    async fn prepare_write(&mut self) -> Result<(), String> {
        for _ in 0..MAX_PREEMPTIONS {
            let turn = self.next_turn().await?;
            if let Some(prepared) = turn
                .unless_preempted(self.grace(), self.prepare_command())
                .await
            {
                self.finish(turn);
                return prepared.map_err(Fault::into_message);
            }
            self.stop_preemptions += 1;
        }
        Err(PREEMPTED.into())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        for _ in 0..MAX_PREEMPTIONS {
            let turn = self.next_turn().await.map_err(Fault::Unsent)?;
            if let Some(reply) = turn
                .unless_preempted(self.grace(), self.read(query, field))
                .await
            {
                self.finish(turn);
                return reply;
            }
            self.stop_preemptions += 1;
        }
        Err(Fault::Unanswered(PREEMPTED.into()))
    }

    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        // Unlike other commands, a stop's may be sent again.
        for _ in 0..if self.is_stop { MAX_PREEMPTIONS } else { 1 } {
            let turn = self.next_turn().await.map_err(Fault::Unsent)?;
            if let Some(reply) = turn
                .unless_preempted(self.grace(), self.actuate(order))
                .await
            {
                self.finish(turn);
                return reply;
            }
            self.stop_preemptions += 1;
        }
        Err(Fault::Unanswered(PREEMPTED.into()))
    }

    /// The stop uses the same connection as the last command, so it cannot arrive before that
    /// command.
    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]) {
        let is_shared = self.bus.is_shared();
        let must_wait = is_shared || orders.len() > 1 || self.settings.error_queue.is_some();
        let Some(exchange) = &mut self.exchange else {
            return;
        };
        let turn = self.bus.take_turn(Urgency::StopNow).await;
        if exchange.is_in_step().await != Ok(true) || must_wait {
            for order in orders {
                exchange.pause().await;
                let sent = match exchange.is_broken() {
                    true => break,
                    false if is_shared => exchange.send_briefly(order, turn.follows_another).await,
                    false => exchange.send_command(&order.to, order.ack).await,
                };
                if sent.is_err() {
                    break;
                }
            }
        }
        // Dropped, the turn counts its silence from the last command, and not from now.
        if exchange.has_all_replies() {
            turn.finish(true);
        }
    }

    fn set_stop_mode(&mut self, is_stop: bool) {
        (self.is_stop, self.stop_preemptions) = (is_stop, 0);
    }

    fn mark_out_of_step(&mut self) {
        self.exchange
            .iter_mut()
            .for_each(Exchange::mark_out_of_step);
    }

    fn refused_reply(&self) -> Option<&str> {
        self.refused_reply.as_deref()
    }

    async fn queued_errors(&mut self) -> Result<Vec<String>, Fault> {
        let turn = self.connected_turn().await.map_err(Fault::Unsent)?;
        let errors = turn
            .unless_preempted(self.grace(), self.take_errors())
            .await;
        self.finish(turn);
        errors.unwrap_or(Err(Fault::Unanswered(PREEMPTED.into())))
    }
}
