//! The OpenMHS endpoint: every method and transport, written once over the [`Endpoint`] trait.

mod endpoint;

pub use endpoint::{Directory, Endpoint, Role};
