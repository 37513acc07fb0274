//! The driver that a profile yields.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{Description, DeviceState, InterlockState, Quality};
use fabric_schemas::{CapabilityId, Code, Object, ResourceId, Timestamp, catalogue};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::file::{Action, File, Kind, Resource};
use super::outputs::{self, AcceptedAction};
use super::run::Run;
use super::stop;
use crate::faults::{FAULT_INJECT, Injection};
use crate::latest::Latest;
use crate::turns::Turns;
use crate::wire::{Commands, Encoded, Field, Line, Message, Outgoing, Pattern, Protocol, Values};
use crate::{Artifact, Credentials, Driver, DriverError, Execution, Output, Sample};

/// The output that the driver adds when a class has it.
pub const SAMPLED_AT: &str = "sampled_at";

pub struct ProfileDriver {
    file: Arc<File>,
    description: Description,
    line: Turns<Line>,
    credentials: Credentials,
    models: Mutex<DeviceState>,
    taken: Latest<AcceptedAction>,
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
            description,
            file,
        }
    }

    fn resource(&self, id: &ResourceId) -> Result<&Resource, DriverError> {
        let unknown = || DriverError::Failed(Code::ResourceUnknown, format!("no resource {id}"));
        self.file.resource(id).ok_or_else(unknown)
    }

    /// Reads `fields`. A stop interrupts the read, which starts again afterwards.
    async fn query(&self, fields: &[(Kind, &Field)]) -> Result<Values, DriverError> {
        loop {
            let read = async { self.line.take().await.read(fields).await };
            if let Some(values) = self.line.until_stop(self.line.epoch(), read).await {
                return values;
            }
        }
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

    async fn write(
        &self,
        resource: &Resource,
        patch: &Object,
        mut run: Run<'_>,
    ) -> Result<(), DriverError> {
        if let Some(state) = self.models.lock().get_mut(&resource.name) {
            run.check()?;
            state.extend(patch.clone());
            return Ok(());
        }
        let mut orders = Vec::new();
        for property in &resource.properties {
            let (name, wire) = (&property.name, &property.wire);
            if let (Some(value), Some(set)) = (patch.get(name), &wire.set) {
                orders.push(Outgoing {
                    before: &wire.before,
                    timeout_ms: wire.timeout_ms,
                    ..self.order(set, wire.ack.as_ref(), &|_| spelled(name, wire, value))?
                });
            }
        }
        run.actuate(&orders).await?;
        self.confirm_arrival(&orders, &run).await
    }

    /// A line of text goes out whether or not an instrument is there. If nothing answered the
    /// last one, the answer to a query after it shows that it arrived.
    async fn confirm_arrival(
        &self,
        orders: &[Outgoing<'_>],
        run: &Run<'_>,
    ) -> Result<(), DriverError> {
        let last = self.file.text.as_ref().zip(orders.last());
        if last.is_some_and(|(text, order)| !text.is_answered(&order.to, order.ack))
            && let Some(reading) = self.file.harmless_readings().first()
        {
            run.observe(&[*reading]).await?;
        }
        Ok(())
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
        let orders = self.orders(&action.wire, input, |name| Some(&action.input(name)?.wire))?;
        let given = outputs::replied(action, run.actuate(&orders).await?, &self.credentials)?;
        let ended = match &action.until {
            Some(until) => run.follow(resource, action, until, input).await,
            None => self.confirm_arrival(&orders, run).await,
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
            run.observe(&fields).await?
        } else {
            if action.is_stop() {
                self.stop().await?;
            }
            self.query(&fields).await?
        };
        output.extend(action.measured().map(|o| o.name.clone()).zip(read.values));
        if sends {
            let taken = AcceptedAction {
                given: output.clone(),
                is_over: true,
                ..AcceptedAction::default()
            };
            self.taken.remember(command, taken);
        }
        outputs::check(action, input, &output)?;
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
        let blocks = action
            .measured()
            .filter(|o| o.wire.block.is_some())
            .zip(read.blocks);
        let artifacts = blocks.map(|(o, block)| Artifact {
            name: o.name.clone(),
            ..block
        });
        Ok(Output {
            artifacts: artifacts.collect(),
            ..Value::from(output).into()
        })
    }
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
        if let Some(state) = self.models.lock().get(resource) {
            return Ok(state.clone().into());
        }
        let properties = &self.resource(resource)?.properties;
        let fields: Vec<_> = properties.iter().map(|p| (p.kind, &p.wire)).collect();
        let Values { values, age, .. } = self.query(&fields).await?;
        let mut sample = Sample {
            age,
            ..Sample::default()
        };
        for (property, value) in properties.iter().zip(values) {
            if value.is_null() {
                sample.quality.insert(property.name.clone(), Quality::Bad);
            }
            sample.state.insert(property.name.clone(), value);
        }
        Ok(sample)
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
            self.write(resource, input, run).await?;
            return Ok(Output::default());
        }
        if let Some(action) = resource.actions.iter().find(|a| a.capability == *id) {
            return self.act(command, action, run).await;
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
            line.stop(&orders, has_safe_values).await?;
            stop::confirm(&self.file, stop, &mut line, give_up).await?;
        }
        Ok(())
    }

    async fn outputs_so_far(&self, command: &Checked) -> Object {
        let resource = self.file.resource(command.resource());
        let mut actions = resource.into_iter().flat_map(|it| &it.actions);
        let Some(action) = actions.find(|it| it.capability == *command.capability_id()) else {
            return Object::new();
        };
        let read = async |line: &mut Line| {
            // Recalled while the line is held, so that no later command resets the count first.
            match self.taken.recall(command) {
                Some(taken) => taken.so_far(action, line).await,
                None => Object::new(),
            }
        };
        loop {
            let work = async { read(&mut *self.line.take().await).await };
            if let Some(outputs) = self.line.until_stop(self.line.epoch(), work).await {
                return outputs;
            }
        }
    }

    fn is_quarantined(&self) -> bool {
        self.line.peek().is_some_and(|line| line.is_quarantined())
    }

    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        let mut states = BTreeMap::new();
        for interlock in &self.file.interlocks {
            let read = self.query(&[(Kind::String, &interlock.wire)]).await;
            let state = match read.map(|read| read.values).as_deref() {
                Ok([word]) if word == "closed" => InterlockState::Closed,
                Ok([word]) if word == "open" => InterlockState::Open,
                _ => InterlockState::Unknown,
            };
            states.insert(interlock.name.clone(), state);
        }
        states
    }
}
