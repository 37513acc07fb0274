//! Who may pass whom in the queue.

use super::*;

#[test]
fn a_plans_priority_is_capped_for_each_principal_by_an_operator() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let document = plan("halt", &[write("w", "b1/register", json!({"value": 1}))]);
    let submit = |id: CommandId, priority: u8| {
        let params = json!({"plan": document, "priority": priority, "command_id": id});
        desk.call("mhs.composition.run", params)
    };
    let limits = |role: &str, line: &str| {
        let words = Vec::from_iter(["limits"].into_iter().chain(line.split(' ')));
        run(&mut lab.command(role, &words))
    };
    let (first, second) = (CommandId::generate(), CommandId::generate());
    let refused = submit(first, 1).unwrap_err();
    assert!(refused.has_reason("max_priority") && refused.message.ends_with("at most 0"));
    assert!((refused.remediation).contains("limits set agent:demo --max-priority 1"));

    limits("agent", "set agent:demo --max-priority 5").assert_failed(4, "only an operator");
    limits("operator", "set agent:demo --max-priority 101").assert_failed(1, "0 to 100");
    limits("operator", "set * --max-priority 50").success();
    limits("operator", "set agent:demo --max-priority 5").success();
    let listed: Value = serde_json::from_str(&limits("agent", "list --json").success()).unwrap();
    assert_eq!(listed["rules"]["agent:demo"]["max_priority"], 5);
    assert_eq!(submit(first, 5).unwrap()["status"], "completed");
    assert_eq!(submit(second, 6).unwrap_err().details["limit"], 5);

    // A lower cap refuses new plans, and not the repeat of one that was taken.
    limits("operator", "set agent:demo --max-priority 0").success();
    assert_eq!(submit(first, 5).unwrap()["replayed"], true);
}
