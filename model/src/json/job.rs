//! Jobs, their attempts, and why they wait.

use std::collections::BTreeMap;

use serde_json::json;

use super::{ToJson, Value, merged, object};
use crate::fault::Fault;
use crate::job::paths::Destination;
use crate::job::{
    AttemptInfo, Condition, Controlled, Counts, Exit, Explanation, Fact, JobDetail, JobInfo,
    JobOption, JobSpec, JobState, Layout, Reason, Submitted,
};
use crate::{BString, JobRef, indexes, record};

impl ToJson for JobState {
    fn to_json(&self) -> Value {
        self.name().into()
    }

    fn schema() -> Value {
        json!({ "title": "State", "type": "string", "enum": Self::ALL.map(Self::name) })
    }
}

record! {
    "JobId" for |job: JobRef|
    "id": job.job, "index": job.index
}

record! {
    "Reason" for |reason: Reason|
    "code": reason.code, "text": reason.text
}

impl ToJson for Counts {
    fn to_json(&self) -> Value {
        JobState::ALL.into_iter().map(|state| (state.name(), self[state])).collect()
    }

    fn schema() -> Value {
        let fields = JobState::ALL.map(|state| (state.name().into(), u64::schema()));
        super::schema::object("Counts", fields.into_iter().collect())
    }
}

record! {
    "Exit" for |exit: Exit|
    "exit_code": exit.code(), "signal": signal_number(Some(*exit))
}

/// The exit code of a job that ended by itself. One that XCE stopped has none, whatever its
/// process returned on the way out.
pub fn own_exit_code(exit: Option<Exit>, reason: Option<&Reason>) -> Option<u8> {
    let is_own = |reason: &Reason| matches!(&*reason.code, "exit" | "signal" | "cached");
    exit?.code().filter(|_| reason.is_none_or(is_own))
}

pub(super) fn signal_number(exit: Option<Exit>) -> Option<u8> {
    exit?.signal().map(|signal| signal.0)
}

record! {
    "Job" for |job: JobInfo|
    "id": job.id,
    "index": job.index,
    "name": job.name,
    "user": job.user,
    "queue": job.queue,
    "state": job.state,
    "exit_code": own_exit_code(job.exit, job.reason.as_ref()),
    "signal": signal_number(job.exit),
    "reason": job.reason,
    "attempt": job.attempt,
    "hosts": job.hosts,
    "submitted_at": job.submitted_at,
    "started_at": job.started_at,
    "ended_at": job.ended_at,
    "counts": job.counts,
    "cpus": job.cpus,
    "mem": job.mem,
    "gpus": job.gpus,
    "time_limit": job.time_limit,
    "priority": job.priority,
    "post_exec": job.post_exec,
    "flow": job.step,
}

record! {
    "JobDetail" for |job: JobDetail|
    let output = job.output.as_ref();
    ..job.info;
    ..Asked(job.spec.as_ref());
    "stdout": output.and_then(|[stdout, _]| path(stdout)),
    "stderr": output.and_then(|[stdout, stderr]| match stderr {
        Destination::WithStdout => path(stdout),
        _ => path(stderr),
    }),
    "checkpoint_dir": job.checkpoint_dir,
    "checkpoints": job.checkpoints.map_or(0, |taken| taken.count),
    "checkpointed_at": job.checkpoints.map(|taken| taken.last_at),
    "attempts": job.attempts,
}

fn path(destination: &Destination) -> Option<&BString> {
    match destination {
        Destination::File { path, .. } => Some(path),
        _ => None,
    }
}

/// All null for those who may not see it.
struct Asked<'a>(Option<&'a JobSpec>);

record! {
    "Request" for |asked: Asked<'_>|
    let spec = asked.0;
    let options = spec.map(|spec| &spec.options);
    let array = options.and_then(|options| options.array());
    "command": spec.map(|spec| spec.command.iter().collect::<Vec<_>>()),
    "script": spec.and_then(|spec| spec.script.as_ref()),
    "function": options.and_then(|options| options.function()).map(ToString::to_string),
    "image": options.and_then(|options| options.image()),
    "cwd": options.and_then(|options| options.cwd()),
    "array": array.map(|array| indexes::format(&array.indexes, usize::MAX)),
    "throttle": array.and_then(|array| array.throttle),
    "elastic": options.map(|it| Layout::of(it).ok().flatten().is_some_and(Layout::is_elastic)),
    "type": options.and_then(|options| options.task_type()),
    "resources": options.map(|options| BTreeMap::from_iter(options.resources().cloned())),
    "require": options.map(|it| Vec::from_iter(it.requirements().map(ToString::to_string))),
    "dependencies": options.map(|options| Vec::from_iter(options.dependencies())),
    "retries": options.map(|options| options.retries().unwrap_or(0)),
    "account": options.and_then(|options| options.account()),
    "comment": options.and_then(|options| options.comment()),
}

