//! Calls of another endpoint, over HTTP or on a child's stdio. None that may have acted is
//! sent twice.

use std::path::PathBuf;
use std::time::Duration;

use fabric_facade::methods::{Hello, MethodId, Product};
use fabric_schemas::{Code, MHS_VERSION, json};
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::Value;
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use crate::child::{self, Answer, Child, Refusal, Response, Supervisor};
use crate::web::{Request, Web};
use crate::wire::Fault;
use crate::{DriverError, Site};

/// The deadline of each call. Work that takes longer is followed by its operation's id.
const DEADLINE_MS: u64 = 2000;
/// Extra time for an answer to travel, or for a child to start.
const GRACE: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 8 * 1024 * 1024;
const JOIN_TOKEN_VARIABLE: &str = "LABFABRIC_JOIN_TOKEN";
const RPC_PATH: &str = "/mhs/v1/rpc";

pub struct Remote {
    channel: Channel,
    greeted: Mutex<Option<Greeted>>,
}

/// The latest `mhs.hello` that was answered.
struct Greeted {
    connection: Option<u64>,
    /// Whom the other endpoint takes the bridge for, if it says.
    principal: Option<String>,
}

enum Channel {
    Http(Box<Web>),
    Stdio {
        command: Vec<String>,
        folder: PathBuf,
        supervisor: Mutex<Supervisor>,
        withheld: Vec<String>,
    },
}

impl Remote {
    /// With a `command`, which runs in `folder`, the site has no address.
    pub fn new(site: &Site, command: &[String], folder: PathBuf) -> Result<Self, String> {
        if command.is_empty() {
            return Web::new(site, None, GRACE).map(|web| Self::over(Channel::Http(web.into())));
        }
        if site.address.is_some() {
            return Err("a bridge has an address or a command, not both".into());
        }
        site.credentials.expect_none()?;
        Ok(Self::over(Channel::Stdio {
            command: command.to_vec(),
            supervisor: Mutex::default(),
            withheld: vec![JOIN_TOKEN_VARIABLE.into()],
            folder,
        }))
    }

    fn over(channel: Channel) -> Self {
        let greeted = Mutex::default();
        Self { channel, greeted }
    }

    /// Keeps these variables of the environment from a command.
    pub fn withholding(mut self, variables: impl IntoIterator<Item = String>) -> Self {
        if let Channel::Stdio { withheld, .. } = &mut self.channel {
            withheld.extend(variables);
        }
        self
    }

    pub(super) fn is_quarantined(&self) -> bool {
        matches!(&self.channel, Channel::Stdio { supervisor, .. } if supervisor.lock().is_quarantined())
    }

    /// Hides the token in text from the other endpoint, which may repeat it.
    pub(super) fn redact(&self, said: &str) -> String {
        match &self.channel {
            Channel::Http(web) => web.credentials.redact(said),
            Channel::Stdio { .. } => said.to_owned(),
        }
    }

    pub(super) fn principal(&self) -> Option<String> {
        self.greeted.lock().as_ref()?.principal.clone()
    }

    /// Which start of the child is running. None if none is, and over HTTP.
    fn connection(&self) -> Option<u64> {
        match &self.channel {
            Channel::Stdio { supervisor, .. } => supervisor.lock().running().map(|(_, it)| it),
            Channel::Http(_) => None,
        }
    }

    /// Says hello first on each connection (PROTO-013). A stop needs none, and waits for none.
    async fn call(&self, method: MethodId, params: Value) -> Result<Answer, Fault> {
        if method == MethodId::EmergencyStop {
            return self.send(method, params).await;
        }
        let greeted_on = self.greeted.lock().as_ref().map(|it| it.connection);
        if greeted_on == Some(self.connection()) {
            match self.send(method, params.clone()).await? {
                // Over HTTP, this is the only sign that it has restarted and wants another hello.
                Err(refusal) if area(&refusal) == Some(Code::InvalidRequest.area()) => {}
                answer => return Ok(answer),
            }
        }
        self.greet().await?;
        self.send(method, params).await
    }

    /// If it fails, the call that was to follow is unsent.
    async fn greet(&self) -> Result<(), Fault> {
        let hello = json::to_value(&Hello {
            protocol_versions: Some(vec![MHS_VERSION.to_owned()]),
            client: Some(Product::labfabric()),
        });
        let answer = self.send(MethodId::Hello, hello).await;
        let answer = answer.map_err(|fault| Fault::Unsent(fault.into_message()))?;
        let greeting = answer.map_err(|it| Fault::Unsent(self.refused(MethodId::Hello, &it)))?;
        let principal = greeting["x-fabric"]["principal"]["id"].as_str();
        *self.greeted.lock() = Some(Greeted {
            connection: self.connection(),
            principal: principal.map(str::to_owned),
        });
        Ok(())
    }

