//! The keys with which organisations sign adapters, extension profiles and registry records.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64URL;
use ed25519_dalek::VerifyingKey;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "ed25519:";

/// A public key, written `ed25519:` and its 32 bytes in base64url.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Signer(pub VerifyingKey);

fabric_schemas::schema_as!(Signer, String);

impl fmt::Display for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE64URL.encode(self.0.as_bytes()))
    }
}

impl FromStr for Signer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let encoded = text.trim().strip_prefix(PREFIX);
        let bytes = encoded.and_then(|encoded| BASE64URL.decode(encoded).ok());
        let key = bytes.and_then(|bytes| VerifyingKey::try_from(&bytes[..]).ok());
        key.map(Self)
            .ok_or("a public key is `ed25519:` and 43 characters, as `labfabric keygen` prints it")
    }
}

impl TryFrom<String> for Signer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Signer> for String {
    fn from(signer: Signer) -> Self {
        signer.to_string()
    }
}
