//! The OpenMHS endpoint: every method and transport, written once over the [`Endpoint`] trait.

pub mod client;
mod deputy;
mod drain;
mod duplex;
mod endpoint;
mod feed;
mod governor;
mod http;
mod limits;
pub mod mcp;
mod methods;
mod observe;
mod rpc;
pub mod search;
pub mod shares;
pub mod stdio;
#[cfg(test)]
mod tests;

pub use deputy::Deputy;
pub use endpoint::{
    Directory, Endpoint, Errand, Role, invalid_param, read_answer, unknown_artifact, unknown_device,
};
pub use http::{ApiCertificate, ROUTES, ServeError, ServeOptions, Tls, serve};
pub use methods::names as method_names;
pub use methods::{actor, admit_command, admit_read};
pub use rpc::decode;
