use std::path::Path;

use fabric_schemas::manifest::Mode;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{Psu, Pump};
use crate::rig::{Rig, eventually};
use crate::{Address, DriverError, Profile};

const DOSE: &str = "cap.actuation.pump.v1";

fn rig(profile: &str, address: Address) -> Rig {
    let profile = Profile::load(profile, Path::new("")).unwrap();
    Rig::new(profile.driver(address, Mode::Simulated).unwrap())
}

fn dose(volume: u32, flow_rate: u32) -> Value {
    json!({"volume": volume, "flow_rate": flow_rate, "direction": "forward"})
}

#[tokio::test]
async fn a_dose_outlives_its_driver_and_the_next_one_finds_it_running() {
    let folder = tempfile::tempdir().unwrap();
    let pump = Pump::start(&folder.path().join("pump")).await.unwrap();
    let first = rig("pump", pump.address());
    let (dosing, _) = first.start(DOSE, dose(1000, 1));
    eventually(async || first.value("running").await == true).await;
    dosing.abort();
    assert!(dosing.await.is_err());
    drop(first);
    // A reply that nobody took.
    std::fs::write(folder.path().join("pump"), "STOPPED?\r").unwrap();

    let second = rig("pump", pump.address());
    let state = Value::from(second.read().await.unwrap().state);
    assert_eq!(state, json!({"doses": 1, "running": true}));
    let refused = second.call(DOSE, dose(1, 1)).await;
    assert!(matches!(refused, Err(DriverError::Busy(_))));
    second.driver.stop().await.unwrap();
    let output = second.call(DOSE, dose(10, 1000)).await.unwrap();
    assert_eq!(output.value, json!({"dispensed_volume": 10.0}));
}

#[tokio::test]
async fn a_pump_replaces_a_stale_link_but_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let (link, file) = (folder.path().join("link"), folder.path().join("file"));
    std::os::unix::fs::symlink("gone", &link).unwrap();
    drop(Pump::start(&link).await.unwrap());
    assert!(!link.is_symlink());
    std::fs::write(&file, "data").unwrap();
    assert!(Pump::start(&file).await.is_err());
}

#[tokio::test]
async fn a_supply_stops_to_output_off_and_shows_a_trip() {
    let psu = Psu::start(([127, 0, 0, 1], 0).into()).await.unwrap();
    let rig = rig("psu", psu.address());
    let state = async || Value::from(rig.read().await.unwrap().state);
    (rig.write(json!({"voltage": 1.5, "enabled": true})).await).unwrap();
    assert_eq!(rig.value("enabled").await, true);
    rig.driver.stop().await.unwrap();
    let off = json!({"voltage": 1.5, "enabled": false, "tripped": false});
    assert_eq!(state().await, off);

    let peer = psu.address().to_string().replace("tcp://", "");
    let mut panel = BufReader::new(TcpStream::connect(peer).await.unwrap());
    panel.write_all(b"SIM:TRIP 1;:OUTP?\n").await.unwrap();
    panel.read_line(&mut String::new()).await.unwrap();
    assert_eq!(rig.value("tripped").await, true);
    let refusal = rig.write(json!({"enabled": true})).await.unwrap_err();
    assert!(matches!(&refusal, DriverError::Failed(_, why) if why.contains("-221")));
}
