//! The history of readings: what is asked of it, its answers, and its files as receipts name them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::manifest::Quality;
use crate::receipt::{Receipt, Status};
use crate::{DeviceId, Digest, ResourceId, Timestamp};

/// The most samples or buckets that one answer is asked for.
pub const MAX_POINTS: u32 = 10_000;
/// No file's samples lie further apart, so a query knows how far back to look for files.
pub const MAX_FILE_SPAN_MS: u64 = 2 * DAY_MS;
pub const DAY_MS: u64 = 86_400_000;

/// One field over the time from `since` until before `until`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub device_id: DeviceId,
    pub field: String,
    /// If absent, the one resource that has the field.
    pub resource: Option<ResourceId>,
    pub since: Timestamp,
    pub until: Timestamp,
    /// The most samples to give; or if `is_reduced`, the most buckets.
    pub count: u32,
    pub is_reduced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct History {
    pub device_id: DeviceId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<ResourceId>,
    pub field: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Oldest first. A gap begins with a sample that is null and `BAD`.
    #[serde(default)]
    pub samples: Vec<Point>,
    /// Oldest first. Those with no samples are left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub buckets: Vec<Bucket>,
    /// The `since` of the next page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<Timestamp>,
    /// Why samples of this time may be missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub incomplete: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    pub at: Timestamp,
    pub value: Value,
    pub quality: Quality,
}

/// The samples from `at` until the next bucket. A flag counts as 0 or 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bucket {
    pub at: Timestamp,
    pub min: Option<f64>,
    /// Over time: each sample counts for the time since the one before it, and a gap for nothing.
    pub mean: Option<f64>,
    pub max: Option<f64>,
    /// How many samples those three are of.
    pub count: u64,
    /// How many more were `BAD`.
    pub gaps: u64,
    /// The time that the mean is of, and so its weight in the mean of several buckets.
    pub covered_ms: u64,
}

/// A closed Parquet file. This is the input of the receipt that puts it in its bench's chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HistoryFile {
    /// The times of its earliest and its latest sample.
    pub first: Timestamp,
    pub last: Timestamp,
    pub samples: u64,
    pub size_bytes: u64,
    pub digest: Digest,
    /// The footer has a digest of each row group, so one field is checked without the rest.
    pub footer_digest: Digest,
}

impl HistoryFile {
    pub const CLOSED: &str = "x-cap.labfabric.history_closed.v1";
    /// The last part of the `device_id` of those receipts. No device can have this name.
    pub const DEVICE: &str = "_history";

    /// The file that a receipt closes, if it closes one.
    pub fn closed_by(receipt: &Receipt) -> Option<Self> {
        let (_, device) = receipt.device_id.path().split_once('/')?;
        let is_closing = device == Self::DEVICE
            && receipt.capability_id == Self::CLOSED
            && receipt.status == Status::Completed;
        is_closing.then(|| Self::deserialize(&receipt.vendor.fabric.input).ok())?
    }
}
