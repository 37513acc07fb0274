//! What a former holder of a bench's name adds, and the bounds on those that are remembered.

use fabric_proto::FormerChain;
use fabric_schemas::custody::{Arming, DeviceControls, OperatorNote};

use super::super::limits::{MAX_BENCH_KEYS, MAX_CONTROLLED_DEVICES, MAX_MEMBER_KEYS};
use super::*;

impl Lab {
    fn replace_b1(&mut self, former: u8, successor: u8) {
        self.run(Change::Maintenance(Maintenance::Retire(
            name("b1"),
            key(former),
        )));
        let token = self.invite(Role::Bench, "b1");
        assert_eq!(
            self.admit(token, Role::Bench, "b1", successor),
            Outcome::Done
        );
    }

    fn lockout(&self) -> OperatorNote {
        OperatorNote {
            by: "operator:o".to_owned(),
            at: self.now,
            reason: "rewiring".to_owned().try_into().unwrap(),
        }
    }

    /// The journal has a lockout on its device.
    fn hand_over(&mut self, journal: &Journal) -> Outcome {
        let controls = DeviceControls {
            lockouts: vec![self.lockout()],
            ..DeviceControls::default()
        };
        let former = FormerChain {
            certificate_pem: String::new(),
            genesis: journal.genesis.clone(),
            controls: [(journal.manifest.device_id.clone(), controls)].into(),
        };
        self.run(Change::Maintenance(Maintenance::HandOver(Box::new(
            HandOver {
                bench: name("b1"),
                key: PublicKey::from(&journal.key.verifying_key()),
                former,
                is_from_journal: true,
            },
        ))))
    }

    fn lockouts(&self) -> usize {
        let controls = self.machine.state.benches["b1"].custody.values();
        controls.map(|it| it.lockouts.len()).sum()
    }
}

#[test]
fn a_retired_chain_takes_its_last_receipts_and_brings_back_no_lock_that_the_cluster_knew_of() {
    let mut lab = Lab::new();
    lab.b1.grow(3);
    lab.append(lab.b1.batch(0, 1));
    lab.replace_b1(2, 3);
    assert_eq!(lab.hand_over(&lab.b1.clone()), Outcome::Unchanged);
    assert_eq!(
        lab.append(lab.b1.batch(1, 3)),
        Outcome::Recorded(lab.b1.head(3))
    );
    assert_eq!((lab.recorded(), lab.lockouts()), (lab.b1.bodies.clone(), 0));

    let wiped = Journal::new(name("b1"), signing_key(2));
    assert!(refusal(lab.hand_over(&wiped)).has_reason("fork"));
}

#[test]
fn a_chain_that_a_restore_forgot_returns_as_retired_with_its_locks_once() {
    let mut lab = Lab::new();
    let mut forgotten = Journal::new(name("b1"), signing_key(9));
    forgotten.grow(2);
    assert_eq!(lab.hand_over(&forgotten), Outcome::Done);
    assert_eq!(
        lab.append(forgotten.batch(0, 2)),
        Outcome::Recorded(forgotten.head(2))
    );
    assert!(lab.lockouts() == 1 && lab.machine.state.is_revoked(&name("b1"), key(9)));

    let unlock = OrderChange::Unlock(lab.b1.manifest.device_id.clone(), "operator:o".to_owned());
    lab.run(Change::Orders(unlock));
    assert_eq!(lab.hand_over(&forgotten), Outcome::Unchanged);
    assert_eq!(lab.lockouts(), 0);
}

