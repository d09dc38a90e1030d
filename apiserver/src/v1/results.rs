//! Waiting for a job's end, and reading what its function returned.

use std::time::Duration;

use axum::http::{Method, StatusCode};
use xce_model::job::{CallResult, JobInfo};

use super::job_id;
use crate::checked_request::{ApiResult, Call};
use crate::field::FieldType;
use crate::field::Location::Query;
use crate::problem::Problem;
use crate::response::json;
use crate::route::{ResponseKind, Route, schema_of};

const DEFAULT_WAIT: u64 = 60;
/// A token is checked only when its request begins.
const LONGEST_WAIT: u64 = 3600;

pub fn routes() -> Vec<Route> {
    let seconds = FieldType::Whole { least: 0, most: LONGEST_WAIT };
    let timeout =
        Query.field("timeout", seconds, "Seconds after which the answer is a 408 [default: 60]");
    let after = Query.field("after", FieldType::U32, "Starts after the element with this index");
    vec![
        Route::new(
            (Method::GET, "/v1/jobs/{id}/wait"),
            "Waits for a job to end in any way, and gives its final row",
            [job_id(), timeout],
            ResponseKind::json::<JobInfo>(),
            wait,
        ),
        Route::new(
            (Method::GET, "/v1/jobs/{id}/results"),
            "Lists what a function's calls have returned, by index",
            [job_id(), after],
            ResponseKind::Page(schema_of::<Vec<CallResult>>),
            results,
        ),
    ]
}

async fn wait(call: Call) -> ApiResult {
    let (job, seconds) = (call.job()?, call.number("timeout").unwrap_or(DEFAULT_WAIT));
    let info =
        match tokio::time::timeout(Duration::from_secs(seconds), call.client.ended(job)).await {
            Ok(ended) => ended?,
            // Even the shortest wait must find a job that ended long ago.
            Err(_) => call.client.job(job).await?.info,
        };
    if !info.state.has_ended() {
        return Err(Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("job {job} is still {}", info.state),
        ));
    }
    Ok(json(&info))
}

async fn results(call: Call) -> ApiResult {
    let (rows, next) = call.client.result_page(call.job()?, call.number("after")).await?;
    Ok(call.page(&rows, next))
}
