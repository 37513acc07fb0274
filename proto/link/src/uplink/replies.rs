//! What a bench sends on one lane. Ahead of an answer that tells of a receipt goes the tail of the
//! chain: the receipts that the facility's record lacks, and that this lane has not yet carried.
//! So by the time that a caller has a receipt, it is on two machines.

use std::collections::VecDeque;
use std::time::Duration;

use ed25519_dalek::SigningKey;
use fabric_proto::Tail;
use fabric_proto::pb::BenchFrame;
use fabric_proto::pb::bench_frame::Reply;
use fabric_proto::wire::Wire;
use fabric_schemas::{Code, MhsError};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{BenchService, wire};

/// A bench that is further ahead of the record than either of these ships some receipts before it
/// answers. Both hold several elections' worth, so only a bench that has long worked alone waits.
const MAX_TAIL_RECEIPTS: u64 = 16_384;
const MAX_TAIL_BYTES: usize = 32 << 20;
const CHECK_RECORD_EVERY: Duration = Duration::from_millis(20);

pub struct Replies {
    queue: mpsc::Sender<BenchFrame>,
    /// Locked while a tail is queued, so that no answer overtakes it.
    sent: Mutex<SentTails>,
}

/// The tails that the member may still be holding: the last `seq` of each, and its bytes.
#[derive(Default)]
struct SentTails {
    tails: VecDeque<(u64, usize)>,
    bytes: usize,
}

impl SentTails {
    /// The `seq` that the next tail follows.
    fn next_after(&mut self, recorded: u64) -> u64 {
        while let Some((_, bytes)) = self.tails.pop_front_if(|(end, _)| *end <= recorded) {
            self.bytes -= bytes;
        }
        self.tails.back().map_or(recorded, |(end, _)| *end)
    }
}

impl Replies {
    pub fn new(queue: mpsc::Sender<BenchFrame>) -> Self {
        let sent = Mutex::default();
        Self { queue, sent }
    }

    /// If the queue is full, the frames in it will carry the clock instead.
    pub fn answer_tick(&self) {
        self.queue.try_send(BenchFrame::default()).ok();
    }

    /// If the link is gone, the member has reported the answer as lost.
    pub async fn send(&self, id: u64, reply: Reply) {
        let frame = BenchFrame {
            id,
            reply: Some(reply),
            ..BenchFrame::default()
        };
        self.queue.send(frame).await.ok();
    }

    /// Once this succeeds, every receipt that was durable at the call is recorded or queued.
    pub async fn send_tail(
        &self,
        bench: &dyn BenchService,
        key: &SigningKey,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        let sent = timeout_at(deadline, self.send_through_newest(bench, key)).await;
        let cause = match sent {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => error.message.clone(),
            Err(_) => "the facility's record is too far behind it".to_owned(),
        };
        let message = format!("the bench has a receipt that no other machine holds yet: {cause}");
        Err(MhsError::new(Code::OutcomeUnknown, message)
            .reason("not_replicated")
            .remedy("Send it again with the same `command_id`, which returns that receipt."))
    }

    async fn send_through_newest(
        &self,
        bench: &dyn BenchService,
        key: &SigningKey,
    ) -> Result<(), MhsError> {
        let newest = bench.unrecorded().end;
        let mut sent = self.sent.lock().await;
        loop {
            let recorded = bench.unrecorded().start;
            let after = sent.next_after(recorded);
            if after >= newest {
                return Ok(());
            }
            if newest - recorded > MAX_TAIL_RECEIPTS || sent.bytes >= MAX_TAIL_BYTES {
                sleep(CHECK_RECORD_EVERY).await;
                continue;
            }
            let batch = bench.seal(after, key).await?;
            let (end, bytes) = (batch.end_seq(), batch.bytes());
            let tail = wire::check_size(Tail { batch, recorded }.to_wire())?;
            self.send(0, Reply::Tail(tail)).await;
            sent.tails.push_back((end, bytes));
            sent.bytes += bytes;
        }
    }
}
