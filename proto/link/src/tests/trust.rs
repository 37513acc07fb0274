//! Who is refused.

use std::future::ready;
use std::os::unix::fs::PermissionsExt;

use fabric_proto::Role;
use fabric_proto::pb::cluster::PeerRequest;
use fabric_proto::pb::{Addresses, Nothing};
use fabric_schemas::manifest::Manifest;
use fabric_schemas::{Name, Timestamp};
use fabric_trust::{Authority, Identity, RootKey, TrustError};
use serde_json::json;
use tonic::transport::Channel;

use super::facility::*;
use super::scripted::ScriptedBench;
use crate::find::dial;
use crate::tls;
use crate::wire::benches_client::BenchesClient;
use crate::wire::members_client::MembersClient;
use crate::*;

/// Connects as `identity`, trusting the member whoever `identity` is.
async fn connect(member: &Member, identity: Option<&Identity>) -> Result<Channel, String> {
    let (ca, clock) = (
        member.script.authority.fingerprint(),
        member.script.clock.clone(),
    );
    let connector = tls::connector(ca, identity, clock).unwrap();
    Ok(dial(&connector, &member.address).await?.channel)
}

/// Which of a bench's call, a bench's lane and a member's three calls are served.
async fn served(member: &Member, identity: Option<&Identity>) -> [bool; 5] {
    let Ok(channel) = connect(member, identity).await else {
        return [false; 5];
    };
    let (mut bench, mut peer) = (
        BenchesClient::new(channel.clone()),
        MembersClient::new(channel),
    );
    let mut lane = tonic::Request::new(futures::stream::once(ready(Default::default())));
    lane.metadata_mut().insert(wire::LINK_ID, 1.into());
    [
        bench.recorded(Nothing {}).await.is_ok(),
        bench.stop_lane(lane).await.is_ok(),
        peer.call(PeerRequest::default()).await.is_ok(),
        peer.urgent(PeerRequest::default()).await.is_ok(),
        peer.meet(Addresses::default()).await.is_ok(),
    ]
}

#[tokio::test]
async fn each_role_reaches_its_own_calls_and_no_others() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let (bench, member) = (lab.enrol(Role::Bench, "b1"), lab.enrol(Role::Control, "c2"));
    assert_eq!(
        served(&c1, Some(&bench)).await,
        [true, true, false, false, false]
    );
    assert_eq!(
        served(&c1, Some(&member)).await,
        [false, false, true, true, true]
    );
    assert_eq!(*c1.script.heard.borrow(), ["b1", "c2", "c2"]);
}

#[tokio::test]
async fn a_peer_with_no_certificate_is_refused() {
    let c1 = Facility::new().member("c1", seeds(&[])).await;
    assert!(connect(&c1, None).await.is_ok(), "it may still join");
    assert_eq!(served(&c1, None).await, [false; 5]);
    assert!(c1.script.heard.borrow().is_empty());
}

#[tokio::test]
async fn another_facilitys_certificate_is_refused_though_the_names_match() {
    let c1 = Facility::new().member("c1", seeds(&[])).await;
    let other = Facility::new();
    for role in [Role::Bench, Role::Control] {
        assert_eq!(
            served(&c1, Some(&other.enrol(role, "x1"))).await,
            [false; 5]
        );
    }
    assert!(c1.script.heard.borrow().is_empty());
}

