//! A profile or an adapter under test: a facility of its own, with a cable to the instrument.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, anyhow};
use fabric_conformance::Adapter;
use fabric_conformance_report::Subject;
use fabric_drivers::simulated::{Psu, Pump};
use fabric_drivers::{Address, Profile};
use fabric_schemas::manifest::Mode;
use fabric_schemas::{Code, MhsError, Name};
use fabric_up::founding::{AGENT_TOKEN, OPERATOR_TOKEN};
use fabric_up::{Attachment, Facility, Spec};
use serde::Serialize;
use serde_json::Value;

use super::{Conform, Failure};

/// Its name in that facility, and so in a fixture.
pub const DEVICE: &str = "subject";

#[derive(clap::Args)]
pub struct Trial {
    /// Test this profile or signed adapter, and no endpoint: a file, or a bundled profile's name
    profile: Option<String>,
    /// Where its instrument is. `psu` and `pump` bring their own simulators
    address: Option<Address>,
    /// The instrument is this simulator, and not hardware. The report names it
    #[arg(long, value_name = "NAME", requires = "profile")]
    simulator: Option<String>,
    /// Let an adapter run with all of your rights
    #[arg(long, requires = "profile")]
    unconfined: bool,
    #[command(flatten)]
    login: Login,
}

/// The instrument's `credentials`.
#[derive(Clone, clap::Args, Serialize)]
struct Login {
    /// The instrument's user name
    #[arg(long, requires = "profile")]
    user: Option<String>,
    /// A file that holds the instrument's password or token
    #[arg(long, value_name = "FILE", requires = "profile", value_parser = |it: &str| path::absolute(it))]
    secret_file: Option<PathBuf>,
}

impl Trial {
    pub fn is_asked(&self) -> bool {
        self.profile.is_some()
    }

    pub async fn run(&self, conform: &Conform) -> Result<Value, Failure> {
        let name = self.profile.as_deref().unwrap_or_default();
        let profile = Profile::load(name, Path::new(""))?;
        let tried = self.try_out(conform, name, &profile).await;
        tried.map_err(|error| MhsError::new(Code::ManifestInvalid, format!("{name}: {error:#}")))?
    }

    async fn try_out(
        &self,
        conform: &Conform,
        name: &str,
        profile: &Profile,
    ) -> anyhow::Result<Result<Value, Failure>> {
        let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
        let psu = Psu::start((Ipv4Addr::LOCALHOST, 0).into()).await?;
        let pump = Pump::start(&folder.path().join("pump.tty")).await?;
        let built_in = || Some("the simulator in labfabric".to_owned());
        let (address, simulator) = match (&self.address, name) {
            (None, "psu") => (Some(psu.address()), built_in()),
            (None, "pump") => (Some(pump.address()), built_in()),
            (address, _) => (address.clone(), self.simulator.clone()),
        };
        let cable = match &address {
            Some(address) => match profile.cable(address, folder.path()).await {
                Err(error) if error.kind() == ErrorKind::Unsupported => None,
                laid => Some(laid.with_context(|| format!("cannot open {address}"))?),
            },
            None => None,
        };
        let attachment = Attachment {
            name: Some(Name::literal(DEVICE)),
            address: cable
                .as_ref()
                .map(|cable| cable.address.clone())
                .or(address),
            mode: simulator
                .as_ref()
                .map_or(profile.physical_mode(), |_| Mode::Simulated),
            more: self.more(profile)?,
            ..Attachment::new(name, None)?
        };
        let spec = Spec {
            dir: folder.path().join("facility"),
            benches: Some(1),
            controls: Some(1),
            attach: vec![attachment],
            ..Default::default()
        };
        let subject = Subject {
            kind: "adapter".to_owned(),
            id: profile.name().to_string(),
            manifest_digest: Some(profile.digest()),
        };
        let mut facility = Facility::open(&spec).await?;
        let report = async {
            facility.start().await?;
            // Only an operator resets hardware, and nobody approves their own request.
            let caller = simulator.as_ref().map_or(OPERATOR_TOKEN, |_| AGENT_TOKEN);
            let (caller, approver) = (facility.client(caller)?, facility.client(OPERATOR_TOKEN)?);
            let adapter = Adapter {
                subject,
                cable: cable.as_ref(),
                simulator,
            };
            Ok(conform.test(caller, Some(&approver), Some(adapter)).await)
        };
        let report = report.await;
        facility.stop().await;
        report
    }

    fn more(&self, profile: &Profile) -> anyhow::Result<toml::Table> {
        let mut more = toml::Table::new();
        if let Some(signer) = profile.claimed_signer() {
            more.insert(
                "signed_by".to_owned(),
                signer.map_err(|why| anyhow!(why))?.into(),
            );
        }
        if self.unconfined {
            more.insert("confined".to_owned(), false.into());
        }
        let credentials = toml::Table::try_from(&self.login)?;
        if !credentials.is_empty() {
            more.insert("credentials".to_owned(), credentials.into());
        }
        Ok(more)
    }
}
