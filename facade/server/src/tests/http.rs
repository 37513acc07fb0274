use fabric_proto::bench::ARTIFACT_CHUNK_BYTES;
use fabric_schemas::{Code, Digest, published};
use reqwest::Method;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::lab::{Lab, PSU, PUMP};
use super::server::{RPC, Server, body, http_client, refusal, request};
use crate::{ServeError, ServeOptions, ServedTls, Tls};
use fabric_facade::limits::MAX_REQUEST_BYTES;

fn hello() -> serde_json::Value {
    request("mhs.hello", json!({}))
}

#[tokio::test]
async fn every_route_with_data_needs_a_valid_token() {
    let server = Server::start().await;
    let artifact = format!(
        "/mhs/v1/artifacts/{}?device_id={PSU}",
        Digest::of_bytes(b"")
    );
    for user in [server.user(""), server.user("forged")] {
        let gets = ["/mhs/v1/events", "/mhs/v1/schema/device", &artifact].map(|it| user.get(it));
        for request in gets.into_iter().chain([user.post(hello())]) {
            assert_eq!(refusal(request).await, (401, Code::Unauthenticated));
        }
        let response = user.post(hello()).send().await.unwrap();
        assert_eq!(response.headers()["www-authenticate"], "Bearer");
        assert!(!response.text().await.unwrap().contains("forged"));
    }
}

#[tokio::test]
async fn a_request_in_the_wrong_form_is_refused_with_an_error_body() {
    let server = Server::start().await;
    let agent = server.user("agent");
    let untyped = || agent.http(Method::POST, RPC).body(hello().to_string());
    for (request, status) in [
        (agent.get(RPC), 405),
        (agent.get("/elsewhere"), 404),
        (untyped(), 415),
        (untyped().header("content-type", "text/plain"), 415),
        (agent.post("[]"), 400),
        (agent.post("7"), 400),
    ] {
        assert_eq!(refusal(request).await, (status, Code::InvalidRequest));
    }
    assert_eq!(
        agent.get(RPC).send().await.unwrap().headers()["allow"],
        "POST"
    );
}

#[tokio::test]
async fn a_body_may_fill_the_limit_and_not_pass_it() {
    let server = Server::start().await;
    let padded = |size: usize| hello().to_string() + &" ".repeat(size - hello().to_string().len());
    let agent = server.user("agent");
    assert!(agent.send(padded(MAX_REQUEST_BYTES)).await["result"].is_object());
    let chunks = futures::stream::iter([Ok::<_, String>(padded(MAX_REQUEST_BYTES + 1))]);
    let chunked = agent.post("").body(reqwest::Body::wrap_stream(chunks));
    assert_eq!(refusal(chunked).await, (413, Code::PayloadTooLarge));

    // A plain client writes all of its body before it reads.
    let mut answer = String::new();
    let mut socket = server.write(&padded(2 * MAX_REQUEST_BYTES)).await;
    socket.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 413") && answer.contains("PAYLOAD_TOO_LARGE"));
}

#[tokio::test]
async fn only_known_hosts_and_origins_are_served() {
    let options = ServeOptions {
        allowed_hosts: vec!["Lab.example".to_owned()],
        allowed_origins: vec!["https://console.example".to_owned(), "null".to_owned()],
        tls: None,
    };
    let server = Server::with(Lab::new(), options).await;
    let own = format!("http://localhost:{}", server.address.port());
    for (header, value, admitted) in [
        ("host", "LOCALHOST:1", true),
        ("host", "[::1]", true),
        ("host", "lab.example:443", true),
        ("host", "other.example", false),
        ("host", "localhost.other.example", false),
        ("host", "other.example@localhost", false),
        ("host", "", false),
        ("origin", &own, true),
        ("origin", "https://console.example", true),
        ("origin", "http://localhost:1", false),
        ("origin", "null", false),
    ] {
        let agent = server.user("agent");
        for request in [agent.post(hello()), agent.get("/healthz")] {
            let request = request.header(header, value);
            match admitted {
                true => assert_eq!(request.send().await.unwrap().status(), 200, "{value}"),
                false => assert_eq!(refusal(request).await, (403, Code::Forbidden), "{value}"),
            }
        }
    }
    let preflight = server.user("").http(Method::OPTIONS, RPC);
    let response = preflight
        .header("origin", "https://console.example")
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 204);
    assert_eq!(
        response.headers()["access-control-allow-origin"],
        "https://console.example"
    );
}

