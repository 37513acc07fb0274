//! `labfabric commands`: what became of a command, and settling those whose outcome is unknown.

use fabric_facade::decode;
use fabric_schemas::CommandId;
use fabric_schemas::receipt::Receipt;
use serde_json::{Value, json};

use super::directory::{self, Directory};
use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{Connection, DEADLINE_MS, receipt};

const RECONCILE: &str = "x-fabric.commands.reconcile";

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
        match self {
            Self::List(connection) => list(connection).await,
            Self::Get(which) => which.ask("x-fabric.commands.get", json!({})).await,
            Self::Reconcile(which) => {
                let params = json!({ "deadline_ms": DEADLINE_MS });
                which.ask(RECONCILE, params).await
            }
            Self::Resolve {
                verdict,
                reason,
                which,
            } => {
                let params = json!({"applied": verdict.applied, "reason": reason});
                which.ask("x-fabric.commands.resolve", params).await
            }
        }
    }
}

impl Which {
    async fn ask(&self, method: &str, mut params: Value) -> Outcome {
        let client = self.connection.client()?;
        let device = Directory::fetch(&client).await?.find(&self.device)?;
        let manifest = directory::manifest(&client, &device).await?;
        params["device_id"] = json!(device);
        params["command_id"] = json!(self.command_id);
        let answer = client.call(method, params).await?;
        let show = match method {
            RECONCILE => receipt::show_reconciled,
            _ => receipt::show,
        };
        show(&answer, Some(&manifest), self.connection.json)
    }
}

async fn list(connection: &Connection) -> Outcome {
    let client = connection.client()?;
    let answer = client.call("x-fabric.commands.list", json!({})).await?;
    let unreachable = word(&answer["x-fabric"]["unreachable"]);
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
    let receipts: Vec<Receipt> = decode(&answer["commands"])?;
    let rows = receipts.iter().map(|receipt| {
        [
            receipt.device_id.path().to_owned(),
            receipt.command_id.to_string(),
            directory::short_name(&receipt.capability_id).to_owned(),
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
