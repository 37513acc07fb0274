//! Offline verification of exported evidence, one page at a time.
//!
//! Between pages it keeps one head for each chain, so memory does not grow with history.

mod certificate;
mod pages;
mod proofs;
mod revoked;
mod seals;
mod signer;
#[cfg(test)]
mod tests;
mod warnings;
mod witness;

use std::collections::{BTreeMap, HashSet};

use fabric_schemas::Timestamp;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, Digest, EndpointId, MhsError, Name, ReceiptId, json, published};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::certificate::{BENCH_ROLE, CONTROL_ROLE, Certified, Issuance};
pub use self::certificate::{certified_key, is_issuer_under};
pub use self::pages::{MAX_PAGE_TEXT_BYTES, read_pages};
use self::proofs::Proofs;
pub use self::proofs::{Proof, ProofKind, Stamps};
use self::revoked::Revocations;
use self::seals::{BenchHeads, PageSeals};
pub use self::signer::End;
use self::warnings::Warnings;
pub use self::warnings::{Warning, WarningKind};
pub use self::witness::Witness;
use super::{ARCHIVED, BUNDLE_VERSION, Bundle, Genesis, Marker, RETENTION};

/// What a verification established.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Verified {
    pub endpoint_id: EndpointId,
    /// The bench whose own chain this is. None for the facility's.
    pub bench: Option<Name>,
    /// The chain's genesis digest.
    pub chain: Digest,
    pub pages: u64,
    pub receipts: u64,
    /// The head that the first receipt follows.
    pub start: Head,
    pub head: Head,
    /// How many receipts stand under each bench's seal.
    pub sealed: BTreeMap<Name, u64>,
    /// The cluster's own receipts, which no bench seals.
    pub unsealed: u64,
    /// Who signed the last page's head, and with it everything before.
    pub signed_by: Option<Name>,
    /// Of that signature, with the latest revocation that the verification has met.
    #[serde(skip)]
    pub issuance: Issuance,
    pub end: End,
    /// The pages are sound, but are not known to be the whole chain.
    pub partial: bool,
    /// Why they are `partial`, in sentences.
    pub gaps: Vec<String>,
    /// The receipts before `start` have moved to archive files. In the facility's chain, a
    /// marker among the pages has said so.
    pub archived: bool,
    /// The endpoint had receipts beyond the last page.
    pub more: bool,
    /// Benches whose newest receipts may be missing from the last page.
    pub pending: Vec<Name>,
    pub witnesses: usize,
    /// For each authority, bench and signer of a witness, its proof that reaches furthest.
    #[serde(default)]
    pub proven: Vec<Proof>,
    #[serde(default)]
    pub stamps: Stamps,
    /// Restores, witnesses' alarms and misdated stamps. They fail nothing.
    #[serde(default)]
    pub warnings: Vec<Warning>,
}

impl Verified {
    fn find_gaps(&self) -> Vec<String> {
        let (before, last) = (self.start.seq, self.head.seq);
        let gaps = [
            (before > 0).then(|| match (self.archived, &self.bench) {
                (true, None) => {
                    format!("Receipts 1 to {before} are in the facility's archive files")
                }
                _ => format!("It lacks receipts 1 to {before}"),
            }),
            (self.more).then(|| format!("More receipts followed receipt {last}")),
            (!self.pending.is_empty()).then(|| lacking(&self.pending)),
            (self.end == End::Unsigned && !self.more)
                .then(|| format!("No signature says that the chain ended at receipt {last}")),
        ];
        gaps.into_iter().flatten().collect()
    }
}

/// The warning for an export that may lack the newest receipts of these benches.
pub fn lacking(pending: &[Name]) -> String {
    let benches = Vec::from_iter(pending.iter().map(Name::as_str)).join(", ");
    format!("{benches} could not be asked, so the newest receipts from there may be missing")
}

