//! The runtime of the [`PlanRunner`], which exists only while this member leads.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use fabric_control_core::runner::{
    Action, ApiCall, COMMAND_DEADLINE, Event, PlanRunner, Reply, Request,
};
use fabric_control_core::state::PlanSpec;
use fabric_control_methods::plans::step_as_command;
use fabric_facade::methods::{Heartbeat, ReadResource, RequestPermit};
use fabric_facade::{Endpoint, IntoRequest};
use fabric_proto::bench::Origin;
use fabric_schemas::ids::IdSource;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, MhsError};
use fabric_server::PlanClient;
use futures::FutureExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::cluster::Cluster;
use crate::member::benches::Benches;
use crate::member::cuts::{ASK_WITHIN, Cuts};
use crate::member::recorder::with_context;

const READ_DEADLINE_MS: u64 = 10_000;

pub struct PlanLeader {
    cluster: Arc<Cluster>,
    benches: Benches,
    cuts: Arc<Cuts>,
    api: Arc<dyn Endpoint>,
}

impl PlanLeader {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        cuts: &Arc<Cuts>,
        api: Arc<dyn Endpoint>,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            cuts: cuts.clone(),
            api,
        }
    }

    pub async fn run(self: Arc<Self>) {
        self.cluster.whenever_leading(|term| self.lead(term)).await;
    }

    /// Dropping it drops every request that is under way. Commands that were sent go on.
    async fn lead(self: &Arc<Self>, term: u64) {
        let cluster = &self.cluster;
        let plan_client = Arc::new(PlanClient::new(self.api.clone(), term));
        let mut runner = PlanRunner::new(term, cluster.endpoint_id.clone(), IdSource::random());
        let mut under_way = JoinSet::new();
        let mut views = cluster.views();
        let mut seen = cluster.state().plans;
        let mut event = Event::PlansChanged;
        loop {
            for action in with_context(cluster, |cx| runner.handle(event, cx)) {
                under_way.spawn(self.clone().perform(action, plan_client.clone()));
            }
            let changed = async {
                let view = views.wait_for(|it| !Arc::ptr_eq(&it.state.plans, &seen));
                Some(view.await.ok()?.state.plans.clone())
            };
            event = tokio::select! {
                Some(done) = under_way.join_next() => match done {
                    Ok(event) => event,
                    Err(error) => return tracing::error!(%error, "this leader no longer runs plans"),
                },
                plans = changed => {
                    let Some(plans) = plans else { return };
                    seen = plans;
                    Event::PlansChanged
                }
            };
        }
    }

    async fn perform(self: Arc<Self>, action: Action, plan_client: Arc<PlanClient>) -> Event {
        match action {
            Action::SetTimer(at, plan) => {
                sleep_until(at.into()).await;
                Event::Timer(plan)
            }
            Action::Request(ticket, request) => {
                let served = AssertUnwindSafe(self.serve(*request, &plan_client)).catch_unwind();
                Event::Reply(ticket, served.await.unwrap_or_else(|_| Err(panicked())))
            }
        }
    }

    async fn serve(&self, request: Request, plan_client: &PlanClient) -> Result<Reply, MhsError> {
        Ok(match request {
            Request::Propose(proposal) => Reply::Outcome(self.cluster.write(&proposal).await?),
            Request::ReadyBenches => Reply::Benches(self.benches.ready()),
            Request::CallBench {
                bench,
                call,
                deadline,
            } => {
                let origin = Origin::unasked(Instant::now());
                let answer = self.api.ask(&bench, call, origin, deadline.into()).await?;
                Reply::Bench(answer)
            }
            Request::CallApi(spec, call) => self.call_api(&spec, call, plan_client).await?,
            Request::UntoldCuts { owner, benches } => {
                let deadline = Instant::now() + ASK_WITHIN;
                Reply::Cuts(self.cuts.find(&owner, &benches, deadline).await)
            }
            Request::MarkCutsTold { owner, cuts } => {
                self.cuts.mark_told(&owner, &cuts).await;
                Reply::Done
            }
        })
    }

    async fn call_api(
        &self,
        spec: &PlanSpec,
        call: ApiCall,
        plan_client: &PlanClient,
    ) -> Result<Reply, MhsError> {
        let caller = self.cluster.state().plan_caller(spec, self.cluster.now())?;
        let session = &spec.session.id;
        Ok(match call {
            ApiCall::Heartbeat => {
                plan_client
                    .send(caller, Heartbeat {}.in_session(session))
                    .await?;
                Reply::Done
            }
            ApiCall::Read(device, resource, mark) => {
                let read = ReadResource::whole(&device, &resource).deadline_ms(READ_DEADLINE_MS);
                Reply::Reading(
                    plan_client
                        .send_step(caller, mark, read.in_session(session))
                        .await?,
                )
            }
            ApiCall::RequestPermit(step) => {
                let request =
                    RequestPermit::from(&step_as_command(spec, step, None)).in_session(session);
                Reply::Permit(plan_client.send(caller, request).await?.permit_id)
            }
            ApiCall::Send(step, permit) => {
                let mark = Some(step.mark.clone());
                let request = step_as_command(spec, step, permit)
                    .deadline_ms(millis(COMMAND_DEADLINE))
                    .in_session(session);
                Reply::Receipt(Box::new(
                    plan_client.send_step(caller, mark, request).await?,
                ))
            }
        })
    }
}

/// The answer to a request whose task panicked, so that the other plans go on.
fn panicked() -> MhsError {
    let message = "the leader failed while it served a request of this plan";
    MhsError::new(Code::Internal, message)
}
