//! A bench's disk. A crash loses the writes that were waiting, and tears the group that was being
//! synced at any point. Damage takes all that was written since the last checkpoint, as a flipped bit
//! at the start of a write-ahead log does.

use std::collections::{BTreeMap, VecDeque};

use fabric_evidence::Genesis;
use fabric_node_core::{Continuity, Entry, Filing, Intent, JournalReply, Query, Recorded};
use fabric_node_core::{Recovered, RequestId, Write};
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, CommandId, DeviceId, MhsError, OperationId, RawJson, Timestamp, json};
use fastrand::Rng;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// In receipts.
const CHECKPOINT_EVERY: usize = 64;

pub type Replies = Vec<(RequestId, JournalReply)>;
type CommandKey = (DeviceId, CommandId);

/// A value as a restart finds it: without whatever its stored form leaves out.
pub fn read_back<T: Serialize + DeserializeOwned>(value: &T) -> T {
    let stored = serde_json::to_vec(value).expect("it can be stored");
    serde_json::from_slice(&stored).expect("what was stored reads back")
}

pub fn recorded(raw: RawJson) -> Recorded {
    let receipt = serde_json::from_str(raw.get()).expect("a receipt reads back");
    Recorded { receipt, raw }
}

/// A receipt's canonical body, and what it is found by.
struct Filed {
    body: String,
    command: CommandKey,
    operation: Option<OperationId>,
    filing: Filing,
}

impl Filed {
    fn of(receipt: &Receipt, filing: Filing) -> Self {
        Self {
            body: json::canonical(receipt),
            command: (receipt.device_id.clone(), receipt.command_id),
            operation: receipt.operation_id.clone(),
            filing,
        }
    }
}

pub struct Disk {
    pub genesis: Genesis,
    /// The bench's running time at the latest sync.
    pub running_ms: u64,
    recovered: Recovered,
    chain: Vec<(Link, Filed)>,
    /// Places in `chain`.
    outcomes: BTreeMap<CommandKey, usize>,
    operations: BTreeMap<OperationId, usize>,
    /// The outcomes that earlier chains gave.
    inherited: BTreeMap<CommandKey, Recorded>,
    unsynced: VecDeque<Write>,
    /// How many of `unsynced` have been handed to the hardware.
    syncing: usize,
    /// What damage leaves, with the length of the chain then. While the disk is damaged, the
    /// receipts up to there are those that the record has in the same places.
    checkpoint: (Recovered, usize),
    /// The next start finds damage.
    pub has_flipped_bit: bool,
    /// An id from before this may be of a command that damage has taken.
    damaged_at: Timestamp,
}

impl Disk {
    pub fn new(genesis: Genesis, continuity: Continuity) -> Self {
        let recovered = Recovered {
            continuity,
            ..Recovered::default()
        };
        Self {
            genesis,
            running_ms: 0,
            checkpoint: (recovered.clone(), 0),
            recovered,
            chain: Vec::new(),
            outcomes: BTreeMap::new(),
            operations: BTreeMap::new(),
            inherited: BTreeMap::new(),
            unsynced: VecDeque::new(),
            syncing: 0,
            has_flipped_bit: false,
            damaged_at: Timestamp::default(),
        }
    }

    pub fn continuity(&self) -> Continuity {
        self.recovered.continuity
    }

    pub fn is_damaged(&self) -> bool {
        self.recovered.is_damaged
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty()
    }

    pub fn intents(&self) -> Vec<Intent> {
        self.recovered.intents.clone()
    }

    pub fn write(&mut self, write: Write) {
        self.unsynced.push_back(write);
    }

    /// False if there is nothing to sync.
    pub fn begin_sync(&mut self) -> bool {
        self.syncing = self.unsynced.len();
        self.syncing > 0
    }

    pub fn finish_sync(&mut self, running_ms: u64) -> Replies {
        self.running_ms = running_ms;
        let group: Vec<_> = self.unsynced.drain(..self.syncing).collect();
        self.syncing = 0;
        let stored = group.iter().map(|write| (write.request, self.store(write)));
        let replies =
            stored.filter_map(|(id, receipt)| Some((id?, JournalReply::Written(receipt))));
        let replies = replies.collect();
        if !self.is_damaged() && self.chain.len() >= self.checkpoint.1 + CHECKPOINT_EVERY {
            self.take_checkpoint();
        }
        replies
    }

    /// Receipts and ledgers keep their places, to be tried again.
    pub fn fail_sync(&mut self) -> Replies {
        self.syncing = 0;
        let mut replies = Vec::new();
        self.unsynced.retain_mut(|write| {
            replies.extend(write.request.map(|id| (id, JournalReply::WriteFailed)));
            let is_receipt = matches!(write.entry, Entry::Receipt { .. });
            if !is_receipt {
                write.request = None;
                write.entry = Entry::Checkpoint;
            }
            is_receipt || write.ledger.is_some()
        });
        replies
    }

