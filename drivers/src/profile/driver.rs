//! The driver that a profile yields.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_schemas::contract::Checked;
use fabric_schemas::manifest::{Description, DeviceState, InterlockState, Quality};
use fabric_schemas::{CapabilityId, Code, Object, ResourceId, Timestamp, catalogue};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::file::{Action, File, Kind, Resource};
use super::run::{Run, same};
use crate::faults::{FAULT_INJECT, Injection};
use crate::turns::Turns;
use crate::wire::{Commands, Field, Line, Message, Order, Pattern, Reply, Spelled, Values};
use crate::{Artifact, Credentials, Driver, DriverError, Execution, Output, Sample};

/// The output that the driver adds when a class has it.
pub const SAMPLED_AT: &str = "sampled_at";
const SAFE_STATE_POLL: Duration = Duration::from_millis(50);

pub struct ProfileDriver {
    file: Arc<File>,
    description: Description,
    line: Turns<Line>,
    credentials: Credentials,
    models: Mutex<DeviceState>,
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
            description,
            file,
        }
    }

    fn resource(&self, id: &ResourceId) -> Result<&Resource, DriverError> {
        let unknown = || DriverError::Failed(Code::ResourceUnknown, format!("no resource {id}"));
        self.file.resource(id).ok_or_else(unknown)
    }

    /// Gives way to each stop, and starts again after it.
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
        spell: &dyn Fn(&str) -> Result<Spelled, String>,
    ) -> Result<Order<'a>, DriverError> {
        let order = message.order(ack, spell).map_err(DriverError::Invalid)?;
        (self.file.protocol().check_order(&order)).map_err(DriverError::Invalid)?;
        Ok(order)
    }

    /// Every command is spelled before the first is sent, so a bad input sends nothing.
    fn orders<'a>(
        &self,
        commands: &'a Commands,
        input: &Object,
        field: impl Fn(&str) -> Option<&'a Field>,
    ) -> Result<Vec<Order<'a>>, DriverError> {
        let plain = Field::default();
        let spell = |name: &str| {
            let value = input.get(name).unwrap_or(&Value::Null);
            spelled(name, field(name).unwrap_or(&plain), value)
        };
        let order = |message| self.order(message, commands.ack.as_ref(), &spell);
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
                orders.push(self.order(set, wire.ack.as_ref(), &|_| spelled(name, wire, value))?);
            }
        }
        run.actuate(&orders).await.map(drop)
    }

    async fn act(
        &self,
        resource: &Resource,
        action: &Action,
        input: &Object,
        mut run: Run<'_>,
    ) -> Result<Output, DriverError> {
        let orders = self.orders(&action.wire, input, |name| Some(&action.input(name)?.wire))?;
        let measured = || action.outputs.iter().filter(|o| o.wire.query.is_some());
        let fields: Vec<_> = measured().map(|o| (o.kind, &o.wire)).collect();
        let mut output = Object::new();
        let read = if action.is_stop() {
            self.stop().await?;
            self.query(&fields).await?
        } else if orders.is_empty() {
            self.query(&fields).await?
        } else {
            output = replied(action, run.actuate(&orders).await?, &self.credentials)?;
            if let Some(until) = &action.until {
                run.follow(resource, action, until, input).await?;
            }
            run.observe(&fields).await?
        };

        output.extend(measured().map(|o| o.name.clone()).zip(read.values));
        if let Some((name, _)) = output.iter().find(|(_, value)| value.is_null()) {
            let message = format!("the instrument has no value for {name}: it is out of range");
            return Err(DriverError::Failed(Code::DeviceFailed, message));
        }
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
        let blocks = measured()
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

    /// An acknowledged stop is not yet a stopped instrument.
    async fn await_safe_state(&self, line: &mut Line, give_up: Instant) -> Result<(), DriverError> {
        let safe: Vec<_> = self.file.safe_readings().collect();
        let fields: Vec<_> = safe.iter().map(|(p, _)| (p.kind, &p.wire)).collect();
        loop {
            let read = line.confirm(&fields).await;
            let values = read
                .map_err(|error| DriverError::Unknown(error.to_string()))?
                .values;
            let mut readings = safe.iter().zip(values);
            let Some(((property, safe), value)) = readings.find(|((_, a), b)| !same(a, b)) else {
                return Ok(());
            };
            if Instant::now() + SAFE_STATE_POLL >= give_up {
                let message = format!("after the stop, {} is {value}, not {safe}", property.name);
                return Err(DriverError::Failed(Code::SafeStateUnreached, message));
            }
            sleep(SAFE_STATE_POLL).await;
        }
    }
}

fn spelled(name: &str, field: &Field, value: &Value) -> Result<Spelled, String> {
    (field.spell(value)).map_err(|why| format!("{name} {why}"))
}

/// The outputs that stand in the reply to the action's last command.
fn replied(
    action: &Action,
    reply: Reply,
    credentials: &Credentials,
) -> Result<Object, DriverError> {
    let text = reply.text.unwrap_or_default();
    let read = action
        .outputs
        .iter()
        .filter(|o| o.is_replied())
        .map(|output| {
            let value = output
                .wire
                .interpret(output.kind, &text)
                .map_err(|expected| {
                    let text = credentials.quote(&text);
                    DriverError::Unknown(format!(
                        "the instrument answered with {text}, which is not {expected}"
                    ))
                });
            Ok((output.name.clone(), value?))
        });
    read.collect()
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
            return self.act(resource, action, input, run).await;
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
        let (mut line, _precedence) = self.line.seize().await;
        for (resource, state) in self.models.lock().iter_mut() {
            for property in &self.resource(resource)?.properties {
                state.extend((property.safe.clone()).map(|safe| (property.name.clone(), safe)));
            }
        }
        if let Some(stop) = &self.file.stop {
            line.stop(&self.orders(&stop.wire, &Object::new(), |_| None)?)
                .await?;
            self.await_safe_state(&mut line, give_up).await?;
        }
        Ok(())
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
