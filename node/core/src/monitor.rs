//! What a bench does for a device when nobody is asking.

pub mod alarms;
mod departure;
mod guards;
mod retries;
mod sampling;
mod software;
mod startup;

use std::time::Instant;

use fabric_schemas::manifest::DeviceState;

use self::alarms::AlarmWatch;
pub use self::departure::Departure;
use self::guards::{InterlockGuard, LimitCheck, SafeValueGuard};
use self::retries::{ReadbackRetry, StopRetry};
use self::sampling::Sampler;
use self::startup::Startup;
pub use self::startup::introduce;
use crate::context::Context;
use crate::device::Device;
use crate::safety::estop::Stops;
use crate::safety::owner;

/// It lasts as long as one configuration of its device, and until the bench shuts down.
///
/// Whatever it changes, it also writes or asks a driver for. So its device knows from the actions
/// that it has moved.
pub struct Monitor {
    startup: Startup,
    /// A device that was driven before a restart counts its silence from here.
    started: Instant,
    interlocks: InterlockGuard,
    safe_values: SafeValueGuard,
    limits: LimitCheck,
    pub alarms: AlarmWatch,
    stop_retry: StopRetry,
    readback_retry: ReadbackRetry,
    sampler: Sampler,
}

impl Monitor {
    pub fn new(device: &Device, start_at: Instant, cx: &mut Context) -> Self {
        Self {
            startup: Startup::new(start_at),
            started: start_at,
            interlocks: InterlockGuard::Idle { until: start_at },
            safe_values: SafeValueGuard::Idle,
            limits: LimitCheck::Due { at: start_at },
            alarms: AlarmWatch::new(cx),
            stop_retry: StopRetry::new(cx),
            readback_retry: ReadbackRetry::new(cx),
            sampler: Sampler::new(device, start_at),
        }
    }

    /// The record has been told of the device, or the disk has refused that.
    pub fn is_ready(&self) -> bool {
        self.startup.is_ready()
    }

    /// Whether new limits have cut the output. None until it has been held to them.
    pub fn was_beyond_limits(&self) -> Option<bool> {
        self.limits.was_cut()
    }

    /// The latest good values of the fields that are metrics. None until the first sample.
    pub fn metrics(&self) -> Option<&DeviceState> {
        self.sampler.metrics()
    }

    pub fn advance(&mut self, device: &mut Device, stops: &mut Stops, cx: &mut Context) {
        if self.startup.poll(device, cx).is_none() {
            return;
        }
        software::record(device, cx);
        self.interlocks.poll(device, cx);
        guards::guard_silence(device, self.started, cx);
        owner::review(device, cx);
        self.safe_values.poll(device, cx);
        self.limits.poll(device, cx);
        self.alarms.poll(device, stops, cx);
        self.stop_retry.poll(device, cx);
        self.readback_retry.poll(device, cx);
        for taken in self.sampler.poll(device, cx) {
            self.alarms.observe(device, &taken, cx);
        }
    }
}
