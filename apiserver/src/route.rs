//! The declaration of a route, from which both the router and the OpenAPI document are made.

use std::pin::Pin;

use axum::http::Method;
use schemars::{Schema, SchemaGenerator};
use xce_model::json::ToJson;

use crate::checked_request::{ApiResult, Call};
use crate::field::Field;

type Handler = dyn Fn(Call) -> Pin<Box<dyn Future<Output = ApiResult> + Send>> + Send + Sync;

pub struct Route {
    pub method: Method,
    pub path: String,
    pub summary: &'static str,
    pub fields: Vec<Field>,
    pub response_kind: ResponseKind,
    pub handler: Box<Handler>,
}

/// Gives the schema of a body, and adds the named types in it to the generator.
pub type BodySchema = fn(&mut SchemaGenerator) -> Schema;

pub fn schema_of<T: ToJson + 'static>(generator: &mut SchemaGenerator) -> Schema {
    generator.subschema_for::<T::View<'static>>()
}

/// What a route answers with when it succeeds.
pub enum ResponseKind {
    Json(BodySchema),
    /// JSON with the status 201.
    Created(BodySchema),
    /// A JSON array, with a `Link` header if more follows.
    Page(BodySchema),
    NoContent,
    Log,
    Csv,
    /// Server-sent events, and the schema of their data.
    Stream(BodySchema),
}

impl ResponseKind {
    pub fn json<T: ToJson + 'static>() -> Self {
        Self::Json(schema_of::<T>)
    }
}

impl Route {
    pub fn new<F: Future<Output = ApiResult> + Send + 'static>(
        (method, path): (Method, &str),
        summary: &'static str,
        fields: impl IntoIterator<Item = Field>,
        response_kind: ResponseKind,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self {
        let handler: Box<Handler> = Box::new(move |call| Box::pin(handler(call)));
        Self {
            method,
            path: path.into(),
            summary,
            fields: Vec::from_iter(fields),
            response_kind,
            handler,
        }
    }
}
