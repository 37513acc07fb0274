//! From a document to a plan, or to all of its mistakes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fabric_schemas::json;
use fabric_schemas::json::{MAX_INPUT_DEPTH, abridge};
use fabric_schemas::secrets::holds_token;
use fabric_schemas::{EndpointId, Name, Object};
use fabric_source::explain;
use serde_json::Value;

use super::document::{Document, StepTable};
use super::step::{Body, CheckedStep, device_id, offer};
use super::{Guard, Plan, Step, VERSION, Work};
use super::{INPUTS, LIFE_S, MAX_BRANCHES, MAX_DOCUMENT_BYTES, MAX_EXPANDED_BYTES, MAX_GUARDS};
use super::{MAX_NESTING, MAX_REMEMBERED_STEPS, MAX_RUN_STEPS, MAX_STEPS};

const FINALLY: &str = "finally";
const MAX_REVISION_CHARS: usize = 64;
const MAX_FLAWS: usize = 64;

/// A mistake in a document.
#[derive(Clone, Debug, PartialEq)]
pub struct PlanMistake {
    pub step: Option<Name>,
    pub message: String,
    /// Where it stands.
    pub(super) keys: Vec<String>,
}

impl PlanMistake {
    fn at(keys: &[&str], message: impl Into<String>) -> Self {
        Self {
            step: None,
            message: message.into(),
            keys: keys.iter().map(|key| key.to_string()).collect(),
        }
    }
}

impl fmt::Display for PlanMistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = self.step.as_ref().map(|name| format!("step `{name}`: "));
        write!(f, "{}{}", step.unwrap_or_default(), self.message)
    }
}

/// A step of the file.
struct Entry<'a> {
    name: &'a Name,
    keys: Vec<String>,
    step: CheckedStep<'a>,
}

type Routines<'a> = BTreeMap<&'a Name, Vec<Entry<'a>>>;

impl Plan {
    /// `given` replaces defaults among the document's inputs.
    pub fn compile(
        document: &Value,
        given: &Object,
        endpoint: &EndpointId,
    ) -> Result<Self, Vec<PlanMistake>> {
        let document = parse(document, given).map_err(|mistake| vec![mistake])?;
        let mut draft = Draft::of(&document);
        draft.take_heading(&document, given);
        let main = draft.entries(&document.step, &["step"], &document, endpoint);
        let routines: Routines = (document.routine.iter())
            .map(|(name, steps)| {
                let keys = ["routine", name.as_str()];
                (name, draft.entries(steps, &keys, &document, endpoint))
            })
            .collect();
        let finally = match document.finally.is_empty() {
            true => Vec::new(),
            false => draft.entries(&document.finally, &[FINALLY], &document, endpoint),
        };
        // With no flaw so far, every routine has a step. So each expansion adds steps, and the
        // limit on steps ends it.
        if draft.mistakes.is_empty() {
            // Expressions were parsed while only the inputs had names.
            draft.plan.expressions = Default::default();
            match draft.write_out(&main, &finally, &routines) {
                Ok(()) => draft.check_whole(&document, endpoint),
                Err(mistake) => draft.note(mistake),
            }
        }
        match draft.mistakes.is_empty() {
            true => Ok(draft.plan),
            false => Err(draft.mistakes),
        }
    }
}

fn parse(document: &Value, given: &Object) -> Result<Document, PlanMistake> {
    let refuse = |message: String| Err(PlanMistake::at(&[], message));
    let Some(mut members) = document.as_object().cloned() else {
        return refuse("a plan is an object, with `name`, `revision` and `step`".into());
    };
    let both = [document, &Value::from(given.clone())];
    let bytes: usize = both.iter().map(|it| json::canonical(it).len()).sum();
    if bytes > MAX_DOCUMENT_BYTES {
        return refuse(format!(
            "the plan and its inputs take {bytes} bytes, above the limit of {MAX_DOCUMENT_BYTES}"
        ));
    }
    if both.iter().any(|it| json::depth(it) >= MAX_INPUT_DEPTH) {
        return refuse(format!("it nests {MAX_INPUT_DEPTH} levels deep or more"));
    }
    if both.into_iter().any(holds_token) {
        return refuse("it holds a token, which would stand in the record".into());
    }
    if members.remove("version").is_none_or(|it| it != VERSION) {
        return refuse(format!(
            "`version` must be {VERSION}, the format that this Labfabric reads"
        ));
    }
    serde_path_to_error::deserialize(Value::from(members))
        .or_else(|error| refuse(explain(error.path(), &error.inner().to_string())))
}

