//! What a sound record says against itself. It fails nothing, but an auditor must be told.

use std::collections::BTreeMap;

use fabric_schemas::Timestamp;
use fabric_schemas::alarm::{AlarmChange, AlarmKind};
use fabric_schemas::chain::Head;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Entry;
use crate::RESTORED;

/// Of each kind.
const MAX_WARNINGS: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Warning {
    pub kind: WarningKind,
    /// The receipt that it is about.
    pub seq: u64,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    Restored,
    WitnessAlarm,
    MisdatedStamp,
}

/// A restore from a backup, which dropped whatever had followed the receipt `after`.
pub(super) struct Restore {
    pub after: u64,
    pub at: Timestamp,
    seq: u64,
}

impl Restore {
    pub fn describe(&self) -> String {
        let Self { after, at, seq } = self;
        format!(
            "receipt {seq} says that the record was restored from a backup at {at}, and cut after receipt {after}"
        )
    }
}

#[derive(Default)]
pub(super) struct Warnings {
    pub restores: Vec<Restore>,
    /// By the alarm's id.
    alarms: BTreeMap<String, Warning>,
}

impl Warnings {
    /// For one of the cluster's own receipts.
    pub fn receipt(&mut self, entry: &Entry) {
        let (receipt, seq) = (&entry.receipt, entry.link.seq);
        let input = &receipt.vendor.fabric.input;
        if receipt.capability_id == RESTORED && self.restores.len() < MAX_WARNINGS {
            let cut = Head::deserialize(&input["cut_after"]);
            self.restores.push(Restore {
                after: cut.map_or(seq - 1, |head| head.seq),
                at: receipt.accepted_at,
                seq,
            });
        }
        if receipt.capability_id == AlarmChange::CLASS
            && let Ok(AlarmChange { alarm, .. }) = AlarmChange::deserialize(input)
            && alarm.kind == AlarmKind::Witness
            && self.alarms.len() < MAX_WARNINGS
        {
            let (bench, found) = (&alarm.process, &alarm.message);
            let mut warning = Warning {
                kind: WarningKind::WitnessAlarm,
                seq,
                message: format!("receipt {seq} has an alarm of the witness {bench}: {found}"),
            };
            // The receipt that clears an alarm no longer says who acknowledged it.
            if let Some(note) = &alarm.acknowledged {
                warning.message += &format!("; it was acknowledged {note}");
                self.alarms.insert(alarm.id, warning);
            } else {
                self.alarms.entry(alarm.id).or_insert(warning);
            }
        }
    }

    /// In the record's order.
    pub fn finish(self, of_stamps: Option<Warning>) -> Vec<Warning> {
        let restores = self.restores.iter().map(|restore| Warning {
            kind: WarningKind::Restored,
            seq: restore.seq,
            message: restore.describe(),
        });
        let mut all = Vec::from_iter(restores.chain(self.alarms.into_values()).chain(of_stamps));
        all.sort_by_key(|it| it.seq);
        all
    }
}
