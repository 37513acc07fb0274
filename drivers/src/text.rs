//! Instruments that speak lines of text, SCPI among them.

mod exchange;
mod settings;
mod terminal;

pub use self::settings::Settings;
