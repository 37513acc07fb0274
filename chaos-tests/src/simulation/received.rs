//! A caller's request inside a simulated process, and the call to a bench that it becomes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_access::Caller;
use fabric_access::permit::Permit;
use fabric_access::rights::Directory;
use fabric_access::rights::SessionRequest;
use fabric_access::session::Session;
use fabric_facade::clearance::{CommandContext, actor, clear_command, write_as_command};
use fabric_facade::methods::OpenSession;
use fabric_facade::parse_params;
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_proto::reply::BenchReply;
use fabric_schemas::manifest::Manifest;

use fabric_schemas::stop::StopOrder;
use fabric_schemas::{DeviceId, MhsError, Object, Timestamp};
use serde_json::{Value, json};

use super::world::World;
use crate::facility::Device;
use crate::request::{PATIENT_MS, Request, SUBMIT_ONLY_MS};

const STOP_WITHIN: Duration = Duration::from_secs(4);

pub type Served = Result<Value, MhsError>;

/// A request, with what the process that got it knows about it.
pub struct Received {
    pub caller: Caller,
    pub session: Option<Arc<Session>>,
    pub request: Request,
    pub params: Object,
    pub arrived: Instant,
}

pub fn device_id(device: Device) -> DeviceId {
    device.id().parse().expect("it is well formed")
}

/// From a request's arrival to its deadline.
pub fn patience(request: &Request) -> Duration {
    match request {
        Request::Command(command) => Duration::from_millis(command.deadline_ms),
        Request::Stop(_) => STOP_WITHIN,
        Request::Plan(_) | Request::Bake(..) => Duration::from_millis(SUBMIT_ONLY_MS),
        _ => Duration::from_millis(PATIENT_MS),
    }
}

/// What an endpoint knows, be it a member or a bench's own.
pub struct Knowledge<'a> {
    pub device: &'a Manifest,
    pub permits: &'a [Permit],
    pub authority: Result<(), MhsError>,
    pub now: Timestamp,
}

impl Received {
    pub fn session(&self) -> &Session {
        self.session
            .as_ref()
            .expect("the callers send a session where one is needed")
    }

    /// The session to open for it.
    pub fn new_session(&self, world: &World, directory: &Directory) -> Result<Session, MhsError> {
        let params: OpenSession = parse_params(&self.params)?;
        let wanted = SessionRequest {
            device_ids: params.device_ids,
            capabilities: params.capabilities,
            mode: params.mode,
            ttl_s: params.ttl_s,
        };
        let scope = wanted.scope(&self.caller, directory)?;
        Ok(scope.into_session(world.new_id(), &self.caller))
    }

    pub fn stop_order(&self, world: &World, now: Timestamp) -> StopOrder {
        StopOrder {
            id: world.new_id(),
            command_id: world.new_id(),
            principal: self.caller.principal.clone(),
            session_id: world.new_id(),
            labels: Default::default(),
            reason: "a simulation".to_owned(),
            ordered_at: now,
            only: None,
        }
    }

    /// For a request that one device's bench answers.
    pub fn bench_call(&self, world: &World, known: Knowledge) -> Result<BenchCall, MhsError> {
        let device_id = known.device.device_id.clone();
        let by = || actor(self.session(), known.now);
        Ok(match self.request {
            Request::Stop(_) => BenchCall::Stop {
                device_id,
                order: self.stop_order(world, known.now),
            },
            Request::Reset(_, command_id) => BenchCall::Reset {
                device_id,
                by: known.authority.and_then(|()| by())?,
                command_id,
                epoch: None,
            },
            Request::Safe(_) => BenchCall::Safe {
                device_id,
                by: by()?,
                command_id: world.new_id(),
            },
            Request::ListUnknown(_) => BenchCall::ListUnsettled,
            Request::Resolve(_, command_id, applied) => BenchCall::Resolve {
                command: CommandRef {
                    principal: known.authority.map(|()| self.caller.principal.clone())?,
                    device_id,
                    command_id,
                },
                applied,
                reason: "its log says so".to_owned(),
            },
            _ => {
                let command = match self.params.contains_key("patch") {
                    true => write_as_command(known.device, parse_params(&self.params)?)?,
                    false => parse_params(&self.params)?,
                };
                let context = CommandContext {
                    caller: &self.caller,
                    session: self.session(),
                    device: known.device,
                    params: &self.params,
                    permits: known.permits,
                    extensions: &Default::default(),
                    authority: known.authority,
                    now: known.now,
                    term: None,
                    traceparent: None,
                };
                BenchCall::Command(Box::new(clear_command(&context, command)?))
            }
        })
    }

    /// A bench's answer, as the caller gets it.
    pub fn result(&self, reply: BenchReply) -> Value {
        let (device, mut commands) = match (&self.request, json!(reply)) {
            (Request::ListUnknown(device), Value::Array(receipts)) => (device, receipts),
            (_, result) => return result,
        };
        commands.retain(|receipt| receipt["device_id"] == device.id());
        json!({ "commands": commands })
    }
}
