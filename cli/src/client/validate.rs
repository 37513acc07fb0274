//! `labfabric validate`. Each kind of file goes through the loader that will use it.

use std::fs::File;
use std::path::{Path, PathBuf};

use fabric_config::settings;
use fabric_config::settings::Settings;
use fabric_config::topology;
use fabric_config::topology::Topology;
use fabric_config::{BenchConfig, ControlConfig};
use fabric_conformance_report::Report;
use fabric_drivers::Profile;
use fabric_envelope::site_limits::SiteLimits;
use fabric_envelope::{contract, foreign};
use fabric_node::NodeError;
use fabric_plan as plan;
use fabric_schemas::{json, published};
use fabric_source::{Mistake, Source};
use serde::Serialize;
use serde_json::json;

use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{Failure, discover, extensions};
use crate::shell;

#[derive(clap::Args)]
pub struct Validate {
    /// TOML or JSON files
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// What the files are [default: told from their keys]
    #[arg(long = "as", alias = "schema", value_name = "KIND")]
    kind: Option<Kind>,
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    BenchConfig,
    ControlConfig,
    Profile,
    SiteLimits,
    Topology,
    Plan,
    Settings,
    Endpoints,
    Extension,
    ConformanceReport,
    RegistryRecord,
    Permit,
    Receipt,
    Device,
    Reference,
    Capability,
    Snapshot,
    EvidenceBundle,
    EndpointDescriptor,
    Event,
    Error,
}

const PLAN_MARKS: &[&str] = &["step", "steps", "routine", "on_failure"];
/// Keys that give a kind away. The first row that has one of a file's keys decides.
const TOML_MARKS: &[(&[&str], Kind)] = &[
    (&["api", "link", "sign_in"], Kind::ControlConfig),
    (&["data_dir", "device", "site_limits"], Kind::BenchConfig),
    (&["devices"], Kind::SiteLimits),
    (PLAN_MARKS, Kind::Plan),
    (&["shared", "affects"], Kind::Topology),
    (
        &[
            "durability",
            "retention_days",
            "time_stamps",
            "fresh_sign_in",
            "operator_accounts",
        ],
        Kind::Settings,
    ),
];
const JSON_MARKS: &[(&[&str], Kind)] = &[
    (&["receipt_id"], Kind::Receipt),
    (&["approved_by", "critical"], Kind::Extension),
    (&["record_type"], Kind::RegistryRecord),
    (&["report_digest"], Kind::ConformanceReport),
    (&["permit_id"], Kind::Permit),
    (&["bundle_version"], Kind::EvidenceBundle),
    (&["measures"], Kind::Reference),
    (&["snapshot_digest"], Kind::Snapshot),
    (&["resources"], Kind::Device),
    (&["transports"], Kind::EndpointDescriptor),
    (&["input_schema"], Kind::Capability),
    (&["subscription_id"], Kind::Event),
    (&["mhs_code"], Kind::Error),
    (PLAN_MARKS, Kind::Plan),
    (&["endpoints"], Kind::Endpoints),
    (&["devices"], Kind::SiteLimits),
];

#[derive(Serialize)]
struct Verdict {
    file: String,
    kind: Option<Kind>,
    valid: bool,
    error: Option<String>,
}

impl Validate {
    pub fn run(&self) -> Outcome {
        if let Some(path) = self.files.iter().find(|path| !path.is_file()) {
            let message = format!("{} is not a file", path.display());
            return Err(Failure::usage(
                message,
                "Name each TOML or JSON file to check.",
            ));
        }
        let verdicts: Vec<_> = self.files.iter().map(|path| self.judge(path)).collect();
        if self.json {
            output::json(&json!({ "files": verdicts }));
        } else {
            for Verdict {
                file, kind, error, ..
            } in &verdicts
            {
                match (error, kind) {
                    (None, Some(Kind::EvidenceBundle)) => output::line(format!(
                        "{file}: has the form of evidence; only `evidence verify` checks its content"
                    )),
                    (None, Some(Kind::SiteLimits)) => output::line(format!(
                        "{file}: has the form of site limits; validate the bench's file to check \
                         them against its devices"
                    )),
                    (None, _) => output::line(format!("{file}: a valid {}", word(kind))),
                    (Some(error), None) => shell::say(error),
                    (Some(error), _) => shell::say(format!("{error} [read as {}]", word(kind))),
                }
            }
        }
        let is_valid = verdicts.iter().all(|verdict| verdict.valid);
        Ok(if is_valid {
            Exit::Success
        } else {
            Exit::Refused
        })
    }

