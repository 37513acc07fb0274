//! `labfabric safe`: the safe state, with no latch.

use fabric_facade::client::Client;
use fabric_facade::methods::{CommandAdditions, FindSession, MakeSafe};
use fabric_facade::{Document, IntoRequest};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CommandId, DeviceId, Labels, MhsError, SessionId};
use futures::{StreamExt, stream};
use serde_json::json;

use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::labels::Labelled;
use super::session::Session;
use super::{CONCURRENCY, Connection, Failure, output, receipt, status};

#[derive(clap::Args)]
#[command(after_help = "Example: labfabric safe b1/psu b2/laser")]
pub struct Safe {
    /// The devices
    #[arg(value_name = "DEVICE", required_unless_present = "more_devices")]
    devices: Vec<String>,
    #[arg(short = 'd', long = "device", hide = true)]
    more_devices: Vec<String>,
    /// Act in this session, not in a new one
    #[arg(long, value_name = "ID")]
    session_id: Option<SessionId>,
    #[command(flatten)]
    labelled: Labelled,
    #[command(flatten)]
    pub connection: Connection,
}

impl Safe {
    pub async fn run(&self) -> Outcome {
        let (labels, client) = (self.labelled.checked()?, self.connection.client()?);
        let directory = Directory::fetch(&client).await?;
        let attempt = async |name: &String| -> Result<Document<Receipt>, Failure> {
            Ok(self.send(&client, &directory.find(name)?, &labels).await?)
        };
        let mut answers = stream::iter(self.devices.iter().chain(&self.more_devices))
            .map(async |name| (name.clone(), attempt(name).await))
            .buffer_unordered(CONCURRENCY);
        let (mut receipts, mut errors) = (Vec::new(), Vec::new());
        let (mut exits, mut unconfirmed) = (Vec::new(), Vec::new());
        while let Some((name, answer)) = answers.next().await {
            let exit = match answer {
                Ok(receipt) => {
                    self.show(&receipt);
                    receipts.push(receipt.json.clone());
                    match receipt.status.is_in_progress() {
                        true => Exit::Refused,
                        false => Exit::of_receipt(receipt.status, receipt.error.as_ref()),
                    }
                }
                Err(failure) => {
                    let exit = failure.exit;
                    errors.push((name.clone(), failure));
                    exit
                }
            };
            exits.push(exit);
            unconfirmed.extend((exit != Exit::Success).then_some(name));
        }
        if self.connection.json {
            output::json(&json!({"receipts": receipts, "errors": status::errors_json(&errors)}));
        } else if !unconfirmed.is_empty() {
            status::explain(&errors);
            output::note(format!("NOT confirmed safe: {}", unconfirmed.join(", ")));
            output::note("`labfabric estop -d DEVICE` needs no session, lease or quorum.");
        }
        Ok(Exit::of_all(exits))
    }

    /// Each device has a session of its own, so that none depends on the rights or mode of another.
    async fn send(
        &self,
        client: &Client,
        device: &DeviceId,
        labels: &Labels,
    ) -> Result<Document<Receipt>, MhsError> {
        let devices = std::slice::from_ref(device);
        let entered = match &self.session_id {
            Some(given) => Session::enter(client, Some(given), devices, labels, None).await,
            None => Session::for_safe_state(client, devices, labels).await,
        };
        let session = match entered {
            Ok(session) => session,
            // Opening one takes a quorum. Using one that this token has open does not.
            Err(refusal) => {
                let found = find_session(client, device).await.ok_or(refusal)?;
                Session::enter(client, Some(&found), devices, labels, None).await?
            }
        };
        let safe = MakeSafe {
            device_id: Some(device.clone()),
            command_id: Some(CommandId::generate()),
            additions: CommandAdditions::labelled(labels.clone()),
        };
        let answer = client.send(safe.in_session(&session.id).verbatim()).await;
        session.leave().await;
        answer
    }

    fn show(&self, receipt: &Document<Receipt>) {
        match (self.connection.json, receipt.status) {
            (true, _) => {}
            (false, Status::Completed) => {
                output::line(format!("safe: {}", receipt.device_id.path()));
            }
            (false, _) => {
                receipt::show(receipt, None, false);
            }
        }
    }
}

async fn find_session(client: &Client, device: &DeviceId) -> Option<SessionId> {
    let find = FindSession {
        device_id: Some(device.clone()),
        capability_id: None,
    };
    client.send(find).await.ok()?.session_id
}
