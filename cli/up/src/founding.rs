//! Creates a facility in a folder: its certificate authority, first member and tokens.

use std::fs::{self, DirBuilder};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;

use anyhow::Context;
use fabric_access::Grant;
use fabric_config::{Discovery, VERSION};
use fabric_control::Founding;
use fabric_schemas::Name;
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::{Principal, PrincipalKind};
use toml::Value;

use crate::folder::{Folder, Readers};

pub const CA_FILE: &str = "ca.pem";
pub const ROOT_KEY: &str = "root.key";
pub const OPERATOR_TOKEN: &str = "operator.token";
pub const SECOND_OPERATOR_TOKEN: &str = "second-operator.token";
pub const AGENT_TOKEN: &str = "agent.token";
pub const VIEWER_TOKEN: &str = "viewer.token";
pub const CONTROL_FILE: &str = "control.toml";
/// A process's data folder, beside its configuration file.
pub const DATA: &str = "data";
/// The first member's data until all else is written. Renaming it is what founds the facility.
pub const DRAFT: &str = "data.unfinished";

pub fn operator() -> Principal {
    Principal::new("operator:local", PrincipalKind::Operator)
}

/// Whether [`found`] has run to its end in this folder.
pub fn is_founded(folder: &Folder) -> bool {
    folder.has(CA_FILE) && !folder.has(DRAFT)
}

/// Makes way for [`found`]. It overwrites only what an interrupted founding left.
pub fn begin(folder: &Folder, data: &str, other_files: &[&str]) -> anyhow::Result<()> {
    folder.expect_none_of(&[data])?;
    if !folder.has(DRAFT) {
        folder.expect_none_of(&[CA_FILE, OPERATOR_TOKEN, AGENT_TOKEN, VIEWER_TOKEN])?;
        folder.expect_none_of(&[SECOND_OPERATOR_TOKEN])?;
        folder.expect_none_of(other_files)?;
    }
    let draft = folder.at(DRAFT);
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&draft);
    created.with_context(|| format!("cannot create {draft}"))?;
    for left in fs::read_dir(&draft)? {
        let left = left?.path();
        let removed = if left.is_dir() {
            fs::remove_dir_all(&left)
        } else {
            fs::remove_file(&left)
        };
        removed.with_context(|| format!("cannot remove {}", left.display()))?;
    }
    Ok(())
}

/// Writes the CA file, the root key and the tokens, and last of all the first member's `data` folder.
pub fn found(folder: &Folder, data: &str, facility: &Name, member: &Name) -> anyhow::Result<()> {
    let agent = format!("agent:{facility}");
    let holders = [
        (OPERATOR_TOKEN, operator(), &Verb::ALL[..]),
        (
            SECOND_OPERATOR_TOKEN,
            Principal::new("operator:second", PrincipalKind::Operator),
            &Verb::ALL,
        ),
        (
            AGENT_TOKEN,
            Principal::new(agent, PrincipalKind::Agent),
            &Verb::ALL,
        ),
        (
            VIEWER_TOKEN,
            Principal::new("service:viewer", PrincipalKind::Service),
            &[Verb::Read],
        ),
    ];
    let principals = holders
        .iter()
        .map(|(_, principal, ops)| (principal.clone(), vec![Grant::everywhere(principal, ops)]));
    let founding = Founding {
        facility: facility.clone(),
        member: member.clone(),
        principals: principals.collect(),
    };
    let founded = fabric_control::init(folder.at(DRAFT).as_ref(), founding)?;
    folder.write(CA_FILE, &founded.ca_pem, Readers::Anyone)?;
    folder.write(ROOT_KEY, &founded.root_key, Readers::Owner)?;
    for (file, principal, _) in &holders {
        let issued = founded
            .tokens
            .iter()
            .find(|(holder, _)| holder == principal);
        let (_, token) = issued.with_context(|| format!("{} got no token", principal.id))?;
        folder.write(file, &format!("{token}\n"), Readers::Owner)?;
    }
    folder.rename(DRAFT, data)
}

/// The text of a control member's configuration.
pub fn control_file(
    api: SocketAddr,
    link: SocketAddr,
    advertise: Option<&str>,
    discovery: &Discovery,
) -> anyhow::Result<String> {
    let advertise = match advertise {
        Some(address) => format!("advertise = {}", Value::from(address)),
        None => "# advertise = \"c1.lab.example:7401\"".to_owned(),
    };
    let mdns = Value::try_from(discovery.mdns)?;
    let seeds = Value::from(discovery.seeds.clone());
    Ok(format!(
        r#"# A control member of Labfabric. Paths are relative to this file.
version = {VERSION}
data_dir = "{DATA}"

# The OpenMHS endpoint, for agents, scripts and people. Off loopback it needs [api.tls].
[api]
listen = "{api}"
# allowed_hosts = ["c1.lab.example"]

# [api.tls]
# certificate = "api.pem"
# key = "api.key"

# Benches and other members connect here, over mutual TLS. To admit other machines,
# listen on 0.0.0.0 and advertise the address that they should dial.
[link]
listen = "{link}"
{advertise}

# How members are found: by mDNS ("all", "loopback" or "off"), and at their link addresses.
[discovery]
mdns = {mdns}
seeds = {seeds}
"#
    ))
}
