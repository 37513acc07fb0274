//! What the driver says came of a command, and what it sent.

use std::path::Path;
use std::sync::Arc;

use fabric_schemas::manifest::{InterlockState, Mode};
use fabric_schemas::{CapabilityId, ResourceId};
use fabric_source::Source;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::fake::{Fake, healthy, healthy_but};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, meter_with, rig};
use crate::faults::FAULT_INJECT;
use crate::rig::{eventually, patiently};
use crate::{Address, DriverError, Execution, Profile};

const LABEL: &str = "[[resource.property]]\nname = 'label'\ntype = 'string'\n\
                     wire = { query = 'LABEL?', set = 'LABEL {value}', ack = 'OK' }";
const REFUSALS: &str = "errors = ['ERR {*}']\nbusy = ['WAIT']";
const FILL: &str = "x-cap.lab.fill.v1";
/// Over when `level` is 0.
const FILLING: &str = r#"
[[resource.action]]
capability = "x-cap.lab.fill.v1"
max_duration_ms = 60000
until = { property = "level", equals = 0, every_ms = 10 }
progress = { output = "filled", of_input = "volume" }
wire = { send = ["FILL {volume}"], ack = "OK" }
input = [{ name = "volume", unit = "mL", limit = { min = 0, max = 9 }, wire.scale = 1000 }]
output = [{ name = "filled", unit = "mL", wire = { query = "FILLED?", scale = 1000 } }]
"#;

#[tokio::test]
async fn a_command_is_sent_once_whatever_the_reply() {
    for (reply, variant) in [
        ("", "Unknown"),
        ("0K\n", "Unknown"),
        ("ERR 5\n", "Failed"),
        ("WAIT\n", "Busy"),
    ] {
        let fake = Fake::on_socket(move |command: &str| match command {
            "LEVEL 1.0" => reply.to_owned(),
            other => healthy(other),
        });
        let fake = fake.await;
        let rig = rig(&fake.address, &[IDENTITY, REFUSALS], METER);
        let error = failure(rig.write(json!({"level": 1})).await);
        assert!(error.starts_with(variant), "{error}");
        assert_eq!(rig.value("level").await, 7.0);
        assert_eq!(fake.count("LEVEL 1.0"), 1);
    }
}

#[tokio::test]
async fn a_command_without_acknowledgement_counts_only_if_the_instrument_answers_after_it() {
    let mut is_alive = true;
    let fake = Fake::on_socket(move |command: &str| {
        is_alive &= command != "LEVEL 3.0";
        match command {
            "ID?" if is_alive => healthy(command),
            "LEVEL 2.0" => "ERR 5\n".into(),
            _ => String::new(),
        }
    });
    let fake = fake.await;
    let unacknowledged = METER.replace("wire.ack = \"OK\"", "");
    let rig = rig(&fake.address, &[IDENTITY, REFUSALS], &unacknowledged);
    rig.write(json!({"level": 1})).await.unwrap();
    assert!(failure(rig.write(json!({"level": 2})).await).starts_with("Failed"));
    assert!(failure(rig.write(json!({"level": 3})).await).starts_with("Unknown"));
}

#[tokio::test]
async fn half_a_write_is_never_reported_as_nothing_done() {
    let fake = Fake::on_socket(healthy_but(&[("LABEL a", "WAIT\n")])).await;
    let rig = rig(&fake.address, &[NO_TIMEOUT, REFUSALS], &meter_with(LABEL));
    let error = failure(rig.write(json!({"label": "a", "level": 1})).await);
    assert!(error.starts_with("Failed"), "{error}");
    assert!(error.contains("1 of 2 commands took effect"), "{error}");
}

