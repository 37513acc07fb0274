use super::GrantEffect::{Allow, Deny, RequireApproval};
use super::*;
use crate::manifest::Verb::{self, Invoke, Read, Write};
use crate::{CapabilityId, DeviceId};

const LASER: &str = "mhs://demo/b1/laser";
const POWER: &str = "cap.optics.set_power.v1";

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
    (
        caller.may(Write, &laser, &power),
        caller.approvers(Write, &laser, &power),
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
        assert_eq!(
            rights(&Caller::new(agent(), &grants)),
            expected,
            "{grants:?}"
        );
        assert_eq!(rights(&Caller::new(agent(), grants.iter().rev())), expected);
    }
}

#[test]
fn a_scope_only_takes_away() {
    let scoped = |ops: &[Verb], scopes: &[&str]| {
        let scopes = scopes.iter().map(|scope| scope.parse().unwrap()).collect();
        rights(&Caller::new(agent(), [&rule(Allow, "*", "*", ops)]).within(Some(scopes)))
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
    let caller = Caller::new(operator, []).within(Some(Vec::new()));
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
