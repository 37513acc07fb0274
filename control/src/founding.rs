//! Creates a facility: its CA, its first member, and a cluster of that member alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fabric_access::Grant;
use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::state::{
    Access, Change, Foundation, NodeId, Outcome, Proposal, PublicKey, State, Token,
};
use fabric_evidence::{Genesis, key_id};
use fabric_proto::Role;
use fabric_schemas::ids::IdSource;
use fabric_schemas::principal::Principal;
use fabric_schemas::secrets::generate_token;
use fabric_schemas::{Code, MhsError, Name, Timestamp, TokenId};
use fabric_trust::{Identity, RootKey};
use openraft::EntryPayload;

use crate::ControlError;
use crate::raft::{self, Entry, LogId, Membership, StampedProposal};
use crate::store::{Store, StoreError};

pub struct Founding {
    pub facility: Name,
    pub member: Name,
    pub principals: Vec<(Principal, Vec<Grant>)>,
}

pub struct Founded {
    pub ca_pem: String,
    /// The text of `root.key`. The data folder has no copy.
    pub root_key: String,
    /// Each principal's bearer token. Only its hash is kept, so it cannot be shown again.
    pub tokens: Vec<(Principal, String)>,
}

/// Founds a facility in an empty data folder, which [`run`](crate::run) then serves. It blocks.
pub fn init(data_dir: &Path, founding: Founding) -> Result<Founded, ControlError> {
    let store = empty_store(data_dir, &founding.member)?;
    let now = Timestamp::now();
    let (root, authority) = RootKey::create(&founding.facility, now)?;
    let root_key = root.to_text()?;
    let identity = authority.enrol(Role::Control, &founding.member, now)?;
    let (endpoint, key) = (
        identity.endpoint_id(),
        identity.signing_key().verifying_key(),
    );

    let (mut access, mut tokens) = (Access::default(), Vec::new());
    for (principal, grants) in &founding.principals {
        let token = generate_token();
        let stored = Token::lasting(TokenId::generate(), principal.clone(), now);
        access.add(stored, &token, grants.clone());
        tokens.push((principal.clone(), token));
    }
    let principals = founding.principals.iter();
    let act = ClusterAct::Founded {
        member: &founding.member,
        key_id: key_id(&key),
        principals: principals.clone().map(|(principal, _)| principal).collect(),
        grants: principals.flat_map(|(_, grants)| grants).collect(),
    };
    let founder = acts::process(Role::Control, &founding.member);
    let receipt = act.receipt(
        &endpoint,
        &State::default(),
        founder,
        now,
        &mut IdSource::random(),
    );
    let key = PublicKey::from(&key);
    let command = Change::Found(Box::new(Foundation {
        genesis: Genesis::of_facility(endpoint, now),
        member: founding.member.clone(),
        key,
        access,
    }));
    let first = StampedProposal {
        leader_time: now.into(),
        encoded: raft::encode_proposal(&Proposal::recorded(command, &receipt))?,
    };
    begin_log(&store, key.node_id(), &founding.member, first)
        .map_err(ControlError::in_folder(data_dir))?;

    // The identity comes last: a folder that has one has everything.
    authority.save(data_dir)?;
    identity.save(data_dir)?;
    let ca_pem = authority.ca_pem().to_owned();
    Ok(Founded {
        ca_pem,
        root_key,
        tokens,
    })
}

pub(crate) fn empty_store(data_dir: &Path, member: &Name) -> Result<Store, ControlError> {
    if *member == Name::CONTROL {
        let message = "`control` names the cluster's own device; give the member another name";
        return Err(MhsError::new(Code::InvalidParams, message).into());
    }
    let in_folder = ControlError::in_folder(data_dir);
    if Identity::load(data_dir)?.is_some() {
        return Err(ControlError::Occupied(data_dir.to_owned()));
    }
    let store = Store::open(data_dir).map_err(in_folder)?;
    if store.log.vote().map_err(in_folder)?.is_some() {
        return Err(ControlError::Occupied(data_dir.to_owned()));
    }
    Ok(store)
}

/// Leaves the store as a sole voter would after electing itself and committing `first`.
pub(crate) fn begin_log(
    store: &Store,
    id: NodeId,
    name: &Name,
    first: StampedProposal,
) -> Result<LogId, StoreError> {
    let last = raft::log_id(1, id, 1);
    let nodes = BTreeMap::from([(id, name.to_string())]);
    let membership =
        Membership::new(vec![BTreeSet::from([id])], nodes).expect("the one voter has a name");
    let entries = [
        Entry {
            log_id: raft::log_id(0, 0, 0),
            payload: EntryPayload::Membership(membership),
        },
        Entry {
            log_id: last,
            payload: EntryPayload::Normal(first),
        },
    ];
    store.log.set_vote(raft::vote(1, id, true))?;
    store.log.push(&entries)?;
    match store.machine.apply_now(&entries)?.pop() {
        Some(Outcome::Refused(refusal)) => Err(StoreError::Damaged(refusal.message.clone())),
        _ => Ok(last),
    }
}
