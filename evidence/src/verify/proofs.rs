//! Who, besides the member that exported it, says that the history existed, and since when.
//!
//! Whatever does not hold is left out of the result and fails nothing. Somebody who rewrites an
//! export can as well remove it, and a merged backup brings in stamps of another history.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fabric_schemas::chain::Head;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, MhsError, Name, Timestamp};
use fabric_timestamp::Roots;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Entry;
use crate::{Bundle, TIME_STAMPED, TimeStamped};

/// How far behind its own receipt a stamp's head may be. That is the receipts of a few seconds.
const MAX_UNSTAMPED: usize = 1 << 18;
const MAX_PROOFS: usize = 100_000;

/// The receipts up to `seq` were as they are now at the time `at`, by the word of `by`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Proof {
    pub kind: ProofKind,
    pub by: String,
    pub seq: u64,
    pub at: Timestamp,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum ProofKind {
    /// A time stamp, from an authority under a root that the verifier was given.
    Authority,
    /// A checkpoint that the verifier was given.
    Witness,
    /// A checkpoint in the export, signed with the key that seals that bench's receipts.
    Bench,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stamps {
    pub found: u64,
    /// Without an authority's root, none is.
    pub verified: u64,
    /// The most that a receipt's time lies before that of the first verified stamp over it. A
    /// history that was rewritten and stamped again shows here.
    pub longest_wait_ms: Option<u64>,
    /// Why the latest stamp that was checked in vain does not count.
    pub fault: Option<String>,
}

#[derive(Default)]
pub(super) struct Proofs {
    pub roots: Roots,
    /// Each prover's that reaches furthest.
    furthest: BTreeMap<(ProofKind, String), Proof>,
    stamps: Stamps,
    /// The receipts that no verified stamp covers, each with its time. Empty without `roots`.
    unstamped: VecDeque<(Head, Timestamp)>,
    /// Each bench, with the id of a key that has sealed its receipts.
    sealers: BTreeSet<(Name, String)>,
    /// Each bench's latest checkpoint under the issuing key of each date, which may yet turn out revoked.
    of_benches: BTreeMap<(Timestamp, Name), Proof>,
}

impl Proofs {
    pub fn add(&mut self, proof: Proof) {
        let prover = (proof.kind, proof.by.clone());
        let is_news = match self.furthest.get(&prover) {
            Some(known) => known.seq < proof.seq,
            None => self.furthest.len() < MAX_PROOFS,
        };
        if is_news {
            self.furthest.insert(prover, proof);
        }
    }

    pub fn receipt(&mut self, entry: &Entry) {
        let receipt = &entry.receipt;
        let is_stamp = receipt.capability_id == TIME_STAMPED;
        self.stamps.found += u64::from(is_stamp);
        if self.roots.is_empty() {
            return;
        }
        if is_stamp && let Err(fault) = self.count_stamp(entry) {
            self.stamps.fault = Some(format!("receipt {}: {fault}", entry.link.seq));
        }
        let mut time = receipt.ended_at.unwrap_or(receipt.accepted_at);
        if self.unstamped.len() >= MAX_UNSTAMPED
            && let Some((_, dropped)) = self.unstamped.pop_front()
        {
            // The next stamp covers the dropped receipt too, so its wait still counts.
            let next = self.unstamped.front_mut().map_or(&mut time, |it| &mut it.1);
            *next = dropped.min(*next);
        }
        let (seq, digest) = (entry.link.seq, entry.link.digest);
        self.unstamped.push_back((Head { seq, digest }, time));
    }

    fn count_stamp(&mut self, entry: &Entry) -> Result<(), String> {
        let input = TimeStamped::deserialize(&entry.receipt.vendor.fabric.input);
        let input = input.map_err(|_| "it holds no stamp")?;
        let place = (self.unstamped).binary_search_by_key(&input.head.seq, |(head, _)| head.seq);
        let place = (place.ok())
            .filter(|place| self.unstamped[*place].0 == input.head)
            .ok_or("what it stamps is not among these receipts")?;
        let token = input.token().ok_or("its token is not base64")?;
        let stamp = self.roots.verify(&token, &input.head.digest);
        let stamp = stamp.map_err(|error| error.to_string())?;

        let oldest = self.unstamped.drain(..=place).map(|(_, time)| time).min();
        let wait_ms = oldest.map(|oldest| millis(stamp.at.since(oldest)));
        self.stamps.longest_wait_ms = self.stamps.longest_wait_ms.max(wait_ms);
        self.stamps.verified += 1;
        self.add(Proof {
            kind: ProofKind::Authority,
            by: stamp.authority,
            seq: input.head.seq,
            at: stamp.at,
        });
        Ok(())
    }

    /// For a page whose links and seals hold.
    pub fn page(&mut self, page: &Bundle, ca_pem: &str) {
        let seals = page.fabric.seals.iter();
        (self.sealers).extend(seals.map(|it| (it.bench.clone(), it.signature.key_id.clone())));
        for checkpoint in &page.fabric.checkpoints {
            let key_id = checkpoint.signature.signature.key_id.clone();
            // A certificate alone will not do: whoever can issue one could name any key in it.
            if page.passes(&checkpoint.statement)
                && let Ok(bench) = checkpoint.signer(ca_pem)
                && self.sealers.contains(&(bench.name.clone(), key_id))
            {
                let proof = checkpoint.statement.proof(ProofKind::Bench, &bench.name);
                let signer = (bench.issuance.generation, bench.name);
                self.of_benches.insert(signer, proof);
            }
        }
    }

    /// It fails if roots were given and proved nothing, so that no script takes that for success.
    pub fn finish(mut self, revoked_before: Timestamp) -> Result<(Vec<Proof>, Stamps), MhsError> {
        if !self.roots.is_empty() && self.stamps.verified == 0 {
            let why = self.stamps.fault.as_deref().unwrap_or("it holds none");
            let message = format!("no time stamp proves any of it: {why}");
            let remedy = "Name the authority's root, and export the facility's own chain.";
            return Err(MhsError::new(Code::SignatureInvalid, message).remedy(remedy));
        }
        // A revoked key's thief can seal true receipts again, and give a checkpoint of them any date.
        for ((generation, _), proof) in std::mem::take(&mut self.of_benches) {
            if generation >= revoked_before {
                self.add(proof);
            }
        }
        Ok((self.furthest.into_values().collect(), self.stamps))
    }
}
