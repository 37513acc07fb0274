//! Plans on virtual time, against a bench whose answers each test scripts.

mod flow;

use std::collections::VecDeque;

use fabric_access::session::SessionChange;
use fabric_plan::Plan;
use fabric_proto::bench::{BenchCall, SessionTally};
use fabric_proto::reply::BenchReply;
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::manifest::Quality;
use fabric_schemas::owner::Cut;
use fabric_schemas::reading::Reading;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{CapabilityId, Code, CommandId, Digest, LeaseId, TokenId, json};
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{Facility, Journal, endpoint, name, open_session};
use crate::state::{
    AccessChange, Change, PlanChange, PlanEntry, PlanSpec, Proposal, QuestionKind, Token,
    final_receipt_id,
};

const SECOND: Duration = Duration::from_secs(1);

/// What becomes of one command that the runner sends.
enum Delivery {
    Answered,
    Refused(MhsError),
    /// Neither it nor an answer arrives.
    Lost,
    /// It acts, and its answer is lost.
    Unanswered,
    /// It acts, and the runner is still waiting.
    Hanging,
}

struct Rig {
    lab: Facility,
    runner: PlanRunner,
    journal: Journal,
    plan: PlanId,
    timers: Vec<(Instant, PlanId)>,
    is_linked: bool,
    /// Once these are used up, a command acts and is answered.
    deliveries: VecDeque<Delivery>,
    sent: Vec<CommandId>,
    receipts: BTreeMap<CommandId, Receipt>,
    commands: Vec<StepCommand>,
    level: u64,
    rise_per_command: u64,
    quality: Quality,
    term: u64,
    cuts: Vec<Cut>,
    is_switching_off: bool,
    feeds: usize,
}

fn write(name: &str) -> Value {
    json!({"name": name, "device": "b1/psu", "write": {}})
}

fn delay(ms: u64) -> Value {
    json!({"name": "soak", "delay_ms": ms})
}

fn offline() -> MhsError {
    MhsError::new(Code::DeviceOffline, "it is away")
}

impl Rig {
    /// With a plan of these steps in the queue. The bench is linked.
    fn new(steps: &[Value]) -> Self {
        Self::of(json!({ "step": steps }))
    }

    fn of(document: Value) -> Self {
        Self::expiring(document, None)
    }

    fn expiring(mut document: Value, token_lasts: Option<Duration>) -> Self {
        let mut lab = Facility::founded();
        let mut journal = lab.add_bench("b1", 2);
        let description = &mut journal.manifest.description;
        description.watchdog_ms = Some(3000);
        description.safety.safe_state.achieved_by =
            vec![CapabilityId::literal(CapabilityId::CONFIGURE)];
        lab.apply(journal.describe());

        let SessionChange::Open(mut session) = open_session() else {
            unreachable!()
        };
        let token = Token {
            expires_at: token_lasts.map(|it| lab.wall().plus(it)),
            ..Token::lasting(TokenId::generate(), session.principal.clone(), lab.wall())
        };
        session.opened_with.token_id = Some(token.token_id.clone());
        lab.apply(Change::Access(AccessChange::CreateToken(
            Digest::of_bytes(b"t"),
            token,
        )));
        let device = journal.manifest.device_id.clone();
        session.devices.insert(device.clone(), Vec::new());
        (document["version"], document["name"], document["revision"]) =
            (1.into(), "p".into(), "1".into());
        let plan = PlanId::generate();
        lab.apply(Change::Plan(PlanChange::Submit(Box::new(PlanSpec {
            id: plan,
            plan: Plan::compile(&document, &Default::default(), &endpoint()).unwrap(),
            digest: Digest::of_json(&document),
            document,
            priority: 0,
            session: *session,
            lease: LeaseId::generate(),
            acted_on: [device].into(),
            submitted_at: lab.wall(),
            serial: 0,
            approval: None,
        }))));
        Self {
            lab,
            runner: PlanRunner::new(1, endpoint(), IdSource::seeded(1)),
            journal,
            plan,
            timers: Vec::new(),
            is_linked: true,
            deliveries: VecDeque::new(),
            sent: Vec::new(),
            receipts: BTreeMap::new(),
            commands: Vec::new(),
            level: 0,
            rise_per_command: 0,
            quality: Quality::Good,
            term: 1,
            cuts: Vec::new(),
            is_switching_off: false,
            feeds: 0,
        }
    }

    fn elect_another_leader(&mut self) {
        self.term += 1;
        self.runner = PlanRunner::new(self.term, endpoint(), IdSource::seeded(self.term));
        self.timers.clear();
    }

