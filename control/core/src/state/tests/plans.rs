//! Plans in the state machine: leaders that overlap, and what ends a plan from outside.

use fabric_access::Grant;
use fabric_plan::{Plan, PlanId};
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::reason::Reason;
use fabric_schemas::{LeaseId, TokenId};

use super::*;

impl Lab {
    fn held(&self, id: PlanId) -> &PlanProgress {
        &self.machine.state.plans[&id].progress
    }

    /// A plan of two writes to `b1/psu`, which asks when one fails.
    fn try_submit(&mut self) -> (PlanId, Outcome) {
        let SessionChange::Open(mut session) = open_session() else {
            unreachable!()
        };
        let token = Token::lasting(TokenId::generate(), session.principal.clone(), self.now);
        session.opened_with.token_id = Some(token.token_id.clone());
        let hash = Digest::of_json(&token.token_id);
        self.run(Change::Access(AccessChange::CreateToken(hash, token)));
        let device = self.b1.manifest.device_id.clone();
        session.devices.insert(device.clone(), Vec::new());
        let step = |name| json!({"name": name, "device": "b1/psu", "write": {}});
        let document = json!({
            "version": 1, "name": "p", "revision": "1", "on_failure": "ask",
            "step": [step("a"), step("b")],
        });
        let id = PlanId::generate();
        let spec = PlanSpec {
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
            approval: None,
        };
        (
            id,
            self.run(Change::Plan(PlanChange::Submit(Box::new(spec)))),
        )
    }

    /// A plan whose first step the leader of term 5 has begun.
    fn begin_plan(&mut self) -> PlanId {
        let (id, _) = self.try_submit();
        for next in [Transition::Start, Transition::Begin(0)] {
            assert_eq!(self.advance(id, 5, next), Outcome::Done);
        }
        id
    }

    fn advance(&mut self, plan: PlanId, term: u64, next: Transition) -> Outcome {
        self.run(Change::Plan(PlanChange::Advance { plan, term, next }))
    }

    fn retry(&mut self, id: PlanId, question: u32, resolved: Option<AttemptResult>) -> Outcome {
        let decision = Decision {
            question,
            choice: Choice::Retry,
            resolved,
        };
        self.run(Change::Plan(PlanChange::Decide(id, Box::new(decision))))
    }

    fn halted_because(&self, id: PlanId, reason: &str) -> bool {
        let state = &self.machine.state;
        matches!(&self.held(id).verdict, Some(Verdict::Failed(cause)) if cause.has_reason(reason))
            && state.live_leases(self.now).count() == 0
    }
}

fn end(attempt: usize, status: Status) -> Transition {
    let ending = match status {
        Status::Completed => AttemptResult::completed(None),
        _ => AttemptResult::by_error(status, MhsError::new(Code::DeviceFailed, "no")),
    };
    Transition::End(attempt, Box::new(ending))
}

#[test]
fn a_plan_that_waits_to_start_is_work_of_its_token() {
    let mut lab = Lab::new();
    let (id, _) = lab.try_submit();
    let (state, now) = (&lab.machine.state, lab.now);
    let token = state.plans[&id].spec.session.opened_with.token_id.as_ref();
    assert!(state.plans[&id].is_queued());
    assert!(state.tokens_at_work(now).any(|it| Some(it) == token));
}

#[test]
fn a_former_leaders_word_on_a_step_changes_nothing() {
    let mut lab = Lab::new();
    let id = lab.begin_plan();
    assert_eq!(lab.advance(id, 6, Transition::Adopt), Outcome::Done);
    assert_eq!(
        lab.advance(id, 5, end(0, Status::Rejected)),
        Outcome::Unchanged
    );
    assert_eq!(lab.advance(id, 6, Transition::Begin(1)), Outcome::Unchanged);
    assert_eq!(lab.advance(id, 6, end(0, Status::Completed)), Outcome::Done);
    for late in [
        Transition::Begin(0),
        end(0, Status::Failed),
        Transition::Finish(lab.now),
    ] {
        assert_eq!(lab.advance(id, 6, late), Outcome::Unchanged);
    }
    assert_eq!(lab.held(id).cursors[0].step, 1);
}

