//! The line of text that lets one bench or member join.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64URL;
use fabric_proto::Role;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::{Digest, Name, Timestamp, json};
use serde::{Deserialize, Serialize};

use crate::{Authority, TrustError};

const PREFIX: &str = "lfjoin";
const VERSION: u32 = 1;
const MAX_TOKEN_BYTES: usize = 32 * 1024;

/// Written as `lfjoin1.` and base64url. The text is a secret until it is spent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken {
    pub facility: Name,
    /// The fingerprint of the facility's CA. The secret goes to no one who cannot prove it.
    pub ca: Digest,
    pub role: Role,
    pub name: Name,
    pub issued_at: Timestamp,
    pub seeds: Vec<String>,
    /// Nor does the secret go to a member under an issuing key of an earlier date.
    #[serde(default)]
    pub revoked_before: Timestamp,
    pub(crate) secret: Secret,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret(pub String);

impl Secret {
    pub fn digest(&self) -> Digest {
        Digest::of_bytes(self.0.as_bytes())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl JoinToken {
    pub fn new(
        authority: &Authority,
        role: Role,
        name: Name,
        issued_at: Timestamp,
        seeds: Vec<String>,
    ) -> Self {
        Self {
            facility: authority.facility().clone(),
            ca: authority.fingerprint(),
            role,
            name,
            issued_at,
            seeds,
            revoked_before: authority.revoked_before(),
            secret: Secret(BASE64URL.encode(random_bytes::<24>())),
        }
    }

    /// All that the cluster stores of the secret.
    pub fn secret_digest(&self) -> Digest {
        self.secret.digest()
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = BASE64URL.encode(json::to_raw(self).get());
        write!(f, "{PREFIX}{VERSION}.{body}")
    }
}

impl FromStr for JoinToken {
    type Err = TrustError;

    fn from_str(text: &str) -> Result<Self, TrustError> {
        if text.len() > MAX_TOKEN_BYTES {
            return Err(TrustError::Token("this is too long for a join token"));
        }
        // Editors and mail add byte order marks and line breaks.
        let text = text.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
        let (version, body) = text
            .strip_prefix(PREFIX)
            .and_then(|rest| rest.split_once('.'))
            .and_then(|(version, body)| Some((version.parse().ok()?, body)))
            .ok_or(TrustError::Token("a join token starts with `lfjoin1.`"))?;
        if version > VERSION {
            return Err(TrustError::Newer {
                what: "the join token".to_owned(),
                found: version,
                known: VERSION,
            });
        }
        let json = BASE64URL.decode(body).unwrap_or_default();
        serde_json::from_slice(&json)
            .map_err(|_| TrustError::Token("the join token is cut short or altered"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> JoinToken {
        let now = Timestamp::now();
        let authority = Authority::create(&Name::literal("lab"), now).unwrap();
        let seeds = vec!["127.0.0.1:7401".to_owned()];
        JoinToken::new(&authority, Role::Bench, Name::literal("b1"), now, seeds)
    }

    #[test]
    fn a_token_survives_an_editor_and_a_mail_client() {
        let token = token();
        let text = token.to_string();
        let saved = format!("\u{feff}{}\r\n {} \r\n", &text[..70], &text[70..]);
        assert_eq!(saved.parse::<JoinToken>().unwrap(), token);
    }

    #[test]
    fn a_bad_token_is_told_apart_without_being_quoted() {
        let text = token().to_string();
        let message = |text: &str| text.parse::<JoinToken>().unwrap_err().to_string();
        assert!(message(&text[..text.len() - 9]).contains("cut short"));
        assert!(message(&text.replacen("lfjoin1", "lfjoin2", 1)).contains("version 2"));
        assert!(message("hunter2").contains("starts with"));
        assert!(!message("hunter2").contains("hunter2"));
    }

    #[test]
    fn debug_output_hides_the_secret() {
        let token = token();
        assert!(!format!("{token:?}").contains(&token.secret.0));
    }
}
