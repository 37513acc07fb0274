//! Signing in with the facility's identity provider.
//!
//! It is no JSON-RPC method, because the caller has no token yet. A member does all the talking to
//! the provider, and keeps nothing between two steps, so each may go to any member.

use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError};
use serde::{Deserialize, Serialize};

/// GET gives the [`Provider`], or null. POST takes a [`Step`], and gives a [`Progress`].
pub const SIGN_IN_PATH: &str = "/mhs/v1/sign-in";

/// Put after the token of a person's sign-in, it makes the caller that person's agent.
pub const AS_AGENT: &str = "+agent";
/// The host in that agent's id.
pub const OWN_HOST: &str = "mcp";

/// What anybody may know of the provider.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Provider {
    pub issuer: String,
    pub mcp_audiences: Vec<String>,
    pub mcp_scopes: Vec<String>,
}

/// If the last step comes with the token of the same person's earlier sign-in, that is renewed.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case", deny_unknown_fields)]
pub enum Step {
    /// Begins in a browser. With `fresh`, the provider must ask who it is, even if it knows.
    Authorize { redirect_uri: String, fresh: bool },
    /// The browser has come back.
    Redeem {
        redirect_uri: String,
        code: String,
        verifier: String,
    },
    /// Begins where there is no browser (RFC 8628).
    Device { fresh: bool },
    Poll {
        device_code: String,
        interval_s: u64,
    },
    /// Ends the sign-in whose token comes with it.
    SignOut,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "progress", rename_all = "snake_case")]
pub enum Progress {
    /// Go to `url`, and keep the rest for the way back.
    Redirect {
        url: String,
        state: String,
        verifier: String,
    },
    /// Have the person enter `user_code` at `url`, and poll meanwhile.
    Code {
        url: String,
        user_code: String,
        device_code: String,
        interval_s: u64,
        expires_in_s: u64,
    },
    Pending {
        interval_s: u64,
    },
    SignedIn {
        token: String,
        principal: Principal,
    },
    SignedOut,
}

pub fn no_provider() -> MhsError {
    MhsError::new(
        Code::UnsupportedFeature,
        "this endpoint has no identity provider",
    )
    .reason("no_provider")
    .remedy("Use a token, or a member whose file has a `[sign_in]` table.")
}

/// For a caller whose groups are too old to go by.
pub fn unconfirmed() -> MhsError {
    let message = "the identity provider has not confirmed your sign-in";
    MhsError::new(Code::Unavailable, message)
        .reason("provider_unavailable")
        .remedy("Try again, or use a token. Stops and open sessions still work.")
}
