//! A served [`Lab`], and callers of it.

use std::net::SocketAddr;
use std::sync::Arc;

use fabric_schemas::{Code, CommandId, MhsError, json, published};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::lab::Lab;
use crate::{ServeOptions, serve};

pub const RPC: &str = "/mhs/v1/rpc";

pub struct Server {
    pub lab: Arc<Lab>,
    pub address: SocketAddr,
    _shutdown: DropGuard,
}

/// One principal, and the params that it sends with every call.
#[derive(Clone)]
pub struct User {
    http: reqwest::Client,
    url: String,
    token: &'static str,
    pub session_id: Value,
}

impl Server {
    pub async fn start() -> Self {
        Self::with(Lab::new(), ServeOptions::default()).await
    }

    pub async fn with(lab: Arc<Lab>, options: ServeOptions) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, shutdown) = (listener.local_addr().unwrap(), CancellationToken::new());
        tokio::spawn(serve(lab.clone(), listener, options, shutdown.clone()));
        Self {
            lab,
            address,
            _shutdown: shutdown.drop_guard(),
        }
    }

    pub fn user(&self, token: &'static str) -> User {
        User {
            http: http_client([]),
            url: format!("http://{}", self.address),
            token,
            session_id: Value::Null,
        }
    }

    /// A session on all that the principal is granted.
    pub async fn session(&self, token: &'static str) -> User {
        let user = self.user(token).open(json!({})).await;
        self.lab.take_asked();
        user
    }

    /// Writes one request as the agent, and leaves the rest to the test.
    pub async fn write(&self, body: &str) -> TcpStream {
        let request = format!(
            "POST {RPC} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer agent\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        socket.write_all(request.as_bytes()).await.unwrap();
        socket
    }
}

pub fn http_client(roots: impl IntoIterator<Item = reqwest::Certificate>) -> reqwest::Client {
    #[expect(deprecated, reason = "ring is the provider of the whole product")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only(roots);
    builder.build().unwrap()
}

pub fn request(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
}

pub async fn body(response: Response) -> Value {
    serde_json::from_slice(&response.bytes().await.unwrap()).unwrap()
}

/// The error of a response, once it is seen to be all that the specification asks of one.
pub fn error_of(response: &Value) -> MhsError {
    let wire = &response["error"];
    published::validate("error", &wire["data"]).unwrap_or_else(|why| panic!("{why}: {response}"));
    let error: MhsError = serde_json::from_value(wire["data"].clone()).unwrap();
    assert!(Code::KNOWN.contains(&error.code) && !error.remediation.is_empty());
    assert!(wire["data"]["retryable"].is_boolean() && response["jsonrpc"] == "2.0");
    assert_eq!(wire["code"], error.code.jsonrpc_number());
    assert_eq!(wire["message"], error.message);
    error
}

pub async fn refusal(request: RequestBuilder) -> (u16, Code) {
    let response = request.send().await.unwrap();
    assert_eq!(response.headers()["connection"], "close");
    let status = response.status().as_u16();
    (status, error_of(&body(response).await).code.clone())
}

impl User {
    pub fn at(&self, server: &Server) -> Self {
        self.lent_to(server, self.token)
    }

    /// Another principal that presents this one's session.
    pub fn lent_to(&self, server: &Server, token: &'static str) -> Self {
        Self {
            session_id: self.session_id.clone(),
            ..server.user(token)
        }
    }

    pub fn http(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        match self.token {
            "" => request,
            token => request.bearer_auth(token),
        }
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.http(Method::GET, path)
    }

    pub fn post(&self, text: impl ToString) -> RequestBuilder {
        let request = self.http(Method::POST, RPC).body(text.to_string());
        request.header("content-type", "application/json; charset=utf-8")
    }

    pub async fn send(&self, text: impl ToString) -> Value {
        body(self.post(text).send().await.unwrap()).await
    }

    /// A request with this user's session, a deadline and a `command_id`, unless `params` has them.
    pub fn request(&self, method: &str, mut params: Value) -> Value {
        let given = params.as_object_mut().unwrap();
        given.entry("session_id").or_insert(self.session_id.clone());
        given.entry("deadline_ms").or_insert(600_000.into());
        given
            .entry("command_id")
            .or_insert(json::to_value(&CommandId::generate()));
        request(method, params)
    }

    pub async fn call(&self, method: &str, params: Value) -> Result<Value, MhsError> {
        let response = self
            .post(self.request(method, params))
            .send()
            .await
            .unwrap();
        assert_eq!(response.status(), 200);
        let response = body(response).await;
        assert_eq!(response["id"], 1);
        response
            .get("result")
            .cloned()
            .ok_or_else(|| error_of(&response))
    }

    pub async fn ok(&self, method: &str, params: Value) -> Value {
        self.call(method, params).await.unwrap()
    }

    pub async fn err(&self, method: &str, params: Value) -> MhsError {
        self.call(method, params).await.unwrap_err()
    }

    pub async fn open(&self, params: Value) -> Self {
        Self {
            session_id: self.ok("mhs.session.open", params).await["session_id"].clone(),
            ..self.clone()
        }
    }
}

/// One member of each item of an array.
pub fn each(items: &Value, member: &str) -> Value {
    items
        .as_array()
        .unwrap()
        .iter()
        .map(|item| item[member].clone())
        .collect()
}
