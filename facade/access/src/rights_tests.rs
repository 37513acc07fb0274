use std::sync::Arc;

use fabric_schemas::manifest::Manifest;
use fabric_schemas::manifest::Verb;
use fabric_schemas::manifest::Verb::{Invoke, Read, Write};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::{CapabilityId, DeviceId, InstanceId};
use serde_json::json;

use super::GrantEffect::{Allow, Deny, RequireApproval};
use super::*;

const LASER: &str = "mhs://demo/b1/laser";
const POWER: &str = "cap.optics.set_power.v1";
const MEASURE: &str = "cap.measure.temperature.v1";
const HOOK: &str = "x-cap.mhs-test.set_door.v1";

/// The laser, with a test hook and a stop beside these capabilities.
fn laser(main: &[(&str, Verb)]) -> Arc<Manifest> {
    let others = [(HOOK, Invoke), (CapabilityId::MOTION_STOP, Invoke)];
    let bindings: Vec<_> = (main.iter().chain(&others))
        .map(|(id, verb)| json!({"capability_id": id, "resource": "main", "verb": verb}))
        .collect();
    let manifest = json!({
        "mhs_version": "1.0", "device_id": LASER, "instance_id": InstanceId::generate(),
        "display_name": "Laser", "mode": "simulated", "resources": [], "capabilities": bindings,
        "safety": {
            "risk_class": "R1",
            "estop": {"kind": "software", "latching": true},
            "safe_state": {"description": "off", "achieved_by": []},
        },
    });
    Arc::new(serde_json::from_value(manifest).unwrap())
}

/// One that can be configured too.
fn tunable_laser() -> Arc<Manifest> {
    laser(&[(POWER, Write), (CapabilityId::CONFIGURE, Write)])
}

fn caller<'a>(device: &Arc<Manifest>, grants: impl IntoIterator<Item = &'a Grant>) -> Caller {
    let devices = [(device.device_id.clone(), device.clone())];
    Caller::new(agent(), grants, Arc::new(devices.into()))
}

fn token(scopes: &[&str]) -> Credential {
    Credential {
        scopes: Some(scopes.iter().map(|scope| scope.parse().unwrap()).collect()),
        ..Credential::default()
    }
}

fn agent() -> Principal {
    Principal::new("agent:a", PrincipalKind::Agent)
}

fn rule(effect: GrantEffect, device: &str, capability: &str, ops: &[Verb]) -> Grant {
    Grant {
        effect,
        device: device.to_owned(),
        capability: capability.to_owned(),
        principal: "agent:*".to_owned(),
        ..Grant::everywhere(&agent(), ops)
    }
}

/// Whether it may set the power, with how many approvers, and whether it may read and lease.
fn rights(caller: &Caller) -> (bool, u8, bool, bool) {
    let (laser, power) = (DeviceId::literal(LASER), CapabilityId::literal(POWER));
    let device = tunable_laser();
    (
        caller.may(Write, &laser, &power),
        caller.approvers(&device, &device.description.capabilities[0]),
        caller.may_read(&laser),
        caller.may_write(&laser),
    )
}

#[test]
fn the_strictest_matching_grant_decides_in_any_order() {
    let all = rule(Allow, "*", "*", &Verb::ALL);
    let ask = rule(RequireApproval, "*/laser", "cap.optics.*", &[Write]);
    let dual = Grant {
        approvers: Some(2),
        ..ask.clone()
    };
    let anothers = Grant {
        principal: "agent:b".to_owned(),
        ..all.clone()
    };
    let deny = |capability, ops: &[Verb]| rule(Deny, "b1/*", capability, ops);
    for (grants, expected) in [
        (vec![], (false, 0, false, false)),
        (vec![anothers], (false, 0, false, false)),
        (vec![all.clone()], (true, 0, true, true)),
        (vec![ask.clone()], (true, 1, false, false)),
        (vec![all.clone(), ask.clone()], (true, 1, true, true)),
        (vec![all.clone(), ask.clone(), dual], (true, 2, true, true)),
        (
            vec![all.clone(), ask, deny(POWER, &Verb::ALL)],
            (false, 0, true, true),
        ),
        (
            vec![all.clone(), deny("*", &[Write])],
            (false, 0, true, false),
        ),
        (
            vec![all.clone(), deny("*", &[Read])],
            (true, 0, false, true),
        ),
        (vec![all, deny("*", &[Invoke])], (true, 0, true, true)),
    ] {
        let device = tunable_laser();
        assert_eq!(rights(&caller(&device, &grants)), expected, "{grants:?}");
        assert_eq!(rights(&caller(&device, grants.iter().rev())), expected);
    }
}

#[test]
fn a_scope_only_takes_away() {
    let scoped = |ops: &[Verb], scopes: &[&str]| {
        rights(
            &caller(&tunable_laser(), [&rule(Allow, "*", "*", ops)]).with_credential(token(scopes)),
        )
    };
    assert_eq!(scoped(&Verb::ALL, &[]), (false, 0, false, false));
    assert_eq!(scoped(&Verb::ALL, &["read"]), (false, 0, true, false));
    assert_eq!(
        scoped(&Verb::ALL, &["write:b2/*"]),
        (false, 0, false, false)
    );
    assert_eq!(
        scoped(&Verb::ALL, &["write:*:cap.optics.*"]),
        (true, 0, false, true)
    );
    assert_eq!(scoped(&[Read], &["read", "write"]), (false, 0, true, false));

    let operator = Principal::new("operator:o", PrincipalKind::Operator);
    let caller = Caller::new(operator, [], Arc::default()).with_credential(token(&[]));
    assert!(caller.principal.is_person() && !caller.principal.is_operator());
}

