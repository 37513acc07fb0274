//! Steps, tables, scales that the instrument gives, failing states, and arrays.

use fabric_schemas::manifest::Mode;
use fabric_schemas::{CapabilityId, Code, Digest, MhsError};
use fabric_source::Source;
use serde_json::{Value, json};

use super::fake::{Fake, healthy, healthy_but};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, meter_with, played, profile_text, rig};
use crate::rig::{Rig, patiently};
use crate::transcript::{Playback, Transcript, escape};
use crate::{DriverError, Profile};

const CAPTURE: &str = "x-cap.lab.capture.v1";
const DOSE: &str = "x-cap.lab.dose.v1";

fn refusal(rig: &Rig, patch: Value) -> MhsError {
    let configure = CapabilityId::literal(CapabilityId::CONFIGURE);
    let binding = rig.contract.resolve(&configure, None).unwrap();
    binding.check(patch).unwrap_err()
}

#[tokio::test]
async fn noise_is_not_a_finer_step_and_a_refusal_names_the_values_that_pass() {
    let fake = Fake::on_socket(healthy).await;
    let meter = METER.replace("max = 500", "max = 30.05");
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);
    rig.write(json!({"level": 20.200000000000003}))
        .await
        .unwrap();
    assert_eq!(fake.heard(), ["LEVEL 20.2"]);
    let between = refusal(&rig, json!({"level": 20.25}));
    assert_eq!(between.code, Code::InputInvalid);
    assert!(
        between.message.ends_with("are 20.2 V and 20.3 V"),
        "{between}"
    );
    let at_the_limit = refusal(&rig, json!({"level": 30.04}));
    assert_eq!(at_the_limit.details["nearest"], json!([30]));
}

#[tokio::test]
async fn a_profile_may_round_and_limits_apply_to_what_is_sent() {
    let fake = Fake::on_socket(healthy).await;
    let meter = METER.replace("max = 500 }", "max = 30.07 }\nwire.round = true");
    let meter = meter.replace("wire.decimals", "wire.no_value = [0]\nwire.decimals");
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);
    rig.write(json!({"level": 20.25})).await.unwrap();
    assert_eq!(
        refusal(&rig, json!({"level": 30.06})).code,
        Code::EnvelopeViolation
    );
    assert!(failure(rig.write(json!({"level": 0.04})).await).starts_with("Invalid"));
    assert_eq!(fake.heard(), ["LEVEL 20.3"]);
}

#[tokio::test]
async fn a_step_with_no_end_of_digits_in_the_declared_unit_can_be_sent() {
    let fake = Fake::on_socket(healthy).await;
    let meter = METER.replace("wire.decimals", "wire.scale = 0.06\nwire.decimals");
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);
    let nearest = refusal(&rig, json!({"level": 51})).details["nearest"].clone();
    for value in nearest.as_array().unwrap() {
        rig.write(json!({"level": value})).await.unwrap();
    }
    assert_eq!(fake.heard(), ["LEVEL 3.0", "LEVEL 3.1"]);
}

#[tokio::test]
async fn a_table_gives_a_code_its_number_both_ways_and_limits_apply_to_the_number() {
    let fake = Fake::on_socket(healthy_but(&[("LEVEL?", "+17\n")])).await;
    let table = "wire.table = { 16 = 0.0005, 17 = 0.001, 18 = 0.002, 26 = 1000 }";
    let meter = METER.replace("wire.decimals = 1", table);
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);
    assert_eq!(rig.value("level").await, 0.001);
    rig.write(json!({"level": 0.002})).await.unwrap();
    assert_eq!(fake.count("LEVEL 18"), 1);
    assert_eq!(
        refusal(&rig, json!({"level": 1000})).code,
        Code::EnvelopeViolation
    );
    let between = refusal(&rig, json!({"level": 0.0007}));
    assert_eq!(between.details["nearest"], json!([0.0005, 0.001]));
}

