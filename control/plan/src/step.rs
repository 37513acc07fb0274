//! Checks one step of a plan by itself, and says what it does.

use fabric_schemas::json::abridge;
use fabric_schemas::manifest::Ramp;
use fabric_schemas::{CapabilityId, DeviceId, EndpointId, Name};
use fabric_source::suggest;
use serde_json::Value;

use super::document::{
    CommandKeys, Document, ForTable, GuardTable, RampKey, StepTable, UntilTable,
};
use super::{Action, Condition, Guard, Plan, Position, Quantity, Scope, Unfilled, Values};
use super::{DEFAULT_GUARD_TIMEOUT_MS, MAX_BRANCHES, MAX_RUN_STEPS, MAX_WAIT_MS, MIN_EVERY_MS};
use super::{Variable, Work};

const MAX_MESSAGE_CHARS: usize = 2000;
const MAX_ENTRIES: usize = 8;

/// A step that is sound by itself.
pub struct CheckedStep<'a> {
    pub body: Body<'a>,
    pub only_if: Option<String>,
    pub looping: Option<Looping>,
    pub guards: Vec<Guard>,
}

pub enum Body<'a> {
    Work(Box<Work>),
    Run(&'a Name),
    Parallel(&'a [Name]),
}

pub struct Looping {
    pub passes: u64,
    pub variable: Option<Variable>,
    pub until: Option<String>,
}

/// What to write in place of a name that is not among `names`.
pub fn offer<'a>(written: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    match Vec::from_iter(names) {
        names if names.is_empty() => "there are none".to_owned(),
        names => abridge(&suggest(written, names), 300),
    }
}

