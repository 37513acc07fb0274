//! The simulated instruments. They live in this process, so their logs outlast any bench.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::{fmt, fs};

use anyhow::ensure;
use fabric_drivers::Address;
use fabric_drivers::simulated::{Actuation, Psu, Pump, Switching};
use parking_lot::Mutex;

use super::{Host, NAME, Size};

const SUPPLY: &str = include_str!("../../../drivers/profiles/psu.toml");
const PUMP: &str = include_str!("../../../drivers/profiles/pump.toml");

/// The envelope, stated apart from the profiles so that the checker need not trust them.
pub mod limits {
    use std::time::Duration;

    pub const MAX_VOLTS: f64 = 12.0;
    pub const SLEW_VOLTS: f64 = 2.0;
    pub const SLEW_WINDOW: Duration = Duration::from_secs(1);
    /// The readback's tolerance, and the rounding of the supply's display.
    pub const READING_ERROR_VOLTS: f64 = 0.006;
    pub const MAX_DOSE_UL: f64 = 1000.0;
    pub const REAGENT_BUDGET_UL: f64 = 500.0;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The bundled supply, with its slew limit.
    Psu,
    /// A supply that needs a permit.
    Laser,
    /// A supply that callers lease.
    Heater,
    /// The bundled pump, on a serial port.
    Pump,
    /// A pump whose budget runs out.
    Reagent,
    /// A pump that plans use.
    Doser,
    /// A supply whose output has one owner after another.
    Oven,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Psu,
        Self::Laser,
        Self::Heater,
        Self::Pump,
        Self::Reagent,
        Self::Doser,
        Self::Oven,
    ];
    /// All but the oven, which any command would take from its owner.
    pub const SHARED: &[Self] = Self::ALL.split_at(6).0;

    pub fn name(self) -> &'static str {
        match self {
            Self::Psu => "psu",
            Self::Laser => "laser",
            Self::Heater => "heater",
            Self::Pump => "pump",
            Self::Reagent => "reagent",
            Self::Doser => "doser",
            Self::Oven => "oven",
        }
    }

    pub fn is_pump(self) -> bool {
        matches!(self, Self::Pump | Self::Reagent | Self::Doser)
    }

    pub fn max_amount(self) -> f64 {
        match self.is_pump() {
            true => limits::MAX_DOSE_UL,
            false => limits::MAX_VOLTS,
        }
    }

    pub(crate) fn profile(self) -> anyhow::Result<String> {
        let edit = |text: &str, old: &str, new: &str| {
            ensure!(text.contains(old), "a bundled profile lost `{old}`");
            Ok(text.replacen(old, new, 1))
        };
        let unslewed = edit(SUPPLY, "slew = {", "# slew = {")?;
        let resource = "[[resource]]\n";
        let budget = format!("max = {}, per = \"rolling_7d\"", limits::REAGENT_BUDGET_UL);
        match self {
            Self::Psu => Ok(SUPPLY.to_owned()),
            Self::Laser => edit(
                &unslewed,
                resource,
                &format!("{resource}requires_permit = true\n"),
            ),
            Self::Heater | Self::Oven => Ok(unslewed),
            Self::Pump | Self::Doser => Ok(PUMP.to_owned()),
            Self::Reagent => edit(PUMP, "max = 50000, per = \"rolling_1h\"", &budget),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub bench: u8,
    pub kind: Kind,
}

impl Device {
    pub fn host(self) -> Host {
        Host::Bench(self.bench)
    }

    pub fn id(self) -> String {
        format!("mhs://{NAME}/{self}")
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.host(), self.kind.name())
    }
}

enum Simulator {
    Supply(Psu),
    Pump(Pump),
}

/// All that has been taken from a simulator's logbooks.
#[derive(Default)]
struct Logs {
    actuations: Vec<Actuation>,
    switchings: Vec<Switching>,
}

pub struct Instruments(BTreeMap<Device, (Simulator, Mutex<Logs>)>);

impl Instruments {
    pub(super) async fn start(folder: &Path, size: Size) -> anyhow::Result<Self> {
        let ports = folder.join("ports");
        fs::create_dir_all(&ports)?;
        let mut all = BTreeMap::new();
        for device in size.devices() {
            let port = ports.join(device.to_string().replace('/', "-"));
            let simulator = match device.kind.is_pump() {
                true => Simulator::Pump(Pump::start(&port).await?),
                false => Simulator::Supply(Psu::start((Ipv4Addr::LOCALHOST, 0).into()).await?),
            };
            all.insert(device, (simulator, Mutex::default()));
        }
        Ok(Self(all))
    }

    pub(super) fn address(&self, device: Device) -> Address {
        match &self.0[&device].0 {
            Simulator::Supply(supply) => supply.address(),
            Simulator::Pump(pump) => pump.address(),
        }
    }

    /// Every command to act that has reached the instrument, in order, but for an oven's
    /// [switchings](Self::switchings).
    pub fn log(&self, device: Device) -> Vec<Actuation> {
        let (simulator, logs) = &self.0[&device];
        let log = &mut logs.lock().actuations;
        log.extend(match simulator {
            Simulator::Supply(supply) => supply.logbook().take(),
            Simulator::Pump(pump) => pump.logbook().take(),
        });
        // Switching on is logged as 1, which no voltage that was drawn at random is.
        log.retain(|it| device.kind != Kind::Oven || it.amount != 1.0);
        log.clone()
    }

    /// Every time that a supply's output was set, in order.
    pub fn switchings(&self, device: Device) -> Vec<Switching> {
        let (simulator, logs) = &self.0[&device];
        let log = &mut logs.lock().switchings;
        if let Simulator::Supply(supply) = simulator {
            log.extend(supply.switchings().take());
        }
        log.clone()
    }

    pub fn switch_on_by_hand(&self, device: Device) {
        if let Simulator::Supply(supply) = &self.0[&device].0 {
            supply.switch_on_by_hand();
        }
    }
}
