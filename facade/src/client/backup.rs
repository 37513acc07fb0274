//! Downloading a backup.

use bytes::{Bytes, BytesMut};
use fabric_schemas::{Code, MhsError};
use reqwest::Response;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::member::{self, Member};
use super::{BULK_PATIENCE, Client};
use crate::rpc::{BACKUP_PATH, BACKUP_SUMMARY_BYTES};

pub struct Backup {
    response: Response,
    /// The latest bytes, which may be the summary.
    held_back: BytesMut,
}

fn broken_off() -> MhsError {
    MhsError::new(
        Code::TransportClosed,
        "the member stopped sending the backup",
    )
    .remedy("Look at that member's log, and take the backup again.")
}

impl Client {
    pub async fn backup(&self) -> Result<Backup, MhsError> {
        let query = [("summary", "true")];
        let opening = self.read(|at: &Member| member::open(at.get(BACKUP_PATH, &query)));
        timeout(BULK_PATIENCE, opening)
            .await
            .map_err(|_| broken_off())?
            .map(|response| Backup {
                response,
                held_back: BytesMut::new(),
            })
    }
}

impl Backup {
    /// None at the end of the file.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>, MhsError> {
        let chunk = timeout(BULK_PATIENCE, self.response.chunk()).await;
        let Some(chunk) = chunk.ok().and_then(Result::ok).ok_or_else(broken_off)? else {
            return self.summary::<serde_json::Value>().map(|_| None);
        };
        self.held_back.extend_from_slice(&chunk);
        let of_file = self.held_back.len().saturating_sub(BACKUP_SUMMARY_BYTES);
        Ok(Some(self.held_back.split_to(of_file).freeze()))
    }

    /// What the member says of the file, once that has ended.
    pub fn summary<T: DeserializeOwned>(&self) -> Result<T, MhsError> {
        serde_json::from_slice(&self.held_back).map_err(|_| {
            broken_off().remedy("If that member runs an older release, use that release's command.")
        })
    }
}