    fn pass(&mut self, time: Duration) {
        let end = self.lab.now() + time;
        self.send(Event::PlansChanged);
        loop {
            self.timers.sort();
            if self.timers.first().is_none_or(|(at, _)| *at > end) {
                return self.lab.advance_to(end);
            }
            let (at, plan) = self.timers.remove(0);
            self.lab.advance_to(at);
            self.send(Event::Timer(plan));
        }
    }

    fn send(&mut self, event: Event) {
        let mut events = VecDeque::from([event]);
        while let Some(event) = events.pop_front() {
            for action in self.runner.handle(event, self.lab.context()) {
                match action {
                    Action::SetTimer(at, plan) => self.timers.push((at, plan)),
                    Action::Request(ticket, request) => {
                        let reply = self.serve(*request).transpose();
                        events.extend(reply.map(|reply| Event::Reply(ticket, reply)));
                    }
                }
            }
        }
    }

    fn serve(&mut self, request: Request) -> Result<Option<Reply>, MhsError> {
        Ok(Some(match request {
            Request::Propose(proposal) => Reply::Outcome(self.lab.propose(proposal)?),
            Request::ReadyBenches => {
                Reply::Benches(self.is_linked.then(|| name("b1")).into_iter().collect())
            }
            Request::CallApi(spec, ApiCall::Heartbeat) => {
                let renew = SessionChange::Renew(spec.session.id.clone());
                self.lab.apply(Change::Session(renew));
                Reply::Done
            }
            _ if !self.is_linked => return Err(offline()),
            Request::CallApi(_, ApiCall::Send(command, _)) => return self.deliver(&command),
            Request::CallApi(_, ApiCall::Read(..)) => Reply::Reading(Reading {
                revision: 1,
                state: [("level".to_owned(), self.level.into())]
                    .into_iter()
                    .collect(),
                state_hash: Digest::of_bytes(b""),
                sampled_at: self.lab.wall(),
                fabric: self.reading_notes(),
            }),
            Request::CallApi(_, ApiCall::RequestPermit(_)) => panic!("no step needs a permit"),
            Request::CallBench { call, .. } => Reply::Bench(self.answer(call)?),
            Request::UntoldCuts { .. } => Reply::Cuts(FoundCuts {
                cuts: self.cuts.clone(),
                unreachable: None,
            }),
            Request::MarkCutsTold { .. } => {
                self.cuts.clear();
                Reply::Done
            }
        }))
    }

    fn reading_notes(&self) -> fabric_schemas::reading::ReadingNotes {
        let level =
            json!({"sampled_at": self.lab.wall(), "source": "instrument", "quality": self.quality});
        serde_json::from_value(json!({"readings": {"level": level}})).unwrap()
    }

    fn cut(&mut self, by_stop: bool) {
        self.cuts.push(Cut {
            device_id: self.journal.manifest.device_id.clone(),
            at: self.lab.wall(),
            cause: "the door opened".to_owned(),
            principal: "agent:a".to_owned(),
            by_stop,
            unconfirmed: false,
            untold: Vec::new(),
        });
    }

    fn act(&mut self, id: CommandId) -> Receipt {
        let receipt = self.journal.write(|receipt| receipt.command_id = id);
        self.receipts.entry(id).or_insert(receipt).clone()
    }

    fn deliver(&mut self, command: &StepCommand) -> Result<Option<Reply>, MhsError> {
        let (id, lost) = (
            command.command_id,
            MhsError::new(Code::OutcomeUnknown, "no answer"),
        );
        self.sent.push(id);
        self.commands.push(command.clone());
        self.level += self.rise_per_command;
        match self.deliveries.pop_front() {
            None | Some(Delivery::Answered) => Ok(Some(Reply::Receipt(Box::new(self.act(id))))),
            Some(Delivery::Refused(error)) => Err(error),
            Some(Delivery::Lost) => Err(lost),
            Some(Delivery::Unanswered) => {
                self.act(id);
                Err(lost)
            }
            Some(Delivery::Hanging) => {
                self.act(id);
                Ok(None)
            }
        }
    }

    fn answer(&mut self, call: BenchCall) -> Result<BenchReply, MhsError> {
        Ok(match call {
            BenchCall::GetCommand(command) => {
                let unknown = MhsError::new(Code::OperationUnknown, "no").reason("command_unknown");
                json::to_raw(self.receipts.get(&command.command_id).ok_or(unknown)?).into()
            }
            BenchCall::SessionRenewed { .. } => {
                self.feeds += 1;
                ().into()
            }
            BenchCall::SessionClosed { .. } => SessionTally::default().into(),
            BenchCall::SafetyStatus { .. } => vec![self.status()].into(),
            other => panic!("{other:?}"),
        })
    }

