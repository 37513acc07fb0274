//! `labfabric write` and `labfabric call`.

use fabric_facade::client::Client;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::{CapabilityId, Code, CommandId, MhsError, Object, SessionId, json};
use serde::Serialize;
use serde_json::{Value, json};

use super::failure::{Exit, Outcome};
use super::follow::{Following, INTERRUPTED};
use super::handover::{hand_over, owned_output};
use super::input::Typed;
use super::interrupt::Interrupts;
use super::labels::Labelled;
use super::session::Session;
use super::{Connection, Failure, access, directory, extensions, receipt};

#[derive(clap::Args)]
#[command(
    override_usage = "labfabric write [OPTIONS] DEVICE [RESOURCE] FIELD=VALUE...",
    after_help = "Example: labfabric write b1/psu voltage=1.5 enabled=true"
)]
pub struct Write {
    /// The device, its resource if it has several writable ones, and the values
    #[arg(value_name = "WORD")]
    words: Vec<String>,
    /// The values as a JSON object, or @FILE
    #[arg(long, value_name = "JSON")]
    patch: Option<String>,
    #[command(flatten)]
    pub how: How,
}

#[derive(clap::Args)]
#[command(
    override_usage = "labfabric call [OPTIONS] DEVICE CAPABILITY [FIELD=VALUE]...",
    after_help = "Example: labfabric call b1/pump pump volume=10 flow_rate=100 direction=forward"
)]
pub struct Call {
    /// The device, the capability (its id or its last word), and the input
    #[arg(value_name = "WORD")]
    words: Vec<String>,
    /// The capability, if it is not the second word
    #[arg(short, long)]
    capability: Option<String>,
    /// The input as a JSON object, or @FILE
    #[arg(short, long, value_name = "JSON")]
    input: Option<String>,
    /// The resource, if the capability is bound to several
    #[arg(long)]
    resource: Option<String>,
    #[command(flatten)]
    pub how: How,
}

/// What a write and a call have in common. It serialises as their common params.
#[derive(clap::Args, Serialize)]
pub struct How {
    /// The device, if it is not the first word
    #[arg(short, long)]
    #[serde(skip)]
    device: Option<String>,
    /// Repeat an earlier command: you get its receipt, and it does not act again
    #[arg(long, value_name = "ULID")]
    #[serde(skip)]
    command_id: Option<CommandId>,
    /// Refuse unless the device is still at this revision
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    expected_revision: Option<u64>,
    /// A permit for exactly this input
    #[arg(long, value_name = "ID")]
    #[serde(skip_serializing_if = "Option::is_none")]
    permit_id: Option<String>,
    /// Ask an operator for a permit first, and wait for the decision
    #[arg(long, conflicts_with = "permit_id")]
    #[serde(skip)]
    ask: bool,
    /// Act under your lease
    #[arg(long, value_name = "ID")]
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<String>,
    /// An extension profile that the command depends on, and its data, as JSON or @FILE
    #[arg(long = "extension", value_name = "JSON", value_parser = extensions::read_use)]
    #[serde(rename = "x-extensions", skip_serializing_if = "Vec::is_empty")]
    extensions: Vec<Value>,
    /// Act in this session, not in a new one
    #[arg(long, value_name = "ID", conflicts_with = "labels")]
    #[serde(skip)]
    session_id: Option<SessionId>,
    #[command(flatten)]
    #[serde(skip)]
    labelled: Labelled,
    /// With --session-id, wait past the deadline for work that still runs
    #[arg(long)]
    #[serde(skip)]
    wait: bool,
    /// How long the endpoint may take to answer
    #[arg(long, value_name = "MS", default_value_t = 10_000,
          value_parser = clap::value_parser!(u64).range(1..=600_000))]
    deadline_ms: u64,
    #[command(flatten)]
    #[serde(skip)]
    pub connection: Connection,
}

impl Write {
    pub async fn run(&self) -> Outcome {
        let (names, typed) = Typed::split(&self.words, self.patch.as_deref())?;
        if typed.is_empty() {
            let remedy = "Add FIELD=VALUE, as in `labfabric write b1/psu voltage=1.5`.";
            return Err(Failure::usage("there is nothing to write", remedy));
        }
        let client = self.how.connection.client()?;
        let names = [self.how.device.as_deref().as_slice(), &names].concat();
        let (manifest, name) = directory::target(&client, &names, directory::has_resource).await?;
        let binding = writable(&manifest, name)?;
        let schema = &directory::resource(&manifest, binding.resource.as_str())?.state_schema;
        let params = json!({"resource_id": binding.resource, "patch": typed.complete(schema)?});
        (self
            .how
            .send(&client, &manifest, "mhs.resource.write", params))
        .await
    }
}

