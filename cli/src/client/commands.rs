//! `labfabric commands`: what became of a command, and settling those whose outcome is unknown.

use fabric_facade::methods::{GetCommand, ListCommands, ReconcileCommand, ResolveCommand};
use fabric_facade::{IntoRequest, decode_raw, parse_param};
use fabric_schemas::CommandId;
use fabric_schemas::receipt::Receipt;
use serde_json::Value;

use super::directory::{self, Directory};
use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{Connection, receipt};

#[derive(clap::Subcommand)]
pub enum Commands {
    /// List the commands whose outcome is unknown and not yet settled
    List(Connection),
    /// Show a command's current receipt
    Get(Which),
    /// Read the device, and settle the command if the reading shows what it did
    Reconcile(Which),
    /// State, as an operator, what the command did
    Resolve {
        #[command(flatten)]
        verdict: Verdict,
        /// How you know, for the record
        #[arg(long)]
        reason: String,
        #[command(flatten)]
        which: Which,
    },
}

#[derive(clap::Args)]
pub struct Which {
    /// The device that the command was sent to
    device: String,
    /// The id that its receipt or its error gave
    command_id: CommandId,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Verdict {
    /// The command took effect
    #[arg(long)]
    applied: bool,
    /// The command took no effect
    #[arg(long)]
    not_applied: bool,
}

impl Commands {
    pub fn connection(&self) -> &Connection {
        match self {
            Self::List(connection) => connection,
            Self::Get(which) | Self::Reconcile(which) | Self::Resolve { which, .. } => {
                &which.connection
            }
        }
    }

    pub async fn run(&self) -> Outcome {
        let which = match self {
            Self::List(connection) => return list(connection).await,
            Self::Get(which) | Self::Reconcile(which) | Self::Resolve { which, .. } => which,
        };
        let client = which.connection.client()?;
        let device_id = Directory::fetch(&client).await?.find(&which.device)?;
        let manifest = directory::manifest(&client, &device_id).await?;
        let command_id = which.command_id;
        let request = match self {
            Self::Reconcile(_) => ReconcileCommand {
                device_id,
                command_id,
            }
            .verbatim(),
            Self::Resolve {
                verdict, reason, ..
            } => ResolveCommand {
                device_id,
                command_id,
                applied: verdict.applied,
                reason: parse_param("reason", reason)?,
            }
            .verbatim(),
            _ => GetCommand {
                device_id,
                command_id,
            }
            .verbatim(),
        };
        let show = match self {
            Self::Reconcile(_) => receipt::show_reconciled,
            _ => receipt::show,
        };
        let answer = client.send(request).await?;
        Ok(show(&answer, Some(&manifest), which.connection.json))
    }
}

async fn list(connection: &Connection) -> Outcome {
    let client = connection.client()?;
    let answer = client.send(ListCommands::default().verbatim()).await?;
    let unreachable = word(&answer.coverage.unreachable);
    let mut exit = Exit::Success;
    if !unreachable.is_empty() {
        output::note(format!(
            "error: the list lacks {unreachable}, which could not be asked"
        ));
        exit = Exit::Refused;
    }
    if connection.json {
        output::json(&answer);
        return Ok(exit);
    }
    let receipts: Vec<Receipt> = answer
        .commands
        .iter()
        .map(decode_raw)
        .collect::<Result<_, _>>()?;
    let rows = receipts.iter().map(|receipt| {
        [
            receipt.device_id.path().to_owned(),
            receipt.command_id.to_string(),
            receipt.capability_id.short_name().to_owned(),
            receipt.accepted_at.to_string(),
            word(&receipt.principal.as_ref().map(|principal| &principal.id)),
            output::fields(&receipt.vendor.fabric.input, &Value::Null),
        ]
    });
    match receipts.len() {
        0 if exit == Exit::Success => output::line("No command is unsettled."),
        _ => output::table(["DEVICE", "COMMAND", "CALL", "SENT", "BY", "INPUT"], rows),
    }
    Ok(exit)
}
