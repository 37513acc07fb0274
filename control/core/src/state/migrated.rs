//! Entries that release 0.1.0 wrote leave the state as that release did.
//!
//! A member that was behind at the upgrade, or that joins later, applies them with this build. It
//! must end up like the members that applied them before the upgrade.

use std::sync::Arc;

use fabric_access::session::Session;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{Effects, PlanProgress, RowKey, State};

impl State {
    /// Clears what that release did not keep. Its entries come before all others in the log, so
    /// only the one that was just applied can have set any of it.
    pub(super) fn clear_later_additions(&mut self, effects: &mut Effects) {
        for key in effects.changed.clone() {
            match key {
                RowKey::Access => Arc::make_mut(&mut self.access).rights_version = 0,
                RowKey::Cuts => self.cuts = Arc::default(),
                RowKey::Bench(name) => {
                    self.alter_bench(&name, effects, |bench| bench.ended_leases.clear());
                }
                _ => {}
            }
        }
        if self.sessions.iter().any(|it| it.abandoned.is_some()) {
            let sessions = self.sessions.iter().map(|session| Session {
                abandoned: None,
                ..Session::clone(session)
            });
            self.sessions = Arc::new(sessions.collect());
        }
    }
}

/// Reads a plan's progress as this build stores it, or as that release did.
pub(super) fn read_progress<'de, D: Deserializer<'de>>(
    row: D,
) -> Result<Arc<PlanProgress>, D::Error> {
    let mut progress = Value::deserialize(row)?;
    if let Some(turns) = progress.get("turns").and_then(Value::as_array).cloned() {
        if !turns.iter().all(Value::is_object) {
            return Err(D::Error::custom("a plan's turn is not an object"));
        }
        upgrade_progress(&mut progress, turns);
    }
    serde_json::from_value(progress).map_err(D::Error::custom)
}

/// That release had one cursor in a flat list of steps. While a plan compensated, the cursor went
/// back over the steps that had been undone.
fn upgrade_progress(progress: &mut Value, mut attempts: Vec<Value>) {
    for (number, attempt) in attempts.iter_mut().enumerate() {
        attempt["number"] = number.into();
        attempt["at"] = json!({"step": attempt["step"]});
    }
    let (undos, steps): (Vec<_>, Vec<_>) = attempts.iter().partition(|it| it["is_undo"] == true);
    let cursor = progress["cursor"].as_u64();
    let undone = undos.iter().filter(|it| it["step"].as_u64() >= cursor);
    let (phase, cursors) = match steps.last() {
        Some(last) if progress["is_compensating"] == true => ("compensating", json!([last["at"]])),
        _ if progress["started_at"].is_null() => ("steps", json!([])),
        _ => ("steps", json!([{"step": cursor}])),
    };
    let question = Some(&progress["question"]).filter(|kind| !kind.is_null());
    let last = attempts.len().saturating_sub(1);
    progress["questions"] = question
        .map(|kind| json!({"attempt": last, "kind": kind}))
        .into_iter()
        .collect();
    progress["undone"] = undone.map(|it| it["at"].clone()).collect();
    progress["steps_done"] = steps
        .iter()
        .filter(|it| it["status"] == "completed")
        .count()
        .into();
    progress["phase"] = phase.into();
    progress["cursors"] = cursors;
    progress["consent"] = "not_asked".into();
    progress["begun"] = attempts.len().into();
    progress["attempts"] = attempts.into();
}