#[tokio::test]
async fn registers_give_a_value_its_power_of_ten_a_lack_of_one_and_an_array() {
    let transcript = r"
        @ modbus-tcp
        > \x00\x00\x00\x00\x00\x06\x01\x03\x00\x00\x00\x01
        < \x00\x00\x00\x00\x00\x05\x01\x03\x02\x30\x39
        > \x00\x00\x00\x00\x00\x06\x01\x03\x00\x01\x00\x01
        < \x00\x00\x00\x00\x00\x05\x01\x03\x02\xFF\xFD
        > \x00\x00\x00\x00\x00\x06\x01\x03\x00\x02\x00\x01
        < \x00\x00\x00\x00\x00\x05\x01\x03\x02\xFC\x19
        > \x00\x00\x00\x00\x00\x06\x01\x03\x00\x03\x00\x01
        < \x00\x00\x00\x00\x00\x03\x01\x83\x02
        > \x00\x00\x00\x00\x00\x06\x01\x03\x00\x08\x00\x03
        < \x00\x00\x00\x00\x00\x09\x01\x03\x06\x00\x01\xFF\xFF\x00\x03
    ";
    let text = r#"
        version = 1
        name = "gauge"
        title = "Gauge"
        risk = "R0"
        modbus = { unit = 1, numbering = "from_0", timeout_ms = 120000 }
        [[resource]]
        name = "main"
        kind = "sensor"
        property = [
          { name = "flow", unit = "L/min", wire = { query = "holding 0", as = "uint16", times = { query = "holding 1", as = "int16", power_of_ten = true } } },
          { name = "probe", unit = "Cel", wire = { query = "holding 2", as = "int16", scale = 10, no_value = [-999] } },
          { name = "option", unit = "V", wire = { query = "holding 3", as = "int16" } },
          { name = "zones", type = "array", unit = "Cel", wire = { query = "holding 8 count 3", as = "int16", scale = 10 } },
        ]
    "#;
    let transcript = Transcript::parse(&Source::new("gauge.txt", transcript)).unwrap();
    let gauge = Playback::on_socket(transcript, "127.0.0.1:0", |_| {})
        .await
        .unwrap();
    let profile = Profile::parse(&Source::new("gauge.toml", text)).unwrap();
    let rig = Rig::new(
        profile
            .driver(gauge.address.clone(), Mode::Hardware)
            .unwrap(),
    );
    let state = json!({"flow": 12.345, "probe": null, "option": null, "zones": [0.1, -0.1, 0.3]});
    assert_eq!(
        Value::from(patiently(rig.read()).await.unwrap().state),
        state
    );
    let recorded = rig.call("cap.sensing.read.v1", json!({})).await.unwrap();
    assert_eq!(recorded.value["values"], state);
}

#[tokio::test]
async fn a_scale_that_the_instrument_gives_holds_for_writes_and_must_not_change_meanwhile() {
    let transcript = r"
        > POINT?\n
        < -1\n
        > POINT?\n
        < -2\n
        > LEVEL?\n
        < 1234\n
        ! LEVEL 2020\n
        < OK\n
    ";
    let scaled = "wire.decimals = 0\nwire.times = { query = 'POINT?', power_of_ten = true }";
    let meter = METER.replace("wire.decimals = 1", scaled);
    let (rig, instrument) = played(transcript, &[NO_TIMEOUT], &meter).await;
    assert!(rig.read().await.unwrap().reasons["level"].contains("changed its scale"));
    assert_eq!(rig.value("level").await, 12.34);
    let between = failure(rig.write(json!({"level": 20.205})).await);
    assert!(between.contains("nearest are 20.2 and 20.21"), "{between}");
    patiently(rig.write(json!({"level": 20.200000000000003})))
        .await
        .unwrap();
    assert_eq!(instrument.unused(), [""; 0]);
}

const READ_SCALE: &str = "wire.decimals = 0\nwire.times = { query = 'GAIN?' }";

/// Its gain is 0.1 until it is sent `RANGE 1`, and then 10.
async fn with_two_ranges() -> Fake {
    let mut gain = "0.1\n";
    let script = move |command: &str| {
        match command {
            "GAIN?" => return gain.to_owned(),
            "RANGE 0" => gain = "0.1\n",
            "RANGE 1" => gain = "10\n",
            _ => {}
        }
        healthy(command)
    };
    Fake::on_socket(script).await
}

