//! The first pass: the little that must be known of every receipt to lay a table out.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use fabric_schemas::data::Turn;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CommandId, DeviceId, Labels, Name, SessionId};

use crate::call::{
    Call, Key, Nature, Part, Source, is_mishap, is_plans_own, is_unkept_read, started_plan, subject,
};
use crate::columns::{Columns, Sightings};
use crate::layout::Layout;
use crate::points::Points;
use crate::{MAX_COLUMNS, MAX_RECEIPTS, TableError};

/// Calls differ in shape by their fields, so this is far more than a table's columns allow.
const MAX_SHAPES: usize = 10 * MAX_COLUMNS;

/// Whose table it is. Its receipts are all those that have the label of the plan, or the labels.
#[derive(Clone, Debug)]
pub enum Selection {
    Plan(CommandId),
    Labels(Labels),
}

/// Calls that one counter has put in order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Run {
    Plan(CommandId),
    /// With its principal, so that nobody's calls can get into another's run.
    Client(String, String),
    /// A principal's calls, in the order in which members took them.
    Principal(String),
    /// A principal's calls from before receipts said their order.
    Unnumbered(String),
}

/// What many calls have in common.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub device: DeviceId,
    pub source: Source,
    pub nature: Nature,
    /// The bench whose chain has it.
    bench: Option<Name>,
    pub is_refused: bool,
    is_unkept_read: bool,
    /// The routes to the loops around it, outermost first.
    pub loops: Vec<String>,
    pub keys: Vec<Key>,
}

impl Shape {
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().filter_map(|key| match key {
            Key::Value(field) => Some(field.path.as_str()),
            _ => None,
        })
    }

    pub fn written_fields(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().filter_map(|key| match key {
            Key::Value(field) if field.part == Part::Written => Some(field.path.as_str()),
            _ => None,
        })
    }
}

/// One receipt.
#[derive(Clone)]
pub struct Entry {
    /// Its number in the facility's chain. Of one bench's receipts, the later has the higher.
    pub seq: u64,
    pub bytes: usize,
    /// It began after the receipts up to this `seq`, of whichever bench.
    after_seq: u64,
    pub shape: Arc<Shape>,
    /// The passes of its loops. For a call of no plan, hashes of its labels' keys and values.
    pub context: Box<[u64]>,
    /// Sorts the calls of its run.
    position: Box<[u64]>,
    /// Calls with the same position and the same `command` are one call, tried again.
    command: u64,
    attempt: u64,
    /// The status that the cluster gave a step which went wrong.
    mishap: Option<Status>,
    is_completed: bool,
    is_hidden: bool,
}

impl Entry {
    /// Whether it is known, with no clock, to have ended before `other`.
    pub fn is_before(&self, other: &Self) -> bool {
        let share_a_chain = self.shape.bench.is_some() && self.shape.bench == other.shape.bench;
        share_a_chain && self.seq < other.seq || self.seq <= other.after_seq
    }
}

struct Calls {
    /// A session's id begins with the time of its opening, at a member.
    first_session: SessionId,
    entries: Vec<Entry>,
}

pub struct Survey {
    selection: Selection,
    runs: BTreeMap<Run, Calls>,
    /// Each interrupts every run but its own, if it has one. A bench numbers none that it makes.
    resets: Vec<(Option<Run>, Entry)>,
    shapes: BTreeSet<Arc<Shape>>,
    sightings: Sightings,
    started_plans: BTreeSet<CommandId>,
    ended_plans: BTreeSet<CommandId>,
    receipts: usize,
}

impl Survey {
    pub fn new(selection: Selection) -> Self {
        Self {
            selection,
            runs: BTreeMap::new(),
            resets: Vec::new(),
            shapes: BTreeSet::new(),
            sightings: Sightings::default(),
            started_plans: BTreeSet::new(),
            ended_plans: BTreeSet::new(),
            receipts: 0,
        }
    }

    /// How many receipts it has taken.
    pub fn receipts(&self) -> usize {
        self.receipts
    }

    /// Takes the receipt `seq`, whose text has `bytes`, unless it has no place in the table.
    pub fn add(&mut self, seq: u64, bytes: usize, receipt: &Receipt) -> Result<(), TableError> {
        self.note_plan(receipt);
        Call::of(receipt, false).map_or(Ok(()), |call| self.take(seq, bytes, &call))
    }

