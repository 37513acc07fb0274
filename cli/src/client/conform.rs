//! `labfabric conform`.

mod trial;

use std::fs::File;
use std::path::{Path, PathBuf};

use fabric_conformance::{Adapter, Fixture, Options};
use fabric_conformance_report::{DISCLAIMER, Level, Report, Test, Verdict};
use fabric_facade::client::Client;
use fabric_facade::methods::RecordConformance;
use fabric_schemas::{Code, MhsError};
use fabric_source::Source;
use serde_json::Value;

use super::access::wire_word;
use super::failure::{Exit, Outcome};
use super::staged::Staged;
use super::{Connection, Failure, output};

#[derive(clap::Args)]
#[command(
    after_help = "Examples: labfabric conform -e http://127.0.0.1:7400\n          labfabric conform psu"
)]
pub struct Conform {
    #[command(flatten)]
    trial: trial::Trial,
    /// The level to try for [default: CL4 for an endpoint, CL3 for a profile]
    #[arg(long, value_parser = level)]
    level: Option<Level>,
    /// Send no command and no stop. That is CL1 at most
    #[arg(long, conflicts_with_all = ["level", "allow_actuation"])]
    read_only: bool,
    /// Let the tests move, stop and reset hardware, and send it commands that it must refuse
    #[arg(long)]
    allow_actuation: bool,
    /// Somebody is at the bench, and will work an interlock or approve a permit when asked
    #[arg(long)]
    attended: bool,
    /// Another operator's token, which approves the tests' permits on simulated devices
    #[arg(long, value_name = "FILE", conflicts_with = "profile")]
    approver_token_file: Option<PathBuf>,
    /// Test only this device. Repeatable
    #[arg(long = "device", value_name = "DEVICE", conflicts_with = "profile")]
    devices: Vec<String>,
    /// A JSON file with inputs to use in place of those that the suite makes up
    #[arg(long, value_name = "FILE")]
    fixtures: Option<PathBuf>,
    /// The report's file, or a folder for it, in which its digest names it
    #[arg(long, value_name = "PATH", default_value = ".")]
    out: PathBuf,
    /// Do not have the endpoint serve the report
    #[arg(long)]
    no_record: bool,
    #[command(flatten)]
    pub connection: Connection,
}

fn level(text: &str) -> Result<Level, &'static str> {
    let level = wire_word(&text.to_uppercase()).ok();
    (level.filter(|level| *level <= Level::CL4)).ok_or("the levels are CL0 to CL4")
}

impl Conform {
    pub async fn run(&self) -> Outcome {
        // A run is too long to end in finding that its report has nowhere to go.
        Staged::create(&self.destination("draft"))?;
        let approver = self.approver_token_file.as_ref();
        let approver = approver
            .map(|file| self.connection.client_as(file))
            .transpose()?;
        let document = match self.trial.is_asked() {
            true => self.trial.run(self).await?,
            false => {
                self.test(self.connection.client()?, approver.as_ref(), None)
                    .await?
            }
        };
        let report = Report::check(&document).map_err(|why| MhsError::new(Code::Internal, why))?;
        let path = self.destination(&report.report_digest.hex());
        let mut staged = Staged::create(&path)?;
        staged.write(format!("{document:#}\n").as_bytes())?;
        staged.commit()?;
        match self.connection.json {
            true => output::json(&document),
            false => summarise(&report, &path),
        }
        if !(self.no_record || self.trial.is_asked() || self.read_only) && self.devices.is_empty() {
            record(
                &approver.map_or_else(|| self.connection.client(), Ok)?,
                document,
            )
            .await;
        }
        Ok(match report.level() == Some(report.level_claimed) {
            true => Exit::Success,
            false => Exit::Refused,
        })
    }

    fn destination(&self, name: &str) -> PathBuf {
        match self.out.is_dir() {
            true => self.out.join(format!("report-{name}.json")),
            false => self.out.clone(),
        }
    }

    async fn test(
        &self,
        client: Client,
        approver: Option<&Client>,
        adapter: Option<Adapter<'_>>,
    ) -> Result<Value, Failure> {
        let read = |file: &PathBuf| Source::read(file, File::open(file))?.parse_json();
        let fixtures: Vec<Fixture> = self
            .fixtures
            .as_ref()
            .map(read)
            .transpose()?
            .unwrap_or_default();
        let (devices, usual) = match adapter {
            Some(_) => (&[trial::DEVICE.to_owned()][..], Level::CL3),
            None => (&self.devices[..], Level::CL4),
        };
        let (ask, is_quiet) = (|request: &str| output::note(request), self.connection.json);
        let options = Options {
            level: if self.read_only {
                Level::CL1
            } else {
                self.level.unwrap_or(usual)
            },
            devices,
            allow_actuation: self.allow_actuation,
            fixtures: &fixtures,
            adapter,
            approver,
            attendant: self.attended.then_some(&ask),
            cancel: crate::on_signal()
                .map_err(|error| MhsError::new(Code::Internal, error.to_string()))?,
        };
        let report = fabric_conformance::run(client, options, |test| {
            if !is_quiet {
                show(test);
            }
        });
        (report.await?)
            .ok_or_else(|| Failure::interrupted("the run was cut short", "No report was written."))
    }
}

fn show(test: &Test) {
    let verdict = match test.status {
        _ if !test.applies() => "n/a".to_owned(),
        Verdict::Pass => "pass".to_owned(),
        other => other.to_string().to_uppercase(),
    };
    let level = test.level.unwrap_or(Level::CL0);
    output::line(format!(
        "{verdict:4}  {level} {:10}  {}",
        test.id, test.name
    ));
    if test.status != Verdict::Pass {
        output::line(format!("{:22}{}", "", test.detail));
    }
}

fn summarise(report: &Report, path: &Path) {
    let blocking = Vec::from_iter(
        report
            .tests
            .iter()
            .filter(|it| it.blocks())
            .map(|it| it.id.as_str()),
    );
    let passed = report
        .tests
        .iter()
        .filter(|it| it.status == Verdict::Pass)
        .count();
    output::line("");
    output::line(report.badge());
    let applied = report.tests.iter().filter(|it| it.applies()).count();
    output::line(format!(
        "{passed} of the {applied} tests that apply passed."
    ));
    if !blocking.is_empty() {
        output::line(format!(
            "{} was not reached, because of {}.",
            report.level_claimed,
            blocking.join(", ")
        ));
    }
    output::line(format!(
        "The report is {}. It is self-issued.",
        path.display()
    ));
    output::line(DISCLAIMER);
}

/// Only a Labfabric facility keeps a report this way, and only an operator's.
async fn record(client: &Client, report: Value) {
    let report = report.into();
    match client.send(RecordConformance { report }).await {
        Ok(_) => output::note("The endpoint now serves it as mhs.conformance.report."),
        Err(error) if error.code == Code::MethodNotFound => {}
        Err(error) => output::note(format!("The endpoint does not serve it: {}", error.message)),
    }
}
