//! Approvals, permits, leases and tokens, as the cluster decides them.

use fabric_access::Holder;
use fabric_access::permit::{PermitRequest, PermitSubject};
use fabric_access::quota::Override;
use fabric_proto::orders::LeaseHolder;
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::receipt::{ApprovalEntry, ConsentMethod};
use fabric_schemas::secrets::token_hash;
use fabric_schemas::{CapabilityId, DeviceId, LeaseId, PermitId, ReceiptId, TokenId};

use super::*;

fn device(path: &str) -> DeviceId {
    format!("mhs://lab/{path}").parse().unwrap()
}

impl Lab {
    fn session(&mut self) -> SessionId {
        match self.run(Change::Session(open_session())) {
            Outcome::Session(session) => session.id.clone(),
            other => panic!("no session: {other:?}"),
        }
    }

    /// With a receipt, as a member would propose it.
    fn enact(&mut self, command: Change) -> Outcome {
        self.restart();
        let receipt = self.b1.clone().write(|_| ());
        self.propose(Proposal::recorded(command, &receipt))
    }

    fn token(&mut self, principal: &str, kind: PrincipalKind) -> TokenId {
        let token_id = TokenId::generate();
        let token = Token::lasting(token_id.clone(), Principal::new(principal, kind), self.now);
        let create = AccessChange::CreateToken(token_hash(token_id.as_str()), token);
        assert_eq!(self.enact(Change::Access(create)), Outcome::Done);
        token_id
    }

    fn revoke(&mut self, token: TokenId) {
        let revoke = Change::Access(AccessChange::RevokeToken(token));
        assert_eq!(self.enact(revoke), Outcome::Done);
    }

    fn session_with(&mut self, token: &TokenId) -> Outcome {
        let mut open = open_session();
        if let SessionChange::Open(session) = &mut open {
            session.opened_with.token_id = Some(token.clone());
        }
        self.run(Change::Session(open))
    }

    /// Has `b1` write one receipt for `b1/psu`, and ship it.
    fn ship(&mut self, edit: impl FnOnce(&mut Receipt)) {
        self.b1.write(edit);
        let end = self.b1.bodies.len();
        let outcome = self.append(self.b1.batch(0, end));
        assert_eq!(outcome, Outcome::Recorded(self.b1.head(end)));
        self.restart();
    }

    fn pending(&self) -> usize {
        (self.machine.state).pending_approvals_of("agent:a", self.now)
    }

    fn acquire(&mut self, session: &SessionId, paths: &[&str]) -> Result<Lease, MhsError> {
        let id = LeaseId::generate();
        let lease = Lease {
            holder: LeaseHolder {
                lease: id.clone(),
                epoch: 0,
                principal: "agent:a".to_owned(),
                session_id: session.clone(),
                is_plan: false,
            },
            device_ids: paths.iter().map(|path| device(path)).collect(),
            asked: BTreeSet::new(),
            ttl_s: 60,
            expires_at: Timestamp::default(),
            renewed_at: None,
        };
        match self.enact(Change::Orders(OrderChange::Acquire(lease))) {
            Outcome::Refused(refusal) => Err(refusal),
            _ => Ok(self.machine.state.leases[&id].clone()),
        }
    }

    fn ask(&mut self, approvers: u8) -> Approval {
        self.ask_as(None, approvers)
    }

    pub(super) fn ask_as(&mut self, requester: Option<Holder>, approvers: u8) -> Approval {
        let permit_request = PermitRequest {
            subject: PermitSubject {
                principal: "agent:a".to_owned(),
                session_id: Some(self.session()),
                device_id: device("b1/psu"),
                capability_id: CapabilityId::literal(CapabilityId::CONFIGURE),
                resource: None,
                input_digest: Digest::of_bytes(b"input"),
                stop_epoch: 0,
            },
            input: json!({}),
            summary: String::new(),
            hazards: Vec::new(),
            mode: Mode::Simulated,
            risk_class: self.b1.manifest.description.safety.risk_class,
            approvers,
            grant: None,
            requester,
        };
        let approval = Approval {
            approval_id: ApprovalId::generate(),
            permit_request,
            requested_at: self.now,
            expires_at: self.now.plus(Duration::from_secs(60)),
            approved_by: Vec::new(),
            denied: None,
        };
        let ask = ApprovalChange::Ask(Box::new(approval.clone()));
        assert_eq!(self.enact(Change::Approval(ask)), Outcome::Done);
        approval
    }

