//! Which calls make a row.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::call::{Nature, Source};
use crate::survey::{Entry, Shape};
use crate::{MAX_RECEIPTS, TableError};

/// Over all rows, a receipt counting once for each that does not share its list with the last.
const MAX_REFERENCES: usize = 8 * MAX_RECEIPTS;

/// One point, as the numbers of its receipts.
pub struct Row {
    /// From 1.
    pub run: u64,
    /// The calls that were made for this point, in order.
    pub own: Box<[u64]>,
    /// Other calls that bear on it, such as the write of an outer loop.
    pub around: Arc<[u64]>,
    /// Of all those receipts.
    pub bytes: usize,
}

#[derive(Default)]
pub struct Points {
    pub rows: Vec<Row>,
    /// In the order in which the rows first have them.
    pub shapes: Vec<Arc<Shape>>,
    /// The names of steps that one row has twice, by different routes.
    pub ambiguous_steps: BTreeSet<String>,
    known_shapes: BTreeSet<Arc<Shape>>,
    runs: u64,
    references: usize,
}

impl Points {
    /// A row for each pass that has no loop inside it. `steps` are in the plan's order.
    pub fn add_plan(&mut self, steps: &[Entry]) -> Result<(), TableError> {
        self.runs += 1;
        self.add_pass(steps, 0, &[], &[])
    }

    /// The `steps` of one pass, `depth` loops deep. What came `before` it is on all of its rows.
    /// What comes `after` it, with no row of its own, is on the last.
    fn add_pass(
        &mut self,
        steps: &[Entry],
        depth: usize,
        before: &[&Entry],
        after: &[&Entry],
    ) -> Result<(), TableError> {
        let Some(last_inner) = steps.iter().rposition(|it| pass_of(it, depth).is_some()) else {
            return self.push(&Vec::from_iter(steps), &[before, after].concat());
        };
        let (steps, trailing) = steps.split_at(last_inner + 1);
        let after: Vec<_> = trailing.iter().chain(after.iter().copied()).collect();
        let mut before = before.to_vec();
        let mut groups = (steps.chunk_by(|a, b| pass_of(a, depth) == pass_of(b, depth))).peekable();
        while let Some(group) = groups.next() {
            match pass_of(&group[0], depth) {
                None => before.extend(group),
                Some(_) if groups.peek().is_some() => {
                    self.add_pass(group, depth + 1, &before, &[])?;
                }
                Some(_) => self.add_pass(group, depth + 1, &before, &after)?,
            }
        }
        Ok(())
    }

    /// A script says nothing of its loops. A point is some changes and the measurements that
    /// follow them, and has the earlier writes that still hold. `calls` are in the script's order.
    pub fn add_script(
        &mut self,
        calls: &[Entry],
        interruptions: &[&Entry],
    ) -> Result<(), TableError> {
        self.runs += u64::from(calls.iter().any(|it| it.shape.nature != Nature::Reset));
        let (mut point, mut settings) = (Vec::<&Entry>::new(), Settings::default());
        // A cut came after every call that its device's chain has before it.
        let earliest = |cut: &Entry| calls.iter().rposition(|call| precedes(call, cut));
        let cuts = (interruptions.iter()).filter_map(|cut| Some((earliest(cut)?, *cut)));
        let cuts = Vec::from_iter(cuts);
        let cuts_before = |next: usize| {
            let possible = cuts.iter().filter(move |(earliest, _)| earliest + 1 < next);
            possible.map(|(_, cut)| *cut)
        };
        for (place, call) in calls.iter().enumerate() {
            // A change that was refused and is tried again makes no point of its own.
            if point
                .iter()
                .all(|it| it.shape.nature != Nature::Measurement)
            {
                point.retain(|it| !(it.shape.is_refused && it.shape.source == call.shape.source));
            }
            if point.iter().any(|earlier| ends_point(earlier, call)) {
                self.push(&point, &settings.around(&point, cuts_before(place)))?;
                point.clear();
            }
            settings.note(call);
            if call.shape.nature != Nature::Reset {
                point.push(call);
            }
        }
        self.push(&point, &settings.around(&point, cuts_before(calls.len())))
    }

