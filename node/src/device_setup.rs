//! From a bench's configuration to drivers and their rules. No instrument is contacted.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use fabric_config::{BenchConfig, DeviceConfig, DeviceConnection, DriverConfig, FieldSampling};
use fabric_drivers::bridge::{Bridge, Remote};
use fabric_drivers::replay::Replay;
use fabric_drivers::{
    AdapterTrust, Address, Credentials, Driver, Place, Profile, SamePlace, Secrets, Site, Software,
    virtual_lab,
};
use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits;
use fabric_envelope::site_limits::Overlay;
use fabric_node_core::Rules;
use fabric_schemas::manifest::{DEFAULT_SAMPLE_MS, Description};
use fabric_schemas::secrets::redact_value;
use fabric_schemas::{DeviceId, Digest, EndpointId, Name, Object, json};
use fabric_source::{Mistake, Source, suggest};
use serde_json::Value;
use tokio::sync::watch;

/// In the data folder.
pub const OPC_UA_FOLDER: &str = "opcua";
const MACHINE_ID_FILE: &str = "/etc/machine-id";
const JOIN_TOKEN_VARIABLE: &str = "LABFABRIC_JOIN_TOKEN";

/// A device before it has a bench.
pub struct DeviceSetup {
    pub name: Name,
    pub rules: Rules,
    pub driver: Arc<dyn Driver>,
    pub configuration: Configuration,
    /// What its adapter has loaded, once it runs.
    pub software: Option<watch::Receiver<Option<Software>>>,
}

impl DeviceSetup {
    /// Those of `places` that lead to its instrument.
    pub fn aliases(&self, places: &[Place]) -> Vec<Place> {
        let own = self.configuration.place.as_ref();
        let is_same = |place: &&Place| own.is_some_and(|own| own.is_same_as(place));
        places.iter().filter(is_same).cloned().collect()
    }
}

/// All that the bench's files say of one device.
#[derive(Clone)]
pub struct Configuration {
    /// Their texts, without secrets.
    pub files: Value,
    /// Of `files`.
    pub digest: Digest,
    /// Of what the driver is made from. While that stays the same, so can the driver.
    pub wiring: Digest,
    /// Where its instrument is, whatever the device is called.
    /// None for a device that lives in the bench's process.
    pub place: Option<Place>,
}

impl Configuration {
    pub fn new(files: Object, wiring: Digest) -> Self {
        let files = redact_value(files.into());
        Self {
            digest: Digest::of_json(&files),
            files,
            wiring,
            place: None,
        }
    }
}

/// A driver, and the files that it was made from.
struct Wiring {
    driver: Arc<dyn Driver>,
    files: Object,
    /// Of what the files say, whatever their comments and layout.
    meaning: Option<Digest>,
    profile: Option<(Profile, Option<Address>)>,
    place: Option<Place>,
    software: Option<watch::Receiver<Option<Software>>>,
}

pub fn fit(
    config: &BenchConfig,
    endpoint: &EndpointId,
    bench: &Name,
) -> Result<Vec<DeviceSetup>, Mistake> {
    let id = |device: &DeviceConfig| endpoint.device(bench, &device.name);
    check_site_devices(config, &config.devices.iter().map(id).collect::<Vec<_>>())?;
    let wirings = config
        .devices
        .iter()
        .map(|device| wire(config, device, &id(device)));
    let wirings: Vec<_> = wirings.collect::<Result<_, _>>()?;
    check_addresses(&config.devices, &wirings)?;
    let fit = |(
        device,
        Wiring {
            driver,
            mut files,
            meaning,
            place,
            software,
            ..
        },
    ): (&DeviceConfig, Wiring)| {
        let wiring = Digest::of_json(&(
            format!("{:?}", device.driver),
            meaning,
            files.get("ca_file"),
            files.get("withheld"),
        ));
        let mut description = driver.description().clone();
        description.watchdog_ms = shorter_watchdog(device, description.watchdog_ms)?;
        description.fabric.link_loss = device.link_loss.unwrap_or(description.fabric.link_loss);
        if let Some(when_abandoned) = device.when_abandoned {
            description.fabric.when_abandoned = when_abandoned;
        }
        description.fabric.shares.clone_from(&device.shares);
        description.fabric.affects.clone_from(&device.affects);
        description.fabric.calibration = device.calibration;
        set_sampling(device, &mut description)?;
        let overlay = config.site_limits.overlay(&id(device));
        let contract = Contract::compile(description.clone(), &overlay).map_err(|error| {
            let is_sites = Contract::compile(description, &Overlay::default()).is_ok();
            match config.site_limits_source.as_ref().filter(|_| is_sites) {
                Some(file) => {
                    let mut keys = config.site_limits.devices();
                    let key = keys.find(|key| site_limits::names(key, &id(device)));
                    let message = format!("device `{}`: {}", device.name, error.message);
                    file.mistake_at(&["devices", key.unwrap_or_default()], message)
                }
                None => device.mistake(&error.message),
            }
        })?;
        let (name, armed) = (device.name.clone(), device.armed);
        files.insert("device".into(), device.entry.as_str().into());
        if overlay != Overlay::default() {
            files.insert("site_limits".into(), json::to_value(&overlay));
        }
        Ok(DeviceSetup {
            configuration: Configuration {
                place,
                ..Configuration::new(files, wiring)
            },
            name,
            rules: Rules::new(contract, armed),
            driver,
            software,
        })
    };
    config.devices.iter().zip(wirings).map(fit).collect()
}

