//! The methods for tokens and grants.

use std::sync::Arc;

use fabric_access::{Caller, Grant, GrantEffect};
use fabric_control_core::state::{AccessChange, Change, Token};
use fabric_control_methods::approvals::Approvals;
use fabric_control_methods::lifetime::lifetime;
use fabric_control_methods::orders::Orders;
use fabric_facade::methods::{
    AddGrant, AddedGrant, CreateToken, CreatedToken, ExplainGrants, GrantExplanation, GrantList,
    GrantVerdict, ListGrants, ListTokens, RemoveGrant, RemovedGrant, Revocation, RevokeToken,
    RevokedToken, TokenList, TokenView,
};
use fabric_facade::{AdminRequest, Handler, invalid_param, unknown_device};
use fabric_schemas::display::word;
use fabric_schemas::glob::glob;
use fabric_schemas::manifest::{Binding, Manifest, Verb};
use fabric_schemas::principal::{Principal, PrincipalKind, check_pattern};
use fabric_schemas::secrets::{generate_token, token_hash};
use fabric_schemas::{Code, MhsError, TokenId};
use serde_json::json;

use super::misspelt;
use super::recorder::Recorder;
use super::withdrawal::Withdrawals;
use crate::cluster::Cluster;

const TOKEN_CREATED: &str = "x-cap.labfabric.token_created.v1";
const TOKEN_REVOKED: &str = "x-cap.labfabric.token_revoked.v1";
const GRANT_ADDED: &str = "x-cap.labfabric.grant_added.v1";
const GRANT_REMOVED: &str = "x-cap.labfabric.grant_removed.v1";

const MAX_TOKEN_TTL_S: u64 = 10 * 366 * 86_400;
const MAX_SCOPES: usize = 16;

/// Whoever reads the record takes a principal for what its name says. An operator may still be
/// named `human:…`, and an agent `service:…`.
fn check_kind(principal: &Principal) -> Result<(), MhsError> {
    let (named, fits) = match principal.id.split_once(':') {
        Some(("operator", _)) => (PrincipalKind::Operator, principal.is_operator()),
        Some(("human", _)) => (PrincipalKind::Human, principal.is_person()),
        Some(("agent", _)) => (PrincipalKind::Agent, !principal.is_person()),
        Some(("service", _)) => (PrincipalKind::Service, !principal.is_person()),
        _ => return Ok(()),
    };
    if fits {
        return Ok(());
    }
    let (id, named, given) = (&principal.id, word(&named), word(&principal.kind));
    let message = format!("the name `{id}` says {named}, but the kind is {given}");
    let remedy = format!("Choose the kind `{named}`, or another name.");
    Err(MhsError::new(Code::InvalidParams, message)
        .reason("kind_mismatch")
        .remedy(remedy))
}

/// How a call of `binding` would be decided.
fn verdict(caller: &Caller, manifest: &Manifest, binding: &Binding) -> GrantVerdict {
    let device = &manifest.device_id;
    let (op, capability_id) = (binding.required_right(), &binding.capability_id);
    let rule = caller.rule(op, device, capability_id);
    let by_grant = caller.approvers(manifest, binding);
    let approvers = by_grant.max(binding.requires_permit.into());
    let decision = match (caller.may(op, device, capability_id), approvers) {
        (false, _) => GrantEffect::Deny,
        (true, 0) => GrantEffect::Allow,
        (true, _) => GrantEffect::RequireApproval,
    };
    let because = rule.map_or("no grant matches".to_owned(), |grant| {
        let does = match (grant.effect, decision) {
            (GrantEffect::Deny, _) => "denies it",
            (_, GrantEffect::Deny) => "allows it, but this token's scopes leave it out",
            (_, GrantEffect::Allow) => "allows it",
            _ if by_grant > 1 => "wants two operators' approval",
            _ if by_grant > 0 => "wants an operator's approval",
            _ => "allows it, and the device wants a permit",
        };
        format!("the grant `{}` {does}", grant.id)
    });
    GrantVerdict {
        capability_id: capability_id.clone(),
        op,
        decision,
        approvers,
        rule: rule.cloned(),
        because,
    }
}

#[derive(Clone)]
pub struct Rights {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    orders: Orders,
    withdrawals: Withdrawals,
    approvals: Approvals,
}

impl Rights {
    pub fn new(
        cluster: &Arc<Cluster>,
        orders: &Orders,
        withdrawals: &Withdrawals,
        approvals: &Approvals,
    ) -> Self {
        Self {
            approvals: approvals.clone(),
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            orders: orders.clone(),
            withdrawals: withdrawals.clone(),
        }
    }
}

