//! Conversions between checked Rust types and the protobuf messages of [`pb`](crate::pb).
//!
//! Generated types accept anything, so nothing but a link or a store handles them. A type that
//! travels implements [`Wire`], usually through [`message!`](crate::message),
//! [`oneof!`](crate::oneof) or [`enumeration!`](crate::enumeration). Those name every field, so a
//! field that is added on one side only does not compile.

mod bench;
mod entries;
mod link;
mod macros;
mod scalars;
#[cfg(test)]
mod tests;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use fabric_schemas::{Code, MhsError, json};

/// A checked type that travels as the protobuf type `W`.
pub trait Wire<W>: Sized {
    fn to_wire(&self) -> W;

    fn from_wire(wire: W) -> Result<Self, WireError>;

    /// What to call it in an error. For an enum, that is the variant.
    fn wire_name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }
}

pub fn encode<W: prost::Message>(value: &impl Wire<W>) -> Bytes {
    value.to_wire().encode_to_vec().into()
}

/// Skips the fields that this build does not know.
pub fn decode<W, T>(bytes: impl bytes::Buf) -> Result<T, WireError>
where
    W: prost::Message + Default,
    T: Wire<W>,
{
    T::from_wire(W::decode(bytes).map_err(WireError::invalid)?)
}

/// Why a message cannot be read, and at which field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WireError {
    /// Innermost first.
    path: Vec<&'static str>,
    problem: Problem,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Problem {
    Missing,
    UnknownKind,
    Invalid(String),
}

impl WireError {
    fn new(problem: Problem) -> Self {
        let path = Vec::new();
        Self { path, problem }
    }

    pub fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(Problem::Invalid(json::abridge(&cause.to_string(), 200)))
    }

    /// A `oneof` or an `enum` holds a case that this build does not have.
    pub fn unknown_kind() -> Self {
        Self::new(Problem::UnknownKind)
    }

    pub fn is_unknown_kind(&self) -> bool {
        self.problem == Problem::UnknownKind
    }

    /// The same error, seen from the message that has this field.
    pub fn within(mut self, field: &'static str) -> Self {
        self.path.push(field);
        self
    }
}

impl fmt::Display for WireError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path: Vec<_> = self.path.iter().rev().copied().collect();
        match path.is_empty() {
            true => f.write_str("the message")?,
            false => write!(f, "`{}`", path.join("."))?,
        }
        match &self.problem {
            Problem::Missing => f.write_str(" is missing"),
            Problem::UnknownKind => f.write_str(" is of a kind that this version does not know"),
            Problem::Invalid(cause) => write!(f, " is invalid: {cause}"),
        }
    }
}

impl std::error::Error for WireError {}

impl From<WireError> for MhsError {
    fn from(error: WireError) -> Self {
        let message = format!("unreadable message on a link: {error}");
        Self::new(Code::TransportProtocol, message)
            .remedy("Upgrade the older of the two processes.")
    }
}

impl<W, T: Wire<W>> Wire<W> for Box<T> {
    fn to_wire(&self) -> W {
        T::to_wire(self)
    }

    fn from_wire(wire: W) -> Result<Self, WireError> {
        T::from_wire(wire).map(Self::new)
    }
}

impl<W, T: Wire<W>> Wire<W> for Arc<T> {
    fn to_wire(&self) -> W {
        T::to_wire(self)
    }

    fn from_wire(wire: W) -> Result<Self, WireError> {
        T::from_wire(wire).map(Self::new)
    }
}

/// A value as the field `F` of a generated message: single, optional, repeated or a map.
///
/// The compiler infers `Shape`. It exists because prost gives required and optional messages the
/// same type, so their two implementations would otherwise overlap.
pub trait Field<F, Shape>: Sized {
    fn to_field(&self) -> F;

    fn from_field(field: F) -> Result<Self, WireError>;
}

pub enum Plain {}
pub enum Required {}
pub enum Optional {}
pub enum Repeated {}

impl<W, T: Wire<W>> Field<W, Plain> for T {
    fn to_field(&self) -> W {
        self.to_wire()
    }

    fn from_field(field: W) -> Result<Self, WireError> {
        T::from_wire(field)
    }
}

impl<W, T: Wire<W>> Field<Option<W>, Required> for T {
    fn to_field(&self) -> Option<W> {
        Some(self.to_wire())
    }

    fn from_field(field: Option<W>) -> Result<Self, WireError> {
        T::from_wire(field.ok_or(WireError::new(Problem::Missing))?)
    }
}

impl<W, T: Wire<W>> Field<Option<W>, Optional> for Option<T> {
    fn to_field(&self) -> Option<W> {
        self.as_ref().map(T::to_wire)
    }

    fn from_field(field: Option<W>) -> Result<Self, WireError> {
        field.map(T::from_wire).transpose()
    }
}

impl<W, T: Wire<W>> Field<Vec<W>, Repeated> for Vec<T> {
    fn to_field(&self) -> Vec<W> {
        self.iter().map(T::to_wire).collect()
    }

    fn from_field(field: Vec<W>) -> Result<Self, WireError> {
        field.into_iter().map(T::from_wire).collect()
    }
}

impl<W, T: Wire<W> + Ord> Field<Vec<W>, Repeated> for BTreeSet<T> {
    fn to_field(&self) -> Vec<W> {
        self.iter().map(T::to_wire).collect()
    }

    fn from_field(field: Vec<W>) -> Result<Self, WireError> {
        field.into_iter().map(T::from_wire).collect()
    }
}

impl<WK, WV, K, V> Field<BTreeMap<WK, WV>, Repeated> for BTreeMap<K, V>
where
    WK: Ord,
    K: Wire<WK> + Ord,
    V: Wire<WV>,
{
    fn to_field(&self) -> BTreeMap<WK, WV> {
        self.iter()
            .map(|(key, value)| (key.to_wire(), value.to_wire()))
            .collect()
    }

    fn from_field(field: BTreeMap<WK, WV>) -> Result<Self, WireError> {
        field
            .into_iter()
            .map(|(key, value)| Ok((K::from_wire(key)?, V::from_wire(value)?)))
            .collect()
    }
}

/// Reads one field, and names it in the error.
pub fn field<F, Shape, T: Field<F, Shape>>(name: &'static str, field: F) -> Result<T, WireError> {
    T::from_field(field).map_err(|error| error.within(name))
}
