//! A published index, as a reader checks it. Nothing is taken from its summaries.

use std::collections::BTreeSet;

use fabric_conformance_report::Report;
use fabric_evidence::signer::Signer;
use fabric_schemas::{Digest, json};
use fabric_source::Mistake;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::location::Location;
use crate::record::{report_path, signer_of};
use crate::trust::{Key, Keyring};
use crate::{Record, Trust, list, text};

pub const VERSION: &str = "1.0.0";
pub const MAX_RECORDS: usize = 100_000;
/// Four types of record, with 37 first characters each.
const MAX_SHARDS: usize = 4 * 37;

#[derive(Clone, Serialize, Deserialize)]
pub struct Shard {
    pub record_type: String,
    pub prefix: char,
    pub digest: Digest,
    pub count: usize,
    pub path: String,
}

pub fn prefix_of(id: &str) -> char {
    let first = id.chars().next().filter(char::is_ascii_alphanumeric);
    first.unwrap_or('_').to_ascii_lowercase()
}

pub struct Index {
    /// The registry's record of itself.
    pub own: Record,
    pub records: Vec<Record>,
    pub(crate) keyring: Keyring,
    pub(crate) location: Location,
}

/// A record's report, checked.
pub(crate) struct CheckedReport {
    pub report: Report,
    /// The owner of the recognised key that signed it.
    pub verified_by: Option<String>,
}

impl Index {
    /// Reads every shard, and checks it against the digests. With `signers`, one must have signed.
    pub async fn open(named: &str, signers: &[Signer]) -> Result<Self, Mistake> {
        let location = Location::new(named)?;
        let listing = location.read_json("index.json").await?;
        let wrong = |why: &str| location.mistake("index.json", why);
        if !text(&listing["registry_version"]).starts_with("1.") {
            return Err(wrong(
                "its `registry_version` is not 1.x, which is what this Labfabric reads",
            ));
        }
        let own = Record::new(location.read_json("registry.json").await?);
        let own = own.map_err(|why| location.mistake("registry.json", why))?;
        let shards =
            Vec::<Shard>::deserialize(&listing["shards"]).map_err(|why| wrong(&why.to_string()))?;
        let digest = json!(Digest::of_json(&listing["shards"]));
        if listing["index_digest"] != digest || own.0["index_digest"] != digest {
            return Err(wrong(
                "its shards are not those that `index_digest` names, here and in registry.json",
            ));
        }
        if shards.len() > MAX_SHARDS
            || shards
                .iter()
                .fold(0, |sum, it| it.count.saturating_add(sum))
                > MAX_RECORDS
        {
            return Err(wrong(&format!(
                "an index has at most {MAX_RECORDS} records in {MAX_SHARDS} shards"
            )));
        }
        let mut records = Vec::new();
        for shard in &shards {
            let read = read_shard(shard, &location.read(&shard.path).await?);
            records.extend(read.map_err(|why| location.mistake(&shard.path, why))?);
        }
        let index = Self::of(own, records, location)?;
        let is_expected = |signer: &Signer| {
            signers.contains(signer)
                && index.keyring.trust_of(*signer, &index.own) > Trust::Unsigned
        };
        if !signers.is_empty() && !index.own.signers().iter().flatten().any(is_expected) {
            return Err(index
                .location
                .mistake("registry.json", "no key that you named has signed it"));
        }
        Ok(index)
    }

    pub(crate) fn of(
        own: Record,
        records: Vec<Record>,
        location: Location,
    ) -> Result<Self, Mistake> {
        let keys = Vec::<Key>::deserialize(&own.0["keys"]);
        let keys = keys.map_err(|why| location.mistake("registry.json", why))?;
        let mut keyring = Keyring {
            keys,
            is_signed: true,
        };
        keyring.is_signed = keyring.judge(&own) >= Trust::RegistryVerified;
        Ok(Self {
            own,
            records,
            keyring,
            location,
        })
    }

    pub fn digest(&self) -> &str {
        text(&self.own.0["index_digest"])
    }

