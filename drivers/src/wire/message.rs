//! A command as a profile writes it, and as it is sent.

use std::fmt;

use fabric_schemas::CommandId;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::notation::{one_or_more, one_or_more_schema};
use super::{Format, Pattern, SERIAL, Template, VALUE, plain};

/// One command: a table, or a string that stands for its `to`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(remote = "Self", deny_unknown_fields)]
#[schemars(rename = "Message", extend("type" = ["string", "object"]))]
pub struct Message {
    pub to: Template,
    /// The object whose method `to` is.
    pub on: Option<String>,
    #[schemars(with = "Option<Value>")]
    pub value: Option<Payload>,
    #[serde(default, rename = "as", deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<Format>")]
    pub formats: Vec<Format>,
    /// The reply to this command, where it differs from that to its neighbours.
    pub ack: Option<Pattern>,
    /// How long the instrument needs after this command. A stop interrupts that wait.
    pub wait_ms: Option<u32>,
}

/// A value in which each text is a template.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Payload {
    Text(Template),
    List(Vec<Payload>),
    Table(Vec<(String, Payload)>),
    Constant(Value),
}

/// A caller's value in the instrument's terms.
#[derive(Clone, Debug)]
pub struct Encoded {
    /// For a place inside a text.
    pub text: String,
    /// For a place of its own.
    pub value: Value,
}

/// One command, ready to be sent.
pub struct Outgoing<'a> {
    pub message: &'a Message,
    pub to: String,
    pub value: Option<Value>,
    pub ack: Option<&'a Pattern>,
    /// What `{#}` stood for, if the command has it. Its acknowledgement repeats this.
    pub serial: Option<String>,
    /// Commands that go ahead of it, and actuate nothing.
    pub before: &'a [Message],
    /// The wait for its reply, if that is not the protocol's usual one.
    pub timeout_ms: Option<u32>,
    /// It is answered as soon as it is accepted, and the driver then asks how far it is.
    pub is_followed: bool,
    /// What a read must show next. A transport may ask that, to learn that the command arrived.
    pub expected: Option<super::Expected<'a>>,
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Message;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a command in quotes, or a table with `to`")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Message, E> {
                Message::plain(text).map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Message, A::Error> {
                Message::deserialize(MapAccessDeserializer::new(keys))
            }
        }
        deserializer.deserialize_any(Either)
    }
}

impl TryFrom<Value> for Payload {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        Ok(match written {
            Value::String(text) if !text.is_empty() => Self::Text(text.try_into()?),
            Value::Array(items) => Self::List(
                items
                    .into_iter()
                    .map(Self::try_from)
                    .collect::<Result<_, _>>()?,
            ),
            Value::Object(keys) => {
                let keys = keys
                    .into_iter()
                    .map(|(key, item)| Ok((key, item.try_into()?)));
                Self::Table(keys.collect::<Result<_, String>>()?)
            }
            constant => Self::Constant(constant),
        })
    }
}

impl Payload {
    fn placeholders(&self) -> Vec<&str> {
        match self {
            Self::Text(template) => template.placeholders().collect(),
            Self::List(items) => items.iter().flat_map(Self::placeholders).collect(),
            Self::Table(keys) => keys
                .iter()
                .flat_map(|(_, item)| item.placeholders())
                .collect(),
            Self::Constant(_) => Vec::new(),
        }
    }

    fn fill(&self, spell: &dyn Fn(&str) -> Result<Encoded, String>) -> Result<Value, String> {
        match self {
            Self::Text(template) => match template.sole_placeholder() {
                Some(name) => Ok(spell(name)?.value),
                None => Ok(template.fill(|name| spell(name).map(|it| it.text))?.into()),
            },
            Self::List(items) => items.iter().map(|item| item.fill(spell)).collect(),
            Self::Table(keys) => (keys.iter())
                .map(|(key, item)| Ok((key.clone(), item.fill(spell)?)))
                .collect(),
            Self::Constant(value) => Ok(value.clone()),
        }
    }