impl StepTable {
    /// `heading` is the plan with its inputs, and no steps yet.
    pub fn check(
        &self,
        document: &Document,
        heading: &Plan,
        endpoint: &EndpointId,
    ) -> Result<CheckedStep<'_>, String> {
        self.check_keys()?;
        if let Some(routine) = self
            .routines()
            .find(|it| !document.routine.contains_key(*it))
        {
            let advice = offer(routine.as_str(), document.routine.keys().map(Name::as_str));
            return Err(format!("there is no routine `{routine}`; {advice}"));
        }
        let body = match (&self.run, &self.parallel) {
            (Some(routine), _) => Body::Run(routine),
            (_, Some(routines)) if (2..=MAX_BRANCHES).contains(&routines.len()) => {
                Body::Parallel(routines)
            }
            (_, Some(_)) => return Err(format!("`parallel` names 2 to {MAX_BRANCHES} routines")),
            _ => Body::Work(Box::new(self.work(heading, endpoint)?)),
        };
        let guards = self
            .guard
            .iter()
            .map(|guard| guard.check(heading, endpoint));
        Ok(CheckedStep {
            body,
            only_if: self.only_if.as_deref().map(as_template),
            looping: self.looping(heading)?,
            guards: guards.collect::<Result<_, _>>()?,
        })
    }

    pub fn routines(&self) -> impl Iterator<Item = &Name> {
        self.run.iter().chain(self.parallel.iter().flatten())
    }

    fn work(&self, heading: &Plan, endpoint: &EndpointId) -> Result<Work, String> {
        if let Some(delay) = &self.delay_ms {
            check_quantity("delay_ms", delay)?;
            if let Some(ms) = delay
                .plain()
                .filter(|ms| !(1.0..=MAX_WAIT_MS as f64).contains(ms))
            {
                return Err(format!("`delay_ms` is {ms}, not 1 to {MAX_WAIT_MS}"));
            }
            // One that the inputs settle counts towards the time that the plan is sure to take.
            let settled = whole_number("delay_ms", delay, heading)
                .ok()
                .filter(|ms| *ms <= MAX_WAIT_MS);
            return Ok(Work::DelayMs(
                settled.map_or(delay.clone(), |ms| Quantity::Number(ms.into())),
            ));
        }
        if let Some(message) = &self.person {
            return self.person_work(message, heading);
        }
        let device = self.device.as_deref();
        let device_id = device_id(
            device.ok_or("the key `device` is missing; add it")?,
            endpoint,
        )?;
        let resource = self.resource.clone();
        match (&self.until, self.read) {
            (_, Some(false)) => Err("`read` can only be true".into()),
            (_, Some(true)) => Ok(Work::Read {
                device_id,
                resource,
            }),
            (Some(until), _) => {
                let condition = until.check("until", heading)?;
                if condition.for_ms >= Some(condition.timeout_ms) {
                    return Err(
                        "`for_ms` must be shorter than `timeout_ms`, which includes it".into(),
                    );
                }
                Ok(Work::Until {
                    device_id,
                    resource,
                    condition,
                })
            }
            _ => self.command(device_id),
        }
    }

    fn person_work(&self, message: &str, heading: &Plan) -> Result<Work, String> {
        if message.trim().is_empty() || message.chars().count() > MAX_MESSAGE_CHARS {
            return Err(format!(
                "`person` says what to do, in 1 to {MAX_MESSAGE_CHARS} characters"
            ));
        }
        let enter = self.enter.iter().flatten();
        if enter.clone().count() > MAX_ENTRIES {
            return Err(format!("`enter` names at most {MAX_ENTRIES} numbers"));
        }
        let timeout_ms = self
            .timeout_ms
            .as_ref()
            .map(|ms| time_ms("timeout_ms", ms, 1, heading));
        Ok(Work::Person {
            message: message.to_owned(),
            enter: (enter.map(|(name, unit)| (name.to_string(), unit.clone()))).collect(),
            timeout_ms: timeout_ms.transpose()?,
        })
    }

    fn command(&self, device_id: DeviceId) -> Result<Work, String> {
        let command = CommandKeys {
            resource: self.resource.clone(),
            call: self.call.clone(),
            input: self.input.clone(),
            write: self.write.clone(),
            ramp: self.ramp,
            within: self.within.clone(),
        };
        let undo = self.undo.clone().map(|mut undo| {
            undo.resource = undo.resource.or(self.resource.clone());
            undo.action().map_err(|why| format!("`undo`: {why}"))
        });
        Ok(Work::Command {
            device_id,
            action: command.action()?,
            undo: undo.transpose()?,
        })
    }

    fn looping(&self, heading: &Plan) -> Result<Option<Looping>, String> {
        let (passes, variable, until) = match (&self.times, &self.each, &self.repeat) {
            (None, None, None) => return Ok(None),
            (Some(times), None, None) => (count("times", times, heading)?, None, None),
            (None, Some(each), None) => {
                let (passes, values) = each.values(heading)?;
                let name = each.name.clone();
                (passes, Some(Variable { name, values }), None)
            }
            (None, None, Some(repeat)) => {
                let until = as_template(&repeat.until);
                (count("max", &repeat.max, heading)?, None, Some(until))
            }
            _ => return Err("it can have only one of `times`, `for` and `repeat`".into()),
        };
        Ok(Some(Looping {
            passes,
            variable,
            until,
        }))
    }

    /// A key that would be ignored is a mistake.
    fn check_keys(&self) -> Result<(), String> {
        const KINDS: [(&str, &[&str]); 8] = [
            ("call", &["device", "resource", "input", "undo", "within"]),
            ("write", &["device", "resource", "undo", "within", "ramp"]),
            ("read", &["device", "resource"]),
            ("until", &["device", "resource"]),
            ("delay_ms", &[]),
            ("person", &["enter", "timeout_ms"]),
            ("run", &[]),
            ("parallel", &[]),
        ];
        let keys = [
            ("call", self.call.is_some()),
            ("write", self.write.is_some()),
            ("read", self.read.is_some()),
            ("until", self.until.is_some()),
            ("delay_ms", self.delay_ms.is_some()),
            ("person", self.person.is_some()),
            ("run", self.run.is_some()),
            ("parallel", self.parallel.is_some()),
            ("device", self.device.is_some()),
            ("resource", self.resource.is_some()),
            ("input", self.input.is_some()),
            ("undo", self.undo.is_some()),
            ("within", self.within.is_some()),
            ("ramp", self.ramp.is_some()),
            ("enter", self.enter.is_some()),
            ("timeout_ms", self.timeout_ms.is_some()),
        ];
        let mut present = keys.iter().filter(|(_, is)| *is).map(|(key, _)| *key);
        let first = present.next();
        let Some((kind, allowed)) = KINDS.iter().find(|(kind, _)| Some(*kind) == first) else {
            let kinds = KINDS.map(|(kind, _)| format!("`{kind}`"));
            return Err(format!("it needs one of {}", kinds.join(", ")));
        };
        match present.find(|key| !allowed.contains(key)) {
            Some(key) => Err(format!("`{key}` does not go with `{kind}`")),
            None => Ok(()),
        }
    }
}

