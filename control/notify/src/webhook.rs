//! A JSON document, posted to a URL.

use fabric_schemas::notify::{Notification, Undelivered, Webhook};
use fabric_schemas::{EndpointId, json};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Client, StatusCode, Url, redirect};
use serde::Serialize;

use crate::{Failure, is_loopback, secret, text};

/// A part of a path that is this long is taken for a key, as in a chat service's URLs.
const KEY_CHARS: usize = 20;
/// Chat services refuse a much longer `text`.
const MAX_TEXT_CHARS: usize = 3500;

pub struct Poster {
    client: Client,
    url: Url,
    token: Option<String>,
}

#[derive(Serialize)]
struct Document<'a> {
    facility: &'a EndpointId,
    /// For chat services, with the characters escaped that they take as mentions and links.
    text: String,
    notifications: &'a [Notification],
}

impl Poster {
    pub fn new(webhook: &Webhook, ca_pem: Option<&str>) -> Result<Self, Failure> {
        let url = match (&webhook.url, &webhook.url_file) {
            (Some(url), None) => public_url(url)?,
            (None, Some(file)) => parse(&secret::read(file)?)?,
            _ => return Err("a webhook has either `url` or `url_file`".into()),
        };
        let token = webhook
            .token_file
            .as_deref()
            .map(secret::read)
            .transpose()?;
        let is_local = url.host_str().is_some_and(is_loopback);
        if (token.is_some() || webhook.url_file.is_some()) && url.scheme() == "http" && !is_local {
            return Err("a secret is sent only over https".into());
        }
        let client = http_client(&url, ca_pem)?;
        Ok(Self { client, url, token })
    }

    pub async fn send(
        self,
        facility: &EndpointId,
        notifications: &[Notification],
    ) -> Result<(), Failure> {
        let subject = text::subject(facility, notifications);
        let text = format!("{subject}\n\n{}", text::body(notifications));
        let text = json::abridge(&text, MAX_TEXT_CHARS).replace('&', "&amp;");
        let document = Document {
            facility,
            text: text.replace('<', "&lt;").replace('>', "&gt;"),
            notifications,
        };
        let mut request = (self.client.post(self.url))
            .header(CONTENT_TYPE, "application/json")
            .body(json::to_raw(&document).get().to_owned());
        if let Some(token) = self.token {
            request = request.bearer_auth(token);
        }
        match request.send().await.map_err(failure)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(Failure::from(format!("it answered {status}")).of_kind(kind_of(status))),
        }
    }
}

/// Even a 403 can be about one message, when a firewall dislikes its text.
fn kind_of(status: StatusCode) -> Undelivered {
    let may_pass = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
    match status.is_client_error() && !may_pass {
        true => Undelivered::Refused(status.as_u16()),
        false => Undelivered::PutOff(status.as_u16()),
    }
}

/// A client that posts to `url`. It trusts `ca_pem`, or else the host's authorities.
pub fn http_client(url: &Url, ca_pem: Option<&str>) -> Result<Client, Failure> {
    #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
    let _already_installed = rustls::crypto::ring::default_provider().install_default();
    // A redirect would turn the POST into a GET, whose success delivers nothing.
    let mut builder = Client::builder().redirect(redirect::Policy::none());
    if url.host_str().is_some_and(is_loopback) {
        builder = builder.no_proxy();
    }
    if let Some(pem) = ca_pem {
        let roots = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
        if roots.is_empty() {
            return Err("`ca_pem` holds no certificate".into());
        }
        builder = builder.tls_certs_only(roots);
    } else if url.scheme() == "http" {
        // A host with no authorities installed can still send this.
        builder = builder.tls_certs_only([]);
    }
    builder.build().map_err(failure)
}

fn failure(error: reqwest::Error) -> Failure {
    Failure::caused_by(&error.without_url())
}

fn parse(text: &str) -> Result<Url, Failure> {
    let url = Url::parse(text).ok();
    (url.filter(|it| ["http", "https"].contains(&it.scheme())))
        .ok_or_else(|| "a webhook's URL begins with https:// or http://".into())
}

/// One that may stand in the record and in backups.
fn public_url(text: &str) -> Result<Url, Failure> {
    let url = parse(text)?;
    let may_hold_key = !url.username().is_empty()
        || url.password().is_some()
        || url.query().or(url.fragment()).is_some()
        || url.path().split('/').any(|part| part.len() >= KEY_CHARS);
    match may_hold_key {
        true => Err("the URL may hold a key, which would stand in the record; \
                     put it in a file, and give `url_file` (--webhook-file)"
            .into()),
        false => Ok(url),
    }
}
