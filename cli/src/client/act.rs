//! `labfabric write` and `labfabric call`.

use fabric_facade::client::Client;
use fabric_facade::methods::{
    CommandAdditions, GrantedPermit, RequestPermit, SendCommand, WriteResource,
};
use fabric_facade::{IntoRequest, Request};
use fabric_schemas::PermitId;
use fabric_schemas::manifest::{Binding, Manifest, Ramp};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, Code, CommandId, MhsError, Object, SessionId};
use serde_json::Value;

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
    /// Reach the values in small steps within the slew limit, as one operation that Ctrl-C cancels
    #[arg(long)]
    ramp: bool,
    /// Ramp, and take at least this long, such as 90s or 15m
    #[arg(long, value_name = "DURATION", value_parser = access::seconds)]
    over: Option<u64>,
    #[command(flatten)]
    pub how: ActOptions,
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
    pub how: ActOptions,
}

/// What a write and a call have in common.
#[derive(clap::Args)]
pub struct ActOptions {
    /// The device, if it is not the first word
    #[arg(short, long)]
    device: Option<String>,
    /// Repeat an earlier command: you get its receipt, and it does not act again
    #[arg(long, value_name = "ULID")]
    command_id: Option<CommandId>,
    /// Refuse unless the device is still at this revision
    #[arg(long, value_name = "N")]
    expected_revision: Option<u64>,
    /// A permit for exactly this input
    #[arg(long, value_name = "ID")]
    permit_id: Option<String>,
    /// Ask an operator for a permit first, and wait for the decision
    #[arg(long, conflicts_with = "permit_id")]
    ask: bool,
    /// Act under your lease
    #[arg(long, value_name = "ID")]
    lease: Option<String>,
    /// An extension profile that the command depends on, and its data, as JSON or @FILE
    #[arg(long = "extension", value_name = "JSON", value_parser = extensions::read_use)]
    extensions: Vec<Value>,
    /// Act in this session, not in a new one
    #[arg(long, value_name = "ID")]
    session_id: Option<SessionId>,
    #[command(flatten)]
    labelled: Labelled,
    /// With --session-id, wait past the deadline for work that still runs
    #[arg(long)]
    wait: bool,
    /// How long the endpoint may take to answer
    #[arg(long, value_name = "MS", default_value_t = 10_000,
          value_parser = clap::value_parser!(u64).range(1..=600_000))]
    deadline_ms: u64,
    #[command(flatten)]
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
        let patch = typed.complete(schema)?;
        let command = self.how.command(&manifest, binding, patch.clone());
        let over_ms = self.over.map(|over_s| over_s.saturating_mul(1000));
        let write = WriteResource {
            ramp: (self.ramp || over_ms.is_some()).then_some(Ramp { over_ms }),
            expected_revision: command.expected_revision,
            permit_id: command.permit_id.clone(),
            lease: command.lease.clone(),
            extensions: command.extensions.clone(),
            ..WriteResource::new(
                &manifest.device_id,
                &binding.resource,
                patch,
                command.command_id,
            )
        };
        self.how.send(&client, &manifest, &command, write).await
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
        let input = typed.complete(binding.input_schema.as_ref().unwrap_or(&Value::Null))?;
        let command = self.how.command(&manifest, binding, input);
        self.how
            .send(&client, &manifest, &command, command.clone())
            .await
    }
}

fn which_capability(manifest: &Manifest) -> Failure {
    let bindings = manifest.description.capabilities.iter();
    let names: Vec<_> = bindings.map(|b| b.capability_id.short_name()).collect();
    let message = format!("what should {} do?", manifest.device_id.path());
    Failure::usage(message, format!("Add one of: {}", names.join(", ")))
}

impl ActOptions {
    fn command(&self, manifest: &Manifest, binding: &Binding, input: Object) -> SendCommand {
        let id = self.command_id.unwrap_or_else(CommandId::generate);
        let resource = Some(&binding.resource);
        SendCommand {
            expected_revision: self.expected_revision,
            permit_id: self.permit_id.clone(),
            lease: self.lease.clone(),
            extensions: (!self.extensions.is_empty()).then(|| self.extensions.clone().into()),
            ..SendCommand::new(
                &manifest.device_id,
                &binding.capability_id,
                resource,
                input.into(),
                id,
            )
        }
    }

    /// Sends `request`, which is `command` itself or the write that comes to it.
    async fn send(
        &self,
        client: &Client,
        manifest: &Manifest,
        command: &SendCommand,
        request: impl IntoRequest<Result = Receipt>,
    ) -> Outcome {
        let (device, watchdog_ms) = (&manifest.device_id, manifest.description.watchdog_ms);
        let (given, labels) = (self.session_id.as_ref(), self.labelled.checked()?);
        let devices = std::slice::from_ref(device);
        let (session, mut before) = tokio::join!(
            Session::enter(client, given, devices, &labels, watchdog_ms),
            owned_output(client, manifest)
        );
        let session = session?;
        let mut request = request
            .in_session(&session.id)
            .deadline_ms(self.deadline_ms);
        if given.is_some() && !labels.is_empty() {
            request = request.with_param("x-fabric", CommandAdditions::labelled(labels));
        }

        let mut interrupts = Interrupts::listen()?;
        if self.ask {
            let permit = RequestPermit::from(command).in_session(&session.id);
            match permit_for(client, permit, &mut interrupts).await {
                Ok(permit_id) => request = request.with_param("permit_id", permit_id),
                Err(failure) => {
                    session.leave().await;
                    return Err(failure);
                }
            }
            before = owned_output(client, manifest).await;
        }

        // A session of our own ends with this process, and would take the work with it.
        let waits = self.wait || session.is_own;
        let following = Following::new(client, &session.id, device, command.command_id, waits);
        let answer = following.run(request, interrupts).await;
        let was_interrupted = following.was_interrupted();
        drop(following);
        let is_refused = (answer.as_ref()).is_ok_and(|receipt| receipt.status == Status::Rejected);
        let json = self.connection.json;
        let shown = answer.map(|answer| receipt::show(&answer, Some(manifest), json));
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

/// Waits for a permit, until Ctrl-C.
async fn permit_for(
    client: &Client,
    asked: Request<GrantedPermit>,
    interrupts: &mut Interrupts,
) -> Result<PermitId, Failure> {
    tokio::select! {
        permit_id = access::await_permit(client, asked) => Ok(permit_id?),
        () = interrupts.next() => Err(Failure::interrupted("left before it was approved", "Nothing was sent.")),
    }
}
