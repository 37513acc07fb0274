//! Values that the tests of this crate and of the member's runtime share.

#![allow(clippy::unwrap_used, reason = "only tests use this module")]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ed25519_dalek::SigningKey;
use fabric_access::session::{Session, SessionChange};
use fabric_evidence::{Genesis, SealedBatch, Signature, key_id};
use fabric_proto::{CLUSTER_VERSION, Hello, Role};
use fabric_schemas::chain::Head;
use fabric_schemas::manifest::{Manifest, Mode};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{
    CommandId, Digest, EndpointId, InstanceId, MhsError, Name, ReceiptId, SessionId, StopId,
    Timestamp, json,
};
use serde_json::json;

use crate::Context;
use crate::state::{
    Admission, BenchDescription, Change, Foundation, Invitation, Outcome, Proposal, PublicKey,
    RequestId, Run, State, StateMachine,
};

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn signing_key(seed: u8) -> SigningKey {
    SigningKey::from_bytes(&[seed; 32])
}

pub fn key(seed: u8) -> PublicKey {
    PublicKey::from(&signing_key(seed).verifying_key())
}

pub fn endpoint() -> EndpointId {
    EndpointId::of(&name("lab"))
}

pub fn stop_order() -> StopOrder {
    StopOrder {
        id: StopId::generate(),
        command_id: CommandId::generate(),
        principal: Principal::new("agent:a", PrincipalKind::Agent),
        session_id: SessionId::transient(),
        labels: Default::default(),
        reason: "smoke".to_owned(),
        ordered_at: Timestamp::now(),
        only: None,
    }
}

pub fn open_session() -> SessionChange {
    SessionChange::Open(Box::new(Session {
        id: SessionId::generate(),
        principal: Principal::new("agent:a", PrincipalKind::Agent),
        opened_with: Default::default(),
        responsible: None,
        labels: Default::default(),
        mode: Mode::Simulated,
        ttl_s: 600,
        expires_at: Timestamp::default(),
        simulated: Vec::new(),
        closed_at: None,
        abandoned: None,
        client: None,
        devices: BTreeMap::new(),
        subscriptions: BTreeMap::new(),
        unanswered: Default::default(),
    }))
}

/// A bench's side of its chain, with one device, `psu`.
#[derive(Clone)]
pub struct Journal {
    pub bench: Name,
    pub key: SigningKey,
    pub genesis: Genesis,
    pub manifest: Manifest,
    pub bodies: Vec<String>,
}

impl Journal {
    pub fn new(bench: Name, key: SigningKey) -> Self {
        let id = key_id(&key.verifying_key());
        let safety = json!({
            "risk_class": "R0",
            "estop": {"kind": "software", "latching": true},
            "safe_state": {"description": "off", "achieved_by": []},
        });
        let manifest = json!({
            "mhs_version": "1.0", "display_name": "Supply", "mode": "simulated",
            "device_id": endpoint().device(&bench, &name("psu")),
            "instance_id": InstanceId::generate(),
            "resources": [{"resource_id": "main", "kind": "device.settings", "state_schema": {}}],
            "capabilities": [{"capability_id": "cap.device.configure.v1", "resource": "main"}],
            "safety": safety,
        });
        Self {
            genesis: Genesis::of_bench(endpoint(), Timestamp::now(), bench.clone(), id),
            manifest: serde_json::from_value(manifest).unwrap(),
            bench,
            key,
            bodies: Vec::new(),
        }
    }

    pub fn write(&mut self, edit: impl FnOnce(&mut Receipt)) -> Receipt {
        let act = stop_order().act(endpoint(), self.manifest.device_id.clone(), Mode::Simulated);
        let mut receipt = Receipt::begin(ReceiptId::generate(), act, Timestamp::now());
        receipt.status = Status::Completed;
        receipt.vendor.fabric.bench = Some(self.bench.clone());
        receipt.vendor.fabric.chain = Some(self.genesis.digest());
        edit(&mut receipt);
        self.bodies.push(json::canonical(&receipt));
        receipt
    }

