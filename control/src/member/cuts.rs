//! Telling an owner that its output was cut at one bench, when its next command goes to another.
//!
//! Only the bench where the cut happened knows who has yet to be told. The cluster's state lists
//! the recent cuts, so a command asks another bench only if its caller had an output cut there.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::runner::FoundCuts;
use fabric_proto::bench::{BenchCall, Command};
use fabric_schemas::owner::{Cut, Recipient};
use fabric_schemas::{MhsError, Name};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::benches::Benches;
use crate::cluster::Cluster;

pub const ASK_WITHIN: Duration = Duration::from_secs(2);
/// Forgetting a cut only means that its bench is asked once more.
const MAX_REMEMBERED: usize = 1024;

/// The listed cuts that this member knows their owners to have been told of.
#[derive(Default)]
struct ToldCuts(Mutex<VecDeque<(Recipient, Cut)>>);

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

pub struct Cuts {
    cluster: Arc<Cluster>,
    benches: Benches,
    told: ToldCuts,
}

impl Cuts {
    pub fn new(cluster: &Arc<Cluster>, benches: &Benches) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            told: ToldCuts::default(),
        }
    }

    /// The cuts at other benches that the caller of a `command` for `bench` must hear of.
    pub async fn at_other_benches(
        &self,
        bench: &Name,
        command: &Command,
        deadline: Instant,
    ) -> Vec<Cut> {
        let owner = command.by.recipient();
        let listed = self.listed_cuts(&owner, |home| home != bench);
        if listed.is_empty() {
            return listed;
        }
        // Most of the command's time stays for its own bench.
        let now = Instant::now();
        let deadline = now + deadline.saturating_duration_since(now) / 4;
        let homes = listed
            .iter()
            .filter_map(|cut| cut.device_id.bench())
            .collect();
        let untold = self.find(&owner, &homes, deadline).await.cuts;
        let mut news = Vec::new();
        for cut in &listed {
            match untold.iter().find(|it| it.is_same(cut)) {
                Some(untold) => news.push(untold.clone()),
                None => self.told.insert(&owner, cut),
            }
        }
        news
    }

    /// Asks each of `benches` once for the cuts that `owner` has not been told of.
    pub async fn find(
        &self,
        owner: &Recipient,
        benches: &BTreeSet<Name>,
        deadline: Instant,
    ) -> FoundCuts {
        let asked = benches
            .iter()
            .map(|it| self.untold_cuts(it, owner, deadline));
        let answers = join_all(asked).await;
        let mut found = FoundCuts::default();
        for (bench, answer) in benches.iter().zip(answers) {
            match answer {
                Ok(untold) => found.cuts.extend(untold),
                // A bench that has shut down cut its outputs first, and the record has those cuts.
                Err(error) => {
                    found
                        .cuts
                        .extend(self.listed_cuts(owner, |home| home == bench));
                    found.unreachable = Some(error);
                }
            }
        }
        found
    }

    /// The recent cuts at some benches that may still be news to `owner`.
    fn listed_cuts(&self, owner: &Recipient, at: impl Fn(&Name) -> bool) -> Vec<Cut> {
        let is_due = |cut: &&Cut| {
            cut.is_news_to(owner, None)
                && cut.device_id.bench().is_some_and(|home| at(&home))
                && !self.told.contains(owner, cut)
        };
        let listed = self.cluster.state().cuts;
        listed.iter().filter(is_due).cloned().collect()
    }

    async fn untold_cuts(
        &self,
        bench: &Name,
        owner: &Recipient,
        deadline: Instant,
    ) -> Result<Vec<Cut>, MhsError> {
        let call = BenchCall::UntoldCuts(owner.clone());
        let deadline = deadline.min(Instant::now() + ASK_WITHIN);
        self.benches.call(bench, &call, deadline).await?.try_into()
    }

    /// A bench that does not hear this tells the owner again, which errs on the safe side.
    pub async fn mark_told(&self, owner: &Recipient, cuts: &[Cut]) {
        cuts.iter().for_each(|cut| self.told.insert(owner, cut));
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
}
