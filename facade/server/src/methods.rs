//! Every method, and who may call it.

mod call;
mod commands;
mod conformance;
mod delegated;
mod discovery;
mod evidence;
mod extensions;
mod operations;
mod outcomes;
mod permits;
mod readings;
mod safety;
pub mod schemas;
mod sessions;
pub mod stop;
mod subscriptions;
mod unanswered;

use std::time::Duration;

use fabric_schemas::{Code, MhsError, json};
use futures::future::BoxFuture;
use tokio::time::timeout_at;

pub use self::call::{Call, InSession, actor, live_session};
pub use self::subscriptions::{benches_of, watch};

pub use fabric_facade::rpc::Outcome;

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
    /// Keeps accepted work going or ends it, so no principal's limit refuses it.
    Upkeep,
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
    "mhs.session.heartbeat"       Session  Upkeep Unused   sessions::heartbeat;
    "mhs.session.close"           Session  Upkeep Unused   sessions::close;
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
    "mhs.safety.permit"           Session  Effect Unused   permits::request;
    "mhs.evidence.export"         Anyone   Query  Unused   evidence::export;
    "mhs.evidence.verify"         Anyone   Query  Unused   evidence::verify;
    "mhs.conformance.report"      Anyone   Query  Unused   conformance::report;
    "mhs.composition.run"         Session  Effect Required delegated::in_session;
    "x-fabric.plans.preflight"    Session  Query  Unused   delegated::in_session;
    "x-fabric.plans.get"          Anyone   Query  Unused   delegated::call;
    "x-fabric.plans.list"         Anyone   Query  Unused   delegated::call;
    "x-fabric.plans.pause"        Anyone   Effect Unused   delegated::call;
    "x-fabric.plans.resume"       Anyone   Effect Unused   delegated::call;
    "x-fabric.plans.cancel"       Anyone   Upkeep Unused   delegated::call;
    "x-fabric.plans.decide"       Operator Effect Unused   delegated::call;
    "x-fabric.evidence.search"    Anyone   Query  Unused   delegated::call;
    "x-fabric.commands.get"       Anyone   Query  Unused   outcomes::get;
    "x-fabric.commands.list"      Anyone   Query  Unused   outcomes::list;
    "x-fabric.commands.reconcile" Anyone   Effect Required outcomes::reconcile;
    "x-fabric.commands.resolve"   Operator Effect Unused   outcomes::resolve;
    "x-fabric.status"             Anyone   Query  Unused   delegated::call;
    "x-fabric.join_tokens.create" Operator Effect Unused   delegated::call;
    "x-fabric.members.remove"     Operator Effect Unused   delegated::call;
    "x-fabric.benches.retire"     Operator Effect Unused   delegated::call;
    "x-fabric.bench.reload"       Operator Effect Unused   delegated::call;
    "x-fabric.settings.get"       Anyone   Query  Unused   delegated::call;
    "x-fabric.settings.set"       Operator Effect Unused   delegated::call;
    "x-fabric.evidence.checkpoint" Anyone  Query  Unused   delegated::call;
    "x-fabric.conformance.record" Operator Effect Unused   delegated::call;
    "x-fabric.extensions.list"    Anyone   Query  Unused   extensions::list;
    "x-fabric.extensions.pin"     Operator Effect Unused   extensions::pin;
    "x-fabric.extensions.unpin"   Operator Effect Unused   delegated::call;
    "x-fabric.extensions.publish" Session  Effect Required extensions::publish;
    "x-fabric.tokens.create"      Operator Effect Unused   delegated::call;
    "x-fabric.tokens.list"        Operator Query  Unused   delegated::call;
    "x-fabric.tokens.revoke"      Operator Effect Unused   delegated::call;
    "x-fabric.grants.add"         Operator Effect Unused   delegated::call;
    "x-fabric.grants.remove"      Operator Effect Unused   delegated::call;
    "x-fabric.grants.list"        Anyone   Query  Unused   delegated::call;
    "x-fabric.grants.explain"     Anyone   Query  Unused   delegated::call;
    "x-fabric.approvals.list"     Anyone   Query  Unused   delegated::call;
    "x-fabric.approvals.decide"   Operator Effect Unused   delegated::call;
    "x-fabric.sessions.note"      Session  Effect Unused   unanswered::note;
    "x-fabric.sessions.find"      Anyone   Upkeep Unused   delegated::call;
    "x-fabric.leases.acquire"     Session  Effect Unused   delegated::in_session;
    "x-fabric.leases.renew"       Session  Upkeep Unused   delegated::in_session;
    "x-fabric.leases.release"     Session  Upkeep Unused   delegated::in_session;
    "x-fabric.leases.list"        Anyone   Query  Unused   delegated::call;
    "x-fabric.leases.break"       Operator Effect Unused   delegated::call;
    "x-fabric.topology.get"       Operator Query  Unused   delegated::call;
    "x-fabric.topology.set"       Operator Effect Unused   delegated::call;
    "x-fabric.devices.safe"       Session  Urgent Required commands::safe;
    "x-fabric.devices.arm"        Operator Effect Unused   delegated::call;
    "x-fabric.devices.lockout"    Operator Effect Unused   delegated::call;
    "x-fabric.limits.list"        Anyone   Query  Unused   delegated::call;
    "x-fabric.limits.set"         Operator Effect Unused   delegated::call;
    "x-fabric.limits.clear"       Operator Effect Unused   delegated::call;
    "x-fabric.overrides.issue"    Operator Effect Unused   delegated::call;
    "x-fabric.overrides.list"     Anyone   Query  Unused   delegated::call;
}

fn find(name: &str) -> Option<&'static Method> {
    METHODS.iter().find(|method| method.name == name)
}

/// The name of every method that is served.
pub fn names() -> impl Iterator<Item = &'static str> {
    METHODS.iter().map(|method| method.name)
}

/// A method that is not in the table is only refused.
pub fn kind(name: &str) -> Kind {
    find(name).map_or(Kind::Query, |method| method.kind)
}

/// Whether runaway controls let the call pass. An operator must be able to change them.
pub fn is_exempt(name: &str, call: &Call<'_>) -> bool {
    find(name).is_some_and(|method| match method.who {
        Who::Operator(_) => call.caller.principal.is_operator(),
        _ => method.kind == Kind::Upkeep || commands::makes_safe(name, call),
    })
}

pub async fn run(name: &str, mut call: Call<'_>) -> Outcome {
    let method = find(name).ok_or_else(|| not_found(name))?;
    call.method = method.name;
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
                call.authority().and(Err(error))
            }
            Err(error) => Err(error),
        },
    }
}

fn not_found(name: &str) -> MhsError {
    let message = format!("this endpoint has no method {:?}", json::abridge(name, 80));
    MhsError::new(Code::MethodNotFound, message).detail("supported", false)
}
