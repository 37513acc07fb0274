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
    /// `around` has a cut, and nothing in the run tells whether the point came before it.
    pub may_precede_cut: bool,
    /// Its plan has not ended, and may yet add steps to it.
    pub is_open: bool,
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
    pub fn add_plan(&mut self, steps: &[Entry], is_running: bool) -> Result<(), TableError> {
        self.runs += 1;
        let first = self.rows.len();
        self.add_pass(steps, 0, &[], &[])?;
        if is_running && let Some((last, earlier)) = self.rows[first..].split_last_mut() {
            let sources = |row: &Row| {
                let own = BTreeSet::from_iter(row.own.iter().copied());
                let own = steps.iter().filter(|it| own.contains(&it.seq));
                BTreeSet::from_iter(own.map(|it| &it.shape.source))
            };
            // Receipts do not say which steps are to come, but the row before shows what a pass has.
            last.is_open = (earlier.last()).is_none_or(|it| !sources(it).is_subset(&sources(last)));
        }
        Ok(())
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
            return self.push(&Vec::from_iter(steps), &[before, after].concat(), false);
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
        let cuts = Vec::from_iter(interruptions.iter().filter_map(|it| Cut::among(calls, it)));
        for (place, call) in calls.iter().enumerate() {
            // A change that was refused and is tried again makes no point of its own.
            if point
                .iter()
                .all(|it| it.shape.nature != Nature::Measurement)
            {
                point.retain(|it| !(it.shape.is_refused && it.shape.source == call.shape.source));
            }
            if point.iter().any(|earlier| ends_point(earlier, call)) {
                let (around, is_in_doubt) = settings.around(&point, place, &cuts);
                self.push(&point, &around, is_in_doubt)?;
                point.clear();
            }
            settings.note(call);
            if call.shape.nature != Nature::Reset {
                point.push(call);
            }
        }
        let (around, is_in_doubt) = settings.around(&point, calls.len(), &cuts);
        self.push(&point, &around, is_in_doubt)
    }

    fn push(
        &mut self,
        own: &[&Entry],
        around: &[&Entry],
        may_precede_cut: bool,
    ) -> Result<(), TableError> {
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
            may_precede_cut,
            is_open: false,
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

/// A switching off that the script did not number, and where it fell among the script's calls.
struct Cut<'a> {
    entry: &'a Entry,
    /// The calls before this place are known to be earlier.
    earliest: usize,
    /// The calls from this place on are known to be later.
    latest: usize,
}

impl<'a> Cut<'a> {
    /// None if it came before all of the calls.
    fn among(calls: &[Entry], entry: &'a Entry) -> Option<Self> {
        let earliest = calls.iter().rposition(|call| call.is_before(entry))? + 1;
        let later = calls[earliest..].iter().position(|it| entry.is_before(it));
        Some(Self {
            entry,
            earliest,
            latest: later.map_or(calls.len(), |place| earliest + place),
        })
    }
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
                for field in shape.written_fields() {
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

    /// The writes that hold at a point, beside its own, and the cuts that ended others. The point's
    /// calls end before the place `end`. It is in doubt, and keeps its writes, if a cut may have come
    /// before that or after.
    fn around(
        &mut self,
        point: &[&'a Entry],
        end: usize,
        cuts: &[Cut<'a>],
    ) -> (Vec<&'a Entry>, bool) {
        let (mut shown, mut is_in_doubt) = (Vec::new(), false);
        for cut in cuts.iter().filter(|it| it.earliest < end) {
            if self.writes.values().any(|(_, it)| precedes(it, cut.entry)) {
                shown.push(cut.entry);
                match cut.latest < end {
                    true => self.forget(cut.entry),
                    false => is_in_doubt = true,
                }
            }
        }
        let in_order: BTreeMap<_, _> = self.writes.values().copied().collect();
        let is_earlier = |write: &&Entry| point.iter().all(|own| own.seq != write.seq);
        let writes = in_order.into_values().filter(is_earlier);
        (writes.chain(shown).collect(), is_in_doubt)
    }
}

/// Whether the chain of the reset's own device has the call before it.
fn precedes(call: &Entry, reset: &Entry) -> bool {
    call.shape.device == reset.shape.device && call.seq < reset.seq
}
