//! `labfabric add`: from a profile to a device of a running bench, or else to no change at all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use fabric_config::{BenchConfig, Credentials, DriverConfig};
use fabric_drivers::{AdapterTrust, Address, Site};
use fabric_facade::client::Client;
use fabric_facade::methods::{ReadResource, ReloadedBench};
use fabric_facade::{Document, IntoRequest};
use fabric_schemas::manifest::Mode;
use fabric_schemas::{Labels, MhsError, Name};
use fabric_trust::Identity;
use fabric_up::{Attachment, BenchFile, SameProfile, replace_file, running};

use super::reload::{self, refused};
use super::{Login, adapter, probe};
use crate::Interrupted;
use crate::client::session::Session;
use crate::client::{keys, output};

/// The bench has this long to reach the instrument, on top of a few times what the probe took.
const FIRST_READ_WITHIN: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "Example: labfabric add julabo serial:///dev/ttyUSB0")]
pub struct Options {
    /// A bundled profile's name, a profile's file, or an adapter's manifest
    profile: String,
    /// tcp://HOST:PORT, serial:///dev/PORT or a URL. For an adapter, also a VISA resource
    address: Option<Address>,
    /// The device's name [default: the profile's, with a number if that is taken]
    #[arg(long)]
    name: Option<Name>,
    /// Which bench of `up` [default: b1]
    #[arg(long, value_name = "NAME")]
    bench: Option<Name>,
    /// The folder of `up` [default: the one that is running in, above or directly inside this one]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Or the file that a bench was started with
    #[arg(long, value_name = "FILE", conflicts_with_all = ["dir", "bench"])]
    config: Option<PathBuf>,
    /// `simulated`, if what answers at the address is no real instrument
    #[arg(long, value_parser = mode)]
    mode: Option<Mode>,
    /// It takes commands at once. This is the default without `--config`
    #[arg(long)]
    armed: bool,
    /// It can only be read and stopped. With `--config`, this is the default for hardware
    #[arg(long, conflicts_with = "armed")]
    disarmed: bool,
    #[command(flatten)]
    login: Login,
    /// Sign an adapter with this key [default: keep a signature that holds, or use a local key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Let an adapter run with all of the bench's rights
    #[arg(long)]
    unconfined: bool,
    /// Add it even if it does not answer
    #[arg(long)]
    no_probe: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

fn mode(word: &str) -> Result<Mode, &'static str> {
    serde_json::from_value(word.into()).map_err(|_| "write hardware, simulated or hybrid")
}

/// A file as it was before the command.
struct Backup {
    path: PathBuf,
    bytes: Option<Vec<u8>>,
}

impl Backup {
    fn of(path: PathBuf) -> Self {
        let bytes = fs::read(&path).ok();
        Self { path, bytes }
    }

    /// True if the file had changed.
    fn restore(&self) -> anyhow::Result<bool> {
        if fs::read(&self.path).ok() == self.bytes {
            return Ok(false);
        }
        match &self.bytes {
            Some(bytes) => replace_file(&self.path, bytes)?,
            None => fs::remove_file(&self.path)?,
        }
        Ok(true)
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let attachment = options.attachment()?;
    let path = match &options.config {
        Some(path) => path.clone(),
        None => running::bench_file(options.dir.as_deref(), options.bench.as_ref())?,
    };
    let path = std::path::absolute(path)?;
    let _one_at_a_time = lock(&path).await?;
    let config = BenchConfig::load(&path)?;
    let bench = reload::connect(&config)?;
    let file = Backup::of(path);
    let signature =
        (attachment.is_adapter()).then(|| Backup::of(format!("{}.sig", attachment.source).into()));

    let interrupted = crate::on_signal()?;
    let adding = options.add(attachment, &config, &bench);
    let failure = match interrupted.run_until_cancelled(adding).await {
        Some(Ok(reloaded)) => {
            reload::show(&reloaded, options.json);
            return Ok(());
        }
        Some(Err(error)) => error,
        None => Interrupted.into(),
    };
    let undo = async {
        signature.as_ref().map(Backup::restore).transpose()?;
        if file.restore()? {
            reload::reload(&bench).await?;
        }
        anyhow::Ok(())
    };
    if let Err(error) = undo.await {
        output::note(format!("warning: while it was being undone: {error:#}"));
    }
    Err(failure.context("it was not added"))
}

/// Two commands at once would each write the file without the other's device.
async fn lock(file: &Path) -> anyhow::Result<File> {
    let folder = file.with_file_name("");
    let handle =
        File::open(&folder).with_context(|| format!("cannot open {}", folder.display()))?;
    Ok(tokio::task::spawn_blocking(move || handle.lock().map(|()| handle)).await??)
}

impl Options {
    fn attachment(&self) -> anyhow::Result<Attachment> {
        let mut attachment = Attachment::new(&self.profile, self.address.clone())?;
        if let Some(permissions) = attachment.profile.permissions() {
            adapter::warn_of_idle_entries(permissions, &self.profile);
        }
        ensure!(
            attachment.is_adapter() || self.address.is_some(),
            "where is the instrument? Give its address, such as tcp://HOST:PORT or serial:///dev/PORT"
        );
        attachment.name.clone_from(&self.name);
        attachment.mode = self.mode.unwrap_or(attachment.mode);
        attachment.arms = self.config.is_none();
        let more = &mut attachment.more;
        let credentials = toml::Table::try_from(&self.login)?;
        if !credentials.is_empty() {
            more.insert("credentials".into(), credentials.into());
        }
        if self.armed || self.disarmed {
            more.insert("armed".into(), self.armed.into());
        }
        if self.unconfined {
            more.insert("confined".into(), false.into());
        }
        Ok(attachment)
    }

