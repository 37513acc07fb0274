//! What a process can be told to suffer, and its spelling on a line.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrashPoint {
    /// A command has passed the envelope, and its intent is not yet known to be durable.
    BeforeIntent,
    AfterIntent,
    AfterActuation,
    /// The receipt is durable, and the caller does not have it.
    AfterReceipt,
    AfterSeal,
    /// The cluster has committed a batch, and the bench has just heard so.
    AfterAppend,
    /// A member holds a sealed batch, and has not proposed it.
    BeforeCommit,
    /// A member has committed a batch, and the bench has not heard so.
    AfterCommit,
    /// Inside any commit of any database: written, and not synced.
    BeforeSync,
}

impl CrashPoint {
    pub const OF_BENCH: [Self; 7] = [
        Self::BeforeIntent,
        Self::AfterIntent,
        Self::AfterActuation,
        Self::AfterReceipt,
        Self::AfterSeal,
        Self::AfterAppend,
        Self::BeforeSync,
    ];
    pub const OF_MEMBER: [Self; 3] = [Self::BeforeCommit, Self::AfterCommit, Self::BeforeSync];

    fn name(self) -> &'static str {
        match self {
            Self::BeforeIntent => "before_intent",
            Self::AfterIntent => "after_intent",
            Self::AfterActuation => "after_actuation",
            Self::AfterReceipt => "after_receipt",
            Self::AfterSeal => "after_seal",
            Self::AfterAppend => "after_append",
            Self::BeforeCommit => "before_commit",
            Self::AfterCommit => "after_commit",
            Self::BeforeSync => "before_sync",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskState {
    Sound,
    Full,
    WriteError,
    SyncError,
    /// It reports each sync as done and does none, so no promise can hold. It tests the checker.
    Lying,
}

impl DiskState {
    pub const FAILURES: [Self; 3] = [Self::Full, Self::WriteError, Self::SyncError];

    fn name(self) -> &'static str {
        match self {
            Self::Sound => "sound",
            Self::Full => "full",
            Self::WriteError => "write_error",
            Self::SyncError => "sync_error",
            Self::Lying => "lying",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Sets the wall clock this many milliseconds from the true time.
    Clock(i64),
    Disk(DiskState),
    /// Cuts the power when the point is next reached. None withdraws that.
    Crash(Option<CrashPoint>),
    /// Drops every write that was not synced, and ends the process.
    PowerCut,
    /// Its next power cut keeps some sectors of what was not synced.
    Tear,
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clock(offset_ms) => write!(f, "clock {offset_ms}"),
            Self::Disk(state) => write!(f, "disk {}", state.name()),
            Self::Crash(point) => write!(f, "crash {}", point.map_or("nowhere", CrashPoint::name)),
            Self::PowerCut => f.write_str("power cut"),
            Self::Tear => f.write_str("tear"),
        }
    }
}

impl FromStr for Order {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let offset_ms = line.strip_prefix("clock ").and_then(|ms| ms.parse().ok());
        let disks = [DiskState::Sound, DiskState::Lying];
        let points = CrashPoint::OF_BENCH.into_iter();
        let points = points.chain(CrashPoint::OF_MEMBER).map(Some).chain([None]);
        (offset_ms.map(Self::Clock).into_iter())
            .chain(disks.into_iter().chain(DiskState::FAILURES).map(Self::Disk))
            .chain(points.map(Self::Crash))
            .chain([Self::PowerCut, Self::Tear])
            .find(|order| order.to_string() == line)
            .ok_or_else(|| format!("{line:?} is no order for a fault point"))
    }
}
