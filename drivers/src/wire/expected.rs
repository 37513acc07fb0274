//! The readback of a command, where it can stand in for an acknowledgement.

use fabric_schemas::manifest::same_value;
use serde_json::Value;

use super::{Field, Kind, Reply};

/// What a property must read once its command has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Expected<'a> {
    pub kind: Kind,
    pub field: &'a Field,
    pub value: &'a Value,
    pub tolerance: f64,
}

impl Expected<'_> {
    /// The field's query, if that one quick exchange gives its value.
    pub fn query(&self) -> Option<&str> {
        let field = self.field;
        let is_alone =
            field.before.is_empty() && field.valid.is_empty() && field.terms().next().is_none();
        let is_quick = field.timeout_ms.is_none() && !field.is_large();
        field.query.as_deref().filter(|_| is_alone && is_quick)
    }

    /// The value in a reply to that query, if it is the one that was sent.
    pub fn shown_in(&self, reply: &Reply) -> Option<Value> {
        let shown = self.field.value_in(self.kind, reply).ok()?;
        let numbers = shown.as_f64().zip(self.value.as_f64());
        let is_near = numbers.is_some_and(|(shown, sent)| (shown - sent).abs() <= self.tolerance);
        (is_near || same_value(&shown, self.value)).then_some(shown)
    }
}
