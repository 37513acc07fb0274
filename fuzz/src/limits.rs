//! A file of site limits, with the paths in it, held against a device that has nested inputs.

use std::sync::LazyLock;

use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits::{Overlay, SiteLimits};
use fabric_schemas::DeviceId;
use fabric_schemas::manifest::Description;
use fabric_source::Source;
use serde_json::{Value, json};

use super::assert_brief;

const DEVICE: &str = include_str!("../../node/envelope/src/contract/tests/device.toml");

static DESCRIPTION: LazyLock<Description> =
    LazyLock::new(|| Source::new("device.toml", DEVICE).parse().unwrap());

pub fn accepts(input: &[u8]) -> bool {
    let source = Source::new("limits", &String::from_utf8_lossy(input));
    let limits = match input.starts_with(b"{") {
        true => source.parse_json::<SiteLimits>(),
        false => source.parse_versioned(1),
    };
    let overlay = match limits {
        Ok(limits) => limits.overlay(&DeviceId::literal("mhs://lab/b1/rig")),
        Err(mistake) => {
            assert_brief(&mistake.message);
            return false;
        }
    };
    Contract::compile(DESCRIPTION.clone(), &overlay)
        .inspect(assert_nothing_is_widened)
        .inspect_err(|error| assert_brief(&error.message))
        .is_ok_and(|_| overlay != Overlay::default())
}

/// Each input is just outside one of the device's own limits.
fn assert_nothing_is_widened(contract: &Contract) {
    let outside: [Value; 8] = [
        json!({"voltage": 12.001}),
        json!({"voltage": -0.001}),
        json!({"range": "other"}),
        json!({"coil": {"turns": 10}}),
        json!({"volume": 1000.001, "flow_rate": 1, "direction": "forward"}),
        json!({"joints": [1.001, 0], "force": 0}),
        json!({"joints": [0, 2.001], "force": 0}),
        json!({"joints": [-1.001, 0], "force": 0}),
    ];
    for binding in contract.bindings().filter(|it| !it.purpose.is_stop()) {
        for input in &outside {
            assert!(binding.check(input.clone()).is_err(), "{input} passes");
        }
    }
}
