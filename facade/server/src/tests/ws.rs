use fabric_proto::bench::BenchCall;
use fabric_schemas::{Code, published};
use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use super::events::{batch, queue};
use super::lab::{HALT, PSU, PUMP};
use super::server::{Server, User, error_of, request};
use fabric_facade::limits::{MAX_REQUEST_BYTES, MAX_STREAMS};

pub struct Socket(WebSocketStream<MaybeTlsStream<TcpStream>>);

/// The socket, or the status that refused it.
async fn connect(server: &Server, token: &str, query: &str, protocol: &str) -> Result<Socket, u16> {
    let url = format!("ws://{}/mhs/v1/ws{query}", server.address);
    let mut request = url.into_client_request().unwrap();
    let headers = request.headers_mut();
    headers.insert("authorization", format!("Bearer {token}").parse().unwrap());
    headers.insert("sec-websocket-protocol", protocol.parse().unwrap());
    match connect_async(request).await {
        Ok((socket, _)) => Ok(Socket(socket)),
        Err(Error::Http(response)) => Err(response.status().as_u16()),
        Err(error) => panic!("{error}"),
    }
}

impl Socket {
    pub async fn open(server: &Server) -> Self {
        connect(server, "agent", "", "mhs.v1").await.unwrap()
    }

    pub async fn send(&mut self, message: impl ToString) {
        self.0
            .send(Message::text(message.to_string()))
            .await
            .unwrap();
    }

    pub async fn next(&mut self) -> Value {
        loop {
            match self.0.next().await.unwrap().unwrap() {
                Message::Text(text) => return serde_json::from_str(&text).unwrap(),
                Message::Ping(_) => {}
                other => panic!("{other:?}"),
            }
        }
    }

    async fn subscribe(&mut self, user: &User, device: &str) -> Value {
        let params = json!({"streams": ["state"], "device_id": device});
        self.send(user.request("mhs.subscribe", params)).await;
        self.next().await["result"]["subscription_id"].take()
    }

    async fn event(&mut self) -> Value {
        let mut notification = self.next().await;
        assert_eq!(notification["method"], "mhs.event");
        published::validate("event", &notification["params"]).unwrap();
        notification["params"].take()
    }

    async fn close_code(&mut self) -> u16 {
        loop {
            if let Message::Close(frame) = self.0.next().await.unwrap().unwrap() {
                return frame.unwrap().code.into();
            }
        }
    }
}

#[tokio::test]
async fn subscriptions_of_several_sessions_share_a_socket_and_go_on_at_the_next() {
    let server = Server::start().await;
    let (one, other) = (server.session("agent").await, server.session("agent").await);
    let mut socket = Socket::open(&server).await;
    let of_psu = socket.subscribe(&one, PSU).await;
    let of_pump = socket.subscribe(&other, PUMP).await;
    for (bench, device, subscription) in [("b1", PSU, &of_psu), ("b2", PUMP, &of_pump)] {
        queue(&server, bench, batch(device, &[7, 8]));
        for (seq, payload) in [(1, 7), (2, 8)] {
            let event = socket.event().await;
            assert_eq!(event["subscription_id"], *subscription);
            assert_eq!(
                json!([event["seq"], event["payload"]]),
                json!([seq, payload])
            );
        }
    }

    let query = format!("?session_id={}", one.session_id.as_str().unwrap());
    let mut next = connect(&server, "agent", &query, "mhs.v1").await.unwrap();
    assert_eq!(next.event().await["payload"]["reason"], "reconnected");
    assert_eq!(socket.event().await["payload"]["reason"], "taken_over");
    assert_eq!(
        connect(&server, "viewer", &query, "mhs.v1").await.err(),
        Some(403)
    );
}

#[tokio::test]
async fn a_stop_is_served_on_a_socket_that_is_full_of_waiting_calls() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let mut socket = Socket::open(&server).await;
    server.lab.arrange(|state| state.stalled.push("b1"));
    let write = json!({"device_id": PSU, "resource_id": "main", "patch": {"level": 1}});
    for _ in 0..65 {
        socket
            .send(agent.request("mhs.resource.write", write.clone()))
            .await;
    }
    assert_eq!(error_of(&socket.next().await).code, Code::ConnectionLimit);
    socket
        .send(request("mhs.safety.estop", json!({"device_id": PUMP})))
        .await;
    assert_eq!(socket.next().await["result"]["status"], "completed");
    assert_eq!(server.lab.take_stops()[0].0, PUMP);

    let halt = json!({"device_id": PSU, "capability_id": HALT});
    socket.send(agent.request("mhs.command", halt)).await;
    let is_halt = |(_, call): &(String, BenchCall)| matches!(call, BenchCall::Command(it) if it.capability_id == HALT);
    tokio::select! {
        refusal = socket.next() => panic!("{refusal}"),
        () = server.lab.until(|state| state.asked.iter().any(is_halt)) => {}
    }

    drop(socket);
    let is_command = |(_, call): &&(String, BenchCall)| matches!(call, BenchCall::Command(_));
    (server
        .lab
        .until(|state| state.asked.iter().filter(is_command).count() == 65))
    .await;
}

#[tokio::test]
async fn a_socket_takes_batches_and_outlives_a_message_that_is_not_json() {
    let server = Server::start().await;
    let mut socket = Socket::open(&server).await;
    socket.send("{").await;
    assert_eq!(error_of(&socket.next().await).code, Code::ParseError);
    socket
        .send(json!([
            request("mhs.hello", json!({})),
            request("none", json!({}))
        ]))
        .await;
    let answers = socket.next().await;
    assert_eq!(answers[0]["result"]["endpoint_id"], "mhs://demo");
    assert_eq!(error_of(&answers[1]).code, Code::MethodNotFound);
}

#[tokio::test]
async fn each_end_of_a_socket_has_its_close_code() {
    let server = Server::start().await;
    let mut binary = Socket::open(&server).await;
    binary.0.send(Message::binary(&b"{}"[..])).await.unwrap();
    assert_eq!(binary.close_code().await, 1002);

    let mut oversized = Socket::open(&server).await;
    // The server may close before all of it is written.
    let _ = (oversized
        .0
        .send(Message::text(" ".repeat(MAX_REQUEST_BYTES + 1))))
    .await;
    assert!(!matches!(
        oversized.0.next().await,
        Some(Ok(Message::Text(_)))
    ));

    let mut revoked = connect(&server, "viewer", "", "mhs.v1").await.unwrap();
    server.lab.arrange(|state| state.revoked.push("viewer"));
    revoked.send(request("mhs.hello", json!({}))).await;
    assert_eq!(revoked.close_code().await, 1008);

    let mut last = Socket::open(&server).await;
    drop(server);
    assert_eq!(last.close_code().await, 1001);
}

#[tokio::test]
async fn a_socket_needs_a_token_its_subprotocol_and_a_place() {
    let server = Server::start().await;
    for (token, query, protocol, status) in [
        ("nobody", "", "mhs.v1", 401),
        ("agent", "", "chat", 400),
        ("agent", "?token=agent", "mhs.v1", 400),
    ] {
        assert_eq!(
            connect(&server, token, query, protocol).await.err(),
            Some(status)
        );
    }
    let mut held = Vec::new();
    for _ in 0..MAX_STREAMS {
        held.push(Socket::open(&server).await);
    }
    assert_eq!(
        connect(&server, "agent", "", "mhs.v1").await.err(),
        Some(429)
    );
}
