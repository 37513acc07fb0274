//! Each bench's own chain, recomputed through a page and held against its seal.

use std::collections::BTreeMap;

use fabric_schemas::{Code, Digest, MhsError, Name};

use super::{BENCH_ROLE, Certified, Entry, Place, certified_key, malformed};
use crate::{Bundle, Genesis, Seal};

/// How many bench chains one export may hold.
const MAX_CHAINS: usize = 100_000;

/// Where each bench chain stood at the end of the last page.
pub(super) type BenchHeads = BTreeMap<Digest, (Name, Digest)>;

/// One chain's receipts within a page.
struct ChainSegment<'a> {
    seal: &'a Seal,
    /// Whether the seal starts where the chain stood.
    continues: bool,
    head: Digest,
    first: Option<Place>,
    last_seq: u64,
}

pub(super) struct PageSeals<'a> {
    genesis: &'a Genesis,
    stretches: BTreeMap<Digest, ChainSegment<'a>>,
}

impl<'a> PageSeals<'a> {
    pub fn new(page: &'a Bundle, heads: &BenchHeads, from_genesis: bool) -> Result<Self, MhsError> {
        let mut stretches = BTreeMap::new();
        for seal in &page.fabric.seals {
            let continues = match heads.get(&seal.chain) {
                Some((bench, head)) => *bench == seal.bench && *head == seal.start_digest,
                None => !from_genesis || seal.start_digest == seal.chain,
            };
            let stretch = ChainSegment {
                seal,
                continues,
                head: seal.start_digest,
                first: None,
                last_seq: 0,
            };
            if stretches.insert(seal.chain, stretch).is_some() {
                let what = format!("a page has two seals for one chain of {}", seal.bench);
                return Err(malformed(what));
            }
        }
        let genesis = &page.genesis.genesis_document;
        Ok(Self { genesis, stretches })
    }

    /// Adds a receipt to its bench's chain, and returns its digest there.
    pub fn append(
        &mut self,
        entry: &Entry,
        bench: &Name,
        chain: Digest,
    ) -> Result<Digest, MhsError> {
        let place = entry.place();
        let stretch = (self.stretches.get_mut(&chain))
            .filter(|stretch| stretch.seal.bench == *bench)
            .ok_or_else(|| place.broken(format!("its page has no seal of {bench} for it")))?;
        stretch.first.get_or_insert(place);
        stretch.last_seq = place.seq;
        stretch.head = stretch.head.chained(&entry.body);
        Ok(stretch.head)
    }

    /// Checks every seal, the one with the earliest receipt first, and gives their signers.
    pub fn finish(self, ca_pem: &str, heads: &mut BenchHeads) -> Result<Vec<Certified>, MhsError> {
        let mut stretches: Vec<_> = self.stretches.into_values().collect();
        stretches.sort_by_key(|stretch| stretch.first.map_or(u64::MAX, |place| place.seq));
        let mut signers = Vec::new();
        for stretch in stretches {
            signers.push(stretch.check(self.genesis, ca_pem)?);
            let seal = stretch.seal;
            heads.insert(seal.chain, (seal.bench.clone(), seal.head_digest));
        }
        if heads.len() > MAX_CHAINS {
            return Err(malformed(format!("it has over {MAX_CHAINS} bench chains")));
        }
        Ok(signers)
    }
}

impl ChainSegment<'_> {
    fn check(&self, genesis: &Genesis, ca_pem: &str) -> Result<Certified, MhsError> {
        let (seal, bench) = (self.seal, &self.seal.bench);
        let invalid = |why: &str| self.fault(Code::SignatureInvalid, why);
        let signer =
            certified_key(&seal.certificate, ca_pem).map_err(|error| invalid(&error.message))?;
        let (name, role) = (&signer.name, &signer.role);
        if name != bench || role != BENCH_ROLE {
            let why = format!("the certificate is that of {role} {name}, not of bench {bench}");
            return Err(invalid(&why));
        }
        if (genesis.key_id.as_ref()).is_some_and(|key_id| *key_id != seal.signature.key_id) {
            return Err(invalid("its key is not the one that the genesis names"));
        }
        if !self.continues {
            let why = "it does not start where the bench's chain stood, so receipts were dropped";
            return Err(self.fault(Code::ChainBroken, why));
        }
        if self.head != seal.head_digest {
            let why = "receipts under it were altered, dropped, added or reordered";
            return Err(self.fault(Code::ChainBroken, why));
        }
        if !seal.signature.verifies(&signer.key, &seal.head_digest) {
            return Err(invalid("the bench did not sign these receipts"));
        }
        Ok(signer)
    }

    /// A seal fails as a whole, so the first receipt under it is the first that is in doubt.
    fn fault(&self, code: Code, why: &str) -> MhsError {
        let bench = &self.seal.bench;
        match self.first {
            Some(first) => {
                let last = self.last_seq;
                let what = format!("the seal of {bench} from here to receipt {last} fails: {why}");
                first.fault(code, what)
            }
            None => MhsError::new(code, format!("the seal of {bench} fails: {why}")),
        }
        .detail("bench", bench)
    }
}
