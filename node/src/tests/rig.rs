//! A bench with one device, and short ways to talk to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_drivers::{Driver, Place};
use fabric_evidence::Genesis;
use fabric_link::FacilityClock;
use fabric_node_core::{Arrival, Route};
use fabric_proto::bench::{Actor, BenchCall, Command, CommandRef};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use super::fixtures::*;
use super::instrument::{Instrument, Next};
use crate::bench::Bench;
use crate::context::Context;
use crate::device_setup::{Configuration, DeviceSetup};
use crate::journal::Journal;
use crate::journal::test_disk::{Health, TestDisk};

/// The device `name`, whose instrument is at the one address that these tests know.
pub fn setup(name: &'static str, driver: Arc<dyn Driver>, armed: bool) -> DeviceSetup {
    let rules = rules(driver.description().clone(), armed);
    DeviceSetup {
        name: Name::literal(name),
        configuration: Configuration {
            place: Some(Place::new("tcp://instrument:1", [])),
            ..Configuration::new(
                [("rules".to_owned(), json!(rules.contract.digest()))]
                    .into_iter()
                    .collect(),
                Digest::of_bytes(b"wiring"),
            )
        },
        rules,
        driver,
        software: None,
    }
}

pub fn within(wait: Duration) -> Arrival {
    let sent = Instant::now();
    Arrival {
        route: Route::Cluster,
        at_facility: sent,
        sent,
        deadline: sent + wait,
    }
}

pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "the condition never came true");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[derive(Clone)]
pub struct Rig {
    pub bench: Arc<Bench>,
    pub instrument: Arc<Instrument>,
    pub disk: TestDisk,
    pub session: SessionId,
}

impl Rig {
    pub async fn new(edit: impl FnOnce(&mut Value)) -> Self {
        Self::armed(true, edit).await
    }

    pub async fn armed(armed: bool, edit: impl FnOnce(&mut Value)) -> Self {
        let instrument = Arc::new(Instrument::new(describe(edit)));
        Self::boot(instrument.clone(), instrument, TestDisk::default(), armed).await
    }

    /// A bench whose device is `driver`. Its scripted instrument is then not connected.
    pub async fn driving(driver: Arc<dyn Driver>) -> Self {
        let unused = Arc::new(Instrument::new(describe(|_| {})));
        Self::boot(driver, unused, TestDisk::default(), true).await
    }

    /// The same instrument under a bench that starts from what the disk had synced.
    pub async fn after_power_cut(&self) -> Self {
        self.after_power_cut_on(Health::Sound).await
    }

    pub async fn after_power_cut_on(&self, health: Health) -> Self {
        let disk = self.disk.after_power_cut();
        disk.set(health);
        self.restarted_on(disk).await
    }

    pub async fn restarted_on(&self, disk: TestDisk) -> Self {
        let instrument = &self.instrument;
        Self::boot(instrument.clone(), instrument.clone(), disk, true).await
    }

    /// The same journal under a bench whose device has another description.
    pub async fn redescribed(&self, edit: impl FnOnce(&mut Value)) -> Self {
        let instrument = Arc::new(Instrument::new(describe(edit)));
        Self::boot(
            instrument.clone(),
            instrument,
            self.disk.after_power_cut(),
            true,
        )
        .await
    }

    async fn boot(
        driver: Arc<dyn Driver>,
        instrument: Arc<Instrument>,
        disk: TestDisk,
        armed: bool,
    ) -> Self {
        let setup = setup("device", driver, armed);
        let (name, now) = (Name::literal("b1"), Timestamp::now());
        let key = Digest::of_bytes(b"key").to_string();
        let genesis = Genesis::of_bench(EndpointId::literal("mhs://lab"), now, name.clone(), key);
        let (journal, recovered) = Journal::open(disk.opener(), genesis).unwrap();
        let context = Context::new(name, FacilityClock::new(now), journal, Default::default());
        let bench = Bench::start(context, recovered, vec![setup]).await;
        bench.set_linked(true);
        Self {
            bench,
            instrument,
            disk,
            session: SessionId::generate(),
        }
    }

