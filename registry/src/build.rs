//! From `registry.toml`, `records/` and `reports/` to a published index, in the same folder.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ed25519_dalek::SigningKey;
use fabric_conformance_report::DISCLAIMER;
use fabric_evidence::key_id;
use fabric_schemas::{Digest, MHS_VERSION, Timestamp, json};
use fabric_source::{Mistake, Source};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::index::{self, MAX_RECORDS, Shard};
use crate::location::Location;
use crate::matrix::cell;
use crate::trust::Key;
use crate::{Index, Record, list, text};

const SETTINGS_VERSION: u32 = 1;
const TOMBSTONES: &str = "x-mhs-tombstone";

/// `registry.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub id: String,
    title: String,
    /// Where to ask for a record's removal (PRIV-005).
    contact: String,
    #[serde(default, rename = "key")]
    keys: Vec<Key>,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self, Mistake> {
        let path = folder.join("registry.toml");
        Source::read(&path, File::open(&path))?.parse_versioned(SETTINGS_VERSION)
    }
}

/// Writes nothing unless every record holds. `reason` goes on the tombstone of any that is gone.
pub async fn build(
    folder: &Path,
    key: Option<&SigningKey>,
    reason: Option<&str>,
) -> Result<Index, Mistake> {
    let (settings, records, now) = (
        Settings::read(folder)?,
        read_records(folder)?,
        Timestamp::now(),
    );
    let (shards, mut files): (Vec<_>, Vec<_>) = cut_into_shards(&records).into_iter().unzip();
    let index_digest = Digest::of_json(&shards);
    let own = Record::new(json!({
        "record_type": "registry", "id": settings.id, "registry_id": settings.id, "title": settings.title,
        "mhs_version": MHS_VERSION, "generated_at": now, "updated_at": now, "trust": "unsigned",
        "shards": shards, "index_digest": index_digest, "keys": settings.keys,
        "x-vendor": {"contact": settings.contact},
    }));
    let unusable = |why: String| Mistake::new(folder.join("registry.toml").display(), why);
    let mut own = own.map_err(unusable)?;
    key.into_iter().for_each(|key| own.sign(key));
    let index = Index::of(own, records, Location::Folder(folder.to_owned()))?;
    if key.is_some() && !index.keyring.is_signed {
        return Err(unusable(
            "list the key that signs the index as a `[[key]]` that is not revoked".to_owned(),
        ));
    }
    let faults = index.faults().await;
    if !faults.is_empty() {
        return Err(Mistake::new(
            folder.join("records").display(),
            faults.join("; "),
        ));
    }

    let mut summaries = Vec::new();
    for it in &index.records {
        let (digest, trust) = (it.digest(), index.trust(it).await);
        summaries.push(
            json!({"record_type": it.kind(), "id": it.id(), "digest": digest, "trust": trust}),
        );
    }
    let before = match folder.join("index.json").exists() {
        true => index.location.read_json("index.json").await?,
        false => Value::Null,
    };
    let changes = changes(list(&before["records"]), &summaries, reason, now);
    let changes = changes.map_err(|why| Mistake::new(folder.join("records").display(), why))?;
    let tombstones = list(&before[TOMBSTONES])
        .iter()
        .chain(changes.iter().filter(|it| it["digest"].is_null()));
    let stats = statistics(&index.records, &summaries);
    let listing = json!({
        "registry_version": index::VERSION, "registry_id": settings.id, "generated_at": now,
        "index_digest": index_digest, "shards": shards, "stats": stats, "records": summaries,
        TOMBSTONES: Vec::from_iter(tombstones), "disclaimer": DISCLAIMER,
    });
    files.extend(settings.keys.iter().map(|key| {
        let name = key_id(&key.key_id.0).replace("sha256:", "");
        (format!("keys/{name}.json"), format!("{:#}\n", json!(key)))
    }));
    files.push(("coverage.md".to_owned(), coverage(&stats)));
    files.push((
        "registry.json".to_owned(),
        format!("{:#}\n", json!(index.own)),
    ));
    let log = folder.join("changes.jsonl");
    let lines = String::from_iter(changes.iter().map(|change| format!("{change}\n")));
    let logged = File::options()
        .create(true)
        .append(true)
        .open(&log)
        .and_then(|mut it| it.write_all(lines.as_bytes()));
    logged.map_err(|error| Mistake::new(log.display(), error))?;
    // Last, so that it never names a shard that is not there yet.
    files.push(("index.json".to_owned(), format!("{listing:#}\n")));
    files
        .iter()
        .try_for_each(|(name, content)| publish(&folder.join(name), content))?;
    Ok(index)
}

