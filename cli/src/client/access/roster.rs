//! `labfabric member` and `labfabric bench`.

use fabric_facade::methods::{RemoveMember, RetireBench, Retirement};
use fabric_facade::parse_param;
use fabric_proto::Role;
use fabric_schemas::Name;
use serde_json::json;

use super::{Desk, Outcome, output, word};
use crate::join_token::{self, DEFAULT_TTL_S};

#[derive(clap::Args)]
pub struct Leaver {
    name: Name,
    /// Why, for the record
    #[arg(long)]
    reason: String,
}

#[derive(clap::Subcommand)]
pub enum Member {
    /// Remove it, running or dead. A running one exits once it no longer votes
    Remove(Leaver),
}

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Stop its devices, collect its receipts and revoke its certificate. Its history stays
    Retire(Leaver),
    /// Retire it, and print the join token with which its successor takes over the device ids
    Replace(Leaver),
}

impl Member {
    pub async fn run(&self, desk: &Desk) -> Outcome {
        let Self::Remove(leaver) = self;
        let remove = RemoveMember {
            name: leaver.name.clone(),
            reason: parse_param("reason", &leaver.reason)?,
        };
        desk.show(&desk.ask(remove).await?, |removed| {
            output::line(format!("removed: {}", leaver.name));
            output::facts([("voters", word(&removed.voters))]);
        })
    }
}

impl Bench {
    pub async fn run(&self, desk: &Desk) -> Outcome {
        let (Self::Retire(leaver) | Self::Replace(leaver)) = self;
        let name = &leaver.name;
        let retire = RetireBench {
            name: name.clone(),
            reason: parse_param("reason", &leaver.reason)?,
        };
        let mut retired = desk.ask(retire).await?;
        if let Some(retirement) = &retired.retirement {
            warn_of_gaps(name, retirement);
        }
        if let Self::Retire(_) = self {
            return desk.show(&retired, |_| output::line(format!("retired: {name}")));
        }
        let issued = join_token::issue(&desk.client, Role::Bench, name, DEFAULT_TTL_S).await?;
        retired.json["join"] = json!(issued);
        desk.show(&retired, |_| {
            output::line(&issued.token);
            output::note(format!(
                "Within an hour, start {name} with this token as --join-token-file. Its devices will be stopped until they are reset."
            ));
        })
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
            "warning: {name} may have given receipts that the facility's record lacks"
        ));
    }
}
