//! What the API needs of a member. Commands pass on this member's own copy, without raft.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fabric_access::Caller;
use fabric_access::permit::{Issued, Permit, Petition};
use fabric_access::quota::{Limit, Notice};
use fabric_access::session::{Session, SessionChange};
use fabric_control_core::state::{Change, Outcome, Proposal, RequestId, State};
use fabric_evidence::{Bundle, ExportQuery};
use fabric_extension::Pins;
use fabric_facade::methods::{ClusterStatus, method_not_found};
use fabric_facade::{AdminRequest, Directory, Endpoint, OperationAction, Role, match_method};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_schemas::OperationId;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::secrets::token_hash;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, EndpointId, MhsError, Name, RawJson, SessionId, Timestamp};
use futures::stream::BoxStream;
use serde_json::Value;
use tokio::time::Instant;

use super::notices::labels_of;
use super::{CATCH_UP_WITHIN, Member, unexpected_outcome};

impl Member {
    /// Looks in this member's copy, and on a miss once more after catching up.
    pub(super) async fn look_up<T>(
        &self,
        find: impl Fn(&State) -> Option<T>,
    ) -> Result<Option<T>, MhsError> {
        if let Some(found) = find(&self.cluster.state()) {
            return Ok(Some(found));
        }
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        Ok(find(&self.cluster.state()))
    }
}

#[async_trait]
impl Endpoint for Member {
    fn endpoint_id(&self) -> &EndpointId {
        &self.cluster.endpoint_id
    }

    fn role(&self) -> Role {
        Role::Member(self.name().clone())
    }

    fn ca_pem(&self) -> &str {
        self.identity.ca_pem()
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

    async fn authenticate(&self, token: &str) -> Result<Caller, MhsError> {
        let hash = token_hash(token);
        let knows = |state: &State| {
            state
                .access
                .tokens
                .contains_key(&hash)
                .then(|| state.access.clone())
        };
        let access = self.look_up(knows).await?;
        let access = access.ok_or_else(|| {
            MhsError::new(Code::Unauthenticated, "this facility has no such token")
        })?;
        let token = &access.tokens[&hash];
        let caller = access.caller(token, self.devices(), self.cluster.now());
        if let Err(error) = &caller {
            let notice = Notice::Refusal {
                method: "authenticate".to_owned(),
                device_id: None,
                capability_id: None,
                command_id: None,
                session_id: None,
                error: error.clone().detail("token_id", &token.token_id),
            };
            self.note(&token.principal, notice);
            self.notes_stored().await;
        }
        caller
    }

    async fn session(&self, id: &SessionId) -> Result<Option<Arc<Session>>, MhsError> {
        self.look_up(|state| state.sessions.get(id).cloned()).await
    }

    async fn change_session(&self, change: SessionChange) -> Result<Arc<Session>, MhsError> {
        let opens = matches!(change, SessionChange::Open(_));
        // Only later writes read a note, so no other member need have applied it.
        let is_note = matches!(change, SessionChange::Note(..));
        let receipt = match &change {
            SessionChange::Open(session) => self.supervision_receipt(session),
            SessionChange::Close(id) | SessionChange::Abandon(id, _) => self.closing_receipt(id),
            _ => None,
        };
        let proposal = match receipt {
            Some(receipt) => Proposal::recorded(Change::Session(change), &receipt),
            None => Proposal::new(RequestId::generate(), Change::Session(change)),
        };
        let outcome = match is_note {
            true => self.cluster.write(&proposal).await?,
            false => self.cluster.write_everywhere(&proposal).await?,
        };
        let Outcome::Session(session) = outcome else {
            return Err(unexpected_outcome());
        };
        if opens {
            let (state, by) = (self.cluster.state(), &session.principal);
            self.watch_soft(
                by,
                Limit::Sessions,
                state.sessions.live_of(&by.id, state.time).count(),
            );
        }
        Ok(session)
    }

    async fn ask(
        &self,
        bench: &Name,
        mut call: BenchCall,
        origin: Origin,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        // Event streams that are already open come here without passing through a method.
        if !call.is_urgent() {
            self.integrity()?;
        }
        if let BenchCall::Command(command) = &mut call {
            command.clearance.awaits_quorum = self.cluster.state().awaits_quorum();
        }
        if call.discloses() && origin.token_id.is_some() && self.cluster.authority().is_err() {
            self.check_rights_version(bench, &call, deadline).await?;
        }
        if let Some(chunk) = self.serve_copy(&call).await.transpose()? {
            // With no authority it may have missed a revocation, which the bench would know of.
            if self.cluster.authority().is_err()
                && let Err(error) = self.benches.call_for(origin, bench, &call, deadline).await
                && error.code == Code::Unauthenticated
            {
                return Err(error);
            }
            return Ok(chunk);
        }
        let cuts = self.attach_cuts(bench, &mut call, deadline).await;
        let given = self.benches.call_for(origin, bench, &call, deadline).await;
        if call.is_stop() {
            self.benches.keep_unless_stored(&call, &given).await;
        }
        let given = given?;
        if let Some(cuts) = cuts {
            self.note_refusal_for_cuts(cuts, &given).await;
        }
        match call.gives_receipt() && !call.is_urgent() {
            true => self.await_quorum(bench, given, deadline).await,
            false => Ok(given),
        }
    }

    async fn backup(
        &self,
        by: &Principal,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, MhsError> {
        self.integrity()?;
        self.stream_backup(by).await
    }

    async fn stop_all(&self, order: StopOrder, deadline: Instant) -> Result<RawJson, MhsError> {
        self.benches.stop_facility(order, deadline).await
    }

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError> {
        self.export_page(query).await
    }

    async fn petition(
        &self,
        caller: &Caller,
        petition: Petition,
        ttl: Duration,
    ) -> Result<Issued, MhsError> {
        self.hear_petition(caller, petition, ttl).await
    }

    fn permits(&self, principal: &Principal) -> Vec<Permit> {
        self.cluster
            .state()
            .permits_of(&principal.id, self.cluster.now())
    }

    fn note(&self, by: &Principal, notice: Notice) {
        let labels = labels_of(&notice, by, &self.cluster.state());
        (self.notices).add(by, labels, notice, self.cluster.clock.now());
    }

    async fn notes_stored(&self) {
        self.notices.stored().await;
    }

    async fn status(&self, caller: &Caller) -> ClusterStatus {
        self.cluster_status(caller).await
    }

    fn conformance_report(&self) -> Option<Arc<Value>> {
        self.cluster.state().report
    }

    async fn plan_operation(
        &self,
        caller: &Caller,
        id: &OperationId,
        action: OperationAction,
    ) -> Option<Result<Receipt, MhsError>> {
        self.plan_as_operation(caller, id, action).await
    }

    async fn administer(&self, request: AdminRequest<'_>) -> Result<RawJson, MhsError> {
        let method = request.method;
        match_method!(member, method, M => request.serve::<M>(self), _ => {
            return Err(method_not_found(method.name()))
        })
        .await
    }
}
