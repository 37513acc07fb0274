//! A step that waits until a reading meets a condition.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_plan::{Condition, DEFAULT_EVERY_MS};
use fabric_schemas::manifest::Quality;
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, DeviceId, MhsError, ResourceId, json};
use serde_json::Value;

use super::io::{Exchange, Io};
use super::protocol::{ApiCall, Reply, Request, wrong_reply};
use crate::state::{AttemptResult, PlanSpec};

pub(super) struct Until {
    pub spec: Arc<PlanSpec>,
    pub device: DeviceId,
    pub resource: ResourceId,
    pub condition: Condition,
    pub deadline: Instant,
    pub exchange: Exchange,
}

impl Until {
    pub fn poll(&mut self, io: &mut Io) -> Option<AttemptResult> {
        let condition = &self.condition;
        loop {
            let read = || {
                let read = ApiCall::Read(self.device.clone(), self.resource.clone());
                Request::CallApi(self.spec.clone(), read)
            };
            let finding = match self.exchange.poll(io, read)? {
                Ok(Reply::Reading(Reading { state, fabric, .. })) => {
                    let quality = fabric.readings.get(&condition.field).map(|it| it.quality);
                    let value = state.get(&condition.field).unwrap_or(&Value::Null);
                    match quality.unwrap_or_default() {
                        Quality::Good if condition.holds(value) => {
                            return Some(AttemptResult::completed(Some(state)));
                        }
                        Quality::Good => format!("it reads {value}"),
                        _ => format!("its reading is {}", json::to_value(&quality)),
                    }
                }
                Ok(_) => return Some(AttemptResult::by_error(Status::Failed, wrong_reply())),
                Err(error) if error.retryable || error.code.area() == "OUTCOME" => {
                    error.message.clone()
                }
                Err(error) => return Some(AttemptResult::by_error(Status::Failed, error)),
            };
            let left = self.deadline.saturating_duration_since(io.cx.now);
            if left.is_zero() {
                let waited = condition.timeout_ms;
                let message = format!("it waited {waited} ms until {condition}, and {finding}");
                let error =
                    MhsError::new(Code::PreconditionUnmet, message).reason("until_timed_out");
                return Some(AttemptResult::by_error(Status::Failed, error));
            }
            let every = Duration::from_millis(condition.every_ms.unwrap_or(DEFAULT_EVERY_MS));
            self.exchange.pause(every.min(left), io);
        }
    }
}
