//! The provider's addresses and keys. They are fetched ahead, and kept while the provider is down.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use oauth2::{AuthUrl, DeviceAuthorizationUrl, TokenUrl};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{OidcError, Provider};

/// Anybody can send a token that names an unknown key, so such tokens cause no more fetches.
const FETCH_AT_MOST_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const MAX_KEYS: usize = 64;

#[derive(Deserialize)]
pub struct Metadata {
    issuer: String,
    pub authorization_endpoint: AuthUrl,
    pub token_endpoint: TokenUrl,
    pub device_authorization_endpoint: Option<DeviceAuthorizationUrl>,
    pub userinfo_endpoint: Option<String>,
    jwks_uri: String,
    #[serde(default)]
    pub token_endpoint_auth_methods_supported: Vec<String>,
    #[serde(skip)]
    pub keys: Vec<Jwk>,
}

/// Each key is read by itself, so that one of an unknown kind does not hide the others.
#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

type Fetched = Result<Arc<Metadata>, OidcError>;

#[derive(Default)]
pub struct Discovery {
    known: Mutex<Option<Arc<Metadata>>>,
    /// When the latest fetch began, and its result. It is locked for as long as one runs.
    latest: tokio::sync::Mutex<Option<(Instant, Fetched)>>,
}

/// A published key must not be a shared secret.
fn signs(key: &Jwk) -> bool {
    !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
        && matches!(
            key.common.public_key_use,
            None | Some(PublicKeyUse::Signature)
        )
}

impl Provider {
    /// Runs for ever. A key that the provider withdraws is refused within `recheck_s`.
    pub async fn keep_keys(&self, report: impl Fn(&OidcError)) {
        let mut was_well = true;
        loop {
            let fetched = self.fetch_metadata().await;
            let mut pause = self.settings().recheck() / 2;
            if let Err(error) = &fetched {
                pause = pause.min(RETRY_AFTER);
                if was_well {
                    report(error);
                }
            }
            was_well = fetched.is_ok();
            sleep(pause).await;
        }
    }

    pub(crate) async fn metadata(&self) -> Fetched {
        let known = self.discovery.known.lock().clone();
        match known {
            Some(known) => Ok(known),
            None => self.fetch_metadata().await,
        }
    }

    /// Gives the result of a fetch that began after the call did. Callers that wait share one.
    pub(crate) async fn fetch_metadata(&self) -> Fetched {
        let asked_at = Instant::now();
        let mut latest = self.discovery.latest.lock().await;
        if let Some((began, fetched)) = &*latest {
            if *began >= asked_at {
                return fetched.clone();
            }
            sleep_until(*began + FETCH_AT_MOST_EVERY).await;
        }
        let began = Instant::now();
        let fetched = self.discover().await.map(Arc::new);
        if let Ok(metadata) = &fetched {
            *self.discovery.known.lock() = Some(metadata.clone());
        }
        *latest = Some((began, fetched.clone()));
        fetched
    }

    async fn discover(&self) -> Result<Metadata, OidcError> {
        let issuer = &self.settings().issuer;
        let base = issuer.trim_end_matches('/');
        let url = format!("{base}/.well-known/openid-configuration");
        let mut metadata: Metadata = self.http.get(&url, None).await?;
        if metadata.issuer != *issuer {
            let why = format!(
                "it calls itself {}, and `issuer` is {issuer}",
                metadata.issuer
            );
            return Err(OidcError::Unavailable(why));
        }
        let set: KeySet = self.http.get(&metadata.jwks_uri, None).await?;
        let keys = (set.keys.into_iter()).filter_map(|key| serde_json::from_value(key).ok());
        metadata.keys = keys.filter(signs).take(MAX_KEYS).collect();
        Ok(metadata)
    }
}