    /// Takes a receipt that the reader may not read. If it is a step that went wrong, of a plan
    /// that the reader sees some of, then its row must not pass for a good one.
    pub fn add_hidden(
        &mut self,
        seq: u64,
        bytes: usize,
        receipt: &Receipt,
    ) -> Result<(), TableError> {
        self.note_plan(receipt);
        let step = Call::of(receipt, true)
            .filter(|it| receipt.vendor.fabric.step.is_some() && it.nature != Nature::Reset);
        step.map_or(Ok(()), |call| self.take(seq, bytes, &call))
    }

    fn note_plan(&mut self, receipt: &Receipt) {
        self.started_plans.extend(started_plan(receipt));
        if is_plans_own(receipt) && !receipt.status.is_in_progress() {
            self.ended_plans.insert(receipt.command_id);
        }
    }

    fn take(&mut self, seq: u64, bytes: usize, call: &Call) -> Result<(), TableError> {
        let receipt = call.receipt;
        if !self.is_wanted(receipt) {
            return Ok(());
        }
        self.receipts += 1;
        if self.receipts > MAX_RECEIPTS {
            return Err(TableError::TooLong);
        }
        let origin = &receipt.vendor.fabric;
        let (run, position) = place(receipt);
        let context = match &origin.step {
            Some(step) => step.loops.iter().map(|it| it.pass).collect(),
            None => (origin.labels.iter())
                .flat_map(|(key, value)| [hash(key), hash(value)])
                .collect(),
        };
        let entry = Entry {
            seq,
            bytes,
            after_seq: origin.after_seq.unwrap_or(0),
            shape: self.shape_of(call)?,
            context,
            position,
            command: command(call, &run),
            attempt: origin.step.as_ref().map_or(0, |step| step.attempt),
            mishap: is_mishap(receipt).then_some(receipt.status),
            is_completed: receipt.status == Status::Completed,
            is_hidden: call.is_hidden,
        };
        if call.nature == Nature::Reset {
            let own = origin.turn.as_ref().map(|_| run.clone());
            if !entry.shape.is_refused {
                self.resets.push((own.clone(), entry.clone()));
            }
            if own.is_none() {
                return Ok(());
            }
        }
        let calls = self.runs.entry(run).or_insert_with(|| Calls {
            first_session: receipt.session_id.clone(),
            entries: Vec::new(),
        });
        if receipt.session_id < calls.first_session {
            calls.first_session = receipt.session_id.clone();
        }
        calls.entries.push(entry);
        Ok(())
    }

    /// Anybody can label a call `plan=…`, but only the plan's runner can mark it as a step.
    fn is_wanted(&self, receipt: &Receipt) -> bool {
        let origin = &receipt.vendor.fabric;
        match (&self.selection, &origin.step) {
            (_, Some(step)) if step.undo => false,
            (Selection::Plan(id), Some(step)) => step.plan_id == *id,
            (Selection::Plan(_), None) => origin.turn.is_none(),
            (Selection::Labels(_), _) => true,
        }
    }

    fn shape_of(&mut self, call: &Call) -> Result<Arc<Shape>, TableError> {
        let is_given = |key: &Key| match (&self.selection, key) {
            (Selection::Plan(_), Key::Label(key)) => key == "plan",
            (Selection::Labels(labels), Key::Label(key)) => labels.iter().any(|it| it.0 == key),
            _ => false,
        };
        let mut keys = Vec::new();
        for (key, value) in call.context().into_iter().chain(call.cells()) {
            if call.nature != Nature::Reset && !is_given(&key) {
                self.sightings.note(&key, &value)?;
                keys.push(key);
            }
        }
        let shape = Shape {
            device: subject(call.receipt),
            source: call.source.clone(),
            nature: call.nature,
            bench: call.receipt.device_id.bench(),
            is_unkept_read: is_unkept_read(call.receipt),
            is_refused: call.receipt.status == Status::Rejected,
            loops: call.loops(),
            keys,
        };
        if let Some(known) = self.shapes.get(&shape) {
            return Ok(known.clone());
        }
        if self.shapes.len() >= MAX_SHAPES {
            return Err(TableError::TooWide);
        }
        let shape = Arc::new(shape);
        self.shapes.insert(shape.clone());
        Ok(shape)
    }

