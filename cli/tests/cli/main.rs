//! Tests of the built binary, with real processes on loopback.

// The harness fails a test as the test itself would.
#![allow(clippy::unwrap_used)]

mod agents;
mod artifacts;
mod bridges;
mod client;
mod demo;
mod deployment;
mod formats;
mod fuzz_seeds;
mod harness;
mod history;
mod overtaken;
mod plans;
mod registry;
mod revoked;
mod rights;
mod runbook;
mod up;
