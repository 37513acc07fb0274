//! What a control member decides. Nothing here does I/O, reads a clock or draws on the
//! operating system's randomness: time and ids come in as arguments.
//!
//! - [`state`] is what the members agree on through raft.
//! - [`coordinator`] is one member's dealings with its benches: stops, and each link's handshake.
//! - [`runner`] is the leader's work on plans.
//! - [`alarms`] lists the alarms, and [`delivery`] decides what each receiver is sent.
//! - [`clocks`] takes the facility's time from a majority of clocks.
//! - [`stamps`] decides when the record is time-stamped.
//! - [`heads`] compares the members' copies.
//! - [`acts`] writes the receipts of the cluster's own acts.

pub mod acts;
pub mod alarms;
pub mod clocks;
mod context;
pub mod coordinator;
pub mod delivery;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
pub mod heads;
mod plan_receipts;
pub mod runner;
pub mod stamps;
pub mod state;

pub use self::context::Context;
pub use self::plan_receipts::STEP_CLASS;
