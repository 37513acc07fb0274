//! The one list of alarms, and the leader's part in recording the facility's own.
//!
//! A member lists what it finds at once, because damage or a lost quorum must show even though
//! nothing can be recorded. The state adds what operators have said, and what the leader has found.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabric_schemas::alarm::{Alarm, AlarmChange, AlarmEvent, AlarmKind, AlarmState, AlarmStatus};
use fabric_schemas::{Name, Timestamp};

use crate::Context;
use crate::state::{AlarmKey, State, key_of};

/// A new leader needs this long to find again what its predecessor found. It also keeps a cause
/// that comes and goes from flooding the record.
const CLEAR_AFTER: Duration = Duration::from_secs(10);

/// When a process that is away is an alarm, and in which words.
struct Absence {
    alarm_after: Duration,
    message: &'static str,
    remedy: &'static str,
}

/// Its process restarts in less time.
const BENCH: Absence = Absence {
    alarm_after: Duration::from_secs(15),
    message: "the bench is offline",
    remedy: "Its instruments may still be running, and it guards them alone. Check its host and \
        its network.",
};
const FORKED: Absence = Absence {
    message: "the bench has forked, and takes no command",
    remedy: "Its disk was wiped, restored or cloned. See \"Replace a bench\" in the runbook.",
    ..BENCH
};
/// The others carry on, so its host may take the time to reboot.
const MEMBER: Absence = Absence {
    alarm_after: Duration::from_secs(300),
    message: "the member is offline",
    remedy: "Start it or replace it. If the cluster loses its majority, commands and \
        notifications cease.",
};

/// What one member knows of the facility's processes just now.
#[derive(Clone, Default)]
pub struct Findings {
    pub alarms: Vec<Alarm>,
    /// The members and benches that it is not in touch with. Their alarms stay as they were.
    pub silent: BTreeSet<Name>,
}

/// Every alarm, as this member sees it.
pub fn list(state: &State, findings: Findings, now: Timestamp) -> Vec<AlarmStatus> {
    let mut listed = BTreeMap::new();
    for found in AlarmStatus::of_findings(findings.alarms, now) {
        listed.insert(key_of(&found), with_record(found, state));
    }
    for (key, held) in state.alarms.iter() {
        if listed.contains_key(key) {
            continue;
        }
        let mut alarm = AlarmStatus::clone(held);
        let is_silent = findings.silent.contains(&alarm.process);
        let is_forked = (state.benches.get(&alarm.process)).is_some_and(|it| it.fork.is_some());
        match &alarm.device_id {
            Some(device) if !state.directory.contains_key(device) => continue,
            Some(_) => {}
            // Only the leader sends, so only it can tell.
            None if matches!(alarm.kind, AlarmKind::Receiver | AlarmKind::TimeStamp) => {}
            None if is_silent || is_forked && alarm.kind == AlarmKind::Offline => {}
            None if alarm.shelved.is_some() => alarm.clear(),
            None => continue,
        }
        listed.insert(key.clone(), alarm);
    }
    let mut alarms = Vec::from_iter(listed.into_values());
    alarms.sort_by(|one, other| (one.kind, &one.id).cmp(&(other.kind, &other.id)));
    alarms
}

/// A present finding, with what the state has of the same alarm.
fn with_record(found: AlarmStatus, state: &State) -> AlarmStatus {
    let Some(held) = state.alarms.get(&key_of(&found)) else {
        return found;
    };
    AlarmStatus {
        state: if held.is_raised() {
            held.state
        } else {
            AlarmState::Active
        },
        raised_at: held.raised_at.or(found.raised_at),
        acknowledged: held.acknowledged.clone(),
        shelved: held.shelved.clone(),
        revision: held.revision,
        ..found
    }
}

/// It lasts for one term of one leader.
#[derive(Default)]
pub struct AlarmReview {
    offline_since: BTreeMap<Name, Instant>,
    absent_since: BTreeMap<AlarmKey, Instant>,
}

impl AlarmReview {
    /// The changes to record. `online` has the benches that any member is linked to.
    pub fn changes(
        &mut self,
        findings: Findings,
        online: &BTreeSet<Name>,
        cx: Context,
    ) -> Vec<AlarmChange> {
        let (state, time) = (cx.state, cx.leader_time);
        let mut alarms = findings.alarms;
        alarms.extend(self.find_offline(&findings.silent, online, cx));
        let found = AlarmStatus::of_findings(alarms, time);
        let present = BTreeSet::from_iter(found.iter().map(key_of));

        let mut changes = Vec::new();
        for found in found {
            let held = state.alarms.get(&key_of(&found));
            if held.is_none_or(|it| !it.is_raised()) {
                changes.push(with_record(found, state).record(AlarmEvent::Raised));
            }
        }
        let mut absent_since = std::mem::take(&mut self.absent_since);
        for (key, held) in state.alarms.iter().filter(|(_, it)| it.device_id.is_none()) {
            let mut alarm = AlarmStatus::clone(held);
            let is_unknown = match alarm.kind {
                AlarmKind::Offline => self.offline_since.contains_key(&alarm.process),
                AlarmKind::Receiver | AlarmKind::TimeStamp => false,
                _ => findings.silent.contains(&alarm.process),
            };
            if let Some(change) = alarm.end_shelf(time) {
                changes.push(change);
            } else if alarm.is_raised() && !present.contains(key) && !is_unknown {
                let since = absent_since.remove(key).unwrap_or(cx.now);
                self.absent_since.insert(key.clone(), since);
                if cx.now - since >= CLEAR_AFTER {
                    alarm.clear();
                    changes.push(alarm.record(AlarmEvent::Cleared));
                }
            }
        }
        changes
    }

    /// A bench that has joined and never linked has no instruments to worry about.
    fn find_offline(
        &mut self,
        silent: &BTreeSet<Name>,
        online: &BTreeSet<Name>,
        cx: Context,
    ) -> Vec<Alarm> {
        let benches = cx.state.benches.iter();
        let benches = benches.filter_map(|(name, bench)| match bench.fork {
            Some(_) => Some((name, FORKED)),
            None => (bench.chain.is_some() && !online.contains(name)).then_some((name, BENCH)),
        });
        let members = cx.state.roster.members.keys();
        let members = members.filter(|name| silent.contains(*name));
        let away = benches.chain(members.map(|name| (name, MEMBER)));
        let mut earlier = std::mem::take(&mut self.offline_since);
        let mut alarms = Vec::new();
        for (name, absence) in away {
            let since = earlier.remove(name).unwrap_or(cx.now);
            self.offline_since.insert(name.clone(), since);
            if cx.now - since >= absence.alarm_after {
                alarms.push(Alarm {
                    kind: AlarmKind::Offline,
                    part: String::new(),
                    process: name.clone(),
                    message: absence.message.to_owned(),
                    remedy: absence.remedy.to_owned(),
                });
            }
        }
        alarms
    }
}
