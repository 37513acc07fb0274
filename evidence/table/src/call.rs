//! What one receipt puts into a row.

use std::collections::BTreeMap;

use fabric_schemas::manifest::{Quality, Verb};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Timestamp, catalogue, json};
use serde_json::{Number, Value};

/// The cluster's own receipt of a step: what a person entered, the reading that ended a wait, or
/// what went wrong.
const PLAN_STEP: &str = "x-cap.labfabric.plan_step.v1";
/// A plan's own receipt. It names a step if the plan was stopped there.
const PLAN_RUN: &str = "cap.internal.composition_run.v1";
const PLAN_STARTED: &str = "x-cap.labfabric.plan_started.v1";
/// A member's word that it gave a labelled reading which its bench could not record.
pub const UNKEPT_READ: &str = "x-cap.labfabric.unkept.read.v1";
const MEASUREMENT: &str = "measurement.capture";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nature {
    /// A write. Its values hold until they are written again.
    Setting,
    Action,
    Measurement,
    /// A stop, a safe state or a restore, after which no earlier write of the device holds.
    Reset,
}

/// What a group of columns is named after.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Step {
        name: String,
        /// Its path without the numbers of passes. A routine can be run from several places.
        route: String,
    },
    Device {
        device: DeviceId,
        resource: String,
        action: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Written,
    Input,
    Output,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Field {
    pub source: Source,
    pub part: Part,
    pub path: String,
    pub unit: Option<String>,
}

/// Which column a cell belongs in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Loop(String),
    Label(String),
    Value(Field),
    Quality(Field),
}

pub struct Call<'a> {
    pub receipt: &'a Receipt,
    pub nature: Nature,
    pub source: Source,
    /// Its reader may know that it went wrong, and nothing of what it set, measured or was told.
    pub is_hidden: bool,
}

/// Whether something was set, done, measured or read.
pub fn is_data(receipt: &Receipt) -> bool {
    nature(receipt).is_some_and(|it| it != Nature::Reset)
}

/// The device that a receipt tells of, which its reader must be allowed to read.
pub fn subject(receipt: &Receipt) -> DeviceId {
    let named = receipt.vendor.fabric.input["device_id"].as_str();
    let named = named.filter(|_| receipt.capability_id == PLAN_STEP || is_unkept_read(receipt));
    (named.and_then(|id| id.parse().ok())).unwrap_or_else(|| receipt.device_id.clone())
}

/// How the plan ended, if this is its final receipt and it did not complete. The reason may tell of
/// any of its devices.
pub fn ending(plan: CommandId, receipt: &Receipt, with_reason: bool) -> Option<String> {
    let is_its_own = is_plans_own(receipt) && receipt.command_id == plan;
    let how = match receipt.status {
        _ if !is_its_own => return None,
        Status::Failed => "The plan failed",
        Status::Cancelled => "The plan was cancelled",
        Status::Unknown => "The plan's outcome is unknown",
        _ => return None,
    };
    Some(match reason(receipt).filter(|_| with_reason) {
        Some(why) => format!("{how}: {why}"),
        None => how.to_owned(),
    })
}

/// Why it did not complete.
pub fn reason(receipt: &Receipt) -> Option<&str> {
    let error = receipt.error.as_ref().map(|it| it.message.as_str());
    let cancelled = receipt.cancellation.as_ref().map(|it| it.reason.as_str());
    error.or(cancelled).filter(|it| !it.is_empty())
}

pub fn is_plans_own(receipt: &Receipt) -> bool {
    receipt.capability_id == PLAN_RUN && receipt.device_id.bench().is_none()
}

/// The plan whose start this receipt announces.
pub fn started_plan(receipt: &Receipt) -> Option<CommandId> {
    if receipt.capability_id != PLAN_STARTED || receipt.device_id.bench().is_some() {
        return None;
    }
    let mut labels = receipt.vendor.fabric.labels.iter();
    labels.find(|(key, _)| *key == "plan")?.1.parse().ok()
}

pub fn is_unkept_read(receipt: &Receipt) -> bool {
    receipt.capability_id == UNKEPT_READ && receipt.device_id.bench().is_none()
}

/// Whether it is the cluster's word that a step went wrong.
pub fn is_mishap(receipt: &Receipt) -> bool {
    receipt.capability_id == PLAN_STEP && receipt.status != Status::Completed
}

