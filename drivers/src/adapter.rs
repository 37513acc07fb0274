//! Adapters: programs in any language that talk to an instrument for the bench.
//!
//! An adapter's manifest is a profile, so it has no say in limits, and no part in the record.

mod launch;
mod link;
mod permissions;
mod secrets;
pub mod signature;
mod software;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fabric_schemas::json::abridge;
use futures::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::{JoinHandle, spawn_blocking};

pub use self::launch::withheld;
use self::launch::{Launch, Replaceable};
use self::link::Link;
pub use self::permissions::Permissions;
use self::signature::Files;
use self::software::Reporter;
pub use self::software::Software;
use crate::child::{Child, Refusal, Supervisor};
use crate::origin::Origin;
use crate::wire::{
    self, Fault, Field, Format, Identity, Message, Outgoing, Protocol, Reply, TransportNeeds,
};
use crate::wire::{CheckResult, MAX_BLOCK_BYTES, MAX_REPLY_BYTES, MAX_WAIT_MS, Transport};
use crate::wire::{StopBurst, millis, plain, quote, require, require_ms};
use crate::{AdapterTrust, Site};

/// The version of the protocol on stdio.
const PROTOCOL: u32 = 1;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Of what an adapter says, this much reaches the user.
const MAX_MESSAGE_CHARS: usize = 400;

/// The codes of the errors that say what became of a command. After any other it is unknown.
const FAILED: i64 = 1;
const BUSY: i64 = 2;
const OFFLINE: i64 = 3;
const SILENT: i64 = 4;
const NOT_FOUND: i64 = -32601;

/// A profile's `[adapter]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "AdapterSettings")]
pub struct Settings {
    /// It runs in the manifest's folder.
    pub command: Vec<String>,
    /// The code that the signature covers. The adapter can read no other file of its folder.
    #[serde(default)]
    pub files: Vec<String>,
    #[serde(default)]
    pub permissions: Permissions,
    #[serde(default = "wire::default_timeout_ms")]
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub timeout_ms: u32,
    /// For how long it may take to start, or leave a heartbeat unanswered.
    #[serde(default = "default_patience_ms")]
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub patience_ms: u32,
    pub identity: Option<Identity>,
    pub driver: Option<WrappedDriver>,
}

/// What `labfabric wrap` found in a driver, so that a profile can be checked without running it.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WrappedDriver {
    /// The properties that it can set, and its methods.
    pub commands: Vec<String>,
}

impl WrappedDriver {
    fn check_command(&self, name: &str) -> Result<(), String> {
        if name.contains('{') || self.commands.iter().any(|it| it == name) {
            return Ok(());
        }
        let known = self.commands.iter().map(String::as_str);
        let suffix = format!(".{name}");
        let of_channels = Vec::from_iter(known.clone().filter(|it| it.ends_with(&suffix)));
        let advice = match of_channels.is_empty() {
            true => fabric_source::suggest(name, known),
            false => format!("did you mean `{}`?", of_channels.join("` or `")),
        };
        Err(format!(
            "the driver has no setting or method `{name}`; {} (`adapter.driver.commands` lists \
             them, and takes any that it lacks)",
            abridge(&advice, MAX_MESSAGE_CHARS)
        ))
    }
}

fn default_patience_ms() -> u32 {
    10_000
}

fn check_function(name: &str) -> Result<(), String> {
    let is_plain = |c: char| c.is_ascii_graphic();
    let message = "write the name of one of the adapter's functions; values go in `value`";
    (!name.is_empty() && name.chars().all(is_plain))
        .then_some(())
        .ok_or(message.into())
}

