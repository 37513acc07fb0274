//! A bench's gauges. Those of readings show what the sampler last saw.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fabric_link::Uplink;
use fabric_node_core::{Installed, Interlocks, Ledger};
use fabric_schemas::DeviceId;
use fabric_schemas::manifest::{DeviceState, InterlockState};
use fabric_telemetry::key;
use fabric_telemetry::metrics::{self, Gauge, Gauges, Report};
use fabric_trust::Identity;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::bench::Bench;

const READ_INTERLOCKS_EVERY: Duration = Duration::from_secs(5);
const INTERLOCKS_WITHIN: Duration = Duration::from_secs(2);

pub struct BenchGauges {
    bench: Arc<Bench>,
    uplink: Uplink,
    identity: Identity,
    folder: PathBuf,
    interlocks: Mutex<BTreeMap<DeviceId, Interlocks>>,
}

impl BenchGauges {
    /// Reports until the future is dropped. Interlocks are left alone while nobody watches.
    pub async fn keep(bench: Arc<Bench>, uplink: Uplink, identity: Identity, folder: PathBuf) {
        let gauges = Arc::new(Self {
            bench,
            uplink,
            identity,
            folder,
            interlocks: Mutex::default(),
        });
        metrics::watch(Arc::<Self>::downgrade(&gauges));
        loop {
            sleep(READ_INTERLOCKS_EVERY).await;
            let devices = gauges.devices();
            let wanted = Vec::from_iter(devices.iter().filter(|_| metrics::is_watched()));
            (gauges.interlocks.lock()).retain(|id, _| wanted.iter().any(|it| it.id() == id));
            join_all(wanted.into_iter().map(|device| gauges.refresh(device))).await;
        }
    }

    fn devices(&self) -> Vec<Arc<Installed>> {
        (self.bench).inspect(|core| core.devices().map(|it| it.installed.clone()).collect())
    }

    async fn refresh(&self, device: &Installed) {
        let states = timeout(INTERLOCKS_WITHIN, self.bench.read_interlocks(device.id())).await;
        (self.interlocks.lock()).insert(device.id().clone(), states.unwrap_or_default());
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

    fn report_interlocks(&self, to: &Report<'_>) {
        for device in self.devices() {
            let Some(states) = self.interlocks.lock().get(device.id()).cloned() else {
                continue;
            };
            for interlock in &device.description().safety.interlocks {
                let is_closed = states.get(&interlock.id) == Some(&InterlockState::Closed);
                let named = (key::DEVICE, device.id().path());
                to.flag(is_closed, &[named, (key::INTERLOCK, &interlock.id)]);
            }
        }
    }

    /// The devices that have been sampled: whether each answers, and its metrics.
    fn sampled(&self) -> Vec<(Arc<Installed>, bool, DeviceState)> {
        self.bench.inspect(|core| {
            let sampled = core.devices().filter_map(|it| {
                Some((
                    it.installed.clone(),
                    !it.is_unreachable,
                    it.metrics?.clone(),
                ))
            });
            sampled.collect()
        })
    }
}

fn report_readings(device: &Installed, readings: &DeviceState, to: &Report<'_>) {
    for (id, values) in readings {
        let resource = device.description().resource(id);
        for (field, value) in values {
            let unit = resource.and_then(|it| it.unit_of(field));
            let attributes = [
                (key::DEVICE, device.id().path()),
                (key::RESOURCE, id.as_str()),
                (key::FIELD, field),
                (key::UNIT, unit.unwrap_or("1")),
            ];
            if let Some(number) = value.as_f64() {
                to.value(number, &attributes);
            } else if let Some(is_set) = value.as_bool() {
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
            Gauge::Alarms => to.alarms(&context.name, &self.bench.alarm_list()),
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
            Gauge::InterlockClosed => self.report_interlocks(to),
            Gauge::DeviceOnline => {
                for (device, is_online, _) in self.sampled() {
                    to.flag(is_online, &[(key::DEVICE, device.id().path())]);
                }
            }
            Gauge::Reading => {
                for (device, _, readings) in self.sampled() {
                    report_readings(&device, &readings, to);
                }
            }
            _ => {}
        }
    }
}
