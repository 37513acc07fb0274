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
use fabric_facade::{Directory, Endpoint, Errand, Role};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_schemas::principal::Principal;
use fabric_schemas::secrets::token_hash;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, EndpointId, MhsError, Name, RawJson, SessionId, Timestamp};
use futures::stream::BoxStream;
use tokio::time::Instant;

use super::notices::labels_of;
use super::{Answer, CATCH_UP_WITHIN, Member, answer, unexpected_outcome};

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

    async fn administer(&self, errand: Errand<'_>) -> Option<Answer> {
        let it = &errand;
        match errand.method {
            "mhs.composition.run" => return Some(self.run_plan(it, errand.session?).await),
            "mhs.operations.get" | "mhs.operations.cancel" => {
                return self.plan_as_operation(it).await;
            }
            "mhs.conformance.report" => return self.cluster.state().report.map(answer),
            _ => {}
        }
        Some(match errand.method.strip_prefix("x-fabric.")? {
            "status" => Ok(self.status(errand.caller).await),
            "evidence.search" => self.search_record(it).await,
            "join_tokens.create" => self.create_join_token(it).await,
            "members.remove" => self.remove_member(it).await,
            "benches.retire" => self.retire_bench(it).await,
            "settings.get" => self
                .cluster
                .state()
                .facility()
                .and_then(|it| answer(it.settings)),
            "settings.set" => self.set_settings(it).await,
            "evidence.checkpoint" => self.checkpoint().await,
            "conformance.record" => self.record_report(it).await,
            "extensions.pin" => self.pin_extension(it).await,
            "extensions.unpin" => self.unpin_extension(it).await,
            "tokens.create" => self.create_token(it).await,
            "tokens.list" => self.list_tokens(),
            "tokens.revoke" => self.revoke_token(it).await,
            "grants.add" => self.add_grant(it).await,
            "grants.remove" => self.remove_grant(it).await,
            "grants.list" => self.list_grants(it),
            "grants.explain" => self.explain_grants(it),
            "approvals.list" => self.list_approvals(it),
            "approvals.decide" => self.decide_approval(it).await,
            "sessions.find" => self.find_session(it),
            "leases.acquire" => self.acquire_lease(it, errand.session?).await,
            "leases.renew" => self.renew_lease(it).await,
            "leases.release" => self.release_lease(it).await,
            "leases.list" => self.list_leases(it),
            "leases.break" => self.break_lease(it).await,
            "plans.preflight" => self.preflight(it, errand.session?).await,
            "plans.get" => self.get_plan(it).await,
            "plans.list" => self.list_plans(it),
            "plans.pause" | "plans.resume" | "plans.cancel" => self.steer_plan(it).await,
            "plans.decide" => self.decide_plan(it).await,
            "topology.get" => answer(self.cluster.state().topology),
            "topology.set" => self.set_topology(it).await,
            "devices.arm" => self.arm(it).await,
            "devices.lockout" => self.lock_out(it).await,
            "limits.list" => self.list_limits(it),
            "limits.set" => self.set_limits(it).await,
            "limits.clear" => self.clear_limits(it).await,
            "overrides.issue" => self.issue_override(it).await,
            "overrides.list" => self.list_overrides(it),
            _ => return None,
        })
    }
}
