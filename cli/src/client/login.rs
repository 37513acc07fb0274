//! `labfabric login` and `labfabric logout`.

use std::time::Duration;

use fabric_facade::client::Client;
use fabric_facade::sign_in::{Progress, Step};
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::failure::{Exit, Outcome};
use super::remembered::Remembered;
use super::{Connection, Failure, output};

const LONGEST_WAIT_S: u64 = 3600;

#[derive(clap::Args)]
pub struct Login {
    /// Have the identity provider ask who you are, even if it knows
    #[arg(long, conflicts_with = "token_file")]
    fresh: bool,
    #[command(flatten)]
    pub connection: Connection,
}

impl Login {
    pub async fn run(&self) -> Outcome {
        let connection = &self.connection;
        let addresses = connection.addresses();
        // A file that cannot be read is about to be replaced.
        let held = (Remembered::load().ok().flatten()).filter(|it| it.covers(&addresses));
        let ca_pem = connection.ca_pem(&addresses, held.as_ref())?;
        let connect = |token: Option<&str>| {
            Client::new(&addresses, token, ca_pem.as_deref()).map_err(Failure::of_argument)
        };
        let (token, principal) = match connection.token_of_argument()? {
            Some(token) => {
                let greeting = connect(Some(&token))?.call("mhs.hello", json!({})).await?;
                let principal = serde_json::from_value(greeting["x-fabric"]["principal"].clone());
                (token, principal.map_err(|_| unexpected())?)
            }
            None => {
                let token = held.as_ref().map(|it| it.token.as_str());
                // With a token to send, a client refuses plain HTTP off loopback.
                device_flow(&connect(token.or(Some("none")))?, self.fresh).await?
            }
        };
        let remembered = Remembered::new(addresses.clone(), token, principal.clone());
        let file = remembered.save(ca_pem.as_deref())?;
        if connection.json {
            output::json(&json!({"principal": principal, "endpoints": addresses, "file": file}));
        } else {
            output::line(format!(
                "signed in: {} at {}",
                describe(&principal),
                addresses.join(", ")
            ));
        }
        if Connection::has_token_variable() {
            output::note("MHS_TOKEN or MHS_TOKEN_FILE is set, and comes first until you unset it.");
        }
        Ok(Exit::Success)
    }
}

fn describe(principal: &Principal) -> String {
    let role = if principal.is_operator() {
        ", an operator,"
    } else {
        ""
    };
    match &principal.person {
        Some(person) => format!("{} ({}){role}", person.name, principal.id),
        None => format!("{}{role}", principal.id),
    }
}

fn unexpected() -> MhsError {
    MhsError::new(
        Code::TransportProtocol,
        "the facility's answer does not fit the question",
    )
}

/// Has the caller prove anew who they are. Their token and sessions stay the same.
pub async fn sign_in_again(connection: &Connection) -> Result<(), Failure> {
    let (token, principal) = device_flow(&connection.client()?, true).await?;
    if connection.token(&connection.addresses())?.as_ref() == Some(&token) {
        return Ok(());
    }
    let unwanted = connection.connect(&connection.addresses(), Some(token))?;
    unwanted.sign_in(&Step::SignOut).await?;
    let message = format!(
        "{} signed in, and this command is somebody else's",
        principal.id
    );
    let error = MhsError::new(Code::Forbidden, message).reason("another_person");
    Err(error
        .remedy("Run `labfabric login`, and then repeat the command.")
        .into())
}

/// RFC 8628, through a member.
async fn device_flow(client: &Client, fresh: bool) -> Result<(String, Principal), MhsError> {
    let Progress::Code {
        url,
        user_code,
        device_code,
        mut interval_s,
        expires_in_s,
    } = client.sign_in(&Step::Device { fresh }).await?
    else {
        return Err(unexpected());
    };
    output::note(format!("Open {url}"));
    output::note(format!("and sign in with the code {user_code}"));
    let give_up = Instant::now() + Duration::from_secs(expires_in_s.min(LONGEST_WAIT_S));
    while Instant::now() < give_up {
        sleep(Duration::from_secs(interval_s.clamp(1, LONGEST_WAIT_S))).await;
        let device_code = device_code.clone();
        match client
            .sign_in(&Step::Poll {
                device_code,
                interval_s,
            })
            .await
        {
            Ok(Progress::SignedIn { token, principal }) => return Ok((token, principal)),
            Ok(Progress::Pending { interval_s: next }) => interval_s = next,
            Ok(_) => return Err(unexpected()),
            Err(error) if error.retryable => {}
            Err(error) => return Err(error),
        }
    }
    let error = MhsError::new(
        Code::TokenExpired,
        "nobody signed in before the code expired",
    );
    Err(error.remedy("Run `labfabric login` again."))
}

#[derive(clap::Args)]
pub struct Logout {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

impl Logout {
    /// The file goes even if the facility cannot be told, since this may be somebody else's machine.
    pub async fn run(&self) -> Outcome {
        let held = Remembered::load().ok().flatten();
        let told = match held.as_ref().filter(|it| it.is_sign_in()) {
            Some(held) => sign_out(held).await,
            None => Ok(()),
        };
        Remembered::forget()?;
        told.map_err(|failure| {
            failure.about("the token is deleted here, but the facility still takes it")
        })?;
        match (self.json, held.is_some()) {
            (true, signed_out) => output::json(&json!({"signed_out": signed_out})),
            (false, true) => output::line("signed out"),
            (false, false) => output::line("nobody was signed in"),
        }
        if held.is_some_and(|it| !it.is_sign_in()) {
            output::note(
                "The token is forgotten here, but stays valid until `labfabric tokens revoke` ends it.",
            );
        }
        Ok(Exit::Success)
    }
}

async fn sign_out(held: &Remembered) -> Result<(), Failure> {
    let ca_pem = held
        .ca_file
        .as_deref()
        .map(super::connection::read_text)
        .transpose()?;
    let client = Client::new(&held.endpoints, Some(&held.token), ca_pem.as_deref())?;
    match client.sign_in(&Step::SignOut).await {
        // A token that is refused has ended already.
        Err(error) if error.code != Code::Unauthenticated => Err(error.into()),
        _ => Ok(()),
    }
}
