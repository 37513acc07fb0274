//! The values that a step's expressions can see at one position of a run.

use fabric_schemas::step::{LoopMark, StepMark};
use fabric_schemas::{Code, MhsError, json};
use serde_json::Value;

use super::expression::{Piece, Reference, number, pieces};
use super::{Action, Condition, Plan, PlanId, Position, Quantity, Values, Variable, Work};
use super::{Bounds, INPUTS, MAX_EXPANDED_BYTES, MAX_WAIT_MS};

/// What a reference calls a loop's present pass: `${fill.pass}`.
pub(super) const PASS: &str = "pass";

pub trait Outputs {
    /// That of the latest step of this name, if it completed.
    fn output(&self, name: &str) -> Option<&Value>;
}

/// Why a value could not be computed.
#[derive(Clone, Debug, PartialEq)]
pub enum Unfilled {
    /// It needs this part of an output, and the plan is not running.
    Unknown(String),
    Failed(String),
}

impl From<Unfilled> for MhsError {
    fn from(unfilled: Unfilled) -> Self {
        let message = match unfilled {
            Unfilled::Unknown(text) => format!("{text} has no value"),
            Unfilled::Failed(why) => why,
        };
        Self::new(Code::InputInvalid, message).reason("placeholder_unfilled")
    }
}

struct LiveLoop<'a> {
    step: &'a str,
    pass: Value,
    variable: Option<(&'a str, Result<Value, Unfilled>)>,
}

pub struct Scope<'a> {
    plan: &'a Plan,
    at: &'a Position,
    /// None before the run.
    outputs: Option<&'a dyn Outputs>,
    loops: Vec<LiveLoop<'a>>,
}

impl<'a> Scope<'a> {
    pub fn new(plan: &'a Plan, at: &'a Position, outputs: Option<&'a dyn Outputs>) -> Self {
        let mut scope = Self {
            plan,
            at,
            outputs,
            loops: Vec::new(),
        };
        for (place, pass) in plan.passes_at(at) {
            let step = &plan.steps[place];
            let variable = match &step.work {
                Work::Loop {
                    passes,
                    variable: Some(Variable { name, values }),
                    ..
                } => Some((name.as_str(), scope.point(values, pass, *passes))),
                _ => None,
            };
            scope.loops.push(LiveLoop {
                step: step.own_name(),
                pass: pass.into(),
                variable,
            });
        }
        scope
    }

    fn point(&self, values: &Values, pass: u64, passes: u64) -> Result<Value, Unfilled> {
        let (from, to) = match values {
            Values::List(items) => {
                let item = items.get(pass.saturating_sub(1) as usize);
                return Ok(item.cloned().unwrap_or_default());
            }
            Values::Range(from, to) => (self.number(from)?, self.number(to)?),
        };
        let point = match pass {
            0 | 1 => from,
            _ if pass == passes => to,
            _ => {
                let exact = from + (to - from) * ((pass - 1) as f64 / (passes - 1) as f64);
                // Rounded to 15 digits of the larger end, so that 0.3 is not 0.30000000000000004.
                let magnitude = from.abs().max(to.abs()).log10().floor();
                let decimals = (14.0 - magnitude).clamp(0.0, 340.0) as usize;
                format!("{exact:.decimals$}").parse().unwrap_or(exact)
            }
        };
        number(point).map_err(Unfilled::Failed)
    }

    fn look_up(&self, reference: &Reference) -> Result<Option<&Value>, Unfilled> {
        let Reference { source, path, .. } = reference;
        let mut variables = self.loops.iter().filter_map(|it| it.variable.as_ref());
        let counted = (self.loops.iter()).find(|it| it.step == source && *path == [PASS]);
        let (whole, path) = match (path.split_first(), counted) {
            (Some((name, deeper)), _) if source == INPUTS => (self.plan.inputs.get(name), deeper),
            (_, Some(counted)) => return Ok(Some(&counted.pass)),
            _ => match (variables.find(|it| it.0 == source), self.outputs) {
                (Some((_, value)), _) => (Some(value.as_ref().map_err(Clone::clone)?), &path[..]),
                (None, Some(outputs)) => (outputs.output(source), &path[..]),
                (None, None) => return Err(Unfilled::Unknown(reference.text())),
            },
        };
        Ok(whole.and_then(|whole| part_of(whole, path)))
    }

    fn evaluate(&self, text: &str) -> Result<Value, Unfilled> {
        let expression = self.plan.expression(text).map_err(Unfilled::Failed)?;
        let values = expression.references.iter().map(|it| self.look_up(it));
        expression.evaluate(&values.collect::<Result<Vec<_>, _>>()?)
    }

    /// An expression that stands alone keeps its type. Within longer text it becomes text.
    fn fill_text(&self, text: &str) -> Result<Value, Unfilled> {
        let pieces = pieces(text).map_err(Unfilled::Failed)?;
        if let [Piece::Expression(only)] = pieces[..] {
            return self.evaluate(only);
        }
        let mut filled = String::new();
        for piece in pieces {
            match piece {
                Piece::Text(text) => filled += text,
                Piece::Expression(inner) => filled += &as_text(self.evaluate(inner)?),
            }
            check_size(filled.len())?;
        }
        Ok(filled.into())
    }

