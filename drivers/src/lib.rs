//! Instruments: the [`Driver`] trait, the drivers that implement it, and simulated instruments.

mod address;
mod driver;
pub mod faults;
mod port;
mod profile;
pub mod replay;
#[cfg(test)]
mod rig;
#[cfg(test)]
mod schema_tests;
pub mod simulated;
#[cfg(test)]
mod suite;
mod text;
mod turns;
pub mod virtual_lab;

pub use address::{Address, InvalidAddress};
pub use driver::{Artifact, Driver, DriverError, Execution, Output, Recording, Sample};
pub use profile::Profile;
