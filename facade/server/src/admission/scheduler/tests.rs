//! The scheduler on virtual time.

use fabric_access::quota::Threshold;
use fabric_schemas::principal::PrincipalKind;

use super::*;

fn agent(id: &str) -> Principal {
    Principal::new(id, PrincipalKind::Agent)
}

struct Endpoint {
    scheduler: Scheduler,
    now: Instant,
    /// Each running call, and when it next ages.
    running: BTreeMap<CallId, Option<Instant>>,
    quotas: BTreeMap<&'static str, Quota>,
}

impl Endpoint {
    fn new() -> Self {
        Self {
            scheduler: Scheduler::default(),
            now: Instant::now(),
            running: BTreeMap::new(),
            quotas: BTreeMap::new(),
        }
    }

    fn start_all(&mut self) {
        while let Some(Started { id, ages_at }) = self.scheduler.start_next(self.now) {
            self.running.insert(id, Some(ages_at));
        }
    }

    fn send(&mut self, principal: &'static str, class: Class) -> Result<CallId, MhsError> {
        let request = Candidate {
            principal: &agent(principal),
            quota: self.quotas.entry(principal).or_default(),
            fingerprint: 0,
            overridden: None,
            arrived: self.now,
            overflow: false,
            own_memory: 0,
        };
        let id = self.scheduler.admit(request, class, self.now)?.id;
        self.start_all();
        Ok(id)
    }

    fn flood(&mut self, principal: &'static str, calls: usize) -> Vec<CallId> {
        let send = |_| self.send(principal, Class::Limited).unwrap();
        (0..calls).map(send).collect()
    }

    fn finish(&mut self, calls: &[CallId]) {
        for id in calls {
            self.running.remove(id);
            self.scheduler.finish(*id);
            self.start_all();
        }
    }

    fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_millis() {
            self.now += Duration::from_millis(1);
            for (id, ages_at) in &mut self.running {
                if ages_at.is_some_and(|at| at <= self.now) {
                    *ages_at = self.scheduler.age(*id, self.now);
                }
            }
            self.start_all();
        }
    }

    fn running_of(&self, calls: &[CallId]) -> usize {
        let running = calls.iter().filter(|id| self.running.contains_key(id));
        running.count()
    }

    fn assert_holds_nothing(&self) {
        let scheduler = &self.scheduler;
        assert!(scheduler.calls.is_empty() && scheduler.backlog.is_empty());
        assert_eq!(scheduler.turns_taken, 0);
        assert!(scheduler.holdings.iter().all(|it| it.total() == 0));
        assert!(scheduler.accounts.values().all(|it| it.just_started == 0));
    }
}

#[test]
fn a_flood_is_refused_once_its_queue_is_full_and_holds_another_up_for_one_call() {
    let mut endpoint = Endpoint::new();
    let flood = endpoint.flood("flood", TURNS + MAX_WAITING);
    assert_eq!(endpoint.running_of(&flood), TURNS);
    let refusal = endpoint.send("flood", Class::Limited).unwrap_err();
    assert_eq!(refusal.code, Code::Backpressure);

    let other = endpoint.flood("other", 1);
    assert_eq!(endpoint.running_of(&other), 0);
    endpoint.finish(&flood[..1]);
    assert_eq!(endpoint.running_of(&other), 1);

    endpoint.finish(&[&flood[1..], &other].concat());
    endpoint.assert_holds_nothing();
}

#[test]
fn a_principals_heartbeat_passes_its_own_flood_and_its_own_limit() {
    let mut endpoint = Endpoint::new();
    let rate = Threshold {
        soft: 200,
        hard: 200,
    };
    let quota = endpoint.quotas.entry("flood").or_default();
    quota.thresholds.insert(Limit::RequestRate, rate);
    let flood = endpoint.flood("flood", 200);
    let refusal = endpoint.send("flood", Class::Limited).unwrap_err();
    assert_eq!(refusal.code, Code::RateExceeded);

    let heartbeat = [endpoint.send("flood", Class::Exempt).unwrap()];
    endpoint.finish(&flood[..1]);
    assert_eq!(endpoint.running_of(&heartbeat), 1);

    endpoint.finish(&[&flood[1..], &heartbeat].concat());
    endpoint.assert_holds_nothing();
}

#[test]
fn busy_principals_share_the_turns_by_weight() {
    let mut endpoint = Endpoint::new();
    endpoint.quotas.entry("light").or_default().weight = Some(30);
    endpoint.quotas.entry("heavy").or_default().weight = Some(90);
    let earlier = endpoint.flood("earlier", TURNS);
    let light = endpoint.flood("light", 400);
    let heavy = endpoint.flood("heavy", 400);
    endpoint.finish(&earlier);
    assert_eq!(endpoint.running_of(&light), TURNS / 4);
    assert_eq!(endpoint.running_of(&heavy), 3 * TURNS / 4);

    // Nobody is left waiting.
    endpoint.pass(7 * LONGEST_TURN);
    assert_eq!(endpoint.running_of(&[light, heavy].concat()), 800);
}

