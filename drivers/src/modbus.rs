//! Modbus, over TCP and as RTU.

mod bus;
mod echo;
mod marker;
mod point;
#[cfg(test)]
mod tests;
mod unit;

use schemars::JsonSchema;
use serde::Deserialize;

use self::bus::Bus;
use self::point::Point;
use self::unit::Unit;
use crate::wire::{
    CheckResult, Format, Identity, Message, Outgoing, Protocol, Transport, TransportNeeds,
};
use crate::wire::{MAX_WAIT_MS, require, require_ms};
use crate::{Address, Site};

/// On TCP, unit 0 is the device at that address.
const BROADCAST: &str = "on a serial bus, unit 0 is a broadcast, which every unit obeys and none \
                         answers; write the instrument's `unit`, from 1 to 255";

/// A profile's `[modbus]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ModbusSettings")]
pub struct Settings {
    pub unit: u8,
    #[schemars(required)]
    pub numbering: Option<Numbering>,
    pub word_order: Option<WordOrder>,
    /// RTU frames on a TCP connection, as a serial server passes them on.
    #[serde(default)]
    pub rtu_over_tcp: bool,
    /// The instrument takes only the functions that write several registers or coils.
    #[serde(default)]
    pub write_multiple: bool,
    #[serde(default = "default_timeout_ms")]
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub timeout_ms: u32,
    pub identity: Option<Identity>,
}

fn default_timeout_ms() -> u32 {
    1000
}

/// How the profile's numbers name the first holding register.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
pub enum Numbering {
    #[serde(rename = "from_0")]
    FromZero,
    #[serde(rename = "from_1")]
    FromOne,
    #[serde(rename = "from_40001")]
    Modicon,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WordOrder {
    HighFirst,
    LowFirst,
}

impl Settings {
    pub fn is_rtu(&self, address: &Address) -> bool {
        self.rtu_over_tcp || matches!(address, Address::Serial(_))
    }

    fn target(&self, message: &Message) -> Result<Point, String> {
        Point::parse(&message.to.written, message.formats.first().copied(), self)
    }
}

impl Protocol for Settings {
    fn name(&self) -> &'static str {
        "modbus"
    }

    fn keys(&self) -> &'static [&'static str] {
        &["as"]
    }

    fn check(&self) -> CheckResult {
        require(
            self.numbering.is_some(),
            &[],
            "manuals number registers in three ways; say what yours calls the first holding \
             register: `numbering = \"from_0\"`, `\"from_1\"` or `\"from_40001\"`",
        )?;
        require(self.unit > 0 || !self.rtu_over_tcp, &["unit"], BROADCAST)?;
        require_ms(self.timeout_ms, "timeout_ms", 1..=MAX_WAIT_MS)
    }

    fn check_query(&self, query: &str, format: Option<Format>) -> Result<(), String> {
        Point::parse(query, format, self).map(drop)
    }

    fn check_message(&self, message: &Message) -> Result<(), String> {
        let is_single = message.value.as_ref().is_some_and(|it| it.is_single());
        if !is_single || message.on.is_some() || message.formats.len() > 1 {
            return Err("write `{ to = \"holding 1\", as = \"uint16\", value = … }`".into());
        }
        self.target(message)?.check_writable()
    }

    fn check_order(&self, order: &Outgoing) -> Result<(), String> {
        self.target(order.message)?.write(order, self).map(drop)
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    /// The answer to a write is a copy of it, which a gateway may have taken from its own echo.
    /// So a stop is followed by a read.
    fn can_read_targets(&self) -> bool {
        true
    }

    /// A stop may first wait for the bus, and each command may go out once without its
    /// acknowledgement.
    fn stop_waits_ms(&self, commands: usize, _queries: usize) -> u64 {
        (commands as u64 + 2) * bus::GRACE_MS
    }

    fn transport(&self, site: &Site, needs: &TransportNeeds) -> Result<Box<dyn Transport>, String> {
        let address = site.stream()?;
        let is_rtu = self.is_rtu(&address);
        if is_rtu && self.unit == 0 {
            return Err(BROADCAST.into());
        }
        let bus = Bus::at(address, needs.serial, is_rtu, site.tap.clone());
        Ok(Box::new(Unit::new(self.clone(), bus)))
    }
}
