//! The tokens that the cluster has revoked. A member that missed a revocation still forwards that
//! token's calls, so the bench keeps the list itself.

use fabric_proto::bench::Revocations;
use fabric_schemas::{Code, MhsError, TokenId};

use super::{Entry, Journal, Record, text_of};

/// As many as the cluster can hold at once, twice over. Past it, the oldest makes way.
const MAX_REVOKED: usize = 8192;

pub struct Revoked {
    tokens: Revocations,
    /// How often `tokens` has changed in this run, and how many of those changes are durable.
    changes: u64,
    saved: u64,
}

impl Revoked {
    pub fn new(tokens: Revocations) -> Self {
        Self {
            tokens,
            changes: 0,
            saved: 0,
        }
    }

    fn add(&mut self, told: Revocations) {
        let known = self.tokens.len();
        self.tokens.extend(told);
        self.changes += u64::from(self.tokens.len() > known);
        if self.tokens.len() > MAX_REVOKED {
            let mut by_age: Vec<_> = std::mem::take(&mut self.tokens).into_iter().collect();
            by_age.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
            self.tokens = by_age.into_iter().take(MAX_REVOKED).collect();
        }
    }
}

impl Journal {
    /// The tokens are refused from the first poll on. It returns once that is durable.
    pub async fn revoke(&self, told: Revocations) -> Result<(), MhsError> {
        let (mut ticket, changes) = {
            let mut revoked = self.revoked.lock();
            revoked.add(told);
            if revoked.saved == revoked.changes {
                return Ok(());
            }
            let entry = Entry(Record::Revoked(text_of(&revoked.tokens)));
            (self.submit(entry, None), revoked.changes)
        };
        ticket.written().await?;
        let mut revoked = self.revoked.lock();
        revoked.saved = revoked.saved.max(changes);
        Ok(())
    }

    pub fn check_token(&self, token: &TokenId) -> Result<(), MhsError> {
        let Some(at) = self.revoked.lock().tokens.get(token).copied() else {
            return Ok(());
        };
        let message = format!("the token was revoked at {at}");
        Err(MhsError::new(Code::Unauthenticated, message).reason("token_revoked"))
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
