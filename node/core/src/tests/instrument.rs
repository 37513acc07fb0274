//! An instrument that records whatever reaches it, and misbehaves on request.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fabric_envelope::contract::Checked;
use fabric_envelope::instrument::{DriverError, Output, Sample};
use fabric_schemas::Object;
use fabric_schemas::manifest::{Description, InterlockState, Quality};
use serde_json::{Value, json};

use crate::{DriverCall, DriverReply};

/// What the next command meets.
#[derive(Debug)]
pub enum Next {
    /// It acts, then waits for [`Instrument::finish`] or its cancellation.
    Lingers,
    /// Like that, but deaf to cancellation.
    Hangs,
    /// It acts, and the answer is lost.
    ActsUnheard,
    /// It acts, and the instrument is then unplugged.
    ActsAndVanishes,
    /// It acts, and another field changes with that.
    AlsoSets(&'static str, Value),
    /// It is acknowledged and ignored.
    Ignored,
    Errs(DriverError),
    /// It waits for [`Instrument::finish`], and is then refused.
    RefusedLater,
}

#[derive(Default)]
pub struct Panel {
    pub state: Object,
    pub actuations: Vec<Value>,
    pub script: VecDeque<Next>,
    pub stops: usize,
    pub stop_fails: bool,
    /// A stop acts, and its reply waits for [`Instrument::finish`].
    pub stop_lingers: bool,
    /// A read is never answered.
    pub read_hangs: bool,
    pub offline: bool,
    pub door: Option<InterlockState>,
    pub quality: BTreeMap<String, Quality>,
    pub age: Duration,
    /// What each read has needed. None for one of everything.
    pub needs: Vec<Option<Vec<String>>>,
    /// The fields that each sample has asked for.
    pub sampled: Vec<Vec<String>>,
    /// As lines on a cable: `level?` for each field or interlock that is read, and `set`.
    pub heard: Vec<String>,
    /// Its own latch, which a stop engages and a release lifts.
    pub is_latched: bool,
    /// A release waits for [`Instrument::finish`].
    pub release_lingers: bool,
    pub releases: usize,
    /// How many lingering calls may end.
    finished: usize,
}

/// A call that has reached the instrument, and waits for [`Instrument::finish`].
#[derive(Clone, Copy, PartialEq)]
pub enum Lingering {
    Command,
    DeafCommand,
    Refusal,
    Release,
    Stop,
    Read,
}

pub struct Instrument {
    pub description: Description,
    panel: RefCell<Panel>,
}

impl Instrument {
    pub fn new(description: Description) -> Self {
        let state = json!({ "level": 0.0, "ready": true, "doses": 0 });
        let panel = RefCell::new(Panel {
            state: serde_json::from_value(state).unwrap(),
            door: Some(InterlockState::Closed),
            ..Panel::default()
        });
        let instrument = Self { description, panel };
        instrument.take_safe_values(&mut instrument.panel());
        instrument
    }

    pub fn panel(&self) -> RefMut<'_, Panel> {
        self.panel.borrow_mut()
    }

    pub fn next(&self, next: Next) {
        self.panel().script.push_back(next);
    }

    pub fn finish(&self) {
        self.panel().finished += 1;
    }

    pub fn actuations(&self) -> usize {
        self.panel().actuations.len()
    }

    pub fn stops(&self) -> usize {
        self.panel().stops
    }

