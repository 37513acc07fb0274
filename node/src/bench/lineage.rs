//! The bench's chain against the facility's record: finding a fork, starting a new chain from
//! what earlier ones did, and forgetting what has been archived.

use std::time::Duration;

use fabric_link::Uplink;
use fabric_node_core::Event;
use fabric_proto::bench::Lineage;
use fabric_proto::{LineageCursor, LineagePage, Question};
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError, RawJson};
use tokio::time::{sleep, timeout};

use super::Bench;
use crate::journal::{CommandKey, Continuity, Record};

const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A fork is reported again, because a restored cluster may have forgotten it.
const REMIND_EVERY: Duration = Duration::from_secs(60);
const FORGET_EVERY: Duration = Duration::from_secs(3600);
const WHY_FORKED: &str = fabric_node_core::Continuity::WHY_FORKED;

impl Bench {
    /// Whether the journal continues the record. If not, the bench is latched from now on.
    pub(super) async fn compare(&self, lineage: Lineage) -> Result<bool, MhsError> {
        let is_own = lineage.chain == self.context.journal.chain();
        if lineage.is_forked || !is_own {
            self.fork();
        } else if let Some(incident) = self.context.journal.incident() {
            // A recovery makes it continue the record. Until an operator agrees, the core refuses
            // commands. After that, those of the cluster must wait until the record has been read.
            if !incident.awaits_operator() {
                let message = "the bench has yet to read the facility's record after its damage";
                return Err(MhsError::new(Code::DeviceNotReady, message));
            }
        } else if !self.passes(lineage.head).await? {
            self.fork();
        } else {
            // Without a quorum, this is how a bench that has just started learns what is recorded.
            self.context.recorded.send_if_modified(|known| {
                let is_later = lineage.head.seq > known.seq;
                *known = if is_later { lineage.head } else { *known };
                is_later
            });
        }
        Ok(*self.context.continuity.borrow() != Continuity::Forked)
    }

    /// What the journal has forgotten contradicts nothing.
    async fn passes(&self, head: Head) -> Result<bool, MhsError> {
        let journal = &self.context.journal;
        let passes = journal.read(move |view| {
            Ok(head.seq < view.floor()?.seq || view.head_at(head.seq)? == Some(head))
        });
        match passes.await? {
            false if !journal.is_sound() => Err(fabric_node_core::damaged()),
            passes => Ok(passes),
        }
    }

    pub fn fork(&self) {
        self.submit(Event::Continuity(Continuity::Forked.for_core()));
        self.context.continuity.send_replace(Continuity::Forked);
    }

    /// Does whatever the journal's continuity calls for, for as long as the bench runs.
    pub async fn tend_lineage(&self, uplink: &Uplink) {
        let mut changes = self.context.continuity.subscribe();
        loop {
            let continuity = *changes.borrow_and_update();
            let (done, next_in) = match continuity {
                _ if continuity != Continuity::Forked && !self.context.journal.is_sound() => {
                    (Ok(()), RETRY_AFTER)
                }
                Continuity::Inheriting(from) => (self.inherit(uplink, from).await, RETRY_AFTER),
                Continuity::Whole => (self.forget_archived(uplink).await, FORGET_EVERY),
                Continuity::Forked => (self.report_fork(uplink).await, REMIND_EVERY),
            };
            let mut members = uplink.members();
            match done {
                Ok(()) => drop(timeout(next_in, changes.changed()).await),
                Err(_) => drop(timeout(RETRY_AFTER * 4, members.changed()).await),
            }
        }
    }

    async fn report_fork(&self, uplink: &Uplink) -> Result<(), MhsError> {
        let record = Record::Continuity(Continuity::Forked);
        let kept = self.context.journal.submit(record);
        // A retired bench is never heard. Its retries must not each write to the journal.
        let mut members = uplink.members();
        while uplink
            .consult::<()>(&Question::Forked(WHY_FORKED.to_owned()))
            .await
            .is_err()
        {
            drop(timeout(RETRY_AFTER * 4, members.changed()).await);
        }
        tracing::error!(
            "ALARM: this bench stays latched until `labfabric bench replace`: {WHY_FORKED}"
        );
        kept.await
    }

    /// Takes one page of the earlier chains: their command ids, unknown outcomes and budget use.
    async fn inherit(&self, uplink: &Uplink, from: LineageCursor) -> Result<(), MhsError> {
        let journal = &self.context.journal;
        if from == LineageCursor::default() && !self.passes(uplink.recorded().await?).await? {
            self.fork();
            return Ok(());
        }
        let page: Option<LineagePage> = uplink.consult(&Question::Inherit(from)).await?;
        let Some(page) = page else {
            self.go_on(Continuity::Whole).await;
            return Ok(());
        };
        let (receipts, claims) = claims_in(page.receipts);
        // Ledgers go first. A crash between the two counts a page's use twice, never not at all.
        self.submit(Event::Inherited {
            receipts,
            ended_at: page.ended_at,
            is_first: from == LineageCursor::default(),
        });
        while (journal.submit(Record::Inherited(claims.clone())).await).is_err() {
            sleep(RETRY_AFTER).await;
        }
        self.go_on(Continuity::Inheriting(page.next)).await;
        Ok(())
    }

    /// Makes `next` durable, and then acts on it, unless the chain has forked.
    pub(super) async fn go_on(&self, next: Continuity) {
        while (self.context.journal.submit(Record::Continuity(next)).await).is_err() {
            sleep(RETRY_AFTER).await;
        }
        self.submit(Event::Continuity(next.for_core()));
        let go_on =
            |it: &mut Continuity| *it != Continuity::Forked && std::mem::replace(it, next) != next;
        self.context.continuity.send_if_modified(go_on);
    }

    async fn forget_archived(&self, uplink: &Uplink) -> Result<(), MhsError> {
        let journal = &self.context.journal;
        let archived: u64 = uplink.consult(&Question::Archived).await?;
        // Only what the facility holds of this very journal may go.
        let recorded = uplink.recorded().await?;
        if archived > recorded.seq || !self.passes(recorded).await? {
            return Ok(());
        }
        let mut floor = None;
        loop {
            journal.submit(Record::Forget(archived)).await?;
            let reached = journal.read(|view| view.floor()).await?;
            if floor.replace(reached) == Some(reached) {
                return Ok(());
            }
        }
    }
}

/// Those of an earlier chain's receipts that hold their command ids: for the core, and for the journal.
pub(super) fn claims_in(page: Vec<RawJson>) -> (Vec<Receipt>, Vec<(CommandKey, String)>) {
    let claim = |raw: RawJson| {
        let receipt = serde_json::from_str::<Receipt>(raw.get()).ok()?;
        let key = (receipt.device_id.clone(), receipt.command_id);
        (receipt.status != Status::Rejected).then(|| (receipt, (key, raw.get().to_owned())))
    };
    page.into_iter().filter_map(claim).unzip()
}
