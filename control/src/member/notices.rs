//! This member's own refusals and alerts, on their way into the facility chain.
//!
//! A refused caller does not wait for the commit. The first refusal is proposed at once, and those
//! that follow within a second are counted, so a flood costs a few receipts a second for each
//! principal. The first of each kind is on this member's disk before its caller is answered, so a
//! crash can only lower a count.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_access::quota::AuditEvent;
use fabric_control_core::acts::correct_dates;
use fabric_control_core::state::{Change, Proposal};
use fabric_control_methods::runtime::NoticeLog;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, CommandId, Labels, MhsError, ReceiptId, Timestamp, json};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::recorder::Recorder;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::store::FileStore;

const REFUSED: &str = "x-cap.labfabric.refused.v1";
const PAUSE: Duration = Duration::from_secs(1);
/// Kinds of refusal that are told apart for one principal. The rest are counted together.
const MAX_KINDS: usize = 16;
const MAX_COMMAND_IDS: usize = 16;
const WRITES_AT_ONCE: usize = 32;
/// A refusal is answered after this long even if the disk has not taken it.
const STORE_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct Held {
    /// By the principal's id.
    counted: BTreeMap<String, Vec<Tally>>,
    /// Receipts whose count is final, and that are not known to be committed.
    taken: Vec<Proposal>,
}

#[derive(Clone, Serialize)]
struct Tally {
    /// Fixed from the start, so that the disk's copy and the final one are recorded once.
    #[serde(skip)]
    receipt_id: ReceiptId,
    #[serde(skip)]
    by: Principal,
    #[serde(skip)]
    labels: Labels,
    /// The first of its kind.
    #[serde(flatten)]
    notice: AuditEvent,
    /// Of the first few.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    command_ids: BTreeSet<CommandId>,
    count: u64,
    /// How many of them were of other kinds, for which there was no room.
    #[serde(skip_serializing_if = "is_zero")]
    unlike: u64,
    first_at: Timestamp,
    last_at: Timestamp,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

fn are_alike(one: &AuditEvent, other: &AuditEvent) -> bool {
    let kind = |error: &MhsError| (error.code.clone(), error.details.get("reason").cloned());
    match (one, other) {
        (
            AuditEvent::Refusal {
                method,
                device_id,
                capability_id,
                error,
                ..
            },
            AuditEvent::Refusal {
                method: other_method,
                device_id: other_device,
                capability_id: other_capability,
                error: other_error,
                ..
            },
        ) => {
            (method, device_id, capability_id) == (other_method, other_device, other_capability)
                && kind(error) == kind(other_error)
        }
        _ => one == other,
    }
}

impl Held {
    /// Whether it is the first of its kind.
    fn add(&mut self, by: &Principal, labels: Labels, notice: AuditEvent, now: Timestamp) -> bool {
        let command_id = match &notice {
            AuditEvent::Refusal { command_id, .. } => *command_id,
            AuditEvent::Alert { .. } => None,
        };
        let tallies = self.counted.entry(by.id.clone()).or_default();
        let is_refusal = |notice: &AuditEvent| matches!(notice, AuditEvent::Refusal { .. });
        let alike = tallies
            .iter()
            .position(|tally| tally.labels == labels && are_alike(&tally.notice, &notice));
        let overflow = (tallies.iter().rposition(|tally| is_refusal(&tally.notice)))
            .filter(|_| tallies.len() >= MAX_KINDS && is_refusal(&notice));
        match alike.or(overflow) {
            Some(place) => {
                let tally = &mut tallies[place];
                tally.count += 1;
                tally.unlike += u64::from(alike.is_none());
                tally.last_at = now;
                if alike.is_some() && tally.command_ids.len() < MAX_COMMAND_IDS {
                    tally.command_ids.extend(command_id);
                }
                false
            }
            None => {
                tallies.push(Tally {
                    receipt_id: ReceiptId::generate(),
                    by: by.clone(),
                    labels,
                    notice,
                    command_ids: command_id.into_iter().collect(),
                    count: 1,
                    unlike: 0,
                    first_at: now,
                    last_at: now,
                });
                true
            }
        }
    }
}

pub struct Notices {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    file_store: FileStore,
    held: Mutex<Held>,
    /// Held by whoever is committing them. True if an attempt at `taken` may have gone through.
    in_doubt: tokio::sync::Mutex<bool>,
    news: Notify,
    /// How often `held` has gained or lost a receipt, and how much of that the disk has seen.
    version: watch::Sender<u64>,
    stored: watch::Sender<u64>,
}

impl Notices {
    /// With those that the member held when it last ended.
    pub fn resume(cluster: &Arc<Cluster>, file_store: &FileStore) -> Self {
        let taken = file_store.notices().unwrap_or_else(|error| {
            tracing::error!(%error, "the refusals that were not yet committed cannot be read");
            Vec::new()
        });
        let news = Notify::new();
        news.notify_one();
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            file_store: file_store.clone(),
            in_doubt: (!taken.is_empty()).into(),
            held: Mutex::new(Held {
                taken,
                ..Held::default()
            }),
            news,
            version: watch::Sender::default(),
            stored: watch::Sender::default(),
        }
    }

