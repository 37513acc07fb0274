//! Receipts and values, cut down to what a model needs. Each word that it reads is paid for.

use fabric_schemas::Object;
use serde::Serialize;
use serde_json::{Value, json};

/// A longer array of numbers is summarised.
pub const MAX_NUMBERS: usize = 32;
/// How many of its values a summary shows.
const SAMPLES: usize = 16;

/// The members of a receipt that serve its audit. All others stay, and so any that is a warning.
const FOR_AUDIT: [&str; 12] = [
    "accepted_at",
    "started_at",
    "ended_at",
    "effects",
    "endpoint_id",
    "evidence",
    "input_digest",
    "principal",
    "resource_ids",
    "session_id",
    "state_hash_after",
    "state_revision_before",
];
const VENDOR_FOR_AUDIT: [&str; 5] = [
    "fabric",
    "deadline_ms",
    "lease",
    "long_running",
    "max_duration_ms",
];

/// What stands in for a long array of numbers, or of such arrays.
#[derive(Serialize)]
struct ArraySummary {
    shape: Vec<usize>,
    min: f64,
    max: f64,
    mean: f64,
    /// Indexes count through the array row by row.
    min_at: usize,
    max_at: usize,
    /// Nulls, which the figures leave out.
    #[serde(skip_serializing_if = "Option::is_none")]
    missing: Option<usize>,
    /// The values at 0, `every`, twice `every` and so on.
    samples: Vec<Option<f64>>,
    every: usize,
}

/// A receipt without what only an audit needs. `is_over`: it has no operation left to follow.
pub fn brief_receipt(receipt: &Value, is_over: bool) -> Object {
    let mut brief = receipt.as_object().cloned().unwrap_or_default();
    brief.retain(|name, _| !FOR_AUDIT.contains(&name.as_str()));
    if let Some(Value::Object(mut vendor)) = brief.remove("x-vendor") {
        vendor.retain(|name, _| !VENDOR_FOR_AUDIT.contains(&name.as_str()));
        if !vendor.is_empty() {
            brief.insert("x-vendor".to_owned(), vendor.into());
        }
    }
    if is_over {
        brief.remove("operation_id");
        brief.remove("progress");
    }
    brief
}

/// Puts `{"summary": …}` in place of each long array of numbers. True if there was one.
pub fn summarise_arrays(value: &mut Value) -> bool {
    if let Some(summary) = ArraySummary::of(value) {
        *value = json!({ "summary": summary });
        return true;
    }
    let members: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(members) => members.values_mut().collect(),
        _ => Vec::new(),
    };
    let summarised = members.into_iter().map(summarise_arrays);
    summarised.filter(|was_long| *was_long).count() > 0
}

impl ArraySummary {
    fn of(array: &Value) -> Option<Self> {
        let first_rows = std::iter::successors(array.as_array(), |it| it.first()?.as_array());
        let shape: Vec<_> = first_rows.map(Vec::len).collect();
        let mut values = Vec::new();
        flatten(array, &shape, &mut values)?;
        if values.len() <= MAX_NUMBERS {
            return None;
        }
        let numbers = || (values.iter().enumerate()).filter_map(|(at, it)| Some((at, (*it)?)));
        let count = numbers().count();
        let (min_at, min) = numbers().reduce(|a, b| if b.1 < a.1 { b } else { a })?;
        let (max_at, max) = numbers().reduce(|a, b| if b.1 > a.1 { b } else { a })?;
        let mean: f64 = numbers().map(|(_, it)| it / count as f64).sum();
        let every = values.len().div_ceil(SAMPLES);
        Some(Self {
            shape,
            min,
            max,
            // Without the digits that summing added.
            mean: format!("{mean:.11e}").parse().unwrap_or(mean),
            min_at,
            max_at,
            missing: Some(values.len() - count).filter(|missing| *missing > 0),
            samples: values.iter().step_by(every).copied().collect(),
            every,
        })
    }
}

/// None unless `value` has that shape, and only numbers and nulls in it.
fn flatten(value: &Value, shape: &[usize], into: &mut Vec<Option<f64>>) -> Option<()> {
    match (value, shape) {
        (Value::Array(items), [length, inner @ ..]) if items.len() == *length => {
            items.iter().try_for_each(|it| flatten(it, inner, into))
        }
        (Value::Number(_) | Value::Null, []) => {
            into.push(value.as_f64());
            Some(())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_array_becomes_its_figures_and_nothing_else_changes() {
        let mut trace: Vec<Value> = (0..100).map(Value::from).collect();
        (trace[0], trace[40]) = (Value::Null, 4990.into());
        let kept = json!({"short": [1, 2], "names": vec!["a"; 40], "unread": vec![(); 40]});
        let mut value = json!({"kept": kept, "trace": trace, "image": vec![vec![7; 30]; 20]});
        assert!(summarise_arrays(&mut value));
        assert_eq!(value["kept"], kept);
        assert_eq!(value["image"]["summary"]["shape"], json!([20, 30]));
        let summary = &value["trace"]["summary"];
        let figures = ["min", "max", "mean", "max_at", "missing"].map(|it| summary[it].as_f64());
        assert_eq!(figures, [1.0, 4990.0, 100.0, 40.0, 1.0].map(Some));
        assert_eq!(
            summary["samples"][2],
            2.0 * summary["every"].as_f64().unwrap()
        );
        assert!(!summarise_arrays(&mut value));
    }
}
