//! The parsers and the published schemas accept the examples, and refuse the same devices.

use std::fs;
use std::path::Path;

use fabric_schemas::published;
use tempfile::TempDir;

use crate::settings::{self, Settings};
use crate::topology::{self, Topology};
use crate::{BenchConfig, ControlConfig, Mistake, Source};

const BENCH: &str = include_str!("../examples/bench.toml");
const CONTROL: &str = include_str!("../examples/control.toml");
const SITE_LIMITS: &str = include_str!("../examples/site-limits.toml");
const TOPOLOGY: &str = include_str!("../examples/topology.toml");
const SETTINGS: &str = include_str!("../examples/facility.toml");

/// Loads from a folder of the examples and the files that they name, with `text` as `file`.
fn load_with<T>(
    file: &str,
    text: &str,
    load: impl Fn(&Path) -> Result<T, Mistake>,
) -> Result<(), Mistake> {
    let folder = TempDir::new().unwrap();
    for (name, text) in [
        ("bench.toml", BENCH),
        ("site-limits.toml", SITE_LIMITS),
        ("api.pem", "-----BEGIN CERTIFICATE-----"),
        ("api.key", "-----BEGIN PRIVATE KEY-----"),
        (file, text),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    load(folder.path()).map(drop)
}

fn bench(folder: &Path) -> Result<BenchConfig, Mistake> {
    BenchConfig::load(&folder.join("bench.toml"))
}

#[test]
fn both_accept_the_examples() {
    let control = |folder: &Path| ControlConfig::load(&folder.join("control.toml"));
    load_with("bench.toml", BENCH, bench).unwrap();
    load_with("control.toml", CONTROL, control).unwrap();
    let source = |text| Source::new("example.toml", text);
    let _: Topology = source(TOPOLOGY).parse_versioned(topology::VERSION).unwrap();
    let _: Settings = source(SETTINGS).parse_versioned(settings::VERSION).unwrap();
    for (schema, text) in [
        ("bench-config", BENCH),
        ("control-config", CONTROL),
        ("site-limits", SITE_LIMITS),
        ("topology", TOPOLOGY),
        ("settings", SETTINGS),
    ] {
        let document = toml::from_str(text).unwrap();
        assert_eq!(published::validate(schema, &document), Ok(()));
    }
}

#[test]
fn both_refuse_a_device_whose_driver_or_mode_is_in_doubt() {
    for (from, to) in [
        ("mode = \"hardware\"", ""),
        ("mode = \"hardware\"", "mode = \"replay\""),
        ("virtual = \"register\"", ""),
        ("virtual =", "mode = \"hardware\"\nvirtual ="),
        ("virtual =", "profile = \"psu\"\nvirtual ="),
        (
            "virtual =",
            "address = \"tcp://psu.lab.example:5025\"\nvirtual =",
        ),
    ] {
        let text = BENCH.replace(from, to);
        let document = toml::from_str(&text).unwrap();
        assert!(
            published::validate("bench-config", &document).is_err(),
            "{to}"
        );
        assert!(load_with("bench.toml", &text, bench).is_err(), "{to}");
    }
}
