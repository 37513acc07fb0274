//! What a plan's expressions refer to, and whether a run can have those values there.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::Value;

use super::expression::{Piece, Reference, pieces};
use super::scope::{PASS, part_of};
use super::step::offer;
use super::{INPUTS, Plan, Position, Quantity, Scope, Step, Unfilled, Values, Work};

/// A reference to a part of a step's output.
pub struct OutputUse<'a> {
    pub text: String,
    pub of: &'a Step,
    pub path: Vec<String>,
    pub is_undo: bool,
}

/// A value of a step in which expressions may stand.
struct Template {
    value: Value,
    is_undo: bool,
    /// The steps during which it must not change: those of its loop or its guard.
    spans: Range<usize>,
}

impl Plan {
    fn templates(&self, place: usize) -> Vec<Template> {
        let template = |value, is_undo, spans| Template {
            value,
            is_undo,
            spans,
        };
        let step = &self.steps[place];
        let (values, end) = match &step.work {
            Work::Command { action, .. } => (vec![action.input.clone()], place),
            Work::Until { condition, .. } => (condition.templates(), place),
            Work::DelayMs(delay) => (vec![delay.template()], place),
            Work::Person { message: text, .. }
            | Work::If {
                condition: text, ..
            }
            | Work::Next {
                until: Some(text), ..
            } => (vec![text.as_str().into()], place),
            Work::Loop {
                variable: Some(variable),
                end,
                ..
            } if let Values::Range(from, to) = &variable.values => {
                ([from, to].map(Quantity::template).to_vec(), *end)
            }
            _ => (Vec::new(), place),
        };
        let own = (values.into_iter()).map(|value| template(value, false, place..end));
        let undo = (step.action(true)).map(|it| template(it.input.clone(), true, place..place));
        let guards = self.guards.iter().filter(|it| it.steps.start == place);
        let guards = guards.flat_map(|guard| {
            let values = guard.condition.templates().into_iter();
            values.map(move |value| template(value, false, guard.steps.clone()))
        });
        own.chain(undo).chain(guards).collect()
    }

