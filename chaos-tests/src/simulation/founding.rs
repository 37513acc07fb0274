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
use fabric_schemas::{Digest, Name, Timestamp};
use fabric_trust::Authority;

use super::log::Log;
use super::world::World;
use crate::facility::{AGENT_TOKEN_S, Host, NAME};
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
        let stored = Token {
            expires_at: Some(now.plus(Duration::from_secs(AGENT_TOKEN_S))),
            ..Token::lasting(world.new_id(), principal, now)
        };
        access.add(stored, token(holder), grants);
    }
    commit(Change::Found(Box::new(Foundation {
        genesis: Genesis {
            instance_salt: "0".repeat(32),
            ..Genesis::of_facility(world.endpoint.clone(), now)
        },
        member: founder.name(),
        key: world.machine(founder).public_key(),
        access,
    })))?;

    for host in world.size.hosts().into_iter().filter(|it| *it != founder) {
        admission(world, &authority, host, now)?
            .into_iter()
            .try_for_each(commit)?;
    }
    world
        .size
        .members()
        .into_iter()
        .for_each(|member| drop(log.apply(member, log.len())));
    Ok(authority)
}

/// The changes that let a machine join with the key that it has now.
pub fn admission(
    world: &World,
    authority: &Authority,
    host: Host,
    now: Timestamp,
) -> anyhow::Result<[Change; 2]> {
    let role = if host.is_member() {
        Role::Control
    } else {
        Role::Bench
    };
    let (name, key) = (host.name(), world.machine(host).key().verifying_key());
    let token_hash = Digest::of_json(&name);
    let invitation = Invitation {
        role,
        name: name.clone(),
        expires_at: now.plus(Duration::from_secs(60)),
        used_by: None,
    };
    let admission = Admission {
        version: CLUSTER_VERSION,
        token_hash,
        role,
        key: PublicKey::from(&key),
        certificate_pem: authority.issue(role, &name, &key, now)?,
        name,
    };
    Ok([
        Change::Invite(token_hash, invitation),
        Change::Admit(admission),
    ])
}
