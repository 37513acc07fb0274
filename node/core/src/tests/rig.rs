//! A bench with one device, and short ways to talk to it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fabric_envelope::instrument::Place;
use fabric_proto::bench::{Actor, BenchCall, Command, CommandRef};
use fabric_schemas::manifest::Description;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use super::fixtures::*;
use super::instrument::{Instrument, Next};
use super::world::{Disk, World, now};
pub use crate::Event;
use crate::{Answer, Arrival, CallId, Changes, DeviceConfig, DriverId, Ledger, Prepared, Route};

pub const DRIVER: DriverId = DriverId(1);

/// The device `name`, whose instrument is at the one address that these tests know.
pub fn config(name: &'static str, description: Description) -> DeviceConfig {
    let rules = Arc::new(rules(description, true));
    let files = json!({ "rules": rules.contract.digest() });
    DeviceConfig {
        name: Name::literal(name),
        rules,
        driver: DRIVER,
        digest: Digest::of_json(&files),
        files,
        place: Some(Place::new("tcp://instrument:1", [])),
        aliases: Vec::new(),
        recorded_revision: None,
    }
}

pub fn within(wait: Duration) -> Arrival {
    let sent = now();
    Arrival {
        route: Route::Cluster,
        at_facility: sent,
        sent,
        deadline: sent + wait,
    }
}

#[derive(Clone)]
pub struct Rig {
    pub world: Rc<RefCell<World>>,
    pub instrument: Rc<Instrument>,
    pub session: SessionId,
    calls: Rc<Cell<u64>>,
}

/// A call that the bench has taken.
pub struct Call(Rig, CallId);

impl Call {
    fn answer(self) -> Result<Answer, MhsError> {
        let mut world = self.0.world.borrow_mut();
        world.run_until(2 * PATIENCE, |it| it.answers.contains_key(&self.1));
        world
            .answers
            .remove(&self.1)
            .expect("every call is answered")
    }

    pub fn changes(self) -> Result<Changes, MhsError> {
        match self.answer()? {
            Answer::Changes(changes) => Ok(changes),
            other => panic!("{other:?}"),
        }
    }

    pub fn value(self) -> Result<Value, MhsError> {
        match self.answer()? {
            Answer::Reply(reply) => Ok(json::parse(json::to_raw(&reply).get().as_bytes()).unwrap()),
            other => panic!("{other:?}"),
        }
    }

    pub fn receipt(self) -> Result<Receipt, MhsError> {
        self.value().map(conforming)
    }

    pub fn wait(self) -> Receipt {
        self.receipt().unwrap()
    }
}

/// Every receipt that a test sees is held to the published schema.
fn conforming(receipt: Value) -> Receipt {
    published::validate("receipt", &receipt).unwrap_or_else(|why| panic!("{why}: {receipt}"));
    serde_json::from_value(receipt).unwrap()
}

impl Rig {
    pub fn new(edit: impl FnOnce(&mut Value)) -> Self {
        let instrument = Rc::new(Instrument::new(describe(edit)));
        Self::boot("device", instrument, Disk::default())
    }

    /// The same instrument under a bench that starts from what the disk had synced.
    pub fn after_power_cut(&self) -> Self {
        self.renamed("device")
    }

    /// Like that, with another name for the device.
    pub fn renamed(&self, name: &'static str) -> Self {
        let disk = self.world.borrow().disk.clone();
        Self::boot(name, self.instrument.clone(), disk)
    }

    fn boot(name: &'static str, instrument: Rc<Instrument>, disk: Disk) -> Self {
        let config = config(name, instrument.description.clone());
        let mut world = World::start(disk, config, instrument.clone());
        assert!(world.run_until(PATIENCE, |it| it.has_started));
        world.handle(Event::Linked(true));
        Self {
            world: Rc::new(RefCell::new(world)),
            instrument,
            session: SessionId::generate(),
            calls: Rc::default(),
        }
    }

    pub fn submit(&self, event: Event) {
        self.world.borrow_mut().handle(event);
    }

    pub fn pass(&self, time: Duration) {
        self.world.borrow_mut().run_until(time, |_| false);
    }

    pub fn eventually(&self, mut holds: impl FnMut() -> bool) {
        let deadline = now() + PATIENCE;
        while !holds() {
            assert!(now() < deadline, "the condition never came true");
            self.pass(Duration::from_millis(25));
        }
    }

    fn begin(&self, event: impl FnOnce(CallId) -> Event) -> Call {
        let id = CallId(self.calls.replace(self.calls.get() + 1));
        self.submit(event(id));
        Call(self.clone(), id)
    }

    /// The bench takes the call, and nothing else happens yet.
    pub fn call(&self, call: BenchCall, arrival: Arrival) -> Call {
        self.call_prepared(call, arrival, Prepared::default())
    }

    pub fn call_prepared(&self, call: BenchCall, arrival: Arrival, prepared: Prepared) -> Call {
        self.begin(|id| Event::Call {
            id,
            call,
            arrival,
            prepared,
        })
    }

    pub fn reconfigure(&self, devices: Vec<DeviceConfig>) -> Result<Changes, MhsError> {
        self.post_reconfigure(devices).changes()
    }

    pub fn post_reconfigure(&self, devices: Vec<DeviceConfig>) -> Call {
        self.begin(|id| Event::Reconfigure { id, devices })
    }

    pub fn shut_down(&self) {
        self.submit(Event::Shutdown);
        assert!(
            self.world
                .borrow_mut()
                .run_until(PATIENCE, |it| it.is_drained)
        );
    }

