//! Tells a bench which tokens have been revoked.
//!
//! A member that has lost its quorum still serves reads, from a copy that may lack a revocation.
//! So every member tells every bench of each one, and the bench refuses the token itself.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_proto::bench::{BenchCall, Revocations};
use fabric_schemas::TokenId;

use super::protocol::{Action, CallPurpose, LinkId, Outbox, Timer};
use super::request::Request;
use crate::Context;
use crate::state::Access;

const STORE_WITHIN: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct RevocationFeed {
    told: BTreeSet<TokenId>,
    /// The tokens as they were when nothing was left to tell. It spares a pass over all of them
    /// at each change of the state.
    up_to_date_with: Option<Arc<Access>>,
    request: Request,
}

impl RevocationFeed {
    pub fn advance(&mut self, link: &LinkId, cx: Context, out: &mut Outbox) {
        let access = &cx.state.access;
        let known = self.up_to_date_with.as_ref();
        if known.is_some_and(|it| Arc::ptr_eq(it, access)) || !self.request.may_begin(cx.now) {
            return;
        }
        let tokens = access.tokens.values();
        let mut revoked: Revocations = tokens
            .filter_map(|token| Some((token.token_id.clone(), token.revoked_at?)))
            .collect();
        self.told.retain(|id| revoked.contains_key(id));
        revoked.retain(|id, _| !self.told.contains(id));
        if revoked.is_empty() {
            self.up_to_date_with = Some(access.clone());
            return;
        }
        self.request.note_sent();
        out.push(Action::CallBench {
            link: link.clone(),
            purpose: CallPurpose::Revocations(revoked.keys().cloned().collect()),
            call: Box::new(BenchCall::Revoke(revoked)),
            deadline: cx.now + STORE_WITHIN,
        });
    }

    pub fn on_stored(&mut self, tokens: Vec<TokenId>) {
        self.told.extend(tokens);
        self.request.reset();
    }

    pub fn on_failed(&mut self, link: &LinkId, cx: Context, out: &mut Outbox) {
        let timer = Timer::Link(link.clone());
        self.request.retry(LONGEST_PAUSE, timer, cx, out);
    }
}