    fn approve(&mut self, approval: &Approval, by: &str) -> Outcome {
        self.approve_as(approval, by, Some(Holder::named(by)), None)
    }

    pub(super) fn approve_as(
        &mut self,
        approval: &Approval,
        by: &str,
        holder: Option<Holder>,
        signed_in_at: Option<Timestamp>,
    ) -> Outcome {
        let signoff = Signoff {
            holder,
            signed_in_at,
            by: by.to_owned(),
            at: self.now,
            receipt_id: ReceiptId::generate(),
        };
        let id = approval.approval_id.clone();
        self.enact(Change::Approval(ApprovalChange::Approve(id, signoff)))
    }

    fn collect(&mut self, approval: &Approval) -> bool {
        let id = PermitId::generate();
        let consent = |signoff: &Signoff| ApprovalEntry {
            permit_id: id.clone(),
            principal: signoff.by.clone(),
            method: ConsentMethod::HumanClick,
            approved_at: signoff.at,
            evidence_ref: None,
        };
        let held = self.machine.state.approvals.get(&approval.approval_id);
        let assents = held.into_iter().flat_map(|it| &it.approved_by);
        let permit = Permit {
            approvals: assents.map(consent).collect(),
            counts_as: Default::default(),
            id,
            serial: 0,
            subject: approval.permit_request.subject.clone(),
            expires_at: self.now.plus(Duration::from_secs(60)),
        };
        let issue = ApprovalChange::Issue(Some(approval.approval_id.clone()), Box::new(permit));
        self.enact(Change::Approval(issue)) == Outcome::Done
    }
}

#[test]
fn dual_control_takes_two_others_and_gives_one_permit() {
    let mut lab = Lab::new();
    let approval = lab.ask(2);
    assert!(refusal(lab.approve(&approval, "agent:a")).has_reason("own_request"));
    assert_eq!(lab.approve(&approval, "operator:day"), Outcome::Done);
    let twice = refusal(lab.approve(&approval, "operator:day"));
    assert!(twice.has_reason("second_operator_required") && !lab.collect(&approval));
    assert_eq!(lab.approve(&approval, "operator:night"), Outcome::Done);
    assert_eq!(
        [lab.collect(&approval), lab.collect(&approval)],
        [true, false]
    );
}

#[test]
fn an_approval_ends_with_its_time_or_its_session() {
    let mut lab = Lab::new();
    let (closed, late) = (lab.ask(1), lab.ask(1));
    lab.approve(&closed, "operator:day");
    let session = closed.permit_request.subject.session_id.clone().unwrap();
    lab.run(Change::Session(SessionChange::Close(session)));
    assert!(!lab.collect(&closed));
    lab.now = late.expires_at;
    assert!(refusal(lab.approve(&late, "operator:day")).has_reason("approval_unknown"));
}

#[test]
fn a_lease_is_whole_or_nothing_and_its_successor_has_a_higher_epoch() {
    let mut lab = Lab::new();
    let (first, second) = (lab.session(), lab.session());
    let held = lab.acquire(&first, &["b1/psu"]).unwrap();
    let conflict = lab.acquire(&second, &["b1/pump", "b1/psu"]).err().unwrap();
    assert_eq!(conflict.code, Code::LeaseConflict);
    lab.acquire(&first, &["b1/pump"]).unwrap();

    lab.now = held.expires_at;
    let renewal = OrderChange::Renew(held.holder.lease.clone());
    assert!(refusal(lab.enact(Change::Orders(renewal))).has_reason("lease_ended"));
    let taken = lab.acquire(&second, &["b1/psu"]).unwrap();
    assert!(taken.holder.epoch > held.holder.epoch);
}

#[test]
fn a_forgotten_lease_is_listed_and_told_to_its_bench_until_it_expires() {
    let mut lab = Lab::new();
    let session = lab.session();
    let end = lab.acquire(&session, &["b1/psu"]).unwrap().expires_at;
    let state = &lab.machine.state;
    let held_at = |now| {
        let told = state.orders_for(&name("b1"), now).leases;
        (state.live_leases(now).count(), told.len())
    };
    assert_eq!(held_at(Timestamp::from_ms(end.as_ms() - 1)), (1, 1));
    assert_eq!(held_at(end), (0, 0));
}

