//! Tokens that rest on the identity provider's word.
//!
//! A sign-in is a [`Token`] with no expiry, so sessions, plans and revocation treat it like any
//! other, and no work ends with one of the provider's own tokens. What does run out is the
//! provider's [`Confirmation`], which members renew for as long as the sign-in is in use.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_schemas::principal::{Person, Principal};
use fabric_schemas::{Code, Digest, MhsError, Name, Timestamp, TokenId};
use serde::{Deserialize, Serialize};

use super::access::check_room;
use super::limits::{FORGET_IDLE_SIGN_INS, MAX_SIGN_INS, MAX_SIGN_INS_EACH, RECHECK_CLAIM};
use super::{Access, Outcome, State, Token};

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

    /// When any of the person's sign-ins was last revoked.
    pub fn last_revocation(&self, person: &Person) -> Option<Timestamp> {
        let own = self.tokens.values().filter(|it| it.belongs_to(person));
        own.filter_map(|it| it.revoked_at).max()
    }

    pub(super) fn change_sign_in(
        &mut self,
        change: SignInChange,
        at_work: &BTreeSet<TokenId>,
        now: Timestamp,
    ) -> Result<Outcome, MhsError> {
        match change {
            SignInChange::Add(hash, token) => return self.add_sign_in(hash, token, at_work, now),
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
        at_work: &BTreeSet<TokenId>,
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
        let own = self.tokens.values().filter(|it| it.belongs_to(person));
        let alike =
            (own.filter_map(|it| it.sign_in.as_deref())).filter(|it| it.client == new.client);
        let latest = alike.map(|it| &it.confirmation).max_by_key(|it| it.at);
        let former = latest.filter(|it| it.at <= new.confirmation.at).cloned();
        self.make_room(person, at_work, now)?;
        if let Some(former) = former {
            self.spread_groups(person, &former.groups, &new.confirmation, now);
        }
        self.tokens.insert(hash, token);
        Ok(Outcome::Done)
    }

    /// Forgets sign-ins that no work rests on: those that are over, and as many of the person's
    /// own as the new one needs.
    fn make_room(
        &mut self,
        person: &Person,
        at_work: &BTreeSet<TokenId>,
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
            let is_idle = !at_work.contains(&token.token_id);
            if is_over && is_idle {
                over.push(*hash);
                continue;
            }
            all += 1;
            if token.belongs_to(person) {
                own += 1;
                idle.extend(is_idle.then_some((used_at, *hash)));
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
        let former = std::mem::replace(&mut sign_in.confirmation, new.clone()).groups;
        sign_in.claim = None;
        let person = self.token(id)?.principal.person.clone();
        let person = person.ok_or_else(not_a_sign_in)?;
        self.spread_groups(&person, &former, &new, now);
        Ok(Outcome::Done)
    }

    /// Nobody may be asking about the person's other sign-ins, such as an agent's that has left a
    /// plan running. They get the same change. It is not the whole list, because a provider may
    /// show each client other groups.
    fn spread_groups(
        &mut self,
        person: &Person,
        former: &BTreeSet<String>,
        new: &Confirmation,
        now: Timestamp,
    ) {
        if *former == new.groups {
            return;
        }
        // A new group may be one that is denied something, so any change can cost a right.
        self.raise_rights_version(now);
        let (lost, gained) = (former - &new.groups, &new.groups - former);
        let own = self.tokens.values_mut().filter(|it| it.belongs_to(person));
        for other in own.filter_map(|it| it.sign_in.as_mut()) {
            let said = &mut other.confirmation;
            if said.at <= new.at {
                said.groups.retain(|group| !lost.contains(group));
                said.groups.extend(gained.iter().cloned());
            }
        }
    }
}

impl State {
    /// The tokens that a session or a plan rests on. A plan that waits to start has no session yet.
    pub fn tokens_at_work(&self, now: Timestamp) -> impl Iterator<Item = &TokenId> {
        let open = (self.sessions.iter()).filter(move |it| it.remaining(now).is_ok());
        let plans = self.plans.values().filter(|it| it.is_live());
        (open.map(|it| &it.opened_with))
            .chain(plans.map(|it| &it.spec.session.opened_with))
            .filter_map(|it| it.token_id.as_ref())
    }
}

fn not_a_sign_in() -> MhsError {
    MhsError::new(
        Code::InvalidParams,
        "this token does not come from a sign-in",
    )
}
