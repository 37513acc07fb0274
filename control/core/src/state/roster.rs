//! Who belongs to the facility, and the one-time tokens that let a process join.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use ed25519_dalek::VerifyingKey;
use fabric_proto::Role;
use fabric_proto::wire::{Wire, WireError};
use fabric_schemas::{Code, Digest, MhsError, Name, Timestamp};
use serde::{Deserialize, Serialize};

use super::limits::{MAX_BENCHES, MAX_INVITATIONS, MAX_MEMBER_KEYS, MAX_MEMBERS};
use super::{Bench, Effects, Outcome, RowKey, State};

pub type NodeId = u64;

/// The reason with which a member that has lost its place is refused.
pub const DISMISSED: &str = "dismissed";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    /// A member's raft id comes from its key. A key is admitted only once, so a member that
    /// has lost its votes and its log can never return under its old id.
    pub fn node_id(&self) -> NodeId {
        let [a, b, c, d, e, f, g, h, ..] = Digest::of_bytes(&self.0).0;
        NodeId::from_be_bytes([a, b, c, d, e, f, g, h])
    }

    pub fn verifying_key(&self) -> Option<VerifyingKey> {
        VerifyingKey::from_bytes(&self.0).ok()
    }
}

impl Wire<Bytes> for PublicKey {
    fn to_wire(&self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }

    fn from_wire(bytes: Bytes) -> Result<Self, WireError> {
        bytes[..].try_into().map(Self).map_err(WireError::invalid)
    }
}

