//! A lockstep world: a damped mass on a spring, shaken by seeded noise.
//!
//! It uses only arithmetic that IEEE 754 fixes to the bit, so every bench agrees on its state.

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::json::MAX_SAFE_INTEGER;
use fabric_schemas::manifest::{Description, DeviceState};
use fabric_schemas::{Code, Digest, ResourceId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{describe, foreign, may_act, sample};
use crate::{Driver, DriverError, Execution, Output, Sample};

const RESET: &str = "cap.world.reset.v1";
const SEED: &str = "cap.world.seed.v1";
const STEP: &str = "cap.world.step.v1";

const TIMESTEP_MS: u64 = 10;
const STIFFNESS_PER_S2: f64 = 40.0;
const DAMPING_PER_S: f64 = 2.0;
const SHAKE_MM_PER_S2: f64 = 1000.0;
/// Far beyond where the noise can take the mass, and far short of overflow.
const MAX_MAGNITUDE: f64 = 1e6;

pub struct World {
    description: Description,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct State {
    seed: u64,
    tick: u64,
    position: f64,
    velocity: f64,
}

/// The device's whole state, as a snapshot has it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Resources {
    world: State,
}

impl State {
    fn advance(&mut self) {
        let dt_s = TIMESTEP_MS as f64 / 1000.0;
        let restoring = STIFFNESS_PER_S2 * self.position + DAMPING_PER_S * self.velocity;
        self.velocity += (SHAKE_MM_PER_S2 * self.noise() - restoring) * dt_s;
        self.position += self.velocity * dt_s;
        self.tick += 1;
    }

    /// From -1 to 1. It keeps no generator, so a snapshot has all there is.
    fn noise(&self) -> f64 {
        let counter = [self.seed.to_be_bytes(), self.tick.to_be_bytes()];
        let [a, b, c, d, ..] = Digest::of_bytes(counter.as_flattened()).0;
        f64::from(i32::from_be_bytes([a, b, c, d])) / f64::from(i32::MAX)
    }

    fn is_possible(&self) -> bool {
        self.seed.max(self.tick) <= MAX_SAFE_INTEGER
            && self.position.abs().max(self.velocity.abs()) <= MAX_MAGNITUDE
    }
}

impl World {
    pub fn new() -> Self {
        Self {
            description: describe(include_str!("world.toml")),
            state: Mutex::default(),
        }
    }
}

#[async_trait]
impl Driver for World {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError> {
        sample(&self.description, resource, &*self.state.lock())
    }

    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        // The schema has made sure that these are whole and not negative.
        let count = |field, default| command.number(field).map_or(default, |n| n as u64);
        let mut state = self.state.lock();
        may_act(execution)?;
        let mut world = *state;
        let value = match command.capability_id().as_str() {
            RESET => {
                world = State {
                    seed: count("seed", 0),
                    ..State::default()
                };
                json!({"observation": world, "seed": world.seed})
            }
            SEED => {
                world.seed = count("seed", 0);
                json!({"accepted": true, "seed": world.seed})
            }
            STEP => {
                let ticks = count("ticks", 1);
                (0..ticks).for_each(|_| world.advance());
                let mut observation = json!(world);
                observation["elapsed_ms"] = (ticks * TIMESTEP_MS).into();
                let state_hash = Digest::of_json(&Resources { world });
                json!({"observation": observation, "tick": world.tick, "state_hash": state_hash})
            }
            _ => return Err(foreign(command)),
        };
        if !world.is_possible() {
            let message = "that would take the seed or the tick past 2^53 − 1, or the mass past 10^6; reset the world";
            return Err(DriverError::Invalid(message.to_owned()));
        }
        *state = world;
        Ok(Output {
            seed: Some(world.seed),
            ..value.into()
        })
    }

    async fn stop(&self) -> Result<(), DriverError> {
        // There is nothing to halt, but a step that has begun must end first.
        drop(self.state.lock());
        Ok(())
    }

    async fn restore(&self, state: &DeviceState) -> Result<(), DriverError> {
        let given = Resources::deserialize(json!(state)).ok();
        let Some(Resources { world }) = given.filter(|given| given.world.is_possible()) else {
            let message = "that is not a state of this world; restore a snapshot that it gave";
            return Err(DriverError::Failed(
                Code::SnapshotMismatch,
                message.to_owned(),
            ));
        };
        *self.state.lock() = world;
        Ok(())
    }
}
