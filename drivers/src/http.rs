//! Instruments with an HTTP interface.

#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use reqwest::header::HeaderName;
use reqwest::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::Site;
use crate::spool::Spool;
use crate::web::{Request, Web};
use crate::wire::{
    self, Fault, Field, Format, Identity, Message, Outgoing, Protocol, Reply, TransportNeeds,
};
use crate::wire::{BRIEF_WAIT_MS, IdentityScope, StopBurst, millis, quote, require, require_ms};
use crate::wire::{CheckResult, MAX_BLOCK_BYTES, MAX_REPLY_BYTES, MAX_WAIT_MS, Transport};

const METHODS: [Method; 5] = [
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
    Method::GET,
];

/// A profile's `[http]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "HttpSettings")]
pub struct Settings {
    #[serde(default = "wire::default_timeout_ms")]
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub timeout_ms: u32,
    pub identity: Option<Identity>,
    pub secret_header: Option<String>,
}

fn check_path(path: &str) -> Result<(), String> {
    let is_plain = |c: char| c.is_ascii_graphic() && !"#\\".contains(c);
    let message = "write a path such as \"/status\", with %20 for a space";
    (path.starts_with('/') && path.chars().all(is_plain))
        .then_some(())
        .ok_or(message.into())
}

fn method_and_path(to: &str) -> Result<(Method, &str), String> {
    let (method, path) = to.split_once(' ').unwrap_or_default();
    let method = METHODS.into_iter().find(|known| known == method);
    let method = method.ok_or("write a method and a path, such as \"PUT /setpoint\"")?;
    check_path(path).map(|()| (method, path))
}

impl Protocol for Settings {
    fn name(&self) -> &'static str {
        "http"
    }

    fn keys(&self) -> &'static [&'static str] {
        &["reply", "pointer", "ack", "block"]
    }

    fn check(&self) -> CheckResult {
        let is_name = |name: &String| name.parse::<HeaderName>().is_ok();
        let message = "write the header's name alone, such as \"X-Api-Key\"";
        require(
            self.secret_header.iter().all(is_name),
            &["secret_header"],
            message,
        )?;
        require_ms(self.timeout_ms, "timeout_ms", 1..=MAX_WAIT_MS)
    }

    fn check_query(&self, query: &str, _: Option<Format>) -> Result<(), String> {
        check_path(query)
    }

    fn check_message(&self, message: &Message) -> Result<(), String> {
        message.check_untyped()?;
        method_and_path(&message.to.written.replace("{#}", "0")).map(drop)
    }

    fn check_order(&self, order: &Outgoing) -> Result<(), String> {
        method_and_path(&order.to).map(drop)
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    fn stop_waits_ms(&self, commands: usize, _queries: usize) -> u64 {
        let glance_ms = self.identity.as_ref().map_or(0, |_| BRIEF_WAIT_MS);
        u64::from(glance_ms) + StopBurst::waits_ms(commands)
    }

    fn transport(&self, site: &Site, _: &TransportNeeds) -> Result<Box<dyn Transport>, String> {
        let secret_header = self
            .secret_header
            .as_ref()
            .and_then(|name| name.parse().ok());
        Ok(Box::new(Server {
            web: Arc::new(Web::new(site, secret_header, millis(self.timeout_ms))?),
            stop_burst: StopBurst::default(),
            timeout_ms: self.timeout_ms,
            spool_dir: site.spool_dir.clone(),
            absences: 0,
        }))
    }
}

struct Server {
    web: Arc<Web>,
    stop_burst: StopBurst,
    timeout_ms: u32,
    spool_dir: Option<PathBuf>,
    /// Each request has its own connection, so only a refused one shows that the instrument left.
    absences: u64,
}

impl Server {
    async fn fetch(
        &mut self,
        to: &str,
        body: Option<&Value>,
        field: &Field,
    ) -> Result<Reply, Fault> {
        let (method, path) = method_and_path(to).map_err(Fault::Unsent)?;
        let request = Request {
            method,
            path,
            body,
            time_limit: millis(field.timeout_ms.unwrap_or(self.timeout_ms)),
            max_reply_bytes: if field.is_large() {
                MAX_BLOCK_BYTES
            } else {
                MAX_REPLY_BYTES
            },
        };
        let mut block = (field.block.as_ref()).map(|_| Spool::new(self.spool_dir.as_deref()));
        let fetched = self.web.fetch_into(request, block.as_mut()).await;
        self.absences += u64::from(matches!(fetched, Err(Fault::Unsent(_))));
        let (status, body) = fetched?;
        if let Some(block) = block.filter(|_| status.is_success()) {
            return Ok(Reply {
                blocks: vec![block.finish()],
                ..Reply::default()
            });
        }
        let text = String::from_utf8_lossy(&body).trim().to_owned();
        let said = || self.web.credentials.quote(&text);
        let words = || format!("answered {} with {status}: {}", quote(to), said());
        match status {
            _ if status.is_success() => Ok(text.into()),
            StatusCode::LOCKED | StatusCode::TOO_MANY_REQUESTS => Err(Fault::Busy(words())),
            _ if status.is_client_error() => Err(Fault::Refused(words())),
            // A redirect may follow the act, and a server's or a proxy's error may interrupt it.
            _ => Err(Fault::Unanswered(words())),
        }
    }
}

#[async_trait]
impl Transport for Server {
    fn connection(&self) -> Option<u64> {
        Some(self.absences)
    }

    async fn ensure_connected(&mut self) -> Result<(), String> {
        Ok(())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        self.fetch(&format!("GET {query}"), None, field).await
    }

    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        self.fetch(&order.to, order.value.as_ref(), &Field::default())
            .await
    }

    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]) {
        let time_limit = millis(self.timeout_ms);
        let requests = orders.iter().filter_map(|order| {
            let (method, path) = method_and_path(&order.to).ok()?;
            let (web, path, body) = (self.web.clone(), path.to_owned(), order.value.clone());
            let request = async move {
                let request = Request {
                    method,
                    path: &path,
                    body: body.as_ref(),
                    time_limit,
                    max_reply_bytes: MAX_REPLY_BYTES,
                };
                drop(web.fetch(request).await);
            };
            Some(request.boxed())
        });
        let requests = requests.collect();
        self.stop_burst.send_all(requests).await;
    }

    fn identity_scope(&self) -> IdentityScope {
        IdentityScope::Request
    }

    fn set_stop_mode(&mut self, is_stop: bool) {
        self.stop_burst.keep_if(is_stop);
    }
}
