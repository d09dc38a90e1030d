//! Submitting jobs, and the job options that a body may have.

use axum::http::{Method, StatusCode, header};
use axum::response::IntoResponse;
use nix::unistd::User;
use xce_model::job::{
    Environment, JobOption, JobScript, JobSpec, OPTIONS, OptionSyntax, Options, Revision,
    Submitted, Words,
};
use xce_model::json::parse_options;
use xceclient::{Pending, Resubmission};

use super::{IDEMPOTENCY_KEY, idempotency_key, job_id, only_states, states};
use crate::blocking::blocking;
use crate::checked_request::{ApiResult, Call};
use crate::field::Location::Body;
use crate::field::{Field, FieldType};
use crate::problem::Problem;
use crate::response::json;
use crate::route::{ResponseKind, Route, schema_of};

const PATH: &str = "PATH=/usr/local/bin:/usr/bin:/bin";
const FRESH_ENV: &str = "fresh_env";
const INPUTS: &str = "inputs";
const INPUTS_HEX: &str = "inputs_hex";

pub fn routes() -> Vec<Route> {
    let job = || [idempotency_key()].into_iter().chain(job_fields());
    let copy = [
        job_id(),
        Body.field("state", states(), "Only the array's elements in these states"),
        Body.field("without", FieldType::Text.list(), "Options of the earlier job to leave out"),
        Body.field(
            FRESH_ENV,
            FieldType::Flag,
            "Gives the job the variables of a new submission, in place of those that it had",
        ),
    ];
    let created = || ResponseKind::Created(schema_of::<Submitted>);
    vec![
        Route::new(
            (Method::POST, "/v1/jobs"),
            "Submits a job or an array",
            job(),
            created(),
            submit,
        ),
        Route::new(
            (Method::POST, "/v1/jobs/{id}/resubmit"),
            "Submits a new job like an ended one, with changes",
            copy.into_iter().chain(job()),
            created(),
            resubmit,
        ),
    ]
}

/// What describes one job.
pub fn job_fields() -> impl Iterator<Item = Field> {
    let about = "The program and its arguments; with a script, its name and its arguments";
    let command = Body.field("command", FieldType::Text.list(), about);
    let fields = [
        command.with_example(serde_json::json!(["echo", "hello"])),
        Body.field("script", FieldType::Text, "A script, which may start with #XCE lines"),
        Body.field(INPUTS, FieldType::Text.list(), "For a function, the input of each element"),
        Body.field(
            INPUTS_HEX,
            FieldType::Text.list(),
            "Like inputs, but any bytes, in hexadecimal",
        ),
    ];
    fields.into_iter().chain(option_fields())
}

fn field_name(syntax: &OptionSyntax) -> String {
    syntax.name.replace('-', "_")
}

pub fn option_fields() -> impl Iterator<Item = Field> {
    OPTIONS.iter().map(|syntax| {
        let kind = match syntax.value_name {
            None => FieldType::Flag,
            Some(_) if syntax.is_repeatable() => FieldType::Settings,
            Some(_) => FieldType::Setting,
        };
        Body.field(&field_name(syntax), kind, syntax.help)
    })
}

pub fn options(call: &Call) -> Result<Options, Problem> {
    let mut options = Options::default();
    for syntax in OPTIONS {
        let name = field_name(syntax);
        let Some(value) = call.inputs.get(&name) else { continue };
        options.extend(parse_options(syntax, value).map_err(|why| {
            Problem::unusable(&name, why.0.split_once(": ").map_or(&*why.0, |(_, cause)| cause))
        })?);
    }
    Ok(options)
}

/// Names the option that a refusal of the whole job speaks of, if there is one. An option that the
/// request has given comes before one that the job has from elsewhere.
pub fn attribute_to_option(mut problem: Problem, call: &Call) -> Problem {
    let mentioned = |syntax: &OptionSyntax| {
        let at = |word: &str| problem.message.split([' ', ',', ':', ';']).position(|it| it == word);
        let is_given = call.inputs.contains_key(&field_name(syntax));
        let word = if syntax.value_name == Some("IDS") { "job" } else { syntax.name };
        let is_about = word != "job" || problem.status == StatusCode::NOT_FOUND;
        Some((
            !is_given,
            at(&format!("--{}", syntax.name)).or(at(word).filter(|_| is_about && is_given))?,
        ))
    };
    let first =
        OPTIONS.iter().filter_map(|syntax| Some((mentioned(syntax)?, field_name(syntax)))).min();
    if problem.status.is_client_error() {
        problem.field = first.map(|(_, name)| name);
    }
    // A 404 would say that the path is wrong, whereas an option names something that is missing.
    if problem.field.is_some() && problem.status == StatusCode::NOT_FOUND {
        problem.status = StatusCode::UNPROCESSABLE_ENTITY;
    }
    problem
}

