//! Who acts.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::secrets::redact;

const MAX_NAME_BYTES: usize = 200;
/// The names under which members, benches and rules stand in the record.
const OWN_NAMES: [&str; 5] = [
    "control:",
    "bench:",
    "operator:bench/",
    "service:bench/",
    "grant:",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PrincipalKind {
    /// A person who may also approve, grant, reset hardware and settle unknown outcomes.
    Operator,
    Human,
    Agent,
    Service,
}

/// An authenticated caller. It always comes from a token, never from a request.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Principal {
    pub id: String,
    pub kind: PrincipalKind,
    /// Whom the identity provider vouched for: the caller, or the person that an agent acts for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub person: Option<Arc<Person>>,
}

/// Somebody whom the identity provider knows. Names change, so only `issuer` and `subject` tell
/// whether two are the same.
#[derive(Clone, Debug, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Person {
    /// The person's own id as a principal, such as `person:alice~3f9a2c1e04b7`.
    pub id: String,
    pub issuer: String,
    pub subject: String,
    pub name: String,
}

impl Person {
    pub fn is(&self, other: &Self) -> bool {
        (&self.issuer, &self.subject) == (&other.issuer, &other.subject)
    }
}

impl PartialEq for Person {
    fn eq(&self, other: &Self) -> bool {
        self.is(other)
    }
}

impl Hash for Person {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.issuer, &self.subject).hash(state);
    }
}

/// How many hex digits end a person's id. They come from the issuer and the subject.
pub const TAG_DIGITS: usize = 12;

/// The end of a person's id, from its `~` on. It stays when the person's user name changes.
pub fn person_tag(id: &str) -> Option<&str> {
    let tag = &id[id.rfind('~')?..];
    let digits = &tag[1..];
    (digits.len() == TAG_DIGITS && digits.bytes().all(|b| b.is_ascii_hexdigit())).then_some(tag)
}

impl Principal {
    pub fn new(id: impl Into<String>, kind: PrincipalKind) -> Self {
        Self {
            id: id.into(),
            kind,
            person: None,
        }
    }

    /// The person whose rights an agent borrows.
    pub fn acts_for(&self) -> Option<&Person> {
        self.person.as_deref().filter(|_| !self.is_person())
    }

    /// The agent that acts for this person at the host `client`. Any other principal stays as it is.
    pub fn into_agent(mut self, client: &str) -> Self {
        if self.is_person() && self.person.is_some() {
            self.id = format!("{}/{client}", self.id.replacen("person:", "agent:", 1));
            self.kind = PrincipalKind::Agent;
        }
        self
    }

    pub fn is_operator(&self) -> bool {
        self.kind == PrincipalKind::Operator
    }

    pub fn is_person(&self) -> bool {
        matches!(self.kind, PrincipalKind::Operator | PrincipalKind::Human)
    }

    /// Whether a token may be issued under this name.
    pub fn check(&self) -> Result<(), String> {
        check_pattern(&self.id)?;
        if self.id.contains('*') {
            return Err("a principal's id holds no `*`".to_owned());
        }
        if self.person.is_some() || self.id.split('/').any(|it| person_tag(it).is_some()) {
            return Err("only the identity provider can name a person in this way".to_owned());
        }
        match OWN_NAMES.iter().find(|own| self.id.starts_with(**own)) {
            Some(own) => Err(format!(
                "ids that start with `{own}` are the facility's own"
            )),
            None => Ok(()),
        }
    }
}

/// A principal as the specification writes it: an operator is a `human` with a role (CORE-150).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WirePrincipal {
    pub id: String,
    pub kind: PrincipalKind,
    #[serde(rename = "x-meta", default)]
    pub meta: PrincipalMeta,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PrincipalMeta {
    #[serde(default)]
    pub authenticated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// Who it is, if the identity provider vouched for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub person: Option<Arc<Person>>,
    /// The person that an agent acts for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acts_for: Option<Arc<Person>>,
}

impl From<&Principal> for WirePrincipal {
    fn from(principal: &Principal) -> Self {
        let (kind, role) = match principal.kind {
            PrincipalKind::Operator => (PrincipalKind::Human, Some("operator".to_owned())),
            kind => (kind, None),
        };
        Self {
            id: principal.id.clone(),
            kind,
            meta: PrincipalMeta {
                authenticated: true,
                role,
                person: principal.person.clone().filter(|_| principal.is_person()),
                acts_for: principal.person.clone().filter(|_| !principal.is_person()),
            },
        }
    }
}

/// Plain ASCII, so that no two names look alike to an operator.
pub fn check_pattern(text: &str) -> Result<(), String> {
    if !(1..=MAX_NAME_BYTES).contains(&text.len()) || !text.bytes().all(|b| b.is_ascii_graphic()) {
        return Err(format!(
            "write 1 to {MAX_NAME_BYTES} ASCII letters, digits and marks, with no space"
        ));
    }
    if redact(text) != text {
        return Err("this is a token, and a name stands in the record".to_owned());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobody_can_be_named_as_a_pattern_or_as_the_facility_itself() {
        let check = |id: &str| Principal::new(id, PrincipalKind::Agent).check();
        assert_eq!(check("agent:pipetting-2@lab"), Ok(()));
        for id in [
            "",
            "agent:*",
            "a b",
            "оperator:a",
            "operator:bench/b1",
            "control:c1",
            "person:alice~3f9a2c1e04b7",
            "agent:alice~3f9a2c1e04b7/host",
        ] {
            assert!(check(id).is_err(), "{id}");
        }
    }
}
