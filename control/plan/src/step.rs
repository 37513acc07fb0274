//! Checks one step of a plan by itself, and says what it does.

use fabric_schemas::json::abridge;
use fabric_schemas::{CapabilityId, DeviceId, EndpointId, Name};
use fabric_source::suggest;

use super::document::{CommandKeys, Document, StepTable};
use super::{Action, Condition, MAX_STEPS, MAX_WAIT_MS, MIN_EVERY_MS, Work, placeholder};

pub enum StepKind<'a> {
    Work(Box<Work>),
    Run(&'a Name, Option<usize>),
}

/// What to write in place of a name that is not among `names`.
pub fn offer<'a>(written: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    match Vec::from_iter(names) {
        names if names.is_empty() => "there are none".to_owned(),
        names => abridge(&suggest(written, names), 300),
    }
}

impl StepTable {
    pub fn kind(&self, document: &Document, endpoint: &EndpointId) -> Result<StepKind<'_>, String> {
        self.check_keys()?;
        if let Some(routine) = &self.run {
            if !document.routine.contains_key(routine) {
                let advice = offer(routine.as_str(), document.routine.keys().map(Name::as_str));
                return Err(format!("there is no routine `{routine}`; {advice}"));
            }
            within("times", self.times.unwrap_or(1) as u64, 1, MAX_STEPS as u64)?;
            return Ok(StepKind::Run(routine, self.times));
        }
        let resource = self.resource.clone();
        let work = match (self.delay_ms, &self.until) {
            (Some(delay_ms), _) => Work::DelayMs(within("delay_ms", delay_ms, 1, MAX_WAIT_MS)?),
            (_, Some(condition)) => Work::Until {
                device_id: self.device_id(endpoint)?,
                resource,
                condition: check_condition(condition)?,
            },
            _ => {
                let command = CommandKeys {
                    resource,
                    call: self.call.clone(),
                    input: self.input.clone(),
                    write: self.write.clone(),
                };
                let undo = self.undo.clone().map(|mut undo| {
                    undo.resource = undo.resource.or(self.resource.clone());
                    undo.action().map_err(|why| format!("`undo`: {why}"))
                });
                Work::Command {
                    device_id: self.device_id(endpoint)?,
                    action: command.action()?,
                    undo: undo.transpose()?,
                }
            }
        };
        Ok(StepKind::Work(Box::new(work)))
    }

    /// A key that would be ignored is a mistake.
    fn check_keys(&self) -> Result<(), String> {
        const KINDS: [(&str, &[&str]); 5] = [
            ("call", &["device", "resource", "input", "undo"]),
            ("write", &["device", "resource", "undo"]),
            ("until", &["device", "resource"]),
            ("delay_ms", &[]),
            ("run", &["times"]),
        ];
        let keys = [
            ("call", self.call.is_some()),
            ("write", self.write.is_some()),
            ("until", self.until.is_some()),
            ("delay_ms", self.delay_ms.is_some()),
            ("run", self.run.is_some()),
            ("device", self.device.is_some()),
            ("resource", self.resource.is_some()),
            ("input", self.input.is_some()),
            ("undo", self.undo.is_some()),
            ("times", self.times.is_some()),
        ];
        let mut present = keys.iter().filter(|(_, is)| *is).map(|(key, _)| *key);
        let first = present.next();
        let Some((kind, allowed)) = KINDS.iter().find(|(kind, _)| Some(*kind) == first) else {
            return Err("it needs one of `call`, `write`, `until`, `delay_ms` and `run`".into());
        };
        match present.find(|key| !allowed.contains(key)) {
            Some(key) => Err(format!("`{key}` does not go with `{kind}`")),
            None => Ok(()),
        }
    }

    fn device_id(&self, endpoint: &EndpointId) -> Result<DeviceId, String> {
        let text = self.device.as_deref();
        let text = text.ok_or("the key `device` is missing; add it")?;
        let by_path = || {
            let (bench, device) = text.split_once('/')?;
            Some(endpoint.device(&bench.parse().ok()?, &device.parse().ok()?))
        };
        text.parse().ok().or_else(by_path).ok_or_else(|| {
            let text = abridge(text, 80);
            format!("{text:?} is not a device; write bench/device, such as b1/psu")
        })
    }
}

impl CommandKeys {
    fn action(self) -> Result<Action, String> {
        let (capability_id, input) = match (self.call, self.input, self.write) {
            (Some(class), input, None) => (class, input.unwrap_or_default()),
            (None, None, Some(patch)) => (CapabilityId::literal(CapabilityId::CONFIGURE), patch),
            _ => return Err("it needs either `call`, with its `input`, or `write`".into()),
        };
        Ok(Action {
            capability_id,
            resource: self.resource,
            input: input.into(),
            is_idempotent: false,
        })
    }
}

fn check_condition(condition: &Condition) -> Result<Condition, String> {
    within("timeout_ms", condition.timeout_ms, 1, MAX_WAIT_MS)?;
    let every_ms = condition.every_ms.unwrap_or(MIN_EVERY_MS);
    within("every_ms", every_ms, MIN_EVERY_MS, MAX_WAIT_MS)?;
    match (&condition.equals, condition.min, condition.max) {
        (None, None, None) | (Some(_), Some(_), _) | (Some(_), _, Some(_)) => {
            Err("`until` needs either `equals`, or one or both of `min` and `max`".into())
        }
        (Some(wanted), ..) if !placeholder::all(wanted).is_empty() => {
            Err("`until` takes no placeholder".into())
        }
        (_, Some(min), Some(max)) if min > max => Err(format!("`min` {min} is above `max` {max}")),
        _ => Ok(condition.clone()),
    }
}

fn within(key: &str, value: u64, least: u64, most: u64) -> Result<u64, String> {
    match (least..=most).contains(&value) {
        true => Ok(value),
        false => Err(format!("`{key}` is {value}, not {least} to {most}")),
    }
}
