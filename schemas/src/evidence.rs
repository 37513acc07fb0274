//! Hash chains of receipts, the seals that sign them, and the bundles that carry them.

mod bundle;
mod checkpoint;
mod seal;
mod verify;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use self::bundle::*;
pub use self::checkpoint::*;
pub use self::seal::*;
pub use self::verify::*;
use crate::ids::random_bytes;
use crate::{Digest, EndpointId, MHS_VERSION, Name, RawJson, Timestamp, json};

/// A receipt's place in a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

/// The document that a chain starts from. Its digest names the chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Genesis {
    pub endpoint_id: EndpointId,
    pub created_at: Timestamp,
    pub mhs_version: String,
    pub instance_salt: String,
    /// The bench that keeps the chain. Absent from the facility's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bench: Option<Name>,
    /// The [`key_id`] of the key that seals it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_id: Option<String>,
}

impl Genesis {
    pub fn of_facility(endpoint_id: EndpointId, created_at: Timestamp) -> Self {
        Self {
            endpoint_id,
            created_at,
            mhs_version: MHS_VERSION.to_owned(),
            instance_salt: hex::encode(random_bytes::<16>()),
            bench: None,
            key_id: None,
        }
    }

    pub fn of_bench(
        endpoint_id: EndpointId,
        created_at: Timestamp,
        bench: Name,
        key_id: String,
    ) -> Self {
        Self {
            bench: Some(bench),
            key_id: Some(key_id),
            ..Self::of_facility(endpoint_id, created_at)
        }
    }

    pub fn digest(&self) -> Digest {
        Digest::of_json(self)
    }

    pub fn head(&self) -> Head {
        Head {
            seq: 0,
            digest: self.digest(),
        }
    }
}