pub fn device_id(text: &str, endpoint: &EndpointId) -> Result<DeviceId, String> {
    let by_path = || {
        let (bench, device) = text.split_once('/')?;
        Some(endpoint.device(&bench.parse().ok()?, &device.parse().ok()?))
    };
    text.parse().ok().or_else(by_path).ok_or_else(|| {
        let text = abridge(text, 80);
        format!("{text:?} is not a device; write bench/device, such as b1/psu")
    })
}

const NOT_LOOKED_UP: &str = "cap.internal.short_name.v1";

impl CommandKeys {
    fn action(self) -> Result<Action, String> {
        let (name, input) = match (self.call, self.input, self.write) {
            (Some(_), ..) if self.ramp.is_some() => return Err("only a `write` can `ramp`".into()),
            (Some(class), input, None) => (class, input.unwrap_or_default()),
            (None, None, Some(patch)) => (CapabilityId::CONFIGURE.to_owned(), patch),
            _ => return Err("it needs either `call`, with its `input`, or `write`".into()),
        };
        let (capability_id, short_name) = match name.parse() {
            Ok(id) => (id, None),
            Err(_) => (CapabilityId::literal(NOT_LOOKED_UP), Some(name)),
        };
        let within = self.within.unwrap_or_default();
        if let Some(field) = within.keys().find(|field| !input.contains_key(*field)) {
            let field = abridge(field, 80);
            return Err(format!(
                "`within` names `{field}`, which the step does not set"
            ));
        }
        Ok(Action {
            capability_id,
            short_name,
            resource: self.resource,
            input: input.into(),
            is_idempotent: false,
            only_reads: false,
            ramp: self.ramp.and_then(|ramp| match ramp {
                RampKey::Flag(is_wanted) => is_wanted.then(Ramp::default),
                RampKey::Table(ramp) => Some(ramp),
            }),
            within,
            is_in_approval: false,
        })
    }
}

impl ForTable {
    fn values(&self, heading: &Plan) -> Result<(u64, Values), String> {
        match (&self.from, &self.to, &self.points, &self.values) {
            (Some(from), Some(to), Some(points), None) => {
                check_quantity("from", from)?;
                check_quantity("to", to)?;
                let points = count("points", points, heading)?;
                match points == 1 && from != to {
                    true => Err("`points` is 1, so the loop would not reach `to`".into()),
                    false => Ok((points, Values::Range(from.clone(), to.clone()))),
                }
            }
            (None, None, None, Some(values)) => match from_inputs("values", values, heading)? {
                Value::Array(items) if !items.is_empty() => {
                    Ok((items.len() as u64, Values::List(items)))
                }
                _ => Err("`values` must be a list of one value or more".into()),
            },
            _ => Err("`for` needs either `from`, `to` and `points`, or `values`".into()),
        }
    }
}

