//! What the leader sends one receiver, and when.
//!
//! The record is the queue. A receiver has a place in it, which is in the raft state and moves on
//! only after a message has been taken. So a leader that dies leaves nothing unsent, and at worst
//! its successor sends one message again. A receiver that escalates reads the same record, late.

mod news;
mod outbox;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::backoff::Backoff;
use fabric_schemas::notify::{Notification, Receiver, Undelivered};
use fabric_schemas::time::CLOCK_TOLERANCE;
use fabric_schemas::{ReceiptId, Timestamp};

use self::news::News;
use self::outbox::{Outbox, Refusal};
use crate::Context;
use crate::state::{ReceiverEntry, Run};

/// A message is full once it has this many. The rest of their run of receipts still joins it.
const FULL_MESSAGE: usize = 200;
/// So many messages may leave in quick succession. After that, news is gathered into one a minute.
const BURST: u32 = 5;
const PACE: Duration = Duration::from_secs(60);
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const DOWN_AFTER_FAILURES: u32 = 3;
/// Nothing brings back a notification that was given up, so its alarm ends by itself.
const GIVEN_UP_ALARM_FOR: Duration = Duration::from_secs(3600);
/// With nothing to send, its place is saved this often. That spares a successor the reading, and a
/// receiver whose route is widened the old news.
const SAVE_EVERY: Duration = Duration::from_secs(10);

pub struct Delivery {
    receiver: Receiver,
    /// The `seq` up to which the record has been read.
    read_to: u64,
    /// The same, when its place was last due to be saved.
    told_to: u64,
    save_at: Instant,
    /// When the next run was recorded, if that is too recent to escalate.
    next_run_at: Option<Timestamp>,
    pending: Outbox,
    /// When the messages so far would all have left, at one for each [`PACE`].
    paced_until: Instant,
    retry_at: Instant,
    retries: Backoff,
    failures: u32,
    /// None if an earlier leader met it.
    last_failure: Option<Undelivered>,
    /// The latest notification that the receiver would not take, and when it was given up.
    given_up: Option<(ReceiptId, Instant)>,
}

impl Delivery {
    pub fn new(entry: &ReceiverEntry, seed: u64, cx: Context) -> Self {
        let name = &entry.receiver.name;
        // An earlier leader's finding stands until a message gets through.
        let outage = cx
            .state
            .alarms
            .get(&(name.clone(), format!("{name}:receiver")));
        let was_down = outage.is_some_and(|it| it.is_raised());
        Self {
            receiver: entry.receiver.clone(),
            read_to: entry.told_to,
            told_to: entry.told_to,
            save_at: cx.now + SAVE_EVERY,
            next_run_at: None,
            pending: Outbox::default(),
            paced_until: cx.now,
            retry_at: cx.now,
            retries: Backoff::new(RETRY.0, RETRY.1, seed),
            failures: if was_down { DOWN_AFTER_FAILURES } else { 0 },
            last_failure: None,
            given_up: None,
        }
    }

    /// The `seq` after which it wants to [read](Self::read) more of the record.
    pub fn wants(&self, cx: Context) -> Option<u64> {
        let is_due = self.next_run_at.is_none_or(|at| self.is_ripe(at, cx));
        (is_due && self.read_to < head(cx) && self.pending.len() < FULL_MESSAGE)
            .then_some(self.read_to)
    }

    pub fn read(&mut self, runs: &[Run], cx: Context) {
        // The record is written a moment before the state that judges what still waits.
        for run in runs.iter().take_while(|run| run.end.seq <= head(cx)) {
            self.next_run_at = Some(run.at).filter(|at| !self.is_ripe(*at, cx));
            if self.next_run_at.is_some() || self.pending.len() >= FULL_MESSAGE {
                return;
            }
            let news =
                (run.receipts.iter()).filter_map(|(_, body)| News::in_receipt(body, cx.state));
            for news in news.filter(|it| it.concerns(&self.receiver, cx)) {
                self.pending.push(news, self.read_to);
            }
            self.read_to = run.end.seq;
        }
    }

    /// A run from the future was recorded under a time that has been corrected since.
    fn is_ripe(&self, recorded_at: Timestamp, cx: Context) -> bool {
        let delay = Duration::from_millis(self.receiver.escalate_after_ms.unwrap_or(0));
        cx.leader_time.since(recorded_at) >= delay
            || recorded_at > cx.leader_time.plus(CLOCK_TOLERANCE)
    }

    /// The message to send now. Its fate must be [reported](Self::sent) before the next call.
    pub fn due(&mut self, cx: Context) -> Option<Vec<Notification>> {
        self.pending.retain(|it| it.concerns(&self.receiver, cx));
        if self.pending.is_empty() && self.wants(cx).is_none() {
            self.failures = 0;
        }
        // Waiting would not make a full message any fuller.
        let is_in_pace = self.paced_until.saturating_duration_since(cx.now) <= PACE * (BURST - 1)
            || self.pending.len() >= FULL_MESSAGE
            || self.pending.is_split();
        (!self.pending.is_empty() && is_in_pace && cx.now >= self.retry_at)
            .then(|| self.pending.message())
    }

    pub fn sent(&mut self, result: Result<(), Undelivered>, now: Instant) {
        let Err(why) = result else {
            self.pending.note_taken();
            self.paced_until = (self.paced_until.max(now) + PACE).min(now + PACE * BURST);
            return self.move_on();
        };
        if let Undelivered::Refused(_) = why {
            match self.pending.note_refused() {
                Refusal::Split => return,
                Refusal::GivenUp(receipt) => {
                    self.given_up = Some((receipt, now));
                    return self.move_on();
                }
                Refusal::Kept => {}
            }
        }
        self.failures = self.failures.saturating_add(1);
        self.last_failure = Some(why);
        self.retry_at = now + self.retries.next_delay();
    }

    fn move_on(&mut self) {
        self.told_to = self.pending.first_after().unwrap_or(self.read_to);
        self.failures = 0;
        self.retries.reset();
    }

    /// The place to commit, if the state has an earlier one.
    pub fn unsaved(&mut self, cx: Context) -> Option<u64> {
        if self.pending.is_empty() && cx.now >= self.save_at {
            (self.told_to, self.save_at) = (self.read_to, cx.now + SAVE_EVERY);
        }
        let saved = cx.state.receivers.get(&self.receiver.name)?.told_to;
        (saved < self.told_to).then_some(self.told_to)
    }

    pub fn alarms(&self, now: Instant) -> Vec<Alarm> {
        let name = &self.receiver.name;
        let alarm = |part: &str, message, remedy| Alarm {
            kind: AlarmKind::Receiver,
            process: name.clone(),
            part: part.to_owned(),
            message,
            remedy,
        };
        let mut alarms = Vec::new();
        if self.failures >= DOWN_AFTER_FAILURES {
            let why = self.last_failure.map(|why| format!(": {why}"));
            let message = format!("notifications do not reach it{}", why.unwrap_or_default());
            let remedy =
                format!("They are kept and sent again. `labfabric notify test {name}` says more.");
            alarms.push(alarm("", message, remedy));
        }
        if let Some((receipt, _)) = self
            .given_up
            .filter(|(_, at)| now < *at + GIVEN_UP_ALARM_FOR)
        {
            let message =
                format!("it takes other notifications, but not that of the receipt {receipt}");
            let remedy = "That one is not sent again. Check the receiver's limits and filters.";
            alarms.push(alarm("refused", message, remedy.to_owned()));
        }
        alarms
    }
}

fn head(cx: Context) -> u64 {
    cx.state.facility.as_ref().map_or(0, |it| it.head.seq)
}
