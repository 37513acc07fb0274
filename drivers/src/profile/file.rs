//! A profile as it is written. All that depends on the protocol stands in the protocol's
//! table, or under a `wire` key.

use fabric_schemas::alarm::AlarmRule;
use fabric_schemas::manifest::{
    Authority, Concurrency, Determinism, Fact, FidelityLevel, Limit, LimitRule, LinkLoss, Mode,
    Precondition, Rate, Readback, RiskClass, Slew, Validation, WhenAbandoned,
};
use fabric_schemas::published::definition;
use fabric_schemas::{CapabilityId, Name, ResourceId};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::port::SerialSettings;
pub use crate::wire::Kind;
use crate::wire::{self, Protocol};
use crate::{adapter, http, modbus, mqtt, opc_ua, text};

pub const VERSION: u32 = 1;
/// A profile has exactly one of these.
const PROTOCOL_TABLES: [&str; 6] = ["text", "modbus", "mqtt", "http", "opcua", "adapter"];

/// The TOML file that says what an instrument offers, within which limits, and how to talk to it.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(
    title = "Instrument profile",
    extend("oneOf" = PROTOCOL_TABLES.map(|it| json!({"required": [it]})))
)]
pub struct File {
    pub name: Name,
    pub title: String,
    #[serde(default)]
    pub summary: String,
    pub vendor: Option<String>,
    pub model: Option<String>,
    /// The risk of a write, and of an `x-cap` action that states none.
    pub risk: RiskClass,
    #[serde(default)]
    #[schemars(extend("$ref" = definition("tags")))]
    pub tags: Vec<String>,
    #[serde(default)]
    pub notes: Vec<String>,
    #[schemars(range(min = 1))]
    pub watchdog_ms: Option<u64>,
    /// How often its properties are read for the history. 5,000 if absent, and 0 for never.
    pub sample_ms: Option<u64>,
    #[serde(default)]
    pub link_loss: LinkLoss,
    #[serde(default)]
    pub when_abandoned: WhenAbandoned,
    /// Its commands only set up or trigger measurements, so it has nothing to stop.
    #[serde(default)]
    pub only_measures: bool,
    #[serde(default)]
    pub serial: SerialSettings,
    pub text: Option<text::Settings>,
    pub modbus: Option<modbus::Settings>,
    pub mqtt: Option<mqtt::Settings>,
    pub http: Option<http::Settings>,
    pub opcua: Option<opc_ua::Settings>,
    pub adapter: Option<adapter::Settings>,
    #[serde(rename = "resource")]
    #[schemars(length(min = 1))]
    pub resources: Vec<Resource>,
    pub stop: Option<Stop>,
    #[serde(default, rename = "interlock")]
    pub interlocks: Vec<Interlock>,
    #[serde(default, rename = "fact")]
    pub facts: Vec<Fact>,
    #[serde(default, rename = "alarm")]
    pub alarms: Vec<AlarmRule>,
    pub simulation: Option<Simulation>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resource {
    pub name: ResourceId,
    #[schemars(extend("$ref" = definition("resource_kind")))]
    pub kind: String,
    pub title: Option<String>,
    pub authority: Option<Authority>,
    /// How often it is read while someone subscribes.
    #[schemars(range(min = 0))]
    pub sample_hz: Option<f64>,
    /// Whether every sample is an event, and not only a changed one.
    #[serde(default)]
    pub telemetry: bool,
    #[serde(default)]
    pub requires_permit: bool,
    /// They must hold for every write.
    #[serde(default)]
    pub preconditions: Vec<Precondition>,
    #[serde(default, rename = "property")]
    pub properties: Vec<Property>,
    #[serde(default, rename = "action")]
    pub actions: Vec<Action>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Property {
    pub name: String,
    #[serde(default, rename = "type")]
    pub kind: Kind,
    #[schemars(extend("$ref" = definition("unit")))]
    pub unit: Option<String>,
    pub summary: Option<String>,
    /// It changes by itself, so it stays out of the state's hash.
    #[serde(default)]
    pub drifts: bool,
    /// It drifts, but never back to its safe value. If it shows that value, its output counts
    /// as cut.
    #[serde(default)]
    pub stays_on: bool,
    /// Its bench reports it as a metric.
    #[serde(default)]
    pub metric: bool,
    /// False if reading it has side effects, so that the bench's sampler must leave it alone.
    pub sample: Option<bool>,
    /// How often it is read for the history, in place of the profile's `sample_ms`.
    pub sample_ms: Option<u64>,
    /// Its value in the safe state.
    pub safe: Option<Value>,
    /// Its first value, in a `model` resource.
    pub initial: Option<Value>,
    pub limit: Option<Limit>,
    pub slew: Option<Slew>,
    pub rate: Option<Rate>,
    pub readback: Option<Readback>,
    #[serde(default)]
    pub preconditions: Vec<Precondition>,
    #[serde(default)]
    pub wire: wire::Field,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Action {
    pub capability: CapabilityId,
    pub summary: Option<String>,
    pub risk: Option<RiskClass>,
    pub idempotent: Option<bool>,
    #[serde(default)]
    pub requires_permit: bool,
    pub concurrency: Option<Concurrency>,
    #[schemars(range(min = 1))]
    pub max_duration_ms: Option<u64>,
    pub rate: Option<Rate>,
    #[serde(default)]
    pub preconditions: Vec<Precondition>,
    pub extension: Option<fabric_schemas::extension::ExtensionRef>,
    pub until: Option<Until>,
    /// Its last command goes on after the adapter has started it. The bench asks this often how far
    /// it is, until it is over.
    #[schemars(range(min = 10, max = 60_000))]
    pub follow_ms: Option<u32>,
    pub progress: Option<Progress>,
    #[serde(default)]
    pub wire: wire::Commands,
    #[serde(default, rename = "input")]
    pub inputs: Vec<Input>,
    #[serde(default, rename = "output")]
    pub outputs: Vec<Output>,
}

/// The action is over when a property of its resource has one of these values.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Until {
    pub property: String,
    #[serde(deserialize_with = "wire::one_or_more")]
    #[schemars(with = "Value")]
    pub equals: Vec<Value>,
    #[serde(default)]
    pub fails: Vec<Failing>,
    pub every_ms: u32,
}

/// A state in which a running action has failed.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Failing {
    /// A value of the property that ends the action.
    Value(Value),
    Condition(Box<wire::Condition>),
}

fabric_schemas::schema_as!(Failing, Value);

impl TryFrom<Value> for Failing {
    type Error = serde_json::Error;

