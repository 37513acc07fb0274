//! The bench's chain against the facility's record: finding a fork, starting a new chain from
//! what earlier ones did, learning what they add later, and forgetting what has been archived.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_link::Uplink;
use fabric_node_core::{Event, Recovery};
use fabric_proto::bench::Lineage;
use fabric_proto::{LineageCursor, LineagePage, Question};
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError, RawJson};
use tokio::time::{sleep, timeout};

use super::Bench;
use crate::journal::{CommandKey, Continuity, Record, View};
use crate::stranded::{RecordedEnds, Stranded, place_of};

const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A fork is reported again, because a restored cluster may have forgotten it.
const REMIND_EVERY: Duration = Duration::from_secs(60);
const FORGET_EVERY: Duration = Duration::from_secs(3600);
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// How many stranded receipts are held in memory at once.
const ADOPT_AT_ONCE: usize = 1024;
const WHY_FORKED: &str = fabric_node_core::Continuity::WHY_FORKED;

/// What a running bench has read of the earlier chains in the record.
#[derive(Clone, Default)]
struct Seen {
    /// The last `seq`, by the holder's place in a [`LineageCursor`].
    read_to: BTreeMap<usize, u64>,
    ends: RecordedEnds,
    /// The record has been found to hold every receipt that the bench has inherited.
    lacks_nothing: bool,
}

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
        if from == LineageCursor::default() && !self.passes(uplink.recorded().await?).await? {
            self.fork();
            return Ok(());
        }
        let page: Option<LineagePage> = uplink.consult(&Question::Inherit(from)).await?;
        let Some(page) = page else {
            let alarms = uplink.consult(&Question::Alarms).await?;
            self.submit(Event::InheritedAlarms(alarms));
            self.go_on(Continuity::Whole).await;
            return Ok(());
        };
        let next = page.next;
        self.take_over(page, from == LineageCursor::default()).await;
        self.go_on(Continuity::Inheriting(next)).await;
        Ok(())
    }

    async fn take_over(&self, page: LineagePage, is_first: bool) {
        let journal = &self.context.journal;
        let (receipts, claims) = claims_in(page.receipts);
        // Ledgers go first. A crash between the two counts a page's use twice, never not at all.
        self.submit(Event::Inherited {
            receipts,
            ended_at: page.ended_at,
            is_first,
        });
        while (journal.submit(Record::Inherited(claims.clone())).await).is_err() {
            sleep(RETRY_AFTER).await;
        }
    }

    /// Earlier chains can grow after this one has begun, from a former journal or a merged backup.
    /// So the bench looks at them again on every new link, and after every hand-over.
    pub async fn keep_inheriting(&self, uplink: &Uplink) {
        let context = &self.context;
        let (mut members, mut continuity) = (uplink.members(), context.continuity.subscribe());
        let mut seen = Seen::default();
        context.handed_over.notified().await;
        loop {
            let is_whole = |it: &Continuity| *it == Continuity::Whole;
            let _its_sender_is_ours = continuity.wait_for(is_whole).await.is_ok();
            context.journal.until_sound().await;
            let has_failed = self.inherit_again(uplink, &mut seen).await.is_err();
            tokio::select! {
                // After a restore or a hand-over, the chains may stand in another order.
                () = context.handed_over.notified() => seen = Seen::default(),
                Ok(()) = members.changed() => {}
                () = sleep(LOOK_AGAIN_AFTER), if has_failed => {}
            }
        }
    }

    async fn inherit_again(&self, uplink: &Uplink, seen: &mut Seen) -> Result<(), MhsError> {
        let mut holder = 0;
        loop {
            let seq = seen.read_to.get(&holder).copied().unwrap_or(0);
            let question = Question::Inherit(LineageCursor { holder, seq });
            let page: Option<LineagePage> = uplink.consult(&question).await?;
            let Some(page) = page else { break };
            let end = page.receipts.last().and_then(parse);
            let end = end.and_then(|it| place_of(&it));
            let (next, ended_at) = (page.next, page.ended_at);
            self.take_news(page).await?;
            let read_to = end.map_or(next.seq.max(seq), |(_, seq)| seq);
            seen.read_to.insert(holder, read_to);
            seen.ends.seqs.extend(end);
            (holder, seen.ends.ended_at) = (next.holder, ended_at);
        }
        if !seen.lacks_nothing {
            seen.lacks_nothing = self.count_stranded(seen.ends.clone()).await? == 0;
        }
        Ok(())
    }

    async fn count_stranded(&self, after: RecordedEnds) -> Result<u64, MhsError> {
        let (journal, ends) = (&self.context.journal, after.clone());
        let own = journal.chain();
        let counting = journal.read(move |view| view.stranded(own, &ends, 0));
        let (count, _) = counting.await?;
        *self.context.stranded.lock() = (count > 0).then_some(Stranded { count, after });
        if count > 0 {
            tracing::error!(
                receipts = count,
                "ALARM: the record has lost receipts of earlier chains"
            );
        }
        Ok(count)
    }

    /// Writes the stranded receipts into this chain, and returns how many there were. Each then
    /// answers for its command, so a repeat after a crash takes only the rest.
    pub(super) async fn adopt_stranded(&self) -> Result<u64, MhsError> {
        let Some(Stranded { count, after }) = self.context.stranded.lock().clone() else {
            return Ok(0);
        };
        let journal = &self.context.journal;
        let (own, mut adopted) = (journal.chain(), 0);
        while adopted < count {
            let ends = after.clone();
            let page = journal.read(move |view| view.stranded(own, &ends, ADOPT_AT_ONCE));
            let (_, receipts) = page.await?;
            if receipts.is_empty() {
                break;
            }
            adopted += receipts.len() as u64;
            self.submit(Event::Recovery(Recovery::Adopted(receipts)));
            journal.submit(Record::Checkpoint).await?;
        }
        *self.context.stranded.lock() = None;
        Ok(adopted)
    }

    /// Takes those receipts of a page that the journal has not heard of. So no use is counted twice,
    /// and an outcome that has been settled stays settled.
    pub async fn take_news(&self, mut page: LineagePage) -> Result<(), MhsError> {
        let (journal, all) = (&self.context.journal, std::mem::take(&mut page.receipts));
        let news = move |view: &View| {
            let mut news = Vec::new();
            for raw in all {
                let Some(receipt) = parse(&raw).filter(|it| it.status != Status::Rejected) else {
                    continue;
                };
                let settles =
                    receipt.vendor.reconciles.is_some() && receipt.status != Status::Unknown;
                let held = view.outcome(&receipt.device_id, receipt.command_id)?;
                if held.is_none_or(|it| settles && it.receipt.status == Status::Unknown) {
                    news.push(raw);
                }
            }
            Ok(news)
        };
        page.receipts = journal.read(news).await?;
        // What a damaged journal lacks is for its recovery to count.
        if !journal.is_sound() {
            return Err(fabric_node_core::damaged());
        }
        if !page.receipts.is_empty() {
            let receipts = page.receipts.len();
            self.take_over(page, false).await;
            tracing::warn!(
                receipts,
                "the bench has inherited more from its earlier chains"
            );
        }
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

fn parse(raw: &RawJson) -> Option<Receipt> {
    serde_json::from_str(raw.get()).ok()
}

/// Those of an earlier chain's receipts that hold their command ids: for the core, and for the journal.
pub(super) fn claims_in(page: Vec<RawJson>) -> (Vec<Receipt>, Vec<(CommandKey, String)>) {
    let claim = |raw: RawJson| {
        let receipt = parse(&raw)?;
        let key = (receipt.device_id.clone(), receipt.command_id);
        (receipt.status != Status::Rejected).then(|| (receipt, (key, raw.get().to_owned())))
    };
    page.into_iter().filter_map(claim).unzip()
}
