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
use crate::text::{Commands, Field, Line, Order, Pattern, Template};
use crate::turns::Turns;
use crate::{Address, Driver, DriverError, Execution, Output, Sample};

/// The output that the driver adds when a class has it.
pub const SAMPLED_AT: &str = "sampled_at";
const SAFE_STATE_POLL: Duration = Duration::from_millis(50);

pub struct ProfileDriver {
    file: Arc<File>,
    description: Description,
    line: Turns<Line>,
    models: Mutex<DeviceState>,
}

impl ProfileDriver {
    pub fn new(file: Arc<File>, description: Description, address: Address) -> Self {
        let models = file.resources.iter().filter(|r| r.is_model()).map(|model| {
            let properties = model.properties.iter();
            let state = properties.filter_map(|p| Some((p.name.clone(), p.initial.clone()?)));
            (model.name.clone(), state.collect())
        });
        Self {
            line: Turns::new(Line::new(address, file.serial, file.text.clone())),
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
    async fn query(&self, fields: &[(Kind, &Field)]) -> Result<Vec<Value>, DriverError> {
        loop {
            let read = async { self.line.take().await.read(fields).await };
            if let Some(values) = self.line.until_stop(self.line.epoch(), read).await {
                return values;
            }
        }
    }

    fn order<'a>(
        &self,
        template: &Template,
        ack: Option<&'a Pattern>,
        spell: impl Fn(&str) -> Result<String, DriverError>,
    ) -> Result<Order<'a>, DriverError> {
        let command = template.fill(spell)?;
        if self.file.text.splits(&command) {
            let message = "the input would put the instrument's terminator inside a command";
            return Err(DriverError::Invalid(message.into()));
        }
        Ok(Order { command, ack })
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
        let order = |template| self.order(template, commands.ack.as_ref(), spell);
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
            let (name, text) = (&property.name, &property.text);
            if let (Some(value), Some(set)) = (patch.get(name), &text.set) {
                orders.push(self.order(set, text.ack.as_ref(), |_| spelled(name, text, value))?);
            }
        }
        run.actuate(&orders).await
    }

    async fn act(
        &self,
        resource: &Resource,
        action: &Action,
        input: &Object,
        mut run: Run<'_>,
    ) -> Result<Object, DriverError> {
        let orders = self.orders(&action.text, input, |name| Some(&action.input(name)?.text))?;
        let measured = || action.outputs.iter().filter(|o| o.text.query.is_some());
        let fields: Vec<_> = measured().map(|o| (o.kind, &o.text)).collect();
        let values = if action.is_stop() {
            self.stop().await?;
            self.query(&fields).await?
        } else if orders.is_empty() {
            self.query(&fields).await?
        } else {
            run.actuate(&orders).await?;
            if let Some(until) = &action.until {
                run.follow(resource, action, until, input).await?;
            }
            run.observe(&fields).await?
        };

        let mut output: Object = measured().map(|o| o.name.clone()).zip(values).collect();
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
        Ok(output)
    }

    /// An acknowledged stop is not yet a stopped instrument.
    async fn await_safe_state(&self, line: &mut Line, give_up: Instant) -> Result<(), DriverError> {
        let safe: Vec<_> = self.file.safe_readings().collect();
        let fields: Vec<_> = safe.iter().map(|(p, _)| (p.kind, &p.text)).collect();
        loop {
            let read = line.read(&fields).await;
            let values = read.map_err(|error| DriverError::Unknown(error.to_string()))?;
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

fn spelled(name: &str, field: &Field, value: &Value) -> Result<String, DriverError> {
    (field.spell(value)).map_err(|why| DriverError::Invalid(format!("{name} {why}")))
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
        let fields: Vec<_> = properties.iter().map(|p| (p.kind, &p.text)).collect();
        let mut sample = Sample::default();
        for (property, value) in properties.iter().zip(self.query(&fields).await?) {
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
            let output = self.act(resource, action, input, run).await?;
            return Ok(Value::from(output).into());
        }
        let is_bound = (self.description.capabilities.iter()).any(|b| b.capability_id == *id);
        match self.file.simulation.as_ref().and_then(|s| s.text.as_ref()) {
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
            line.stop(&stop.text).await?;
            self.await_safe_state(&mut line, give_up).await?;
        }
        Ok(())
    }

    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        let mut states = BTreeMap::new();
        for interlock in &self.file.interlocks {
            let state = match self
                .query(&[(Kind::String, &interlock.text)])
                .await
                .as_deref()
            {
                Ok([word]) if word == "closed" => InterlockState::Closed,
                Ok([word]) if word == "open" => InterlockState::Open,
                _ => InterlockState::Unknown,
            };
            states.insert(interlock.name.clone(), state);
        }
        states
    }
}
