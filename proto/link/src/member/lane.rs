//! Requests to a bench on one connection, and whether each has left this process.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use fabric_proto::pb::bench_frame::Reply;
use fabric_proto::pb::member_frame::Request;
use fabric_proto::pb::{MemberFrame, Tick};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::wire::QUEUED_FRAMES;

const TICK_ID: u64 = 0;

pub struct Lane {
    queue: mpsc::Sender<MemberFrame>,
    open: Mutex<HashMap<u64, Open>>,
    next_id: AtomicU64,
}

struct Open {
    reply: oneshot::Sender<Option<Reply>>,
    sent: bool,
}

#[allow(
    clippy::large_enum_variant,
    reason = "nearly every outcome is an answer"
)]
pub enum Outcome {
    /// None if the reply is of a kind that this build does not know.
    Answered(Option<Reply>),
    /// The request has not left this process, and never will.
    Unsent,
    Unanswered,
}

impl Lane {
    /// The receiver's frames go to the connection, each only if [`mark_sent`](Self::mark_sent) agrees.
    pub fn new() -> (Self, mpsc::Receiver<MemberFrame>) {
        let (queue, queued) = mpsc::channel(QUEUED_FRAMES);
        let lane = Self {
            queue,
            open: Mutex::default(),
            next_id: AtomicU64::new(TICK_ID + 1),
        };
        (lane, queued)
    }

    pub async fn ask(&self, request: Request, give_up: impl Future<Output = ()>) -> Outcome {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (reply, mut replied) = oneshot::channel();
        self.open.lock().insert(id, Open { reply, sent: false });
        let pending = PendingRequest { lane: self, id };
        let request = Some(request);
        let exchange = async {
            self.queue.send(MemberFrame { id, request }).await.ok()?;
            (&mut replied).await.ok()
        };
        tokio::select! {
            biased;
            Some(reply) = exchange => return Outcome::Answered(reply),
            () = give_up => {}
        }
        // Withdrawing and marking as sent take the same lock, so exactly one of them comes first.
        match pending.withdraw() {
            Some(Open { sent: false, .. }) => Outcome::Unsent,
            Some(_) => Outcome::Unanswered,
            None => replied.await.map_or(Outcome::Unanswered, Outcome::Answered),
        }
    }

    /// The tick is dropped if the lane's queue is full.
    pub fn tick(&self, tick: Tick) {
        let (id, request) = (TICK_ID, Some(Request::Tick(tick)));
        self.queue.try_send(MemberFrame { id, request }).ok();
    }

    /// Marks a frame as sent. False if its caller has given up.
    pub fn mark_sent(&self, frame: &MemberFrame) -> bool {
        match self.open.lock().get_mut(&frame.id) {
            Some(open) => {
                open.sent = true;
                true
            }
            None => frame.id == TICK_ID,
        }
    }

    pub fn deliver(&self, id: u64, reply: Option<Reply>) {
        if let Some(open) = self.open.lock().remove(&id) {
            open.reply.send(reply).ok();
        }
    }
}

/// Withdraws a request whose caller is dropped.
struct PendingRequest<'a> {
    lane: &'a Lane,
    id: u64,
}

impl PendingRequest<'_> {
    fn withdraw(&self) -> Option<Open> {
        self.lane.open.lock().remove(&self.id)
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fabric_proto::pb::Nothing;

    #[tokio::test]
    async fn a_request_reported_as_unsent_is_never_sent() {
        let (lane, mut queued) = Lane::new();
        let outcome = lane.ask(Request::Head(Nothing {}), async {}).await;
        assert!(matches!(outcome, Outcome::Unsent));
        assert!(!lane.mark_sent(&queued.recv().await.unwrap()));
    }

    #[tokio::test]
    async fn a_request_that_was_sent_is_never_reported_as_unsent() {
        let (lane, mut queued) = Lane::new();
        let mark_sent = async { assert!(lane.mark_sent(&queued.recv().await.unwrap())) };
        let outcome = lane.ask(Request::Head(Nothing {}), mark_sent).await;
        assert!(matches!(outcome, Outcome::Unanswered));
        assert!(lane.open.lock().is_empty());
    }
}
