//! Principals, their tokens and their grants.

use std::collections::BTreeMap;

use fabric_schemas::Digest;
use fabric_schemas::access::{Caller, Grant, Principal, token_hash};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    /// By the hash of the bearer token, which itself is stored nowhere.
    tokens: BTreeMap<Digest, Token>,
    grants: Vec<Grant>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Token {
    principal: Principal,
}

impl Access {
    pub fn add(&mut self, principal: Principal, token: &str, grants: Vec<Grant>) {
        self.tokens.insert(token_hash(token), Token { principal });
        self.grants.extend(grants);
    }

    pub fn caller(&self, token_hash: &Digest) -> Option<Caller> {
        let token = self.tokens.get(token_hash)?;
        Some(Caller::new(token.principal.clone(), &self.grants))
    }
}
