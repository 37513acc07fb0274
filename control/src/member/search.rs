//! Searches and tables: who sees what, and how fresh the answer is.

mod draft;
mod readings;
mod runs;
mod signatures;
mod tables;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_evidence::lacking;
use fabric_facade::methods::{MAX_SEARCH_LIMIT, SearchCoverage, SearchEvidence, SearchPage};
use fabric_facade::{AdminRequest, Handler, invalid_param, unknown_device};
use fabric_schemas::{Code, DeviceId, MhsError, Name, Timestamp};
use futures::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::timeout;

pub use self::tables::Tables;
use super::collector::Collector;
use super::misspelt;
use super::notices::Notices;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::search::Search;
use crate::store::{Record, StoreError};

const SEARCHES_AT_ONCE: usize = 4;
const SLOT_WITHIN: Duration = Duration::from_secs(10);
/// A survey or a list goes on with the next page after this long.
const WORK_FOR_A_PAGE: Duration = Duration::from_secs(2);
const MAX_STATUSES: usize = 7;
/// An index that is further behind than this is said to be indexing.
const MAX_UNINDEXED: u64 = 2048;

/// Whose receipts a caller sees.
struct Reader {
    caller: Caller,
    control: DeviceId,
    /// The cluster's own receipts speak of every device, so they take what an export takes.
    reads_all: bool,
}

impl Reader {
    fn sees(&self, device: &DeviceId) -> bool {
        match *device == self.control {
            true => self.reads_all,
            false => self.caller.may_read(device),
        }
    }
}

#[derive(Clone)]
pub struct Searches {
    cluster: Arc<Cluster>,
    collector: Collector,
    notices: Arc<Notices>,
    search: Search,
    slots: Arc<Semaphore>,
}

impl Searches {
    pub fn new(
        cluster: &Arc<Cluster>,
        collector: &Collector,
        notices: &Arc<Notices>,
        search: &Search,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            collector: collector.clone(),
            notices: notices.clone(),
            search: search.clone(),
            slots: Arc::new(Semaphore::new(SEARCHES_AT_ONCE)),
        }
    }

    fn reader(&self, caller: &Caller) -> Reader {
        let directory = self.cluster.state().directory;
        let control = self.cluster.endpoint_id.control_device();
        let reads_all = directory
            .keys()
            .chain([&control])
            .all(|id| caller.may_read(id));
        Reader {
            caller: caller.clone(),
            control,
            reads_all,
        }
    }

    /// The benches of the devices that the reader sees, or of `only` that one.
    fn benches(&self, reader: &Reader, only: Option<&DeviceId>) -> BTreeSet<Name> {
        let directory = self.cluster.state().directory;
        let wanted = |id: &&DeviceId| only.is_none_or(|only| only == *id) && reader.sees(id);
        (directory.keys().filter(wanted).filter_map(DeviceId::bench)).collect()
    }

    /// Gathers what was receipted before the call, so that callers find what they just did.
    /// Returns whether this member may be behind, and the benches that could not be asked.
    async fn collect_recent(&self, benches: BTreeSet<Name>) -> (bool, Vec<Name>) {
        if self.cluster.authority().is_err() {
            return (true, benches.into_iter().collect());
        }
        let own = async {
            self.notices.record_now().await;
            self.cluster.catch_up(CATCH_UP_WITHIN).await
        };
        let theirs = (benches.into_iter())
            .map(async |bench| (!self.collector.collect(&bench).await).then_some(bench));
        let (own, theirs) = tokio::join!(timeout(CATCH_UP_WITHIN, own), join_all(theirs));
        let stale = !own.is_ok_and(|caught_up| caught_up.is_ok());
        let pending: Vec<_> = theirs.into_iter().flatten().collect();
        if !pending.is_empty() && !stale {
            self.collector.collect_from_members().await;
        }
        (stale, pending)
    }

    /// As [`Self::collect_recent`], with what may be missing in words.
    async fn gaps(&self, benches: BTreeSet<Name>) -> Vec<String> {
        let (stale, pending) = self.collect_recent(benches).await;
        let member = &self.cluster.name;
        let gaps = [
            stale.then(|| format!("{member} could not reach a quorum, and may be behind")),
            (!pending.is_empty()).then(|| lacking(&pending)),
        ];
        gaps.into_iter().flatten().collect()
    }

    /// What to say of the query's names, if it finds nothing.
    fn hints(&self, reader: &Reader, query: &SearchEvidence) -> Vec<String> {
        let state = self.cluster.state();
        let seen = (state.directory.keys().chain([&reader.control])).filter(|id| reader.sees(id));
        let paths: Vec<_> = seen.map(DeviceId::path).collect();
        let device = query.device_id.as_ref();
        let device = device.and_then(|id| misspelt::unknown_device(id.path(), &paths));
        let principal =
            (query.principal.as_ref()).filter(|_| reader.caller.principal.is_operator());
        let principal = principal.and_then(|id| misspelt::unknown_principal(id, &state));
        device.into_iter().chain(principal).collect()
    }

    /// The highest `seq` to look at: the cursor's, or else the newest.
    fn top(&self, cursor: Option<u64>) -> Result<u64, MhsError> {
        let last_seq = self.cluster.state().facility()?.head.seq;
        if cursor.is_some_and(|top| top > last_seq) {
            let message = format!("the cursor is past this member's last receipt, {last_seq}");
            let remedy = "Try again, or at the member that gave the cursor.";
            return Err(MhsError::new(Code::Unavailable, message).remedy(remedy));
        }
        Ok(cursor.unwrap_or(last_seq))
    }

    /// Does `work` on the record, once one of the few slots for that is free.
    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Record, &Search) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, MhsError> {
        let slot = timeout(SLOT_WITHIN, self.slots.clone().acquire_owned()).await;
        let busy = || MhsError::new(Code::Overloaded, "the member is busy with other searches");
        let slot = slot.ok().and_then(Result::ok).ok_or_else(busy)?;
        let search = self.search.clone();
        let working = move |record: &Record| {
            // The slot lasts as long as the work, even if the caller has gone.
            let _slot = slot;
            work(record, &search)
        };
        self.cluster.with_record(working).await
    }
}

