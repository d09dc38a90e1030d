//! Responses whose body is JSON.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use xce_model::json::{ToJson, compact};

pub fn json(value: &impl ToJson) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], compact(value) + "\n").into_response()
}
