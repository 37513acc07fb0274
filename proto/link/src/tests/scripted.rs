//! A bench and a member that record what they hear.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use ed25519_dalek::{SigningKey, VerifyingKey};
use fabric_evidence::{Genesis, SealedBatch, Signature};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::pb::cluster::{PeerRequest, Reply, reply, request};
use fabric_proto::reply::{BenchReply, MemberReply};
use fabric_proto::{Appended, Hello, Question, Role, Tail, Welcome};
use fabric_schemas::chain::Head;
use fabric_schemas::owner::SessionState;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, Digest, MhsError, Name, SessionId, StopId, json};
use fabric_trust::{Authority, Identity, JoinRequest, Peer};
use parking_lot::Mutex;
use tokio::sync::{RwLock, watch};
use tokio::time::Instant;

use crate::*;

pub struct ScriptedBench {
    pub hello: Hello,
    /// While a test holds it, welcomes and calls that are not urgent wait.
    pub gate: RwLock<()>,
    pub welcomes: watch::Sender<Vec<Welcome>>,
    pub calls: watch::Sender<Vec<Timing>>,
    pub stops: Mutex<Vec<(StopId, Instant)>>,
    pub unrecorded: Mutex<Range<u64>>,
}

impl ScriptedBench {
    pub fn of(identity: &Identity) -> Self {
        let (facility, name) = (identity.endpoint_id(), identity.name().clone());
        Self {
            hello: Hello {
                custody: BTreeMap::new(),
                is_untold: false,
                version: fabric_proto::CLUSTER_VERSION,
                run: fabric_schemas::InstanceId::generate(),
                genesis: Genesis::of_bench(facility, identity.issued_at(), name, String::new()),
                manifests: Vec::new(),
                stops: Vec::new(),
            },
            gate: RwLock::default(),
            welcomes: watch::Sender::default(),
            calls: watch::Sender::default(),
            stops: Mutex::default(),
            unrecorded: Mutex::default(),
        }
    }
}

#[async_trait]
impl BenchService for ScriptedBench {
    fn hello(&self) -> Hello {
        self.hello.clone()
    }

    async fn welcome(&self, welcome: Welcome) {
        self.welcomes.send_modify(|all| all.push(welcome));
        drop(self.gate.read().await);
    }

    /// Echoes a call that may actuate. It knows no artifact, and its metrics are too large to send.
    async fn call(
        &self,
        call: BenchCall,
        _: Origin,
        timing: Timing,
    ) -> Result<BenchReply, MhsError> {
        self.calls.send_modify(|all| all.push(timing));
        if !call.is_urgent() {
            drop(self.gate.read().await);
        }
        match call {
            BenchCall::Artifact { .. } => Err(MhsError::new(Code::EvidenceUnknown, "none")),
            BenchCall::ListUnsettled => Ok(BenchReply::Receipts(Vec::new())),
            BenchCall::Metrics => Ok("x".repeat(MAX_MESSAGE_BYTES).into()),
            call => Ok(json::to_raw(&call).into()),
        }
    }

    async fn stop(&self, order: StopOrder) -> Vec<DeviceStop> {
        self.stops.lock().push((order.id, Instant::now()));
        Vec::new()
    }

    async fn head(&self) -> Head {
        self.hello.genesis.head()
    }

    fn unrecorded(&self) -> Range<u64> {
        self.unrecorded.lock().clone()
    }

    /// A batch of one receipt.
    async fn seal(&self, after: u64, key: &SigningKey) -> Result<SealedBatch, MhsError> {
        let digest = self.hello.genesis.digest();
        Ok(SealedBatch {
            chain: digest,
            after: Head { seq: after, digest },
            bodies: vec!["{}".to_owned()],
            signature: Signature::sign(key, &digest),
        })
    }
}

pub struct ScriptedMember {
    pub authority: Authority,
    pub clock: FacilityClock,
    /// Each valid secret, and the key that spent it.
    pub secrets: watch::Sender<HashMap<Digest, Option<VerifyingKey>>>,
    /// While a test holds it, joins and messages from members wait before they answer.
    pub gate: RwLock<()>,
    pub welcome: Mutex<Result<Welcome, MhsError>>,
    /// Fails every question of a bench.
    pub failure: Mutex<Option<MhsError>>,
    pub links: watch::Sender<Vec<BenchLink>>,
    /// Who asked or sent something.
    pub heard: watch::Sender<Vec<Name>>,
    /// The last `seq` of each tail.
    pub tails: Mutex<Vec<u64>>,
}