    /// A claim stands no higher than `self_signed` unless a recognised key signed its report (REG-020).
    pub async fn trust(&self, record: &Record) -> Trust {
        let trust = self.keyring.judge(record);
        if record.kind() != "claim" || trust <= Trust::SelfSigned {
            return trust;
        }
        match self.checked_report(record).await {
            Some(Ok(CheckedReport {
                verified_by: Some(_),
                ..
            })) => trust,
            _ => Trust::SelfSigned,
        }
    }

    /// None if the record names no report.
    pub(crate) async fn checked_report(
        &self,
        record: &Record,
    ) -> Option<Result<CheckedReport, Mistake>> {
        let path = report_path(record.report_digest()?);
        Some(self.location.read_json(&path).await.and_then(|document| {
            let report = record
                .check_report(&document)
                .map_err(|why| self.location.mistake(&path, why))?;
            let issuer = &document["issuer"];
            let signer = signer_of(issuer, "signature", &report.report_digest);
            let signer = signer.filter(|it| {
                issuer["kind"] == "verified"
                    && self.keyring.trust_of(*it, record) >= Trust::RegistryVerified
            });
            let key = self
                .keyring
                .keys
                .iter()
                .find(|key| Some(key.key_id) == signer);
            let verified_by = key.map(|key| key.owner.clone());
            Ok(CheckedReport {
                report,
                verified_by,
            })
        }))
    }

    pub(crate) fn find(&self, kind: &str, id: &Value) -> Option<&Record> {
        self.records
            .iter()
            .find(|it| it.kind() == kind && *id == it.id())
    }

    /// All that is wrong with its records, their signatures and their reports.
    pub async fn faults(&self) -> Vec<String> {
        let (mut faults, mut seen) = (Vec::new(), BTreeSet::new());
        let known = BTreeSet::from_iter(self.records.iter().map(|it| (it.kind(), it.id())));
        for record in [&self.own].into_iter().chain(&self.records) {
            let mut fault =
                |why: String| faults.push(format!("{} {}: {why}", record.kind(), record.id()));
            if !seen.insert((record.kind(), record.id())) {
                fault("another record has this id".to_owned());
            }
            if record.0["registry_id"] != self.own.id() {
                fault(format!("its `registry_id` is not {}", self.own.id()));
            }
            if record.signers().contains(&None) {
                fault("a signature does not hold; the record has changed since, or the key is no Ed25519 key".to_owned());
            }
            let devices = list(&record.0["devices"])
                .iter()
                .map(|id| ("device", text(id)));
            let package = record.0["package_id"].as_str().map(|id| ("package", id));
            for (kind, id) in devices
                .chain(package)
                .filter(|named| !known.contains(named))
            {
                fault(format!("the index has no {kind} {id}"));
            }
            if let Some(Err(mistake)) = self.checked_report(record).await {
                fault(mistake.to_string());
            }
        }
        faults
    }
}

fn read_shard(shard: &Shard, bytes: &[u8]) -> Result<Vec<Record>, String> {
    if Digest::of_bytes(bytes) != shard.digest {
        return Err("it is not the shard that index.json names".to_owned());
    }
    let lines = bytes
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.is_empty());
    let read = |(number, line): (usize, &[u8])| {
        let record = json::parse(line)
            .map_err(|why| why.to_string())
            .and_then(Record::new);
        let record = record.map_err(|why| format!("line {number}: {why}"))?;
        match record.kind() == shard.record_type && prefix_of(record.id()) == shard.prefix {
            true => Ok(record),
            false => Err(format!("line {number} belongs in another shard")),
        }
    };
    let records: Vec<_> = (1..)
        .zip(lines)
        .take(shard.count + 1)
        .map(read)
        .collect::<Result<_, _>>()?;
    match records.len() == shard.count {
        true => Ok(records),
        false => Err(format!(
            "it does not hold the {} records that index.json counts",
            shard.count
        )),
    }
}
