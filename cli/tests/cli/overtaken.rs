//! A command's age counts from its arrival at the facility, wherever it waits after that.

use std::io::{Write, pipe};
use std::{fs, thread};

use fabric_facade::client::Client;
use fabric_schemas::CommandId;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Message, connect};

use crate::harness::{Lab, PATIENCE, Running, eventually, rpc};

const PUMP: &str = "mhs://demo/b1/pump";
const REGISTER: &str = "mhs://demo/b1/register";

/// An operator in a session, at a member or at the bench's own endpoint.
struct Desk {
    url: String,
    token: String,
    client: Client,
    session: Value,
}

impl Desk {
    fn at(lab: &Lab, process: &str) -> Self {
        let token = match process {
            "b1" => fs::read_to_string(lab.dir.join("b1/data/local.token")),
            _ => fs::read_to_string(lab.token_file("operator")),
        };
        let (url, token) = (
            lab.url(process).to_owned(),
            token.unwrap().trim().to_owned(),
        );
        let client = Client::new([&url], Some(&token), None).unwrap();
        let open = json!({"device_ids": [PUMP, REGISTER], "ttl_s": 3600});
        let session = eventually(|| rpc(&client, "mhs.session.open", open.clone()));
        Self {
            session: session["session_id"].clone(),
            url,
            token,
            client,
        }
    }

    fn request(&self, method: &str, device: &str, mut params: Value) -> Value {
        params["session_id"] = self.session.clone();
        params["device_id"] = device.into();
        params["command_id"] = json!(CommandId::generate());
        params["deadline_ms"] = 600_000.into();
        json!({"jsonrpc": "2.0", "id": method, "method": method, "params": params})
    }

    fn completes(&self, method: &str, device: &str) {
        let params = self.request(method, device, json!({}))["params"].take();
        let receipt = rpc(&self.client, method, params).unwrap();
        assert_eq!(receipt["status"], "completed", "{receipt}");
    }

    fn state(&self, device: &str, resource: &str) -> Value {
        let params = json!({
            "session_id": self.session, "device_id": device, "resource_id": resource,
            "deadline_ms": 60_000,
        });
        rpc(&self.client, "mhs.resource.read", params).unwrap()["state"].take()
    }

    fn write(&self, value: u32) -> Value {
        let patch = json!({"resource_id": "main", "patch": {"value": value}});
        self.request("mhs.resource.write", REGISTER, patch)
    }

    fn post(&self, batch: Value) -> Value {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let client = Client::new([&self.url], Some(&self.token), None).unwrap();
        let answer = runtime.block_on(client.exchange(batch.to_string().into(), PATIENCE));
        serde_json::from_slice(&answer.unwrap()).unwrap()
    }

    /// `send` sends a slow dose with a write behind it, and gives the write's answer.
    /// While the dose runs, the write's device is stopped and reset.
    fn overtakes(&self, send: impl FnOnce(Value, Value) -> Value + Send) {
        let input = json!({"volume": 500, "flow_rate": 1, "direction": "forward"});
        let dose = json!({"capability_id": "cap.actuation.pump.v1", "input": input});
        let (dose, write) = (self.request("mhs.command", PUMP, dose), self.write(7));
        let answer = thread::scope(|scope| {
            let sending = scope.spawn(|| send(dose, write));
            eventually(|| {
                (self.state(PUMP, "pump")["running"] == true)
                    .then_some(())
                    .ok_or("idle")
            });
            self.completes("mhs.safety.estop", REGISTER);
            self.completes("mhs.safety.reset", REGISTER);
            self.completes("mhs.safety.estop", PUMP);
            sending.join().unwrap()
        });
        let refusal = &answer["result"]["error"];
        assert_eq!(refusal["details"]["reason"], "sent_before_stop", "{answer}");
        assert_ne!(self.state(REGISTER, "main")["value"], 7);
        self.completes("mhs.safety.reset", PUMP);
    }
}

#[test]
fn a_write_that_waited_in_a_batch_through_a_stop_and_a_reset_is_refused() {
    let lab = Lab::start(Lab::SMALL);
    for process in ["c1", "b1"] {
        let desk = Desk::at(&lab, process);
        desk.overtakes(|dose, write| desk.post(json!([dose, write]))[1].take());
        desk.overtakes(|dose, write| {
            let url = desk.url.replace("http", "ws") + "/mhs/v1/ws";
            let mut request = url.into_client_request().unwrap();
            let (headers, bearer) = (request.headers_mut(), format!("Bearer {}", desk.token));
            headers.insert("authorization", bearer.parse().unwrap());
            headers.insert("sec-websocket-protocol", "mhs.v1".parse().unwrap());
            let (mut socket, _) = connect(request).unwrap();
            let batch = json!([dose, write]).to_string();
            socket.send(Message::text(batch)).unwrap();
            loop {
                if let Message::Text(text) = socket.read().unwrap() {
                    return serde_json::from_str::<Value>(&text).unwrap()[1].take();
                }
            }
        });
    }
}

#[test]
fn a_write_that_waited_its_turn_on_stdio_through_a_stop_and_a_reset_is_refused() {
    let lab = Lab::start(Lab::SMALL);
    Desk::at(&lab, "c1").overtakes(|dose, write| {
        let (reader, mut stdin) = pipe().unwrap();
        // A batch holds up all that follows it, in the relay and not at the member.
        writeln!(stdin, "[{dose}]\n{write}").unwrap();
        let mut relay = Running::start(lab.command("operator", &["stdio"]).stdin(reader));
        relay.until(|relay| serde_json::from_str(relay.stdout().lines().nth(1).unwrap_or("")))
    });
}

#[test]
fn a_batch_can_stop_a_device_and_then_reset_it_and_write() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab, "c1");
    let [stop, reset] =
        ["mhs.safety.estop", "mhs.safety.reset"].map(|it| desk.request(it, REGISTER, json!({})));
    let answers = desk.post(json!([desk.write(1), stop, reset, desk.write(2)]));
    let statuses = [0, 1, 2, 3].map(|place| &answers[place]["result"]["status"]);
    let expected = ["rejected", "completed", "completed", "completed"];
    assert_eq!(statuses, expected, "{answers}");
}
