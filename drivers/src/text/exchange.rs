//! Commands and replies on one open port, and keeping the two in step.
//!
//! Replies carry no ids, but they come in order. So when it is out of step the identity query
//! is sent, and whatever comes before its answer is stale.
//!
//! Any future here may be dropped: the state says "out of step" from the moment of sending
//! until the reply has been taken.

mod block;
mod echo;
mod frames;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use self::echo::Echo;
use super::framing::{Framing, Heard, trimmed};
use super::link::Link;
use super::settings::{Identity, Settings};
use crate::wire::{BRIEF_WAIT_MS, Fault, Outgoing, Pattern, millis, quote, with_bytes};

/// One open port. Its errors are sentences whose subject is the instrument.
pub struct Exchange {
    settings: Arc<Settings>,
    framing: Arc<Framing>,
    link: Link,
    inbox: Vec<u8>,
    expecting: Expecting,
    /// The most bytes of a list that have been in the inbox at once.
    longest_piece: usize,
    heard_at: Instant,
    /// When something was last sent, or last waited for in vain.
    asked_at: Instant,
    /// When the identity was first asked for with nothing heard since.
    silent_since: Option<Instant>,
    /// The quiet that the instrument needs before the next command.
    gap: Duration,
    stage: Stage,
    /// The instrument has had the profile's `wake`, and has not fallen silent since.
    is_awake: bool,
    /// The same for its `on_connect`.
    pub is_set_up: bool,
    in_step: bool,
    /// The reply to the latest request has not been seen.
    is_awaiting: bool,
    /// A reply was given up on after a whole timeout of silence, and may still come.
    is_overdue: bool,
    broken: bool,
    markers: Markers,
    echo: Echo,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    /// Nothing but the identity query may be sent.
    Unidentified,
    Identified,
}

/// What the latest request is answered with.
#[derive(Clone, Copy, PartialEq)]
enum Expecting {
    Acknowledgement,
    Answer,
    /// An answer that may be long, and may take as long as it keeps coming.
    List {
        each_piece: Duration,
    },
    Blocks,
}

/// The identity queries that are unanswered: lost, or late.
#[derive(Default)]
struct Markers {
    owed: u32,
    /// How many of them were sent before the latest other command, whose reply may follow their
    /// answers.
    early: u32,
    /// Set when an answer came that may belong to an early query. If no other has come by this
    /// time, it belonged to the latest.
    confirmed_at: Option<Instant>,
}

impl Exchange {
    pub fn new(link: Link, settings: Arc<Settings>, framing: Arc<Framing>) -> Self {
        Self {
            inbox: Vec::new(),
            expecting: Expecting::Answer,
            longest_piece: 0,
            heard_at: Instant::now(),
            asked_at: link.opened_at(),
            silent_since: None,
            gap: millis(settings.startup_ms),
            stage: Stage::Starting,
            is_awake: false,
            is_set_up: false,
            in_step: false,
            is_awaiting: false,
            is_overdue: false,
            broken: false,
            markers: Markers::default(),
            echo: Echo::new(settings.echo),
            link,
            framing,
            settings,
        }
    }

    /// Whether no reply is outstanding, and nothing has come unasked.
    pub async fn is_in_step(&mut self) -> Result<bool, String> {
        self.take_arrivals().await?;
        let is_echoing = self.echo.strip(&mut self.inbox);
        self.skip_unasked();
        self.in_step &= is_echoing || self.is_inbox_blank();
        if self.in_step && !is_echoing {
            // A NUL that pads the last reply is no damage to the next.
            self.inbox.retain(|byte| *byte != 0);
        }
        Ok(self.in_step)
    }

    pub fn has_all_replies(&self) -> bool {
        self.in_step
    }

    /// Whether the port is known to lead to the right instrument.
    pub fn is_identified(&self) -> bool {
        self.stage == Stage::Identified && !self.is_broken()
    }

    /// Whether the port must be closed and opened again.
    pub fn is_broken(&self) -> bool {
        self.broken || self.link.is_closed()
    }

    /// The last reply made no sense, so more of it may follow.
    pub fn mark_out_of_step(&mut self) {
        self.in_step = false;
    }

    /// Whether it has stopped waiting for a reply, since this was last asked.
    pub fn take_overdue(&mut self) -> bool {
        std::mem::take(&mut self.is_overdue)
    }

    pub fn abandon(self) {
        self.link.abandon();
    }

