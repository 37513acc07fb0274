//! One caller takes all that it can, and others are still served.

use std::sync::Arc;
use std::time::Duration;

use fabric_facade::limits::{CONNECTIONS, MAX_REQUEST_BYTES, MAX_UNCOUNTED_CONNECTIONS, MEMORY};
use fabric_schemas::Code;
use futures::future::select_all;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::lab::PSU;
use super::server::{RPC, Server, error_of, request};
use super::ws::Socket;

/// What one principal can take.
const MOST_MEMORY: usize = MEMORY.size - MEMORY.reserve;
/// Only a failing test waits so long. It is less than the server's own timeouts.
const GIVE_UP: Duration = Duration::from_secs(25);

fn hello() -> Value {
    request("mhs.hello", json!({}))
}

fn allow_many_sockets() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
}

async fn status(socket: &mut TcpStream) -> String {
    let mut line = [0; "HTTP/1.1 200".len()];
    socket.read_exact(&mut line).await.unwrap();
    String::from_utf8_lossy(&line[line.len() - 3..]).into_owned()
}

/// Waits until the agent's calls are refused for its memory, or no longer are.
async fn until_agent(server: &Server, is_refused: bool) {
    let probe = request("mhs.devices.list", json!({"filter": {"tag": "pump"}}));
    let agent = server.user("agent");
    let changed = async {
        loop {
            let answer = agent.send(&probe).await;
            if (answer["error"]["data"]["details"]["reason"] == "memory_limit") == is_refused {
                return;
            }
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(GIVE_UP, changed).await.unwrap();
}

/// Another principal's largest request is served, and so is the agent's own stop.
async fn assert_others_are_served(server: &Server) {
    let probe = request("x-fabric.status", json!({})).to_string();
    let largest = probe.clone() + &" ".repeat(MAX_REQUEST_BYTES - probe.len());
    for token in ["viewer", "operator"] {
        assert!(server.user(token).send(&largest).await["result"].is_object());
    }
    let stop = request("mhs.safety.estop", json!({"device_id": PSU}));
    let receipt = server.user("agent").send(stop).await;
    assert_eq!(receipt["result"]["status"], "completed");
}

#[tokio::test]
async fn bodies_that_are_half_sent_take_only_their_principals_share() {
    for path in [RPC, "/mcp"] {
        let server = Server::start().await;
        let start = format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer agent\r\n\
             Content-Type: application/json\r\nContent-Length: {MAX_REQUEST_BYTES}\r\n\r\n[1,"
        );
        let mut flood = Vec::new();
        for _ in 0..=MOST_MEMORY / MAX_REQUEST_BYTES {
            let mut socket = TcpStream::connect(server.address).await.unwrap();
            socket.write_all(start.as_bytes()).await.unwrap();
            flood.push(socket);
        }
        let answered = select_all(flood.iter_mut().map(|socket| Box::pin(status(socket))));
        assert_eq!(answered.await.0, "429");
        until_agent(&server, true).await;
        assert_others_are_served(&server).await;
        drop(flood);
        until_agent(&server, false).await;
    }
}

#[tokio::test]
async fn a_request_counts_with_the_size_that_it_has_once_it_is_parsed() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    server.lab.arrange(|state| state.stalled.push("b1"));
    let padding = vec![json!({}); MOST_MEMORY / 640];
    let read = json!({"device_id": PSU, "resource_id": "main", "x-padding": padding});
    let read = agent.request("mhs.resource.read", read);
    let mut socket = Socket::open(&server).await;
    socket.send(&read).await;
    server.lab.until(|state| !state.asked.is_empty()).await;

    socket.send(&read).await;
    let refusal = socket.next().await;
    assert!(error_of(&refusal).has_reason("memory_limit") && refusal["id"] == 1);
    server.lab.arrange(|state| state.stalled.clear());
    assert!(socket.next().await["result"].is_object());
    until_agent(&server, false).await;
}

#[tokio::test]
async fn answers_that_are_not_read_take_only_their_principals_share() {
    let server = Server::start().await;
    // An answer is then larger than the kernel's buffers.
    server.lab.arrange(|state| {
        let psu = Arc::make_mut(state.devices.get_mut(PSU).unwrap());
        psu.description.display_name = "x".repeat(MOST_MEMORY / 4);
    });
    let list = request("mhs.devices.list", json!({})).to_string();
    let (mut flood, mut statuses) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        flood.push(server.write(&list).await);
    }
    for socket in &mut flood {
        statuses.push(status(socket).await);
    }
    statuses.sort();
    assert_eq!(statuses, ["200", "200", "200", "200", "429", "429"]);
    assert_others_are_served(&server).await;
    drop(flood);
    until_agent(&server, false).await;

    // The socket's own buffer has the first, and the others wait for it.
    let mut socket = Socket::open(&server).await;
    for _ in 0..6 {
        socket.send(&list).await;
    }
    until_agent(&server, true).await;
    assert_others_are_served(&server).await;
    drop(socket);
    until_agent(&server, false).await;
}

#[tokio::test]
async fn one_principals_connections_and_those_without_a_token_shut_nobody_out() {
    allow_many_sockets();
    let server = Server::start().await;
    let mut counted = Vec::new();
    let probe = request("x-fabric.status", json!({})).to_string();
    for _ in 0..CONNECTIONS.size - CONNECTIONS.reserve {
        let mut socket = server.write(&probe).await;
        assert_eq!(status(&mut socket).await, "200");
        counted.push(socket);
    }
    let refusal = server.user("agent").send(hello()).await;
    assert_eq!(error_of(&refusal).code, Code::ConnectionLimit);
    let stop = server
        .user("agent")
        .post(request("mhs.safety.estop", json!({})));
    let stopped = stop.send().await.unwrap();
    assert!(stopped.status() == 200 && stopped.headers()["connection"] == "close");

    let mut silent = Vec::new();
    for _ in 0..MAX_UNCOUNTED_CONNECTIONS + 10 {
        silent.push(TcpStream::connect(server.address).await.unwrap());
    }
    let oldest = timeout(GIVE_UP, silent[0].read(&mut [0])).await;
    assert_eq!(oldest.unwrap().unwrap(), 0);
    assert_others_are_served(&server).await;
}
