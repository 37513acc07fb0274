mod amounts;
mod exchanges;
mod fake;
mod field_cases;
mod library;
mod manual;
mod mistakes;
mod outcomes;
mod quality;
mod readbacks;
mod sampling;
mod shared_ports;
mod stops;
mod values;
mod worlds;

use fabric_source::Source;

use crate::rig::Rig;
use crate::transcript::{Playback, Transcript};
use crate::{Address, DriverError, Profile};

/// A writable `level`, and `OFF` to stop.
const METER: &str = r#"
[[resource]]
name = "main"
kind = "instrument.dmm"

[[resource.property]]
name = "level"
unit = "V"
limit = { min = 0, max = 500 }
wire.query = "LEVEL?"
wire.set = "LEVEL {value}"
wire.ack = "OK"
wire.decimals = 1

[stop]
safe_state = "Off."
wire.send = ["OFF"]
wire.ack = "OK"
"#;

const IDENTITY: &str = r#"identity = { query = "ID?", contains = "ACME" }"#;
/// A test that passes with this has waited for no timeout.
const NO_TIMEOUT: &str = "timeout_ms = 120000";

/// `text` holds the keys of `[text]`, and `rest` all that follows it.
fn profile_text(text: &[&str], rest: &str) -> String {
    let text = text.join("\n");
    format!("version = 1\nname = \"fake\"\ntitle = \"Fake\"\nrisk = \"R1\"\n[text]\n{text}\n{rest}")
}

fn rig(address: &Address, text: &[&str], rest: &str) -> Rig {
    let profile = Profile::parse(&Source::new("fake.toml", &profile_text(text, rest))).unwrap();
    let mode = profile.physical_mode();
    Rig::new(profile.driver(address.clone(), mode).unwrap())
}

/// A driver whose instrument is a transcript.
async fn played(transcript: &str, text: &[&str], rest: &str) -> (Rig, Playback) {
    let transcript = Transcript::parse(&Source::new("fake.txt", transcript)).unwrap();
    let playback = Playback::on_socket(transcript, "127.0.0.1:0", |_| {});
    let playback = playback.await.unwrap();
    (rig(&playback.address, text, rest), playback)
}

/// [`METER`] with more properties or actions.
fn meter_with(entries: &str) -> String {
    METER.replace("[stop]", &format!("{entries}\n[stop]"))
}

/// The error's variant, and its message.
fn failure<T: std::fmt::Debug>(outcome: Result<T, DriverError>) -> String {
    format!("{:?}", outcome.unwrap_err()).replace('\\', "")
}