    pub fn note(&self, by: &Principal, notice: AuditEvent) {
        // A refusal has the labels of its session, unless that is another principal's.
        let sessions = self.cluster.state().sessions;
        let session = match &notice {
            AuditEvent::Refusal { session_id, .. } => session_id.as_ref(),
            AuditEvent::Alert { .. } => None,
        };
        let own = session
            .and_then(|id| sessions.get(id))
            .filter(|it| it.principal == *by);
        let labels = own.map(|it| it.labels.clone()).unwrap_or_default();
        let mut held = self.held.lock();
        if held.add(by, labels, notice, self.cluster.wall()) {
            self.version.send_modify(|version| *version += 1);
        }
        self.news.notify_one();
    }

    /// Waits until every kind that has been noted is on disk.
    pub async fn stored(&self) {
        let version = *self.version.borrow();
        let mut stored = self.stored.subscribe();
        let _late = timeout(STORE_WITHIN, stored.wait_for(|stored| *stored >= version)).await;
    }

    pub async fn keep_recording(self: Arc<Self>) {
        loop {
            self.news.notified().await;
            self.record_now().await;
            sleep(PAUSE).await;
        }
    }

    pub async fn keep_stored(self: Arc<Self>) {
        let mut changes = self.version.subscribe();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            let version = *changes.borrow_and_update();
            let Held { counted, mut taken } = self.held.lock().clone();
            taken.extend(counted.values().flatten().map(|it| self.proposal_of(it)));
            let file_store = self.file_store.clone();
            if let Ok(Err(error)) = spawn_blocking(move || file_store.put_notices(&taken)).await {
                tracing::warn!(%error, "a crash would now lose this member's latest refusals");
            }
            self.stored.send_replace(version);
        }
    }

    /// Before the member ends: the disk does not have its latest counts.
    pub async fn record_before_exit(&self) {
        let recording = async {
            // The first round may only repeat what was taken earlier.
            self.record_now().await;
            self.record_now().await;
        };
        if timeout(CATCH_UP_WITHIN, recording).await.is_err() {
            tracing::warn!("with no quorum, this member's latest refusals wait for its next start");
        }
        self.version.send_modify(|version| *version += 1);
        self.stored().await;
    }

    /// With no quorum, what was taken waits, and later notices go on being counted.
    pub async fn record_now(&self) {
        let mut in_doubt = self.in_doubt.lock().await;
        // Catching up tells a member that has just started the facility's time.
        if !self.cluster.knows_time() && self.cluster.catch_up(CATCH_UP_WITHIN).await.is_err() {
            return self.news.notify_one();
        }
        let mut taken = self.held.lock().taken.clone();
        if *in_doubt {
            self.news.notify_one();
            // After a long partition, only the record still knows which of them were committed.
            if self.cluster.catch_up(CATCH_UP_WITHIN).await.is_err() {
                return;
            }
            for proposal in std::mem::take(&mut taken) {
                if let Some(receipt) = &proposal.receipt
                    && self.recorder.link_of(receipt.id).await.is_none()
                {
                    taken.push(proposal);
                }
            }
        } else {
            taken = self.take_counted();
            if taken.is_empty() {
                return;
            }
        }
        *in_doubt = true;
        let now = self.cluster.wall();
        let taken = Vec::from_iter(taken.into_iter().map(|it| with_correct_dates(it, now)));
        let write =
            async |proposal: Proposal| self.cluster.write(&proposal).await.err().map(|_| proposal);
        let failed = stream::iter(taken).map(write).buffered(WRITES_AT_ONCE);
        let failed = Vec::from_iter(failed.collect::<Vec<_>>().await.into_iter().flatten());
        *in_doubt = !failed.is_empty();
        self.held.lock().taken = failed;
        self.version.send_modify(|version| *version += 1);
        if *in_doubt {
            self.news.notify_one();
        }
    }

    /// Makes the counts final.
    fn take_counted(&self) -> Vec<Proposal> {
        let mut held = self.held.lock();
        for tally in std::mem::take(&mut held.counted).into_values().flatten() {
            if let AuditEvent::Alert { limit, soft } = tally.notice {
                tracing::warn!(principal = tally.by.id, %limit, soft, "past a soft threshold");
            }
            held.taken.push(self.proposal_of(&tally));
        }
        held.taken.clone()
    }

    fn proposal_of(&self, tally: &Tally) -> Proposal {
        let input = json::to_value(tally);
        let mut receipt = match &tally.notice {
            AuditEvent::Alert { .. } => {
                self.recorder.receipt(&tally.by, CapabilityId::ALERT, input)
            }
            AuditEvent::Refusal { error, .. } => {
                let mut receipt = self.recorder.receipt(&tally.by, REFUSED, input);
                receipt.status = Status::Rejected;
                receipt.error = Some(error.clone().redacted());
                receipt.vendor.fabric.labels = tally.labels.clone();
                receipt
            }
        };
        receipt.receipt_id = tally.receipt_id;
        Proposal::recorded(Change::Note, &receipt)
    }
}

