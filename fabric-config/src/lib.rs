//! The files that configure a bench and a control member.
//!
//! Loading checks everything that can be known from the files alone, before anything starts.

mod bench;
mod control;
mod device;
mod discovery;
mod file;
mod history;
#[cfg(test)]
mod schema_tests;
pub mod settings;
mod sign_in;
#[cfg(test)]
mod tests;
pub mod topology;

pub use fabric_source::{Mistake, Source};

pub use self::bench::{BenchConfig, MAX_DEVICES};
pub use self::control::{ApiConfig, ControlConfig, TlsConfig};
pub use self::device::{Credentials, DeviceConfig, DeviceConnection, DriverConfig, FieldSampling};
pub use self::discovery::{Discovery, Mdns};
pub use self::file::check_host_port;
pub use self::history::HistoryLimits;
pub use self::sign_in::{SignInConfig, SignInTable, is_confidential};

/// The `version` that a configuration file states.
pub const VERSION: u32 = 1;
