//! The records that follow from a conformance report, so that nobody types a level.

use std::fs::File;
use std::path::{Path, PathBuf};

use fabric_conformance_report::{DISCLAIMER, Level, Report};
use fabric_schemas::manifest::Description;
use fabric_schemas::{Digest, MHS_VERSION};
use fabric_source::{Mistake, Source};
use serde_json::{Value, json};

use crate::build::{Settings, publish};
use crate::record::report_path;
use crate::{Record, list};

/// The profile or adapter that a report is about.
pub struct Tested<'a> {
    pub digest: Digest,
    pub family: &'a str,
    pub description: Description,
    pub license: &'a str,
}

/// Files the report and its records, in place of any about the same subject. Gives their files.
pub fn add(
    folder: &Path,
    report_file: &Path,
    tested: Option<Tested>,
) -> Result<Vec<PathBuf>, Mistake> {
    let (registry_id, source) = (
        Settings::read(folder)?.id,
        Source::read(report_file, File::open(report_file))?,
    );
    let document: Value = source.parse_json()?;
    let report = Report::check(&document).map_err(|why| source.mistake(why))?;
    let mut drafts = vec![claim(&report, &document)];
    drafts.extend(tested.iter().flat_map(|tested| of_adapter(&report, tested)));

    let mut files = Vec::new();
    for mut draft in drafts {
        draft["registry_id"] = registry_id.as_str().into();
        (draft["updated_at"], draft["trust"]) =
            (document["environment"]["date"].clone(), "unsigned".into());
        let record = Record::new(draft).map_err(|why| source.mistake(why))?;
        if record.report_digest().is_some() {
            record
                .check_report(&document)
                .map_err(|why| source.mistake(why))?;
        }
        let name = format!(
            "records/{}-{}.json",
            record.kind(),
            slug(&report.subject.id)
        );
        files.push((folder.join(name), format!("{:#}\n", record.0)));
    }
    publish(
        &folder.join(report_path(report.report_digest)),
        &format!("{document:#}\n"),
    )?;
    files
        .into_iter()
        .map(|(path, content)| publish(&path, &content).map(|()| path))
        .collect()
}

fn claim(report: &Report, document: &Value) -> Value {
    let (subject, digest) = (&report.subject, report.report_digest);
    let disclaimer = [DISCLAIMER.into()];
    json!({
        "record_type": "claim", "id": format!("{}@{digest}", subject.id), "title": subject.id,
        "subject": {"kind": subject.kind, "id": subject.id, "profile": report.profile},
        "level": report.level_achieved, "suite_version": report.suite_version, "mhs_version": MHS_VERSION,
        "report_digest": digest, "report_url": report_path(digest),
        "issued_at": document["environment"]["date"], "issuer": {"kind": document["issuer"]["kind"]},
        "limitations": Vec::from_iter(list(&document["limitations"]).iter().chain(&disclaimer)),
    })
}

fn of_adapter(report: &Report, tested: &Tested) -> [Value; 2] {
    let (name, it) = (&report.subject.id, &tested.description);
    let vendor = it.vendor.as_ref().map_or("unknown", |vendor| &vendor.name);
    let model = it.model.as_ref().unwrap_or(name);
    let device_id = format!("mhsdevice:{}:{}", slug(vendor), slug(model));
    let capabilities =
        std::collections::BTreeSet::from_iter(it.capabilities.iter().map(|it| &it.capability_id));
    let device = json!({
        "record_type": "device", "id": device_id, "title": it.display_name,
        "vendor": {"name": vendor}, "model": model, "capabilities": capabilities,
        "safety": {"risk_class": it.safety.risk_class, "estop": it.safety.estop.kind},
        "x-vendor": {"tags": it.profile.tags, "note": "At run time, only the manifest that an endpoint serves counts."},
    });
    let moved_hardware = report.environment.notes.is_none() && report.level() >= Some(Level::CL2);
    let adapter = json!({
        "record_type": "adapter", "id": name, "title": it.display_name, "family": tested.family,
        "manifest_digest": tested.digest, "devices": [device_id], "license": tested.license,
        "states_supported": [it.mode, "simulated"],
        "evidence_state": if moved_hardware { "hardware_checked" } else { "contract_checked" },
        "x-vendor": {"report_digest": report.report_digest},
    });
    [device, adapter]
}

fn slug(name: &str) -> String {
    let words = name
        .split(|it: char| !it.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    Vec::from_iter(words).join("-").to_lowercase()
}
