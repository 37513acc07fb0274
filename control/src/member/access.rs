//! The methods for tokens and grants.

use fabric_access::{Caller, Grant, GrantEffect, Scope};
use fabric_control_core::state::{AccessChange, Change, Token};
use fabric_facade::{Errand, invalid_param, unknown_device};
use fabric_schemas::glob::glob;
use fabric_schemas::manifest::{Binding, Manifest, Verb};
use fabric_schemas::principal::Principal;
use fabric_schemas::principal::check_pattern;
use fabric_schemas::reason::Reason;
use fabric_schemas::secrets::{generate_token, token_hash};
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, TokenId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Answer, Member, answer, lifetime, with_reason};

const TOKEN_CREATED: &str = "x-cap.labfabric.token_created.v1";
const TOKEN_REVOKED: &str = "x-cap.labfabric.token_revoked.v1";
const GRANT_ADDED: &str = "x-cap.labfabric.grant_added.v1";
const GRANT_REMOVED: &str = "x-cap.labfabric.grant_removed.v1";

const MAX_TOKEN_TTL_S: u64 = 10 * 366 * 86_400;
const MAX_SCOPES: usize = 16;

/// How one capability would be decided.
#[derive(Serialize)]
struct Verdict<'a> {
    capability_id: &'a CapabilityId,
    op: Verb,
    decision: GrantEffect,
    approvers: u8,
    /// The grant that decides. With none, the call is denied.
    rule: Option<&'a Grant>,
    because: String,
}

impl<'a> Verdict<'a> {
    fn of(caller: &'a Caller, manifest: &Manifest, binding: &'a Binding) -> Self {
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
        Self {
            capability_id,
            op,
            decision,
            approvers,
            rule,
            because,
        }
    }
}

impl Member {
    pub(super) async fn change_access(
        &self,
        errand: &Errand<'_>,
        change: AccessChange,
        class: &'static str,
        input: impl Serialize,
    ) -> Result<(), MhsError> {
        let receipt = self.account(&errand.caller.principal, class, input);
        self.enact(Change::Access(change), &receipt).await.map(drop)
    }

    pub(super) async fn create_token(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            principal: Principal,
            ttl_s: Option<u64>,
            scopes: Option<Vec<Scope>>,
            reason: Option<Reason>,
        }
        let Params {
            principal,
            ttl_s,
            scopes,
            reason,
        } = errand.params()?;
        (principal.check()).map_err(|why| invalid_param("principal.id", &why))?;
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
        };
        let change = AccessChange::CreateToken(token_hash(&secret), token.clone());
        let input = json!({"token": token, "reason": reason});
        self.change_access(errand, change, TOKEN_CREATED, input)
            .await?;
        answer(json!({"token_id": token.token_id, "token": secret, "expires_at": token.expires_at}))
    }

    pub(super) fn list_tokens(&self) -> Answer {
        let access = self.cluster.state().access;
        let mut tokens: Vec<_> = access.tokens.values().collect();
        tokens.sort_by_key(|token| (token.created_at, &token.principal.id));
        answer(json!({ "tokens": tokens }))
    }

    pub(super) async fn revoke_token(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            token_id: TokenId,
            reason: Option<Reason>,
        }
        let Params { token_id, reason } = errand.params()?;
        let (state, now) = (self.cluster.state(), self.cluster.now());
        let token = state.access.token(&token_id)?;
        let sessions = state.sessions_ending_with(token, now);
        let mut input = json!({
            "token_id": token_id,
            "principal": token.principal.id,
            "reason": reason,
            "sessions_closed": sessions.len(),
            "leases_ended": state.leases_in(&sessions, now),
        });
        let change = AccessChange::RevokeToken(token_id.clone());
        self.change_access(errand, change, TOKEN_REVOKED, &input)
            .await?;
        let at = token.revoked_at.unwrap_or(now);
        input["pending"] = json!(self.spread_revocation(&token_id, at).await);
        answer(input)
    }

    pub(super) async fn add_grant(&self, errand: &Errand<'_>) -> Answer {
        let (grant, reason): (Grant, _) = with_reason(errand)?;
        (grant.check()).map_err(|why| MhsError::new(Code::InvalidParams, why))?;
        let (change, input) = (
            AccessChange::AddGrant(grant.clone()),
            json!({"grant": grant, "reason": reason}),
        );
        self.change_access(errand, change, GRANT_ADDED, input)
            .await?;

        // A rule may be written ahead of its device, so one that matches nothing is no error.
        let directory = self.cluster.state().directory;
        let matches = directory.iter().filter(|(id, device)| {
            let reads_state = grant.ops.contains(&Verb::Read) && grant.capability == "*";
            reads_state && glob(&grant.device, id.path())
                || (device.description.capabilities.iter()).any(|binding| {
                    let ops = [binding.required_right(), Verb::Read];
                    (ops.into_iter()).any(|op| grant.covers(op, id, binding.capability_id.as_str()))
                })
        });
        let matched = matches.count();
        let pending = match grant.effect {
            GrantEffect::Deny => self.withdraw(&errand.caller.principal).await,
            _ => Vec::new(),
        };
        answer(json!({"grant": grant, "devices_matched": matched, "pending": pending}))
    }

    pub(super) async fn remove_grant(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            id: String,
            reason: Option<Reason>,
        }
        let Params { id, reason } = errand.params()?;
        check_pattern(&id).map_err(|why| invalid_param("id", &why))?;
        let mut input = json!({"grant": self.cluster.state().access.grant(&id)?, "reason": reason});
        self.change_access(errand, AccessChange::RemoveGrant(id), GRANT_REMOVED, &input)
            .await?;
        input["pending"] = json!(self.withdraw(&errand.caller.principal).await);
        answer(input)
    }

    pub(super) fn list_grants(&self, errand: &Errand<'_>) -> Answer {
        answer(match errand.caller.principal.is_operator() {
            true => json!({"grants": self.cluster.state().access.grants}),
            false => json!({"grants": errand.caller.grants()}),
        })
    }

    pub(super) fn explain_grants(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            principal: Option<String>,
            device_id: DeviceId,
            capability_id: Option<CapabilityId>,
        }
        let (
            Params {
                principal,
                device_id,
                capability_id,
            },
            state,
        ) = (errand.params()?, self.cluster.state());
        let (asker, id) = (errand.caller, &device_id);
        let caller = match principal.filter(|named| *named != asker.principal.id) {
            None => asker.clone(),
            Some(named) if asker.principal.is_operator() => {
                check_pattern(&named).map_err(|why| invalid_param("principal", &why))?;
                Caller::new(
                    Principal::new(named, asker.principal.kind),
                    state.access.grants.clone(),
                    state.directory.clone(),
                )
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
            .map(|binding| Verdict::of(&caller, device, binding))
            .collect();
        verdicts.dedup_by_key(|verdict| verdict.capability_id);
        if let Some(class) = capability_id.as_ref().filter(|_| verdicts.is_empty()) {
            return Err(MhsError::new(
                Code::NotBound,
                format!("{id} does not bind {class}"),
            ));
        }
        answer(json!({
            "principal": caller.principal.id,
            "device_id": id,
            "may_read": caller.may_read(id),
            "may_lease": caller.may_write(id),
            "capabilities": verdicts,
        }))
    }
}
