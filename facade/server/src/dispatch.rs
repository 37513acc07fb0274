//! Serves a JSON-RPC message, whatever carried it: one message in, at most one out.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::{Caller, Standing};
use fabric_schemas::{Code, MhsError, Object, RawJson, Timestamp};
use futures::future::{Either, join_all};
use serde_json::Value;
use tokio::task::yield_now;
use tokio::time::Instant;

use crate::admission::{Admission, Arrival, Class, RequestSummary, parsed_size};
use crate::methods::{self, Call, stop};
use crate::observe::Observed;
use crate::turns::Turns;
use fabric_facade::Endpoint;
use fabric_facade::limits::{MAX_BATCH, MAX_BATCH_ANSWER_BYTES, SMALL_MESSAGE_BYTES};
use fabric_facade::methods::{Kind, MethodId};
use fabric_facade::offload::Offload;
use fabric_facade::rpc::Outcome;
use fabric_facade::rpc::decode::{self, Message, Request};
use fabric_facade::rpc::{Reply, Response, STOP_METHOD};

/// A call that waited longer, in a queue or a batch, meets the token and grants of that moment.
pub const IDENTITY_LASTS: Duration = Duration::from_millis(100);

/// Reading a longer message counts as a long computation.
const SHORT_MESSAGE_BYTES: usize = 32 * 1024;

pub struct Dispatcher {
    pub endpoint: Arc<dyn Endpoint>,
    pub started_at: Timestamp,
    pub admission: Admission,
    pub turns: Turns,
    /// For calls whose work may grow with the facility.
    broad_calls: Offload,
    /// Apart from the calls, because a long message may hold a stop.
    long_messages: Offload,
    pub transports: &'static [&'static str],
}

