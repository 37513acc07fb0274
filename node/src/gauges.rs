//! A bench's gauges, and the polling of instruments that some of them need.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fabric_link::Uplink;
use fabric_schemas::manifest::{InterlockState, Quality};
use fabric_schemas::{Code, DeviceId, catalogue};
use fabric_telemetry::key;
use fabric_telemetry::metrics::{self, Gauge, Gauges, Report};
use fabric_trust::Identity;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::bench::Bench;
use crate::device::Device;
use crate::envelope::{Interlocks, Readings};

const POLL_EVERY: Duration = Duration::from_secs(5);

pub struct BenchGauges {
    bench: Arc<Bench>,
    uplink: Uplink,
    identity: Identity,
    folder: PathBuf,
    polled: Mutex<BTreeMap<DeviceId, Polled>>,
}

struct Polled {
    readings: Readings,
    interlocks: Interlocks,
}

impl BenchGauges {
    /// Reports until the future is dropped. Instruments are left alone while nobody watches.
    pub async fn keep(bench: Arc<Bench>, uplink: Uplink, identity: Identity, folder: PathBuf) {
        let gauges = Arc::new(Self {
            bench,
            uplink,
            identity,
            folder,
            polled: Mutex::default(),
        });
        metrics::watch(Arc::<Self>::downgrade(&gauges));
        loop {
            sleep(POLL_EVERY).await;
            let devices = gauges.bench.devices();
            let wanted = Vec::from_iter(devices.iter().filter(|_| metrics::is_watched()));
            (gauges.polled.lock()).retain(|id, _| wanted.iter().any(|it| it.id() == id));
            join_all(wanted.into_iter().map(|device| gauges.refresh(device))).await;
        }
    }

    async fn refresh(&self, device: &Device) {
        let polled = poll(device).await;
        self.polled.lock().insert(device.id().clone(), polled);
    }

    fn report_device(&self, gauge: Gauge, device: &Device, to: &Report<'_>) {
        let named = (key::DEVICE, device.id().path());
        let polled = self.polled.lock();
        match (gauge, polled.get(device.id())) {
            (Gauge::DeviceLatched, _) => to.flag(device.live().ledger.latch.is_some(), &[named]),
            (Gauge::DeviceUnsafe, _) => to.flag(device.live().ledger.owes_safe_state, &[named]),
            (Gauge::DeviceUnsettled, _) => {
                to.value(device.live().ledger.unsettled.len() as f64, &[named]);
            }
            (Gauge::DeviceOnline, Some(polled)) => {
                let mut failures = polled.readings.values().filter_map(|it| it.as_ref().err());
                to.flag(!failures.any(|it| it.code == Code::DeviceOffline), &[named]);
            }
            (Gauge::InterlockClosed, Some(polled)) => {
                for interlock in &device.description().safety.interlocks {
                    let state = polled.interlocks.get(&interlock.id);
                    let attributes = [named, (key::INTERLOCK, &interlock.id)];
                    to.flag(state == Some(&InterlockState::Closed), &attributes);
                }
            }
            (Gauge::Reading, Some(polled)) => report_readings(device, &polled.readings, to),
            _ => {}
        }
    }
}

/// Reads the resources that have metrics, or else the first, to see whether the instrument answers.
async fn poll(device: &Device) -> Polled {
    let description = device.description();
    let mut resources: Vec<_> = description.fabric.metrics.keys().collect();
    if resources.is_empty() {
        resources.extend(description.resources.first().map(|it| &it.resource_id));
    }
    let mut readings = Readings::new();
    for id in resources {
        readings.insert(id.clone(), device.sample(id).await);
    }
    let interlocks = device.interlocks(Instant::now() + POLL_EVERY).await;
    Polled {
        readings,
        interlocks,
    }
}

fn report_readings(device: &Device, readings: &Readings, to: &Report<'_>) {
    let description = device.description();
    for (id, fields) in &description.fabric.metrics {
        let (Some(resource), Some(Ok(sample))) = (description.resource(id), readings.get(id))
        else {
            continue;
        };
        let is_good = |field: &&String| {
            (sample.quality.get(*field)).is_none_or(|quality| *quality == Quality::Good)
        };
        for field in fields.iter().filter(is_good) {
            let unit = resource.state_schema["properties"][field][catalogue::UNIT].as_str();
            let attributes = [
                (key::DEVICE, device.id().path()),
                (key::RESOURCE, id.as_str()),
                (key::FIELD, field),
                (key::UNIT, unit.unwrap_or("1")),
            ];
            let value = sample.state.get(field);
            if let Some(number) = value.and_then(|it| it.as_f64()) {
                to.value(number, &attributes);
            } else if let Some(is_set) = value.and_then(|it| it.as_bool()) {
                to.flag(is_set, &attributes);
            }
        }
    }
}

impl Gauges for BenchGauges {
    fn report(&self, gauge: Gauge, to: &Report<'_>) {
        let context = &self.bench.context;
        match gauge {
            Gauge::Ready => to.flag(context.readiness().is_ok(), &[]),
            Gauge::DiskAvailable | Gauge::DiskLimit => to.disk(gauge, &self.folder),
            Gauge::CertificateExpiry => to.expiry("link", self.identity.expires_at()),
            Gauge::MembersLinked => to.value(self.uplink.members().borrow().len() as f64, &[]),
            Gauge::Unreplicated => {
                let (written, recorded) = (context.journal.head(), context.recorded.borrow().seq);
                to.value(written.borrow().seq.saturating_sub(recorded) as f64, &[]);
            }
            _ => {
                for device in self.bench.devices() {
                    self.report_device(gauge, &device, to);
                }
            }
        }
    }
}
