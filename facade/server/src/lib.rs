//! Serves the API on every transport, in front of an [`Endpoint`](fabric_facade::Endpoint).

mod admission;
mod dispatch;
mod duplex;
mod feed;
mod http;
mod methods;
mod observe;
mod plan_client;
pub mod stdio;
#[cfg(test)]
mod tests;
mod turns;

pub use http::{ApiCertificate, ROUTES, ServeError, ServeOptions, ServedTls, Tls, serve};
pub use plan_client::PlanClient;
