//! Queries of the history. A member adds its own files to what the bench answers.

use fabric_facade::methods::QueryHistory;
use fabric_facade::{invalid_param, owner, unknown_device};
use fabric_proto::bench::{BenchCall, HistoryPart};
use fabric_schemas::history::History;
use fabric_schemas::manifest::Description;
use fabric_schemas::{MhsError, json};
use tokio::time::Instant;

use super::{Answer, Call, Serve};

impl Serve for QueryHistory {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let devices = call.endpoint.devices();
        let selection = self.select(call.caller, &devices, call.endpoint.now())?;
        let bench = owner(&selection.device_id)?;
        let query = BenchCall::QueryHistory(selection);
        let deadline = (call.asked_wait()).map_or(call.deadline, |wait| Instant::now() + wait);
        let part: HistoryPart = call.ask(&bench, query, deadline).await?;
        let mut history = part.history;
        if history.samples.is_empty() && history.buckets.is_empty() {
            match devices.get(&history.device_id) {
                Some(device) => explain_absence(&mut history, &device.description)?,
                None if history.incomplete.is_empty() => {
                    return Err(unknown_device(&history.device_id));
                }
                None => {}
            }
        }
        Ok(history.into())
    }
}

/// An empty answer must not pass for a quiet night, if the field is misspelt or never sampled.
fn explain_absence(history: &mut History, device: &Description) -> Result<(), MhsError> {
    let resource = history.resource.as_ref().and_then(|id| device.resource(id));
    let resource = resource.filter(|it| it.fields().any(|(name, _)| *name == history.field));
    let Some(resource) = resource else {
        let fields = device.resources.iter().flat_map(|it| it.fields());
        let fields = Vec::from_iter(fields.map(|(name, _)| name.as_str())).join(", ");
        let (field, fields) = (
            json::abridge(&history.field, 64),
            json::abridge(&fields, 500),
        );
        let cause = format!("the device has no `{field}` there; its fields are {fields}");
        return Err(invalid_param("field", &cause));
    };
    history.unit = resource.unit_of(&history.field).map(str::to_owned);
    let sampled = device.sampled_fields(resource);
    if !sampled
        .values()
        .any(|fields| fields.contains(&history.field))
    {
        let note =
            "the field is not sampled: it is exempt, not a single value, or its history is off";
        history.incomplete.push(note.to_owned());
    }
    Ok(())
}