/// A job that has no id yet, as a submit hook sees it.
pub struct Submission<'a> {
    pub user: &'a str,
    pub default_queue: &'a str,
    pub spec: &'a JobSpec,
}

record! {
    "Submission" for |job: Submission<'_>|
    let options = &job.spec.options;
    ..Asked(Some(job.spec));
    "user": job.user,
    "name": job.spec.name(),
    "queue": options.queue().unwrap_or(job.default_queue),
    "cpus": options.cpus(),
    "mem": options.mem(),
    "gpus": options.gpus(),
    "time_limit": options.time(),
    "priority": options.priority(),
    "tasks": Layout::of(options).ok().flatten().map(Layout::most_tasks),
    "exclusive": options.has(JobOption::Exclusive),
}

record! {
    "Dependency" for |pair: (Condition, JobRef)|
    ..pair.1;
    "condition": pair.0.option_name(),
}

record! {
    "Refusal" for |pair: (JobRef, Fault)|
    ..pair.0;
    "message": pair.1.text,
}

record! {
    "Controlled" for |done: Controlled|
    "affected": done.affected,
    "refused": done.refused,
}

record! {
    "Attempt" for |attempt: AttemptInfo|
    let outcome = attempt.outcome.as_ref();
    let exit = outcome.and_then(|outcome| outcome.exit);
    "index": attempt.index,
    "attempt": attempt.number,
    "host": attempt.host,
    "cpus": attempt.cpus,
    "mem": attempt.mem,
    "gpus": attempt.gpus,
    "started_at": attempt.started_at,
    "ended_at": outcome.map(|outcome| outcome.ended_at),
    "exit_code": own_exit_code(exit, attempt.reason.as_ref()),
    "signal": signal_number(exit),
    "reason": attempt.reason,
    "run_time": outcome.map(|outcome| outcome.run_time),
    "cpu_time": outcome.map(|outcome| outcome.cpu_time),
    "peak_mem": outcome.map(|outcome| outcome.peak_mem),
    "post_exec": outcome.and_then(|outcome| outcome.post_exec),
    "members": attempt.members,
}

record! {
    "Member" for |member: crate::job::MemberInfo|
    "member": member.id,
    "host": member.host,
    "rank": member.rank,
    "generation": member.generation,
    "slots": member.slots,
    "gpus": member.gpus,
    "exit_code": own_exit_code(member.exit, member.reason.as_ref()),
    "signal": signal_number(member.exit),
    "reason": member.reason,
    "cpus": member.cpus,
    "started_at": member.started_at,
    "run_time": member.run_time,
}

record! {
    "Submitted" for |submitted: Submitted|
    "id": submitted.ids.first(), "ids": submitted.ids, "warnings": submitted.warnings
}

impl ToJson for Fact {
    fn to_json(&self) -> Value {
        match self {
            Self::Number(number) => number.to_json(),
            Self::Text(text) => text.to_json(),
            Self::Jobs(jobs) => jobs.to_json(),
            Self::Time(time) => time.to_json(),
        }
    }
}

struct Explained<'a>(Option<&'a Explanation>);

record! {
    "Explanation" for |why: Explained<'_>|
    let facts = why.0.into_iter().flat_map(|known| &known.facts);
    "reason": why.0.map(|known| &known.reason),
    "facts": Value::from_iter(facts.map(|(name, fact)| (name.as_str(), fact.to_json()))),
    "expected_start": why.0.and_then(|known| known.expected_start),
}

/// The answer to `Client::why`.
pub struct Why(pub JobRef, pub JobState, pub Explanation);

record! {
    "Why" for |why: Why|
    ..why.0;
    ..Explained(Some(&why.2));
    "state": why.1,
}

pub fn why(job: JobRef, state: JobState, why: &Explanation) -> Value {
    Why(job, state, why.clone()).to_json()
}

/// The answer to `Client::dry_run`.
pub fn dry_run(verdict: &Result<Vec<String>, Explanation>) -> Value {
    let hosts = verdict.clone().unwrap_or_default();
    let start = object! { "can_start": verdict.is_ok(), "hosts": hosts };
    merged(start, Explained(verdict.as_ref().err()).to_json())
}

record! {
    "Reading" for |reading: crate::metrics::LiveUsage|
    "run_time": reading.run_time,
    "cpu_time": reading.cpu_time,
    "mem": reading.mem,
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
