//! Tokens that rest on the identity provider's word.
//!
//! A sign-in is a [`Token`] with no expiry, so sessions, plans and revocation treat it like any
//! other, and no work ends with one of the provider's own tokens. What does run out is the
//! provider's [`Confirmation`], which members renew for as long as the sign-in is in use.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_access::session::Sessions;
use fabric_schemas::principal::{Person, Principal};
use fabric_schemas::{Code, Digest, MhsError, Name, Timestamp, TokenId};
use serde::{Deserialize, Serialize};

use super::access::check_room;
use super::limits::{FORGET_IDLE_SIGN_INS, MAX_SIGN_INS, MAX_SIGN_INS_EACH, RECHECK_CLAIM};
use super::{Access, Outcome, Token};

#[derive(Clone, Serialize, Deserialize)]
pub struct SignIn {
    pub confirmation: Confirmation,
    /// For an agent, its host's client id at the provider. Its bearer token is the newest access
    /// token that the host has shown.
    pub client: Option<String>,
    pub claim: Option<RecheckClaim>,
    /// Its bearer token is refused. A plan that it submitted goes on.
    pub signed_out: bool,
}

/// What the provider last said.
#[derive(Clone, Serialize, Deserialize)]
pub struct Confirmation {
    /// As grants name them: `group:NAME`.
    pub groups: BTreeSet<String>,
    pub at: Timestamp,
    pub good_until: Timestamp,
    /// When the person last proved who they are.
    pub signed_in_at: Option<Timestamp>,
    /// Encrypted under a key that only the bearer token gives, so a stolen disk or backup does not
    /// have it. Empty for an agent, whose host keeps its own.
    pub refresh_token: Vec<u8>,
}

/// A provider may take the second use of a refresh token for theft, and end the sign-in. So only
/// the member that holds this claim uses it.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecheckClaim {
    pub member: Name,
    pub until: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignInChange {
    /// An agent that has a sign-in keeps that one, with its sessions, under the new hash.
    Add(Digest, Token),
    /// Fails unless the confirmation is still the one from this time.
    Claim(TokenId, Name, Timestamp),
    Confirm(TokenId, Confirmation),
    SignOut(TokenId),
}

impl SignIn {
    /// After a correction of the facility's time.
    pub(super) fn move_back(&mut self, by: Duration) {
        let said = &mut self.confirmation;
        (said.at, said.good_until) = (said.at.minus(by), said.good_until.minus(by));
        said.signed_in_at = said.signed_in_at.map(|at| at.minus(by));
        self.claim = None;
    }
}

impl Token {
    pub fn signed_in(
        token_id: TokenId,
        principal: Principal,
        client: Option<String>,
        confirmation: Confirmation,
    ) -> Self {
        let mut token = Self::lasting(token_id, principal, confirmation.at);
        token.sign_in = Some(Box::new(SignIn {
            confirmation,
            client,
            claim: None,
            signed_out: false,
        }));
        token
    }

    /// Whether a session or a plan rests on it.
    pub fn has_work(&self, sessions: &Sessions, now: Timestamp) -> bool {
        (sessions.iter()).any(|it| self.opened(it) && it.remaining(now).is_ok())
    }

    fn belongs_to(&self, person: &Person) -> bool {
        self.principal.person.as_deref() == Some(person)
    }
}

impl Access {
    /// The sign-in of the person's agent at this host: the live one, or else the last to be revoked.
    pub fn agent_of(&self, person: &Person, client: &str) -> Option<&Token> {
        let is_at_host = |it: &SignIn| it.client.as_deref() == Some(client);
        (self.tokens.values())
            .filter(|it| it.belongs_to(person) && it.sign_in.as_deref().is_some_and(is_at_host))
            .max_by_key(|it| (it.revoked_at.is_none(), it.revoked_at))
    }

    pub(super) fn change_sign_in(
        &mut self,
        change: SignInChange,
        sessions: &Sessions,
        now: Timestamp,
    ) -> Result<Outcome, MhsError> {
        match change {
            SignInChange::Add(hash, token) => return self.add_sign_in(hash, token, sessions, now),
            SignInChange::Confirm(id, confirmation) => return self.confirm(&id, confirmation, now),
            SignInChange::Claim(id, member, confirmed_at) => {
                let sign_in = self.live_sign_in(&id, now)?;
                let claim = sign_in.claim.as_ref();
                let is_taken = claim.is_some_and(|it| it.member != member && it.until > now);
                if is_taken || sign_in.confirmation.at != confirmed_at {
                    let message = "another member is asking the identity provider";
                    return Err(MhsError::new(Code::Unavailable, message));
                }
                let until = now.plus(RECHECK_CLAIM);
                sign_in.claim = Some(RecheckClaim { member, until });
            }
            SignInChange::SignOut(id) => self.live_sign_in(&id, now)?.signed_out = true,
        }
        Ok(Outcome::Done)
    }