impl ScriptedMember {
    pub fn new(authority: Authority, clock: FacilityClock) -> Arc<Self> {
        Arc::new(Self {
            authority,
            clock,
            secrets: watch::Sender::default(),
            gate: RwLock::default(),
            welcome: Mutex::new(Ok(Welcome::default())),
            failure: Mutex::default(),
            links: watch::Sender::default(),
            heard: watch::Sender::default(),
            tails: Mutex::default(),
        })
    }

    fn hear(&self, from: &Peer) -> Result<(), MhsError> {
        self.heard.send_modify(|all| all.push(from.name.clone()));
        self.failure.lock().clone().map_or(Ok(()), Err)
    }
}

#[async_trait]
impl MemberService for ScriptedMember {
    fn record_seq(&self) -> u64 {
        0
    }

    async fn join(&self, request: JoinRequest) -> Result<fabric_proto::pb::Admission, MhsError> {
        let valid = self.secrets.send_if_modified(|secrets| {
            let spender = secrets.get_mut(&request.secret_digest);
            spender.is_some_and(|key| *key.get_or_insert(request.key) == request.key)
        });
        if !valid {
            return Err(MhsError::new(Code::Unauthenticated, "unknown or spent"));
        }
        drop(self.gate.read().await);
        let (role, name, now) = (request.role, &request.name, self.clock.read());
        let certificate = self.authority.issue(role, name, &request.key, now);
        Ok(fabric_trust::application::admit(&self.authority, certificate.unwrap()).unwrap())
    }

    async fn renew(&self, bench: &Name, key: &VerifyingKey) -> Result<String, MhsError> {
        Ok(self
            .authority
            .issue(Role::Bench, bench, key, self.clock.read())
            .unwrap())
    }

    fn lists(&self, bench: &Peer) -> bool {
        bench.name == "b1"
    }

    /// Seven receipts are archived, and there is nothing to inherit.
    async fn consult(&self, bench: &Peer, question: Question) -> Result<MemberReply, MhsError> {
        self.hear(bench)?;
        Ok(match question {
            Question::Alarms => MemberReply::Alarms(Vec::new()),
            Question::Archived => MemberReply::Archived(7),
            Question::Inherit(_) | Question::Recall(_) => MemberReply::Inherited(None),
            Question::HandOver(former) => former.genesis.head().into(),
            Question::Forked(_) | Question::Redescribe => MemberReply::Done(()),
        })
    }

    async fn hello(&self, link: BenchLink, _: Hello) -> Result<Welcome, MhsError> {
        self.links.send_modify(|all| all.push(link));
        self.welcome.lock().clone()
    }

    /// The digest names the bench that asked.
    async fn recorded(&self, bench: &Peer) -> Result<Head, MhsError> {
        self.hear(bench)?;
        let digest = Digest::of_bytes(bench.key.as_bytes());
        Ok(Head { seq: 0, digest })
    }

    async fn append(&self, bench: &Peer, batch: SealedBatch) -> Result<Appended, MhsError> {
        self.hear(bench)?;
        let mut head = batch.after;
        for body in &batch.bodies {
            head.append(body);
        }
        Ok(Appended::Recorded(head))
    }

    fn hold(&self, _: &Peer, tail: Tail) {
        self.tails.lock().push(tail.batch.end_seq());
    }

    async fn sessions(
        &self,
        bench: &Peer,
        ids: Vec<SessionId>,
    ) -> Result<BTreeMap<SessionId, SessionState>, MhsError> {
        self.hear(bench)?;
        Ok(ids
            .into_iter()
            .zip((1..).map(SessionState::RemainingMs))
            .collect())
    }

    /// Echoes the message.
    /// Answers a proposal with its length.
    async fn peer(&self, from: &Peer, message: PeerRequest) -> Result<Reply, MhsError> {
        self.hear(from)?;
        drop(self.gate.read().await);
        let length = match message.request.and_then(|request| request.kind) {
            Some(request::Kind::Propose(bytes)) => bytes.len() as u64,
            _ => 0,
        };
        let kind = Some(reply::Kind::RecordEnd(length));
        Ok(Reply { kind })
    }
}
