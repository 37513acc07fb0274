//! The real plan runner, for as long as its member believes that it leads.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use fabric_access::session::SessionChange;
use fabric_control_core::runner::{
    Action, ApiCall, COMMAND_DEADLINE, Event, FoundCuts, PlanRunner, Reply, Request,
};
use fabric_control_core::state::PlanSpec;
use fabric_control_methods::plans::step_as_command;
use fabric_control_methods::sessions::Sessions;
use fabric_facade::clearance::{CommandContext, clear_command, live_session};

use fabric_facade::{owner, read_answer};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_schemas::owner::{Cut, Recipient};
use fabric_schemas::{MhsError, Name};

use super::member::Member;
use super::runtime::runtime;

const CHECK_EVERY: Duration = Duration::from_millis(20);
const BRIEFLY: Duration = Duration::from_secs(2);

struct Leader {
    member: Rc<Member>,
    term: u64,
    runner: RefCell<PlanRunner>,
}

pub async fn run_plans(member: Rc<Member>) {
    let (cluster, world) = (&member.cluster, &member.cluster.world);
    loop {
        world.sleep(CHECK_EVERY).await;
        let Some(term) = cluster.leads.get() else {
            continue;
        };
        let leader = Rc::new(Leader {
            member: member.clone(),
            term,
            runner: RefCell::new(PlanRunner::new(
                term,
                world.endpoint.clone(),
                world.id_source(),
            )),
        });
        let mut seen = None;
        while cluster.leads.get() == Some(term) {
            let plans = cluster.state().plans;
            if !seen
                .replace(plans.clone())
                .is_some_and(|seen| std::sync::Arc::ptr_eq(&seen, &plans))
            {
                leader.handle(Event::PlansChanged);
            }
            world.sleep(CHECK_EVERY).await;
        }
    }
}

impl Leader {
    fn handle(self: &Rc<Self>, event: Event) {
        let cluster = &self.member.cluster;
        if cluster.leads.get() != Some(self.term) {
            return;
        }
        for action in cluster.with_context(|cx| self.runner.borrow_mut().handle(event, cx)) {
            let leader = self.clone();
            cluster.process.spawn(async move {
                leader.handle(match action {
                    Action::SetTimer(at, plan) => {
                        leader.member.cluster.world.sleep_until(at).await;
                        Event::Timer(plan)
                    }
                    Action::Request(ticket, request) => {
                        Event::Reply(ticket, leader.serve(*request).await)
                    }
                });
            });
        }
    }

    async fn serve(&self, request: Request) -> Result<Reply, MhsError> {
        let (member, cluster) = (&self.member, &self.member.cluster);
        Ok(match request {
            Request::Propose(proposal) => Reply::Outcome(cluster.write(&proposal).await?),
            Request::ReadyBenches => Reply::Benches(member.ready_benches()),
            Request::CallBench {
                bench,
                call,
                deadline,
            } => Reply::Bench(
                member
                    .call_bench(&bench, call, cluster.world.now(), deadline)
                    .await?,
            ),
            Request::CallApi(spec, call) => self.call_api(&spec, call).await?,
            Request::UntoldCuts { owner, benches } => {
                Reply::Cuts(self.find_cuts(owner, benches).await)
            }
            Request::MarkCutsTold { owner, cuts } => {
                for bench in BTreeSet::from_iter(cuts.iter().filter_map(|it| it.device_id.bench()))
                {
                    let told = BenchCall::CutsTold(owner.clone(), cuts.clone());
                    let _or_told_again = self.ask(&bench, told, BRIEFLY).await;
                }
                Reply::Done
            }
        })
    }

    async fn ask(
        &self,
        bench: &Name,
        call: BenchCall,
        within: Duration,
    ) -> Result<BenchReply, MhsError> {
        let now = self.member.cluster.world.now();
        self.member.call_bench(bench, call, now, now + within).await
    }

    async fn find_cuts(&self, owner: Recipient, benches: BTreeSet<Name>) -> FoundCuts {
        let mut found = FoundCuts::default();
        for bench in benches {
            let asked = self.ask(&bench, BenchCall::UntoldCuts(owner.clone()), BRIEFLY);
            match asked.await.and_then(Vec::<Cut>::try_from) {
                Ok(cuts) => found.cuts.extend(cuts),
                Err(error) => found.unreachable = Some(error),
            }
        }
        found
    }

    async fn call_api(&self, spec: &PlanSpec, call: ApiCall) -> Result<Reply, MhsError> {
        let cluster = &self.member.cluster;
        let (state, now) = (cluster.state(), cluster.time());
        let caller = state.plan_caller(spec, now)?;
        let session = live_session(&caller, state.sessions.get(&spec.session.id).cloned(), now)?;
        let (step, permit) = match call {
            ApiCall::Send(step, permit) => (step, permit),
            ApiCall::Heartbeat => {
                let renew = SessionChange::Renew(session.id.clone());
                Sessions::new(&runtime(&self.member)).change(renew).await?;
                return Ok(Reply::Done);
            }
            ApiCall::Read(..) | ApiCall::RequestPermit(_) => {
                panic!("no plan of the workload reads, or needs a permit")
            }
        };
        let context = CommandContext {
            caller: &caller,
            session: &session,
            device: state.device(&step.device_id)?,
            params: &Default::default(),
            permits: &[],
            extensions: &state.extensions,
            authority: cluster.authority(),
            now,
            term: Some(self.term),
            traceparent: None,
        };
        let bench = owner(&step.device_id)?;
        let mark = step.mark.clone();
        let mut command = clear_command(&context, step_as_command(spec, step, permit))?;
        command.by.step = Some(mark);
        let call = BenchCall::Command(Box::new(command));
        let receipt = self.ask(&bench, call, COMMAND_DEADLINE).await?.try_into()?;
        Ok(Reply::Receipt(Box::new(read_answer(&receipt)?)))
    }
}
