//! What a world's profile comes to, and what a followed command needs.

use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits::Overlay;
use fabric_schemas::manifest::Mode;
use fabric_schemas::{CapabilityId, Code};
use fabric_source::Source;
use serde_json::json;

use crate::Profile;

const ARM: &str = r#"
version = 1
name = "arm"
title = "Arm"
risk = "R0"
adapter = { command = ["arm"], files = ["arm"], permissions = {} }
stop = { safe_state = "At rest.", wire.send = ["stop"] }

[simulation]
engine = "analytic"
gaps = ["No dynamics."]
world = { fidelity_level = "F0", determinism.kind = "exact", timestep_ms = 2, snapshot_restore = true }

[[resource]]
name = "world"
kind = "world.sim"

[[resource.property]]
name = "shoulder"
unit = "rad"
limit = { min = -1, max = 1 }
wire = { query = "shoulder", set = "shoulder" }

[[resource.property]]
name = "elbow"
unit = "rad"
limit = { min = -1, max = 1 }
slew = { max_change = 0.1, per_ms = 1000 }
wire = { query = "elbow", set = "elbow" }
"#;

fn mistake_in(text: &str) -> String {
    let parsed = Profile::parse(&Source::new("profile.toml", text));
    parsed.unwrap_err().to_string()
}

#[test]
fn a_step_is_no_way_around_a_control_s_limit_or_guard() {
    let profile = Profile::parse(&Source::new("arm.toml", ARM)).unwrap();
    let description = profile.description(Mode::Simulated).unwrap();
    let contract = Contract::compile(description, &Overlay::default()).unwrap();
    let step = CapabilityId::literal("cap.world.step.v1");
    let step = contract.resolve(&step, None).unwrap();
    let refusal = |action| {
        let checked = step.check(json!({"action": action}));
        checked.err().map(|error| error.code.clone())
    };
    assert_eq!(refusal(json!({"shoulder": 1})), None);
    assert_eq!(
        refusal(json!({"shoulder": 1.1})),
        Some(Code::EnvelopeViolation)
    );
    assert_eq!(refusal(json!({"elbow": 1})), Some(Code::InputInvalid));
}

#[test]
fn a_site_limit_on_a_control_holds_for_a_step() {
    let profile = Profile::parse(&Source::new("arm.toml", ARM)).unwrap();
    let compile = |rules: serde_json::Value| {
        let overlay: Overlay = serde_json::from_value(rules).unwrap();
        Contract::compile(profile.description(Mode::Simulated).unwrap(), &overlay)
    };
    let rules = json!({"shoulder": {"max": 0.5, "unit": "rad"}, "elbow": {"max": 0.5}});
    let contract = compile(rules).unwrap();
    let step = CapabilityId::literal("cap.world.step.v1");
    let step = contract.resolve(&step, None).unwrap();
    let refusal = |shoulder: f64| {
        let checked = step.check(json!({"action": {"shoulder": shoulder}}));
        checked.err().map(|error| error.code.clone())
    };
    assert_eq!(refusal(0.5), None);
    assert_eq!(refusal(0.6), Some(Code::EnvelopeViolation));

    let mistake = compile(json!({"shoulder": {"max": 5, "per": "session"}})).unwrap_err();
    assert!(mistake.message.contains("a step can also set"), "{mistake}");
}

#[test]
fn a_world_is_only_ever_simulated() {
    let profile = Profile::parse(&Source::new("arm.toml", ARM)).unwrap();
    for mode in [Mode::Hardware, Mode::Hybrid] {
        let refusal = profile.description(mode).unwrap_err();
        assert!(refusal.message.contains("is of a simulator"), "{refusal}");
    }
    let mistake = mistake_in(&ARM.replace("world.sim", "robot.arm"));
    assert!(mistake.contains("of kind \"world.sim\""), "{mistake}");
}

#[test]
fn a_followed_command_needs_an_adapter_and_a_time_limit() {
    let sila = include_str!("../../../starters/sila.toml");
    let mistake = mistake_in(&sila.replace("max_duration_ms = 700000", ""));
    assert!(mistake.contains("add `max_duration_ms`"), "{mistake}");

    let purge = "capability = \"x-cap.ourlab.purge.v1\"";
    let followed = format!("{purge}\nfollow_ms = 100\nmax_duration_ms = 1000");
    let http = include_str!("../../../starters/http.toml");
    let mistake = mistake_in(&http.replace(purge, &followed));
    assert!(mistake.contains("of an `[adapter]`"), "{mistake}");
}