    fn status(&self) -> SafetyStatus {
        let output = json!({"state": "switching_off", "since": self.lab.wall()});
        let estop = json!({
            "engaged": false, "latching": true, "kind": "software", "latency_ms": 0,
            "confirmed": false, "persisted": true, "restored": false, "terminated": false,
        });
        let status = json!({
            "device_id": self.journal.manifest.device_id, "mode": "simulated", "risk_class": "R0",
            "armed": true, "estop": estop, "output": self.is_switching_off.then_some(output),
            "interlocks": [], "permits": [], "cumulative": [], "unsettled": [], "lockouts": [],
            "safe_state": self.journal.manifest.description.safety.safe_state,
        });
        serde_json::from_value(status).unwrap()
    }

    fn cancel(&mut self) {
        let tag = OperatorNote {
            by: "operator:o".to_owned(),
            at: self.lab.wall(),
            reason: Reason::default(),
        };
        self.lab
            .apply(Change::Plan(PlanChange::Cancel(self.plan, tag)));
    }

    fn entry(&self) -> &PlanEntry {
        &self.lab.state().plans[&self.plan]
    }

    fn steps(&self) -> Vec<Status> {
        let attempts = self.entry().progress.attempts.iter();
        attempts.map(|attempt| attempt.status).collect()
    }

    /// The plan's final receipt in the record.
    fn receipt(&self) -> Option<Receipt> {
        let mut receipts = self.lab.runs.iter().flat_map(|run| &run.receipts);
        let (_, body) = receipts.find(|(id, _)| *id == final_receipt_id(self.plan))?;
        Some(serde_json::from_str(body).unwrap())
    }

    fn status_of_plan(&self) -> Option<Status> {
        self.receipt().map(|receipt| receipt.status)
    }
}

#[test]
fn a_plan_starts_once_its_bench_is_linked_and_keeps_its_session_and_watchdog_alive() {
    let mut rig = Rig::new(&[write("on"), delay(3_600_000), write("off")]);
    rig.is_linked = false;
    rig.pass(10 * SECOND);
    assert!(rig.entry().is_queued());
    rig.is_linked = true;
    rig.pass(3599 * SECOND);
    assert_eq!(rig.steps(), [Status::Completed, Status::Running]);
    assert_eq!(rig.feeds, 3599);
    rig.pass(2 * SECOND);
    assert_eq!(rig.status_of_plan(), Some(Status::Completed));
    assert_eq!(rig.sent.len(), 2);
    assert!(rig.timers.is_empty());
}

#[test]
fn a_watchdog_that_is_added_or_shortened_while_the_plan_runs_is_fed_in_time() {
    let mut rig = Rig::new(&[write("on"), delay(3_600_000)]);
    for (watchdog_ms, feeds) in [(None, 0), (Some(60_000), 1), (Some(3000), 10)] {
        rig.journal.manifest.description.watchdog_ms = watchdog_ms;
        rig.lab.apply(rig.journal.describe());
        rig.feeds = 0;
        rig.pass(Duration::from_millis(9500));
        assert_eq!(rig.feeds, feeds);
    }
}

#[test]
fn a_refusal_that_may_pass_is_tried_for_a_minute_under_one_id() {
    let mut rig = Rig::new(&[write("on")]);
    rig.deliveries = (0..200).map(|_| Delivery::Refused(offline())).collect();
    rig.pass(59 * SECOND);
    assert_eq!(rig.steps(), [Status::Running]);
    rig.pass(4 * SECOND);
    assert_eq!(rig.steps(), [Status::Rejected]);
    assert_eq!(rig.status_of_plan(), Some(Status::Failed));
    rig.sent.dedup();
    assert_eq!(rig.sent.len(), 1);
}

#[test]
fn a_command_whose_answer_was_lost_is_found_and_not_sent_again() {
    let mut rig = Rig::new(&[write("on")]);
    rig.deliveries.push_back(Delivery::Unanswered);
    rig.pass(SECOND);
    assert_eq!(rig.status_of_plan(), Some(Status::Completed));
    assert_eq!(rig.sent.len(), 1);
}

