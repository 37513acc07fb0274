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