    /// Whether it is one value, and not a list or a table.
    pub fn is_single(&self) -> bool {
        matches!(self, Self::Text(_) | Self::Constant(_))
    }

    /// How many arguments of a method call it stands for.
    pub fn count(&self) -> usize {
        match self {
            Self::List(items) => items.len(),
            _ => 1,
        }
    }
}

impl Message {
    /// A command that has only its `to`.
    pub fn plain(to: &str) -> Result<Self, String> {
        Ok(Self {
            to: to.to_owned().try_into()?,
            on: None,
            value: None,
            formats: Vec::new(),
            ack: None,
            wait_ms: None,
        })
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        (self.to.placeholders()).chain(self.value.iter().flat_map(Payload::placeholders))
    }

    /// The command with `{}` for each placeholder.
    pub fn outline(&self) -> String {
        let blank = |_: &str| {
            Ok(Encoded {
                text: "{}".into(),
                value: "{}".into(),
            })
        };
        let to = self.to.fill(|name| blank(name).map(|it| it.text));
        let value = self.value.as_ref().and_then(|it| it.fill(&blank).ok());
        format!("{} {}", to.unwrap_or_default(), value.unwrap_or_default())
    }

    /// For a protocol that sends text or JSON.
    pub fn check_untyped(&self) -> Result<(), String> {
        let message = "a command of this protocol has `to` and `value`; remove `on` and `as`";
        (self.on.is_none() && self.formats.is_empty())
            .then_some(())
            .ok_or(message.into())
    }

    /// The type in which it carries a placeholder's value, if it has types.
    pub fn format_of(&self, placeholder: &str) -> Option<Format> {
        let arguments = match self.value.as_ref()? {
            Payload::List(items) => items,
            single => std::slice::from_ref(single),
        };
        let is_it = |argument: &Payload| argument.placeholders() == [placeholder];
        self.formats.get(arguments.iter().position(is_it)?).copied()
    }

    /// Completes a property's `set`, which may name no more than where the value goes.
    pub fn carry_value(&mut self, format: Option<Format>) {
        if self.value.is_none() && self.placeholders().next().is_none() {
            self.value = Payload::try_from(Value::from(format!("{{{VALUE}}}"))).ok();
        }
        if self.formats.is_empty() {
            self.formats.extend(format);
        }
    }

    /// A command that has no placeholders.
    pub fn constant(&self) -> Result<Outgoing<'_>, String> {
        self.order(None, &|name| Err(format!("`{{{name}}}` has no value here")))
    }

    pub fn order<'a>(
        &'a self,
        ack: Option<&'a Pattern>,
        spell: &dyn Fn(&str) -> Result<Encoded, String>,
    ) -> Result<Outgoing<'a>, String> {
        let is_numbered = self.placeholders().any(|name| name == SERIAL);
        let serial = is_numbered.then(|| CommandId::generate().to_string());
        let spell = |name: &str| match serial.as_ref().filter(|_| name == SERIAL) {
            Some(serial) => Ok(Encoded {
                text: serial.clone(),
                value: serial.as_str().into(),
            }),
            None => spell(name),
        };
        Ok(Outgoing {
            message: self,
            to: self.to.fill(|name| spell(name).map(|it| it.text))?,
            value: self.value.as_ref().map(|it| it.fill(&spell)).transpose()?,
            ack: self.ack.as_ref().or(ack),
            serial,
            before: &[],
            timeout_ms: None,
            is_followed: false,
            expected: None,
        })
    }
}

impl Outgoing<'_> {
    pub fn arguments(&self) -> &[Value] {
        match &self.value {
            Some(Value::Array(items)) => items,
            other => other.as_slice(),
        }
    }
}

impl fmt::Display for Outgoing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to)?;
        (self.value.iter()).try_for_each(|value| write!(f, " {}", plain(value)))
    }
}
