//! The `[history]` table of a bench's and of a member's file.

use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Mistake;
use crate::file::ConfigFile;

const KEEP_DAYS: RangeInclusive<u64> = 1..=36_500;
const MAX_MB: RangeInclusive<u64> = 1..=1_000_000_000;
const FILE_MINUTES: RangeInclusive<u64> = 1..=1440;

/// How much history a process keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HistoryLimits {
    pub keep_for: Duration,
    pub max_bytes: u64,
}

impl HistoryLimits {
    pub const OF_BENCH: Self = Self::new(30, 4000);
    pub const OF_MEMBER: Self = Self::new(400, 20_000);

    const fn new(keep_days: u64, max_mb: u64) -> Self {
        Self {
            keep_for: Duration::from_secs(keep_days * 86_400),
            max_bytes: max_mb * 1_000_000,
        }
    }

    fn with(
        self,
        file: &ConfigFile,
        keep_days: Option<u64>,
        max_mb: Option<u64>,
    ) -> Result<Self, Mistake> {
        let keep_days = within(file, "keep_days", keep_days, KEEP_DAYS)?;
        let max_mb = within(file, "max_mb", max_mb, MAX_MB)?;
        Ok(Self::new(
            keep_days.unwrap_or(self.keep_for.as_secs() / 86_400),
            max_mb.unwrap_or(self.max_bytes / 1_000_000),
        ))
    }
}

/// How much of the history of readings this member keeps. The oldest files go first.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[history]`")]
pub(crate) struct MemberHistoryTable {
    /// 400 if absent.
    #[schemars(range(min = 1))]
    keep_days: Option<u64>,
    /// 20,000 if absent.
    #[schemars(range(min = 1))]
    max_mb: Option<u64>,
}

impl MemberHistoryTable {
    pub(crate) fn check(&self, file: &ConfigFile) -> Result<HistoryLimits, Mistake> {
        HistoryLimits::OF_MEMBER.with(file, self.keep_days, self.max_mb)
    }
}

/// How much of the history of readings this bench keeps.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[history]`")]
pub(crate) struct BenchHistoryTable {
    /// For files that a member has too. 30 if absent.
    #[schemars(range(min = 1))]
    keep_days: Option<u64>,
    /// 4,000 if absent.
    #[schemars(range(min = 1))]
    max_mb: Option<u64>,
    /// How long a file stays open. 60 if absent.
    #[schemars(range(min = 1, max = 1440))]
    file_minutes: Option<u64>,
}

impl BenchHistoryTable {
    /// The limits, and how long a file stays open.
    pub(crate) fn check(&self, file: &ConfigFile) -> Result<(HistoryLimits, Duration), Mistake> {
        let limits = HistoryLimits::OF_BENCH.with(file, self.keep_days, self.max_mb)?;
        let minutes = within(file, "file_minutes", self.file_minutes, FILE_MINUTES)?;
        Ok((limits, Duration::from_secs(60 * minutes.unwrap_or(60))))
    }
}

fn within(
    file: &ConfigFile,
    key: &str,
    written: Option<u64>,
    allowed: RangeInclusive<u64>,
) -> Result<Option<u64>, Mistake> {
    if written.is_none_or(|it| allowed.contains(&it)) {
        return Ok(written);
    }
    let message = format!("write {} to {}", allowed.start(), allowed.end());
    Err(file.source.mistake_at(&["history", key], message))
}
