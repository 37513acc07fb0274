//! Who may do what: callers and their grants, quotas, permits and sessions. Nothing here does I/O.

mod caller;
mod grant;
mod grants;
mod holder;
mod patterns;
pub mod permit;
pub mod quota;
pub mod rights;
#[cfg(test)]
mod rights_tests;
pub mod session;
pub mod share;
pub mod unanswered;

pub use self::caller::{Caller, Credential, Standing};
pub use self::grant::{Grant, GrantEffect, Scope, group_name};
pub use self::grants::Grants;
pub use self::holder::Holder;
