//! The OpenMHS contract as Labfabric speaks it. Nothing in this crate does I/O.

pub mod alarm;
pub mod backoff;
pub mod catalogue;
pub mod chain;
pub mod custody;
pub mod data;
pub mod digest;
pub mod display;
pub mod error;
pub mod events;
pub mod extension;
pub mod glob;
pub mod history;
pub mod ids;
pub mod json;
pub mod labels;
pub mod manifest;
pub mod notify;
pub mod owner;
pub mod principal;
pub mod published;
pub mod purpose;
pub mod reading;
pub mod reason;
pub mod receipt;
pub mod secrets;
mod spelled;
pub mod status;
pub mod step;
pub mod stop;
pub mod time;

pub use digest::{Digest, Digester};
pub use error::{Code, MhsError};
pub use ids::{
    ApprovalId, CapabilityId, CommandId, DeviceId, EndpointId, InstanceId, LeaseId, Name,
    OperationId, PermitId, ReceiptId, ResourceId, SessionId, StopId, SubscriptionId, TokenId,
};
pub use json::{Object, RawJson};
pub use labels::Labels;
pub use time::Timestamp;

/// The wire revision of OpenMHS.
pub const MHS_VERSION: &str = "1.0";
/// The line of the OpenMHS specification.
pub const SPEC_VERSION: &str = "0.9";
/// The disclosure that stands wherever a person first meets the product.
pub const NOT_CERTIFIED: &str = "MHS.SAFETY.NOT_CERTIFIED";
/// What a person must know before trusting the product with an instrument.
pub const SAFETY_NOTICE: &str = "\
MHS.SAFETY.NOT_CERTIFIED: Labfabric is not a certified safety system. Its limits and stops are
software. Keep the physical stops, guards and interlocks that your instruments need.";
