//! One page of exported evidence (`evidence-bundle.schema.json`).

use ed25519_dalek::SigningKey;
use fabric_schemas::chain::Link;
use fabric_schemas::{
    DeviceId, Digest, EndpointId, MHS_VERSION, Name, RawJson, ReceiptId, Timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Checkpoint, Genesis, Head, Seal, Signature, Statement, follow_receipt};

pub const BUNDLE_VERSION: &str = "1.1.0";
pub const DEFAULT_PAGE_RECEIPTS: usize = 1000;
pub const MAX_PAGE_RECEIPTS: usize = 10_000;
/// A page takes no further batch once it holds this many bytes.
pub const MAX_PAGE_BYTES: usize = 8 * 1024 * 1024;

/// `{"alg":"EdDSA","typ":"labfabric-page"}`, encoded: the header of the signature over a page's
/// head. Pages of version 1.0.0 have no `typ` there, and no signature over their notes. The header
/// is signed, so a page that was stripped of the second cannot pass for one of those.
pub(super) const PAGE_JWS_HEADER: &str = "eyJhbGciOiJFZERTQSIsInR5cCI6ImxhYmZhYnJpYy1wYWdlIn0";

/// The `reason` of a page that starts where the retained receipts do.
pub const RETENTION: &str = "retention";
/// The class of the receipt that marks a move to the archive. Its input is a [`Marker`].
pub const ARCHIVED: &str = "x-cap.labfabric.archived.v1";

/// The facility chain's receipts from `first` to the head `through` move to archive files.
#[derive(Serialize, Deserialize)]
pub struct Marker {
    pub first: u64,
    pub through: Head,
}

/// The name of the archive file that holds these receipts of the facility chain.
pub fn archive_name(first: u64, last: u64) -> String {
    format!("{first:012}-{last:012}.json")
}

/// The first and the last receipt of the archive file with this name.
pub fn archive_span(name: &str) -> Option<(u64, u64)> {
    let (first, last) = name.strip_suffix(".json")?.split_once('-')?;
    first.parse().ok().zip(last.parse().ok())
}

/// The checked params of `mhs.evidence.export`.
#[derive(Clone, Debug, PartialEq)]
pub struct ExportQuery {
    /// Selects the whole chain of this device's bench, in place of the endpoint's own.
    pub device_id: Option<DeviceId>,
    pub since_receipt: Option<ReceiptId>,
    pub limit: usize,
    pub sign: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Bundle {
    pub bundle_version: String,
    pub mhs_version: String,
    pub endpoint_info: EndpointInfo,
    pub created_at: Timestamp,
    pub genesis: GenesisRecord,
    #[schemars(with = "Vec<fabric_schemas::receipt::Receipt>")]
    pub receipts: Vec<RawJson>,
    pub count: usize,
    pub head_digest: Digest,
    pub truncation: Option<Truncation>,
    pub signature: Option<BundleSignature>,
    #[serde(rename = "x-fabric")]
    pub fabric: PageNotes,
}

impl Bundle {
    /// An unsigned page whose `receipts` lead from `start` to `head_digest`.
    pub fn page(
        genesis: &Genesis,
        start: Head,
        receipts: Vec<RawJson>,
        head_digest: Digest,
        fabric: PageNotes,
        created_at: Timestamp,
    ) -> Self {
        let digest = genesis.digest();
        let truncation = (start.seq > 0).then(|| Truncation {
            first_retained_seq: start.seq + 1,
            reason: "paged".to_owned(),
        });
        Self {
            bundle_version: BUNDLE_VERSION.to_owned(),
            mhs_version: MHS_VERSION.to_owned(),
            endpoint_info: EndpointInfo {
                endpoint_id: genesis.endpoint_id.clone(),
                mhs_version: MHS_VERSION.to_owned(),
                genesis_digest: digest,
            },
            created_at,
            genesis: GenesisRecord {
                kind: "genesis".to_owned(),
                seq: 0,
                genesis_document: genesis.clone(),
                digest,
            },
            count: receipts.len(),
            receipts,
            head_digest,
            truncation,
            signature: None,
            fabric,
        }
    }

