//! A member's signed statement of the facility chain's head. It is small enough to keep anywhere.

use ed25519_dalek::SigningKey;
use fabric_schemas::{Code, Digest, EndpointId, MhsError, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BundleSignature, CONTROL_ROLE, Head, Signature, certified_key};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Checkpoint {
    #[serde(flatten)]
    pub statement: Statement,
    /// Over the digest of the statement's canonical JSON.
    pub signature: BundleSignature,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Statement {
    checkpoint_version: u32,
    pub endpoint_id: EndpointId,
    /// The genesis digest of the facility chain.
    pub chain: Digest,
    pub head: Head,
    pub created_at: Timestamp,
}

impl Statement {
    pub fn new(endpoint_id: EndpointId, chain: Digest, head: Head, created_at: Timestamp) -> Self {
        Self {
            checkpoint_version: VERSION,
            endpoint_id,
            chain,
            head,
            created_at,
        }
    }

    pub fn sign(self, key: &SigningKey, certificate: String) -> Checkpoint {
        let signature = Signature::sign(key, &Digest::of_json(&self));
        Checkpoint {
            statement: self,
            signature: BundleSignature {
                signature,
                certificate,
            },
        }
    }
}

impl Checkpoint {
    /// The statement, if a control member under this CA made it.
    pub fn verify(&self, ca_pem: &str) -> Result<&Statement, MhsError> {
        let (statement, signed) = (&self.statement, &self.signature);
        if statement.checkpoint_version != VERSION {
            let found = statement.checkpoint_version;
            let message =
                format!("it has checkpoint_version {found}; this program reads {VERSION}");
            return Err(
                MhsError::new(Code::VersionUnsupported, message).remedy("Use a newer labfabric.")
            );
        }
        let (name, role, key) = certified_key(&signed.certificate, ca_pem)?;
        if role != CONTROL_ROLE || !signed.signature.verifies(&key, &Digest::of_json(statement)) {
            let message = format!("this is not a checkpoint that the control member {name} signed");
            return Err(MhsError::new(Code::SignatureInvalid, message));
        }
        Ok(statement)
    }
}
