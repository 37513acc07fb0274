use fabric_schemas::extension::ExtensionRef;
use fabric_schemas::manifest::Binding;
use fabric_schemas::{MhsError, published};
use serde_json::json;

use super::*;

const EXAMPLE: &str = include_str!("../../../examples/extension/custody.json");
const URI: &str = "https://lab.example/mhs/custody";

fn key(seed: u8) -> SigningKey {
    SigningKey::from_bytes(&[seed; 32])
}

fn signed(seed: u8, alter: impl FnOnce(&mut Value)) -> Pin {
    let mut document: Value = serde_json::from_str(EXAMPLE).unwrap();
    alter(&mut document);
    let mut profile: Profile = serde_json::from_value(document).unwrap();
    profile.sign(&key(seed));
    let key = Signer(key(seed).verifying_key());
    Pin {
        profile,
        signed_by: key,
    }
}

fn at(version: &str) -> Pin {
    signed(1, |it| it["version"] = version.into())
}

fn pinned() -> Pins {
    let mut pins = Pins::default();
    pins.pin(at("1.2.0")).unwrap();
    pins
}

fn used(uri: &str, version: &str, critical: bool, data: Value) -> ExtensionRef {
    let document = json!({"uri": uri, "version": version, "critical": critical, "data": data});
    serde_json::from_value(document).unwrap()
}

fn reason<T>(outcome: Result<T, MhsError>) -> Value {
    outcome.map_or_else(
        |error| json!(error)["details"]["reason"].take(),
        |_| Value::Null,
    )
}

#[test]
fn a_signature_covers_every_member_of_a_profile() {
    let Pin {
        profile,
        signed_by: key,
    } = at("1.0.0");
    assert_eq!(profile.verify(&key), Ok(()));
    assert_eq!(published::validate("extension", &json!(profile)), Ok(()));
    assert!(profile.verify(&signed(2, |_| ()).signed_by).is_err());
    for (pointer, value) in [
        ("/uri", json!("urn:other")),
        ("/version", json!("1.0.1")),
        ("/critical", json!(false)),
        ("/requires", json!([])),
        ("/approved_by", json!("somebody else")),
        ("/schema/data/required", json!([])),
        ("/signature", Value::Null),
    ] {
        let mut altered = json!(profile);
        *altered.pointer_mut(pointer).unwrap() = value;
        let altered: Profile = serde_json::from_value(altered).unwrap();
        assert!(altered.verify(&key).is_err(), "{pointer}");
    }
}

#[test]
fn a_profile_cannot_redefine_what_is_not_its_own_or_reach_outside_itself() {
    for id in ["cap.device.configure.v1", "x-cap.labfabric.supervise.v1"] {
        let Pin { profile, .. } = signed(1, |it| {
            it["schema"]["classes"][id] = it["schema"]["classes"]["x-cap.example.purge.v1"].clone();
        });
        assert!(profile.check().unwrap_err().contains("may not redefine"));
    }
    let Pin { profile, .. } = signed(1, |it| it["schema"]["data"]["$ref"] = json!("other.json"));
    assert!(profile.check().unwrap_err().contains("$ref"));
}

#[test]
fn a_pin_moves_only_forward_under_its_own_key_and_majors_stand_side_by_side() {
    let mut pins = pinned();
    assert_eq!(pins.pin(at("1.2.0")), Ok(false));
    assert_eq!(reason(pins.pin(at("1.1.9"))), "extension_not_newer");
    assert_eq!(reason(pins.pin(at("1.2.0+again"))), "extension_not_newer");
    let usurper = signed(2, |it| it["version"] = json!("2.0.0"));
    assert_eq!(reason(pins.pin(usurper)), "extension_key_changed");
    let squatter = signed(2, |it| it["uri"] = json!("urn:other"));
    assert_eq!(reason(pins.pin(squatter)), "extension_class_taken");
    assert_eq!(pins, pinned());
    assert_eq!(
        (pins.pin(at("1.3.0")), pins.pin(at("2.0.0"))),
        (Ok(true), Ok(true))
    );
    assert_eq!(pins.all(), [at("1.3.0"), at("2.0.0")]);
}

#[test]
fn only_what_is_unknown_and_not_critical_passes_unchecked() {
    let (good, bad) = (json!({"sample": "S-0001"}), json!({"sample": 7}));
    for (uri, version, critical, data, refused) in [
        (URI, "1.0.0", true, &good, Value::Null),
        (URI, "1.9.0", false, &bad, json!("extension_invalid")),
        (URI, "1.0.0", true, &Value::Null, json!("extension_invalid")),
        (URI, "2.0.0", false, &good, json!("extension_unknown")),
        (
            "urn:other",
            "1.0.0",
            true,
            &good,
            json!("extension_unknown"),
        ),
        ("urn:other", "1.0.0", false, &bad, Value::Null),
    ] {
        let used = used(uri, version, critical, data.clone());
        let as_event = pinned().admit_event(&used, "sample_loaded");
        let as_command = pinned().admit_command(&[used], None, &Value::Null);
        assert_eq!(
            [reason(as_command), reason(as_event)],
            [refused.clone(), refused]
        );
    }
}

#[test]
fn a_pinned_class_narrows_every_binding_of_it() {
    let admit = |pins: &Pins, risk: &str, seconds: u32, guards: Value| {
        let binding = json!({
            "capability_id": "x-cap.example.purge.v1", "resource": "line",
            "semantics": {"risk_class": risk}, "x-fabric": guards,
        });
        let binding: Binding = serde_json::from_value(binding).unwrap();
        reason(pins.admit_command(&[], Some(&binding), &json!({"seconds": seconds})))
    };
    let depends = json!({"extension": {"uri": URI, "version": "1.0.0", "critical": true}});
    assert_eq!(admit(&pinned(), "R1", 20, depends.clone()), Value::Null);
    assert_eq!(admit(&pinned(), "R1", 21, json!({})), "extension_invalid");
    assert_eq!(admit(&pinned(), "R0", 1, json!({})), "extension_invalid");
    assert_eq!(
        admit(&Pins::default(), "R1", 1, depends),
        "extension_unknown"
    );
}
