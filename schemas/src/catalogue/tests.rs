use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::manifest::{Bound, Limit};

fn named(id: &'static str) -> &'static Class {
    class(&CapabilityId::literal(id)).unwrap()
}

/// A schema and all the schemas inside it, by the name of their field.
fn walk<'a>(name: &'a str, schema: &'a Value, found: &mut Vec<(&'a str, &'a Value)>) {
    found.push((name, schema));
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        walk(name, field, found);
    }
    if let Some(items) = schema.get("items") {
        walk(name, items, found);
    }
}

fn every_field() -> Vec<(&'static str, &'static Value)> {
    let mut found = Vec::new();
    for class in classes() {
        walk("input", &class.input_schema, &mut found);
        walk("output", &class.output_schema, &mut found);
    }
    found
}

#[test]
fn there_are_63_distinct_classes_in_the_registrys_families() {
    let ids: BTreeSet<_> = classes().iter().map(|class| class.id.as_str()).collect();
    assert_eq!((ids.len(), classes().len()), (63, 63));
    let mut families = BTreeMap::new();
    for id in ids {
        *families.entry(id.split('.').nth(1).unwrap()).or_insert(0) += 1;
    }
    let expected = json!({
        "actuation": 3, "compute": 2, "device": 4, "fluid": 6, "imaging": 3, "manipulation": 4,
        "measure": 9, "motion": 9, "optics": 3, "process": 1, "sample": 6, "sensing": 5,
        "thermal": 1, "world": 7,
    });
    assert_eq!(json!(families), expected);
}

#[test]
fn extensions_and_internal_ids_are_no_classes() {
    for id in [CapabilityId::ESTOP, CapabilityId::DESCRIBED] {
        assert_eq!(class(&CapabilityId::literal(id)), None);
    }
}

#[test]
fn every_schema_compiles_as_2020_12() {
    for class in classes() {
        for schema in [&class.input_schema, &class.output_schema] {
            assert!(jsonschema::draft202012::meta::is_valid(schema), "{schema}");
            jsonschema::draft202012::new(schema).unwrap();
        }
    }
}

#[test]
fn every_quantity_has_a_ucum_unit() {
    for (name, schema) in every_field() {
        let quantity = schema["type"] == "number" || name.ends_with("_ms");
        assert_eq!(schema.get(UNIT).is_some(), quantity, "{name}");
        if quantity {
            check_unit(schema[UNIT].as_str().unwrap()).unwrap();
        }
    }
}

#[test]
fn an_object_is_closed_unless_it_says_that_it_is_open() {
    for (name, schema) in every_field() {
        if schema["type"] == "object" {
            let open = schema[OPEN] == true;
            assert_eq!(schema["additionalProperties"], open, "{name}");
        }
    }
}

#[test]
fn every_limit_names_an_input_and_has_its_unit() {
    for class in classes() {
        for (path, limit) in &class.limits {
            let field = &class.input_schema["properties"][path];
            let Limit::Rule(rule) = limit else {
                panic!("{} leaves {path} to an operator", class.id);
            };
            assert!(field.is_object(), "{} has no {path}", class.id);
            if rule.max.is_some() {
                assert_eq!(json!(rule.unit), field[UNIT], "{} {path}", class.id);
            }
        }
    }
}

#[test]
fn every_class_has_known_effects_and_words_to_find_it_by() {
    for class in classes() {
        let known = |kind: &String| is_effect(kind);
        assert!(!class.effects.is_empty(), "{}", class.id);
        assert!(class.effects.iter().all(known), "{}", class.id);
        assert!(class.tags.len() >= 3, "{}", class.id);
        let deprecated = class.status == Status::Deprecated;
        assert_eq!(class.replaced_by.is_some(), deprecated, "{}", class.id);
    }
}

#[test]
fn a_read_is_harmless_and_can_be_replayed_unless_it_probes_a_liquid() {
    for class in classes().iter().filter(|class| class.verb == Verb::Read) {
        assert_eq!(class.risk_floor, RiskClass::R0, "{}", class.id);
        assert_eq!(class.effects, ["measurement.capture"], "{}", class.id);
        let probes = class.id == "cap.fluid.level.v1";
        assert_eq!(class.modes.contains(&Mode::Replay), !probes, "{}", class.id);
    }
}

#[test]
fn the_notation_expands_to_nested_closed_schemas() {
    let expected = json!({
        "type": "object",
        "additionalProperties": false,
        "required": ["duration_s", "sample_ids", "temperature"],
        "properties": {
            "sample_ids": {
                "type": "array", "minItems": 1, "maxItems": 384,
                "items": {"type": "string", "maxLength": 128},
            },
            "temperature": {"type": "number", UNIT: "Cel"},
            "duration_s": {"type": "number", UNIT: "s", "minimum": 0},
            "atmosphere": {
                "type": "object",
                "additionalProperties": false,
                "properties": {
                    "co2_percent": {"type": "number", UNIT: "%", "minimum": 0, "maximum": 100},
                },
            },
        },
    });
    assert_eq!(named("cap.sample.incubate.v1").input_schema, expected);
}

