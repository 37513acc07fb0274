//! All of a facility's grants, indexed so that a decision visits only those that match it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use fabric_schemas::DeviceId;
use fabric_schemas::manifest::Verb;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::patterns::Patterns;
use super::{Grant, GrantEffect};

/// A list that every call shares. To change it, make another.
#[derive(Clone, Default)]
pub struct Grants(Arc<GrantIndex>);

#[derive(Default)]
struct GrantIndex {
    list: Vec<Grant>,
    /// By principal, device and capability.
    index: Index,
    /// The same, by [`Grant::alias`].
    by_alias: Index,
}

type Index = Patterns<Patterns<Patterns<Strictest>>>;

/// For each of [`Verb::ALL`], the strictest of the grants that have the same three patterns.
type Strictest = [Option<Rank>; Verb::ALL.len()];

/// Of two grants that match, the greater decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    effect: GrantEffect,
    approvers: u8,
    place: usize,
}

impl Grants {
    /// The strictest grant that matches the principal or one of its aliases. With no `capability`,
    /// of any capability.
    pub(super) fn strictest<'a>(
        &self,
        principal: &str,
        aliases: impl IntoIterator<Item = &'a str>,
        op: Verb,
        device: &DeviceId,
        capability: Option<&str>,
    ) -> Option<&Grant> {
        let (slot, mut strictest) = (Verb::ALL.iter().position(|it| *it == op)?, None);
        let mut weigh = |ranks: &Strictest| strictest = strictest.max(ranks[slot]);
        let mut visit = |devices: &Patterns<Patterns<Strictest>>| {
            devices.matching(device.path(), &mut |capabilities| match capability {
                Some(capability) => capabilities.matching(capability, &mut weigh),
                None => capabilities.each(&mut weigh),
            });
        };
        self.0.index.matching(principal, &mut visit);
        for alias in aliases {
            self.0.by_alias.matching(alias, &mut visit);
        }
        strictest.map(|rank| &self[rank.place])
    }
}

impl<'a, I: IntoIterator<Item = &'a Grant>> From<I> for Grants {
    fn from(grants: I) -> Self {
        grants.into_iter().cloned().collect()
    }
}

impl FromIterator<Grant> for Grants {
    fn from_iter<I: IntoIterator<Item = Grant>>(grants: I) -> Self {
        let GrantIndex {
            mut list,
            mut index,
            mut by_alias,
        } = GrantIndex::default();
        for (place, grant) in grants.into_iter().enumerate() {
            let rank = Rank {
                effect: grant.effect,
                approvers: grant.approvers(),
                place,
            };
            let aliased = grant.alias().map(|alias| by_alias.entry(alias));
            for devices in aliased.into_iter().chain([index.entry(&grant.principal)]) {
                let ranks = devices.entry(&grant.device).entry(&grant.capability);
                for (op, held) in Verb::ALL.iter().zip(ranks) {
                    *held = (*held).max(grant.ops.contains(op).then_some(rank));
                }
            }
            list.push(grant);
        }
        Self(Arc::new(GrantIndex {
            list,
            index,
            by_alias,
        }))
    }
}

impl Deref for Grants {
    type Target = [Grant];

    fn deref(&self) -> &[Grant] {
        &self.0.list
    }
}

impl fmt::Debug for Grants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.list.fmt(f)
    }
}

impl Serialize for Grants {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.list.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Grants {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<Grant>::deserialize(deserializer).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use fabric_schemas::principal::{Principal, PrincipalKind};

    use super::super::patterns::COMPARISONS;
    use super::*;
    use crate::Caller;

    #[test]
    fn the_work_of_a_call_does_not_follow_the_number_of_grants() {
        let agent = Principal::new("agent:a", PrincipalKind::Agent);
        let work = |count: usize| {
            let everywhere = Grant::everywhere(&agent, &Verb::ALL);
            let others = (1000..1000 + count).map(|n| {
                let mut grant = everywhere.clone();
                match n % 6 {
                    0 => grant.principal = format!("agent:{n}*"),
                    1 => grant.device = format!("b1/{n}"),
                    2 => grant.device = format!("b1/{n}*"),
                    3 => grant.device = format!("*/{n}"),
                    4 => grant.device = format!("*{n}*"),
                    _ => grant.id = n.to_string(),
                }
                grant
            });
            let grants: Grants = others.collect();
            COMPARISONS.set(0);
            let caller = Caller::new(agent.clone(), grants, Arc::default());
            assert!(caller.may_read(&DeviceId::literal("mhs://demo/b1/pump")));
            COMPARISONS.get()
        };
        // A hundred times the grants only deepen its binary searches.
        let (few, many) = (work(40), work(4000));
        assert!(few > 0 && many < 3 * few, "{few}, then {many}");
    }
}
