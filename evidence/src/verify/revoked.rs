//! Signatures under issuing keys that have been revoked.
//!
//! The thief of such a key can certify any name and write any date, so nothing in a signature shows
//! whether it was made before the revocation. The chain does: what a current key has signed for
//! includes all that came before it. So a revoked key counts only up to the last receipt that a
//! current key vouches for.

use std::collections::BTreeMap;

use fabric_schemas::{Code, MhsError, Name, Timestamp};

use super::{Certified, Issuance};

/// Both tables are by issuing key. Only the root key can add one, which bounds them.
#[derive(Default)]
pub(super) struct Revocations {
    before: Timestamp,
    /// The last receipt that rests on a certificate from that key, and whose certificate it is.
    relied_on: BTreeMap<Timestamp, (u64, Name)>,
    /// The last receipt that a page's signature or a witness under that key vouches for.
    vouched: BTreeMap<Timestamp, u64>,
}

impl Revocations {
    pub fn revoke_before(&mut self, date: Timestamp) {
        self.before = self.before.max(date);
    }

    pub fn revoked_before(&self) -> Timestamp {
        self.before
    }

    pub fn rely_on(&mut self, signer: &Certified, through: u64) {
        self.revoke_before(signer.issuance.revoked_before);
        let used = (through, signer.name.clone());
        self.relied_on.insert(signer.issuance.generation, used);
    }

    pub fn vouch(&mut self, issuance: Issuance, through: u64) {
        self.revoke_before(issuance.revoked_before);
        let vouched = self.vouched.entry(issuance.generation).or_default();
        *vouched = through.max(*vouched);
    }

    /// It can be decided only at the end, because the last page may be the first to tell of a revocation.
    pub fn check(&self) -> Result<(), MhsError> {
        let current = self.vouched.range(self.before..);
        let vouched = current.map(|(_, through)| *through).max();
        let mut revoked = self.relied_on.range(..self.before).map(|(_, used)| used);
        let Some((through, name)) = revoked.find(|(through, _)| Some(*through) > vouched) else {
            return Ok(());
        };
        let first = vouched.unwrap_or(0) + 1;
        let message = format!(
            "receipts {first} to {through} rest on a certificate of {name} whose issuing key was \
             revoked on {}, and no current key vouches for them",
            self.before
        );
        Err(MhsError::new(Code::SignatureInvalid, message)
            .reason("key_revoked")
            .detail("seq", first)
            .remedy("If the file is from before then, verify a new export with it as --witness."))
    }
}

#[cfg(test)]
mod tests {
    use ed25519_dalek::SigningKey;

    use super::*;

    /// `(generation, revoked_before, through, vouches)`, in the order of the pages.
    fn first_doubtful(signatures: &[(u64, u64, u64, bool)]) -> Option<u64> {
        let mut revocations = Revocations::default();
        for &(generation, revoked_before, through, vouches) in signatures {
            let signer = Certified {
                name: Name::literal("c1"),
                role: String::new(),
                key: SigningKey::from_bytes(&[1; 32]).verifying_key(),
                issuance: Issuance {
                    generation: Timestamp::from_ms(generation),
                    revoked_before: Timestamp::from_ms(revoked_before),
                },
            };
            revocations.rely_on(&signer, through);
            if vouches {
                revocations.vouch(signer.issuance, through);
            }
        }
        revocations.check().err()?.details["seq"].as_u64()
    }

    #[test]
    fn a_revoked_key_counts_as_far_as_a_current_one_vouches() {
        let (archive, today) = ((1, 0, 10, true), (2, 2, 20, true));
        let seal_of_a_bench_that_is_away = (1, 0, 20, false);
        assert_eq!(first_doubtful(&[archive]), None);
        assert_eq!(
            first_doubtful(&[archive, seal_of_a_bench_that_is_away, today]),
            None
        );
        // Halfway through a rotation, pages come from members with either key.
        assert_eq!(first_doubtful(&[(2, 0, 10, true), (1, 0, 20, true)]), None);

        for is_a_page in [false, true] {
            assert_eq!(
                first_doubtful(&[archive, today, (1, 0, 30, is_a_page)]),
                Some(21)
            );
        }
        // A current seal tells of the revocation, and vouches for nothing but its own bench.
        assert_eq!(
            first_doubtful(&[(2, 2, 20, false), (1, 0, 20, true)]),
            Some(1)
        );
    }
}
