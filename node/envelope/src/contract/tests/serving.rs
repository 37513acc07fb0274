//! The effective description, and the reference file that is built from it.

use fabric_schemas::manifest::{Concurrency, RiskClass};

use super::*;
use crate::reference::markdown;

#[test]
fn every_class_of_the_catalogue_can_be_bound_and_served() {
    for class in catalogue::classes()
        .iter()
        .filter(|class| class.id != WRITE)
    {
        let resource = json!({"resource_id": "main", "kind": class.resource_kinds[0], "state_schema": {"type": "object"}});
        let edits = json!({
            "/resources": [resource],
            "/capabilities": [{"capability_id": class.id, "resource": "main"}],
            "/safety/risk_class": class.risk_floor,
            "/safety/envelope": null,
            "/safety/interlocks": null,
        });
        let contract = compile(&edits, &Value::Null).unwrap();
        assert_eq!(
            binding(&contract, class.id.as_str()).requires_permit,
            class.requires_permit
        );
        let served = manifest(&contract);
        assert_eq!(served.experimental, class.status == Status::Experimental);
        assert!(markdown(&served).contains(class.id.as_str()));
    }
}

#[test]
fn a_served_manifest_compiles_to_itself() {
    let contract = plain();
    let served: Manifest = serde_json::from_str(&json::canonical(&manifest(&contract))).unwrap();
    let again = Contract::compile(served.description, &Overlay::default()).unwrap();
    assert_eq!(again.digest(), contract.digest());
    assert_ne!(
        at_site(json!({"voltage": {"max": 5}})).unwrap().digest(),
        contract.digest()
    );
}

#[test]
fn writable_fields_bring_a_configure_binding_with_the_risk_of_their_device() {
    let stop = json!({"capability_id": STOP, "resource": "arm"});
    let contract = edited(json!({
        "/capabilities": [stop], "/safety/envelope": null, "/safety/interlocks": null, "/safety/risk_class": "R2",
    }));
    let write = binding(&contract, WRITE);
    assert_eq!(
        (write.resource.as_str(), write.risk, write.idempotent),
        ("output", RiskClass::R2, true)
    );
    write.check(json!({"range": "any"})).unwrap();
}

#[test]
fn hardware_cannot_relax_its_class_and_needs_a_permit_at_r3() {
    let shared = json!({"/capabilities/1/constraints": {"concurrency": "shared"}});
    assert_eq!(
        binding(&edited(shared.clone()), PUMP).concurrency,
        Concurrency::Shared
    );
    assert_eq!(
        binding(&edited(hardware(shared)), PUMP).concurrency,
        Concurrency::Exclusive
    );
    let hazardous = edited(hardware(json!({
        "/safety/risk_class": "R3",
        "/safety/estop": {"kind": "both", "latching": true, "physical_ref": "by the door"},
    })));
    assert!(
        binding(&hazardous, WRITE).requires_permit && !binding(&hazardous, PUMP).requires_permit
    );
}

#[test]
fn stops_and_test_hooks_are_exempt_from_what_a_pattern_gates() {
    let hook = "x-cap.mhs-test.poke.v1";
    let gate_all = json!(["cap.motion.*", "cap.actuation.*", "x-cap.mhs-test.*"]);
    let contract = edited(json!({
        "/capabilities/2/capability_id": hook,
        "/capabilities/3/limits": {"deceleration": {"max": 1, "per": "session"}},
        "/safety/requires_permit": gate_all,
        "/safety/interlocks/0/required_for": gate_all,
    }));
    let gates = |id| {
        let binding = binding(&contract, id);
        (
            binding.requires_permit,
            binding.interlocks.len(),
            binding.budgets.len(),
            binding.concurrency,
        )
    };
    assert_eq!(gates(PUMP), (true, 1, 1, Concurrency::Exclusive));
    assert_eq!(gates(STOP), (false, 1, 0, Concurrency::Shared));
    assert_eq!(gates(hook), (false, 0, 0, Concurrency::Shared));
}

#[test]
fn an_extension_that_claims_to_read_is_not_believed() {
    let contract = edited(json!({"/capabilities/2/verb": "read"}));
    assert_eq!(binding(&contract, MOVE).purpose, Purpose::Effect);
}

#[test]
fn the_reference_file_shows_the_limits_that_are_enforced() {
    let served = manifest(&at_site(json!({"voltage": {"max": 5}})).unwrap());
    let reference = served.reference.as_ref().unwrap();
    published::validate("reference", reference).unwrap();
    assert_eq!(
        reference["adjusts"][2]["limit"],
        json!({"min": 0.0, "max": 5.0, "unit": "V"})
    );
    assert_eq!(
        reference["overlay"]["narrowed"],
        json!(["voltage.max: 12 -> 5"])
    );
    assert_eq!(
        reference["safety"]["operator_required"],
        json!([{"name": "test.move", "path": "force"}])
    );
    let page = markdown(&served);
    for line in [
        "- `coil.temperature` of `output` (number, Cel)",
        "- `voltage` of `output` (number, V, **0 to 5**)",
        "- Writing `output`. `voltage` changes by at most 2 in 1000 ms.",
        "- `volume` adds up to at most 50000 uL per rolling_1h.",
        "- `joints[1]` (number, rad, **-1 to 2**): elbow",
        "- `force` (number, N, **refused until site limits give a bound**)",
        "- It needs an hour to warm up. (vendor_doc, manual, page 3)",
    ] {
        assert!(
            page.lines().any(|shown| shown == line),
            "{line} is not in\n{page}"
        );
    }
}

#[test]
fn text_in_a_description_stays_text_in_markdown() {
    let text = "1. a\n# b \u{1b}[31m<img> [c](d) `e` \u{202e}";
    let page = markdown(&manifest(&edited(json!({"/x-fabric/facts/0/text": text}))));
    let escaped = "- 1\\. a \\# b \u{fffd}\\[31m\\<img\\> \\[c\\](d) \\`e\\` \u{fffd} (";
    assert!(page.contains(escaped), "{page}");
}
