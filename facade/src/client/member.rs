//! One address of the facility, and one HTTP exchange with it.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use fabric_evidence::MAX_PAGE_TEXT_BYTES;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, Digest, Digester, MhsError, Object, RawJson, json};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Certificate, RequestBuilder, Response, Url, redirect};
use rustls::CertificateError;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::failover::Attempt;
use crate::rpc::WAITED_HEADER;

/// The port of an `mhs://` address that names none (CORE-121).
pub const DEFAULT_PORT: u16 = 7400;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Well under the time after which an endpoint closes an idle connection.
const POOL_IDLE: Duration = Duration::from_secs(10);
const MAX_REFUSAL_BYTES: usize = 1024 * 1024;

/// The HTTP base of an address as a person writes it.
pub fn base_url(address: &str) -> Result<Url, MhsError> {
    let unusable = |why: &str| {
        // What stands before an `@` may be a password, and so may a query.
        let shown = address.rsplit('@').next().unwrap_or_default();
        let shown = json::abridge(shown.split('?').next().unwrap_or_default(), 120);
        MhsError::new(Code::InvalidParams, format!("the address {shown:?} {why}"))
            .remedy("Write an address like http://127.0.0.1:7400 or https://c1.lab.example:7400.")
    };
    let parse = |text: &str| Url::parse(text).map_err(|_| unusable("is not a URL"));
    let mut url = parse(address.trim())?;
    if !matches!(url.scheme(), "http" | "https" | "mhs") {
        return Err(unusable("does not start with http://, https:// or mhs://"));
    }
    let has_credentials = !url.username().is_empty() || url.password().is_some();
    if has_credentials || url.query().is_some() || url.fragment().is_some() {
        return Err(unusable("may have no user name, query or fragment"));
    }
    if url.scheme() == "mhs" {
        let host = url.host_str().unwrap_or_default();
        let port = url.port().unwrap_or(DEFAULT_PORT);
        url = parse(&format!("http://{host}:{port}"))?;
    }
    let path = url.path().trim_end_matches('/');
    let prefix = path.strip_suffix("/mhs/v1/rpc").unwrap_or(path).to_owned();
    url.set_path(&prefix);
    Ok(url)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

#[derive(Clone)]
pub(super) struct Member {
    base: Url,
    http: reqwest::Client,
    credentials: HeaderMap,
    /// When the message came that its requests pass on.
    pub first_seen: Option<Instant>,
}

impl Member {
    pub fn new(address: &str, token: Option<&str>, ca_pem: Option<&str>) -> Result<Self, MhsError> {
        let base = base_url(address)?;
        let mut credentials = HeaderMap::new();
        if let Some(token) = token {
            if base.scheme() == "http" && !is_loopback(&base) {
                let message = format!("a token is not sent to {base} unencrypted");
                return Err(MhsError::new(Code::TransportInsecure, message)
                    .remedy("Use an https:// address. Plain HTTP is for loopback only."));
            }
            credentials.insert(AUTHORIZATION, bearer(token)?);
        }
        Ok(Self {
            http: http_client(&base, ca_pem)?,
            base,
            credentials,
            first_seen: None,
        })
    }

    pub fn address(&self) -> &str {
        self.base.as_str().trim_end_matches('/')
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        url
    }

    pub fn get(&self, path: &str, query: &[(&str, &str)]) -> RequestBuilder {
        let mut url = self.url(path);
        url.query_pairs_mut().extend_pairs(query);
        self.http.get(url).headers(self.credentials.clone())
    }

    pub fn get_anonymously(&self, path: &str) -> RequestBuilder {
        self.http.get(self.url(path))
    }

    fn posting(&self, request: Bytes, patience: Duration) -> RequestBuilder {
        self.posting_to("/mhs/v1/rpc", request, patience)
    }

    pub fn posting_to(&self, path: &str, request: Bytes, patience: Duration) -> RequestBuilder {
        let mut headers = self.credentials.clone();
        if let Some(first_seen) = self.first_seen {
            headers.insert(WAITED_HEADER, millis(first_seen.elapsed()).into());
        }
        (self.http.post(self.url(path)))
            .headers(headers)
            .header(CONTENT_TYPE, "application/json")
            .timeout(patience)
            .body(request)
    }

    pub async fn post(&self, request: Bytes, patience: Duration) -> Attempt<Vec<u8>> {
        fetch(self.posting(request, patience), MAX_PAGE_TEXT_BYTES).await
    }

    /// [`Self::post`], whatever the status of the response.
    pub async fn exchange(&self, request: Bytes, patience: Duration) -> Attempt<Vec<u8>> {
        match self.posting(request, patience).send().await {
            Ok(response) => read_body(response, MAX_PAGE_TEXT_BYTES).await,
            Err(error) => failure(&error),
        }
    }

    pub async fn call(&self, request: Bytes, patience: Duration) -> Attempt<RawJson> {
        match self.post(request, patience).await.answer() {
            Ok(body) => read_answer(&body)
                .unwrap_or_else(|| Attempt::Dropped("the answer is not JSON-RPC".to_owned())),
            Err(failed) => failed,
        }
    }
}

fn bearer(token: &str) -> Result<HeaderValue, MhsError> {
    let mut value = Some(token)
        .filter(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()))
        .and_then(|token| HeaderValue::from_str(&format!("Bearer {token}")).ok())
        .ok_or_else(|| {
            MhsError::new(Code::InvalidParams, "the token is not one word of ASCII")
                .remedy("Give the token alone, as it was issued.")
        })?;
    value.set_sensitive(true);
    Ok(value)
}