async fn submit(call: Call) -> ApiResult {
    let home = home(&call).await?;
    let mut job = job(&call, home.as_deref())?;
    add_idempotency_key(&call, &mut job.options)?;
    created(call.client.submit_in(environment(&call.claims.user, home), vec![job]), &call).await
}

/// The job that [`job_fields`] describe.
pub fn job(call: &Call, home: Option<&[u8]>) -> Result<JobSpec, Problem> {
    let mut job = program(call)?;
    job.options.amend(&options_and_inputs(call)?);
    if job.options.cwd().is_none() {
        let no_home = || {
            Problem::unusable("cwd", format!("is needed, as {} has no home here", call.claims.user))
        };
        job.options.set(JobOption::Cwd(home.ok_or_else(no_home)?.into()));
    }
    Ok(job)
}

fn options_and_inputs(call: &Call) -> Result<Options, Problem> {
    let mut options = options(call)?;
    match [INPUTS, INPUTS_HEX].map(|name| call.inputs.contains_key(name)) {
        [false, false] => {}
        [true, true] => return Err(Problem::unusable(INPUTS_HEX, "cannot go with inputs")),
        [true, false] => {
            let inputs: Vec<String> = call.list(INPUTS)?;
            options.set_inputs(inputs).map_err(|why| Problem::unusable(INPUTS, why))?;
        }
        [false, true] => {
            let inputs: Result<Vec<_>, _> =
                call.list::<String>(INPUTS_HEX)?.iter().map(hex::decode).collect();
            let inputs = inputs.map_err(|why| Problem::unusable(INPUTS_HEX, why))?;
            options.set_inputs(inputs).map_err(|why| Problem::unusable(INPUTS_HEX, why))?;
        }
    }
    Ok(options)
}

async fn resubmit(call: Call) -> ApiResult {
    let has_program = ["command", "script"].iter().any(|name| call.inputs.contains_key(*name));
    let program = has_program.then(|| program(&call)).transpose()?;
    let mut revision =
        Revision { program, options: options_and_inputs(&call)?, without: call.list("without")? };
    add_idempotency_key(&call, &mut revision.options)?;
    let environment = match call.is(FRESH_ENV) {
        true => Some(environment(&call.claims.user, home(&call).await?)),
        false => None,
    };
    let copy =
        Resubmission { job: call.job()?, only_states: only_states(&call)?, revision, environment };
    created(call.client.resubmit(copy), &call).await.map_err(|problem| {
        match problem.message.contains("--fresh-env") {
            true => Problem { field: Some(FRESH_ENV.into()), ..problem },
            false => problem,
        }
    })
}

pub async fn created(answer: Pending<Submitted>, call: &Call) -> ApiResult {
    let submitted = answer.await.map_err(|error| attribute_to_option(error.into(), call))?;
    let location = submitted.ids.first().map(|id| [(header::LOCATION, format!("/v1/jobs/{id}"))]);
    Ok((StatusCode::CREATED, location, json(&submitted)).into_response())
}

fn add_idempotency_key(call: &Call, options: &mut Options) -> Result<(), Problem> {
    let Some(key) = call.text(IDEMPOTENCY_KEY) else { return Ok(()) };
    let option = xce_model::job::parse_option("key", Some(key.as_bytes()));
    let option = option.map_err(|why| Problem::unusable(IDEMPOTENCY_KEY, why))?;
    if options.key().is_some_and(|own| *own != key) {
        return Err(Problem::unusable("key", "differs from the Idempotency-Key header"));
    }
    options.set(option);
    Ok(())
}

/// The user's home, as this machine knows it.
pub async fn home(call: &Call) -> Result<Option<Vec<u8>>, Problem> {
    let user = call.claims.user.clone();
    let account =
        blocking(&call.client, move |_| Ok(User::from_name(&user).ok().flatten())).await?;
    Ok(account.map(|account| account.dir.into_os_string().into_encoded_bytes()))
}

fn program(call: &Call) -> Result<JobSpec, Problem> {
    let mut words: Vec<String> = call.list("command")?;
    let job = match call.text("script") {
        Some(text) => {
            let script = JobScript::read("script", text.as_bytes())
                .map_err(|why| Problem::unusable("script", why))?;
            if words.is_empty() {
                words.push("script".into());
            }
            JobSpec::script(script, words)
        }
        None if words.first().is_none_or(String::is_empty)
            && !call.inputs.contains_key("function") =>
        {
            return Err(Problem::unusable("command", "is needed, or else a script or a function"));
        }
        None => JobSpec::command(words),
    };
    job.map_err(|why| Problem::unusable("command", why))
}

/// A job's variables, which are like a fresh login's. None comes from this process.
pub fn environment(user: &str, home: Option<Vec<u8>>) -> Environment {
    let fixed =
        [PATH.into(), format!("USER={user}"), format!("LOGNAME={user}")].map(String::into_bytes);
    let home = home.map(|home| [b"HOME=", &home[..]].concat());
    Environment {
        variables: Words::new(fixed.into_iter().chain(home)).unwrap_or_default(),
        ..Environment::default()
    }
}