/// Checks the pages of one export, in order.
///
/// An error names the first bad receipt in its message and in `details.seq` and
/// `details.receipt_id`. After an error, every later call gives the same one.
pub struct Verifier {
    ca_pem: String,
    /// The witnesses that no page has matched yet.
    unmet: Vec<Witness>,
    witnesses: usize,
    bench_heads: BenchHeads,
    proofs: Proofs,
    warnings: Warnings,
    revocations: Revocations,
    so_far: Result<Option<Verified>, MhsError>,
}

impl Verifier {
    pub fn new(ca_pem: &str) -> Result<Self, MhsError> {
        certificate::check_authority(ca_pem)?;
        Ok(Self {
            ca_pem: ca_pem.to_owned(),
            unmet: Vec::new(),
            witnesses: 0,
            bench_heads: BenchHeads::new(),
            proofs: Proofs::default(),
            warnings: Warnings::default(),
            revocations: Revocations::default(),
            so_far: Ok(None),
        })
    }

    /// Counts the stamps of the authorities under these roots, and demands that there is one.
    pub fn trust_authorities(&mut self, roots_pem: &str) -> Result<(), MhsError> {
        self.proofs.roots.add_pem(roots_pem).map_err(|error| {
            MhsError::new(Code::InvalidParams, error.to_string())
                .remedy("Name the root certificate of the time-stamping authority.")
        })
    }

    /// Takes issuing keys of an earlier date as revoked, even if no page or witness says so.
    pub fn revoke_before(&mut self, date: Timestamp) {
        self.revocations.revoke_before(date);
    }

    /// Also demands that the pages still to come contain `witness`.
    pub fn witness(&mut self, witness: Witness) {
        if let Some(proof) = witness.proof() {
            self.proofs.add(proof);
        }
        if let Some((issuance, through)) = witness.signed() {
            self.revocations.vouch(issuance, through);
        }
        self.unmet.push(witness);
        self.witnesses += 1;
    }

    pub fn page(&mut self, page: &Bundle) -> Result<(), MhsError> {
        let before = std::mem::replace(&mut self.so_far, Ok(None));
        self.so_far = before.and_then(|before| self.advance(before, page).map(Some));
        self.so_far.as_ref().map(drop).map_err(MhsError::clone)
    }

    pub fn finish(self) -> Result<Verified, MhsError> {
        let Some(mut verified) = self.so_far? else {
            return Err(malformed("it holds no page of evidence"));
        };
        // One page may be any stretch. Several are an export, which is the whole chain.
        if verified.pages > 1 && verified.more {
            let message = format!(
                "the export is cut off after receipt {}: its last page says that another follows",
                verified.head.seq
            );
            return Err(truncated(message, verified.head.seq + 1));
        }
        if verified.pages > 1 && verified.start.seq > 0 && !verified.archived {
            let message = format!("the export lacks receipts 1 to {}", verified.start.seq);
            return Err(truncated(message, 1));
        }
        let revoked_before = self.revocations.revoked_before();
        if let Some(witness) = self.unmet.first() {
            let mut error = witness.why_unmet(&verified);
            let mut restores = self.warnings.restores.iter();
            if let Some(restore) = restores.find(|it| witness.is_cut_off_by(it, verified.chain)) {
                error.message += &format!("; {}", restore.describe());
                return Err(error.detail("cut_after", restore.after).remedy(
                    "The witness saw receipts that the restore dropped. Keep it as proof of that, \
                     ask the facility why, and get a new checkpoint.",
                ));
            }
            return Err(match witness.signed() {
                Some((issuance, _)) if issuance.generation < revoked_before => error.remedy(
                    "The witness is signed under a key that has been revoked. \
                     Believe it only if you have had it since before that key could be stolen.",
                ),
                _ => error,
            });
        }
        self.revocations.check()?;
        if verified.issuance.generation < revoked_before {
            // The receipts are vouched for, but that key's thief could declare any page the last.
            (verified.signed_by, verified.end) = (None, End::Unsigned);
        }
        verified.issuance.revoked_before = revoked_before;
        verified.warnings = self.warnings.finish(self.proofs.misdated());
        (verified.proven, verified.stamps) = self.proofs.finish(revoked_before)?;
        verified.gaps = verified.find_gaps();
        verified.partial = !verified.gaps.is_empty();
        verified.witnesses = self.witnesses;
        Ok(verified)
    }