fn check_addresses(devices: &[DeviceConfig], wirings: &[Wiring]) -> Result<(), Mistake> {
    let placed = devices.iter().zip(wirings).filter_map(|(device, wiring)| {
        let (profile, address) = wiring.profile.as_ref()?;
        Some((device, profile, address.as_ref()?))
    });
    for (index, (device, profile, address)) in placed.clone().enumerate() {
        for (earlier, theirs, their_address) in placed.clone().take(index) {
            if their_address.port() == address.port()
                && let Some(what) = profile.clash(address, theirs, their_address)
            {
                return Err(device.clash(earlier, what));
            }
        }
    }
    Ok(())
}

/// A limit under a misspelt device would protect nothing.
fn check_site_devices(config: &BenchConfig, ids: &[DeviceId]) -> Result<(), Mistake> {
    let mut keys = config.site_limits.devices();
    let stray = keys.find(|key| !ids.iter().any(|id| site_limits::names(key, id)));
    let Some((key, file)) = stray.zip(config.site_limits_source.as_ref()) else {
        return Ok(());
    };
    let names = config.devices.iter().map(|device| device.name.as_str());
    let known: Vec<&str> = match key.starts_with("mhs://") {
        true => ids.iter().map(DeviceId::as_str).collect(),
        false => names.collect(),
    };
    let message = format!("this bench has no device `{key}`; {}", suggest(key, known));
    Err(file.mistake_at(&["devices", key], message))
}

/// The bench's file has the last word on what is sampled, since it knows how the instrument is used.
fn set_sampling(device: &DeviceConfig, description: &mut Description) -> Result<(), Mistake> {
    let sampling = &mut description.fabric.sampling;
    let period_ms = (device.sample_ms.or(sampling.period_ms)).filter(|ms| *ms > 0);
    sampling.period_ms = device.sample_ms.or(sampling.period_ms);
    if device.sample_ms == Some(0) {
        sampling.periods_ms.clear();
    }
    let fields = description.resources.iter().flat_map(|resource| {
        let id = &resource.resource_id;
        resource.fields().map(move |(field, _)| (id, field))
    });
    let fields = Vec::from_iter(fields);
    for (key, wish) in &device.sample {
        let period_ms = match *wish {
            FieldSampling::Allowed(true) => Some(period_ms.unwrap_or(DEFAULT_SAMPLE_MS)),
            FieldSampling::Allowed(false) => None,
            FieldSampling::PeriodMs(ms) => Some(ms),
        };
        let mut named = (fields.iter())
            .filter(|(id, field)| key == *field || *key == format!("{id}.{field}"))
            .peekable();
        if named.peek().is_none() {
            let advice = suggest(key, fields.iter().map(|(_, field)| field.as_str()));
            return Err(device.mistake(format!("it has no field `{key}` to `sample`; {advice}")));
        }
        for (id, field) in named {
            sampling.set(id, field, period_ms);
        }
    }
    // A bridge can only read a whole resource.
    if matches!(device.driver, DriverConfig::Bridge { .. }) {
        for (id, field) in fields {
            if sampling.exempt.contains_key(id) {
                sampling.set(id, field, None);
            }
        }
    }
    Ok(())
}

/// Like every site setting, a bench's watchdog may only be stricter than the profile's.
fn shorter_watchdog(device: &DeviceConfig, declared: Option<u64>) -> Result<Option<u64>, Mistake> {
    match (device.watchdog_ms, declared) {
        (Some(site), Some(declared)) if site > declared => Err(device.mistake(format!(
            "`watchdog_ms` {site} is longer than its profile's {declared}; it may only be shorter"
        ))),
        (site, declared) => Ok(site.or(declared)),
    }
}

/// Two facilities can have one name, as every demo has, and share a broker.
fn client_name(config: &BenchConfig, id: &DeviceId) -> String {
    let machine = fs::read_to_string(MACHINE_ID_FILE).unwrap_or_default();
    let folder = std::path::absolute(&config.data_dir).unwrap_or_default();
    format!("{id} {} {}", machine.trim(), folder.display())
}

fn site(
    config: &BenchConfig,
    device: &DeviceConfig,
    reach: &DeviceConnection,
) -> Result<Site, Mistake> {
    let address = reach.address.as_deref().map(str::parse).transpose();
    let fabric_config::Credentials {
        user,
        secret_file,
        secret_env,
        ca_file,
    } = reach.credentials.clone();
    Ok(Site {
        address: address.map_err(|why| device.mistake(why))?,
        credentials: Credentials {
            user,
            secret_file,
            secret_env,
            ca_file,
            ..Credentials::default()
        },
        pki_dir: config.data_dir.join(OPC_UA_FOLDER),
        spool_dir: Some(config.data_dir.clone()),
        ..Site::default()
    })
}