#[tokio::test]
async fn a_value_is_not_sent_in_a_scale_that_the_command_before_it_has_changed() {
    let range = "[[resource.property]]\nname = 'high'\ntype = 'boolean'\n\
                 wire = { query = 'RANGE?', set = 'RANGE {value}', ack = 'OK' }\n\
                 [[resource.property]]";
    let action = format!(
        "[[resource.action]]\ncapability = '{DOSE}'\n\
         wire = {{ send = ['RANGE 0', 'DOSE {{volume}}'], ack = 'OK' }}\n\
         [[resource.action.input]]\nname = 'volume'\nunit = 'uL'\n\
         limit = {{ min = 0, max = 500 }}\n{READ_SCALE}"
    );
    let meter = meter_with(&action).replace("wire.decimals = 1", READ_SCALE);
    let meter = meter.replace("[[resource.property]]", range);
    let fake = with_two_ranges().await;
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);

    let patch = json!({"high": true, "level": 400});
    let changed = failure(rig.write(patch.clone()).await);
    assert!(changed.contains("level had another scale"), "{changed}");
    rig.write(patch).await.unwrap();
    assert_eq!((fake.count("LEVEL 4000"), fake.count("LEVEL 40")), (0, 1));

    let changed = failure(rig.call(DOSE, json!({"volume": 20})).await);
    assert!(changed.contains("volume had another scale"), "{changed}");
    rig.call(DOSE, json!({"volume": 20})).await.unwrap();
    assert_eq!((fake.count("DOSE 2"), fake.count("DOSE 200")), (0, 1));
}

#[tokio::test]
async fn the_scale_of_a_write_is_read_after_the_commands_that_go_before_it() {
    let keys = format!("{READ_SCALE}\nwire.before = [{{ to = 'RANGE 1', ack = 'OK' }}]");
    let meter = METER.replace("wire.decimals = 1", &keys);
    let fake = with_two_ranges().await;
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);
    rig.write(json!({"level": 400})).await.unwrap();
    assert_eq!((fake.count("LEVEL 4000"), fake.count("LEVEL 40")), (0, 1));
}

const PUMP: &str = r#"
[[resource.property]]
name = "status"
type = "string"
wire = { query = "S?", words = { idle = "S", paused = "P", running = "I", jammed = "J" } }

[[resource.action]]
capability = "x-cap.lab.dose.v1"
max_duration_ms = 60000
progress = { output = "dosed", of_input = "volume" }
wire = { send = ["RUN {volume}"], ack = "OK" }
input = [{ name = "volume", unit = "uL", limit = { min = 0, max = 900 } }]
output = [{ name = "dosed", unit = "uL", wire.query = "DIS?" }]

[resource.action.until]
property = "status"
equals = ["idle", "paused"]
every_ms = 10
fails = [
  "jammed",
  { reply = "{*}A?S", means = "the motor stalled" },
  { query = "ERR?", bits_set = 4, means = "it hit its end stop" },
]
"#;

