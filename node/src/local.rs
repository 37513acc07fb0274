//! The bench's own endpoint (P9): one operator's token, sessions of its own, no cluster.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_access::permit::{IssuedPermit, Permit, PermitRequest};
use fabric_access::quota::AuditEvent;
use fabric_access::session::{Session, SessionChange, Sessions};
use fabric_access::{Caller, Grant};
use fabric_evidence::{Bundle, ExportQuery, MAX_PAGE_BYTES, PageNotes, Seal, Signature};
use fabric_facade::methods::{
    BenchStatus, ClusterStatus, MethodId, ReloadBench, ReloadedBench, TakeCheckpoint,
    TakenCheckpoint, method_not_found,
};
use fabric_facade::{AdminRequest, Directory, Endpoint, Handler, Role, match_method};
use fabric_node_core::{Arrival, GRACE, Route};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::reply::BenchReply;
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::chain::Head;
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::secrets::token_hash;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, Digest, EndpointId, MhsError, Name, RawJson, SessionId, Timestamp};
use fabric_trust::Identity;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::bench::Bench;
use crate::journal::{Chained, JournalError, View};
use crate::reload::Reloader;

pub struct LocalEndpoint {
    bench: Arc<Bench>,
    identity: Identity,
    token: Digest,
    /// Absent from a bench that was not started from a file.
    pub reloader: Option<Arc<Reloader>>,
    operator: Principal,
    sessions: Mutex<Sessions>,
    /// Sessions expire on a clock that starts here and only counts, whatever the host's does.
    started: (Timestamp, Instant),
}

impl LocalEndpoint {
    pub fn new(bench: Arc<Bench>, identity: Identity, token: &str) -> Self {
        let id = format!("operator:bench/{}", identity.name());
        Self {
            token: token_hash(token),
            operator: Principal::new(id, PrincipalKind::Operator),
            reloader: None,
            sessions: Mutex::default(),
            started: (bench.context.now(), Instant::now()),
            identity,
            bench,
        }
    }
}

#[async_trait]
impl Endpoint for LocalEndpoint {
    fn endpoint_id(&self) -> &EndpointId {
        &self.bench.context.endpoint_id
    }

    fn role(&self) -> Role {
        Role::Bench(self.identity.name().clone())
    }

    fn ca_pem(&self) -> &str {
        self.identity.ca_pem()
    }

    fn now(&self) -> Timestamp {
        self.started.0.plus(self.started.1.elapsed())
    }

    fn authority(&self) -> Result<(), MhsError> {
        Ok(())
    }

    fn readiness(&self) -> Result<(), MhsError> {
        self.bench.context.readiness()
    }

    fn devices(&self) -> Arc<Directory> {
        self.bench.directory()
    }

    async fn authenticate(&self, token: &str) -> Result<Caller, MhsError> {
        if token_hash(token) == self.token {
            let grant = Grant::everywhere(&self.operator, &Verb::ALL);
            return Ok(Caller::new(self.operator.clone(), [&grant], self.devices()));
        }
        let message = "a bench's own endpoint takes only the token in its data folder";
        Err(MhsError::new(Code::Unauthenticated, message))
    }

    async fn session(&self, id: &SessionId) -> Result<Option<Arc<Session>>, MhsError> {
        Ok(self.sessions.lock().get(id).cloned())
    }

    async fn change_session(&self, change: SessionChange) -> Result<Arc<Session>, MhsError> {
        Ok(self.sessions.lock().apply(change, self.now())?.session)
    }

    async fn ask(
        &self,
        _: &Name,
        call: BenchCall,
        origin: Origin,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        let arrival = Arrival {
            route: Route::Local,
            at_facility: origin.arrived,
            sent: Instant::now().into(),
            deadline: deadline.into(),
        };
        let code = match call.may_actuate() {
            true => Code::OutcomeUnknown,
            false => Code::OutcomeTimeout,
        };
        let answer = timeout_at(deadline + 2 * GRACE, self.bench.call(call, arrival)).await;
        answer.map_err(|_| MhsError::new(code, "the bench did not answer in time"))?
    }

