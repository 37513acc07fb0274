//! Finding members, and finding them again.

use fabric_proto::Role;
use tokio_util::sync::CancellationToken;

use super::facility::*;
use super::relay::{Flow, Relay};
use crate::find::Responder;
use crate::*;

#[tokio::test]
async fn two_facilities_on_one_network_never_mix() {
    let (ours, theirs) = (Facility::new(), Facility::new());
    let (c1, c2) = (
        ours.member("c1", multicast()).await,
        theirs.member("c2", multicast()).await,
    );
    let (dir, mut token) = (tempfile::tempdir().unwrap(), c1.token(Role::Bench, "b1"));
    token.seeds.clear();
    let identity = join(dir.path(), &token, &multicast(), &CancellationToken::new()).await;
    let (b1, b2) = (
        Bench::start(identity.unwrap(), multicast()),
        theirs.bench("b2", multicast()),
    );
    until_linked(b1.uplink.members(), &["c1"]).await;
    until_linked(b2.uplink.members(), &["c2"]).await;
    for (member, bench) in [(&c1, "b1"), (&c2, "b2")] {
        assert!(
            member
                .script
                .links
                .borrow()
                .iter()
                .all(|link| *link.name() == bench)
        );
        assert!(member.peers.linked().borrow().is_empty());
    }
}

#[tokio::test]
async fn another_facilitys_announcement_gives_no_address() {
    let (ours, theirs) = (Facility::new(), Facility::new());
    let browser = Responder::start(Mdns::Loopback, ours.authority.fingerprint());
    let browser = browser.unwrap().unwrap();
    let _c2 = theirs.member("c2", multicast()).await;
    let witness = theirs.bench("b2", multicast());
    until_linked(witness.uplink.members(), &["c2"]).await;
    let c1 = ours.member("c1", multicast()).await;
    let heard = tokio::sync::watch::Sender::new(Vec::new());
    tokio::select! {
        () = browser.browse(|_, addresses| heard.send_modify(|all| all.extend(addresses))) => {
            panic!("browsing ended");
        }
        heard = until(heard.subscribe(), |all| all.contains(&c1.address)) => {
            assert!(heard.iter().all(|address| *address == c1.address), "{heard:?}");
        }
    }
}

/// Field case N2.
#[tokio::test]
async fn several_addresses_and_announcements_give_one_link() {
    let lab = Facility::new();
    let identity = lab.enrol(Role::Control, "c1");
    let c1 = lab.serve(identity.clone(), seeds(&[]), None).await;
    let ((silent, _), (second, _)) = (listen().await, listen().await);
    let again = Responder::start(Mdns::Loopback, lab.authority.fingerprint());
    let again = again.unwrap().unwrap();
    for address in [
        silent.local_addr(),
        second.local_addr(),
        Ok(c1.address.parse().unwrap()),
    ] {
        again.announce(&identity, address.unwrap()).unwrap();
    }
    let relay = Relay::start(second, &c1.address);
    let b1 = lab.bench("b1", multicast());
    let (_tried, _) = silent.accept().await.unwrap();
    relay.until_used().await;
    until_linked(b1.uplink.members(), &["c1"]).await;
    assert!(b1.uplink.recorded().await.is_ok());
    assert_eq!(c1.script.links.borrow().len(), 1);
}

#[tokio::test]
async fn one_seed_leads_to_every_member_even_one_that_comes_later() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let c2 = lab.member("c2", c1.seed()).await;
    let b1 = lab.bench("b1", c1.seed());
    until_linked(b1.uplink.members(), &["c1", "c2"]).await;
    let c3 = lab.member("c3", c2.seed()).await;
    until_linked(b1.uplink.members(), &["c1", "c2", "c3"]).await;
    until_linked(c1.peers.linked(), &["c2", "c3"]).await;
    until_linked(c2.peers.linked(), &["c1", "c3"]).await;
    until_linked(c3.peers.linked(), &["c1", "c2"]).await;
}

#[tokio::test]
async fn a_member_that_returns_on_another_port_is_found_again() {
    let lab = Facility::new();
    let (c1, c2) = (
        lab.member("c1", multicast()).await,
        lab.member("c2", multicast()).await,
    );
    let b1 = lab.bench("b1", multicast());
    until_linked(b1.uplink.members(), &["c1", "c2"]).await;
    until_linked(c2.peers.linked(), &["c1"]).await;
    drop(c1);
    until_linked(b1.uplink.members(), &["c2"]).await;
    until_linked(c2.peers.linked(), &[]).await;
    let c1 = lab.member("c1", multicast()).await;
    until_linked(b1.uplink.members(), &["c1", "c2"]).await;
    until_linked(c1.peers.linked(), &["c2"]).await;
    until_linked(c2.peers.linked(), &["c1"]).await;
}

#[tokio::test]
async fn when_the_address_in_use_fails_another_takes_over() {
    let lab = Facility::new();
    let ((first, in_use), (second, spare)) = (listen().await, listen().await);
    let identity = lab.enrol(Role::Control, "c1");
    let c1 = lab.serve(identity, seeds(&[]), Some(spare)).await;
    let (first, second) = (
        Relay::start(first, &c1.address),
        Relay::start(second, &c1.address),
    );
    let _b1 = lab.bench("b1", seeds(&[&in_use]));
    assert!(c1.link(0).await.ready().await);
    second.until_used().await;
    first.set(Relay::CALL_LANE, Flow::Cut);
    drop(first);
    assert!(c1.link(1).await.ready().await);
    c1.link(0).await.closed().await;
}

#[tokio::test]
async fn a_member_that_listens_everywhere_names_its_interfaces() {
    let lab = Facility::new();
    let identity = lab.enrol(Role::Control, "c1");
    let c1 = lab.serve(identity.clone(), seeds(&[]), None).await;
    // Only the announcer is told of the wildcard: the listener itself stays on loopback.
    let wildcard = c1.address.replace("127.0.0.1", "0.0.0.0").parse().unwrap();
    let (clock, cancel) = (lab.clock.clone(), CancellationToken::new());
    let _running = cancel.clone().drop_guard();
    let announcer = Peers::start(identity, clock, multicast(), wildcard, None, cancel).unwrap();
    assert!(announcer.addresses().contains(&c1.address));
    let b1 = lab.bench("b1", multicast());
    until_linked(b1.uplink.members(), &["c1"]).await;
}
