//! What stands behind the API: a control member, or a bench by itself.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fabric_access::Caller;
use fabric_access::permit::{Issued, Permit, Petition};
use fabric_access::quota::Notice;
use fabric_access::rights::{Directory, invalid_param, unknown_device};
use fabric_access::session::{Session, SessionChange};
use fabric_evidence::{Bundle, ExportQuery};
use fabric_extension::Pins;
use fabric_proto::bench::{BenchCall, Origin};
use fabric_schemas::principal::Principal;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{
    Code, DeviceId, Digest, EndpointId, MhsError, Name, Object, RawJson, SessionId, Timestamp, json,
};
use futures::stream::BoxStream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Member(Name),
    Bench(Name),
}

/// Storage and routing for the API. The facade decides what a method means and who may call it.
#[async_trait]
pub trait Endpoint: Send + Sync + 'static {
    fn endpoint_id(&self) -> &EndpointId;

    fn role(&self) -> Role;

    /// The facility's CA certificate, which evidence is verified against.
    fn ca_pem(&self) -> &str;

    /// The clock that sessions expire on. It never falls.
    fn now(&self) -> Timestamp;

    /// Whether it may pass on commands right now. Reads, stops and cancels never ask.
    fn authority(&self) -> Result<(), MhsError>;

    /// Whether `/readyz` answers 200, and if not, why.
    fn readiness(&self) -> Result<(), MhsError>;

    fn devices(&self) -> Arc<Directory>;

    /// A bench by itself knows no extension profile.
    fn extensions(&self) -> Arc<Pins> {
        Arc::default()
    }

    async fn authenticate(&self, token: &str) -> Result<Caller, MhsError>;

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
    ) -> Result<RawJson, MhsError>;

    /// Stops every device, and answers with the summary receipt.
    async fn stop_all(&self, order: StopOrder, deadline: Instant) -> Result<RawJson, MhsError>;

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError>;

    /// All that the facility needs to start again, secrets included. `by` is an operator.
    async fn backup(
        &self,
        _by: &Principal,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, MhsError> {
        let error = MhsError::new(
            Code::UnsupportedFeature,
            "only a control member serves a backup",
        );
        Err(error.remedy("Use a member's address."))
    }

    /// Issues a permit that lives for `ttl`, once the petition has its approvals. Until then it
    /// puts the petition before the operators, and answers `MHS.SAFETY.APPROVAL_REQUIRED`.
    async fn petition(
        &self,
        caller: &Caller,
        petition: Petition,
        ttl: Duration,
    ) -> Result<Issued, MhsError>;

    /// The principal's permits that have not expired. Only a bench knows which are spent.
    fn permits(&self, principal: &Principal) -> Vec<Permit>;

    /// Takes something for the record. It does not wait.
    fn note(&self, by: &Principal, notice: Notice);

    /// Waits, briefly, until what was noted would survive a crash.
    async fn notes_stored(&self) {}

    /// Serves a method that belongs to this kind of endpoint. None: it has no such method.
    async fn administer(&self, errand: Errand<'_>) -> Option<Result<RawJson, MhsError>>;
}

/// A call of one of an endpoint's own methods, by a caller whom the table of methods admits.
pub struct Errand<'a> {
    pub method: &'a str,
    pub caller: &'a Caller,
    /// The caller's live session, if the method needs one.
    pub session: Option<&'a Session>,
    pub params: &'a Object,
    pub deadline: Instant,
}

impl Errand<'_> {
    /// The params, without those that any call may carry. `T` should refuse all that it does not
    /// know: a misspelt `scopes` must not give an unrestricted token.
    pub fn params<T: DeserializeOwned>(&self) -> Result<T, MhsError> {
        let mut own = self.params.clone();
        own.retain(|name, _| !name.starts_with("x-") && !COMMON_PARAMS.contains(&name.as_str()));
        parse_params(&own)
    }
}

const COMMON_PARAMS: [&str; 3] = ["session_id", "deadline_ms", "trace_id"];

pub fn parse_params<T: DeserializeOwned>(params: &Object) -> Result<T, MhsError> {
    serde_path_to_error::deserialize(params).map_err(|error| {
        let (path, cause) = (error.path().to_string(), error.inner().to_string());
        let cause = json::abridge(&cause, 300);
        match path.as_str() {
            "." => MhsError::new(Code::InvalidParams, cause),
            path => invalid_param(&json::abridge(path, 80), &cause),
        }
    })
}

/// [`Endpoint::ask`], for an answer that the facade looks into.
pub async fn ask_for<T: DeserializeOwned>(
    endpoint: &dyn Endpoint,
    bench: &Name,
    call: BenchCall,
    origin: Origin,
    deadline: Instant,
) -> Result<T, MhsError> {
    read_answer(&endpoint.ask(bench, call, origin, deadline).await?)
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