    fn try_from(written: Value) -> Result<Self, serde_json::Error> {
        match written.is_object() {
            true => serde_json::from_value(written).map(Self::Condition),
            false => Ok(Self::Value(written)),
        }
    }
}

impl Until {
    /// `watched` is its `property`.
    pub fn failures(&self, watched: &Property) -> Vec<wire::Condition> {
        let condition = |failing: &Failing| match failing {
            Failing::Condition(condition) => (**condition).clone(),
            Failing::Value(value) => wire::Condition {
                source: watched.wire.clone(),
                equals: Some(value.clone()),
                means: Some(format!("{} is {value}", watched.name)),
                ..wire::Condition::default()
            },
        };
        self.fails.iter().map(condition).collect()
    }

    pub fn conditions(&self) -> impl Iterator<Item = (usize, &wire::Condition)> {
        let fails = self.fails.iter().enumerate();
        fails.filter_map(|(index, failing)| match failing {
            Failing::Condition(condition) => Some((index, &**condition)),
            Failing::Value(_) => None,
        })
    }
}

/// How far a running action is: an output, as a share of an input.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Progress {
    pub output: String,
    pub of_input: String,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub name: String,
    #[serde(default, rename = "type")]
    pub kind: Kind,
    #[schemars(extend("$ref" = definition("unit")))]
    pub unit: Option<String>,
    pub summary: Option<String>,
    pub limit: Option<Limit>,
    pub budget: Option<LimitRule>,
    pub slew: Option<Slew>,
    pub readback: Option<Readback>,
    #[serde(default)]
    pub wire: wire::Field,
}