impl Handler<SearchEvidence> for Searches {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        query: SearchEvidence,
    ) -> Result<SearchPage, MhsError> {
        check(&query)?;
        let reader = self.reader(request.caller);
        if let Some(hidden) = query.device_id.as_ref().filter(|id| !reader.sees(id)) {
            return Err(unknown_device(hidden));
        }
        let (stale, pending) = match query.cursor {
            None => {
                let benches = self.benches(&reader, query.device_id.as_ref());
                self.collect_recent(benches).await
            }
            Some(_) => (false, Vec::new()),
        };
        let (top, last_seq) = (self.top(query.cursor)?, self.top(None)?);
        let restricted = !reader.reads_all;
        let mut hints = match query.cursor {
            None => self.hints(&reader, &query),
            Some(_) => Vec::new(),
        };
        let paging = self.read(move |record, search| {
            search.page(record, &query, &|device| reader.sees(device), top)
        });
        let page = paging.await?;
        if !page.receipts.is_empty() {
            hints.clear();
        }
        tracing::debug!(steps = page.steps, found = page.receipts.len(), "searched");
        Ok(SearchPage {
            receipts: page.receipts,
            cursor: page.cursor,
            coverage: SearchCoverage {
                endpoint_id: self.cluster.endpoint_id.clone(),
                member: self.cluster.name.clone(),
                first_seq: page.first_seq.unwrap_or(last_seq + 1),
                last_seq,
                indexed_seq: page.indexed_seq.unwrap_or_default(),
                indexing: (page.indexed_seq).is_none_or(|seq| seq + MAX_UNINDEXED < last_seq),
                restricted,
                stale,
                pending,
                hints,
            },
        })
    }
}

fn check(query: &SearchEvidence) -> Result<(), MhsError> {
    if (query.limit).is_some_and(|limit| !(1..=MAX_SEARCH_LIMIT).contains(&limit)) {
        let cause = format!("from 1 to {MAX_SEARCH_LIMIT} receipts");
        return Err(invalid_param("limit", &cause));
    }
    if query.statuses.len() > MAX_STATUSES {
        return Err(invalid_param("statuses", "name each status once"));
    }
    if let Some(status) = query.statuses.iter().find(|it| it.is_in_progress()) {
        let cause = format!("the record holds only outcomes, and `{status}` is none");
        return Err(invalid_param("statuses", &cause));
    }
    check_times(query.since, query.until)
}

fn check_times(since: Option<Timestamp>, until: Option<Timestamp>) -> Result<(), MhsError> {
    if let Some((since, until)) = since.zip(until).filter(|(a, b)| a >= b) {
        let cause = format!("{until} is not after `since`, {since}");
        return Err(invalid_param("until", &cause));
    }
    Ok(())
}
