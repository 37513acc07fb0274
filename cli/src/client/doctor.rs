//! `labfabric doctor`.

use std::path::PathBuf;

use fabric_doctor::{Connector, Finding, Level};
use fabric_facade::client::Client;
use serde_json::json;

use super::failure::{Exit, Outcome};
use super::output::{self, count, word};
use super::{Connection, Failure};

#[derive(clap::Args)]
pub struct Doctor {
    /// A member's or a bench's configuration. Run it on that machine, as the process's user
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Doctor {
    pub async fn run(&self) -> Outcome {
        if let Some(path) = self.config.as_ref().filter(|path| !path.is_file()) {
            let message = format!("{} is not a file", path.display());
            return Err(Failure::usage(message, "Name control.toml or bench.toml."));
        }
        let findings = fabric_doctor::examine(self.config.as_deref(), &self.connection).await?;
        let worst = Level::overall(&findings);
        if self.connection.json {
            output::json(&json!({"level": worst, "findings": findings}));
        } else {
            show(&findings);
        }
        Ok(match worst {
            Level::Problem => Exit::Refused,
            Level::Warning => Exit::Warned,
            Level::Ok | Level::Unchecked => Exit::Success,
        })
    }
}

impl Connector for Connection {
    type Error = Failure;

    fn urls(&self) -> Vec<String> {
        self.addresses()
    }

    fn has_named_urls(&self) -> bool {
        self.is_named()
    }

    fn client_at(&self, url: &str) -> Result<Client, Failure> {
        self.client_of(&[url.to_owned()])
    }
}

fn show(findings: &[Finding]) {
    for finding in findings {
        let level = match finding.level {
            Level::Warning | Level::Problem => word(&finding.level).to_uppercase(),
            Level::Ok | Level::Unchecked => word(&finding.level),
        };
        let check = word(&finding.check);
        output::line(format!("{level:11}{check:14}{}", finding.message));
        if let Some(remedy) = &finding.remedy {
            output::line(format!("{:25}{remedy}", ""));
        }
    }
    let tally = |level| findings.iter().filter(|it| it.level == level).count();
    let problems = count(tally(Level::Problem), "problem");
    let warnings = count(tally(Level::Warning), "warning");
    output::line("");
    output::line(format!("{problems}, {warnings}."));
}
