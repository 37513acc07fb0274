//! A driver under test, called as a bench calls it.

use std::sync::Arc;
use std::time::Duration;

use fabric_envelope::contract::{Checked, Contract};
use fabric_envelope::site_limits::Overlay;
use fabric_schemas::manifest::DeviceState;
use fabric_schemas::{CapabilityId, Digest};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::faults::{FAULT_INJECT, Fault};
use crate::{Driver, DriverError, Execution, Output, Sample};

pub type Outcome = Result<Output, DriverError>;

pub struct Rig {
    pub driver: Arc<dyn Driver>,
    pub contract: Contract,
}

impl Rig {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        let description = driver.description().clone();
        let contract = Contract::compile(description, &Overlay::default()).unwrap();
        Self { driver, contract }
    }

    pub fn check(&self, capability: &str, input: Value) -> Checked {
        let binding = self.contract.resolve(&capability.parse().unwrap(), None);
        binding.unwrap().check(input).unwrap()
    }

    pub async fn call(&self, capability: &str, input: Value) -> Outcome {
        let command = self.check(capability, input);
        self.driver
            .execute(&command, &Execution::unattended())
            .await
    }

    pub fn start(
        &self,
        capability: &str,
        input: Value,
    ) -> (JoinHandle<Outcome>, CancellationToken) {
        let (driver, command) = (self.driver.clone(), self.check(capability, input));
        let cancel = CancellationToken::new();
        let execution = Execution::new(cancel.clone(), drop);
        let running = tokio::spawn(async move { driver.execute(&command, &execution).await });
        (running, cancel)
    }

    pub async fn write(&self, patch: Value) -> Outcome {
        self.call(CapabilityId::CONFIGURE, patch).await
    }

    pub async fn inject(&self, fault: Fault, enabled: bool) {
        let input = json!({"fault": fault, "enabled": enabled});
        self.call(FAULT_INJECT, input).await.unwrap();
    }

    /// Reads the first resource.
    pub async fn read(&self) -> Result<Sample, DriverError> {
        let resource = &self.driver.description().resources[0];
        self.driver.read(&resource.resource_id).await
    }

    pub async fn value(&self, field: &str) -> Value {
        self.read().await.unwrap().state[field].clone()
    }

    /// Reads every resource, and holds each to its schema.
    pub async fn state_hash(&self) -> Digest {
        let mut state = DeviceState::new();
        for resource in &self.driver.description().resources {
            let id = &resource.resource_id;
            let sample = self.driver.read(id).await.unwrap();
            self.contract.check_state(id, &sample.state).unwrap();
            state.insert(id.clone(), sample.state);
        }
        self.contract.state_hash(&state)
    }
}

/// Turns a hang into a failure. It is far longer than anything that works takes.
pub async fn patiently<T>(work: impl Future<Output = T>) -> T {
    let limit = Duration::from_secs(60);
    tokio::time::timeout(limit, work).await.expect("an end")
}

pub async fn eventually(condition: impl AsyncFn() -> bool) {
    patiently(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}
