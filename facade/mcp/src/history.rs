//! `mhs__history`: a field over some time, in a few lines.

use std::time::Duration;

use fabric_facade::methods::QueryHistory;
use fabric_schemas::history::{Bucket, History};
use fabric_schemas::{ResourceId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Projection;
use super::reply::{Answer, Reply};

const USUAL_POINTS: u32 = 12;
const USUAL_MINUTES: u64 = 60;
/// Of a field that is not a number. A page of samples is searched for them.
const MAX_CHANGES: usize = 50;

#[derive(Deserialize)]
pub struct Question {
    device_id: String,
    field: String,
    resource_id: Option<ResourceId>,
    minutes: Option<u64>,
    until: Option<Timestamp>,
    points: Option<u32>,
}

#[derive(Serialize)]
struct Summary {
    unit: Option<String>,
    min: Option<f64>,
    mean: Option<f64>,
    max: Option<f64>,
    samples: u64,
    gaps: u64,
    columns: [&'static str; 5],
    rows: Vec<Value>,
}

impl Projection {
    pub(super) async fn history(&self, question: Question) -> Answer {
        let device = self.manifest(&question.device_id).await?;
        let mut fields = device
            .description
            .resources
            .iter()
            .flat_map(|it| it.fields());
        let is_text =
            fields.any(|(name, schema)| *name == question.field && schema["type"] == "string");
        let span =
            Duration::from_secs(question.minutes.unwrap_or(USUAL_MINUTES).saturating_mul(60));
        let query = QueryHistory {
            device_id: device.device_id.clone(),
            field: question.field,
            resource: question.resource_id,
            since: question.until.unwrap_or_else(Timestamp::now).minus(span),
            until: question.until,
            points: (!is_text).then_some(question.points.unwrap_or(USUAL_POINTS)),
            limit: None,
        };
        let history = self.call(query).await?;
        let reply = match is_text {
            true => changes(&history),
            false => Reply::of(summarise(&history)),
        };
        Ok(match history.incomplete.is_empty() {
            true => reply,
            false => reply.showing_also("incomplete", history.incomplete.into()),
        })
    }
}

fn summarise(history: &History) -> Summary {
    let buckets = &history.buckets;
    let samples: u64 = buckets.iter().map(|it| it.count).sum();
    let covered_ms: u64 = buckets.iter().map(|it| it.covered_ms).sum();
    let share = |it: &Bucket| Some(it.mean? * (it.covered_ms as f64 / covered_ms as f64));
    let row = |it: &Bucket| {
        json!([
            it.at,
            it.min,
            rounded_mean(it.min, it.mean, it.max),
            it.max,
            it.gaps
        ])
    };
    let min = buckets.iter().filter_map(|it| it.min).reduce(f64::min);
    let mean = buckets.iter().filter_map(share).reduce(|a, b| a + b);
    let max = buckets.iter().filter_map(|it| it.max).reduce(f64::max);
    Summary {
        unit: history.unit.clone(),
        min,
        mean: rounded_mean(min, mean, max),
        max,
        samples,
        gaps: buckets.iter().map(|it| it.gaps).sum(),
        columns: ["from", "min", "mean", "max", "gaps"],
        rows: buckets.iter().map(row).collect(),
    }
}

/// The mean to six digits, or to as many more as it takes to show where it lies between the least
/// and the greatest value. A counter's 10,000,000.3 Hz must not become 10,000,000.
pub fn rounded_mean(min: Option<f64>, mean: Option<f64>, max: Option<f64>) -> Option<f64> {
    let (min, max) = (min?, max?);
    let mean = mean?.max(min).min(max);
    let mut shorter = (5..16).filter_map(|places| format!("{mean:.places$e}").parse::<f64>().ok());
    let is_close = |it: &f64| (it - mean).abs() <= (max - min) / 100.0;
    Some(shorter.find(is_close).unwrap_or(mean))
}

fn changes(history: &History) -> Reply {
    let mut changes = Vec::from_iter(&history.samples);
    changes.dedup_by(|later, earlier| later.value == earlier.value);
    let rest = changes.get(MAX_CHANGES).map(|it| it.at).or(history.next);
    let rows = changes
        .iter()
        .take(MAX_CHANGES)
        .map(|it| json!([it.at, it.value]));
    let reply = Reply::of(json!({"columns": ["from", "value"], "rows": Value::from_iter(rows)}));
    match rest {
        Some(at) => reply.and(&format!(
            "What follows {at} is left out; ask for fewer minutes."
        )),
        None => reply,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mean_keeps_the_digits_in_which_its_samples_differ() {
        let rounded = |min, mean, max| super::rounded_mean(Some(min), Some(mean), Some(max));
        assert_eq!(rounded(20.0, 21.333_333_333, 23.0), Some(21.3333));
        assert_eq!(
            rounded(10_000_000.2, 10_000_000.333_333, 10_000_000.6),
            Some(10_000_000.33)
        );
        assert_eq!(
            rounded(1.234_567_8, 1.234_567_8, 1.234_567_8),
            Some(1.234_567_8)
        );
    }
}
