//! Reading jobs.

use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};
use xce_model::job::{JobDetail, JobInfo};
use xce_model::json::{GenerationView, WhyView};
use xce_model::metrics::LiveUsage;
use xce_protocol::message::Filter;
use xceclient::{Flow, PastTime};

use super::{job_id, limit, states};
use crate::blocking::blocking;
use crate::checked_request::{ApiResult, Call};
use crate::field::FieldType;
use crate::field::Location::Query;
use crate::problem::Problem;
use crate::response::json;
use crate::route::{ResponseKind, Route, schema_of};

const DEFAULT_LIMIT: u32 = 100;
/// How long to search for matching jobs before a short page is sent.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(1);

pub fn routes() -> Vec<Route> {
    let filters = [
        Query.field("id", FieldType::Job.list(), "Only these jobs, however old"),
        Query.field(
            "all",
            FieldType::Flag,
            "Adds all history to the live jobs and those just ended",
        ),
        Query.field(
            "since",
            FieldType::Text,
            "Adds the jobs that have ended since this time, or this long ago",
        ),
        Query.field("state", states(), "Only jobs in these states"),
        Query.field("queue", FieldType::Text, "Only jobs in this queue"),
        Query.field("user", FieldType::Text, "Only this user's jobs"),
        Query.field("name", FieldType::Text, "Only jobs of this name"),
        Query.field("search", FieldType::Text, "Only jobs with this in their name, in either case"),
        Query.field("elements", FieldType::Flag, "A row for each element of an array"),
        Query.field("newest_first", FieldType::Flag, "By falling id"),
        Query.field("after", FieldType::Job, "Starts after this row"),
        limit("Rows in the page [default: 100]"),
    ];
    let member =
        Query.field("member", FieldType::U32, "In a parallel job, which [default: the first]");
    let get = |path| (Method::GET, path);
    vec![
        Route::new(
            get("/v1/jobs"),
            "Lists jobs",
            filters,
            ResponseKind::Page(schema_of::<Vec<JobInfo>>),
            list,
        ),
        Route::new(
            get("/v1/jobs/{id}"),
            "Shows a job, with its attempts",
            [job_id()],
            ResponseKind::json::<JobDetail>(),
            show,
        ),
        Route::new(
            get("/v1/jobs/{id}/why"),
            "Says why a job waits, or ended",
            [job_id()],
            ResponseKind::json::<WhyView>(),
            why,
        ),
        Route::new(
            get("/v1/jobs/{id}/members"),
            "Shows a running job's present generation",
            [job_id()],
            ResponseKind::json::<GenerationView>(),
            members,
        ),
        Route::new(
            get("/v1/jobs/{id}/usage"),
            "Measures what a running job has used so far",
            [job_id(), member],
            ResponseKind::json::<LiveUsage>(),
            live_usage,
        ),
        Route::new(
            get("/v1/flows/{id}"),
            "Shows the run of a workflow that this job is a step of",
            [job_id()],
            ResponseKind::json::<Flow>(),
            flow,
        ),
    ]
}

async fn list(call: Call) -> ApiResult {
    let since = call.parsed::<PastTime>("since")?.map(|time| time.0);
    let filter = Filter {
        jobs: call.list("id")?,
        all: call.is("all") || since.is_some(),
        since,
        states: call.list("state")?,
        queue: call.text("queue"),
        user: call.text("user"),
        name: call.text("name").map(Into::into),
        search: call.text("search").map(Into::into),
        elements: call.is("elements"),
        newest_first: call.is("newest_first"),
        details: None,
    };
    let (limit, mut after) = (call.number("limit").unwrap_or(DEFAULT_LIMIT), call.parsed("after")?);
    let (started, mut rows) = (Instant::now(), Vec::new());
    loop {
        let page = call.client.job_page(filter.clone(), after, limit - rows.len() as u32).await?;
        rows.extend(page.rows);
        after = page.next;
        if after.is_none() || rows.len() >= limit as usize || started.elapsed() > SEARCH_TIMEOUT {
            return Ok(call.page(&rows, after));
        }
    }
}

async fn show(call: Call) -> ApiResult {
    Ok(json(&call.client.job(call.job()?).await?))
}

async fn why(call: Call) -> ApiResult {
    let job = call.job()?;
    let (state, explanation) = call.client.why(job).await?;
    Ok(json(&WhyView::new(job, state, &explanation)))
}

async fn live_usage(call: Call) -> ApiResult {
    Ok(json(&call.client.live_usage(call.job()?, call.number("member")).await?))
}

async fn members(call: Call) -> ApiResult {
    let job = call.job()?;
    let ended = || Problem::new(StatusCode::CONFLICT, format!("job {job} has ended"));
    let roster = call.client.members(job, None).await?.ok_or_else(ended)?;
    Ok(json(&GenerationView::new(&roster, None)))
}

async fn flow(call: Call) -> ApiResult {
    let id = call.job()?.job;
    Ok(json(&blocking(&call.client, move |client| client.flow(id)).await?))
}
