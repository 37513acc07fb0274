//! OPC UA: reading and writing nodes, and calling methods.

mod certificate;
mod variant;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use async_trait::async_trait;
use fabric_schemas::Timestamp;
use futures::FutureExt;
use opcua::client::{Client, ClientBuilder, IdentityToken, Session};
use opcua::crypto::{SecurityPolicy, X509};
use opcua::types::{CallMethodRequest, MessageSecurityMode, NodeId, StatusCode};
use opcua::types::{TimestampsToReturn, WriteValue};
use reqwest::Url;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

pub use self::certificate::OpcUaCertificate;
use crate::Site;
use crate::wire::{
    self, Fault, Field, Format, Identity, Message, Outgoing, Protocol, Reply, TransportNeeds,
};
use crate::wire::{CheckResult, MAX_REPLY_BYTES, MAX_WAIT_MS, Pattern, Transport};
use crate::wire::{StopBurst, millis, plain, quote, require_ms};

/// Short, because a server has few sessions, and one that is given up is not closed.
const SESSION_TIMEOUT_MS: u32 = 30_000;
const MAX_ARRAY_LENGTH: usize = 32 * 1024;

/// A profile's `[opcua]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "OpcUaSettings")]
pub struct Settings {
    pub security: Security,
    #[serde(default = "wire::default_timeout_ms")]
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub timeout_ms: u32,
    pub identity: Option<Identity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Security {
    None,
    /// With the policy Basic256Sha256.
    SignAndEncrypt,
}

fn node(text: &str) -> Result<NodeId, String> {
    let message = "write a node's id, such as \"ns=2;s=Oven.Temperature\" or \"ns=2;i=1001\"";
    text.parse().map_err(|_| message.into())
}

impl Protocol for Settings {
    fn name(&self) -> &'static str {
        "opcua"
    }

    fn keys(&self) -> &'static [&'static str] {
        &["reply", "pointer", "ack", "as"]
    }

    fn check(&self) -> CheckResult {
        require_ms(self.timeout_ms, "timeout_ms", 1..=MAX_WAIT_MS)
    }

    fn check_query(&self, query: &str, _: Option<Format>) -> Result<(), String> {
        node(query).map(drop)
    }

    fn check_message(&self, message: &Message) -> Result<(), String> {
        if message.to.placeholders().next().is_some() {
            return Err("a node's id takes no placeholder; put it in `value`".into());
        }
        node(&message.to.written)?;
        message.on.as_deref().map(node).transpose()?;
        let values = message.value.as_ref();
        if message.on.is_none() && !values.is_some_and(|value| value.is_single()) {
            return Err("write one `value` for a node, or name a method's object in `on`".into());
        }
        let is_typed = message.formats.len() == values.map_or(0, |value| value.count());
        if !is_typed || message.formats.contains(&Format::Hex16) {
            return Err(
                "a server takes only the exact type; give `as` for each value: boolean, \
                 uint8, int16, uint16, int32, uint32, int64, float32, float64 or string"
                    .into(),
            );
        }
        Ok(())
    }

    fn check_order(&self, order: &Outgoing) -> Result<(), String> {
        variant::arguments(order).map(drop)
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    /// The server gives a status for each write and call, and says so if it is in doubt.
    fn is_answered(&self, _: &str, _: Option<&Pattern>) -> bool {
        true
    }

    fn stop_waits_ms(&self, commands: usize, _queries: usize) -> u64 {
        StopBurst::waits_ms(commands)
    }

    fn transport(&self, site: &Site, _: &TransportNeeds) -> Result<Box<dyn Transport>, String> {
        site.credentials.login()?;
        if site.credentials.ca_file.is_some() {
            return Err("OPC UA trusts a server by its own certificate; remove `ca_file`".into());
        }
        Ok(Box::new(Server {
            url: site.url(&["opc.tcp"])?,
            site: site.clone(),
            settings: self.clone(),
            link: None,
            stop_burst: StopBurst::default(),
            openings: 0,
        }))
    }
}

struct Server {
    url: Url,
    site: Site,
    settings: Settings,
    link: Option<Link>,
    stop_burst: StopBurst,
    openings: u64,
}

struct Link {
    session: Arc<Session>,
    running: AbortOnDropHandle<StatusCode>,
}

/// The OPC UA request that a command becomes.
enum Operation {
    Write(Box<WriteValue>),
    Call(Box<CallMethodRequest>),
}

