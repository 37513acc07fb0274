//! What holds for a whole facility. The cluster keeps it, so no two members can disagree.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
const MIN_RETENTION_DAYS: u32 = 30;
const MAX_RETENTION_DAYS: u32 = 36_500;

/// The TOML file that `labfabric settings` reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Facility settings")]
pub struct Settings {
    pub durability: Durability,
    pub retention_days: Retention,
}

/// Where a receipt is before its caller gets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Durability {
    /// On its bench's disk.
    #[default]
    Bench,
    /// Also on the disks of a majority of the members.
    Quorum,
}

/// How many days a receipt stays in the record before it moves to an archive file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "u32")]
#[schemars(extend("minimum" = MIN_RETENTION_DAYS, "maximum" = MAX_RETENTION_DAYS))]
pub struct Retention(u32);

impl Retention {
    pub fn days(self) -> u32 {
        self.0
    }

    pub fn length(self) -> Duration {
        Duration::from_secs(u64::from(self.0) * 86_400)
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self(365)
    }
}

impl TryFrom<u32> for Retention {
    type Error = String;

    fn try_from(days: u32) -> Result<Self, String> {
        match days {
            MIN_RETENTION_DAYS..=MAX_RETENTION_DAYS => Ok(Self(days)),
            _ => Err(format!(
                "receipts are kept for {MIN_RETENTION_DAYS} to {MAX_RETENTION_DAYS} days, not {days}"
            )),
        }
    }
}
