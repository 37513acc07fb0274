//! A bench's chain against the record: what a bench asks, and the wait for a quorum.

use std::time::Duration;

use fabric_control_core::coordinator::propose_fork;
use fabric_control_core::state::{
    BenchDescription, Chain, Change, Proposal, PublicKey, RequestId, State,
};
use fabric_evidence::MAX_BATCH_BYTES;
use fabric_proto::reply::MemberReply;
use fabric_proto::{Bookmark, Inheritance, Question};
use fabric_schemas::RawJson;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::ids::IdSource;
use fabric_schemas::{Code, Digest, MhsError, Name};
use fabric_trust::Peer;
use serde::Deserialize;
use tokio::time::Instant;

use super::recorder::with_context;
use super::{CATCH_UP_WITHIN, Member};
use crate::store::{Record, StoreError};

const HELLO_WITHIN: Duration = Duration::from_secs(2);

impl Member {
    async fn raise_fork(&self, bench: &Peer, reason: &str) -> Result<(), MhsError> {
        let key = PublicKey::from(&bench.key);
        let fork = with_context(&self.cluster, |cx| {
            propose_fork(&bench.name, key, reason, cx, &mut IdSource::random())
        });
        match fork? {
            Some(fork) => self.cluster.write(&fork).await.map(drop),
            None => Ok(()),
        }
    }

    /// Registers the devices of a bench that has been reloaded.
    async fn redescribe(&self, bench: &Name) -> Result<(), MhsError> {
        let link = self.benches.link_to(bench)?.link;
        let hello = link.hello(Instant::now() + HELLO_WITHIN).await?;
        let description = BenchDescription::of_hello(bench.clone(), hello);
        self.cluster.state().check_description(&description)?;
        let change = Change::Describe(Box::new(description));
        let proposal = Proposal::new(RequestId::generate(), change);
        self.cluster.write_everywhere(&proposal).await.map(drop)
    }

    pub(super) async fn answer_bench(
        &self,
        bench: &Peer,
        question: Question,
    ) -> Result<MemberReply, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let state = self.cluster.state();
        let own = state
            .registered(&bench.name, PublicKey::from(&bench.key))?
            .chain
            .clone();
        match question {
            Question::Forked(reason) => self.raise_fork(bench, &reason).await.map(Into::into),
            Question::Redescribe => self.redescribe(&bench.name).await.map(Into::into),
            Question::Archived => {
                let start =
                    move |record: &Record| own.map(|chain| record.start_of(&chain)).transpose();
                let start = self.cluster.with_record(start).await?;
                Ok(MemberReply::Archived(start.map_or(0, |start| start.seq)))
            }
            Question::Inherit(from) => {
                let former = state.retired.get(&bench.name).into_iter().flatten();
                let chains: Vec<_> = former.filter_map(|it| it.chain.clone()).collect();
                let page = move |record: &Record| inheritance(record, &chains, from);
                Ok(MemberReply::Inherited(
                    self.cluster.with_record(page).await?,
                ))
            }
        }
    }

    /// With `durability = "quorum"`, holds a bench's receipt back until the record has it.
    pub(super) async fn await_quorum(
        &self,
        bench: &Name,
        given: RawJson,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        #[derive(Deserialize)]
        struct Placed {
            evidence: Link,
            #[serde(rename = "x-vendor")]
            vendor: Vendor,
        }
        #[derive(Deserialize)]
        struct Vendor {
            fabric: Origin,
        }
        #[derive(Deserialize)]
        struct Origin {
            chain: Digest,
        }
        if !self.cluster.state().awaits_quorum() {
            return Ok(given);
        }
        // A receipt that is still `running` has no link, and promises nothing.
        let Ok(Placed { evidence, vendor }) = serde_json::from_str(given.get()) else {
            return Ok(given);
        };
        let (chain, head) = (
            vendor.fabric.chain,
            Head {
                seq: evidence.seq,
                digest: evidence.digest,
            },
        );
        // An inherited receipt came from the record in the first place.
        if self
            .benches
            .link_to(bench)
            .is_ok_and(|linked| linked.chain != chain)
        {
            return Ok(given);
        }
        let reaching = |state: &State| {
            let mut chains = state.holders(bench).filter_map(|it| it.chain.as_ref());
            chains
                .find(|it| it.id == chain && it.head.seq >= head.seq)
                .cloned()
        };
        self.cluster
            .until(deadline, |view| reaching(&view.state).is_some())
            .await;
        // A clone may have had another receipt recorded under this number.
        let is_recorded = match reaching(&self.cluster.state()) {
            None => false,
            Some(held) if held.head == head || self.cluster.recent.holds(head.digest) => true,
            Some(held) => {
                let holds =
                    move |record: &Record| {
                        Ok(record.passes(Some(chain), head)?
                            || head.seq <= record.start_of(&held)?.seq)
                    };
                self.cluster.with_record(holds).await == Ok(true)
            }
        };
        is_recorded.then_some(given).ok_or_else(|| {
            let message = "the bench has a receipt, but no quorum had it by the deadline";
            MhsError::new(Code::OutcomeUnknown, message)
                .reason("not_replicated")
                .remedy("Send it again with the same `command_id`, which returns that receipt.")
        })
    }
}

/// The next receipts of the former chains. The first page is given even if they have none left.
fn inheritance(
    record: &Record,
    chains: &[Chain],
    from: Bookmark,
) -> Result<Option<Inheritance>, StoreError> {
    let Some(chain) = chains.get(from.holder) else {
        return Ok(None);
    };
    let (mut receipts, mut bytes, mut next) = (Vec::new(), 0, from);
    while bytes < MAX_BATCH_BYTES {
        let Some(run) = record.run_after(Some(chain.id), next.seq)? else {
            next = Bookmark {
                holder: from.holder + 1,
                seq: 0,
            };
            break;
        };
        let mut head = run.start(Some(chain.id));
        for (_, body) in &run.receipts {
            receipts.push(head.append(body).attach(body)?);
            bytes += body.len();
        }
        next.seq = head.seq;
    }
    let ended_at = chains
        .iter()
        .map(|chain| chain.heard_at)
        .max()
        .unwrap_or_default();
    Ok(Some(Inheritance {
        receipts,
        ended_at,
        next,
    }))
}
