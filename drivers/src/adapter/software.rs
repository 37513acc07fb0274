//! What an adapter's process is made of, for the record.

use std::collections::BTreeMap;

use fabric_schemas::json;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::watch;

use crate::Site;

const MAX_LIBRARIES: usize = 512;
const MAX_TEXT_CHARS: usize = 80;
/// For one process. Each report is a receipt, and libraries may be loaded at any time.
const MAX_REPORTS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Software {
    /// Their versions, on the adapter's own word.
    pub libraries: BTreeMap<String, String>,
    pub confined: bool,
    /// What this kernel is too old to limit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_enforced: Vec<&'static str>,
}

/// Tells the bench of one process's software, whenever that differs from what it last heard.
pub struct Reporter {
    software: Software,
    bench: watch::Sender<Option<Software>>,
    reports: usize,
}

impl Reporter {
    pub fn new(site: &Site, not_enforced: &[&'static str]) -> Self {
        Self {
            software: Software {
                libraries: BTreeMap::new(),
                confined: !site.is_unconfined,
                not_enforced: not_enforced.to_vec(),
            },
            bench: site.software.clone(),
            reports: 0,
        }
    }

    /// Takes an answer to `hello` or `ping`.
    pub fn note(&mut self, answer: &Value) {
        if self.reports == MAX_REPORTS {
            return;
        }
        let libraries = &mut self.software.libraries;
        for (name, version) in answer["libraries"].as_object().into_iter().flatten() {
            if let Some(version) = version.as_str().filter(|_| libraries.len() < MAX_LIBRARIES) {
                let [name, version] =
                    [name.as_str(), version].map(|it| json::abridge(it, MAX_TEXT_CHARS));
                libraries.insert(name, version);
            }
        }
        if self.bench.borrow().as_ref() != Some(&self.software) {
            self.reports += 1;
            self.bench.send_replace(Some(self.software.clone()));
        }
    }
}
