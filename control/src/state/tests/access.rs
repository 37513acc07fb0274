//! Approvals, permits, leases and tokens, as the cluster decides them.

use fabric_schemas::access::token_hash;
use fabric_schemas::orders::Tenant;
use fabric_schemas::permit::{Petition, Subject};
use fabric_schemas::{CapabilityId, DeviceId, LeaseId, PermitId, ReceiptId, TokenId};

use super::*;

fn device(path: &str) -> DeviceId {
    format!("mhs://lab/{path}").parse().unwrap()
}

impl Lab {
    fn session(&mut self) -> SessionId {
        match self.run(Command::Session(open_session())) {
            Outcome::Session(session) => session.id.clone(),
            other => panic!("no session: {other:?}"),
        }
    }

    /// With a receipt, as a member would propose it.
    fn enact(&mut self, command: Command) -> Outcome {
        self.restart();
        let receipt = self.b1.clone().write(|_| ());
        self.propose(Proposal::recorded(command, &receipt))
    }

    fn acquire(&mut self, session: &SessionId, paths: &[&str]) -> Result<Lease, MhsError> {
        let id = LeaseId::generate();
        let lease = Lease {
            tenant: Tenant {
                lease: id.clone(),
                epoch: 0,
                principal: "agent:a".to_owned(),
                session_id: session.clone(),
            },
            device_ids: paths.iter().map(|path| device(path)).collect(),
            ttl_s: 60,
            expires_at: Timestamp::default(),
        };
        match self.enact(Command::Orders(OrderChange::Acquire(lease))) {
            Outcome::Refused(refusal) => Err(refusal),
            _ => Ok(self.machine.state.leases[&id].clone()),
        }
    }

    fn ask(&mut self, approvers: u8) -> Approval {
        let petition = Petition {
            subject: Subject {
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
        };
        let approval = Approval {
            approval_id: ApprovalId::generate(),
            petition,
            requested_at: self.now,
            expires_at: self.now.plus(Duration::from_secs(60)),
            approved_by: Vec::new(),
            denied: None,
        };
        let ask = ApprovalChange::Ask(Box::new(approval.clone()));
        assert_eq!(self.enact(Command::Approval(ask)), Outcome::Done);
        approval
    }

    fn approve(&mut self, approval: &Approval, by: &str) -> Outcome {
        let assent = Assent {
            by: by.to_owned(),
            at: self.now,
            receipt_id: ReceiptId::generate(),
        };
        let id = approval.approval_id.clone();
        self.enact(Command::Approval(ApprovalChange::Approve(id, assent)))
    }

    fn collect(&mut self, approval: &Approval) -> bool {
        let permit = Permit {
            id: PermitId::generate(),
            serial: 0,
            subject: approval.petition.subject.clone(),
            expires_at: self.now.plus(Duration::from_secs(60)),
            approvals: Vec::new(),
        };
        let issue = ApprovalChange::Issue(Some(approval.approval_id.clone()), Box::new(permit));
        self.enact(Command::Approval(issue)) == Outcome::Done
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
    let session = closed.petition.subject.session_id.clone().unwrap();
    lab.run(Command::Session(SessionChange::Close(session)));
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
    let renewal = OrderChange::Renew(held.tenant.lease.clone());
    assert!(refusal(lab.enact(Command::Orders(renewal))).has_reason("lease_ended"));
    let taken = lab.acquire(&second, &["b1/psu"]).unwrap();
    assert!(taken.tenant.epoch > held.tenant.epoch);
}

#[test]
fn a_principals_last_token_takes_its_leases_with_it() {
    let mut lab = Lab::new();
    let token = Token {
        token_id: TokenId::generate(),
        principal: Principal::new("agent:a", PrincipalKind::Agent),
        scopes: None,
        created_at: lab.now,
        expires_at: None,
        revoked_at: None,
    };
    lab.enact(Command::Access(AccessChange::CreateToken(
        token_hash("t"),
        token.clone(),
    )));
    let session = lab.session();
    lab.acquire(&session, &["b1/psu"]).unwrap();
    let before = lab.machine.state.orders_for(&name("b1"), lab.now);
    lab.enact(Command::Access(AccessChange::RevokeToken(token.token_id)));
    let after = lab.machine.state.orders_for(&name("b1"), lab.now);
    assert!(before.leases.len() == 1 && after.leases.is_empty());
    assert!(after.version > before.version);
}