#[tokio::test]
async fn the_descriptor_is_public_and_lists_only_what_the_reader_may_read() {
    let server = Server::start().await;
    for (token, devices) in [
        ("", json!([])),
        ("forged", json!([])),
        ("b2-only", json!([PUMP])),
    ] {
        let response = server.user(token).get("/.well-known/mhs.json").send().await;
        let descriptor = body(response.unwrap()).await;
        published::validate("endpoint-descriptor", &descriptor).unwrap();
        assert_eq!(
            (&descriptor["auth"], &descriptor["devices"]),
            (&json!(["bearer"]), &devices)
        );
    }
}

#[tokio::test]
async fn a_member_without_authority_is_alive_and_not_ready() {
    let server = Server::start().await;
    let anyone = server.user("");
    assert_eq!(anyone.get("/readyz").send().await.unwrap().status(), 200);
    server.lab.arrange(|state| state.cut_off = true);
    assert_eq!(
        refusal(anyone.get("/readyz")).await,
        (503, Code::Unavailable)
    );
    assert_eq!(anyone.get("/healthz").send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn an_artifact_of_several_chunks_arrives_whole_for_those_who_may_read_its_device() {
    let server = Server::start().await;
    let bytes: Vec<u8> = (0..2 * ARTIFACT_CHUNK_BYTES + 3)
        .map(|n| (n % 251) as u8)
        .collect();
    let path = format!(
        "/mhs/v1/artifacts/{}?device_id={PSU}",
        Digest::of_bytes(&bytes)
    );
    server.lab.arrange(|state| state.artifact = bytes.clone());
    let viewer = server.user("viewer");
    let response = viewer.get(&path).send().await.unwrap();
    assert_eq!(response.headers()["content-type"], "image/png");
    assert!(response.bytes().await.unwrap() == bytes);
    assert_eq!(
        refusal(server.user("b2-only").get(&path)).await,
        (404, Code::DeviceUnknown)
    );
    let misspelt = viewer.get("/mhs/v1/artifacts/abc");
    assert_eq!(refusal(misspelt).await, (400, Code::InvalidParams));
    server.lab.arrange(|state| state.down.push("b1"));
    assert_eq!(refusal(viewer.get(&path)).await, (503, Code::DeviceOffline));
}

fn tls_options(certificate_pem: String, key_pem: String) -> Result<ServeOptions, ServeError> {
    let pair = Tls {
        certificate_pem,
        key_pem,
    };
    Ok(ServeOptions {
        tls: Some(ServedTls::new(&pair)?),
        ..ServeOptions::default()
    })
}

#[tokio::test]
async fn with_a_certificate_the_api_speaks_only_tls() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let saved_on_windows = format!("\u{feff}{}", issued.cert.pem().replace('\n', "\r\n"));
    let options = tls_options(saved_on_windows, issued.signing_key.serialize_pem());
    let server = Server::with(Lab::new(), options.unwrap()).await;
    let _silent = TcpStream::connect(server.address).await.unwrap();
    let client = http_client([reqwest::Certificate::from_der(issued.cert.der()).unwrap()]);
    let request = client
        .post(format!("https://{}{RPC}", server.address))
        .bearer_auth("agent");
    let request = request
        .header("content-type", "application/json")
        .body(hello().to_string());
    assert_eq!(
        body(request.send().await.unwrap()).await["result"]["endpoint_id"],
        "mhs://demo"
    );
    assert!(server.user("agent").post(hello()).send().await.is_err());
}

#[test]
fn a_key_that_is_not_the_certificates_is_refused_at_the_start() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let other = rcgen::KeyPair::generate().unwrap().serialize_pem();
    for key in [other, "not a key".to_owned()] {
        let options = tls_options(issued.cert.pem(), key);
        assert!(matches!(options, Err(ServeError::Tls(_))));
    }
}
