//! A bench's runtime. `fabric_node_core` decides; this crate gives it a disk, drivers, a clock and
//! two ways in.
//!
//! `bench` runs the core and carries out its actions, `journal` makes them durable, and `uplink`
//! and `local` bring the calls.

mod bench;
mod context;
mod device_setup;
mod error;
mod events;
mod former;
mod gauges;
mod history;
mod joining;
mod journal;
mod keys;
mod local;
mod opc_ua;
mod panics;
mod reload;
mod sealing;
mod start;
mod stranded;
#[cfg(test)]
mod tests;
mod uplink;

pub use device_setup::secrets;
pub use error::NodeError;
pub use keys::LOCAL_TOKEN_FILE;
pub use start::{check, is_running, run};
