//! What holds for a whole facility. The cluster keeps it, so no two members can disagree.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
const MIN_RETENTION_DAYS: u32 = 30;
const MAX_RETENTION_DAYS: u32 = 36_500;
const MAX_STAMP_PERIOD_S: u32 = 86_400;

/// The TOML file that `labfabric settings` reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Facility settings")]
pub struct Settings {
    pub durability: Durability,
    pub retention_days: Retention,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_stamps: Option<TimeStamps>,
    /// Each approval, and each signature of a run, needs a new sign-in at the provider.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fresh_sign_in: bool,
    /// For each operator who holds a token of their own, such as `operator:local`, their account
    /// at the provider. Without it, that operator may be anybody who signs in.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub operator_accounts: BTreeMap<String, Account>,
}

/// A person at the provider of sign-ins.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Account {
    pub issuer: String,
    pub subject: String,
}

/// The RFC 3161 authority that time-stamps the record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TimeStamps {
    pub url: String,
    #[serde(default)]
    pub every_s: StampPeriod,
    /// The authority's root certificate. With it, a stamp from anybody else is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_pem: Option<String>,
}

/// The seconds from one time stamp to the next, while the record grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "u32")]
#[schemars(extend("minimum" = 1, "maximum" = MAX_STAMP_PERIOD_S))]
pub struct StampPeriod(u32);

impl StampPeriod {
    pub fn seconds(self) -> u32 {
        self.0
    }

    pub fn length(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

impl Default for StampPeriod {
    fn default() -> Self {
        Self(600)
    }
}

impl TryFrom<u32> for StampPeriod {
    type Error = String;

    fn try_from(seconds: u32) -> Result<Self, String> {
        match seconds {
            1..=MAX_STAMP_PERIOD_S => Ok(Self(seconds)),
            _ => Err(format!(
                "time stamps are 1 to {MAX_STAMP_PERIOD_S} seconds apart, not {seconds}"
            )),
        }
    }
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
