//! The client against scripted servers on real sockets.

use std::collections::VecDeque;

use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket};

use super::*;

const HANG_UP: String = String::new();
const COMMAND_ID: &str = "01J8ZQ3V6Y7M2N4P6R8S0T2V4Y";

/// Gives its responses in order, one to a connection, and hangs up once they are used.
struct Scripted {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Scripted {
    async fn start(responses: impl Into<VecDeque<String>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (seen, mut responses) = (requests.clone(), responses.into());
        tokio::spawn(async move {
            loop {
                let mut socket = BufReader::new(listener.accept().await.unwrap().0);
                let mut request = String::new();
                while socket.read_line(&mut request).await.unwrap() > 2 {}
                let length = (request.lines())
                    .find_map(|line| line.strip_prefix("content-length: "))
                    .map_or(0, |length| length.parse().unwrap());
                let mut body = (&mut socket).take(length);
                body.read_to_string(&mut request).await.unwrap();
                seen.lock().push(request);
                let response = responses.pop_front().unwrap_or(HANG_UP);
                socket.write_all(response.as_bytes()).await.unwrap();
            }
        });
        Self { url, requests }
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }
}

/// A port that stays ours, and refuses connections.
fn dead_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

fn http(status: &str, body: impl std::fmt::Display) -> String {
    format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{body}")
}

fn result(result: Value) -> String {
    http("200 OK", json!({"id": 1, "result": result}))
}

fn refusal(code: Code) -> String {
    let data = json!({"mhs_code": code, "retryable": code.retryable()});
    http("200 OK", json!({"error": {"message": "no", "data": data}}))
}

fn client(urls: &[&String]) -> Client {
    Client::new(urls, Some("secret"), None).unwrap()
}

async fn command(client: &Client) -> Result<Value, MhsError> {
    let params = json!({"command_id": COMMAND_ID, "deadline_ms": 60_000});
    client.call("mhs.command", params).await
}

#[tokio::test]
async fn a_command_fails_over_unchanged_and_the_member_that_answered_is_kept() {
    let (_port, dead) = dead_port();
    let silent = Scripted::start([]).await;
    let well = Scripted::start([result(json!("first")), result(json!("second"))]).await;
    let client = client(&[&dead, &silent.url, &well.url]);
    assert_eq!(command(&client).await.unwrap(), "first");
    let body = |request: &str| request.rsplit("\r\n").next().unwrap().to_owned();
    assert_eq!(body(&silent.requests()[0]), body(&well.requests()[0]));
    assert_eq!(command(&client).await.unwrap(), "second");
    assert_eq!(silent.requests().len(), 1);
}

#[tokio::test]
async fn once_an_attempt_may_have_acted_no_error_says_that_nothing_happened() {
    let busy = json!({"status": "rejected", "error": MhsError::new(Code::DeviceBusy, "busy")});
    let doubts = [HANG_UP, refusal(Code::OutcomeUnknown), http("502 X", "")];
    let denials = [
        refusal(Code::DeviceOffline),
        refusal(Code::SessionExpired),
        result(busy),
    ];
    for doubt in doubts {
        for denial in denials.clone() {
            let first = Scripted::start([doubt.clone()]).await;
            let second = Scripted::start([denial]).await;
            let client = client(&[&first.url, &second.url]);
            let error = command(&client).await.unwrap_err();
            assert_eq!(
                (&error.code, error.retryable),
                (&Code::OutcomeUnknown, false)
            );
            assert_eq!(error.details["command_id"], COMMAND_ID);
        }
    }
}

#[tokio::test]
async fn news_of_a_cut_output_reaches_the_caller_and_the_command_is_not_sent_again() {
    let cut = MhsError::new(Code::PreconditionUnmet, "it was switched off").reason("interrupted");
    let refused = json!({"status": "rejected", "error": cut.may_retry()});
    let silent = Scripted::start([]).await;
    let telling = Scripted::start([result(refused.clone())]).await;
    let next = Scripted::start([result(json!({"status": "completed"}))]).await;
    let client = client(&[&silent.url, &telling.url, &next.url]);
    assert_eq!(command(&client).await.unwrap(), refused);
    assert_eq!((telling.requests().len(), next.requests().len()), (1, 0));
}

#[tokio::test]
async fn what_was_never_sent_is_not_reported_as_unknown() {
    let (_port, dead) = dead_port();
    let offline = Scripted::start([refusal(Code::DeviceOffline)]).await;
    let error = command(&client(&[&offline.url, &dead])).await.unwrap_err();
    assert_eq!(error.code, Code::DeviceOffline);
    let error = command(&client(&[&dead])).await.unwrap_err();
    assert_eq!(error.code, Code::Unavailable);
    assert!(error.message.contains(&dead), "{error}");
}

#[tokio::test]
async fn a_bench_that_is_away_is_asked_for_once_at_each_member_and_the_caller_may_retry() {
    for code in [Code::DeviceOffline, Code::DeviceNotReady] {
        let first = Scripted::start([refusal(code.clone()), result(json!("done"))]).await;
        let second = Scripted::start([refusal(code.clone())]).await;
        let client = client(&[&first.url, &second.url]);
        let error = command(&client).await.unwrap_err();
        assert_eq!((&error.code, error.retryable), (&code, true));
        assert_eq!((first.requests().len(), second.requests().len()), (1, 1));
        assert_eq!(command(&client).await.unwrap(), "done");
    }
}

#[tokio::test]
async fn an_act_that_could_happen_twice_is_sent_once() {
    for method in ["mhs.command", "mhs.safety.reset", "x-fabric.tokens.create"] {
        let (first, second) = (Scripted::start([]).await, Scripted::start([]).await);
        let client = client(&[&first.url, &second.url]);
        let error = client.call(method, json!({})).await.unwrap_err();
        assert_eq!(error.code, Code::OutcomeUnknown);
        assert_eq!((first.requests().len(), second.requests().len()), (1, 0));
    }
}

#[tokio::test]
async fn a_refusal_is_final_and_keeps_its_code_at_any_http_status() {
    let unauthorised = refusal(Code::Unauthenticated).replace("200 OK", "401 Unauthorized");
    let first = Scripted::start([unauthorised]).await;
    let second = Scripted::start([]).await;
    let client = client(&[&first.url, &second.url]);
    let error = command(&client).await.unwrap_err();
    assert_eq!(
        (&error.code, &*error.message),
        (&Code::Unauthenticated, "no")
    );
    assert!(second.requests().is_empty());
}

#[tokio::test]
async fn a_token_follows_no_redirect_and_no_descriptor_request() {
    let elsewhere = Scripted::start([]).await;
    let redirect = http(&format!("307 Moved\r\nlocation: {}", elsewhere.url), "");
    let server = Scripted::start([redirect, http("200 OK", "{}")]).await;
    let client = client(&[&server.url]);
    assert_eq!(command(&client).await.unwrap_err().code, Code::Unavailable);
    client.descriptor(PATIENCE).await.unwrap();
    assert!(elsewhere.requests().is_empty());
    let requests = server.requests();
    assert!(requests[0].contains("Bearer secret") && !requests[1].contains("secret"));
}

#[test]
fn a_token_is_never_readied_for_plain_http_off_loopback() {
    let refusal = |url| Client::new([url], Some("secret"), None).err();
    for url in ["http://lab.test", "mhs://lab.test", "http://127.0.0.1.test"] {
        assert_eq!(refusal(url).unwrap().code, Code::TransportInsecure);
    }
    for url in ["http://localhost:1", "http://[::1]:1", "mhs://127.0.0.2"] {
        assert_eq!(refusal(url), None);
    }
}

#[test]
fn an_address_is_read_as_people_write_it_and_no_password_is_echoed() {
    for (written, base) in [
        (" mhs://localhost ", "http://localhost:7400/"),
        ("http://localhost:1/mhs/v1/rpc", "http://localhost:1/"),
        ("https://lab.test/fabric/", "https://lab.test/fabric"),
    ] {
        assert_eq!(base_url(written).unwrap().as_str(), base);
    }
    for written in ["localhost:7400", "", "https://me:secret@lab.test", "mhs://"] {
        assert!(!base_url(written).unwrap_err().message.contains("secret"));
    }
}

#[tokio::test]
async fn an_artifact_is_held_to_its_digest() {
    let server = Scripted::start([http("200 OK", "image"), http("200 OK", "imagf")]).await;
    let (client, digest) = (client(&[&server.url]), Digest::of_bytes(b"image"));
    let device = DeviceId::literal("mhs://lab/b1/camera");
    assert_eq!(client.artifact(&device, digest).await.unwrap(), b"image");
    let error = client.artifact(&device, digest).await.unwrap_err();
    assert!(error.has_reason("artifact_digest_mismatch"));
}

#[tokio::test]
async fn events_go_on_through_another_member_until_the_session_ends() {
    let event = |seq| {
        http(
            "200 OK",
            format!("id: s:{seq}\ndata: {{\"params\": {seq}}}\n\n"),
        )
    };
    let expired = refusal(Code::SessionExpired).replace("200 OK", "403 Forbidden");
    let first = Scripted::start([event(1)]).await;
    let second = Scripted::start([event(2), expired]).await;
    let client = client(&[&first.url, &second.url]);
    let session = fabric_schemas::SessionId::generate();
    let mut events = client.events(session).await.unwrap();
    assert_eq!(events.next().await.unwrap(), 1);
    assert_eq!(events.next().await.unwrap(), 2);
    assert!(second.requests()[0].contains("last-event-id: s:1"));
    assert_eq!(events.next().await.unwrap_err().code, Code::SessionExpired);
}
