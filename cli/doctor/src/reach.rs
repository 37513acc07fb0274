//! How this machine finds the members: by multicast, and at the addresses that it was given.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fabric_config::Mdns;
use fabric_link::probe;
use fabric_schemas::Name;
use fabric_schemas::display::word;
use fabric_trust::Identity;
use futures::future::join_all;

use crate::finding::{Check, Finding};
use crate::process::Process;

/// A question is sent at once, again after 1 s, and again after 3 s.
const LISTEN_FOR: Duration = Duration::from_secs(4);
const SET_SEEDS: &str = "Set `seeds` under [discovery] to the members' link addresses, or let \
                         UDP port 5353 (224.0.0.251) pass between the machines.";

/// Who answers at each address.
type Answers = BTreeMap<String, Result<Name, String>>;

/// `online` are the members that an endpoint says are running.
pub async fn check(process: &Process, is_running: bool, online: &[Name]) -> Vec<Finding> {
    let (identity, discovery) = (process.identity(), process.discovery());
    let announced = probe::announced(identity, discovery.mdns, LISTEN_FOR).await;
    let mut findings = Vec::new();
    let mut others: BTreeSet<Name> = online.iter().cloned().collect();
    if let Some(identity) = identity {
        let heard = announced.iter().flat_map(BTreeMap::values).flatten();
        let advertise = process.member().and_then(|it| it.advertise.as_ref());
        let advertise = advertise.filter(|_| is_running);
        let given = discovery.seeds.iter().chain(probe::remembered(identity));
        let answers = dial_all(identity, given.chain(heard).chain(advertise)).await;
        let reached: BTreeSet<_> = answers.values().flatten().cloned().collect();
        others.extend(announced.iter().flat_map(BTreeMap::keys).cloned());
        findings.extend(advertise.map(|it| judge_advertised(identity, it, &answers[it])));
        findings.extend(judge_links(process, &reached, &others, &answers));
        others.extend(reached);
    }
    others.retain(|name| !is_own(process, name));
    findings.push(match announced {
        Ok(announced) => judge_multicast(process, announced.into_keys().collect(), &others),
        Err(error) => Check::Multicast.problem(error, SET_SEEDS),
    });
    findings
}

fn is_own(process: &Process, member: &Name) -> bool {
    process.member().is_some() && process.identity().is_some_and(|it| it.name() == member)
}

async fn dial_all(identity: &Identity, addresses: impl Iterator<Item = &String>) -> Answers {
    let dial =
        async |address: &String| (address.clone(), probe::member_at(identity, address).await);
    let addresses: BTreeSet<_> = addresses.collect();
    join_all(addresses.into_iter().map(dial))
        .await
        .into_iter()
        .collect()
}

fn judge_advertised(identity: &Identity, address: &str, answer: &Result<Name, String>) -> Finding {
    let why = match answer {
        Ok(name) if name == identity.name() => {
            return Check::Links.ok(format!("{address} (`link.advertise`) leads to this member"));
        }
        Ok(other) => format!("{other} answers there"),
        Err(why) => why.clone(),
    };
    Check::Links.problem(
        format!("{address} (`link.advertise`) does not lead to this member: {why}"),
        "Set it to this machine's name and link port, and restart the member.",
    )
}

/// `running` are the members that are known to run, reached or not.
fn judge_links(
    process: &Process,
    reached: &BTreeSet<Name>,
    running: &BTreeSet<Name>,
    answers: &Answers,
) -> Vec<Finding> {
    const OPEN_IT: &str =
        "Start the member, check its address, and let TCP through to its link port.";
    let failure =
        |address: &String| Some(format!("{address}: {}", answers[address].as_ref().err()?));
    if reached.is_empty() && process.bench().is_some() {
        let failures: Vec<_> = answers.keys().filter_map(failure).collect();
        let message = format!("no member answers ({})", failures.join("; "));
        return vec![Check::Links.problem(message, format!("{OPEN_IT} {SET_SEEDS}"))];
    }
    let mut findings = Vec::new();
    let others: Vec<_> = reached.iter().filter(|it| !is_own(process, it)).collect();
    if !others.is_empty() {
        findings.push(Check::Links.ok(format!("this machine reaches {}", word(&others))));
    }
    // A stopped member may be among its own seeds.
    let own = process
        .member()
        .map(|it| [it.advertise.clone(), Some(it.link_listen.to_string())]);
    let seeds = (process.discovery().seeds.iter())
        .filter(|seed| !own.iter().flatten().flatten().any(|own| own == *seed));
    for failed in seeds.filter_map(failure) {
        findings.push(Check::Links.warning(format!("no member at the seed {failed}"), OPEN_IT));
    }
    for name in running
        .difference(reached)
        .filter(|it| !is_own(process, it))
    {
        let message = format!("{name} is running, but at no address that doctor could reach");
        let remedy = "List it in `seeds`, and let TCP through to its link port.";
        findings.push(Check::Links.warning(message, remedy));
    }
    findings
}

/// `others` are the other members that are known to run.
fn judge_multicast(process: &Process, mut heard: Vec<Name>, others: &BTreeSet<Name>) -> Finding {
    let discovery = process.discovery();
    heard.retain(|name| !is_own(process, name));
    if !heard.is_empty() {
        return Check::Multicast.ok(format!("announcements arrive from {}", word(&heard)));
    }
    let silence = match discovery.mdns {
        Mdns::Off => "mDNS is off",
        Mdns::Loopback => "no member is announced on loopback",
        Mdns::All => "no member's announcement arrives",
    };
    if !discovery.seeds.is_empty() {
        Check::Multicast.ok(format!("{silence}, so the seeds serve"))
    } else if others.is_empty() && process.member().is_some() && process.identity().is_some() {
        Check::Multicast.ok(format!("{silence}, and no other member is known to run"))
    } else {
        let message = format!("{silence} and there are no seeds, so a member that moves is lost");
        Check::Multicast.warning(message, SET_SEEDS)
    }
}
