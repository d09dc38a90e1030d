//! Who a request is from: its bearer token, and the site that sent it.

use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use xce_model::fault::FaultKind;
use xce_model::identity::{Bearer, Claims};
use xceclient::Client;

use crate::problem::Problem;

pub async fn authenticate(client: &Client) -> Result<Claims, Problem> {
    client.claims().await.map_err(|error| match error.is(FaultKind::Denied) {
        true => Problem::new(StatusCode::UNAUTHORIZED, error),
        false => error.into(),
    })
}

pub fn bearer(headers: &HeaderMap) -> Result<Bearer, Problem> {
    let given =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match given {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            Ok(Bearer(token.trim().into()))
        }
        _ => {
            let advice = "write `Bearer TOKEN`, with a token from `xcectl access token`";
            Err(Problem::new(StatusCode::UNAUTHORIZED, advice).about("Authorization"))
        }
    }
}

/// Refuses a request that another site's page sent. This is a second defence: a browser adds no
/// token by itself, and lets another site add one only if a preflight allows it, which none does.
pub fn refuse_other_sites(head: &Parts) -> Result<(), Problem> {
    let text = |name: &str| head.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = |origin: &str| origin.split_once("://").map(|(_, host)| host) == text("host");
    // `Sec-Fetch-Site` is still right behind a proxy, which may have changed `Host`.
    match text("sec-fetch-site") == Some("same-origin") || text("origin").is_none_or(is_own) {
        true => Ok(()),
        false => Err(Problem::new(StatusCode::FORBIDDEN, "other sites may not call this API")
            .about("Origin")),
    }
}