#[test]
fn a_principals_last_token_takes_its_leases_with_it() {
    let mut lab = Lab::new();
    let token = lab.token("agent:a", PrincipalKind::Agent);
    let session = lab.session();
    lab.acquire(&session, &["b1/psu"]).unwrap();
    let before = lab.machine.state.orders_for(&name("b1"), lab.now);
    lab.revoke(token);
    let after = lab.machine.state.orders_for(&name("b1"), lab.now);
    assert!(before.leases.len() == 1 && after.leases.is_empty());
    assert!(after.version > before.version);
}

/// A member that is behind applies an entry with a later release than the others did.
#[test]
fn the_end_of_a_session_raises_the_version_of_orders_by_one_as_in_every_release() {
    let mut lab = Lab::new();
    let token = lab.token("agent:a", PrincipalKind::Agent);
    let session = lab.session();
    for path in ["b1/psu", "b1/pump"] {
        lab.acquire(&session, &[path]).unwrap();
    }
    let before = lab.machine.state.orders_for(&name("b1"), lab.now);
    lab.revoke(token);
    let after = lab.machine.state.orders_for(&name("b1"), lab.now);
    assert_eq!((after.version, after.ended.len()), (before.version + 1, 2));
}

#[test]
fn a_revoked_token_takes_the_sessions_that_it_opened_and_opens_no_more() {
    let mut lab = Lab::new();
    let [stolen, successor] = [(); 2].map(|()| lab.token("agent:a", PrincipalKind::Agent));
    for (token, path) in [(&stolen, "b1/psu"), (&successor, "b1/pump")] {
        let Outcome::Session(session) = lab.session_with(token) else {
            panic!("no session");
        };
        lab.acquire(&session.id, &[path]).unwrap();
    }
    lab.revoke(stolen.clone());
    let orders = lab.machine.state.orders_for(&name("b1"), lab.now);
    assert_eq!(
        Vec::from_iter(orders.leases.into_keys()),
        [device("b1/pump")]
    );
    assert!(refusal(lab.session_with(&stolen)).has_reason("token_revoked"));
}

#[test]
fn a_flood_of_renewals_adds_one_receipt_a_second() {
    let mut lab = Lab::new();
    let session = lab.session();
    let id = lab.acquire(&session, &["b1/psu"]).unwrap().holder.lease;
    let before = lab.recorded().len();
    for _ in 0..21 {
        lab.now = lab.now.plus(Duration::from_millis(100));
        lab.enact(Change::Orders(OrderChange::Renew(id.clone())));
    }
    assert_eq!(lab.recorded().len() - before, 3);
    let remaining = lab.machine.state.leases[&id].expires_at.since(lab.now);
    assert_eq!(remaining, Duration::from_secs(60));
}

#[test]
fn a_stop_voids_the_approvals_that_were_asked_for_before_it() {
    let mut lab = Lab::new();
    let approval = lab.ask(1);
    for (epoch, pending) in [(0, 1), (1, 0)] {
        lab.ship(|receipt| {
            drop(
                receipt
                    .vendor
                    .other
                    .insert("stop_epoch".into(), epoch.into()),
            )
        });
        assert_eq!(lab.pending(), pending);
    }
    assert!(refusal(lab.approve(&approval, "operator:day")).has_reason("approval_unknown"));
    lab.ask(1);
    lab.stop(&stop_order());
    assert_eq!(lab.pending(), 0);
}

#[test]
fn a_denial_outlasts_its_session_and_a_stop() {
    let mut lab = Lab::new();
    let mut approval = lab.ask(1);
    let tag = OperatorNote {
        by: "operator:day".to_owned(),
        at: lab.now,
        reason: Default::default(),
    };
    let deny = ApprovalChange::Deny(approval.approval_id.clone(), tag);
    lab.enact(Change::Approval(deny));
    let subject = &mut approval.permit_request.subject;
    let first = subject.session_id.replace(lab.session()).unwrap();
    lab.run(Change::Session(SessionChange::Close(first)));
    lab.stop(&stop_order());
    subject.stop_epoch += 1;
    let held = lab
        .machine
        .state
        .approval_for(&approval.permit_request, lab.now);
    assert!(held.unwrap().denied.is_some());
}

