//! A bench's gauges, and the polling of instruments that some of them need.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_link::Uplink;
use fabric_node_core::{Arrival, Installed, Interlocks, Ledger, Route};
use fabric_proto::bench::BenchCall;
use fabric_schemas::manifest::{InterlockState, Quality};
use fabric_schemas::reading::Reading;
use fabric_schemas::{Code, DeviceId, MhsError, ResourceId, catalogue};
use fabric_telemetry::key;
use fabric_telemetry::metrics::{self, Gauge, Gauges, Report};
use fabric_trust::Identity;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::bench::Bench;

const POLL_EVERY: Duration = Duration::from_secs(5);
/// It outlasts the bench's own limit on a read, so an instrument that is silent counts as offline.
const READ_WITHIN: Duration = Duration::from_secs(15);
const INTERLOCKS_WITHIN: Duration = Duration::from_secs(2);

type Readings = BTreeMap<ResourceId, Result<Reading, MhsError>>;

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
            let devices = gauges.devices();
            let wanted = Vec::from_iter(devices.iter().filter(|_| metrics::is_watched()));
            (gauges.polled.lock()).retain(|id, _| wanted.iter().any(|it| it.id() == id));
            join_all(wanted.into_iter().map(|device| gauges.refresh(device))).await;
        }
    }

    fn devices(&self) -> Vec<Arc<Installed>> {
        (self.bench).inspect(|core| core.devices().map(|it| it.installed.clone()).collect())
    }

    async fn refresh(&self, device: &Installed) {
        let polled = poll(&self.bench, device).await;
        self.polled.lock().insert(device.id().clone(), polled);
    }

    fn report_ledgers(&self, value: fn(&Ledger) -> usize, to: &Report<'_>) {
        let values: Vec<_> = self.bench.inspect(|core| {
            let devices = core.devices();
            (devices.map(|it| (it.installed.id().clone(), value(it.ledger)))).collect()
        });
        for (device, value) in values {
            to.value(value as f64, &[(key::DEVICE, device.path())]);
        }
    }

    fn report_polled(&self, gauge: Gauge, device: &Installed, to: &Report<'_>) {
        let named = (key::DEVICE, device.id().path());
        let polled = self.polled.lock();
        match (gauge, polled.get(device.id())) {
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
async fn poll(bench: &Bench, device: &Installed) -> Polled {
    let description = device.description();
    let mut resources: Vec<_> = description.fabric.metrics.keys().collect();
    if resources.is_empty() {
        resources.extend(description.resources.first().map(|it| &it.resource_id));
    }
    let mut readings = Readings::new();
    for id in resources {
        let read = BenchCall::Read {
            device_id: device.id().clone(),
            resource: id.clone(),
            revision: None,
        };
        let now = Instant::now();
        let arrival = Arrival {
            route: Route::Local,
            at_facility: now,
            sent: now,
            deadline: now + READ_WITHIN,
        };
        let reply = bench.call(read, arrival).await;
        readings.insert(id.clone(), reply.and_then(Reading::try_from));
    }
    let interlocks = timeout(INTERLOCKS_WITHIN, bench.read_interlocks(device.id())).await;
    let interlocks = interlocks.unwrap_or_default();
    Polled {
        readings,
        interlocks,
    }
}

fn report_readings(device: &Installed, readings: &Readings, to: &Report<'_>) {
    let description = device.description();
    for (id, fields) in &description.fabric.metrics {
        let (Some(resource), Some(Ok(sample))) = (description.resource(id), readings.get(id))
        else {
            continue;
        };
        let is_good = |field: &&String| {
            (sample.fabric.readings.get(*field)).is_none_or(|it| it.quality == Quality::Good)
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
            Gauge::Alarms => to.alarms(&context.name, &self.bench.alarms()),
            Gauge::DiskAvailable | Gauge::DiskLimit => to.disk(gauge, &self.folder),
            Gauge::CertificateExpiry => {
                to.expiry("link", self.identity.expires_at());
                if let Some(certificate) = *context.opc_ua_certificate.borrow() {
                    to.expiry("opcua", certificate.ends_at);
                }
            }
            Gauge::MembersLinked => to.value(self.uplink.members().borrow().len() as f64, &[]),
            Gauge::Unreplicated => {
                let (written, recorded) = (context.journal.head(), context.recorded.borrow().seq);
                to.value(written.borrow().seq.saturating_sub(recorded) as f64, &[]);
            }
            Gauge::DeviceLatched => self.report_ledgers(|it| it.latch.is_some().into(), to),
            Gauge::DeviceUnsafe => self.report_ledgers(|it| it.owes_safe_state.into(), to),
            Gauge::DeviceUnsettled => self.report_ledgers(|it| it.unsettled.len(), to),
            _ => {
                for device in self.devices() {
                    self.report_polled(gauge, &device, to);
                }
            }
        }
    }
}
