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
use super::step::{StepKind, offer};
use super::{INPUTS, MAX_DOCUMENT_BYTES, MAX_EXPANDED_BYTES, MAX_NESTING, MAX_STEPS};
use super::{Plan, Step, VERSION, Work, placeholder};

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

/// A step that is sound by itself.
struct Entry<'a> {
    name: &'a Name,
    keys: Vec<String>,
    kind: StepKind<'a>,
}

impl Plan {
    /// `given` replaces defaults among the document's inputs.
    pub fn compile(
        document: &Value,
        given: &Object,
        endpoint: &EndpointId,
    ) -> Result<Self, Vec<PlanMistake>> {
        let document = parse(document, given).map_err(|mistake| vec![mistake])?;
        let mut draft = Draft {
            inputs: document.inputs.clone(),
            ..Draft::default()
        };
        draft.take_heading(&document, given);
        let main = draft.entries(&document.step, &["step"], &document, endpoint);
        let routines: BTreeMap<_, _> = (document.routine.iter())
            .map(|(name, steps)| {
                let keys = ["routine", name.as_str()];
                (name, draft.entries(steps, &keys, &document, endpoint))
            })
            .collect();
        // With no flaw so far, every routine has a step. So each expansion adds steps, and the
        // limit on steps ends it.
        if draft.mistakes.is_empty()
            && let Err(mistake) = draft.expand(&main, "", &routines, &mut Vec::new())
        {
            draft.note(mistake);
        }
        if !draft.mistakes.is_empty() {
            return Err(draft.mistakes);
        }
        Ok(Self {
            name: document.name.clone(),
            revision: document.revision.clone(),
            on_failure: document.on_failure,
            inputs: draft.inputs,
            steps: draft.steps,
        })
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

#[derive(Default)]
struct Draft {
    inputs: Object,
    names: BTreeSet<Name>,
    steps: Vec<Step>,
    bytes: usize,
    mistakes: Vec<PlanMistake>,
}

impl Draft {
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
            if self.inputs.insert(name.clone(), value.clone()).is_none() {
                let advice = offer(name, document.inputs.keys().map(String::as_str));
                let message = format!("the plan has no input `{}`; {advice}", abridge(name, 80));
                self.note(PlanMistake::at(&[INPUTS], message));
            }
        }
        let written = || (document.step.iter()).chain(document.routine.values().flatten());
        for name in document.routine.keys() {
            if !written().any(|step| step.run.as_ref() == Some(name)) {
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
            let kind = match self.names.insert(name.clone()) {
                false => Err("another step has this name".to_owned()),
                true if *name == INPUTS => Err("this name stands for the plan's inputs".to_owned()),
                true => written.kind(document, endpoint),
            };
            match kind {
                Ok(kind) => entries.push(Entry { name, keys, kind }),
                Err(message) => self.note(PlanMistake {
                    step: Some(name.clone()),
                    message,
                    keys,
                }),
            }
        }
        entries
    }

    /// Writes routines out in place, and stops at a flaw that would make that endless. `within` are
    /// the routines being expanded.
    fn expand<'a>(
        &mut self,
        entries: &[Entry<'a>],
        prefix: &str,
        routines: &BTreeMap<&Name, Vec<Entry<'a>>>,
        within: &mut Vec<&'a Name>,
    ) -> Result<(), PlanMistake> {
        for entry in entries {
            let name = format!("{prefix}{}", entry.name);
            let (routine, times) = match &entry.kind {
                StepKind::Run(routine, times) => (*routine, *times),
                StepKind::Work(work) => {
                    let work = Work::clone(work);
                    self.push(entry, Step { name, work })?;
                    continue;
                }
            };
            let is_cycle = within.contains(&routine);
            within.push(routine);
            if is_cycle || within.len() > MAX_NESTING {
                let chain: Vec<_> = within.iter().map(|name| name.as_str()).collect();
                let chain = chain.join(" > ");
                return Err(entry.mistake(match is_cycle {
                    true => format!("the routine `{routine}` runs itself: {chain}"),
                    false => format!("routines nest more than {MAX_NESTING} deep: {chain}"),
                }));
            }
            for round in 1..=times.unwrap_or(1) {
                let round = times.map(|_| format!("{round}/")).unwrap_or_default();
                let inner = format!("{name}/{round}");
                self.expand(&routines[routine], &inner, routines, within)?;
            }
            within.pop();
        }
        Ok(())
    }

    fn push(&mut self, entry: &Entry, step: Step) -> Result<(), PlanMistake> {
        self.bytes += json::canonical(&step).len();
        if self.steps.len() == MAX_STEPS || self.bytes > MAX_EXPANDED_BYTES {
            return Err(entry.mistake(format!(
                "with its routines written out, the plan has more than {MAX_STEPS} steps or \
                 {MAX_EXPANDED_BYTES} bytes"
            )));
        }
        for is_undo in [false, true] {
            let template = step.action(is_undo).map(|action| &action.input);
            for (text, parsed) in template.into_iter().flat_map(placeholder::all) {
                let own = is_undo.then_some(&step);
                if let Err(why) = parsed.and_then(|it| self.check_source(&it, text, own)) {
                    self.note(entry.mistake(why));
                }
            }
        }
        self.steps.push(step);
        Ok(())
    }

    fn check_source(
        &self,
        placeholder: &placeholder::Placeholder,
        text: &str,
        own: Option<&Step>,
    ) -> Result<(), String> {
        let (source, text) = (placeholder.source, abridge(text, 80));
        if source == INPUTS {
            let value = placeholder.value(|_, name| self.inputs.get(name));
            return value.map(drop).ok_or_else(|| {
                let advice = offer("", self.inputs.keys().map(String::as_str));
                format!("{text} is not among the plan's inputs; {advice}")
            });
        }
        let earlier = self.steps.iter().chain(own);
        let with_output = earlier.filter(|step| step.device().is_some());
        let names: BTreeSet<_> = with_output.map(Step::own_name).collect();
        if names.contains(source) {
            return Ok(());
        }
        let advice = offer(source, names);
        Err(format!(
            "{text} names no earlier step that has an output; {advice}"
        ))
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
