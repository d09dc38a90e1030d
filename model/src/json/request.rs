//! The JSON views of what a job has asked for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::job::JobIdView;
use super::view::{Amount, Bytes, Seconds, ToJson};
use crate::job::{Condition, JobOption, JobSpec, Layout};
use crate::units::{Gpus, Size};
use crate::{JobRef, indexes, is_own_view};

// Every field is null for a reader who may not see the request.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Request")]
pub(super) struct RequestView<'a> {
    command: Option<Vec<Cow<'a, str>>>,
    script: Option<Cow<'a, str>>,
    function: Option<String>,
    image: Option<Cow<'a, str>>,
    cwd: Option<Cow<'a, str>>,
    array: Option<String>,
    throttle: Option<u32>,
    elastic: Option<bool>,
    r#type: Option<&'a str>,
    resources: Option<BTreeMap<String, u64>>,
    require: Option<Vec<String>>,
    dependencies: Option<Vec<DependencyView>>,
    retries: Option<u32>,
    account: Option<Cow<'a, str>>,
    comment: Option<Cow<'a, str>>,
    options: Option<Vec<String>>,
}

impl<'a> RequestView<'a> {
    pub(super) fn new(spec: Option<&'a JobSpec>) -> Self {
        let options = spec.map(|spec| &spec.options);
        let array = options.and_then(|options| options.array());
        Self {
            command: spec.map(|spec| spec.command.iter().map(ToJson::view).collect()),
            script: spec.and_then(|spec| spec.script.as_ref()).map(ToJson::view),
            function: options.and_then(|options| options.function()).map(ToString::to_string),
            image: options.and_then(|options| options.image()).map(ToJson::view),
            cwd: options.and_then(|options| options.cwd()).map(ToJson::view),
            array: array.map(|array| indexes::format(&array.indexes, usize::MAX)),
            throttle: array.and_then(|array| array.throttle),
            elastic: options
                .map(|it| Layout::of(it).ok().flatten().is_some_and(Layout::is_elastic)),
            r#type: options.and_then(|options| options.task_type()),
            resources: options.map(|options| {
                options.resources().chain(options.job_resources()).cloned().collect()
            }),
            require: options.map(|it| it.requirements().map(ToString::to_string).collect()),
            dependencies: options.map(|it| it.dependencies().map(DependencyView::new).collect()),
            retries: options.map(|options| options.retries().unwrap_or(0)),
            account: options.and_then(|options| options.account()).map(ToJson::view),
            comment: options.and_then(|options| options.comment()).map(ToJson::view),
            options: options.map(|options| options.iter().filter_map(flag).collect()),
        }
    }
}

fn flag(option: &JobOption) -> Option<String> {
    Some(match option.spelling()? {
        (name, Some(value)) => format!("--{name}={value}"),
        (name, None) => format!("--{name}"),
    })
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Dependency")]
struct DependencyView {
    #[serde(flatten)]
    job: JobIdView,
    condition: &'static str,
}

impl DependencyView {
    fn new((condition, job): (Condition, JobRef)) -> Self {
        Self { job: job.view(), condition: condition.option_name() }
    }
}

/// A job that has no id yet, as a submit hook sees it. `mem` and `gpus` are what was asked for each
/// task or for each host, so that a hook's limit holds for both ways of asking.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Submission")]
pub struct SubmissionView<'a> {
    #[serde(flatten)]
    request: RequestView<'a>,
    user: &'a str,
    name: String,
    queue: &'a str,
    cpus: Option<u32>,
    mem: Option<Bytes>,
    gpus: Option<Amount>,
    time_limit: Option<Seconds>,
    priority: Option<i32>,
    tasks: Option<u32>,
    exclusive: bool,
}

impl<'a> SubmissionView<'a> {
    /// What a hook sees for `--mem-per-node all`, and for `--mem auto` without a `MAX`. One
    /// pebibyte is above any limit, and is still exact in a shell's arithmetic and in floating
    /// point.
    pub const ALL_MEMORY: Size = Size(1 << 50);

    pub fn new(user: &'a str, default_queue: &'a str, spec: &'a JobSpec) -> Self {
        let options = &spec.options;
        let per_host = options.mem_per_node().map(|mem| mem.unwrap_or(Self::ALL_MEMORY));
        let implied_gpus = options.gpu_filter().map(|_| options.gpus_per_task());
        let auto = options.mem_auto().map(|auto| auto.most.unwrap_or(Self::ALL_MEMORY));
        Self {
            request: RequestView::new(Some(spec)),
            user,
            name: spec.name().view().into_owned(),
            queue: options.queue().unwrap_or(default_queue),
            cpus: options.cpus(),
            mem: options.mem().or(auto).or(per_host).view(),
            gpus: options
                .gpus()
                .or(options.gpus_per_node().map(Gpus::whole))
                .or(implied_gpus)
                .view(),
            time_limit: options.time().view(),
            priority: options.priority(),
            tasks: Layout::of(options).ok().flatten().map(Layout::most_tasks),
            exclusive: options.has(JobOption::Exclusive),
        }
    }
}

is_own_view!(SubmissionView<'_>);
