//! Submitting several jobs in one step: side by side, or as a graph.

use std::sync::LazyLock;

use axum::http::Method;
use xce_model::job::{JobOption, JobSpec, Submitted};
use xceclient::Graph;

use super::submit::{created, environment, home, job, job_fields};
use super::{IDEMPOTENCY_KEY, idempotency_key};
use crate::checked_request::{ApiResult, Call};
use crate::field::Location::{Body, Header};
use crate::field::{Field, FieldType};
use crate::problem::Problem;
use crate::route::{ResponseKind, Route, schema_of};

static JOB: LazyLock<Vec<Field>> = LazyLock::new(|| job_fields().collect());
static STEP: LazyLock<Vec<Field>> = LazyLock::new(|| {
    let about = "The positions, from 0, of the earlier steps that must be done first";
    job_fields().chain([Body.field("after", FieldType::U32.list(), about)]).collect()
});

pub fn routes() -> Vec<Route> {
    let list = |name, fields: &[Field], about| {
        Body.field(name, FieldType::Object(fields.into()).list(), about).required()
    };
    let graph = [
        Header.field(
            IDEMPOTENCY_KEY,
            FieldType::Text,
            "Is refused, since a graph is not safe to repeat",
        ),
        Body.field("name", FieldType::Text, "The run's name [default: graph]"),
        Body.field(
            "keep_going",
            FieldType::Flag,
            "After a failure, the steps that do not depend on it go on",
        ),
        list("steps", &STEP, "The jobs, each as for a submission"),
    ];
    vec![
        Route::new(
            (Method::POST, "/v1/bulk"),
            "Submits all of these jobs, or none",
            [idempotency_key(), list("jobs", &JOB, "The jobs, each as for a submission")],
            ResponseKind::Created(schema_of::<Submitted>),
            submit_bulk,
        ),
        Route::new(
            (Method::POST, "/v1/flows"),
            "Submits a graph of jobs that wait for each other",
            graph,
            ResponseKind::Created(schema_of::<Submitted>),
            submit_graph,
        ),
    ]
}

async fn submit_bulk(mut call: Call) -> ApiResult {
    let home = home(&call).await?;
    let mut jobs = call.parts("jobs", &JOB, |part| job(part, home.as_deref()))?;
    if let Some(key) = call.text(IDEMPOTENCY_KEY) {
        if jobs.iter().any(|job| job.options.key().is_some()) {
            return Err(Problem::unusable(IDEMPOTENCY_KEY, "cannot go with the jobs' own keys"));
        }
        // The controller compares each job with the earlier one of its key, so the number of jobs
        // must be a part of each.
        let size = JobOption::Env(format!("XCE_BULK_SIZE={}", jobs.len()).into());
        for (position, job) in jobs.iter_mut().enumerate() {
            job.options.extend([JobOption::Key(format!("{key}/{position}").into()), size.clone()]);
        }
    }
    submit(&call, home, jobs).await
}

async fn submit_graph(mut call: Call) -> ApiResult {
    if call.text(IDEMPOTENCY_KEY).is_some() {
        return Err(Problem::unusable(IDEMPOTENCY_KEY, "cannot make a graph safe to repeat"));
    }
    let home = home(&call).await?;
    let step = |part: &Call| Ok::<_, Problem>((job(part, home.as_deref())?, part.list("after")?));
    let graph = Graph {
        steps: call.parts("steps", &STEP, step)?,
        name: call.text("name").unwrap_or("graph".into()).into(),
        keep_going: call.is("keep_going"),
        ..Graph::default()
    };
    submit(&call, home, graph.into_jobs()).await
}

async fn submit(call: &Call, home: Option<Vec<u8>>, jobs: Vec<JobSpec>) -> ApiResult {
    created(call.client.submit_in(environment(&call.claims.user, home), jobs), call).await
}
