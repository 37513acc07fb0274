//! A small facility that writes evidence, and can be made to lie.

use std::collections::BTreeMap;

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::EncodePublicKey;
use fabric_schemas::manifest::Mode;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, ReceiptSubject, Status};
use fabric_schemas::{
    CapabilityId, CommandId, Digest, EndpointId, Name, SessionId, Timestamp, json,
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::*;

pub struct Record {
    ca: CertifiedIssuer<'static, KeyPair>,
    pub genesis: Genesis,
    pub chains: BTreeMap<Name, Genesis>,
    /// Receipts without their links.
    pub bodies: Vec<Value>,
}

pub fn key(name: &str) -> SigningKey {
    SigningKey::from_bytes(&Digest::of_bytes(name.as_bytes()).0)
}

fn issue(by: &CertifiedIssuer<'_, KeyPair>, name: &str, role: &str, key: &SigningKey) -> String {
    let mut params = CertificateParams::default();
    let subject = &mut params.distinguished_name;
    subject.push(DnType::CommonName, name);
    subject.push(DnType::OrganizationalUnitName, role);
    let der = key.verifying_key().to_public_key_der().unwrap();
    let public = rcgen::SubjectPublicKeyInfo::from_der(der.as_bytes()).unwrap();
    params.signed_by(&public, by).unwrap().pem()
}

impl Record {
    /// Nine receipts: one of the cluster's, one of b1's, one of b2's, three times over.
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let endpoint = EndpointId::literal("mhs://lab");
        let now = Timestamp::now();
        let chain = |bench| {
            let key_id = key_id(&key(bench).verifying_key());
            let genesis = Genesis::of_bench(endpoint.clone(), now, Name::literal(bench), key_id);
            (Name::literal(bench), genesis)
        };
        let mut record = Self {
            ca: CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
            chains: ["b1", "b2"].map(chain).into(),
            genesis: Genesis::of_facility(endpoint, now),
            bodies: Vec::new(),
        };
        for writer in [None, Some("b1"), Some("b2")].repeat(3) {
            record.bodies.push(record.receipt(writer));
        }
        record
    }

    pub fn ca_pem(&self) -> String {
        self.ca.pem()
    }

    /// By the root key itself, which ranks below every issuing key.
    pub fn certify(&self, name: &str, role: &str, key: &SigningKey) -> String {
        issue(&self.ca, name, role, key)
    }

    /// By an issuing key of this date.
    pub fn certify_under(&self, date: Timestamp, name: &str, role: &str) -> String {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.serial_number = Some([date.as_ms().to_be_bytes(), [1; 8]].concat().into());
        let issuer = CertifiedIssuer::signed_by(params, KeyPair::generate().unwrap(), &self.ca);
        let issuer = issuer.unwrap();
        issue(&issuer, name, role, &key(name)) + &issuer.pem()
    }

    pub fn receipt(&self, bench: Option<&'static str>) -> Value {
        let endpoint = &self.genesis.endpoint_id;
        let bench = bench.map(Name::literal);
        let act = ReceiptSubject {
            endpoint_id: endpoint.clone(),
            device_id: match &bench {
                Some(bench) => endpoint.device(bench, &Name::literal("psu")),
                None => endpoint.control_device(),
            },
            mode: Mode::Simulated,
            principal: Principal::new("agent:a", PrincipalKind::Agent),
            session_id: SessionId::generate(),
            labels: Default::default(),
            command_id: CommandId::generate(),
            capability_id: CapabilityId::literal(CapabilityId::CONFIGURE),
            resource: None,
            input: json!({"voltage": 1.5, "large": 1e18, "label": "} \\\" µ {"}),
        };
        let mut receipt =
            Receipt::begin(fabric_schemas::ReceiptId::generate(), act, Timestamp::now());
        receipt.status = Status::Completed;
        receipt.ended_at = Some(receipt.accepted_at);
        receipt.output = Some(json!({}));
        receipt.vendor.fabric.chain = bench.as_ref().map(|bench| self.chains[bench].digest());
        receipt.vendor.fabric.bench = bench;
        json::to_value(&receipt)
    }

    /// The same record as `bench` keeps it: its own receipts, in its own chain.
    pub fn kept_by(mut self, bench: &str) -> Self {
        self.genesis = self.chains[bench].clone();
        self.bodies
            .retain(|body| body["x-vendor"]["fabric"]["bench"] == bench);
        self
    }

    /// Pages of `size` receipts, in which every digest is right and every bench has sealed.
    pub fn pages(&self, size: usize) -> Vec<Bundle> {
        let mut head = self.genesis.head();
        let mut bench_heads: BTreeMap<&Name, Digest> = BTreeMap::new();
        let mut pages = Vec::new();
        for bodies in self.bodies.chunks(size) {
            let (start, before) = (head, bench_heads.clone());
            let mut receipts = Vec::new();
            for body in bodies {
                let text = json::canonical(body);
                receipts.push(head.append(&text).attach(&text).unwrap());
                let bench = body["x-vendor"]["fabric"]["bench"].as_str();
                if let Some((bench, chain)) = bench.and_then(|b| self.chains.get_key_value(b)) {
                    let bench_head = bench_heads.entry(bench).or_insert(chain.digest());
                    *bench_head = bench_head.chained(&text);
                }
            }
            let moved = (bench_heads.iter()).filter(|(bench, end)| before.get(*bench) != Some(end));
            let notes = PageNotes {
                more: head.seq < self.bodies.len() as u64,
                seals: moved
                    .map(|(bench, end)| self.seal(bench, before.get(bench).copied(), *end))
                    .collect(),
                ..PageNotes::default()
            };
            let now = Timestamp::now();
            let page = Bundle::page(&self.genesis, start, receipts, head.digest, notes, now);
            pages.push(page);
        }
        pages
    }

    pub fn page(&self) -> Bundle {
        self.pages(usize::MAX).remove(0)
    }

    fn seal(&self, bench: &Name, start: Option<Digest>, head_digest: Digest) -> Seal {
        let (chain, key) = (self.chains[bench].digest(), key(bench.as_str()));
        Seal {
            bench: bench.clone(),
            chain,
            start_digest: start.unwrap_or(chain),
            head_digest,
            signature: Signature::sign(&key, &head_digest),
            certificate: self.certify(bench.as_str(), BENCH_ROLE, &key),
        }
    }

    pub fn sign(&self, page: &mut Bundle, name: &str, role: &str) {
        page.sign(&key(name), &self.certify(name, role, &key(name)), true);
    }

    /// Pages as the member c1 serves them.
    pub fn signed_pages(&self, size: usize) -> Vec<Bundle> {
        let mut pages = self.pages(size);
        (pages.iter_mut()).for_each(|page| self.sign(page, "c1", CONTROL_ROLE));
        pages
    }
}