    fn live_sign_in(&mut self, id: &TokenId, now: Timestamp) -> Result<&mut SignIn, MhsError> {
        self.token(id)?.check(now)?;
        let token = self.tokens.values_mut().find(|it| it.token_id == *id);
        let sign_in = token.and_then(|it| it.sign_in.as_deref_mut());
        sign_in.ok_or_else(not_a_sign_in)
    }

    fn add_sign_in(
        &mut self,
        hash: Digest,
        token: Token,
        sessions: &Sessions,
        now: Timestamp,
    ) -> Result<Outcome, MhsError> {
        let (Some(person), Some(new)) = (&token.principal.person, &token.sign_in) else {
            return Err(not_a_sign_in());
        };
        let held = (new.client.as_ref()).and_then(|client| self.agent_of(person, client));
        match held.cloned() {
            Some(held) if held.revoked_at.is_none() => {
                let outcome = self.confirm(&held.token_id, new.confirmation.clone(), now)?;
                if outcome == Outcome::Done {
                    let confirmed = self.token(&held.token_id)?.clone();
                    self.tokens.retain(|_, it| it.token_id != held.token_id);
                    self.tokens.insert(hash, confirmed);
                }
                return Ok(outcome);
            }
            Some(held) if held.revoked_at >= Some(new.confirmation.at) => held.check(now)?,
            _ => {}
        }
        self.make_room(person, sessions, now)?;
        self.tokens.insert(hash, token);
        Ok(Outcome::Done)
    }

    /// Forgets sign-ins that no work rests on: those that are over, and as many of the person's
    /// own as the new one needs.
    fn make_room(
        &mut self,
        person: &Person,
        sessions: &Sessions,
        now: Timestamp,
    ) -> Result<(), MhsError> {
        let (mut over, mut idle) = (Vec::new(), Vec::new());
        let (mut all, mut own) = (0, 0_usize);
        for (hash, token) in &self.tokens {
            let Some(sign_in) = &token.sign_in else {
                continue;
            };
            let used_at = token.revoked_at.unwrap_or(sign_in.confirmation.at);
            // A revoked one stays, so that benches which were away still hear of it.
            let has_left = sign_in.signed_out && token.revoked_at.is_none();
            let is_over = has_left || used_at.plus(FORGET_IDLE_SIGN_INS) <= now;
            if is_over && !token.has_work(sessions, now) {
                over.push(*hash);
                continue;
            }
            all += 1;
            if token.belongs_to(person) {
                own += 1;
                idle.extend((!token.has_work(sessions, now)).then_some((used_at, *hash)));
            }
        }
        idle.sort();
        idle.truncate((own + 1).saturating_sub(MAX_SIGN_INS_EACH));
        check_room(
            own - idle.len(),
            MAX_SIGN_INS_EACH,
            "sign-ins of yours with work under way",
        )?;
        check_room(all - idle.len(), MAX_SIGN_INS, "sign-ins")?;
        for hash in over.iter().chain(idle.iter().map(|(_, hash)| hash)) {
            self.tokens.remove(hash);
        }
        Ok(())
    }

    fn confirm(
        &mut self,
        id: &TokenId,
        new: Confirmation,
        now: Timestamp,
    ) -> Result<Outcome, MhsError> {
        let sign_in = self.live_sign_in(id, now)?;
        if new.at < sign_in.confirmation.at {
            return Ok(Outcome::Unchanged);
        }
        let (groups, at) = (new.groups.clone(), new.at);
        let former = std::mem::replace(&mut sign_in.confirmation, new).groups;
        sign_in.claim = None;
        if former == groups {
            return Ok(Outcome::Done);
        }
        // A new group may be one that is denied something, so any change can cost a right.
        self.raise_rights_version(now);

        // Nobody may be asking about the person's other sign-ins, such as an agent's that has left
        // a plan running. They lose the same groups.
        let lost = &former - &groups;
        let person = self.token(id)?.principal.person.clone();
        let own = (self.tokens.values_mut()).filter(|it| it.principal.person == person);
        for other in own.filter_map(|it| it.sign_in.as_mut()) {
            if other.confirmation.at <= at {
                other.confirmation.groups = &other.confirmation.groups - &lost;
            }
        }
        Ok(Outcome::Done)
    }
}

fn not_a_sign_in() -> MhsError {
    MhsError::new(
        Code::InvalidParams,
        "this token does not come from a sign-in",
    )
}
