//! A receipt's place in its hash chain.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Digest, RawJson, json};

/// A receipt's place in a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Link {
    pub seq: u64,
    pub prev_digest: Digest,
    pub digest: Digest,
}

impl Link {
    /// The receipt as a caller gets it: its canonical `body` with this link as `evidence`.
    pub fn attach(&self, body: &str) -> Result<RawJson, serde_json::Error> {
        let body = json::respell_large_numbers(body);
        let members = body.strip_suffix('}').unwrap_or(&body);
        RawValue::from_string(format!("{members},\"evidence\":{}}}", json::to_raw(self)))
    }
}

/// The end of a chain. At `seq` 0 the digest is the genesis document's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Head {
    pub seq: u64,
    pub digest: Digest,
}

impl Head {
    /// Moves past one more receipt, and returns that receipt's link.
    pub fn append(&mut self, canonical_body: &str) -> Link {
        let prev_digest = self.digest;
        self.seq += 1;
        self.digest = prev_digest.chained(canonical_body);
        Link {
            seq: self.seq,
            prev_digest,
            digest: self.digest,
        }
    }
}
