//! Puts the answer to a query together, from parts that come in any order. Its memory is bounded
//! by the size of that answer and of one part.

use std::collections::BTreeMap;

use fabric_schemas::history::{Bucket, History, Point, Selection};
use fabric_schemas::manifest::Quality;
use fabric_schemas::{Code, MhsError, Timestamp};

use crate::table::{Cell, Entry, Table};

pub struct Collector {
    /// Its `until` falls once a page is full.
    selection: Selection,
    bucket_ms: u64,
    /// The resource and the unit of what has been added.
    source: Option<(String, Option<String>)>,
    points: Vec<Point>,
    is_full: bool,
    /// By their start.
    buckets: BTreeMap<Timestamp, Bucket>,
    incomplete: Vec<String>,
}

impl Collector {
    pub fn new(selection: Selection) -> Self {
        let span_ms = selection
            .until
            .as_ms()
            .saturating_sub(selection.since.as_ms());
        Self {
            bucket_ms: span_ms.div_ceil(selection.count.max(1).into()).max(1),
            selection,
            source: None,
            points: Vec::new(),
            is_full: false,
            buckets: BTreeMap::new(),
            incomplete: Vec::new(),
        }
    }

    /// What is still wanted.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    /// Whether samples from `first` to `last` could be part of the answer.
    pub fn wants(&self, first: Timestamp, last: Timestamp) -> bool {
        first < self.selection.until && last >= self.selection.since
    }

    pub fn add(&mut self, table: &Table) -> Result<(), MhsError> {
        for (series, entries) in table.iter() {
            let wanted = self.selection.since..self.selection.until;
            let mut entries = entries
                .iter()
                .filter(|it| wanted.contains(&it.at))
                .peekable();
            let Some(first) = entries
                .peek()
                .filter(|_| series.is_selected_by(&self.selection))
            else {
                continue;
            };
            self.note_source(&series.resource, &series.unit, first.at)?;
            if self.selection.is_reduced {
                self.reduce(entries)?;
                continue;
            }
            self.points.extend(entries.map(|entry| Point {
                at: entry.at,
                value: entry.cell.to_json(),
                quality: entry.quality,
            }));
            self.trim_page();
        }
        Ok(())
    }

    /// Adds another collector's answer to the same query.
    pub fn merge(&mut self, other: History) -> Result<(), MhsError> {
        let first = other.samples.first().map(|it| it.at);
        let first = first.or(other.buckets.first().map(|it| it.at));
        if let Some((resource, at)) = other.resource.as_ref().zip(first) {
            self.note_source(resource.as_str(), &other.unit, at)?;
        }
        self.points.extend(other.samples);
        if let Some(next) = other.next {
            self.end_page_at(next);
        }
        self.trim_page();
        for bucket in other.buckets {
            self.add_bucket(bucket);
        }
        self.incomplete.extend(other.incomplete);
        Ok(())
    }

    pub fn note_incomplete(&mut self, why: String) {
        if !self.incomplete.contains(&why) {
            self.incomplete.push(why);
        }
    }

    pub fn finish(mut self) -> History {
        self.points.sort_by_key(|it| it.at);
        let (resource, unit) = self.source.unzip();
        History {
            device_id: self.selection.device_id,
            resource: (self.selection.resource).or(resource.and_then(|it| it.parse().ok())),
            field: self.selection.field,
            unit: unit.flatten(),
            samples: self.points,
            buckets: self.buckets.into_values().collect(),
            next: self.is_full.then_some(self.selection.until),
            incomplete: self.incomplete,
        }
    }

    /// An answer has one unit. Numbers in two would be compared and averaged as if they were alike.
    fn note_source(
        &mut self,
        resource: &str,
        unit: &Option<String>,
        at: Timestamp,
    ) -> Result<(), MhsError> {
        let (known_resource, known_unit) =
            (self.source).get_or_insert_with(|| (resource.to_owned(), unit.clone()));
        if known_resource != resource {
            let cause = format!("the field is in {known_resource} and in {resource}; name one");
            return Err(refusal("resource", &cause));
        }
        if known_unit != unit {
            let [known, unit] = [&*known_unit, unit].map(|it| it.as_deref().unwrap_or("no unit"));
            let cause = format!(
                "the field has samples in {known}, and at {at} in {unit}; ask for a time with one unit"
            );
            return Err(refusal("since", &cause));
        }
        Ok(())
    }

