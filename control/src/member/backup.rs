//! A backup of a running member.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fabric_control_core::state::{Change, Proposal};
use fabric_facade::rpc::BACKUP_SUMMARY_BYTES;
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError};
use futures::StreamExt;
use futures::future::join;
use futures::stream::{BoxStream, poll_fn};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use super::artifacts::Artifacts;
use super::collector::Collector;
use super::history::Histories;
use super::recorder::Recorder;
use crate::cluster::Cluster;
use crate::keys::Keys;
use crate::store::{FileStore, backup};

const BACKUP_TAKEN: &str = "x-cap.labfabric.backup_taken.v1";
const COPY_WITHIN: Duration = Duration::from_secs(10);
const CLOSE_HISTORY_WITHIN: Duration = Duration::from_secs(5);

pub struct Backups {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    collector: Collector,
    artifacts: Arc<Artifacts>,
    histories: Histories,
    keys: Arc<Keys>,
    file_store: FileStore,
    slot: Arc<Semaphore>,
}

impl Backups {
    pub fn new(
        cluster: &Arc<Cluster>,
        collector: &Collector,
        artifacts: &Arc<Artifacts>,
        histories: &Histories,
        keys: &Arc<Keys>,
        file_store: &FileStore,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            collector: collector.clone(),
            artifacts: artifacts.clone(),
            histories: histories.clone(),
            keys: keys.clone(),
            file_store: file_store.clone(),
            slot: Arc::new(Semaphore::new(1)),
        }
    }

    /// A backup is recorded before its first byte leaves.
    pub async fn stream(
        &self,
        by: &Principal,
        with_summary: bool,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, MhsError> {
        self.cluster.authority()?;
        let slot = self.slot.clone().try_acquire_owned();
        let slot = slot.map_err(|_| {
            MhsError::new(Code::Overloaded, "this member is serving another backup")
        })?;
        let benches = self.cluster.state().benches.keys().cloned().collect();
        let deadline = Instant::now() + CLOSE_HISTORY_WITHIN;
        let _in_the_next_backup = self.histories.close(benches, deadline).await;
        let pending = self.collector.collect_from(None).await?;
        let copying = join(self.artifacts.copy_missing(), self.histories.copy_missing());
        let _copied_or_not = timeout(COPY_WITHIN, copying).await;
        let receipt = self.recorder.receipt(
            by,
            BACKUP_TAKEN,
            json!({"member": self.cluster.name, "pending": pending}),
        );
        self.cluster
            .write(&Proposal::recorded(Change::Note, &receipt))
            .await?;

        let (record, file_store, authority) = (
            self.cluster.record.clone(),
            self.file_store.clone(),
            self.keys.authority(),
        );
        let (parts, mut stream) = mpsc::channel(1);
        spawn_blocking(move || {
            let send = |part| {
                parts
                    .blocking_send(part)
                    .map_err(|_| io::Error::other("the caller has left"))
            };
            let written = backup::write(&record, Vec::new(), &file_store, &authority, |part| {
                send(Ok(part.into()))
            });
            let written = written.map(|summary| summary.lacking(pending));
            if let (Ok(summary), true) = (&written, with_summary) {
                let text = json!(summary).to_string();
                drop(send(Ok(format!("{text:BACKUP_SUMMARY_BYTES$}").into())));
            }
            if let Err(error) = written {
                tracing::warn!(%error, "a backup was not finished");
                drop(send(Err(io::Error::other(error))));
            }
            drop(slot);
        });
        Ok(poll_fn(move |context| stream.poll_recv(context)).boxed())
    }
}
