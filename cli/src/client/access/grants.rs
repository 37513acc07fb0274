//! `labfabric grants`.

use fabric_access::GrantEffect;
use fabric_schemas::manifest::Verb;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Desk, Outcome, items, output, wire_word, word};
use crate::client::directory;

#[derive(clap::Subcommand)]
pub enum Grants {
    /// Add a rule. What no rule allows is denied, and a deny wins
    #[command(
        after_help = "Example: labfabric grants add pumps --principal 'agent:*' --device '*/pump' --ops read,invoke"
    )]
    Add(Rule),
    /// List the rules: all of them for an operator, else your own
    List,
    /// Remove a rule. Open sessions lose it at once
    Remove {
        id: String,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
    /// Say which rule decides each call on a device
    Explain {
        device: String,
        /// Its id or its last word [default: all of the device's]
        capability: Option<String>,
        /// Whose calls, if you are an operator [default: your own]
        #[arg(long)]
        principal: Option<String>,
    },
}

#[derive(clap::Args, Serialize)]
pub struct Rule {
    /// A name for the rule
    id: String,
    /// Whom it is for; in this and the next two, * stands for any text
    #[arg(long, value_name = "PATTERN")]
    principal: String,
    /// Matched against bench/device
    #[arg(long, value_name = "PATTERN")]
    device: String,
    /// Matched against a capability's id
    #[arg(long, value_name = "PATTERN", default_value = "*")]
    capability: String,
    /// Some of read, write and invoke, with commas between
    #[arg(long, required = true, value_delimiter = ',', value_parser = wire_word::<Verb>)]
    ops: Vec<Verb>,
    /// allow, deny or require_approval
    #[arg(long, default_value = "allow", value_parser = wire_word::<GrantEffect>)]
    effect: GrantEffect,
    /// With require_approval, 2 for dual control
    #[arg(long, value_name = "N")]
    approvers: Option<u8>,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
}

impl Grants {
    pub async fn run(&self, desk: &Desk) -> Outcome {
        match self {
            Self::Add(rule) => desk.show(&desk.ask("grants.add", rule).await?, |added| {
                let matched = added["devices_matched"].as_u64().unwrap_or_default();
                output::line(format!("added: {}, which matches {}", rule.id, output::count(matched, "device")));
                if matched == 0 {
                    output::note("warning: check its patterns and --ops with `labfabric grants explain DEVICE`");
                }
            }),
            Self::List => {
                let header = ["ID", "PRINCIPAL", "DEVICE", "CAPABILITY", "OPS", "EFFECT", "APPROVERS"];
                let row = |grant: &Value| header.map(|column| word(&grant[column.to_lowercase()]));
                desk.show_list(&desk.ask("grants.list", json!({})).await?, "grants", header, row)
            }
            Self::Remove { id, reason } => {
                let removed = desk.ask("grants.remove", json!({"id": id, "reason": reason})).await?;
                desk.show(&removed, |_| output::line(format!("removed: {id}")))
            }
            Self::Explain { device, capability, principal } => {
                let device = desk.device(device).await?;
                let mut params = json!({"device_id": device, "principal": principal});
                if let Some(name) = capability {
                    let manifest = directory::manifest(&desk.client, &device).await?;
                    params["capability_id"] = json!(directory::binding(&manifest, name, None)?.capability_id);
                }
                desk.show(&desk.ask("grants.explain", params).await?, explain)
            }
        }
    }
}

fn explain(answer: &Value) {
    let may = |right: &str| {
        if answer[right] == true {
            "may"
        } else {
            "may not"
        }
    };
    output::line(format!(
        "{} {} read {}, and {} lease it.",
        word(&answer["principal"]),
        may("may_read"),
        super::paths(&answer["device_id"]),
        may("may_lease"),
    ));
    let row = |verdict: &Value| {
        ["capability_id", "op", "decision", "because"].map(|it| word(&verdict[it]))
    };
    let rows = items(&answer["capabilities"]).iter().map(row);
    output::table(["CAPABILITY", "OP", "DECISION", "BECAUSE"], rows);
}
