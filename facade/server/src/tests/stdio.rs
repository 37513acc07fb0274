use std::future::pending;

use fabric_proto::bench::BenchCall;
use fabric_schemas::Code;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, Lines, duplex};
use tokio::net::TcpListener;

use super::lab::{HALT, PSU, PUMP};
use super::server::{Server, error_of, request};
use fabric_facade::client::Client;
use fabric_facade::limits::MAX_REQUEST_BYTES;

struct Pipes {
    input: DuplexStream,
    output: Lines<BufReader<DuplexStream>>,
}

impl Pipes {
    fn to(addresses: &[std::net::SocketAddr]) -> Self {
        let urls = addresses.iter().map(|address| format!("http://{address}"));
        let client = Client::new(urls, Some("agent"), None).unwrap();
        let ((input, stdin), (stdout, output)) = (duplex(4096), duplex(4096));
        tokio::spawn(crate::stdio::serve(client, stdin, stdout, pending()));
        let output = BufReader::new(output).lines();
        Self { input, output }
    }

    async fn send(&mut self, line: impl ToString) {
        let line = line.to_string() + "\n";
        self.input.write_all(line.as_bytes()).await.unwrap();
    }

    async fn send_as(&mut self, id: &str, mut request: Value) {
        request["id"] = id.into();
        self.send(request).await;
    }

    async fn next(&mut self) -> Value {
        serde_json::from_str(&self.output.next_line().await.unwrap().unwrap()).unwrap()
    }
}

#[tokio::test]
async fn a_bad_line_gets_its_error_and_the_next_is_in_step() {
    let server = Server::start().await;
    let mut pipes = Pipes::to(&[server.address]);
    for (line, code) in [
        ("\n \r\n{\"jsonrpc\":".to_owned(), Code::ParseError),
        ("\u{feff}{}".to_owned(), Code::ParseError),
        ("x".repeat(3 * MAX_REQUEST_BYTES), Code::PayloadTooLarge),
        ("[]".to_owned(), Code::InvalidRequest),
    ] {
        pipes.send(line).await;
        assert_eq!(error_of(&pipes.next().await).code, code);
    }
    pipes
        .send(json!({"jsonrpc": "2.0", "method": "mhs.hello"}))
        .await;
    pipes
        .send(json!([request("mhs.devices.list", json!({}))]))
        .await;
    assert!(pipes.next().await[0]["result"]["devices"].is_array());
    pipes.send_as("last", request("mhs.hello", json!({}))).await;
    let hello = pipes.next().await;
    assert_eq!(hello["id"], "last");
    assert!(
        hello["result"]["features"]
            .as_array()
            .unwrap()
            .contains(&"stdio".into())
    );
}

#[tokio::test]
async fn a_stop_overtakes_the_queue_and_no_reset_that_it_passed_undoes_it() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let mut pipes = Pipes::to(&[server.address]);
    server.lab.arrange(|state| state.stalled.push("b1"));
    let write = json!({"device_id": PSU, "resource_id": "main", "patch": {"level": 1}});
    let mut hasty = write.clone();
    hasty["deadline_ms"] = 1.into();
    pipes
        .send_as("write", agent.request("mhs.resource.write", write))
        .await;
    pipes
        .send_as("hasty", agent.request("mhs.resource.write", hasty))
        .await;
    pipes
        .send_as(
            "reset",
            agent.request("mhs.safety.reset", json!({"device_id": PSU})),
        )
        .await;
    pipes
        .send_as("stop", request("mhs.safety.estop", json!({})))
        .await;
    assert_eq!(pipes.next().await["id"], "stop");

    // The hasty write's deadline must have passed.
    tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    server.lab.arrange(|state| state.stalled.clear());
    assert_eq!(pipes.next().await["id"], "write");
    assert_eq!(error_of(&pipes.next().await).code, Code::OutcomeTimeout);
    assert_eq!(error_of(&pipes.next().await).code, Code::ResetRefused);
    assert!(matches!(
        server.lab.take_asked()[..],
        [(_, BenchCall::Command(_))]
    ));
}

#[tokio::test]
async fn a_stop_does_not_wait_for_a_member_that_has_fallen_silent() {
    let (server, silent) = (
        Server::start().await,
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let mut pipes = Pipes::to(&[silent.local_addr().unwrap(), server.address]);
    let stop = json!({"device_id": PUMP, "deadline_ms": 600_000});
    pipes.send(request("mhs.safety.estop", stop)).await;
    assert_eq!(pipes.next().await["result"]["status"], "completed");
}

#[tokio::test]
async fn a_devices_own_stop_overtakes_its_queue_and_nothing_that_it_passed_acts() {
    let server = Server::start().await;
    let mut pipes = Pipes::to(&[server.address]);
    pipes.send(request("mhs.session.open", json!({}))).await;
    let mut agent = server.user("agent");
    agent.session_id = pipes.next().await["result"]["session_id"].take();
    server.lab.take_asked();
    server.lab.arrange(|state| state.stalled.push("b1"));
    let write = json!({"device_id": PSU, "resource_id": "main", "patch": {"level": 1}});
    let write = || agent.request("mhs.resource.write", write.clone());
    pipes.send_as("first", write()).await;
    server.lab.until(|state| state.asked.len() == 1).await;
    pipes.send_as("passed", write()).await;
    let halt = json!({"device_id": PSU, "capability_id": HALT});
    pipes
        .send_as("halt", agent.request("mhs.command", halt))
        .await;
    pipes.send_as("later", write()).await;
    server.lab.until(|state| state.asked.len() == 2).await;

    server.lab.arrange(|state| state.stalled.clear());
    for _ in 0..4 {
        let answer = pipes.next().await;
        match answer["id"] == "passed" {
            true => assert!(error_of(&answer).has_reason("overtaken_by_stop")),
            false => assert_eq!(answer["result"]["status"], "completed"),
        }
    }
    let asked = server.lab.take_asked();
    assert!(matches!(&asked[..], [_, (_, BenchCall::Command(it)), _] if it.capability_id == HALT));
}
