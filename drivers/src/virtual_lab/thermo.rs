//! A thermometer in a room whose temperature drifts.

use std::f64::consts::TAU;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::Description;
use fabric_schemas::{ResourceId, Timestamp};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

use super::{await_reply, describe, foreign, may_act, sample, with_fault_hook};
use crate::faults::{FAULT_INJECT, Fault, Injection};
use crate::{Driver, DriverError, Execution, Output, Sample};

const MEASURE: &str = "cap.measure.temperature.v1";
const MEAN_CEL: f64 = 21.0;
const SWING_K: f64 = 0.5;
const PERIOD_S: f64 = 60.0;

pub struct Thermo {
    description: Description,
    started: Instant,
    probe: Mutex<Probe>,
}

struct Probe {
    last: Measurement,
    fault: Option<Fault>,
}

#[derive(Clone, Copy, Serialize)]
struct Measurement {
    temperature: f64,
    sampled_at: Timestamp,
}

impl Measurement {
    fn take(started: Instant) -> Self {
        let exact = MEAN_CEL + SWING_K * (TAU * started.elapsed().as_secs_f64() / PERIOD_S).sin();
        Self {
            temperature: (exact * 1000.0).round() / 1000.0,
            sampled_at: Timestamp::now(),
        }
    }
}

impl Thermo {
    pub fn new() -> Self {
        let started = Instant::now();
        Self {
            description: with_fault_hook(describe(include_str!("thermo.toml"))),
            started,
            probe: Mutex::new(Probe {
                last: Measurement::take(started),
                fault: None,
            }),
        }
    }

    async fn measure(&self, execution: &Execution) -> Result<Output, DriverError> {
        let (measurement, fault) = {
            let mut probe = self.probe.lock();
            may_act(execution)?;
            let fault = probe.fault.take();
            if fault.is_none_or(Fault::acts) {
                probe.last = Measurement::take(self.started);
            }
            (probe.last, fault)
        };
        await_reply(fault, execution).await?;
        Ok(json!(measurement).into())
    }
}

#[async_trait]
impl Driver for Thermo {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError> {
        let Measurement { temperature, .. } = Measurement::take(self.started);
        sample(
            &self.description,
            resource,
            &json!({"temperature": temperature}),
        )
    }

    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        match command.capability_id().as_str() {
            MEASURE => self.measure(execution).await,
            FAULT_INJECT => {
                let injection = Injection::parse(command.input())?;
                injection.apply(&mut self.probe.lock().fault);
                Ok(injection.output())
            }
            _ => Err(foreign(command)),
        }
    }

    async fn stop(&self) -> Result<(), DriverError> {
        Ok(())
    }
}
