//! Principals: their tokens, grants, limits and overrides.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_access::quota::{Override, Quota};
use fabric_access::rights::Directory;
use fabric_access::session::{Session, SessionChange};
use fabric_access::{Caller, Credential, Grant, GrantEffect, Grants, Holder, Scope};
use fabric_schemas::glob::glob;
use fabric_schemas::owner::Cause;
use fabric_schemas::principal::Principal;
use fabric_schemas::secrets::token_hash;
use fabric_schemas::{Code, CommandId, DeviceId, Digest, MhsError, SessionId, Timestamp, TokenId};
use serde::{Deserialize, Serialize};

use super::limits::{MAX_GRANTS, MAX_OVERRIDES, MAX_QUOTAS, MAX_TOKENS, REMEMBER_ENDED_TOKENS};
use super::{Effects, Outcome, RowKey, SignIn, SignInChange, State};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    /// By the hash of the bearer token, which itself is stored nowhere.
    pub tokens: BTreeMap<Digest, Token>,
    pub grants: Grants,
    /// Rises whenever somebody may have lost a right.
    #[serde(default)]
    pub rights_version: u64,
    /// By a pattern of principals.
    pub quotas: BTreeMap<String, Quota>,
    pub overrides: Vec<Override>,
    /// For each person who has just signed something, the time of the sign-in that it took.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spent_sign_ins: Vec<(Holder, Timestamp)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub token_id: TokenId,
    pub principal: Principal,
    pub scopes: Option<Vec<Scope>>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    /// Present if it comes from the identity provider, and not from an operator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sign_in: Option<Box<SignIn>>,
    /// Release 0.1.0 noted none, so read it through [`Token::holder`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessChange {
    CreateToken(Digest, Token),
    RevokeToken(TokenId),
    AddGrant(Grant),
    RemoveGrant(String),
    /// Adds to what is set for this pattern.
    SetQuota(String, Quota),
    ClearQuota(String),
    Override(Override),
    SignIn(SignInChange),
    /// A run is signed with this person's sign-in of that time.
    SpendSignIn(Holder, Timestamp),
}

impl Token {
    /// One that no operator issued, so its principal is a person of their own.
    pub fn lasting(token_id: TokenId, principal: Principal, now: Timestamp) -> Self {
        Self {
            holder: Some(Holder::of(&principal)),
            token_id,
            principal,
            scopes: None,
            created_at: now,
            expires_at: None,
            revoked_at: None,
            sign_in: None,
        }
    }

    /// The person whom it counts as.
    pub fn holder(&self) -> Holder {
        (self.holder.clone()).unwrap_or_else(Holder::of_first_release)
    }

    pub fn check(&self, now: Timestamp) -> Result<(), MhsError> {
        if let Some(at) = self.revoked_at {
            let message = format!("the token was revoked at {at}");
            return Err(MhsError::new(Code::Unauthenticated, message).reason("token_revoked"));
        }
        match self.expires_at.filter(|at| *at <= now) {
            Some(at) => Err(MhsError::new(
                Code::TokenExpired,
                format!("the token expired at {at}"),
            )),
            None => Ok(()),
        }
    }

    pub fn opened(&self, session: &Session) -> bool {
        session.opened_with.token_id.as_ref() == Some(&self.token_id)
    }

    /// As it was when it opened the session: a person may have lent it to their agent.
    pub fn as_in(&self, session: &Session) -> Cow<'_, Self> {
        let mut token = Cow::Borrowed(self);
        if session.principal.acts_for().is_some() {
            token.to_mut().principal = session.principal.clone();
        }
        token
    }

    fn ends_at(&self) -> Option<Timestamp> {
        self.revoked_at.or(self.expires_at)
    }

    fn is_operators(&self) -> bool {
        self.principal.is_operator() && self.scopes.is_none()
    }

    fn is_lasting_operator(&self) -> bool {
        self.is_operators() && self.ends_at().is_none() && self.sign_in.is_none()
    }
}

fn invalid(reason: &str, message: String, remedy: &str) -> MhsError {
    MhsError::new(Code::InvalidParams, message)
        .reason(reason)
        .remedy(remedy)
}

pub(super) fn check_room(held: usize, most: usize, what: &str) -> Result<(), MhsError> {
    if held < most {
        return Ok(());
    }
    let message = format!("the facility already has {most} {what}");
    Err(MhsError::new(Code::OperationLimit, message).remedy("Remove those that are not needed."))
}

impl Access {
    /// Adds a founding principal.
    pub fn add(&mut self, token: Token, secret: &str, grants: Vec<Grant>) {
        self.tokens.insert(token_hash(secret), token);
        self.grants = self.grants.iter().cloned().chain(grants).collect();
    }

