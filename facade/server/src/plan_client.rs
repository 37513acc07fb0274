//! Calls that an endpoint makes for a principal who is not there: the steps of a plan.

use std::sync::Arc;

use fabric_access::Caller;
use fabric_schemas::MhsError;
use fabric_schemas::step::StepMark;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::admission::RequestSummary;
use crate::dispatch::Dispatcher;
use crate::methods::{self, Call};
use crate::observe::Observed;
use fabric_facade::Endpoint;
use fabric_facade::Request;
use fabric_facade::read_answer;

/// Its calls meet the same checks as any that arrive on a socket.
pub struct PlanClient {
    dispatcher: Dispatcher,
    term: u64,
}

impl PlanClient {
    /// Its commands carry `term`. A bench that has seen a later one refuses them.
    pub fn new(endpoint: Arc<dyn Endpoint>, term: u64) -> Self {
        let dispatcher = Dispatcher::new(endpoint, &[]);
        Self { dispatcher, term }
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    pub async fn send<R: DeserializeOwned>(
        &self,
        caller: Caller,
        request: Request<R>,
    ) -> Result<R, MhsError> {
        self.send_step(caller, None, request).await
    }

    /// The call's receipt says which `step` it is.
    pub async fn send_step<R: DeserializeOwned>(
        &self,
        caller: Caller,
        step: Option<Arc<StepMark>>,
        request: Request<R>,
    ) -> Result<R, MhsError> {
        let Request {
            method: id, params, ..
        } = request;
        let method = id.name();
        let admission = &self.dispatcher.admission;
        let mut arrival = admission.arrival(caller, Instant::now());
        arrival.authority = self.dispatcher.endpoint.authority();
        let summary = RequestSummary::of(&arrival, method, &params);
        let mut call = Call::new(&self.dispatcher, &arrival, params);
        call.term = Some(self.term);
        call.step = step;
        let observed = Observed::begin(method, &arrival, &mut call);
        let outcome = async {
            if !methods::is_exempt(id, &call) {
                admission.count(&summary)?;
            }
            methods::run(method, call).await
        };
        let answer = outcome.await;
        observed.end(answer.as_ref().err());
        if let Err(error) = &answer {
            admission.record(&summary, error).await;
        }
        read_answer(&answer?)
    }
}
