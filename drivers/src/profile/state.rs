//! Reading a resource's state, so that a property which cannot be read spoils nothing else.
//!
//! A query that goes unanswered holds the line for its whole timeout. So a property that has been
//! silent twice is asked for less and less often, and gives way to commands.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fabric_schemas::ResourceId;
use fabric_schemas::manifest::Quality;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{MutexGuard, Notify};
use tokio::time::{Instant, sleep};

use super::file::{File, Property, Resource};
use crate::turns::Turns;
use crate::wire::{BRIEF_WAIT_MS, Field, Line, Reader, Reading, millis};
use crate::{DriverError, Execution, Sample, SampleRead};

/// A read has no receipt that could hold an artifact, so a longer array must be an action's output.
const MAX_ARRAY_NUMBERS: usize = 16_384;
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a silent property is left out of the reads that the bench makes for its own checks.
const PAUSE_OF_BRIEF_READS: Duration = Duration::from_secs(300);
/// A bench counts an interlock as unknown after two seconds, and then cuts the outputs that it gates.
const INTERLOCK_PATIENCE: Duration = Duration::from_millis(1500);

/// Whom a read is for, which decides what it asks and whom it waits for.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Whole,
    /// The bench's own checks.
    Brief {
        /// It cannot do without these fields.
        needed: &'a BTreeSet<String>,
        /// Of the others, it has a use for these. None stands for all.
        only: Option<&'a BTreeSet<String>>,
    },
    Sample(&'a SampleRead, &'a Execution),
}

impl Scope<'_> {
    fn needs(self, property: &Property) -> bool {
        matches!(self, Self::Brief { needed, .. } if needed.contains(&property.name))
    }

    fn includes(self, property: &Property) -> bool {
        match self {
            Self::Whole => true,
            Self::Brief { only, .. } => {
                let is_of_use = only.is_none_or(|it| it.contains(&property.name));
                self.needs(property) || is_of_use && !property.is_costly()
            }
            Self::Sample(read, _) => read.fields.contains(&property.name),
        }
    }

    /// The properties to read. A read of a few also takes those whose value is in the same replies.
    fn select(self, resource: &Resource) -> Vec<&Property> {
        let asked = Vec::from_iter(resource.properties.iter().filter(|it| self.includes(it)));
        if !matches!(self, Self::Brief { only: Some(_), .. }) {
            return asked;
        }
        let is_free = |other: &Property| {
            let shares_reply = |it: &&Property| {
                it.wire.query == other.wire.query && it.wire.request() == other.wire.request()
            };
            let needs_no_more = !other.is_costly() && other.wire.sources().next().is_none();
            needs_no_more && asked.iter().any(shares_reply)
        };
        let all = resource.properties.iter();
        all.filter(|it| self.includes(it) || is_free(it)).collect()
    }

    /// Whether this query may be sent just to hear from the instrument.
    fn allows(self, file: &File, field: &Field) -> bool {
        let Self::Sample(read, _) = self else {
            return true;
        };
        let mut exempt = read.exempt.iter().flat_map(|(id, names)| {
            names
                .iter()
                .filter_map(move |name| file.resource(id)?.property(name))
        });
        !exempt.any(|it| it.wire.request() == field.request())
    }
}

/// A turn at the line. After a failure, callers are refused at once for a while. A sample's failure
/// leaves no such pause, or a command could be refused by an instrument that has just come back.
struct Turn<'a> {
    line: MutexGuard<'a, Line>,
    leaves_no_pause: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.leaves_no_pause {
            self.line.end_pause();
        }
    }
}

/// A property whose latest queries were in vain, and cost time.
struct Trouble {
    times: u32,
    at: Instant,
    why: String,
    /// How many commands the line had sent by then. Another may make the instrument answer.
    commands: u64,
    /// It took a new connection to get over it, which would end a running action as unknown.
    costs_connection: bool,
}

impl Trouble {
    fn is_due(&self, scope: Scope, line: &Line) -> bool {
        let growing = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.times.saturating_sub(2)));
        let pause = match scope {
            _ if self.costs_connection && line.is_watched() => return false,
            // One lost reply may be chance.
            _ if self.times == 1 => Duration::ZERO,
            Scope::Brief { .. } => PAUSE_OF_BRIEF_READS,
            Scope::Whole if line.commands() != self.commands => Duration::ZERO,
            Scope::Whole | Scope::Sample(..) => growing.min(LONGEST_PAUSE),
        };
        self.at.elapsed() >= pause
    }
}

