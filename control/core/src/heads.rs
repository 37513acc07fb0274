//! Members compare their heads, to find one whose copy has been damaged or wrongly applied.
//!
//! Raft makes the members' logs equal, and nothing more. After the same entry, their records and
//! their states must be equal too.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fabric_proto::message;
use fabric_proto::pb::{self, cluster, entry};
use fabric_proto::wire::encode;
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, Name};
use serde::Serialize;

use crate::state::State;

/// What one member's copy came to after one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub applied: u64,
    pub record: Head,
    pub state: Digest,
}

message!(Fingerprint => cluster::Fingerprint { applied, record, state });

impl Fingerprint {
    /// None until the member has received the facility's state.
    pub fn of(applied: u64, state: &State) -> Option<Self> {
        Some(Self {
            applied,
            record: state.facility.as_ref()?.head,
            state: digest_of(state),
        })
    }

    fn difference(&self, other: &Self) -> Option<Part> {
        if self.record != other.record {
            return Some(Part::Record);
        }
        (self.state != other.state).then_some(Part::State)
    }
}

/// Covers who may do what, and where each bench's chain ends. It names each fact, because stored
/// rows and the wording of errors differ between builds. Changing it needs a new cluster version.
fn digest_of(state: &State) -> Digest {
    let mut facts = Facts::default();
    let now = state.time;
    facts.add((now, &state.roster.members, &state.roster.noted_voters));
    for (hash, token) in &state.access.tokens {
        facts.add((hash, &encode::<entry::Token>(token)[..]));
    }
    let grants = state.access.grants.iter().map(encode::<entry::Grant>);
    for grant in grants.collect::<BTreeSet<_>>() {
        facts.add(&grant[..]);
    }
    facts.add(state.access.rights_version);
    for (pattern, quota) in &state.access.quotas {
        facts.add((pattern, &encode::<entry::Quota>(quota)[..]));
    }
    for session in state.sessions.iter().filter(|it| it.ends_at() > now) {
        facts.add((&session.id, &session.principal.id, session.expires_at));
    }
    for lease in state.live_leases(now) {
        let holder = &lease.holder;
        facts.add((&holder.session_id, holder.epoch, &lease.device_ids));
    }
    for approval in state.live_approvals(now) {
        facts.add((&approval.approval_id, approval.is_granted()));
    }
    for permit in state.permits.iter().filter(|it| it.expires_at > now) {
        facts.add(&encode::<pb::Permit>(permit)[..]);
    }
    for (name, bench) in state.benches.iter() {
        let head = bench.chain.as_ref().map(|chain| chain.head);
        facts.add((name, bench.key, head, bench.fork.is_some()));
        for (device, custody) in &bench.custody {
            facts.add((device, &encode::<pb::DeviceControls>(custody)[..]));
        }
    }
    Digest::of_bytes(&facts.0)
}

#[derive(Default)]
struct Facts(Vec<u8>);

impl Facts {
    fn add(&mut self, fact: impl Serialize) {
        serde_json::to_writer(&mut self.0, &fact).expect("a fact is plain data");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Record,
    State,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Divergence {
    /// Another member's copy differs from this one's.
    Differs {
        member: Name,
        applied: u64,
        part: Part,
    },
    /// A majority of the voters agree on another copy, so this member's is wrong.
    Outvoted { applied: u64 },
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Differs {
                member,
                applied,
                part,
            } => {
                let part = match part {
                    Part::Record => "record",
                    Part::State => "state",
                };
                write!(
                    f,
                    "the {part} of {member} differs from this member's at entry {applied}"
                )
            }
            Self::Outvoted { applied } => {
                write!(
                    f,
                    "this member's copy differs from the majority's at entry {applied}"
                )
            }
        }
    }
}

/// The latest entry at which two members could compare their copies.
#[derive(Clone, Copy)]
struct Compared {
    applied: u64,
    difference: Option<Part>,
}

/// What one member has found so far. An alarm ends when the copies agree at a later entry.
#[derive(Default)]
pub struct HeadComparison {
    others: BTreeMap<Name, Compared>,
    outvoted_at: Option<u64>,
}

impl HeadComparison {
    /// Takes up what [`Self::outvoted_at`] gave before a restart.
    pub fn resume(outvoted_at: Option<u64>) -> Self {
        Self {
            others: BTreeMap::new(),
            outvoted_at,
        }
    }

    pub fn outvoted_at(&self) -> Option<u64> {
        self.outvoted_at
    }

    /// The latest entry at which `member` was compared with this one, if they agreed there.
    pub fn agreed_at(&self, member: &Name) -> Option<u64> {
        let compared = self.others.get(member)?;
        compared.difference.is_none().then_some(compared.applied)
    }

    /// A member that is outvoted accuses nobody else.
    pub fn divergences(&self) -> Vec<Divergence> {
        if let Some(applied) = self.outvoted_at {
            return vec![Divergence::Outvoted { applied }];
        }
        let divergences = self.others.iter().filter_map(|(member, compared)| {
            Some(Divergence::Differs {
                member: member.clone(),
                applied: compared.applied,
                part: compared.difference?,
            })
        });
        divergences.collect()
    }

