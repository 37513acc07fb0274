//! Values that the tests of this crate and of the member's runtime share.

#![allow(clippy::unwrap_used, reason = "only tests use this module")]

use std::collections::BTreeMap;
use std::sync::Arc;

use ed25519_dalek::SigningKey;
use fabric_access::session::{Session, SessionChange};
use fabric_evidence::{Genesis, SealedBatch, Signature, key_id};
use fabric_schemas::chain::Head;
use fabric_schemas::manifest::{Manifest, Mode};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{
    CommandId, EndpointId, InstanceId, Name, ReceiptId, SessionId, StopId, Timestamp, json,
};
use serde_json::json;

use crate::state::{BenchDescription, Change, PublicKey};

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

    pub fn describe(&self) -> Change {
        let manifests = vec![Arc::new(self.manifest.clone())];
        let description =
            BenchDescription::new(self.bench.clone(), self.genesis.clone(), manifests);
        Change::Describe(Box::new(description))
    }
}