    fn advance(&mut self, before: Option<Verified>, page: &Bundle) -> Result<Verified, MhsError> {
        let genesis = check_genesis(page)?;
        let start = start_of(page)?;
        let mut verified = match before {
            Some(before) => check_continuity(before, page, start)?,
            None => begin(page, start),
        };
        self.unmet.retain(|witness| !witness.is_at(start));
        let from_genesis = verified.start.seq == 0;
        let mut seals = PageSeals::new(page, &self.bench_heads, from_genesis)?;
        let mut seen = HashSet::new();
        for raw in &page.receipts {
            let entry = Entry::follow(raw.get(), &mut verified.head)?;
            if !seen.insert(entry.receipt.receipt_id) {
                return Err(entry.place().broken("it appears twice"));
            }
            let bench_digest = match check_origin(&entry, genesis, verified.chain)? {
                Some((bench, chain)) => {
                    *verified.sealed.entry(bench.clone()).or_default() += 1;
                    Some(seals.append(&entry, bench, chain)?)
                }
                None => {
                    verified.unsealed += 1;
                    self.warnings.receipt(&entry);
                    verified.archived |= marks_archive(&entry.receipt, verified.start);
                    None
                }
            };
            self.proofs.receipt(&entry);
            witness::remove_matched(&mut self.unmet, &entry, bench_digest)?;
        }
        check_totals(page, verified.head)?;
        for bench in seals.finish(&self.ca_pem, &mut self.bench_heads)? {
            self.revocations.rely_on(&bench, verified.head.seq);
        }
        let (signer, end) = signer::check(page, &self.ca_pem)?;
        if let Some(signer) = &signer {
            self.revocations.rely_on(signer, verified.head.seq);
            self.revocations.vouch(signer.issuance, verified.head.seq);
        }
        verified.issuance = signer.as_ref().map(|it| it.issuance).unwrap_or_default();
        (verified.signed_by, verified.end) = (signer.map(|it| it.name), end);
        self.proofs.page(page, &self.ca_pem);
        verified.pages += 1;
        verified.receipts += page.receipts.len() as u64;
        verified.more = page.fabric.more;
        verified.pending = page.fabric.pending.clone();
        Ok(verified)
    }
}

/// Where a receipt stands, for naming it in an error.
#[derive(Clone, Copy)]
struct Place {
    seq: u64,
    receipt_id: Option<ReceiptId>,
}

impl Place {
    fn fault(self, code: Code, what: impl AsRef<str>) -> MhsError {
        let (seq, what) = (self.seq, what.as_ref());
        match self.receipt_id {
            Some(id) => MhsError::new(code, format!("receipt {seq} ({id}): {what}"))
                .detail("receipt_id", id),
            None => MhsError::new(code, format!("receipt {seq}: {what}")),
        }
        .detail("seq", seq)
    }

    fn broken(self, what: impl AsRef<str>) -> MhsError {
        self.fault(Code::ChainBroken, what)
    }
}

/// A receipt whose link holds.
struct Entry {
    receipt: Receipt,
    link: Link,
    /// The canonical text that chains hash.
    body: String,
}

