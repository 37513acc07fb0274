//! A member as the API sees it. Each call goes to the handler of its area.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fabric_access::permit::{IssuedPermit, Permit, PermitRequest};
use fabric_access::quota::AuditEvent;
use fabric_access::session::{Session, SessionChange};
use fabric_access::{Caller, Standing};
use fabric_control_methods::approvals::Approvals;
use fabric_control_methods::leases::Leases;
use fabric_control_methods::plans::{Decisions, Plans};
use fabric_control_methods::sessions::Sessions;
use fabric_evidence::{Bundle, ExportQuery};
use fabric_extension::Pins;
use fabric_facade::methods::{ClusterStatus, Method, method_not_found};
use fabric_facade::sign_in::{Progress, Provider, Step, no_provider};
use fabric_facade::{
    AdminRequest, Directory, Endpoint, Handler, OperationAction, Role, match_method,
};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::reply::BenchReply;
use fabric_schemas::alarm::{AlarmOrder, AlarmStatus};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{EndpointId, MhsError, Name, OperationId, RawJson, SessionId, Timestamp};
use fabric_trust::Identity;
use futures::stream::{self, BoxStream};
use serde_json::Value;
use tokio::time::Instant;

use super::access::Rights;
use super::admissions::Admissions;
use super::alarms::{alarms, order_alarm};
use super::backup::Backups;
use super::benches::Benches;
use super::configuration::Configuration;
use super::custody::Custody;
use super::departures::Departures;
use super::export::Exports;
use super::history::Histories;
use super::notices::Notices;
use super::people::People;
use super::plans::Preflights;
use super::quotas::Quotas;
use super::receivers::Receivers;
use super::rotation::Rotations;
use super::router::Router;
use super::search::{Searches, Tables};
use super::sign_ins::SignIns;
use super::status::cluster_status;
use crate::cluster::Cluster;

pub struct Api {
    pub(super) cluster: Arc<Cluster>,
    pub(super) identity: Identity,
    pub(super) benches: Benches,
    pub(super) router: Arc<Router>,
    pub(super) notices: Arc<Notices>,
    pub(super) backups: Backups,
    /// None if this member has no identity provider.
    pub(super) sign_ins: Option<Arc<SignIns>>,
    pub(super) handlers: Handlers,
}

/// Implemented if `H` is the handler of the method `M`. The compiler infers `H`, so a new method
/// needs no entry here, and one with no handler or with two does not compile.
trait HandlerOf<M, H> {
    fn handler(&self) -> &H;
}

macro_rules! handlers {
    ($($field:ident: $handler:ty,)+) => {
        pub struct Handlers {
            $(pub $field: $handler,)+
        }

        $(impl<M: Method> HandlerOf<M, $handler> for Handlers
        where
            $handler: Handler<M>,
        {
            fn handler(&self) -> &$handler {
                &self.$field
            }
        })+
    };
}

handlers! {
    admissions: Admissions,
    approvals: Approvals,
    configuration: Configuration,
    custody: Custody,
    decisions: Decisions,
    departures: Departures,
    exports: Exports,
    histories: Histories,
    leases: Leases,
    people: People,
    plans: Plans,
    preflight: Preflights,
    quotas: Quotas,
    receivers: Receivers,
    rights: Rights,
    rotations: Rotations,
    searches: Searches,
    sessions: Sessions,
    tables: Tables,
}

#[async_trait]
impl Endpoint for Api {
    fn endpoint_id(&self) -> &EndpointId {
        &self.cluster.endpoint_id
    }

    fn role(&self) -> Role {
        Role::Member(self.cluster.name.clone())
    }

    fn ca_pem(&self) -> &str {
        self.identity.ca_pem()
    }

    fn revoked_before(&self) -> Timestamp {
        self.identity.revoked_before()
    }

    fn now(&self) -> Timestamp {
        self.cluster.now()
    }

    fn authority(&self) -> Result<(), MhsError> {
        self.cluster.authority()
    }

    fn integrity(&self) -> Result<(), MhsError> {
        self.cluster.check_copy()
    }

    fn readiness(&self) -> Result<(), MhsError> {
        self.cluster.authority()
    }

    fn devices(&self) -> Arc<Directory> {
        self.cluster.state().directory
    }

    fn extensions(&self) -> Arc<Pins> {
        self.cluster.state().extensions
    }

    async fn session(&self, id: &SessionId) -> Result<Option<Arc<Session>>, MhsError> {
        self.handlers.sessions.find(id).await
    }

