//! Founds a facility in a folder, and runs a whole one on loopback, as separate processes.
//!
//! `labfabric init`, `up`, `demo` and `conform` are built on it. The processes are this same
//! program, started as `labfabric control` and `labfabric node`.

mod alarms;
mod attach;
mod bench_file;
mod children;
mod edited;
mod facility;
mod folder;
pub mod founding;
pub mod join_token;
mod layout;
mod ports;
mod readiness;
pub mod running;

use std::path::PathBuf;

pub use self::attach::Attachment;
pub use self::bench_file::{BenchFile, NameTaken, Placed, SameProfile};
pub use self::edited::replace_file;
pub use self::facility::{Facility, retry};
pub use self::folder::{Folder, Readers};
pub use self::ports::{AddressInUse, MAX_FIRST_PORT};

pub const MAX_CONTROLS: u16 = 9;
pub const MAX_BENCHES: u16 = 32;

/// How a process is given its join token. Every user of the machine could read an argument.
pub const JOIN_TOKEN_VARIABLE: &str = "LABFABRIC_JOIN_TOKEN";

/// Set for the processes of `up`. Their stdin is a pipe from it, which ends however `up` ends.
pub const SUPERVISED_VARIABLE: &str = "LABFABRIC_END_WITH_STDIN";

/// The facility to run.
#[derive(Default)]
pub struct Spec {
    /// A folder that holds a facility already is reopened.
    pub dir: PathBuf,
    /// If absent, as many as the folder has, or else 3.
    pub benches: Option<u16>,
    /// If absent, as many as the folder has, or else 3.
    pub controls: Option<u16>,
    /// The first member's port, from which the others are counted. 0 picks free ports.
    pub port: u16,
    /// Whether benches have simulated devices. If absent, as the folder has it, or else true.
    pub simulated: Option<bool>,
    /// Instruments to put into the benches' files, where they stay.
    pub attach: Vec<Attachment>,
}