    pub fn finish(mut self) -> Result<Layout, TableError> {
        let has_unnumbered = (self.runs.keys()).any(|run| matches!(run, Run::Unnumbered(_)));
        let mut runs = Vec::from_iter(self.runs);
        runs.sort_by(|a, b| a.1.first_session.cmp(&b.1.first_session));
        self.resets.sort_by_key(|(_, reset)| reset.seq);

        let mut points = Points::default();
        let (mut hidden, mut unkept_reads) = (BTreeSet::new(), 0);
        for (run, calls) in runs {
            if calls.entries.iter().all(|it| it.is_hidden) {
                continue;
            }
            let mut entries = last_attempts(calls.entries, matches!(run, Run::Plan(_)));
            entries.retain(|it| !(it.is_hidden && it.is_completed));
            hidden.extend(entries.iter().filter(|it| it.is_hidden).map(|it| it.seq));
            unkept_reads += entries.iter().filter(|it| it.shape.is_unkept_read).count();
            if let Run::Plan(id) = &run {
                let is_running = self.started_plans.contains(id) && !self.ended_plans.contains(id);
                points.add_plan(&entries, is_running)?;
            } else {
                let others = (self.resets.iter()).filter(|(own, _)| own.as_ref() != Some(&run));
                points.add_script(&entries, &Vec::from_iter(others.map(|(_, reset)| reset)))?;
            }
        }
        let counts_runs = matches!(self.selection, Selection::Labels(_));
        let columns = Columns::new(&points, &self.sightings, counts_runs);
        Ok(Layout::new(
            columns,
            points.rows,
            hidden,
            has_unnumbered,
            unkept_reads,
        ))
    }
}

fn place(receipt: &Receipt) -> (Run, Box<[u64]>) {
    let origin = &receipt.vendor.fabric;
    let principal = || (receipt.principal.as_ref()).map_or(String::new(), |it| it.id.clone());
    match (&origin.step, &origin.turn) {
        (Some(step), _) => {
            // A plan's end follows the step at which it was stopped.
            let behind = is_plans_own(receipt).then_some(0);
            let position = step.position.iter().copied().chain(behind);
            (Run::Plan(step.plan_id), position.collect())
        }
        (None, Some(Turn { client, number })) => {
            let run = match client {
                Some(client) => Run::Client(principal(), client.clone()),
                None => Run::Principal(principal()),
            };
            (run, [*number].into())
        }
        (None, None) => {
            // The caller made the id, so its time is from one clock.
            let made_at_ms = (receipt.command_id.as_u128() >> 80) as u64;
            let position = [made_at_ms, receipt.accepted_at.as_ms()];
            (Run::Unnumbered(principal()), position.into())
        }
    }
}

/// A read has no command id of its caller's, but a client that sends it again gives the same turn.
fn command(call: &Call, run: &Run) -> u64 {
    match (run, &call.receipt.vendor.fabric.turn) {
        (Run::Client(..), Some(turn)) if call.nature == Nature::Measurement => hash((
            turn.number,
            call.receipt.device_id.as_str(),
            &call.receipt.input_digest.0,
        )),
        _ => hash((
            call.receipt.device_id.as_str(),
            call.receipt.command_id.as_u128(),
        )),
    }
}

/// The calls of a run in their order, each with the receipt that says how it ended. A refusal
/// never hides an outcome: a command whose id is used again with another input has both.
///
/// A bench knows better than the cluster whether a step acted. But a step can fail although its
/// call completed, as when another output is cut, and then both receipts stand.
fn last_attempts(mut entries: Vec<Entry>, is_plan: bool) -> Vec<Entry> {
    let rank = |it: &Entry| {
        std::cmp::Reverse((
            it.attempt,
            !it.shape.is_refused,
            it.mishap.is_none(),
            it.seq,
        ))
    };
    if !is_plan {
        entries.sort_unstable_by_key(|it| (it.command, rank(it)));
        entries.dedup_by_key(|it| it.command);
    }
    entries.sort_unstable_by(|a, b| match is_plan {
        true => (&a.position, rank(a)).cmp(&(&b.position, rank(b))),
        false => (&a.position, a.shape.is_unkept_read, a.seq).cmp(&(
            &b.position,
            b.shape.is_unkept_read,
            b.seq,
        )),
    });
    entries.dedup_by(|lesser, kept| {
        let stands_beside = lesser.attempt == kept.attempt
            && matches!(lesser.mishap, Some(Status::Failed | Status::Cancelled));
        // A slow disk may have kept the read after all, or it was sent again.
        let is_replaced = is_plan && !stands_beside || lesser.shape.is_unkept_read;
        lesser.position == kept.position && is_replaced
    });
    entries
}

/// The same in every process of one build, and never stored.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
