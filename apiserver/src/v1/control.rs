//! The verbs that act on a job, or on many at once.

use axum::http::Method;
use ring::digest::{SHA256, digest};
use xce_model::JobRef;
use xce_model::job::Controlled;
use xce_protocol::codec;
use xce_protocol::message::{JobVerb, Resize};

use super::submit::{attribute_to_option, option_fields, options};
use super::{IDEMPOTENCY_KEY, idempotency_key, job_id, only_states, states};
use crate::checked_request::{ApiResult, Call};
use crate::field::Location::Body;
use crate::field::{Field, FieldType};
use crate::problem::Problem;
use crate::response::json;
use crate::route::{ResponseKind, Route};

pub fn routes() -> Vec<Route> {
    let plain = [
        ("cancel", JobVerb::Cancel, "Ends a job: TERM, then KILL after the grace period"),
        ("hold", JobVerb::Hold, "Keeps a pending job from starting"),
        ("release", JobVerb::Release, "Lets a held job start"),
        ("suspend", JobVerb::Suspend, "Stops a running job in place"),
        ("resume", JobVerb::Resume, "Lets a suspended job go on"),
        ("requeue", JobVerb::Requeue, "Runs a job again from the start"),
        ("checkpoint", JobVerb::Checkpoint, "Asks a job to write a checkpoint"),
    ];
    let signal_fields = [
        Body.field("signal", FieldType::Setting, "A name, such as USR1, or a number").required(),
        Body.field("main", FieldType::Flag, "Only to the job's first process"),
    ];
    let resize_fields = [
        Body.field("size", FieldType::U32, "The members that it is to have"),
        Body.field("remove", FieldType::U32.list(), "The ranks that must leave"),
        Body.field("generation", FieldType::U32, "Refuses unless the job is in this generation"),
    ];
    let others = [
        for_one_and_many(
            Method::POST,
            "/signal",
            "Sends a signal to a running job",
            signal_fields,
            signal,
        ),
        for_one_and_many(
            Method::POST,
            "/resize",
            "Changes how many members an elastic job has",
            resize_fields,
            resize,
        ),
        for_one_and_many(Method::PATCH, "", "Changes a job's options", option_fields(), update),
    ];
    let plain = plain.map(|(name, verb, summary)| {
        for_one_and_many(Method::POST, &format!("/{name}"), summary, [], move |_| Ok(verb.clone()))
    });
    plain.into_iter().chain(others).flatten().collect()
}

/// A verb's route for one job, whose refusal is the answer, and its route for a list of jobs.
fn for_one_and_many(
    method: Method,
    suffix: &str,
    summary: &'static str,
    fields: impl IntoIterator<Item = Field>,
    verb: impl Fn(&Call) -> Result<JobVerb, Problem> + Clone + Send + Sync + 'static,
) -> [Route; 2] {
    let only = Body.field("state", states(), "Only the elements in these states");
    let fields = Vec::from_iter([idempotency_key(), only].into_iter().chain(fields));
    let with = |target| std::iter::once(target).chain(fields.clone());
    let ids =
        Body.field("ids", FieldType::Job.list(), "The jobs, each of which may refuse").required();
    let (kind, same) = (ResponseKind::json::<Controlled>, verb.clone());
    [
        Route::new(
            (method.clone(), &format!("/v1/jobs/{{id}}{suffix}")),
            summary,
            with(job_id()),
            kind(),
            move |call| apply_to_one(verb(&call), call),
        ),
        Route::new(
            (method, &format!("/v1/bulk{suffix}")),
            summary,
            with(ids),
            kind(),
            move |call| apply_to_many(same(&call), call),
        ),
    ]
}

async fn apply_to_one(verb: Result<JobVerb, Problem>, call: Call) -> ApiResult {
    let mut done = apply(verb?, vec![call.job()?], &call).await?;
    match done.refused.pop() {
        Some((_, fault)) => Err(attribute_to_option(fault.into(), &call)),
        None => Ok(json(&done)),
    }
}

async fn apply_to_many(verb: Result<JobVerb, Problem>, call: Call) -> ApiResult {
    Ok(json(&apply(verb?, call.list("ids")?, &call).await?))
}

async fn apply(verb: JobVerb, jobs: Vec<JobRef>, call: &Call) -> Result<Controlled, Problem> {
    let only_states = only_states(call)?;
    let pending = match call.text(IDEMPOTENCY_KEY) {
        Some(key) => {
            // The request is hashed with the key, so that a key reused for another request cannot
            // get this one's answer.
            let hash = digest(&SHA256, &codec::encode(&(key, &verb, &jobs, &only_states)));
            let key = hash.as_ref().iter().fold(0, |key: u128, &byte| key << 8 | u128::from(byte));
            call.client.control_once(key, verb, jobs, only_states)
        }
        None => call.client.control(verb, jobs, only_states),
    };
    pending.await.map_err(|error| attribute_to_option(error.into(), call))
}

fn signal(call: &Call) -> Result<JobVerb, Problem> {
    let signal =
        call.parsed("signal")?.ok_or_else(|| Problem::malformed("signal", "is missing"))?;
    Ok(JobVerb::Signal { signal, main_only: call.is("main") })
}

fn resize(call: &Call) -> Result<JobVerb, Problem> {
    let (size, remove) = (call.number("size"), call.list("remove")?);
    if size.is_none() && remove.is_empty() {
        return Err(Problem::unusable("size", "is needed, or else ranks to remove"));
    }
    Ok(JobVerb::Resize(Resize { size, remove, generation: call.number("generation") }))
}

fn update(call: &Call) -> Result<JobVerb, Problem> {
    let options = Some(options(call)?).filter(|options| !options.is_empty());
    options
        .map(JobVerb::Update)
        .ok_or_else(|| Problem::unusable("body", "names no option to change"))
}