fn http_client(base: &Url, ca_pem: Option<&str>) -> Result<reqwest::Client, MhsError> {
    // An error only says that the process already has its provider.
    #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("labfabric/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(POOL_IDLE);
    if is_loopback(base) {
        builder = builder.no_proxy();
    }
    if base.scheme() == "http" {
        // Spares plain HTTP the loading of the system's certificates.
        builder = builder.tls_certs_only([]);
    } else if let Some(pem) = ca_pem {
        let roots = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
        if roots.is_empty() {
            let message = "the CA file holds no certificate in PEM";
            return Err(MhsError::new(Code::InvalidParams, message)
                .remedy("Name the certificate of the CA that issued the API's certificate."));
        }
        builder = builder.tls_certs_only(roots);
    }
    builder.build().map_err(|error| {
        let message = format!("TLS cannot be set up: {}", root_cause(&error));
        MhsError::new(Code::InvalidParams, message).remedy("Check the CA file.")
    })
}

/// The body of a JSON-RPC request. HTTP pairs it with its answer, so one id serves for all.
pub fn request(method: &str, params: Value) -> Bytes {
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    request.to_string().into()
}

/// Sends a request, and yields its response if that has a status of success.
pub(super) async fn open(request: RequestBuilder) -> Attempt<Response> {
    let response = match request.send().await {
        Ok(response) if response.status().is_success() => return Attempt::Answered(response),
        Ok(response) => response,
        Err(error) => return failure(&error),
    };
    let status = response.status();
    if let Attempt::Answered(body) = read_body(response, MAX_REFUSAL_BYTES).await
        && let Some(Attempt::Refused(error)) = read_answer(&body)
    {
        return Attempt::Refused(error);
    }
    // A gateway answers 5xx also when the endpoint behind it took the request and fell silent.
    if status.is_server_error() {
        return Attempt::Dropped(format!("HTTP {status}"));
    }
    Attempt::Unsent(format!("HTTP {status}, so it is not an OpenMHS endpoint"))
}

pub(super) async fn fetch(request: RequestBuilder, max_bytes: usize) -> Attempt<Vec<u8>> {
    match open(request).await.answer() {
        Ok(response) => read_body(response, max_bytes).await,
        Err(failed) => failed,
    }
}

/// Writes the body to what `begin` makes, and yields that with the body's digest.
pub(super) async fn save<W: io::Write>(
    request: RequestBuilder,
    max_bytes: usize,
    begin: &impl Fn() -> io::Result<W>,
) -> Attempt<(W, Digest)> {
    let unsaved = |error| MhsError::new(Code::Internal, format!("it cannot be saved: {error}"));
    let response = match open(request).await.answer() {
        Ok(response) => response,
        Err(failed) => return failed,
    };
    let (mut saved, mut digester) = match begin() {
        Ok(saved) => (saved, Digester::default()),
        Err(error) => return Attempt::Refused(unsaved(error)),
    };
    let write = |chunk: &[u8]| {
        digester.add(chunk);
        saved.write_all(chunk).map_err(unsaved)
    };
    match pass_body(response, max_bytes, write).await.answer() {
        Ok(_) => Attempt::Answered((saved, digester.finish())),
        Err(failed) => failed,
    }
}

async fn read_body(response: Response, max_bytes: usize) -> Attempt<Vec<u8>> {
    let mut body = Vec::new();
    let keep = |chunk: &[u8]| {
        body.extend_from_slice(chunk);
        Ok(())
    };
    match pass_body(response, max_bytes, keep).await.answer() {
        Ok(_) => Attempt::Answered(body),
        Err(failed) => failed,
    }
}

/// Gives `take` the body as it comes, and yields its size.
async fn pass_body(
    mut response: Response,
    max_bytes: usize,
    mut take: impl FnMut(&[u8]) -> Result<(), MhsError>,
) -> Attempt<usize> {
    let mut size = 0;
    loop {
        let chunk = match response.chunk().await {
            Ok(Some(chunk)) => chunk,
            Ok(None) => return Attempt::Answered(size),
            Err(error) => return failure(&error),
        };
        size += chunk.len();
        if size > max_bytes {
            return Attempt::Dropped(format!("the answer is over {} MiB", max_bytes >> 20));
        }
        if let Err(error) = take(&chunk) {
            return Attempt::Refused(error);
        }
    }
}

fn failure<T>(error: &reqwest::Error) -> Attempt<T> {
    if error.is_connect() {
        match certificate_fault(error) {
            Some(fault) => Attempt::Untrusted(fault.clone()),
            None => Attempt::Unsent(root_cause(error)),
        }
    } else if error.is_timeout() {
        Attempt::TimedOut
    } else {
        Attempt::Dropped(root_cause(error))
    }
}

fn certificate_fault<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a CertificateError> {
    if let Some(rustls::Error::InvalidCertificate(fault)) = error.downcast_ref() {
        return Some(fault);
    }
    // The `source` of an `io::Error` skips the error that it wraps.
    match error.downcast_ref::<io::Error>() {
        Some(wrapper) => certificate_fault(wrapper.get_ref()?),
        None => certificate_fault(error.source()?),
    }
}

fn root_cause(mut error: &dyn Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}

/// The result or the error of a JSON-RPC response, or None if `body` is not one.
fn read_answer(body: &[u8]) -> Option<Attempt<RawJson>> {
    #[derive(Deserialize)]
    struct Answer {
        result: Option<RawJson>,
        error: Option<RpcError>,
    }
    #[derive(Deserialize)]
    struct RpcError {
        message: String,
        data: Object,
    }
    let answer: Answer = serde_json::from_slice(body).ok()?;
    let Some(RpcError { message, mut data }) = answer.error else {
        return answer.result.map(Attempt::Answered);
    };
    data.insert("message".to_owned(), message.into());
    serde_json::from_value(data.into())
        .ok()
        .map(Attempt::Refused)
}
