//! The registry (chapter 07): a catalogue in static files. No endpoint reads it, so nothing in it
//! can grant anything.

mod build;
mod entries;
mod index;
mod location;
mod matrix;
mod record;
mod search;
mod trust;

pub use self::build::build;
pub use self::entries::{Tested, add};
pub use self::index::Index;
pub use self::matrix::matrix;
pub use self::record::Record;
pub use self::search::{Hit, Page, Query, search};
pub use self::trust::Trust;

fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
