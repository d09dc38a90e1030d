//! The JSON views of jobs.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::Serialize;

use super::attempt::AttemptView;
use super::request::RequestView;
use super::view::{Amount, Bytes, Seconds, Time, ToJson};
use crate::JobRef;
use crate::job::paths::Destination;
use crate::job::{Counts, Exit, FlowStepInfo, JobDetail, JobInfo, JobState, Reason};

/// The exit code of a job that ended by itself. One that XCE stopped has none, whatever its
/// process returned on the way out.
pub fn own_exit_code(exit: Option<Exit>, reason: Option<&Reason>) -> Option<u8> {
    let is_own = |reason: &Reason| matches!(&*reason.code, "exit" | "signal" | "cached");
    exit?.code().filter(|_| reason.is_none_or(is_own))
}

pub(super) fn signal_number(exit: Option<Exit>) -> Option<u8> {
    exit?.signal().map(|signal| signal.0)
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "State", extend("enum" = JobState::ALL.map(JobState::name)))]
pub struct StateName(&'static str);

impl ToJson for JobState {
    type View<'a> = StateName;

    fn view(&self) -> StateName {
        StateName(self.name())
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "JobId")]
pub struct JobIdView {
    id: u64,
    index: Option<u32>,
}

impl ToJson for JobRef {
    type View<'a> = JobIdView;

    fn view(&self) -> Self::View<'_> {
        JobIdView { id: self.job.0, index: self.index }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Reason")]
pub struct ReasonView<'a> {
    code: &'a str,
    text: &'a str,
}

impl ToJson for Reason {
    type View<'a> = ReasonView<'a>;

    fn view(&self) -> Self::View<'_> {
        ReasonView { code: &self.code, text: &self.text }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Counts")]
pub struct CountsView {
    pending: u64,
    held: u64,
    running: u64,
    suspended: u64,
    done: u64,
    failed: u64,
    cancelled: u64,
}

impl ToJson for Counts {
    type View<'a> = CountsView;

    fn view(&self) -> Self::View<'_> {
        CountsView {
            pending: self[JobState::Pending],
            held: self[JobState::Held],
            running: self[JobState::Running],
            suspended: self[JobState::Suspended],
            done: self[JobState::Done],
            failed: self[JobState::Failed],
            cancelled: self[JobState::Cancelled],
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Exit")]
pub struct ExitView {
    exit_code: Option<u8>,
    signal: Option<u8>,
}

impl ToJson for Exit {
    type View<'a> = ExitView;

    fn view(&self) -> Self::View<'_> {
        ExitView { exit_code: self.code(), signal: signal_number(Some(*self)) }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Step")]
pub struct StepView<'a> {
    id: u64,
    name: Cow<'a, str>,
    steps: u32,
    after: Vec<u64>,
}

impl ToJson for FlowStepInfo {
    type View<'a> = StepView<'a>;

    fn view(&self) -> Self::View<'_> {
        StepView {
            id: self.run().0,
            name: self.flow_name.view(),
            steps: self.stages.iter().map(|stage| stage.steps).sum::<u32>().max(self.flow.steps),
            after: self.after.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Job")]
pub struct JobView<'a> {
    id: u64,
    index: Option<u32>,
    name: Cow<'a, str>,
    user: &'a str,
    queue: &'a str,
    state: StateName,
    exit_code: Option<u8>,
    signal: Option<u8>,
    reason: Option<ReasonView<'a>>,
    attempt: u32,
    hosts: &'a [String],
    submitted_at: Time,
    started_at: Option<Time>,
    ended_at: Option<Time>,
    counts: Option<CountsView>,
    cpus: u32,
    mem: Option<Bytes>,
    gpus: Amount,
    time_limit: Option<Seconds>,
    priority: i32,
    post_exec: Option<ExitView>,
    flow: Option<StepView<'a>>,
}

impl ToJson for JobInfo {
    type View<'a> = JobView<'a>;

    fn view(&self) -> Self::View<'_> {
        JobView {
            id: self.id.0,
            index: self.index,
            name: self.name.view(),
            user: &self.user,
            queue: &self.queue,
            state: self.state.view(),
            exit_code: own_exit_code(self.exit, self.reason.as_ref()),
            signal: signal_number(self.exit),
            reason: self.reason.view(),
            attempt: self.attempt,
            hosts: &self.hosts,
            submitted_at: self.submitted_at.view(),
            started_at: self.started_at.view(),
            ended_at: self.ended_at.view(),
            counts: self.counts.view(),
            cpus: self.cpus,
            mem: self.mem.view(),
            gpus: self.gpus.view(),
            time_limit: self.time_limit.view(),
            priority: self.priority,
            post_exec: self.post_exec.view(),
            flow: self.step.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "JobDetail")]
pub struct JobDetailView<'a> {
    #[serde(flatten)]
    job: JobView<'a>,
    #[serde(flatten)]
    request: RequestView<'a>,
    stdout: Option<Cow<'a, str>>,
    stderr: Option<Cow<'a, str>>,
    checkpoint_dir: Option<Cow<'a, str>>,
    checkpoints: u32,
    checkpointed_at: Option<Time>,
    attempts: Vec<AttemptView<'a>>,
    suggested_mem: Option<Bytes>,
    goodput: Option<GoodputView>,
}

impl ToJson for JobDetail {
    type View<'a> = JobDetailView<'a>;

    fn view(&self) -> Self::View<'_> {
        let output = self.output.as_ref();
        JobDetailView {
            job: self.info.view(),
            request: RequestView::new(self.spec.as_ref()),
            stdout: output.and_then(|[stdout, _]| path(stdout)),
            stderr: output.and_then(|[stdout, stderr]| match stderr {
                Destination::WithStdout => path(stdout),
                _ => path(stderr),
            }),
            checkpoint_dir: self.checkpoint_dir.view(),
            checkpoints: self.checkpoints.map_or(0, |taken| taken.count),
            checkpointed_at: self.checkpoints.map(|taken| taken.last_at.view()),
            attempts: self.attempts.view(),
            suggested_mem: self.suggested_mem.view(),
            goodput: self.goodput.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Goodput")]
pub struct GoodputView {
    /// The useful share of the job's time, from 0 to 1
    share: Option<f64>,
    useful: Seconds,
    waiting: Seconds,
    restarting: Seconds,
    lost_work: Seconds,
}

impl ToJson for crate::job::Goodput {
    type View<'a> = GoodputView;

    fn view(&self) -> GoodputView {
        let [useful, waiting, restarting, lost_work] = self.parts().map(|part| part.view());
        GoodputView { share: self.share(), useful, waiting, restarting, lost_work }
    }
}

fn path(destination: &Destination) -> Option<Cow<'_, str>> {
    match destination {
        Destination::File { path, .. } => Some(path.view()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_was_stopped_has_no_exit_code() {
        let code = |reason| own_exit_code(Some(Exit::Code(0)), Some(&Reason::new(reason, "")));
        assert_eq!((code("exit"), code("time_limit")), (Some(0), None));
    }
}
