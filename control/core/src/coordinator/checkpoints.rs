//! Gives a bench checkpoints of the facility chain to keep. See [`fabric_proto::witness`].
//!
//! Every member does this, on each new link and then while the record grows. So each member's copy
//! is held against what the bench was told before. Nothing is written to raft or to the record.
//!
//! In a round, the member learns which checkpoint the bench keeps, looks that up in its record, and
//! offers its own head with what it has found.

use std::time::Duration;

use fabric_proto::bench::BenchCall;
use fabric_proto::witness::{CheckpointOffer, InRecord, Lookup, Witnessed};
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, MhsError};

use super::protocol::{Action, CallPurpose, LinkId, Outbox, Timer};
use super::request::Request;
use crate::Context;
use crate::state::key_of;

/// A round costs the bench a sync.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct CheckpointFeed {
    link: LinkId,
    /// The head that the last whole round offered.
    offered: Option<Head>,
    round: Request,
}

impl CheckpointFeed {
    pub fn new(link: LinkId) -> Self {
        Self {
            link,
            offered: None,
            round: Request::default(),
        }
    }

    pub fn advance(&mut self, cx: Context, out: &mut Outbox) {
        if !self.round.begin(cx.now) {
            return;
        }
        match self.offered == cx.state.facility.as_ref().map(|it| it.head) {
            true => self.pause(cx, out),
            false => self.offer(None, cx, out),
        }
    }

    fn offer(&mut self, lookup: Option<Lookup>, cx: Context, out: &mut Outbox) {
        let Ok(facility) = cx.state.facility() else {
            return self.pause(cx, out);
        };
        let offer = CheckpointOffer {
            chain: facility.genesis.digest(),
            head: facility.head,
            lookup,
        };
        out.push(Action::CallBench {
            link: self.link.clone(),
            purpose: CallPurpose::Checkpoint(offer),
            call: Box::new(BenchCall::Witness(offer)),
            deadline: cx.now + ANSWER_WITHIN,
        });
    }

    pub fn on_answered(
        &mut self,
        offer: CheckpointOffer,
        kept: Option<Witnessed>,
        cx: Context,
        out: &mut Outbox,
    ) {
        let Some(kept) = kept else {
            return self.pause(cx, out);
        };
        let checkpoint = kept.head;
        let was_looked_up = offer.lookup.is_some_and(|it| it.checkpoint == checkpoint);
        if !was_looked_up && self.is_acknowledged(&kept, cx) {
            let found = InRecord::Acknowledged;
            self.offer(Some(Lookup { checkpoint, found }), cx, out);
        } else if was_looked_up || checkpoint == offer.head || kept.contradiction.is_some() {
            // An acknowledgement is a receipt, so it will begin another round.
            self.offered = Some(offer.head);
            self.pause(cx, out);
        } else {
            let link = self.link.clone();
            out.push(Action::LookUpCheckpoint { link, checkpoint });
        }
    }

    pub fn on_looked_up(
        &mut self,
        checkpoint: Head,
        digest: Result<Option<Digest>, MhsError>,
        cx: Context,
        out: &mut Outbox,
    ) {
        let found = match (digest, cx.state.facility()) {
            (Ok(Some(digest)), _) => InRecord::Digest(digest),
            (Ok(None), Ok(it)) if checkpoint.seq <= it.archived.seq => InRecord::Archived,
            (Ok(None), Ok(_)) => InRecord::Missing,
            // Without a quorum, a member cannot tell a shortened record from its own lag.
            _ => return self.pause(cx, out),
        };
        self.offer(Some(Lookup { checkpoint, found }), cx, out);
    }

    fn is_acknowledged(&self, kept: &Witnessed, cx: Context) -> bool {
        let found = Vec::from_iter(kept.alarm(&self.link.bench));
        let alarms = AlarmStatus::of_findings(found, cx.leader_time);
        let held = alarms
            .first()
            .and_then(|it| cx.state.alarms.get(&key_of(it)));
        held.is_some_and(|it| it.acknowledged.is_some())
    }

    fn pause(&mut self, cx: Context, out: &mut Outbox) {
        let timer = Timer::Link(self.link.clone());
        self.round.pause(CHECKPOINT_EVERY, timer, cx, out);
    }
}
