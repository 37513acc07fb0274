//! Reading a periodic resource for as long as somebody subscribes.

use std::time::{Duration, Instant};

use fabric_schemas::ResourceId;
use fabric_schemas::events::Stream;
use fabric_schemas::manifest::{Resource, SamplingMode};

use crate::context::Context;
use crate::device::{Device, PendingRead};
use crate::safety::trips;

pub struct Sampler {
    resource: ResourceId,
    period: Duration,
    due: Instant,
    /// With the device's revision when it began.
    read: Option<(PendingRead, u64)>,
    was_readable: bool,
}

impl Sampler {
    /// None unless the resource is periodic.
    pub fn of(resource: &Resource, start_at: Instant) -> Option<Self> {
        let sampling = (resource.sampling).filter(|it| it.mode != SamplingMode::OnChange)?;
        let rate_hz = sampling.rate_hz.unwrap_or(1.0).clamp(0.001, 100.0);
        Some(Self {
            resource: resource.resource_id.clone(),
            period: Duration::from_secs_f64(1.0 / rate_hz),
            due: start_at,
            read: None,
            was_readable: true,
        })
    }

    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        if let Some((read, revision)) = &self.read {
            let sample = read.poll(&mut device.instrument, cx)?;
            match &sample {
                Ok(sample) => {
                    let (resource, state) = (&self.resource, &sample.state);
                    trips::notice(device, [(resource, state)], read.began, cx);
                    let (installed, at) = (device.installed(), cx.now.wall);
                    let stream = Stream::Telemetry;
                    cx.publish(installed.state_event(stream, resource, state, *revision, at));
                }
                Err(error) if self.was_readable => device.warn(&error.message, cx),
                Err(_) => {}
            }
            self.was_readable = sample.is_ok();
            self.read = None;
        }
        let is_wanted = |stream| cx.subscriptions.wants(device.id(), stream);
        (is_wanted(Stream::State) || is_wanted(Stream::Telemetry)).then_some(())?;
        cx.wait_until(self.due)?;
        // It keeps its beat, and makes up for none that it has missed.
        self.due = match self.due + self.period {
            next if next > cx.now.instant => next,
            _ => cx.after(self.period),
        };
        let read = device.instrument.read(&self.resource, cx);
        self.read = Some((read, device.record.revision));
        Some(())
    }
}
