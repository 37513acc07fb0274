//! Refusals of a whole request: an HTTP status, with a JSON-RPC error as its body (TPT-012).

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::StatusCode;
use axum::http::header::{self, HeaderValue};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use fabric_schemas::{Code, MhsError, json};
use serde_json::Value;

use fabric_facade::rpc;

pub struct Refusal {
    status: StatusCode,
    response: Box<rpc::Response>,
}

impl Refusal {
    pub fn new(status: StatusCode, error: MhsError) -> Self {
        Self::of(status, rpc::Response::new(Value::Null, Err(error)))
    }

    pub fn of(status: StatusCode, response: rpc::Response) -> Self {
        let response = Box::new(response);
        Self { status, response }
    }

    pub fn invalid(status: StatusCode, message: impl Into<String>, remedy: &str) -> Self {
        Self::new(
            status,
            MhsError::new(Code::InvalidRequest, message).remedy(remedy),
        )
    }
}

pub fn status_of(error: &MhsError) -> StatusCode {
    match (&error.code, error.code.area()) {
        (Code::Unauthenticated | Code::TokenExpired, _) => StatusCode::UNAUTHORIZED,
        (Code::DeviceUnknown | Code::EvidenceUnknown | Code::ResourceUnknown, _) => {
            StatusCode::NOT_FOUND
        }
        (Code::PayloadTooLarge, _) => StatusCode::PAYLOAD_TOO_LARGE,
        (_, "AUTH" | "SESSION") => StatusCode::FORBIDDEN,
        (_, "PROTOCOL") => StatusCode::BAD_REQUEST,
        (_, "LIMIT") => StatusCode::TOO_MANY_REQUESTS,
        _ if error.retryable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl From<MhsError> for Refusal {
    fn from(error: MhsError) -> Self {
        Self::new(status_of(&error), error)
    }
}

impl From<PathRejection> for Refusal {
    fn from(rejection: PathRejection) -> Self {
        bad_url(&rejection.body_text())
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        bad_url(&rejection.body_text())
    }
}

fn bad_url(cause: &str) -> Refusal {
    MhsError::new(Code::InvalidParams, json::abridge(cause, 300)).into()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let error = self.response.error().cloned();
        let mut response = (self.status, error.map(Extension), Json(self.response)).into_response();
        let mut set = |name, value| {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value));
        };
        // An unread body must never be taken for the next request (CORE-182).
        set(header::CONNECTION, "close");
        match self.status {
            StatusCode::UNAUTHORIZED => set(header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                set(header::RETRY_AFTER, "1");
            }
            _ => {}
        }
        response
    }
}
