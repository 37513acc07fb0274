//! `labfabric estop`.
//!
//! The stop goes to every address at once, so that none that is down or frozen delays it.
//! It opens no session, and asks nothing first unless a short device name must be looked up.

use std::collections::BTreeMap;

use fabric_facade::client::Client;
use fabric_facade::methods::EmergencyStop;
use fabric_facade::{Document, IntoRequest};
use fabric_schemas::receipt::{DeviceStop, Receipt, Status};
use fabric_schemas::{Code, CommandId, DeviceId, MhsError};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};

use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::{Connection, Failure, output, status};

const DEADLINE_MS: u64 = 5000;
const EVERY_DEVICE: &str = "every device";

#[derive(clap::Args)]
pub struct Estop {
    /// Why, for the record
    reason: Vec<String>,
    /// Stop only this device; may be repeated
    #[arg(short, long = "device", value_name = "DEVICE")]
    devices: Vec<String>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Estop {
    pub async fn run(&self) -> Outcome {
        let targets: Vec<Option<&str>> = match &self.devices[..] {
            [] => vec![None],
            names => names.iter().map(|name| Some(name.as_str())).collect(),
        };
        let addresses = self.connection.addresses();
        let mut attempts = FuturesUnordered::new();
        for target in targets {
            let command_id = CommandId::generate();
            attempts.extend(addresses.chunks(1).map(move |address| async move {
                (target, self.send(address, target, command_id).await)
            }));
        }
        let mut tally = Tally::default();
        while let Some((target, answer)) = attempts.next().await {
            let confirmed = tally.add(target.unwrap_or(EVERY_DEVICE), answer);
            if !self.connection.json {
                for device in confirmed {
                    output::line(format!("stopped: {}", device.path()));
                }
            }
        }
        Ok(tally.report(self.connection.json))
    }

    async fn send(
        &self,
        address: &[String],
        target: Option<&str>,
        command_id: CommandId,
    ) -> Result<Document<Receipt>, Failure> {
        let client = self.connection.client_of(address)?;
        let reason = match self.reason.join(" ") {
            reason if reason.trim().is_empty() => "labfabric estop".to_owned(),
            reason => reason,
        };
        let device_id = match target {
            Some(name) => Some(device_id(&client, name).await?),
            None => None,
        };
        let stop = EmergencyStop {
            device_id,
            reason: Some(reason),
            command_id: Some(command_id),
            input: None,
        };
        Ok(client
            .send(stop.deadline_ms(DEADLINE_MS).verbatim())
            .await?)
    }
}

async fn device_id(client: &Client, name: &str) -> Result<DeviceId, Failure> {
    match name.parse() {
        Ok(id) => Ok(id),
        Err(_) => Directory::fetch(client).await?.find(name),
    }
}

/// What all the answers come to. A device has stopped if any endpoint confirmed it.
#[derive(Default)]
struct Tally<'a> {
    receipts: Vec<Value>,
    /// None once the device has confirmed.
    devices: BTreeMap<DeviceId, Option<Failure>>,
    targets: BTreeMap<&'a str, Reach>,
}

#[derive(Default)]
struct Reach {
    /// One answer spoke for the whole target. A bench cannot, for the facility.
    is_covered: bool,
    failures: Vec<Failure>,
}

impl<'a> Tally<'a> {
    /// Returns the devices that this answer is the first to confirm.
    fn add(
        &mut self,
        target: &'a str,
        answer: Result<Document<Receipt>, Failure>,
    ) -> Vec<DeviceId> {
        let reach = self.targets.entry(target).or_default();
        let Document {
            typed: receipt,
            json: answer,
        } = match answer {
            Ok(answered) => answered,
            Err(failure) => {
                reach.failures.push(failure);
                return Vec::new();
            }
        };
        reach.is_covered |=
            target != EVERY_DEVICE || receipt.device_id == receipt.endpoint_id.control_device();
        self.receipts.push(answer);
        let mut confirmed = Vec::new();
        for stop in stops(receipt) {
            if matches!(self.devices.get(&stop.device_id), Some(None)) {
                continue;
            }
            let failure = (stop.status != Status::Completed).then(|| Failure {
                exit: Exit::of_receipt(stop.status, stop.error.as_ref()),
                error: (stop.error).unwrap_or(MhsError::new(
                    Code::SafeStateUnreached,
                    "it did not confirm",
                )),
            });
            confirmed.extend(failure.is_none().then(|| stop.device_id.clone()));
            self.devices.insert(stop.device_id, failure);
        }
        confirmed
    }

    fn report(self, json: bool) -> Exit {
        let mut errors = Vec::new();
        for (target, reach) in self.targets {
            for failure in reach.failures {
                match reach.is_covered {
                    true => output::note(format!("warning: {}", failure.error)),
                    false => errors.push((target.to_owned(), failure)),
                }
            }
        }
        let unconfirmed = self.devices.into_iter();
        errors.extend(unconfirmed.filter_map(|(id, f)| Some((id.path().to_owned(), f?))));
        if json {
            let errors = status::errors_json(&errors);
            output::json(&json!({"receipts": self.receipts, "errors": errors}));
        } else if errors.is_empty() {
            output::line("The stop is latched until `labfabric reset`.");
        } else {
            status::explain(&errors);
            let mut names: Vec<_> = errors.iter().map(|(name, _)| name.as_str()).collect();
            names.dedup();
            output::note(format!("NOT confirmed stopped: {}", names.join(", ")));
            output::note("Use the physical emergency stop.");
        }
        Exit::of_all(errors.iter().map(|(_, failure)| failure.exit))
    }
}

fn stops(receipt: Receipt) -> Vec<DeviceStop> {
    match receipt.vendor.estop {
        Some(summary) => summary.devices,
        None => vec![DeviceStop {
            device_id: receipt.device_id,
            status: receipt.status,
            receipt_id: Some(receipt.receipt_id),
            safe_state_achieved: receipt.status == Status::Completed,
            error: receipt.error,
        }],
    }
}