impl Handler<CreateToken> for Rights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: CreateToken,
    ) -> Result<CreatedToken, MhsError> {
        let CreateToken {
            principal,
            ttl_s,
            scopes,
            reason,
        } = params;
        (principal.check()).map_err(|why| invalid_param("principal.id", &why))?;
        check_kind(&principal)?;
        let issuer = &request.caller.holder;
        (self.cluster.state().access).check_name_is_free(&principal.id, issuer)?;
        if scopes
            .as_ref()
            .is_some_and(|scopes| scopes.len() > MAX_SCOPES)
        {
            return Err(invalid_param(
                "scopes",
                &format!("at most {MAX_SCOPES}; use patterns"),
            ));
        }
        let ttl = ttl_s
            .map(|ttl_s| lifetime(ttl_s, MAX_TOKEN_TTL_S))
            .transpose()?;
        let (secret, now) = (generate_token(), self.cluster.now());
        let token = Token {
            token_id: TokenId::generate(),
            principal,
            scopes,
            created_at: now,
            expires_at: ttl.map(|ttl| now.plus(ttl)),
            revoked_at: None,
            sign_in: None,
            holder: Some(issuer.clone()),
        };
        let change = AccessChange::CreateToken(token_hash(&secret), token.clone());
        let input = json!({"token": token, "reason": reason});
        self.recorder
            .record(
                &request.caller.principal,
                Change::Access(change),
                TOKEN_CREATED,
                input,
            )
            .await?;
        Ok(CreatedToken {
            token_id: token.token_id,
            token: secret,
            expires_at: token.expires_at,
        })
    }
}

impl Handler<ListTokens> for Rights {
    async fn handle(&self, _: &AdminRequest<'_>, _: ListTokens) -> Result<TokenList, MhsError> {
        let access = self.cluster.state().access;
        let mut tokens: Vec<_> = access.tokens.values().collect();
        tokens.sort_by_key(|token| (token.created_at, &token.principal.id));
        let view = |token: &Token| TokenView {
            token_id: token.token_id.clone(),
            principal: token.principal.clone(),
            scopes: token.scopes.clone(),
            created_at: token.created_at,
            expires_at: token.expires_at,
            revoked_at: token.revoked_at,
            groups: (token.sign_in.as_ref())
                .map(|it| Vec::from_iter(it.confirmation.groups.clone())),
            signed_out: token.sign_in.as_ref().is_some_and(|it| it.signed_out),
            holder: token.holder(),
        };
        let tokens = tokens.into_iter().map(view).collect();
        Ok(TokenList { tokens })
    }
}

impl Handler<RevokeToken> for Rights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RevokeToken,
    ) -> Result<RevokedToken, MhsError> {
        self.revoke(&request.caller.principal, params).await
    }
}

impl Rights {
    pub async fn revoke(
        &self,
        by: &Principal,
        params: RevokeToken,
    ) -> Result<RevokedToken, MhsError> {
        let RevokeToken { token_id, reason } = params;
        let (state, now) = (self.cluster.state(), self.cluster.now());
        let token = state.access.token(&token_id)?;
        let sessions = state.sessions_ending_with(token, now);
        let revocation = Revocation {
            token_id: token_id.clone(),
            principal: token.principal.id.clone(),
            reason,
            sessions_closed: sessions.len(),
            leases_ended: state
                .leases_in(&sessions, now)
                .into_iter()
                .cloned()
                .collect(),
        };
        let change = AccessChange::RevokeToken(token_id.clone());
        self.recorder
            .record(by, Change::Access(change), TOKEN_REVOKED, &revocation)
            .await?;
        let at = token.revoked_at.unwrap_or(now);
        let pending = self.orders.spread_revocation(&token_id, at).await;
        Ok(RevokedToken {
            revocation,
            pending,
        })
    }
}