    /// Returns once a command can be sent, and the next reply will be its own.
    pub async fn prepare(&mut self) -> Result<(), String> {
        self.pause().await;
        if self.stage == Stage::Starting {
            self.take_arrivals().await?;
            self.inbox.clear();
            self.gap = millis(self.settings.min_gap_ms);
            self.in_step = self.settings.identity.is_none();
            self.stage = match self.in_step {
                true => Stage::Identified,
                false => Stage::Unidentified,
            };
        }
        self.await_rest_of_unasked().await?;
        if !self.is_in_step().await? {
            self.echo.reconsider();
            // With no terminator, only a fresh start finds the beginning of a reply again.
            if self.settings.reply_length.is_some() {
                self.inbox.clear();
            }
            let timeout_ms = self.settings.timeout_ms;
            match self.settings.identity.clone() {
                Some(identity) => drop(self.identify(&identity, timeout_ms).await?),
                None => self.await_quiet().await?,
            }
        }
        self.pause().await;
        Ok(())
    }

    /// A line that is still arriving may turn out to be one of those that come unasked.
    async fn await_rest_of_unasked(&mut self) -> Result<(), String> {
        if self.in_step && self.settings.skips_lines() {
            self.take_arrivals().await?;
            if !self.is_inbox_blank() {
                self.await_end(Instant::now() + millis(BRIEF_WAIT_MS))
                    .await?;
            }
        }
        Ok(())
    }

    /// Waits out the gap since the last command, or since its reply.
    pub async fn pause(&mut self) {
        let since = match self.stage {
            Stage::Starting => self.asked_at,
            _ => self.asked_at.max(self.heard_at),
        };
        // Even a sleep that is already over costs a tick of the timer.
        if since.elapsed() < self.gap {
            sleep_until(since + self.gap).await;
        }
    }

    async fn send_query(&mut self, query: &str) -> Result<(), String> {
        self.pause().await;
        self.send(&with_bytes(query), false).await?;
        self.expecting = Expecting::Answer;
        Ok(())
    }

    /// With `is_list`, the answer may be long, and the timeout is for each piece of it.
    pub async fn query(
        &mut self,
        query: &str,
        timeout_ms: u32,
        is_list: bool,
    ) -> Result<String, Fault> {
        self.send_query(query).await.map_err(Fault::Unanswered)?;
        if is_list {
            let each_piece = millis(timeout_ms);
            (self.expecting, self.longest_piece) = (Expecting::List { each_piece }, 0);
        }
        let is_identity = (self.settings.identity.as_ref()).is_some_and(|it| it.query == query);
        self.next_reply(query, false, timeout_ms, |_| is_identity)
            .await
    }

    pub async fn send_command(
        &mut self,
        command: &str,
        ack: Option<&Pattern>,
    ) -> Result<(), String> {
        let echo_could_answer = self.settings.echo_could_answer(command, ack);
        self.send(command, echo_could_answer).await?;
        self.gap = self.gap.max(millis(self.settings.gap_after_set_ms));
        Ok(())
    }

    async fn send(&mut self, line: &str, echo_could_answer: bool) -> Result<(), String> {
        self.markers.early = self.markers.owed;
        self.markers.confirmed_at = None;
        self.write(line, echo_could_answer).await
    }

    /// Sends a stop's command on a shared port, and gives its reply a moment, so that the next
    /// instrument's stop does not collide with that. With `is_doubtful`, no reply is believed.
    pub async fn send_briefly(
        &mut self,
        order: &Outgoing<'_>,
        is_doubtful: bool,
    ) -> Result<(), String> {
        let was_in_step = self.in_step && !is_doubtful;
        self.send_command(&order.to, order.ack).await?;
        let is_over = match order.ack.is_some() || self.settings.answers_every_command() {
            true => {
                let may_be_blank = order.ack.is_none();
                let reply =
                    self.next_reply(&order.to, may_be_blank, BRIEF_WAIT_MS, |_| was_in_step);
                reply.await.is_ok()
            }
            // It may yet be refused, which the identity would show.
            false => self.settings.identity.is_none(),
        };
        self.in_step = was_in_step && is_over;
        Ok(())
    }

    /// The reply to a command that was just sent.
    pub async fn acknowledgement(
        &mut self,
        order: &Outgoing<'_>,
        is_stop: bool,
        timeout_ms: u32,
    ) -> Result<String, Fault> {
        let is_marker_owed = self.markers.owed > 0;
        let fits = |reply: &str| is_stop || order.ack.is_some_and(|ack| ack.matches(reply));
        self.next_reply(&order.to, false, timeout_ms, |reply| {
            !is_marker_owed && fits(reply)
        })
        .await
    }