    pub fn device_id(&self) -> DeviceId {
        DeviceId::literal(DEVICE)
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

    pub fn write(&self, level: f64) -> Command {
        self.command(CapabilityId::CONFIGURE, json!({ "level": level }))
    }

    pub fn dose(&self, volume: f64) -> Command {
        self.command(DOSE, json!({ "volume": volume }))
    }

    pub async fn ask<T: DeserializeOwned>(&self, call: BenchCall) -> Result<T, MhsError> {
        let answer = self.bench.call(call, within(PATIENCE)).await?.into_json();
        Ok(serde_json::from_str(answer.get()).unwrap())
    }

    /// Every receipt that a test sees is held to the published schema.
    pub async fn receipt(&self, call: BenchCall, arrival: Arrival) -> Result<Receipt, MhsError> {
        let answer = self.bench.call(call, arrival).await?.into_json();
        let value = json::parse(answer.get().as_bytes()).unwrap();
        published::validate("receipt", &value).unwrap_or_else(|why| panic!("{why}: {value}"));
        Ok(serde_json::from_value(value).unwrap())
    }

    pub async fn try_send(&self, command: &Command, arrival: Arrival) -> Result<Receipt, MhsError> {
        self.receipt(BenchCall::Command(Box::new(command.clone())), arrival)
            .await
    }

    pub async fn send(&self, command: &Command) -> Receipt {
        self.try_send(command, within(PATIENCE)).await.unwrap()
    }

    /// Returns once the instrument is at work on the command. The task gives its final receipt.
    pub async fn start(&self, command: &Command, next: Next) -> tokio::task::JoinHandle<Receipt> {
        let (rig, command, before) = (self.clone(), command.clone(), self.instrument.actuations());
        self.instrument.next(next);
        let sent = tokio::spawn(async move { rig.send(&command).await });
        eventually(async || self.instrument.actuations() > before).await;
        sent
    }

    pub async fn stop(&self) -> Receipt {
        let call = BenchCall::Stop {
            device_id: self.device_id(),
            order: order(),
        };
        self.receipt(call, within(PATIENCE)).await.unwrap()
    }

    pub async fn reset_by(&self, principal: Principal, arrival: Arrival) -> Receipt {
        let (device_id, by) = (self.device_id(), self.actor(principal));
        let call = BenchCall::Reset {
            epoch: None,
            device_id,
            by,
            command_id: CommandId::generate(),
        };
        self.receipt(call, arrival).await.unwrap()
    }

    pub async fn reset(&self) -> Receipt {
        self.reset_by(operator(), within(PATIENCE)).await
    }

    pub fn about(&self, command: &Command, principal: Principal) -> CommandRef {
        CommandRef {
            principal,
            device_id: self.device_id(),
            command_id: command.command_id,
        }
    }

    pub async fn current(&self, command: &Command) -> Receipt {
        let call = BenchCall::GetCommand(self.about(command, agent()));
        self.receipt(call, within(PATIENCE)).await.unwrap()
    }

    pub async fn status(&self) -> SafetyStatus {
        let call = BenchCall::SafetyStatus {
            device_ids: vec![self.device_id()],
            permits: Vec::new(),
        };
        self.ask::<Vec<SafetyStatus>>(call).await.unwrap().remove(0)
    }

    /// The durable chain, with every link recomputed and every receipt held to the schema.
    pub async fn chain(&self) -> Vec<Receipt> {
        let journal = &self.bench.context.journal;
        let stored = journal
            .read(|view| view.after(0, usize::MAX, usize::MAX))
            .await
            .unwrap();
        let mut head = journal.genesis().head();
        let check = |chained: &crate::journal::Chained| {
            assert_eq!(head.append(&chained.body), chained.link);
            let value: Value = serde_json::from_str(chained.raw().unwrap().get()).unwrap();
            published::validate("receipt", &value).unwrap_or_else(|why| panic!("{why}: {value}"));
            serde_json::from_value(value).unwrap()
        };
        stored.iter().map(check).collect()
    }

    pub async fn recorded(&self, class: &str) -> Vec<Receipt> {
        let chain = self.chain().await.into_iter();
        chain
            .filter(|receipt| receipt.capability_id == class)
            .collect()
    }
}
