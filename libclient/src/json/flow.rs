//! Runs of workflows, and functions' results.

use std::collections::BTreeSet;

use xce_model::Timestamp;
use xce_model::job::{CallResult, FlowStepInfo, JobInfo};

use crate::{Flow, record};

record! {
    "Step" for |step: FlowStepInfo|
    "id": step.flow.first,
    "name": step.flow_name,
    "steps": step.flow.steps,
    "after": step.after,
}

/// A step as a part of its run.
struct InFlow<'a> {
    job: &'a JobInfo,
    ready_at: Option<Timestamp>,
    is_critical: bool,
}

record! {
    "FlowStep" for |step: InFlow<'_>|
    ..step.job;
    "ready_at": step.ready_at,
    "critical": step.is_critical,
}

record! {
    "Flow" for |flow: Flow|
    let critical = BTreeSet::from_iter(flow.critical_path());
    "id": flow.id.first,
    "name": flow.name,
    "state": flow.counts().overall(),
    "counts": flow.counts(),
    "submitted_at": flow.submitted_at(),
    "ended_at": flow.ended_at(),
    "steps": Vec::from_iter(flow.steps.iter().map(|job| {
        InFlow { job, ready_at: flow.ready_at(job), is_critical: critical.contains(&job.id) }
    })),
}

record! {
    "CallResult" for |result: CallResult|
    let hex = result.bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    "index": result.index,
    "exit_code": result.code,
    "text": str::from_utf8(&result.bytes).ok(),
    "hex": hex,
}
