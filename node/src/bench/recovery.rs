//! What a bench does about damage: it latches, raises an alarm, and recovers once an operator agrees.
//!
//! A recovery reads the facility's record as a new chain does, its own chain included. It fills the
//! journal's gaps from that, and has the core recount budgets and unknown outcomes. Without the
//! record it does the last part alone, and the rest as soon as the cluster is back.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_evidence::{MAX_BATCH_BYTES, MAX_BATCH_RECEIPTS};
use fabric_link::Uplink;
use fabric_node_core::{Event, Mending, Recovery};
use fabric_proto::bench::{RecoveryOrder, RecoveryReport};
use fabric_proto::{LineageCursor, LineagePage, Question};
use fabric_schemas::alarm::{Alarm, AlarmKind, AlarmStatus};
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, CommandId, DeviceId, MhsError, Object, RawJson, Timestamp, json};
use fabric_telemetry::metrics::low_disk;
use serde_json::json;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::lineage::claims_in;
use super::{Bench, unanswered};
use crate::journal::{Consent, Continuity, Counts, DATABASE, Incident, Record, RecordedSpan};

/// How many operators' orders may wait for the one that is being carried out.
const MAX_WAITING: usize = 8;
/// How often a bench that went on without the record tries to reach it.
const RETRY_EVERY: Duration = Duration::from_secs(1);
/// The same, after an attempt that reached the record and failed. It may have read all the files.
const AFTER_FAILURE: Duration = Duration::from_secs(10);

/// The facility's record, as far as a recovery needs it.
#[async_trait]
pub trait FacilityRecord: Send + Sync {
    /// The end of this bench's chain.
    async fn end(&self) -> Result<Head, MhsError>;
    /// The next receipts under this bench's name. Its own chain comes last.
    async fn page(&self, from: LineageCursor) -> Result<Option<LineagePage>, MhsError>;
    /// Its devices' alarms. The receipts that set them may have been archived.
    async fn alarms(&self) -> Result<Vec<AlarmStatus>, MhsError> {
        Ok(Vec::new())
    }
}

#[async_trait]
impl FacilityRecord for Uplink {
    async fn end(&self) -> Result<Head, MhsError> {
        self.recorded().await
    }

    async fn page(&self, from: LineageCursor) -> Result<Option<LineagePage>, MhsError> {
        self.consult(&Question::Recall(from)).await
    }

    async fn alarms(&self) -> Result<Vec<AlarmStatus>, MhsError> {
        self.consult(&Question::Alarms).await
    }
}

type Request = (
    RecoveryOrder,
    oneshot::Sender<Result<RecoveryReport, MhsError>>,
);

/// Orders are carried out one at a time, and to their end even if their caller leaves.
pub struct Orders(mpsc::Sender<Request>, Mutex<mpsc::Receiver<Request>>);

impl Default for Orders {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_WAITING);
        Self(sender, Mutex::new(receiver))
    }
}

impl Bench {
    /// Its own alarms, and those of its devices.
    pub fn alarm_list(&self) -> Vec<AlarmStatus> {
        let mut alarms = AlarmStatus::of_findings(self.alarms(), self.context.clock.now());
        alarms.extend(self.inspect(|core| core.alarms()));
        alarms
    }