fn nature(receipt: &Receipt) -> Option<Nature> {
    let (id, origin) = (&receipt.capability_id, &receipt.vendor.fabric);
    let is_the_benchs = receipt.device_id.bench().is_some();
    Some(match id.as_str() {
        PLAN_STEP if is_mishap(receipt) && origin.input["kind"] != "read" => Nature::Action,
        PLAN_RUN if is_plans_own(receipt) && origin.step.is_some() => Nature::Action,
        PLAN_STEP => Nature::Measurement,
        _ if is_unkept_read(receipt) => Nature::Measurement,
        _ if !is_the_benchs => return None,
        CapabilityId::READ => Nature::Measurement,
        CapabilityId::CONFIGURE => Nature::Setting,
        CapabilityId::SAFE_STATE
        | CapabilityId::ESTOP
        | CapabilityId::MOTION_ESTOP
        | CapabilityId::RESTORE => Nature::Reset,
        // What a bench records of itself is bound to no resource, unlike the stage's own move.
        _ if id.matches("x-cap.labfabric.*") && receipt.resource_ids.is_empty() => return None,
        _ if id.matches("cap.internal.*") => return None,
        _ if measures(receipt) => Nature::Measurement,
        _ => Nature::Action,
    })
}

/// The catalogue knows its classes. Of an extension, only the effects of a completed call tell.
fn measures(receipt: &Receipt) -> bool {
    match catalogue::class(&receipt.capability_id) {
        Some(class) => class.verb == Verb::Read || class.effects.iter().any(|it| it == MEASUREMENT),
        None => {
            let changed_nothing = receipt.status == Status::Completed
                && receipt.effects.is_empty()
                && receipt.state_revision_before == receipt.state_revision_after;
            changed_nothing || receipt.effects.iter().any(|it| it.kind == MEASUREMENT)
        }
    }
}

/// A path without the numbers of passes.
fn route<'a>(words: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(words.filter(|word| word.parse::<u64>().is_err())).join("/")
}

fn source(receipt: &Receipt) -> Source {
    if let Some(step) = &receipt.vendor.fabric.step {
        return Source::Step {
            name: step.name.clone(),
            route: route(step.path.split('/')),
        };
    }
    let resource = receipt.resource_ids.first();
    let last_word = receipt.capability_id.as_str().rsplit('.').nth(1);
    Source::Device {
        device: subject(receipt),
        resource: resource.map(ToString::to_string).unwrap_or_default(),
        action: last_word.unwrap_or_default().to_owned(),
    }
}

impl<'a> Call<'a> {
    /// None for a receipt that has no place in a table, such as a lease's.
    pub fn of(receipt: &'a Receipt, is_hidden: bool) -> Option<Self> {
        Some(Self {
            receipt,
            is_hidden,
            nature: nature(receipt)?,
            source: source(receipt),
        })
    }

    /// For a person.
    pub fn name(&self) -> &str {
        match &self.source {
            _ if is_plans_own(self.receipt) => "the plan",
            Source::Step { name, .. } => name,
            Source::Device { device, .. } => device.path(),
        }
    }

    /// Only a plan's end belongs to the row at which it was stopped.
    pub fn started_at(&self) -> Timestamp {
        let receipt = self.receipt;
        let stopped_at = receipt.ended_at.filter(|_| is_plans_own(receipt));
        (stopped_at.or(receipt.started_at)).unwrap_or(receipt.accepted_at)
    }

    /// The receipt that settles an unknown outcome may be hours younger than the act.
    pub fn ended_at(&self) -> Timestamp {
        let is_late = self.receipt.vendor.reconciles.is_some();
        let ended_at = self.receipt.ended_at.filter(|_| !is_late);
        ended_at.unwrap_or(self.started_at())
    }

    /// The route to each loop around it. A routine's loop is another each time that it is run.
    pub fn loops(&self) -> Vec<String> {
        let Some(step) = &self.receipt.vendor.fabric.step else {
            return Vec::new();
        };
        let route_to = |name: &str| {
            let above = route(step.path.split('/').take_while(|word| *word != name));
            format!("{above}/{name}")
        };
        step.loops.iter().map(|it| route_to(&it.step)).collect()
    }

    /// Where in the run it was made: its loops' values, and its labels.
    pub fn context(&self) -> Vec<(Key, Value)> {
        let origin = &self.receipt.vendor.fabric;
        let loops = origin.step.iter().flat_map(|step| &step.loops);
        let loops = loops.map(|it| (Key::Loop(it.name.clone()), it.value.clone()));
        let labels = origin.labels.iter();
        let labels = labels.map(|(key, value)| (Key::Label(key.to_owned()), label_value(value)));
        loops.chain(labels).collect()
    }