impl Protocol for Settings {
    fn name(&self) -> &'static str {
        "adapter"
    }

    fn keys(&self) -> &'static [&'static str] {
        &["reply", "pointer", "ack", "block", "accept_uncertain"]
    }

    fn check(&self) -> CheckResult {
        let message = "write the program and its arguments, such as [\"python3\", \"oven.py\"]";
        require(!self.command.is_empty(), &["command"], message)?;
        let message =
            "an adapter has at most 256 files; put a folder of data in `permissions.paths`";
        require(self.files.len() <= 256, &["files"], message)?;
        let message = "each list has at most 256 entries";
        require(self.permissions.is_bounded(), &["permissions"], message)?;
        require_ms(self.patience_ms, "patience_ms", 100..=MAX_WAIT_MS)?;
        require_ms(self.timeout_ms, "timeout_ms", 1..=MAX_WAIT_MS)
    }

    fn check_query(&self, query: &str, _: Option<Format>) -> Result<(), String> {
        check_function(query)
    }

    fn check_message(&self, message: &Message) -> Result<(), String> {
        message.check_untyped()?;
        check_function(&message.to.written)?;
        (self.driver.iter()).try_for_each(|it| it.check_command(&message.to.written))
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    fn stop_waits_ms(&self, commands: usize, _queries: usize) -> u64 {
        StopBurst::waits_ms(commands)
    }

    fn transport(&self, site: &Site, needs: &TransportNeeds) -> Result<Box<dyn Transport>, String> {
        site.credentials.login()?;
        let signed = match &site.adapter_trust {
            AdapterTrust::Caller => Ok(Files::new()),
            AdapterTrust::Signer(key) => signature::verify(needs.origin, self, key),
            AdapterTrust::Nobody => {
                Err("an adapter is code, and runs only if signed by a key that \
                 the bench's file names in `signed_by`; `labfabric adapter sign` prints it"
                    .into())
            }
        };
        Ok(Box::new(Host {
            settings: self.clone(),
            site: site.clone(),
            origin: needs.origin.clone(),
            signed: signed?,
            preparing: None,
            process: Process::default(),
            supervisor: Supervisor::default(),
            stop_burst: StopBurst::default(),
            greeted: None,
            link: Link::default(),
            is_stop: false,
        }))
    }
}

struct Host {
    settings: Settings,
    site: Site,
    origin: Origin,
    /// The digests that the signature covered when the bench read it.
    signed: Files,
    /// What comes before a start. It is kept when a caller gives up, so that only one runs at a time.
    preparing: Option<JoinHandle<Result<Launch, String>>>,
    process: Process,
    supervisor: Supervisor,
    stop_burst: StopBurst,
    /// The number of the start whose process has answered `hello`.
    greeted: Option<u64>,
    link: Link,
    is_stop: bool,
}

/// What is known of the latest process.
#[derive(Default)]
struct Process {
    replaceable: Replaceable,
    not_enforced: Vec<&'static str>,
    /// Its latest call failed.
    has_failed: bool,
    /// Why it never answered `hello`.
    failed_start: Option<String>,
}

impl Host {
    /// Checks the files again before a start, since they may have changed since the bench read
    /// them.
    async fn prepare_launch(&mut self) -> Result<Launch, String> {
        self.preparing.take_if(|former| former.is_finished());
        let (settings, site) = (self.settings.clone(), self.site.clone());
        let (origin, signed) = (self.origin.clone(), self.signed.clone());
        let prepare = move || {
            signature::check_files(&origin, &signed)?;
            Launch::prepare(&settings, &origin, &site)
        };
        let preparing = self
            .preparing
            .get_or_insert_with(|| spawn_blocking(prepare));
        let prepared = preparing.await;
        self.preparing = None;
        prepared.map_err(|error| error.to_string())?
    }

    /// The running process, which is started if there is none.
    async fn child(&mut self) -> Result<Arc<Child>, String> {
        let may_start =
            self.supervisor.running().is_none() && (self.is_stop || !self.is_quarantined());
        let launch = match may_start {
            true => self.prepare_launch().await,
            false => Err("its adapter has just ended".into()),
        };
        let child = self.supervisor.get_or_start(self.is_stop, || {
            let started = launch?.start(self.settings.command.join(" "), &self.site)?;
            self.process = Process {
                replaceable: started.replaceable,
                not_enforced: started.not_enforced,
                ..Process::default()
            };
            Ok(started.child)
        });
        child.map_err(|why| match &self.process.failed_start {
            Some(cause) if self.is_quarantined() => format!("{why}. At its last start it {cause}"),
            _ => why,
        })
    }