#[tokio::test]
async fn input_that_cannot_be_sent_faithfully_sends_nothing() {
    let fake = Fake::on_socket(healthy).await;
    let text = [NO_TIMEOUT, r#"send_terminator = "END""#];
    let rig = rig(&fake.address, &text, &meter_with(LABEL));
    for label in [
        "a\nOFF", "a\rOFF", "a;OFF", "a\" 1", "a\0", "a\u{85}", "aENDOFF", "",
    ] {
        let outcome = rig.write(json!({"level": 1, "label": label})).await;
        assert!(failure(outcome).starts_with("Invalid"), "{label:?}");
    }
    assert_eq!(fake.heard(), [""; 0]);
}

#[tokio::test]
async fn a_stop_overtakes_an_unanswered_command_and_all_that_wait_behind_it() {
    let fake = Fake::on_socket(healthy_but(&[("LEVEL 1.0", "")])).await;
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], METER);
    let (unanswered, _) = rig.start(CapabilityId::CONFIGURE, json!({"level": 1}));
    fake.await_command("LEVEL 1.0").await;
    let (level, waiting, stopped) = patiently(async {
        tokio::join!(biased; rig.value("level"), rig.write(json!({"level": 2})), rig.driver.stop())
    })
    .await;
    assert_eq!(stopped, Ok(()));
    assert_eq!(waiting, Err(DriverError::Cancelled));
    assert_eq!(level, 7.0);
    assert!(failure(unanswered.await.unwrap()).starts_with("Unknown"));
    let sent = ["ID?", "LEVEL 1.0", "OFF", "ID?", "OFF", "LEVEL?"];
    assert_eq!(fake.heard(), sent);
}

#[tokio::test]
async fn every_stop_command_goes_out_though_the_first_is_unanswered() {
    let fake = Fake::on_socket(healthy_but(&[("OFF", "")])).await;
    let two = METER.replace(r#"["OFF"]"#, r#"["OFF", "VENT"]"#);
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &two);
    tokio::select! {
        stopped = rig.driver.stop() => panic!("{stopped:?}"),
        () = fake.await_command("VENT") => {}
    }
}

#[tokio::test]
async fn a_stop_fails_unless_the_instrument_shows_its_safe_state() {
    let fake = Fake::on_socket(healthy).await;
    for (safe, is_reached) in [("safe = 7", true), ("safe = 0", false)] {
        let meter = METER.replace("unit = \"V\"", &format!("unit = \"V\"\n{safe}"));
        let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter);
        match rig.driver.stop().await {
            Ok(()) => assert!(is_reached),
            Err(error) => assert_eq!(error.to_string(), "after the stop, level is 7.0, not 0"),
        }
    }
}

#[tokio::test]
async fn a_long_action_reports_progress_and_outlasts_a_garbled_poll() {
    let mut levels = ["1\n", "?\n", "1\n", "0\n"].into_iter();
    let mut filled = ["1000\n", "3000\n", "4000\n", "4000\n"].into_iter();
    let fake = Fake::on_socket(move |command: &str| match command {
        "LEVEL?" => levels.next().unwrap().into(),
        "FILLED?" => filled.next().unwrap().into(),
        other => healthy(other),
    });
    let fake = fake.await;
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter_with(FILLING));
    let percents = Arc::new(Mutex::new(Vec::new()));
    let reported = percents.clone();
    let execution = Execution::new(CancellationToken::new(), move |progress| {
        reported.lock().extend(progress.percent);
    });
    let command = rig.check(FILL, json!({"volume": 4}));
    let output = rig.driver.execute(&command, &execution).await.unwrap();
    assert_eq!(output.value, json!({"filled": 4.0}));
    assert_eq!(*percents.lock(), [25.0, 75.0]);
    assert_eq!(fake.count("FILL 4000"), 1);
}

#[tokio::test]
async fn an_action_cut_short_by_a_stop_or_a_reset_is_not_complete() {
    let folder = tempfile::tempdir().unwrap();
    let port = folder.path().join("port");
    let fake = Fake::on_pty(&port, healthy_but(&[("FILLED?", "1\n")]));
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter_with(FILLING));

    let (filling, _) = rig.start(FILL, json!({"volume": 1}));
    fake.await_command("FILLED?").await;
    rig.driver.stop().await.unwrap();
    assert_eq!(filling.await.unwrap(), Err(DriverError::Cancelled));

    let polls = fake.count("FILLED?");
    let (filling, _) = rig.start(FILL, json!({"volume": 2}));
    eventually(async || fake.count("FILLED?") > polls).await;
    fake.unplug().await;
    let _idle = Fake::on_pty(&port, healthy_but(&[("LEVEL?", "0\n"), ("FILLED?", "0\n")]));
    assert!(failure(patiently(filling).await.unwrap()).starts_with("Unknown"));
}