#[test]
fn a_rule_that_could_never_match_is_refused() {
    assert_eq!(
        rule(Deny, "*/laser", "*.set_power.*", &[Write]).check(),
        Ok(())
    );
    for (grant, blames) in [
        (rule(Deny, LASER, "*", &[Write]), "`device`"),
        (rule(Deny, "laser", "*", &[Write]), "`device`"),
        (rule(Deny, "B1/laser", "*", &[Write]), "`device`"),
        (rule(Deny, "*", "set_power", &[Write]), "`capability`"),
        (rule(Deny, "*", "optics.*", &[Write]), "`capability`"),
        (rule(Deny, "*", "*", &[]), "`ops`"),
        (rule(RequireApproval, "*", "*", &[Read]), "`ops`"),
        (
            Grant {
                approvers: Some(2),
                ..rule(Allow, "*", "*", &[Write])
            },
            "`approvers`",
        ),
    ] {
        assert!(grant.check().unwrap_err().starts_with(blames), "{grant:?}");
    }
    assert!("admin".parse::<Scope>().is_err() && "read:laser".parse::<Scope>().is_err());
}

/// Whether it may see, lease, reset and open a session on the laser.
fn device_rights(caller: &Caller) -> [bool; 4] {
    let rights = [
        Caller::may_read,
        Caller::may_write,
        Caller::may_act,
        Caller::may_use,
    ];
    rights.map(|may| may(caller, &DeviceId::literal(LASER)))
}

#[test]
fn a_capability_pattern_opens_only_a_device_that_binds_a_match() {
    let (device, all) = (laser(&[(POWER, Write)]), rule(Allow, "*", "*", &Verb::ALL));
    for (pattern, expected) in [
        ("cap.optics.*", [true; 4]),
        ("cap.measure.*", [false; 4]),
        (CapabilityId::MOTION_STOP, [false, false, false, true]),
    ] {
        let granted = caller(&device, [&rule(Allow, "*", pattern, &Verb::ALL)]);
        assert_eq!(device_rights(&granted), expected, "{pattern}");
        let scopes = ["read", "write", "invoke"].map(|op| format!("{op}:*:{pattern}"));
        let scoped =
            caller(&device, [&all]).with_credential(token(&scopes.each_ref().map(String::as_str)));
        assert_eq!(device_rights(&scoped), expected, "{pattern}");
    }
    for (pattern, expected) in [("*", true), ("cap.*", false)] {
        let grant = rule(Allow, "*", pattern, &Verb::ALL);
        let of_unknown = Caller::new(agent(), [&grant], Arc::default());
        assert_eq!(device_rights(&of_unknown), [expected; 4]);
    }
}

#[test]
fn what_is_denied_cannot_be_had_through_the_whole_device() {
    let all = rule(Allow, "*", "*", &Verb::ALL);
    let but = |device, pattern, ops: &[Verb]| {
        device_rights(&caller(&device, [&all, &rule(Deny, "*", pattern, ops)]))
    };
    assert_eq!(
        but(laser(&[(POWER, Invoke)]), "cap.optics.*", &[Invoke]),
        [true, false, false, true]
    );
    let measuring = laser(&[(POWER, Write), (MEASURE, Read)]);
    assert_eq!(
        but(measuring, "cap.measure.*", &[Read]),
        [false, true, true, true]
    );
}

#[test]
fn a_denied_measurement_stays_denied_when_its_device_has_left() {
    let all = rule(Allow, "*", "*", &Verb::ALL);
    let deny = rule(Deny, "*/laser", "cap.measure.*", &[Read]);
    let caller = Caller::new(agent(), [&all, &deny], Arc::default());
    assert!(!caller.may_read(&DeviceId::literal(LASER)));
    assert!(caller.may_read(&DeviceId::literal("mhs://demo/b1/pump")));
}

#[test]
fn only_what_has_an_effect_waits_for_approval() {
    let device = laser(&[(POWER, Write), (MEASURE, Read)]);
    let caller = caller(&device, [&rule(RequireApproval, "*", "*", &Verb::ALL)]);
    let bindings = device.description.capabilities.iter();
    let approvers: Vec<_> = bindings.map(|it| caller.approvers(&device, it)).collect();
    assert_eq!(approvers, [1, 0, 0, 0]);
}

#[test]
fn a_token_includes_another_only_if_each_of_its_scopes_does() {
    let (whole, narrow) = (Credential::default(), token(&["read", "write:b1/*"]));
    assert!(whole.includes(&narrow) && narrow.includes(&narrow) && !narrow.includes(&whole));
    assert!(token(&["read", "write", "invoke"]).includes(&whole));
    assert!(narrow.includes(&token(&["write:b1/psu"])));
    assert!(!token(&["read", "write:b1/psu"]).includes(&narrow));
}
