//! Runs a real facility under seeded faults, and checks its promises.
//!
//! [`facility`] starts the processes and [`callers`] talks to them; neither knows of a schedule or
//! a checker. [`trial`] puts the rest together.

pub mod binary;
pub mod callers;
pub mod check;
pub mod drill;
pub mod errands;
pub mod facility;
pub mod faults;
pub mod history;
pub mod plans;
pub mod recovery;
pub mod request;
pub mod schedule;
pub mod shifts;
pub mod speed;
pub mod stalls;
pub mod tally;
pub mod timeline;
pub mod trial;

use std::time::{Duration, Instant};

/// Only a run that fails waits this long for any one thing.
const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(150);

/// Repeats `attempt` until it succeeds, and otherwise gives its last failure.
pub async fn persist<T, F>(mut attempt: impl FnMut() -> F) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    let began = Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) if began.elapsed() > PATIENCE => {
                anyhow::bail!("after {PATIENCE:?}, {error:#}")
            }
            Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}
