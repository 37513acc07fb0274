//! Statements of the facility chain's head: signed by a member or a bench, or time-stamped by an
//! authority. Each is small enough to keep anywhere.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::SigningKey;
use fabric_schemas::{Code, Digest, EndpointId, MhsError, Name, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BundleSignature, Certified, Head, Proof, ProofKind, Signature, certified_key};

const VERSION: u32 = 1;

/// The class of the receipt that holds a time stamp. Its input is a [`TimeStamped`].
pub const TIME_STAMPED: &str = "x-cap.labfabric.time_stamped.v1";

#[derive(Serialize, Deserialize)]
pub struct TimeStamped {
    /// Its digest is the stamp's message imprint.
    pub head: Head,
    /// The RFC 3161 token, in base64.
    token: String,
}

impl TimeStamped {
    pub fn new(head: Head, token: &[u8]) -> Self {
        let token = BASE64.encode(token);
        Self { head, token }
    }

    pub fn token(&self) -> Option<Vec<u8>> {
        BASE64.decode(&self.token).ok()
    }
}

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

    pub(crate) fn proof(&self, kind: ProofKind, by: &Name) -> Proof {
        Proof {
            kind,
            by: by.to_string(),
            seq: self.head.seq,
            at: self.created_at,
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
    /// The member or bench under this CA that made it.
    pub fn signer(&self, ca_pem: &str) -> Result<Certified, MhsError> {
        let (statement, signed) = (&self.statement, &self.signature);
        if statement.checkpoint_version != VERSION {
            let found = statement.checkpoint_version;
            let message =
                format!("it has checkpoint_version {found}; this program reads {VERSION}");
            return Err(
                MhsError::new(Code::VersionUnsupported, message).remedy("Use a newer labfabric.")
            );
        }
        let signer = certified_key(&signed.certificate, ca_pem)?;
        let (name, key) = (&signer.name, &signer.key);
        if !signed.signature.verifies(key, &Digest::of_json(statement)) {
            let message = format!("this is not a checkpoint that {name} signed");
            return Err(MhsError::new(Code::SignatureInvalid, message));
        }
        Ok(signer)
    }
}