/// It repeats an input, is a constant, is in the reply to the action, or is read afterwards.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Output {
    pub name: String,
    #[serde(default, rename = "type")]
    pub kind: Kind,
    #[schemars(extend("$ref" = definition("unit")))]
    pub unit: Option<String>,
    pub summary: Option<String>,
    pub input: Option<String>,
    pub value: Option<Value>,
    pub expect: Option<Expectation>,
    #[serde(default)]
    pub wire: wire::Field,
}

/// The action fails unless the output that the instrument gives is close to this input. With no
/// tolerance given, it must be within 1%.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table, such as `{ input = \"volume\" }`"
)]
pub struct Expectation {
    pub input: String,
    /// In the output's unit. If both are given, they add up.
    #[schemars(range(min = 0))]
    pub tolerance: Option<f64>,
    /// As a share of the input.
    #[schemars(range(min = 0))]
    pub tolerance_percent: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    pub safe_state: String,
    pub latency_ms: Option<u32>,
    /// Where the stop is that needs no software.
    pub physical: Option<String>,
    pub wire: wire::Commands,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Interlock {
    pub name: String,
    pub summary: String,
    #[schemars(extend("items" = {"$ref": definition("capability_pattern")}))]
    pub required_for: Vec<String>,
    #[serde(default)]
    pub reset_exempt: bool,
    pub wire: wire::Field,
}

/// What stands in for the instrument in mode `simulated`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Simulation {
    pub engine: String,
    pub gaps: Vec<String>,
    /// Tells the simulator to inject a fault.
    pub wire: Option<wire::Commands>,
    pub world: Option<World>,
}

/// The adapter is itself the simulator, and is reset and stepped. This is its fidelity contract.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct World {
    pub fidelity_level: FidelityLevel,
    pub determinism: Determinism,
    /// The simulated time of one tick; 0 if the model has no time.
    #[schemars(range(min = 0))]
    pub timestep_ms: f64,
    /// Its properties hold its whole state, and its adapter can take them back.
    pub snapshot_restore: bool,
    pub validation: Option<Validation>,
}

/// What properties, inputs and outputs have in common.
pub struct Shape<'a> {
    pub name: &'a str,
    pub kind: Kind,
    pub unit: Option<&'a str>,
    pub summary: Option<&'a str>,
    pub wire: &'a wire::Field,
}

macro_rules! shaped {
    ($($entry:ty),*) => {$(
        impl $entry {
            pub fn shape(&self) -> Shape<'_> {
                Shape {
                    name: &self.name,
                    kind: self.kind,
                    unit: self.unit.as_deref(),
                    summary: self.summary.as_deref(),
                    wire: &self.wire,
                }
            }
        }
    )*};
}

shaped!(Property, Input, Output);

impl Interlock {
    pub fn shape(&self) -> Shape<'_> {
        Shape {
            name: &self.name,
            kind: Kind::String,
            unit: None,
            summary: Some(&self.summary),
            wire: &self.wire,
        }
    }
}

impl File {
    /// A checked profile has exactly one.
    pub fn protocols(&self) -> impl Iterator<Item = &dyn Protocol> {
        fn erased<P: Protocol>(table: &Option<P>) -> Option<&dyn Protocol> {
            table.as_ref().map(|protocol| protocol as _)
        }
        let tables = [
            erased(&self.text),
            erased(&self.modbus),
            erased(&self.mqtt),
            erased(&self.http),
            erased(&self.opcua),
            erased(&self.adapter),
        ];
        tables.into_iter().flatten()
    }

