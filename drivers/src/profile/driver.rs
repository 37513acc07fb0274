//! The driver that a profile yields.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{Description, DeviceState, InterlockState};
use fabric_schemas::{CapabilityId, Code, Object, ResourceId, Timestamp, catalogue};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::describe::READ_CLASSES;
use super::file::{Action, File, Input, Kind, Property, Resource};
use super::outputs::{self, AcceptedAction};
use super::run::{Run, Scale};
use super::state::{Scope, StateReader};
use super::{arrays, stop, world};
use crate::faults::{FAULT_INJECT, Injection};
use crate::latest::Latest;
use crate::turns::Turns;
use crate::wire::{Commands, Encoded, Expected, Field, Line, Message, Outgoing, Pattern, Protocol};
use crate::wire::{Reader, Reading};
use crate::{Artifact, Credentials, Driver, DriverError, Execution, Output, Sample, SampleRead};

/// The output that the driver adds when a class has it.
pub const SAMPLED_AT: &str = "sampled_at";

pub struct ProfileDriver {
    file: Arc<File>,
    description: Description,
    line: Turns<Line>,
    credentials: Credentials,
    models: Mutex<DeviceState>,
    taken: Latest<AcceptedAction>,
    state: StateReader,
}

impl ProfileDriver {
    pub fn new(file: Arc<File>, description: Description, line: Line) -> Self {
        let models = file.resources.iter().filter(|r| r.is_model()).map(|model| {
            let properties = model.properties.iter();
            let state = properties.filter_map(|p| Some((p.name.clone(), p.initial.clone()?)));
            (model.name.clone(), state.collect())
        });
        Self {
            credentials: line.credentials().clone(),
            line: Turns::new(line),
            models: Mutex::new(models.collect()),
            taken: Latest::default(),
            state: StateReader::default(),
            description,
            file,
        }
    }

    fn resource(&self, id: &ResourceId) -> Result<&Resource, DriverError> {
        let unknown = || DriverError::Failed(Code::ResourceUnknown, format!("no resource {id}"));
        self.file.resource(id).ok_or_else(unknown)
    }

    /// Runs work that only asks. A stop interrupts it, and it starts again afterwards.
    async fn around_stops<T, F: Future<Output = T>>(&self, work: impl Fn() -> F) -> T {
        loop {
            if let Some(done) = self.line.until_stop(self.line.epoch(), work()).await {
                return done;
            }
        }
    }

    async fn read_state(&self, id: &ResourceId, scope: Scope<'_>) -> Result<Sample, DriverError> {
        if let Some(state) = self.models.lock().get(id) {
            return Ok(state.clone().into());
        }
        let resource = self.resource(id)?;
        let read = || self.state.read(&self.file, resource, scope, &self.line);
        self.around_stops(read).await
    }

