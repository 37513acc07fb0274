//! The answer to a call that got an earlier call's receipt, and did nothing itself.

use std::time::Duration;

use fabric_schemas::manifest::{Manifest, same_value};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, Labels, MhsError, Timestamp};
use serde_json::Value;

use super::Projection;
use super::advice::Plan;
use super::repeats::Attempt;
use super::reply::Answer;
use fabric_facade::Document;
use fabric_facade::decode;
use fabric_facade::methods::GetCommand;

/// An id that comes back later than this is more likely used again by mistake than retried.
const RETRY_WITHIN: Duration = Duration::from_secs(600);
const ON_PURPOSE: &str = "To act again on purpose, call with a new command_id.";

impl Projection {
    /// The answer to `attempt`. `device` is None for a plan.
    pub(super) async fn answer(
        &self,
        attempt: &Attempt,
        outcome: &Result<Document<Receipt>, MhsError>,
        device: Option<&Manifest>,
    ) -> Answer {
        let earlier = outcome.as_ref().map_err(MhsError::clone)?;
        let reply = self.reply(earlier).await;
        // The replay of an id that was made up for this call is of the client's own failover.
        if !earlier.replayed || !(attempt.is_repeat || attempt.is_chosen) {
            return Ok(reply);
        }
        let age = Timestamp::now().since(earlier.accepted_at);
        let why = match attempt.is_repeat {
            true => "The same call was made",
            false => "This command_id was used",
        };
        let lost = match attempt.is_repeat {
            true => ", and its answer did not reach you",
            false => "",
        };
        let lead = format!(
            "Nothing was done now. {why} {} ago{lost}. That call:",
            format_age(age)
        );
        let reply = reply.with_output().prefixed_with(&lead);
        Ok(match earlier.status {
            Status::Completed if age < RETRY_WITHIN && self.holds(earlier, device).await => {
                match attempt.is_repeat {
                    true => reply.and(ON_PURPOSE).error_if(true),
                    false => reply,
                }
            }
            Status::Completed => reply
                .and("That may no longer hold: mhs__read gives the present state.")
                .and(ON_PURPOSE)
                .error_if(true),
            Status::Accepted | Status::Running => reply.error_if(attempt.is_repeat),
            Status::Unknown => reply,
            _ => reply
                .and(ON_PURPOSE)
                .and("Ask only for what is still missing."),
        })
    }

    /// False if that cannot be found out.
    async fn holds(&self, earlier: &Receipt, device: Option<&Manifest>) -> bool {
        let Some(device) = device else {
            return self.plan_holds(earlier).await.unwrap_or(false);
        };
        let is_write = earlier.capability_id == CapabilityId::CONFIGURE;
        self.is_as_left(earlier, device, is_write).await
    }

    /// Whether each device is as the plan's last command to it left it.
    async fn plan_holds(&self, earlier: &Receipt) -> Result<bool, MhsError> {
        let plan: Plan = decode(earlier.output.as_ref().unwrap_or(&Value::Null))?;
        for (device_id, command_id) in plan.last_commands() {
            let which = GetCommand {
                device_id: device_id.clone(),
                command_id,
            };
            let last = self.call(which).await?;
            let device = self.manifest(device_id.as_str()).await?;
            if !self.is_as_left(&last, &device, false).await {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Compares the fields that the command set, and those of the safe state. Unless those are all
    /// that was asked for (`allows_other_changes`), no command may have changed the device since.
    async fn is_as_left(
        &self,
        earlier: &Receipt,
        device: &Manifest,
        allows_other_changes: bool,
    ) -> bool {
        let (origin, safe_values) = (
            &earlier.vendor.fabric,
            &device.description.fabric.safe_values,
        );
        let is_write = earlier.capability_id == CapabilityId::CONFIGURE;
        for resource in earlier.resource_ids.iter().chain(safe_values.keys()) {
            let read = self
                .state(device, Some(resource.as_str()), Labels::default())
                .await;
            let Ok(now) = read else {
                return false;
            };
            let then = origin.state.as_ref().and_then(|it| it.get(resource));
            let carried = (origin.carried.as_ref()).and_then(|it| it.state.get(resource));
            let is_safety = |field: &str| {
                safe_values
                    .get(resource)
                    .is_some_and(|it| it.contains_key(field))
            };
            let is_own = is_write && earlier.resource_ids.contains(resource);
            let has_changed = now.state.iter().any(|(field, value)| {
                let set = origin.input.get(field).filter(|_| is_own);
                let left = then.and_then(|it| it.get(field)).or(set);
                let left = left.or(carried.and_then(|it| it.get(field)));
                (set.is_some() || is_safety(field))
                    && left.is_some_and(|left| !same_value(left, value))
            });
            let is_latest = earlier.state_revision_after == Some(now.revision);
            if has_changed || !(is_latest || allows_other_changes) {
                return false;
            }
        }
        true
    }
}

fn format_age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
