//! A bench: it owns its instruments, enforces their envelope, and signs what happened.
//!
//! `envelope` decides, with no I/O. `command` and `device` carry its decisions out, `journal`
//! makes them durable, and `uplink` and `local` are the two ways in.

mod bench;
mod command;
mod context;
mod device;
mod envelope;
mod error;
mod events;
mod fitting;
mod gauges;
mod joining;
mod journal;
mod local;
mod operation;
mod recovery;
mod reload;
mod sessions;
mod start;
#[cfg(test)]
mod tests;
mod uplink;
mod workload;

pub use error::NodeError;
pub use start::{LOCAL_TOKEN_FILE, check, is_running, run};