impl From<&VerifyingKey> for PublicKey {
    fn from(key: &VerifyingKey) -> Self {
        Self(key.to_bytes())
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Roster {
    /// The members that should vote. The leader brings raft's membership into line with them.
    pub members: BTreeMap<Name, PublicKey>,
    /// The ids of members that were removed, or whose name a later join took over.
    pub replaced: BTreeSet<NodeId>,
    /// Raft's voters, as the facility chain last recorded them.
    pub noted_voters: BTreeSet<NodeId>,
    pub(super) invitations: BTreeMap<Digest, Invitation>,
    /// Where members serve the API, by their raft ids. So a successor inherits no address.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    api_urls: BTreeMap<NodeId, Vec<String>>,
}

impl Roster {
    pub fn api_urls_of(&self, member: &PublicKey) -> &[String] {
        self.api_urls
            .get(&member.node_id())
            .map_or(&[], Vec::as_slice)
    }

    /// The roster of a new generation, in which no former member or join token counts.
    pub(super) fn succeeded_by(&self, member: Name, key: PublicKey) -> Self {
        let former = self.members.values().map(PublicKey::node_id);
        Self {
            replaced: former.chain(self.replaced.iter().copied()).collect(),
            ..Self::founded_by(member, key)
        }
    }

    pub(super) fn founded_by(member: Name, key: PublicKey) -> Self {
        Self {
            members: [(member, key)].into(),
            noted_voters: [key.node_id()].into(),
            ..Self::default()
        }
    }

    fn check_room_for_key(&self) -> Result<(), MhsError> {
        if self.members.len() + self.replaced.len() < MAX_MEMBER_KEYS {
            return Ok(());
        }
        let message = format!("a facility admits {MAX_MEMBER_KEYS} members in its life");
        Err(MhsError::new(Code::InvalidParams, message).reason("roster_full"))
    }

    fn has_had(&self, key: &PublicKey) -> bool {
        self.members.values().any(|held| held == key) || self.replaced.contains(&key.node_id())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub role: Role,
    pub name: Name,
    pub expires_at: Timestamp,
    /// The key that spent it. That key may ask again, in case the answer was lost.
    pub used_by: Option<PublicKey>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Admission {
    pub token_hash: Digest,
    pub role: Role,
    pub name: Name,
    pub key: PublicKey,
    pub certificate_pem: String,
    #[serde(default = "super::versions::first_version")]
    pub version: u32,
}

impl State {
    /// It also forgets those of former members.
    pub(super) fn set_api_urls(
        &mut self,
        member: PublicKey,
        urls: Vec<String>,
        effects: &mut Effects,
    ) -> Outcome {
        let roster = Arc::make_mut(&mut self.roster);
        let present: BTreeSet<_> = roster.members.values().map(PublicKey::node_id).collect();
        roster.api_urls.insert(member.node_id(), urls);
        roster.api_urls.retain(|id, _| present.contains(id));
        effects.changed.insert(RowKey::Roster);
        Outcome::Done
    }

    pub(super) fn invite(
        &mut self,
        hash: Digest,
        invitation: Invitation,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        self.check_vacancy(invitation.role, &invitation.name)?;
        let now = self.time;
        let is_live = |invitation: &Invitation| invitation.expires_at > now;
        let held = self.roster.invitations.values();
        if held.filter(|held| is_live(held)).count() >= MAX_INVITATIONS {
            let message = format!("{MAX_INVITATIONS} join tokens have not expired yet");
            let error = MhsError::new(Code::Overloaded, message).reason("join_token_limit");
            return Err(error.remedy("Wait until some expire."));
        }
        let invitations = &mut Arc::make_mut(&mut self.roster).invitations;
        invitations.retain(|_, held| is_live(held));
        invitations.insert(hash, invitation);
        effects.changed.insert(RowKey::Roster);
        Ok(Outcome::Done)
    }

    /// Whether this key has yet to be admitted, or why it never will be.
    pub fn check_admission(&self, admission: &Admission) -> Result<bool, MhsError> {
        let refuse = |reason, message: String| {
            let error = MhsError::new(Code::Unauthenticated, message).reason(reason);
            Err(error.remedy("Ask an operator for a new one: `labfabric join-token`."))
        };
        let invitation = self.roster.invitations.get(&admission.token_hash);
        let invitation =
            invitation.filter(|held| (held.role, &held.name) == (admission.role, &admission.name));
        let Some(invitation) = invitation else {
            let message = "the join token has expired, or this facility did not issue it";
            return refuse("join_token_unknown", message.to_owned());
        };
        match invitation.used_by {
            Some(key) if key == admission.key => Ok(false),
            Some(_) => {
                let message = "the join token has been used; each works once";
                refuse("join_token_used", message.to_owned())
            }
            None if invitation.expires_at <= self.time => {
                let message = format!("the join token expired at {}", invitation.expires_at);
                refuse("join_token_expired", message)
            }
            None => {
                self.check_vacancy(admission.role, &admission.name)?;
                self.versions.check(&admission.name, admission.version)?;
                if self.roster.has_had(&admission.key)
                    || self.is_revoked(&admission.name, admission.key)
                {
                    let message = "this key has had its place; join from an empty data folder";
                    return refuse("key_reused", message.to_owned());
                }
                Ok(true)
            }
        }
    }

    pub(super) fn admit(
        &mut self,
        admission: Admission,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        if !self.check_admission(&admission)? {
            return Ok(Outcome::Unchanged);
        }
        let Admission { name, key, .. } = admission;
        let epoch = self.next_epoch()?;
        self.set_version(name.clone(), admission.version, effects);
        let roster = Arc::make_mut(&mut self.roster);
        if let Some(invitation) = roster.invitations.get_mut(&admission.token_hash) {
            invitation.used_by = Some(key);
        }
        effects.changed.insert(RowKey::Roster);
        match admission.role {
            Role::Control => {
                let former = roster.members.insert(name, key);
                roster.replaced.extend(former.map(|key| key.node_id()));
            }
            Role::Bench => {
                let mut bench = Bench::new(key, admission.certificate_pem);
                // A bench that replaces another takes over the lockouts on its devices.
                let former = self.holders(&name).last();
                bench.custody = former.map(|it| it.custody.clone()).unwrap_or_default();
                bench.orders_version = epoch;
                Arc::make_mut(&mut self.benches).insert(name.clone(), Arc::new(bench));
                effects.changed.insert(RowKey::Bench(name));
            }
        }
        Ok(Outcome::Done)
    }

    /// A member whose copy is damaged begins again under a new key, and so under a new raft id.
    pub(super) fn readmit(
        &mut self,
        name: Name,
        former: PublicKey,
        key: PublicKey,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let held = self.roster.members.get(&name);
        if held == Some(&key) {
            return Ok(Outcome::Unchanged);
        }
        if held != Some(&former) || self.roster.has_had(&key) {
            let message =
                format!("{name} has been removed, or another process has taken its place");
            return Err(MhsError::new(Code::Forbidden, message).reason(DISMISSED));
        }
        self.roster.check_room_for_key()?;
        let roster = Arc::make_mut(&mut self.roster);
        roster.members.insert(name, key);
        roster.replaced.insert(former.node_id());
        effects.changed.insert(RowKey::Roster);
        Ok(Outcome::Done)
    }

    pub(super) fn note_voters(
        &mut self,
        voters: BTreeSet<NodeId>,
        effects: &mut Effects,
    ) -> Outcome {
        if self.roster.noted_voters == voters {
            return Outcome::Unchanged;
        }
        Arc::make_mut(&mut self.roster).noted_voters = voters;
        effects.changed.insert(RowKey::Roster);
        Outcome::Done
    }

    /// A member's name may be taken over, which is how one that lost its disk returns.
    /// A bench that has a chain must be retired first, because only its key can continue that.
    fn check_vacancy(&self, role: Role, name: &Name) -> Result<(), MhsError> {
        let (members, bench) = (&self.roster.members, self.benches.get(name));
        let is_member = members.contains_key(name);
        let problem = match role {
            _ if *name == Name::CONTROL => {
                format!("{name} is the name of the cluster's own device")
            }
            Role::Control if bench.is_some() => format!("{name} is the name of a bench"),
            Role::Control if !is_member && members.len() >= MAX_MEMBERS => {
                format!("a facility has at most {MAX_MEMBERS} control members")
            }
            Role::Bench if is_member => format!("{name} is the name of a control member"),
            Role::Bench if bench.is_some_and(|bench| bench.chain.is_some()) => {
                format!(
                    "the bench {name} has joined already; `labfabric bench replace` succeeds it"
                )
            }
            Role::Bench if bench.is_none() && self.benches.len() >= MAX_BENCHES => {
                format!("a facility has at most {MAX_BENCHES} benches")
            }
            Role::Bench => return self.check_room_for_bench_key(),
            Role::Control => return self.roster.check_room_for_key(),
        };
        let error = MhsError::new(Code::InvalidParams, problem).reason("name_unavailable");
        Err(error
            .remedy("Choose another name, or start the existing process from its data folder."))
    }
}