    fn references(&self, template: &Value) -> Result<Vec<Reference>, String> {
        let (mut references, mut open) = (Vec::new(), vec![template]);
        while let Some(value) = open.pop() {
            match value {
                Value::Array(items) => open.extend(items),
                Value::Object(members) => open.extend(members.values()),
                Value::String(text) => {
                    for piece in pieces(text)? {
                        if let Piece::Expression(inner) = piece {
                            references.extend(self.expression(inner)?.references.clone());
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(references)
    }

    /// The place of the loop around a step whose variable or pass the reference means.
    fn loop_meant(&self, place: usize, reference: &Reference) -> Option<usize> {
        let mut around = self.steps[place].loops.iter().copied();
        around.find(|place| {
            let step = &self.steps[*place];
            step.variable_name() == Some(&reference.source)
                || step.own_name() == reference.source && reference.path == [PASS]
        })
    }

    /// The places of the steps that have an output under this name.
    fn named(&self, name: &str) -> impl Iterator<Item = usize> {
        let is_it = move |step: &Step| step.has_output() && step.own_name() == name;
        (0..self.steps.len()).filter(move |place| is_it(&self.steps[*place]))
    }

    /// What a step, its undo and the guards that begin at it take from outputs.
    pub fn uses(&self, place: usize) -> Vec<OutputUse<'_>> {
        let mut uses = Vec::new();
        for Template { value, is_undo, .. } in self.templates(place) {
            for reference in self.references(&value).unwrap_or_default() {
                if let Some(of) = self.named(&reference.source).next()
                    && self.loop_meant(place, &reference).is_none()
                {
                    uses.push(OutputUse {
                        text: reference.text(),
                        of: &self.steps[of],
                        path: reference.path.clone(),
                        is_undo,
                    });
                }
            }
        }
        uses
    }

    /// Whether a value is the same at every position of its step.
    pub fn is_fixed(&self, template: &Value) -> bool {
        (self.references(template)).is_ok_and(|all| all.iter().all(|it| it.source == INPUTS))
    }

    /// What is wrong with the expressions of the step at this place.
    pub(super) fn check_references(&self, place: usize) -> Vec<String> {
        let mut mistakes = Vec::new();
        for template in self.templates(place) {
            let checked = self.references(&template.value).and_then(|all| {
                all.iter()
                    .try_for_each(|it| self.check_reference(place, &template, it, &all))
            });
            let computed = checked.and_then(|()| {
                let (at, is_fixed) = (Position::default(), self.is_fixed(&template.value));
                match is_fixed.then(|| Scope::new(self, &at, None).fill(&template.value)) {
                    Some(Err(Unfilled::Failed(why))) => Err(why),
                    _ => Ok(()),
                }
            });
            mistakes.extend(computed.err());
        }
        mistakes
    }

    fn check_reference(
        &self,
        place: usize,
        template: &Template,
        reference: &Reference,
        beside: &[Reference],
    ) -> Result<(), String> {
        let (source, text) = (&reference.source, reference.text());
        if source == INPUTS {
            let value = (reference.path.split_first())
                .and_then(|(name, deeper)| part_of(self.inputs.get(name)?, deeper));
            if value.is_some() || reference.is_test {
                return Ok(());
            }
            let advice = offer("", self.inputs.keys().map(String::as_str));
            return Err(format!("{text} is not among the plan's inputs; {advice}"));
        }
        let is_late_undo = template.is_undo && !self.is_short();
        if let Some(meant) = self.loop_meant(place, reference) {
            let mut outer = self.steps[meant].loops.iter().chain([&meant]);
            let is_measured =
                outer.any(|it| self.uses(*it).iter().any(|it| !it.of.loops.is_empty()));
            return match is_late_undo && is_measured {
                true => Err(forgotten(&text)),
                false => Ok(()),
            };
        }
        let sources: Vec<_> = self.named(source).collect();
        // `has` lets a pass use what a later step gave in the pass before.
        let is_tested = beside.iter().any(|it| it.is_test && it.source == *source);
        let outermost = self.steps[place].loops.first();
        let is_in_reach = |other: &usize| {
            *other < place + usize::from(template.is_undo)
                || is_tested && outermost.is_some() && self.steps[*other].loops.first() == outermost
        };
        if !sources.iter().any(is_in_reach) {
            let earlier = self.steps[..place].iter().filter(|step| step.has_output());
            let around = self.steps[place].loops.iter().map(|it| &self.steps[*it]);
            let names = (earlier.map(Step::own_name)).chain(around.filter_map(Step::variable_name));
            let advice = offer(source, names.collect::<BTreeSet<_>>());
            return Err(format!(
                "{text} names no earlier step that has an output, and no loop's variable; {advice}"
            ));
        }
        if sources.iter().any(|it| self.are_concurrent(*it, place)) {
            return Err(format!(
                "{text} comes from a branch that runs at the same time; use it after the branches"
            ));
        }
        if sources.iter().any(|it| template.spans.contains(it)) {
            return Err(format!(
                "{text} would change while its loop or guard is in force"
            ));
        }
        let is_looped = |other: &usize| *other != place && !self.steps[*other].loops.is_empty();
        match is_late_undo && sources.iter().any(is_looped) {
            true => Err(forgotten(&text)),
            false => Ok(()),
        }
    }
}

fn forgotten(text: &str) -> String {
    format!("its `undo` needs {text} of an earlier pass, which so long a plan does not remember")
}

impl Step {
    pub(super) fn variable_name(&self) -> Option<&str> {
        match &self.work {
            Work::Loop { variable, .. } => variable.as_ref().map(|it| it.name.as_str()),
            _ => None,
        }
    }
}
