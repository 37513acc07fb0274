//! Who is calling, and what they were granted.

mod caller;
mod grant;
mod grants;
mod patterns;
#[cfg(test)]
mod rights_tests;
mod secrets;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::caller::{Caller, Credential};
pub use self::grant::{Grant, GrantEffect, Scope, check_pattern};
pub use self::grants::Grants;
pub use self::secrets::{holds_token, redact, redact_value};
use crate::Digest;
use crate::ids::random_bytes;
use crate::stop::MAX_REASON_CHARS;

const MAX_NAME_BYTES: usize = 200;
/// The names under which members, benches and rules stand in the record.
const OWN_NAMES: [&str; 5] = [
    "control:",
    "bench:",
    "operator:bench/",
    "service:bench/",
    "grant:",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrincipalKind {
    /// A person who may also approve, grant, reset hardware and settle unknown outcomes.
    Operator,
    Human,
    Agent,
    Service,
}

/// An authenticated caller. It always comes from a token, never from a request.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Principal {
    pub id: String,
    pub kind: PrincipalKind,
}

impl Principal {
    pub fn new(id: impl Into<String>, kind: PrincipalKind) -> Self {
        let id = id.into();
        Self { id, kind }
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
        match OWN_NAMES.iter().find(|own| self.id.starts_with(**own)) {
            Some(own) => Err(format!(
                "ids that start with `{own}` are the facility's own"
            )),
            None => Ok(()),
        }
    }
}

/// A principal as the specification writes it: an operator is a `human` with a role (CORE-150).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WirePrincipal {
    pub id: String,
    pub kind: PrincipalKind,
    #[serde(rename = "x-meta", default)]
    pub meta: PrincipalMeta,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrincipalMeta {
    #[serde(default)]
    pub authenticated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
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
            },
        }
    }
}

/// Why someone did something, as it stands in the record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Reason(String);

impl TryFrom<String> for Reason {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().chars().count() {
            1..=MAX_REASON_CHARS => Ok(Self(redact(text.trim()))),
            _ => Err(format!(
                "give a reason of 1 to {MAX_REASON_CHARS} characters"
            )),
        }
    }
}

impl Default for Reason {
    fn default() -> Self {
        Self("no reason given".to_owned())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A new bearer token: 256 random bits. Only its [`token_hash`] is ever stored.
pub fn generate_token() -> String {
    format!("lf_{}", hex::encode(random_bytes::<32>()))
}

pub fn token_hash(token: &str) -> Digest {
    Digest::of_bytes(token.as_bytes())
}

/// Whether `text` matches `pattern`, in which `*` stands for any text.
pub fn glob(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text
        .strip_prefix(head)
        .and_then(|text| text.strip_suffix(tail));
    inner.is_some_and(|inner| {
        let mut pieces = middle.split('*');
        pieces
            .try_fold(inner, |left, piece| Some(left.split_once(piece)?.1))
            .is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, text, matches) in [
            ("*", "", true),
            ("*/register", "b1/register", true),
            ("cap.world.*.v1", "cap.world.step.v1", true),
            ("a*b*c*d", "acbd", false),
            ("ab*ba", "aba", false),
            ("b1", "b10", false),
        ] {
            assert_eq!(glob(pattern, text), matches, "{pattern} on {text}");
        }
    }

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
        ] {
            assert!(check(id).is_err(), "{id}");
        }
    }
}
