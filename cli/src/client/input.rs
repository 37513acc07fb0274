//! A command's input, from `FIELD=VALUE` words and from JSON.

use std::path::Path;

use fabric_schemas::{Object, json};
use serde_json::Value;

use super::connection::read_text;
use super::{Failure, output};

/// The input as it was typed. Its words get their types once the device's schema is known.
pub struct Typed<'a> {
    document: Object,
    assignments: Vec<(&'a str, &'a str)>,
}

impl<'a> Typed<'a> {
    /// Separates the names among `words` from the input. `document` is JSON, or `@` and a file.
    pub fn split(
        words: &'a [String],
        document: Option<&str>,
    ) -> Result<(Vec<&'a str>, Self), Failure> {
        let names = words.iter().filter(|word| !word.contains('='));
        let typed = Self {
            document: document.map(read_object).transpose()?.unwrap_or_default(),
            assignments: words.iter().filter_map(|w| w.split_once('=')).collect(),
        };
        Ok((names.map(String::as_str).collect(), typed))
    }

    pub fn is_empty(&self) -> bool {
        self.document.is_empty() && self.assignments.is_empty()
    }

    /// Whether the fields exist and are within limits is for the bench to say, on the record.
    pub fn complete(mut self, schema: &Value) -> Result<Object, Failure> {
        for (field, text) in self.assignments {
            let value = read_value(text, &schema["properties"][field])
                .map_err(|failure| failure.about(json::abridge(field, 80)))?;
            if self.document.insert(field.to_owned(), value).is_some() {
                let message = format!("{} is given twice", json::abridge(field, 80));
                return Err(Failure::usage(message, "Give each field once."));
            }
        }
        Ok(self.document)
    }
}

pub fn read_object(argument: &str) -> Result<Object, Failure> {
    let text = match argument.strip_prefix('@') {
        Some(file) => read_text(Path::new(file))?,
        None => argument.to_owned(),
    };
    let remedy = r#"Give a JSON object such as '{"voltage": 1.5}', or @FILE, or FIELD=VALUE."#;
    match json::parse(text.as_bytes()) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(Failure::usage("the input is not a JSON object", remedy)),
        Err(error) => Err(Failure::usage(format!("the input: {error}"), remedy)),
    }
}

fn read_value(text: &str, schema: &Value) -> Result<Value, Failure> {
    let kind = schema["type"].as_str();
    if kind == Some("string") {
        return Ok(text.into());
    }
    // Only the field's own unit may follow a number: nothing is converted.
    let unit = output::unit(schema);
    let bare = unit
        .and_then(|unit| text.strip_suffix(unit))
        .unwrap_or(text);
    let error = match json::parse(bare.as_bytes()) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    let wanted = match (kind, &error) {
        (_, json::JsonError::Unfaithful(_)) => {
            return Err(Failure::usage(error.to_string(), "Give fewer digits."));
        }
        (None, _) => return Ok(text.into()),
        (Some("number"), _) => "a number such as 0.5",
        (Some("integer"), _) => "a whole number",
        (Some("boolean"), _) => "true or false",
        (Some(_), _) => "JSON",
    };
    let unit = unit.map(|unit| format!(", in {unit}")).unwrap_or_default();
    let message = format!("{:?} cannot be read", json::abridge(text, 80));
    Err(Failure::usage(message, format!("Write {wanted}{unit}.")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn input(words: &[&str], document: Option<&str>) -> Result<Value, Failure> {
        let schema = json!({"properties": {
            "voltage": {"type": "number", "x-mhs-unit": "V"},
            "label": {"type": "string"},
            "on": {"type": "boolean"},
        }});
        let words: Vec<_> = words.iter().map(|word| word.to_string()).collect();
        Ok(Typed::split(&words, document)?.1.complete(&schema)?.into())
    }

    #[test]
    fn a_word_takes_the_type_of_its_field() {
        let words = ["b1/psu", "voltage=1.5V", "label=007=x", "other=left"];
        let expected = json!({"voltage": 1.5, "label": "007=x", "other": "left", "on": true});
        assert_eq!(input(&words, Some(r#"{"on": true}"#)).unwrap(), expected);
    }

    #[test]
    fn a_value_is_never_guessed() {
        for word in [
            "voltage=500mV",
            "voltage=1,5",
            "voltage=",
            "voltage=NaN",
            "on=yes",
        ] {
            assert!(input(&[word], None).is_err(), "{word}");
        }
        assert!(input(&["other=9007199254740993"], None).is_err());
        assert!(input(&["on=true"], Some(r#"{"on": false}"#)).is_err());
        assert!(input(&[], Some("[1]")).is_err());
    }
}
