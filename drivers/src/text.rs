//! Instruments that speak lines of text, SCPI among them.

mod exchange;
mod line;
mod notation;
mod settings;
mod values;

pub use self::line::{Line, Order};
pub use self::notation::{Pattern, Template, VALUE};
pub use self::settings::{Commands, Field, Settings};