    pub fn protocol(&self) -> &dyn Protocol {
        self.protocols()
            .next()
            .expect("the first check is for a protocol")
    }

    /// Fills in what a profile may leave out, and what each `wire` must know of its surroundings.
    pub fn complete(&mut self) {
        let is_text = self.text.is_some();
        let complete_reading = |kind: Kind, field: &mut wire::Field| {
            field.complete_sources();
            field.holds_array = kind == Kind::Array;
            if field.holds_array && is_text && !field.is_array() && field.pointer.is_none() {
                field.list = Some(",".into());
            }
        };
        for resource in &mut self.resources {
            for Property { kind, wire, .. } in &mut resource.properties {
                complete_reading(*kind, wire);
                // Outside text, a `set` may name only where its value goes.
                if let Some(set) = wire.set.as_mut().filter(|_| !is_text) {
                    set.carry_value(wire.format);
                    wire.sent_as = set.format_of(wire::VALUE);
                }
            }
            for action in &mut resource.actions {
                for Input { name, wire, .. } in &mut action.inputs {
                    wire.sent_as = action.wire.send.iter().find_map(|it| it.format_of(name));
                }
                for output in &mut action.outputs {
                    complete_reading(output.kind, &mut output.wire);
                }
            }
        }
        for interlock in &mut self.interlocks {
            interlock.wire.complete_sources();
        }
    }

    /// Every value that it can read, but for its identity.
    pub fn readings(&self) -> impl Iterator<Item = Shape<'_>> {
        let of_resources = self.resources.iter().flat_map(|resource| {
            let outputs = resource.actions.iter().flat_map(|a| &a.outputs);
            (resource.properties.iter().map(Property::shape)).chain(outputs.map(Output::shape))
        });
        let interlocks = self.interlocks.iter().map(Interlock::shape);
        (of_resources.chain(interlocks)).filter(|shape| shape.wire.query.is_some())
    }

    pub fn queries(&self) -> Vec<&str> {
        let fields = (self.readings()).flat_map(|it| it.wire.sources().chain([it.wire]));
        let actions = self.resources.iter().flat_map(|it| &it.actions);
        let failures = (actions.clone().flat_map(|it| &it.until)).flat_map(Until::conditions);
        let inputs = actions.flat_map(|it| &it.inputs);
        let fields = fields.chain(inputs.flat_map(|it| it.wire.sources()));
        let fields = fields.chain(failures.map(|(_, condition)| &condition.source));
        fields.filter_map(|it| it.query.as_deref()).collect()
    }

    pub fn has_identity(&self) -> bool {
        let of_text = self.text.as_ref().is_some_and(|it| it.identity.is_some());
        of_text || self.protocol().identity().is_some()
    }

    /// What can be asked just to hear from the instrument. Settings come first, since an
    /// instrument that is off may measure nothing. An action's query may start a measurement.
    pub fn harmless_readings(&self) -> Vec<(Kind, &wire::Field)> {
        let properties = self.resources.iter().flat_map(|r| &r.properties);
        let properties = properties.filter(|it| !it.is_costly());
        let mut readings: Vec<_> = (properties.map(|p| (p.kind, &p.wire)))
            .chain(self.interlocks.iter().map(|i| (Kind::String, &i.wire)))
            .filter(|(_, field)| field.query.is_some())
            .collect();
        readings.sort_by_key(|(_, field)| (!field.valid.is_empty(), field.set.is_none()));
        readings
    }

    /// The commands of its writes and actions.
    pub fn commands(&self) -> impl Iterator<Item = &wire::Message> {
        self.resources.iter().flat_map(|resource| {
            let sets = resource.properties.iter().flat_map(|p| &p.wire.set);
            sets.chain(resource.actions.iter().flat_map(|a| &a.wire.send))
        })
    }

    /// What it commands; or if it only measures, what it reads. Neighbours often have a status
    /// page or a stop in common, so those do not tell them apart.
    pub fn targets(&self) -> Vec<String> {
        let read = |shape: Shape| json!([shape.wire.query, shape.wire.pointer]).to_string();
        match self.actuates() {
            true => self.commands().map(wire::Message::outline).collect(),
            false => self.readings().map(read).collect(),
        }
    }

    pub fn resource(&self, name: &ResourceId) -> Option<&Resource> {
        self.resources.iter().find(|found| found.name == *name)
    }

    /// The resource that is reset and stepped, if the profile is of a world.
    pub fn world(&self) -> Option<&Resource> {
        self.simulation.as_ref()?.world.as_ref()?;
        self.resources.first()
    }

    pub fn physical_mode(&self) -> Mode {
        match self.resources.iter().any(Resource::is_model) {
            _ if self.world().is_some() => Mode::Simulated,
            true => Mode::Hybrid,
            false => Mode::Hardware,
        }
    }

    /// Whether anything but a query ever reaches the instrument.
    pub fn actuates(&self) -> bool {
        self.commands().next().is_some()
    }

    /// The properties that the instrument must show after a stop, with their values.
    pub fn safe_readings(&self) -> impl Iterator<Item = (&Property, &Value)> {
        (self.resources.iter().filter(|r| !r.is_model()))
            .flat_map(|resource| &resource.properties)
            .filter_map(|property| Some((property, property.safe.as_ref()?)))
    }
}