    fn push(&mut self, own: &[&Entry], around: &[&Entry]) -> Result<(), TableError> {
        if own.is_empty() {
            return Ok(());
        }
        let mut routes = BTreeMap::new();
        for Entry { shape, .. } in around.iter().chain(own) {
            if let Source::Step { name, route } = &shape.source
                && routes
                    .insert(name, route)
                    .is_some_and(|other| other != route)
            {
                self.ambiguous_steps.insert(name.clone());
            }
            if self.known_shapes.insert(shape.clone()) {
                self.shapes.push(shape.clone());
            }
        }
        let numbers: Vec<_> = around.iter().map(|it| it.seq).collect();
        let shared = self.rows.last().filter(|last| *last.around == *numbers);
        self.references += own.len() + shared.map_or(numbers.len(), |_| 0);
        if self.references > MAX_REFERENCES {
            return Err(TableError::TooLong);
        }
        let row = Row {
            run: self.runs,
            own: own.iter().map(|it| it.seq).collect(),
            around: shared.map_or_else(|| numbers.into(), |last| last.around.clone()),
            bytes: around.iter().chain(own).map(|it| it.bytes).sum(),
        };
        self.rows.push(row);
        Ok(())
    }
}

/// The loop at `depth` around a step, and the pass. None for a step outside it.
fn pass_of(step: &Entry, depth: usize) -> Option<(&String, &u64)> {
    step.shape.loops.get(depth).zip(step.context.get(depth))
}

/// Whether `call` cannot be in one row with an `earlier` call.
fn ends_point(earlier: &Entry, call: &Entry) -> bool {
    let (first, second) = (&*earlier.shape, &*call.shape);
    let changes_after_measuring =
        first.nature == Nature::Measurement && second.nature != Nature::Measurement;
    let is_empty = |shape: &Shape| shape.fields().next().is_none();
    let share_a_field = || first.fields().any(|a| second.fields().any(|b| a == b));
    let repeats =
        first.source == second.source && (is_empty(first) || is_empty(second) || share_a_field());
    let mut labels = earlier.context.chunks_exact(2);
    let labels_differ =
        labels.any(|a| (call.context.chunks_exact(2)).any(|b| a[0] == b[0] && a[1] != b[1]));
    second.nature == Nature::Reset || changes_after_measuring || repeats || labels_differ
}

/// The script's last write of each field.
#[derive(Default)]
struct Settings<'a> {
    /// Each with its place among the script's writes.
    writes: BTreeMap<(&'a Source, &'a str), (usize, &'a Entry)>,
    count: usize,
}

impl<'a> Settings<'a> {
    fn note(&mut self, call: &'a Entry) {
        let shape = &*call.shape;
        match shape.nature {
            Nature::Setting => {
                self.count += 1;
                for field in shape.fields() {
                    (self.writes).insert((&shape.source, field), (self.count, call));
                }
            }
            Nature::Reset if !shape.is_refused => self.forget(call),
            _ => {}
        }
    }

    fn forget(&mut self, reset: &Entry) {
        (self.writes).retain(|_, (_, write)| !precedes(write, reset));
    }

    /// The writes that hold at a point, beside its own, and the interruptions that ended others.
    ///
    /// The script did not number an interruption, so between two calls to its device only clocks
    /// can tell which point it came before. That decides where cells begin to be empty, and never
    /// what stands in one.
    fn around(
        &mut self,
        point: &[&'a Entry],
        interruptions: impl Iterator<Item = &'a Entry>,
    ) -> Vec<&'a Entry> {
        let ended_at = point.last().map(|it| it.ended_at);
        let mut cuts = Vec::new();
        for cut in interruptions {
            let mut writes = self.writes.values();
            if Some(cut.ended_at) < ended_at && writes.any(|(_, it)| precedes(it, cut)) {
                self.forget(cut);
                cuts.push(cut);
            }
        }
        let in_order: BTreeMap<_, _> = self.writes.values().copied().collect();
        let is_earlier = |write: &&Entry| point.iter().all(|own| own.seq != write.seq);
        (in_order.into_values().filter(is_earlier).chain(cuts)).collect()
    }
}

/// Whether the chain of the reset's own device has the call before it.
fn precedes(call: &Entry, reset: &Entry) -> bool {
    call.shape.device == reset.shape.device && call.seq < reset.seq
}
