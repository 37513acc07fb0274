//! From the provider's claims to a principal.

use std::collections::BTreeSet;
use std::sync::Arc;

use fabric_access::group_name;
use fabric_config::SignInTable;
use fabric_schemas::principal::{Person, Principal, PrincipalKind, TAG_DIGITS};
use fabric_schemas::{Code, Digest, MhsError, Object, Timestamp};
use serde_json::Value;

use crate::OidcError;
use crate::tokens::{invalid, missing, text, time};

const MAX_GROUPS: usize = 1024;
const MAX_GROUP_BYTES: usize = 256;
/// OpenID Connect Core, section 2.
const MAX_SUBJECT_BYTES: usize = 255;
const MAX_NAME_CHARS: usize = 100;
/// Of a user name or a client's id, in a principal's id.
const MAX_WORD_CHARS: usize = 64;

/// What the provider says of a person.
pub struct Account {
    pub person: Arc<Person>,
    /// As grants name them.
    pub groups: BTreeSet<String>,
    /// None for somebody who is in no group that may sign in.
    pub kind: Option<PrincipalKind>,
    pub signed_in_at: Option<Timestamp>,
}

impl Account {
    pub(crate) fn of(claims: &Object, settings: &SignInTable) -> Result<Self, OidcError> {
        let subject = text(claims, "sub").filter(|it| it.len() <= MAX_SUBJECT_BYTES);
        let subject = subject.ok_or_else(|| missing("sub"))?;
        let user =
            (text(claims, "preferred_username").or(text(claims, "email"))).unwrap_or(subject);
        let name = text(claims, "name").unwrap_or(user).chars();
        let tag = Digest::of_json(&[settings.issuer.as_str(), subject]).hex();
        let person = Person {
            id: format!("person:{}~{}", word(user), &tag[..TAG_DIGITS]),
            issuer: settings.issuer.clone(),
            subject: subject.to_owned(),
            name: name
                .filter(|c| !c.is_control())
                .take(MAX_NAME_CHARS)
                .collect(),
        };

        let groups: Vec<&str> = match groups_claim(claims, settings) {
            Some(Value::Array(groups)) => groups.iter().filter_map(Value::as_str).collect(),
            Some(Value::String(group)) => vec![group.as_str()],
            _ => Vec::new(),
        };
        // Leaving one out could lift a `deny`.
        if groups.len() > MAX_GROUPS || groups.iter().any(|it| it.len() > MAX_GROUP_BYTES) {
            let why = format!("it may list {MAX_GROUPS} groups of up to {MAX_GROUP_BYTES} bytes");
            return Err(invalid("too_many_groups", why));
        }
        let is_in = |listed: &[String]| listed.iter().any(|it| groups.contains(&it.as_str()));
        let kind = match is_in(&settings.operators) {
            true => Some(PrincipalKind::Operator),
            false => is_in(&settings.users).then_some(PrincipalKind::Human),
        };
        Ok(Self {
            person: Arc::new(person),
            groups: groups.into_iter().map(group_name).collect(),
            kind,
            signed_in_at: time(claims, "auth_time"),
        })
    }

    pub fn principal(&self) -> Result<Principal, MhsError> {
        let kind = self.kind.ok_or_else(|| {
            let (name, count) = (&self.person.name, self.groups.len());
            let message = format!(
                "{name} is in no group that may use this facility; the provider has them in {count} other group(s)"
            );
            MhsError::new(Code::Forbidden, message)
                .reason("not_admitted")
                .remedy("Ask to be put in one of the groups that `[sign_in]` lists.")
        })?;
        let mut principal = Principal::new(&self.person.id, kind);
        principal.person = Some(self.person.clone());
        Ok(principal)
    }

    /// The person's agent at the host `client`. It is an agent whatever the person is.
    pub fn agent(&self, client: &str) -> Result<Principal, MhsError> {
        Ok(self.principal()?.into_agent(&word(client)))
    }
}

/// A claim's own name may have dots too, as a URL has.
pub fn groups_claim<'a>(claims: &'a Object, settings: &SignInTable) -> Option<&'a Value> {
    claims.get(&settings.groups_claim).or_else(|| {
        let mut path = settings.groups_claim.split('.');
        let outermost = claims.get(path.next()?)?;
        path.try_fold(outermost, |value, name| value.get(name))
    })
}

/// `text`, as far as a principal's id can hold it.
fn word(text: &str) -> String {
    let plain = |c: char| match c.is_ascii_alphanumeric() || "@.-_".contains(c) {
        true => c,
        false => '_',
    };
    text.chars().map(plain).take(MAX_WORD_CHARS).collect()
}
