//! From a bench's configuration to drivers and their rules. No instrument is contacted.

use std::sync::Arc;

use fabric_config::{BenchConfig, DeviceConfig, DriverConfig};
use fabric_drivers::replay::Replay;
use fabric_drivers::{Address, Driver, Profile, virtual_lab};
use fabric_schemas::contract::Contract;
use fabric_schemas::site_limits::{self, Overlay};
use fabric_schemas::source::{Mistake, suggest};
use fabric_schemas::{DeviceId, EndpointId, MhsError, Name};

use crate::envelope::Rules;

/// A device before it has a bench.
pub struct Fitting {
    pub name: Name,
    pub rules: Rules,
    pub driver: Arc<dyn Driver>,
}

pub fn fit(
    config: &BenchConfig,
    endpoint: &EndpointId,
    bench: &Name,
) -> Result<Vec<Fitting>, Mistake> {
    let id = |device: &DeviceConfig| endpoint.device(bench, &device.name);
    check_site_devices(config, &config.devices.iter().map(id).collect::<Vec<_>>())?;
    let fit = |device: &DeviceConfig| {
        let driver = driver(device)?;
        let mut description = driver.description().clone();
        description.watchdog_ms = shorter_watchdog(device, description.watchdog_ms)?;
        description.fabric.link_loss = device.link_loss.unwrap_or(description.fabric.link_loss);
        description.fabric.shares.clone_from(&device.shares);
        description.fabric.affects.clone_from(&device.affects);
        description.fabric.calibration = device.calibration;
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
        Ok(Fitting {
            name,
            rules: Rules { contract, armed },
            driver,
        })
    };
    config.devices.iter().map(fit).collect()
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

/// Like every site setting, a bench's watchdog may only be stricter than the profile's.
fn shorter_watchdog(device: &DeviceConfig, declared: Option<u64>) -> Result<Option<u64>, Mistake> {
    match (device.watchdog_ms, declared) {
        (Some(site), Some(declared)) if site > declared => Err(device.mistake(format!(
            "`watchdog_ms` {site} is longer than its profile's {declared}; it may only be shorter"
        ))),
        (site, declared) => Ok(site.or(declared)),
    }
}

fn driver(device: &DeviceConfig) -> Result<Arc<dyn Driver>, Mistake> {
    let refused = |error: MhsError| device.mistake(&error.message);
    match &device.driver {
        DriverConfig::Virtual { kind } => virtual_lab::build(kind).ok_or_else(|| {
            let advice = suggest(kind, virtual_lab::KINDS.iter().copied());
            device.mistake(format!("there is no virtual device `{kind}`; {advice}"))
        }),
        DriverConfig::Profile {
            profile,
            base,
            address,
            mode,
        } => {
            let address: Address = address.parse().map_err(|why| device.mistake(why))?;
            let profile = Profile::load(profile, base).map_err(|why| device.mistake(why))?;
            profile.driver(address, *mode).map_err(refused)
        }
        DriverConfig::Replay {
            evidence,
            device: recorded,
        } => match Replay::load(evidence, recorded) {
            Ok(replay) => Ok(Arc::new(replay)),
            Err(why) => Err(device.mistake(why)),
        },
    }
}
