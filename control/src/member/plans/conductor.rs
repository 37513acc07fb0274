//! The leader's work on plans. What to do next follows from the state alone, so any leader
//! resumes where another died.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_control_core::state::{
    Change, Outcome, PlanChange, PlanEntry, PlanSpec, Proposal, RequestId, Transition,
};
use fabric_facade::IntoRequest;
use fabric_facade::methods::Heartbeat;
use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::time::millis;
use fabric_schemas::{DeviceId, MhsError, Name};
use fabric_server::Deputy;
use futures::future::join_all;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{CATCH_UP_WITHIN, Member, after};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const STARTED: &str = "x-cap.labfabric.plan_started.v1";

/// How often it looks for what no change to the plan announces, such as a lease that runs out.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const RENEW_EVERY: Duration = Duration::from_secs(10);
const MIN_FEED_EVERY: Duration = Duration::from_millis(10);
const FEED_WITHIN: Duration = Duration::from_secs(1);

/// Runs one plan, for one term.
pub struct Conductor {
    pub member: Arc<Member>,
    pub spec: Arc<PlanSpec>,
    deputy: Arc<Deputy>,
}

impl Member {
    pub(in crate::member) async fn keep_plans(self: Arc<Self>) {
        loop {
            let leadership = self.cluster.leadership();
            let leading = async {
                match leadership.own_term() {
                    Some(term) => self.lead_plans(term).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                raft_runs = self.cluster.leadership_changed(leadership) => if !raft_runs { return },
                () = leading => {}
            }
        }
    }

    /// Dropping it drops every conductor. Commands that they have sent go on.
    async fn lead_plans(self: &Arc<Self>, term: u64) {
        while self.cluster.catch_up(CATCH_UP_WITHIN).await.is_err() {}
        let deputy = Arc::new(Deputy::new(self.clone(), term));
        let (mut conductors, mut known) = (JoinSet::new(), BTreeSet::new());
        let mut views = self.cluster.views();
        loop {
            let plans = self.cluster.state().plans;
            known.retain(|id| plans.contains_key(id));
            for held in plans.values().filter(|held| held.is_live()) {
                if known.insert(held.spec.id) {
                    let conductor = Conductor {
                        member: self.clone(),
                        spec: held.spec.clone(),
                        deputy: deputy.clone(),
                    };
                    conductors.spawn(conductor.run());
                }
            }
            while conductors.try_join_next().is_some() {}
            let changed = views.wait_for(|view| !Arc::ptr_eq(&view.state.plans, &plans));
            if changed.await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}

impl Conductor {
    fn held(&self) -> Option<PlanEntry> {
        let plans = self.member.cluster.state().plans;
        plans.get(&self.spec.id).cloned()
    }

    async fn run(self) {
        while let Some(held) = self.held().filter(PlanEntry::is_live) {
            if held.progress.started_at.is_some() && held.progress.term < self.deputy.term() {
                self.make(Transition::Adopt, None).await;
            } else if held.progress.verdict.is_some() {
                self.wind_up(&held).await;
            } else if let Err(cause) = self.check_may_continue(&held) {
                self.make(Transition::Halt(cause), None).await;
            } else if held.is_queued() {
                self.start(&held).await;
            } else {
                tokio::select! {
                    () = self.until_it_must_end() => {}
                    () = self.proceed() => {}
                    never = self.renew_session() => match never {},
                    never = self.feed_watchdogs() => match never {},
                }
            }
        }
    }

    fn check_may_continue(&self, held: &PlanEntry) -> Result<(), MhsError> {
        let cluster = &self.member.cluster;
        cluster.state().check_may_continue(held, cluster.now())
    }

    /// Waits until the plan is not as it was `seen`, or it is time to look again.
    async fn news(&self, seen: &PlanEntry) {
        let is_same = |now: &PlanEntry| Arc::ptr_eq(&now.progress, &seen.progress);
        let (cluster, id) = (&self.member.cluster, self.spec.id);
        let changed = cluster.until(after(LOOK_EVERY), |view| {
            !view.state.plan(id).is_ok_and(is_same)
        });
        changed.await;
    }

    /// Offers a move until the cluster has taken or declined it, so that no outcome is lost.
    async fn make(&self, next: Transition, receipt: Option<Receipt>) {
        let (plan, term) = (self.spec.id, self.deputy.term());
        let command = Change::Plan(PlanChange::Advance { plan, term, next });
        let proposal = match receipt {
            // A move that was declined may be made again with the same receipt.
            Some(receipt) => Proposal {
                id: RequestId::generate(),
                ..Proposal::recorded(command, &receipt)
            },
            None => Proposal::new(RequestId::generate(), command),
        };
        loop {
            match self.member.cluster.write(&proposal).await {
                Ok(Outcome::Done) => return,
                Err(error) if matches!(error.code.area(), "TRANSPORT" | "INTERNAL") => {
                    sleep(RETRY_AFTER).await;
                }
                Ok(_) => return sleep(RETRY_AFTER).await,
                Err(_) => return sleep(10 * RETRY_AFTER).await,
            }
        }
    }

    /// A call of the plan's principal, in the plan's session.
    pub async fn send<R: DeserializeOwned>(
        &self,
        request: impl IntoRequest<Result = R>,
    ) -> Result<R, MhsError> {
        let request = request.in_session(&self.spec.session.id);
        self.deputy.send(self.caller()?, request).await
    }

    /// The plan's principal, with the grants that it has now.
    pub fn caller(&self) -> Result<Caller, MhsError> {
        let (state, now) = (self.member.cluster.state(), self.member.cluster.now());
        let token = state.token_of(&self.spec, now)?;
        state.access.caller(token, state.directory.clone(), now)
    }

    async fn start(&self, held: &PlanEntry) {
        let (member, session) = (&self.member, &self.spec.session);
        let opening = (member.cluster.state()).devices_to_lease(held, member.cluster.now());
        let is_linked = |cover: &BTreeSet<DeviceId>| {
            let devices = cover.iter().chain(session.devices.keys());
            let benches: BTreeSet<_> = devices.filter_map(DeviceId::bench).collect();
            benches.is_subset(&member.benches.ready())
        };
        let Some(cover) = opening.filter(is_linked) else {
            return self.news(held).await;
        };
        let input = json!({
            "lease": self.spec.lease,
            "device_ids": cover,
            "responsible": session.responsible,
        });
        let receipt = member.on_plan(&self.spec, &session.principal, STARTED, input);
        self.make(Transition::Start, Some(session.claim(receipt)))
            .await;
    }

    async fn until_it_must_end(&self) {
        let may_go_on = |held: &PlanEntry| {
            held.progress.verdict.is_none() && self.check_may_continue(held).is_ok()
        };
        while let Some(held) = self.held().filter(may_go_on) {
            self.news(&held).await;
        }
    }

    /// A step is committed as begun before it is sent, and as ended before the next begins.
    async fn proceed(&self) {
        let inherited = self.held().map_or(0, |held| held.progress.attempts.len());
        while let Some(held) = self.held() {
            let (progress, attempts) = (&held.progress, held.progress.attempts.len());
            if let Some(attempt) = progress.running() {
                let (ending, cuts) = self
                    .perform_watching(progress, attempt, attempts <= inherited)
                    .await;
                self.make(Transition::End(attempts - 1, Box::new(ending)), None)
                    .await;
                self.member.mark_told(&self.as_owner(), &cuts).await;
                self.until_ended(attempts - 1).await;
            } else if progress.due(&self.spec.plan).is_some() {
                self.make(Transition::Begin(attempts), None).await;
            } else {
                self.news(&held).await;
            }
        }
    }

    /// Whether its own word on a turn was taken or a later leader's will be, it is done with it.
    async fn until_ended(&self, attempt: usize) {
        let runs = |held: &PlanEntry| held.progress.attempts[attempt].status == Status::Running;
        while let Some(held) = self.held().filter(runs) {
            self.news(&held).await;
        }
    }

    async fn renew_session(&self) -> Infallible {
        loop {
            let renewed = self.send(Heartbeat {}).await;
            sleep(renewed.map_or(RENEW_EVERY / 10, |_| RENEW_EVERY)).await;
        }
    }

    /// A watchdog cannot wait for raft, so it hears from the leader directly.
    async fn feed_watchdogs(&self) -> Infallible {
        let (cluster, session) = (&self.member.cluster, &self.spec.session);
        let feed = async |bench: Name, watchdog_ms: u64| loop {
            let sessions = cluster.state().sessions;
            let remaining = sessions
                .get(&session.id)
                .map(|it| it.remaining(cluster.now()));
            if let (Some(Ok(remaining)), Ok(())) = (remaining, cluster.authority()) {
                let renewed = BenchCall::SessionRenewed {
                    session_id: session.id.clone(),
                    remaining_ms: millis(remaining),
                };
                // If it is lost, the watchdog does what it is for.
                drop(
                    self.member
                        .benches
                        .call(&bench, &renewed, after(FEED_WITHIN))
                        .await,
                );
            }
            sleep(Duration::from_millis(watchdog_ms / 3).max(MIN_FEED_EVERY)).await;
        };
        let directory = cluster.state().directory;
        let watched = (self.spec.acted_on.iter()).filter_map(|id| {
            Some(feed(
                id.bench()?,
                directory.get(id)?.description.watchdog_ms?,
            ))
        });
        let _: Vec<()> = join_all(watched).await;
        std::future::pending().await
    }

    /// Finds out what became of a step that was cut short, and then records the plan's receipt.
    async fn wind_up(&self, held: &PlanEntry) {
        if let Some(attempt) = held.progress.running() {
            let (ending, attempt) = (
                self.abandon(attempt).await,
                held.progress.attempts.len() - 1,
            );
            self.make(Transition::End(attempt, Box::new(ending)), None)
                .await;
            return self.until_ended(attempt).await;
        }
        let at = self.member.cluster.now();
        let receipt = self.member.closing_of(held, at);
        self.make(Transition::Finish(at), Some(receipt)).await;
    }
}
