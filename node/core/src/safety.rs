//! Keeping a device safe: its safe state, emergency stops, what it shows, and who owns its output.

pub mod estop;
pub mod owner;
pub mod safe_state;
pub mod trips;