fn with_correct_dates(proposal: Proposal, now: Timestamp) -> Proposal {
    let body = proposal.receipt.as_ref().map_or("", |it| &it.body);
    let Ok(mut receipt) = serde_json::from_str::<Receipt>(body) else {
        return proposal;
    };
    match correct_dates(&mut receipt, now) {
        true => Proposal::recorded(proposal.change, &receipt),
        false => proposal,
    }
}

#[async_trait]
impl NoticeLog for Notices {
    fn note(&self, by: &Principal, notice: AuditEvent) {
        Notices::note(self, by, notice);
    }

    async fn stored(&self) {
        Notices::stored(self).await;
    }
}

#[cfg(test)]
mod tests {
    use fabric_schemas::Code;
    use fabric_schemas::principal::PrincipalKind;

    use super::*;

    #[test]
    fn a_flood_of_refusals_is_counted_in_bounded_room() {
        let mut held = Held::default();
        let by = Principal::new("agent:a", PrincipalKind::Agent);
        for n in 0..10_000 {
            let (method, error) = (
                format!("m{}", n % 100),
                MhsError::new(Code::Forbidden, "no"),
            );
            let notice = AuditEvent::Refusal {
                method,
                device_id: None,
                capability_id: None,
                command_id: Some(CommandId::generate()),
                session_id: None,
                error,
            };
            held.add(&by, Labels::default(), notice, Timestamp::from_ms(n));
        }
        let tallies = &held.counted["agent:a"];
        assert_eq!((tallies.len(), tallies[0].count), (MAX_KINDS, 100));
        assert_eq!(tallies.iter().map(|tally| tally.count).sum::<u64>(), 10_000);
        assert_eq!(tallies[MAX_KINDS - 1].unlike, 8400);
        assert_eq!(tallies[0].command_ids.len(), MAX_COMMAND_IDS);
    }

    #[test]
    fn refusals_of_different_capabilities_are_recorded_apart_with_their_command_ids() {
        let mut held = Held::default();
        let by = Principal::new("agent:a", PrincipalKind::Agent);
        let refused = [CapabilityId::CONFIGURE, CapabilityId::CALIBRATE].map(|class| {
            let id = CommandId::generate();
            let notice = AuditEvent::Refusal {
                method: "mhs.command".to_owned(),
                device_id: None,
                capability_id: Some(CapabilityId::literal(class)),
                command_id: Some(id),
                session_id: None,
                error: MhsError::new(Code::Forbidden, "no"),
            };
            held.add(&by, Labels::default(), notice, Timestamp::default());
            (class, id)
        });
        let recorded = json::to_value(&held.counted["agent:a"]);
        for (place, (class, id)) in refused.into_iter().enumerate() {
            assert_eq!(recorded[place]["capability_id"], class);
            assert_eq!(recorded[place]["command_ids"], json::to_value(&[id]));
        }
    }
}
