//! The routes under `/v1`. `docs/api.md` describes them for users.

mod cluster;
mod control;
mod jobs;
mod logs;
mod streams;
mod submit;

use xce_model::job::JobState;
use xce_model::limits::PAGE_ROWS;

use crate::field::{Field, FieldType, Location};
use crate::route::Route;

const IDEMPOTENCY_KEY: &str = "Idempotency-Key";

pub fn routes() -> Vec<Route> {
    let parts = [
        jobs::routes,
        submit::routes,
        control::routes,
        logs::routes,
        cluster::routes,
        streams::routes,
    ];
    parts.into_iter().flat_map(|part| part()).collect()
}

fn job_id() -> Field {
    Location::Path.field("id", FieldType::Job, "A job, or an array's element as ID_INDEX")
}

fn idempotency_key() -> Field {
    Location::Header.field(
        IDEMPOTENCY_KEY,
        FieldType::Text,
        "Makes the request safe to repeat, on any API server",
    )
}

fn states() -> FieldType {
    FieldType::OneOf(JobState::ALL.map(JobState::name).into()).list()
}

fn limit(help: &'static str) -> Field {
    Location::Query.field("limit", FieldType::Whole { least: 1, most: PAGE_ROWS.into() }, help)
}
