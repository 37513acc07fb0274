//! What a state machine is given with each event, and where it puts its actions.

use std::time::{Duration, Instant};

use fabric_schemas::backoff::Backoff;
use fabric_schemas::ids::IdSource;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{EndpointId, Timestamp};

use crate::acts::ClusterAct;
use crate::state::{Change, Proposal, State};

/// The member's view of the world at one event. A later event never gets an older one.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// This member's copy, which may be behind the leader's.
    pub state: &'a State,
    /// For deadlines and retries.
    pub now: Instant,
    /// For receipts. It is this host's time while the facility's is not known.
    pub wall: Timestamp,
    /// For expiry, so that a fast clock on this host ends no session or lease early.
    pub leader_time: Timestamp,
    /// Whether this member has caught up with a quorum within its authority lease.
    pub has_authority: bool,
}

/// Collects the actions of one event, and makes the ids and receipts that they need.
pub(crate) struct Outbox<A> {
    pub endpoint: EndpointId,
    pub ids: IdSource,
    actions: Vec<A>,
}

impl<A> Outbox<A> {
    pub fn new(endpoint: EndpointId, ids: IdSource) -> Self {
        Self {
            endpoint,
            ids,
            actions: Vec::new(),
        }
    }

    pub fn push(&mut self, action: A) {
        self.actions.push(action);
    }

    pub fn take(&mut self) -> Vec<A> {
        std::mem::take(&mut self.actions)
    }

    pub fn receipt(&mut self, act: &ClusterAct, by: Principal, cx: Context) -> Receipt {
        act.receipt(&self.endpoint, cx.state, by, cx.wall, &mut self.ids)
    }

    pub fn backoff(&mut self, first: Duration, longest: Duration) -> Backoff {
        let [a, b, c, d, e, f, g, h, ..] = self.ids.bytes();
        Backoff::new(first, longest, u64::from_le_bytes([a, b, c, d, e, f, g, h]))
    }

    /// A proposal that adds nothing to the record.
    pub fn proposal(&mut self, change: Change, cx: Context) -> Proposal {
        Proposal::new(self.ids.next(cx.wall), change)
    }
}
