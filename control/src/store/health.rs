//! What is known to be wrong with a member's databases.

use fabric_storage::{Checker, Damage};

#[derive(Clone)]
pub struct Health {
    log: Checker,
    state: Checker,
    /// If there is some, the two databases are empty ones that stand in for the member's own.
    found_at_start: Option<Damage>,
}

impl Health {
    pub(super) fn new(log: Checker, state: Checker) -> Self {
        Self {
            log,
            state,
            found_at_start: None,
        }
    }

    pub(super) fn stand_in_for(&mut self, damage: Damage) {
        self.found_at_start = Some(damage);
    }

    pub fn damage(&self) -> Option<Damage> {
        self.log_damage().or_else(|| self.state.damage())
    }

    /// Damage that may have cost the member its vote, or entries that it has acknowledged.
    pub fn log_damage(&self) -> Option<Damage> {
        self.found_at_start.clone().or_else(|| self.log.damage())
    }

    pub fn checkers(&self) -> [Checker; 2] {
        [self.log.clone(), self.state.clone()]
    }
}
