//! A property that cannot be read is `BAD` alone, and holds nothing else up.

use std::collections::BTreeSet;

use fabric_schemas::ResourceId;
use fabric_schemas::manifest::{InterlockState, Quality};
use serde_json::{Value, json};

use super::fake::{Fake, healthy, healthy_but};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, meter_with, played, rig};
use crate::rig::{Rig, patiently};
use crate::{DriverError, Sample};

const SHORT_TIMEOUT: &str = "timeout_ms = 700";
const MEASURED: &str = "[[resource.property]]\nname = 'volts'\nunit = 'V'\nwire.query = 'READ?'";

async fn read_briefly(rig: &Rig, needed: &[&str]) -> Sample {
    let needed: BTreeSet<_> = needed.iter().map(ToString::to_string).collect();
    let main = ResourceId::literal("main");
    rig.driver.read_briefly(&main, &needed, None).await.unwrap()
}

#[tokio::test]
async fn a_silent_property_is_bad_alone_and_commands_do_not_wait_for_it() {
    let case = async |identity: &str| {
        let mut is_on = false;
        let fake = Fake::on_socket(move |command: &str| {
            is_on |= command == "LEVEL 1.0";
            match command {
                "READ?" if is_on => "0.5\n".into(),
                "READ?" => String::new(),
                other => healthy(other),
            }
        });
        let fake = fake.await;
        let rig = rig(
            &fake.address,
            &[identity, SHORT_TIMEOUT],
            &meter_with(MEASURED),
        );
        for _ in 0..5 {
            let sample = read_briefly(&rig, &["level"]).await;
            assert_eq!(sample.quality, [("volts".to_owned(), Quality::Bad)].into());
            assert!(sample.reasons["volts"].contains("did not answer \"READ?\""));
            assert_eq!(
                Value::from(sample.state),
                json!({"level": 7.0, "volts": null})
            );
        }
        rig.driver.stop().await.unwrap();
        assert_eq!(fake.count("READ?"), 2);

        rig.write(json!({"level": 1})).await.unwrap();
        assert_eq!(rig.value("volts").await, 0.5);
        assert_eq!(read_briefly(&rig, &[]).await.state["volts"], 0.5);
    };
    tokio::join!(case(IDENTITY), case(""));
}

#[tokio::test]
async fn an_instrument_that_answers_nothing_is_away_and_not_all_bad() {
    let fake = Fake::on_socket(|_: &str| String::new()).await;
    let rig = rig(&fake.address, &["timeout_ms = 100"], &meter_with(MEASURED));
    for _ in 0..3 {
        assert!(matches!(rig.read().await, Err(DriverError::Unreachable(_))));
    }
}

#[tokio::test]
async fn a_silent_property_gives_way_to_an_interlock() {
    let fake = Fake::on_socket(healthy_but(&[("READ?", ""), ("DOOR?", "1\n")])).await;
    let door = "[[interlock]]\nname = 'door'\nsummary = 'The door is shut.'\n\
                required_for = ['cap.device.configure.v1']\n\
                wire = { query = 'DOOR?', words = { closed = '1', open = '0' } }";
    let entries = meter_with(&format!("{MEASURED}\n{door}"));
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &entries);
    let interlocks = async {
        fake.await_command("READ?").await;
        rig.driver.interlocks().await
    };
    let (sample, interlocks) = patiently(async { tokio::join!(rig.read(), interlocks) }).await;
    assert_eq!(interlocks["door"], InterlockState::Closed);
    assert_eq!(sample.unwrap().state["volts"], Value::Null);
}

#[tokio::test]
async fn a_listed_a_refused_or_a_garbled_reply_is_bad_alone() {
    for (reply, volts, why) in [
        ("-999.0\n", None, "it has no value"),
        ("-9.99E+02\n", None, "it has no value"),
        ("OPEN\n", None, "it has no value"),
        ("ERR 7\n", None, "refused"),
        ("1.2.3\n", None, "not a number"),
        ("-9990\n", Some(-999.0), ""),
    ] {
        let fake = Fake::on_socket(move |command: &str| match command {
            "READ?" => reply.to_owned(),
            other => healthy(other),
        });
        let fake = fake.await;
        let listed = format!("{MEASURED}\nwire.scale = 10\nwire.no_value = [-999, 'OPEN']");
        let text = [IDENTITY, NO_TIMEOUT, "errors = ['ERR {*}']"];
        let sample = rig(&fake.address, &text, &meter_with(&listed)).read().await;
        let sample = sample.unwrap();
        assert_eq!(sample.state["level"], 7.0);
        assert_eq!(sample.state["volts"].as_f64(), volts, "{reply}");
        assert_eq!(sample.quality.len(), usize::from(volts.is_none()));
        assert!(
            sample.reasons.values().all(|it| it.contains(why)),
            "{reply}"
        );
    }
}