impl Handler<AddGrant> for Rights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: AddGrant,
    ) -> Result<AddedGrant, MhsError> {
        let grant = Grant {
            id: params.id,
            principal: params.principal,
            device: params.device,
            capability: params.capability,
            ops: params.ops,
            effect: params.effect,
            approvers: params.approvers,
        };
        (grant.check()).map_err(|why| MhsError::new(Code::InvalidParams, why))?;
        let change = AccessChange::AddGrant(grant.clone());
        let input = json!({"grant": grant, "reason": params.reason});
        self.recorder
            .record(
                &request.caller.principal,
                Change::Access(change),
                GRANT_ADDED,
                input,
            )
            .await?;

        // A rule may be written ahead of its device, so one that matches nothing is no error.
        let state = self.cluster.state();
        let directory = &state.directory;
        let matches = directory.iter().filter(|(id, device)| {
            let reads_state = grant.ops.contains(&Verb::Read) && grant.capability == "*";
            reads_state && glob(&grant.device, id.path())
                || (device.description.capabilities.iter()).any(|binding| {
                    let ops = [binding.required_right(), Verb::Read];
                    (ops.into_iter()).any(|op| grant.covers(op, id, binding.capability_id.as_str()))
                })
        });
        let devices_matched = matches.count();
        let paths: Vec<_> = directory.keys().map(|id| id.path()).collect();
        let unused =
            || "No device that it names has a capability with such an id and op.".to_owned();
        let of_device = misspelt::unknown_device(&grant.device, &paths).unwrap_or_else(unused);
        let warnings = misspelt::unknown_principal(&grant.principal, &state).into_iter();
        let warnings = Vec::from_iter(warnings.chain((devices_matched == 0).then_some(of_device)));
        let pending = match grant.effect {
            GrantEffect::Deny => self.withdrawals.withdraw(&request.caller.principal).await,
            _ => Vec::new(),
        };
        Ok(AddedGrant {
            grant,
            devices_matched,
            warnings,
            pending,
        })
    }
}

impl Handler<RemoveGrant> for Rights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RemoveGrant,
    ) -> Result<RemovedGrant, MhsError> {
        let RemoveGrant { id, reason } = params;
        check_pattern(&id).map_err(|why| invalid_param("id", &why))?;
        let grant = self.cluster.state().access.grant(&id)?.clone();
        if grant.approvers() > 1 {
            let act = format!("remove the grant `{id}`, which asks for dual control");
            (self.approvals)
                .require_second_person(request.caller, &act, json!({"remove_grant": grant}))
                .await?;
        }
        let input = json!({"grant": grant, "reason": reason});
        self.recorder
            .record(
                &request.caller.principal,
                Change::Access(AccessChange::RemoveGrant(id)),
                GRANT_REMOVED,
                input,
            )
            .await?;
        let pending = self.withdrawals.withdraw(&request.caller.principal).await;
        Ok(RemovedGrant {
            grant,
            reason,
            pending,
        })
    }
}

impl Handler<ListGrants> for Rights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        _: ListGrants,
    ) -> Result<GrantList, MhsError> {
        let grants = match request.caller.principal.is_operator() {
            true => self.cluster.state().access.grants.to_vec(),
            false => request.caller.grants().into_iter().cloned().collect(),
        };
        Ok(GrantList { grants })
    }
}

impl Handler<ExplainGrants> for Rights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: ExplainGrants,
    ) -> Result<GrantExplanation, MhsError> {
        let ExplainGrants {
            principal,
            device_id,
            capability_id,
        } = params;
        let state = self.cluster.state();
        let (asker, id) = (request.caller, &device_id);
        let caller = match principal.filter(|named| *named != asker.principal.id) {
            None => asker.clone(),
            Some(named) if asker.principal.is_operator() => {
                check_pattern(&named).map_err(|why| invalid_param("principal", &why))?;
                let (access, directory) = (&state.access, state.directory.clone());
                // Somebody who has signed in has the groups that the provider named last.
                let own = access.tokens.values().filter(|it| it.principal.id == named);
                let said = own.filter_map(|it| Some((it.sign_in.as_ref()?.confirmation.at, it)));
                match said.max_by_key(|(at, _)| *at) {
                    Some((_, token)) => access.rights_of(token, directory),
                    None => {
                        let principal = Principal::new(named, asker.principal.kind);
                        Caller::new(principal, access.grants.clone(), directory)
                    }
                }
            }
            Some(_) => {
                let message = "only an operator may ask about another principal";
                return Err(MhsError::new(Code::Forbidden, message).reason("operator_required"));
            }
        };
        let device = (state.directory.get(id))
            .filter(|_| asker.principal.is_operator() || asker.may_use(id))
            .ok_or_else(|| unknown_device(id))?;
        let bindings = device.description.capabilities.iter();
        let asked = bindings.filter(|it| {
            capability_id
                .as_ref()
                .is_none_or(|id| it.capability_id == *id)
        });
        let mut verdicts: Vec<_> = asked
            .map(|binding| verdict(&caller, device, binding))
            .collect();
        verdicts.dedup_by_key(|verdict| verdict.capability_id.clone());
        if let Some(class) = capability_id.as_ref().filter(|_| verdicts.is_empty()) {
            return Err(MhsError::new(
                Code::NotBound,
                format!("{id} does not bind {class}"),
            ));
        }
        Ok(GrantExplanation {
            principal: caller.principal.id.clone(),
            device_id: id.clone(),
            may_read: caller.may_read(id),
            may_lease: caller.may_write(id),
            capabilities: verdicts,
        })
    }
}
