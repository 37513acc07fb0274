//! The OpenMHS API: its [`methods`], the [`Endpoint`] that stands behind them, and the [`client`].

pub mod clearance;
pub mod client;
pub mod despite_damage;
mod document;
mod endpoint;
pub mod limits;
pub mod methods;
pub mod offload;
mod params;
mod request;
pub mod rpc;
pub mod sign_in;

pub use fabric_access::rights::{Directory, invalid_param, unknown_device};

pub use self::document::{Document, Readable, decode, decode_raw};
pub use self::endpoint::{AdminRequest, Endpoint, Handler, OperationAction, Role};
pub use self::endpoint::{
    ask_for, features, owner, read_answer, session_required, unknown_artifact,
};
pub use self::params::{parse_param, parse_params, refuse_tokens};
pub use self::request::{IntoRequest, Request};