    pub fn grow(&mut self, count: usize) {
        (0..count).for_each(|_| drop(self.write(|_| ())));
    }

    /// The same chain up to `seq`, and another from there to the same length.
    pub fn forked_after(&self, seq: usize) -> Self {
        let mut fork = self.clone();
        fork.bodies.truncate(seq);
        fork.grow(self.bodies.len() - seq);
        fork
    }

    pub fn head(&self, seq: usize) -> Head {
        let mut head = self.genesis.head();
        self.bodies[..seq]
            .iter()
            .for_each(|body| _ = head.append(body));
        head
    }

    pub fn batch(&self, after: usize, end: usize) -> SealedBatch {
        SealedBatch {
            chain: self.genesis.digest(),
            after: self.head(after),
            bodies: self.bodies[after..end].to_vec(),
            signature: Signature::sign(&self.key, &self.head(end).digest),
        }
    }

    pub fn hello(&self) -> Hello {
        Hello {
            version: CLUSTER_VERSION,
            genesis: self.genesis.clone(),
            manifests: vec![self.manifest.clone()],
            stops: Vec::new(),
            custody: BTreeMap::new(),
            run: self.manifest.instance_id,
            is_untold: false,
        }
    }

    pub fn describe(&self) -> Change {
        let manifests = vec![Arc::new(self.manifest.clone())];
        let description =
            BenchDescription::new(self.bench.clone(), self.genesis.clone(), manifests);
        Change::Describe(Box::new(description))
    }
}

/// A facility on virtual time, whose log commits each proposal at once.
pub struct Facility {
    machine: StateMachine,
    began: Instant,
    elapsed: Duration,
    /// The record.
    pub runs: Vec<Run>,
}

impl Facility {
    /// With the member `c1`.
    pub fn founded() -> Self {
        let mut facility = Self {
            machine: StateMachine::default(),
            began: Instant::now(),
            elapsed: Duration::ZERO,
            runs: Vec::new(),
        };
        facility.apply(Change::Found(Box::new(Foundation {
            genesis: Genesis::of_facility(endpoint(), facility.wall()),
            member: name("c1"),
            key: key(1),
            access: Default::default(),
        })));
        facility
    }

    /// Admits a bench with the key of this seed, and registers its device.
    pub fn add_bench(&mut self, bench: &str, seed: u8) -> Journal {
        let token_hash = Digest::of_json(&(bench, seed));
        let invitation = Invitation {
            role: Role::Bench,
            name: name(bench),
            expires_at: self.wall().plus(Duration::from_secs(60)),
            used_by: None,
        };
        self.apply(Change::Invite(token_hash, invitation));
        self.apply(Change::Admit(Admission {
            token_hash,
            role: Role::Bench,
            name: name(bench),
            key: key(seed),
            certificate_pem: String::new(),
            version: 1,
        }));
        let journal = Journal::new(name(bench), signing_key(seed));
        self.apply(journal.describe());
        journal
    }

    pub fn state(&self) -> &State {
        &self.machine.state
    }

    pub fn now(&self) -> Instant {
        self.began + self.elapsed
    }

    pub fn wall(&self) -> Timestamp {
        Timestamp::from_ms(1000).plus(self.elapsed)
    }

    pub fn advance_to(&mut self, at: Instant) {
        self.elapsed = self.elapsed.max(at - self.began);
    }

    pub fn context(&self) -> Context<'_> {
        Context {
            state: self.state(),
            now: self.now(),
            wall: self.wall(),
            leader_time: self.wall(),
            has_authority: true,
        }
    }

    pub fn propose(&mut self, proposal: Proposal) -> Result<Outcome, MhsError> {
        let applied = self.machine.apply(proposal, self.wall());
        self.runs.extend(applied.effects.runs);
        match applied.outcome {
            Outcome::Refused(refusal) => Err(refusal),
            outcome => Ok(outcome),
        }
    }

    /// For a change that must be accepted.
    pub fn apply(&mut self, change: Change) -> Outcome {
        let proposal = Proposal::new(RequestId::generate(), change);
        self.propose(proposal).unwrap()
    }
}
