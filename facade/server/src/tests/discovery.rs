use fabric_schemas::{Code, Digest, published};
use serde_json::json;

use super::lab::{DOSE, HALT, METER, PSU, PUMP};
use super::server::{Server, body, each, refusal};

#[tokio::test]
async fn hello_agrees_on_a_major_version() {
    let server = Server::start().await;
    let agent = server.user("agent");
    let hello = agent
        .ok("mhs.hello", json!({"protocol_versions": ["2.0", "1.3"]}))
        .await;
    assert_eq!(hello["mhs_version"], "1.0");
    assert_eq!(
        hello["features"],
        json!([
            "MHS.SAFETY.NOT_CERTIFIED",
            "batch",
            "http",
            "sse",
            "ws",
            "mcp"
        ])
    );
    for offered in [json!(["2.0", "10.0"]), json!([])] {
        let error = agent
            .err("mhs.hello", json!({"protocol_versions": offered}))
            .await;
        assert_eq!(error.code, Code::VersionUnsupported);
    }
}

#[tokio::test]
async fn a_caller_sees_only_the_devices_that_it_may_read_even_while_benches_are_down() {
    let server = Server::start().await;
    server.lab.arrange(|state| state.down = vec!["b1", "b2"]);
    for (token, visible) in [
        ("viewer", json!([METER, PSU, PUMP])),
        ("b2-only", json!([PUMP])),
        ("stranger", json!([])),
    ] {
        for method in ["mhs.hello", "mhs.devices.list"] {
            let result = server.user(token).ok(method, json!({})).await;
            assert_eq!(each(&result["devices"], "device_id"), visible);
        }
    }
    let confined = server.user("b2-only");
    let hidden = confined
        .err("mhs.devices.get", json!({"device_id": PSU}))
        .await;
    assert_eq!(hidden.code, Code::DeviceUnknown);
    let stateless = confined.ok("mhs.devices.get", json!({})).await;
    assert!(stateless["device_id"] == PUMP && stateless["resources"][0].get("state").is_none());
}

#[tokio::test]
async fn a_filter_narrows_the_list_and_a_misspelt_one_is_refused() {
    let server = Server::start().await;
    let viewer = server.user("viewer");
    for (filter, found) in [
        (json!({"capability": "cap.actuation.*"}), json!([PUMP])),
        (json!({"risk_class": "R0"}), json!([METER])),
        (json!({"tag": "psu", "mode": "simulated"}), json!([PSU])),
        (json!({"mode": "hardware"}), json!([])),
    ] {
        let listed = viewer
            .ok(
                "mhs.devices.list",
                json!({"detail": "full", "filter": filter}),
            )
            .await;
        assert_eq!(each(&listed["devices"], "device_id"), found);
        for manifest in listed["devices"].as_array().unwrap() {
            published::validate("device", manifest).unwrap();
        }
    }
    let error = viewer
        .err("mhs.devices.list", json!({"filter": {"tags": "psu"}}))
        .await;
    assert!(
        error.code == Code::InvalidParams && error.message.contains("filter.tags"),
        "{error}"
    );
}

#[tokio::test]
async fn a_manifest_has_state_unless_it_is_declined_and_one_digest_either_way() {
    let server = Server::start().await;
    let viewer = server.user("viewer");
    let full = viewer
        .ok("mhs.devices.get", json!({"device_id": PSU}))
        .await;
    published::validate("device", &full).unwrap();
    assert_eq!(each(&full["resources"], "revision"), json!([7, 7]));
    let bare = viewer
        .ok(
            "mhs.devices.get",
            json!({"device_id": PSU, "include_state": false}),
        )
        .await;
    assert_eq!(each(&bare["resources"], "state"), json!([null, null]));
    assert!(
        bare["x-fabric-digest"].is_string() && bare["x-fabric-digest"] == full["x-fabric-digest"]
    );
}

#[tokio::test]
async fn only_shipped_schemas_and_bound_classes_are_served() {
    let server = Server::start().await;
    let viewer = server.user("viewer");
    let receipt = published::schema("receipt").unwrap();
    for name in [
        "receipt.schema.json",
        "https://openmhs.invalid/schema/0.9/receipt.schema.json",
    ] {
        let found = viewer.ok("mhs.schema.get", json!({"ref": name})).await;
        assert_eq!(
            (&found["schema"], &found["digest"]),
            (receipt, &json!(Digest::of_json(receipt)))
        );
    }
    let fetched = viewer
        .get("/mhs/v1/schema/receipt.schema.json")
        .send()
        .await
        .unwrap();
    assert_eq!(body(fetched).await, *receipt);
    for name in [
        "../receipt.schema.json",
        "https://other.example/receipt.schema.json",
        "cap.world.step.v1",
    ] {
        let error = viewer.err("mhs.schema.get", json!({"ref": name})).await;
        assert_eq!(
            (&error.code, &error.details["ref"]),
            (&Code::InvalidParams, &json!(name))
        );
    }
    let unknown = viewer.get("/mhs/v1/schema/..%2Freceipt.schema.json");
    assert_eq!(refusal(unknown).await, (404, Code::InvalidParams));
}

#[tokio::test]
async fn a_binding_selects_the_schema_that_is_in_effect() {
    let server = Server::start().await;
    let viewer = server.user("viewer");
    let class = viewer.ok("mhs.schema.get", json!({"ref": DOSE})).await;
    published::validate("capability", &class["schema"]).unwrap();
    for (params, title) in [
        (
            json!({"ref": DOSE, "device_id": PUMP, "resource": "aux"}),
            "aux",
        ),
        (json!({"ref": HALT}), "main"),
    ] {
        assert_eq!(
            viewer.ok("mhs.schema.get", params).await["schema"]["input_schema"]["title"],
            title
        );
    }
    let ambiguous = viewer
        .err("mhs.schema.get", json!({"ref": DOSE, "device_id": PUMP}))
        .await;
    assert!(ambiguous.has_reason("resource_required"));
}

#[tokio::test]
async fn the_status_of_several_devices_is_their_worst_case_and_never_a_guess() {
    let server = Server::start().await;
    let (viewer, status) = (server.user("viewer"), "mhs.safety.status");
    assert_eq!(
        viewer.ok(status, json!({})).await["estop"]["engaged"],
        false
    );
    server.lab.arrange(|state| state.down.push("b2"));
    let partial = viewer.ok(status, json!({})).await;
    assert_eq!(
        (&partial["estop"]["engaged"], &partial["risk_class"]),
        (&json!(null), &json!("R2"))
    );
    assert_eq!(
        each(&partial["interlocks"], "state"),
        json!(["closed", "closed", "unknown"])
    );
    assert_eq!(partial["x-fabric"]["unreachable"], json!(["b2"]));
    assert_eq!(
        viewer.err(status, json!({"device_id": PUMP})).await.code,
        Code::DeviceOffline
    );
    viewer
        .ok("mhs.safety.estop", json!({"device_id": PSU}))
        .await;
    assert_eq!(viewer.ok(status, json!({})).await["estop"]["engaged"], true);
    assert_eq!(
        viewer.ok(status, json!({"device_id": METER})).await["estop"]["engaged"],
        false
    );
}
