//! What a search asks for: as it is typed, and as a report states it.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use fabric_facade::client::Client;
use fabric_facade::decode;
use fabric_facade::methods::Hello;
use fabric_facade::methods::SearchEvidence;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Name, Timestamp};

use crate::client::directory::Directory;
use crate::client::output::word;
use crate::client::{Failure, access, labels};

pub const ORDER: &str =
    "Newest first, as the record took them. Between benches, that is not the order of time";
const OUTCOMES: [&str; 5] = ["completed", "failed", "rejected", "cancelled", "unknown"];

#[derive(clap::Args)]
pub struct Conditions {
    /// Only receipts with this label; may be repeated, and all must fit
    #[arg(long = "label", value_name = "KEY=VALUE")]
    labels: Vec<String>,
    /// Only this device's; `control` has the cluster's own acts
    #[arg(short, long)]
    device: Option<String>,
    /// Only this principal's, such as agent:demo
    #[arg(long, value_name = "ID")]
    principal: Option<String>,
    /// Only those with one of these outcomes
    #[arg(long = "status", value_name = "STATUS", value_delimiter = ',',
          value_parser = PossibleValuesParser::new(OUTCOMES).try_map(|it| decode::<Status>(&it.into())))]
    statuses: Vec<Status>,
    /// Only those of this command
    #[arg(long, value_name = "ULID")]
    command_id: Option<CommandId>,
    /// Only those of this capability, such as cap.actuation.pump.v1
    #[arg(long, value_name = "ID")]
    capability: Option<CapabilityId>,
    /// Show the renewals of leases too
    #[arg(long)]
    renewals: bool,
    /// Accepted then or later: 2026-01-31T09:30:00+01:00, a day in UTC, or a time ago such as 8h
    #[arg(long, value_name = "TIME", value_parser = instant)]
    since: Option<Timestamp>,
    /// Accepted before then
    #[arg(long, value_name = "TIME", value_parser = instant)]
    until: Option<Timestamp>,
}

impl Conditions {
    pub async fn query(&self, client: &Client) -> Result<SearchEvidence, Failure> {
        if (self.since.zip(self.until)).is_some_and(|(since, until)| since >= until) {
            let remedy = "--until is left out, so one whole day ends with the next day's date.";
            return Err(Failure::usage("--until is not after --since", remedy));
        }
        Ok(SearchEvidence {
            labels: labels::parse(&self.labels)?,
            device_id: match &self.device {
                Some(name) => Some(device(client, name).await?),
                None => None,
            },
            principal: self.principal.clone(),
            statuses: self.statuses.clone(),
            command_id: self.command_id,
            capability_id: self.capability.clone(),
            renewals: self.renewals,
            since: self.since,
            until: self.until,
            ..SearchEvidence::default()
        })
    }
}

/// A full id is taken as it is, because the record outlasts a device.
async fn device(client: &Client, name: &str) -> Result<DeviceId, Failure> {
    if let Ok(id) = name.parse() {
        return Ok(id);
    }
    if name != Name::CONTROL {
        return Directory::fetch(client).await?.find(name);
    }
    let greeting = client.send(Hello::default()).await?;
    Ok(greeting.endpoint_id.control_device())
}

pub fn instant(text: &str) -> Result<Timestamp, String> {
    // A bare number is more likely a year than some seconds ago.
    let ago_s = (access::seconds(text).ok()).filter(|_| text.ends_with(char::is_alphabetic));
    if let Some(ago_s) = ago_s {
        let now_ms = Timestamp::now().as_ms();
        return Ok(Timestamp::from_ms(now_ms.saturating_sub(ago_s * 1000)));
    }
    let day = || format!("{text}T00:00:00Z").parse();
    text.parse().or_else(|_| day()).map_err(|_: String| {
        "write a time with its zone (2026-01-31T09:30:00Z), a day (2026-01-31) or a time ago (8h)"
            .to_owned()
    })
}

pub fn describe_query(query: &SearchEvidence) -> Vec<(&'static str, String)> {
    let labels = (query.labels.iter()).map(|(key, value)| ("Label", format!("{key}={value}")));
    let is_narrowed = query.capability_id.is_some() || query.command_id.is_some();
    let left_out = match query.renewals || is_narrowed {
        true => "",
        false => "Renewals of leases",
    };
    let others = [
        ("Device", word(&query.device_id)),
        ("Principal", word(&query.principal)),
        ("Status", word(&query.statuses)),
        ("Command", word(&query.command_id)),
        ("Capability", word(&query.capability_id)),
        ("Since", word(&query.since)),
        ("Before", word(&query.until)),
        ("Left out", left_out.to_owned()),
        ("Order", ORDER.to_owned()),
    ];
    let stated = labels.chain(others);
    stated.filter(|(_, value)| !value.is_empty()).collect()
}