    async fn stop_all(&self, order: StopOrder, deadline: Instant) -> Result<RawJson, MhsError> {
        self.bench.stop_alone(order, deadline.into()).await
    }

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError> {
        let (context, sign) = (&self.bench.context, query.sign);
        let is_first = query.since_receipt.is_none();
        let durable = *context.journal.head().borrow();
        let page = context
            .journal
            .read(move |view| page(view, &query, durable));
        let (start, receipts, head) = page.await?.ok_or_else(|| {
            MhsError::new(
                Code::EvidenceUnknown,
                "`since_receipt` is not in this bench's chain",
            )
        })?;
        let (key, certificate) = (self.identity.signing_key(), self.identity.certificate_pem());
        let seal = (!receipts.is_empty()).then(|| Seal {
            bench: context.name.clone(),
            chain: context.journal.chain(),
            start_digest: start.digest,
            head_digest: head.digest,
            signature: Signature::sign(key, &head.digest),
            certificate: certificate.clone(),
        });
        let notes = PageNotes {
            more: head.seq < durable.seq,
            seals: seal.into_iter().collect(),
            ..PageNotes::default()
        };
        let genesis = context.journal.genesis();
        let mut bundle = Bundle::page(genesis, start, receipts, head.digest, notes, context.now());
        if is_first {
            bundle.follow_archive();
        }
        bundle.sign(key, &certificate, sign);
        Ok(bundle)
    }

    /// What needs a permit fails closed.
    async fn request_permit(
        &self,
        _: &Caller,
        _: PermitRequest,
        _: Duration,
    ) -> Result<IssuedPermit, MhsError> {
        let message = "a bench's own endpoint issues no permits";
        Err(MhsError::new(Code::PermitInvalid, message)
            .reason("no_cluster")
            .remedy("Ask through a control member."))
    }

    fn permits(&self, _: &Principal) -> Vec<Permit> {
        Vec::new()
    }

    /// Its one principal is an operator at the host itself, so the host's log is told.
    fn note(&self, by: &Principal, event: AuditEvent) {
        tracing::info!(by = by.id, ?event, "at the bench's own endpoint");
    }

    /// A bench alone knows no leader and no members: only whether it is linked to any.
    async fn status(&self, _: &Caller) -> ClusterStatus {
        let context = &self.bench.context;
        let own = BenchStatus {
            name: context.name.clone(),
            online: true,
            linked: *context.is_linked.borrow(),
            devices: self.devices().keys().cloned().collect(),
            version: fabric_proto::CLUSTER_VERSION,
            read_only: Vec::new(),
            hidden_devices: None,
            fork: None,
        };
        ClusterStatus {
            benches: vec![own],
            ..ClusterStatus::default()
        }
    }

    fn alarms(&self) -> Vec<AlarmStatus> {
        self.bench.alarm_list()
    }

    async fn administer(&self, request: AdminRequest<'_>) -> Result<RawJson, MhsError> {
        let method = request.method;
        if method == MethodId::TakeCheckpoint {
            return request.serve::<TakeCheckpoint>(self).await;
        }
        match_method!(bench, method, M => request.serve::<M>(self), _ => {
            return Err(method_not_found(method.name()))
        })
        .await
    }
}

impl Handler<ReloadBench> for LocalEndpoint {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        _: ReloadBench,
    ) -> Result<ReloadedBench, MhsError> {
        match &self.reloader {
            Some(reloader) => reloader.reload().await,
            None => Err(method_not_found(request.method.name())),
        }
    }
}

/// A bench gives the checkpoint that it keeps, so that an auditor need not ask the cluster for it.
impl Handler<TakeCheckpoint> for LocalEndpoint {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        _: TakeCheckpoint,
    ) -> Result<TakenCheckpoint, MhsError> {
        Ok(TakenCheckpoint {
            checkpoint: self.bench.sign_checkpoint()?,
            pending: Vec::new(),
        })
    }
}

/// The head before the page, its receipts, and the head after it.
fn page(
    view: &View,
    query: &ExportQuery,
    durable: Head,
) -> Result<Option<(Head, Vec<RawJson>, Head)>, JournalError> {
    let seq = query
        .since_receipt
        .map_or_else(|| view.floor().map(|it| Some(it.seq)), |id| view.seq_of(id))?;
    let Some(start) = seq.map(|seq| view.head_at(seq)).transpose()?.flatten() else {
        return Ok(None);
    };
    let room = usize::try_from(durable.seq.saturating_sub(start.seq)).unwrap_or(usize::MAX);
    let chained = view.after(start.seq, query.limit.min(room), MAX_PAGE_BYTES)?;
    let head = chained.last().map_or(start, |last| Head {
        seq: last.link.seq,
        digest: last.link.digest,
    });
    let receipts: Result<_, _> = chained.iter().map(Chained::raw).collect();
    Ok(Some((start, receipts?, head)))
}
