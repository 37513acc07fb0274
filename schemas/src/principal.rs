//! Who acts.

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
        ] {
            assert!(check(id).is_err(), "{id}");
        }
    }
}