    async fn add(
        &self,
        mut attachment: Attachment,
        running: &BenchConfig,
        bench: &Client,
    ) -> anyhow::Result<Document<ReloadedBench>> {
        if let Some(key) = &self.key {
            let signed = attachment.profile.sign(&keys::read(key)?);
            signed.map_err(|why| anyhow!("{}: {why}", self.profile))?;
        }
        attachment.sign(&running::adapter_key(running))?;
        let mut file = BenchFile::open(&running.path)?;
        let placed = file.attach(std::slice::from_ref(&attachment), SameProfile::Another)?;
        let name = &placed.first().context("it got no name")?.name;
        let next = without_others_credentials(file.config()?, name);
        fabric_node::check(&next)?;

        let began = Instant::now();
        if !self.no_probe && can_be_probed(&attachment, name, running) {
            self.probe(&attachment, running).await?;
        }
        let patience = FIRST_READ_WITHIN + 3 * began.elapsed();
        file.save()?;
        let reloaded = reload::reload(bench).await?;
        if !self.no_probe {
            let read = read_at_bench(bench, running, name, &attachment, patience).await;
            read.context("the bench cannot read it")?;
        }
        let device = next.devices.iter().find(|it| it.name == *name);
        output::note(match device.is_some_and(|it| it.armed) {
            true => format!("`{name}` is armed: it takes commands."),
            false => {
                format!("`{name}` is disarmed. To arm it, repeat this command with `--armed`.")
            }
        });
        Ok(reloaded)
    }

    async fn probe(&self, attachment: &Attachment, bench: &BenchConfig) -> anyhow::Result<()> {
        let site = Site {
            adapter_trust: AdapterTrust::Caller,
            is_unconfined: self.unconfined,
            secrets: fabric_node::secrets(bench, None),
            ..self.login.clone().at(self.address.clone())
        };
        let driver = attachment.profile.driver(site, attachment.mode);
        let driver = driver.map_err(|error| anyhow::Error::msg(error.message.clone()))?;
        ensure!(
            probe::read_all(&*driver, output::note).await,
            "not every value could be read. `labfabric profile probe` shows what was sent and \
             received, and `--no-probe` adds it all the same"
        );
        Ok(())
    }
}

/// Other devices' secrets may be in variables that only the bench has. It checks those itself.
fn without_others_credentials(mut config: BenchConfig, name: &Name) -> BenchConfig {
    for other in config.devices.iter_mut().filter(|it| it.name != *name) {
        if let DriverConfig::Profile { reach, .. } | DriverConfig::Bridge { reach, .. } =
            &mut other.driver
        {
            reach.credentials = Credentials::default();
        }
    }
    config
}

/// A probe from here would break into a line that the bench is using, and an OPC UA server trusts
/// only the bench's certificate. Then the bench's own reading has to do.
fn can_be_probed(attachment: &Attachment, name: &Name, bench: &BenchConfig) -> bool {
    let port = attachment.address.as_ref().map(Address::port);
    let is_in_use = bench.devices.iter().any(|device| {
        let address = device.connection().and_then(|it| it.address.as_ref());
        let address = address.and_then(|it| it.parse::<Address>().ok());
        device.name == *name || address.is_some_and(|it| Some(it.port()) == port)
    });
    !is_in_use && attachment.profile.protocol() != "opcua"
}

/// The bench may be another user, with another environment, than whoever has probed.
async fn read_at_bench(
    bench: &Client,
    config: &BenchConfig,
    name: &Name,
    attachment: &Attachment,
    patience: Duration,
) -> anyhow::Result<()> {
    let identity = Identity::load(&config.data_dir)?.context("it has not joined a facility")?;
    let devices = [identity.endpoint_id().device(identity.name(), name)];
    let resources = attachment.profile.description(attachment.mode)?.resources;
    let session = Session::enter(bench, None, &devices, &Labels::default(), None).await?;
    let read_all = async || -> Result<(), MhsError> {
        for resource in &resources {
            let read = ReadResource::whole(&devices[0], &resource.resource_id);
            bench.send(read.in_session(&session.id).verbatim()).await?;
        }
        Ok(())
    };
    let give_up_at = Instant::now() + patience;
    let mut outcome = read_all().await;
    while outcome.is_err() && Instant::now() < give_up_at {
        tokio::time::sleep(RETRY_AFTER).await;
        outcome = read_all().await;
    }
    session.leave().await;
    outcome.map_err(refused)
}