    /// A process that has failed makes way for a new one, if its device was plugged in again.
    fn follow_devices(&mut self) {
        let Some((child, _)) = self.supervisor.running() else {
            return;
        };
        if std::mem::take(&mut self.process.has_failed)
            && self.process.replaceable
                != Replaceable::now(&self.settings, &self.origin, &self.site)
        {
            let child = child.clone();
            self.supervisor.give_up_on(&child);
        }
    }

    /// Takes the secret and the instrument's address out of an adapter's words. Callers may know
    /// neither.
    fn redact(&self, said: &str) -> String {
        let said = self.site.credentials.redact(said);
        match &self.site.address {
            Some(address) => said.replace(&address.to_string(), "[address]"),
            None => said,
        }
    }

    /// Adds what to do, if `said` tells of a denial.
    fn with_advice(&self, message: String, said: &str) -> String {
        match permissions::advice(said).filter(|_| !self.site.is_unconfined) {
            Some(advice) => format!("{message}; {advice}"),
            None => message,
        }
    }

    fn refusal(&self, name: &str, refusal: &Refusal) -> Fault {
        let said = abridge(&self.redact(&refusal.message), MAX_MESSAGE_CHARS);
        let (name, said) = (quote(name), self.with_advice(format!("{said:?}"), &said));
        match refusal.code {
            FAILED | NOT_FOUND => Fault::Refused(format!("refused {name}: {said}")),
            BUSY => Fault::Busy(format!("refused {name}: {said}")),
            OFFLINE => Fault::Unsent(format!("cannot be reached: {said}")),
            SILENT => Fault::Unanswered(format!("did not answer {name}: {said}")),
            _ => Fault::Unanswered(format!("has an adapter that broke down in {name}: {said}")),
        }
    }

    /// Why a process did not answer `hello`. To Python, a module that it may not read is missing.
    fn failed_start(&self, fault: Fault) -> String {
        let why = self.redact(&fault.into_message());
        match why.contains("ModuleNotFoundError") && !self.site.is_unconfined {
            true => format!(
                "{why}; install it for the Python that `command` names, or if it is a file of \
                 yours, add it to `files`, or its folder to `permissions.paths`"
            ),
            false => self.with_advice(why.clone(), &why),
        }
    }

    fn params(&self, name: &str, value: Option<&Value>, timeout_ms: Option<u32>) -> Value {
        let timeout_ms = timeout_ms.unwrap_or(self.settings.timeout_ms);
        let mut params = json!({"name": name, "stop": self.is_stop, "timeout_ms": timeout_ms});
        if let Some(value) = value {
            params["value"] = value.clone();
        }
        params
    }

    fn is_greeted(&self) -> bool {
        (self.supervisor.running()).is_some_and(|(_, start)| self.greeted == Some(start))
    }

    async fn request(
        &mut self,
        method: &str,
        params: Value,
        limit: Duration,
    ) -> Result<Value, Fault> {
        let (child, _) = self
            .supervisor
            .running()
            .ok_or(Fault::Unsent("lost its adapter".into()))?;
        let child = child.clone();
        let name = &params["name"].as_str().unwrap_or(method).to_owned();
        let answer = child.call(method, params, limit).await;
        let answer = answer.inspect_err(|_| self.supervisor.give_up_on(&child))?;
        self.process.has_failed = answer.is_err();
        answer.map_err(|refusal| self.refusal(name, &refusal))
    }
}

async fn send_heartbeats(child: Weak<Child>, time_limit: Duration, mut software: Reporter) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let Some(child) = child.upgrade() else { return };
        match child.call("ping", json!({}), time_limit).await {
            Ok(answer) => software.note(&answer.unwrap_or_default()),
            Err(fault) => {
                tracing::warn!("an adapter's instrument {}", fault.into_message());
                return child.end("was killed for missing its heartbeat");
            }
        }
    }
}