    /// Takes one round: the recent fingerprints of each member that answered, oldest first.
    pub fn observe(
        &mut self,
        own_name: &Name,
        round: &BTreeMap<Name, Vec<Fingerprint>>,
        state: &State,
    ) {
        let members = &state.roster.members;
        self.others.retain(|name, _| members.contains_key(name));
        let voters: BTreeSet<_> = members
            .iter()
            .filter(|(_, key)| state.roster.noted_voters.contains(&key.node_id()))
            .map(|(name, _)| name)
            .collect();
        for own in round.get(own_name).into_iter().flatten() {
            let at_same_entry = round.iter().filter_map(|(name, fingerprints)| {
                let same = fingerprints.iter().find(|it| it.applied == own.applied)?;
                members.contains_key(name).then_some((name, same))
            });
            let mut votes = Vec::new();
            for (name, theirs) in at_same_entry {
                if voters.contains(name) {
                    votes.push(theirs);
                }
                if name != own_name {
                    self.compare(name, own, theirs);
                }
            }
            let has_majority = |copy: &&&Fingerprint| {
                2 * votes.iter().filter(|it| it == copy).count() > voters.len()
            };
            if let Some(majority) = votes.iter().find(has_majority)
                && self.outvoted_at.is_none_or(|at| at <= own.applied)
            {
                self.outvoted_at = (*majority != own).then_some(own.applied);
            }
        }
    }

    fn compare(&mut self, member: &Name, own: &Fingerprint, theirs: &Fingerprint) {
        let known = self.others.get(member);
        if known.is_none_or(|known| known.applied <= own.applied) {
            let compared = Compared {
                applied: own.applied,
                difference: own.difference(theirs),
            };
            self.others.insert(member.clone(), compared);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::fixtures::{key, name};

    /// c1 to c3 vote, and c4 is a learner.
    fn observe(comparison: &mut HeadComparison, round: &[(&str, &[(u64, u8)])]) {
        let mut state = State::default();
        let roster = Arc::make_mut(&mut state.roster);
        roster.members = (1..=4).map(|n| (name(&format!("c{n}")), key(n))).collect();
        roster.noted_voters = (1..=3).map(|n| key(n).node_id()).collect();
        let fingerprint = |&(applied, copy): &(u64, u8)| Fingerprint {
            applied,
            record: Head {
                seq: 1,
                digest: Digest([0; 32]),
            },
            state: Digest([copy; 32]),
        };
        let round = round
            .iter()
            .map(|(member, copies)| (name(member), copies.iter().map(fingerprint).collect()));
        comparison.observe(&name("c1"), &round.collect(), &state);
    }

    fn differs(member: &str, applied: u64) -> Divergence {
        Divergence::Differs {
            member: name(member),
            applied,
            part: Part::State,
        }
    }

    #[test]
    fn members_at_different_entries_are_compared_where_they_meet() {
        let mut comparison = HeadComparison::default();
        let c1 = ("c1", &[(256, 1), (300, 2)][..]);
        observe(
            &mut comparison,
            &[c1, ("c2", &[(256, 1), (301, 3)]), ("c3", &[(299, 4)])],
        );
        assert_eq!(comparison.divergences(), []);
        assert_eq!(comparison.agreed_at(&name("c2")), Some(256));
        assert_eq!(comparison.agreed_at(&name("c3")), None);
    }

    #[test]
    fn only_a_majority_of_voters_that_agree_outvotes_a_member() {
        let own = ("c1", &[(9, 1)][..]);
        let mut comparison = HeadComparison::default();
        observe(
            &mut comparison,
            &[own, ("c2", &[(9, 2)]), ("c4", &[(9, 2)])],
        );
        assert_eq!(
            comparison.divergences(),
            [differs("c2", 9), differs("c4", 9)]
        );
        observe(
            &mut comparison,
            &[own, ("c2", &[(9, 2)]), ("c3", &[(9, 3)])],
        );
        assert_eq!(comparison.outvoted_at(), None);
        observe(
            &mut comparison,
            &[own, ("c2", &[(9, 2)]), ("c3", &[(9, 2)])],
        );
        assert_eq!(
            comparison.divergences(),
            [Divergence::Outvoted { applied: 9 }]
        );
    }

    #[test]
    fn an_alarm_outlasts_silence_and_earlier_agreement_and_ends_with_later_agreement() {
        let mut comparison = HeadComparison::resume(Some(300));
        observe(&mut comparison, &[("c1", &[(300, 1)])]);
        observe(&mut comparison, &[("c1", &[(256, 1)]), ("c2", &[(256, 1)])]);
        assert_eq!(comparison.outvoted_at(), Some(300));
        observe(
            &mut comparison,
            &[
                ("c1", &[(400, 1)]),
                ("c2", &[(400, 1)]),
                ("c3", &[(400, 2)]),
            ],
        );
        observe(&mut comparison, &[("c1", &[(256, 1)]), ("c3", &[(256, 1)])]);
        assert_eq!(comparison.divergences(), [differs("c3", 400)]);
    }
}
