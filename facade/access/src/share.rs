//! How principals share something that is limited: connections, memory, sessions and the like.
//!
//! One rule serves for all of them. Anyone may fill a [`Pool`] up to its reserve. The reserve goes
//! only to principals that hold little, so a flood leaves room for everybody else. An operator who
//! holds little gets in even when the pool is full, because it takes an operator to end a flood.

use std::collections::BTreeMap;

use fabric_schemas::principal::Principal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pool {
    pub size: usize,
    /// The last part of `size`.
    pub reserve: usize,
    /// A principal that holds less than this may take from the reserve.
    pub small_share: usize,
}

impl Pool {
    /// Whether `principal` may take more. All principals have `taken`, of which it has `held`.
    ///
    /// How much it asks for is left out, or a large request would never be admitted. So a pool of
    /// bytes can be overdrawn by one request.
    pub fn admits(&self, principal: &Principal, taken: usize, held: usize) -> bool {
        match held < self.small_share {
            true => taken < self.size || principal.is_operator(),
            false => taken + self.reserve < self.size,
        }
    }
}

/// How much of something each principal holds. One that holds nothing is forgotten.
#[derive(Debug, Default)]
pub struct Holdings {
    total: usize,
    by_principal: BTreeMap<String, usize>,
}

impl Holdings {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn of(&self, principal: &str) -> usize {
        self.by_principal.get(principal).copied().unwrap_or(0)
    }

    pub fn has_room(&self, pool: &Pool, principal: &Principal) -> bool {
        pool.admits(principal, self.total, self.of(&principal.id))
    }

    /// Takes one unit of `pool`, if there is one for this principal.
    pub fn take(&mut self, pool: &Pool, principal: &Principal) -> bool {
        let has_room = self.has_room(pool, principal);
        self.add(&principal.id, has_room.into());
        has_room
    }

    pub fn add(&mut self, principal: &str, amount: usize) {
        self.total += amount;
        match self.by_principal.get_mut(principal) {
            Some(held) => *held += amount,
            None if amount > 0 => drop(self.by_principal.insert(principal.to_owned(), amount)),
            None => {}
        }
    }

    pub fn remove(&mut self, principal: &str, amount: usize) {
        let Some(held) = self.by_principal.get_mut(principal) else {
            return;
        };
        let amount = amount.min(*held);
        *held -= amount;
        self.total -= amount;
        if *held == 0 {
            self.by_principal.remove(principal);
        }
    }

    /// The principal that holds the most.
    pub fn largest(&self) -> Option<&str> {
        let largest = self.by_principal.iter().max_by_key(|(_, held)| **held);
        largest.map(|(principal, _)| principal.as_str())
    }
}

impl<'a> FromIterator<(&'a Principal, usize)> for Holdings {
    fn from_iter<I: IntoIterator<Item = (&'a Principal, usize)>>(amounts: I) -> Self {
        let mut holdings = Self::default();
        for (principal, amount) in amounts {
            holdings.add(&principal.id, amount);
        }
        holdings
    }
}

#[cfg(test)]
mod tests {
    use fabric_schemas::principal::PrincipalKind::{Agent, Operator};

    use super::*;

    #[test]
    fn a_flood_leaves_the_reserve_to_others_and_a_full_pool_still_admits_an_operator() {
        let pool = Pool {
            size: 16,
            reserve: 4,
            small_share: 2,
        };
        let mut holdings = Holdings::default();
        let mut take_all = |id, kind| {
            let principal = Principal::new(id, kind);
            let taken = (0..100).take_while(|_| holdings.take(&pool, &principal));
            taken.count()
        };
        let taken = ["flood", "a", "b", "late"].map(|id| take_all(id, Agent));
        assert_eq!(taken, [12, 2, 2, 0]);
        assert_eq!(take_all("operator", Operator), 2);

        holdings.remove("flood", 3);
        assert!(!holdings.take(&pool, &Principal::new("flood", Agent)));
        assert!(holdings.take(&pool, &Principal::new("late", Agent)));
        holdings.remove("flood", 9);
        assert_eq!((holdings.total(), holdings.by_principal.len()), (7, 4));
    }
}
