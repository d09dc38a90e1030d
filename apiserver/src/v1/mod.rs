//! The routes under `/v1`. `docs/api.md` describes them for users.

mod bulk;
mod cluster;
mod control;
mod history;
mod hosts;
mod jobs;
mod logs;
mod results;
mod streams;
mod submit;

use xce_model::job::JobState;
use xce_model::limits::PAGE_ROWS;

use crate::checked_request::Call;
use crate::field::{Field, FieldType, Location};
use crate::problem::Problem;
use crate::route::Route;

const IDEMPOTENCY_KEY: &str = "Idempotency-Key";

pub fn routes() -> Vec<Route> {
    let parts = [
        jobs::routes,
        submit::routes,
        bulk::routes,
        results::routes,
        control::routes,
        logs::routes,
        cluster::routes,
        hosts::routes,
        history::routes,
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

/// The states of the elements that a change is for.
fn only_states(call: &Call) -> Result<Vec<JobState>, Problem> {
    let states = call.list("state")?;
    // To the controller an empty list means every state.
    match states.is_empty() && call.inputs.contains_key("state") {
        true => Err(Problem::unusable("state", "is empty, so it matches nothing")),
        false => Ok(states),
    }
}

fn limit(help: &'static str) -> Field {
    Location::Query.field("limit", FieldType::Whole { least: 1, most: PAGE_ROWS.into() }, help)
}
