//! What stands behind the API: a control member, or a bench by itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use fabric_schemas::access::Caller;
use fabric_schemas::bench::BenchCall;
use fabric_schemas::evidence::{Bundle, ExportQuery};
use fabric_schemas::manifest::Manifest;
use fabric_schemas::session::{Session, SessionChange};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{
    Code, DeviceId, EndpointId, MhsError, Name, Object, RawJson, SessionId, Timestamp,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

/// Every device that an endpoint knows, whether or not its bench is reachable.
pub type Directory = BTreeMap<DeviceId, Arc<Manifest>>;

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
        deadline: Instant,
    ) -> Result<RawJson, MhsError>;

    /// Stops every device, and answers with the summary receipt.
    async fn stop_all(&self, order: StopOrder, deadline: Instant) -> Result<RawJson, MhsError>;

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError>;

    /// Serves an `x-fabric.*` method that only this kind of endpoint has, such as
    /// `x-fabric.status`. It checks the caller's rights itself. None: no such method.
    async fn administer(
        &self,
        caller: &Caller,
        method: &str,
        params: Object,
    ) -> Option<Result<RawJson, MhsError>>;
}

/// [`Endpoint::ask`], for an answer that the facade looks into.
pub(crate) async fn ask_for<T: DeserializeOwned>(
    endpoint: &dyn Endpoint,
    bench: &Name,
    call: BenchCall,
    deadline: Instant,
) -> Result<T, MhsError> {
    let answer = endpoint.ask(bench, call, deadline).await?;
    serde_json::from_str(answer.get()).map_err(|error| {
        let message = format!("the answer of bench {bench} cannot be read: {error}");
        MhsError::new(Code::Internal, message)
    })
}

/// The bench to ask about `device`.
pub(crate) fn owner(device: &DeviceId) -> Result<Name, MhsError> {
    device.bench().ok_or_else(|| unknown_device(device))
}

pub(crate) fn unknown_device(id: &DeviceId) -> MhsError {
    MhsError::new(Code::DeviceUnknown, format!("there is no device {id}")).detail("device_id", id)
}
