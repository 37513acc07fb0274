//! Searching one index or several (REG-021 to REG-028, REG-035, REG-036).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64URL;
use fabric_conformance_report::Level;
use fabric_schemas::{Digest, Timestamp, json};
use serde::Serialize;
use serde_json::{Value, json};

use crate::index::CheckedReport;
use crate::{Index, Record, Trust, list, text};

const MAX_LIMIT: usize = 200;
/// 18 months.
const STALE_AFTER: Duration = Duration::from_secs(548 * 86_400);

#[derive(Default)]
pub struct Query {
    pub text: Option<String>,
    /// An id, or a family that ends in `.*`.
    pub capability: Option<String>,
    pub tags: Vec<String>,
    /// The lowest trust to accept.
    pub trust: Option<Trust>,
    /// By `type`, `mode`, `vendor`, `family`, `track`, `tier`, `ring` or `license`.
    pub equal: Vec<(&'static str, String)>,
    pub limit: usize,
    pub cursor: Option<String>,
}

#[derive(Serialize)]
pub struct Page {
    pub total: usize,
    pub results: Vec<Hit>,
    pub cursor: Option<String>,
    pub took_ms: f64,
}

#[derive(Serialize)]
pub struct Hit {
    pub record_type: String,
    pub id: String,
    pub title: String,
    pub registry_id: String,
    pub trust: Trust,
    pub tier: Value,
    pub ring: Value,
    pub evidence: Value,
    /// `level`, `issuer_kind`, `report_digest` and `badge`, from a report that was checked.
    pub conformance: Value,
    /// Of `conflict`, `stale`, `report_invalid`, `issuer_unverified` and `trust_overstated`.
    pub flags: Vec<&'static str>,
}

/// Tier, ring from the highest, id, type and digest. It is also the cursor.
type Rank = (String, Reverse<u64>, String, String, String);

pub async fn search(indexes: &[Index], query: &Query, now: Timestamp) -> Result<Page, String> {
    let began = Instant::now();
    if !(1..=MAX_LIMIT).contains(&query.limit) {
        return Err(format!("a page has from 1 to {MAX_LIMIT} results"));
    }
    let after = query.cursor.as_ref().map(|cursor| {
        let rank = BASE64URL
            .decode(cursor)
            .ok()
            .and_then(|it| serde_json::from_slice::<Rank>(&it).ok());
        rank.ok_or("the cursor is not one that a search gave")
    });
    let after = after.transpose()?;
    let (mut found, mut versions) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<Digest>>::new());
    for index in indexes {
        let by_id = BTreeMap::from_iter(index.records.iter().map(|it| ((it.kind(), it.id()), it)));
        for record in &index.records {
            let digest = record.digest();
            versions
                .entry((record.kind(), record.id()))
                .or_default()
                .insert(digest);
            if !query.matches(&related(record, &by_id)) {
                continue;
            }
            if query.trust.is_none() || Some(index.trust(record).await) >= query.trust {
                // A record is shown as the first index has it. That others list it too adds no
                // trust.
                found.entry(rank(record, digest)).or_insert((index, record));
            }
        }
    }
    let mut rest = found
        .iter()
        .filter(|(rank, _)| after.as_ref().is_none_or(|after| *rank > after));
    let (mut results, mut last) = (Vec::new(), None);
    for (rank, (index, record)) in rest.by_ref().take(query.limit) {
        let mut hit = hit(index, record, now).await;
        hit.flags
            .extend((versions[&(record.kind(), record.id())].len() > 1).then_some("conflict"));
        results.push(hit);
        last = Some(rank);
    }
    Ok(Page {
        total: found.len(),
        results,
        cursor: rest
            .next()
            .and(last)
            .map(|rank| BASE64URL.encode(json::canonical(rank))),
        took_ms: began.elapsed().as_secs_f64() * 1000.0,
    })
}

fn rank(record: &Record, digest: Digest) -> Rank {
    let tier = record.0["tier"].as_str().unwrap_or("Z").to_owned();
    let ring = Reverse(record.0["ring"].as_u64().unwrap_or(0));
    (
        tier,
        ring,
        record.id().to_owned(),
        record.kind().to_owned(),
        digest.hex(),
    )
}

