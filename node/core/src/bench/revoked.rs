//! The tokens that the cluster has revoked. A member that missed a revocation still forwards that
//! token's calls, so the bench keeps the list itself.

use fabric_proto::bench::Revocations;
use fabric_schemas::{Code, MhsError, TokenId};

use crate::journal::Entry;

/// As many as the cluster can hold at once, twice over. Past it, the oldest makes way.
const MAX_REVOKED: usize = 8192;

pub struct Revoked {
    tokens: Revocations,
    /// How often `tokens` has changed in this run.
    version: u64,
    saved_version: u64,
}

impl Revoked {
    pub fn new(tokens: Revocations) -> Self {
        Self {
            tokens,
            version: 0,
            saved_version: 0,
        }
    }

    pub fn check(&self, token: &TokenId) -> Result<(), MhsError> {
        let Some(at) = self.tokens.get(token) else {
            return Ok(());
        };
        let message = format!("the token was revoked at {at}");
        Err(MhsError::new(Code::Unauthenticated, message).reason("token_revoked"))
    }

    /// The tokens are refused from now on. Unless the disk has them all, this returns what to
    /// write, and its version.
    pub fn add(&mut self, told: Revocations) -> Option<(Entry, u64)> {
        let known = self.tokens.len();
        self.tokens.extend(told);
        self.version += u64::from(self.tokens.len() > known);
        if self.tokens.len() > MAX_REVOKED {
            let mut by_age: Vec<_> = std::mem::take(&mut self.tokens).into_iter().collect();
            by_age.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
            self.tokens = by_age.into_iter().take(MAX_REVOKED).collect();
        }
        let is_unsaved = self.saved_version < self.version;
        is_unsaved.then(|| (Entry::Revoked(self.tokens.clone()), self.version))
    }

    pub fn note_saved(&mut self, version: u64) {
        self.saved_version = self.saved_version.max(version);
    }
}

#[cfg(test)]
mod tests {
    use fabric_schemas::Timestamp;

    use super::*;

    #[test]
    fn the_oldest_revocation_makes_way() {
        let ids: Vec<_> = (0..=MAX_REVOKED).map(|_| TokenId::generate()).collect();
        let mut revoked = Revoked::new(Revocations::new());
        let times = (0..).map(Timestamp::from_ms);
        revoked.add(ids.iter().cloned().zip(times).collect());
        assert_eq!(revoked.tokens.len(), MAX_REVOKED);
        assert!(!revoked.tokens.contains_key(&ids[0]));
    }
}