#[tokio::test]
async fn a_failing_state_ends_an_action_at_once_with_its_name_and_the_amount() {
    for (status, errors, named) in [
        ("00A?S", "0", "the motor stalled"),
        ("J", "0", r#"status is "jammed""#),
        ("P", "6", "it hit its end stop"),
    ] {
        let transcript = format!(
            "! RUN 600\\n\n< OK\\n\n> S?\\n\n< I\\n\n> S?\\n\n< {status}\\n\n> S?\\n\n< S\\n\n\
             > ERR?\\n\n< 0\\n\n> ERR?\\n\n< {errors}\\n\n> DIS?\\n\n< 100\\n\n> DIS?\\n\n< 140\\n"
        );
        let (rig, _pump) = played(&transcript, &[NO_TIMEOUT], &meter_with(PUMP)).await;
        let error = failure(patiently(rig.call(DOSE, json!({"volume": 600}))).await);
        assert!(
            error.starts_with("Failed") && error.contains(named),
            "{error}"
        );
        assert!(error.contains("dosed was"), "{error}");
        let command = rig.check(DOSE, json!({"volume": 600}));
        let so_far = patiently(rig.driver.outputs_so_far(&command)).await;
        assert_eq!(Value::from(so_far), json!({"dosed": 140.0}));
    }
}

#[tokio::test]
async fn an_alarm_that_comes_only_once_fails_the_action_whoever_gets_it() {
    let replies = &[
        ("S?", "I\n"),
        ("DIS?", "5\n"),
        ("ERR?", "0\n"),
        ("LEVEL?", "00A?S\n"),
    ];
    let fake = Fake::on_socket(healthy_but(replies)).await;
    let text = [IDENTITY, NO_TIMEOUT, "errors = ['{*}A?{*}']"];
    let rig = rig(&fake.address, &text, &meter_with(PUMP));
    let (dosing, _) = rig.start(DOSE, json!({"volume": 600}));
    fake.await_command("DIS?").await;
    rig.read().await.unwrap();
    assert!(failure(patiently(dosing).await.unwrap()).contains("the motor stalled"));
}

/// A scope with no stop, whose capture has these outputs.
fn scope(outputs: &str) -> String {
    format!(
        "[[resource]]\nname = 'main'\nkind = 'lab.scope'\n\
         property = [{{ name = 'trace', type = 'array', unit = 'V', wire.query = 'CURV?' }}]\n\
         [[resource.action]]\ncapability = '{CAPTURE}'\nrisk = 'R0'\noutput = [{outputs}]"
    )
}

fn block(numbers: impl Iterator<Item = i16>) -> String {
    let bytes: Vec<_> = numbers.flat_map(i16::to_be_bytes).collect();
    format!("#8{:08}{}", bytes.len(), escape(&bytes, true))
}

#[tokio::test]
async fn a_list_of_numbers_is_an_array_with_its_unit_and_is_read_only_when_asked_for() {
    let numbers: Vec<_> = (0..2048).map(|index| f64::from(index) / 8.0).collect();
    let listed = Vec::from_iter(numbers.iter().map(f64::to_string)).join(",");
    let fake = Fake::on_socket(move |command: &str| match command {
        "CURV?" => format!("{listed}\n"),
        "DATA?" => "1,10,2,9.9E37,3,30\n".into(),
        other => healthy(other),
    });
    let fake = fake.await;
    let outputs = "{ name = 'amps', type = 'array', unit = 'A', \
                   wire = { query = 'DATA?', column = 2, columns = 2, scale = 100 } }";
    let rig = rig(&fake.address, &[NO_TIMEOUT], &scope(outputs));
    let resource = &rig.driver.description().resources[0];
    assert_eq!(
        resource.state_schema["properties"]["trace"]["x-mhs-unit"],
        "V"
    );
    let brief = rig
        .driver
        .read_briefly(&resource.resource_id, &[].into(), None)
        .await;
    assert!(brief.unwrap().state.is_empty() && fake.heard().is_empty());
    assert_eq!(rig.value("trace").await, json!(numbers));
    rig.state_hash().await;
    let captured = rig.call(CAPTURE, json!({})).await.unwrap().value;
    assert_eq!(captured, json!({"amps": [0.1, null, 0.3]}));
}

#[tokio::test]
async fn two_blocks_of_one_reply_are_scaled_and_large_ones_become_typed_artifacts() {
    let outputs = "{ name = 'first', type = 'array', unit = 'V', wire = { query = 'BOTH?', \
                     reply = '{value:block};{block}', binary = 'int16', \
                     minus = { query = 'YOFF?' }, times = { query = 'YMULT?' }, add = 1 } },\n\
                   { name = 'second', type = 'array', unit = 'mA', wire = { query = 'BOTH?', \
                     reply = '{block};{value:block}', binary = 'int16' } }";
    let capture = async |count: i16| {
        let (first, second) = (block(0..count), block((-count..0).rev()));
        let transcript = format!(
            "> YOFF?\\n\n< 2\\n\n> YMULT?\\n\n< 4E-3\\n\n> BOTH?\\n\n< {first};{second}\\n"
        );
        let (rig, _scope) = played(&transcript, &[NO_TIMEOUT], &scope(outputs)).await;
        let output = patiently(rig.call(CAPTURE, json!({}))).await.unwrap();
        let binding = rig
            .contract
            .resolve(&CAPTURE.parse().unwrap(), None)
            .unwrap();
        binding.check_output(&output.value).unwrap();
        assert!(binding.long_running && binding.cancellable);
        output
    };
    let small = json!({"first": [0.992, 0.996, 1.0], "second": [-1.0, -2.0, -3.0]});
    assert_eq!(capture(3).await, small.into());

    let large = capture(20_000).await;
    let [first, second] = &large.artifacts[..] else {
        panic!("{:?}", large.value)
    };
    assert_eq!(
        large.value["first_ref"],
        Digest::of_bytes(&first.bytes.read(0, usize::MAX).unwrap()).to_string()
    );
    assert_eq!(second.name, "second.npy");
    assert_eq!(second.media_type, "application/x-npy; unit=\"mA\"");
    let second = second.bytes.read(0, usize::MAX).unwrap();
    let (header, data) = second.split_at(128);
    assert!(String::from_utf8_lossy(header).contains("'shape': (20000,)"));
    assert_eq!(data.len(), 8 * 20_000);
    assert_eq!(data[data.len() - 8..], (-20_000f64).to_le_bytes());
}

#[tokio::test]
async fn a_measurement_that_is_cancelled_or_never_comes_is_no_unknown_outcome() {
    let fake = Fake::on_socket(healthy_but(&[("FETCH?", "")])).await;
    let slow = |keys: &str, timeout_ms: u32| {
        let action = format!(
            "[[resource.action]]\ncapability = '{CAPTURE}'\n{keys}\noutput = [{{ name = 'mean', \
             unit = 'V', wire = {{ query = 'FETCH?', timeout_ms = {timeout_ms} }} }}]"
        );
        rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter_with(&action))
    };
    let waiting = slow("", 3_600_000);
    let (measuring, cancel) = waiting.start(CAPTURE, json!({}));
    fake.await_command("FETCH?").await;
    cancel.cancel();
    assert_eq!(
        patiently(measuring).await.unwrap(),
        Err(DriverError::Cancelled)
    );
    drop(waiting);

    let triggered = slow("wire = { send = ['INIT'], ack = 'OK' }", 50);
    let error = failure(patiently(triggered.call(CAPTURE, json!({}))).await);
    assert!(error.starts_with("Failed"), "{error}");
}