#[test]
fn what_a_revoked_operator_approved_no_longer_counts() {
    let mut lab = Lab::new();
    let [day, _] =
        ["operator:day", "operator:night"].map(|id| lab.token(id, PrincipalKind::Operator));
    let (dual, single) = (lab.ask(2), lab.ask(1));
    lab.approve(&dual, "operator:day");
    lab.approve(&single, "operator:day");
    assert!(lab.collect(&single));
    lab.revoke(day);
    assert_eq!(lab.approve(&dual, "operator:night"), Outcome::Done);
    assert!(!lab.collect(&dual) && lab.machine.state.permits.is_empty());
}

#[test]
fn an_override_is_gone_once_its_command_has_acted() {
    let (mut lab, command_id) = (Lab::new(), CommandId::generate());
    lab.enact(Change::Access(AccessChange::Override(Override {
        principal: "agent:a".to_owned(),
        limit: Limit::Operations,
        device_id: device("b1/psu"),
        command_id,
        reason: Default::default(),
        issued_by: "operator:day".to_owned(),
        expires_at: lab.now.plus(Duration::from_secs(60)),
    })));
    for (status, left) in [(Status::Rejected, 1), (Status::Completed, 0)] {
        lab.ship(|receipt| (receipt.command_id, receipt.status) = (command_id, status));
        assert_eq!(lab.machine.state.access.overrides.len(), left);
    }
}

#[test]
fn an_entry_of_format_2_sets_nothing_that_its_release_did_not_keep() {
    for is_migrated in [false, true] {
        let mut lab = Lab::new();
        let token = lab.token("agent:a", PrincipalKind::Agent);
        let Outcome::Session(session) = lab.session_with(&token) else {
            panic!("no session");
        };
        lab.acquire(&session.id, &["b1/psu"]).unwrap();
        let grant = fabric_access::Grant::everywhere(&session.principal, &[]);
        for change in [
            AccessChange::AddGrant(grant.clone()),
            AccessChange::RemoveGrant(grant.id),
            AccessChange::RevokeToken(token),
        ] {
            let proposal = Proposal {
                is_migrated,
                ..Proposal::new(RequestId::generate(), Change::Access(change))
            };
            assert_eq!(lab.propose(proposal), Outcome::Done);
        }
        lab.restart();
        let state = &lab.machine.state;
        let session = state.sessions.get(&session.id).unwrap();
        assert!(session.closed_at.is_some());
        assert_eq!(session.abandoned.is_none(), is_migrated);
        assert_eq!(state.access.rights_version == 0, is_migrated);
        assert_eq!(state.benches["b1"].ended_leases.is_empty(), is_migrated);
    }
}

#[test]
fn a_time_that_is_set_back_revives_only_older_tokens_and_stretches_nothing() {
    let mut lab = Lab::new();
    let (right, minute) = (lab.now, Duration::from_secs(60));
    let hourly = |lab: &mut Lab| {
        let id = TokenId::generate();
        let token = Token {
            expires_at: Some(lab.now.plus(60 * minute)),
            ..Token::lasting(id.clone(), stop_order().principal, lab.now)
        };
        let create = AccessChange::CreateToken(token_hash(id.as_str()), token);
        lab.enact(Change::Access(create));
        id
    };
    let (older_token, ended) = (hourly(&mut lab), lab.session());
    let ended_lease = lab.acquire(&ended, &["b1/psu"]).unwrap().holder.lease;

    lab.now = right.plus(7 * 1440 * minute);
    let (wrong, live) = (lab.now, lab.session());
    let newer_token = hourly(&mut lab);
    let lease = lab.acquire(&live, &["b1/psu"]).unwrap();
    lab.enact(Change::Maintenance(Maintenance::SetTime(right)));
    // It was stamped before the correction had been applied.
    let late = Proposal::new(RequestId::generate(), Change::Note);
    lab.machine.apply(late, wrong);
    assert_eq!(lab.machine.state.time, right);
    lab.restart();

    let state = &lab.machine.state;
    assert_eq!(
        state.facility_time(),
        FacilityTime {
            era: 1,
            time: right
        }
    );
    for token in [older_token, newer_token] {
        let expires_at = state.access.token(&token).unwrap().expires_at;
        assert_eq!(expires_at, Some(right.plus(60 * minute)));
    }
    let remaining = |id| state.sessions.get(id)?.remaining(right).ok();
    assert_eq!(
        (remaining(&ended), remaining(&live)),
        (None, Some(10 * minute))
    );
    assert!(state.lease(&ended_lease, right).is_err());
    let moved = state.lease(&lease.holder.lease, right).unwrap();
    assert_eq!(moved.expires_at.since(right), lease.expires_at.since(wrong));
}