impl GuardTable {
    /// Its steps have yet to be filled in.
    pub fn check(&self, heading: &Plan, endpoint: &EndpointId) -> Result<Guard, String> {
        let by_default = Quantity::Number(DEFAULT_GUARD_TIMEOUT_MS.into());
        let condition = UntilTable {
            field: self.field.clone(),
            equals: self.equals.clone(),
            min: self.min.clone(),
            max: self.max.clone(),
            timeout_ms: self.timeout_ms.clone().unwrap_or(by_default),
            every_ms: self.every_ms.clone(),
            for_ms: self.for_ms.clone(),
        };
        Ok(Guard {
            device_id: device_id(&self.device, endpoint)?,
            resource: self.resource.clone(),
            condition: condition.check("guard", heading)?,
            steps: 0..0,
        })
    }
}

/// A condition is an expression, with `${` and `}` around it or without.
fn as_template(condition: &str) -> String {
    match condition.contains("${") {
        true => condition.trim().to_owned(),
        false => format!("${{{condition}}}"),
    }
}

/// For what must be known before the plan starts, such as how often a loop runs.
fn from_inputs(key: &str, template: &Value, heading: &Plan) -> Result<Value, String> {
    let filled = Scope::new(heading, &Position::default(), None).fill(template);
    filled.map_err(|unfilled| match unfilled {
        Unfilled::Unknown(text) => format!("`{key}` can use only the plan's inputs, not {text}"),
        Unfilled::Failed(why) => format!("`{key}`: {why}"),
    })
}

fn whole_number(key: &str, quantity: &Quantity, heading: &Plan) -> Result<u64, String> {
    let value = from_inputs(key, &quantity.template(), heading)?;
    let whole = value.as_f64().filter(|it| it.fract() == 0.0 && *it >= 0.0);
    (whole.map(|it| it as u64))
        .ok_or_else(|| format!("`{key}` must be a whole number, and not negative"))
}

fn count(key: &str, quantity: &Quantity, heading: &Plan) -> Result<u64, String> {
    within(key, whole_number(key, quantity, heading)?, 1, MAX_RUN_STEPS)
}

fn time_ms(key: &str, quantity: &Quantity, least: u64, heading: &Plan) -> Result<u64, String> {
    within(
        key,
        whole_number(key, quantity, heading)?,
        least,
        MAX_WAIT_MS,
    )
}

fn check_quantity(key: &str, quantity: &Quantity) -> Result<(), String> {
    match quantity {
        Quantity::Expression(text) if !(text.starts_with("${") && text.ends_with('}')) => {
            let text = abridge(text, 80);
            Err(format!(
                "`{key}` is {text:?}; write a number, or \"${{...}}\""
            ))
        }
        _ => Ok(()),
    }
}

impl UntilTable {
    fn check(&self, key: &str, heading: &Plan) -> Result<Condition<Quantity>, String> {
        (self.min.iter()).try_for_each(|min| check_quantity("min", min))?;
        (self.max.iter()).try_for_each(|max| check_quantity("max", max))?;
        if self.equals.is_some() == (self.min.is_some() || self.max.is_some()) {
            return Err(format!(
                "`{key}` needs either `equals`, or one or both of `min` and `max`"
            ));
        }
        if let [Some(min), Some(max)] = [&self.min, &self.max].map(|it| it.as_ref()?.plain())
            && min > max
        {
            return Err(format!("`min` {min} is above `max` {max}"));
        }
        let optional = |key, time: &Option<Quantity>, least| {
            time.as_ref()
                .map(|it| time_ms(key, it, least, heading))
                .transpose()
        };
        Ok(Condition {
            field: self.field.clone(),
            equals: self.equals.clone(),
            min: self.min.clone(),
            max: self.max.clone(),
            timeout_ms: time_ms("timeout_ms", &self.timeout_ms, 1, heading)?,
            every_ms: optional("every_ms", &self.every_ms, MIN_EVERY_MS)?,
            for_ms: optional("for_ms", &self.for_ms, 0)?,
        })
    }
}

fn within(key: &str, value: u64, least: u64, most: u64) -> Result<u64, String> {
    match (least..=most).contains(&value) {
        true => Ok(value),
        false => Err(format!("`{key}` is {value}, not {least} to {most}")),
    }
}