fn read_records(folder: &Path) -> Result<Vec<Record>, Mistake> {
    let folder = folder.join("records");
    let listed = fs::create_dir_all(&folder)
        .and_then(|()| fs::read_dir(&folder))
        .and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = listed.map_err(|error| Mistake::new(folder.display(), error))?;
    paths.retain(|path| {
        !path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    });
    if paths.len() > MAX_RECORDS {
        return Err(Mistake::new(
            folder.display(),
            format!("an index has at most {MAX_RECORDS} records"),
        ));
    }
    let read = |path: &std::path::PathBuf| match Record::read(path)? {
        record if record.kind() == "registry" => Err(Mistake::new(
            path.display(),
            "the registry's own record is made from registry.toml",
        )),
        record => Ok(record),
    };
    let mut records = paths.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    records.sort_by(|a, b| (a.kind(), a.id()).cmp(&(b.kind(), b.id())));
    Ok(records)
}

/// A shard's digest is in its name, so a published one never changes (REG-031).
fn cut_into_shards(records: &[Record]) -> Vec<(Shard, (String, String))> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for record in records {
        let lines = groups
            .entry((record.kind(), index::prefix_of(record.id())))
            .or_default();
        lines.push(format!("{}\n", record.0));
    }
    let shard = |((kind, prefix), lines): ((&str, char), Vec<String>)| {
        let (content, count) = (lines.concat(), lines.len());
        let (digest, record_type) = (Digest::of_bytes(content.as_bytes()), kind.to_owned());
        let path = format!("shards/{kind}-{prefix}-{}.jsonl", &digest.hex()[..16]);
        (
            Shard {
                record_type,
                prefix,
                digest,
                count,
                path: path.clone(),
            },
            (path, content),
        )
    };
    groups.into_iter().map(shard).collect()
}

/// What was added, altered or removed, each with the digest that it had (REG-039).
fn changes(
    before: &[Value],
    after: &[Value],
    reason: Option<&str>,
    at: Timestamp,
) -> Result<Vec<Value>, String> {
    let mut digests = BTreeMap::<_, [Option<&Value>; 2]>::new();
    for (side, summaries) in [before, after].into_iter().enumerate() {
        for it in summaries {
            digests
                .entry((text(&it["record_type"]), text(&it["id"])))
                .or_default()[side] = it.get("digest");
        }
    }
    let change = |((kind, id), [previous, digest]): ((&str, &str), [Option<&Value>; 2])| {
        let mut change = json!({"at": at, "record_type": kind, "id": id, "previous_digest": previous, "digest": digest});
        if digest.is_none() {
            let id = json::abridge(id, 200);
            change["reason"] = reason
                .ok_or(format!("the {kind} {id} is gone; say why with --reason"))?
                .into();
        }
        Ok(change)
    };
    digests
        .into_iter()
        .filter(|(_, [previous, digest])| previous != digest)
        .map(change)
        .collect()
}

type Statistics = BTreeMap<&'static str, BTreeMap<String, usize>>;

fn statistics(records: &[Record], summaries: &[Value]) -> Statistics {
    let mut counts = Statistics::new();
    for (Record(it), summary) in records.iter().zip(summaries) {
        for (name, values) in [
            ("type", &it["record_type"]),
            ("trust", &summary["trust"]),
            ("track", &it["track"]),
            ("family", it.get("families").unwrap_or(&it["family"])),
            ("tier", &it["tier"]),
            ("ring", &it["ring"]),
            ("mode", it.get("modes").unwrap_or(&it["states_supported"])),
            ("license", &it["license"]),
            ("level", &it["level"]),
        ] {
            let values = values
                .as_array()
                .map_or(std::slice::from_ref(values), Vec::as_slice);
            for value in values.iter().filter(|value| !value.is_null()) {
                let word = value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned);
                *counts.entry(name).or_default().entry(word).or_default() += 1;
            }
        }
    }
    counts
}

fn coverage(stats: &Statistics) -> String {
    let row = |(name, counts): (&&str, &BTreeMap<String, usize>)| {
        let counts = Vec::from_iter(
            counts
                .iter()
                .map(|(word, count)| format!("{}: {count}", cell(word))),
        );
        format!("| {name} | {} |\n", counts.join(", "))
    };
    format!(
        "# Coverage\n\n| Records by | Count |\n|---|---|\n{}",
        String::from_iter(stats.iter().map(row))
    )
}

/// Replaces a file whole, for anyone to read.
pub fn publish(path: &Path, content: &str) -> Result<(), Mistake> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(folder)?;
        draft.write_all(content.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(path).map(drop)?)
    };
    write().map_err(|error| Mistake::new(path.display(), error))
}