    /// What it set and measured. A refused call changed nothing, so it has no cell.
    pub fn cells(&self) -> Vec<(Key, Value)> {
        let receipt = self.receipt;
        let units = &receipt.vendor.fabric.units;
        let output = receipt.output.as_ref().unwrap_or(&Value::Null);
        let is_completed = receipt.status == Status::Completed;
        let mut cells = Vec::new();
        let mut add = |part, values: &Value, units: &BTreeMap<String, String>| {
            for (path, value) in flatten(values) {
                let unit = units.get(&path).cloned();
                // Nobody knows what a write that did not complete has left behind.
                let is_known = is_completed || part == Part::Output;
                let value = if is_known { value.clone() } else { Value::Null };
                cells.push((Key::Value(self.field(part, path, unit)), value));
            }
        };
        match self.nature {
            _ if self.is_hidden || is_unkept_read(receipt) => return cells,
            _ if receipt.status == Status::Rejected || is_plans_own(receipt) => {}
            Nature::Reset => {}
            Nature::Setting => {
                let applied = output.get("applied").filter(|_| is_completed);
                add(
                    Part::Written,
                    applied.unwrap_or(receipt.sent()),
                    &units.input,
                );
                // A ramp that was cut short says how far it got.
                for (name, value) in flatten(&output["reached"]) {
                    let (path, unit) = (format!("reached.{name}"), units.input.get(&name));
                    let field = self.field(Part::Output, path, unit.cloned());
                    cells.push((Key::Value(field), value.clone()));
                }
            }
            _ if self.is_reading() => cells = self.readings(output),
            Nature::Action | Nature::Measurement => {
                add(Part::Input, receipt.sent(), &units.input);
                add(Part::Output, output, &units.output);
            }
        }
        if !receipt.artifacts.is_empty() {
            let digests = receipt.artifacts.iter().map(|it| it.digest.to_string());
            let field = self.field(Part::Output, "artifacts".to_owned(), None);
            cells.push((Key::Value(field), Vec::from_iter(digests).join(" ").into()));
        }
        cells
    }

    /// The fields that it read, each with its quality and the reason for that.
    pub fn qualities(&self) -> Vec<(&str, Quality, Option<&str>)> {
        let output = self
            .receipt
            .output
            .as_ref()
            .filter(|_| self.is_reading() && !self.is_hidden);
        let notes = output.and_then(|it| it["readings"].as_object());
        let mut qualities = Vec::new();
        for (field, note) in notes.into_iter().flatten() {
            // What a person has entered has a unit, and no quality.
            let quality = match note.get("quality") {
                Some(said) => serde_json::from_value(said.clone()).unwrap_or(Quality::Uncertain),
                None => Quality::Good,
            };
            qualities.push((field.as_str(), quality, note["reason"].as_str()));
        }
        qualities
    }

    fn is_reading(&self) -> bool {
        [CapabilityId::READ, PLAN_STEP].contains(&self.receipt.capability_id.as_str())
    }

    fn readings(&self, output: &Value) -> Vec<(Key, Value)> {
        let field = |path: &str| {
            let stated = self.receipt.vendor.fabric.units.output.get(path);
            let unit = (stated.map(String::as_str)).or(output["readings"][path]["unit"].as_str());
            self.field(Part::Output, path.to_owned(), unit.map(str::to_owned))
        };
        let mut cells = Vec::new();
        for (path, value) in flatten(&output["state"]) {
            cells.push((Key::Value(field(&path)), value.clone()));
        }
        for (path, quality, _) in self.qualities() {
            cells.push((Key::Quality(field(path)), json::to_value(&quality)));
        }
        if output["note"].is_string() && output["state"].get("note").is_none() {
            cells.push((Key::Value(field("note")), output["note"].clone()));
        }
        cells
    }

    fn field(&self, part: Part, path: String, unit: Option<String>) -> Field {
        Field {
            source: self.source.clone(),
            part,
            path,
            unit,
        }
    }
}

/// The values in an object, and in the objects inside it. `x-fabric` only points to an artifact.
fn flatten(values: &Value) -> Vec<(String, &Value)> {
    let mut leaves = Vec::new();
    let members = values.as_object().into_iter().flatten();
    for (name, value) in members.filter(|(name, _)| *name != "x-fabric") {
        if value.is_object() {
            let inner = flatten(value).into_iter();
            leaves.extend(inner.map(|(path, value)| (format!("{name}.{path}"), value)));
        } else {
            leaves.push((name.clone(), value));
        }
    }
    leaves
}

/// A number, if nothing of the text is lost by that: `7` and `0.25`, but not `007` or `1.50`.
fn label_value(text: &str) -> Value {
    const EXACT_DIGITS: usize = 15;
    let is_exact =
        text.len() <= EXACT_DIGITS && text.parse::<f64>().is_ok_and(|it| it.to_string() == text);
    let number = text.parse::<Number>().ok().filter(|_| is_exact);
    number.map_or_else(|| text.into(), Value::Number)
}