    /// What is filled in is not searched for expressions again, so a device's output is only data.
    pub fn fill(&self, template: &Value) -> Result<Value, Unfilled> {
        let (mut filled, mut bytes) = (template.clone(), 0);
        let mut open = vec![&mut filled];
        while let Some(slot) = open.pop() {
            if let Some(text) = slot.as_str().filter(|text| text.contains("${")) {
                *slot = self.fill_text(text)?;
                bytes += slot.to_string().len();
                check_size(bytes)?;
                continue;
            }
            match slot {
                Value::Array(items) => open.extend(items),
                Value::Object(members) => open.extend(members.values_mut()),
                _ => {}
            }
        }
        Ok(filled)
    }

    pub fn input(&self, action: &Action) -> Result<Value, Unfilled> {
        let input = self.fill(&action.input)?;
        for (field, Bounds { min, max }) in &action.within {
            let value = &input[field];
            if !value.as_f64().is_some_and(|it| (*min..=*max).contains(&it)) {
                let value = shown(value);
                return Err(Unfilled::Failed(format!(
                    "`{field}` would be {value}, and the step keeps it within {min} and {max}"
                )));
            }
        }
        Ok(input)
    }

    pub fn text(&self, template: &str) -> Result<String, Unfilled> {
        self.fill_text(template).map(as_text)
    }

    pub fn holds(&self, condition: &str) -> Result<bool, Unfilled> {
        let value = self.fill_text(condition)?;
        (value.as_bool()).ok_or_else(|| wrong_kind(&condition.into(), &value, "true or false"))
    }

    fn number(&self, quantity: &Quantity) -> Result<f64, Unfilled> {
        let template = quantity.template();
        let value = self.fill(&template)?;
        (value.as_f64()).ok_or_else(|| wrong_kind(&template, &value, "a number"))
    }

    pub fn delay_ms(&self, delay: &Quantity) -> Result<u64, Unfilled> {
        let delay_ms = self.number(delay)?.round();
        match (0.0..=MAX_WAIT_MS as f64).contains(&delay_ms) {
            true => Ok(delay_ms as u64),
            false => Err(Unfilled::Failed(format!(
                "`delay_ms` is {delay_ms}, not 0 to {MAX_WAIT_MS}"
            ))),
        }
    }

    pub fn condition(&self, condition: &Condition<Quantity>) -> Result<Condition, Unfilled> {
        let bound = |bound: &Option<Quantity>| bound.as_ref().map(|it| self.number(it)).transpose();
        let (min, max) = (bound(&condition.min)?, bound(&condition.max)?);
        if let Some((min, max)) = min.zip(max).filter(|(min, max)| min > max) {
            return Err(Unfilled::Failed(format!(
                "`min` {min} is above `max` {max}"
            )));
        }
        let equals = condition.equals.as_ref().map(|it| self.fill(it));
        Ok(Condition {
            field: condition.field.clone(),
            equals: equals.transpose()?,
            min,
            max,
            timeout_ms: condition.timeout_ms,
            every_ms: condition.every_ms,
            for_ms: condition.for_ms,
        })
    }

    /// What the receipts of the attempt with this number say of their step.
    pub fn mark(&self, plan_id: PlanId, attempt: usize, undo: bool) -> StepMark {
        let passes = self.plan.passes_at(self.at);
        let position = passes.flat_map(|(place, pass)| [place as u64, pass]);
        let loops = self.loops.iter().zip(&self.at.passes).map(|(live, pass)| {
            let (name, value) = match &live.variable {
                Some((name, value)) => (*name, value.clone().unwrap_or_default()),
                None => (live.step, live.pass.clone()),
            };
            LoopMark {
                step: live.step.to_owned(),
                name: name.to_owned(),
                pass: *pass,
                value,
            }
        });
        StepMark {
            plan_id,
            name: self.plan.steps[self.at.step].own_name().to_owned(),
            path: self.plan.path(self.at),
            position: position.chain([self.at.step as u64]).collect(),
            loops: loops.collect(),
            attempt: attempt as u64,
            undo,
        }
    }
}

pub(super) fn part_of<'v>(whole: &'v Value, path: &[String]) -> Option<&'v Value> {
    path.iter().try_fold(whole, |value, key| {
        (value.get(key)).or_else(|| value.get(key.parse::<usize>().ok()?))
    })
}

fn as_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => json::canonical(&other),
    }
}

fn shown(value: &Value) -> String {
    json::abridge(&json::canonical(value), 80)
}

fn wrong_kind(template: &Value, value: &Value, wanted: &str) -> Unfilled {
    let (template, value) = (shown(template), shown(value));
    Unfilled::Failed(format!("{template} gives {value}, and not {wanted}"))
}

fn check_size(bytes: usize) -> Result<(), Unfilled> {
    match bytes <= MAX_EXPANDED_BYTES {
        true => Ok(()),
        false => Err(Unfilled::Failed(format!(
            "its expressions fill more than {MAX_EXPANDED_BYTES} bytes"
        ))),
    }
}
