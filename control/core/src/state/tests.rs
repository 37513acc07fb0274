mod access;
mod people;
mod plans;
mod sign_ins;
mod succession;
mod versions;

use std::time::Duration;

use fabric_evidence::{SealedBatch, Signature};
use fabric_proto::Role;
use fabric_schemas::manifest::Mode;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CommandId, Digest, StopId};
use serde_json::json;

use super::limits::MAX_OWED_STOPS;
use super::*;
use crate::fixtures::{Journal, endpoint, key, name, open_session, signing_key, stop_order};

/// A founded facility with the member `c1` and the bench `b1`, and the rows that a store would hold.
struct Lab {
    machine: StateMachine,
    now: Timestamp,
    rows: BTreeMap<RowKey, String>,
    runs: Vec<Run>,
    b1: Journal,
}

impl Lab {
    fn new() -> Self {
        let mut lab = Self {
            machine: StateMachine::default(),
            now: Timestamp::from_ms(1000),
            rows: BTreeMap::new(),
            runs: Vec::new(),
            b1: Journal::new(name("b1"), signing_key(2)),
        };
        lab.run(Change::Found(Box::new(Foundation {
            genesis: Genesis::of_facility(endpoint(), lab.now),
            member: name("c1"),
            key: key(1),
            access: Access::default(),
        })));
        let token = lab.invite(Role::Bench, "b1");
        assert_eq!(lab.admit(token, Role::Bench, "b1", 2), Outcome::Done);
        assert_eq!(lab.run(lab.b1.describe()), Outcome::Done);
        lab
    }

    /// Every proposal passes through the form that it has in the log.
    fn propose(&mut self, proposal: Proposal) -> Outcome {
        let proposal = Proposal::decode(proposal.encode()).unwrap();
        let (era, time) = (self.machine.state.era, self.now);
        let stamp = FacilityTime { era, time };
        let Applied { outcome, effects } = self.machine.apply(proposal, stamp);
        for key in effects.changed {
            match self.machine.row(&key) {
                Some(row) => self.rows.insert(key, serde_json::to_string(&row).unwrap()),
                None => self.rows.remove(&key),
            };
        }
        self.runs.extend(effects.runs);
        outcome
    }

    /// Restarts first, so every test also shows that the rows hold the whole state.
    fn run(&mut self, command: Change) -> Outcome {
        self.restart();
        self.propose(Proposal::new(RequestId::generate(), command))
    }

    fn restart(&mut self) {
        let rows = self.rows.values();
        self.machine = rows.map(|row| serde_json::from_str(row).unwrap()).collect();
    }

    fn invite(&mut self, role: Role, who: &str) -> Digest {
        let hash = Digest::of_json(&CommandId::generate());
        let invitation = Invitation {
            role,
            name: name(who),
            expires_at: self.now.plus(Duration::from_secs(60)),
            used_by: None,
        };
        self.run(Change::Invite(hash, invitation));
        hash
    }

    fn admit(&mut self, token_hash: Digest, role: Role, who: &str, seed: u8) -> Outcome {
        self.run(Change::Admit(Admission {
            token_hash,
            role,
            name: name(who),
            key: key(seed),
            certificate_pem: String::new(),
            version: 1,
        }))
    }

    fn append(&mut self, batch: SealedBatch) -> Outcome {
        Change::append(name("b1"), batch).map_or_else(Outcome::Refused, |change| self.run(change))
    }

    fn stop(&mut self, order: &StopOrder) {
        let (order, confirmed) = (order.clone(), BTreeSet::new());
        self.run(Change::Stop { order, confirmed });
    }

    fn owed(&self) -> Vec<StopId> {
        let owed = &self.machine.state.benches["b1"].owed;
        owed.iter().map(|order| order.id).collect()
    }

    fn recorded(&self) -> Vec<String> {
        let receipts = self.runs.iter().flat_map(|run| &run.receipts);
        receipts.map(|(_, body)| body.clone()).collect()
    }
}

