//! Sends notifications by mail and webhook. What is sent, and when, is for `fabric-control-core`.
//!
//! A secret is read from its file for each message, so it can be changed with no restart. No error
//! from here holds one.

mod mail;
mod secret;
#[cfg(test)]
mod tests;
mod text;
mod webhook;

use std::error::Error;
use std::time::Duration;

use fabric_schemas::notify::{Notification, Receiver, Undelivered};
use fabric_schemas::{EndpointId, json};

pub use self::mail::HandedOver;
use self::mail::Mailer;
use self::webhook::Poster;
pub use self::webhook::http_client;

const SEND_WITHIN: Duration = Duration::from_secs(20);
const MAX_RECEIVER_BYTES: usize = 32 * 1024;

/// Why a receiver cannot be used, or has not taken a message.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{text}")]
pub struct Failure {
    pub kind: Undelivered,
    /// It may name a path or an address, so it is for operators and the member's log.
    text: String,
}

impl Failure {
    fn of_kind(self, kind: Undelivered) -> Self {
        Self { kind, ..self }
    }

    /// With each cause, since a library's own message is often only "error sending request".
    fn caused_by(error: &dyn Error) -> Self {
        let mut text = error.to_string();
        for cause in std::iter::successors(error.source(), |it| (*it).source()) {
            let cause = cause.to_string();
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        Self::from(json::abridge(&text, 300)).of_kind(Undelivered::Unreachable)
    }
}

impl From<&str> for Failure {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        let kind = Undelivered::Unusable;
        Self { kind, text }
    }
}

enum Channel {
    Mail(Box<Mailer>),
    Webhook(Poster),
}

impl Channel {
    /// It reads files and the system's authorities, so it has a thread of its own.
    async fn open(receiver: &Receiver) -> Result<Self, Failure> {
        if json::to_raw(receiver).get().len() > MAX_RECEIVER_BYTES {
            return Err("a receiver is described in 32 KiB at most".into());
        }
        let receiver = receiver.clone();
        let opening = tokio::task::spawn_blocking(move || {
            let ca_pem = receiver.ca_pem.as_deref();
            if ca_pem.is_some_and(|pem| pem.contains("PRIVATE KEY")) {
                return Err("`ca_pem` holds a private key; give only the certificate".into());
            }
            match (&receiver.mail, &receiver.webhook) {
                (Some(mail), None) => Ok(Self::Mail(Box::new(Mailer::new(mail, ca_pem)?))),
                (None, Some(webhook)) => Ok(Self::Webhook(Poster::new(webhook, ca_pem)?)),
                _ => Err("a receiver has either `mail` or `webhook`".into()),
            }
        });
        opening.await.map_err(|error| Failure::caused_by(&error))?
    }
}

/// Whether this host could send to the receiver, as far as that shows without sending.
pub async fn check(receiver: &Receiver) -> Result<(), Failure> {
    Channel::open(receiver).await.map(drop)
}

/// Sends one message, and returns once the receiver has taken it. The next attempt after a failure
/// needs the same `handed`.
pub async fn send(
    receiver: &Receiver,
    facility: &EndpointId,
    notifications: &[Notification],
    handed: &mut HandedOver,
) -> Result<(), Failure> {
    let sending = async {
        match Channel::open(receiver).await? {
            Channel::Mail(mailer) => mailer.send(facility, notifications, handed).await,
            Channel::Webhook(poster) => poster.send(facility, notifications).await,
        }
    };
    let sent = tokio::time::timeout(SEND_WITHIN, sending).await;
    let silence = || Failure::from(format!("there was no answer in {SEND_WITHIN:?}"));
    sent.map_err(|_| silence().of_kind(Undelivered::Unreachable))?
}

/// Whether what is sent to this host stays on this machine.
fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host == "localhost" || address.is_ok_and(|it| it.is_loopback())
}