/// The configure binding of the named resource, or of the only one that has any.
fn writable<'a>(manifest: &'a Manifest, resource: Option<&str>) -> Result<&'a Binding, Failure> {
    let device = manifest.device_id.path();
    let bindings = manifest.description.capabilities.iter();
    let mut found: Vec<_> =
        (bindings.filter(|b| b.capability_id == CapabilityId::CONFIGURE)).collect();
    if let Some(name) = resource {
        directory::resource(manifest, name)?;
        found.retain(|binding| binding.resource == name);
    }
    match found[..] {
        [binding] => Ok(binding),
        [] => {
            let message = format!("{} has no writable field", resource.unwrap_or(device));
            let remedy = format!("`labfabric describe {device}` shows what you can call.");
            Err(MhsError::new(Code::NotWritable, message)
                .remedy(remedy)
                .into())
        }
        _ => {
            let names: Vec<_> = found.iter().map(|b| b.resource.as_str()).collect();
            let message = format!("{device} has several writable resources");
            Err(Failure::usage(
                message,
                format!("Name one: {}", names.join(", ")),
            ))
        }
    }
}

impl Call {
    pub async fn run(&self) -> Outcome {
        let (names, typed) = Typed::split(&self.words, self.input.as_deref())?;
        let client = self.how.connection.client()?;
        let (device, capability) = (self.how.device.as_deref(), self.capability.as_deref());
        let names = [device.as_slice(), &names, capability.as_slice()].concat();
        let (manifest, name) =
            directory::target(&client, &names, directory::has_capability).await?;
        let name = name.ok_or_else(|| which_capability(&manifest))?;
        let binding = directory::binding(&manifest, name, self.resource.as_deref())?;
        let params = json!({
            "capability_id": binding.capability_id,
            "resource": binding.resource,
            "input": typed.complete(binding.input_schema.as_ref().unwrap_or(&Value::Null))?,
        });
        self.how
            .send(&client, &manifest, "mhs.command", params)
            .await
    }
}

fn which_capability(manifest: &Manifest) -> Failure {
    let bindings = manifest.description.capabilities.iter();
    let names: Vec<_> = bindings
        .map(|b| directory::short_name(&b.capability_id))
        .collect();
    let message = format!("what should {} do?", manifest.device_id.path());
    Failure::usage(message, format!("Add one of: {}", names.join(", ")))
}

impl How {
    async fn send(
        &self,
        client: &Client,
        manifest: &Manifest,
        method: &str,
        mut params: Value,
    ) -> Outcome {
        let (device, watchdog_ms) = (&manifest.device_id, manifest.description.watchdog_ms);
        let (given, labels) = (self.session_id.as_ref(), self.labelled.checked()?);
        let devices = std::slice::from_ref(device);
        let (session, mut before) = tokio::join!(
            Session::enter(client, given, devices, &labels, watchdog_ms),
            owned_output(client, manifest)
        );
        let session = session?;
        let command_id = self.command_id.unwrap_or_else(CommandId::generate);
        let common: Object = fabric_facade::decode(&json::to_value(self))?;
        for (name, value) in common {
            params[name] = value;
        }
        params["session_id"] = json!(session.id);
        params["device_id"] = json!(device);
        params["command_id"] = json!(command_id);

        let mut interrupts = Interrupts::listen()?;
        if self.ask {
            match permit_for(client, &params, &mut interrupts).await {
                Ok(permit_id) => params["permit_id"] = permit_id,
                Err(failure) => {
                    session.leave().await;
                    return Err(failure);
                }
            }
            before = owned_output(client, manifest).await;
        }

        // A session of our own ends with this process, and would take the work with it.
        let waits = self.wait || session.is_own;
        let following = Following::new(client, &session.id, device, command_id, waits);
        let answer = following.run(method, params, interrupts).await;
        let was_interrupted = following.was_interrupted();
        drop(following);
        let is_refused = (answer.as_ref()).is_ok_and(|receipt| receipt["status"] == "rejected");
        let json = self.connection.json;
        let shown = answer.and_then(|answer| receipt::show(&answer, Some(manifest), json));
        if was_interrupted {
            session.abandon(INTERRUPTED).await;
            return shown.map(|_| Exit::Interrupted);
        }
        let has_no_effect = match &shown {
            Ok(_) => is_refused,
            Err(failure) => failure.error.code.area() != "OUTCOME",
        };
        if has_no_effect {
            session.leave().await;
            return shown;
        }
        let left = hand_over(client, session, manifest, before, json).await;
        shown.map(|exit| if exit == Exit::Success { left } else { exit })
    }
}

/// The id of a permit for the write or the call that has these params.
async fn permit_for(
    client: &Client,
    params: &Value,
    interrupts: &mut Interrupts,
) -> Result<Value, Failure> {
    let mut asked = params.clone();
    if let Some(patch) = params.get("patch") {
        asked["capability_id"] = CapabilityId::CONFIGURE.into();
        (asked["resource"], asked["input"]) = (params["resource_id"].clone(), patch.clone());
    }
    tokio::select! {
        permit_id = access::await_permit(client, asked) => Ok(permit_id?),
        () = interrupts.next() => Err(Failure::interrupted("left before it was approved", "Nothing was sent.")),
    }
}