    /// Takes out the grant with this id, if there is one, and adds `new`.
    pub fn replace_grant(&mut self, id: &str, new: Option<&Grant>) {
        let others = self.grants.iter().filter(|held| held.id != id);
        self.grants = others.chain(new).into();
    }

    /// The version is at least the time, so it also rises across a restore from an older backup.
    pub fn raise_rights_version(&mut self, now: Timestamp) {
        self.rights_version = now.as_ms().max(self.rights_version + 1);
    }

    pub fn caller(
        &self,
        token: &Token,
        devices: Arc<Directory>,
        now: Timestamp,
    ) -> Result<Caller, MhsError> {
        token.check(now)?;
        let caller = self.rights_of(token, devices);
        let mut caller = caller.with_credential(Credential {
            token_id: Some(token.token_id.clone()),
            scopes: token.scopes.clone(),
            expires_at: token.expires_at,
        });
        let id = &token.principal.id;
        caller.signed_in_at = (token.sign_in.as_ref())
            .filter(|_| token.principal.is_person())
            .and_then(|it| it.confirmation.signed_in_at);
        caller.holder = token.holder();
        caller.quota = self.quota(id);
        let overrides = self.overrides.iter();
        caller.overrides = (overrides.filter(|it| it.principal == *id && it.expires_at > now))
            .cloned()
            .collect();
        Ok(caller)
    }

    /// What the grants give the token's principal and its groups, whatever became of the token.
    pub fn rights_of(&self, token: &Token, devices: Arc<Directory>) -> Caller {
        let caller = Caller::new(token.principal.clone(), self.grants.clone(), devices);
        match &token.sign_in {
            Some(sign_in) => caller.in_groups(sign_in.confirmation.groups.clone()),
            None => caller,
        }
    }

    /// Each setting comes from the most exact pattern that has it.
    pub fn quota(&self, principal: &str) -> Quota {
        let mut matching: Vec<_> = (self.quotas.iter())
            .filter(|(it, _)| glob(it, principal))
            .collect();
        matching.sort_by_key(|(it, _)| (!it.contains('*'), it.len() - it.matches('*').count()));
        let mut quota = Quota::default();
        matching.into_iter().for_each(|(_, set)| quota.overlay(set));
        quota
    }

    pub fn token(&self, id: &TokenId) -> Result<&Token, MhsError> {
        let found = self.tokens.values().find(|token| token.token_id == *id);
        found.ok_or_else(|| {
            let message = format!("there is no token {id}");
            invalid(
                "token_unknown",
                message,
                "`labfabric tokens list` shows them.",
            )
        })
    }

    pub fn grant(&self, id: &str) -> Result<&Grant, MhsError> {
        self.grants
            .iter()
            .find(|grant| grant.id == id)
            .ok_or_else(|| {
                let message = format!("there is no grant `{id}`");
                invalid(
                    "grant_unknown",
                    message,
                    "`labfabric grants list` shows them.",
                )
            })
    }

    fn live_tokens(&self, now: Timestamp) -> impl Iterator<Item = &Token> {
        let tokens = self.tokens.values();
        tokens.filter(move |token| {
            token.ends_at().is_none_or(|at| at > now) && token.revoked_at.is_none()
        })
    }

    fn create_token(&mut self, hash: Digest, token: Token, now: Timestamp) -> Result<(), MhsError> {
        if self.tokens.contains_key(&hash) {
            let message = "the facility has had this token before".to_owned();
            return Err(invalid("token_exists", message, "Make a new one."));
        }
        let Principal { id, kind, .. } = &token.principal;
        if (self.live_tokens(now)).any(|it| it.principal.id == *id && it.principal.kind != *kind) {
            let message = format!("{id} has a token as another kind of principal");
            return Err(invalid(
                "kind_differs",
                message,
                "Choose another id, or revoke that token.",
            ));
        }
        let issued = self.live_tokens(now).filter(|it| it.sign_in.is_none());
        check_room(issued.count(), MAX_TOKENS, "tokens")?;
        let grace = if self.tokens.len() < MAX_TOKENS {
            REMEMBER_ENDED_TOKENS
        } else {
            Duration::ZERO
        };
        (self.tokens).retain(|_, held| held.ends_at().is_none_or(|at| at.plus(grace) > now));
        self.tokens.insert(hash, token);
        Ok(())
    }

    fn revoke_token(&mut self, id: &TokenId, now: Timestamp) -> Result<Outcome, MhsError> {
        let token = self.token(id)?;
        if token.revoked_at.is_some() {
            return Ok(Outcome::Unchanged);
        }
        let lasting = self.tokens.values().filter(|it| it.is_lasting_operator());
        if token.is_lasting_operator() && lasting.count() == 1 {
            let message =
                "without this token, the facility could be left with no operator".to_owned();
            let remedy = "First create another operator's token, with no expiry and no scopes.";
            return Err(invalid("last_operator", message, remedy));
        }
        for token in self.tokens.values_mut().filter(|it| it.token_id == *id) {
            token.revoked_at = Some(now);
        }
        Ok(Outcome::Done)
    }

