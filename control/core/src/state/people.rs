//! Who counts as another person, and when a sign-in is fresh enough to sign with.

use fabric_access::{Caller, Holder};
use fabric_evidence::signature::{Meaning, PersonalSignature};
use fabric_schemas::{Code, MhsError, Timestamp};

use super::limits::SIGN_IN_IS_FRESH;
use super::{Access, Approval, State};

fn sign_in_again(message: impl Into<String>) -> MhsError {
    MhsError::new(Code::Forbidden, message)
        .reason("fresh_sign_in_required")
        .remedy("Sign in again, with `labfabric login --fresh`, and repeat the call.")
}

impl Access {
    /// Refuses a token in the name of another person, whose name would then stand under its acts.
    pub fn check_name_is_free(&self, name: &str, issuer: &Holder) -> Result<(), MhsError> {
        let mut named = self.tokens.values().filter(|it| it.principal.id == name);
        let is_anothers = named.any(|token| {
            let (principal, holder) = (&token.principal, token.holder());
            principal.is_person() && holder == Holder::of(principal) && holder != *issuer
        });
        if !is_anothers {
            return Ok(());
        }
        let message = format!("{name} is another person, and this token would count as {issuer}");
        let remedy = "Choose another name. With the root key, `labfabric people add` gives that person a new token.";
        Err(MhsError::new(Code::Forbidden, message)
            .reason("another_person")
            .remedy(remedy))
    }

    /// One sign-in signs one thing, so a browser that was left open signs nothing more.
    pub(super) fn spend_sign_in(
        &mut self,
        holder: Holder,
        signed_in_at: Timestamp,
        now: Timestamp,
    ) -> Result<(), MhsError> {
        let is_stale = |at: Timestamp| now.since(at) > SIGN_IN_IS_FRESH;
        if is_stale(signed_in_at) {
            let minutes = SIGN_IN_IS_FRESH.as_secs() / 60;
            let message = format!("signing needs a sign-in of the last {minutes} minutes");
            return Err(sign_in_again(message));
        }
        let mut spent = self.spent_sign_ins.iter();
        if spent.any(|(who, at)| *who == holder && *at >= signed_in_at) {
            return Err(sign_in_again("each signature needs a sign-in of its own"));
        }
        (self.spent_sign_ins).retain(|(who, at)| *who != holder && !is_stale(*at));
        self.spent_sign_ins.push((holder, signed_in_at));
        Ok(())
    }
}

/// What the record says of a caller who signs.
pub fn signature(caller: &Caller, meaning: Meaning, at: Timestamp) -> PersonalSignature {
    let principal = &caller.principal;
    let name = principal.person.as_ref().map(|person| &person.name);
    let is_issued = caller.holder != Holder::of(principal);
    PersonalSignature {
        name: name.unwrap_or(&principal.id).clone(),
        counts_as: is_issued.then(|| caller.holder.to_string()),
        at,
        meaning,
        // The provider's clock may be a little ahead.
        signed_in_at: caller.signed_in_at.map(|it| it.min(at)),
    }
}

impl State {
    /// Whether it has dual control or fresh sign-ins, which one operator must not get around.
    pub fn relies_on_people(&self) -> Result<bool, MhsError> {
        let is_dual = self.access.grants.iter().any(|it| it.approvers() > 1);
        Ok(is_dual || self.facility()?.settings.fresh_sign_in)
    }

    /// The time of the sign-in that the caller must spend to sign, if the facility requires one.
    pub fn sign_in_to_spend(&self, caller: &Caller) -> Result<Option<Timestamp>, MhsError> {
        if !self.facility()?.settings.fresh_sign_in {
            return Ok(None);
        }
        let message = "this facility takes a signature only from a person who has just signed in";
        if caller.principal.person.is_none() {
            let error = MhsError::new(Code::Forbidden, message).reason("sign_in_required");
            return Err(error.remedy("Sign in with the identity provider, in place of a token."));
        }
        let signed_in_at = caller.signed_in_at.ok_or_else(|| sign_in_again(message))?;
        Ok(Some(signed_in_at))
    }

    /// Refuses an approver who asked for the approval, or who has given it.
    pub fn check_approver(
        &self,
        approval: &Approval,
        by: &str,
        holder: Option<&Holder>,
    ) -> Result<(), MhsError> {
        let refuse = |reason, message| {
            let remedy = "Ask another operator: see docs/people.md for who counts as one.";
            Err(MhsError::new(Code::Forbidden, message)
                .reason(reason)
                .remedy(remedy))
        };
        // An entry of release 0.1.0 has no holder, and is held to that release's rule: names alone.
        let same_as = |name: &str, other: Option<&Holder>| match name == by {
            true => Some(String::new()),
            false => self.why_one_person(holder?, other?),
        };
        let asked = &approval.permit_request;
        if let Some(why) = same_as(&asked.subject.principal, asked.requester.as_ref()) {
            let message = format!("nobody approves their own request{why}");
            return refuse("own_request", message);
        }
        for given in &approval.approved_by {
            let giver = (given.holder.clone()).unwrap_or_else(Holder::of_first_release);
            if let Some(why) = same_as(&given.by, Some(&giver)) {
                let message = format!(
                    "{} has approved, and another person must too{why}",
                    given.by
                );
                return refuse("second_operator_required", message);
            }
        }
        Ok(())
    }

    /// The end of a sentence that says why these may be one person. None if they are known to be two.
    ///
    /// The root key's holder tells operators apart, and a provider tells its accounts apart.
    /// Neither knows the other's people, so only the facility's settings can compare the two.
    fn why_one_person(&self, one: &Holder, other: &Holder) -> Option<String> {
        if one == other {
            return Some(format!(": both count as {one}"));
        }
        let (first, second) = (self.account_of(one), self.account_of(other));
        if one.issuer != other.issuer && first.issuer != second.issuer {
            return Some(format!(
                ": {one} may be {other}, as long as the setting `operator_accounts` does not tell them apart"
            ));
        }
        (first == second).then(|| format!(": {one} is {other}"))
    }

    /// The holder's account at the provider, if the settings name one. Otherwise the holder itself.
    fn account_of(&self, holder: &Holder) -> Holder {
        let facility = self.facility.as_ref().filter(|_| holder.issuer.is_none());
        match facility.and_then(|it| it.settings.operator_accounts.get(&holder.name)) {
            Some(account) => Holder {
                name: account.subject.clone(),
                issuer: Some(account.issuer.clone()),
            },
            None => holder.clone(),
        }
    }
}
