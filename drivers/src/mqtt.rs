//! Instruments behind an MQTT broker.

mod session;

use std::collections::BTreeSet;

use async_trait::async_trait;
use fabric_schemas::{CommandId, Digest};
use reqwest::Url;
use rumqttc::{MqttOptions, TlsConfiguration};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::Instant;

use self::session::{Inbox, Session};
use crate::wire::{
    self, Fault, Field, Format, Identity, Message, Outgoing, Protocol, Reply, TransportNeeds,
};
use crate::wire::{CheckResult, IdentityScope, MAX_WAIT_MS, Pattern, Transport};
use crate::wire::{millis, plain, quote, require, require_ms};
use crate::{Site, web};

const MAX_READING_AGE_MS: u32 = 3_600_000;

/// A profile's `[mqtt]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "MqttSettings")]
pub struct Settings {
    #[serde(default = "wire::default_timeout_ms")]
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub timeout_ms: u32,
    /// For how long a message is a reading, of an instrument that publishes by itself.
    #[schemars(range(min = 1, max = MAX_READING_AGE_MS))]
    pub max_age_ms: Option<u32>,
    /// What makes the instrument publish its state.
    pub refresh: Option<Message>,
    /// The topic on which it acknowledges commands.
    pub acks: Option<String>,
    pub identity: Option<Identity>,
}

fn check_topic(topic: &str) -> Result<(), String> {
    let is_plain = !topic.contains(['+', '#']) && !topic.contains(char::is_control);
    let message = "write one topic, with no wildcard and no space around it";
    let fits = (1..=512).contains(&topic.len()) && topic.trim() == topic;
    (is_plain && fits).then_some(()).ok_or(message.into())
}

/// A broker hands a message to every subscriber, the sender included.
fn own_topic(topic: &str) -> String {
    format!(
        "the profile also reads {}, so the broker would return this command as the instrument's \
         word; read a topic on which only the instrument publishes",
        quote(topic)
    )
}

impl Settings {
    /// The topics that the driver subscribes to.
    fn topics(&self, queries: &[&str]) -> BTreeSet<String> {
        let identity = self.identity.as_ref().map(|it| it.query.as_str());
        let topics = queries.iter().copied().chain(identity);
        (topics.chain(self.acks.as_deref()).map(str::to_owned)).collect()
    }
}

impl Protocol for Settings {
    fn name(&self) -> &'static str {
        "mqtt"
    }

    fn keys(&self) -> &'static [&'static str] {
        match self.acks {
            Some(_) => &["reply", "pointer", "ack"],
            None => &["reply", "pointer"],
        }
    }

    fn check(&self) -> CheckResult {
        require(
            self.max_age_ms.is_some() != self.refresh.is_some(),
            &[],
            "say how readings stay fresh: `max_age_ms` if the instrument publishes regularly, \
             or else `refresh`, the message that makes it publish",
        )?;
        require_ms(
            self.max_age_ms.unwrap_or(1),
            "max_age_ms",
            1..=MAX_READING_AGE_MS,
        )?;
        if let Some(refresh) = &self.refresh {
            let order = refresh.order(None, &|name| Err(format!("`{{{name}}}` has no value here")));
            (order.and_then(|_| self.check_message(refresh)))
                .map_err(|why| (vec!["refresh"], why))?;
        }
        (self.acks.as_deref().map_or(Ok(()), check_topic)).map_err(|why| (vec!["acks"], why))?;
        require_ms(self.timeout_ms, "timeout_ms", 1..=MAX_WAIT_MS)
    }

    fn check_query(&self, query: &str, _: Option<Format>) -> Result<(), String> {
        check_topic(query)
    }

    fn check_message(&self, message: &Message) -> Result<(), String> {
        message.check_untyped()?;
        check_topic(&message.to.written)
    }

    fn check_order(&self, order: &Outgoing) -> Result<(), String> {
        check_topic(&order.to)
    }

    fn check_loop(&self, message: &Message, queries: &[&str]) -> Result<(), String> {
        match message.to.fill(|_| Err(())) {
            Ok(topic) if self.topics(queries).contains(&topic) => Err(own_topic(&topic)),
            // A topic with a placeholder is checked when it is published to.
            _ => Ok(()),
        }
    }

    fn own_message(&self) -> Option<(&'static str, &Message)> {
        Some(("refresh", self.refresh.as_ref()?))
    }

    /// Only the instrument publishes on the topic of `acks`.
    fn is_answered(&self, _: &str, ack: Option<&Pattern>) -> bool {
        ack.is_some()
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    fn hears_the_instrument(&self) -> bool {
        false
    }

    fn transport(&self, site: &Site, needs: &TransportNeeds) -> Result<Box<dyn Transport>, String> {
        let subscriber = Subscriber {
            url: site.url(&["mqtt", "mqtts"])?,
            client_id: client_id(site),
            site: site.clone(),
            settings: self.clone(),
            topics: self.topics(&needs.queries),
            session: None,
            openings: 0,
            commanded_at: Instant::now(),
        };
        subscriber.options()?;
        Ok(Box::new(subscriber))
    }
}

/// A broker closes the connection that had the same id, and with it any command that is
/// held up there. So none can act after a stop that took a new connection.
fn client_id(site: &Site) -> String {
    let name = (site.client_name.clone()).unwrap_or_else(|| CommandId::generate().to_string());
    // Brokers need only take 23 letters and digits.
    let [a, b, c, d, e, f, g, ..] = Digest::of_bytes(name.as_bytes()).0;
    format!(
        "labfabric{:014x}",
        u64::from_be_bytes([0, a, b, c, d, e, f, g])
    )
}