    fn refused(&self, method: MethodId, refusal: &Refusal) -> String {
        let code = refusal.data["mhs_code"].as_str().unwrap_or_default();
        let message = self.redact(&format!("{code} {}", refusal.message));
        format!(
            "refused {}: {}",
            method.name(),
            json::abridge(&message, 300)
        )
    }

    async fn send(&self, method: MethodId, mut params: Value) -> Result<Answer, Fault> {
        let (is_stop, method) = (method == MethodId::EmergencyStop, method.name());
        let deadline_ms = params["deadline_ms"].as_u64().unwrap_or(DEADLINE_MS);
        params["deadline_ms"] = deadline_ms.into();
        let time_limit = Duration::from_millis(deadline_ms) + GRACE;
        match &self.channel {
            Channel::Stdio {
                command,
                folder,
                supervisor,
                withheld,
            } => {
                let child = supervisor.lock().get_or_start(is_stop, || {
                    let mut start = Command::new(&command[0]);
                    start.args(&command[1..]).current_dir(folder);
                    for variable in withheld {
                        start.env_remove(variable);
                    }
                    let child = Child::spawn(start, command[0].clone(), &Site::default());
                    child.map_err(|error| format!("its command cannot be run: {error}"))
                });
                let child = child.map_err(Fault::Unsent)?;
                let answer = child.call(method, params, time_limit).await;
                answer.inspect_err(|_| supervisor.lock().give_up_on(&child))
            }
            Channel::Http(web) => {
                let request = Request {
                    method: Method::POST,
                    path: if web.base.path().ends_with(RPC_PATH) {
                        ""
                    } else {
                        RPC_PATH
                    },
                    body: Some(&child::request(1, method, params)),
                    max_reply_bytes: MAX_ANSWER_BYTES,
                    time_limit,
                };
                let (status, body) = web.fetch(request).await?;
                let garbled = |_| Fault::Unanswered(format!("answered {status} with no JSON-RPC"));
                serde_json::from_slice(&body)
                    .map(Response::answer)
                    .map_err(garbled)
            }
        }
    }

    /// For a call that may actuate.
    pub(super) async fn act(&self, method: MethodId, params: Value) -> Result<Value, DriverError> {
        self.judge(method, self.call(method, params).await)
    }

    fn judge(&self, method: MethodId, answer: Result<Answer, Fault>) -> Result<Value, DriverError> {
        let describe = |why: String| format!("the other endpoint {why}");
        match answer {
            Ok(Ok(result)) => Ok(result),
            Ok(Err(refusal)) => {
                let words = describe(self.refused(method, &refusal));
                // An error says that nothing acted, unless it is about the outcome or the endpoint.
                let has_code = |code: Code| area(&refusal).is_none_or(|it| it == code.area());
                let may_have_acted = [Code::OutcomeUnknown, Code::Internal, Code::TransportClosed];
                Err(match may_have_acted.into_iter().any(has_code) {
                    true => DriverError::Unknown(words),
                    false => DriverError::Unreachable(words),
                })
            }
            Err(Fault::Unsent(why)) => Err(DriverError::Unreachable(describe(why))),
            Err(fault) => Err(DriverError::Unknown(describe(fault.into_message()))),
        }
    }

    /// For a call that actuates nothing.
    pub(super) async fn ask(&self, method: MethodId, params: Value) -> Result<Value, DriverError> {
        let answer = self.act(method, params).await;
        answer.map_err(|error| DriverError::Unreachable(error.to_string()))
    }

    /// Asks again after each `pause`, until it is answered or the session is over: by the other
    /// endpoint's word, or because `ttl` has passed.
    pub(super) async fn ask_until_answered(
        &self,
        method: MethodId,
        params: &Value,
        pause: Duration,
        ttl: Duration,
    ) -> Result<Value, DriverError> {
        let give_up = Instant::now() + ttl;
        loop {
            let answer = self.call(method, params.clone()).await;
            let is_final = match &answer {
                Ok(Ok(_)) => true,
                Ok(Err(refusal)) => area(refusal) == Some(Code::SessionExpired.area()),
                Err(_) => self.is_quarantined(),
            };
            if is_final || Instant::now() >= give_up {
                return self.judge(method, answer);
            }
            sleep(pause).await;
        }
    }
}

/// The middle part of a refusal's code, which may be one that this build does not know.
fn area(refusal: &Refusal) -> Option<&str> {
    refusal.data["mhs_code"].as_str()?.split('.').nth(1)
}