    fn apply(
        &mut self,
        change: AccessChange,
        at_work: &BTreeSet<TokenId>,
        now: Timestamp,
    ) -> Result<Outcome, MhsError> {
        match change {
            AccessChange::SignIn(change) => return self.change_sign_in(change, at_work, now),
            AccessChange::CreateToken(hash, token) => self.create_token(hash, token, now)?,
            AccessChange::RevokeToken(id) => return self.revoke_token(&id, now),
            AccessChange::AddGrant(grant) => match self.grant(&grant.id) {
                Ok(held) if *held == grant => return Ok(Outcome::Unchanged),
                Ok(_) => {
                    let message = format!("another grant has the id `{}`", grant.id);
                    return Err(invalid(
                        "grant_exists",
                        message,
                        "Choose another id, or remove it.",
                    ));
                }
                Err(_) => {
                    check_room(self.grants.len(), MAX_GRANTS, "grants")?;
                    self.replace_grant(&grant.id, Some(&grant));
                    if grant.effect == GrantEffect::Deny {
                        self.raise_rights_version(now);
                    }
                }
            },
            AccessChange::RemoveGrant(id) => {
                self.grant(&id)?;
                self.replace_grant(&id, None);
                self.raise_rights_version(now);
            }
            AccessChange::SetQuota(pattern, quota) => {
                let others = self.quotas.keys().filter(|held| **held != pattern);
                check_room(others.count(), MAX_QUOTAS, "sets of limits")?;
                self.quotas.entry(pattern).or_default().overlay(&quota);
            }
            AccessChange::SpendSignIn(holder, at) => self.spend_sign_in(holder, at, now)?,
            AccessChange::ClearQuota(pattern) => {
                self.quotas.remove(&pattern).ok_or_else(|| {
                    let message = format!("no limits are set for `{pattern}`");
                    invalid(
                        "limits_unknown",
                        message,
                        "`labfabric limits list` shows them.",
                    )
                })?;
            }
            AccessChange::Override(new) => {
                let stands = |held: &Override| {
                    held.expires_at > now
                        && (&held.principal, &held.device_id, held.command_id)
                            != (&new.principal, &new.device_id, new.command_id)
                };
                let standing = self.overrides.iter().filter(|held| stands(held));
                check_room(standing.count(), MAX_OVERRIDES, "overrides")?;
                self.overrides.retain(stands);
                self.overrides.push(new);
            }
        }
        Ok(Outcome::Done)
    }
}

impl State {
    pub(super) fn change_access(
        &mut self,
        change: AccessChange,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let revoked = match &change {
            AccessChange::RevokeToken(id) => Some(self.access.token(id)?.clone()),
            _ => None,
        };
        let at_work = match &change {
            AccessChange::SignIn(SignInChange::Add(..)) => {
                self.tokens_at_work(self.time).cloned().collect()
            }
            _ => BTreeSet::new(),
        };
        let outcome = Arc::make_mut(&mut self.access).apply(change, &at_work, self.time)?;
        effects.changed.insert(RowKey::Access);
        if let Some(token) = revoked.filter(|_| outcome == Outcome::Done) {
            for session in self.sessions_ending_with(&token, self.time) {
                let cause = Cause::new("its token was revoked");
                self.change_session(SessionChange::Abandon(session, cause), effects)?;
            }
            if token.is_operators() {
                self.withdraw_signoffs(&token.principal.id, effects);
            }
        }
        Ok(outcome)
    }

    /// The sessions that end if the token is revoked: those that it opened, or all of its
    /// principal's if it is their last token. A session's work, leases and permits end with it.
    pub fn sessions_ending_with(&self, token: &Token, now: Timestamp) -> Vec<SessionId> {
        let (id, principal) = (&token.token_id, &token.principal.id);
        let is_last = (self.access.live_tokens(now))
            .all(|it| it.token_id == *id || it.principal.id != *principal);
        let is_own = |it: &Session| is_last && it.principal.id == *principal;
        (self.sessions.iter())
            .filter(|it| it.remaining(now).is_ok() && (is_own(it) || token.opened(it)))
            .map(|it| it.id.clone())
            .collect()
    }

    /// A command id acts once, so an override is of no use after its command has.
    pub(super) fn spend_override(
        &mut self,
        device: &DeviceId,
        id: CommandId,
        effects: &mut Effects,
    ) {
        let is_spent = |held: &Override| held.command_id == id && held.device_id == *device;
        if self.access.overrides.iter().any(is_spent) {
            let overrides = &mut Arc::make_mut(&mut self.access).overrides;
            overrides.retain(|held| !is_spent(held));
            effects.changed.insert(RowKey::Access);
        }
    }
}
