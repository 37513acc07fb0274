//! Taking turns at a device.

use std::collections::VecDeque;

use crate::context::Stamp;

/// A first-come, first-served queue, whose head has the device. A holder is known by a stamp.
#[derive(Default)]
pub struct Turns(VecDeque<Stamp>);

impl Turns {
    pub fn join(&mut self, holder: Stamp) {
        self.0.push_back(holder);
    }

    /// False if somebody else is ahead.
    pub fn join_if_free(&mut self, holder: Stamp) -> bool {
        let is_free = self.0.is_empty();
        if is_free {
            self.join(holder);
        }
        is_free
    }

    pub fn is_held_by(&self, holder: Stamp) -> bool {
        self.0.front() == Some(&holder)
    }

    /// Gives up its turn or its place, if it has one.
    pub fn leave(&mut self, holder: Stamp) {
        if let Some(place) = self.0.iter().position(|it| *it == holder) {
            self.0.remove(place);
        }
    }
}
