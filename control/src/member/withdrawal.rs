//! Ends what a principal began under a right that it has since lost: its leases, its running work
//! and its outputs. Its sessions stay, for the rights that it still has.
//!
//! A pass compares all that is under way with the present grants, whatever changed. So the same
//! pass serves after a change and when a bench that missed one links again, and may be repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_control_core::state::State;
use fabric_control_methods::leases::{BROKEN, Leases};
use fabric_control_methods::orders::failing;
use fabric_link::BenchLink;
use fabric_proto::bench::{BenchCall, Withdrawal};
use fabric_proto::reply::RightsVersion;
use fabric_schemas::backoff::Backoff;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::owner::Cause;
use fabric_schemas::principal::Principal;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::reason::Reason;
use fabric_schemas::{Code, MhsError, Name, Timestamp};
use futures::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::benches::Benches;
use super::recorder::Recorder;
use crate::cluster::{AUTHORITY_LEASE, CATCH_UP_WITHIN, Cluster};

const WHY: &str = "the grant that allowed it was withdrawn";
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// What one session has lost at one bench.
struct Loss {
    withdrawal: Withdrawal,
    caller: Caller,
}

type Losses = BTreeMap<Name, Vec<Loss>>;

fn losses(state: &State, only: Option<&Name>, cause: &Cause, now: Timestamp) -> Losses {
    let mut all = Losses::new();
    for session in state.sessions.iter().filter(|it| it.ends_at() > now) {
        let (grants, directory) = (state.access.grants.clone(), state.directory.clone());
        // Only a sign-in has groups, and those are kept with its token.
        let signed_in = (session.opened_with.token_id.as_ref())
            .filter(|_| session.principal.person.is_some())
            .and_then(|id| state.access.token(id).ok());
        let caller = match signed_in {
            Some(token) => state.access.rights_of(&token.as_in(session), directory),
            None => Caller::new(session.principal.clone(), grants, directory),
        };
        let mut own = BTreeMap::new();
        for (id, listed) in &session.devices {
            let bench = id.bench().filter(|it| only.is_none_or(|only| only == it));
            let (Some(bench), Some(device)) = (bench, state.directory.get(id)) else {
                continue;
            };
            let may = |it: &&Binding| caller.may(it.required_right(), id, &it.capability_id);
            let (kept, mut lost): (Vec<_>, Vec<_>) = effects(device).partition(may);
            lost.retain(|it| listed.iter().any(|(class, _)| *class == it.capability_id));
            if lost.is_empty() {
                continue;
            }
            let withdrawal = own.entry(bench).or_insert_with(|| Withdrawal {
                session_id: session.id.clone(),
                capabilities: BTreeMap::new(),
                devices: BTreeSet::new(),
                cause: cause.clone(),
            });
            let lost = lost.iter().map(|it| it.capability_id.clone());
            withdrawal.capabilities.insert(id.clone(), lost.collect());
            (withdrawal.devices).extend(kept.is_empty().then(|| id.clone()));
        }
        for (bench, withdrawal) in own {
            let caller = caller.clone();
            let loss = Loss { withdrawal, caller };
            all.entry(bench).or_default().push(loss);
        }
    }
    all
}

fn effects(device: &Manifest) -> impl Iterator<Item = &Binding> {
    let description = &device.description;
    let bindings = description.capabilities.iter();
    bindings.filter(|it| Purpose::of(description, &it.capability_id) == Purpose::Effect)
}

#[derive(Clone)]
pub struct Withdrawals {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    benches: Benches,
    leases: Leases,
}

