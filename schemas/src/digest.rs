//! SHA-256 digests in the specification's spelling.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use crate::json;

const PREFIX: &str = "sha256:";

/// Written as `sha256:` and 64 lower-case hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// Without its `sha256:`, for the name of a file.
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// The digest of a document's canonical form (RFC 8785).
    pub fn of_json(document: &impl Serialize) -> Self {
        Self::of_bytes(json::canonical(document).as_bytes())
    }

    /// The next digest of a chain whose head is `self` (EVID-010).
    pub fn chained(&self, canonical_body: &str) -> Self {
        let hash = Sha256::new().chain_update(canonical_body);
        Self(hash.chain_update(self.spelling()).finalize().into())
    }

    fn spelling(&self) -> [u8; PREFIX.len() + 64] {
        let mut text = [0; PREFIX.len() + 64];
        let (prefix, digits) = text.split_at_mut(PREFIX.len());
        prefix.copy_from_slice(PREFIX.as_bytes());
        base16ct::lower::encode(&self.0, digits).expect("two digits for each byte");
        text
    }
}

/// The digest of bytes that come in pieces.
#[derive(Default)]
pub struct Digester(Sha256);

impl Digester {
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(str::from_utf8(&self.spelling()).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 32];
        text.strip_prefix(PREFIX)
            .and_then(|digits| {
                base16ct::lower::decode(digits, &mut bytes)
                    .ok()?
                    .try_into()
                    .ok()
            })
            .map(Self)
            .ok_or_else(|| "expected `sha256:` and 64 lower-case hex digits".to_owned())
    }
}

crate::schema_as!(Digest, String, "pattern" = "^sha256:[0-9a-f]{64}$");

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::spelled::deserialize(deserializer)
    }
}
