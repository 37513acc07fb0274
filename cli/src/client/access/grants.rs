//! `labfabric grants`.

use fabric_access::GrantEffect;
use fabric_facade::methods::{
    AddGrant, ExplainGrants, GrantExplanation, GrantList, ListGrants, RemoveGrant,
};
use fabric_facade::parse_param;
use fabric_schemas::manifest::Verb;

use super::{Context, Outcome, list, output, wire_word, word};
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

#[derive(clap::Args)]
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
    pub async fn run(&self, context: &Context) -> Outcome {
        match self {
            Self::Add(rule) => rule.add(context).await,
            Self::List => context.show(&context.ask(ListGrants {}).await?, show_grants),
            Self::Remove { id, reason } => {
                let remove = RemoveGrant {
                    id: id.clone(),
                    reason: parse_param("reason", reason)?,
                };
                let removed = context.ask(remove).await?;
                context.show_change(&removed, &removed.pending, |_| {
                    output::line(format!("removed: {id}"))
                })
            }
            Self::Explain {
                device,
                capability,
                principal,
            } => {
                let mut params = ExplainGrants {
                    device_id: context.device(device).await?,
                    capability_id: None,
                    principal: principal.clone(),
                };
                if let Some(name) = capability {
                    let manifest = directory::manifest(&context.client, &params.device_id).await?;
                    let binding = directory::binding(&manifest, name, None)?;
                    params.capability_id = Some(binding.capability_id.clone());
                }
                context.show(&context.ask(params).await?, explain)
            }
        }
    }
}

impl Rule {
    async fn add(&self, context: &Context) -> Outcome {
        let add = AddGrant {
            id: self.id.clone(),
            principal: self.principal.clone(),
            device: self.device.clone(),
            capability: self.capability.clone(),
            ops: self.ops.clone(),
            effect: self.effect,
            approvers: self.approvers,
            reason: parse_param("reason", &self.reason)?,
        };
        let added = context.ask(add).await?;
        context.show_change(&added, &added.pending, |added| {
            let devices = output::count(added.devices_matched, "device");
            output::line(format!("added: {}, which matches {devices}", self.id));
            for warning in &added.warnings {
                output::note(format!("warning: {warning}"));
            }
            if added.devices_matched == 0 {
                output::note(
                    "Check its patterns and --ops with `labfabric grants explain DEVICE`.",
                );
            }
        })
    }
}

fn show_grants(answer: &GrantList) {
    let header = [
        "ID",
        "PRINCIPAL",
        "DEVICE",
        "CAPABILITY",
        "OPS",
        "EFFECT",
        "APPROVERS",
    ];
    let rows = answer.grants.iter().map(|it| {
        [
            word(&it.id),
            word(&it.principal),
            word(&it.device),
            word(&it.capability),
            word(&it.ops),
            word(&it.effect),
            word(&it.approvers),
        ]
    });
    list("grants", header, rows);
}

fn explain(answer: &GrantExplanation) {
    let may = |has_right| if has_right { "may" } else { "may not" };
    output::line(format!(
        "{} {} read {}, and {} lease it.",
        answer.principal,
        may(answer.may_read),
        answer.device_id.path(),
        may(answer.may_lease)
    ));
    let rows = answer.capabilities.iter().map(|it| {
        [
            word(&it.capability_id),
            word(&it.op),
            word(&it.decision),
            word(&it.because),
        ]
    });
    output::table(["CAPABILITY", "OP", "DECISION", "BECAUSE"], rows);
}