    /// The field with the scale that its instrument has now, for the commands at `carriers`.
    async fn in_present_scale<'a>(
        &self,
        name: &str,
        field: &'a Field,
        carriers: Vec<usize>,
        run: &mut Run<'_>,
    ) -> Result<Cow<'a, Field>, DriverError> {
        if field.terms().next().is_none() {
            return Ok(Cow::Borrowed(field));
        }
        let read = || async {
            let mut line = self.line.take().await;
            line.leave_stop_mode();
            Reader::begin().present_conversion(&mut line, field).await
        };
        let conversion = self.around_stops(read).await?;
        let unknown = |why| DriverError::Invalid(format!("the scale of {name} is unknown: {why}"));
        let conversion = conversion.map_err(unknown)?;
        run.rely_on(Scale {
            name: name.to_owned(),
            field: field.clone(),
            conversion,
            carriers,
        });
        Ok(Cow::Owned(field.inverting(conversion)))
    }

    fn order<'a>(
        &self,
        message: &'a Message,
        ack: Option<&'a Pattern>,
        spell: &dyn Fn(&str) -> Result<Encoded, String>,
    ) -> Result<Outgoing<'a>, DriverError> {
        let order = message.order(ack, spell).map_err(DriverError::Invalid)?;
        (self.file.protocol().check_order(&order)).map_err(DriverError::Invalid)?;
        Ok(order)
    }

    /// Builds every command before the first is sent, so that a bad input sends nothing.
    fn orders<'a>(
        &self,
        commands: &'a Commands,
        input: &Object,
        field: impl Fn(&str) -> Option<&'a Field>,
    ) -> Result<Vec<Outgoing<'a>>, DriverError> {
        let plain = Field::default();
        let spell = |name: &str| {
            let value = input.get(name).unwrap_or(&Value::Null);
            spelled(name, field(name).unwrap_or(&plain), value)
        };
        let order = |message| {
            Ok(Outgoing {
                timeout_ms: commands.timeout_ms,
                ..self.order(message, commands.ack.as_ref(), &spell)?
            })
        };
        commands.send.iter().map(order).collect()
    }

    /// Returns what it read to see that the write had arrived, if that can serve as its readback.
    async fn write(
        &self,
        resource: &Resource,
        patch: &Object,
        mut run: Run<'_>,
    ) -> Result<Option<Object>, DriverError> {
        if let Some(state) = self.models.lock().get_mut(&resource.name) {
            run.check()?;
            state.extend(patch.clone());
            return Ok(None);
        }
        let (mut orders, mut last) = (Vec::new(), None);
        for property in &resource.properties {
            let (name, wire) = (&property.name, &property.wire);
            if let (Some(value), Some(set)) = (patch.get(name), &wire.set) {
                let carriers = vec![orders.len()];
                let scaled = self
                    .in_present_scale(name, wire, carriers, &mut run)
                    .await?;
                let spell = |_: &str| spelled(name, &scaled, value);
                orders.push(Outgoing {
                    before: &wire.before,
                    timeout_ms: wire.timeout_ms,
                    ..self.order(set, wire.ack.as_ref(), &spell)?
                });
                last = Some((property, value));
            }
        }
        if let Some((order, (property, value))) = orders.last_mut().zip(last) {
            order.expected = expected(property, value);
        }
        let replied = run.actuate(&orders).await?.shown;
        let shown = self.confirm_arrival(&orders, &run).await?.or(replied);
        let name = last.map(|(property, _)| property.name.clone());
        Ok(name.zip(shown).map(|field| Object::from_iter([field])))
    }

    /// A line of text goes out whether or not an instrument is there. If nothing answered the
    /// last one, the answer to a query after it shows that it arrived. That query is its readback
    /// if it can be, and the value is then returned.
    async fn confirm_arrival(
        &self,
        orders: &[Outgoing<'_>],
        run: &Run<'_>,
    ) -> Result<Option<Value>, DriverError> {
        let last = self.file.text.as_ref().zip(orders.last());
        let Some((_, order)) = last.filter(|(text, it)| !text.is_answered(&it.to, it.ack)) else {
            return Ok(None);
        };
        let Some(expected) = order.expected else {
            run.hear_any(self.file.harmless_readings()).await?;
            return Ok(None);
        };
        let read = run.observe(&[(expected.kind, expected.field)]).await?;
        Ok(read.first().and_then(Reading::value).cloned())
    }

    /// Sends an action's commands and waits for its end. Returns the outputs in their reply.
    async fn carry_out(
        &self,
        command: &Checked,
        action: &Action,
        run: &mut Run<'_>,
    ) -> Result<Object, DriverError> {
        let (resource, input) = (self.resource(command.resource())?, command.fields());
        self.taken.forget(&resource.name);
        let mut fields = BTreeMap::new();
        for Input { name, wire, .. } in &action.inputs {
            let carriers = action.wire.carriers(name);
            let scaled = self.in_present_scale(name, wire, carriers, run).await?;
            fields.insert(name.as_str(), scaled);
        }
        let mut orders = self.orders(&action.wire, input, |name| Some(&**fields.get(name)?))?;
        if let Some(last) = orders.last_mut() {
            last.is_followed = action.follow_ms.is_some();
        }
        let until = action.until.as_ref();
        let ending = until.and_then(|until| Some((until, resource.property(&until.property)?)));
        if let Some((until, watched)) = ending {
            run.watch_for(until, watched);
        }
        let mut reply = run.actuate(&orders).await?;
        if let Some((every_ms, last)) = action.follow_ms.zip(orders.last()) {
            reply = run.follow_command(&last.to, every_ms).await?;
        }
        let given = outputs::replied(action, reply, &self.credentials)?;
        let ended = match ending {
            Some(ending) => run.follow(action, ending, input).await,
            None => self.confirm_arrival(&orders, run).await.map(drop),
        };
        let taken = AcceptedAction {
            given: given.clone(),
            is_over: false,
            connection: run.connection,
            furthest: run.furthest,
        };
        self.taken.remember(command, taken);
        ended.map(|()| given)
    }

    /// Adds to a step's output the hash of the state that it left.
    async fn with_state_hash(&self, mut output: Output) -> Result<Output, DriverError> {
        for resource in &self.description.resources {
            let read = self
                .read_briefly(&resource.resource_id, &BTreeSet::new(), None)
                .await;
            let lost = |error| DriverError::Unknown(format!("it was stepped, and then {error}"));
            let hash = world::state_hash(resource, read.map_err(lost)?.state);
            output.value["state_hash"] = hash.to_string().into();
        }
        Ok(output)
    }

    async fn act(
        &self,
        command: &Checked,
        action: &Action,
        mut run: Run<'_>,
    ) -> Result<Output, DriverError> {
        let (input, sends) = (command.fields(), !action.wire.send.is_empty());
        let fields: Vec<_> = action.measured().map(|o| (o.kind, &o.wire)).collect();
        let mut output = Object::new();
        let read = if sends {
            output = self.carry_out(command, action, &mut run).await?;
            let has_amount = action
                .outputs
                .iter()
                .any(|it| action.expectation(it).is_some());
            match action.measures_slowly() && !has_amount {
                true => run.fetch(&fields).await?,
                false => run.observe(&fields).await?,
            }
        } else {
            if action.is_stop() {
                self.stop().await?;
            }
            let read = || async { self.line.take().await.read(&fields).await };
            run.unless_cancelled(self.around_stops(read)).await?
        };
        let (mut artifacts, mut numbers, mut missing) = (Vec::new(), Vec::new(), None);
        for (declared, reading) in action.measured().zip(read) {
            let name = declared.name.clone();
            match reading {
                Reading::Value(value) => drop(output.insert(name, value)),
                Reading::Array(array) => numbers.push((declared, array)),
                Reading::Block(bytes) => {
                    output.insert(name.clone(), bytes.digest().to_string().into());
                    artifacts.push(Artifact {
                        name,
                        media_type: declared.wire.block.clone().unwrap_or_default(),
                        bytes,
                    });
                }
                Reading::NoValue(why) | Reading::NoScale(why) => {
                    missing = Some(format!("{name} has no value: {why}"))
                }
                Reading::Uncertain(_, why) => missing = Some(format!("{name} is UNCERTAIN: {why}")),
            }
        }
        if sends {
            let taken = AcceptedAction {
                given: output.clone(),
                is_over: true,
                ..AcceptedAction::default()
            };
            self.taken.remember(command, taken);
        }
        if let Some(why) = missing {
            return Err(DriverError::Failed(Code::DeviceFailed, why));
        }
        outputs::check(action, input, &output)?;
        artifacts.extend(arrays::place(action, numbers, &mut output));
        for declared in &action.outputs {
            let repeated = declared.input.as_ref().and_then(|name| input.get(name));
            if let Some(value) = repeated.or(declared.value.as_ref()) {
                output.insert(declared.name.clone(), value.clone());
            }
        }
        if catalogue::class(&action.capability)
            .is_some_and(|class| class.output_schema["properties"].get(SAMPLED_AT).is_some())
        {
            output.insert(SAMPLED_AT.into(), Timestamp::now().to_string().into());
        }
        Ok(Output {
            artifacts,
            ..Value::from(output).into()
        })
    }
}

