//! The first entries of the log: a facility with two tokens, and its members and benches admitted.

use std::time::Duration;

use anyhow::ensure;
use fabric_access::Grant;
use fabric_control_core::state::{
    Access, Admission, Change, Foundation, Invitation, Outcome, Proposal, PublicKey, Token,
};
use fabric_evidence::Genesis;
use fabric_proto::{CLUSTER_VERSION, Role};
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::{Digest, Name};
use fabric_trust::Authority;

use super::log::Log;
use super::world::World;
use crate::facility::{Host, NAME};
use crate::testbed::Holder;

pub fn token(holder: Holder) -> &'static str {
    match holder {
        Holder::Agent => "agent:simulated",
        Holder::Operator => "operator:simulated",
    }
}

/// The CA's key is random. It signs only certificates, and no history holds those.
pub fn found(world: &World, log: &Log) -> anyhow::Result<Authority> {
    let (founder, now) = (Host::Member(1), world.true_time());
    let authority = Authority::create(&Name::literal(NAME), now)?;
    let key = |host| world.machine(host).key.verifying_key();
    let commit = |change| {
        let outcome = log.append(founder, Proposal::new(world.new_id(), change));
        ensure!(outcome == Outcome::Done, "the founding came to {outcome:?}");
        Ok(())
    };

    let mut access = Access::default();
    for (holder, kind) in [
        (Holder::Agent, PrincipalKind::Agent),
        (Holder::Operator, PrincipalKind::Operator),
    ] {
        let principal = Principal::new(token(holder), kind);
        let grants = vec![Grant::everywhere(&principal, &Verb::ALL)];
        access.add(
            Token::lasting(world.new_id(), principal, now),
            token(holder),
            grants,
        );
    }
    commit(Change::Found(Box::new(Foundation {
        genesis: Genesis {
            instance_salt: "0".repeat(32),
            ..Genesis::of_facility(world.endpoint.clone(), now)
        },
        member: founder.name(),
        key: PublicKey::from(&key(founder)),
        access,
    })))?;

    for host in world.size.hosts().into_iter().filter(|it| *it != founder) {
        let role = if host.is_member() {
            Role::Control
        } else {
            Role::Bench
        };
        let token_hash = Digest::of_json(&host.name());
        let invitation = Invitation {
            role,
            name: host.name(),
            expires_at: now.plus(Duration::from_secs(60)),
            used_by: None,
        };
        commit(Change::Invite(token_hash, invitation))?;
        commit(Change::Admit(Admission {
            version: CLUSTER_VERSION,
            token_hash,
            role,
            name: host.name(),
            key: PublicKey::from(&key(host)),
            certificate_pem: authority.issue(role, &host.name(), &key(host), now)?,
        }))?;
    }
    world
        .size
        .members()
        .into_iter()
        .for_each(|member| drop(log.apply(member, log.len())));
    Ok(authority)
}
