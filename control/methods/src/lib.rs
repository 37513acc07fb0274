//! A member's handlers for sessions, permits, leases and plans.
//!
//! They read no clock, draw no id and do no I/O but through the traits of [`runtime`]. So a real
//! member and the simulation run the same handlers, with every wait and retry in them.

pub mod approvals;
pub mod leases;
pub mod lifetime;
pub mod orders;
pub mod plans;
pub mod recorder;
pub mod runtime;
pub mod sessions;