#[tokio::test]
async fn an_instrument_that_only_measures_needs_no_action_and_no_stop() {
    let fake = Fake::on_socket(healthy).await;
    let gauge = "[[resource]]\nname = 'main'\nkind = 'lab.gauge'\n\
                 property = [{ name = 'level', unit = 'V', wire.query = 'LEVEL?' }]";
    let rig = rig(&fake.address, &[NO_TIMEOUT], gauge);
    assert_eq!(rig.driver.stop().await, Ok(()));
    assert!(rig.driver.description().fabric.only_measures);
    let recorded = rig
        .call("x-cap.labfabric.read.v1", json!({}))
        .await
        .unwrap();
    assert_eq!(recorded.value["values"], json!({"level": 7.0}));

    let tare = "action = [{ capability = 'x-cap.lab.tare.v1', wire.send = ['T'] }]";
    let balance = profile_text(&[], &format!("{gauge}\n{tare}"));
    let parse = |text: &str| Profile::parse(&Source::new("balance.toml", text));
    assert!(
        parse(&balance)
            .unwrap_err()
            .message
            .contains("only_measures")
    );
    let declared = parse(&format!("only_measures = true\n{balance}")).unwrap();
    assert!(
        declared
            .description(Mode::Hardware)
            .unwrap()
            .fabric
            .only_measures
    );
}

#[test]
fn a_mistake_in_what_a_reading_means_is_named() {
    for (keys, advice) in [
        ("wire.valid = { query = 'OK?' }", "this tests nothing"),
        ("wire.valid = { query = 'OK?', equal = 1 }", "`equal`"),
        (
            "wire.valid = { set = 'X', equals = 1 }",
            "no meaning on a condition",
        ),
        ("wire.times = 0", "cannot be 0"),
        ("wire.times = 'GAIN?'", "where to read one"),
        (
            "wire.times = { query = 'G?' }\nwire.round = true",
            "no steps to round to",
        ),
        (
            "wire.table = [1, 2]\nwire.scale = 2",
            "holds the values themselves",
        ),
        ("wire.step = 0", "above 0"),
        ("wire.column = 2", "does not suit"),
        ("type = 'array'", "can only be read"),
    ] {
        let text = profile_text(&[], &METER.replace("wire.decimals = 1", keys));
        let mistakes = Profile::parse(&Source::new("p.toml", &text)).unwrap_err();
        assert!(mistakes.to_string().contains(advice), "{mistakes}");
    }
}

#[test]
fn one_bit_of_a_register_is_not_written_as_if_it_were_the_whole() {
    let parse = |keys: &str| {
        let text = format!(
            "version = 1\nname = 'relays'\ntitle = 'Relays'\nrisk = 'R1'\n\
             [modbus]\nunit = 1\nnumbering = 'from_0'\n\
             [stop]\nsafe_state = 'Off.'\n\
             wire.send = [{{ to = 'holding 5', value = 0, as = 'uint16' }}]\n\
             [[resource]]\nname = 'main'\nkind = 'lab.relays'\n\
             [[resource.property]]\nname = 'third'\ntype = 'boolean'\n\
             wire = {{ query = 'holding 5', set = 'holding 5', as = 'uint16', bits = 4{keys} }}"
        );
        Profile::parse(&Source::new("relays.toml", &text))
    };
    let mistakes = parse("").unwrap_err().to_string();
    assert!(mistakes.contains("other bits"), "{mistakes}");
    parse(", set_words = { true = 4, false = 0 }").unwrap();
}
