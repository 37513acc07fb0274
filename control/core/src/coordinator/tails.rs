//! The receipts that came ahead of benches' answers, kept until the record has them.
//!
//! A bench ships its receipts a moment after it has answered. If its disk is lost in that moment,
//! this copy is the only one, so the member proposes whatever the bench has not shipped in time.
//! Nothing is parsed or verified until then: nearly every tail is dropped unread.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use fabric_evidence::{MAX_BATCH_BYTES, MAX_BATCH_RECEIPTS, SealedBatch};
use fabric_proto::Tail;
use fabric_schemas::{Digest, MhsError, Name};

use super::protocol::{Action, Answer, CallId, Outbox, ProposalPurpose, Timer};
use super::request::Request;
use crate::Context;
use crate::state::{Change, Outcome};

/// How long a linked bench has to ship a receipt itself.
const LEAVE_TO_BENCH: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Of one chain. A bench sends at most 32 MiB on each of its two lanes, so only a faulty one gets here.
const MAX_HELD_BYTES: usize = 128 << 20;
/// Under one bench's name. The chain that the record continues is held besides.
const MAX_CHAINS: usize = 4;

#[derive(Default)]
pub(super) struct Tails {
    /// By bench and chain: a successor may send its own before its predecessor's is recorded.
    held: BTreeMap<Name, BTreeMap<Digest, HeldTail>>,
    /// Each is answered once the record has reached all of these.
    waiters: Vec<(CallId, Vec<ChainEnd>)>,
}

struct ChainEnd {
    bench: Name,
    chain: Digest,
    seq: u64,
}

struct HeldTail {
    chain: Digest,
    /// Each ends later than the one before, and leaves no gap after it. They may overlap.
    pieces: VecDeque<Piece>,
    bytes: usize,
    /// By the word of the bench or of the leader. This member's copy may be behind both.
    recorded: u64,
    /// Pieces up to this `seq` are proposed without waiting for the bench.
    hurried: u64,
    wakes_at: Option<Instant>,
    request: Request,
}

struct Piece {
    batch: SealedBatch,
    due: Instant,
}

impl Tails {
    pub fn is_empty(&self) -> bool {
        let mut tails = self.held.values().flat_map(BTreeMap::values);
        tails.all(|held| held.pieces.is_empty())
    }

    pub fn hold(&mut self, bench: Name, tail: Tail, cx: Context) {
        let Tail { batch, recorded } = tail;
        let chain = batch.chain;
        let is_present = cx.state.chain_of(&bench).is_some_and(|it| it.id == chain);
        let chains = self.held.entry(bench.clone()).or_default();
        if chains.len() >= MAX_CHAINS && !is_present && !chains.contains_key(&chain) {
            tracing::error!(%bench, "the bench sends receipts of too many chains");
            return;
        }
        let held = chains.entry(chain).or_insert_with(|| HeldTail::new(chain));
        held.recorded = held.recorded.max(recorded);
        if held.bytes >= MAX_HELD_BYTES {
            tracing::error!(%bench, "the bench sends more unrecorded receipts than a link allows");
        } else if batch.end_seq() > held.end_seq() {
            held.push(batch, cx.now + LEAVE_TO_BENCH);
        }
    }

    /// The bench may be gone, so what it has sent waits no longer.
    pub fn hurry(&mut self, bench: &Name) {
        let chains = self.held.get_mut(bench).into_iter();
        for held in chains.flat_map(BTreeMap::values_mut) {
            held.hurried = held.end_seq();
        }
    }

    /// Answers `call` once the record has all that is held now.
    pub fn record_all(&mut self, call: CallId) {
        let mut ends = Vec::new();
        for (bench, chains) in &mut self.held {
            for held in chains.values_mut() {
                held.hurried = held.end_seq();
                ends.push(ChainEnd {
                    bench: bench.clone(),
                    chain: held.chain,
                    seq: held.hurried,
                });
            }
        }
        self.waiters.push((call, ends));
    }

    pub fn on_proposed(
        &mut self,
        bench: &Name,
        chain: Digest,
        result: Result<Outcome, MhsError>,
        cx: Context,
        out: &mut Outbox,
    ) {
        let Some(chains) = self.held.get_mut(bench) else {
            return;
        };
        let Some(held) = chains.get_mut(&chain) else {
            return;
        };
        match result {
            Ok(Outcome::Recorded(head) | Outcome::Earlier { head, .. }) => {
                held.recorded = held.recorded.max(head.seq);
                held.request.reset();
            }
            Err(error) if error.retryable => {
                let timer = Timer::Tail(bench.clone());
                held.request.retry(LONGEST_PAUSE, timer, cx, out);
            }
            refused => {
                tracing::error!(%bench, ?refused, "the record does not take the bench's last receipts");
                chains.remove(&chain);
            }
        }
    }

