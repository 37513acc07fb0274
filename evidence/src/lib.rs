//! Hash chains of receipts, the seals that sign them, and the bundles that carry them.

mod bundle;
mod checkpoint;
pub mod ledger;
pub mod packed;
mod seal;
pub mod signature;
pub mod signer;
mod verify;

use fabric_schemas::chain::Head;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::{Digest, EndpointId, MHS_VERSION, Name, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::bundle::*;
pub use self::checkpoint::*;
pub use self::seal::*;
pub use self::verify::*;

/// The class of the receipt that begins a new generation, from a backup.
pub const RESTORED: &str = "x-cap.labfabric.restored.v1";

/// The document that a chain starts from. Its digest names the chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
