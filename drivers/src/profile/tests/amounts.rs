//! What a receipt is told of how much was done.

use std::path::Path;

use fabric_schemas::manifest::Mode;
use fabric_source::Source;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::fake::{Fake, healthy, healthy_but};
use super::{IDENTITY, NO_TIMEOUT, failure, meter_with, rig};
use crate::faults::Fault;
use crate::rig::{Rig, eventually};
use crate::simulated::Pump;
use crate::{DriverError, Execution, Profile, virtual_lab};

const DOSE: &str = "cap.actuation.pump.v1";
const FILL: &str = "x-cap.lab.fill.v1";
/// Over when `level` is 0.
const FILLING: &str = r#"
[[resource.action]]
capability = "x-cap.lab.fill.v1"
max_duration_ms = 60000
until = { property = "level", equals = 0, every_ms = 10 }
progress = { output = "filled", of_input = "volume" }
wire = { send = ["FILL {volume}"], ack = "OK" }
input = [{ name = "volume", unit = "mL", limit = { min = 0, max = 900 } }]
output = [
  { name = "filled", unit = "mL", wire.query = "FILLED?" },
  { name = "asked", unit = "mL", input = "volume" },
  { name = "is_full", type = "boolean", value = true },
]
"#;

async fn pump(folder: &Path) -> (Pump, Rig) {
    let pump = Pump::start(&folder.join("pump")).await.unwrap();
    let profile = Profile::load("pump", Path::new("")).unwrap();
    let driver = profile.driver(pump.address(), Mode::Simulated).unwrap();
    (pump, Rig::new(driver))
}

fn dose(volume: u32, flow_rate: u32) -> Value {
    json!({"volume": volume, "flow_rate": flow_rate, "direction": "forward"})
}

async fn so_far(rig: &Rig, capability: &str, input: Value) -> Value {
    let command = rig.check(capability, input);
    rig.driver.outputs_so_far(&command).await.into()
}

#[tokio::test]
async fn a_cancelled_dose_says_how_much_went_in() {
    let folder = tempfile::tempdir().unwrap();
    let (_pump, rig) = pump(folder.path()).await;
    let (dosing, cancel) = rig.start(DOSE, dose(1000, 1));
    eventually(async || rig.value("running").await == true).await;
    cancel.cancel();
    assert_eq!(dosing.await.unwrap(), Err(DriverError::Cancelled));
    rig.driver.stop().await.unwrap();
    let output = so_far(&rig, DOSE, dose(1000, 1)).await;
    let volume = output["dispensed_volume"].as_f64().unwrap();
    assert!(0.0 < volume && volume < 1000.0, "{output}");
}

#[tokio::test]
async fn a_dose_that_never_reached_the_pump_is_not_given_the_volume_of_the_one_before() {
    let folder = tempfile::tempdir().unwrap();
    let (_pump, rig) = pump(folder.path()).await;
    rig.call(DOSE, dose(5, 1000)).await.unwrap();
    assert_eq!(so_far(&rig, DOSE, dose(6, 1000)).await, json!({}));

    let cancel = CancellationToken::new();
    cancel.cancel();
    let (again, execution) = (rig.check(DOSE, dose(5, 1000)), Execution::new(cancel, drop));
    let outcome = rig.driver.execute(&again, &execution).await;
    assert_eq!(outcome, Err(DriverError::Cancelled));
    assert_eq!(so_far(&rig, DOSE, dose(5, 1000)).await, json!({}));
}