impl Operation {
    fn of(order: &Outgoing) -> Result<Self, String> {
        let (target, mut arguments) = (node(&order.to)?, variant::arguments(order)?);
        let Some(object) = &order.message.on else {
            let value = WriteValue::value_attr(target, arguments.pop().unwrap_or_default());
            return Ok(Self::Write(Box::new(value)));
        };
        Ok(Self::Call(Box::new(CallMethodRequest {
            object_id: node(object)?,
            method_id: target,
            input_arguments: Some(arguments),
        })))
    }
}

/// The first secure client makes its key, which takes a while.
fn client(site: &Site, is_secure: bool) -> Result<Client, String> {
    if is_secure {
        // The old one may still serve, and a stop must get its chance with it.
        let renewed = OpcUaCertificate::renew(&site.pki_dir, Timestamp::now());
        renewed.unwrap_or_else(|error| tracing::warn!(%error, "cannot renew the certificate"));
    }
    let _alone = certificate::ONE_AT_A_TIME.lock();
    let private = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&site.pki_dir);
    private.map_err(|error| format!("the folder for certificates cannot be made: {error}"))?;
    let builder = ClientBuilder::new()
        .application_name(certificate::APPLICATION_NAME)
        .application_uri(certificate::APPLICATION_URI)
        .pki_dir(&site.pki_dir)
        .create_sample_keypair(is_secure)
        .max_string_length(MAX_REPLY_BYTES)
        .max_array_length(MAX_ARRAY_LENGTH)
        .request_timeout(millis(wire::MAX_SLOW_REPLY_MS))
        .session_timeout(SESSION_TIMEOUT_MS)
        .session_retry_limit(0);
    builder.client().map_err(|errors| errors.join("; "))
}

impl Server {
    async fn connect(&self, mut client: Client) -> Result<Link, String> {
        let (policy, mode) = match self.settings.security {
            Security::None => (SecurityPolicy::None, MessageSecurityMode::None),
            Security::SignAndEncrypt => (
                SecurityPolicy::Basic256Sha256,
                MessageSecurityMode::SignAndEncrypt,
            ),
        };
        let user = match self.site.credentials.login()? {
            Some((user, password)) => IdentityToken::new_user_name(user, password),
            None => IdentityToken::Anonymous,
        };
        let endpoint = (self.url.as_str(), policy.to_uri(), mode);
        let connected = client.connect_to_matching_endpoint(endpoint, user).await;
        let (session, events) = connected.map_err(|error| error.status().to_string())?;
        session.disable_reconnects();
        let mut running = AbortOnDropHandle::new(events.spawn());
        tokio::select! {
            true = session.wait_for_connection() => {}
            ended = &mut running => return Err(match ended {
                Ok(status) => self.explain(&client, status).await,
                Err(_) => "the client failed".into(),
            }),
        }
        Ok(Link { session, running })
    }

    /// Either side may distrust the other, and the statuses are the same for both.
    async fn explain(&self, client: &Client, status: StatusCode) -> String {
        const DISTRUST: [StatusCode; 3] = [
            StatusCode::BadCertificateUntrusted,
            StatusCode::BadCertificateTimeInvalid,
            StatusCode::BadSecurityChecksFailed,
        ];
        if !DISTRUST.contains(&status) {
            return status.to_string();
        }
        let endpoints = client
            .get_server_endpoints_from_url(self.url.as_str())
            .await;
        let mut certificates = (endpoints.iter().flatten())
            .filter_map(|endpoint| X509::from_byte_string(&endpoint.server_certificate).ok());
        if certificates.any(|it| certificate::is_rejected(&self.site.pki_dir, &it)) {
            return "its certificate is not trusted; if it is the right one, move it from \
                    opcua/rejected to opcua/trusted in the bench's data folder"
                .into();
        }
        format!(
            "{status}; have it trust opcua/own/cert.der from the bench's data folder, \
             and check its clock and the dates of its own certificate"
        )
    }