/// None unless the property is read back at once, and with one query.
fn expected<'a>(property: &'a Property, value: &'a Value) -> Option<Expected<'a>> {
    let readback = property.readback.as_ref()?;
    let expected = Expected {
        kind: property.kind,
        field: &property.wire,
        tolerance: readback.tolerance,
        value,
    };
    let is_at_once = readback.settle_ms == 0 && readback.state_field.is_none();
    (is_at_once && expected.query().is_some()).then_some(expected)
}

fn spelled(name: &str, field: &Field, value: &Value) -> Result<Encoded, String> {
    (field.spell(value)).map_err(|why| format!("{name} {why}"))
}

#[async_trait]
impl Driver for ProfileDriver {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError> {
        self.read_state(resource, Scope::Whole).await
    }

    async fn read_briefly(
        &self,
        resource: &ResourceId,
        needed: &BTreeSet<String>,
        only: Option<&BTreeSet<String>>,
    ) -> Result<Sample, DriverError> {
        self.read_state(resource, Scope::Brief { needed, only })
            .await
    }

    async fn sample(
        &self,
        read: &SampleRead,
        execution: &Execution,
    ) -> Result<Sample, DriverError> {
        let scope = Scope::Sample(read, execution);
        self.read_state(&read.resource, scope).await
    }

