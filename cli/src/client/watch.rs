//! `labfabric watch`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use fabric_facade::client::Client;
use fabric_facade::methods::{StreamEntry, StreamFilter, Subscribe};
use fabric_facade::{IntoRequest, decode};
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::manifest::Manifest;
use fabric_schemas::{DeviceId, MhsError, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use super::failure::{Exit, Outcome};
use super::interrupt::Interrupts;
use super::labels::Labelled;
use super::output::{self, word};
use super::session::Session;
use super::{Connection, directory};

const STREAMS: [&str; 5] = ["state", "telemetry", "events", "log", "progress"];

#[derive(clap::Args)]
pub struct Watch {
    /// The devices, all of one mode
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<String>,
    /// What to watch; stops, resets and gaps are always shown
    #[arg(short, long = "stream", value_name = "STREAM", value_delimiter = ',',
          value_parser = PossibleValuesParser::new(STREAMS).try_map(|it| decode::<Stream>(&it.into())),
          default_value = "state,events,log")]
    streams: Vec<Stream>,
    /// At most this many samples a second
    #[arg(long, value_name = "HZ")]
    rate_hz: Option<f64>,
    /// Exit after this many events
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    labelled: Labelled,
    #[command(flatten)]
    pub connection: Connection,
}

impl Watch {
    pub async fn run(&self) -> Outcome {
        let client = self.connection.client()?;
        let mut devices = directory::Directory::fetch(&client)
            .await?
            .select(&self.devices)?;
        devices.sort();
        devices.dedup();
        let manifests = devices.iter().map(|id| directory::manifest(&client, id));
        let manifests = futures::future::try_join_all(manifests).await?;
        let labels = self.labelled.checked()?;
        let session = Session::enter(&client, None, &devices, &labels, None).await?;
        let mut interrupts = Interrupts::listen()?;
        let ended = tokio::select! {
            ended = self.print_events(&client, &session, &manifests) => ended.map(|()| Exit::Success),
            () = interrupts.next() => Ok(Exit::Interrupted),
        };
        session.leave().await;
        Ok(ended?)
    }

    async fn print_events(
        &self,
        client: &Client,
        session: &Session,
        manifests: &[Manifest],
    ) -> Result<(), MhsError> {
        let mut streams = Vec::new();
        for manifest in manifests {
            let filter = StreamFilter {
                device_id: Some(manifest.device_id.clone()),
                ..StreamFilter::default()
            };
            let selector = |&stream| StreamEntry::Filtered {
                stream,
                filter: filter.clone(),
            };
            streams.extend(self.streams.iter().map(selector));
        }
        let subscribe = Subscribe {
            streams,
            rate_hz: self.rate_hz,
            ..Subscribe::default()
        };
        client.send(subscribe.in_session(&session.id)).await?;
        let mut events = client.events(session.id.clone()).await?;
        output::note(format!("Watching {}. Ctrl-C ends it.", word(&self.streams)));
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            let event = events.next().await?;
            match self.connection.json {
                true => output::json(&event),
                false => output::line(format_event(&event, manifests)),
            }
            if output::is_closed() {
                break;
            }
        }
        Ok(())
    }
}

/// A gap is the only event that is of no device.
#[derive(Deserialize)]
#[serde(untagged)]
enum Shown {
    Event(Box<Event>),
    Gap { ts: Timestamp, payload: Loss },
}

#[derive(Deserialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
enum Loss {
    Forbidden {
        device_id: DeviceId,
    },
    #[serde(other)]
    Other,
}

fn format_event(event: &Value, manifests: &[Manifest]) -> String {
    let mut event = match Shown::deserialize(event) {
        Ok(Shown::Event(event)) => *event,
        Ok(Shown::Gap { ts, payload }) => return format!("{ts}  GAP: {}", describe_loss(payload)),
        Err(_) => return event.to_string(),
    };
    let manifest = manifests.iter().find(|it| it.device_id == event.device_id);
    let mut schema = &Value::Null;
    if matches!(event.stream, Stream::State | Stream::Telemetry) {
        let resource = manifest.zip(event.resource_id.as_ref());
        let resource = resource.and_then(|(device, id)| device.description.resource(id));
        schema = resource.map_or(schema, |it| &it.state_schema);
    } else if let Some(fields) = event.payload.as_object_mut() {
        // The command's id is the one that a person can ask after.
        fields.retain(|name, _| name != "operation_id" && name != "receipt_id");
    }
    let kind = event.kind.unwrap_or_else(|| word(&event.stream));
    let fields = output::fields(&event.payload, schema);
    format!("{}  {}  {kind}  {fields}", event.ts, event.device_id.path())
}

fn describe_loss(loss: Loss) -> String {
    match loss {
        Loss::Forbidden { device_id } => {
            format!("you may no longer read {device_id}, so its events are left out")
        }
        Loss::Other => "events were missed; read the device for its present state".to_owned(),
    }
}
