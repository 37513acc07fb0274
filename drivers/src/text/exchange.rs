//! Commands and replies on one open port, and keeping the two in step.
//!
//! Replies carry no ids, but they come in order. So when it is out of step the identity query
//! is sent, and whatever comes before its answer is stale.
//!
//! Any future here may be dropped: the state says "out of step" from the moment of sending
//! until the reply has been taken.

mod block;
mod echo;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use self::echo::Echo;
use super::settings::{Identity, Settings};
use crate::Tap;
use crate::port::{self, Port};
use crate::wire::{MAX_REPLY_BYTES, Pattern, millis, quote};

/// One open port. Its errors are sentences whose subject is the instrument.
pub struct Exchange {
    settings: Arc<Settings>,
    port: Port,
    tap: Tap,
    inbox: Vec<u8>,
    heard_at: Instant,
    /// When something was last sent, or last waited for in vain.
    asked_at: Instant,
    /// When the identity was first asked for with nothing heard since.
    silent_since: Option<Instant>,
    /// The quiet that the instrument needs before the next command.
    gap: Duration,
    stage: Stage,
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

fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\0')
}

impl Exchange {
    pub fn new(port: Port, settings: Arc<Settings>, tap: Tap) -> Self {
        Self {
            port,
            tap,
            inbox: Vec::new(),
            heard_at: Instant::now(),
            asked_at: Instant::now(),
            silent_since: None,
            gap: millis(settings.startup_ms),
            stage: Stage::Starting,
            in_step: false,
            is_awaiting: false,
            is_overdue: false,
            broken: false,
            markers: Markers::default(),
            echo: Echo::default(),
            settings,
        }
    }

    /// Whether no reply is outstanding, and nothing has come unasked.
    pub async fn is_in_step(&mut self) -> Result<bool, String> {
        self.take_arrivals().await?;
        let is_echoing = self.echo.strip(&mut self.inbox);
        self.in_step &= is_echoing || self.is_inbox_blank();
        Ok(self.in_step)
    }

    /// Whether the port is known to lead to the right instrument.
    pub fn is_identified(&self) -> bool {
        self.stage == Stage::Identified && !self.broken
    }