struct Subscriber {
    url: Url,
    client_id: String,
    site: Site,
    settings: Settings,
    topics: BTreeSet<String>,
    session: Option<Session>,
    openings: u64,
    /// What was heard before the latest command says nothing of the instrument now.
    commanded_at: Instant,
}

impl Subscriber {
    fn options(&self) -> Result<MqttOptions, String> {
        let is_secure = self.url.scheme() == "mqtts";
        let host = self.url.host_str().unwrap_or_default();
        let port = self
            .url
            .port()
            .unwrap_or(if is_secure { 8883 } else { 1883 });
        let mut options = MqttOptions::new(&self.client_id, host, port);
        if let Some((user, password)) = self.site.credentials.login()? {
            options.set_credentials(user, password);
        }
        match (is_secure, self.site.credentials.ca_pem()?) {
            (false, None) => {}
            (true, Some(pem)) => {
                web::provide_cryptography();
                let tls = TlsConfiguration::Simple {
                    ca: pem.into_bytes(),
                    alpn: None,
                    client_auth: None,
                };
                options.set_transport(rumqttc::Transport::Tls(tls));
            }
            _ => return Err("an mqtts address and `credentials.ca_file` go together".into()),
        }
        Ok(options)
    }

    fn session(&self) -> Result<&Session, Fault> {
        (self.session.as_ref()).ok_or(Fault::Unsent("is not connected".into()))
    }

    fn publish(&self, order: &Outgoing) -> Result<(), Fault> {
        if self.topics.contains(&order.to) {
            let why = own_topic(&order.to);
            return Err(Fault::Unsent(format!("was sent nothing: {why}")));
        }
        let payload = order.value.as_ref().map(plain).unwrap_or_default();
        self.session()?.publish(&order.to, &payload)
    }

    async fn hear<T>(
        &self,
        timeout_ms: u32,
        find: impl Fn(&Inbox) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        let heard = self.session()?.hear(millis(timeout_ms), find).await;
        heard.map_err(Fault::Unanswered)
    }
}

#[async_trait]
impl Transport for Subscriber {
    fn connection(&self) -> Option<u64> {
        (self.session.as_ref().is_some_and(Session::is_open)).then_some(self.openings)
    }

    async fn ensure_connected(&mut self) -> Result<(), String> {
        if self.connection().is_none() {
            self.session = None;
            let options = self
                .options()
                .map_err(|why| format!("cannot be logged in to: {why}"))?;
            let (acks, tap) = (self.settings.acks.clone(), self.site.tap.clone());
            let time_limit = millis(self.settings.timeout_ms);
            self.session = Some(Session::open(options, &self.topics, acks, tap, time_limit).await?);
            self.openings += 1;
        }
        Ok(())
    }

    async fn ask(&mut self, topic: &str, field: &Field) -> Result<Reply, Fault> {
        let asked = Instant::now();
        if let Some(refresh) = &self.settings.refresh {
            self.publish(
                &refresh
                    .order(None, &|_| Err(String::new()))
                    .map_err(Fault::Unsent)?,
            )?;
        }
        let oldest = asked.checked_sub(millis(self.settings.max_age_ms.unwrap_or(0)));
        let since = oldest.map_or(self.commanded_at, |oldest| oldest.max(self.commanded_at));
        let fresh = |inbox: &Inbox| {
            // An identity does not go stale, so a message of any age will do for it.
            let heard = (inbox.latest.get(topic))
                .filter(|heard| field.is_identity || !heard.is_retained && heard.at >= since)?;
            Some(Reply {
                age: asked.saturating_duration_since(heard.at),
                ..heard.text.clone().into()
            })
        };
        let waited = field.timeout_ms.unwrap_or(self.settings.timeout_ms);
        let heard = self.hear(waited, fresh).await?;
        // With no answer, the connection is dropped: a late answer on it would be taken for the
        // next one.
        (self.session).take_if(|_| heard.is_none() && self.settings.refresh.is_some());
        heard.ok_or_else(|| {
            let topic = quote(topic);
            Fault::Unanswered(format!(
                "published nothing fresh on {topic} within {waited} ms; a retained message is no reading"
            ))
        })
    }

    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        let sent = Instant::now();
        self.commanded_at = sent;
        self.publish(order)?;
        let heard = if order.ack.is_some() {
            let is_ours = |text: &str| order.serial.iter().all(|serial| text.contains(serial));
            let ack = |inbox: &Inbox| {
                let mut acks = inbox.acks.iter();
                Some(
                    acks.find(|ack| ack.at >= sent && is_ours(&ack.text))?
                        .text
                        .clone(),
                )
            };
            self.hear(self.settings.timeout_ms, ack).await?
        } else {
            let receipt = self
                .session()?
                .ask_for_receipt()
                .map_err(Fault::Unanswered)?;
            self.hear(self.settings.timeout_ms, |inbox| {
                (inbox.receipts >= receipt).then(String::new)
            })
            .await?
        };
        self.session.take_if(|_| heard.is_none());
        let silence = || Fault::silence(&order.to, self.settings.timeout_ms);
        heard.map(Reply::from).ok_or_else(silence)
    }

    fn identity_scope(&self) -> IdentityScope {
        IdentityScope::Topic
    }

    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]) {
        if orders.len() > 1 {
            orders.iter().for_each(|order| drop(self.publish(order)));
        }
    }
}