    /// What a start finds, however the last process ended.
    pub fn reopen(&mut self, rng: &mut Rng, now: Timestamp) -> Recovered {
        self.syncing = rng.usize(..=self.syncing);
        self.finish_sync(self.running_ms);
        self.unsynced.clear();
        if std::mem::take(&mut self.has_flipped_bit) {
            self.recovered = self.checkpoint.0.clone();
            (self.recovered.is_damaged, self.damaged_at) = (true, now);
            self.cut_off(self.checkpoint.1);
        }
        Recovered {
            ledgers: read_back(&self.recovered.ledgers),
            intents: read_back(&self.recovered.intents),
            ..self.recovered.clone()
        }
    }

    /// Makes a new journal whole, with the command ids of earlier chains.
    pub fn inherit(&mut self, receipts: Vec<Recorded>) {
        let keyed = |it: Recorded| ((it.receipt.device_id.clone(), it.receipt.command_id), it);
        self.inherited = receipts.into_iter().map(keyed).collect();
        self.recovered.continuity = Continuity::Whole;
        self.take_checkpoint();
    }

    /// Takes back what damage took and the record has. Later receipts move behind that.
    pub fn restore(&mut self, record: &[RawJson]) {
        let later = self.cut_off(self.checkpoint.1);
        for raw in record.iter().skip(self.chain.len()) {
            let receipt = Receipt {
                evidence: None,
                ..recorded(raw.clone()).receipt
            };
            let filing = match receipt.status {
                Status::Rejected => Filing::Withdrawn,
                _ => Filing::Outcome,
            };
            let (device, revision) = (&receipt.device_id, receipt.state_revision_after);
            (self.recovered).apply_receipt(device, receipt.command_id, filing, revision);
            self.file(Filed::of(&receipt, filing));
        }
        self.checkpoint.1 = self.chain.len();
        later.into_iter().for_each(|filed| self.file(filed));
    }

    pub fn mend(&mut self) {
        self.recovered.is_damaged = false;
        self.take_checkpoint();
    }

    fn take_checkpoint(&mut self) {
        self.checkpoint = (self.recovered.clone(), self.chain.len());
    }

    /// Takes away the receipts after the first `kept`.
    fn cut_off(&mut self, kept: usize) -> Vec<Filed> {
        let mut all = std::mem::take(&mut self.chain)
            .into_iter()
            .map(|(_, filed)| filed);
        self.outcomes.clear();
        self.operations.clear();
        all.by_ref().take(kept).for_each(|filed| self.file(filed));
        all.collect()
    }

    fn store(&mut self, write: &Write) -> Option<RawJson> {
        self.recovered.apply(write);
        let Entry::Receipt {
            receipt, filing, ..
        } = &write.entry
        else {
            return None;
        };
        self.file(Filed::of(receipt, *filing));
        Some(self.receipt(self.chain.len() - 1))
    }

    fn file(&mut self, filed: Filed) {
        let (place, command) = (self.chain.len(), filed.command.clone());
        if filed.filing == Filing::Outcome {
            self.outcomes.insert(command, place);
            (self.operations).extend(filed.operation.clone().map(|id| (id, place)));
        } else if filed.filing == Filing::Stop {
            self.outcomes.entry(command).or_insert(place);
        }
        self.chain.push((self.head().append(&filed.body), filed));
    }

    pub fn outcome(&self, command: &CommandKey) -> Option<Recorded> {
        let own = self
            .outcomes
            .get(command)
            .map(|place| recorded(self.receipt(*place)));
        own.or_else(|| self.inherited.get(command).cloned())
    }

    pub fn query(&self, query: &Query) -> JournalReply {
        let found = match query {
            Query::Outcome { devices, command } => {
                let found = devices
                    .iter()
                    .find_map(|it| self.outcome(&(it.clone(), *command)));
                let made_at = Timestamp::from_ms((command.as_u128() >> 80) as u64);
                if found.is_none() && made_at <= self.damaged_at {
                    let doubt = MhsError::new(Code::OutcomeUnknown, "damage may have taken it")
                        .reason(MhsError::DAMAGED);
                    return JournalReply::Found(Err(doubt));
                }
                found
            }
            Query::Operation(id) => (self.operations.get(id)).map(|it| recorded(self.receipt(*it))),
            // No rule reads a session's counts.
            Query::Tally(_) => return JournalReply::Tally(Ok(Default::default())),
        };
        JournalReply::Found(Ok(found.map(Box::new)))
    }

    pub fn head(&self) -> Head {
        (self.head_at(self.chain.len() as u64)).expect("the chain has an end")
    }

    pub fn head_at(&self, seq: u64) -> Option<Head> {
        let Some(place) = seq.checked_sub(1) else {
            return Some(self.genesis.head());
        };
        let digest = self.chain.get(place as usize)?.0.digest;
        Some(Head { seq, digest })
    }

    pub fn bodies_after(&self, seq: u64) -> impl Iterator<Item = &String> {
        self.chain.iter().skip(seq as usize).map(|(_, it)| &it.body)
    }

    pub fn receipts(&self) -> Vec<RawJson> {
        (0..self.chain.len())
            .map(|place| self.receipt(place))
            .collect()
    }

    fn receipt(&self, place: usize) -> RawJson {
        let (link, filed) = &self.chain[place];
        link.attach(&filed.body).expect("a canonical body is JSON")
    }
}