    fn judge(&self, path: &Path) -> Verdict {
        let mut kind = self.kind;
        let checked = Source::read(path, File::open(path)).and_then(|source| {
            let found = kind.map_or_else(|| recognise(&source), Ok)?;
            check(*kind.insert(found), path, &source)
        });
        Verdict {
            file: path.display().to_string(),
            kind,
            valid: checked.is_ok(),
            error: checked.err().map(|mistake| mistake.to_string()),
        }
    }
}

fn is_json(source: &Source) -> bool {
    source.name.to_lowercase().ends_with(".json") || source.text.trim_start().starts_with('{')
}

fn recognise(source: &Source) -> Result<Kind, Mistake> {
    let by_keys = |marks: &[(&[&str], Kind)], has: &dyn Fn(&str) -> bool| {
        let row = marks
            .iter()
            .find(|(keys, _)| keys.iter().any(|key| has(key)));
        row.map(|(_, kind)| *kind)
    };
    if !is_json(source) {
        let table: toml::Table = source.parse()?;
        if table.is_empty() {
            return Err(source.mistake("it holds no keys"));
        }
        return Ok(by_keys(TOML_MARKS, &|key| table.contains_key(key)).unwrap_or(Kind::Profile));
    }
    let document = document(source)?;
    by_keys(JSON_MARKS, &|key| document.get(key).is_some())
        .ok_or_else(|| source.mistake("its keys do not tell what it is; say so with --as KIND"))
}

fn document(source: &Source) -> Result<serde_json::Value, Mistake> {
    json::parse(source.text.as_bytes()).map_err(|error| source.mistake(error))
}

fn check(kind: Kind, path: &Path, source: &Source) -> Result<(), Mistake> {
    match kind {
        Kind::BenchConfig => {
            fabric_node::check(&BenchConfig::load(path)?).map_err(|error| match error {
                NodeError::Config(mistake) => mistake,
                other => source.mistake(other),
            })
        }
        Kind::ControlConfig => ControlConfig::load(path).map(drop),
        Kind::Profile => Profile::parse(source).map(drop),
        Kind::SiteLimits if is_json(source) => source.parse_json::<SiteLimits>().map(drop),
        Kind::SiteLimits => source
            .parse_versioned::<SiteLimits>(fabric_config::VERSION)
            .map(drop),
        Kind::Topology => source
            .parse_versioned::<Topology>(topology::VERSION)
            .map(drop),
        Kind::Settings => source
            .parse_versioned::<Settings>(settings::VERSION)
            .map(drop),
        Kind::Extension => extensions::read(path).map(drop),
        Kind::ConformanceReport => {
            (Report::check(&document(source)?).map(drop)).map_err(|why| source.mistake(why))
        }
        Kind::RegistryRecord => fabric_registry::Record::read(path).map(drop),
        Kind::Device => check_device(document(source)?).map_err(|why| source.mistake(why)),
        Kind::Plan => plan::read(source).map(drop),
        Kind::Endpoints => discover::read_file(path).map(drop),
        _ => {
            published::validate(&word(&kind), &document(source)?).map_err(|why| source.mistake(why))
        }
    }
}

fn check_device(document: serde_json::Value) -> Result<(), String> {
    published::validate("device", &document)?;
    let manifest = foreign::read_manifest(document)?;
    contract::check_bindings(manifest.description).map_err(|error| error.message.clone())
}
