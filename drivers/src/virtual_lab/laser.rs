//! A laser behind an interlocked door.

use std::collections::BTreeMap;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{Description, InterlockState};
use fabric_schemas::{Code, ResourceId};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use super::{describe, foreign, may_act, sample};
use crate::{Driver, DriverError, Execution, Output, Sample};

const SET_POWER: &str = "cap.optics.set_power.v1";
const SET_DOOR: &str = "x-cap.mhs-test.set_door.v1";

pub struct Laser {
    description: Description,
    head: Mutex<Head>,
}

struct Head {
    /// Zero unless the door is closed.
    power_mw: f64,
    door: InterlockState,
}

impl Laser {
    pub fn new() -> Self {
        Self {
            description: describe(include_str!("laser.toml")),
            head: Mutex::new(Head {
                power_mw: 0.0,
                door: InterlockState::Closed,
            }),
        }
    }
}

#[async_trait]
impl Driver for Laser {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError> {
        let power_mw = self.head.lock().power_mw;
        sample(&self.description, resource, &json!({"power": power_mw}))
    }

    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        let mut head = self.head.lock();
        may_act(execution)?;
        let is_dark = command.number("power") == Some(0.0);
        match command.capability_id().as_str() {
            // The door may have opened since the bench looked.
            SET_POWER if head.door != InterlockState::Closed && !is_dark => {
                Err(DriverError::Failed(
                    Code::InterlockOpen,
                    "the laser stays dark: its door is not closed".to_owned(),
                ))
            }
            SET_POWER => {
                head.power_mw = command.number("power").ok_or_else(|| foreign(command))?;
                Ok(json!({"set_power_mw": head.power_mw}).into())
            }
            SET_DOOR => {
                let door = InterlockState::deserialize(&command.input()["state"]);
                head.door = door.map_err(|_| foreign(command))?;
                if head.door != InterlockState::Closed {
                    head.power_mw = 0.0;
                }
                Ok(json!({"state": head.door}).into())
            }
            _ => Err(foreign(command)),
        }
    }

    async fn stop(&self) -> Result<(), DriverError> {
        self.head.lock().power_mw = 0.0;
        Ok(())
    }

    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        BTreeMap::from([("door_closed".to_owned(), self.head.lock().door)])
    }
}
