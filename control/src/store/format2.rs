//! Migrates a database of format 2, which held openraft 0.9's own types and proposals in JSON.
//!
//! Each database migrates in the transaction that raises its format, so a crash leaves it whole.
//! The state's rows and the record need no change.

use std::collections::{BTreeMap, BTreeSet};

use fabric_control_core::state::{Change, NodeId, Proposal};
use redb::{ReadableTable, WriteTransaction};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::log::{ENTRIES, PURGED, VOTE};
use super::machine::{PROGRESS, ROWS, load};
use super::{META, StoreError, get_from, put, stored};

#[derive(Deserialize)]
struct LeaderId {
    term: u64,
    node_id: NodeId,
}

#[derive(Deserialize)]
struct LogId {
    leader_id: LeaderId,
    index: u64,
}

#[derive(Deserialize)]
struct Vote {
    leader_id: LeaderId,
    committed: bool,
}

#[derive(Deserialize)]
struct Membership {
    configs: Vec<BTreeSet<NodeId>>,
    nodes: BTreeMap<NodeId, String>,
}

#[derive(Deserialize)]
struct LoggedMembership {
    log_id: Option<LogId>,
    membership: Membership,
}

#[derive(Deserialize)]
struct Progress {
    applied: Option<LogId>,
    membership: LoggedMembership,
}

#[derive(Deserialize)]
struct Entry {
    log_id: LogId,
    payload: Payload,
}

#[derive(Deserialize)]
enum Payload {
    Blank,
    Normal {
        _format: u32,
        leader_time_ms: u64,
        proposal_json: Vec<u8>,
    },
    Membership(Membership),
}

pub fn migrate_log(transaction: &WriteTransaction) -> Result<(), StoreError> {
    rewrite(transaction, PURGED, log_id)?;
    rewrite(transaction, VOTE, |vote: Vote| stored::Vote {
        term: vote.leader_id.term,
        candidate: vote.leader_id.node_id,
        is_committed: vote.committed,
    })?;
    let mut table = transaction.open_table(ENTRIES)?;
    let mut migrated = Vec::new();
    for row in table.iter()? {
        migrated.push(entry(postcard::from_bytes(row?.1.value())?)?);
    }
    for entry in migrated {
        table.insert(entry.id.index, &*entry.encode()?)?;
    }
    Ok(())
}

pub fn migrate_state(transaction: &WriteTransaction) -> Result<(), StoreError> {
    // The format rises only if this build reads every row.
    load(&transaction.open_table(ROWS)?)?;
    rewrite(transaction, PROGRESS, |old: Progress| stored::Progress {
        applied: old.applied.map(log_id),
        membership_id: old.membership.log_id.map(log_id),
        membership: membership(old.membership.membership),
    })
}

fn rewrite<Old: DeserializeOwned, New: Serialize>(
    transaction: &WriteTransaction,
    key: &str,
    convert: impl FnOnce(Old) -> New,
) -> Result<(), StoreError> {
    let old = get_from(&transaction.open_table(META)?, key)?;
    old.map_or(Ok(()), |old| put(transaction, key, &convert(old)))
}

fn log_id(old: LogId) -> stored::LogId {
    stored::LogId {
        term: old.leader_id.term,
        leader: old.leader_id.node_id,
        index: old.index,
    }
}

fn membership(old: Membership) -> stored::Membership {
    stored::Membership {
        configs: old.configs,
        names: old.nodes,
    }
}

fn entry(old: Entry) -> Result<stored::Entry, StoreError> {
    let payload = match old.payload {
        Payload::Blank => stored::Payload::Blank,
        Payload::Membership(old) => stored::Payload::Membership(membership(old)),
        Payload::Normal {
            leader_time_ms,
            proposal_json,
            ..
        } => stored::Payload::Proposal {
            leader_era: 0,
            leader_time_ms,
            encoded: proposal(&proposal_json)?.encode(),
        },
    };
    let id = log_id(old.log_id);
    Ok(stored::Entry { id, payload })
}

fn proposal(json: &[u8]) -> Result<Proposal, StoreError> {
    let mut proposal: Proposal = serde_json::from_slice(json)?;
    proposal.is_migrated = true;
    // Format 2 checked a batch's receipts as it applied them. One that fails here was refused
    // there, and it is refused again for lacking its summaries.
    if let Change::Append { bench, batch, .. } = &proposal.change
        && let Ok(checked) = Change::append(bench.clone(), batch.clone())
    {
        proposal.change = checked;
    }
    Ok(proposal)
}
