//! Real members in this process, linked over TLS on loopback, and a bench that only keeps a chain.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ed25519_dalek::SigningKey;
use fabric_access::Grant;
use fabric_config::{ApiConfig, ControlConfig};
use fabric_control_core::fixtures::{Journal, name};
use fabric_evidence::{Bundle, ExportQuery, SealedBatch, Verified, Verifier};
use fabric_facade::client::Client;
use fabric_facade::methods::MethodId;
use fabric_facade::{AdminRequest, Endpoint};
use fabric_link::{BenchService, Discovery, FacilityClock, LinkError, Mdns, Timing, Uplink};
use fabric_proto::bench::{ARTIFACT_CHUNK_BYTES, ArtifactChunk, BenchCall, Origin, Revocations};
use fabric_proto::reply::{BenchReply, RightsVersion};
use fabric_proto::{Hello, Welcome};
use fabric_schemas::chain::Head;
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{DeviceStop, Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{MhsError, RawJson, json, published};
use fabric_server::ServeOptions;
use fabric_trust::{Identity, JoinToken};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::member::Member;
use crate::start::start;
use crate::store::StoreError;
use crate::{ControlError, Founded, Founding, init};

const PATIENCE: Duration = Duration::from_secs(120);

pub fn deadline() -> Instant {
    Instant::now() + PATIENCE
}

pub fn origin() -> Origin {
    Origin::unasked(Instant::now())
}

pub async fn eventually<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let polling = async {
        loop {
            if let Some(found) = probe().await {
                return found;
            }
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENCE, polling)
        .await
        .expect("the condition never held")
}

/// On a loaded machine any call may meet an election, and say that it can be repeated.
pub async fn patiently<T>(
    mut call: impl AsyncFnMut() -> Result<T, MhsError>,
) -> Result<T, MhsError> {
    eventually(async || {
        Some(call().await).filter(|answer| !matches!(answer, Err(e) if e.retryable))
    })
    .await
}

pub struct Facility {
    root: TempDir,
    pub founded: Founded,
    pub members: BTreeMap<&'static str, Arc<Member>>,
    urls: BTreeMap<&'static str, String>,
    shutdown: CancellationToken,
    _ends_with_the_test: DropGuard,
}

impl Facility {
    /// The first name founds it; the others join, and all of them vote on return.
    pub async fn of(names: &[&'static str]) -> Self {
        let root = TempDir::new().unwrap();
        let operator = Principal::new("operator:o", PrincipalKind::Operator);
        let grants = vec![Grant::everywhere(&operator, &Verb::ALL)];
        let founding = Founding {
            facility: name("lab"),
            member: name(names[0]),
            principals: vec![(operator, grants)],
        };
        let shutdown = CancellationToken::new();
        let mut facility = Self {
            founded: init(&root.path().join(names[0]), founding).unwrap(),
            root,
            members: BTreeMap::new(),
            urls: BTreeMap::new(),
            _ends_with_the_test: shutdown.clone().drop_guard(),
            shutdown,
        };
        facility.start(names[0], None).await.unwrap();
        for name in &names[1..] {
            facility.add_member(name).await;
        }
        facility
    }

    pub fn root_key(&self) -> fabric_trust::RootKey {
        fabric_trust::RootKey::from_text(&self.founded.root_key).unwrap()
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn any(&self) -> &Arc<Member> {
        self.members.values().next().unwrap()
    }

    /// The operator, calling one member over HTTP.
    pub fn client(&self, member: &str) -> Client {
        Client::new([&self.urls[member]], Some(&self.founded.tokens[0].1), None).unwrap()
    }

    fn discovery(&self) -> Discovery {
        let members = self.members.values();
        Discovery {
            mdns: Mdns::Off,
            seeds: members
                .map(|member| member.cluster.peers.addresses().remove(0))
                .collect(),
        }
    }

    /// Each start is on new ports.
    pub async fn start(
        &mut self,
        name: &'static str,
        token: Option<JoinToken>,
    ) -> Result<(), ControlError> {
        let any_port = "127.0.0.1:0".parse().unwrap();
        let config = ControlConfig {
            data_dir: self.folder(name),
            api: ApiConfig {
                listen: any_port,
                tls: None,
                allowed_hosts: Vec::new(),
                allowed_origins: Vec::new(),
            },
            link_listen: any_port,
            advertise: None,
            sign_in: None,
            history: fabric_config::HistoryLimits::OF_MEMBER,
            discovery: self.discovery(),
        };
        let ends = self.shutdown.child_token();
        // A stopped member's last connections may hold its files a moment longer.
        let started = eventually(async || match start(&config, token.clone(), &ends).await {
            Err(ControlError::Store {
                cause: StoreError::InUse,
                ..
            }) => None,
            started => Some(started),
        });
        let (member, api) = started.await?;
        self.urls
            .insert(name, format!("http://{}", api.local_addr().unwrap()));
        let (endpoint, options) = (member.api.clone(), ServeOptions::default());
        let serving = fabric_server::serve(endpoint, api, options, ends.clone());
        member
            .tasks
            .spawn_to_end(async move { serving.await.unwrap() });
        self.members.insert(name, Arc::new(member));
        Ok(())
    }

    pub async fn stop(&mut self, name: &str) {
        self.members.remove(name).unwrap().finish().await;
    }

    pub async fn add_member(&mut self, name: &'static str) {
        let token = self.join_token("control", name).await;
        self.start(name, Some(token)).await.unwrap();
        let cluster = &self.members[name].cluster;
        let votes = cluster.until(deadline(), |view| {
            view.state.roster.noted_voters.contains(&cluster.id)
        });
        assert!(votes.await);
    }

    pub async fn leader(&self) -> &'static str {
        eventually(async || {
            let leader = self.any().cluster.leader()?;
            self.members.keys().copied().find(|name| leader == *name)
        })
        .await
    }

    pub async fn administer(&self, method: &str, params: Value) -> Result<Value, MhsError> {
        let (member, params) = (self.any(), params.as_object().unwrap());
        let answer = patiently(async || {
            let caller = member.api.authenticate(&self.founded.tokens[0].1).await?;
            let request = AdminRequest {
                method: MethodId::from_name(method).unwrap(),
                transports: &[],
                caller: &caller,
                session: None,
                params,
                deadline: tokio::time::Instant::now(),
            };
            member.api.administer(request).await
        });
        Ok(serde_json::from_str(answer.await?.get()).unwrap())
    }

    pub async fn join_token(&self, role: &str, name: &str) -> JoinToken {
        let params = json!({"role": role, "name": name});
        let created = self.administer("x-fabric.join_tokens.create", params).await;
        created.unwrap()["token"].as_str().unwrap().parse().unwrap()
    }

    pub async fn join(&self, folder: &str, token: &JoinToken) -> Result<Identity, LinkError> {
        let folder = self.folder(folder);
        std::fs::create_dir_all(&folder).unwrap();
        fabric_link::join(&folder, token, &self.discovery(), &self.shutdown).await
    }

    pub async fn add_bench(&self, name: &str) -> Arc<Bench> {
        let token = self.join_token("bench", name).await;
        let identity = self.join(name, &token).await.unwrap();
        let journal = Journal::new(identity.name().clone(), identity.signing_key().clone());
        Arc::new(Bench {
            identity,
            journal: Mutex::new(journal),
            stops: Mutex::default(),
            commands: Mutex::default(),
            unrecorded: Mutex::default(),
            questions_about_cuts: Mutex::default(),
            revoked: Mutex::default(),
            artifact: Mutex::default(),
            pause: tokio::sync::Mutex::default(),
        })
    }

    /// Links the bench to every running member, until the guard is dropped.
    pub async fn link(&self, bench: &Arc<Bench>) -> (Uplink, DropGuard) {
        let (identity, cut) = (bench.identity.clone(), self.shutdown.child_token());
        let clock = FacilityClock::new(identity.issued());
        let uplink = Uplink::start(
            identity,
            clock,
            self.discovery(),
            bench.clone(),
            cut.clone(),
        );
        let uplink = uplink.unwrap();
        eventually(async || (uplink.members().borrow().len() == self.members.len()).then_some(()))
            .await;
        (uplink, cut.drop_guard())
    }

    /// Every page from one member, each held to the published schema and to the verifier.
    pub async fn export(&self, member: &str, mut query: ExportQuery) -> (Vec<Bundle>, Verified) {
        let mut verifier = Verifier::new(&self.founded.ca_pem).unwrap();
        let mut pages = Vec::<Bundle>::new();
        while pages.last().is_none_or(|page| page.fabric.more) {
            let page = patiently(async || self.members[member].api.export(query.clone()).await);
            let page = page.await.unwrap();
            published::validate("evidence-bundle", &json::to_value(&page)).unwrap();
            verifier.page(&page).unwrap();
            query.since_receipt = page.receipts.last().map(|last| receipt(last).receipt_id);
            pages.push(page);
        }
        (pages, verifier.finish().unwrap())
    }

    pub async fn history(&self, member: &str) -> Vec<Receipt> {
        let (pages, _) = self.export(member, whole_chain(1000)).await;
        pages
            .iter()
            .flat_map(|page| &page.receipts)
            .map(receipt)
            .collect()
    }
}

pub fn whole_chain(limit: usize) -> ExportQuery {
    ExportQuery {
        device_id: None,
        since_receipt: None,
        limit,
        sign: true,
    }
}

pub fn receipt(raw: &RawJson) -> Receipt {
    published::validate("receipt", &serde_json::from_str(raw.get()).unwrap()).unwrap();
    serde_json::from_str(raw.get()).unwrap()
}

pub struct Bench {
    identity: Identity,
    pub journal: Mutex<Journal>,
    pub stops: Mutex<Vec<StopOrder>>,
    pub commands: Mutex<usize>,
    /// The receipts that go ahead of its answers.
    pub unrecorded: Mutex<Range<u64>>,
    pub questions_about_cuts: Mutex<usize>,
    pub revoked: Mutex<Revocations>,
    /// The one artifact that it serves.
    pub artifact: Mutex<Vec<u8>>,
    /// While a test holds it, the bench hears stops and does not answer them.
    pub pause: tokio::sync::Mutex<()>,
}

#[async_trait]
impl BenchService for Bench {
    fn hello(&self) -> Hello {
        Hello {
            stops: self.stops.lock().clone(),
            ..self.journal.lock().hello()
        }
    }

    async fn welcome(&self, welcome: Welcome) {
        self.stops.lock().extend(welcome.stops);
    }

    /// In place of a receipt, it gives the number of stops that it has heard.
    async fn call(&self, call: BenchCall, _: Origin, _: Timing) -> Result<BenchReply, MhsError> {
        if let BenchCall::Compare(lineage) = call {
            return Ok(BenchReply::Continues(
                lineage.chain == self.journal.lock().genesis.digest(),
            ));
        }
        if let BenchCall::Artifact { offset, .. } = call {
            let artifact = self.artifact.lock();
            let chunk = artifact[offset as usize..]
                .chunks(ARTIFACT_CHUNK_BYTES)
                .next();
            return Ok(BenchReply::Artifact(ArtifactChunk {
                media_type: "image/png".to_owned(),
                size_bytes: artifact.len() as u64,
                data: chunk.unwrap().to_vec().into(),
            }));
        }
        if let BenchCall::ListUnsettled = call {
            return Ok(BenchReply::Receipts(Vec::new()));
        }
        if let BenchCall::UntoldCuts(_) = call {
            *self.questions_about_cuts.lock() += 1;
            return Ok(BenchReply::Cuts(Vec::new()));
        }
        if let BenchCall::RightsVersion(version) = call {
            return Ok(RightsVersion { version }.into());
        }
        if let BenchCall::Revoke(tokens) = &call {
            self.revoked.lock().extend(tokens.clone());
        }
        *self.commands.lock() += usize::from(matches!(call, BenchCall::Command(_)));
        Ok(match call.gives_receipt() {
            true => json::to_raw(&self.stops.lock().len()).into(),
            false => BenchReply::Done(()),
        })
    }

    async fn stop(&self, order: StopOrder) -> Vec<DeviceStop> {
        let device_id = self.journal.lock().manifest.device_id.clone();
        self.stops.lock().push(order);
        drop(self.pause.lock().await);
        vec![DeviceStop {
            device_id,
            status: Status::Completed,
            receipt_id: Some(fabric_schemas::ReceiptId::generate()),
            safe_state_achieved: true,
            error: None,
        }]
    }

    async fn head(&self) -> Head {
        let journal = self.journal.lock();
        journal.head(journal.bodies.len())
    }

    fn unrecorded(&self) -> Range<u64> {
        self.unrecorded.lock().clone()
    }

    async fn seal(&self, after: u64, _: &SigningKey) -> Result<SealedBatch, MhsError> {
        let journal = self.journal.lock();
        Ok(journal.batch(after as usize, journal.bodies.len()))
    }
}
