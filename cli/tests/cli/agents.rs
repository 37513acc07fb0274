//! MCP hosts that lose answers, restart and vanish. The instruments' own state is the judge.

mod outputs;
mod repeats;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use fabric_schemas::CommandId;
use serde_json::{Value, json};

use crate::bridges::Child;
use crate::harness::{Lab, eventually, rpc};

/// An MCP host that does only what a test tells it to.
enum Host {
    Stdio(Child),
    Http { address: String, token: String },
}

/// A call whose answer has not been read. Dropping it hangs up.
struct Pending {
    id: String,
    connection: Option<TcpStream>,
}

impl Host {
    fn stdio(lab: &Lab) -> Self {
        let mut child = Child::start(lab, "mcp");
        let info = json!({"name": "a test", "version": "1"});
        let offer =
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info});
        child.call("initialize", offer);
        Self::Stdio(child)
    }

    fn http(lab: &Lab, member: &str) -> Self {
        Self::Http {
            address: lab.url(member).trim_start_matches("http://").to_owned(),
            token: fs::read_to_string(lab.token_file("agent"))
                .unwrap()
                .trim()
                .to_owned(),
        }
    }

    fn both(lab: &Lab) -> [Self; 2] {
        [Self::stdio(lab), Self::http(lab, "c1")]
    }

    fn post(&mut self, mut message: Value) -> Option<TcpStream> {
        message["jsonrpc"] = "2.0".into();
        let body = message.to_string();
        let (address, token) = match self {
            Self::Stdio(child) => {
                writeln!(child.stdin, "{body}").unwrap();
                return None;
            }
            Self::Http { address, token } => (address, token),
        };
        let mut connection = TcpStream::connect(&*address).unwrap();
        let request = format!(
            "POST /mcp HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n\
             Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n\
             MCP-Protocol-Version: 2025-11-25\r\nConnection: close\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        connection.write_all(request.as_bytes()).unwrap();
        Some(connection)
    }

    fn request(&mut self, method: &str, params: Value) -> Pending {
        let id = CommandId::generate().to_string();
        let connection = self.post(json!({"id": id, "method": method, "params": params}));
        Pending { id, connection }
    }

    fn begin(&mut self, tool: &str, arguments: &Value) -> Pending {
        self.request("tools/call", json!({"name": tool, "arguments": arguments}))
    }

    fn cancel(&mut self, id: &str) {
        let cancel = json!({"method": "notifications/cancelled", "params": {"requestId": id}});
        self.post(cancel).map(body);
    }

    fn answer(&mut self, pending: Pending) -> Value {
        let mut answer: Value = match self {
            Self::Stdio(child) => child.until(|message| message["id"] == pending.id),
            Self::Http { .. } => serde_json::from_str(&body(pending.connection.unwrap())).unwrap(),
        };
        assert!(answer["result"].is_object(), "{answer}");
        answer["result"].take()
    }

    /// The result's content, and the words after it.
    fn succeeds(&mut self, tool: &str, arguments: &Value) -> (Value, String) {
        self.expect(tool, arguments, false)
    }

    /// The error's content, and the words that it leads with.
    fn fails(&mut self, tool: &str, arguments: &Value) -> (Value, String) {
        self.expect(tool, arguments, true)
    }

    fn expect(&mut self, tool: &str, arguments: &Value, is_error: bool) -> (Value, String) {
        let pending = self.begin(tool, arguments);
        let mut result = self.answer(pending);
        let text = result["content"][0]["text"].as_str().unwrap();
        assert_eq!(result["isError"], is_error, "{tool} {arguments}: {text}");
        let words = text
            .lines()
            .nth(usize::from(!is_error))
            .unwrap_or_default()
            .to_owned();
        (result["structuredContent"].take(), words)
    }

    fn child(self) -> Child {
        match self {
            Self::Stdio(child) => child,
            Self::Http { .. } => panic!("only a host on stdio has a server of its own"),
        }
    }
}

fn body(mut connection: TcpStream) -> String {
    let mut response = String::new();
    connection.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.to_owned()
}

fn with(arguments: &Value, name: &str, value: impl Into<Value>) -> Value {
    let mut arguments = arguments.clone();
    arguments[name] = value.into();
    arguments
}

/// A field of the first resource of a device on b1, as its instrument reports it.
fn reading(lab: &Lab, device: &str, field: &str) -> Value {
    let which = json!({"device_id": format!("mhs://demo/b1/{device}")});
    let viewer = lab.client("viewer", "c1");
    eventually(|| {
        let manifest = rpc(&viewer, "mhs.devices.get", which.clone()).unwrap();
        let state = &manifest["resources"][0]["state"];
        state.get(field).cloned().ok_or(state.clone())
    })
}

fn until_it_reads(lab: &Lab, device: &str, field: &str, wanted: impl Into<Value>) {
    let wanted = wanted.into();
    eventually(|| match reading(lab, device, field) {
        read if read == wanted => Ok(()),
        read => Err(read),
    });
}

#[track_caller]
fn assert_says(words: &str, lead: &str, parts: &[&str]) {
    assert!(
        words.starts_with(lead) && parts.iter().all(|part| words.contains(part)),
        "{words}"
    );
}