    async fn queued_errors(&self) -> Result<Vec<String>, DriverError> {
        if self
            .file
            .text
            .as_ref()
            .is_none_or(|it| it.error_queue.is_none())
        {
            return Ok(Vec::new());
        }
        self.around_stops(|| async { self.line.take().await.queued_errors().await })
            .await
    }

    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        let mut run = Run::new(&self.line, execution);
        let (id, input) = (command.capability_id(), command.fields());
        let resource = self.resource(command.resource())?;
        if *id == CapabilityId::CONFIGURE {
            return Ok(Output {
                shown: self.write(resource, input, run).await?,
                ..Output::default()
            });
        }
        if let Some(action) = resource.actions.iter().find(|a| a.capability == *id) {
            return self.act(command, action, run).await;
        }
        if self.file.world().is_some()
            && let Some(output) = world::execute(resource, command, &mut run).await?
        {
            return match *id == world::STEP {
                true => self.with_state_hash(output).await,
                false => Ok(output),
            };
        }
        if READ_CLASSES.contains(&id.as_str()) {
            let sample = run
                .unless_cancelled(self.read_state(&resource.name, Scope::Whole))
                .await?;
            return Ok(json!({"values": sample.state, SAMPLED_AT: Timestamp::now()}).into());
        }
        let is_bound = (self.description.capabilities.iter()).any(|b| b.capability_id == *id);
        match self.file.simulation.as_ref().and_then(|s| s.wire.as_ref()) {
            Some(hook) if *id == FAULT_INJECT && is_bound => {
                let injection = Injection::parse(command.input())?;
                run.actuate(&self.orders(hook, input, |_| None)?).await?;
                Ok(injection.output())
            }
            _ => Err(DriverError::Failed(
                Code::NotBound,
                format!("the profile has no action {id}"),
            )),
        }
    }

    async fn stop(&self) -> Result<(), DriverError> {
        let latency = Duration::from_millis(self.description.safety.estop.latency_ms);
        let give_up = Instant::now() + latency;
        let (mut line, _priority) = self.line.take_for_stop().await;
        for (resource, state) in self.models.lock().iter_mut() {
            for property in &self.resource(resource)?.properties {
                state.extend((property.safe.clone()).map(|safe| (property.name.clone(), safe)));
            }
        }
        if let Some(stop) = &self.file.stop {
            let orders = self.orders(&stop.wire, &Object::new(), |_| None)?;
            let has_safe_values = self.file.safe_readings().next().is_some();
            let refusal = line.stop(&orders, has_safe_values).await?;
            let confirmed = stop::confirm(&self.file, stop, &mut line, give_up).await;
            confirmed.map_err(|error| match (error, refusal) {
                (DriverError::Failed(code, finding), Some(refusal)) => {
                    DriverError::Failed(code, format!("{finding}; before that, {refusal}"))
                }
                (error, _) => error,
            })?;
        }
        Ok(())
    }

    async fn outputs_so_far(&self, command: &Checked) -> Object {
        let resource = self.file.resource(command.resource());
        let mut actions = resource.into_iter().flat_map(|it| &it.actions);
        let Some(action) = actions.find(|it| it.capability == *command.capability_id()) else {
            return Object::new();
        };
        let read = || async {
            let mut line = self.line.take().await;
            // Recalled while the line is held, so that no later command resets the count first.
            match self.taken.recall(command) {
                Some(taken) => taken.so_far(action, &mut line).await,
                None => Object::new(),
            }
        };
        self.around_stops(read).await
    }

    async fn restore(&self, state: &DeviceState) -> Result<(), DriverError> {
        let Some(state) = self.file.world().and_then(|it| state.get(&it.name)) else {
            let message = "this device cannot be restored";
            return Err(DriverError::Failed(
                Code::RestoreUnsupported,
                message.into(),
            ));
        };
        let execution = Execution::unattended();
        let mut run = Run::new(&self.line, &execution);
        world::send("restore", state.clone(), &mut run)
            .await
            .map(drop)
    }

    fn is_quarantined(&self) -> bool {
        self.line.peek().is_some_and(|line| line.is_quarantined())
    }

    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        let mut states = BTreeMap::new();
        for interlock in &self.file.interlocks {
            let read = || async {
                let mut line = self.state.take_for_interlock(&self.line).await;
                line.read(&[(Kind::String, &interlock.wire)]).await
            };
            let state = match self.around_stops(read).await.as_deref() {
                Ok([Reading::Value(word)]) if word == "closed" => InterlockState::Closed,
                Ok([Reading::Value(word)]) if word == "open" => InterlockState::Open,
                _ => InterlockState::Unknown,
            };
            states.insert(interlock.name.clone(), state);
        }
        states
    }
}