#[test]
fn no_refusal_stands_while_a_lost_copy_may_still_act() {
    for acts_late in [false, true] {
        let mut rig = Rig::new(&[write("on")]);
        let denied = MhsError::new(Code::Forbidden, "no").reason("approval_denied");
        rig.deliveries = [Delivery::Lost, Delivery::Refused(denied)].into();
        rig.pass(COMMAND_DEADLINE - SECOND);
        assert_eq!(rig.steps(), [Status::Running]);
        if acts_late {
            rig.act(rig.sent[0]);
        }
        rig.pass(2 * SECOND);
        let expected = if acts_late {
            Status::Completed
        } else {
            Status::Rejected
        };
        assert_eq!(rig.steps(), [expected]);
    }
}

#[test]
fn a_bench_that_stays_away_after_a_command_leaves_the_decision_to_an_operator() {
    let mut rig = Rig::new(&[write("on"), write("off")]);
    rig.deliveries.push_back(Delivery::Lost);
    rig.pass(Duration::ZERO);
    rig.is_linked = false;
    rig.pass(600 * SECOND);
    assert_eq!(rig.steps(), [Status::Unknown]);
    assert_eq!(
        rig.entry().progress.questions[0].kind,
        QuestionKind::Unknown
    );
}

#[test]
fn a_new_leader_asks_the_bench_about_the_step_that_it_inherits() {
    let mut rig = Rig::new(&[write("on")]);
    rig.deliveries.push_back(Delivery::Hanging);
    rig.pass(SECOND);
    rig.elect_another_leader();
    rig.pass(SECOND);
    assert_eq!(rig.status_of_plan(), Some(Status::Completed));
    assert_eq!((rig.sent.len(), rig.entry().progress.term), (1, 2));
}

#[test]
fn a_delay_counts_from_its_beginning_under_a_new_leader() {
    let mut rig = Rig::new(&[delay(60_000)]);
    rig.pass(40 * SECOND);
    rig.elect_another_leader();
    rig.pass(19 * SECOND);
    assert_eq!(rig.status_of_plan(), None);
    rig.pass(SECOND);
    assert_eq!(rig.status_of_plan(), Some(Status::Completed));
}

#[test]
fn a_wait_for_a_reading_ends_when_that_comes_or_at_its_timeout() {
    let until = json!({"field": "level", "min": 5, "timeout_ms": 30_000});
    for (level, expected) in [(5, Status::Completed), (4, Status::Failed)] {
        let mut rig = Rig::new(&[
            json!({"name": "full", "device": "b1/psu", "resource": "main", "until": until}),
        ]);
        rig.pass(29 * SECOND);
        assert_eq!(rig.status_of_plan(), None);
        rig.level = level;
        rig.pass(SECOND);
        assert_eq!(rig.status_of_plan(), Some(expected));
    }
}

#[test]
fn a_cut_output_ends_a_wait_at_once_and_then_counts_as_told() {
    let mut rig = Rig::new(&[write("on"), delay(60_000)]);
    rig.pass(SECOND);
    rig.cut(false);
    rig.pass(SECOND);
    assert!(
        rig.receipt()
            .unwrap()
            .error
            .unwrap()
            .has_reason("interrupted")
    );
    assert!(rig.cuts.is_empty());
}

#[test]
fn a_plan_does_not_complete_unless_its_bench_says_that_its_outputs_held() {
    let mut rig = Rig::new(&[write("on"), delay(1000)]);
    rig.pass(Duration::ZERO);
    rig.is_linked = false;
    rig.pass(60 * SECOND);
    assert_eq!(rig.status_of_plan(), None);
    rig.pass(5 * SECOND);
    assert_eq!(rig.status_of_plan(), Some(Status::Failed));
}

#[test]
fn a_cancel_finds_out_what_became_of_the_running_command() {
    let mut rig = Rig::new(&[write("on"), write("off")]);
    rig.deliveries.push_back(Delivery::Hanging);
    rig.pass(SECOND);
    rig.cancel();
    rig.pass(SECOND);
    assert_eq!(rig.steps(), [Status::Completed]);
    assert_eq!(rig.status_of_plan(), Some(Status::Cancelled));
}

#[test]
fn a_cancelled_plan_ends_once_its_outputs_are_off_or_says_that_they_may_not_be() {
    for goes_off in [true, false] {
        let mut rig = Rig::new(&[write("on"), delay(60_000)]);
        rig.pass(SECOND);
        rig.is_switching_off = true;
        rig.cancel();
        rig.pass(9 * SECOND);
        assert!(rig.entry().is_live());
        rig.is_switching_off = !goes_off;
        rig.pass(2 * SECOND);
        let cancellation = rig.receipt().unwrap().cancellation.unwrap();
        assert_eq!(cancellation.safe_state_achieved, goes_off);
    }
}
