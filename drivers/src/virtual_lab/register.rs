//! A number and a label.

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::Description;
use fabric_schemas::{CapabilityId, Object, ResourceId};
use parking_lot::Mutex;

use super::{describe, foreign, may_act, sample};
use crate::{Driver, DriverError, Execution, Output, Sample};

pub struct Register {
    description: Description,
    state: Mutex<Object>,
}

impl Register {
    pub fn new() -> Self {
        let empty = [
            ("value".to_owned(), 0.into()),
            ("label".to_owned(), "".into()),
        ];
        Self {
            description: describe(include_str!("register.toml")),
            state: Mutex::new(empty.into_iter().collect()),
        }
    }

    /// One whose emergency stop cannot be undone (CORE-087).
    pub fn fused() -> Self {
        let mut register = Self::new();
        register.description.display_name = "Fused register".to_owned();
        let estop = &mut register.description.safety.estop;
        estop.native = Some("blow the fuse".to_owned());
        estop.terminal = Some("A stop blows its fuse.".to_owned());
        register
    }
}

#[async_trait]
impl Driver for Register {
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
        if *command.capability_id() != CapabilityId::CONFIGURE {
            return Err(foreign(command));
        }
        let mut state = self.state.lock();
        may_act(execution)?;
        state.extend(command.fields().clone());
        Ok(Output::default())
    }

    async fn stop(&self) -> Result<(), DriverError> {
        // There is nothing to halt, but a write that has begun must end first.
        drop(self.state.lock());
        Ok(())
    }
}
