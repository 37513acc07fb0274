//! Telling an owner that its output was cut at one bench, when its next command goes to another.
//!
//! A cut's bench keeps who has yet to be told. The cluster's state only lists recent cuts, from the
//! record, so that an ordinary command costs no question to any other bench.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use fabric_facade::read_answer;
use fabric_proto::bench::BenchCall;
use fabric_schemas::owner::{Cut, Recipient, tells_of_cuts};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{MhsError, Name, RawJson};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Member;

const ASK_WITHIN: Duration = Duration::from_secs(2);
/// One that is forgotten only costs another question to its bench.
const MAX_REMEMBERED: usize = 1024;

/// The listed cuts that this member knows their owners to have been told of.
#[derive(Default)]
pub struct ToldCuts(Mutex<VecDeque<(Recipient, Cut)>>);

impl ToldCuts {
    fn contains(&self, owner: &Recipient, cut: &Cut) -> bool {
        let told = self.0.lock();
        told.iter().any(|(who, it)| it.is_same(cut) && who == owner)
    }

    fn insert(&self, owner: &Recipient, cut: &Cut) {
        let mut told = self.0.lock();
        if told.len() >= MAX_REMEMBERED {
            told.pop_front();
        }
        told.push_back((owner.clone(), cut.clone()));
    }
}

impl Member {
    /// The recent cuts at some benches that may still be news to `owner`.
    pub(super) fn listed_cuts(&self, owner: &Recipient, at: impl Fn(&Name) -> bool) -> Vec<Cut> {
        let is_due = |cut: &&Cut| {
            cut.is_news_to(owner, None)
                && cut.device_id.bench().is_some_and(|home| at(&home))
                && !self.told_cuts.contains(owner, cut)
        };
        let listed = self.cluster.state().cuts;
        listed.iter().filter(is_due).cloned().collect()
    }

    pub(super) async fn untold_cuts(
        &self,
        bench: &Name,
        owner: &Recipient,
        deadline: Instant,
    ) -> Result<Vec<Cut>, MhsError> {
        let call = BenchCall::UntoldCuts(owner.clone());
        let deadline = deadline.min(Instant::now() + ASK_WITHIN);
        read_answer(&self.benches.call(bench, &call, deadline).await?)
    }

    /// A bench that does not hear this tells the owner again, which errs on the safe side.
    pub(super) async fn mark_told(&self, owner: &Recipient, cuts: &[Cut]) {
        cuts.iter()
            .for_each(|cut| self.told_cuts.insert(owner, cut));
        let benches: BTreeSet<_> = cuts.iter().filter_map(|it| it.device_id.bench()).collect();
        let call = BenchCall::CutsTold(owner.clone(), cuts.to_vec());
        let deadline = Instant::now() + ASK_WITHIN;
        join_all(
            benches
                .iter()
                .map(|it| self.benches.call(it, &call, deadline)),
        )
        .await;
    }

    /// Gives a command for `bench` the cuts at other benches that its caller must hear of.
    pub(super) async fn attach_cuts(
        &self,
        bench: &Name,
        call: &mut BenchCall,
        deadline: Instant,
    ) -> Option<(Recipient, Vec<Cut>)> {
        let BenchCall::Command(command) = call else {
            return None;
        };
        if command.clearance.makes_safe {
            return None;
        }
        let (owner, now) = (command.by.recipient(), Instant::now());
        // Most of the command's time stays for its own bench.
        let deadline = now + deadline.saturating_duration_since(now) / 4;
        let owner = &owner;
        let unless_told = |cut: Cut| async move {
            let home = cut.device_id.bench()?;
            // A bench that shut down is away, and its cut is news all the same.
            match self.untold_cuts(&home, owner, deadline).await {
                Ok(untold) => untold.into_iter().find(|it| it.is_same(&cut)).or_else(|| {
                    self.told_cuts.insert(owner, &cut);
                    None
                }),
                Err(_) => Some(cut),
            }
        };
        let listed = self.listed_cuts(owner, |home| home != bench);
        let asked = join_all(listed.into_iter().map(unless_told)).await;
        command.clearance.cuts = asked.into_iter().flatten().collect();
        let cuts = &command.clearance.cuts;
        (!cuts.is_empty()).then(|| (owner.clone(), cuts.clone()))
    }

    /// The command may have been a retry, or have been refused for something
    /// else. The cuts are then still news.
    pub(super) async fn note_refusal_for_cuts(
        &self,
        (owner, cuts): (Recipient, Vec<Cut>),
        answer: &RawJson,
    ) {
        if read_answer::<Receipt>(answer).is_ok_and(|it| tells_of_cuts(&it)) {
            self.mark_told(&owner, &cuts).await;
        }
    }
}
