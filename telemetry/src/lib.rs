//! What a process tells its operators: logs, metrics and traces.
//!
//! Until [`Telemetry::start`] has run, measuring and tracing do nothing.

mod export;
pub mod log;
pub mod metrics;
mod trace;

pub use export::{Process, Telemetry, TelemetryError};
pub use trace::Span;

/// The names of attributes. Those without our prefix are OpenTelemetry's conventions.
pub mod key {
    pub const RPC_SYSTEM: &str = "rpc.system.name";
    pub const RPC_METHOD: &str = "rpc.method";
    pub const ERROR_TYPE: &str = "error.type";
    pub const USER: &str = "user.id";
    pub const BENCH: &str = "labfabric.bench";
    pub const MEMBER: &str = "labfabric.member";
    pub const PROCESS: &str = "labfabric.process";
    pub const KIND: &str = "labfabric.kind";
    pub const DEVICE: &str = "labfabric.device";
    pub const RESOURCE: &str = "labfabric.resource";
    pub const FIELD: &str = "labfabric.field";
    pub const UNIT: &str = "labfabric.unit";
    pub const INTERLOCK: &str = "labfabric.interlock";
    pub const STATUS: &str = "labfabric.status";
    pub const STATE: &str = "labfabric.state";
    pub const STORE: &str = "labfabric.store";
    pub const CERTIFICATE: &str = "labfabric.certificate";
    pub const CAPABILITY: &str = "labfabric.capability";
    pub const COMMAND_ID: &str = "labfabric.command.id";
    pub const RECEIPT_ID: &str = "labfabric.receipt.id";

    /// Stands for every value that a caller or an adapter made up.
    pub const OTHER: &str = "_OTHER";
}

const SCOPE: &str = "labfabric";
