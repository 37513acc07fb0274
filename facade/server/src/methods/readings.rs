//! Reading a device's state.

use std::collections::BTreeSet;

use fabric_access::rights;
use fabric_facade::clearance::resource;
use fabric_facade::methods::{CommandAdditions, ReadAdditions, ReadResource, TakeSnapshot};
use fabric_facade::{owner, read_answer};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::Verbatim;
use fabric_schemas::manifest::Resource;
use fabric_schemas::reading::Reading;
use fabric_schemas::{Code, MhsError, json};
use serde_json::Value;

use super::{Answer, Call, Encoded, Serve};

impl Serve for ReadResource {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let device = call.device(self.device_id.as_ref())?;
        let fields = self.fields;
        let id = &device.device_id;
        rights::admit_read(call.caller, id)?;
        check_fields(resource(&device, &self.resource_id)?, &fields)?;
        let revision = self.filter.and_then(|filter| filter.revision);
        let ReadAdditions { labels, turn, keep } = self.additions;
        let is_labelled = !labels.is_empty() || !call.session.labels.is_empty();
        // A plan polls in a labelled session, so only the reads that are its steps are kept.
        let is_data = call.step.is_some() || is_labelled && call.term.is_none();
        // An earlier revision is a part of a recording, and no reading of today.
        if keep.unwrap_or(is_data) && revision.is_none() {
            let read = BenchCall::KeepRead {
                device_id: id.clone(),
                resource: self.resource_id,
                fields,
                by: call.labelled_actor(CommandAdditions { labels, turn }, false)?,
            };
            return call.forward(id, read).await;
        }
        let read = BenchCall::Read {
            device_id: id.clone(),
            resource: self.resource_id,
            revision,
        };
        if fields.is_empty() {
            return call.forward(id, read).await;
        }
        let reading: Verbatim<Reading> = call.ask(&owner(id)?, read, call.deadline).await?;
        let mut reading: Value = read_answer(&reading.text)?;
        for by_field in ["/state", "/x-fabric/readings"] {
            if let Some(Value::Object(members)) = reading.pointer_mut(by_field) {
                members.retain(|name, _| fields.contains(name));
            }
        }
        Ok(Encoded::from_bench(json::to_raw(&reading)))
    }
}

impl Serve for TakeSnapshot {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let device = call.device(self.device_id.as_ref())?;
        rights::admit_read(call.caller, &device.device_id)?;
        let device_id = device.device_id.clone();
        call.forward(&device.device_id, BenchCall::Snapshot { device_id })
            .await
    }
}

fn check_fields(resource: &Resource, fields: &BTreeSet<String>) -> Result<(), MhsError> {
    let declared = &resource.state_schema["properties"];
    let Some(unknown) = fields.iter().find(|name| declared.get(name).is_none()) else {
        return Ok(());
    };
    let (id, unknown) = (&resource.resource_id, json::abridge(unknown, 80));
    let known: Vec<_> = declared
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, _)| &**name)
        .collect();
    let message = format!(
        "`{id}` has no field {unknown:?}; it has {}",
        known.join(", ")
    );
    Err(MhsError::new(Code::FieldUnknown, message).detail("fields", [unknown]))
}
