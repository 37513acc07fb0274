//! One record. It stays the JSON that was signed.

use std::fs::File;
use std::path::Path;

use ed25519_dalek::SigningKey;
use fabric_conformance_report::Report;
use fabric_evidence::Signature;
use fabric_evidence::signer::Signer;
use fabric_schemas::{Digest, json, published};
use fabric_source::{Mistake, Source};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{list, text};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Record(pub(crate) Value);

impl Record {
    pub fn new(document: Value) -> Result<Self, String> {
        published::validate("registry-record", &document)?;
        let record = Self(document);
        let (it, id) = (&record.0, record.id());
        let is_named_right = match record.kind() {
            "package" => it["package_id"] == id,
            "claim" => {
                id == format!(
                    "{}@{}",
                    text(&it["subject"]["id"]),
                    text(&it["report_digest"])
                )
            }
            _ => true,
        };
        if !is_named_right {
            return Err("a package's `id` is its `package_id`, and a claim's is `<subject>@<report_digest>`".to_owned());
        }
        if matches!(text(&it["tier"]), "D" | "X") && !list(&it["capabilities_offered"]).is_empty() {
            return Err("a package of tier D or X offers no capability".to_owned());
        }
        Ok(record)
    }

    pub fn read(path: &Path) -> Result<Self, Mistake> {
        let source = Source::read(path, File::open(path))?;
        Self::new(source.parse_json()?).map_err(|why| source.mistake(why))
    }

    pub fn id(&self) -> &str {
        text(&self.0["id"])
    }

    pub fn kind(&self) -> &str {
        text(&self.0["record_type"])
    }

    /// Of all but its signatures.
    pub fn digest(&self) -> Digest {
        let mut body = self.0.clone();
        body.as_object_mut()
            .map(|members| members.remove("signatures"));
        Digest::of_json(&body)
    }

    /// Adds a detached signature, and drops those that no longer hold.
    pub fn sign(&mut self, key: &SigningKey) {
        if self.0["trust"] == "unsigned" {
            self.0["trust"] = "self_signed".into();
        }
        let (digest, signer) = (self.digest(), Signer(key.verifying_key()));
        let holds =
            |it: &&Value| signer_of(it, "jws", &digest).is_some_and(|other| other != signer);
        let mut signatures =
            Vec::from_iter(list(&self.0["signatures"]).iter().filter(holds).cloned());
        signatures.push(json!({"key_id": signer, "jws": Signature::sign(key, &digest).jws}));
        self.0["signatures"] = signatures.into();
    }

    /// One for each signature: its key, if it holds.
    pub(crate) fn signers(&self) -> Vec<Option<Signer>> {
        let digest = self.digest();
        list(&self.0["signatures"])
            .iter()
            .map(|it| signer_of(it, "jws", &digest))
            .collect()
    }

    /// The report that a claim rests on, or that another record pins.
    pub(crate) fn report_digest(&self) -> Option<Digest> {
        let places = [&self.0, &self.0["conformance"], &self.0["x-vendor"]];
        places
            .into_iter()
            .find_map(|it| Digest::deserialize(&it["report_digest"]).ok())
    }

    /// Whether `document` is the report that it names, and says what it says (REG-012).
    pub(crate) fn check_report(&self, document: &Value) -> Result<Report, String> {
        let (it, report) = (&self.0, Report::check(document)?);
        let pairs = match self.kind() {
            "claim" => vec![
                ("subject", &it["subject"]["id"], &document["subject"]["id"]),
                (
                    "kind of subject",
                    &it["subject"]["kind"],
                    &document["subject"]["kind"],
                ),
                ("profile", &it["subject"]["profile"], &document["profile"]),
                ("level", &it["level"], &document["level_achieved"]),
                ("issuer", &it["issuer"]["kind"], &document["issuer"]["kind"]),
                ("date", &it["issued_at"], &document["environment"]["date"]),
            ],
            "package" => vec![(
                "level",
                &it["conformance"]["level"],
                &document["level_achieved"],
            )],
            _ => vec![(
                "manifest",
                &it["manifest_digest"],
                &document["subject"]["manifest_digest"],
            )],
        };
        if self.report_digest() != Some(report.report_digest) {
            return Err("the file is another report".to_owned());
        }
        if let Some((what, ours, theirs)) =
            pairs.into_iter().find(|(_, ours, theirs)| ours != theirs)
        {
            let [ours, theirs] = [ours, theirs].map(|it| json::abridge(&it.to_string(), 100));
            return Err(format!(
                "the record states the {what} {ours}, and the report {theirs}"
            ));
        }
        match report.level() {
            Some(_) => Ok(report),
            None => Err("it reaches no level".to_owned()),
        }
    }
}

/// The key that `holder` names as `key_id`, if its detached JWS `member` is over `digest`.
pub(crate) fn signer_of(holder: &Value, member: &str, digest: &Digest) -> Option<Signer> {
    let signer: Signer = text(&holder["key_id"]).parse().ok()?;
    Signature::is_by(text(&holder[member]), &signer.0, digest).then_some(signer)
}

pub(crate) fn report_path(digest: Digest) -> String {
    format!("reports/report-{}.json", digest.hex())
}
