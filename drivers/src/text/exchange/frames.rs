//! Moving bytes, and cutting replies out of those that have come.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::{Exchange, Expecting};
use crate::text::framing::{End, Heard};
use crate::wire::{MAX_BLOCK_BYTES, MAX_REPLY_BYTES, millis, with_bytes};

/// The wait for the rest of a prompt that begins like a shorter one.
const REST_OF_PROMPT: Duration = Duration::from_millis(50);

impl Exchange {
    pub(super) async fn write(
        &mut self,
        command: &str,
        echo_could_answer: bool,
    ) -> Result<(), String> {
        let line = self.framing.encode(command);
        if self.settings.may_echo_bytes(&line) {
            self.echo.expect(&line, echo_could_answer);
        }
        self.expecting = Expecting::Acknowledgement;
        self.write_bytes(&line).await
    }

    async fn write_bytes(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.in_step = false;
        let sent = timeout(millis(self.settings.timeout_ms), self.link.send(bytes)).await;
        let sent = sent.map_err(|_| "takes no more data")?;
        sent.map_err(|error| format!("was disconnected: {error}"))?;
        self.asked_at = Instant::now();
        self.gap = millis(self.settings.min_gap_ms);
        Ok(())
    }

    /// The next reply; None if it is not complete by the deadline. Where the instrument only says
    /// that it has the answer to a query, this fetches the answer.
    pub(super) async fn frame(&mut self, deadline: Instant) -> Result<Option<Heard>, String> {
        let settings = self.settings.clone();
        let fetch = settings
            .fetch
            .as_ref()
            .filter(|_| self.expecting != Expecting::Acknowledgement);
        while let Some(end) = self.await_end(deadline).await? {
            let Some(heard) = self.cut(&end) else {
                continue;
            };
            let is_whole = heard.damage.is_none();
            let Some(fetch) = fetch.filter(|it| is_whole && it.after.matches(&heard.text)) else {
                return Ok(Some(heard));
            };
            self.pause().await;
            self.write_bytes(&settings.bytes(&with_bytes(&fetch.send)))
                .await?;
        }
        Ok(None)
    }

    pub(super) async fn await_end(&mut self, mut deadline: Instant) -> Result<Option<End>, String> {
        let mut searched = 0;
        loop {
            let length = self.inbox.len();
            let is_echoing = self.echo.strip(&mut self.inbox);
            if is_echoing || self.inbox.len() != length {
                searched = 0;
            }
            let end = self.framing.find_end(&self.inbox, searched);
            let end = match end.filter(|_| !is_echoing) {
                Some(end) if !end.may_grow => return Ok(Some(end)),
                end => end,
            };
            if let Expecting::List { each_piece } = self.expecting
                && self.inbox.len() > self.longest_piece
            {
                self.longest_piece = self.inbox.len();
                deadline = deadline.max(self.heard_at + each_piece);
            }
            searched = if is_echoing { 0 } else { self.inbox.len() };
            let ending_pause = match end {
                Some(_) => Some(REST_OF_PROMPT),
                None => self
                    .settings
                    .idle_gap_ms
                    .map(millis)
                    .filter(|_| !self.inbox.is_empty()),
            };
            let ends_at = ending_pause.map(|pause| self.heard_at + pause);
            let ends_at = ends_at.filter(|at| *at <= deadline);
            if !self.receive(ends_at.unwrap_or(deadline)).await? {
                return Ok(end.or(ends_at.map(|_| End::after(self.inbox.len()))));
            }
        }
    }

    /// Takes a reply out of the inbox. None if it is not for this exchange.
    pub(super) fn cut(&mut self, end: &End) -> Option<Heard> {
        let heard = self.framing.decode(&self.inbox, end);
        self.inbox.drain(..end.length);
        self.inbox.shrink_to(2 * MAX_REPLY_BYTES);
        heard
    }

    /// Takes out the lines that come unasked, and other units' replies, as far as they are whole.
    pub(super) fn skip_unasked(&mut self) {
        while self.settings.skips_lines()
            && let Some(end) = self.framing.find_end(&self.inbox, 0)
            && (self.framing.decode(&self.inbox, &end))
                .is_none_or(|it| it.text.is_empty() && self.settings.prompt.is_empty())
        {
            self.inbox.drain(..end.length);
        }
    }

    /// Waits for more bytes. Returns false if none have come by the deadline.
    pub(super) async fn receive(&mut self, deadline: Instant) -> Result<bool, String> {
        loop {
            let listening = timeout(millis(self.settings.timeout_ms), self.link.listen()).await;
            let listening = listening.map_err(|_| "takes no more data")?;
            let again_at = listening.map_err(|error| format!("was disconnected: {error}"))?;
            let until = again_at.map_or(deadline, |at| at.min(deadline));
            match timeout_at(until, poll_fn(|cx| self.poll_receive(cx))).await {
                Ok(received) => return received.map(|()| true),
                Err(_) if until == deadline => return Ok(false),
                Err(_) => {}
            }
        }
    }

    /// Takes in what has arrived, without waiting for more.
    pub(super) async fn take_arrivals(&mut self) -> Result<(), String> {
        poll_fn(|cx| {
            // Lines that come unasked pile up while nobody reads.
            while self.poll_receive(cx)?.is_ready() {
                self.skip_unasked();
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), String>> {
        let (limit, in_words) = match self.expecting {
            Expecting::List { .. } => (MAX_BLOCK_BYTES, "32 MiB"),
            _ => (MAX_REPLY_BYTES, "64 KiB"),
        };
        let is_full = self.inbox.len() >= limit;
        let read = self.link.poll_read(cx, |bytes| match self.expecting {
            Expecting::Blocks => self.inbox.extend(bytes),
            _ => self.framing.take_in(&mut self.inbox, bytes),
        });
        let trouble = match ready!(read) {
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                "was disconnected".into()
            }
            Err(error) => format!("was disconnected: {error}"),
            Ok(()) if is_full => format!("sent a reply of over {in_words}"),
            Ok(()) => {
                (self.heard_at, self.silent_since) = (Instant::now(), None);
                return Poll::Ready(Ok(()));
            }
        };
        self.broken = true;
        Poll::Ready(Err(trouble))
    }

    pub(super) fn is_inbox_blank(&self) -> bool {
        self.framing.text(&self.inbox).is_empty()
    }
}
