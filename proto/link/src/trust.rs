//! Who is who: the facility's CA, the identities that it issues, and TLS between them.

mod authority;
mod certificate;
mod identity;
pub mod key_file;
pub(crate) mod tls;

pub use self::authority::Authority;
pub(crate) use self::certificate::Certificate;
pub use self::certificate::{Peer, Role};
pub(crate) use self::identity::Admitted;
pub use self::identity::Identity;
