//! What stands behind the API: a control member, or a bench by itself.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fabric_access::Caller;
use fabric_access::permit::{IssuedPermit, Permit, PermitRequest};
use fabric_access::quota::AuditEvent;
use fabric_access::rights::{Directory, invalid_param, unknown_device};
use fabric_access::session::{Session, SessionChange};
use fabric_evidence::{Bundle, ExportQuery};
use fabric_extension::Pins;
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::reply::BenchReply;
use fabric_schemas::alarm::{AlarmOrder, AlarmStatus};
use fabric_schemas::manifest::Mode;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{
    Code, DeviceId, Digest, EndpointId, MhsError, NOT_CERTIFIED, Name, Object, OperationId,
    RawJson, SessionId, Timestamp, json,
};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use crate::methods::{ClusterStatus, Method, MethodId};
use crate::params::parse_params;
use crate::rpc::Outcome;
use crate::sign_in::{Progress, Provider, Step, no_provider};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Member(Name),
    Bench(Name),
}

/// Storage and routing for the API. The server decides what a method means and who may call it.
#[async_trait]
pub trait Endpoint: Send + Sync + 'static {
    fn endpoint_id(&self) -> &EndpointId;

    fn role(&self) -> Role;

    /// The facility's CA certificate, which evidence is verified against.
    fn ca_pem(&self) -> &str;

    /// Issuing keys of an earlier date are known to be revoked.
    fn revoked_before(&self) -> Timestamp {
        Timestamp::default()
    }

    /// The clock that sessions expire on. It never falls.
    fn now(&self) -> Timestamp;

    /// Whether it may pass on commands right now. Reads, stops and cancels never ask.
    fn authority(&self) -> Result<(), MhsError>;

    /// Fails if its own data is known to be wrong. [`crate::despite_damage`] says what it then serves.
    fn integrity(&self) -> Result<(), MhsError> {
        Ok(())
    }

    /// Whether `/readyz` answers 200, and if not, why.
    fn readiness(&self) -> Result<(), MhsError>;

    fn devices(&self) -> Arc<Directory>;

    /// A bench by itself knows no extension profile.
    fn extensions(&self) -> Arc<Pins> {
        Arc::default()
    }

    /// For somebody who signed in, it may have to ask the identity provider first.
    async fn authenticate(&self, token: &str) -> Result<Caller, MhsError>;

    /// For what may be a stop: it does not ask the provider, and leaves it to the server to heed
    /// the caller's [`standing`](Caller::standing).
    async fn authenticate_at_once(&self, token: &str) -> Result<Caller, MhsError> {
        self.authenticate(token).await
    }

    fn provider(&self) -> Option<Provider> {
        None
    }

    async fn sign_in(&self, _step: Step, _token: Option<&str>) -> Result<Progress, MhsError> {
        Err(no_provider())
    }

    /// The session, live or ended, or None if there is none with this id.
    async fn session(&self, id: &SessionId) -> Result<Option<Arc<Session>>, MhsError>;

    /// Applies a change. On return it holds wherever this endpoint is served.
    async fn change_session(&self, change: SessionChange) -> Result<Arc<Session>, MhsError>;

    /// Sends one call to a bench, which answers by `deadline` or shortly after it.
    ///
    /// An unreachable bench is `MHS.DEVICE.OFFLINE`, unless a call that may actuate
    /// had already left: that is `MHS.OUTCOME.UNKNOWN`.
    async fn ask(
        &self,
        bench: &Name,
        call: BenchCall,
        origin: Origin,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError>;

    /// Stops every device, and answers with the summary receipt.
    async fn stop_all(&self, order: StopOrder, deadline: Instant) -> Result<RawJson, MhsError>;

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError>;

    /// All that the facility needs to start again, but for the root key. `by` is an operator.
    /// The summary follows the file: see [`crate::rpc::BACKUP_SUMMARY_BYTES`].
    async fn backup(
        &self,
        _by: &Principal,
        _with_summary: bool,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, MhsError> {
        let error = MhsError::new(
            Code::UnsupportedFeature,
            "only a control member serves a backup",
        );
        Err(error.remedy("Use a member's address."))
    }

    /// Issues a permit that lives for `ttl`, once the request has its approvals. Until then it
    /// puts the request before the operators, and answers `MHS.SAFETY.APPROVAL_REQUIRED`.
    async fn request_permit(
        &self,
        caller: &Caller,
        permit_request: PermitRequest,
        ttl: Duration,
    ) -> Result<IssuedPermit, MhsError>;

    /// The principal's permits that have not expired. Only a bench knows which are spent.
    fn permits(&self, principal: &Principal) -> Vec<Permit>;

    /// Takes something for the record. It does not wait.
    fn note(&self, by: &Principal, event: AuditEvent);

    /// Waits, briefly, until what was noted would survive a crash.
    async fn notes_stored(&self) {}

    async fn status(&self, caller: &Caller) -> ClusterStatus;

    /// Where the facility's members serve the API. A page of one may call the others.
    fn member_urls(&self) -> Vec<String> {
        Vec::new()
    }

    /// Gives an item when what this endpoint would answer may have changed. It can miss a change
    /// that only a bench knows of, and several changes may come as one.
    fn changes(&self) -> BoxStream<'static, ()> {
        Box::pin(futures::stream::pending())
    }

    /// Every alarm that it knows of without asking. A member has devices' alarms from the record.
    fn alarms(&self) -> Vec<AlarmStatus> {
        Vec::new()
    }

    /// Acknowledges or shelves an alarm that is about no device.
    async fn order_alarm(
        &self,
        _by: &Principal,
        _id: &str,
        _order: AlarmOrder,
    ) -> Result<AlarmStatus, MhsError> {
        let message = "an alarm about a whole process is the cluster's";
        Err(MhsError::new(Code::UnsupportedFeature, message).remedy("Use a member's address."))
    }

    /// The conformance report that an operator last recorded.
    fn conformance_report(&self) -> Option<Arc<Value>> {
        None
    }

    /// Serves an operation that is one of the caller's plans. None if it is not.
    async fn plan_operation(
        &self,
        _caller: &Caller,
        _id: &OperationId,
        _action: OperationAction,
    ) -> Option<Result<Receipt, MhsError>> {
        None
    }

    /// Serves a method that the list gives to members or to benches, through its [`Handler`]. A
    /// method of the other kind of endpoint is not found.
    async fn administer(&self, request: AdminRequest<'_>) -> Outcome;
}

#[derive(Clone, Copy, Debug)]
pub enum OperationAction {
    Get,
    /// Cancel it, and wait for its end until then.
    Cancel(Instant),
}

/// A call of one of an endpoint's own methods. Its caller has the method's rights.
pub struct AdminRequest<'a> {
    pub method: MethodId,
    pub caller: &'a Caller,
    /// The caller's live session, if the method needs one.
    pub session: Option<&'a Session>,
    pub params: &'a Object,
    pub deadline: Instant,
    /// Those that this process serves the API on.
    pub transports: &'static [&'static str],
}