    pub fn advance(&mut self, bench: &Name, cx: Context, out: &mut Outbox) {
        if let Some(chains) = self.held.get_mut(bench) {
            chains.retain(|_, held| held.advance(bench, cx, out));
            if chains.is_empty() {
                self.held.remove(bench);
            }
        }
        self.answer_waiters(out);
    }

    pub fn advance_all(&mut self, cx: Context, out: &mut Outbox) {
        self.held.retain(|bench, chains| {
            chains.retain(|_, held| held.advance(bench, cx, out));
            !chains.is_empty()
        });
        self.answer_waiters(out);
    }

    fn answer_waiters(&mut self, out: &mut Outbox) {
        let is_recorded = |end: &ChainEnd| {
            let held = self.held.get(&end.bench).and_then(|it| it.get(&end.chain));
            held.is_none_or(|it| it.recorded >= end.seq)
        };
        let served = (self.waiters).extract_if(.., |(_, ends)| ends.iter().all(is_recorded));
        for (call, _) in served {
            out.push(Action::Answer(call, Ok(Answer::Kept)));
        }
    }
}

impl HeldTail {
    fn new(chain: Digest) -> Self {
        Self {
            chain,
            pieces: VecDeque::new(),
            bytes: 0,
            recorded: 0,
            hurried: 0,
            wakes_at: None,
            request: Request::default(),
        }
    }

    fn end_seq(&self) -> u64 {
        self.pieces.back().map_or(0, |piece| piece.batch.end_seq())
    }

    fn push(&mut self, batch: SealedBatch, due: Instant) {
        // A bench leaves out only what the record has.
        if batch.after.seq > self.end_seq() && !self.pieces.is_empty() {
            self.recorded = self.recorded.max(batch.after.seq);
        }
        self.bytes += batch.bytes();
        self.pieces.push_back(Piece { batch, due });
    }

    /// Drops what is recorded, and proposes what is due. False once nothing is left to do.
    fn advance(&mut self, bench: &Name, cx: Context, out: &mut Outbox) -> bool {
        let in_copy = cx.state.holder_of(bench, self.chain);
        self.recorded = (self.recorded).max(in_copy.map_or(0, |(_, chain)| chain.head.seq));
        let is_recorded = |piece: &mut Piece| piece.batch.end_seq() <= self.recorded;
        while let Some(piece) = self.pieces.pop_front_if(is_recorded) {
            self.bytes -= piece.batch.bytes();
        }
        self.wakes_at.take_if(|at| *at <= cx.now);
        let Some(oldest) = self.pieces.front() else {
            // It stays for its timer, so that a busy bench needs one timer a second.
            return self.wakes_at.is_some() || self.request.is_in_flight();
        };
        if oldest.due > cx.now && oldest.batch.end_seq() > self.hurried {
            if self.wakes_at.is_none() {
                self.wakes_at = Some(oldest.due);
                out.push(Action::SetTimer(oldest.due, Timer::Tail(bench.clone())));
            }
            return true;
        }
        if !self.request.begin(cx.now) {
            return true;
        }
        match Change::append(bench.clone(), self.join_after(oldest)) {
            Ok(change) => {
                let proposal = Box::new(out.proposal(change, cx));
                let purpose = ProposalPurpose::Tail(bench.clone(), self.chain);
                out.push(Action::Propose { purpose, proposal });
                true
            }
            Err(error) => {
                tracing::error!(%bench, %error, "the bench's last receipts cannot be recorded");
                false
            }
        }
    }

    /// As many pieces as fit in one batch. The seal of the last one covers them all.
    fn join_after(&self, oldest: &Piece) -> SealedBatch {
        let mut joined = oldest.batch.clone();
        let mut bytes = joined.bytes();
        for Piece { batch, .. } in self.pieces.iter().skip(1) {
            let known = joined.end_seq().saturating_sub(batch.after.seq);
            let new = batch.bodies.get(known as usize..).unwrap_or_default();
            if bytes >= MAX_BATCH_BYTES || joined.bodies.len() + new.len() > MAX_BATCH_RECEIPTS {
                break;
            }
            bytes += new.iter().map(String::len).sum::<usize>();
            joined.bodies.extend_from_slice(new);
            joined.signature.clone_from(&batch.signature);
        }
        joined
    }
}