#[tokio::test]
async fn another_query_says_whether_a_reading_is_valid_both_before_and_after_it() {
    let kelvin = "[[resource.property]]\nname = 'sample'\nunit = 'K'\nwire.query = 'KRDG? A'\n\
                  wire.valid = { query = 'RDGST? A', bits_clear = 0xF1, means = 'no sensor' }";
    for (statuses, value, asked) in [
        (["000", "002"], Some(0.0), 1),
        (["128", "000"], None, 0),
        (["000", "128"], None, 1),
    ] {
        let mut replies = statuses.into_iter();
        let fake = Fake::on_socket(move |command: &str| match command {
            "RDGST? A" => format!("{}\n", replies.next().unwrap()),
            "KRDG? A" => "+00.0000\n".into(),
            other => healthy(other),
        });
        let fake = fake.await;
        let rig = rig(&fake.address, &[NO_TIMEOUT], &meter_with(kelvin));
        let sample = rig.read().await.unwrap();
        assert_eq!(sample.state["sample"].as_f64(), value, "{statuses:?}");
        assert!((sample.reasons.values()).all(|it| it.ends_with("\"128\": no sensor")));
        assert_eq!(fake.count("KRDG? A"), asked);
    }
}

#[tokio::test]
async fn a_flag_in_a_reply_spoils_only_its_value_and_not_the_stop() {
    let alicat = r#"
        [[resource]]
        name = "main"
        kind = "lab.flow"
        [[resource.property]]
        name = "flow"
        unit = "L/min"
        wire = { query = "A", reply = "A {number} {number} {number} {value:number} {*}", no_value = ["{*} MOV{*}"] }
        [[resource.property]]
        name = "setpoint"
        unit = "L/min"
        safe = 0
        wire = { query = "A", reply = "A {number} {number} {number} {number} {value:number} {*}" }
        [[resource.property]]
        name = "gas"
        type = "string"
        wire = { query = "A", reply = "A {number} {number} {number} {number} {number} {value:word}{*}" }
        [stop]
        safe_state = "The valve is shut."
        wire = { send = ["AS0"], ack = "A {*}" }
    "#;
    let transcript = r"
        > A\n
        < A +014.46 +026.54 +010.02 +010.02 010.00     Air MOV\n
        ! AS0\n
        < A +014.46 +026.54 +010.02 +010.02 000.00     Air MOV\n
        > A\n
        < A +014.46 +026.54 +010.02 +010.02 000.00     Air MOV\n
    ";
    let (rig, _instrument) = played(transcript, &[NO_TIMEOUT], alicat).await;
    let state = Value::from(rig.read().await.unwrap().state);
    assert_eq!(state, json!({"flow": null, "setpoint": 10.0, "gas": "Air"}));
    rig.driver.stop().await.unwrap();
}

#[tokio::test]
async fn a_bad_value_closes_no_interlock_and_confirms_no_stop() {
    let replies = &[("LEVEL?", "0\n"), ("DOOR?", "1\n"), ("FAULT?", "4\n")];
    let fake = Fake::on_socket(healthy_but(replies)).await;
    let valid = "wire.valid = { query = 'FAULT?', equals = 0 }";
    let door = format!(
        "[[interlock]]\nname = 'door'\nsummary = 'The door is shut.'\n\
         required_for = ['cap.device.configure.v1']\n\
         wire.query = 'DOOR?'\nwire.words = {{ closed = '1', open = '0' }}\n{valid}"
    );
    let meter = METER.replace("unit = \"V\"", &format!("unit = 'V'\nsafe = 0\n{valid}"));
    let meter = format!("{meter}latency_ms = 60\n{door}");
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter);
    assert_eq!(
        rig.driver.interlocks().await["door"],
        InterlockState::Unknown
    );
    assert!(failure(rig.driver.stop().await).contains("level is BAD"));
}