    /// A page ends with all the samples of its last millisecond, so the next repeats and skips none.
    fn trim_page(&mut self) {
        let limit = self.selection.count.max(1) as usize;
        if self.points.len() > limit {
            self.points.sort_by_key(|it| it.at);
            let end = Timestamp::from_ms(self.points[limit - 1].at.as_ms() + 1);
            if self.points.last().is_some_and(|it| it.at >= end) {
                self.end_page_at(end);
            }
        }
    }

    /// There are samples from then on, which the page has no room for.
    fn end_page_at(&mut self, next: Timestamp) {
        self.is_full = true;
        self.selection.until = next.min(self.selection.until);
        self.points.retain(|it| it.at < self.selection.until);
    }

    /// Neighbours mostly share a bucket, which is then looked up once.
    fn reduce<'a>(&mut self, entries: impl Iterator<Item = &'a Entry>) -> Result<(), MhsError> {
        let mut open: Option<Bucket> = None;
        for entry in entries {
            if matches!(entry.cell, Cell::Text(_)) {
                let cause = "words have no mean; ask for their samples";
                return Err(refusal("points", cause));
            }
            let part = self.bucket_of_one(entry);
            if let Some(whole) = open.as_mut().filter(|it| it.at == part.at) {
                join(whole, &part);
            } else if let Some(finished) = open.replace(part) {
                self.add_bucket(finished);
            }
        }
        if let Some(last) = open {
            self.add_bucket(last);
        }
        Ok(())
    }

    /// The first sample after a gap stands for no time. It gets a millisecond, so that a bucket with
    /// no other sample has a mean.
    fn bucket_of_one(&self, entry: &Entry) -> Bucket {
        let number = (entry.cell.number()).filter(|_| entry.quality != Quality::Bad);
        let span_ms = entry.at.as_ms().saturating_sub(entry.since.as_ms());
        Bucket {
            at: self.start_of_bucket(entry.at),
            min: number,
            mean: number,
            max: number,
            count: number.is_some().into(),
            gaps: number.is_none().into(),
            covered_ms: number.map_or(0, |_| span_ms.clamp(1, self.bucket_ms)),
        }
    }

    fn start_of_bucket(&self, at: Timestamp) -> Timestamp {
        let since_ms = self.selection.since.as_ms();
        let index = at.as_ms().saturating_sub(since_ms) / self.bucket_ms;
        Timestamp::from_ms(since_ms + index * self.bucket_ms)
    }

    fn add_bucket(&mut self, part: Bucket) {
        let at = self.start_of_bucket(part.at);
        match self.buckets.get_mut(&at) {
            Some(whole) => join(whole, &part),
            None => drop(self.buckets.insert(at, Bucket { at, ..part })),
        }
    }
}

fn join(whole: &mut Bucket, part: &Bucket) {
    whole.count += part.count;
    whole.gaps += part.gaps;
    whole.covered_ms += part.covered_ms;
    let share = part.covered_ms as f64 / whole.covered_ms as f64;
    whole.min = combine(whole.min, part.min, f64::min);
    whole.max = combine(whole.max, part.max, f64::max);
    whole.mean = combine(whole.mean, part.mean, |a, b| a + (b * share - a * share));
}

fn combine(a: Option<f64>, b: Option<f64>, both: impl FnOnce(f64, f64) -> f64) -> Option<f64> {
    match (a, b) {
        (Some(a), Some(b)) => Some(both(a, b)),
        _ => a.or(b),
    }
}

fn refusal(param: &str, cause: &str) -> MhsError {
    MhsError::new(Code::InvalidParams, format!("`{param}`: {cause}")).detail("param", param)
}
