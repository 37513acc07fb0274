//! A member's side of OpenID Connect: it signs people in with the provider, asks about them again,
//! and checks the access tokens of MCP hosts. What comes of that is the member's to record.

mod account;
mod discovery;
mod flows;
mod http;
mod seal;
mod tokens;

use fabric_config::{SignInConfig, SignInTable};
use fabric_schemas::{Code, MhsError, json};

pub use self::account::Account;
use self::discovery::Discovery;
pub use self::flows::{Authorization, DeviceCode, Polled, Refreshed, SignedIn};
use self::http::Http;
pub use self::seal::SealingKey;
pub use self::tokens::{AccessToken, is_jwt};

const MAX_QUOTED_CHARS: usize = 300;

pub struct Provider {
    config: SignInConfig,
    http: Http,
    discovery: Discovery,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum OidcError {
    /// It says nothing about the person, so asking again may help.
    #[error("the identity provider cannot be used: {0}")]
    Unavailable(String),
    #[error("the identity provider refused: {0}")]
    Refused(String),
    #[error("the identity provider's token is not valid here: {why}")]
    Invalid { reason: &'static str, why: String },
}

impl From<OidcError> for MhsError {
    fn from(error: OidcError) -> Self {
        let (code, reason, remedy) = match &error {
            OidcError::Unavailable(_) => (
                Code::Unavailable,
                "provider_unavailable",
                "Try again, or use a token.",
            ),
            OidcError::Refused(_) => (Code::Unauthenticated, "provider_refused", "Sign in again."),
            OidcError::Invalid { reason, .. } => (
                Code::Unauthenticated,
                *reason,
                "Sign in again. If that fails too, check `[sign_in]` in the members' files.",
            ),
        };
        let message = json::abridge(&error.to_string(), MAX_QUOTED_CHARS);
        Self::new(code, message).reason(reason).remedy(remedy)
    }
}

impl Provider {
    /// It does not contact the provider, so a member starts while that is down.
    pub fn new(config: SignInConfig) -> Result<Self, OidcError> {
        Ok(Self {
            http: Http::new(&config)?,
            discovery: Discovery::default(),
            config,
        })
    }

    pub fn settings(&self) -> &SignInTable {
        &self.config.table
    }
}
