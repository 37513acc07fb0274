//! `labfabric read`.

use std::collections::BTreeMap;

use fabric_facade::IntoRequest;
use fabric_facade::methods::ReadResource;
use fabric_schemas::SessionId;
use fabric_schemas::manifest::{Manifest, Resource};
use fabric_schemas::reading::Reading;
use futures::future::try_join_all;

use super::failure::{Exit, Outcome};
use super::labels::Labelled;
use super::output::{self, word};
use super::session::Session;
use super::{Connection, directory};

#[derive(clap::Args)]
#[command(
    override_usage = "labfabric read [OPTIONS] DEVICE [RESOURCE]",
    after_help = "Example: labfabric read b1/psu"
)]
pub struct Read {
    /// The device, and one of its resources [default: each of them]
    #[arg(value_name = "DEVICE [RESOURCE]", num_args = 0..=2)]
    names: Vec<String>,
    /// The device, if it is not the first word
    #[arg(short, long)]
    device: Option<String>,
    /// Read in this session, not in a new one
    #[arg(long, value_name = "ID")]
    session_id: Option<SessionId>,
    #[command(flatten)]
    labelled: Labelled,
    #[command(flatten)]
    pub connection: Connection,
}

impl Read {
    pub async fn run(&self) -> Outcome {
        let client = self.connection.client()?;
        let names: Vec<_> = (self.device.iter().chain(&self.names).map(String::as_str)).collect();
        let (manifest, name) = directory::target(&client, &names, directory::has_resource).await?;
        let resources: Vec<&Resource> = match name {
            Some(name) => vec![directory::resource(&manifest, name)?],
            None => manifest.description.resources.iter().collect(),
        };
        let devices = [manifest.device_id.clone()];
        let (given, labels) = (self.session_id.as_ref(), self.labelled.checked()?);
        let session = Session::enter(&client, given, &devices, &labels, None).await?;
        let readings = try_join_all(resources.iter().map(|resource| {
            let mut read = ReadResource::whole(&manifest.device_id, &resource.resource_id);
            read.additions.labels = labels.clone();
            client.send(read.in_session(&session.id).verbatim())
        }))
        .await;
        session.leave().await;

        let readings = readings?;
        if !labels.is_empty() && readings.iter().any(|it| it.fabric.receipt_id.is_none()) {
            output::note(
                "note: the reading may be missing from the record. See `labfabric status`.",
            );
        }
        match (self.connection.json, &readings[..]) {
            (true, [reading]) => output::json(reading),
            (true, _) => {
                let ids = resources.iter().map(|r| r.resource_id.to_string());
                output::json(&ids.zip(readings).collect::<BTreeMap<_, _>>());
            }
            (false, _) => {
                for (resource, reading) in resources.iter().zip(&readings) {
                    show(&manifest, resource, reading);
                }
            }
        }
        Ok(Exit::Success)
    }
}

fn show(manifest: &Manifest, resource: &Resource, reading: &Reading) {
    output::line(format!(
        "{} {} ({}), revision {}, read at {}",
        manifest.device_id.path(),
        resource.resource_id,
        manifest.description.mode,
        reading.revision,
        reading.sampled_at,
    ));
    let rows = reading.state.iter().map(|(field, value)| {
        let notes = reading.fabric.readings.get(field);
        [
            field.clone(),
            output::quantity(value, &resource.state_schema["properties"][field]),
            word(&notes.map(|notes| notes.quality)),
            word(&notes.map(|notes| notes.source)),
        ]
    });
    output::table(["FIELD", "VALUE", "QUALITY", "SOURCE"], rows);
    for (field, notes) in &reading.fabric.readings {
        if let Some(reason) = &notes.reason {
            output::line(format!("{field}: {reason}"));
        }
    }
}
