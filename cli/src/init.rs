//! `labfabric init`: creates a facility.

use std::fs::{self, DirBuilder};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use fabric_access::Grant;
use fabric_config::{ControlConfig, Discovery, Mdns, VERSION, check_host_port};
use fabric_control::Founding;
use fabric_schemas::Name;
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::{Principal, PrincipalKind};
use toml::Value;

use crate::folder::{Folder, Readers};
use crate::{NOTICE, shell};

pub const CA_FILE: &str = "ca.pem";
pub const OPERATOR_TOKEN: &str = "operator.token";
pub const AGENT_TOKEN: &str = "agent.token";
pub const VIEWER_TOKEN: &str = "viewer.token";
pub const CONTROL_FILE: &str = "control.toml";
/// A process's data folder, beside its configuration file.
pub const DATA: &str = "data";
/// The first member's data until all else is written. Renaming it is what founds the facility.
pub const DRAFT: &str = "data.unfinished";

#[derive(clap::Args)]
pub struct Options {
    /// The facility's name, as in mhs://NAME/bench/device. It cannot be changed later
    #[arg(long, value_name = "NAME")]
    facility: Name,
    #[command(flatten)]
    first: FirstMember,
}

#[derive(clap::Args)]
pub struct FirstMember {
    /// The folder for the first control member's configuration, data and tokens
    #[arg(long)]
    dir: PathBuf,
    /// The first control member's name
    #[arg(long, default_value = "c1")]
    pub name: Name,
    /// Where other machines reach this member. Without it, the facility stays on loopback
    #[arg(long, value_name = "HOST:PORT", value_parser = advertised)]
    advertise: Option<(String, SocketAddr)>,
}

/// The address that others dial, and the one to listen on for them.
fn advertised(text: &str) -> anyhow::Result<(String, SocketAddr)> {
    check_host_port(text).map_err(anyhow::Error::msg)?;
    let (host, port) = text.rsplit_once(':').unwrap_or_default();
    let everywhere = if host.starts_with('[') {
        "[::]"
    } else {
        "0.0.0.0"
    };
    Ok((text.to_owned(), format!("{everywhere}:{port}").parse()?))
}

impl FirstMember {
    /// Claims its folder, and writes its configuration.
    pub fn prepare(&self) -> anyhow::Result<Folder> {
        let api: SocketAddr = ControlConfig::DEFAULT_API.parse()?;
        let (advertise, link, mdns) = match self.advertise.clone() {
            Some((advertise, link)) => (Some(advertise), link, Mdns::All),
            None => (None, ControlConfig::DEFAULT_LINK.parse()?, Mdns::Loopback),
        };
        ensure!(
            link.port() != api.port(),
            "port {} is the API's; advertise another, such as 7401",
            api.port()
        );
        let folder = Folder::claim(&self.dir)?;
        begin(&folder, DATA, &[CONTROL_FILE])?;
        let discovery = Discovery {
            mdns,
            seeds: Vec::new(),
        };
        let config = control_file(api, link, advertise.as_deref(), &discovery)?;
        folder.write(CONTROL_FILE, &config, Readers::Anyone)?;
        Ok(folder)
    }
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let folder = options.first.prepare()?;
    found(&folder, DATA, &options.facility, &options.first.name)?;

    let start = shell::command(&["control", "--config", &folder.at(CONTROL_FILE)]);
    let invite = [
        "join-token",
        "bench",
        "b1",
        "--token-file",
        &folder.at(OPERATOR_TOKEN),
    ];
    let invite = shell::command(&invite);
    shell::say(format_args!(
        "Created the facility mhs://{facility} in {dir}:

  {CONTROL_FILE:16}the configuration of {member}, its first control member
  {DATA:16}that member's data, with the certificate authority's key: keep it secret
  {CA_FILE:16}the authority's certificate, which verifies the evidence
  {OPERATOR_TOKEN:16}may do everything
  {AGENT_TOKEN:16}may use every device
  {VIEWER_TOKEN:16}may only read

{NOTICE}

Start the member:

  {start}

Then issue a token for the first bench:

  {invite} > b1.join

On the bench's machine, with that file and a bench.toml (see docs/deployment.md):

  labfabric node --config bench.toml --join-token-file b1.join",
        facility = options.facility,
        member = options.first.name,
        dir = folder.path(),
    ));
    Ok(())
}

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

/// Writes the CA file and the tokens, and last of all the first member's `data` folder.
pub fn found(folder: &Folder, data: &str, facility: &Name, member: &Name) -> anyhow::Result<()> {
    let agent = format!("agent:{facility}");
    let holders = [
        (OPERATOR_TOKEN, operator(), &Verb::ALL[..]),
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
# allowed_origins = ["https://c1.lab.example:7400"]  # for the console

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