#[tokio::test]
async fn a_measurement_is_stamped_and_only_queries() {
    let fake = Fake::on_socket(healthy).await;
    let measure = "[[resource.action]]\ncapability = 'cap.measure.voltage.v1'\n\
                   output = [{ name = 'voltage', unit = 'V', wire.query = 'LEVEL?' }]";
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter_with(measure));
    let output = rig.call("cap.measure.voltage.v1", json!({})).await.unwrap();
    assert_eq!(output.value["voltage"], 7.0);
    assert!(output.value["sampled_at"].is_string());
    assert_eq!(fake.heard(), ["LEVEL?"]);
}

#[tokio::test]
async fn an_interlock_is_closed_only_on_its_exact_word() {
    let door = "[[interlock]]\nname = 'door'\nsummary = 'The door is shut.'\n\
                required_for = ['cap.device.configure.v1']\n\
                wire = { query = 'DOOR?', words = { closed = '1', open = '0' } }";
    for (reply, state) in [
        ("1\n", InterlockState::Closed),
        ("0\n", InterlockState::Open),
        ("ERR 1\n", InterlockState::Unknown),
    ] {
        let fake = Fake::on_socket(|_: &str| reply.to_owned()).await;
        let rig = rig(&fake.address, &[NO_TIMEOUT], &meter_with(door));
        assert_eq!(rig.driver.interlocks().await["door"], state);
    }
}

#[tokio::test]
async fn a_model_resource_never_reaches_the_instrument() {
    let fake = Fake::on_socket(healthy).await;
    let model = "[[resource]]\nname = 'valve'\nkind = 'actuation.valve'\nauthority = 'model'\n\
                 property = [{ name = 'open', type = 'boolean', initial = false, safe = false }]";
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter_with(model));
    assert_eq!(rig.driver.description().mode, Mode::Hybrid);
    let (configure, valve) = (CapabilityId::CONFIGURE, ResourceId::literal("valve"));
    let binding = (rig.contract).resolve(&CapabilityId::literal(configure), Some(&valve));
    let command = binding.unwrap().check(json!({"open": true})).unwrap();
    let state = async || Value::from(rig.driver.read(&valve).await.unwrap().state);

    let execution = Execution::unattended();
    rig.driver.execute(&command, &execution).await.unwrap();
    assert_eq!(state().await, json!({"open": true}));
    rig.driver.stop().await.unwrap();
    assert_eq!(state().await, json!({"open": false}));
    assert_eq!(fake.heard(), ["OFF"]);
}

#[test]
fn only_a_simulated_device_has_test_hooks_and_no_mode_is_a_fallback() {
    let profile = Profile::load("psu", Path::new("")).unwrap();
    let has_hook = |mode| {
        let driver = profile
            .driver(Address::Serial("/absent".into()), mode)
            .ok()?;
        let mut bindings = driver.description().capabilities.iter();
        Some(bindings.any(|binding| binding.capability_id == FAULT_INJECT))
    };
    let modes = [Mode::Simulated, Mode::Hardware, Mode::Hybrid, Mode::Replay];
    assert_eq!(modes.map(has_hook), [Some(true), Some(false), None, None]);
}

#[test]
fn a_description_has_the_profile_s_safe_values_and_what_becomes_of_an_abandoned_output() {
    let psu = Profile::load("psu", Path::new("")).unwrap();
    let additions = |profile: &Profile| json!(profile.description(Mode::Hardware).unwrap().fabric);
    let safe_values = json!({"output": {"enabled": false}});
    assert_eq!(additions(&psu)["safe_values"], safe_values);
    let text = format!("when_abandoned = 'hold'\n{}", psu.text());
    let holding = Profile::parse(&Source::new("psu.toml", &text)).unwrap();
    assert_eq!(additions(&holding)["when_abandoned"], "hold");
}
