//! The type of a property, an input or an output.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Number,
    Integer,
    Boolean,
    String,
    /// Of numbers.
    Array,
}
