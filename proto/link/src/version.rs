//! The version of the link protocol, on which both ends agree in the TLS handshake (ALPN).
//!
//! Messages grow by adding fields, and the cluster version holds new features back, so this
//! changes only when processes must not talk at all. Storage formats have numbers of their own.

use rustls::CommonState;

pub const VERSION: u32 = 2;

/// The one ALPN name that this build offers and accepts.
pub fn protocol() -> Vec<u8> {
    format!("labfabric/{VERSION}").into_bytes()
}

/// TLS itself fails if the other side offers only other names, but not if it offers none.
pub fn is_agreed(session: &CommonState) -> bool {
    session.alpn_protocol() == Some(&protocol())
}
