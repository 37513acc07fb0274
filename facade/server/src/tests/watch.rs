use fabric_schemas::Code;
use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use super::server::{Server, error_of};

type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

/// Connects as a browser does, and asks for `methods`.
async fn watch(server: &Server, token: &str, methods: &[&str]) -> Result<Socket, Error> {
    let url = format!("ws://{}/x-fabric/v1/watch", server.address);
    let mut request = url.into_client_request().unwrap();
    let offered = format!("labfabric.watch.v1, bearer.{token}");
    (request.headers_mut()).insert("sec-websocket-protocol", offered.parse().unwrap());
    let (mut socket, response) = connect_async(request).await?;
    assert_eq!(
        response.headers()["sec-websocket-protocol"],
        "labfabric.watch.v1"
    );
    let params = json!({"deadline_ms": 5000});
    let request = |it: &&str| json!({"jsonrpc": "2.0", "id": it, "method": it, "params": params});
    let batch: Value = methods.iter().map(request).collect();
    socket.send(Message::text(batch.to_string())).await?;
    Ok(socket)
}

/// The next message that is more than a sign of life.
async fn news(socket: &mut Socket) -> Value {
    loop {
        let text = socket.next().await.unwrap().unwrap().into_text().unwrap();
        if text.as_str() != "[]" {
            return serde_json::from_str(&text).unwrap();
        }
    }
}

#[tokio::test]
async fn a_watch_is_sent_what_has_changed_until_its_token_is_revoked() {
    let server = Server::start().await;
    let methods = ["x-fabric.status", "mhs.safety.status"];
    let mut socket = watch(&server, "agent", &methods).await.unwrap();
    assert_eq!(news(&mut socket).await.as_array().unwrap().len(), 2);

    server.lab.arrange(|state| state.down.push("b2"));
    let changed = news(&mut socket).await;
    assert_eq!(changed.as_array().unwrap().len(), 1);
    assert_eq!(
        changed[0]["result"]["x-fabric"]["unreachable"],
        json!(["b2"])
    );

    server.lab.arrange(|state| state.revoked.push("agent"));
    assert_eq!(error_of(&news(&mut socket).await).code.area(), "AUTH");
    let refused = watch(&server, "agent", &methods).await;
    assert!(matches!(refused, Err(Error::Http(it)) if it.status() == 401));
}

#[tokio::test]
async fn a_call_that_acts_cannot_be_watched() {
    let server = Server::start().await;
    let methods = ["x-fabric.status", "mhs.session.open"];
    let mut socket = watch(&server, "agent", &methods).await.unwrap();
    assert_eq!(
        error_of(&news(&mut socket).await).code,
        Code::InvalidRequest
    );
}