    async fn authenticate(&self, token: &str) -> Result<Caller, MhsError> {
        let caller = self.authenticate_at_once(token).await?;
        match (&caller.standing, &self.sign_ins) {
            (Standing::Expired(error), _) => Err(error.clone()),
            (Standing::Due, Some(sign_ins)) => sign_ins.confirm(token).await,
            _ => Ok(caller),
        }
    }

    async fn authenticate_at_once(&self, token: &str) -> Result<Caller, MhsError> {
        if let Some(sign_ins) = &self.sign_ins {
            return sign_ins.authenticate_at_once(token).await;
        }
        let mut caller = self.handlers.sessions.authenticate(token).await?;
        if caller.principal.person.is_some() {
            caller.standing = Standing::Expired(SignIns::other_provider());
        }
        Ok(caller)
    }

    fn provider(&self) -> Option<Provider> {
        self.sign_ins.as_ref().map(|it| it.describe())
    }

    async fn sign_in(&self, step: Step, token: Option<&str>) -> Result<Progress, MhsError> {
        self.integrity()?;
        let sign_ins = self.sign_ins.as_ref().ok_or_else(no_provider)?;
        sign_ins.step(step, token).await
    }

    async fn change_session(&self, change: SessionChange) -> Result<Arc<Session>, MhsError> {
        self.handlers.sessions.change(change).await
    }

    async fn ask(
        &self,
        bench: &Name,
        call: BenchCall,
        origin: Origin,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        self.router.ask(bench, call, origin, deadline).await
    }

    async fn stop_all(&self, order: StopOrder, deadline: Instant) -> Result<RawJson, MhsError> {
        self.benches.stop_facility(order, deadline).await
    }

    fn permits(&self, principal: &Principal) -> Vec<Permit> {
        self.cluster
            .state()
            .permits_of(&principal.id, self.cluster.now())
    }

    fn conformance_report(&self) -> Option<Arc<Value>> {
        self.cluster.state().report
    }

    async fn request_permit(
        &self,
        caller: &Caller,
        permit_request: PermitRequest,
        ttl: Duration,
    ) -> Result<IssuedPermit, MhsError> {
        self.handlers
            .approvals
            .request_permit(caller, permit_request, ttl)
            .await
    }

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError> {
        self.handlers.exports.export_page(query).await
    }

    async fn backup(
        &self,
        by: &Principal,
        with_summary: bool,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, MhsError> {
        self.integrity()?;
        self.backups.stream(by, with_summary).await
    }

    fn note(&self, by: &Principal, notice: AuditEvent) {
        self.notices.note(by, notice);
    }

    async fn notes_stored(&self) {
        self.notices.stored().await;
    }

    async fn status(&self, caller: &Caller) -> ClusterStatus {
        cluster_status(&self.cluster, &self.benches, caller).await
    }

    fn member_urls(&self) -> Vec<String> {
        let roster = self.cluster.state().roster;
        let urls = roster
            .members
            .values()
            .flat_map(|key| roster.api_urls_of(key));
        urls.cloned().collect()
    }

    fn changes(&self) -> BoxStream<'static, ()> {
        let watched = (self.cluster.views(), self.cluster.peers.linked());
        Box::pin(stream::unfold(
            watched,
            |(mut views, mut peers)| async move {
                let changed = tokio::select! {
                    changed = views.changed() => changed,
                    changed = peers.changed() => changed,
                };
                changed.ok().map(|()| ((), (views, peers)))
            },
        ))
    }

    fn alarms(&self) -> Vec<AlarmStatus> {
        alarms(&self.cluster, &self.benches)
    }

    async fn order_alarm(
        &self,
        by: &Principal,
        id: &str,
        order: AlarmOrder,
    ) -> Result<AlarmStatus, MhsError> {
        order_alarm(&self.cluster, &self.benches, by, id, order).await
    }

    async fn plan_operation(
        &self,
        caller: &Caller,
        id: &OperationId,
        action: OperationAction,
    ) -> Option<Result<Receipt, MhsError>> {
        self.handlers
            .plans
            .plan_as_operation(caller, id, action)
            .await
    }

    async fn administer(&self, request: AdminRequest<'_>) -> Result<RawJson, MhsError> {
        let (method, handlers) = (request.method, &self.handlers);
        match_method!(member, method, M => request.serve::<M>(HandlerOf::<M, _>::handler(handlers)), _ => {
            return Err(method_not_found(method.name()))
        })
        .await
    }
}
