//! What someone who writes a profile is told.

use std::path::Path;

use fabric_schemas::manifest::Mode;
use fabric_source::Source;

use crate::Profile;
use crate::profile::BUNDLED_TEXTS;

const PSU: &str = include_str!("../../../profiles/psu.toml");
const PUMP: &str = include_str!("../../../profiles/pump.toml");

/// Each row: what to replace, by what, a piece of the line that is blamed, and of the advice.
fn assert_refused(profile: &str, rows: &[[&str; 4]]) {
    let mut wrong = Vec::new();
    for [from, to, blamed, advice] in rows {
        let text = profile.replacen(from, to, 1);
        let mistake = Profile::parse(&Source::new("p.toml", &text)).err();
        let mut all = (mistake.iter()).flat_map(|first| [first].into_iter().chain(&first.others));
        let advised = all.find(|mistake| mistake.message.contains(advice));
        let line = advised.and_then(|mistake| text.lines().nth(mistake.line? - 1));
        if !line.is_some_and(|line| line.contains(blamed)) {
            wrong.push(format!("{to}: {mistake:?} at {line:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_mistake_in_a_property_names_its_line_and_its_fix() {
    #[rustfmt::skip]
    assert_refused(PSU, &[
        ["version = 1", "version = 2", "version", "upgrade"],
        ["\"Bench power supply\"", "\"\"", "title", "1 to 200"],
        ["instrument.power_supply", "Power Supply", "kind", "lower-case"],
        ["VOLT {value}", "VOLT\u{a0}{value}", "wire.set", "U+00A0"],
        ["risk = \"R1\"", "risk = \"R2\"", "[stop]", "add `physical`"],
        ["wire.set", "wire.sett", "wire.sett", "did you mean `set`"],
        ["max = 12", "maxx = 12", "maxx", "did you mean `max`"],
        ["unit = \"V\"", "unit = \"volts\"", "volts", "UCUM"],
        ["unit = \"V\"", "", "[[resource.property]]", "needs a UCUM `unit`"],
        ["limit = {", "# {", "[[resource.property]]", "has no limit"],
        ["VOLT {value}", "VOLT {valeu}", "valeu", "did you mean `value`"],
        ["VOLT {value}", "VOLT {value", "VOLT {value", "brace"],
        ["VOLT {value}", "VOLT\\n{value}", "VOLT\\n", "one command"],
        ["name = \"enabled\"", "name = \"voltage\"", "[[resource.property]]", "twice"],
        ["unit = \"V\"", "type = \"string\"", "metric", "not a string"],
        ["safe = false", "safe = 0", "safe = 0", "type boolean"],
        ["safe = false", "wire.decimals = 1", "decimals", "does not suit"],
        ["[text]", "[text]\nsend_terminator = '\\r'", "send_terminator", "double quotes"],
        ["[text]", "[text]\nsend_terminator = 'CRLF'", "send_terminator", r#"write "\r\n""#],
        ["[text]", "[text]\nreply_terminator = '<cr>'", "reply_terminator", r#"write "\r""#],
        ["safe = false", "wire.binary = 'i16'", "i16", "allowed: int8, uint8, int16, uint16, int32, uint32, int64, float32, float64"],
        ["safe = false", "wire.binary = 'hex16'", "hex16", "allowed: int8,"],
        ["[stop]", "[[resource.property]]\nname = 'trace'\ntype = 'array'\nunit = 'V'\nwire = { query = 'CURV?', binary = 'int16' }\n[stop]", "CURV?", "{value:block}"],
        ["Labfabric,SIM-PSU", "", "identity", "at least 3"],
        ["latency_ms = 2000", "latency_ms = 0", "latency_ms", "allow more"],
    ]);
}

#[test]
fn a_mistake_in_an_action_names_its_line_and_its_fix() {
    #[rustfmt::skip]
    assert_refused(PUMP, &[
        ["actuation.pump.v1", "actuation.pumps.v1", "pumps", "did you mean `cap.actuation.pump.v1`"],
        ["kind = \"actuation.pump\"", "kind = \"pump\"", "capability", "actuation.pump"],
        ["unit = \"uL/s\"", "unit = \"mL/min\"", "mL/min", "`wire.scale` converts"],
        [" {flow_rate}", "", "[[resource.action.input]]", "would never hear of `flow_rate`"],
        ["property = \"running\"", "property = \"runing\"", "until", "did you mean `running`"],
        [", per = \"rolling_1h\"", "", "budget", "needs `per`"],
        ["reverse = \"REV\"", "reverse = \"FWD\"", "words", "share a word"],
        ["name = \"dispensed_volume\"", "name = \"dispensed_volume\"\nexpect.input = \"flow_rate\"", "expect", "in the unit of"],
        ["[\"STOP\"]", "[]", "[stop]", "add `wire.send`"],
        ["[\"STOP\"]", "\"STOP\"", "\"STOP\"", "expected a list"],
    ]);
}

#[test]
fn what_only_the_contract_objects_to_is_traced_to_its_line() {
    #[rustfmt::skip]
    assert_refused(PSU, &[
        ["min = 0, max = 12", "min = 13, max = 12", "min = 13", "voltage"],
        ["max = 12", "max = nan", "nan", "not finite"],
        ["field = \"tripped\"", "field = \"triped\"", "[[resource.preconditions]]", "triped"],
        ["max_change = 2", "max_change = -2", "slew", "slew"],
        ["\"scpi\"", "\"SCPI!\"", "tags", "SCPI!"],
        ["setpoint.\"\nsource = \"operator\"", "setpoint.\"\nsource = \"vendor_doc\"", "[[fact]]", "ref"],
    ]);
}

#[test]
fn all_mistakes_are_listed_at_once_and_none_that_only_follows_from_another() {
    let keys = [
        ["[text]", "colour = 1\n[text]", "unknown key `colour`"],
        ["wire.set", "wire.sett", "did you mean `set`"],
        ["safe = false", "safe = 0", "type boolean"],
    ];
    let entries = [
        [
            "name = \"voltage\"",
            "nmae = \"voltage\"",
            "did you mean `name`",
        ],
        ["name = \"enabled\"", "", "the key `name` is missing"],
        ["safe_state =", "safe_stat =", "did you mean `safe_state`"],
    ];
    let meanings = [
        ["min = 0, max = 12", "min = 13, max = 12", "voltage"],
        ["max_change = 2", "max_change = -2", "max_change must be"],
        ["latency_ms = 2000", "latency_ms = 0", "allow more"],
    ];
    let in_one_property = [
        ["name = \"voltage\"", "name = \"volt age\"", "a name is"],
        ["unit = \"V\"", "unit = \"volts\"", "UCUM"],
        ["wire.set", "wire.sett", "did you mean `set`"],
    ];
    for edits in [keys, entries, meanings, in_one_property] {
        let edit = |text: String, [from, to, _]: &[&str; 3]| text.replacen(from, to, 1);
        let text = edits.iter().fold(PSU.to_owned(), edit);
        let listed = Profile::parse(&Source::new("p.toml", &text)).unwrap_err();
        let listed = listed.to_string();
        assert_eq!(listed.lines().count(), edits.len(), "{listed}");
        for (line, [.., advice]) in listed.lines().zip(edits) {
            assert!(line.contains(advice), "{listed}");
        }
    }
}

#[test]
fn a_file_saved_on_windows_describes_the_same_device() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in Profile::BUNDLED.into_iter().zip(BUNDLED_TEXTS) {
        let saved = format!("\u{feff}{}", text.replace('\n', " \r\n"));
        std::fs::write(folder.path().join("p.toml"), saved).unwrap();
        let [file, bundled] = ["p.toml", name].map(|at| Profile::load(at, folder.path()).unwrap());
        assert_eq!(*file.name(), name);
        let mode = Mode::Hardware;
        assert_eq!(file.description(mode), bundled.description(mode));
    }
}

#[test]
fn a_missing_profile_lists_the_bundled_ones() {
    let mistake = Profile::load("julaboo", Path::new("")).unwrap_err();
    assert!(
        mistake
            .to_string()
            .contains("ika-ret, julabo, keithley-2400")
    );
}

#[test]
fn a_wrapped_drivers_stop_must_name_what_it_has_and_leave_the_safe_values() {
    let starter = include_str!("../../../starters/adapter.toml");
    let commands = "commands = ['set_setpoint', 'set_heating', 'purge', 'fan.off']";
    let wrapped = format!("{starter}\n[adapter.driver]\n{commands}\n");
    let off = "{ to = \"set_heating\", value = false }";
    let on = "{ to = 'set_heating', value = true }";
    for stop in [
        off.to_owned(),
        format!("{on}, {off}"),
        format!("{on}, 'fan.off'"),
    ] {
        Profile::parse(&Source::new("p.toml", &wrapped.replace(off, &stop))).unwrap();
    }
    #[rustfmt::skip]
    assert_refused(&wrapped, &[
        [off, "{ to = 'set_heatin', value = false }", "set_heatin", "did you mean `set_heating`"],
        [off, "'off'", "'off'", "did you mean `fan.off`"],
        [off, "'set_heating'", "'set_heating'", "is a property"],
        [off, on, "value = true", "its `safe` value is false"],
    ]);
}
