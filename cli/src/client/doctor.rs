//! `labfabric doctor`. It changes nothing, and takes nothing from a process that is running.

mod certificates;
mod clocks;
mod disks;
mod finding;
mod outputs;
mod ports;
mod process;
mod quorum;
mod reach;
mod serial;

use std::path::PathBuf;

use fabric_schemas::Timestamp;
use serde_json::json;

use self::finding::{Check, Finding, Level};
use self::process::Process;
use self::quorum::Visit;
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
        let mut findings = match self.config.as_deref().map(Process::load) {
            None => self.examine_facility().await?,
            Some(Ok(process)) => self.examine(&process).await?,
            Some(Err(mistake)) => {
                vec![Check::Config.problem(mistake, "Correct the file, and run doctor again.")]
            }
        };
        findings.sort_by_key(|finding| finding.check);
        let worst = findings.iter().map(|finding| finding.level).max();
        let worst = worst
            .filter(|it| *it > Level::Unchecked)
            .unwrap_or(Level::Ok);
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

    async fn examine_facility(&self) -> Result<Vec<Finding>, Failure> {
        let visit = Visit::to(&self.connection, &self.connection.addresses(), None).await?;
        Ok([vec![clocks::check(None, visit.time)], visit.findings].concat())
    }

    async fn examine(&self, process: &Process) -> Result<Vec<Finding>, Failure> {
        let (is_running, mut findings) = ports::check(process).await;
        let visit = match self.connection.is_named() {
            true => {
                Visit::to(
                    &self.connection,
                    &self.connection.addresses(),
                    Some(process),
                )
                .await?
            }
            false => Visit::to_own(&self.connection, process, is_running).await?,
        };
        let now = visit.time.map_or_else(Timestamp::now, |time| time.facility);
        findings.push(process.check_config());
        findings.extend(certificates::check(process, now));
        findings.push(clocks::check(process.identity(), visit.time));
        findings.extend(disks::check(process.data_dir()));
        findings.extend(reach::check(process, is_running, &visit.online).await);
        findings.extend(process.bench().into_iter().flat_map(serial::check));
        findings.extend(visit.findings);
        Ok(findings)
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
