//! Instruments: the [`Driver`] trait, the drivers that implement it, and simulated instruments.

mod address;
mod driver;
pub mod faults;
mod port;
mod profile;
#[cfg(test)]
mod rig;
pub mod simulated;
#[cfg(test)]
mod suite;
mod text;
mod turns;

pub use address::{Address, InvalidAddress};
pub use driver::{Artifact, Driver, DriverError, Execution, Output, Recording, Sample};
pub use profile::Profile;
