//! The bench's chain against the facility's record: finding a fork, starting a new chain from
//! what earlier ones did, and forgetting what has been archived.

use std::time::Duration;

use fabric_link::Uplink;
use fabric_proto::bench::Lineage;
use fabric_proto::{Bookmark, Inheritance, Question};
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, MhsError};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Bench;
use crate::context::Context;
use crate::journal::{Continuity, Entry};

const STOP_WITHIN: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A fork is reported again, because a restored cluster may have forgotten it.
const REMIND_EVERY: Duration = Duration::from_secs(60);
const FORGET_EVERY: Duration = Duration::from_secs(3600);
const WHY_FORKED: &str = "it was retired, or its disk was wiped, restored or cloned, so its journal does not continue the record";

impl Continuity {
    /// A journal that has forgotten command ids would let a retry act again.
    pub fn check(self) -> Result<(), MhsError> {
        match self {
            Self::Whole => Ok(()),
            Self::Forked => Err(MhsError::new(
                Code::DeviceOffline,
                format!("the bench is refused: {WHY_FORKED}"),
            )
            .reason("fork")
            .remedy("An operator must start a new chain for it with `labfabric bench replace`.")),
            Self::Inheriting(_) => {
                let message =
                    "the bench's journal is new, and has yet to read the facility's record";
                Err(MhsError::new(Code::DeviceNotReady, message).reason("inheriting"))
            }
        }
    }
}

impl Context {
    pub async fn check_continuity(&self, deadline: Instant) -> Result<(), MhsError> {
        let mut continuity = self.continuity.subscribe();
        let settled = continuity.wait_for(|it| !matches!(it, Continuity::Inheriting(_)));
        drop(timeout_at(deadline, settled).await);
        self.continuity.borrow().check()
    }
}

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
        if self.context.continuity.send_replace(Continuity::Forked) != Continuity::Forked {
            self.stop_unasked("the bench does not continue its chain in the facility's record");
        }
    }

    fn stop_unasked(&self, reason: &str) {
        let order = StopOrder::new(self.context.principal(), reason, self.context.now());
        for device in self.devices() {
            drop(device.stop(&order, None, Instant::now() + STOP_WITHIN));
        }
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
        let entry = Entry::continuity(Continuity::Forked, Vec::new());
        let mut kept = self.context.journal.submit(entry, None);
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
        kept.written().await
    }

    /// Takes one page of the earlier chains: their command ids, unknown outcomes and budget use.
    async fn inherit(&self, uplink: &Uplink, from: Bookmark) -> Result<(), MhsError> {
        let journal = &self.context.journal;
        if from == Bookmark::default() && !self.passes(uplink.recorded().await?).await? {
            self.fork();
            return Ok(());
        }
        let page: Option<Inheritance> = uplink.consult(&Question::Inherit(from)).await?;
        let (mut next, mut claims) = (Continuity::Whole, Vec::new());
        if let Some(page) = page {
            if from == Bookmark::default() {
                self.stop_unasked("the bench has begun a new chain; check the instrument");
            }
            next = Continuity::Inheriting(page.next);
            for raw in page.receipts {
                let receipt = serde_json::from_str::<Receipt>(raw.get()).ok();
                let Some(receipt) = receipt.filter(|it| it.status != Status::Rejected) else {
                    continue;
                };
                if let Ok(device) = self.device(&receipt.device_id) {
                    let is_dated = !receipt.vendor.fabric.clock_unsynchronised;
                    let age_ms = if is_dated {
                        millis(page.ended_at.since(receipt.accepted_at))
                    } else {
                        0
                    };
                    let (contract, now_ms) = (&device.rules.contract, journal.running_ms());
                    device.update(|live| {
                        live.ledger_mut()
                            .inherit(contract, &receipt, age_ms, now_ms)
                    });
                }
                claims.push(((receipt.device_id, receipt.command_id), raw));
            }
        }
        // Ledgers go first. A crash between the two counts a page's use twice, never not at all.
        for device in self.devices() {
            device.update(|live| device.file(live, Entry::checkpoint()));
        }
        while journal
            .submit(Entry::continuity(next, claims.clone()), None)
            .written()
            .await
            .is_err()
        {
            sleep(RETRY_AFTER).await;
        }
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
            journal
                .submit(Entry::forget(archived), None)
                .written()
                .await?;
            let reached = journal.read(|view| view.floor()).await?;
            if floor.replace(reached) == Some(reached) {
                return Ok(());
            }
        }
    }
}