impl Withdrawals {
    pub fn new(cluster: &Arc<Cluster>, benches: &Benches, leases: &Leases) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            benches: benches.clone(),
            leases: leases.clone(),
        }
    }

    /// After `by` has changed the grants. The result is the benches that have not confirmed.
    pub async fn withdraw(&self, by: &Principal) -> Vec<Name> {
        let losses = self.losses(None, by).await;
        let benches = self.cluster.state().benches;
        failing(benches.keys(), |bench| self.withdraw_at(bench, &losses, by)).await
    }

    /// A member that missed a change may pass commands under the old grants until its authority
    /// lease runs out. So the pass is repeated then, for those commands and for failed passes.
    pub async fn keep_withdrawing(self) {
        let mut views = self.cluster.synced_views();
        let mut done = self.rights_version();
        loop {
            let is_changed = (views
                .wait_for(|it| it.state.access.rights_version != done)
                .await)
                .is_ok();
            if !is_changed {
                return;
            }
            let version = self.rights_version();
            sleep(AUTHORITY_LEASE).await;
            if self.cluster.catch_up(CATCH_UP_WITHIN).await.is_ok() {
                let pending = self.withdraw(&self.recorder.own_principal()).await;
                if pending
                    .iter()
                    .all(|bench| self.benches.link_to(bench).is_err())
                {
                    done = version;
                }
            }
        }
    }

    pub async fn withdraw_when_linked(&self, link: &BenchLink) {
        let (bench, by) = (link.name(), self.recorder.own_principal());
        let pass = async || {
            if self.rights_version() == 0 {
                return Ok(());
            }
            self.tell_rights_version(bench, Instant::now() + ANSWER_WITHIN)
                .await?;
            // A member that is behind may have missed a grant that gave a right back.
            self.cluster.catch_up(CATCH_UP_WITHIN).await?;
            let losses = self.losses(Some(bench), &by).await;
            self.withdraw_at(bench, &losses, &by).await
        };
        let mut backoff = Backoff::random(FIRST_PAUSE, LONGEST_PAUSE);
        while link.ready().await && pass().await.is_err() {
            sleep(backoff.next_delay()).await;
        }
    }

    /// A member with no quorum serves reads by the grants that it last knew. It must not, if the
    /// bench has heard of later ones.
    pub async fn check_rights_version(
        &self,
        bench: &Name,
        call: &BenchCall,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        match self.tell_rights_version(bench, deadline).await {
            Ok(highest) if highest > self.rights_version() => {
                let message = "this member has no quorum, and has missed a change of the grants";
                let error = MhsError::new(Code::Unavailable, message).reason("grants_outdated");
                Err(error.remedy("Try another member. A stop still works at this one."))
            }
            // The member's own copy of an artifact needs no bench.
            Err(error) if !matches!(call, BenchCall::Artifact { .. }) => Err(error),
            _ => Ok(()),
        }
    }

    fn rights_version(&self) -> u64 {
        self.cluster.state().access.rights_version
    }

    /// The result is the highest that the bench knows.
    async fn tell_rights_version(&self, bench: &Name, deadline: Instant) -> Result<u64, MhsError> {
        let call = BenchCall::RightsVersion(self.rights_version());
        let reply = self.benches.call(bench, &call, deadline).await?;
        Ok(RightsVersion::try_from(reply)?.version)
    }

    async fn losses(&self, only: Option<&Name>, by: &Principal) -> Losses {
        let (state, only, now) = (self.cluster.state(), only.cloned(), self.cluster.now());
        let cause = Cause::new(WHY).by(&by.id);
        let found = spawn_blocking(move || losses(&state, only.as_ref(), &cause, now));
        found.await.unwrap_or_default()
    }

    /// Every loss is ended, even if ending another fails.
    async fn withdraw_at(
        &self,
        bench: &Name,
        losses: &Losses,
        by: &Principal,
    ) -> Result<(), MhsError> {
        let end = async |loss: &Loss| {
            let call = BenchCall::Withdraw(loss.withdrawal.clone());
            let ended = self
                .benches
                .call(bench, &call, Instant::now() + ANSWER_WITHIN);
            let ended = ended.await.map(drop);
            ended.and(self.break_leases(loss, by).await)
        };
        let (told, ended) = tokio::join!(
            self.tell_rights_version(bench, Instant::now() + ANSWER_WITHIN),
            join_all(losses.get(bench).into_iter().flatten().map(end)),
        );
        told.and(ended.into_iter().collect())
    }

    /// A plan keeps its lease until it meets the refusal of a step.
    async fn break_leases(&self, loss: &Loss, by: &Principal) -> Result<(), MhsError> {
        let Loss { withdrawal, caller } = loss;
        let is_lost = |id| withdrawal.capabilities.contains_key(id) && !caller.may_write(id);
        let why = Reason::try_from(WHY.to_owned()).unwrap_or_default();
        let (state, now) = (self.cluster.state(), self.cluster.now());
        for lease in state.live_leases(now) {
            let holder = &lease.holder;
            if holder.session_id == withdrawal.session_id
                && !holder.is_plan
                && lease.asked.iter().any(is_lost)
                && let Err(error) = self.leases.end_lease(by, None, BROKEN, lease, Some(why.clone())).await
                // The pass for another of its benches may have come first.
                && self.cluster.state().lease(&holder.lease, now).is_ok()
            {
                return Err(error);
            }
        }
        Ok(())
    }
}