    /// Takes the echo or the prompt that follows a command, if the profile has either.
    pub async fn skip_prompt_or_echo(&mut self, sent: &str) -> Result<(), Fault> {
        if self.settings.answers_every_command() {
            self.next_reply(sent, true, self.settings.timeout_ms, |_| false)
                .await?;
        }
        Ok(())
    }

    /// Follows up a command that has no acknowledgement with the best sign of its arrival
    /// that the instrument offers. Returns what it said meanwhile.
    pub async fn follow_up(
        &mut self,
        sent: &str,
        is_stop: bool,
        timeout_ms: u32,
    ) -> Result<String, Fault> {
        let settings = self.settings.clone();
        if let Some(identity) = settings
            .identity
            .as_ref()
            .filter(|_| settings.prompt.is_empty())
        {
            let said = self.identify(identity, timeout_ms).await;
            return undamaged(sent, said.map_err(Fault::Unanswered)?);
        }
        if !settings.answers_every_command() {
            self.in_step = true;
            return Ok(String::new());
        }
        let may_be_identity = is_stop && self.markers.owed == 0;
        self.next_reply(sent, true, timeout_ms, |_| may_be_identity)
            .await
    }

    /// A reply that looks like the identity is skipped as a late one, unless it `is_own`.
    async fn next_reply(
        &mut self,
        sent: &str,
        may_be_blank: bool,
        timeout_ms: u32,
        is_own: impl Fn(&str) -> bool,
    ) -> Result<String, Fault> {
        let deadline = Instant::now() + millis(timeout_ms);
        let mut echo_due = self.settings.echoes_text();
        self.is_awaiting = true;
        while let Some(mut heard) = self.frame(deadline).await.map_err(Fault::Unanswered)? {
            if echo_due {
                let Some((_, rest)) = heard.text.split_once(trimmed(&with_bytes(sent))) else {
                    continue;
                };
                (heard.text, echo_due) = (trimmed(rest).into(), false);
            }
            if heard.damage.is_some() {
                // The damage may have made two lines of one, so the line stays out of step.
                self.is_awaiting = false;
                return undamaged(sent, heard);
            }
            let is_marker = (self.settings.identity.as_ref())
                .is_some_and(|identity| identity.is_in(&heard.text) && !is_own(&heard.text));
            if !is_marker && (may_be_blank || !heard.text.is_empty()) {
                self.note_reply();
                return Ok(heard.text);
            }
        }
        Err(self.give_up(sent, timeout_ms))
    }

    fn note_reply(&mut self) {
        (self.in_step, self.is_awaiting) = (true, false);
        self.expecting = Expecting::Acknowledgement;
        self.markers = Markers::default();
        self.echo.note_reply();
    }

    fn give_up(&mut self, sent: &str, timeout_ms: u32) -> Fault {
        self.asked_at = Instant::now();
        Fault::Unanswered(self.silence(sent, timeout_ms))
    }

    async fn ask_identity(&mut self, identity: &Identity) -> Result<(), String> {
        if !self.is_awake {
            for step in &self.settings.clone().wake {
                self.pause().await;
                self.send_command(&step.constant()?.to, None).await?;
                sleep(millis(step.wait_ms.unwrap_or(0))).await;
            }
            self.is_awake = true;
        }
        self.pause().await;
        self.silent_since.get_or_insert_with(Instant::now);
        self.markers.owed = self.markers.owed.saturating_add(1);
        self.write(&with_bytes(&identity.query), false).await?;
        self.expecting = Expecting::Answer;
        Ok(())
    }

    /// Whether the identity has been asked just once on this connection, and not given. Many
    /// instruments lose the first line after their port is opened.
    fn may_have_lost_first_line(&self) -> bool {
        self.stage != Stage::Identified && self.markers.owed == 1
    }

