//! `labfabric join-token`: invites one bench or control member.

use std::process::ExitCode;

use fabric_proto::Role;
use fabric_schemas::Name;
pub use fabric_up::join_token::{DEFAULT_TTL_S, issue};
use serde_json::json;

use crate::client::{Connection, Failure};
use crate::shell;

#[derive(clap::Args)]
pub struct Options {
    /// What joins: `bench` or `control`
    role: Role,
    /// The name that it will have
    name: Name,
    /// How long the token can be used, in seconds
    #[arg(long, default_value_t = DEFAULT_TTL_S)]
    ttl_s: u64,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(options: Options) -> ExitCode {
    match print_token(&options).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(options.connection.json),
    }
}

/// Only the token goes to stdout, so that it can be redirected into a file.
async fn print_token(options: &Options) -> Result<(), Failure> {
    let Options {
        role,
        name,
        ttl_s,
        connection,
    } = options;
    let issued = issue(&connection.client()?, *role, name, *ttl_s).await?;
    if connection.json {
        shell::say(json!(issued));
    } else {
        shell::say(&issued.token);
        let until = issued.expires_at;
        shell::remark(format_args!(
            "This token lets {name} join once, until {until}. Until then, keep it secret."
        ));
    }
    Ok(())
}