#[test]
fn a_slip_in_the_notation_is_refused() {
    for fields in [
        json!({"volume": "number"}),
        json!({"volume": "number uL 0-10"}),
        json!({"volume": "number uL 0..ten"}),
        json!({"source.well": "text"}),
    ] {
        assert!(fields::schema(&fields).is_err(), "{fields}");
    }
}

#[test]
fn a_lasers_power_is_gated_and_bounded() {
    let class = named("cap.optics.set_power.v1");
    assert_eq!(class.risk_floor, RiskClass::R2);
    assert!(class.requires_permit);
    assert!(class.binds_to("optics.laser") && !class.binds_to("optics.shutter"));
    let limit = &class.limits["power"];
    assert!(matches!(limit, Limit::Rule(rule) if rule.max == Some(Bound::Scalar(1000.0))));
}

#[test]
fn configure_takes_any_patch_but_an_empty_one_on_any_resource() {
    let class = named(CapabilityId::CONFIGURE);
    assert!(class.binds_to("anything"));
    let accepts = |patch| jsonschema::draft202012::is_valid(&class.input_schema, &patch);
    assert!(accepts(json!({"voltage": 1})));
    assert!(!accepts(json!({})));
}

#[test]
fn an_effect_is_irreversible_unless_it_is_known_not_to_be() {
    assert!(effect("motion.joint", RiskClass::R1).reversible);
    for kind in ["material.transfer", "x-acme.sonicate"] {
        let effect = effect(kind, RiskClass::R2);
        assert!(is_effect(kind));
        assert!(!effect.reversible && effect.irreversible_reason.is_some());
        assert_eq!((&*effect.kind, effect.severity), (kind, RiskClass::R2));
    }
    assert!(!is_effect("motion.teleport") && !is_effect("x-acme"));
}

#[test]
fn ucum_codes_are_accepted() {
    let units = "1 % V mV Ohm kOhm Cel K/min /min uL/s N.m m/s2 kg.m2.s-2 mm[Hg] [psi] [pH] \
        10*3/uL {cells}/mL mg{dry} mol/(L.s) B[10.nV] dB mbar cd dam 1/s h";
    for unit in units.split(' ') {
        assert_eq!(check_unit(unit), Ok(()));
    }
}

#[test]
fn a_usual_misspelling_is_refused_with_the_ucum_for_it() {
    for (written, ucum) in [
        ("°C", "Cel"),
        ("degC/min", "Cel/min"),
        ("µL", "uL"),
        ("μL/sec", "uL/s"),
        ("sec", "s"),
        ("rpm", "/min"),
        ("k\u{2126}", "kOhm"),
        ("ohm", "Ohm"),
        ("m/s²", "m/s2"),
        ("m/s^2", "m/s2"),
        ("psi", "[psi]"),
        ("hz", "Hz"),
        ("V ", "V"),
    ] {
        let error = check_unit(written).unwrap_err();
        assert!(error.ends_with(&format!("mean {ucum:?}?")), "{error}");
    }
}

#[test]
fn a_unit_with_no_certain_spelling_gets_no_suggestion() {
    let long = "(".repeat(100_000);
    for unit in [
        "", "mw", "pa", "M", "c", "kmin", "m-", "m/", "(m", "{a", "0", "m s", &long,
    ] {
        let error = check_unit(unit).unwrap_err();
        assert!(!error.contains("mean") && error.len() < 300, "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() })]

    #[test]
    fn whatever_is_suggested_is_a_unit(unit in "[ µ°²/.(){}\\[\\]mLsCz0-2^-]{0,8}") {
        let error = check_unit(&unit).err().unwrap_or_default();
        if let Some((_, ucum)) = error.split_once("did you mean ") {
            prop_assert_eq!(check_unit(ucum.trim_matches(['"', '?'])), Ok(()));
        }
    }
}

#[test]
fn the_manual_lists_every_class_as_it_is() {
    let row = |class: &Class| {
        let word = |value: Value| value.as_str().unwrap().to_owned();
        let notes = [
            class.requires_permit.then(|| "permit".to_owned()),
            (class.status == Status::Experimental).then(|| "experimental".to_owned()),
            (class.replaced_by.as_ref()).map(|method| format!("deprecated: use `{method}`")),
        ];
        let notes: Vec<_> = notes.into_iter().flatten().collect();
        let (verb, risk) = (word(json!(class.verb)), word(json!(class.risk_floor)));
        let Class { id, title, .. } = class;
        format!(
            "| `{id}` | {title} | {verb} | {risk} | {} |",
            notes.join(", ")
        )
    };
    let expected: Vec<_> = classes().iter().map(row).collect();
    let page = include_str!("../../../docs/capabilities.md").lines();
    let listed: Vec<_> = page.filter(|line| line.starts_with("| `cap.")).collect();
    assert!(
        listed == expected,
        "the table should read:\n{}",
        expected.join("\n")
    );
}
