//! What has been done to a device in this run of its bench.

use std::time::{Duration, Instant};

use fabric_schemas::SessionId;

use crate::context::{Context, Stamp};
use crate::envelope::Interlocks;
use crate::event::Route;

#[derive(Default)]
pub struct Activity {
    dispatches: u64,
    resolutions: u64,
    controller: Option<Controller>,
    last_change: Option<Stamp>,
    last_status_read: Option<Instant>,
    last_unknown: Option<Instant>,
    interlocks: Option<(Instant, Interlocks)>,
}

/// The sender of the latest effectful command: whom the watchdog and the link-loss policy wait for.
pub struct Controller {
    pub session_id: SessionId,
    pub route: Route,
    pub since: Instant,
}

impl Controller {
    /// When its session last sent a command or a heartbeat.
    pub fn last_heard(&self, cx: &Context) -> Instant {
        let renewed = cx.sessions.renewed(&self.session_id);
        renewed.map_or(self.since, |at| at.max(self.since))
    }
}

impl Activity {
    /// How many commands that can change the device have been dispatched.
    pub fn dispatches(&self) -> u64 {
        self.dispatches
    }

    pub fn note_dispatch(&mut self) {
        self.dispatches += 1;
    }

    /// How many unknown outcomes have got a later receipt.
    pub fn resolutions(&self) -> u64 {
        self.resolutions
    }

    pub fn note_resolution(&mut self) {
        self.resolutions += 1;
    }

    /// None once the device has reached its safe state.
    pub fn controller(&self) -> Option<&Controller> {
        self.controller.as_ref()
    }

    pub fn set_controller(&mut self, controller: Option<Controller>) {
        self.controller = controller;
    }

    /// When a command or the stop path last ended. Earlier readings say nothing of the present.
    pub fn last_change(&self) -> Option<Stamp> {
        self.last_change
    }

    pub fn note_change(&mut self, cx: &mut Context) {
        self.last_change = Some(cx.stamp());
    }

    /// When a command last ended `unknown`. It may yet arrive, even if a reading has resolved it.
    pub fn last_unknown(&self) -> Option<Instant> {
        self.last_unknown
    }

    pub fn note_unknown(&mut self, cx: &Context) {
        self.last_unknown = Some(cx.now.instant);
    }

    /// When a command last read the interlocks, and what it found.
    pub fn interlocks(&self) -> Option<&(Instant, Interlocks)> {
        self.interlocks.as_ref()
    }

    pub fn note_interlocks(&mut self, states: &Interlocks, cx: &Context) {
        self.interlocks = Some((cx.now.instant, states.clone()));
    }

    /// Whether a status may read the device now. It may once in each `period` without a change.
    pub fn take_status_read(&mut self, period: Duration, cx: &Context) -> bool {
        let latest = self.last_status_read.max(self.last_change.map(|it| it.at));
        let is_due = latest.is_none_or(|at| cx.since(at) >= period);
        if is_due {
            self.last_status_read = Some(cx.now.instant);
        }
        is_due
    }
}
