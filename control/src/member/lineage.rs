//! A bench's chain against the record: forks, clones, what a new chain inherits, and the wait
//! for a quorum.

use std::collections::BTreeMap;

use fabric_control_core::acts;
use fabric_control_core::state::{Chain, Change, Maintenance, Proposal, PublicKey, State};
use fabric_evidence::MAX_BATCH_BYTES;
use fabric_proto::bench::{BenchCall, Lineage};
use fabric_proto::reply::MemberReply;
use fabric_proto::{Bookmark, Inheritance, Question, Role};
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, Digest, InstanceId, MhsError, Name, RawJson, json};
use fabric_trust::Peer;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::links::{Linked, offline};
use super::service::registered;
use super::{Answer, CATCH_UP_WITHIN, Member};
use crate::store::{Record, StoreError};

const FORK_FOUND: &str = "x-cap.labfabric.fork_found.v1";
const MAX_REASON_CHARS: usize = 300;

/// For each bench, the run of its process that linked last, and the one before.
#[derive(Default)]
pub(super) struct Runs(Mutex<BTreeMap<Name, [Option<InstanceId>; 2]>>);

impl Runs {
    /// Whether this run is back after another. A restart never returns to an earlier one.
    pub fn returns(&self, bench: &Name, run: InstanceId) -> bool {
        let mut runs = self.0.lock();
        let [latest, earlier] = runs.entry(bench.clone()).or_default();
        *latest != Some(run) && std::mem::replace(earlier, latest.replace(run)) == Some(run)
    }
}

fn forked(bench: &Name) -> MhsError {
    let message = format!("{bench} does not continue its chain in the record");
    MhsError::new(Code::DeviceOffline, message)
        .reason("fork")
        .remedy("An operator must start a new chain for it with `labfabric bench replace`.")
}

impl Member {
    /// A bench that has lost receipts has forgotten which commands it carried out.
    pub(super) async fn compare(&self, linked: &Linked, deadline: Instant) -> Result<(), MhsError> {
        let (is_fresh, name) = (self.cluster.authority().is_ok(), linked.link.name());
        let state = self.cluster.state();
        let bench = registered(&state, name, &linked.link.peer().key)?;
        let chain = bench.chain.as_ref().ok_or_else(|| offline(name))?;
        let (is_forked, known) = (bench.fork.is_some(), *linked.continues.lock());
        let continues = match known {
            Some(false) => false,
            Some(true) if !is_forked => true,
            _ => {
                let lineage = Lineage {
                    chain: chain.id,
                    head: chain.head,
                    is_forked,
                };
                let answer = linked.tell(&BenchCall::Compare(lineage), deadline).await?;
                let continues = answer.get() == "true" && !is_forked;
                if is_fresh || !continues {
                    *linked.continues.lock() = Some(continues);
                }
                continues
            }
        };
        continues.then_some(()).ok_or_else(|| forked(name))
    }

    /// A process that has been succeeded and still answers runs beside its successor.
    pub(super) async fn expose_clone(&self, linked: &Linked) {
        let reason = "two hosts hold its key, so its disk was cloned";
        if linked
            .link
            .head(Instant::now() + CATCH_UP_WITHIN)
            .await
            .is_ok()
            && let Err(error) = self.raise_fork(linked.link.peer(), reason).await
        {
            tracing::error!(bench = %linked.link.name(), %error, "{reason}");
        }
    }

    async fn raise_fork(&self, bench: &Peer, reason: &str) -> Result<(), MhsError> {
        let (state, name) = (self.cluster.state(), &bench.name);
        let held = registered(&state, name, &bench.key)?;
        if held.fork.is_some() {
            return Ok(());
        }
        let reason = json::abridge(reason, MAX_REASON_CHARS);
        tracing::error!(bench = %name, reason, "ALARM: {}", forked(name).message);
        let input = json!({"name": name, "reason": reason, "recorded": held.chain.as_ref().map(|it| it.head)});
        let mut receipt = self.account(&acts::process(Role::Bench, name), FORK_FOUND, input);
        (receipt.status, receipt.error) = (Status::Failed, Some(forked(name)));
        let command = Change::Maintenance(Maintenance::Fork(
            name.clone(),
            PublicKey::from(&bench.key),
            reason,
        ));
        self.cluster
            .write(&Proposal::recorded(command, &receipt))
            .await
            .map(drop)
    }

    pub(super) async fn answer_bench(
        &self,
        bench: &Peer,
        question: Question,
    ) -> Result<MemberReply, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let state = self.cluster.state();
        let own = registered(&state, &bench.name, &bench.key)?.chain.clone();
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
    ) -> Answer {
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
            .link_to(bench)
            .is_some_and(|linked| linked.chain != chain)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_that_comes_back_after_another_is_suspect() {
        let (runs, bench) = (Runs::default(), Name::literal("b1"));
        let [a, b, c] = [(); 3].map(|()| InstanceId::generate());
        let suspect = [a, a, b, b, c, b].map(|run| runs.returns(&bench, run));
        assert_eq!(suspect, [false, false, false, false, false, true]);
    }
}