#[tokio::test]
async fn work_cut_short_reports_only_what_the_instrument_that_did_it_measured() {
    let folder = tempfile::tempdir().unwrap();
    let port = folder.path().join("port");
    let fake = Fake::on_pty(&port, healthy_but(&[("FILLED?", "3\n")]));
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter_with(FILLING));
    let (filling, _) = rig.start(FILL, json!({"volume": 9}));
    eventually(async || fake.count("FILLED?") > 1).await;
    rig.driver.stop().await.unwrap();
    assert_eq!(filling.await.unwrap(), Err(DriverError::Cancelled));
    let filled = async || so_far(&rig, FILL, json!({"volume": 9})).await;
    assert_eq!(filled().await, json!({"filled": 3.0}));

    // After a lost connection, a count that has fallen is that of an instrument that was reset.
    let mut plugged = fake;
    for (count, expected) in [("4\n", json!({"filled": 4.0})), ("0\n", json!({}))] {
        plugged.unplug().await;
        plugged = Fake::on_pty(&port, move |command: &str| match command {
            "FILLED?" => count.into(),
            other => healthy(other),
        });
        eventually(async || rig.read().await.is_ok()).await;
        assert_eq!(filled().await, expected);
    }
}

#[tokio::test]
async fn a_cancelled_move_says_where_the_stage_stopped() {
    let rig = Rig::new(virtual_lab::build("stage").unwrap());
    let (class, far) = (
        "x-cap.labfabric.move.v1",
        json!({"position": 100, "speed": 1}),
    );
    let (moving, cancel) = rig.start(class, far.clone());
    eventually(async || rig.value("position").await != 0.0).await;
    cancel.cancel();
    assert_eq!(moving.await.unwrap(), Err(DriverError::Cancelled));
    let position = rig.value("position").await;
    assert_eq!(
        so_far(&rig, class, far).await,
        json!({"position": position})
    );
}

#[tokio::test]
async fn a_dose_that_is_acknowledged_and_not_dispensed_has_failed() {
    let folder = tempfile::tempdir().unwrap();
    let (_pump, rig) = pump(folder.path()).await;
    rig.inject(Fault::Stuck, true).await;
    let error = failure(rig.call(DOSE, dose(600, 1000)).await);
    assert!(error.starts_with("Failed"), "{error}");
    let amounts = "dispensed_volume = 0 uL for volume = 600 uL";
    assert!(error.contains(amounts), "{error}");
    let output = so_far(&rig, DOSE, dose(600, 1000)).await;
    assert_eq!(output, json!({"dispensed_volume": 0.0}));
}

#[tokio::test]
async fn a_pump_s_volume_is_checked_though_its_profile_reports_no_progress() {
    let folder = tempfile::tempdir().unwrap();
    let pump = Pump::start(&folder.path().join("pump")).await.unwrap();
    let bundled = Profile::load("pump", Path::new("")).unwrap();
    let text = bundled.text().replace("progress =", "# ");
    let profile = Profile::parse(&Source::new("pump.toml", &text)).unwrap();
    let rig = Rig::new(profile.driver(pump.address(), Mode::Simulated).unwrap());
    rig.inject(Fault::Stuck, true).await;
    let error = failure(rig.call(DOSE, dose(600, 1000)).await);
    assert!(error.contains("dispensed_volume = 0 uL"), "{error}");
}

#[tokio::test]
async fn an_output_is_held_to_its_input_within_the_stated_tolerance_or_one_percent() {
    for (tolerance, passes, fails) in [
        (None, "594", "593"),
        (None, "606", "607"),
        (Some("tolerance = 0.1"), "599.9", "599.8"),
        (Some("tolerance_percent = 10"), "540", "539"),
        (Some("tolerance = 1, tolerance_percent = 10"), "539", "538"),
    ] {
        let action = tolerance.map_or(FILLING.to_owned(), |stated| {
            let expect = format!("expect = {{ input = 'volume', {stated} }}, wire.query");
            (FILLING.replace("progress =", "# ")).replace("wire.query", &expect)
        });
        for filled in [passes, fails] {
            let fake = Fake::on_socket(move |command: &str| match command {
                "LEVEL?" => "0\n".into(),
                "FILLED?" => format!("{filled}\n"),
                other => healthy(other),
            });
            let fake = fake.await;
            let rig = rig(&fake.address, &[NO_TIMEOUT], &meter_with(&action));
            let outcome = rig.call(FILL, json!({"volume": 600})).await;
            assert_eq!(outcome.is_ok(), filled == passes, "{outcome:?}");
        }
    }
}
