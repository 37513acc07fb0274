//! Processes of different versions.

use std::sync::Arc;

use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::wire::Wire;
use fabric_proto::{Role, pb};
use fabric_schemas::Code;
use rustls::{ClientConfig, ServerConfig};
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use super::facility::*;
use crate::find::{DialError, dial};
use crate::wire::benches_client::BenchesClient;
use crate::{tls, wire};

const VERSION_1: &[u8] = b"labfabric/1";

#[tokio::test]
async fn a_member_refuses_link_version_1_with_the_alert_that_names_the_cause() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let ca = c1.script.authority.fingerprint();
    let connector = tls::connector(ca, None, lab.clock.clone()).unwrap();
    let mut old = ClientConfig::clone(connector.config());
    old.alpn_protocols = vec![VERSION_1.to_vec()];
    let dialled = dial(&Arc::new(old).into(), &c1.address).await;
    assert!(matches!(dialled, Err(DialError::OtherVersion)));
}

#[tokio::test]
async fn a_bench_logs_that_a_member_speaks_another_link_version() {
    let (lab, log) = (Facility::new(), Log::capture());
    let acceptor = tls::acceptor(&lab.enrol(Role::Control, "c1"), lab.clock.clone()).unwrap();
    let mut old = ServerConfig::clone(acceptor.config());
    old.alpn_protocols = vec![VERSION_1.to_vec()];
    let (listener, address) = listen().await;
    let _b1 = lab.bench("b1", seeds(&[&address]));
    let (tcp, _) = listener.accept().await.unwrap();
    assert!(TlsAcceptor::from(Arc::new(old)).accept(tcp).await.is_err());
    until(log, |log| log.contains("does not speak link version 2")).await;
}

/// To an older build, a call or a question that it does not know reads as one with no kind.
#[tokio::test]
async fn an_unknown_call_is_refused_by_name_and_the_link_goes_on() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let b1 = lab.bench("b1", c1.seed());
    let link = c1.link(0).await;
    let (call, origin) = (BenchCall::ListUnsettled, Origin::unasked(Instant::now()));

    let sent = link.send_call(
        &call,
        |_| pb::BenchCall::default(),
        origin.clone(),
        far_deadline(),
    );
    let refusal = sent.await.unwrap_err();
    assert_eq!(refusal.code, Code::UnsupportedFeature);
    assert!(
        refusal
            .message
            .starts_with("b1 does not support `ListUnsettled`")
    );
    assert!(b1.script.calls.borrow().is_empty());
    assert!(link.call(&call, origin, far_deadline()).await.is_ok());
}

#[tokio::test]
async fn an_unknown_question_is_refused_and_the_connection_goes_on() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let (ca, b1) = (
        c1.script.authority.fingerprint(),
        lab.enrol(Role::Bench, "b1"),
    );
    let connector = tls::connector(ca, Some(&b1), lab.clock.clone()).unwrap();
    let mut member = BenchesClient::new(dial(&connector, &c1.address).await.unwrap().channel);

    let status = member.consult(pb::Question::default()).await.unwrap_err();
    assert_eq!(
        wire::refusal(&status).unwrap().code,
        Code::UnsupportedFeature
    );
    let known: pb::Question = fabric_proto::Question::Archived.to_wire();
    assert!(member.consult(known).await.is_ok());
}