    pub fn take(&self, call: &DriverCall, is_cancelled: bool) -> Result<DriverReply, Lingering> {
        let mut panel = self.panel();
        let unplugged = || DriverError::Unreachable("unplugged".into());
        if let DriverCall::Read(read) = call {
            panel.needs.push(read.needed.clone().map(Vec::from_iter));
        }
        if let DriverCall::Sample(read) = call {
            panel.sampled.push(Vec::from_iter(read.fields.clone()));
        }
        Ok(match call {
            DriverCall::Sample(_) if is_cancelled => {
                DriverReply::Sample(Err(DriverError::Cancelled))
            }
            DriverCall::Read(_) | DriverCall::Sample(_) if panel.read_hangs => {
                return Err(Lingering::Read);
            }
            DriverCall::Read(_) | DriverCall::Sample(_) if panel.offline => {
                DriverReply::Sample(Err(unplugged()))
            }
            DriverCall::Read(_) | DriverCall::Sample(_) => {
                let mut state = panel.state.clone();
                if let DriverCall::Read(read) = call {
                    state.retain(|field, _| read.asks_for(field));
                }
                (panel.heard).extend(state.keys().map(|field| format!("{field}?")));
                DriverReply::Sample(Ok(Sample {
                    state,
                    quality: panel.quality.clone(),
                    age: panel.age,
                    ..Sample::default()
                }))
            }
            DriverCall::Interlocks => {
                panel.heard.push("door?".into());
                let door = panel.door.map(|state| ("door".to_owned(), state));
                DriverReply::Interlocks(door.into_iter().collect())
            }
            DriverCall::Execute(_) if is_cancelled => failed(DriverError::Cancelled),
            DriverCall::Execute(_) if panel.offline => failed(unplugged()),
            DriverCall::Execute(command) => execute(&mut panel, command)?,
            DriverCall::OutputsSoFar(_) => {
                DriverReply::Outputs(Object::from_iter([("dosed".to_owned(), 2.into())]))
            }
            DriverCall::Stop => {
                panel.stops += 1;
                if panel.stop_fails || panel.offline {
                    let silence = DriverError::Unknown("no reply to the stop".into());
                    return Ok(DriverReply::Done(Err(silence)));
                }
                panel.is_latched = true;
                self.take_safe_values(&mut panel);
                if panel.stop_lingers {
                    return Err(Lingering::Stop);
                }
                DriverReply::Done(Ok(()))
            }
            DriverCall::Release => {
                panel.releases += 1;
                if panel.release_lingers {
                    return Err(Lingering::Release);
                }
                panel.is_latched = false;
                DriverReply::Done(Ok(()))
            }
            other => panic!("the test device declares nothing that leads to {other:?}"),
        })
    }

    /// The reply to a lingering call, if it may end.
    pub fn end(&self, lingering: Lingering, is_cancelled: bool) -> Option<DriverReply> {
        if lingering == Lingering::Read && is_cancelled {
            return Some(DriverReply::Sample(Err(DriverError::Cancelled)));
        }
        if lingering == Lingering::Command && is_cancelled {
            return Some(failed(DriverError::Cancelled));
        }
        let mut panel = self.panel();
        let left = panel.finished.checked_sub(1)?;
        let reply = match lingering {
            Lingering::Read => return None,
            Lingering::Command | Lingering::DeafCommand => completed(),
            Lingering::Refusal => failed(DriverError::Busy("not now".into())),
            Lingering::Stop => DriverReply::Done(Ok(())),
            Lingering::Release => {
                panel.is_latched = false;
                DriverReply::Done(Ok(()))
            }
        };
        panel.finished = left;
        Some(reply)
    }

    fn take_safe_values(&self, panel: &mut Panel) {
        let safe_values = self.description.fabric.safe_values.values().flatten();
        (panel.state).extend(safe_values.map(|(field, safe)| (field.clone(), safe.clone())));
    }
}

fn execute(panel: &mut Panel, command: &Checked) -> Result<DriverReply, Lingering> {
    panel.heard.push("set".into());
    let next = panel.script.pop_front();
    match next {
        Some(Next::Errs(error)) => return Ok(failed(error)),
        Some(Next::RefusedLater) => return Err(Lingering::Refusal),
        Some(Next::Ignored) => return Ok(completed()),
        _ => {}
    }
    panel.actuations.push(command.input().clone());
    let is_set = |(field, _): &(&String, &Value)| panel.state.contains_key(*field);
    let set = command.fields().iter().filter(is_set);
    let set: Object = set.map(|(field, to)| (field.clone(), to.clone())).collect();
    if set.is_empty() {
        panel.state["doses"] = (panel.state["doses"].as_u64().unwrap() + 1).into();
    }
    panel.state.extend(set);
    match next {
        Some(Next::Lingers) => return Err(Lingering::Command),
        Some(Next::Hangs) => return Err(Lingering::DeafCommand),
        Some(Next::ActsUnheard) => return Ok(failed(DriverError::Unknown("no reply".into()))),
        Some(Next::ActsAndVanishes) => panel.offline = true,
        Some(Next::AlsoSets(field, to)) => panel.state[field] = to,
        _ => {}
    }
    Ok(completed())
}

fn completed() -> DriverReply {
    DriverReply::Executed(Ok(Output::from(json!({})).into()))
}

fn failed(error: DriverError) -> DriverReply {
    DriverReply::Executed(Err(error))
}
