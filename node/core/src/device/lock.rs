//! Who has a device, and who waits for it.

use std::collections::VecDeque;

use crate::context::Stamp;

/// Work waits for the lock first and for its turn second. It is known by a stamp.
#[derive(Default)]
pub struct Locks {
    /// The device lock of CORE-061, which `exclusive` and `serialized` commands take.
    lock: VecDeque<Stamp>,
    /// Short `shared` commands write their intents together, then actuate one at a time,
    /// so that each revision belongs to one command.
    turns: VecDeque<Stamp>,
}

impl Locks {
    pub fn queue_for_lock(&mut self, work: Stamp) {
        self.lock.push_back(work);
    }

    /// False if other work has the lock.
    pub fn try_lock(&mut self, work: Stamp) -> bool {
        let is_free = self.lock.is_empty();
        if is_free {
            self.queue_for_lock(work);
        }
        is_free
    }

    pub fn has_lock(&self, work: Stamp) -> bool {
        self.lock.front() == Some(&work)
    }

    pub fn queue_for_turn(&mut self, work: Stamp) {
        self.turns.push_back(work);
    }

    pub fn has_turn(&self, work: Stamp) -> bool {
        self.turns.front() == Some(&work)
    }

    /// Gives up whatever the work holds or waits for.
    pub fn release(&mut self, work: Stamp) {
        for queue in [&mut self.lock, &mut self.turns] {
            if let Some(place) = queue.iter().position(|it| *it == work) {
                queue.remove(place);
            }
        }
    }
}
