//! Who, besides the member that exported it, says that the history existed, and since when.
//!
//! Whatever does not hold is left out of the result and fails nothing. Somebody who rewrites an
//! export can as well remove it, and a merged backup brings in stamps of another history.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fabric_schemas::chain::Head;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, MhsError, Name, Timestamp};
use fabric_timestamp::Roots;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Entry, Warning, WarningKind};
use crate::{Bundle, TIME_STAMPED, TimeStamped};

/// How far behind its own receipt a stamp's head may be. That is the receipts of a few seconds.
const MAX_UNSTAMPED: usize = 1 << 18;
const MAX_PROOFS: usize = 100_000;
/// How far two sound clocks may be apart.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);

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
    /// The first verified stamp. A history that was rewritten and stamped again shows in its
    /// date, or in the longest wait.
    pub first: Option<Proof>,
    /// Of the receipts after those, the most that one's time lies before that of its stamp.
    pub longest_wait_ms: Option<u64>,
    /// The receipt that waited so long.
    pub longest_wait_seq: Option<u64>,
    /// Why the latest stamp that was checked in vain does not count.
    pub fault: Option<String>,
}

#[derive(Default)]
pub(super) struct Proofs {
    pub roots: Roots,
    /// Each prover's that reaches furthest.
    furthest: BTreeMap<(ProofKind, String), Proof>,
    stamps: Stamps,
    /// The date of the latest verified stamp.
    stamped_at: Timestamp,
    /// How many verified stamps have a date that cannot be, and the latest of them.
    misdated: Option<(u64, Warning)>,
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

        let proof = Proof {
            kind: ProofKind::Authority,
            by: stamp.authority,
            seq: input.head.seq,
            at: stamp.at,
        };
        self.cover(place, proof);
        Ok(())
    }

    /// Takes in a verified stamp of the receipt at this place in `unstamped`.
    fn cover(&mut self, place: usize, proof: Proof) {
        self.check_date(&proof, self.unstamped[place].1);
        let covered = self.unstamped.drain(..=place);
        let oldest = covered.min_by_key(|(_, time)| *time);
        let stamps = &mut self.stamps;
        if stamps.first.is_none() {
            stamps.first = Some(proof.clone());
        } else if let Some((head, time)) = oldest {
            let wait_ms = Some(millis(proof.at.since(time)));
            if wait_ms > stamps.longest_wait_ms {
                (stamps.longest_wait_ms, stamps.longest_wait_seq) = (wait_ms, Some(head.seq));
            }
        }
        stamps.verified += 1;
        self.add(proof);
    }

    /// A misdated stamp still counts, because the wrong clock may be the facility's.
    fn check_date(&mut self, stamp: &Proof, written_at: Timestamp) {
        let Proof { seq, at, .. } = *stamp;
        let previous = std::mem::replace(&mut self.stamped_at, at);
        let earlier = [
            ("that receipt", written_at),
            ("the previous stamp", previous),
        ];
        let is_after = |(_, time): &(&str, Timestamp)| time.since(at) > CLOCK_TOLERANCE;
        let Some((what, time)) = earlier.into_iter().find(is_after) else {
            return;
        };
        let warning = Warning {
            kind: WarningKind::MisdatedStamp,
            seq,
            message: format!(
                "the stamp of receipt {seq} is dated {at}, before {what} ({time}), so the authority's clock or the facility's was wrong"
            ),
        };
        let before = self.misdated.as_ref().map_or(0, |(count, _)| *count);
        self.misdated = Some((before + 1, warning));
    }

    /// One warning for all, since a wrong clock misdates thousands.
    pub fn misdated(&self) -> Option<Warning> {
        let (count, mut latest) = self.misdated.clone()?;
        if count > 1 {
            latest.message += &format!("; it is the latest of {count} such stamps");
        }
        Some(latest)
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

#[cfg(test)]
mod tests {
    use fabric_schemas::Digest;

    use super::*;

    /// Each pair is the second of a receipt, and that of its stamp.
    fn stamped(times: &[(u64, u64)]) -> Proofs {
        let mut proofs = Proofs::default();
        for (seq, (written, stamped)) in (1..).zip(times) {
            let (digest, at) = (Digest::of_bytes(b""), Timestamp::from_ms(stamped * 1000));
            let written = Timestamp::from_ms(written * 1000);
            proofs.unstamped.push_back((Head { seq, digest }, written));
            let (kind, by) = (ProofKind::Authority, "tsa".to_owned());
            proofs.cover(0, Proof { kind, by, seq, at });
        }
        proofs
    }

    #[test]
    fn the_longest_wait_names_its_receipt_and_leaves_out_the_first_stamp() {
        let stamps = stamped(&[(0, 900), (901, 908), (910, 912)]).stamps;
        assert_eq!(stamps.longest_wait_ms, Some(7000));
        assert_eq!(stamps.longest_wait_seq, Some(2));
        assert_eq!(stamps.first.unwrap().at, Timestamp::from_ms(900_000));
    }

    #[test]
    fn a_stamp_from_before_its_receipt_or_the_previous_stamp_is_pointed_out() {
        assert_eq!(stamped(&[(500, 499), (501, 498)]).misdated(), None);
        for (times, cause) in [
            ([(100, 101), (500, 400)], "before that receipt"),
            ([(100, 900), (200, 201)], "before the previous stamp"),
        ] {
            let warning = stamped(&times).misdated().unwrap();
            assert_eq!(warning.seq, 2);
            assert!(warning.message.contains(cause), "{warning:?}");
        }
    }
}
