//! A supply or a pump, together with its driver. It outlasts its bench's processes.
//!
//! Like another endpoint behind a bridge, it has a latch of its own, which a stop sets and a
//! release lifts.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabric_drivers::faults::{FAULT_INJECT, Fault, Injection};
use fabric_drivers::simulated::{Actuation, Switcher, Switching};
use fabric_drivers::{DriverError, Output};
use fabric_envelope::contract::Checked;
use fabric_node_core::{DriverCall, DriverReply};
use fabric_schemas::Object;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::executor::Executor;
use crate::facility::Kind;

/// For each way on the line.
const LATENCY: Duration = Duration::from_millis(3);
/// A release is slow, so that a stop often meets one.
const RELEASE_LATENCY: Duration = Duration::from_millis(50);
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Logs {
    pub actuations: Vec<Actuation>,
    pub switchings: Vec<Switching>,
    /// Each time that its own latch was set (true) or lifted.
    pub latchings: Vec<(Instant, bool)>,
}

pub struct Instrument {
    executor: Rc<Executor>,
    kind: Kind,
    pub logs: RefCell<Logs>,
    next_fault: Cell<Option<Fault>>,
    volts: Cell<f64>,
    is_on: Cell<bool>,
    doses: Cell<u64>,
    pumps_until: Cell<Instant>,
}

fn object(value: Value) -> Object {
    match value {
        Value::Object(members) => members,
        _ => Object::new(),
    }
}

impl Instrument {
    pub fn new(executor: &Rc<Executor>, kind: Kind) -> Self {
        Self {
            executor: executor.clone(),
            kind,
            logs: RefCell::default(),
            next_fault: Cell::default(),
            volts: Cell::default(),
            is_on: Cell::default(),
            doses: Cell::default(),
            pumps_until: Cell::new(executor.now()),
        }
    }

    pub async fn serve(&self, call: DriverCall, cancel: &CancellationToken) -> DriverReply {
        let executor = &self.executor;
        let is_release = matches!(call, DriverCall::Release);
        let latency = if is_release { RELEASE_LATENCY } else { LATENCY };
        executor.sleep(executor.latency(latency)).await;
        let reply = match call {
            DriverCall::Read(read) => {
                let mut state = self.state();
                state.retain(|field, _| read.asks_for(field));
                DriverReply::Sample(Ok(state.into()))
            }
            DriverCall::Sample(_) => DriverReply::Sample(Ok(self.state().into())),
            DriverCall::Interlocks => DriverReply::Interlocks(Default::default()),
            DriverCall::Execute(command) => {
                DriverReply::Executed(self.execute(&command, cancel).await.map(Into::into))
            }
            DriverCall::OutputsSoFar(_) => DriverReply::Outputs(Object::new()),
            DriverCall::Stop | DriverCall::Release => {
                if !is_release {
                    self.pumps_until.set(executor.now());
                    self.switch(false, Switcher::Stop);
                }
                let latching = (executor.now(), !is_release);
                self.logs.borrow_mut().latchings.push(latching);
                DriverReply::Done(Ok(()))
            }
            DriverCall::SafeStateAction(_) | DriverCall::Restore(_) => {
                DriverReply::Done(Err(DriverError::Invalid("its profile has none".into())))
            }
        };
        executor.sleep(executor.latency(LATENCY)).await;
        reply
    }

    pub fn switch(&self, is_on: bool, by: Switcher) {
        let at = self.executor.now();
        self.is_on.set(is_on);
        let switchings = &mut self.logs.borrow_mut().switchings;
        switchings.push(Switching { at, is_on, by });
    }

    fn is_pumping(&self) -> bool {
        self.executor.now() < self.pumps_until.get()
    }

    fn state(&self) -> Object {
        object(match self.kind.is_pump() {
            true => json!({"doses": self.doses.get(), "running": self.is_pumping()}),
            false => {
                json!({"voltage": self.volts.get(), "enabled": self.is_on.get(), "tripped": false})
            }
        })
    }

    async fn execute(
        &self,
        command: &Checked,
        cancel: &CancellationToken,
    ) -> Result<Output, DriverError> {
        let input = Value::Object(command.fields().clone());
        if cancel.is_cancelled() {
            return Err(DriverError::Cancelled);
        }
        if *command.capability_id() == FAULT_INJECT {
            let injection = serde_json::from_value::<Injection>(input.clone());
            self.next_fault.set(injection.ok().map(|it| it.fault));
            return Ok(input.into());
        }
        if self.is_pumping() {
            return Err(DriverError::Busy("a dose is under way".into()));
        }
        let fault = self.next_fault.take();
        let (output, lasts) = self.actuate(&input, fault);
        let unknown = Err(DriverError::Unknown("no reply that makes sense".into()));
        let (result, after) = match fault {
            None | Some(Fault::Stuck) => (Ok(output.into()), lasts),
            Some(Fault::GarbledReply) => (unknown, Duration::ZERO),
            Some(_) => (unknown, REPLY_TIMEOUT),
        };
        match cancel.run_until_cancelled(self.executor.sleep(after)).await {
            None if result.is_ok() => Err(DriverError::Cancelled),
            _ => result,
        }
    }

    /// Gives the command's output, and how long it takes.
    fn actuate(&self, input: &Value, fault: Option<Fault>) -> (Value, Duration) {
        let (at, acts) = (self.executor.now(), fault.is_none_or(Fault::acts));
        let log = |amount| {
            let actuations = &mut self.logs.borrow_mut().actuations;
            actuations.push(Actuation { at, amount, fault });
        };
        if let Some((volume, flow)) = input["volume"].as_f64().zip(input["flow_rate"].as_f64()) {
            let lasts = Duration::from_secs_f64(volume / flow);
            log(volume);
            if acts {
                self.doses.update(|doses| doses + 1);
                self.pumps_until.set(at + lasts);
            }
            return (json!({"dispensed_volume": volume}), lasts);
        }
        if let Some(volts) = input["voltage"].as_f64() {
            log(volts);
            if acts {
                self.volts.set(volts);
            }
        }
        if let Some(is_on) = input["enabled"].as_bool().filter(|_| acts) {
            self.switch(is_on, Switcher::Command);
        }
        (Value::Null, Duration::ZERO)
    }
}
