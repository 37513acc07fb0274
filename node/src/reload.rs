//! Reading the bench's files again while it runs.

use std::sync::Arc;
use std::time::Duration;

use fabric_config::BenchConfig;
use fabric_facade::methods::ReloadedBench;
use fabric_schemas::{Code, MhsError};
use fabric_source::Mistake;
use tokio::time::timeout;

use crate::bench::Bench;
use crate::device_setup::{DeviceSetup, fit};

/// It outlasts an election.
const TELL_WITHIN: Duration = Duration::from_secs(10);

pub struct Reloader {
    pub bench: Arc<Bench>,
    /// As it was at the start.
    pub config: BenchConfig,
}

impl Reloader {
    /// It runs to its end even if its caller leaves.
    pub async fn reload(self: &Arc<Self>) -> Result<ReloadedBench, MhsError> {
        let (context, reloader) = (&self.bench.context, self.clone());
        let work = tokio::spawn(async move {
            let reading = reloader.clone();
            let setups = tokio::task::spawn_blocking(move || reading.read()).await;
            let setups = setups.map_err(crashed)?.map_err(|mistake| {
                MhsError::new(Code::ManifestInvalid, mistake.to_string())
                    .remedy("Nothing was changed. Correct the file, and reload again.")
            })?;
            reloader.bench.reconfigure(setups).await
        });
        let changes = work.await.map_err(crashed)?;
        let changes =
            changes.inspect_err(|error| tracing::error!("not reloaded: {}", error.message))?;
        tracing::info!(?changes, "the configuration was reloaded");
        let mut untold = context.untold.subscribe();
        let patience = match *context.is_linked.borrow() {
            true => TELL_WITHIN,
            false => Duration::ZERO,
        };
        let cluster_knows = timeout(patience, untold.wait_for(|untold| !untold))
            .await
            .is_ok();
        Ok(ReloadedBench {
            added: changes.added,
            changed: changes.changed,
            removed: changes.removed,
            sent_to_safe_state: changes.sent_to_safe_state,
            cluster_knows,
        })
    }

    fn read(&self) -> Result<Vec<DeviceSetup>, Mistake> {
        let (running, context) = (&self.config, &self.bench.context);
        let config = BenchConfig::load(&running.path)?;
        for (key, is_same) in [
            ("data_dir", config.data_dir == running.data_dir),
            ("listen", config.listen == running.listen),
            ("discovery", config.discovery == running.discovery),
            ("history", config.history == running.history),
            (
                "file_minutes",
                config.history_file_span == running.history_file_span,
            ),
        ] {
            if !is_same {
                let message = format!("`{key}` has changed, and that takes a restart of the bench");
                return Err(Mistake::new(running.path.display(), message));
            }
        }
        fit(&config, &context.endpoint_id, &context.name)
    }
}

fn crashed(error: tokio::task::JoinError) -> MhsError {
    MhsError::new(Code::Internal, format!("the reload broke off: {error}"))
}
