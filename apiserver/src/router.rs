//! The router, made from the declared routes, the web page and the few fixed paths.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, get, on};

use crate::checked_request::Call;
use crate::problem::Problem;
use crate::response::json;
use crate::server::Server;
use crate::{metrics, openapi, page, v1};

/// Sent with every response, so that the page loads nothing from elsewhere and cannot turn
/// text into markup.
const SECURITY_HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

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
            let call = Call::parse_request(server, &route.fields, request).await?;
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
            (
                SECURITY_HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))),
                response,
            )
                .into_response()
        }))
}
