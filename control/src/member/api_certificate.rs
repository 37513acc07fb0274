//! Serves a renewed certificate on the API as soon as its files hold one.

use std::sync::Arc;
use std::time::Duration;

use fabric_config::TlsConfig;
use fabric_schemas::Timestamp;
use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_server::{ServedTls, Tls};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::cluster::Cluster;

const READ_EVERY: Duration = Duration::from_secs(1);

pub fn pair_of(config: &TlsConfig) -> Tls {
    Tls {
        certificate_pem: config.certificate_pem.clone(),
        key_pem: config.key_pem.clone(),
    }
}

/// It acts on the files only when two readings in a row agree. So a renewal that is still writing
/// them raises no alarm, and a chain is not served without its end.
pub async fn keep_reloading(config: TlsConfig, served: ServedTls, cluster: Arc<Cluster>) {
    let mut in_use = pair_of(&config);
    let mut last_reading = Ok(in_use.clone());
    loop {
        sleep(READ_EVERY).await;
        let files = config.clone();
        let Ok(reading) = spawn_blocking(move || files.read_again()).await else {
            continue;
        };
        let reading = reading.map(|it| pair_of(&it));
        let reading = reading.map_err(|mistake| mistake.to_string());
        if std::mem::replace(&mut last_reading, reading.clone()) != reading {
            continue;
        }
        let reloaded = reading.and_then(|pair| {
            if pair != in_use {
                let replaced = served.replace(&pair, Timestamp::now());
                replaced.map_err(|error| error.to_string())?;
                let expires_at = served.expires_at();
                tracing::info!(%expires_at, "the API serves its new certificate");
                in_use = pair;
            }
            Ok(())
        });
        let alarm = reloaded.err().map(|cause| Alarm {
            kind: AlarmKind::Certificate,
            process: cluster.name.clone(),
            part: "api".to_owned(),
            message: format!(
                "the API keeps its old certificate, which expires at {}: {cause}",
                served.expires_at()
            ),
            remedy: "Put a whole certificate chain and its own key in the files of `api.tls`. \
                     Until then, do not restart the member."
                .to_owned(),
        });
        cluster.note_alarm(AlarmKind::Certificate, alarm);
    }
}