#[derive(Default)]
pub struct StateReader {
    troubles: Mutex<BTreeMap<(ResourceId, String), Trouble>>,
    command_waits: Notify,
    interlock_waits: Notify,
}

impl StateReader {
    /// Takes the line, if need be from a property that is slow to answer.
    pub async fn take_for_interlock<'a>(&self, line: &'a Turns<Line>) -> MutexGuard<'a, Line> {
        take_soon(line, &self.interlock_waits, INTERLOCK_PATIENCE).await
    }

    async fn take<'a>(
        &self,
        turns: &'a Turns<Line>,
        scope: Scope<'_>,
    ) -> Result<Turn<'a>, DriverError> {
        let mut line = match scope {
            Scope::Whole => turns.take().await,
            Scope::Brief { .. } => {
                take_soon(turns, &self.command_waits, millis(BRIEF_WAIT_MS)).await
            }
            Scope::Sample(_, execution) => tokio::select! {
                biased;
                () = execution.cancelled() => return Err(DriverError::Cancelled),
                line = turns.take() => line,
            },
        };
        line.leave_stop_mode();
        Ok(Turn {
            leaves_no_pause: matches!(scope, Scope::Sample(..)) && line.pause_left().is_zero(),
            line,
        })
    }

    /// It fails only if the instrument as a whole is away or busy.
    pub async fn read(
        &self,
        file: &File,
        resource: &Resource,
        scope: Scope<'_>,
        turns: &Turns<Line>,
    ) -> Result<Sample, DriverError> {
        let (mut reader, mut sample) = (Reader::begin(), Sample::default());
        let mut turn = self.take(turns, scope).await?;
        // An adapter takes seconds to start and connect. Its first property must not be blamed for
        // that, and then be left out of the next reads as one that is slow to answer.
        if file.adapter.is_some() && turn.line.connection().is_none() {
            turn.line.connect().await?;
        }
        let mut queries_before_turn = 0;
        let (mut busy, mut is_all_busy, mut skipped) = (None, true, None);
        for property in scope.select(resource) {
            let key = (resource.name.clone(), property.name.clone());
            let is_needed = scope.needs(property);
            // A sample takes a turn for each property, so nobody waits for more than one.
            if matches!(scope, Scope::Sample(..)) && reader.queries() > queries_before_turn {
                let commands = turn.line.commands();
                drop(turn);
                turn = self.take(turns, scope).await?;
                // An earlier reply may no longer tell the scale, or whether a value is valid.
                if turn.line.commands() != commands {
                    reader.forget_replies();
                }
                queries_before_turn = reader.queries();
            }
            let mut is_retry = false;
            if let Some(trouble) = self.troubles.lock().get(&key).filter(|_| !is_needed) {
                is_retry = trouble.is_due(scope, &turn.line);
                if !is_retry {
                    enter(
                        &mut sample,
                        property,
                        Err(format!("when last asked, {}", trouble.why)),
                    );
                    skipped = Some(DriverError::Unreachable(trouble.why.clone()));
                    continue;
                }
            }
            let (queries, connection) = (reader.queries(), turn.line.connection());
            let read = tokio::select! {
                biased;
                read = reader.read(&mut turn.line, property.kind, &property.wire) => Some(read),
                () = self.interlock_waits.notified() => None,
                () = self.command_waits.notified(), if is_retry => None,
            };
            let was_asked = read.is_none() || reader.queries() > queries;
            let read = read.unwrap_or_else(|| Err(gave_way(property)));
            is_all_busy &= matches!(read, Err(DriverError::Busy(_)));
            let error = match read {
                Ok(reading) => {
                    self.troubles.lock().remove(&key);
                    let Field {
                        valid, no_value, ..
                    } = &property.wire;
                    let is_foreseen = !valid.is_empty() || !no_value.is_empty();
                    if is_foreseen && matches!(reading, Reading::NoValue(_)) {
                        sample.declared_invalid.insert(property.name.clone());
                    }
                    if let Reading::Uncertain(_, why) = &reading {
                        let name = &property.name;
                        sample.quality.insert(name.clone(), Quality::Uncertain);
                        sample.reasons.insert(name.clone(), why.clone());
                        sample.declared_invalid.insert(name.clone());
                    }
                    enter(&mut sample, property, value_of(reading));
                    continue;
                }
                Err(error) => error,
            };
            let is_silence = matches!(error, DriverError::Unreachable(_));
            if is_silence && was_asked {
                if !turn.line.pause_left().is_zero() {
                    return Err(error);
                }
                // Whoever has waited behind the timeout goes first.
                drop(turn);
                turn = self.take(turns, scope).await?;
                check_presence(file, scope, &mut turn.line, Some(property), &error).await?;
            }
            // After a reply that does not fit, such a line is waited on until it is quiet.
            let is_slow_to_recover = file.text.is_some() && !file.has_identity();
            if let DriverError::Busy(_) = error {
                busy = Some(error.clone());
            } else if is_silence || is_slow_to_recover && turn.line.is_out_of_step() {
                let times = self.troubles.lock().get(&key).map_or(0, |it| it.times);
                let trouble = Trouble {
                    times: times.saturating_add(1),
                    at: Instant::now(),
                    why: error.to_string(),
                    commands: turn.line.commands(),
                    costs_connection: !is_silence || turn.line.connection() != connection,
                };
                self.troubles.lock().insert(key, trouble);
            }
            enter(&mut sample, property, Err(error.to_string()));
        }
        match (busy, skipped) {
            (Some(busy), _) if is_all_busy => return Err(busy),
            (_, Some(silence)) if reader.queries() == 0 => {
                check_presence(file, scope, &mut turn.line, None, &silence).await?;
            }
            _ if matches!(scope, Scope::Sample(read, _) if read.fields.is_empty()) => {
                check_presence(file, scope, &mut turn.line, None, &DriverError::Cancelled).await?;
            }
            _ => {}
        }
        sample.age = reader.age();
        Ok(sample)
    }
}

