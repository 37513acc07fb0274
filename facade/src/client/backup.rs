//! Downloading a backup.

use bytes::Bytes;
use fabric_schemas::{Code, MhsError};
use reqwest::Response;
use tokio::time::timeout;

use super::member::{self, Member};
use super::{BULK_PATIENCE, Client};
use crate::rpc::BACKUP_PATH;

pub struct Backup(Response);

fn broken_off() -> MhsError {
    MhsError::new(
        Code::TransportClosed,
        "the member stopped sending the backup",
    )
    .remedy("Look at that member's log, and take the backup again.")
}

impl Client {
    pub async fn backup(&self) -> Result<Backup, MhsError> {
        let opening = self.read(|at: &Member| member::open(at.get(BACKUP_PATH, &[])));
        timeout(BULK_PATIENCE, opening)
            .await
            .map_err(|_| broken_off())?
            .map(Backup)
    }
}

impl Backup {
    /// None at the end. Only the backup's own digest shows that it is whole.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>, MhsError> {
        let chunk = timeout(BULK_PATIENCE, self.0.chunk()).await;
        chunk.ok().and_then(Result::ok).ok_or_else(broken_off)
    }
}
