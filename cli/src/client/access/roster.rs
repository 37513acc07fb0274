//! `labfabric member` and `labfabric bench`.

use fabric_facade::limits::MAX_DEADLINE_MS;
use fabric_facade::methods::{RecoverBench, RecoveredBench, RemoveMember, RetireBench, Retirement};
use fabric_facade::{IntoRequest, parse_param};
use fabric_proto::Role;
use fabric_schemas::Name;
use serde_json::json;

use super::{Context, Outcome, output, word};
use crate::join_token::{self, DEFAULT_TTL_S};

#[derive(clap::Args)]
pub struct RemovalOptions {
    name: Name,
    /// Why, for the record
    #[arg(long)]
    reason: String,
}

#[derive(clap::Subcommand)]
pub enum Member {
    /// Remove it, running or dead. A running one exits once it no longer votes
    Remove(RemovalOptions),
}

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Stop its devices, collect its receipts and revoke its certificate. Its history stays
    Retire(RemovalOptions),
    /// Retire it, and print the join token with which its successor takes over the device ids
    Replace(RemovalOptions),
    /// Have it go on after damage to its files, with what it saved and what the record holds
    Recover(Recover),
}

#[derive(clap::Args)]
pub struct Recover {
    name: Name,
    /// Why it may go on, for the record
    #[arg(long)]
    reason: String,
    /// With no cluster: go on with what the bench saved. It may have forgotten lockouts and use of budgets
    #[arg(long)]
    without_record: bool,
}

impl Member {
    pub async fn run(&self, context: &Context) -> Outcome {
        let Self::Remove(leaver) = self;
        let remove = RemoveMember {
            name: leaver.name.clone(),
            reason: parse_param("reason", &leaver.reason)?,
        };
        context.show(&context.ask(remove).await?, |removed| {
            output::line(format!("removed: {}", leaver.name));
            output::facts([("voters", word(&removed.voters))]);
        })
    }
}

impl Bench {
    pub async fn run(&self, context: &Context) -> Outcome {
        let leaver = match self {
            Self::Retire(leaver) | Self::Replace(leaver) => leaver,
            Self::Recover(recover) => return recover.run(context).await,
        };
        let name = &leaver.name;
        let retire = RetireBench {
            name: name.clone(),
            reason: parse_param("reason", &leaver.reason)?,
        };
        let mut retired = context.ask(retire).await?;
        if let Some(retirement) = &retired.retirement {
            warn_of_gaps(name, retirement);
        }
        if let Self::Retire(_) = self {
            return context.show(&retired, |_| output::line(format!("retired: {name}")));
        }
        let issued = join_token::issue(&context.client, Role::Bench, name, DEFAULT_TTL_S).await?;
        retired.json["join"] = json!(issued);
        context.show(&retired, |_| {
            output::line(&issued.token);
            output::note(format!(
                "Within an hour, start {name} with this token as --join-token-file. Its devices will be stopped until they are reset."
            ));
        })
    }
}

impl Recover {
    async fn run(&self, context: &Context) -> Outcome {
        let recover = RecoverBench {
            name: self.name.clone(),
            reason: parse_param("reason", &self.reason)?,
            without_record: self.without_record,
        };
        let recovered = context.ask(recover.deadline_ms(MAX_DEADLINE_MS)).await?;
        context.show(&recovered, |recovered| self.explain(recovered))
    }

    fn explain(&self, recovered: &RecoveredBench) {
        let (name, artifacts) = (&self.name, recovered.artifacts_set_aside);
        if artifacts > 0 {
            output::line(format!("damaged artifacts set aside: {artifacts}"));
        }
        if recovered.adopted > 0 {
            let count = recovered.adopted;
            output::line(format!("receipts of earlier chains put back: {count}"));
        }
        if !recovered.was_damaged {
            return output::line(format!("The journal of {name} is sound."));
        }
        output::line(format!("recovered: {name}"));
        if self.without_record {
            output::note(
                "warning: until it has read the facility's record, it may lack lockouts and use of budgets",
            );
        } else {
            output::facts([
                ("receipts restored", recovered.restored.to_string()),
                ("receipts lost", recovered.lost.to_string()),
                ("receipts moved", recovered.moved.to_string()),
            ]);
        }
        output::note(
            "Look at each instrument, settle what `labfabric commands list` shows, and release the stops with `labfabric reset`.",
        );
    }
}

fn warn_of_gaps(name: &Name, retirement: &Retirement) {
    if !retirement.stopped {
        output::note(format!(
            "warning: {name} did NOT confirm a stop, and no facility stop reaches it now; make its instruments safe"
        ));
    }
    if !retirement.collected {
        output::note(format!(
            "warning: {name} could not be asked for its last receipts; the record has those that members held, and gets the rest only if a successor starts in its data folder"
        ));
    }
}
