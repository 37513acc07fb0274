//! The `[sign_in]` table of a member's file.
//!
//! It is not one of the facility's settings, because an operator who could name the provider
//! through the API could have it vouch for a second self.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::Mistake;
use crate::file::{ConfigFile, PATH};

const RECHECK_S: RangeInclusive<u64> = 2..=86_400;
/// The parameters that the protocol itself sets.
const OWN_PARAMETERS: [&str; 9] = [
    "client_id",
    "code_challenge",
    "code_challenge_method",
    "max_age",
    "nonce",
    "redirect_uri",
    "response_type",
    "scope",
    "state",
];

#[derive(Clone)]
pub struct SignInConfig {
    pub table: SignInTable,
    pub client_secret: Option<String>,
    pub ca_pem: Option<String>,
}

impl fmt::Debug for SignInConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.fmt(f)
    }
}

/// The OpenID Connect provider that people sign in with. Give every member the same.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, `[sign_in]`")]
pub struct SignInTable {
    /// Exactly as the provider's tokens have it.
    #[schemars(pattern(r"^https?://\S+$"))]
    pub issuer: String,
    /// The client that the console and `labfabric login` use.
    #[schemars(length(min = 1))]
    pub client_id: String,
    /// Needed if that client is a confidential one.
    #[schemars(pattern(PATH))]
    client_secret_file: Option<String>,
    /// The CA of the provider's certificate, in place of the system's.
    #[schemars(pattern(PATH))]
    ca_file: Option<String>,
    /// The groups whose members may sign in.
    #[serde(default)]
    pub users: Vec<String>,
    /// The groups whose members sign in as operators.
    #[serde(default)]
    pub operators: Vec<String>,
    /// The claim that lists a person's groups. A dot leads into an object.
    #[serde(default = "groups")]
    pub groups_claim: String,
    /// What is asked for beside `openid`.
    #[serde(default = "scopes")]
    pub scopes: Vec<String>,
    /// What the console adds to its request for authorization.
    #[serde(default = "parameters")]
    pub parameters: BTreeMap<String, String>,
    /// The longest that a change of a person's groups goes unnoticed.
    #[serde(default = "recheck_s")]
    #[schemars(range(min = 2, max = 86_400))]
    pub recheck_s: u64,
    /// An MCP host's access token must have one of these in `aud`. With none, no host signs in.
    #[serde(default)]
    pub mcp_audiences: Vec<String>,
    /// What an MCP host is told to ask for.
    #[serde(default = "mcp_scopes")]
    pub mcp_scopes: Vec<String>,
}

fn groups() -> String {
    "groups".to_owned()
}

fn scopes() -> Vec<String> {
    ["profile", "email", "offline_access"]
        .map(String::from)
        .into()
}

fn mcp_scopes() -> Vec<String> {
    ["openid", "profile"].map(String::from).into()
}

/// OpenID Connect Core, section 11, asks for this beside `offline_access`.
fn parameters() -> BTreeMap<String, String> {
    [("prompt".to_owned(), "consent".to_owned())].into()
}

fn recheck_s() -> u64 {
    300
}

/// Whether nobody on the network can read or change what is sent to `url`.
pub fn is_confidential(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    let is_loopback = host == "localhost" || address.is_ok_and(|it| it.is_loopback());
    url.scheme() == "https" || url.scheme() == "http" && is_loopback
}

impl SignInTable {
    pub fn recheck(&self) -> Duration {
        Duration::from_secs(self.recheck_s)
    }

    pub(crate) fn check(self, file: &ConfigFile) -> Result<SignInConfig, Mistake> {
        if let Some((key, message)) = self.fault() {
            return Err(file.source.mistake_at(&["sign_in", key], message));
        }
        let read = |key, written: &Option<String>| {
            let named = (written.as_deref()).map(|it| file.named_file(&["sign_in", key], it));
            Ok::<_, Mistake>(named.transpose()?.map(|it| it.text.trim().to_owned()))
        };
        let ca_pem = read("ca_file", &self.ca_file)?;
        if ca_pem
            .as_ref()
            .is_some_and(|it| !it.contains("CERTIFICATE-----"))
        {
            let message = "the file holds no `CERTIFICATE` block; name the CA in PEM form";
            return Err(file.source.mistake_at(&["sign_in", "ca_file"], message));
        }
        Ok(SignInConfig {
            client_secret: read("client_secret_file", &self.client_secret_file)?,
            ca_pem,
            table: self,
        })
    }

    /// The first key that is wrong, and why.
    fn fault(&self) -> Option<(&'static str, &'static str)> {
        let is_issuer = |url: Url| is_confidential(&url) && url.query().is_none();
        let is_own = |name: &String| OWN_PARAMETERS.contains(&name.as_str());
        Some(if !Url::parse(&self.issuer).is_ok_and(is_issuer) {
            (
                "issuer",
                "write the provider's https:// address, with no query; plain HTTP is for loopback only",
            )
        } else if self.client_id.is_empty() {
            (
                "client_id",
                "write the id that the provider gave the facility's client",
            )
        } else if self.users.is_empty() && self.operators.is_empty() {
            (
                "issuer",
                "nobody could sign in; list groups in `users` or `operators`",
            )
        } else if !RECHECK_S.contains(&self.recheck_s) {
            ("recheck_s", "write 2 to 86400 seconds")
        } else if self.parameters.keys().any(is_own) {
            (
                "parameters",
                "this names a parameter that the protocol itself sets",
            )
        } else if self.mcp_audiences.contains(&self.client_id) {
            (
                "mcp_audiences",
                "an ID token would pass for an access token; use another audience than `client_id`",
            )
        } else {
            return None;
        })
    }
}
