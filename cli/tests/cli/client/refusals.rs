//! A member's own refusals reach the record, whatever becomes of the member.

use super::*;

#[test]
fn a_refusal_that_was_answered_survives_the_crash_of_its_member() {
    let mut lab = Lab::start(&["--controls", "2", "--benches", "1"]);
    // With no quorum it cannot be committed before the crash.
    lab.kill("c2");
    let refused = rpc(
        &lab.client("agent", "c1"),
        "x-fabric.tokens.list",
        json!({}),
    );
    assert!(refused.unwrap_err().has_reason("operator_required"));
    lab.kill("c1");

    let _members = ["c1", "c2"].map(|name| lab.restart(name));
    let is_it = |receipt: &Value| {
        receipt["capability_id"] == "x-cap.labfabric.refused.v1"
            && receipt["x-vendor"]["fabric"]["input"]["method"] == "x-fabric.tokens.list"
    };
    eventually(
        || match record(&lab, "c1").into_iter().filter(is_it).count() {
            1 => Ok(()),
            found => Err(found),
        },
    );
}