    /// A session that fails to answer is given up, and with it whatever is queued there.
    async fn request<T, F>(
        &mut self,
        what: &str,
        timeout_ms: Option<u32>,
        make: impl FnOnce(Arc<Session>) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = Result<Vec<T>, opcua::types::Error>>,
    {
        let link = self
            .link
            .as_ref()
            .ok_or(Fault::Unsent("is not connected".into()))?;
        let timeout_ms = timeout_ms.unwrap_or(self.settings.timeout_ms);
        let fault = match timeout(millis(timeout_ms), make(link.session.clone())).await {
            Ok(Ok(mut results)) if results.len() == 1 => return Ok(results.remove(0)),
            Ok(Ok(_)) => Fault::Unanswered(format!("gave no one result for {}", quote(what))),
            Ok(Err(error)) => Fault::Unanswered(format!("was disconnected: {}", error.status())),
            Err(_) => Fault::silence(what, timeout_ms),
        };
        self.link = None;
        Err(fault)
    }
}

/// What a status other than good says of a write or a call.
fn check_status(what: &str, status: StatusCode) -> Result<(), Fault> {
    const IN_DOUBT: [StatusCode; 6] = [
        StatusCode::GoodCompletesAsynchronously,
        StatusCode::BadTimeout,
        StatusCode::BadCommunicationError,
        StatusCode::BadNoCommunication,
        StatusCode::BadInternalError,
        StatusCode::BadUnexpectedError,
    ];
    let words = format!("answered {} with {status}", quote(what));
    match status {
        _ if IN_DOUBT.contains(&status) || status.is_uncertain() => Err(Fault::Unanswered(words)),
        _ if status.is_good() => Ok(()),
        _ => Err(Fault::Refused(words)),
    }
}

#[async_trait]
impl Transport for Server {
    fn connection(&self) -> Option<u64> {
        let is_open = self
            .link
            .as_ref()
            .is_some_and(|link| !link.running.is_finished());
        is_open.then_some(self.openings)
    }

    async fn ensure_connected(&mut self) -> Result<(), String> {
        if self.connection().is_some() {
            return Ok(());
        }
        self.link = None;
        let (site, is_secure) = (self.site.clone(), self.settings.security != Security::None);
        let connecting = async {
            let client = tokio::task::spawn_blocking(move || client(&site, is_secure)).await;
            let client = client.map_err(|error| error.to_string())??;
            let connected = timeout(millis(self.settings.timeout_ms), self.connect(client)).await;
            connected.map_err(|_| "no session within the timeout")?
        };
        let link: Result<_, String> = connecting.await;
        self.link = Some(link.map_err(|why| format!("cannot be reached: {why}"))?);
        self.openings += 1;
        Ok(())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        let nodes = [node(query).map_err(Fault::Unsent)?.into()];
        self.site.tap.sent(format!("read {query}"));
        let read = |it: Arc<Session>| async move {
            it.read(&nodes, TimestampsToReturn::Neither, 0.0).await
        };
        let data = self.request(query, field.timeout_ms, read).await?;
        let status = data.status();
        let value = data.value.as_ref().map_or(Value::Null, variant::to_json);
        self.site.tap.received(format!("{status} {value}"));
        if [
            StatusCode::BadNodeIdUnknown,
            StatusCode::BadUserAccessDenied,
        ]
        .contains(&status)
        {
            check_status(query, status)?;
        }
        Ok(Reply {
            text: (status.is_good() && !value.is_null()).then(|| plain(&value).into_owned()),
            ..Reply::default()
        })
    }

    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        let method = match Operation::of(order).map_err(Fault::Unsent)? {
            Operation::Call(method) => *method,
            Operation::Write(value) => {
                let write = |it: Arc<Session>| async move { it.write(&[*value]).await };
                let status = self.request(&order.to, None, write).await?;
                return check_status(&order.to, status).map(|()| Reply::default());
            }
        };
        let call = |it: Arc<Session>| async move { it.call(vec![method]).await };
        let result = self.request(&order.to, None, call).await?;
        check_status(&order.to, result.status_code)?;
        let outputs: Value = result
            .output_arguments
            .iter()
            .flatten()
            .map(variant::to_json)
            .collect();
        Ok(outputs.to_string().into())
    }

    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]) {
        let requests = orders.iter().filter_map(|order| {
            let (session, act) = (
                self.link.as_ref()?.session.clone(),
                Operation::of(order).ok()?,
            );
            let request = async move {
                match act {
                    Operation::Write(value) => drop(session.write(&[*value]).await),
                    Operation::Call(method) => drop(session.call(vec![*method]).await),
                }
            };
            Some(request.boxed())
        });
        let requests = requests.collect();
        self.stop_burst.send_all(requests).await;
    }

    fn set_stop_mode(&mut self, is_stop: bool) {
        self.stop_burst.keep_if(is_stop);
    }
}
