//! Keeps the queues behind the door short while principals share an endpoint.
//!
//! Turns decide who goes next, but a call that has its turn still waits on links, processors and
//! disks behind every call that had one earlier. A principal who is alone may fill those queues.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// Of one principal in company, for each unit of its weight.
const SLOTS: usize = 4;
/// A call that takes longer gives up its slot, so slow instruments hold nobody up.
pub const LONGEST_SLOT: Duration = Duration::from_millis(10);
/// A principal counts as company for this long after a call, or up to twice as long.
const PRESENT_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Pace(Mutex<Company>);

#[derive(Default)]
struct Company {
    present: HashMap<String, Presence>,
    swept: Option<Instant>,
}

struct Presence {
    latest: Instant,
    weight: u32,
    slots: Arc<Semaphore>,
}

impl Pace {
    /// Waits for one of the principal's slots. None if it is alone.
    pub async fn take(&self, principal: &str, weight: u32) -> Option<OwnedSemaphorePermit> {
        let slots = self.0.lock().meet(principal, weight, Instant::now())?;
        slots.acquire_owned().await.ok()
    }
}

impl Company {
    fn meet(&mut self, principal: &str, weight: u32, now: Instant) -> Option<Arc<Semaphore>> {
        if self.swept.is_none_or(|at| now - at >= PRESENT_FOR) {
            self.present.retain(|_, it| now - it.latest < PRESENT_FOR);
            self.swept = Some(now);
        }
        if (self.present.get(principal)).is_none_or(|it| it.weight != weight) {
            let presence = Presence {
                latest: now,
                weight,
                slots: Arc::new(Semaphore::new(SLOTS * weight.max(1) as usize)),
            };
            self.present.insert(principal.to_owned(), presence);
        }
        let is_alone = self.present.len() == 1;
        let own = self.present.get_mut(principal)?;
        own.latest = now;
        (!is_alone).then(|| own.slots.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_principal_is_paced_by_its_weight_and_only_in_company() {
        let (mut company, start) = (Company::default(), Instant::now());
        let mut slots = |who, weight, after| {
            let slots = company.meet(who, weight, start + after);
            slots.map(|it| it.available_permits())
        };
        assert_eq!(slots("flood", 1, Duration::ZERO), None);
        assert_eq!(slots("other", 3, Duration::ZERO), Some(3 * SLOTS));
        assert_eq!(slots("flood", 1, PRESENT_FOR / 2), Some(SLOTS));
        assert_eq!(slots("flood", 1, PRESENT_FOR), None);
    }
}