#[test]
fn calls_that_wait_for_an_instrument_give_up_their_turns() {
    let mut endpoint = Endpoint::new();
    let calls = endpoint.flood("slow", TURNS + 1);
    endpoint.pass(LONGEST_TURN - Duration::from_millis(1));
    assert_eq!(endpoint.running_of(&calls), TURNS);
    endpoint.pass(Duration::from_millis(1));
    assert_eq!(endpoint.running_of(&calls), TURNS + 1);
    endpoint.finish(&calls);
    endpoint.assert_holds_nothing();
}

#[test]
fn a_principal_is_paced_by_its_weight_and_only_while_another_is_calling() {
    let mut endpoint = Endpoint::new();
    endpoint.quotas.entry("flood").or_default().weight = Some(2);
    let other = endpoint.flood("other", 1);
    endpoint.finish(&other);

    let flood = endpoint.flood("flood", 100);
    assert_eq!(endpoint.running_of(&flood), 2 * PACED_CALLS);
    let modest = endpoint.flood("other", 1);
    assert_eq!(endpoint.running_of(&modest), 1);
    endpoint.pass(JUST_STARTED);
    assert_eq!(endpoint.running_of(&flood), 4 * PACED_CALLS);
    endpoint.finish(&[flood, modest].concat());

    endpoint.pass(PACED_FOR);
    let alone = endpoint.flood("flood", 100);
    assert_eq!(endpoint.running_of(&alone), 100);
}

#[test]
fn a_caller_that_leaves_the_queue_frees_its_place_and_never_starts() {
    let mut endpoint = Endpoint::new();
    let calls = endpoint.flood("a", TURNS + 2);
    endpoint.finish(&[calls[TURNS], calls[0]]);
    assert!(!endpoint.running.contains_key(&calls[TURNS]));
    assert!(endpoint.running.contains_key(&calls[TURNS + 1]));
    endpoint.finish(&calls);
    endpoint.assert_holds_nothing();
}

#[test]
fn a_flood_of_exports_leaves_a_slot_to_another_principal() {
    let mut endpoint = Endpoint::new();
    let flood = [0; 10].map(|_| endpoint.send("flood", Class::Export).unwrap());
    endpoint.pass(2 * LONGEST_TURN);
    assert_eq!(endpoint.running_of(&flood), 3);
    let others = [
        endpoint.send("other", Class::Export).unwrap(),
        endpoint.send("flood", Class::Search).unwrap(),
        endpoint.send("flood", Class::Limited).unwrap(),
    ];
    assert_eq!(endpoint.running_of(&others), 3);
    endpoint.finish(&[flood[9], flood[0], others[0]]);
    assert_eq!(endpoint.running_of(&flood), 3);
    endpoint.finish(&[&flood[..], &others].concat());
    endpoint.assert_holds_nothing();
}

#[test]
fn a_principal_whose_memory_is_used_up_keeps_only_its_exempt_calls() {
    let mut endpoint = Endpoint::new();
    let most = MEMORY.size - MEMORY.reserve;
    (endpoint.scheduler).resize(Resource::Memory, "flood", 0, most);
    let refusal = endpoint.send("flood", Class::Limited).unwrap_err();
    assert!(refusal.has_reason("memory_limit"));
    assert!(endpoint.send("flood", Class::Exempt).is_ok());
    assert!(endpoint.send("other", Class::Limited).is_ok());
}

#[test]
fn a_drain_refuses_only_what_arrives_after_it_began() {
    let mut endpoint = Endpoint::new();
    let before = endpoint.now;
    endpoint.pass(JUST_STARTED);
    endpoint.scheduler.drain(endpoint.now);
    assert!(endpoint.scheduler.check_open(before).is_ok());
    for class in [Class::Limited, Class::Exempt] {
        let refusal = endpoint.send("a", class).unwrap_err();
        assert!(refusal.has_reason("shutting_down"));
    }
    endpoint.assert_holds_nothing();
}

#[test]
fn only_idle_principals_are_forgotten() {
    let mut endpoint = Endpoint::new();
    let open = endpoint.flood("busy", 1);
    for principal in 1..MAX_PRINCIPALS {
        endpoint
            .scheduler
            .account(&agent(&principal.to_string()), endpoint.now);
    }
    endpoint.now += Duration::from_secs(61);
    let newer = endpoint.flood("new", 1);
    assert_eq!(endpoint.scheduler.accounts.len(), 2);
    endpoint.finish(&[open, newer].concat());
    endpoint.assert_holds_nothing();
}

#[test]
fn a_request_whose_memory_was_freed_before_its_admission_has_room() {
    let scheduler = Scheduler::default();
    assert!(scheduler.has_room(Resource::Memory, &agent("a"), 1024));
}
