//! An HTTP client that sends each request once, to one host, with the site's credentials.

#[cfg(test)]
mod tests;

use std::error::Error;
use std::time::Duration;
use std::{io, iter};

use reqwest::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue,
    TRANSFER_ENCODING,
};
use reqwest::{Certificate, Client, Method, StatusCode, Url, redirect, retry};
use rustls::{CertificateError, OtherError};
use serde_json::Value;

use crate::spool::Spool;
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
    pub time_limit: Duration,
    pub max_reply_bytes: usize,
}

/// An error only says that the process already has its provider.
pub fn provide_cryptography() {
    #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// `error`, then what caused it, and so on.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>() {
            // Its `source` would skip the error that it wraps.
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => error.source(),
        }
    })
}

/// The innermost cause in words, with the fix for a common mistake in a certificate.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let root = causes(error).last().unwrap_or(error);
    let Some(rustls::Error::InvalidCertificate(fault)) = root.downcast_ref() else {
        return root.to_string();
    };
    match fault {
        CertificateError::UnknownIssuer => {
            "its certificate's issuer is not trusted; name the issuer's certificate in `ca_file`"
                .into()
        }
        CertificateError::Other(OtherError(other))
            if matches!(other.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
        {
            "its certificate is marked as a CA's, which a server may not present; make it again \
             with `basicConstraints=critical,CA:FALSE`, and name it or its issuer in `ca_file`"
                .into()
        }
        _ => root.to_string(),
    }
}

impl Web {
    /// `least_time_limit` is the shortest time limit that any request will have.
    pub fn new(
        site: &Site,
        secret_header: Option<HeaderName>,
        least_time_limit: Duration,
    ) -> Result<Self, String> {
        let base = site.url(&["http", "https"])?;
        provide_cryptography();
        // No connection is reused: it could fail just as a request goes out, and the outcome would
        // be unknown.
        let mut builder = Client::builder()
            .pool_max_idle_per_host(0)
            // Connecting times out before the request does, because only that error shows that
            // nothing was sent.
            .connect_timeout(least_time_limit * 3 / 4)
            // Some embedded servers know a header only as `Content-Length`, in this case.
            .http1_title_case_headers()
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
        self.fetch_into(request, None).await
    }

    /// With a `spool`, the body of a success goes there, and the one that is returned is empty.
    pub async fn fetch_into(
        &self,
        request: Request<'_>,
        spool: Option<&mut Spool>,
    ) -> Result<(StatusCode, Vec<u8>), Fault> {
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
            .timeout(request.time_limit)
            .send()
            .await
            .map_err(fault)?;
        let headers = response.headers();
        let is_framed =
            headers.contains_key(CONTENT_LENGTH) || headers.contains_key(TRANSFER_ENCODING);
        let body_fault = if is_framed {
            fault
        } else {
            unframed_body_fault
        };
        let mut spool = spool.filter(|_| response.status().is_success());
        let (mut body, mut size) = (Vec::new(), 0);
        while let Some(chunk) = response.chunk().await.map_err(body_fault)? {
            match &mut spool {
                Some(spool) => spool.add(&chunk).await,
                None => body.extend_from_slice(&chunk),
            }
            size += chunk.len();
            if size > request.max_reply_bytes {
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
    let error = error.without_url();
    let cause = root_cause(&error);
    if error.is_connect() || error.is_builder() {
        Fault::Unsent(format!("cannot be reached: {cause}"))
    } else if error.is_timeout() {
        Fault::Unanswered("did not answer in time".into())
    } else {
        Fault::Unanswered(format!("broke off its answer, or garbled it: {cause}"))
    }
}

/// A body with no stated length ends when the connection does. Over TLS, only the server's
/// `close_notify` shows that this end was meant, and rustls reports its absence as an early end.
fn unframed_body_fault(error: reqwest::Error) -> Fault {
    let is_early_end = causes(&error)
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::UnexpectedEof);
    if is_early_end {
        let message = "closed the connection with no TLS close_notify, so its answer may be cut \
                       short; have it send `Content-Length`, or put a proxy that does in front of it";
        return Fault::Unanswered(message.into());
    }
    fault(error)
}
