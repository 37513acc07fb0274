//! Labels: a caller's own words, such as a run or a sample, that its receipts keep.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::json::abridge;
use crate::secrets::redact;

pub const MAX_LABELS: usize = 8;
pub const MAX_KEY_BYTES: usize = 64;
pub const MAX_VALUE_CHARS: usize = 200;

/// Checked where it is read. Every command of a session carries a clone, so clones share the text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(Option<Arc<BTreeMap<String, String>>>);

impl Labels {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// With those of `more` whose keys it lacks, as far as there is room.
    pub fn and(&self, more: &Self) -> Self {
        let mut pairs = BTreeMap::new();
        for (key, value) in self.iter().chain(more.iter()) {
            if pairs.len() < MAX_LABELS {
                pairs.entry(key.to_owned()).or_insert(value.to_owned());
            }
        }
        Self((!pairs.is_empty()).then(|| Arc::new(pairs)))
    }

    /// Keys and values, in the order of the keys.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.0.iter().flat_map(|pairs| pairs.iter());
        pairs.map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = String;

    fn try_from(pairs: BTreeMap<String, String>) -> Result<Self, String> {
        if pairs.len() > MAX_LABELS {
            let count = pairs.len();
            return Err(format!(
                "{count} labels are more than the {MAX_LABELS} allowed"
            ));
        }
        (pairs.iter()).try_for_each(|(key, value)| check(key, value))?;
        Ok(Self((!pairs.is_empty()).then(|| Arc::new(pairs))))
    }
}

fn check(key: &str, value: &str) -> Result<(), String> {
    // Labels go into the record, which many may read and nobody can edit.
    if [key, value].iter().any(|text| redact(text) != *text) {
        return Err("a label holds what looks like a token".to_owned());
    }
    let is_word = key.starts_with(|c: char| c.is_ascii_alphanumeric())
        && (key.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if !is_word || key.len() > MAX_KEY_BYTES {
        return Err(format!(
            "{:?} is not a label's key: up to {MAX_KEY_BYTES} ASCII letters, digits, `_`, `.` \
             and `-`, starting with a letter or digit",
            abridge(key, 80)
        ));
    }
    let length = value.chars().count();
    if !(1..=MAX_VALUE_CHARS).contains(&length) {
        return Err(format!(
            "the label `{key}` has {length} characters, not 1 to {MAX_VALUE_CHARS}"
        ));
    }
    // A scanner's line ending would make a sample that no search for its name finds.
    match value.chars().find(|c| c.is_control()) {
        Some(c) => Err(format!("the label `{key}` has the control character {c:?}")),
        None => Ok(()),
    }
}

crate::schema_as!(Labels, BTreeMap<String, String>);

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = (self.iter().map(|(key, value)| format!("{key}={value}"))).collect();
        f.write_str(&pairs.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_label_is_kept_exactly_or_refused_with_the_cause() {
        let given = json!({"run": "=1+1 <b>\"µ\"", "Sample.id": "é".repeat(MAX_VALUE_CHARS)});
        assert_eq!(json!(Labels::deserialize(&given).unwrap()), given);

        let token = crate::secrets::generate_token();
        let many = (0..=MAX_LABELS).map(|n| (n.to_string(), json!("x")));
        for (labels, cause) in [
            (Value::Object(many.collect()), "more than the 8"),
            (json!({"a=b": "x"}), "not a label's key"),
            (json!({"-a": "x"}), "not a label's key"),
            (json!({"k".repeat(65): "x"}), "not a label's key"),
            (json!({"run": ""}), "0 characters"),
            (json!({"run": "x".repeat(201)}), "201 characters"),
            (json!({"run": "7\r"}), "control character '\\r'"),
            (json!({"run": 7}), "expected a string"),
            (json!({"run": token}), "token"),
            (json!({"run": format!("shelf_2-{token}")}), "token"),
        ] {
            let error = Labels::deserialize(&labels).unwrap_err().to_string();
            assert!(error.contains(cause), "{labels}: {error}");
        }
    }
}