fn refusal(outcome: Outcome) -> MhsError {
    match outcome {
        Outcome::Refused(refusal) => refusal,
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn an_overlapping_batch_adds_only_its_suffix() {
    let mut lab = Lab::new();
    lab.b1.grow(5);
    for (after, end) in [(0, 3), (1, 5), (1, 5)] {
        let outcome = lab.append(lab.b1.batch(after, end));
        assert_eq!(outcome, Outcome::Recorded(lab.b1.head(end)));
    }
    assert_eq!(lab.recorded(), lab.b1.bodies);
}

#[test]
fn a_gap_or_a_fork_overwrites_nothing() {
    let mut lab = Lab::new();
    lab.b1.grow(6);
    lab.append(lab.b1.batch(0, 3));
    let (head, fork) = (lab.b1.head(3), lab.b1.forked_after(2));
    assert_eq!(lab.append(lab.b1.batch(4, 6)), Outcome::Gap(head));
    for (after, end) in [(0, 6), (2, 3), (3, 6)] {
        assert_eq!(lab.append(fork.batch(after, end)), Outcome::Fork(head));
    }
    let mut wiped = Journal::new(name("b1"), signing_key(2));
    wiped.grow(1);
    assert_eq!(lab.append(wiped.batch(0, 1)), Outcome::Fork(head));
    assert!(refusal(lab.run(wiped.describe())).has_reason("fork"));
    assert_eq!(lab.recorded(), lab.b1.bodies[..3]);
}

#[test]
fn a_seal_of_another_key_or_over_other_bodies_is_refused() {
    let mut lab = Lab::new();
    lab.b1.grow(2);
    let (mut other_key, mut reordered) = (lab.b1.batch(0, 2), lab.b1.batch(0, 2));
    other_key.signature = Signature::sign(&signing_key(9), &lab.b1.head(2).digest);
    reordered.bodies.reverse();
    for batch in [other_key, reordered] {
        assert_eq!(refusal(lab.append(batch)).code, Code::SignatureInvalid);
    }
    assert!(lab.runs.is_empty());
}

#[test]
fn a_bench_speaks_only_for_itself_and_only_in_canonical_form() {
    let edits = [
        ("mhs://lab/b1/psu", "mhs://lab/b10/psu"),
        ("mhs://lab/b1/psu", "mhs://lab2/b1/psu"),
        ("mhs://lab/b1/psu", "mhs://lab/control"),
        (r#""bench":"b1""#, r#""bench":"b2""#),
        (r#""mhs://lab""#, r#""mhs://other""#),
        (r#""input_digest""#, r#""evidence":{},"input_digest""#),
        (r#""status":"#, r#""status": "#),
    ];
    for (from, to) in edits {
        let mut lab = Lab::new();
        lab.b1.grow(2);
        lab.b1.bodies[1] = lab.b1.bodies[1].replace(from, to);
        let code = refusal(lab.append(lab.b1.batch(0, 2))).code.clone();
        assert_eq!(code, Code::EvidenceSchemaInvalid, "{to}");
        assert!(lab.runs.is_empty());
    }
}

#[test]
fn receipts_of_another_facility_are_refused() {
    let mut lab = Lab::new();
    lab.b1.grow(1);
    lab.b1.bodies[0] = lab.b1.bodies[0].replace("mhs://lab", "mhs://other");
    let refused = refusal(lab.append(lab.b1.batch(0, 1)));
    assert_eq!(refused.code, Code::EvidenceSchemaInvalid);
}

#[test]
fn a_proposal_with_anything_unknown_in_it_is_not_read_in_part() {
    use fabric_proto::pb::entry::{self, change::Kind};
    use fabric_proto::wire::Wire;
    use prost::Message;

    let mut lab = Lab::new();
    lab.b1.grow(1);
    let refusal = |encoded: Vec<u8>| Proposal::decode(encoded.into()).err().unwrap().to_string();
    let evidence = Change::append(name("b1"), lab.b1.batch(0, 1)).unwrap();
    for change in [Change::Note, evidence] {
        let mut encoded = Proposal::new(RequestId::generate(), change)
            .encode()
            .to_vec();
        prost::encoding::uint64::encode(99, &1, &mut encoded);
        assert!(refusal(encoded).contains("a field that this version does not know"));
    }

    let mut message: entry::Proposal =
        Proposal::new(RequestId::generate(), lab.b1.describe()).to_wire();
    let Some(Kind::Describe(description)) = message.change.take().unwrap().kind else {
        panic!("no description");
    };
    let mut manifest: serde_json::Value = description.manifests[0].parse().unwrap();
    // As an earlier build wrote it, without a member that this one fills in.
    let filled_in = manifest
        .as_object_mut()
        .unwrap()
        .remove("x-mhs-shared-state");
    assert!(filled_in.is_some());
    let mut with_manifest = |manifest: &serde_json::Value| {
        let mut description = description.clone();
        description.manifests[0] = manifest.to_wire();
        let kind = Some(Kind::Describe(description));
        message.change = Some(entry::Change { kind });
        message.encode_to_vec()
    };
    assert!(Proposal::decode(with_manifest(&manifest).into()).is_ok());
    // The entry is no shorter for losing this.
    manifest["x"] = 1.into();
    assert!(refusal(with_manifest(&manifest)).contains("this version does not know"));

    message.change = Some(entry::Change { kind: None });
    assert!(refusal(message.encode_to_vec()).contains("`change` is of a kind"));
}

#[test]
fn a_join_token_admits_one_key_under_one_name_until_it_expires() {
    let mut lab = Lab::new();
    let (token, late) = (lab.invite(Role::Bench, "b2"), lab.invite(Role::Bench, "b3"));
    for (role, who) in [(Role::Control, "b2"), (Role::Bench, "b3")] {
        assert!(refusal(lab.admit(token, role, who, 3)).has_reason("join_token_unknown"));
    }
    assert_eq!(lab.admit(token, Role::Bench, "b2", 3), Outcome::Done);
    assert_eq!(lab.admit(token, Role::Bench, "b2", 3), Outcome::Unchanged);
    assert!(refusal(lab.admit(token, Role::Bench, "b2", 4)).has_reason("join_token_used"));
    lab.now = lab.now.plus(Duration::from_secs(60));
    assert!(refusal(lab.admit(late, Role::Bench, "b3", 5)).has_reason("join_token_expired"));
}

#[test]
fn a_member_returns_under_its_name_only_with_a_new_id() {
    let mut lab = Lab::new();
    let token = lab.invite(Role::Control, "c1");
    assert!(refusal(lab.admit(token, Role::Control, "c1", 1)).has_reason("key_reused"));
    assert_eq!(lab.admit(token, Role::Control, "c1", 7), Outcome::Done);
    assert_eq!(lab.machine.state.roster.replaced, [key(1).node_id()].into());
}

#[test]
fn a_request_that_is_in_the_log_twice_is_applied_once() {
    let mut lab = Lab::new();
    let proposal = Proposal::new(RequestId::generate(), Change::Session(open_session()));
    let first = lab.propose(proposal.clone());
    lab.now = lab.now.plus(Duration::from_secs(30));
    lab.restart();
    assert_eq!(lab.propose(proposal), first);
}

#[test]
fn a_request_that_changed_nothing_says_so_again_when_it_is_repeated() {
    let mut lab = Lab::new();
    let proposal = Proposal::new(RequestId::generate(), lab.b1.describe());
    assert_eq!(lab.propose(proposal.clone()), Outcome::Unchanged);
    lab.restart();
    assert_eq!(lab.propose(proposal), Outcome::Unchanged);
}

#[test]
fn time_does_not_fall_when_a_leaders_clock_does() {
    let mut lab = Lab::new();
    lab.now = Timestamp::from_ms(0);
    let Outcome::Session(session) = lab.run(Change::Session(open_session())) else {
        panic!("no session");
    };
    assert_eq!(session.expires_at, Timestamp::from_ms(601_000));
}

#[test]
fn old_request_ids_are_forgotten() {
    let mut lab = Lab::new();
    for _ in 0..MIN_REMEMBERED_REQUESTS + 10 {
        lab.propose(Proposal::new(RequestId::generate(), Change::Note));
    }
    lab.now = lab.now.plus(REMEMBER_REQUESTS * 2);
    assert_eq!(lab.run(lab.b1.describe()), Outcome::Unchanged);
    let requests = lab
        .rows
        .keys()
        .filter(|key| matches!(key, RowKey::Request(_)));
    assert_eq!(requests.count(), MIN_REMEMBERED_REQUESTS);
}

#[test]
fn a_jump_of_the_leaders_clock_does_not_let_a_request_apply_twice() {
    let mut lab = Lab::new();
    let proposal = Proposal::recorded(Change::Note, &lab.b1.clone().write(|_| ()));
    lab.propose(proposal.clone());
    lab.now = lab.now.plus(REMEMBER_REQUESTS * 6);
    lab.run(Change::Note);
    lab.propose(proposal);
    assert_eq!(lab.recorded().len(), 1);
}

#[test]
fn a_bench_owes_a_stop_until_its_receipt_is_recorded_in_either_order() {
    let mut lab = Lab::new();
    let (first, second) = (stop_order(), stop_order());
    lab.stop(&first);
    assert_eq!(lab.owed(), [first.id]);
    for order in [&first, &second] {
        lab.b1
            .write(|receipt| receipt.vendor.fabric.stop_id = Some(order.id));
    }
    lab.append(lab.b1.batch(0, 2));
    lab.stop(&second);
    assert_eq!(lab.owed(), []);
}

#[test]
fn a_bench_that_stays_away_owes_the_newest_stops() {
    let mut lab = Lab::new();
    let orders: Vec<_> = (0..=MAX_OWED_STOPS).map(|_| stop_order()).collect();
    orders.iter().for_each(|order| lab.stop(order));
    let newest: Vec<_> = orders[1..].iter().map(|order| order.id).collect();
    assert_eq!(lab.owed(), newest);
}

#[test]
fn stops_of_one_device_are_owed_by_its_bench_alone_and_crowd_out_no_other() {
    let mut lab = Lab::new();
    let of = |device| StopOrder {
        only: Some(fabric_schemas::DeviceId::literal(device)),
        ..stop_order()
    };
    let (facility, elsewhere) = (stop_order(), of("mhs://lab/b2/psu"));
    let own: Vec<_> = (0..=MAX_OWED_STOPS)
        .map(|_| of("mhs://lab/b1/psu"))
        .collect();
    for order in [&facility, &elsewhere].into_iter().chain(&own) {
        lab.stop(order);
    }
    let kept = [&facility].into_iter().chain(&own[1..]);
    assert_eq!(lab.owed(), Vec::from_iter(kept.map(|order| order.id)));
}
