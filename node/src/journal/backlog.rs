//! What the log holds and the database does not yet, in a form that answers the frequent questions.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use fabric_schemas::DeviceId;
use fabric_schemas::chain::Link;

use super::entry::Group;
use super::{Chained, CommandKey, Filing, Record};

/// For each device, command ids of which the database holds none: those around the present time.
pub type Gaps = HashMap<DeviceId, Range<u128>>;

#[derive(Default)]
pub struct Backlog {
    /// Each with its size in the log.
    groups: VecDeque<(Arc<Group>, usize)>,
    bytes: usize,
    receipts: VecDeque<(Link, Arc<str>)>,
    outcomes: HashMap<CommandKey, (u64, Filing)>,
    /// The newest group with receipts of earlier chains, which only the database looks up.
    inherits: Option<u64>,
    gaps: Gaps,
}

/// What is known of a command id without reading the disk.
pub enum Known {
    Unseen,
    Outcome(Chained),
    /// The database may have a receipt. If not, this one counts.
    Unless(Option<Chained>),
    /// The database must first take the backlog.
    Nothing,
}

impl Backlog {
    pub fn new(gaps: Gaps) -> Self {
        Self {
            gaps,
            ..Self::default()
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn groups(&self) -> impl DoubleEndedIterator<Item = &Arc<Group>> {
        self.groups.iter().map(|(group, _)| group)
    }

    pub fn push(&mut self, group: Group, links: &[Option<Link>], bytes: usize) {
        for (record, link) in group.records.iter().zip(links) {
            match (record, link) {
                (Record::Receipt(filed), Some(link)) => {
                    self.receipts.push_back((*link, filed.body.clone()));
                    let is_free = || !self.outcomes.contains_key(&filed.key);
                    if filed.filing == Filing::Outcome || filed.filing == Filing::Stop && is_free()
                    {
                        (self.outcomes).insert(filed.key.clone(), (link.seq, filed.filing));
                    }
                }
                (Record::Inherited(_), _) => self.inherits = Some(group.number),
                _ => {}
            }
        }
        self.bytes += bytes;
        self.groups.push_back((Arc::new(group), bytes));
    }

    /// The database now holds the groups up to `number`, whose last receipt is `seq`.
    pub fn drop_through(&mut self, number: u64, seq: u64, gaps: Gaps) {
        while let Some((_, bytes)) = self.groups.pop_front_if(|(it, _)| it.number <= number) {
            self.bytes -= bytes;
        }
        while self
            .receipts
            .pop_front_if(|(it, _)| it.seq <= seq)
            .is_some()
        {}
        self.outcomes.retain(|_, (at, _)| *at > seq);
        self.inherits.take_if(|at| *at <= number);
        self.gaps.extend(gaps);
    }

    pub fn is_unseen(&self, key: &CommandKey) -> bool {
        let is_fresh = (self.gaps.get(&key.0)).is_some_and(|gap| gap.contains(&key.1.as_u128()));
        is_fresh && self.inherits.is_none() && !self.outcomes.contains_key(key)
    }

    pub fn outcome(&self, key: &CommandKey) -> Known {
        let own = self.outcomes.get(key);
        let receipt = own.and_then(|(seq, _)| self.after(seq - 1)?.next());
        match (receipt, own) {
            (Some(receipt), Some((_, Filing::Outcome))) => Known::Outcome(receipt),
            _ if self.inherits.is_some() => Known::Nothing,
            _ if self.is_unseen(key) => Known::Unseen,
            (stop, _) => Known::Unless(stop),
        }
    }

    /// The receipts after `seq`. None if the first of them is not here.
    pub fn after(&self, seq: u64) -> Option<impl Iterator<Item = Chained>> {
        let skipped = (seq + 1).checked_sub(self.receipts.front()?.0.seq)?;
        let receipts = self
            .receipts
            .range((skipped as usize).min(self.receipts.len())..);
        Some(receipts.map(|(link, body)| Chained {
            link: *link,
            body: body.to_string(),
        }))
    }
}
