//! What the API needs of a member. Commands pass on this member's own copy, without raft.

use std::sync::Arc;

use async_trait::async_trait;
use fabric_facade::{Directory, Endpoint, Role};
use fabric_schemas::access::{Caller, token_hash};
use fabric_schemas::bench::BenchCall;
use fabric_schemas::evidence::{Bundle, ExportQuery};
use fabric_schemas::session::{Session, SessionChange};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, EndpointId, MhsError, Name, Object, RawJson, SessionId, Timestamp};
use tokio::time::Instant;

use super::{CATCH_UP_WITHIN, Member, unexpected_outcome};
use crate::state::{Command, Outcome, Proposal, State};

impl Member {
    /// Looks in this member's copy, and on a miss once more after catching up.
    async fn look_up<T>(&self, find: impl Fn(&State) -> Option<T>) -> Result<Option<T>, MhsError> {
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

    fn readiness(&self) -> Result<(), MhsError> {
        self.cluster.authority()
    }

    fn devices(&self) -> Arc<Directory> {
        self.cluster.state().directory
    }

    async fn authenticate(&self, token: &str) -> Result<Caller, MhsError> {
        let hash = token_hash(token);
        let caller = self.look_up(|state| state.access.caller(&hash)).await?;
        caller
            .ok_or_else(|| MhsError::new(Code::Unauthenticated, "this facility has no such token"))
    }

    async fn session(&self, id: &SessionId) -> Result<Option<Arc<Session>>, MhsError> {
        self.look_up(|state| state.sessions.get(id).cloned()).await
    }

    async fn change_session(&self, change: SessionChange) -> Result<Arc<Session>, MhsError> {
        let proposal = Proposal::new(Command::Session(change));
        match self.cluster.write_everywhere(&proposal).await? {
            Outcome::Session(session) => Ok(session),
            _ => Err(unexpected_outcome()),
        }
    }

    async fn ask(
        &self,
        bench: &Name,
        call: BenchCall,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        self.call_bench(bench, &call, deadline).await
    }

    async fn stop_all(&self, order: StopOrder, deadline: Instant) -> Result<RawJson, MhsError> {
        // A caller that hangs up must not leave the facility half stopped.
        let stop = self.detach(|member| async move { member.stop_facility(order, deadline).await });
        stop.await.ok().flatten().unwrap_or_else(|| {
            let message = "this member shut down during the stop";
            Err(MhsError::new(Code::Unavailable, message))
        })
    }

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError> {
        self.export_page(query).await
    }

    async fn administer(
        &self,
        caller: &Caller,
        method: &str,
        params: Object,
    ) -> Option<Result<RawJson, MhsError>> {
        Some(match method {
            "x-fabric.status" => Ok(self.status().await),
            "x-fabric.join_tokens.create" => self.create_join_token(caller, params).await,
            _ => return None,
        })
    }
}