    /// Gets in step. Returns the last thing that the instrument said before its identity.
    async fn identify(&mut self, identity: &Identity, timeout_ms: u32) -> Result<Heard, String> {
        // Each caller may give up before its own timeout. So silence is counted across callers, or
        // a dead connection would stay open for good.
        let time_limit = millis(timeout_ms);
        let is_overdue = self
            .silent_since
            .is_some_and(|at| at.elapsed() > time_limit);
        if self.link.is_tcp() && is_overdue && !self.may_have_lost_first_line() {
            return Err(self.unidentified(identity, "", timeout_ms));
        }
        if self.markers.confirmed_at.is_none() {
            self.ask_identity(identity).await?;
        }
        let mut deadline = match self.may_have_lost_first_line() {
            true => Instant::now() + time_limit / 2,
            false => Instant::now() + time_limit,
        };
        let mut said = Heard::default();
        loop {
            match self
                .frame(self.markers.confirmed_at.unwrap_or(deadline))
                .await?
            {
                Some(heard) if heard.damage.is_none() && identity.is_in(&heard.text) => {
                    self.stage = Stage::Identified;
                    self.markers.owed = self.markers.owed.saturating_sub(1);
                    if self.markers.early == 0 {
                        break;
                    }
                    self.markers.early -= 1;
                    self.markers.confirmed_at = Some(Instant::now() + time_limit);
                }
                Some(heard) if heard.text.is_empty() || heard.text == identity.query => {}
                Some(heard) => said = heard,
                None if self.markers.confirmed_at.is_some() => {
                    self.markers = Markers::default();
                    break;
                }
                None if self.may_have_lost_first_line() => {
                    self.is_awake = false;
                    self.ask_identity(identity).await?;
                    deadline = Instant::now() + time_limit;
                }
                None => return Err(self.unidentified(identity, &said.text, timeout_ms)),
            }
        }
        self.markers.confirmed_at = None;
        self.in_step = true;
        // The echo of the latest query is still to come if this answered an earlier one.
        if self.markers.owed == 0 {
            self.echo.note_reply();
        }
        Ok(said)
    }

    fn unidentified(&mut self, identity: &Identity, said: &str, waited_ms: u32) -> String {
        let is_other_instrument = self.stage != Stage::Identified && !said.is_empty();
        // A serial port stays open, because opening it resets some boards.
        self.broken = is_other_instrument || self.link.is_tcp();
        self.link.discard_unsent();
        // It may have been switched off, and then it has forgotten what it was told.
        (self.is_awake, self.is_set_up) = (false, false);
        if !is_other_instrument {
            return self.silence(&identity.query, waited_ms);
        }
        let wanted = Vec::from_iter(identity.contains.iter().map(|part| quote(part)));
        format!(
            "answered {} with {}, which lacks {}: it is not the instrument of this profile",
            quote(&identity.query),
            quote(said),
            wanted.join(" or "),
        )
    }

    /// With no query to mark the place, a late reply can only be waited out.
    async fn await_quiet(&mut self) -> Result<(), String> {
        let quiet = millis(self.settings.timeout_ms);
        let give_up = Instant::now() + 2 * quiet;
        let mut noise_at = self.heard_at;
        loop {
            let is_echoing = self.echo.strip(&mut self.inbox);
            self.skip_unasked();
            let may_be_unasked =
                self.settings.skips_lines() && self.framing.find_end(&self.inbox, 0).is_none();
            if !may_be_unasked {
                // A prompt may be blank, and the whole reply.
                let may_be_prompt = !self.settings.prompt.is_empty() && !self.inbox.is_empty();
                self.is_awaiting &= is_echoing || self.is_inbox_blank() && !may_be_prompt;
                if !is_echoing {
                    self.inbox.clear();
                }
                noise_at = self.heard_at;
            }
            let quiet_at = self.asked_at.max(noise_at) + quiet;
            if quiet_at > give_up {
                return Err(
                    "keeps talking unasked; list such lines in the profile's `unasked`".into(),
                );
            }
            if !self.receive(quiet_at).await? {
                break;
            }
        }
        self.inbox.clear();
        self.is_set_up &= !self.is_awaiting;
        self.is_overdue |= std::mem::take(&mut self.is_awaiting);
        // Reconnecting discards a reply that comes later still, and shows whether the peer has
        // gone.
        if self.link.is_tcp() {
            self.broken = true;
            return Err("needs a new connection".into());
        }
        self.in_step = true;
        Ok(())
    }

    fn silence(&self, sent: &str, waited: u32) -> String {
        let sent = quote(sent);
        let heard = self.framing.untrimmed(&self.inbox);
        if self.is_inbox_blank() {
            return format!("did not answer {sent} within {waited} ms");
        }
        format!(
            "began to answer {sent} with {} and did not end it within {waited} ms; \
             check the profile's terminators and serial settings",
            quote(&heard)
        )
    }
}

fn undamaged(sent: &str, heard: Heard) -> Result<String, Fault> {
    let Some(damage) = heard.damage else {
        return Ok(heard.text);
    };
    let (sent, text) = (quote(sent), quote(&heard.text));
    Err(Fault::Garbled(format!(
        "answered {sent} with {text}, which has {damage}"
    )))
}
