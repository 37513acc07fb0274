//! Checks a caller's rights for a method, and runs its handler.

mod alarms;
mod call;
mod cluster;
mod commands;
mod discovery;
mod evidence;
mod history;
mod operations;
mod outcomes;
mod permits;
mod readings;
mod safety;
pub mod schemas;
mod sessions;
pub mod stop;
mod subscriptions;

use std::marker::PhantomData;
use std::time::Duration;

use fabric_access::Standing;
use fabric_facade::methods::{Deadline, Kind, Method, MethodId, Rights, method_not_found};
use fabric_facade::rpc::Outcome;
use fabric_facade::sign_in::unconfirmed;
use fabric_facade::{AdminRequest, despite_damage, match_method, session_required};
use fabric_schemas::{Code, MhsError, RawJson, json};
use futures::future::BoxFuture;
use serde::Serialize;
use tokio::time::timeout_at;

pub use self::call::{Call, InSession, live_session};
pub use self::subscriptions::{benches_of, watch};

/// How long after its deadline a bench's own answer is still waited for.
const DEADLINE_GRACE: Duration = Duration::from_millis(750);

/// The handler of a method that members and benches serve alike.
trait Serve: Method {
    fn serve(self, call: &Call<'_>) -> impl Future<Output = Answer<Self>> + Send;

    /// The answer to a call whose params cannot be read.
    fn refuse(fault: MhsError, _call: &Call<'_>) -> impl Future<Output = MhsError> + Send {
        async { fault }
    }
}

type Answer<M> = Result<Encoded<<M as Method>::Result>, MhsError>;

/// A `T` as JSON. A bench's receipt is passed on like this, byte for byte, without being parsed.
pub struct Encoded<T>(RawJson, PhantomData<fn() -> T>);

impl<T> Encoded<T> {
    fn from_bench(answer: RawJson) -> Self {
        Self(answer, PhantomData)
    }
}

impl<T: Serialize> From<T> for Encoded<T> {
    fn from(result: T) -> Self {
        Self(json::to_raw(&result), PhantomData)
    }
}

/// A method that does not exist is only refused, which changes nothing.
pub fn kind(method: Option<MethodId>) -> Kind {
    method.map_or(Kind::Query, |method| method.info().kind)
}

/// Whether runaway controls let the call pass. An operator must be able to change them.
pub fn is_exempt(method: MethodId, call: &Call<'_>) -> bool {
    match method.info().rights {
        Rights::Operator => call.caller.principal.is_operator(),
        _ => method.info().kind == Kind::Upkeep || commands::makes_safe(method, call),
    }
}

/// Whether the call makes the lab safer, or is one that a client needs to get that far.
pub fn only_makes_safer(method: MethodId, call: &Call<'_>) -> bool {
    despite_damage::serves_method(method, || commands::makes_safe(method, call))
}

pub async fn run(name: &str, mut call: Call<'_>) -> Outcome {
    let method = MethodId::from_name(name).ok_or_else(|| method_not_found(name))?;
    let info = method.info();
    if let Err(damage) = call.endpoint.integrity()
        && !only_makes_safer(method, &call)
    {
        return Err(damage);
    }
    if info.deadline == Deadline::Optional {
        return authorise_and_serve(method, call).await;
    }
    call.take_deadline()?;
    if info.kind != Kind::Query {
        return authorise_and_serve(method, call).await;
    }
    let give_up = call.deadline + DEADLINE_GRACE;
    let answer = timeout_at(give_up, authorise_and_serve(method, call)).await;
    answer.unwrap_or_else(|_| {
        let message = "there was no answer within `deadline_ms`";
        Err(MhsError::new(Code::OutcomeTimeout, message).reason("deadline_exceeded"))
    })
}

/// While the identity provider does not answer, a person's work goes on, and nothing else begins.
fn goes_on_unconfirmed(method: MethodId) -> bool {
    method != MethodId::OpenSession && method.info().rights != Rights::Operator
}

async fn authorise_and_serve(method: MethodId, mut call: Call<'_>) -> Outcome {
    let info = method.info();
    if call.caller.standing != Standing::Current && !goes_on_unconfirmed(method) {
        return Err(unconfirmed());
    }
    match info.rights {
        Rights::Anyone => {}
        Rights::Operator if call.caller.principal.is_operator() => {}
        Rights::Operator => {
            let message = format!("only an operator may call {}", info.name);
            return Err(MhsError::new(Code::Forbidden, message).reason("operator_required"));
        }
        Rights::Session => match call.named_session().await {
            Ok(session) => call.session = Some(session.ok_or_else(session_required)?),
            // A member that is cut off may not have heard of the session or of its renewal.
            Err(error) if info.kind == Kind::Effect && error.code.area() == "SESSION" => {
                return call.authority().and(Err(error));
            }
            Err(error) => return Err(error),
        },
    }
    match_method!(server, method, M => serve::<M>(&call), _ => delegate(method, &call)).await
}

fn serve<'a, M: Serve>(call: &'a Call<'_>) -> BoxFuture<'a, Outcome> {
    Box::pin(async move {
        let params: M = match call.params() {
            Ok(params) => params,
            Err(fault) => return Err(M::refuse(fault, call).await),
        };
        Ok(params.serve(call).await?.0)
    })
}

/// Hands the endpoint one of its own methods.
fn delegate<'a>(method: MethodId, call: &'a Call<'_>) -> BoxFuture<'a, Outcome> {
    Box::pin(async move {
        if method.info().kind == Kind::Effect {
            call.authority()?;
        }
        let request = AdminRequest {
            method,
            caller: call.caller,
            session: call.session.as_deref(),
            params: &call.params,
            deadline: call.deadline,
            transports: call.dispatcher.transports,
        };
        call.endpoint.administer(request).await
    })
}