#[test]
fn a_full_roster_admits_nobody_and_still_retires() {
    let mut lab = Lab::new();
    let tokens = [(Role::Bench, "b2"), (Role::Control, "c2")];
    let tokens = tokens.map(|(role, who)| (role, who, lab.invite(role, who)));
    let state = &mut lab.machine.state;
    let earlier = vec![state.benches["b1"].clone(); MAX_BENCH_KEYS - 1];
    state.retired = Arc::new([(name("b0"), earlier)].into());
    Arc::make_mut(&mut state.roster).replaced = (1..MAX_MEMBER_KEYS as u64).collect();
    for (role, who, token_hash) in tokens {
        let admission = Admission {
            token_hash,
            role,
            name: name(who),
            key: key(7),
            certificate_pem: String::new(),
            version: 1,
        };
        let refusal = lab.machine.state.check_admission(&admission).unwrap_err();
        assert!(refusal.has_reason("roster_full"), "{refusal}");
    }
    let retire = Change::Maintenance(Maintenance::Retire(name("b1"), key(2)));
    assert_eq!(
        lab.propose(Proposal::new(RequestId::generate(), retire)),
        Outcome::Done
    );
}

#[test]
fn a_full_table_of_locks_gives_up_only_entries_that_say_nothing() {
    let mut lab = Lab::new();
    let own = lab.b1.manifest.device_id.clone();
    let gone = |number: usize| -> fabric_schemas::DeviceId {
        format!("{}-{number}", own.as_str()).parse().unwrap()
    };
    let locked = DeviceControls {
        lockouts: vec![lab.lockout()],
        ..DeviceControls::default()
    };
    let benches = Arc::make_mut(&mut lab.machine.state.benches);
    let table = (0..MAX_CONTROLLED_DEVICES).map(|number| (gone(number), locked.clone()));
    Arc::make_mut(benches.get_mut(&name("b1")).unwrap()).custody = table.collect();
    let lock_out = |lab: &mut Lab| {
        let order = OrderChange::LockOut(own.clone(), lab.lockout());
        lab.propose(Proposal::new(RequestId::generate(), Change::Orders(order)))
    };
    assert_eq!(refusal(lock_out(&mut lab)).code, Code::OperationLimit);

    let unlock = OrderChange::Unlock(gone(0), "operator:o".to_owned());
    lab.propose(Proposal::new(RequestId::generate(), Change::Orders(unlock)));
    assert_eq!(lab.lockouts(), MAX_CONTROLLED_DEVICES - 1);
    lock_out(&mut lab);
    let table = &lab.machine.state.benches["b1"].custody;
    assert!(table.len() == MAX_CONTROLLED_DEVICES && table[&own] == locked);
    assert_eq!(lab.lockouts(), MAX_CONTROLLED_DEVICES);
}

#[test]
fn an_arming_from_a_wrong_time_outranks_no_later_disarm() {
    let mut lab = Lab::new();
    let (right, device) = (lab.now, lab.b1.manifest.device_id.clone());
    let decide = |lab: &mut Lab, armed| {
        let arming = Arming {
            armed,
            instance_id: fabric_schemas::InstanceId::generate(),
            tag: lab.lockout(),
        };
        lab.run(Change::Orders(OrderChange::Arm(device.clone(), arming)));
    };
    let told = |lab: &Lab| lab.machine.state.orders_for(&name("b1"), lab.now);
    lab.now = right.plus(Duration::from_secs(7 * 86_400));
    decide(&mut lab, true);
    lab.b1.grow(1);
    lab.append(lab.b1.batch(0, 1));
    let misdated = told(&lab);
    lab.propose(Proposal::new(
        RequestId::generate(),
        Change::Maintenance(Maintenance::SetTime(right)),
    ));
    lab.restart();
    let (corrected, state) = (told(&lab), &lab.machine.state);
    assert!(corrected.version > misdated.version);
    assert_eq!(state.chain_of(&name("b1")).unwrap().heard_at, right);

    // A backup from now meets a bench that has been disarmed since.
    let later = right.plus(Duration::from_secs(60));
    let mut disarmed = corrected.custody[&device].clone();
    let arming = disarmed.arming.as_mut().unwrap();
    (arming.armed, arming.tag.at) = (false, later);
    let mut restored = Bench::clone(&state.benches["b1"]);
    restored.merge_custody(&device, &disarmed, later);
    assert_eq!(restored.custody[&device], disarmed);

    // A disk that never heard of the correction turns up.
    restored.merge_custody(
        &device,
        &misdated.custody[&device],
        later.plus(Duration::from_secs(1)),
    );
    assert_eq!(restored.custody[&device], disarmed);
}