    /// Whether the port must be closed and opened again.
    pub fn is_broken(&self) -> bool {
        self.broken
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
        port::discard_unsent(&self.port);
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
        if !self.is_in_step().await? {
            self.echo.reconsider();
            match self.settings.identity.clone() {
                Some(identity) => drop(self.identify(&identity).await?),
                None => self.await_quiet().await?,
            }
        }
        self.pause().await;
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

    pub async fn send_query(&mut self, query: &str) -> Result<(), String> {
        self.send(query, false).await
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

    /// The reply to what was just sent.
    pub async fn reply(&mut self, sent: &str, timeout_ms: u32) -> Result<String, String> {
        self.next_reply(sent, false, timeout_ms).await
    }

    /// Takes the echo or the prompt that follows a command, if the profile has either.
    pub async fn skip_prompt_or_echo(&mut self, sent: &str) -> Result<(), String> {
        if self.settings.prompt.is_some() || self.settings.echo {
            self.skip_echo(sent).await?;
        }
        Ok(())
    }

    async fn skip_echo(&mut self, sent: &str) -> Result<String, String> {
        self.next_reply(sent, true, self.settings.timeout_ms).await
    }

    /// Follows up a command that has no acknowledgement with the best sign of its arrival
    /// that the instrument offers. Returns what it said meanwhile.
    pub async fn follow_up(&mut self, sent: &str) -> Result<String, String> {
        match (
            self.settings.prompt.is_some(),
            self.settings.identity.clone(),
        ) {
            (false, Some(identity)) => self.identify(&identity).await,
            (false, None) if !self.settings.echo => {
                self.in_step = true;
                Ok(String::new())
            }
            _ => self.skip_echo(sent).await,
        }
    }

    async fn next_reply(
        &mut self,
        sent: &str,
        may_be_blank: bool,
        timeout_ms: u32,
    ) -> Result<String, String> {
        let deadline = Instant::now() + millis(timeout_ms);
        let mut echo_due = self.settings.echo;
        self.is_awaiting = true;
        while let Some(frame) = self.frame(deadline).await? {
            let mut reply = frame.as_str();
            if echo_due {
                let Some((_, rest)) = reply.split_once(trimmed(sent)) else {
                    continue;
                };
                (reply, echo_due) = (trimmed(rest), false);
            }
            let is_marker = (self.settings.identity.as_ref())
                .is_some_and(|id| sent != id.query && reply.contains(&id.contains));
            if !is_marker && (may_be_blank || !reply.is_empty()) {
                (self.in_step, self.is_awaiting) = (true, false);
                self.markers = Markers::default();
                self.echo.note_reply();
                return Ok(reply.into());
            }
        }
        self.asked_at = Instant::now();
        Err(self.silence(sent, timeout_ms))
    }

    /// Gets in step. Returns the last thing that the instrument said before its identity.
    async fn identify(&mut self, identity: &Identity) -> Result<String, String> {
        // Each caller may give up before its own timeout. So silence is counted across callers, or
        // a dead connection would stay open for good.
        let time_limit = millis(self.settings.timeout_ms);
        if self.is_tcp()
            && self
                .silent_since
                .is_some_and(|at| at.elapsed() > time_limit)
        {
            return Err(self.unidentified(identity, ""));
        }
        if self.markers.confirmed_at.is_none() {
            self.pause().await;
            self.silent_since.get_or_insert_with(Instant::now);
            self.markers.owed = self.markers.owed.saturating_add(1);
            self.write(&identity.query, false).await?;
        }
        let deadline = self.deadline();
        let mut said = String::new();
        loop {
            match self
                .frame(self.markers.confirmed_at.unwrap_or(deadline))
                .await?
            {
                Some(frame) if frame.contains(&identity.contains) => {
                    self.stage = Stage::Identified;
                    self.markers.owed = self.markers.owed.saturating_sub(1);
                    if self.markers.early == 0 {
                        break;
                    }
                    self.markers.early -= 1;
                    self.markers.confirmed_at = Some(self.deadline());
                }
                Some(frame) if frame.is_empty() || frame == identity.query => {}
                Some(frame) => said = frame,
                None if self.markers.confirmed_at.is_some() => {
                    self.markers = Markers::default();
                    break;
                }
                None => return Err(self.unidentified(identity, &said)),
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

    fn unidentified(&mut self, identity: &Identity, said: &str) -> String {
        let is_other_instrument = self.stage != Stage::Identified && !said.is_empty();
        // A serial port stays open, because opening it resets some boards.
        self.broken = is_other_instrument || self.is_tcp();
        port::discard_unsent(&self.port);
        if !is_other_instrument {
            return self.silence(&identity.query, self.settings.timeout_ms);
        }
        format!(
            "answered {} with {}, which lacks {}: it is not the instrument of this profile",
            quote(&identity.query),
            quote(said),
            quote(&identity.contains),
        )
    }

    /// With no query to mark the place, a late reply can only be waited out.
    async fn await_quiet(&mut self) -> Result<(), String> {
        let quiet = millis(self.settings.timeout_ms);
        let give_up = Instant::now() + 2 * quiet;
        loop {
            let is_echoing = self.echo.strip(&mut self.inbox);
            // A prompt may be blank, and the whole reply.
            let may_be_prompt = self.settings.prompt.is_some() && !self.inbox.is_empty();
            self.is_awaiting &= is_echoing || self.is_inbox_blank() && !may_be_prompt;
            if !is_echoing {
                self.inbox.clear();
            }
            let quiet_at = self.asked_at.max(self.heard_at) + quiet;
            if quiet_at > give_up {
                return Err("keeps talking unasked".into());
            }
            match timeout_at(quiet_at, poll_fn(|cx| self.poll_receive(cx))).await {
                Ok(received) => received?,
                Err(_) => break,
            }
        }
        self.inbox.clear();
        self.is_overdue |= std::mem::take(&mut self.is_awaiting);
        // Reconnecting discards a reply that comes later still, and shows whether the peer has
        // gone.
        if self.is_tcp() {
            self.broken = true;
            return Err("needs a new connection".into());
        }
        self.in_step = true;
        Ok(())
    }

    async fn write(&mut self, command: &str, echo_could_answer: bool) -> Result<(), String> {
        let line = format!("{command}{}", self.settings.send_terminator);
        // Echoes are expected only of lines that end in a control character. Otherwise a reply that
        // begins like its query would look like one.
        if !self.settings.echo && line.ends_with(char::is_control) {
            self.echo.expect(&line, echo_could_answer);
        }
        self.in_step = false;
        // If this write is cut short, the port stays broken, so that the next command cannot
        // complete half of this one.
        self.broken = true;
        self.tap.sent(&line);
        let time_limit = millis(self.settings.timeout_ms);
        match timeout(time_limit, self.port.write_all(line.as_bytes())).await {
            Ok(Ok(())) => self.broken = false,
            Ok(Err(error)) => return Err(format!("was disconnected: {error}")),
            Err(_) => return Err("takes no more data".into()),
        }
        self.asked_at = Instant::now();
        self.gap = millis(self.settings.min_gap_ms);
        Ok(())
    }

    /// The next reply, trimmed; None if it is not complete by the deadline.
    async fn frame(&mut self, deadline: Instant) -> Result<Option<String>, String> {
        loop {
            if !self.echo.strip(&mut self.inbox)
                && let Some(end) = self.settings.reply_end().map(str::as_bytes)
                && let Some(at) = self.inbox.windows(end.len()).position(|bytes| bytes == end)
            {
                return Ok(Some(self.cut(at, end.len())));
            }
            let idle_at = (self.settings.idle_gap_ms)
                .map(|gap| self.heard_at + millis(gap))
                .filter(|idle_at| !self.inbox.is_empty() && *idle_at <= deadline);
            let receive = poll_fn(|cx| self.poll_receive(cx));
            match timeout_at(idle_at.unwrap_or(deadline), receive).await {
                Ok(received) => received?,
                Err(_) => return Ok(idle_at.map(|_| self.cut(self.inbox.len(), 0))),
            }
        }
    }

    fn cut(&mut self, length: usize, end_length: usize) -> String {
        let frame = trimmed(&String::from_utf8_lossy(&self.inbox[..length])).to_owned();
        self.inbox.drain(..length + end_length);
        frame
    }

    /// Takes in what has arrived, without waiting for more.
    async fn take_arrivals(&mut self) -> Result<(), String> {
        poll_fn(|cx| {
            while self.poll_receive(cx)?.is_ready() {}
            Poll::Ready(Ok(()))
        })
        .await
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), String>> {
        let mut chunk = [0; 1024];
        let mut chunk = ReadBuf::new(&mut chunk);
        let trouble = match ready!(Pin::new(&mut self.port).poll_read(cx, &mut chunk)) {
            Err(error) => format!("was disconnected: {error}"),
            Ok(()) if chunk.filled().is_empty() => "was disconnected".into(),
            Ok(()) if self.inbox.len() >= MAX_REPLY_BYTES => "sent a reply of over 64 KiB".into(),
            Ok(()) => {
                self.tap.received(chunk.filled());
                self.inbox.extend(chunk.filled());
                (self.heard_at, self.silent_since) = (Instant::now(), None);
                return Poll::Ready(Ok(()));
            }
        };
        self.broken = true;
        Poll::Ready(Err(trouble))
    }

    fn is_inbox_blank(&self) -> bool {
        trimmed(&String::from_utf8_lossy(&self.inbox)).is_empty()
    }

    fn is_tcp(&self) -> bool {
        matches!(self.port, Port::Left(_))
    }

    fn deadline(&self) -> Instant {
        Instant::now() + millis(self.settings.timeout_ms)
    }

    fn silence(&self, sent: &str, waited: u32) -> String {
        let sent = quote(sent);
        let heard = String::from_utf8_lossy(&self.inbox);
        if trimmed(&heard).is_empty() {
            return format!("did not answer {sent} within {waited} ms");
        }
        format!(
            "began to answer {sent} with {} and did not end it within {waited} ms; \
             check the profile's terminators and serial settings",
            quote(&heard)
        )
    }
}
