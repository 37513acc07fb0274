//! A link, from its hello to its first command.

use fabric_schemas::custody::OperatorNote;
use fabric_schemas::reason::Reason;
use fabric_schemas::{Digest, InstanceId, TokenId};

use super::*;
use crate::fixtures::key;
use crate::state::{AccessChange, Maintenance, OrderChange, Token};

impl Rig {
    /// The new version of the bench's orders.
    fn lock_out(&mut self, bench: &str) -> u64 {
        let tag = OperatorNote {
            by: "operator:o".to_owned(),
            at: self.lab.context().wall,
            reason: Reason::default(),
        };
        let device = self.bench(bench).journal.manifest.device_id.clone();
        self.change(Change::Orders(OrderChange::LockOut(device, tag)));
        self.lab.state().benches[bench].orders_version
    }

    fn closed_links(&self) -> Vec<&LinkId> {
        let closed = self.outside.iter().filter_map(|action| match action {
            Action::CloseLink { link, .. } => Some(link),
            _ => None,
        });
        closed.collect()
    }

    fn listed_name(&self, bench: &str) -> String {
        let bench = name(bench);
        let device = self.lab.state().devices_of(&bench).next().unwrap();
        device.description.display_name.clone()
    }
}

#[test]
fn a_command_waits_for_the_welcome_the_comparison_and_the_orders() {
    let mut rig = Rig::new();
    let unlinked = rig.clear("b1");
    assert_eq!(rig.refusal(unlinked).code, Code::DeviceOffline);
    let version = rig.lock_out("b1");
    let (link, _) = rig.greet("b1");
    let command = rig.clear("b1");
    assert!(!rig.answers.contains_key(&command));
    assert_eq!(
        rig.coordinator.cleared(&link.bench, rig.lab.context()),
        None
    );

    rig.send(Event::LinkReady(link.clone()));
    assert_eq!(
        rig.bench("b1").heard,
        [Heard::Compare, Heard::Orders(version)]
    );
    assert!(matches!(&rig.answers[&command], Ok(Answer::Cleared(it)) if *it == link));
    assert_eq!(
        rig.coordinator.cleared(&link.bench, rig.lab.context()),
        Some(&link)
    );
}

#[test]
fn a_command_waits_for_the_orders_that_preceded_it_and_not_for_later_ones() {
    let mut rig = Rig::new();
    let (link, _) = rig.link("b1");
    rig.bench("b1").is_frozen = true;
    let version = rig.lock_out("b1");
    let earlier = rig.clear("b1");
    rig.lock_out("b1");
    let later = rig.clear("b1");
    assert!(rig.answers.is_empty());
    rig.send(Event::BenchAnswered {
        link: link.clone(),
        purpose: CallPurpose::Orders { version },
        result: Ok(BenchReply::Done(())),
    });
    assert!(rig.answers[&earlier].is_ok() && !rig.answers.contains_key(&later));
    rig.send(Event::LinkClosed(link));
    assert_eq!(rig.refusal(later).code, Code::DeviceOffline);
}

#[test]
fn a_bench_that_does_not_continue_its_chain_takes_stops_but_no_commands() {
    let mut rig = Rig::new();
    rig.bench("b1").continues_chain = false;
    rig.link("b1");
    let command = rig.clear("b1");
    assert!(rig.refusal(command).has_reason("fork"));
    let (_, stop) = rig.stop_facility();
    assert_eq!(rig.bench("b1").heard, [Heard::Compare, Heard::Stop(stop)]);
}

#[test]
fn a_comparison_made_without_authority_is_repeated_once_the_member_has_it() {
    let mut rig = Rig::new();
    rig.has_quorum = false;
    rig.link("b1");
    assert!(rig.takes_commands("b1"));
    rig.has_quorum = true;
    rig.bench("b1").continues_chain = false;
    let command = rig.clear("b1");
    assert!(rig.refusal(command).has_reason("fork"));
}

#[test]
fn a_run_that_returns_after_another_is_a_clone_only_if_it_still_answers() {
    for is_alive in [false, true] {
        let mut rig = Rig::new();
        let [first, second] = [(); 2].map(|()| InstanceId::generate());
        for run in [first, first, second, second] {
            rig.bench("b1").hello.run = run;
            rig.link("b1");
        }
        assert!(rig.takes_commands("b1"));
        rig.bench("b1").hello.run = first;
        rig.bench("b1").is_frozen = !is_alive;
        rig.link("b1");
        assert_eq!(rig.lab.state().benches["b1"].fork.is_some(), is_alive);
        assert!(!rig.takes_commands("b1"));
    }
}

#[test]
fn a_new_link_closes_the_former_whose_end_does_not_touch_it() {
    let mut rig = Rig::new();
    let (former, _) = rig.link("b1");
    rig.link("b1");
    assert_eq!(rig.closed_links(), [&former]);
    rig.send(Event::LinkClosed(former));
    assert!(rig.takes_commands("b1"));
}

#[test]
fn a_retired_bench_loses_its_link_and_is_told_so_on_the_next() {
    let mut rig = Rig::new();
    let (first, _) = rig.link("b1");
    rig.change(Change::Maintenance(Maintenance::Retire(name("b1"), key(2))));
    let (second, welcome) = rig.link("b1");
    assert!(welcome.is_retired);
    assert_eq!(rig.closed_links(), [&first, &second]);
    assert_eq!(rig.coordinator.link_to(&name("b1")), None);
}

#[test]
fn a_hello_with_another_key_or_the_chain_of_another_key_is_refused() {
    let mut rig = Rig::new();
    let other = rig.bench("b2").journal.clone();
    rig.bench("b1").hello.genesis.key_id = other.genesis.key_id;
    assert_eq!(rig.greet("b1").1.unwrap_err().code, Code::ChainBroken);
    rig.bench("b1").journal.key = other.key;
    assert_eq!(rig.greet("b1").1.unwrap_err().code, Code::Forbidden);
}

#[test]
fn a_member_registers_new_devices_and_never_brings_an_older_list_back() {
    let mut rig = Rig::new();
    rig.bench("b1").hello.manifests[0].description.display_name = "Linked".to_owned();
    rig.link("b1");
    assert_eq!(rig.listed_name("b1"), "Linked");

    // The bench is reloaded, and registers that through another member.
    let bench = rig.bench("b1");
    bench.journal.manifest.description.display_name = "Reloaded".to_owned();
    bench.hello.manifests = vec![bench.journal.manifest.clone()];
    let reload = bench.journal.describe();
    rig.change(reload);
    rig.pass(10 * SECOND);
    assert_eq!(rig.listed_name("b1"), "Reloaded");
}

#[test]
fn a_link_is_told_of_each_revocation_until_it_has_stored_it() {
    let mut rig = Rig::new();
    let revoke = |rig: &mut Rig| {
        let (id, now) = (TokenId::generate(), rig.lab.context().wall);
        let token = Token::lasting(id.clone(), stop_order().principal, now);
        let create = AccessChange::CreateToken(Digest::of_json(&id), token);
        rig.change(Change::Access(create));
        rig.change(Change::Access(AccessChange::RevokeToken(id)));
    };
    revoke(&mut rig);
    revoke(&mut rig);
    rig.link("b1");
    assert!(rig.bench("b1").heard.contains(&Heard::Revoked(2)));

    rig.bench("b1").heard.clear();
    rig.bench("b1").is_frozen = true;
    revoke(&mut rig);
    rig.bench("b1").is_frozen = false;
    rig.pass(60 * SECOND);
    assert_eq!(
        rig.bench("b1").heard,
        [Heard::Revoked(1), Heard::Revoked(1)]
    );
}
