use fabric_evidence::DEFAULT_PAGE_RECEIPTS;
use fabric_schemas::{Code, published};
use serde_json::json;

use super::lab::{PSU, PUMP};
use super::server::Server;

const EXPORT: &str = "mhs.evidence.export";
const VERIFY: &str = "mhs.evidence.verify";

#[tokio::test]
async fn a_chain_is_given_only_to_who_may_read_every_device_in_it() {
    let server = Server::start().await;
    let confined = server.user("b2-only");
    for method in [EXPORT, VERIFY] {
        confined.ok(method, json!({"device_id": PUMP})).await;
        assert_eq!(confined.err(method, json!({})).await.code, Code::Forbidden);
        assert_eq!(
            confined.err(method, json!({"device_id": PSU})).await.code,
            Code::DeviceUnknown
        );
    }
    server
        .lab
        .arrange(|state| state.devices.retain(|id, _| id.path().starts_with("b2/")));
    assert_eq!(confined.err(EXPORT, json!({})).await.code, Code::Forbidden);
    server.lab.arrange(|state| state.devices.clear());
    assert_eq!(
        server.user("stranger").err(EXPORT, json!({})).await.code,
        Code::Forbidden
    );
}

#[tokio::test]
async fn a_page_verifies_until_it_is_altered() {
    let server = Server::start().await;
    (0..4).for_each(|_| server.lab.add_to_record("a test"));
    let viewer = server.user("viewer");
    assert_eq!(
        viewer.err(EXPORT, json!({"limit": 0})).await.code,
        Code::InvalidParams
    );
    let first = viewer.ok(EXPORT, json!({"limit": 1})).await;
    let mut rest = viewer
        .ok(
            EXPORT,
            json!({"since_receipt": first["receipts"][0]["receipt_id"]}),
        )
        .await;
    published::validate("evidence-bundle", &rest).unwrap();
    let report = viewer.ok(VERIFY, json!({"bundle": rest})).await;
    assert_eq!(
        (&report["valid"], &report["checked"]),
        (&json!(true), &json!(3))
    );

    rest["receipts"][1]["principal"]["id"] = "someone else".into();
    let report = viewer.ok(VERIFY, json!({"bundle": rest})).await;
    assert_eq!(
        (&report["valid"], &report["checked"]),
        (&json!(false), &json!(1))
    );
    let finding = &report["errors"][0];
    assert_eq!(
        (&finding["seq"], &finding["mhs_code"]),
        (&json!(3), &json!(Code::ChainBroken))
    );
    assert_eq!(
        viewer.err(VERIFY, json!({"bundle": {}})).await.code,
        Code::EvidenceSchemaInvalid
    );
}

#[tokio::test]
async fn without_a_bundle_the_whole_record_is_verified() {
    let server = Server::start().await;
    (0..=DEFAULT_PAGE_RECEIPTS).for_each(|_| server.lab.add_to_record("again"));
    let report = server.user("viewer").ok(VERIFY, json!({})).await;
    assert_eq!(
        (&report["valid"], &report["checked"]),
        (&json!(true), &json!(DEFAULT_PAGE_RECEIPTS + 1))
    );
}
