//! Requests to the provider, each bounded in time and size.

use std::error::Error;
use std::pin::Pin;
use std::time::Duration;

use fabric_config::{SignInConfig, is_confidential};
use oauth2::{AsyncHttpClient, HttpRequest, HttpResponse};
use reqwest::{Certificate, Client, Request, redirect};
use serde::de::DeserializeOwned;

use crate::OidcError;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1024 * 1024;

pub struct Http(Client);

fn failed(error: reqwest::Error) -> OidcError {
    let mut cause: &dyn Error = &error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    OidcError::Unavailable(cause.to_string())
}

impl Http {
    pub fn new(config: &SignInConfig) -> Result<Self, OidcError> {
        // An error only says that the process already has its cryptography.
        #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = Client::builder()
            .user_agent(concat!("labfabric/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            // A connection that went stale would leave it open whether a refresh token was spent.
            .pool_max_idle_per_host(0)
            .timeout(ANSWER_WITHIN);
        if let Some(pem) = &config.ca_pem {
            let roots = Certificate::from_pem_bundle(pem.as_bytes()).map_err(failed)?;
            builder = builder.tls_certs_only(roots);
        } else if config.table.issuer.starts_with("http://") {
            builder = builder.no_proxy().tls_certs_only([]);
        }
        builder.build().map(Self).map_err(failed)
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        url: &str,
        bearer: Option<&str>,
    ) -> Result<T, OidcError> {
        let mut request = self.0.get(url);
        if let Some(token) = bearer {
            request = request.bearer_auth(token);
        }
        let answer = self.send(request.build().map_err(failed)?).await?;
        if !answer.status().is_success() {
            let status = answer.status();
            return Err(OidcError::Unavailable(format!("{url} answered {status}")));
        }
        serde_json::from_slice(answer.body())
            .map_err(|error| OidcError::Unavailable(format!("{url} cannot be read: {error}")))
    }

    async fn send(&self, request: Request) -> Result<HttpResponse, OidcError> {
        if !is_confidential(request.url()) {
            let url = request.url();
            return Err(OidcError::Unavailable(format!("{url} is not https://")));
        }
        let mut response = self.0.execute(request).await.map_err(failed)?;
        let mut answer = HttpResponse::default();
        *answer.status_mut() = response.status();
        *answer.headers_mut() = response.headers().clone();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if answer.body().len() + chunk.len() > MAX_ANSWER_BYTES {
                return Err(OidcError::Unavailable("its answer is over 1 MiB".into()));
            }
            answer.body_mut().extend_from_slice(&chunk);
        }
        Ok(answer)
    }
}

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = OidcError;
    type Future = Pin<Box<dyn Future<Output = Result<HttpResponse, OidcError>> + Send + 'c>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(async move { self.send(request.try_into().map_err(failed)?).await })
    }
}
