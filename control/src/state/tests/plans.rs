//! Plans in the state machine: leaders that overlap, and what ends a plan from outside.

use fabric_access::Grant;
use fabric_plan::{Plan, PlanId};
use fabric_schemas::LeaseId;
use fabric_schemas::custody::Tag;
use fabric_schemas::reason::Reason;

use super::*;

impl Lab {
    fn held(&self, id: PlanId) -> &Course {
        &self.machine.state.plans[&id].course
    }

    /// A plan of two writes to `b1/psu`, which asks when one fails.
    fn try_submit(&mut self) -> (PlanId, Outcome) {
        let SessionChange::Open(mut session) = open_session() else {
            unreachable!()
        };
        let token = Token::lasting(session.principal.clone(), self.now);
        session.opened_with.token_id = Some(token.token_id.clone());
        let hash = Digest::of_json(&token.token_id);
        self.run(Command::Access(AccessChange::CreateToken(hash, token)));
        let device = self.b1.manifest.device_id.clone();
        session.devices.insert(device.clone(), Vec::new());
        let step = |name| json!({"name": name, "device": "b1/psu", "write": {}});
        let document = json!({
            "version": 1, "name": "p", "revision": "1", "on_failure": "ask",
            "step": [step("a"), step("b")],
        });
        let id = PlanId::generate();
        let charter = Charter {
            id,
            plan: Plan::compile(&document, &Default::default(), &endpoint()).unwrap(),
            digest: Digest::of_json(&document),
            document,
            priority: 0,
            session: *session,
            lease: LeaseId::generate(),
            acted_on: [device].into(),
            submitted_at: self.now,
            serial: 0,
        };
        (
            id,
            self.run(Command::Plan(PlanChange::Submit(Box::new(charter)))),
        )
    }

    /// A plan whose first step the leader of term 5 has begun.
    fn begin_plan(&mut self) -> PlanId {
        let (id, _) = self.try_submit();
        for next in [Move::Start, Move::Begin(0)] {
            assert_eq!(self.conduct(id, 5, next), Outcome::Done);
        }
        id
    }

    fn conduct(&mut self, plan: PlanId, term: u64, next: Move) -> Outcome {
        self.run(Command::Plan(PlanChange::Conduct { plan, term, next }))
    }

    fn retry(&mut self, id: PlanId, question: u32, settled: Option<Ending>) -> Outcome {
        let decided = Decided {
            question,
            ruling: Ruling::Retry,
            settled,
        };
        self.run(Command::Plan(PlanChange::Decide(id, Box::new(decided))))
    }

    fn halted_because(&self, id: PlanId, reason: &str) -> bool {
        let state = &self.machine.state;
        matches!(&self.held(id).verdict, Some(Verdict::Failed(cause)) if cause.has_reason(reason))
            && state.live_leases(self.now).count() == 0
    }
}

fn end(turn: usize, status: Status) -> Move {
    let ending = match status {
        Status::Completed => Ending::completed(None),
        _ => Ending::by_error(status, MhsError::new(Code::DeviceFailed, "no")),
    };
    Move::End(turn, Box::new(ending))
}

#[test]
fn a_former_leaders_word_on_a_step_changes_nothing() {
    let mut lab = Lab::new();
    let id = lab.begin_plan();
    assert_eq!(lab.conduct(id, 6, Move::Adopt), Outcome::Done);
    assert_eq!(
        lab.conduct(id, 5, end(0, Status::Rejected)),
        Outcome::Unchanged
    );
    assert_eq!(lab.conduct(id, 6, Move::Begin(1)), Outcome::Unchanged);
    assert_eq!(lab.conduct(id, 6, end(0, Status::Completed)), Outcome::Done);
    for late in [
        Move::Begin(0),
        end(0, Status::Failed),
        Move::Finish(lab.now),
    ] {
        assert_eq!(lab.conduct(id, 6, late), Outcome::Unchanged);
    }
    assert_eq!(lab.held(id).cursor, 1);
}

