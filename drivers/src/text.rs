//! Instruments that speak lines of text, SCPI among them.

mod bus;
mod checksum;
mod exchange;
mod framing;
mod link;
mod prologix;
mod settings;
mod terminal;

pub use self::bus::SHARED_PORT_WAIT_MS;
pub use self::settings::Settings;
