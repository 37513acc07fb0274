//! `labfabric reset`: a person releases latched stops (CORE-083).

use std::collections::BTreeSet;
use std::io::{self, BufRead, IsTerminal, Read};

use fabric_facade::client::Client;
use fabric_facade::methods::{ResetAdditions, ResetStop};
use fabric_facade::{Document, IntoRequest};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{Code, CommandId, Labels, MhsError};
use futures::{StreamExt, stream};
use serde_json::json;

use super::directory::{Directory, Named};
use super::failure::{Exit, Outcome};
use super::labels::Labelled;
use super::session::Session;
use super::status::{self, Survey};
use super::{CONCURRENCY, Connection, Failure, output, receipt};

#[derive(clap::Args)]
pub struct Reset {
    #[command(flatten)]
    devices: Named,
    #[command(flatten)]
    labelled: Labelled,
    #[command(flatten)]
    pub connection: Connection,
}

impl Reset {
    pub async fn run(&self) -> Outcome {
        if !io::stdin().is_terminal() {
            let message = "releasing a stop is a person's decision, and stdin is not a terminal";
            let remedy = "Run it at a terminal, with an operator's token. Nothing was sent.";
            return Err(MhsError::new(Code::Forbidden, message)
                .remedy(remedy)
                .into());
        }
        let labels = self.labelled.checked()?;
        let client = self.connection.client()?;
        let names = self.devices.names();
        let devices = Directory::fetch(&client).await?.select(&names)?;
        let Survey { read, unread } = Survey::of(&client, devices).await;
        let mut latched: Vec<SafetyStatus> = read.into_iter().map(|it| it.typed).collect();
        latched.retain(|status| status.estop.engaged);
        if latched.is_empty() && unread.is_empty() {
            let error = MhsError::new(Code::ResetRefused, "no stop is latched there");
            return Err(error.reason("not_latched").remedy("").into());
        }
        if !latched.is_empty() {
            confirm(&latched)?;
        }

        let (mut receipts, mut errors, mut exits) = (Vec::new(), unread, Vec::new());
        let resets = stream::iter(&latched).map(|shown| reset(&client, shown, &labels));
        let answers: Vec<_> = resets.buffered(CONCURRENCY).collect().await;
        for (shown, answer) in latched.iter().zip(answers) {
            match answer {
                Ok(answer) => {
                    exits.push(self.show(&answer));
                    receipts.push(answer);
                }
                Err(error) => errors.push((shown.device_id.path().to_owned(), error.into())),
            }
        }
        match self.connection.json {
            true => {
                output::json(&json!({"receipts": receipts, "errors": status::errors_json(&errors)}))
            }
            false => status::explain(&errors),
        }
        exits.extend(errors.iter().map(|(_, failure)| failure.exit));
        Ok(Exit::of_all(exits))
    }

    fn show(&self, receipt: &Document<Receipt>) -> Exit {
        if self.connection.json {
            return Exit::of_receipt(receipt.status, receipt.error.as_ref());
        }
        if receipt.status != Status::Completed {
            return receipt::show(receipt, None, false);
        }
        let next = match receipt
            .output
            .as_ref()
            .and_then(|it| it["reenable"].as_str())
        {
            Some(capability) => format!("; {capability} enables it again"),
            None => String::new(),
        };
        output::line(format!("released: {}{next}", receipt.device_id.path()));
        Exit::Success
    }
}

fn confirm(latched: &[SafetyStatus]) -> Result<(), Failure> {
    (status::table(latched, &BTreeSet::new()).into_iter()).for_each(output::note);
    let devices = output::count(latched.len(), "device");
    output::note(format!(
        "Type `reset` to release {devices}. Nothing resumes by itself."
    ));
    let mut answer = String::new();
    let read = io::stdin().lock().take(80).read_line(&mut answer);
    if read.is_ok() && answer.trim() == "reset" {
        return Ok(());
    }
    let error = MhsError::new(Code::Forbidden, "the reset was not confirmed");
    Err(error.remedy("Every stop is still latched.").into())
}

async fn reset(
    client: &Client,
    shown: &SafetyStatus,
    labels: &Labels,
) -> Result<Document<Receipt>, MhsError> {
    let device = &shown.device_id;
    let session = Session::enter(client, None, std::slice::from_ref(device), labels, None).await?;
    // The prompt may have stood for long, and what was confirmed is the stops that it showed.
    let epoch = Some(shown.estop.epoch);
    let reset = ResetStop {
        device_id: Some(device.clone()),
        command_id: Some(CommandId::generate()),
        additions: Some(ResetAdditions { epoch }),
    };
    let answer = client.send(reset.in_session(&session.id).verbatim()).await;
    session.leave().await;
    answer
}
