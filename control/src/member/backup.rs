//! A backup of a running member.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use fabric_control_core::state::{Change, Proposal};
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError};
use futures::StreamExt;
use futures::stream::{BoxStream, poll_fn};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Member;
use crate::store::backup;

const BACKUP_TAKEN: &str = "x-cap.labfabric.backup_taken.v1";
const COPY_WITHIN: Duration = Duration::from_secs(10);

impl Member {
    /// It holds the CA's key, so it is on the record before its first byte leaves.
    pub(super) async fn stream_backup(
        &self,
        by: &Principal,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, MhsError> {
        self.cluster.authority()?;
        let turn = self.backups.clone().try_acquire_owned();
        let turn = turn.map_err(|_| {
            MhsError::new(Code::Overloaded, "this member is serving another backup")
        })?;
        let pending = self.collect_from(None).await?;
        let _copied_or_not = timeout(COPY_WITHIN, self.copy_artifacts()).await;
        let receipt = self.account(
            by,
            BACKUP_TAKEN,
            json!({"member": self.name(), "pending": pending}),
        );
        self.cluster
            .write(&Proposal::recorded(Change::Note, &receipt))
            .await?;

        let (record, shelf, authority) = (
            self.cluster.record.clone(),
            self.shelf.clone(),
            self.authority.clone(),
        );
        let (parts, mut stream) = mpsc::channel(1);
        spawn_blocking(move || {
            let send = |part| {
                parts
                    .blocking_send(part)
                    .map_err(|_| io::Error::other("the caller has left"))
            };
            if let Err(error) = backup::write(&record, Vec::new(), &shelf, &authority, |part| {
                send(Ok(part.into()))
            }) {
                tracing::warn!(%error, "a backup was not finished");
                drop(send(Err(io::Error::other(error))));
            }
            drop(turn);
        });
        Ok(poll_fn(move |context| stream.poll_recv(context)).boxed())
    }
}
