//! Jobs, their attempts, and why they wait.

use xce_protocol::JobRef;
use xce_protocol::indexes;
use xce_protocol::job::paths::Destination;
use xce_protocol::job::{
    AttemptInfo, Counts, Exit, Explanation, Fact, JobDetail, JobInfo, JobSpec, JobState, Reason,
};
use xce_protocol::message::Submitted;

use super::{ToJson, Value, merged, object};
use crate::own_exit_code;

impl ToJson for JobState {
    fn to_json(&self) -> Value {
        self.name().into()
    }
}

impl ToJson for JobRef {
    fn to_json(&self) -> Value {
        object! { "id": self.job, "index": self.index }
    }
}

impl ToJson for Reason {
    fn to_json(&self) -> Value {
        object! { "code": self.code, "text": self.text }
    }
}

impl ToJson for Counts {
    fn to_json(&self) -> Value {
        JobState::ALL.into_iter().map(|state| (state.name(), self[state])).collect()
    }
}

impl ToJson for Exit {
    fn to_json(&self) -> Value {
        object! { "exit_code": self.code(), "signal": signal_number(Some(*self)) }
    }
}

pub(super) fn signal_number(exit: Option<Exit>) -> Option<u8> {
    exit?.signal().map(|signal| signal.0)
}

impl ToJson for JobInfo {
    fn to_json(&self) -> Value {
        object! {
            "id": self.id,
            "index": self.index,
            "name": self.name,
            "user": self.user,
            "queue": self.queue,
            "state": self.state,
            "exit_code": own_exit_code(self.exit, self.reason.as_ref()),
            "signal": signal_number(self.exit),
            "reason": self.reason,
            "attempt": self.attempt,
            "hosts": self.hosts,
            "submitted_at": self.submitted_at,
            "started_at": self.started_at,
            "ended_at": self.ended_at,
            "counts": self.counts,
            "cpus": self.cpus,
            "mem": self.mem,
            "gpus": self.gpus,
            "time_limit": self.time_limit,
            "priority": self.priority,
            "post_exec": self.post_exec,
            "flow": self.step,
        }
    }
}

impl ToJson for JobDetail {
    fn to_json(&self) -> Value {
        let path = |destination: &Destination| match destination {
            Destination::File { path, .. } => path.to_json(),
            _ => Value::Null,
        };
        let output = self.output.as_ref();
        let detail = object! {
            "stdout": output.map(|[stdout, _]| path(stdout)),
            "stderr": output.map(|[stdout, stderr]| match stderr {
                Destination::WithStdout => path(stdout),
                _ => path(stderr),
            }),
            "checkpoint_dir": self.checkpoint_dir,
            "checkpoints": self.checkpoints.map_or(0, |taken| taken.count),
            "checkpointed_at": self.checkpoints.map(|taken| taken.last_at),
            "attempts": self.attempts,
        };
        merged(merged(self.info.to_json(), request(self.spec.as_ref())), detail)
    }
}

/// All null for those who may not see it.
fn request(spec: Option<&JobSpec>) -> Value {
    let options = spec.map(|spec| &spec.options);
    let array = options.and_then(|options| options.array());
    object! {
        "command": spec.map(|spec| spec.command.iter().collect::<Vec<_>>()),
        "script": spec.and_then(|spec| spec.script.as_ref()),
        "function": options.and_then(|options| options.function()).map(ToString::to_string),
        "image": options.and_then(|options| options.image()),
        "cwd": options.and_then(|options| options.cwd()),
        "array": array.map(|array| indexes::format(&array.indexes, usize::MAX)),
        "throttle": array.and_then(|array| array.throttle),
        "type": options.and_then(|options| options.task_type()),
        "resources": options.map(|options| Value::from_iter(options.resources().cloned())),
        "require": options.map(|options| {
            options.requirements().map(ToString::to_string).collect::<Vec<_>>()
        }),
        "dependencies": options.map(|options| {
            Value::from_iter(options.dependencies().map(|(condition, job)| {
                merged(job.to_json(), object! { "condition": condition.option_name() })
            }))
        }),
        "retries": options.map(|options| options.retries().unwrap_or(0)),
        "account": options.and_then(|options| options.account()),
        "comment": options.and_then(|options| options.comment()),
    }
}

impl ToJson for AttemptInfo {
    fn to_json(&self) -> Value {
        let outcome = self.outcome.as_ref();
        let exit = outcome.and_then(|outcome| outcome.exit);
        object! {
            "index": self.index,
            "attempt": self.number,
            "host": self.host,
            "cpus": self.cpus,
            "mem": self.mem,
            "gpus": self.gpus,
            "started_at": self.started_at,
            "ended_at": outcome.map(|outcome| outcome.ended_at),
            "exit_code": own_exit_code(exit, self.reason.as_ref()),
            "signal": signal_number(exit),
            "reason": self.reason,
            "run_time": outcome.map(|outcome| outcome.run_time),
            "cpu_time": outcome.map(|outcome| outcome.cpu_time),
            "peak_mem": outcome.map(|outcome| outcome.peak_mem),
            "post_exec": outcome.and_then(|outcome| outcome.post_exec),
            "members": self.members,
        }
    }
}

impl ToJson for xce_protocol::job::MemberInfo {
    fn to_json(&self) -> Value {
        object! {
            "member": self.id,
            "host": self.host,
            "rank": self.rank,
            "generation": self.generation,
            "slots": self.slots,
            "gpus": self.gpus,
            "exit_code": own_exit_code(self.exit, self.reason.as_ref()),
            "signal": signal_number(self.exit),
            "reason": self.reason,
        }
    }
}

impl ToJson for Submitted {
    fn to_json(&self) -> Value {
        object! { "id": self.ids.first(), "ids": self.ids, "warnings": self.warnings }
    }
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

fn explanation(explanation: Option<&Explanation>) -> Value {
    let facts = explanation.into_iter().flat_map(|known| &known.facts);
    object! {
        "reason": explanation.map(|known| &known.reason),
        "facts": Value::from_iter(facts.map(|(name, fact)| (name.as_str(), fact.to_json()))),
        "expected_start": explanation.and_then(|known| known.expected_start),
    }
}

/// The answer to [`crate::Client::why`].
pub fn why(job: JobRef, state: JobState, why: &Explanation) -> Value {
    merged(merged(job.to_json(), object! { "state": state }), explanation(Some(why)))
}

/// The answer to [`crate::Client::dry_run`].
pub fn dry_run(verdict: &Result<Vec<String>, Explanation>) -> Value {
    let hosts = verdict.clone().unwrap_or_default();
    let start = object! { "can_start": verdict.is_ok(), "hosts": hosts };
    merged(start, explanation(verdict.as_ref().err()))
}
