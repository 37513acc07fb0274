//! A fixed number of places, of which no few principals can take all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// The last `reserved` of the places go only to principals that hold fewer than `few`.
#[derive(Clone, Copy)]
pub struct Sharing {
    pub places: usize,
    pub reserved: usize,
    pub few: usize,
}

#[derive(Default)]
struct Taken {
    total: usize,
    by_principal: HashMap<String, usize>,
}

pub struct Shares {
    sharing: Sharing,
    taken: Arc<Mutex<Taken>>,
}

/// One place, until it is dropped.
pub struct Share {
    principal: String,
    taken: Arc<Mutex<Taken>>,
}

impl Shares {
    pub fn new(sharing: Sharing) -> Self {
        let taken = Arc::default();
        Self { sharing, taken }
    }

    pub fn take(&self, principal: &str) -> Option<Share> {
        let (sharing, mut taken) = (self.sharing, self.taken.lock());
        let held = taken.by_principal.get(principal).copied().unwrap_or(0);
        let barred = if held < sharing.few {
            0
        } else {
            sharing.reserved
        };
        if taken.total + barred >= sharing.places {
            return None;
        }
        taken.total += 1;
        taken.by_principal.insert(principal.to_owned(), held + 1);
        Some(Share {
            principal: principal.to_owned(),
            taken: self.taken.clone(),
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut taken = self.taken.lock();
        taken.total -= 1;
        match taken.by_principal.get_mut(&self.principal) {
            Some(held) if *held > 1 => *held -= 1,
            _ => drop(taken.by_principal.remove(&self.principal)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_who_take_all_they_can_leave_the_reserve_to_others() {
        let shares = Shares::new(Sharing {
            places: 16,
            reserved: 5,
            few: 2,
        });
        let grab = |who: &str| -> Vec<_> { (0..20).map_while(|_| shares.take(who)).collect() };
        let held = ["a", "b", "c", "d", "e"].map(grab);
        assert_eq!(held.each_ref().map(Vec::len), [11, 2, 2, 1, 0]);
        drop(held);
        assert!(shares.taken.lock().by_principal.is_empty());
        assert_eq!(grab("e").len(), 11);
    }
}
