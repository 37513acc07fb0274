use std::sync::Arc;

use super::*;
use crate::fixtures::{Facility, key, name};

const DAY: i64 = 86_400;
const WEEK: i64 = 7 * DAY;
const YEARS: i64 = 5 * 365 * DAY;
/// The facility's time as the member has carried it. Every other time is in seconds from this.
const CARRIED_MS: u64 = 1_800_000_000_000;

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_ms(CARRIED_MS.saturating_add_signed(seconds * 1000))
}

struct Rig {
    state: State,
    clocks: Clocks,
    now: Instant,
}

impl Rig {
    /// Members `c1`… and benches `b1`…, each with its clock, or None if it is down.
    fn new(members: &[Option<i64>], benches: &[Option<i64>]) -> Self {
        let mut lab = Facility::founded();
        let mut rig = Self {
            state: State::default(),
            clocks: Clocks::new(lab.now()),
            now: lab.now(),
        };
        for (number, clock) in (1..).zip(benches) {
            lab.add_bench(&format!("b{number}"), 100 + number);
            clock.inspect(|it| rig.set(&format!("b{number}"), *it));
        }
        rig.state = lab.state().clone();
        for (number, clock) in (1..).zip(members) {
            let roster = Arc::make_mut(&mut rig.state.roster);
            (roster.members).insert(name(&format!("c{number}")), key(number));
            roster.noted_voters.insert(key(number).node_id());
            clock.inspect(|it| rig.set(&format!("c{number}"), *it));
        }
        rig
    }

    fn set(&mut self, process: &str, seconds: i64) {
        (self.clocks).note(name(process), at(seconds), self.now, self.now);
    }

    fn running(&self) -> Option<Timestamp> {
        (self.clocks).judge(&self.state, Carried::Agreed(at(0)), self.now)
    }

    fn restarted(&self) -> Option<Timestamp> {
        (self.clocks).judge(&self.state, Carried::AtLeast(at(0)), self.now)
    }
}

#[test]
fn one_wrong_clock_among_any_members_and_benches_moves_nothing() {
    for (members, benches) in (1..=5).flat_map(|m| (0..=3).map(move |b| (m, b))) {
        for wrong in 0..members + benches {
            for offset in [-YEARS, -3600, -10, 10, 3600, YEARS] {
                let clock = |place| Some(if place == wrong { offset } else { 0 });
                let clocks: Vec<_> = (0..members + benches).map(clock).collect();
                let time = Rig::new(&clocks[..members], &clocks[members..]).running();
                assert_eq!(time.unwrap_or(at(0)), at(0), "{members} of {clocks:?}");
            }
        }
    }
}

#[test]
fn after_a_week_switched_off_the_time_is_right_whichever_clock_is_wrong() {
    for (members, benches) in [(3, 0), (5, 1), (2, 1), (1, 1), (1, 2), (1, 3)] {
        for wrong in 0..=members + benches {
            for offset in [-YEARS, YEARS] {
                let clock = |place| Some(if place == wrong { offset } else { WEEK });
                let clocks: Vec<_> = (0..members + benches).map(clock).collect();
                let time = Rig::new(&clocks[..members], &clocks[members..]).restarted();
                // A lone member whose only bench is known to be wrong has no witness.
                let expected = (clocks != [Some(WEEK), Some(-YEARS)]).then_some(at(WEEK));
                assert_eq!(time, expected, "{members} of {clocks:?}");
            }
        }
    }
}

#[test]
fn members_that_are_down_count_against_a_step() {
    let (ahead, right) = (Some(YEARS), Some(0));
    assert_eq!(Rig::new(&[ahead, None, None], &[ahead]).running(), None);
    assert_eq!(
        Rig::new(&[ahead, right, None], &[ahead]).running(),
        Some(at(0))
    );
    assert_eq!(
        Rig::new(&[ahead, ahead, None], &[]).running(),
        Some(at(YEARS))
    );
}

#[test]
fn a_lone_member_takes_only_a_restarts_worth_from_its_own_clock_once_it_is_in_use() {
    let alone = |seconds| Rig::new(&[Some(seconds)], &[None]);
    assert_eq!(alone(200).restarted(), Some(at(200)));
    assert_eq!(alone(200).running(), None);
    assert_eq!(alone(WEEK).restarted(), None);
    assert_eq!(Rig::new(&[Some(WEEK)], &[]).restarted(), Some(at(WEEK)));
    let rig = alone(WEEK);
    assert_eq!(
        rig.clocks.time_of_majority(&rig.state, rig.now),
        Some(at(WEEK))
    );
}

#[test]
fn a_lone_member_waits_a_while_for_the_benches_that_have_not_linked() {
    let mut rig = Rig::new(&[Some(WEEK)], &[Some(WEEK), None, None]);
    assert_eq!(rig.restarted(), None);
    rig.now += AWAIT_BENCHES;
    rig.set("c1", WEEK);
    assert_eq!(rig.restarted(), None, "the bench's reading is stale");
    rig.set("b1", WEEK);
    assert_eq!(rig.restarted(), Some(at(WEEK)));
}

#[test]
fn drift_is_followed_and_a_slow_answer_is_no_drift() {
    let mut rig = Rig::new(&[Some(0), Some(-1), Some(-1)], &[]);
    assert_eq!(rig.running(), Some(at(-1)));
    let asked = rig.now;
    rig.now += Duration::from_secs(4);
    rig.set("c1", 0);
    for member in ["c2", "c3"] {
        rig.clocks.note(name(member), at(-4), asked, rig.now);
    }
    assert_eq!(rig.running(), Some(at(0)));
}

#[test]
fn a_clock_that_stays_wrong_is_an_alarm_until_it_is_right() {
    let mut rig = Rig::new(&[], &[]);
    let mut review = |member, bench| {
        rig.now += ALARM_AFTER;
        rig.set("c1", member);
        rig.set("b1", bench);
        let alarms = rig.clocks.review(at(0), rig.now).into_iter();
        Vec::from_iter(alarms.map(|it| format!("{}: {}", it.process, it.message)))
    };
    assert!(review(YEARS, -30).is_empty());
    let both = [
        "b1: its clock is 30 s behind the facility's time",
        "c1: its clock is 1825 days ahead of the facility's time",
    ];
    assert_eq!(review(YEARS, -30), both);
    assert_eq!(review(1, -30), both[..1]);
}
