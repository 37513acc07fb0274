//! The person behind a token, for the rules that need two people.

use std::fmt;

use fabric_schemas::principal::Principal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Whom a token counts as. An operator sees each token that it issues, and may keep a copy, so
/// such a token has its issuer's holder whatever name it bears.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    /// The name that the root key's holder gave the person, or their subject at the provider.
    pub name: String,
    /// The provider that vouches for the person, if one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issuer: Option<String>,
}

impl Holder {
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            issuer: None,
        }
    }

    /// For a principal that no operator issued: it was founded, or it signed in.
    pub fn of(principal: &Principal) -> Self {
        match &principal.person {
            Some(person) => Self {
                name: person.subject.clone(),
                issuer: Some(person.issuer.clone()),
            },
            None => Self::named(&principal.id),
        }
    }

    /// Release 0.1.0 founded one operator, from whom all of its tokens descend.
    pub fn of_first_release() -> Self {
        Self::named("operator:local")
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.issuer {
            Some(issuer) => write!(f, "{} at {issuer}", self.name),
            None => f.write_str(&self.name),
        }
    }
}