impl Resource {
    pub fn is_model(&self) -> bool {
        self.authority == Some(Authority::Model)
    }

    pub fn property(&self, name: &str) -> Option<&Property> {
        self.properties.iter().find(|found| found.name == name)
    }
}

impl Property {
    /// It is large or slow, and outside the state's hash, so it is read only for those who ask.
    pub fn is_costly(&self) -> bool {
        self.kind == Kind::Array || self.drifts && self.wire.timeout_ms.is_some()
    }

    pub fn is_writable(&self) -> bool {
        self.wire.set.is_some() || self.initial.is_some()
    }
}

impl Output {
    /// Whether it stands in the reply to the action's last command.
    pub fn is_replied(&self) -> bool {
        self.wire.query.is_none() && (self.wire.reply.is_some() || self.wire.pointer.is_some())
    }
}

impl Action {
    /// Such an action is the device's stop under another name.
    pub fn is_stop(&self) -> bool {
        [CapabilityId::MOTION_STOP, CapabilityId::MOTION_ESTOP].contains(&self.capability.as_str())
    }

    /// Whether it goes on after its commands were taken, until the instrument says that it is over.
    pub fn has_an_end(&self) -> bool {
        self.until.is_some() || self.follow_ms.is_some()
    }

    /// The outputs that have a query of their own.
    pub fn measured(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().filter(|o| o.wire.query.is_some())
    }

    /// Whether one of those is large, or has a timeout of its own.
    pub fn measures_slowly(&self) -> bool {
        (self.measured()).any(|it| it.wire.is_large() || it.wire.timeout_ms.is_some())
    }

    /// The output's own `expect`, or else what `progress` or the pump's class implies.
    pub fn expectation(&self, output: &Output) -> Option<Expectation> {
        let progress = self.progress.as_ref().filter(|it| it.output == output.name);
        let is_dose =
            self.capability == "cap.actuation.pump.v1" && output.name == "dispensed_volume";
        let input = (progress.map(|it| it.of_input.as_str())).or(is_dose.then_some("volume"));
        output.expect.clone().or(input.map(|input| Expectation {
            input: input.to_owned(),
            tolerance: None,
            tolerance_percent: None,
        }))
    }

    pub fn input(&self, name: &str) -> Option<&Input> {
        self.inputs.iter().find(|found| found.name == name)
    }

    pub fn output(&self, name: &str) -> Option<&Output> {
        self.outputs.iter().find(|found| found.name == name)
    }
}