struct Draft {
    plan: Plan,
    names: BTreeSet<Name>,
    /// For each of the plan's steps, where a mistake in it stands.
    origins: Vec<PlanMistake>,
    /// The routines and the loops around the step that is being written out.
    routines: Vec<Name>,
    loops: Vec<usize>,
    counted: usize,
    bytes: usize,
    mistakes: Vec<PlanMistake>,
}

impl Draft {
    fn of(document: &Document) -> Self {
        Self {
            plan: Plan {
                name: document.name.clone(),
                revision: document.revision.clone(),
                on_failure: document.on_failure,
                inputs: document.inputs.clone(),
                steps: Vec::new(),
                guards: Vec::new(),
                simulated: BTreeSet::new(),
                life_s: LIFE_S,
                expressions: Default::default(),
            },
            names: BTreeSet::new(),
            origins: Vec::new(),
            routines: Vec::new(),
            loops: Vec::new(),
            counted: 0,
            bytes: 0,
            mistakes: Vec::new(),
        }
    }

    fn note(&mut self, mistake: PlanMistake) {
        if self.mistakes.len() < MAX_FLAWS && !self.mistakes.contains(&mistake) {
            self.mistakes.push(mistake);
        }
    }

    fn take_heading(&mut self, document: &Document, given: &Object) {
        if !(1..=MAX_REVISION_CHARS).contains(&document.revision.chars().count()) {
            let message = format!("`revision` has 1 to {MAX_REVISION_CHARS} characters");
            self.note(PlanMistake::at(&["revision"], message));
        }
        for (name, value) in given {
            if self
                .plan
                .inputs
                .insert(name.clone(), value.clone())
                .is_none()
            {
                let advice = offer(name, document.inputs.keys().map(String::as_str));
                let message = format!("the plan has no input `{}`; {advice}", abridge(name, 80));
                self.note(PlanMistake::at(&[INPUTS], message));
            }
        }
        let written = || {
            let own = document.step.iter().chain(&document.finally);
            own.chain(document.routine.values().flatten())
        };
        for name in document.routine.keys() {
            if !written().any(|step| step.routines().any(|it| it == name)) {
                let message = format!("no step runs the routine `{name}`; run it, or remove it");
                self.note(PlanMistake::at(&["routine", name.as_str()], message));
            }
        }
    }

