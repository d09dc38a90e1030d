//! A route's declaration, and the router that is made from all of them.

use std::pin::Pin;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, get, on};
use serde_json::Value;
use xce_model::json::ToJson;

use crate::call::{Answer, Call, json};
use crate::field::Field;
use crate::problem::Problem;
use crate::server::Server;
use crate::{metrics, openapi, page, v1};

/// On every response. The page loads nothing from elsewhere, and cannot turn text into markup.
const PRECAUTIONS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

type Handler = dyn Fn(Call) -> Pin<Box<dyn Future<Output = Answer> + Send>> + Send + Sync;

pub struct Route {
    pub method: Method,
    pub path: String,
    pub summary: &'static str,
    pub fields: Vec<Field>,
    pub gives: Gives,
    handler: Box<Handler>,
}

/// What a route answers with when it succeeds.
pub enum Gives {
    Json(Value),
    /// With the status 201.
    Created(Value),
    /// An array, with a `Link` header if more follows.
    Page(Value),
    Nothing,
    Log,
    /// Server-sent events, and the schema of their data.
    Stream(Value),
}

impl Gives {
    pub fn json<T: ToJson>() -> Self {
        Self::Json(T::schema())
    }
}

impl Route {
    pub fn new<F: Future<Output = Answer> + Send + 'static>(
        (method, path): (Method, &str),
        summary: &'static str,
        fields: impl IntoIterator<Item = Field>,
        gives: Gives,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self {
        let handler: Box<Handler> = Box::new(move |call| Box::pin(handler(call)));
        Self { method, path: path.into(), summary, fields: Vec::from_iter(fields), gives, handler }
    }
}

pub fn router(server: &'static Server) -> Router {
    let routes = v1::routes();
    let document = Arc::new(openapi::document(&routes));
    let mut router = page::router()
        .route("/openapi.json", get(async move || json(&*document)))
        .route("/metrics", get(async move || metrics::scrape(server).await))
        .route("/healthz", get(async move || metrics::health(server).await));
    for route in routes.into_iter().map(Arc::new) {
        let method =
            MethodFilter::try_from(route.method.clone()).expect("the methods are the usual ones");
        let path = route.path.clone();
        let serve = async move |request: Request| {
            let call = Call::admit(server, &route.fields, request).await?;
            (route.handler)(call).await
        };
        router = router.route(&path, on(method, serve));
    }
    let refuse = |status, why: &'static str| async move || Problem::new(status, why);
    router
        .fallback(refuse(StatusCode::NOT_FOUND, "there is no such path; /openapi.json lists them"))
        .method_not_allowed_fallback(refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "this path takes other methods",
        ))
        .layer(axum::middleware::map_response(async |response: Response| {
            (PRECAUTIONS.map(|(name, value)| (name, HeaderValue::from_static(value))), response)
                .into_response()
        }))
}
