//! Instruments: the [`Driver`] trait, the drivers that implement it, and simulated instruments.

mod driver;

pub use driver::{Artifact, Driver, DriverError, Execution, Output, Recording, Sample};
