//! A bench's signature over the head of its chain.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64URL;
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use fabric_schemas::{Digest, Name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Head;

/// A batch holds at most this many receipts.
pub const MAX_BATCH_RECEIPTS: usize = 256;
/// A batch takes no further receipt once it holds this many bytes.
pub const MAX_BATCH_BYTES: usize = 512 * 1024;

/// `{"alg":"EdDSA"}`, encoded.
const JWS_HEADER: &str = "eyJhbGciOiJFZERTQSJ9";

/// A compact JWS whose detached payload is the text of a digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Signature {
    pub alg: String,
    pub key_id: String,
    pub jws: String,
}

/// Names a public key by its digest.
pub fn key_id(key: &VerifyingKey) -> String {
    Digest::of_bytes(key.as_bytes()).to_string()
}

impl Signature {
    pub fn sign(key: &SigningKey, head: &Digest) -> Self {
        Self::sign_under(JWS_HEADER, key, head)
    }

    pub fn verifies(&self, key: &VerifyingKey, head: &Digest) -> bool {
        self.verifies_under(JWS_HEADER, key, head)
    }

    pub fn is_by(jws: &str, key: &VerifyingKey, head: &Digest) -> bool {
        is_by(jws, JWS_HEADER, key, head)
    }

    /// `header` is the JWS's protected header, encoded.
    pub(super) fn sign_under(header: &str, key: &SigningKey, head: &Digest) -> Self {
        let signature = key.sign(signing_input(header, head).as_bytes());
        Self {
            alg: "EdDSA".to_owned(),
            key_id: key_id(&key.verifying_key()),
            jws: format!("{header}..{}", BASE64URL.encode(signature.to_bytes())),
        }
    }

    pub(super) fn verifies_under(&self, header: &str, key: &VerifyingKey, head: &Digest) -> bool {
        self.alg == "EdDSA" && self.key_id == key_id(key) && is_by(&self.jws, header, key, head)
    }
}

fn is_by(jws: &str, header: &str, key: &VerifyingKey, head: &Digest) -> bool {
    let Some((_, encoded)) = jws.split_once("..").filter(|(given, _)| *given == header) else {
        return false;
    };
    let bytes = BASE64URL.decode(encoded).unwrap_or_default();
    ed25519_dalek::Signature::from_slice(&bytes)
        .and_then(|signature| key.verify_strict(signing_input(header, head).as_bytes(), &signature))
        .is_ok()
}

fn signing_input(header: &str, head: &Digest) -> String {
    format!("{header}.{}", BASE64URL.encode(head.to_string()))
}

/// Chaining a page's receipts of `chain` from `start_digest` gives the signed `head_digest`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Seal {
    pub bench: Name,
    pub chain: Digest,
    pub start_digest: Digest,
    pub head_digest: Digest,
    pub signature: Signature,
    /// PEM. The facility's CA issued it to `bench`.
    pub certificate: String,
}

/// Consecutive durable receipts of one bench, as it ships them to the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedBatch {
    pub chain: Digest,
    /// The head that the first receipt follows.
    pub after: Head,
    /// Canonical bodies, exactly as the bench hashed them.
    #[serde(with = "crate::packed::bodies")]
    pub bodies: Vec<String>,
    /// Over the digest of the last receipt.
    pub signature: Signature,
}

impl SealedBatch {
    /// The `seq` of its last receipt.
    pub fn end_seq(&self) -> u64 {
        self.after.seq.saturating_add(self.bodies.len() as u64)
    }

    /// Of its receipts.
    pub fn bytes(&self) -> usize {
        self.bodies.iter().map(String::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_one_key_and_one_head() {
        let (key, other) = (
            SigningKey::from_bytes(&[1; 32]),
            SigningKey::from_bytes(&[2; 32]),
        );
        let head = Digest::of_bytes(b"head");
        let signature = Signature::sign(&key, &head);
        assert!(signature.verifies(&key.verifying_key(), &head));
        assert!(!signature.verifies(&other.verifying_key(), &head));
        assert!(!signature.verifies(&key.verifying_key(), &Digest::of_bytes(b"tail")));
    }
}