/// Waits for the line, and tells its holder so each time that `patience` has passed.
async fn take_soon<'a>(
    line: &'a Turns<Line>,
    waits: &Notify,
    patience: Duration,
) -> MutexGuard<'a, Line> {
    let mut taking = std::pin::pin!(line.take());
    let mut pause = patience;
    loop {
        tokio::select! {
            biased;
            line = &mut taking => return line,
            () = sleep(pause) => waits.notify_waiters(),
        }
        pause = millis(BRIEF_WAIT_MS);
    }
}

/// Succeeds if the instrument answers something else than the query of a `silent` property.
async fn check_presence(
    file: &File,
    scope: Scope<'_>,
    line: &mut Line,
    silent: Option<&Property>,
    silence: &DriverError,
) -> Result<(), DriverError> {
    if file.has_identity() && file.protocol().hears_the_instrument() {
        return line.identify_again().await;
    }
    let is_other = |field: &Field| silent.is_none_or(|it| it.wire.request() != field.request());
    let mut fields = line.likeliest_first(file.harmless_readings()).into_iter();
    match fields.find(|(_, field)| is_other(field) && scope.allows(file, field)) {
        Some((_, field)) => line.hear(field).await,
        None => Err(silence.clone()),
    }
}

fn gave_way(property: &Property) -> DriverError {
    DriverError::Unreachable(format!(
        "the instrument had not given {} by the time that other work needed the line",
        property.name
    ))
}

fn value_of(reading: Reading) -> Result<Value, String> {
    match reading {
        Reading::Value(value) => Ok(value),
        Reading::Uncertain(reading, _) => value_of(*reading),
        Reading::Array(numbers) if numbers.len() <= MAX_ARRAY_NUMBERS => Ok(numbers.into()),
        Reading::Array(_) | Reading::Block(_) => Err(format!(
            "the instrument gave over {MAX_ARRAY_NUMBERS} numbers; make them an action's output, \
             which becomes an artifact"
        )),
        Reading::NoValue(why) | Reading::NoScale(why) => Err(why),
    }
}

fn enter(sample: &mut Sample, property: &Property, value: Result<Value, String>) {
    let value = value.unwrap_or_else(|why| {
        sample.quality.insert(property.name.clone(), Quality::Bad);
        sample.reasons.insert(property.name.clone(), why);
        Value::Null
    });
    sample.state.insert(property.name.clone(), value);
}
