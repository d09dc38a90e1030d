//! Refusals and failures, as JSON with a status.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use xce_model::fault::{Fault, FaultKind};
use xceclient::Error;

#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct Problem {
    #[serde(skip)]
    pub status: StatusCode,
    #[serde(rename = "error")]
    pub message: String,
    /// The parameter, header or field of the body that is at fault.
    pub field: Option<String>,
}

xce_model::is_own_view!(Problem);

impl Problem {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), field: None }
    }

    /// A 400, for a field that is not of the form that the OpenAPI document gives.
    pub fn malformed(field: &str, why: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why).about(field)
    }

    /// A 422, for a field that has the right form and a value that cannot be used.
    pub fn unusable(field: &str, why: impl ToString) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, why).about(field)
    }

    /// Makes this a problem of one part of the body.
    pub fn inside(self, part: &str) -> Self {
        match &self.field {
            Some(field) => Self {
                message: format!("{part}.{}", self.message),
                field: Some(format!("{part}.{field}")),
                ..self
            },
            None => self.about(part),
        }
    }

    pub fn about(self, field: &str) -> Self {
        let field: String = field.chars().take(xce_model::limits::NAME_BYTES).collect();
        Self { message: format!("{field}: {}", self.message), field: Some(field), ..self }
    }
}

impl From<Fault> for Problem {
    fn from(fault: Fault) -> Self {
        let status = match fault.kind {
            FaultKind::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            FaultKind::Denied => StatusCode::FORBIDDEN,
            FaultKind::NotFound => StatusCode::NOT_FOUND,
            FaultKind::Conflict | FaultKind::CannotStart | FaultKind::HostAway => {
                StatusCode::CONFLICT
            }
            FaultKind::Again | FaultKind::NoSpace => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self::new(status, fault)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Refused(fault) => return fault.into(),
            Error::Invalid(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::OutcomeUnknown(_) | Error::Partial { .. } => StatusCode::GATEWAY_TIMEOUT,
            // The client's own message names addresses and paths, which not every caller should
            // see.
            Error::Unreachable(_) | Error::Access(_) => {
                return Self::new(StatusCode::SERVICE_UNAVAILABLE, "no controller answers");
            }
            Error::Protocol(_) => StatusCode::BAD_GATEWAY,
            Error::System(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.status, crate::response::json(&self)).into_response();
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, it)| (name, HeaderValue::from_static(it))));
        response
    }
}