/// The record, then what it is about: a claim's adapter, and an adapter's devices.
fn related<'a>(record: &'a Record, by_id: &BTreeMap<(&str, &str), &'a Record>) -> Vec<&'a Value> {
    let subject = &record.0["subject"];
    let mut related = vec![&record.0];
    related.extend(
        by_id
            .get(&(text(&subject["kind"]), text(&subject["id"])))
            .map(|it| &it.0),
    );
    let devices = related.iter().flat_map(|it| list(&it["devices"]));
    let devices =
        Vec::from_iter(devices.filter_map(|id| Some(&by_id.get(&("device", text(id)))?.0)));
    [related, devices].concat()
}

/// The words at these places, in lower case.
fn words(related: &[&Value], pointers: &[&str]) -> Vec<String> {
    let values = related
        .iter()
        .flat_map(|it| pointers.iter().filter_map(|pointer| it.pointer(pointer)));
    let values = values.flat_map(|it| {
        it.as_array()
            .map_or(std::slice::from_ref(it), Vec::as_slice)
    });
    values
        .map(|it| {
            it.as_str()
                .map_or_else(|| it.to_string(), str::to_lowercase)
        })
        .collect()
}

impl Query {
    fn matches(&self, related: &[&Value]) -> bool {
        const TAGS: [&str; 2] = ["/tags", "/x-vendor/tags"];
        let has = |pointers: &[&str], wanted: &str| {
            let wanted = wanted.to_lowercase();
            let is_it = |word: &String| {
                wanted
                    .strip_suffix('*')
                    .map_or(*word == wanted, |start| word.starts_with(start))
            };
            words(related, pointers).iter().any(is_it)
        };
        let mentions = |wanted: &String| {
            let places = [
                &[
                    "/id",
                    "/title",
                    "/description",
                    "/owner",
                    "/repo",
                    "/vendor/name",
                    "/model",
                ],
                &TAGS[..],
            ];
            words(related, &places.concat())
                .iter()
                .any(|it| it.contains(&wanted.to_lowercase()))
        };
        self.text.iter().all(mentions)
            && self
                .capability
                .iter()
                .all(|it| has(&["/capabilities", "/capabilities_offered"], it))
            && self.tags.iter().all(|tag| has(&TAGS, tag))
            && self.equal.iter().all(|(name, wanted)| match *name {
                "type" => related[0]["record_type"] == **wanted,
                "mode" => has(&["/modes", "/states_supported"], wanted),
                "vendor" => has(&["/vendor/name"], wanted),
                "family" => has(&["/families", "/family"], wanted),
                name => has(&[&format!("/{name}")], wanted),
            })
    }
}

pub(crate) async fn hit(index: &Index, record: &Record, now: Timestamp) -> Hit {
    let (it, trust) = (&record.0, index.trust(record).await);
    let stated = serde_json::from_value::<Trust>(it["trust"].clone());
    let mut flags = Vec::from_iter(
        stated
            .is_ok_and(|it| it > trust)
            .then_some("trust_overstated"),
    );
    let conformance = match index.checked_report(record).await {
        None => Value::Null,
        Some(Err(_)) => {
            flags.extend(["report_invalid", "stale"]);
            Value::Null
        }
        Some(Ok(CheckedReport {
            report,
            verified_by,
        })) => {
            let (mut badge, date) = (report.badge(), report.environment.date);
            if now.since(date) > STALE_AFTER {
                flags.push("stale");
                badge = badge.replace(&date.to_string()[..10], "stale");
            }
            match &verified_by {
                Some(owner) => {
                    badge = badge.replace("self-tested", &format!("verified by {owner}"))
                }
                None => flags
                    .extend((it["issuer"]["kind"] == "verified").then_some("issuer_unverified")),
            }
            let (level, issuer_kind): (Level, _) = (
                report.level_achieved,
                verified_by.map_or("self", |_| "verified"),
            );
            json!({"level": level, "issuer_kind": issuer_kind, "report_digest": report.report_digest, "badge": badge})
        }
    };
    Hit {
        record_type: record.kind().to_owned(),
        id: record.id().to_owned(),
        title: text(&it["title"]).to_owned(),
        registry_id: index.own.id().to_owned(),
        trust,
        tier: it["tier"].clone(),
        ring: it["ring"].clone(),
        evidence: json!({"state": it.get("evidence_state").unwrap_or(&it["evidence"]["state"])}),
        conformance,
        flags,
    }
}