    fn entries<'a>(
        &mut self,
        list: &'a [StepTable],
        at: &[&str],
        document: &Document,
        endpoint: &EndpointId,
    ) -> Vec<Entry<'a>> {
        if list.is_empty() {
            self.note(PlanMistake::at(
                at,
                format!("`{}` has no steps", at.join(".")),
            ));
        }
        let mut entries = Vec::new();
        for (index, written) in list.iter().enumerate() {
            let (name, mut keys) = (&written.name, PlanMistake::at(at, "").keys);
            keys.push(index.to_string());
            let checked = match self.names.insert(name.clone()) {
                false => Err("another step has this name".to_owned()),
                true if *name == INPUTS => Err("this name stands for the plan's inputs".to_owned()),
                true => written.check(document, &self.plan, endpoint),
            };
            match checked {
                Ok(step) => entries.push(Entry { name, keys, step }),
                Err(message) => self.note(PlanMistake {
                    step: Some(name.clone()),
                    message,
                    keys,
                }),
            }
        }
        entries
    }

    fn write_out(
        &mut self,
        main: &[Entry],
        finally: &[Entry],
        routines: &Routines,
    ) -> Result<(), PlanMistake> {
        self.expand(main, "", routines)?;
        if let Some(first) = finally.first() {
            self.push(first, FINALLY, Work::Finally)?;
        }
        self.expand(finally, "", routines)
    }

    /// Writes routines out in place, and stops at a flaw that would make that endless.
    fn expand(
        &mut self,
        entries: &[Entry],
        prefix: &str,
        routines: &Routines,
    ) -> Result<(), PlanMistake> {
        for entry in entries {
            let (name, step) = (format!("{prefix}{}", entry.name), &entry.step);
            let first = self.plan.steps.len();
            if let Some(condition) = step.only_if.clone() {
                self.push(entry, &name, Work::If { condition, end: 0 })?;
            }
            let start = self.plan.steps.len();
            if let Some(looping) = &step.looping {
                let (passes, variable) = (looping.passes, looping.variable.clone());
                self.push(
                    entry,
                    &name,
                    Work::Loop {
                        passes,
                        variable,
                        end: 0,
                    },
                )?;
                self.loops.push(start);
            }
            self.expand_body(entry, &name, routines)?;
            if let Some(looping) = &step.looping {
                let until = looping.until.clone();
                self.push(entry, &name, Work::Next { start, until })?;
                self.loops.pop();
                self.close(start);
            }
            if step.only_if.is_some() {
                self.close(first);
            }
            for guard in step.guards.iter().cloned() {
                let steps = start..self.plan.steps.len();
                self.plan.guards.push(Guard { steps, ..guard });
            }
        }
        Ok(())
    }

    fn expand_body(
        &mut self,
        entry: &Entry,
        name: &str,
        routines: &Routines,
    ) -> Result<(), PlanMistake> {
        let branches = match &entry.step.body {
            Body::Work(work) => return self.push(entry, name, Work::clone(work)),
            Body::Run(routine) => return self.expand_routine(entry, name, routine, routines),
            Body::Parallel(branches) => *branches,
        };
        let (fork, mut starts) = (self.plan.steps.len(), Vec::new());
        // The fork replaces this once its branches' places are known.
        self.push(entry, name, Work::Join { fork })?;
        for routine in branches {
            starts.push(self.plan.steps.len());
            self.expand_routine(entry, name, routine, routines)?;
            self.push(entry, name, Work::Join { fork })?;
        }
        self.plan.steps[fork].work = Work::Fork {
            branches: starts,
            end: self.plan.steps.len(),
        };
        Ok(())
    }

    fn expand_routine(
        &mut self,
        entry: &Entry,
        name: &str,
        routine: &Name,
        routines: &Routines,
    ) -> Result<(), PlanMistake> {
        let is_cycle = self.routines.contains(routine);
        self.routines.push(routine.clone());
        if is_cycle || self.routines.len() > MAX_NESTING {
            let chain: Vec<_> = self.routines.iter().map(Name::as_str).collect();
            let chain = chain.join(" > ");
            return Err(entry.mistake(match is_cycle {
                true => format!("the routine `{routine}` runs itself: {chain}"),
                false => format!("routines nest more than {MAX_NESTING} deep: {chain}"),
            }));
        }
        self.expand(&routines[routine], &format!("{name}/"), routines)?;
        self.routines.pop();
        Ok(())
    }

    /// The condition or the loop at this place ends here.
    fn close(&mut self, place: usize) {
        let here = self.plan.steps.len();
        if let Work::If { end, .. } | Work::Loop { end, .. } = &mut self.plan.steps[place].work {
            *end = here;
        }
    }

    fn push(&mut self, entry: &Entry, name: &str, work: Work) -> Result<(), PlanMistake> {
        let step = Step {
            name: name.to_owned(),
            work,
            loops: self.loops.clone(),
        };
        self.bytes += json::canonical(&step).len();
        self.counted += usize::from(step.is_counted());
        if self.counted > MAX_STEPS || self.bytes > MAX_EXPANDED_BYTES {
            return Err(entry.mistake(format!(
                "with its routines written out, the plan has more than {MAX_STEPS} steps or \
                 {MAX_EXPANDED_BYTES} bytes; a loop's steps count only once"
            )));
        }
        self.origins.push(entry.mistake(String::new()));
        self.plan.steps.push(step);
        Ok(())
    }

    /// What shows only with all steps in place.
    fn check_whole(&mut self, document: &Document, endpoint: &EndpointId) {
        let main = 0..self.plan.finally().unwrap_or(self.plan.steps.len());
        for (index, guard) in document.guard.iter().enumerate() {
            let steps = main.clone();
            match guard.check(&self.plan, endpoint) {
                Ok(guard) => self.plan.guards.push(Guard { steps, ..guard }),
                Err(why) => self.note(PlanMistake::at(&["guard", &index.to_string()], why)),
            }
        }
        for text in &document.simulated {
            let why = match device_id(text, endpoint) {
                Ok(id) if self.plan.devices().contains(&id) => {
                    self.plan.simulated.insert(id);
                    continue;
                }
                Ok(id) => format!("`simulated` names {}, which no step uses", id.path()),
                Err(why) => why,
            };
            self.note(PlanMistake::at(&["simulated"], why));
        }
        if let Err(why) = check_size(&self.plan) {
            return self.note(PlanMistake::at(&[], why));
        }
        for place in 0..self.plan.steps.len() {
            let mut found = self.plan.check_references(place);
            found.extend(check_place(&self.plan, place).err());
            for message in found {
                let origin = self.origins[place].clone();
                self.note(PlanMistake { message, ..origin });
            }
        }
    }
}

