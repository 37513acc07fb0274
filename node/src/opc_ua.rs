//! Looking after the certificate by which OPC UA servers know this bench.

use std::path::PathBuf;
use std::time::Duration;

use fabric_drivers::OpcUaCertificate;
use fabric_schemas::Timestamp;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::fitting::OPC_UA_FOLDER;

const CHECK_EVERY: Duration = Duration::from_secs(3600);

/// A driver renews it too, but only when it connects, and a session can last for a year.
pub async fn keep_certificate(data_dir: PathBuf) {
    loop {
        let pki_dir = data_dir.join(OPC_UA_FOLDER);
        let renew = move || OpcUaCertificate::renew(&pki_dir, Timestamp::now());
        if let Ok(Err(error)) = spawn_blocking(renew).await {
            tracing::warn!(%error, "the OPC UA certificate cannot be renewed");
        }
        sleep(CHECK_EVERY).await;
    }
}
