//! Instruments: the [`Driver`] trait, the drivers that implement it, and simulated instruments.

mod adapter;
mod address;
pub mod bridge;
pub mod cable;
mod child;
mod credentials;
mod driver;
pub mod faults;
mod http;
mod latest;
mod modbus;
mod mqtt;
mod opc_ua;
mod origin;
mod place;
mod port;
mod profile;
pub mod replay;
#[cfg(test)]
mod rig;
pub mod simulated;
mod site;
mod spool;
#[cfg(test)]
mod suite;
mod text;
pub mod transcript;
mod turns;
pub mod virtual_lab;
mod web;
#[cfg(test)]
mod web_fake;
mod wire;

pub use adapter::{Permissions, Software};
pub use address::{Address, InvalidAddress, Station};
pub use credentials::Credentials;
pub use driver::{Artifact, Driver, DriverError, Execution, Output, Recording, Sample, SampleRead};
pub use opc_ua::OpcUaCertificate;
pub use place::{Place, SamePlace};
pub use port::{SerialPortEntry, serial_ports};
pub use profile::{Profile, STARTERS};
pub use site::{AdapterTrust, Direction, Secrets, Site, Tap};
