//! Reads everything that is stored, slowly and for ever, so that damage is found while the
//! facility's record still has what it would take to repair it.

use std::time::Duration;

use fabric_proto::bench::ARTIFACT_CHUNK_BYTES;
use tokio::time::{Instant, sleep};

use super::{Journal, JournalError};

/// One step reads this much. With [`PAUSE`], that is at most 2 MiB a second.
const STEP_BYTES: u64 = ARTIFACT_CHUNK_BYTES as u64;
const PAUSE: Duration = Duration::from_millis(250);
/// Before each pass it rests this long, and twice as long as the last pass took.
const REST: Duration = Duration::from_secs(15);
/// The log is not read. Its groups are in memory too, and move to the database this often.
const EMPTY_LOG_EVERY: Duration = Duration::from_secs(300);

impl Journal {
    pub async fn keep_scrubbing(&self) {
        let (mut took, mut emptied_at) = (Duration::ZERO, Instant::now());
        loop {
            sleep(REST + 2 * took).await;
            let began = Instant::now();
            if began >= emptied_at + EMPTY_LOG_EVERY {
                emptied_at = began;
                self.index.hurry(0);
            }
            // Damage has raised its alarm, and a failing disk is reported by whoever writes to it.
            if let Err(error) = self.scrub(PAUSE).await {
                tracing::debug!(%error, "a scrub was cut short");
            }
            took = began.elapsed();
        }
    }

    /// One pass, with `pause` between its steps.
    pub async fn scrub(&self, pause: Duration) -> Result<(), JournalError> {
        let genesis = self.genesis.clone();
        self.step(move |index| index.check_log(&genesis)).await?;

        let mut next = Some(0);
        while let Some(offset) = next {
            next = (self.step(move |index| index.scrub(offset, STEP_BYTES))).await?;
            sleep(pause).await;
        }

        let mut after = None;
        while let Some((device, listed)) = self
            .step(move |index| index.view(|view| view.next_artifact(after)))
            .await?
        {
            let (digest, name) = (listed.digest, listed.file_name());
            after = Some((device.clone(), digest));
            self.step(move |index| {
                index.disk.evict(&name);
                Ok(())
            })
            .await?;
            for offset in (0..listed.size_bytes).step_by(ARTIFACT_CHUNK_BYTES) {
                let device = device.clone();
                let read = self.step(move |index| index.artifact(None, &device, digest, offset));
                let is_sound = read.await.is_ok();
                sleep(pause).await;
                if !is_sound {
                    break;
                }
            }
        }
        Ok(())
    }
}
