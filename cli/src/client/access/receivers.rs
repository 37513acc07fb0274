//! `labfabric notify`.

use std::path::{self, Path, PathBuf};

use fabric_facade::IntoRequest;
use fabric_facade::methods::{ListReceivers, RemoveReceiver, SetReceiver, TestReceiver};
use fabric_schemas::Name;
use fabric_schemas::alarm::Severity;
use fabric_schemas::notify::{Mail, Receiver, Topic, Webhook};

use super::alarms::milliseconds;
use super::{Context, Failure, Outcome, list, output, wire_word, word};

/// Longer than a member waits for a receiver.
const TEST_WITHIN_MS: u64 = 25_000;

#[derive(clap::Subcommand)]
pub enum Receivers {
    /// Add or replace a receiver: mail addresses, or a webhook
    Set(Box<Options>),
    /// Send a receiver a test, and say whether it arrived
    Test {
        /// The receiver
        name: Name,
    },
    /// List the receivers
    List,
    /// Remove a receiver
    Remove {
        /// The receiver
        name: Name,
    },
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("channel").required(true).args(["to", "webhook", "webhook_file"])))]
pub struct Options {
    /// A name for the receiver, such as on-call
    name: Name,
    /// A mail address; give it once for each
    #[arg(long, value_name = "ADDRESS", requires = "smtp")]
    to: Vec<String>,
    /// The mail server: smtp://HOST[:PORT] for STARTTLS, or smtps://HOST[:PORT]
    #[arg(long, value_name = "URL", requires = "to")]
    smtp: Option<String>,
    /// The sender's address [default: the user, or the first of --to]
    #[arg(long, value_name = "ADDRESS", requires = "to")]
    from: Option<String>,
    /// The user at the mail server
    #[arg(long, requires_all = ["to", "password_file"])]
    user: Option<String>,
    /// Holds that user's password. It is named *.secret, and is on every member's host
    #[arg(long, value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// Send with no TLS, to a relay that has none
    #[arg(long, requires = "to")]
    plaintext: bool,
    /// Post JSON to this URL
    #[arg(long, value_name = "URL")]
    webhook: Option<String>,
    /// Holds a webhook's URL that is a secret; like --password-file
    #[arg(long, value_name = "FILE")]
    webhook_file: Option<PathBuf>,
    /// Holds a bearer token for the webhook; like --password-file
    #[arg(long, value_name = "FILE", conflicts_with = "to")]
    bearer_file: Option<PathBuf>,
    /// The authority of the server's certificate, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    server_ca: Option<PathBuf>,
    /// Only what concerns these devices, such as b1/oven or 'b1/*'
    #[arg(long = "device", value_name = "PATTERN")]
    devices: Vec<String>,
    /// Only these: alarms, approvals, unknowns, plans
    #[arg(long = "topic", value_name = "TOPIC", value_delimiter = ',', value_parser = wire_word::<Topic>)]
    topics: Vec<Topic>,
    /// Only what is at least info, minor or major
    #[arg(long, value_name = "SEVERITY", value_parser = wire_word::<Severity>)]
    min_severity: Option<Severity>,
    /// Only alarms and approvals that nobody has attended to after this time, such as 15m
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    escalate_after: Option<u64>,
}

impl Options {
    fn receiver(&self) -> Result<Receiver, Failure> {
        let mail = self.smtp.clone().map(|server| Mail {
            to: self.to.clone(),
            server,
            from: self.from.clone(),
            user: self.user.clone(),
            password_file: self.password_file.as_deref().map(absolute),
            plaintext: self.plaintext,
        });
        let webhook = mail.is_none().then(|| Webhook {
            url: self.webhook.clone(),
            url_file: self.webhook_file.as_deref().map(absolute),
            token_file: self.bearer_file.as_deref().map(absolute),
        });
        let read = |file: &Path| {
            std::fs::read_to_string(file).map_err(|error| {
                let message = format!("{}: {error}", file.display());
                Failure::usage(message, "Give --server-ca a certificate in PEM.")
            })
        };
        Ok(Receiver {
            name: self.name.clone(),
            mail,
            webhook,
            ca_pem: self.server_ca.as_deref().map(read).transpose()?,
            devices: self.devices.clone(),
            topics: self.topics.clone(),
            min_severity: self.min_severity,
            escalate_after_ms: self.escalate_after,
        })
    }
}

/// A member runs in another folder.
fn absolute(file: &Path) -> String {
    let file = path::absolute(file).unwrap_or_else(|_| file.to_owned());
    file.display().to_string()
}

impl Receivers {
    pub async fn run(&self, context: &Context) -> Outcome {
        match self {
            Self::Set(options) => {
                let (name, receiver) = (&options.name, options.receiver()?);
                context.show(&context.ask(SetReceiver { receiver }).await?, |_| {
                    output::line(format!("set: {name}"));
                    output::note(format!("`labfabric notify test {name}` sends it a test."));
                })
            }
            Self::Test { name } => {
                let test = TestReceiver { name: name.clone() }.deadline_ms(TEST_WITHIN_MS);
                context.show(&context.ask(test).await?, |tested| {
                    output::line(format!("{name} has taken a test from {}", tested.sent_by));
                })
            }
            Self::List => context.show(&context.ask(ListReceivers {}).await?, |answer| {
                let header = ["NAME", "TO", "DEVICES", "TOPICS", "SEVERITY", "WHEN"];
                list("receivers", header, answer.receivers.iter().map(row));
            }),
            Self::Remove { name } => {
                let remove = RemoveReceiver { name: name.clone() };
                let removed = context.ask(remove).await?;
                context.show(&removed, |_| output::line(format!("removed: {name}")))
            }
        }
    }
}

fn row(receiver: &Receiver) -> [String; 6] {
    let addresses = receiver.mail.iter().flat_map(|mail| &mail.to);
    let urls = (receiver.webhook.iter()).flat_map(|it| it.url.iter().chain(&it.url_file));
    let or_all = |text: String| if text.is_empty() { "all".into() } else { text };
    let later = |ms: u64| format!("after {} s", ms / 1000);
    [
        receiver.name.to_string(),
        word(&Vec::from_iter(addresses.chain(urls))),
        or_all(word(&receiver.devices)),
        or_all(word(&receiver.topics)),
        or_all(word(&receiver.min_severity)),
        (receiver.escalate_after_ms).map_or("at once".to_owned(), later),
    ]
}
