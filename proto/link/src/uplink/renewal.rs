//! A bench renews its certificate by itself.
//!
//! It connects without a certificate and signs its request, so it can renew one that has expired.
//! A member refuses only a key that is not on the cluster's roster.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::backoff::Backoff;
use fabric_trust::application;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::Bench;
use crate::find::dial;
use crate::wire::joining_client::JoiningClient;
use crate::wire::{self, JOIN_TIMEOUT};

const CHECK_EVERY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub async fn keep_certified(bench: Arc<Bench>, anonymous: TlsConnector) {
    let mut backoff = Backoff::random(CHECK_EVERY, LONGEST_PAUSE);
    loop {
        sleep(backoff.next_delay()).await;
        if !bench.identity.is_due(bench.clock.read()) {
            backoff.reset();
            continue;
        }
        let mut outcome = Err("no member's address is known".to_owned());
        for address in bench.finder.addresses() {
            outcome = renew_at(&bench, &anonymous, &address).await;
            if outcome.is_ok() {
                break;
            }
        }
        if let Err(reason) = outcome {
            let expires_at = bench.identity.expires_at();
            tracing::warn!(%expires_at, reason, "the certificate is due, and was not renewed");
        }
    }
}

async fn renew_at(bench: &Bench, anonymous: &TlsConnector, address: &str) -> Result<(), String> {
    let mut member = JoiningClient::new(dial(anonymous, address).await?.channel);
    let answer = timeout(
        JOIN_TIMEOUT,
        member.renew(application::to_renew(&bench.identity)),
    )
    .await
    .map_err(|_| format!("{address} did not answer in time"))?
    .map_err(|status| wire::explain(&status))?;
    let adopted = bench.identity.adopt(&answer.into_inner().certificate_pem);
    adopted.map_err(|error| error.to_string())
}
