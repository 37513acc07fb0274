//! Mail, through the site's own SMTP server.

use std::collections::BTreeSet;
use std::slice;

use fabric_schemas::notify::{Mail, Notification, Undelivered};
use fabric_schemas::{CommandId, EndpointId, ReceiptId, json};
use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::message::{Mailbox, Message};
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Certificate, CertificateStore, Tls, TlsParameters};
use lettre::transport::smtp::response::Category;
use lettre::transport::smtp::{AsyncSmtpTransportBuilder, Error as SmtpError};
use lettre::{AsyncSmtpTransport, AsyncTransport, Tokio1Executor};
use reqwest::Url;

use crate::{Failure, is_loopback, secret, text};

const MAX_ADDRESSES: usize = 32;

/// Which addresses already have which notifications of a message that must be sent again for others.
#[derive(Default)]
pub struct HandedOver(BTreeSet<(String, ReceiptId)>);

pub struct Mailer {
    transport: AsyncSmtpTransport<Tokio1Executor>,
    from: Mailbox,
    to: Vec<Mailbox>,
}

impl Mailer {
    pub fn new(mail: &Mail, ca_pem: Option<&str>) -> Result<Self, Failure> {
        if !(1..=MAX_ADDRESSES).contains(&mail.to.len()) {
            return Err(Failure::from(format!(
                "`to` takes 1 to {MAX_ADDRESSES} addresses"
            )));
        }
        let to = mail.to.iter().map(|it| mailbox(it));
        let to: Vec<Mailbox> = to.collect::<Result<_, _>>()?;
        let from = match (&mail.from, mail.user.as_deref().map(mailbox)) {
            (Some(from), _) => mailbox(from)?,
            (None, Some(Ok(user))) => user,
            (None, _) => to[0].clone(),
        };
        Ok(Self {
            transport: transport(mail, ca_pem)?.build(),
            from,
            to,
        })
    }

    /// One mail for all addresses. If the server refuses some, each gets a mail of its own, so
    /// that none keeps an alarm from the others. A test fails instead, to show the refusal.
    pub async fn send(
        &self,
        facility: &EndpointId,
        notifications: &[Notification],
        handed: &mut HandedOver,
    ) -> Result<(), Failure> {
        let is_test = (notifications.iter()).all(|it| it.event == Notification::TEST);
        if handed.0.is_empty() {
            let message = self.message(&self.to, facility, notifications)?;
            match self.transport.send(message).await {
                Err(error) if is_about_mailbox(&error) && self.to.len() > 1 && !is_test => {}
                sent => return sent.map(drop).map_err(|error| not_sent(&error)),
            }
        }
        self.send_to_each(facility, notifications, handed).await
    }

    /// It fails while the server puts any address off, as greylisting does, or if it refuses all.
    async fn send_to_each(
        &self,
        facility: &EndpointId,
        notifications: &[Notification],
        HandedOver(handed): &mut HandedOver,
    ) -> Result<(), Failure> {
        handed.retain(|(_, id)| notifications.iter().any(|it| it.receipt_id == *id));
        let (mut put_off, mut refused) = (None, None);
        for to in &self.to {
            let key = |it: &Notification| (to.email.to_string(), it.receipt_id);
            let new = notifications.iter().filter(|it| !handed.contains(&key(it)));
            let new = Vec::from_iter(new.cloned());
            if new.is_empty() {
                continue;
            }
            let message = self.message(slice::from_ref(to), facility, &new)?;
            let failure = |error: &SmtpError| {
                let cause = not_sent(error);
                Failure::from(format!("{}: {cause}", to.email)).of_kind(cause.kind)
            };
            match self.transport.send(message).await {
                Ok(_) => handed.extend(new.iter().map(key)),
                Err(error) if !is_about_mailbox(&error) => return Err(not_sent(&error)),
                Err(error) if error.is_permanent() => refused = Some(failure(&error)),
                Err(error) => put_off = Some(failure(&error)),
            }
        }
        let has_arrived = |it: &Notification| handed.iter().any(|(_, id)| *id == it.receipt_id);
        let refused = refused.filter(|_| !notifications.iter().all(has_arrived));
        if let Some(failure) = put_off.or(refused) {
            return Err(failure);
        }
        handed.clear();
        Ok(())
    }

