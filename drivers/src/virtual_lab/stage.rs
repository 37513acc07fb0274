//! A linear stage. Like a real one, it goes on moving whether or not anyone waits for it.

use std::time::Duration;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::Description;
use fabric_schemas::receipt::Progress;
use fabric_schemas::{CapabilityId, Code, Object, ResourceId};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::{await_reply, describe, foreign, may_act, sample, with_fault_hook};
use crate::faults::{FAULT_INJECT, Fault, Injection};
use crate::{Driver, DriverError, Execution, Output, Sample};

const HOME: &str = "cap.motion.home.v1";
const MOVE: &str = "x-cap.labfabric.move.v1";
/// For homing, and the default that the description gives a move.
const USUAL_SPEED_MM_PER_S: f64 = 50.0;
const REPORT_EVERY: Duration = Duration::from_millis(50);

pub struct Stage {
    description: Description,
    axis: Mutex<Axis>,
}

struct Axis {
    travel: Travel,
    fault: Option<Fault>,
}

/// A stage at rest is on a travel that has ended.
#[derive(Clone, Copy, PartialEq)]
struct Travel {
    from_mm: f64,
    to_mm: f64,
    speed_mm_per_s: f64,
    began: Instant,
}

impl Travel {
    fn resting(at_mm: f64) -> Self {
        Self {
            from_mm: at_mm,
            to_mm: at_mm,
            speed_mm_per_s: USUAL_SPEED_MM_PER_S,
            began: Instant::now(),
        }
    }

    /// From 0 to 1.
    fn done(&self, now: Instant) -> f64 {
        let covered_mm = (now - self.began).as_secs_f64() * self.speed_mm_per_s;
        let whole_mm = (self.to_mm - self.from_mm).abs();
        if covered_mm < whole_mm {
            covered_mm / whole_mm
        } else {
            1.0
        }
    }

    fn position_mm(&self, now: Instant) -> f64 {
        match self.done(now) {
            1.0 => self.to_mm,
            done => self.from_mm + (self.to_mm - self.from_mm) * done,
        }
    }
}

impl Stage {
    pub fn new() -> Self {
        Self {
            description: with_fault_hook(describe(include_str!("stage.toml"))),
            axis: Mutex::new(Axis {
                travel: Travel::resting(0.0),
                fault: None,
            }),
        }
    }

    /// Returns where it came to rest.
    fn halt(&self) -> f64 {
        let (mut axis, now) = (self.axis.lock(), Instant::now());
        if axis.travel.done(now) < 1.0 {
            axis.travel = Travel::resting(axis.travel.position_mm(now));
        }
        axis.travel.to_mm
    }

    async fn go(
        &self,
        to_mm: f64,
        speed_mm_per_s: f64,
        execution: &Execution,
    ) -> Result<(), DriverError> {
        let (travel, fault) = {
            let (mut axis, began) = (self.axis.lock(), Instant::now());
            may_act(execution)?;
            let fault = axis.fault.take();
            let acts = fault.is_none_or(Fault::acts);
            if acts {
                let from_mm = axis.travel.position_mm(began);
                axis.travel = Travel {
                    from_mm,
                    to_mm,
                    speed_mm_per_s,
                    began,
                };
            }
            (acts.then_some(axis.travel), fault)
        };
        if let Some(travel) = travel {
            self.follow(travel, execution).await?;
        }
        await_reply(fault, execution).await
    }

    async fn follow(&self, travel: Travel, execution: &Execution) -> Result<(), DriverError> {
        loop {
            let (now, current) = (Instant::now(), self.axis.lock().travel);
            if current == travel && travel.done(now) == 1.0 {
                return Ok(());
            }
            if execution.is_cancelled() {
                self.halt();
                return Err(DriverError::Cancelled);
            }
            if current != travel {
                let message = format!("the stage was stopped at {:.3} mm", current.from_mm);
                return Err(DriverError::Failed(Code::OutcomeAborted, message));
            }
            execution.report(Progress {
                percent: Some((travel.done(now) * 100.0).floor()),
                message: Some(format!("at {:.1} mm", travel.position_mm(now))),
                ..Progress::default()
            });
            tokio::select! {
                () = tokio::time::sleep(REPORT_EVERY) => {}
                () = execution.cancelled() => {}
            }
        }
    }
}

#[async_trait]
impl Driver for Stage {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError> {
        let (travel, now) = (self.axis.lock().travel, Instant::now());
        let state = json!({"position": travel.position_mm(now), "moving": travel.done(now) < 1.0});
        sample(&self.description, resource, &state)
    }

    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        match command.capability_id().as_str() {
            HOME => {
                self.go(0.0, USUAL_SPEED_MM_PER_S, execution).await?;
                Ok(json!({"homed": true}).into())
            }
            MOVE => {
                let position = command.number("position").ok_or_else(|| foreign(command))?;
                let speed = command.number("speed").unwrap_or(USUAL_SPEED_MM_PER_S);
                self.go(position, speed, execution).await?;
                Ok(json!({"position": position}).into())
            }
            CapabilityId::MOTION_STOP => {
                Ok(json!({"stopped": true, "stopped_position": {"position": self.halt()}}).into())
            }
            FAULT_INJECT => {
                let injection = Injection::parse(command.input())?;
                injection.apply(&mut self.axis.lock().fault);
                Ok(injection.output())
            }
            _ => Err(foreign(command)),
        }
    }

    async fn outputs_so_far(&self, command: &Checked) -> Object {
        let position_mm = self.axis.lock().travel.position_mm(Instant::now());
        let position = ("position".to_owned(), position_mm.into());
        Object::from_iter((*command.capability_id() == MOVE).then_some(position))
    }

    async fn stop(&self) -> Result<(), DriverError> {
        self.halt();
        Ok(())
    }
}
