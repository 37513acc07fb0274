//! Joining.

use std::path::Path;

use fabric_proto::Role;
use fabric_proto::pb::Application;
use fabric_schemas::{Code, Timestamp};
use fabric_trust::{Authority, Identity, JoinToken};
use tempfile::tempdir;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::facility::*;
use super::relay::{Flow, Relay};
use crate::find::dial;
use crate::tls;
use crate::wire::joining_client::JoiningClient;
use crate::*;

async fn join_by_seeds(dir: &Path, token: &JoinToken) -> Result<Identity, LinkError> {
    let (discovery, cancel) = (seeds(&[]), CancellationToken::new());
    let joining = join(dir, token, &discovery, &cancel);
    timeout(PATIENCE, joining).await.unwrap()
}

async fn until_spent(member: &Member) {
    let secrets = member.script.secrets.subscribe();
    until(secrets, |secrets| secrets.values().all(Option::is_some)).await;
}

#[tokio::test]
async fn a_bench_joins_and_links_with_nothing_but_its_token() {
    let (c1, dir) = (
        Facility::new().member("c1", seeds(&[])).await,
        tempdir().unwrap(),
    );
    let token = c1.token(Role::Bench, "b1").to_string().parse().unwrap();
    join_by_seeds(dir.path(), &token).await.unwrap();
    assert!(Authority::load(dir.path()).unwrap().is_none());
    let identity = Identity::load(dir.path()).unwrap().unwrap();
    let _b1 = Bench::start(identity.clone(), seeds(&[]));
    let link = c1.link(0).await;
    assert!(link.ready().await);
    assert_eq!(link.peer().certificate_pem, identity.certificate_pem());
    assert_eq!(link.peer().key, identity.signing_key().verifying_key());
}

#[tokio::test]
async fn a_control_member_receives_the_authority() {
    let (lab, dir) = (Facility::new(), tempdir().unwrap());
    let c1 = lab.member("c1", seeds(&[])).await;
    let identity = join_by_seeds(dir.path(), &c1.token(Role::Control, "c2")).await;
    let copy = Facility {
        authority: Authority::load(dir.path()).unwrap().unwrap(),
        clock: lab.clock.clone(),
    };
    let c2 = copy.serve(identity.unwrap(), seeds(&[]), None).await;
    let b1 = copy.bench("b1", c2.seed());
    until_linked(b1.uplink.members(), &["c1", "c2"]).await;
}

#[tokio::test]
async fn a_lost_answer_is_asked_for_again() {
    let (c1, dir) = (
        Facility::new().member("c1", seeds(&[])).await,
        tempdir().unwrap(),
    );
    let (listener, address) = listen().await;
    let relay = Relay::start(listener, &c1.address);
    let mut token = c1.token(Role::Bench, "b1");
    token.seeds = vec![address];
    let held = c1.script.gate.write().await;
    let lose_the_answer = async {
        until_spent(&c1).await;
        relay.set(0, Flow::Cut);
        drop(held);
    };
    let (joined, ()) = tokio::join!(join_by_seeds(dir.path(), &token), lose_the_answer);
    assert_eq!(*joined.unwrap().name(), "b1");
}

#[tokio::test]
async fn an_interrupted_join_resumes_in_its_own_folder_only() {
    let (c1, dir) = (
        Facility::new().member("c1", seeds(&[])).await,
        tempdir().unwrap(),
    );
    let token = c1.token(Role::Bench, "b1");
    let held = c1.script.gate.write().await;
    tokio::select! {
        _ = join_by_seeds(dir.path(), &token) => panic!("the member has not answered"),
        () = until_spent(&c1) => drop(held),
    }
    assert!(Identity::load(dir.path()).unwrap().is_none());
    let elsewhere = join_by_seeds(tempdir().unwrap().path(), &token).await;
    assert!(matches!(elsewhere, Err(LinkError::Refused(_))));
    assert!(join_by_seeds(dir.path(), &token).await.is_ok());
}

#[tokio::test]
async fn a_key_is_certified_only_for_its_holder() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let token = c1.token(Role::Bench, "b1");
    let signed = |name| {
        fabric_trust::application::to_join(&token, lab.enrol(Role::Bench, name).signing_key())
    };
    let application = Application {
        public_key: signed("b2").public_key,
        ..signed("b1")
    };
    let connector = tls::connector(token.ca, None, lab.clock.clone()).unwrap();
    let mut client = JoiningClient::new(dial(&connector, &c1.address).await.unwrap().channel);
    let status = client.join(application).await.unwrap_err();
    assert_eq!(wire::refusal(&status).unwrap().code, Code::Unauthenticated);
    assert!(c1.script.secrets.borrow().values().all(Option::is_none));
    assert_eq!(
        client
            .join(signed("b1"))
            .await
            .unwrap()
            .into_inner()
            .issuing_key_pem,
        None
    );
}

/// Field case N1. A test cannot set the host's clock back, so the facility's is 57 years ahead.
#[tokio::test]
async fn a_bench_whose_clock_is_decades_behind_joins_and_works() {
    let lab = Facility::founded(Timestamp::now().plus(57 * YEAR));
    let (c1, dir) = (lab.member("c1", seeds(&[])).await, tempdir().unwrap());
    let identity = join_by_seeds(dir.path(), &c1.token(Role::Bench, "b1")).await;
    let identity = identity.unwrap();
    // It comes back a year later, to a member whose certificate is newer than any time it knows.
    let later = lab.clock.now().plus(YEAR);
    lab.clock.observe(later);
    let c2 = lab.member("c2", seeds(&[])).await;
    drop(c1);
    let b1 = Bench::start(identity, c2.seed());
    until_linked(b1.uplink.members(), &["c2"]).await;
    assert!(b1.uplink.recorded().await.is_ok());
    assert!(b1.clock.now() >= later && !b1.clock.wall().1);
}

/// Field case N3.
#[tokio::test]
async fn a_joiner_that_finds_no_member_says_to_set_seeds_and_can_be_stopped() {
    let (log, dir) = (Log::capture(), tempdir().unwrap());
    let foreign = Facility::new().member("c1", seeds(&[])).await;
    let mut token = Facility::new()
        .member("c1", seeds(&[]))
        .await
        .token(Role::Bench, "b1");
    token.seeds.clear();
    let (discovery, cancel) = (foreign.seed(), CancellationToken::new());
    let attempt = format!("{}: it belongs to another facility", foreign.address);
    let read_the_log = async {
        let advises = |line: &str| line.contains("set `seeds`") && line.contains(&attempt);
        until(log, |log| log.lines().any(advises)).await;
        cancel.cancel();
    };
    let (joined, ()) = tokio::join!(join(dir.path(), &token, &discovery, &cancel), read_the_log);
    assert!(matches!(joined, Err(LinkError::Cancelled)));
}