impl Entry {
    /// Reads the receipt that follows `head`, and moves `head` past it.
    fn follow(text: &str, head: &mut Head) -> Result<Self, MhsError> {
        let mut place = Place {
            seq: head.seq + 1,
            receipt_id: None,
        };
        let document = json::parse(text.as_bytes())
            .map_err(|error| place.fault(Code::EvidenceSchemaInvalid, error.to_string()))?;
        place.receipt_id = ReceiptId::deserialize(&document["receipt_id"]).ok();
        let receipt = read_receipt(&document);
        let (stated, body) = (Link::deserialize(&document["evidence"]).ok())
            .zip(json::canonical_without(text, "evidence"))
            .ok_or_else(|| place.broken("it has no `evidence` link"))?;
        let link = head.append(&body);
        if stated.seq != link.seq {
            return Err(place.broken(format!(
                "it is numbered {}, so receipts were dropped, added or reordered here",
                stated.seq
            )));
        }
        if stated.prev_digest != link.prev_digest {
            return Err(place.broken("it does not link to what stands before it"));
        }
        if stated.digest != link.digest {
            return Err(place.broken("its content does not match its digest, so it was altered"));
        }
        let receipt = receipt.map_err(|why| place.fault(Code::EvidenceSchemaInvalid, why))?;
        Ok(Self {
            receipt,
            link,
            body,
        })
    }

    fn place(&self) -> Place {
        Place {
            seq: self.link.seq,
            receipt_id: Some(self.receipt.receipt_id),
        }
    }
}

/// Reads the receipt that follows `head`, and moves `head` past it. It checks no signature.
pub fn follow_receipt(text: &str, head: &mut Head) -> Result<Receipt, MhsError> {
    Entry::follow(text, head).map(|entry| entry.receipt)
}

/// A receipt of the kind that a chain may hold (EVID-004, CORE-091).
fn read_receipt(document: &Value) -> Result<Receipt, String> {
    let receipt = published::validate("receipt", document)
        .and_then(|()| Receipt::deserialize(document).map_err(|error| error.to_string()))
        .map_err(|why| format!("it is not a well-formed receipt: {why}"))?;
    if receipt.status.is_in_progress() {
        return Err(format!("a `{}` receipt is not evidence", receipt.status));
    }
    Ok(receipt)
}

fn malformed(what: impl AsRef<str>) -> MhsError {
    let message = format!("this is not exported evidence: {}", what.as_ref());
    MhsError::new(Code::EvidenceSchemaInvalid, message)
}

fn truncated(message: String, first_missing_seq: u64) -> MhsError {
    MhsError::new(Code::EvidenceTruncated, message).detail("seq", first_missing_seq)
}

fn broken(message: impl Into<String>, seq: u64) -> MhsError {
    MhsError::new(Code::ChainBroken, message).detail("seq", seq)
}

fn check_version(version: &str) -> Result<(), MhsError> {
    if version.split('.').next() == BUNDLE_VERSION.split('.').next() {
        return Ok(());
    }
    let message = format!(
        "the evidence has bundle_version {:?}; this program reads {BUNDLE_VERSION}",
        json::abridge(version, 40)
    );
    Err(MhsError::new(Code::VersionUnsupported, message).remedy("Use a newer labfabric."))
}

fn check_genesis(page: &Bundle) -> Result<&Genesis, MhsError> {
    check_version(&page.bundle_version)?;
    let (record, info) = (&page.genesis, &page.endpoint_info);
    let genesis = &record.genesis_document;
    let digest = genesis.digest();
    if record.digest != digest || info.genesis_digest != digest {
        return Err(broken("the genesis document does not match its digest", 0));
    }
    if record.kind != "genesis" || record.seq != 0 || info.endpoint_id != genesis.endpoint_id {
        return Err(broken("the page contradicts its genesis document", 0));
    }
    Ok(genesis)
}

/// The head that a page says it follows.
fn start_of(page: &Bundle) -> Result<Head, MhsError> {
    #[derive(Deserialize)]
    struct Linked {
        evidence: Link,
    }
    let seq = match page.truncation.as_ref().map(|cut| cut.first_retained_seq) {
        None | Some(1) => return Ok(page.genesis.genesis_document.head()),
        Some(first @ 2..=json::MAX_SAFE_INTEGER) => first - 1,
        Some(first) => return Err(malformed(format!("no receipt is numbered {first}"))),
    };
    // A first receipt without a link is reported when its turn comes.
    let digest = (page.receipts.first())
        .and_then(|first| serde_json::from_str::<Linked>(first.get()).ok())
        .map_or(page.head_digest, |first| first.evidence.prev_digest);
    Ok(Head { seq, digest })
}

