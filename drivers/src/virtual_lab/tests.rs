use fabric_envelope::reference;
use fabric_schemas::manifest::{DeviceState, InterlockState};
use fabric_schemas::{DeviceId, InstanceId, published};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::rig::{Rig, eventually};

const SET_POWER: &str = "cap.optics.set_power.v1";
const SET_DOOR: &str = "x-cap.mhs-test.set_door.v1";
const MOVE: &str = "x-cap.labfabric.move.v1";
const MEASURE: &str = "cap.measure.temperature.v1";
const RESET: &str = "cap.world.reset.v1";
const STEP: &str = "cap.world.step.v1";

fn rig(kind: &str) -> Rig {
    Rig::new(build(kind).unwrap())
}

/// The output of a command that must work, held to its schema.
async fn output(rig: &Rig, capability: &str, input: Value) -> Value {
    let output = rig.call(capability, input).await.unwrap().value;
    let binding = rig
        .contract
        .resolve(&capability.parse().unwrap(), None)
        .unwrap();
    binding.check_output(&output).unwrap();
    output
}

#[test]
fn every_kind_has_a_reference_file_with_gaps_facts_and_tags() {
    for kind in KINDS {
        let id = DeviceId::literal("mhs://demo/b1/device");
        let manifest = rig(kind).contract.manifest(id, InstanceId::generate());
        published::validate("reference", manifest.reference.as_ref().unwrap()).unwrap();
        let page = reference::markdown(&manifest);
        for part in ["mode **simulated**", "- Gap: ", "## Facts", "Tags: "] {
            assert!(page.contains(part), "{page}");
        }
    }
    assert!(build("toaster").is_none());
}

#[tokio::test]
async fn a_write_to_the_register_leaves_its_other_field() {
    let register = rig("register");
    register.write(json!({"label": "run 4"})).await.unwrap();
    assert_eq!(register.value("value").await, 0);
    register.write(json!({"value": -1e9})).await.unwrap();
    assert_eq!(
        json!(register.read().await.unwrap().state),
        json!({"value": -1e9, "label": "run 4"})
    );
}

#[tokio::test]
async fn the_beam_goes_out_with_the_door_or_a_stop_and_never_returns_by_itself() {
    let laser = rig("laser");
    for (door, state) in [
        ("open", InterlockState::Open),
        ("unknown", InterlockState::Unknown),
    ] {
        output(&laser, SET_POWER, json!({"power": 5})).await;
        assert_eq!(laser.value("power").await, 5.0);
        output(&laser, SET_DOOR, json!({"state": door})).await;
        assert_eq!(laser.driver.interlocks().await["door_closed"], state);
        let refused = laser.call(SET_POWER, json!({"power": 5})).await;
        assert!(matches!(
            refused,
            Err(DriverError::Failed(Code::InterlockOpen, _))
        ));
        output(&laser, SET_DOOR, json!({"state": "closed"})).await;
        assert_eq!(laser.value("power").await, 0.0);
    }
    output(&laser, SET_POWER, json!({"power": 100})).await;
    laser.driver.stop().await.unwrap();
    assert_eq!(laser.value("power").await, 0.0);
}

#[tokio::test]
async fn the_stage_arrives_exactly_and_homes() {
    let stage = rig("stage");
    output(&stage, MOVE, json!({"position": 0.3})).await;
    assert_eq!(
        json!(stage.read().await.unwrap().state),
        json!({"position": 0.3, "moving": false})
    );
    output(&stage, "cap.motion.home.v1", json!({})).await;
    assert_eq!(stage.value("position").await, 0.0);
}

#[tokio::test]
async fn a_move_reports_progress_and_if_stopped_does_not_claim_to_have_arrived() {
    let stage = rig("stage");
    let reports = Arc::new(Mutex::new(Vec::new()));
    let seen = reports.clone();
    let execution = Execution::new(CancellationToken::new(), move |progress| {
        seen.lock().extend(progress.percent)
    });
    let command = stage.check(MOVE, json!({"position": 100, "speed": 1}));
    let (moved, stopped) = tokio::join!(stage.driver.execute(&command, &execution), async {
        eventually(async || reports.lock().len() > 1).await;
        assert_eq!(stage.value("moving").await, true);
        output(&stage, "cap.motion.stop.v1", json!({})).await
    });
    assert!(matches!(
        moved,
        Err(DriverError::Failed(Code::OutcomeAborted, _))
    ));
    assert!(reports.lock().is_sorted());
    assert_eq!(
        stage.value("position").await,
        stopped["stopped_position"]["position"]
    );
    assert_eq!(stage.value("moving").await, false);
}

#[tokio::test]
async fn the_temperature_drifts_without_changing_the_state_hash_and_a_stuck_probe_misses_it() {
    let thermo = rig("thermo");
    let (before, measured) = (
        thermo.state_hash().await,
        output(&thermo, MEASURE, json!({})).await,
    );
    eventually(async || thermo.value("temperature").await != measured["temperature"]).await;
    assert_eq!(thermo.state_hash().await, before);
    thermo.inject(Fault::Stuck, true).await;
    assert_eq!(output(&thermo, MEASURE, json!({})).await, measured);
    assert_ne!(output(&thermo, MEASURE, json!({})).await, measured);
}

async fn world_after(seed: u64, steps: &[u64]) -> Rig {
    let world = rig("world");
    output(&world, STEP, json!({})).await;
    assert_eq!(
        world.call(RESET, json!({"seed": seed})).await.unwrap().seed,
        Some(seed)
    );
    for ticks in steps {
        let stepped = output(&world, STEP, json!({"ticks": ticks})).await;
        assert_eq!(stepped["state_hash"], json!(world.state_hash().await));
    }
    world
}

#[tokio::test]
async fn the_world_depends_on_its_seed_and_its_ticks_alone() {
    let world = world_after(7, &[10, 10, 10]).await;
    assert_eq!(world.value("tick").await, 30);
    assert_eq!(
        world.state_hash().await,
        world_after(7, &[1, 29]).await.state_hash().await
    );
    assert_ne!(
        world.value("position").await,
        world_after(8, &[30]).await.value("position").await
    );
}

#[tokio::test]
async fn a_restored_world_goes_on_as_the_original_does() {
    let (original, copy) = (world_after(7, &[500]).await, world_after(1, &[]).await);
    // A snapshot comes back as canonical text.
    let text = json::canonical(&json!({"world": original.read().await.unwrap().state}));
    let mut snapshot: DeviceState = serde_json::from_str(&text).unwrap();
    copy.driver.restore(&snapshot).await.unwrap();
    let step = async |world| output(world, STEP, json!({"ticks": 10_000})).await;
    assert_eq!(step(&copy).await, step(&original).await);

    snapshot.get_mut("world").unwrap()["position"] = json!(1e308);
    assert!(copy.driver.restore(&snapshot).await.is_err());
    assert_eq!(copy.state_hash().await, original.state_hash().await);
}