#[test]
fn only_a_command_that_ran_gives_up_its_id_and_one_that_completed_is_never_retried() {
    let mut lab = Lab::new();
    let id = lab.begin_plan();
    for (attempt, status) in [(0, Status::Rejected), (1, Status::Failed)] {
        lab.advance(id, 5, end(attempt, status));
        assert_eq!(lab.retry(id, attempt as u32 + 1, None), Outcome::Done);
        lab.advance(id, 5, Transition::Begin(attempt + 1));
    }
    let ids: Vec<_> = lab
        .held(id)
        .attempts
        .iter()
        .map(|it| it.command_id)
        .collect();
    assert!(ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");

    lab.advance(id, 5, end(2, Status::Unknown));
    for (resolved, reason) in [
        (None, "outcome_unresolved"),
        (Some(AttemptResult::completed(None)), "step_completed"),
    ] {
        let outcome = lab.retry(id, 3, resolved);
        assert!(matches!(outcome, Outcome::Refused(error) if error.has_reason(reason)));
    }
}

#[test]
fn the_next_plan_waits_until_a_cancelled_ones_step_has_stopped() {
    let mut lab = Lab::new();
    let (first, (second, _)) = (lab.begin_plan(), lab.try_submit());
    let tag = OperatorNote {
        by: "agent:a".to_owned(),
        at: lab.now,
        reason: Reason::default(),
    };
    lab.run(Change::Plan(PlanChange::Cancel(first, tag)));
    for next in [end(0, Status::Cancelled), Transition::Finish(lab.now)] {
        assert_eq!(
            lab.advance(second, 5, Transition::Start),
            Outcome::Unchanged
        );
        assert_eq!(lab.advance(first, 5, next), Outcome::Done);
    }
    assert_eq!(lab.advance(second, 5, Transition::Start), Outcome::Done);

    let outcomes: Vec<_> = (0..16).map(|_| lab.try_submit().1).collect();
    assert_eq!(outcomes[14], Outcome::Done);
    assert!(matches!(&outcomes[15], Outcome::Refused(error) if error.has_reason("plan_limit")));
}

#[test]
fn a_plan_halts_when_its_bench_is_retired_or_forks() {
    for maintenance in [
        Maintenance::Retire(name("b1"), key(2)),
        Maintenance::Fork(name("b1"), key(2), "a wiped disk".to_owned()),
    ] {
        let mut lab = Lab::new();
        let (running, (queued, _)) = (lab.begin_plan(), lab.try_submit());
        lab.run(Change::Maintenance(maintenance));
        assert!(lab.halted_because(running, "bench_lost"));
        assert!(lab.halted_because(queued, "bench_lost"));
    }
}

#[test]
fn a_step_whose_bench_is_retired_stays_unknown_whatever_a_successor_says() {
    let mut lab = Lab::new();
    let id = lab.begin_plan();
    lab.run(Change::Maintenance(Maintenance::Retire(name("b1"), key(2))));
    let never_ran = Transition::End(0, Box::new(AttemptResult::never_ran()));
    assert_eq!(lab.advance(id, 5, never_ran), Outcome::Unchanged);
    assert_eq!(lab.held(id).attempts[0].status, Status::Unknown);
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
        lab.run(Change::Stop { order, confirmed });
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
    lab.run(Change::Restore(Box::new(Restoration {
        generation: lab.now,
        member: name("c9"),
        key: key(9),
        operator: (
            Digest::of_bytes(b"o"),
            Token::lasting(TokenId::generate(), operator, lab.now),
        ),
        grant: Grant::deserialize(grant).unwrap(),
    })));
    assert!(lab.halted_because(id, "restored"));
    assert_eq!(lab.advance(id, 1, end(0, Status::Completed)), Outcome::Done);
    assert_eq!(
        lab.advance(id, 1, Transition::Finish(lab.now)),
        Outcome::Done
    );
    assert_eq!(lab.held(id).attempts.len(), 1);
}
