//! Every method, and who may call it.

mod call;
mod commands;
mod discovery;
mod evidence;
mod grants;
mod operations;
mod outcomes;
mod readings;
mod safety;
pub mod schemas;
mod sessions;
pub mod stop;
mod subscriptions;

use std::time::Duration;

use fabric_schemas::{Code, MhsError, RawJson, json};
use futures::future::BoxFuture;
use tokio::time::timeout_at;

pub use self::call::{Call, InSession, actor, live_session, readable_device};
pub use self::subscriptions::{benches_of, watch};

pub type Outcome = Result<RawJson, MhsError>;

/// How long after its deadline a bench's own answer is still waited for.
const DEADLINE_GRACE: Duration = Duration::from_millis(750);

/// Who may call a method. Grants on single devices are the handler's to check.
enum Who {
    /// Any principal with a valid token.
    Anyone(for<'a> fn(&'a Call<'a>) -> BoxFuture<'a, Outcome>),
    /// The owner of the live session that `session_id` names.
    Session(for<'a> fn(&'a InSession<'a>) -> BoxFuture<'a, Outcome>),
    Operator(for<'a> fn(&'a Call<'a>) -> BoxFuture<'a, Outcome>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Changes no device.
    Query,
    /// Is dropped when sent as a notification, and is never abandoned at its deadline.
    Effect,
    /// Makes things safer, so it is never refused for load.
    Urgent,
}

#[derive(PartialEq, Eq)]
enum Deadline {
    Required,
    Unused,
}

struct Method {
    name: &'static str,
    who: Who,
    kind: Kind,
    deadline: Deadline,
}

macro_rules! methods {
    ($($name:literal $who:ident $kind:ident $deadline:ident $handler:path;)*) => {
        const METHODS: &[Method] = &[$(Method {
            name: $name,
            who: Who::$who(|call| Box::pin($handler(call))),
            kind: Kind::$kind,
            deadline: Deadline::$deadline,
        },)*];
    };
}

methods! {
    "mhs.hello"                   Anyone   Query  Unused   discovery::hello;
    "mhs.devices.list"            Anyone   Query  Unused   discovery::list;
    "mhs.devices.get"             Anyone   Query  Unused   discovery::get;
    "mhs.schema.get"              Anyone   Query  Unused   schemas::get;
    "mhs.session.open"            Anyone   Query  Unused   sessions::open;
    "mhs.session.heartbeat"       Session  Query  Unused   sessions::heartbeat;
    "mhs.session.close"           Session  Query  Unused   sessions::close;
    "mhs.resource.read"           Session  Query  Required readings::read;
    "mhs.resource.write"          Session  Effect Required commands::write;
    "mhs.command"                 Session  Effect Required commands::command;
    "mhs.operations.get"          Session  Query  Required operations::get;
    "mhs.operations.list"         Session  Query  Unused   operations::list;
    "mhs.operations.cancel"       Session  Urgent Required operations::cancel;
    "mhs.subscribe"               Session  Query  Required subscriptions::subscribe;
    "mhs.unsubscribe"             Session  Query  Unused   subscriptions::unsubscribe;
    "mhs.snapshot"                Session  Query  Required readings::snapshot;
    "mhs.restore"                 Session  Effect Required commands::restore;
    "mhs.safety.status"           Anyone   Query  Required safety::status;
    "mhs.safety.estop"            Anyone   Urgent Unused   stop::estop;
    "mhs.safety.reset"            Session  Effect Required commands::reset;
    "mhs.evidence.export"         Anyone   Query  Unused   evidence::export;
    "mhs.evidence.verify"         Anyone   Query  Unused   evidence::verify;
    "x-fabric.commands.get"       Anyone   Query  Unused   outcomes::get;
    "x-fabric.commands.list"      Anyone   Query  Unused   outcomes::list;
    "x-fabric.commands.reconcile" Anyone   Effect Required outcomes::reconcile;
    "x-fabric.commands.resolve"   Operator Effect Unused   outcomes::resolve;
}

fn find(name: &str) -> Option<&'static Method> {
    METHODS.iter().find(|method| method.name == name)
}

/// What is not in the table may be the endpoint's own, and may change something.
pub fn kind(name: &str) -> Kind {
    find(name).map_or(Kind::Effect, |method| method.kind)
}

pub async fn run(name: &str, mut call: Call<'_>) -> Outcome {
    let Some(method) = find(name) else {
        return administer(name, call).await;
    };
    if method.deadline == Deadline::Unused {
        return admit(method, &call).await;
    }
    call.take_deadline()?;
    if method.kind != Kind::Query {
        return admit(method, &call).await;
    }
    let answer = timeout_at(call.deadline + DEADLINE_GRACE, admit(method, &call)).await;
    answer.unwrap_or_else(|_| {
        let message = "there was no answer within `deadline_ms`";
        Err(MhsError::new(Code::OutcomeTimeout, message).reason("deadline_exceeded"))
    })
}

async fn admit(method: &Method, call: &Call<'_>) -> Outcome {
    match method.who {
        Who::Anyone(handler) => handler(call).await,
        Who::Operator(handler) if call.caller.principal.is_operator() => handler(call).await,
        Who::Operator(_) => {
            let message = format!("only an operator may call {}", method.name);
            Err(MhsError::new(Code::Forbidden, message).reason("operator_required"))
        }
        Who::Session(handler) => match call.in_session().await {
            Ok(call) => handler(&call).await,
            // A member that is cut off may not have heard of the session or of its renewal.
            Err(error) if method.kind == Kind::Effect && error.code.area() == "SESSION" => {
                call.endpoint.authority().and(Err(error))
            }
            Err(error) => Err(error),
        },
    }
}

async fn administer(name: &str, call: Call<'_>) -> Outcome {
    if name.starts_with("x-fabric.")
        && let Some(outcome) = call
            .endpoint
            .administer(call.caller, name, call.params)
            .await
    {
        return outcome;
    }
    let message = format!("this endpoint has no method {:?}", json::abridge(name, 80));
    Err(MhsError::new(Code::MethodNotFound, message).detail("supported", false))
}
