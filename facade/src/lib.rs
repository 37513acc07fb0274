//! The OpenMHS API: its methods, the [`Endpoint`] that stands behind them, and the client.

pub mod client;
mod endpoint;
pub mod limits;
pub mod offload;
pub mod rpc;
pub mod search;
pub mod shares;

pub use self::endpoint::{
    Endpoint, Errand, Role, ask_for, owner, parse_params, read_answer, unknown_artifact,
};
pub use fabric_access::rights::{Directory, invalid_param, unknown_device};