#[tokio::test]
async fn only_a_control_member_of_the_facility_is_taken_for_one() {
    let lab = Facility::new();
    let foreign = Facility::new().enrol(Role::Control, "c1");
    for (identity, reason) in [
        (foreign, "another facility"),
        (lab.enrol(Role::Bench, "c1"), "Purpose"),
    ] {
        let impostor = lab.serve(identity, seeds(&[]), None).await;
        let refusal = connect(&impostor, None).await.unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[tokio::test]
async fn a_certificate_expires_by_the_facilitys_time() {
    let lab = Facility::new();
    let old = lab.enrol(Role::Bench, "b1");
    lab.clock.observe(Timestamp::now().plus(21 * YEAR));
    let c1 = lab.member("c1", seeds(&[])).await;
    assert_eq!(served(&c1, Some(&old)).await, [false; 5]);
    assert!(served(&c1, Some(&lab.enrol(Role::Bench, "b1"))).await[0]);
}

fn manifest(device_id: &str) -> Manifest {
    let safety = json!({
        "risk_class": fabric_schemas::manifest::RiskClass::default(),
        "estop": fabric_schemas::manifest::Estop::software(None),
        "safe_state": {"description": "off", "achieved_by": []},
    });
    let manifest = json!({
        "mhs_version": "1.0", "device_id": device_id, "instance_id": "01J8ZQ3V6Y7M2N4P6R8S0T2V4Y",
        "display_name": "Supply", "mode": "simulated", "resources": [], "capabilities": [],
        "safety": safety,
    });
    serde_json::from_value(manifest).unwrap()
}

#[tokio::test]
async fn a_bench_that_uses_another_benchs_name_is_refused() {
    let (lab, log) = (Facility::new(), Log::capture());
    let c1 = lab.member("c1", seeds(&[])).await;
    let start = |name, chain, device| {
        let identity = lab.enrol(Role::Bench, name);
        let mut script = ScriptedBench::of(&identity);
        script.hello.genesis.bench = Some(Name::literal(chain));
        script.hello.manifests.push(manifest(device));
        Bench::scripted(script, identity, c1.seed())
    };
    let _by_chain = start("x1", "b1", "mhs://lab/x1/psu");
    let _by_device = start("b", "b", "mhs://lab/b1/psu");
    for reason in [
        "bench x1 of mhs://lab offered a chain that is not its own",
        "bench b of mhs://lab offered the device mhs://lab/b1/psu",
    ] {
        until(log.clone(), |log| log.contains(reason)).await;
    }
    assert!(c1.script.links.borrow().is_empty());
    let _honest = start("b1", "b1", "mhs://lab/b1/psu");
    assert!(c1.link(0).await.ready().await);
}

#[test]
fn keys_are_kept_private_and_read_back() {
    let (lab, dir) = (Facility::new(), tempfile::tempdir().unwrap());
    let dir = dir.path().join("c1");
    assert!(Identity::load(&dir).unwrap().is_none() && Authority::load(&dir).unwrap().is_none());
    let identity = lab.enrol(Role::Control, "c1");
    identity.save(&dir).unwrap();
    lab.authority.save(&dir).unwrap();
    let loaded = Identity::load(&dir).unwrap().unwrap();
    assert_eq!(loaded.signing_key(), identity.signing_key());
    assert_eq!(loaded.certificate_pem(), identity.certificate_pem());
    let authority = Authority::load(&dir).unwrap().unwrap();
    assert_eq!(authority.ca_pem(), loaded.ca_pem());
    assert!(
        authority
            .enrol(Role::Bench, loaded.name(), Timestamp::now())
            .is_ok()
    );
    for file in dir.read_dir().unwrap() {
        let mode = file.unwrap().metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
    }
}

#[test]
fn a_newer_damaged_or_mismatched_file_is_refused_by_name() {
    let (lab, dir) = (Facility::new(), tempfile::tempdir().unwrap());
    let other = tempfile::tempdir().unwrap();
    lab.enrol(Role::Bench, "b2").save(other.path()).unwrap();
    let other_key = std::fs::read_to_string(other.path().join("identity.key")).unwrap();
    for (file, text, expected) in [
        (
            "identity.json",
            r#"{"version": 2}"#,
            "identity.json has version 2",
        ),
        ("identity.json", r#"{"vers"#, "identity.json is damaged"),
        ("identity.key", "", "identity.key is damaged"),
        ("identity.key", &other_key, "certifies another key"),
    ] {
        lab.enrol(Role::Bench, "b1").save(dir.path()).unwrap();
        std::fs::write(dir.path().join(file), text).unwrap();
        let message = Identity::load(dir.path()).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn no_facility_is_founded_on_an_unset_clock() {
    let founded = Authority::create(&Name::literal("lab"), Timestamp::from_ms(60_000));
    assert!(matches!(founded, Err(TrustError::ClockUnset(_))));
}

#[tokio::test]
async fn a_bench_that_was_away_while_the_time_was_set_back_links_and_renews_its_certificate() {
    let (lab, now) = (Facility::new(), Timestamp::now());
    lab.clock.observe(now.plus(5 * YEAR));
    let from_the_future = lab.enrol(Role::Bench, "b1");
    let set_back = fabric_schemas::time::FacilityTime { era: 1, time: now };
    lab.clock.observe(set_back);
    let member = lab.member("c1", seeds(&[])).await;

    let bench = Bench::start(from_the_future.clone(), member.seed());
    until_linked(bench.uplink.members(), &["c1"]).await;
    assert!(bench.clock.now() < now.plus(YEAR) && lab.clock.now() < now.plus(YEAR));
    let renewed = async {
        while from_the_future.issued_at() > now.plus(YEAR) {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, renewed).await.unwrap();
}

#[tokio::test]
async fn a_revocation_ends_the_old_keys_open_links_and_spares_those_that_were_proved_anew() {
    let now = Timestamp::now();
    let (root, authority) = RootKey::create(&Name::literal("lab"), now).unwrap();
    let old = Facility {
        authority,
        ..Facility::new()
    };
    let date = now.plus(std::time::Duration::from_millis(1));
    let key = root.new_issuing_key(date).unwrap();
    let new = Facility {
        authority: key.clone().revoking_before(date),
        ..Facility::new()
    };

    // c1 will be given the new key. The thief has the old one, and is linked as c2 and as a bench.
    let own = old.enrol(Role::Control, "c1");
    let c1 = new.serve(own.clone(), seeds(&[]), None).await;
    let c2 = old.member("c2", c1.seed()).await;
    let b1 = old.bench("b1", c1.seed());
    until_linked(b1.uplink.members(), &["c1", "c2"]).await;
    until_linked(c1.peers.linked(), &["c2"]).await;
    let link = c1.link(0).await;
    let (as_member, as_bench) = (old.enrol(Role::Control, "c2"), old.enrol(Role::Bench, "x1"));
    let mut peer = MembersClient::new(connect(&c1, Some(&as_member)).await.unwrap());
    let mut bench = BenchesClient::new(connect(&c1, Some(&as_bench)).await.unwrap());
    assert!(peer.call(PeerRequest::default()).await.is_ok());
    assert!(bench.recorded(Nothing {}).await.is_ok());

    for step in [&key, &new.authority] {
        assert!(own.renew(step, new.clock.read()).unwrap());
        link.prove(&own, far_deadline()).await.unwrap();
    }
    until_linked(b1.uplink.members(), &["c1"]).await;
    until_linked(c1.peers.linked(), &[]).await;
    assert!(link.is_ready() && c1.script.links.borrow().len() == 1);
    assert!(peer.call(PeerRequest::default()).await.is_err());
    assert!(bench.recorded(Nothing {}).await.is_err());
    for thief in [as_member, as_bench] {
        assert_eq!(served(&c1, Some(&thief)).await, [false; 5]);
    }
    // A bench that was away is known by its own key.
    assert!(served(&c1, Some(&old.enrol(Role::Bench, "b1"))).await[0]);

    // A joiner gives its secret to no one under the old key.
    let mut token = c1.token(Role::Control, "c3");
    token.seeds = vec![c2.address.clone()];
    let (log, dir) = (Log::capture(), tempfile::tempdir().unwrap());
    let (discovery, cancel) = (seeds(&[]), tokio_util::sync::CancellationToken::new());
    c2.script
        .secrets
        .send_modify(|all| *all = [(token.secret_digest(), None)].into());
    let refused = |line: &str| {
        line.contains("not joining") && line.contains(&c2.address) && line.contains(tls::REVOKED)
    };
    tokio::select! {
        _ = join(dir.path(), &token, &discovery, &cancel) => panic!("it joined the thief"),
        _ = until(log, |log| log.lines().any(refused)) => {}
    }
    assert!(c2.script.secrets.borrow().values().all(Option::is_none));
}

#[tokio::test]
async fn a_bench_takes_no_time_from_whoever_it_asks_for_a_renewal() {
    let (lab, now) = (Facility::new(), Timestamp::now());
    lab.clock.observe(now.plus(5 * YEAR));
    let member = lab.member("c1", seeds(&[])).await;
    let clock = FacilityClock::new(now);
    let anonymous = tls::connector(lab.authority.fingerprint(), None, clock.clone()).unwrap();
    assert!(dial(&anonymous, &member.address).await.is_ok());
    assert!(clock.now() < now.plus(YEAR));
}
