//! An HTTP client that sends each request once, to one host, with the site's credentials.

use std::error::Error;
use std::time::Duration;

use reqwest::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue,
};
use reqwest::{Certificate, Client, Method, StatusCode, Url, redirect, retry};
use serde_json::Value;

use crate::wire::{Fault, plain};
use crate::{Credentials, Site, Tap};

pub struct Web {
    client: Client,
    pub base: Url,
    pub credentials: Credentials,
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

/// With the fix, where the TLS library's words give none. It has no types for these.
pub fn root_cause(error: &dyn Error) -> String {
    match (error.source(), error.to_string()) {
        (Some(cause), _) => root_cause(cause),
        (_, words) if words.contains("CaUsedAsEndEntity") => {
            "its certificate is marked as a CA's, which a server may not present; make it again \
             with `basicConstraints=critical,CA:FALSE`, and name it or its issuer in `ca_file`"
                .into()
        }
        (_, words) if words.contains("UnknownIssuer") => {
            "its certificate's issuer is not trusted; name the issuer's certificate in `ca_file`"
                .into()
        }
        (_, words) => words,
    }
}

impl Web {
    /// No request has less patience than `least_patience`.
    pub fn new(
        site: &Site,
        secret_header: Option<HeaderName>,
        least_patience: Duration,
    ) -> Result<Self, String> {
        let base = site.url(&["http", "https"])?;
        provide_cryptography();
        // A kept connection can fail just as a request goes out, which leaves its fate unknown.
        let mut builder = Client::builder()
            .pool_max_idle_per_host(0)
            // Only a timeout of its own shows that nothing was sent.
            .connect_timeout(least_patience * 3 / 4)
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
        let is_get = request.method == Method::GET;
        let mut building = self.client.request(request.method, url);
        if is_get {
            // A proxy's stored copy says nothing of the instrument now.
            building = building.header(CACHE_CONTROL, "no-cache");
        } else if request.body.is_none_or(|body| body == "") {
            // The client would leave it out, and lighttpd refuses such a POST with 411.
            building = building.header(CONTENT_LENGTH, 0);
        }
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
        _ if cause.contains("close_notify") => Fault::Unanswered(
            "closed the connection with no TLS close_notify, so its answer may be cut short; \
             have it send `Content-Length`, or put a proxy that does in front of it"
                .into(),
        ),
        _ => Fault::Unanswered(format!("broke off its answer, or garbled it: {cause}")),
    }
}
