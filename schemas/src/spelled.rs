//! Reads a type that is spelled as a string, without a copy of that string.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{Deserializer, Error, Visitor};

pub fn deserialize<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: FromStr<Err: fmt::Display>,
    D: Deserializer<'de>,
{
    deserializer.deserialize_str(Spelled(PhantomData))
}

struct Spelled<T>(PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for Spelled<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

/// Implements `JsonSchema` for a type with serde of its own, as that of the type that it is
/// written as, with any further keywords.
#[macro_export]
macro_rules! schema_as {
    ($name:ty, $written_as:ty $(, $keyword:literal = $value:expr)*) => {
        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let mut schema = generator.subschema_for::<$written_as>();
                let keywords: [(&str, &str); _] = [$(($keyword, $value)),*];
                for (keyword, value) in keywords {
                    schema.insert(keyword.to_owned(), value.into());
                }
                schema
            }
        }
    };
}
