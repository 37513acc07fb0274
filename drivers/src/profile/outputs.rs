//! An action's outputs: those of finished work, those of work that was cut short, and whether
//! they are what was asked for.

use fabric_schemas::{Code, Object};
use serde_json::Value;

use super::file::{Action, Expectation, Output};
use crate::wire::{Line, Reader, Reading, Reply};
use crate::{Credentials, DriverError};

/// How far an output may be from its input, where the profile states no tolerance.
const DEFAULT_TOLERANCE_PERCENT: f64 = 1.0;
/// So that binary rounding does not fail a reading that lies exactly at the tolerance.
const ROUNDING: f64 = 1e-12;

/// What is known of an action that the instrument accepted.
#[derive(Clone, Default)]
pub struct AcceptedAction {
    /// The outputs that the instrument has given.
    pub given: Object,
    /// Whether the action ended, and its outputs were read then.
    pub is_over: bool,
    /// The connection on which it was taken.
    pub connection: Option<u64>,
    /// The highest reading of its `progress` output.
    pub furthest: f64,
}

impl AcceptedAction {
    /// The outputs that the instrument gave or gives now. Those that only repeat an input or a
    /// constant describe finished work, and a block's digest would name an artifact that
    /// nobody keeps, so they are left out.
    pub async fn so_far(mut self, action: &Action, line: &mut Line) -> Object {
        if !self.is_over {
            let read = self.read_now(action, line).await;
            self.given.extend(read.unwrap_or_default());
        }
        let is_block = |name: &str| action.output(name).is_some_and(|o| o.wire.block.is_some());
        (self.given).retain(|name, value| !value.is_null() && !is_block(name));
        self.given
    }

    async fn read_now(&self, action: &Action, line: &mut Line) -> Option<Object> {
        let single: Vec<_> = action
            .measured()
            .filter(|o| !o.wire.is_large() && o.wire.timeout_ms.is_none())
            .collect();
        line.leave_stop_mode();
        let (mut reader, mut read) = (Reader::begin(), Object::new());
        for Output {
            name, kind, wire, ..
        } in single
        {
            match reader.read(line, *kind, wire).await {
                Ok(Reading::Value(value)) => drop(read.insert(name.clone(), value)),
                Err(DriverError::Unreachable(_)) => break,
                _ => {}
            }
        }
        // On a new connection the instrument may have been reset, and then it counts from zero.
        // The stop itself can cause a new one, so a count that has kept its height is believed.
        let done = (action.progress.as_ref()).and_then(|it| read.get(&it.output)?.as_f64());
        let has_kept_count = self.furthest > 0.0 && done.is_some_and(|it| it >= self.furthest);
        (line.connection() == self.connection || has_kept_count).then_some(read)
    }
}

/// The outputs that stand in the reply to the action's last command.
pub fn replied(
    action: &Action,
    reply: Reply,
    credentials: &Credentials,
) -> Result<Object, DriverError> {
    let text = reply.text.unwrap_or_default();
    let read = |output: &Output| {
        let value = output
            .wire
            .interpret(output.kind, &text)
            .map_err(|expected| {
                let text = credentials.quote(&text);
                DriverError::Unknown(format!(
                    "the instrument answered with {text}, which is not {expected}"
                ))
            });
        Ok((output.name.clone(), credentials.redact_value(value?)))
    };
    let outputs = action.outputs.iter();
    outputs.filter(|o| o.is_replied()).map(read).collect()
}

/// Fails an action whose outputs are missing, or are not the amounts that were asked for.
pub fn check(action: &Action, input: &Object, given: &Object) -> Result<(), DriverError> {
    let failed = |message| Err(DriverError::Failed(Code::DeviceFailed, message));
    if let Some((name, _)) = given.iter().find(|(_, value)| value.is_null()) {
        return failed(format!(
            "the instrument has no value for {name}: it is out of range"
        ));
    }
    let number = |values: &Object, name: &str| values.get(name).and_then(Value::as_f64);
    for output in &action.outputs {
        let Some(expected) = action.expectation(output) else {
            continue;
        };
        let amounts = number(input, &expected.input).zip(number(given, &output.name));
        let Some((asked, reported)) = amounts else {
            continue;
        };
        if (reported - asked).abs() > expected.allowance(asked) + asked.abs() * ROUNDING {
            let unit = output.unit.as_deref().filter(|unit| *unit != "1");
            let unit = unit.map(|unit| format!(" {unit}")).unwrap_or_default();
            return failed(format!(
                "the instrument took the command, and reports {} = {reported}{unit} for {} = \
                 {asked}{unit}, which is outside the profile's tolerance; \
                 check the instrument before you repeat it",
                output.name, expected.input,
            ));
        }
    }
    Ok(())
}

impl Expectation {
    fn allowance(&self, asked: f64) -> f64 {
        let percent = match (self.tolerance, self.tolerance_percent) {
            (None, None) => DEFAULT_TOLERANCE_PERCENT,
            (_, stated) => stated.unwrap_or(0.0),
        };
        self.tolerance.unwrap_or(0.0) + asked.abs() * percent / 100.0
    }
}
