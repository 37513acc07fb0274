//! The OpenMHS contract as Labfabric speaks it. Nothing in this crate does I/O.

pub mod access;
pub mod bench;
pub mod catalogue;
pub mod conformance;
pub mod contract;
pub mod digest;
pub mod discovery;
pub mod error;
pub mod events;
pub mod evidence;
pub mod extension;
pub mod ids;
pub mod json;
pub mod labels;
pub mod manifest;
pub mod orders;
pub mod owner;
pub mod packed;
pub mod permit;
pub mod plan;
pub mod published;
pub mod quota;
pub mod receipt;
pub mod reference;
pub mod search;
pub mod session;
pub mod settings;
pub mod signer;
pub mod site_limits;
pub mod source;
mod spelled;
pub mod stop;
pub mod time;
pub mod topology;
pub mod unanswered;

pub use digest::Digest;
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