    /// Signs where the page ends, and whether the chain ends there too. With `head`, it also gets
    /// the specification's signature, which covers `head_digest` alone.
    pub fn sign(&mut self, key: &SigningKey, certificate: &str, head: bool) {
        let certified = |signature| BundleSignature {
            signature,
            certificate: certificate.to_owned(),
        };
        self.fabric.signature = Some(certified(Signature::sign(key, &self.end_digest())));
        self.signature = head
            .then(|| Signature::sign_under(PAGE_JWS_HEADER, key, &self.head_digest))
            .map(certified);
    }

    /// What the signature in the page's notes covers.
    pub(super) fn end_digest(&self) -> Digest {
        Digest::of_json(&serde_json::json!({
            "chain": self.genesis.digest,
            "created_at": self.created_at,
            "head_digest": self.head_digest,
            "more": self.fabric.more,
            "pending": self.fabric.pending,
        }))
    }

    /// The digest of the receipt with this number, if the page has it and its own link holds.
    pub fn digest_at(&self, seq: u64) -> Option<Digest> {
        #[derive(Deserialize)]
        struct Linked {
            evidence: Link,
        }
        let first = (self.truncation.as_ref()).map_or(1, |cut| cut.first_retained_seq);
        let place = usize::try_from(seq.checked_sub(first)?).ok()?;
        let text = self.receipts.get(place)?.get();
        let mut head = Head {
            seq: seq.checked_sub(1)?,
            digest: serde_json::from_str::<Linked>(text)
                .ok()?
                .evidence
                .prev_digest,
        };
        follow_receipt(text, &mut head).ok()?;
        Some(head.digest)
    }

    /// Whether the head of this checkpoint is one of the page's receipts.
    pub fn passes(&self, checkpoint: &Statement) -> bool {
        let Head { seq, digest } = checkpoint.head;
        checkpoint.chain == self.genesis.digest && self.digest_at(seq) == Some(digest)
    }

    /// Says that whatever comes before this page has moved to the archive.
    pub fn follow_archive(&mut self) {
        if let Some(truncation) = &mut self.truncation {
            RETENTION.clone_into(&mut truncation.reason);
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EndpointInfo {
    pub endpoint_id: EndpointId,
    pub mhs_version: String,
    pub genesis_digest: Digest,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GenesisRecord {
    pub kind: String,
    pub seq: u64,
    pub genesis_document: Genesis,
    pub digest: Digest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Truncation {
    pub first_retained_seq: u64,
    pub reason: String,
}

/// A signature of the serving process, with the certificate of its key.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BundleSignature {
    #[serde(flatten)]
    pub signature: Signature,
    pub certificate: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PageNotes {
    /// Another page follows.
    pub more: bool,
    /// Benches that could not be asked for their newest receipts.
    pub pending: Vec<Name>,
    /// One for each bench chain in the page.
    pub seals: Vec<Seal>,
    /// Those that benches keep, where their heads are in this page.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checkpoints: Vec<Checkpoint>,
    /// Over `more`, `pending` and the page's head. Pages of version 1.0.0 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<BundleSignature>,
}

#[cfg(test)]
mod tests {
    use fabric_schemas::published;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_bare_and_a_full_bundle_hold_to_the_schema() {
        let samples: Value = serde_json::from_str(include_str!("bundle/samples.json")).unwrap();
        let read = |which: &str| serde_json::from_str::<Bundle>(&samples[which].to_string());
        let (bare, full) = (read("bare").unwrap(), read("full").unwrap());
        // So a member that is added to the type cannot escape the schema.
        let members = format!("{full:#?}");
        for unset in [": None,\n", ": [],\n", ": {},\n", ": false,\n"] {
            assert!(!members.contains(unset), "the full sample has `{unset}`");
        }
        assert_eq!(json!(full), samples["full"]);
        for bundle in [bare, full] {
            assert_eq!(
                published::validate("evidence-bundle", &json!(bundle)),
                Ok(())
            );
        }
    }
}
