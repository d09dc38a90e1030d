//! What was used in the past, and how full the cluster was.

use axum::http::{Method, header};
use axum::response::IntoResponse;
use xce_model::Timestamp;
use xce_model::load::LoadHistory;
use xceclient::{Dimension, PastTime, UsageRow, UsageTable};

use crate::blocking::blocking;
use crate::checked_request::{ApiResult, Call};
use crate::field::FieldType;
use crate::field::Location::Query;
use crate::overview::Sample;
use crate::problem::Problem;
use crate::response::json;
use crate::route::{ResponseKind, Route};

pub fn routes() -> Vec<Route> {
    let get = |path| (Method::GET, path);
    let period = || {
        [
            Query.field("since", FieldType::Text, "A time, or how long ago [default: 30d]"),
            Query.field("until", FieldType::Text, "Likewise [default: now]"),
        ]
    };
    let dimensions = FieldType::OneOf(Dimension::ALL.map(Dimension::name).into()).list();
    let by = Query.field("by", dimensions, "What a row is for [default: user]");
    let report = || [by.clone()].into_iter().chain(period());
    vec![
        Route::new(
            get("/v1/usage"),
            "Sums up what was used in a period",
            report(),
            ResponseKind::json::<Vec<UsageRow>>(),
            usage,
        ),
        Route::new(
            get("/v1/usage/csv"),
            "Gives the same sums as CSV",
            report(),
            ResponseKind::Csv,
            usage_csv,
        ),
        Route::new(
            get("/v1/load"),
            "Gives the load and the queue's length over a period of the past year",
            period(),
            ResponseKind::json::<LoadHistory>(),
            load,
        ),
        Route::new(
            get("/v1/samples"),
            "Gives the load of each second of the last hour, as this server saw it",
            [],
            ResponseKind::json::<Vec<Sample>>(),
            samples,
        ),
    ]
}

fn period(call: &Call) -> Result<(Timestamp, Timestamp), Problem> {
    let since = call.parsed("since")?.unwrap_or_else(PastTime::month_ago).0;
    let until = call.parsed::<PastTime>("until")?.map(|until| until.0);
    match since < until.unwrap_or_else(Timestamp::now) {
        true => Ok((since, until.unwrap_or(Timestamp::NEVER))),
        false => Err(Problem::unusable("since", "is not before the end of the period")),
    }
}

async fn usage_rows(call: &Call) -> Result<Vec<UsageRow>, Problem> {
    let (by, (since, until)) = (call.list("by")?, period(call)?);
    Ok(blocking(&call.client, move |client| client.usage_by(&by, since, until)).await?)
}

async fn usage(call: Call) -> ApiResult {
    Ok(json(&usage_rows(&call).await?))
}

async fn usage_csv(call: Call) -> ApiResult {
    let rows = usage_rows(&call).await?;
    let text = UsageTable::new(&call.list("by")?).csv(&rows);
    Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], text).into_response())
}

async fn load(call: Call) -> ApiResult {
    let (since, until) = period(&call)?;
    Ok(json(&call.client.load(since, until).await?))
}

async fn samples(call: Call) -> ApiResult {
    Ok(json(&call.server.overview.samples()))
}
