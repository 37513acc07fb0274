//! The bench's chain against the facility's record: finding a fork, starting a new chain from
//! what earlier ones did, and forgetting what has been archived.

use std::time::Duration;

use fabric_link::Uplink;
use fabric_node_core::Event;
use fabric_proto::bench::Lineage;
use fabric_proto::{LineageCursor, LineagePage, Question};
use fabric_schemas::MhsError;
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::{Receipt, Status};
use tokio::time::{sleep, timeout};

use super::Bench;
use crate::journal::{Continuity, Record};

const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A fork is reported again, because a restored cluster may have forgotten it.
const REMIND_EVERY: Duration = Duration::from_secs(60);
const FORGET_EVERY: Duration = Duration::from_secs(3600);
const WHY_FORKED: &str = fabric_node_core::Continuity::WHY_FORKED;

impl Bench {
    /// Whether the journal continues the record. If not, the bench is latched from now on.
    pub(super) async fn compare(&self, lineage: Lineage) -> Result<bool, MhsError> {
        let is_own = lineage.chain == self.context.journal.chain();
        if lineage.is_forked || !is_own || !self.passes(lineage.head).await? {
            self.fork();
        }
        Ok(*self.context.continuity.borrow() != Continuity::Forked)
    }

    /// What the journal has forgotten contradicts nothing.
    async fn passes(&self, head: Head) -> Result<bool, MhsError> {
        let journal = &self.context.journal;
        journal
            .read(move |view| {
                Ok(head.seq < view.floor()?.seq || view.head_at(head.seq)? == Some(head))
            })
            .await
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
        let record = Record::Continuity(Continuity::Forked, Vec::new());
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
        let (mut next, mut claims) = (Continuity::Whole, Vec::new());
        if let Some(page) = page {
            next = Continuity::Inheriting(page.next);
            let mut receipts = Vec::new();
            for raw in page.receipts {
                let receipt = serde_json::from_str::<Receipt>(raw.get()).ok();
                if let Some(receipt) = receipt.filter(|it| it.status != Status::Rejected) {
                    let key = (receipt.device_id.clone(), receipt.command_id);
                    claims.push((key, raw.get().to_owned()));
                    receipts.push(receipt);
                }
            }
            // Ledgers go first. A crash between the two counts a page's use twice, never not at all.
            self.submit(Event::Inherited {
                receipts,
                ended_at: page.ended_at,
                is_first: from == LineageCursor::default(),
            });
        }
        while (journal
            .submit(Record::Continuity(next, claims.clone()))
            .await)
            .is_err()
        {
            sleep(RETRY_AFTER).await;
        }
        self.submit(Event::Continuity(next.for_core()));
        let go_on =
            |it: &mut Continuity| *it != Continuity::Forked && std::mem::replace(it, next) != next;
        self.context.continuity.send_if_modified(go_on);
        Ok(())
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