    pub fn device_id(&self) -> DeviceId {
        let world = self.world.borrow();
        let only = world.bench.devices().next();
        only.map_or(DeviceId::literal(DEVICE), |it| it.installed.id().clone())
    }

    /// With the device's revision.
    pub fn ledger(&self) -> (Ledger, u64) {
        let world = self.world.borrow();
        let only = world.bench.devices().next().unwrap();
        (only.ledger.clone(), only.revision)
    }

    /// The same bench, for another session.
    pub fn another(&self) -> Self {
        Self {
            session: SessionId::generate(),
            ..self.clone()
        }
    }

    pub fn actor(&self, principal: Principal) -> Actor {
        Actor {
            principal,
            session_id: self.session.clone(),
            session_remaining_ms: 3_600_000,
            client: None,
            step: None,
            turn: None,
            labels: Default::default(),
        }
    }

    pub fn command(&self, class: &'static str, input: Value) -> Command {
        Command {
            device_id: self.device_id(),
            ..command_of(self.actor(agent()), class, input)
        }
    }

    /// For a device [`as_heater`].
    pub fn switch(&self, on: bool) -> Command {
        self.command(CapabilityId::CONFIGURE, json!({ "on": on }))
    }

    pub fn is_on(&self) -> bool {
        self.instrument.panel().state["on"] == true
    }

    /// Waits until the bench has `count` receipts of a safe state, and gives the last.
    pub fn made_safe(&self, count: usize) -> Receipt {
        self.eventually(|| self.recorded(CapabilityId::SAFE_STATE).len() >= count);
        self.recorded(CapabilityId::SAFE_STATE).remove(count - 1)
    }

    pub fn write(&self, level: f64) -> Command {
        self.command(CapabilityId::CONFIGURE, json!({ "level": level }))
    }

    pub fn dose(&self, volume: f64) -> Command {
        self.command(DOSE, json!({ "volume": volume }))
    }

    pub fn ask<T: DeserializeOwned>(&self, call: BenchCall) -> Result<T, MhsError> {
        let answer = self.call(call, within(PATIENCE)).value()?;
        Ok(serde_json::from_value(answer).unwrap())
    }

    pub fn receipt(&self, call: BenchCall, arrival: Arrival) -> Result<Receipt, MhsError> {
        self.call(call, arrival).receipt()
    }

    pub fn post(&self, command: &Command) -> Call {
        self.call(
            BenchCall::Command(Box::new(command.clone())),
            within(PATIENCE),
        )
    }

    pub fn post_read(&self, arrival: Arrival) -> Call {
        let call = BenchCall::Read {
            device_id: self.device_id(),
            resource: self.instrument.description.resources[0].resource_id.clone(),
            revision: None,
        };
        self.call(call, arrival)
    }

    pub fn post_stop(&self) -> Call {
        let call = BenchCall::Stop {
            device_id: self.device_id(),
            order: order(),
        };
        self.call(call, within(PATIENCE))
    }

    pub fn post_reset(&self, principal: Principal, arrival: Arrival) -> Call {
        let call = BenchCall::Reset {
            epoch: None,
            device_id: self.device_id(),
            by: self.actor(principal),
            command_id: CommandId::generate(),
        };
        self.call(call, arrival)
    }

    pub fn post_safe(&self, by: Principal) -> Call {
        let call = BenchCall::Safe {
            device_id: self.device_id(),
            by: self.actor(by),
            command_id: CommandId::generate(),
        };
        self.call(call, within(PATIENCE))
    }

    pub fn try_send(&self, command: &Command, arrival: Arrival) -> Result<Receipt, MhsError> {
        self.receipt(BenchCall::Command(Box::new(command.clone())), arrival)
    }

    pub fn send(&self, command: &Command) -> Receipt {
        self.try_send(command, within(PATIENCE)).unwrap()
    }

    /// Returns once the instrument is at work on the command.
    pub fn start(&self, command: &Command, next: Next) -> Call {
        let before = self.instrument.actuations();
        self.instrument.next(next);
        let call = self.post(command);
        self.eventually(|| self.instrument.actuations() > before);
        call
    }

    pub fn stop(&self) -> Receipt {
        self.post_stop().wait()
    }

    pub fn reset_by(&self, principal: Principal, arrival: Arrival) -> Receipt {
        self.post_reset(principal, arrival).wait()
    }

    pub fn reset(&self) -> Receipt {
        self.reset_by(operator(), within(PATIENCE))
    }

    pub fn about(&self, command: &Command, principal: Principal) -> CommandRef {
        CommandRef {
            principal,
            device_id: self.device_id(),
            command_id: command.command_id,
        }
    }

    pub fn current(&self, command: &Command) -> Receipt {
        let call = BenchCall::GetCommand(self.about(command, agent()));
        self.receipt(call, within(PATIENCE)).unwrap()
    }

    pub fn status(&self) -> SafetyStatus {
        let call = BenchCall::SafetyStatus {
            device_ids: vec![self.device_id()],
            permits: Vec::new(),
        };
        self.ask::<Vec<SafetyStatus>>(call).unwrap().remove(0)
    }

    pub fn chain(&self) -> Vec<Receipt> {
        let world = self.world.borrow();
        let receipts = world.disk.chain.iter().map(|(_, it)| it.raw.get());
        (receipts.map(|it| conforming(serde_json::from_str(it).unwrap()))).collect()
    }

    pub fn recorded(&self, class: &str) -> Vec<Receipt> {
        let chain = self.chain().into_iter();
        chain
            .filter(|receipt| receipt.capability_id == class)
            .collect()
    }
}
