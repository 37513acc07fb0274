//! Runs a real facility under seeded faults, and checks its promises.
//!
//! A [`trial`] keeps callers at work on a [`testbed`] while faults strike, and [`check`] judges what
//! was seen. [`facility`] is the testbed of real processes, and [`simulation`] the one on virtual time.

pub mod binary;
pub mod callers;
pub mod check;
pub mod drill;
pub mod facility;
pub mod faults;
pub mod history;
pub mod incidents;
pub mod jobs;
pub mod plans;
pub mod recovery;
pub mod request;
pub mod schedule;
pub mod shifts;
pub mod simulation;
pub mod speed;
pub mod stalls;
pub mod tally;
pub mod testbed;
pub mod timeline;
pub mod trial;
pub mod upgrade;

use self::testbed::{PATIENCE, RealTime};

/// [`testbed::persist`], in real time.
pub async fn persist<T, F>(attempt: impl FnMut() -> F) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    testbed::persist(&RealTime, attempt).await
}
