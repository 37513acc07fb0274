//! One device, with everything that is under way on it.

use std::time::Instant;

use crate::action::{Action, Answer};
use crate::context::{Caller, Context};
use crate::device::Device;
use crate::monitor::{Departure, Monitor};
use crate::query::Query;
use crate::safety::estop::Stops;
use crate::safety::{safe_state, trips};
use crate::work::Claims;

pub struct Machine {
    pub device: Device,
    pub stops: Stops,
    pub claims: Claims,
    pub queries: Vec<(Caller, Query)>,
    /// Absent once the device has been removed, or the bench is shutting down.
    pub monitor: Option<Monitor>,
    pub departure: Option<Departure>,
    wake_at: Option<Instant>,
}

impl Machine {
    pub fn new(device: Device) -> Self {
        Self {
            device,
            stops: Stops::default(),
            claims: Claims::default(),
            queries: Vec::new(),
            monitor: None,
            departure: None,
            wake_at: None,
        }
    }

    /// The earliest time that something on it waits for.
    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    /// No receipt is still to come.
    pub fn is_drained(&self) -> bool {
        let device = &self.device;
        device.open.is_empty()
            && self.stops.is_idle()
            && !device.stop_path.is_running()
            && !device.safety.holds_reports()
            && self.has_departed()
    }

    /// True too if it has no departure.
    pub fn has_departed(&self) -> bool {
        (self.departure.as_ref()).is_none_or(|it| it.was_secured().is_some())
    }

    /// Steps every part until none can move. Whatever makes the device safer goes first.
    pub fn advance(&mut self, cx: &mut Context) {
        let device = &mut self.device;
        loop {
            let actions_before = cx.action_count();
            let mut moved = safe_state::advance(device, cx);
            moved |= self.stops.advance(device, cx);
            moved |= trips::advance_refreshes(device, cx);
            moved |= self.claims.advance(device, cx);
            self.queries.retain_mut(|(caller, query)| {
                if let Query::Preflight(preflight) = query {
                    let twin = preflight
                        .poll(device, cx)
                        .map(|it| Answer::Twin(Box::new(it)));
                    return twin
                        .map(|it| cx.emit(Action::Answer(caller.id, Ok(it))))
                        .is_none();
                }
                let answer = query.poll(*caller, device, cx);
                answer.map(|it| cx.answer(caller.id, it)).is_none()
            });
            // The monitor looks at the device once all that work has come to rest.
            let is_at_rest = |cx: &Context| !moved && cx.action_count() == actions_before;
            if is_at_rest(cx) {
                if let Some(monitor) = &mut self.monitor {
                    monitor.advance(device, &mut self.stops, cx);
                }
                if let Some(departure) = &mut self.departure {
                    departure.poll(device, cx);
                }
            }
            self.wake_at = cx.take_wake_time();
            if is_at_rest(cx) {
                return;
            }
        }
    }
}
