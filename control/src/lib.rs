//! A control member: one of the processes that agree, through raft, on who may do what and on
//! the facility's record, and that pass callers' commands to the benches.
//!
//! `fabric_control_core` decides and `store` keeps. `cluster` gets decisions agreed and says how fresh this
//! member's copy is. `member` serves callers and benches from that copy.

mod cluster;
mod error;
mod founding;
mod keys;
mod member;
mod peer;
mod raft;
mod restoring;
mod search;
mod start;
mod store;
#[cfg(test)]
mod tests;

pub use error::ControlError;
pub use founding::{Founded, Founding, init};
pub use restoring::{Restored, back_up, restore};
pub use start::{check, run};
pub use store::backup::{Contents, Summary};
