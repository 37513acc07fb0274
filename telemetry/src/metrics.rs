//! Every metric. An attribute's values come from the configuration or the code, never a caller.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{OnceLock, Weak};
use std::time::{Duration, Instant};

use fabric_schemas::alarm::{Alarm, AlarmKind, AlarmStatus, Severity};
use fabric_schemas::display::word;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, DeviceId, MhsError, Name, Timestamp};
use nix::sys::statvfs::statvfs;
use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, Counter, Histogram, Meter};
use parking_lot::Mutex;
use prometheus::{Registry, TextEncoder};

use crate::key;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// In seconds: from a sync on a fast disk to the longest deadline.
const BUCKETS: [f64; 16] = [
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0,
    60.0,
];
/// How long after a scrape or an export somebody counts as watching.
const WATCHED_FOR: Duration = Duration::from_secs(300);

macro_rules! gauges {
    ($($variant:ident $name:literal $unit:literal $meaning:literal)*) => {
        /// What is looked up whenever metrics are collected.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Gauge {
            $($variant,)*
        }

        const GAUGES: &[(Gauge, &str, &str, &str)] =
            &[$((Gauge::$variant, concat!("labfabric.", $name), $unit, $meaning),)*];
    };
}

gauges! {
    Ready "ready" "" "1 while the process can take commands."
    Alarms "alarms" "{alarm}" "The raised alarms that this process knows of, but for those that are shelved or only `info`."
    DiskAvailable "disk.available" "By" "Room left on the data folder's filesystem."
    DiskLimit "disk.limit" "By" "The size of the data folder's filesystem."
    CertificateExpiry "certificate.expiry" "s" "When a certificate ends, in Unix time."
    RaftRole "raft.role" "" "1 for the role that this member has."
    RaftTerm "raft.term" "" "The latest term that this member knows."
    RaftLag "raft.lag" "{entry}" "How far a member is behind the leader, which reports it."
    MemberOnline "member.online" "" "1 if this member is in touch with that one."
    ClusterVersion "cluster.version" "" "The lowest version among the facility's processes."
    BenchOnline "bench.online" "" "1 if this member can pass commands to the bench."
    BenchForked "bench.forked" "" "1 if the bench does not continue its chain."
    BenchDevices "bench.devices" "{device}" "The devices that the bench has registered."
    ApprovalsPending "approvals.pending" "{approval}" "Requests that await an operator."
    Plans "plans" "{plan}" "Plans that have not ended."
    RecordLength "record.length" "{receipt}" "The length of the facility's chain."
    MembersLinked "members.linked" "{member}" "The members that this bench is linked to."
    Unreplicated "evidence.unreplicated" "{receipt}" "Receipts that only this bench holds."
    DeviceOnline "device.online" "" "1 if the instrument answered its latest poll."
    DeviceLatched "device.latched" "" "1 from a stop until its reset."
    DeviceUnsafe "device.unsafe" "" "1 while a safe state is demanded and not confirmed."
    DeviceUnsettled "device.unsettled" "{command}" "Commands whose outcome is unknown."
    InterlockClosed "interlock.closed" "" "1 if closed; 0 if open or unreadable."
    Reading "reading" "" "A reading that the device's profile opts in."
}

/// A member or a bench, which reports the gauges that apply to it.
pub trait Gauges: Send + Sync {
    fn report(&self, gauge: Gauge, to: &Report<'_>);
}

pub struct Report<'a>(&'a dyn AsyncInstrument<f64>);

