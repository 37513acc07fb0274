//! A bench's disk. A crash loses the writes that were waiting, and tears the group that was being
//! synced at any point.

use std::collections::{BTreeMap, VecDeque};

use fabric_node_core::{Entry, Filing, JournalReply, Query, Recorded, Recovered, RequestId, Write};
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::{CommandId, DeviceId, OperationId, RawJson, json};
use fastrand::Rng;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub type Replies = Vec<(RequestId, JournalReply)>;

/// A value as a restart finds it: without whatever its stored form leaves out.
pub fn read_back<T: Serialize + DeserializeOwned>(value: &T) -> T {
    let stored = serde_json::to_vec(value).expect("it can be stored");
    serde_json::from_slice(&stored).expect("what was stored reads back")
}

pub struct Disk {
    recovered: Recovered,
    /// The bench's running time at the latest sync.
    pub running_ms: u64,
    genesis: Head,
    /// Each receipt's canonical body.
    chain: Vec<(Link, String)>,
    /// Places in `chain`.
    outcomes: BTreeMap<(DeviceId, CommandId), usize>,
    operations: BTreeMap<OperationId, usize>,
    unsynced: VecDeque<Write>,
    /// How many of `unsynced` have been handed to the hardware.
    syncing: usize,
}

impl Disk {
    pub fn new(genesis: Head) -> Self {
        Self {
            recovered: Recovered::default(),
            running_ms: 0,
            genesis,
            chain: Vec::new(),
            outcomes: BTreeMap::new(),
            operations: BTreeMap::new(),
            unsynced: VecDeque::new(),
            syncing: 0,
        }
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
        replies.collect()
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
    pub fn reopen(&mut self, rng: &mut Rng) -> Recovered {
        self.syncing = rng.usize(..=self.syncing);
        self.finish_sync(self.running_ms);
        self.unsynced.clear();
        Recovered {
            ledgers: read_back(&self.recovered.ledgers),
            intents: read_back(&self.recovered.intents),
            ..self.recovered.clone()
        }
    }

    fn store(&mut self, write: &Write) -> Option<RawJson> {
        self.recovered.apply(write);
        let Entry::Receipt {
            receipt, filing, ..
        } = &write.entry
        else {
            return None;
        };
        let (place, body) = (self.chain.len(), json::canonical(receipt));
        self.chain.push((self.head().append(&body), body));
        let command = (receipt.device_id.clone(), receipt.command_id);
        if *filing == Filing::Outcome {
            self.outcomes.insert(command, place);
            let operation = receipt.operation_id.clone();
            self.operations.extend(operation.map(|id| (id, place)));
        } else if *filing == Filing::Stop {
            self.outcomes.entry(command).or_insert(place);
        }
        Some(self.receipt(place))
    }

    pub fn query(&self, query: &Query) -> JournalReply {
        let place = match query {
            Query::Outcome { devices, command } => {
                let mut names = devices.iter();
                names.find_map(|device| self.outcomes.get(&(device.clone(), *command)))
            }
            Query::Operation(id) => self.operations.get(id),
            // No rule reads a session's counts.
            Query::Tally(_) => return JournalReply::Tally(Ok(Default::default())),
        };
        JournalReply::Found(Ok(place.map(|place| {
            let raw = self.receipt(*place);
            let receipt = serde_json::from_str(raw.get()).expect("a receipt reads back");
            Box::new(Recorded { receipt, raw })
        })))
    }

    pub fn head(&self) -> Head {
        self.head_at(self.chain.len() as u64)
            .unwrap_or(self.genesis)
    }

    pub fn head_at(&self, seq: u64) -> Option<Head> {
        let Some(place) = seq.checked_sub(1) else {
            return Some(self.genesis);
        };
        let digest = self.chain.get(place as usize)?.0.digest;
        Some(Head { seq, digest })
    }

    pub fn bodies_after(&self, seq: u64) -> impl Iterator<Item = &String> {
        self.chain.iter().skip(seq as usize).map(|(_, body)| body)
    }

    pub fn receipts(&self) -> Vec<RawJson> {
        (0..self.chain.len())
            .map(|place| self.receipt(place))
            .collect()
    }

    fn receipt(&self, place: usize) -> RawJson {
        let (link, body) = &self.chain[place];
        link.attach(body).expect("a canonical body is JSON")
    }
}