    /// What is wrong with the bench itself.
    pub fn alarms(&self) -> Vec<Alarm> {
        let (journal, name) = (&self.context.journal, &self.context.name);
        let alarm = |part, message, remedy| Alarm {
            kind: AlarmKind::Damage,
            process: name.clone(),
            part,
            message,
            remedy,
        };
        let recover = format!("`labfabric bench recover {name} --reason R`");
        let of_journal = journal.incident().map(|incident| {
            let remedy = match *self.context.continuity.borrow() {
                Continuity::Forked => {
                    format!("Its chain cannot go on. Run `labfabric bench replace {name}`.")
                }
                _ if incident.awaits_operator() => {
                    format!("The bench is latched. Check its disk, and run {recover}.")
                }
                _ => "It goes on without the facility's record. Bring the cluster back.".to_owned(),
            };
            alarm(String::new(), incident.message, remedy)
        });
        let remedy = format!("Members serve their own copies. Check the disk, and run {recover}.");
        let artifacts = journal.damaged_artifacts().into_iter();
        let of_artifacts =
            artifacts.map(|it| alarm(Alarm::part_for(&it.file), it.to_string(), remedy.clone()));
        let remedy = "Check the instruments, their budgets and their lockouts. Then move that \
                      journal's folder out of the data folder, keep it, and restart the bench.";
        let losses = self.context.former_losses.lock().clone().into_iter();
        let of_former = losses
            .map(|(folder, message)| alarm(Alarm::part_for(&folder), message, remedy.to_owned()));
        let stranded = self.context.stranded.lock().as_ref().map(|it| it.count);
        let of_stranded = stranded.map(|count| {
            let message = format!(
                "the record has lost receipts of this bench's earlier chains, and {DATABASE} has \
                 only unsealed copies: {count} in all"
            );
            let remedy = format!(
                "Look for the old bench's data folder, or a newer backup. If there is none, {recover} puts the copies in the record."
            );
            alarm("stranded".to_owned(), message, remedy)
        });
        let of_certificate = crate::opc_ua::alarm(&self.context);
        let of_history = (self.context.history.as_ref()).and_then(|it| it.alarm(name));
        let of_disk = (self.context.folder.as_ref()).and_then(|folder| low_disk(name, folder));
        (of_journal
            .into_iter()
            .chain(of_former)
            .chain(of_stranded)
            .chain(of_artifacts)
            .chain(self.witness_alarm())
            .chain(of_history)
            .chain(of_disk)
            .chain(of_certificate))
        .collect()
    }

    pub(super) async fn recover(&self, order: RecoveryOrder) -> Result<RecoveryReport, MhsError> {
        let (tell, recovered) = oneshot::channel();
        (self.recoveries.0.try_send((order, tell)))
            .map_err(|_| MhsError::new(Code::Overloaded, "the bench is recovering already"))?;
        recovered.await.map_err(|_| unanswered())?
    }

    /// Does whatever damage calls for, for as long as the bench runs.
    pub async fn tend_damage(&self, record: &dyn FacilityRecord) {
        tokio::join!(self.latch_on_damage(), self.carry_out_orders(record));
    }

    async fn latch_on_damage(&self) {
        let mut incidents = self.context.journal.incidents();
        loop {
            let incident = incidents.borrow_and_update().clone();
            if let Some(incident) = incident.filter(Incident::awaits_operator) {
                self.submit(Event::Recovery(Recovery::Damaged));
                tracing::error!(
                    "ALARM: {}; the bench stays latched until `labfabric bench recover`",
                    incident.message
                );
                // Whatever it writes, the journal first rebuilds its files.
                drop(self.context.journal.submit(Record::Checkpoint));
            }
            if incidents.changed().await.is_err() {
                return;
            }
        }
    }

