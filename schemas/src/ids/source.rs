//! Where new ids come from.

use sha2::{Digest as _, Sha256};
use ulid::Ulid;

use crate::Timestamp;

/// An id that is made from a ULID.
pub trait Generated {
    fn from_ulid(ulid: Ulid) -> Self;
}

/// Gives a state machine its ids, so that it reads no clock and no generator of its own.
/// One seed always gives the same ids. Without the seed, none can be told from the others.
#[derive(Clone)]
pub struct IdSource {
    seed: [u8; 32],
    drawn: u64,
}

impl IdSource {
    /// For a real process.
    pub fn random() -> Self {
        Self::from_seed(random_bytes())
    }

    /// For a test or a simulation that must repeat.
    pub fn seeded(seed: u64) -> Self {
        Self::from_seed(Sha256::digest(seed.to_be_bytes()).into())
    }

    fn from_seed(seed: [u8; 32]) -> Self {
        Self { seed, drawn: 0 }
    }

    /// A source whose ids are independent of this one's.
    pub fn fork(&mut self) -> Self {
        Self::from_seed(self.bytes())
    }

    /// An id that sorts by `at`.
    pub fn next<T: Generated>(&mut self, at: Timestamp) -> T {
        T::from_ulid(self.ulid(at))
    }

    pub fn bytes(&mut self) -> [u8; 32] {
        self.drawn += 1;
        let hash = Sha256::new_with_prefix(self.seed);
        hash.chain_update(self.drawn.to_be_bytes())
            .finalize()
            .into()
    }

    pub(super) fn ulid(&mut self, at: Timestamp) -> Ulid {
        let mut random = [0; 16];
        random.copy_from_slice(&self.bytes()[..16]);
        Ulid::from_parts(at.as_ms(), u128::from_be_bytes(random))
    }
}

/// Bytes from the operating system's generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system supplies randomness");
    bytes
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::ReceiptId;

    fn draw(mut ids: IdSource) -> Vec<ReceiptId> {
        (0..100).map(|_| ids.next(Timestamp::from_ms(5))).collect()
    }

    #[test]
    fn a_seed_repeats_its_ids_and_shares_none_with_another_seed_or_a_fork() {
        assert_eq!(draw(IdSource::seeded(1)), draw(IdSource::seeded(1)));
        let mut parent = IdSource::seeded(1);
        let sources = [parent.fork(), parent, IdSource::seeded(2)];
        let ids: BTreeSet<_> = sources.into_iter().flat_map(draw).collect();
        assert_eq!(ids.len(), 300);
    }
}
