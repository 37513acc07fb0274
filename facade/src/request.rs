//! A call that is ready to be sent, and knows the type of its result.

use std::marker::PhantomData;

use fabric_schemas::{Object, SessionId, json};
use serde::Serialize;
use serde_json::Value;

use crate::document::Document;
use crate::methods::{Deadline, Method, MethodId};

/// The `deadline_ms` of a call whose method needs one, unless its caller gives another.
pub const DEFAULT_DEADLINE_MS: u64 = 10_000;

/// A call whose result is read as an `R`.
pub struct Request<R> {
    pub method: MethodId,
    /// None of them is null.
    pub params: Object,
    result: PhantomData<fn() -> R>,
}

impl<R> Clone for Request<R> {
    fn clone(&self) -> Self {
        Self {
            params: self.params.clone(),
            ..*self
        }
    }
}

/// A method's params, or a [`Request`] that was made of them.
pub trait IntoRequest: Sized {
    type Result;

    fn into_request(self) -> Request<Self::Result>;

    fn in_session(self, id: &SessionId) -> Request<Self::Result> {
        self.with_param("session_id", id)
    }

    fn deadline_ms(self, deadline_ms: u64) -> Request<Self::Result> {
        self.with_param("deadline_ms", deadline_ms)
    }

    /// Sets a parameter by its name. A null removes it.
    fn with_param(self, name: &str, value: impl Serialize) -> Request<Self::Result> {
        let mut request = self.into_request();
        match json::to_value(&value) {
            Value::Null => request.params.remove(name),
            value => request.params.insert(name.to_owned(), value),
        };
        request
    }

    /// Keeps the result's JSON beside its type, for a caller that passes it on.
    fn verbatim(self) -> Request<Document<Self::Result>> {
        self.read_as()
    }

    /// Reads the result as another type: one of its several shapes, or only a part of it.
    fn read_as<T>(self) -> Request<T> {
        let Request { method, params, .. } = self.into_request();
        Request {
            method,
            params,
            result: PhantomData,
        }
    }
}

impl<R> IntoRequest for Request<R> {
    type Result = R;

    fn into_request(self) -> Self {
        self
    }
}

impl<M: Method> IntoRequest for M {
    type Result = M::Result;

    fn into_request(self) -> Request<M::Result> {
        let mut params = match json::to_value(&self) {
            Value::Object(params) => params,
            _ => Object::new(),
        };
        params.retain(|_, value| !value.is_null());
        if M::ID.info().deadline == Deadline::Required {
            params.insert("deadline_ms".to_owned(), DEFAULT_DEADLINE_MS.into());
        }
        Request {
            method: M::ID,
            params,
            result: PhantomData,
        }
    }
}