#[test]
fn only_a_command_that_ran_gives_up_its_id_and_one_that_completed_is_never_retried() {
    let mut lab = Lab::new();
    let id = lab.begin_plan();
    for (turn, status) in [(0, Status::Rejected), (1, Status::Failed)] {
        lab.conduct(id, 5, end(turn, status));
        assert_eq!(lab.retry(id, turn as u32 + 1, None), Outcome::Done);
        lab.conduct(id, 5, Move::Begin(turn + 1));
    }
    let ids: Vec<_> = lab.held(id).turns.iter().map(|it| it.command_id).collect();
    assert!(ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");

    lab.conduct(id, 5, end(2, Status::Unknown));
    for (settled, reason) in [
        (None, "outcome_unresolved"),
        (Some(Ending::completed(None)), "step_completed"),
    ] {
        let outcome = lab.retry(id, 3, settled);
        assert!(matches!(outcome, Outcome::Refused(error) if error.has_reason(reason)));
    }
}

#[test]
fn the_next_plan_waits_until_a_cancelled_ones_step_has_stopped() {
    let mut lab = Lab::new();
    let (first, (second, _)) = (lab.begin_plan(), lab.try_submit());
    let tag = Tag {
        by: "agent:a".to_owned(),
        at: lab.now,
        reason: Reason::default(),
    };
    lab.run(Command::Plan(PlanChange::Cancel(first, tag)));
    for next in [end(0, Status::Cancelled), Move::Finish(lab.now)] {
        assert_eq!(lab.conduct(second, 5, Move::Start), Outcome::Unchanged);
        assert_eq!(lab.conduct(first, 5, next), Outcome::Done);
    }
    assert_eq!(lab.conduct(second, 5, Move::Start), Outcome::Done);

    let outcomes: Vec<_> = (0..16).map(|_| lab.try_submit().1).collect();
    assert_eq!(outcomes[14], Outcome::Done);
    assert!(matches!(&outcomes[15], Outcome::Refused(error) if error.has_reason("plan_limit")));
}

#[test]
fn a_plan_halts_when_its_bench_is_retired_or_forks() {
    for upkeep in [
        Upkeep::Retire(name("b1"), key(2)),
        Upkeep::Fork(name("b1"), key(2), "a wiped disk".to_owned()),
    ] {
        let mut lab = Lab::new();
        let (running, (queued, _)) = (lab.begin_plan(), lab.try_submit());
        lab.run(Command::Upkeep(upkeep));
        assert!(lab.halted_because(running, "bench_lost"));
        assert!(lab.halted_because(queued, "bench_lost"));
    }
}

#[test]
fn a_stop_halts_the_plans_that_were_submitted_before_it() {
    let mut lab = Lab::new();
    let id = lab.begin_plan();
    let mut stop_at = |ms| {
        let order = StopOrder {
            ordered_at: Timestamp::from_ms(ms),
            ..stop_order()
        };
        let confirmed = BTreeSet::new();
        lab.run(Command::Stop { order, confirmed });
        lab.halted_because(id, "stopped_during_plan")
    };
    assert_eq!([stop_at(999), stop_at(1000)], [false, true]);
}

#[test]
fn a_restore_halts_a_plan_and_any_term_can_then_finish_it() {
    let mut lab = Lab::new();
    let id = lab.begin_plan();
    let operator = Principal::new("operator:o", PrincipalKind::Operator);
    let grant = json!({
        "id": "all", "principal": "*", "device": "*", "capability": "*",
        "ops": ["read"], "effect": "allow",
    });
    lab.run(Command::Restore(Box::new(Restoration {
        generation: lab.now,
        member: name("c9"),
        key: key(9),
        operator: (Digest::of_bytes(b"o"), Token::lasting(operator, lab.now)),
        grant: Grant::deserialize(grant).unwrap(),
    })));
    assert!(lab.halted_because(id, "restored"));
    assert_eq!(lab.conduct(id, 1, end(0, Status::Completed)), Outcome::Done);
    assert_eq!(lab.conduct(id, 1, Move::Finish(lab.now)), Outcome::Done);
    assert_eq!(lab.held(id).turns.len(), 1);
}
