//! The OpenMHS endpoint: every method and transport, written once over the [`Endpoint`] trait.

pub mod client;
mod endpoint;
mod feed;
mod http;
mod limits;
mod methods;
mod rpc;
#[cfg(test)]
mod tests;

pub use endpoint::{Directory, Endpoint, Role};
pub use http::{ServeError, ServeOptions, Tls, serve};
