//! Serves the API on every transport, in front of an [`Endpoint`](fabric_facade::Endpoint).

mod admission;
mod deputy;
mod dispatch;
mod duplex;
mod feed;
mod http;
mod methods;
mod observe;
pub mod stdio;
#[cfg(test)]
mod tests;

pub use deputy::Deputy;
pub use http::{ApiCertificate, ROUTES, ServeError, ServeOptions, Tls, serve};