fn begin(page: &Bundle, start: Head) -> Verified {
    let genesis = &page.genesis.genesis_document;
    Verified {
        endpoint_id: genesis.endpoint_id.clone(),
        bench: genesis.bench.clone(),
        chain: page.genesis.digest,
        pages: 0,
        receipts: 0,
        start,
        head: start,
        sealed: BTreeMap::new(),
        unsealed: 0,
        signed_by: None,
        issuance: Issuance::default(),
        end: End::Unsigned,
        partial: false,
        gaps: Vec::new(),
        archived: genesis.bench.is_some()
            && (page.truncation.as_ref()).is_some_and(|cut| cut.reason == RETENTION),
        more: false,
        pending: Vec::new(),
        witnesses: 0,
        proven: Vec::new(),
        stamps: Stamps::default(),
        warnings: Vec::new(),
    }
}

/// Whether one of the cluster's receipts accounts for all that comes before `start`.
fn marks_archive(receipt: &Receipt, start: Head) -> bool {
    start.seq > 0
        && receipt.capability_id == ARCHIVED
        && Marker::deserialize(&receipt.vendor.fabric.input)
            .is_ok_and(|marker| marker.through.seq > start.seq || marker.through == start)
}

fn check_continuity(before: Verified, page: &Bundle, start: Head) -> Result<Verified, MhsError> {
    let (number, next) = (before.pages + 1, before.head.seq + 1);
    if page.genesis.digest != before.chain {
        return Err(broken(format!("page {number} is of another chain"), next));
    }
    if start.seq != before.head.seq {
        let message = format!(
            "page {number} starts at receipt {}, not {next}: a page was dropped, repeated or moved",
            start.seq + 1
        );
        return Err(broken(message, next));
    }
    Ok(before)
}

/// The bench and chain that must seal a receipt, or None for one of the cluster's own.
fn check_origin<'a>(
    entry: &'a Entry,
    genesis: &Genesis,
    genesis_digest: Digest,
) -> Result<Option<(&'a Name, Digest)>, MhsError> {
    let (receipt, place) = (&entry.receipt, entry.place());
    let (device, endpoint) = (&receipt.device_id, &genesis.endpoint_id);
    if receipt.endpoint_id != *endpoint {
        return Err(place.broken(format!("it belongs to {}", receipt.endpoint_id)));
    }
    let origin = &receipt.vendor.fabric;
    let (bench, chain) = match (&origin.bench, origin.chain) {
        (Some(bench), Some(chain)) => (bench, chain),
        (None, None) if genesis.bench.is_none() && *device == endpoint.control_device() => {
            return Ok(None);
        }
        _ => {
            let what = format!("it is a receipt of {device}, but stands under no bench's seal");
            return Err(place.broken(what));
        }
    };
    // A bench sums up a stop of all its devices under its own name.
    let own = [endpoint.as_str(), "/", bench.as_str(), "/"].concat();
    if ![device.as_str(), "/"].concat().starts_with(&own) {
        return Err(place.broken(format!("{bench} wrote it, but does not own {device}")));
    }
    if (genesis.bench.as_ref()).is_some_and(|keeper| keeper != bench || chain != genesis_digest) {
        return Err(place.broken("it belongs to another bench's chain"));
    }
    Ok(Some((bench, chain)))
}

fn check_totals(page: &Bundle, head: Head) -> Result<(), MhsError> {
    if page.head_digest != head.digest {
        let message = format!(
            "the page's head_digest is not that of receipt {}, so what followed was dropped",
            head.seq
        );
        return Err(broken(message, head.seq + 1));
    }
    if page.count != page.receipts.len() {
        let (stated, held) = (page.count, page.receipts.len());
        let message = format!("a page says that it holds {stated} receipts, but holds {held}");
        return Err(broken(message, head.seq));
    }
    Ok(())
}