    async fn carry_out_orders(&self, record: &dyn FacilityRecord) {
        let mut orders = self.recoveries.1.lock().await;
        loop {
            if let Ok(Some((order, tell))) = timeout(RETRY_EVERY, orders.recv()).await {
                let _unless_it_has_left = tell.send(self.carry_out(order, record).await);
            } else if let Some(incident) = self.context.journal.incident()
                && let Some(consent) = incident.consent.clone()
                && *self.context.continuity.borrow() != Continuity::Forked
                && record.end().await.is_ok()
                && let Err(error) = self.mend(&incident, consent, Some(record)).await
            {
                tracing::warn!(%error, "the journal has yet to be brought into line with the record");
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    async fn carry_out(
        &self,
        order: RecoveryOrder,
        record: &dyn FacilityRecord,
    ) -> Result<RecoveryReport, MhsError> {
        let journal = &self.context.journal;
        let mut report = RecoveryReport::default();
        if let Some(incident) = journal.incident() {
            let consent = Consent {
                incident: incident.found_at,
                by: order.by,
                reason: order.reason,
                // Ids that were made since an earlier consent are new.
                at: (incident.consent.as_ref()).map_or(order.ordered_at, |it| it.at),
                has_record: false,
            };
            let record = (!order.without_record).then_some(record);
            let counts = self.mend(&incident, consent, record).await?;
            (report.restored, report.lost) = (counts.restored, counts.lost);
            (report.moved, report.was_damaged) = (counts.moved, true);
        }
        report.adopted = self.adopt_stranded().await?;
        report.artifacts_set_aside = journal.set_artifacts_aside().await?;
        Ok(report)
    }

    /// It changes nothing that doing it again would change further, so a crash needs no repair.
    async fn mend(
        &self,
        incident: &Incident,
        mut consent: Consent,
        record: Option<&dyn FacilityRecord>,
    ) -> Result<Counts, MhsError> {
        let journal = &self.context.journal;
        if *self.context.continuity.borrow() == Continuity::Forked {
            Continuity::Forked.for_core().check()?;
        }
        self.submit(Event::Recovery(Recovery::Begun));
        // It is written only once damaged files have been rebuilt, which settles the incident's times.
        journal.submit(Record::Checkpoint).await?;
        let mut ended_at = journal
            .incident()
            .map_or(incident.ended_at, |it| it.ended_at);
        let counts = match record {
            Some(record) => self.take_from_record(record, &mut ended_at).await?,
            None => Counts::default(),
        };
        // Once commands are taken again, an intent in the journal is of one that is running.
        let intents = match incident.awaits_operator() {
            true => journal.read(|view| view.recover()).await?.bench.intents,
            false => Vec::new(),
        };
        // Those commands may have acted, so they count against budgets too.
        let open = intents.iter().map(|it| Receipt::clone(&it.receipt));
        self.recount(open.collect(), ended_at);
        self.recount_own_chain(ended_at).await?;

        consent.has_record = record.is_some();
        let mending = Mending {
            settled: self.settled_unknowns(incident.awaits_operator()).await?,
            intents,
            report: report_of(incident, &consent, counts),
            by: consent.by.clone(),
        };
        self.submit(Event::Recovery(Recovery::Mended(Box::new(mending))));
        let accepted = journal.accept(consent).await;
        if accepted.is_err() && journal.incident().is_some_and(|it| it.awaits_operator()) {
            self.submit(Event::Recovery(Recovery::Damaged));
        }
        accepted?;
        tracing::warn!(
            ?counts,
            with_record = record.is_some(),
            "the bench has recovered"
        );
        Ok(counts)
    }

    async fn take_from_record(
        &self,
        record: &dyn FacilityRecord,
        ended_at: &mut Timestamp,
    ) -> Result<Counts, MhsError> {
        let journal = &self.context.journal;
        let mut end = record.end().await.map_err(needs_record)?;
        let mut archived = end.seq;
        journal.begin_recall().await?;
        let mut from = LineageCursor::default();
        while let Some(page) = record.page(from).await.map_err(needs_record)? {
            (from, *ended_at) = (page.next, page.ended_at.max(*ended_at));
            let (mut own, mut earlier) = (Vec::new(), Vec::new());
            for raw in page.receipts {
                let receipt: Receipt = serde_json::from_str(raw.get()).map_err(not_a_receipt)?;
                match receipt.evidence {
                    Some(link) if receipt.vendor.fabric.chain == Some(journal.chain()) => {
                        own.push((link, body_of(&raw, link)?));
                    }
                    _ => earlier.push(raw),
                }
            }
            archived = (own.first()).map_or(archived, |(first, _)| archived.min(first.seq - 1));
            // A member may have added receipts that it held for the bench.
            if let Some((last, _)) = own.last().filter(|(last, _)| last.seq > end.seq) {
                (end.seq, end.digest) = (last.seq, last.digest);
            }
            journal.recall(own).await?;
            let (receipts, claims) = claims_in(earlier);
            if !claims.is_empty() {
                journal.submit(Record::Inherited(claims)).await?;
                self.recount(receipts, *ended_at);
            }
        }
        let alarms = record.alarms().await.map_err(needs_record)?;
        self.submit(Event::InheritedAlarms(alarms));
        let counts = journal.merge(RecordedSpan { archived, end }).await?;
        // A journal that was still new has now read all that it had to.
        self.go_on(Continuity::Whole).await;
        Ok(counts)
    }

    fn recount(&self, receipts: Vec<Receipt>, ended_at: Timestamp) {
        self.submit(Event::Recovery(Recovery::Receipts { receipts, ended_at }));
    }

    async fn recount_own_chain(&self, ended_at: Timestamp) -> Result<(), MhsError> {
        let mut seq = 0;
        loop {
            let page = self.context.journal.read(move |view| {
                let page = view.after(seq, MAX_BATCH_RECEIPTS, MAX_BATCH_BYTES)?;
                let receipts = page.iter().map(|it| Ok(it.recorded()?.receipt));
                let receipts: Result<Vec<_>, crate::journal::JournalError> = receipts.collect();
                Ok((page.last().map(|it| it.link.seq), receipts?))
            });
            let (Some(last), mut receipts) = page.await? else {
                self.submit(Event::Recovery(Recovery::Recounted));
                return Ok(());
            };
            receipts.retain(|it| it.status != Status::Rejected);
            self.recount(receipts, ended_at);
            seq = last;
        }
    }

    /// An old ledger may list unknown outcomes that have been settled since, or whose receipts are
    /// lost. Nobody could resolve those, so they would hold their device for good.
    async fn settled_unknowns(
        &self,
        or_lost: bool,
    ) -> Result<Vec<(DeviceId, CommandId)>, MhsError> {
        let ledgers: Vec<_> = self.inspect(|core| {
            let devices = core.devices();
            (devices.map(|it| (it.installed.id().clone(), it.ledger.clone()))).collect()
        });
        let mut settled = Vec::new();
        for (device, ledger) in ledgers {
            let names = Vec::from_iter([device.clone()].into_iter().chain(ledger.former_ids));
            for command in ledger.unsettled.iter().map(|it| it.command_id) {
                let outcome = self.context.journal.first_outcome(&names, command).await?;
                if outcome.map_or(or_lost, |it| it.receipt.status != Status::Unknown) {
                    settled.push((device.clone(), command));
                }
            }
        }
        Ok(settled)
    }
}

/// The text that was hashed, from a receipt as its caller was given it.
fn body_of(raw: &RawJson, link: Link) -> Result<Arc<str>, MhsError> {
    let mut members: Object = serde_json::from_str(raw.get()).map_err(not_a_receipt)?;
    members.remove("evidence");
    let body = json::canonical(&members);
    match link.prev_digest.chained(&body) == link.digest {
        true => Ok(body.into()),
        false => Err(not_a_receipt("it does not match its digest")),
    }
}

/// The input of the receipts that record a recovery.
fn report_of(incident: &Incident, consent: &Consent, counts: Counts) -> serde_json::Value {
    let mut report = json!({
        "reason": consent.reason,
        "damage": incident.message,
        "found_at": incident.found_at,
    });
    if consent.has_record {
        report["receipts"] = json::to_value(&counts);
    }
    report
}

fn not_a_receipt(cause: impl std::fmt::Display) -> MhsError {
    let message = format!("a receipt from the facility's record cannot be used: {cause}");
    MhsError::new(Code::ChainBroken, message)
}

fn needs_record(cause: MhsError) -> MhsError {
    let message = format!(
        "the bench cannot read the facility's record: {}",
        cause.message
    );
    MhsError::new(Code::Unavailable, message)
        .reason("no_record")
        .remedy(
            "Bring the cluster back and try again. If that cannot wait, add `--without-record`.",
        )
}