fn check_size(plan: &Plan) -> Result<(), String> {
    let joins = plan
        .steps
        .iter()
        .filter(|it| matches!(it.work, Work::Join { .. }));
    let least_s = plan.least_ms(0..plan.steps.len()) / 1000;
    if plan.count(Step::needs_leader) > MAX_RUN_STEPS {
        Err(format!(
            "with all passes of its loops, it has more than {MAX_RUN_STEPS} steps"
        ))
    } else if plan.count(|step| step.action(true).is_some()) > MAX_REMEMBERED_STEPS {
        Err(format!(
            "steps with an `undo` may run {MAX_REMEMBERED_STEPS} times in all; \
             tidy up after a longer loop in `finally`"
        ))
    } else if plan.guards.len() > MAX_GUARDS {
        Err(format!("it has more than {MAX_GUARDS} guards"))
    } else if joins.count() > 4 * MAX_BRANCHES {
        Err(format!(
            "it has more than {} branches in all",
            4 * MAX_BRANCHES
        ))
    } else if least_s >= LIFE_S {
        Err(format!(
            "its waits take {least_s} s, and a plan may last {LIFE_S} s (90 days)"
        ))
    } else {
        Ok(())
    }
}

/// Whether the step can stand where it does.
fn check_place(plan: &Plan, place: usize) -> Result<(), String> {
    let step = &plan.steps[place];
    let gives = |other: &Step, name: &str| other.has_output() && other.own_name() == name;
    if let Some(name) = step.variable_name() {
        let mut outer = step.loops.iter().map(|it| plan.steps[*it].variable_name());
        if name == INPUTS
            || outer.any(|it| it == Some(name))
            || plan.steps.iter().any(|it| gives(it, name))
        {
            return Err(format!(
                "`{name}` already names a step or an outer loop's variable"
            ));
        }
    }
    if step.action(true).is_some() && plan.finally().is_some_and(|start| place > start) {
        return Err("nothing undoes `finally`, so a step in it can have no `undo`".to_owned());
    }
    let mut twins =
        (0..place).filter(|it| step.has_output() && gives(&plan.steps[*it], step.own_name()));
    match twins.any(|twin| plan.are_concurrent(twin, place)) {
        true => Err("two branches would run it at the same time".to_owned()),
        false => Ok(()),
    }
}

impl Entry<'_> {
    fn mistake(&self, message: String) -> PlanMistake {
        PlanMistake {
            step: Some(self.name.clone()),
            message,
            keys: self.keys.clone(),
        }
    }
}
