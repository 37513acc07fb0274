//! The example files, their parsers and the published schemas agree.

#[path = "../../schemas/tests/agreement/mod.rs"]
mod agreement;

use std::fs;
use std::path::Path;

use fabric_schemas::published;
use tempfile::TempDir;

use self::agreement::assert_agree;
use crate::{BenchConfig, ControlConfig, Mistake};

const BENCH: &str = include_str!("../examples/bench.toml");
const CONTROL: &str = include_str!("../examples/control.toml");
const SITE_LIMITS: &str = include_str!("../examples/site-limits.toml");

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
fn a_benchs_file_and_its_schema_agree() {
    assert_agree("bench-config", BENCH, |text| {
        load_with("bench.toml", text, bench)
    });
}

#[test]
fn a_control_members_file_and_its_schema_agree() {
    let control = |folder: &Path| ControlConfig::load(&folder.join("control.toml"));
    assert_agree("control-config", CONTROL, |text| {
        load_with("control.toml", text, control)
    });
}

#[test]
fn site_limits_and_their_schema_agree() {
    assert_agree("site-limits", SITE_LIMITS, |text| {
        load_with("site-limits.toml", text, bench)
    });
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

#[test]
fn a_topology_file_and_its_schema_agree() {
    use crate::topology::{Topology, VERSION};
    assert_agree(
        "topology",
        include_str!("../examples/topology.toml"),
        |text| {
            let source = crate::Source::new("topology.toml", text);
            source.parse_versioned::<Topology>(VERSION).map(drop)
        },
    );
}

#[test]
fn a_settings_file_and_its_schema_agree() {
    use crate::settings::{Settings, VERSION};
    assert_agree(
        "settings",
        include_str!("../examples/facility.toml"),
        |text| {
            let source = crate::Source::new("facility.toml", text);
            source.parse_versioned::<Settings>(VERSION).map(drop)
        },
    );
}
