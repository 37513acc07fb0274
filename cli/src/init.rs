//! `labfabric init`: creates a facility.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::ensure;
use fabric_config::{ControlConfig, Discovery, Mdns, check_host_port};
use fabric_schemas::{Name, SAFETY_NOTICE};
use fabric_up::founding::{
    self, AGENT_TOKEN, CA_FILE, CONTROL_FILE, DATA, OPERATOR_TOKEN, ROOT_KEY,
    SECOND_OPERATOR_TOKEN, VIEWER_TOKEN,
};
use fabric_up::{Folder, Readers};

use crate::shell;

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
    /// Claims its folder, and writes its configuration. `to_come` are other files that it must lack.
    pub fn prepare(&self, to_come: &[&str]) -> anyhow::Result<Folder> {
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
        founding::begin(&folder, DATA, &[&[CONTROL_FILE], to_come].concat())?;
        let discovery = Discovery {
            mdns,
            seeds: Vec::new(),
        };
        let config = founding::control_file(api, link, advertise.as_deref(), &discovery)?;
        folder.write(CONTROL_FILE, &config, Readers::Anyone)?;
        Ok(folder)
    }
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let folder = options.first.prepare(&[ROOT_KEY])?;
    founding::found(&folder, DATA, &options.facility, &options.first.name)?;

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
  {DATA:16}that member's data, with the key that issues certificates: keep it secret
  {CA_FILE:16}the authority's certificate, which verifies the evidence
  {ROOT_KEY:16}replaces that key, and alone opens backups: MOVE IT off this machine, and keep two copies
  {OPERATOR_TOKEN:16}may do everything
  {SECOND_OPERATOR_TOKEN}
                  the same, as another person: give it to a colleague, and keep no copy
  {AGENT_TOKEN:16}may use every device
  {VIEWER_TOKEN:16}may only read

{SAFETY_NOTICE}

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
