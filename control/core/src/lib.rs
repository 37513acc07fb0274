//! What a control member decides. Nothing here does I/O, reads a clock or draws on the
//! operating system's randomness: time and ids come in as arguments.
//!
//! [`state`] is what the members agree on through raft. [`acts`] writes the receipts of the
//! cluster's own acts.

pub mod acts;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
pub mod state;
