//! An HTTP client that sends each request once, to one host, with the site's credentials.

use std::error::Error;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, Method, StatusCode, Url, redirect, retry};
use serde_json::Value;

use crate::wire::{Fault, plain};
use crate::{Credentials, Site, Tap};

pub struct Web {
    client: Client,
    pub base: Url,
    credentials: Credentials,
    /// The header that carries the secret, if that is no bearer token.
    secret_header: Option<HeaderName>,
    tap: Tap,
}

pub struct Request<'a> {
    pub method: Method,
    /// From the base's path on.
    pub path: &'a str,
    /// A text goes as it is, and anything else as JSON.
    pub body: Option<&'a Value>,
    pub patience: Duration,
    pub max_reply_bytes: usize,
}

/// An error only says that the process already has its provider.
pub fn provide_cryptography() {
    #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl Web {
    pub fn new(site: &Site, secret_header: Option<HeaderName>) -> Result<Self, String> {
        let base = site.url(&["http", "https"])?;
        provide_cryptography();
        // A kept connection can fail just as a request goes out, which leaves its fate unknown.
        let mut builder = Client::builder()
            .pool_max_idle_per_host(0)
            .retry(retry::never())
            .redirect(redirect::Policy::none())
            .no_proxy();
        if let Some(pem) = site.credentials.ca_pem()? {
            let roots = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
            if roots.is_empty() || base.scheme() == "http" {
                return Err("`ca_file` needs a certificate in PEM, and an https address".into());
            }
            builder = builder.tls_certs_only(roots);
        } else if base.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        }
        site.credentials.secret()?;
        Ok(Self {
            client: builder.build().map_err(|error| root_cause(&error))?,
            base,
            credentials: site.credentials.clone(),
            secret_header,
            tap: site.tap.clone(),
        })
    }

    pub async fn fetch(&self, request: Request<'_>) -> Result<(StatusCode, Vec<u8>), Fault> {
        let url = format!(
            "{}{}",
            self.base.as_str().trim_end_matches('/'),
            request.path
        );
        let mut shown = format!("{} {}", request.method, request.path);
        let mut building = self.client.request(request.method, url);
        if let Some(body) = request.body {
            let media_type = if body.is_string() {
                "text/plain"
            } else {
                "application/json"
            };
            shown = format!("{shown} {}", plain(body));
            building = building
                .header(CONTENT_TYPE, media_type)
                .body(plain(body).into_owned());
        }
        let unusable = |why: String| Fault::Unsent(format!("cannot be logged in to: {why}"));
        let secret = self.credentials.secret().map_err(unusable)?;
        if let Some(user) = &self.credentials.user {
            building = building.basic_auth(user, secret.as_ref());
        } else if let Some(secret) = &secret {
            let (name, text) = match self.secret_header.clone() {
                Some(name) => (name, secret.clone()),
                None => (AUTHORIZATION, format!("Bearer {secret}")),
            };
            let mut value = HeaderValue::try_from(text).map_err(|e| unusable(e.to_string()))?;
            value.set_sensitive(true);
            building = building.header(name, value);
        }
        self.tap.sent(shown);
        let mut response = building
            .timeout(request.patience)
            .send()
            .await
            .map_err(fault)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(fault)? {
            body.extend(chunk);
            if body.len() > request.max_reply_bytes {
                let limit = request.max_reply_bytes / 1024;
                return Err(Fault::Unanswered(format!(
                    "sent a reply of over {limit} KiB"
                )));
            }
        }
        // A refusal may repeat the secret, and is quoted in the record.
        if let Some(secret) = secret.filter(|_| !response.status().is_success()) {
            body = String::from_utf8_lossy(&body)
                .replace(&secret, "[secret]")
                .into();
        }
        self.tap
            .received([response.status().as_str().as_bytes(), b" ", &body].concat());
        Ok((response.status(), body))
    }
}

fn fault(error: reqwest::Error) -> Fault {
    let is_unsent = error.is_connect() || error.is_builder();
    let is_late = error.is_timeout();
    let cause = root_cause(&error.without_url());
    match (is_unsent, is_late) {
        (true, _) => Fault::Unsent(format!("cannot be reached: {cause}")),
        (_, true) => Fault::Unanswered("did not answer in time".into()),
        _ => Fault::Unanswered(format!("broke off its answer, or garbled it: {cause}")),
    }
}