impl Dispatcher {
    pub fn new(endpoint: Arc<dyn Endpoint>, transports: &'static [&'static str]) -> Self {
        Self {
            started_at: endpoint.now(),
            admission: Admission::new(endpoint.clone()),
            turns: Turns::default(),
            endpoint,
            broad_calls: Offload::default(),
            long_messages: Offload::default(),
            transports,
        }
    }

    pub fn features(&self) -> Vec<&'static str> {
        fabric_facade::features(&self.endpoint.devices(), self.transports)
    }

    /// Serves one message. Notifications get no reply.
    ///
    /// A transport runs this to its end even if the caller leaves: a stop, a command or a
    /// session's close must not be dropped between two of its steps.
    pub async fn answer(&self, arrival: &Arrival, bytes: &[u8]) -> Option<Reply> {
        let _in_flight = self.admission.track(arrival.at);
        if let Err(error) = arrival.memory.reserve(parsed_size(bytes)) {
            return Some(Reply::Single(Response::new(Value::Null, Err(error))));
        }
        let message = match bytes.len() > SHORT_MESSAGE_BYTES {
            true => self.long_messages.compute(|| decode::decode(bytes)).await,
            false => decode::decode(bytes),
        };
        match message {
            Message::Single(request) => self.serve(arrival, request).await.map(Reply::Single),
            Message::Batch(requests) => {
                let responses = self.batch(arrival, requests).await;
                (!responses.is_empty()).then_some(Reply::Batch(responses))
            }
            Message::Refused { fault, stops } => {
                let summary = RequestSummary::of(arrival, "", &Object::new());
                let error = self.serve_stops_in(arrival, fault.clone(), stops).await;
                self.admission.record(&summary, &fault).await;
                Some(Reply::Single(Response::new(Value::Null, Err(error))))
            }
        }
    }

    /// Stops go first and together. The rest run in order (PROTO-008).
    async fn batch(&self, arrival: &Arrival, mut requests: Vec<Request>) -> Vec<Response> {
        let last_stop = requests.iter().rposition(Request::is_stop).unwrap_or(0);
        for request in &mut requests[..last_stop] {
            // Run after the stop that overtook it, a reset would undo that stop.
            if request.is(MethodId::ResetStop) {
                let message = "a stop follows this reset in the same batch";
                let refusal = MhsError::new(Code::ResetRefused, message);
                request.fault = Some(refusal.reason("estop_during_reset"));
            }
        }
        let (stops, rest): (Vec<_>, Vec<_>) = requests
            .into_iter()
            .enumerate()
            .partition(|(_, request)| request.is_stop());
        let stops = stops
            .into_iter()
            .map(|(place, stop)| async move { (place, self.serve(arrival, stop).await) });
        let mut responses = join_all(stops).await;
        let (mut answered_bytes, stopped_at) = (0, Instant::now());
        let (has_stopped, mut arrival) = (!responses.is_empty(), Cow::Borrowed(arrival));
        for (place, mut request) in rest {
            // A reset that stands after the batch's own stops is meant to follow them.
            if has_stopped && place > last_stop && request.is(MethodId::ResetStop) {
                arrival.to_mut().first_seen = stopped_at;
            }
            if answered_bytes >= MAX_BATCH_ANSWER_BYTES {
                let message = "not run: the batch's earlier answers already fill its reply";
                let refusal = MhsError::new(Code::PayloadTooLarge, message);
                request.fault = Some(refusal.remedy("Send this call by itself."));
            }
            let response = self.serve(&arrival, request).await;
            answered_bytes += response.as_ref().map_or(0, Response::result_bytes);
            responses.push((place, response));
            // Calls that wait for nothing would keep this thread until the batch ends.
            yield_now().await;
        }
        responses.sort_by_key(|(place, _)| *place);
        responses
            .into_iter()
            .filter_map(|(_, response)| response)
            .collect()
    }

    /// Serves the stops in a message that is refused, and says so in the refusal.
    async fn serve_stops_in(
        &self,
        arrival: &Arrival,
        fault: MhsError,
        mut stops: Vec<Request>,
    ) -> MhsError {
        if stops.is_empty() {
            return fault;
        }
        if stops.len() > MAX_BATCH {
            // One stop of every device does all that they could ask for.
            stops = vec![Request::default()];
        }
        let served = stops.into_iter().map(|request| async {
            let call = Call::new(self, arrival, request.params);
            stop::serve_malformed(&call, &fault).await
        });
        let outcomes = join_all(served).await;
        stop::report(fault, outcomes)
    }

    /// The sender of `request`, once the identity provider has been asked if that is due. A stop
    /// never waits for that, nor does whatever else only makes the lab safer.
    async fn confirmed<'a>(
        &self,
        arrival: &'a Arrival,
        request: &Request,
    ) -> Result<Cow<'a, Arrival>, MhsError> {
        let makes_safer = |method| {
            let call = Call::new(self, arrival, request.params.clone());
            // The console shows its stop button only after a greeting.
            method == MethodId::Hello || methods::only_makes_safer(method, &call)
        };
        match &arrival.caller.standing {
            Standing::Current | Standing::Unconfirmed => {}
            _ if request.is_stop() => {}
            Standing::Expired(error) => return Err(error.clone()),
            Standing::Due if MethodId::from_name(&request.method).is_some_and(makes_safer) => {}
            Standing::Due => {
                let again = self.identify(&arrival.token, arrival.at).await?;
                return Ok(Cow::Owned(Arrival {
                    caller: again.caller,
                    authority: again.authority,
                    ..arrival.clone()
                }));
            }
        }
        Ok(Cow::Borrowed(arrival))
    }

    async fn serve(&self, arrival: &Arrival, request: Request) -> Option<Response> {
        let arrival = match self.confirmed(arrival, &request).await {
            Ok(confirmed) => confirmed,
            Err(error) => return request.id.map(|id| Response::new(id, Err(error))),
        };
        let arrival = &*arrival;
        let method = if request.is_stop() {
            STOP_METHOD
        } else {
            &request.method
        };
        let summary = RequestSummary::of(arrival, method, &request.params);
        let mut call = Call::new(self, arrival, request.params);
        let observed = Observed::begin(method, arrival, &mut call);
        let outcome = match request.fault {
            Some(fault) if method == STOP_METHOD => {
                let outcome = stop::serve_malformed(&call, &fault).await;
                Err(stop::report(fault, vec![outcome]))
            }
            Some(fault) => Err(fault),
            None => match methods::kind(MethodId::from_name(method)) {
                Kind::Effect if request.id.is_none() => {
                    // Nobody would get its receipt (PROTO-005).
                    let message = "a call that changes something was sent without an id";
                    Err(MhsError::new(Code::InvalidRequest, message))
                }
                Kind::Urgent => methods::run(method, call).await,
                Kind::Query | Kind::Effect | Kind::Upkeep => {
                    self.admit_and_run(arrival, &summary, method, call).await
                }
            },
        };
        let outcome = outcome.and_then(|result| keep(arrival, method, result));
        observed.end(outcome.as_ref().err());
        if let Err(error) = &outcome {
            self.admission.record(&summary, error).await;
        }
        request.id.map(|id| Response::new(id, outcome))
    }

    /// Runs a call within its principal's limits, and in its turn.
    async fn admit_and_run(
        &self,
        arrival: &Arrival,
        summary: &RequestSummary<'_>,
        method: &str,
        call: Call<'_>,
    ) -> Outcome {
        let id = MethodId::from_name(method);
        let class = match id {
            Some(id) if methods::is_exempt(id, &call) => Class::Exempt,
            Some(MethodId::ExportEvidence | MethodId::VerifyEvidence) => Class::Export,
            Some(MethodId::SearchEvidence | MethodId::GetData | MethodId::ListRuns) => {
                Class::Search
            }
            Some(MethodId::ListSignatures | MethodId::SignRun) => Class::Search,
            _ => Class::Limited,
        };
        let work = async {
            if arrival.at.elapsed() < IDENTITY_LASTS {
                return methods::run(method, call).await;
            }
            let again = self.identify_again(arrival, arrival.at).await?;
            let mut renewed = Call::new(self, &again, call.params);
            renewed.span = call.span;
            methods::run(method, renewed).await
        };
        let work = match class != Class::Exempt && is_broad(id) {
            true => Either::Left(self.broad_calls.run(work)),
            false => Either::Right(work),
        };
        self.admission.run(summary, class, work).await
    }

    /// Finds out whose token it is, and whether this endpoint has the authority to say so.
    pub async fn identify(&self, token: &str, at: Instant) -> Result<Arrival, MhsError> {
        self.arrive(token, at, || self.endpoint.authenticate(token))
            .await
    }

    /// For a message that may hold a stop. [`Self::answer`] heeds the caller's standing.
    pub async fn identify_at_once(&self, token: &str, at: Instant) -> Result<Arrival, MhsError> {
        self.arrive(token, at, || self.endpoint.authenticate_at_once(token))
            .await
    }

    /// For a later part of a request, which meets the token and grants of its own moment. An access
    /// token that has run out since the request came does not cut it short.
    pub async fn identify_again(&self, first: &Arrival, at: Instant) -> Result<Arrival, MhsError> {
        let mut again = self.identify_at_once(&first.token, at).await?;
        again.caller.standing = first.caller.standing.clone();
        again.first_seen = first.first_seen;
        Ok(again)
    }

    async fn arrive<F: Future<Output = Result<Caller, MhsError>>>(
        &self,
        token: &str,
        at: Instant,
        authenticate: impl Fn() -> F,
    ) -> Result<Arrival, MhsError> {
        let mut authority = self.endpoint.authority();
        let mut caller = authenticate().await?;
        if authority.is_err() && self.endpoint.authority().is_ok() {
            // It has caught up meanwhile, and may have learnt of a revocation.
            (authority, caller) = (Ok(()), authenticate().await?);
        }
        Ok(Arrival {
            token: token.to_owned(),
            authority,
            ..self.admission.arrival(caller, at)
        })
    }
}

/// Counts a result against its principal's memory until it is sent. Many calls may have been
/// admitted while there was room, so a query's result is dropped if there is none now. It can be
/// asked for again, which is not true of the others.
fn keep(arrival: &Arrival, method: &str, result: RawJson) -> Outcome {
    let bytes = arrival.memory.amount() + result.get().len();
    match methods::kind(MethodId::from_name(method)) {
        Kind::Query if result.get().len() > SMALL_MESSAGE_BYTES => arrival.memory.reserve(bytes)?,
        _ => arrival.memory.resize(bytes),
    }
    Ok(result)
}

/// Whether a method's work may grow with the facility, as that of a call to one device does not.
fn is_broad(method: Option<MethodId>) -> bool {
    use MethodId::{GetOperation, ReadResource, SendCommand, WriteResource};
    !matches!(
        method,
        Some(SendCommand | WriteResource | ReadResource | GetOperation)
    )
}