/// A reading's value, and what the instrument holds against it. One that is `BAD` has no value.
fn with_quality(mut result: Value) -> (Value, Option<String>) {
    let Some(quality) = result["x-quality"].as_str().map(str::to_owned) else {
        return (result, None);
    };
    let reason = result["reason"].as_str().unwrap_or(&quality).to_owned();
    match quality.as_str() {
        "GOOD" => (result["value"].take(), None),
        "UNCERTAIN" => (result["value"].take(), Some(reason)),
        _ => (Value::Null, Some(reason)),
    }
}

fn reply(value: &Value) -> Result<Reply, Fault> {
    let text = (!value.is_null()).then(|| plain(value).into_owned());
    if text
        .as_ref()
        .is_some_and(|text| text.len() > MAX_REPLY_BYTES)
    {
        return Err(Fault::Unanswered("sent a reply of over 64 KiB".into()));
    }
    Ok(Reply {
        text,
        ..Reply::default()
    })
}

#[async_trait]
impl Transport for Host {
    fn connection(&self) -> Option<u64> {
        self.link.connection().filter(|_| self.is_greeted())
    }

    async fn ensure_connected(&mut self) -> Result<(), String> {
        self.follow_devices();
        if self.is_greeted() && (self.is_stop || !self.is_quarantined()) {
            return self.ensure_linked().await.map_err(Fault::into_message);
        }
        let (child, time_limit) = (self.child().await?, millis(self.settings.patience_ms));
        let why = match child
            .call("hello", json!({"protocol": PROTOCOL}), time_limit)
            .await
        {
            Ok(Ok(answer)) if answer["protocol"] == PROTOCOL => {
                self.greeted = self.supervisor.running().map(|(_, start)| start);
                let mut software = Reporter::new(&self.site, &self.process.not_enforced);
                software.note(&answer);
                tokio::spawn(send_heartbeats(
                    Arc::downgrade(&child),
                    time_limit,
                    software,
                ));
                self.link.begin(&answer);
                return self.ensure_linked().await.map_err(Fault::into_message);
            }
            Ok(_) => format!("has an adapter that does not speak protocol {PROTOCOL}"),
            Err(fault) => self.failed_start(fault),
        };
        child.end("failed to start");
        self.process.failed_start = Some(why.clone());
        Err(why)
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        let method = if field.is_progress {
            "progress"
        } else {
            "read"
        };
        let params = self.params(query, None, field.timeout_ms);
        let limit = millis(field.timeout_ms.unwrap_or(self.settings.timeout_ms));
        let (value, doubt) = with_quality(self.request(method, params, limit).await?);
        if field.holds_array && value.is_array() {
            return Ok(Reply {
                doubt,
                ..value.to_string().into()
            });
        }
        if field.block.is_none() {
            return Ok(Reply {
                doubt,
                ..reply(&value)?
            });
        }
        let block = value.as_str().and_then(|text| STANDARD.decode(text).ok());
        let block = block.filter(|bytes| bytes.len() <= MAX_BLOCK_BYTES);
        let block = block.ok_or(Fault::Refused(
            "gave no block of up to 32 MiB in base64".into(),
        ))?;
        Ok(Reply {
            blocks: vec![block.into()],
            ..Reply::default()
        })
    }

    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        let mut params = self.params(&order.to, order.value.as_ref(), None);
        if order.is_followed {
            params["follow"] = true.into();
        }
        let limit = millis(self.settings.timeout_ms);
        reply(&self.request("command", params, limit).await?)
    }

    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]) {
        let time_limit = millis(self.settings.timeout_ms);
        let requests = orders.iter().filter_map(|order| {
            let child = self.supervisor.running()?.0.clone();
            let params = self.params(&order.to, order.value.as_ref(), None);
            Some(async move { drop(child.call("command", params, time_limit).await) }.boxed())
        });
        let requests = requests.collect();
        self.stop_burst.send_all(requests).await;
    }

    fn set_stop_mode(&mut self, is_stop: bool) {
        self.is_stop = is_stop;
        self.stop_burst.keep_if(is_stop);
    }

    fn is_quarantined(&self) -> bool {
        self.supervisor.is_quarantined()
    }
}