/// What `device`'s adapter must not get at. Its own secret is handed to it in any case.
pub fn secrets(config: &BenchConfig, device: Option<&DeviceConfig>) -> Secrets {
    let mut secrets = Secrets {
        paths: vec![config.data_dir.clone(), config.path.clone()],
        variables: vec![JOIN_TOKEN_VARIABLE.to_owned()],
    };
    let limits = config.site_limits_source.as_ref();
    (secrets.paths).extend(limits.map(|source| PathBuf::from(&source.name)));
    let own = device.and_then(DeviceConfig::connection);
    let own = own.map(|it| it.credentials.clone()).unwrap_or_default();
    for other in config.devices.iter().filter_map(DeviceConfig::connection) {
        let theirs = other.credentials.clone();
        if theirs.secret_file != own.secret_file {
            secrets.paths.extend(theirs.secret_file);
        }
        if theirs.secret_env != own.secret_env {
            secrets.variables.extend(theirs.secret_env);
        }
    }
    secrets
}

fn wire(config: &BenchConfig, device: &DeviceConfig, id: &DeviceId) -> Result<Wiring, Mistake> {
    let (mut files, mut placed, mut meaning) = (Object::new(), None, None);
    let (mut place, mut software) = (None, None);
    let trusted = |site: &Site| {
        let digest = site.credentials.ca_digest()?;
        Some(("ca_file".to_owned(), Value::from(digest.to_string())))
    };
    let driver: Arc<dyn Driver> = match &device.driver {
        DriverConfig::Virtual { kind } => virtual_lab::build(kind).ok_or_else(|| {
            let advice = suggest(kind, virtual_lab::KINDS.iter().copied());
            device.mistake(format!("there is no virtual device `{kind}`; {advice}"))
        })?,
        DriverConfig::Profile {
            profile,
            signed_by,
            is_confined,
            reach,
        } => {
            let mut site = site(config, device, reach)?;
            let profile = Profile::load(profile, &reach.base).map_err(|why| device.mistake(why))?;
            if signed_by.is_some() && profile.permissions().is_none() {
                return Err(device.mistake("its profile has no `[adapter]`; remove `signed_by`"));
            }
            site.adapter_trust = signed_by
                .clone()
                .map_or(AdapterTrust::Nobody, AdapterTrust::Signer);
            site.client_name = Some(client_name(config, id));
            if profile.permissions().is_some() {
                site.is_unconfined = !is_confined;
                site.secrets = secrets(config, Some(device));
                software = Some(site.software.subscribe());
                // A process keeps what it was once allowed. So a new secret within its reach must
                // change its configuration, and have it started anew.
                let withheld = profile.withheld(&site);
                if *is_confined && !withheld.is_empty() {
                    files.insert("withheld".into(), withheld.into());
                }
            }
            meaning = Some(profile.meaning());
            files.extend(trusted(&site));
            files.insert("profile".into(), profile.text().into());
            files.extend(
                profile
                    .signature()
                    .map(|text| ("signature".into(), text.into())),
            );
            place = profile.place(site.address.as_ref());
            let (profile, _) = placed.insert((profile, site.address.clone()));
            (profile.driver(site, reach.mode)).map_err(|error| device.mistake(&error.message))?
        }
        DriverConfig::Bridge {
            manifest,
            command,
            reach,
        } => {
            let site = site(config, device, reach)?;
            files.extend(trusted(&site));
            let remote = Remote::new(&site, command, reach.base.clone());
            let secrets = config.devices.iter().filter_map(DeviceConfig::secret_env);
            let remote = remote.map_err(|why| device.mistake(why))?;
            let remote = remote.withholding(secrets);
            let pinned =
                Source::read(manifest, File::open(manifest)).map_err(|why| device.mistake(why))?;
            let bridge = Bridge::new(&pinned, remote).map_err(|why| device.mistake(why))?;
            let mode = bridge.description().mode;
            if mode != reach.mode {
                return Err(device.mistake(format!("its manifest says `mode = \"{mode}\"`")));
            }
            let is_held = device.when_abandoned.is_some_and(|it| !it.is_safe());
            if is_held && bridge.description().fabric.when_abandoned.is_safe() {
                return Err(device.mistake(
                    "the other endpoint would switch it off once this bench has gone, whatever \
                     `when_abandoned` says here; set it there, and run `labfabric bridge` again",
                ));
            }
            meaning = Some(Digest::of_json(&pinned.parse_json::<Value>()?));
            files.insert("manifest".into(), pinned.text.into());
            let address = match &site.address {
                Some(address) => address.to_string(),
                None => Digest::of_json(command).to_string(),
            };
            place = Some(Place::new(address, [bridge.device_id().to_string()]));
            Arc::new(bridge)
        }
        DriverConfig::Replay {
            evidence,
            device: recorded,
        } => Arc::new(Replay::load(evidence, recorded).map_err(|why| device.mistake(why))?),
    };
    Ok(Wiring {
        driver,
        files,
        meaning,
        profile: placed,
        place,
        software,
    })
}