    fn message(
        &self,
        to: &[Mailbox],
        facility: &EndpointId,
        notifications: &[Notification],
    ) -> Result<Message, Failure> {
        let id = format!("<{}@{}>", CommandId::generate(), self.from.email.domain());
        // So that no out-of-office reply comes back (RFC 3834).
        let automatic = HeaderName::new_from_ascii_str("Auto-Submitted");
        let mut message = Message::builder()
            .from(self.from.clone())
            .subject(text::subject(facility, notifications))
            .message_id(Some(id))
            .raw_header(HeaderValue::new(automatic, "auto-generated".to_owned()))
            .header(ContentType::TEXT_PLAIN);
        for to in to {
            message = message.to(to.clone());
        }
        let message = message.body(text::body(notifications));
        message.map_err(|error| Failure::caused_by(&error))
    }
}

/// The replies 45x and 55x, unlike those about the connection or the password (RFC 5321, 4.2.1).
fn is_about_mailbox(error: &SmtpError) -> bool {
    (error.status()).is_some_and(|code| code.category == Category::MailSystem)
}

fn not_sent(error: &SmtpError) -> Failure {
    Failure::caused_by(error).of_kind(match error.status().map(u16::from) {
        Some(code) if error.is_permanent() && is_about_mailbox(error) => Undelivered::Refused(code),
        Some(code) => Undelivered::PutOff(code),
        None => Undelivered::Unreachable,
    })
}

fn mailbox(text: &str) -> Result<Mailbox, Failure> {
    let mailbox = text.trim().parse().ok();
    (mailbox.filter(|_| !text.trim().contains(char::is_control)))
        .ok_or_else(|| Failure::from(format!("{:?} is no mail address", json::abridge(text, 80))))
}

/// TLS is required, never merely tried, except to this machine itself or on the operator's word.
fn transport(mail: &Mail, ca_pem: Option<&str>) -> Result<AsyncSmtpTransportBuilder, Failure> {
    let malformed = "`server` is smtp://HOST[:PORT] or smtps://HOST[:PORT], with nothing else";
    let url = Url::parse(&mail.server).map_err(|_| malformed)?;
    let is_bare = url.username().is_empty()
        && url.password().is_none()
        && url.path().len() <= 1
        && url.query().is_none();
    let host = url.host_str().filter(|_| is_bare).ok_or(malformed)?;
    let host = host.trim_matches(['[', ']']);
    if mail.plaintext && (mail.user.is_some() || url.scheme() == "smtps") {
        return Err("`plaintext` is for an smtp:// server that needs no password".into());
    }
    let is_plain = mail.plaintext || is_loopback(host) && ca_pem.is_none();
    let (tls, port) = match url.scheme() {
        "smtps" => (Tls::Wrapper(tls_parameters(host, ca_pem)?), 465),
        "smtp" if is_plain => (Tls::None, 25),
        "smtp" => (Tls::Required(tls_parameters(host, ca_pem)?), 587),
        _ => return Err(malformed.into()),
    };
    let builder = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(host)
        .port(url.port().unwrap_or(port))
        .tls(tls);
    Ok(match (&mail.user, &mail.password_file) {
        (Some(user), Some(file)) => {
            let credentials = Credentials::new(user.clone(), secret::read(file)?);
            builder.credentials(credentials)
        }
        (None, None) => builder,
        _ => return Err("`user` and `password_file` go together".into()),
    })
}

fn tls_parameters(host: &str, ca_pem: Option<&str>) -> Result<TlsParameters, Failure> {
    let mut builder = TlsParameters::builder(host.to_owned());
    if let Some(pem) = ca_pem {
        let root = Certificate::from_pem(pem.as_bytes());
        let root = root.map_err(|_| "`ca_pem` holds no certificate")?;
        builder = (builder.certificate_store(CertificateStore::None)).add_root_certificate(root);
    }
    builder.build().map_err(|error| Failure::caused_by(&error))
}