/// Serves the method `M` at an endpoint.
pub trait Handler<M: Method>: Sync {
    fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: M,
    ) -> impl Future<Output = Result<M::Result, MhsError>> + Send;
}

impl AdminRequest<'_> {
    /// Reads the params as `M`'s, and has `handler` serve them.
    pub fn serve<'a, M: Method>(&'a self, handler: &'a impl Handler<M>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let params = parse_params(self.params)?;
            Ok(json::to_raw(&handler.handle(self, params).await?))
        })
    }

    pub fn session(&self) -> Result<&Session, MhsError> {
        self.session.ok_or_else(session_required)
    }
}

pub fn session_required() -> MhsError {
    invalid_param("session_id", "this method needs a session")
        .remedy("Call `mhs.session.open`, and pass the id that it returns.")
}

/// What an endpoint with these devices and transports advertises.
pub fn features(devices: &Directory, transports: &[&'static str]) -> Vec<&'static str> {
    let mut features = vec![NOT_CERTIFIED, "batch"];
    features.extend(transports);
    if (devices.values()).any(|device| device.description.mode == Mode::Replay) {
        features.push("replay.seek");
    }
    if devices.values().any(|device| device.experimental) {
        features.push("MHS.CAPABILITY.EXPERIMENTAL_PRESENT");
    }
    features
}

/// [`Endpoint::ask`], for a reply of a known kind.
pub async fn ask_for<T: TryFrom<BenchReply, Error = MhsError>>(
    endpoint: &dyn Endpoint,
    bench: &Name,
    call: BenchCall,
    origin: Origin,
    deadline: Instant,
) -> Result<T, MhsError> {
    endpoint
        .ask(bench, call, origin, deadline)
        .await?
        .try_into()
}

pub fn read_answer<T: DeserializeOwned>(answer: &RawJson) -> Result<T, MhsError> {
    serde_json::from_str(answer.get()).map_err(|error| {
        let message = format!("a bench's answer cannot be read: {error}");
        MhsError::new(Code::Internal, message)
    })
}

/// The bench to ask about `device`.
pub fn owner(device: &DeviceId) -> Result<Name, MhsError> {
    device.bench().ok_or_else(|| unknown_device(device))
}

pub fn unknown_artifact(digest: Digest) -> MhsError {
    let message = format!("no receipt of the device that you may read names an artifact {digest}");
    MhsError::new(Code::EvidenceUnknown, message).reason("artifact_unknown")
}