impl Report<'_> {
    pub fn value(&self, value: f64, attributes: &[(&'static str, &str)]) {
        let pair = |&(key, value): &(&'static str, &str)| KeyValue::new(key, value.to_owned());
        self.0
            .observe(value, &Vec::from_iter(attributes.iter().map(pair)));
    }

    pub fn flag(&self, is_set: bool, attributes: &[(&'static str, &str)]) {
        self.value(u8::from(is_set).into(), attributes);
    }

    /// For [`Gauge::Alarms`]. The reporting process has a series of each kind, even if that is 0.
    pub fn alarms(&self, own_name: &Name, alarms: &[AlarmStatus]) {
        let mut counts = BTreeMap::from(AlarmKind::ALL.map(|kind| ((kind, own_name), 0.0)));
        let is_counted = |it: &&AlarmStatus| it.severity > Severity::Info && it.shelved.is_none();
        for alarm in alarms.iter().filter(|it| it.is_raised()).filter(is_counted) {
            *counts.entry((alarm.kind, &alarm.process)).or_default() += 1.0;
        }
        for ((kind, process), count) in counts {
            let kind = word(&kind);
            self.value(
                count,
                &[(key::KIND, &kind), (key::PROCESS, process.as_str())],
            );
        }
    }

    pub fn expiry(&self, certificate: &str, at: Timestamp) {
        let seconds = at.as_ms() / 1000;
        self.value(seconds as f64, &[(key::CERTIFICATE, certificate)]);
    }

    /// For [`Gauge::DiskAvailable`] and [`Gauge::DiskLimit`].
    pub fn disk(&self, gauge: Gauge, folder: &Path) {
        if let Ok(disk) = statvfs(folder) {
            let blocks = match gauge {
                Gauge::DiskLimit => disk.blocks(),
                _ => disk.blocks_available(),
            };
            self.value(blocks as f64 * disk.fragment_size() as f64, &[]);
        }
    }
}

/// The alarm of a process whose data `folder` is on a disk with little room left.
pub fn low_disk(process: &Name, folder: &Path) -> Option<Alarm> {
    const LOW_MIB: u32 = 256;
    let disk = statvfs(folder).ok()?;
    let left_mib =
        disk.blocks_available() as f64 * disk.fragment_size() as f64 / f64::from(1 << 20);
    (left_mib < f64::from(LOW_MIB)).then(|| Alarm {
        kind: AlarmKind::Disk,
        part: String::new(),
        process: process.clone(),
        message: format!("its data folder's disk has under {LOW_MIB} MiB left"),
        remedy:
            "Make room before it is full, which refuses commands. See \"A disk is filling\" in \
                 the runbook."
                .to_owned(),
    })
}

struct Instruments {
    registry: Registry,
    calls: Histogram<f64>,
    commands: Counter<u64>,
    command_durations: Histogram<f64>,
    stops: Histogram<f64>,
    escapes: Counter<u64>,
    syncs: Histogram<f64>,
}

static INSTRUMENTS: OnceLock<Instruments> = OnceLock::new();
static SOURCES: Mutex<Vec<Weak<dyn Gauges>>> = Mutex::new(Vec::new());
static COLLECTED: Mutex<Option<Instant>> = Mutex::new(None);

pub(crate) fn install(meter: &Meter, registry: Registry) {
    for &(gauge, name, unit, meaning) in GAUGES {
        let observed = meter.f64_observable_gauge(name).with_unit(unit);
        let observed = observed.with_description(meaning).with_callback(move |to| {
            *COLLECTED.lock() = Some(Instant::now());
            let sources = SOURCES.lock().clone();
            for source in sources.iter().filter_map(Weak::upgrade) {
                source.report(gauge, &Report(to));
            }
        });
        observed.build();
    }
    let seconds = |name: &'static str, meaning: &'static str| {
        let histogram = meter.f64_histogram(name).with_description(meaning);
        histogram
            .with_unit("s")
            .with_boundaries(BUCKETS.into())
            .build()
    };
    let commands = meter
        .u64_counter("labfabric.commands")
        .with_unit("{command}");
    INSTRUMENTS.get_or_init(|| Instruments {
        registry,
        calls: seconds(
            "rpc.server.call.duration",
            "From a call's arrival to its answer.",
        ),
        commands: commands
            .with_description("Receipts of commands and stops.")
            .build(),
        command_durations: seconds(
            "labfabric.command.duration",
            "From a short command's arrival at its bench to its durable receipt.",
        ),
        stops: seconds(
            "labfabric.stop.duration",
            "From the latch until the safe state is confirmed, or given up on.",
        ),
        escapes: (meter.u64_counter("labfabric.stop.escapes"))
            .with_description("Times that a stopped instrument was found out of its safe state.")
            .build(),
        syncs: seconds("labfabric.sync.duration", "One durable write to a store."),
    });
}

/// Has `source` report at every collection, for as long as it lives.
pub fn watch(source: Weak<dyn Gauges>) {
    if INSTRUMENTS.get().is_some() {
        SOURCES.lock().push(source);
    }
}

/// Whether it is worth reading interlocks for their gauge.
pub fn is_watched() -> bool {
    COLLECTED
        .lock()
        .is_some_and(|at| at.elapsed() < WATCHED_FOR)
}

/// Every metric, in Prometheus's text format.
pub fn scrape() -> Result<String, MhsError> {
    let families = INSTRUMENTS.get().map(|it| it.registry.gather());
    let text = TextEncoder::new().encode_to_string(&families.unwrap_or_default());
    text.map_err(|error| MhsError::new(Code::Internal, format!("no metrics: {error}")))
}

fn error_type(error: &MhsError) -> KeyValue {
    let code = match &error.code {
        Code::Other(_) => key::OTHER,
        known => known.as_str(),
    };
    KeyValue::new(key::ERROR_TYPE, code.to_owned())
}

fn device(id: &DeviceId) -> KeyValue {
    KeyValue::new(key::DEVICE, id.path().to_owned())
}

pub fn call(method: &'static str, error: Option<&MhsError>, took: Duration) {
    if let Some(instruments) = INSTRUMENTS.get() {
        let mut attributes = vec![
            KeyValue::new(key::RPC_SYSTEM, "jsonrpc"),
            KeyValue::new(key::RPC_METHOD, method),
        ];
        attributes.extend(error.map(error_type));
        instruments.calls.record(took.as_secs_f64(), &attributes);
    }
}

pub fn outcome(receipt: &Receipt) {
    if let Some(instruments) = INSTRUMENTS.get() {
        let status = KeyValue::new(key::STATUS, receipt.status.to_string());
        let mut attributes = vec![device(&receipt.device_id), status];
        attributes.extend(receipt.error.as_ref().map(error_type));
        instruments.commands.add(1, &attributes);
    }
}

pub fn command(of: &DeviceId, took: Duration) {
    if let Some(instruments) = INSTRUMENTS.get() {
        (instruments.command_durations).record(took.as_secs_f64(), &[device(of)]);
    }
}

pub fn stop(of: &DeviceId, took: Duration) {
    if let Some(instruments) = INSTRUMENTS.get() {
        instruments.stops.record(took.as_secs_f64(), &[device(of)]);
    }
}

/// A count of 0 starts the series, so that its first rise can be seen.
pub fn escapes(of: &DeviceId, count: u64) {
    if let Some(instruments) = INSTRUMENTS.get() {
        instruments.escapes.add(count, &[device(of)]);
    }
}

/// Times one durable write.
pub fn sync<T>(store: &'static str, write: impl FnOnce() -> T) -> T {
    let (began, written) = (Instant::now(), write());
    if let Some(instruments) = INSTRUMENTS.get() {
        let store = [KeyValue::new(key::STORE, store)];
        (instruments.syncs).record(began.elapsed().as_secs_f64(), &store);
    }
    written
}
