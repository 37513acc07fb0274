//! What a binding is for.

use crate::manifest::{Description, Verb};
use crate::{CapabilityId, catalogue};

/// The namespace of the capabilities that only simulated devices have (SAFE-027).
pub const TEST_HOOKS: &str = "x-cap.mhs-test.*";

/// What a binding is for, which decides the checks that it is exempt from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A catalogued class that only reads. An extension's claim to read is not trusted.
    Read,
    Stop,
    EmergencyStop,
    /// Named in `safe_state.achieved_by`.
    SafeState,
    TestHook,
    Effect,
}

impl Purpose {
    pub fn of(device: &Description, id: &CapabilityId) -> Self {
        match id.as_str() {
            CapabilityId::MOTION_ESTOP => Self::EmergencyStop,
            CapabilityId::MOTION_STOP => Self::Stop,
            _ if id.matches(TEST_HOOKS) => Self::TestHook,
            _ if catalogue::class(id).is_some_and(|class| class.verb == Verb::Read) => Self::Read,
            _ if device.safety.safe_state.achieved_by.contains(id) => Self::SafeState,
            _ => Self::Effect,
        }
    }

    /// Whether it makes the device safe, and so needs no permit, budget or lock (CORE-075).
    pub fn is_stop(self) -> bool {
        matches!(self, Self::Stop | Self::EmergencyStop | Self::SafeState)
    }
}
