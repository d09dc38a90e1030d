//! `sacct --json`, with those keys of Slurm's `dbv0.0.38` for which XCE has values.

use std::time::Duration;

use serde_json::{Value, json};
use xce_model::Timestamp;
use xce_model::job::slurm::{CLUSTER_NAME, Label};

use super::Record;
use super::fields::derived_exit_code;
use crate::SLURM_RELEASE;
use crate::listing::{Step, Tres, states};

/// The text that comes before the list of jobs.
pub fn opening() -> String {
    let numbers =
        Vec::from_iter(SLURM_RELEASE.split('.').filter_map(|part| part.parse::<u32>().ok()));
    let version = json!({ "major": numbers[0], "minor": numbers[1], "micro": numbers[2] });
    let meta = json!({ "plugin": { "type": "openapi/dbv0.0.38" }, "Slurm": { "version": version, "release": SLURM_RELEASE } });
    format!("{{\"meta\":{meta},\"errors\":[],\"jobs\":[")
}

pub const CLOSING: &str = "\n]}\n";

fn seconds(time: Option<Timestamp>) -> i64 {
    time.map_or(0, |time| time.to_jiff().as_second())
}

fn time(record: &Record) -> Value {
    let split =
        |time: Duration| json!({ "seconds": time.as_secs(), "microseconds": time.subsec_micros() });
    let used = record.used();
    json!({
        "elapsed": record.elapsed().as_secs(),
        "start": seconds(record.start()),
        "end": seconds(record.end()),
        "total": split(used.cpu_time),
        "system": split(used.system_time),
        "user": split(used.cpu_time.saturating_sub(used.system_time)),
    })
}

fn exit((code, signal): (u8, u8)) -> Value {
    match (code, signal) {
        (0, 0) => json!({ "status": "SUCCESS", "return_code": 0 }),
        (code, 0) => json!({ "status": "ERROR", "return_code": code }),
        _ => json!({ "status": "SIGNALED", "signal": { "signal_id": signal } }),
    }
}

fn tres(tres: Tres) -> Value {
    let amounts = [
        ("cpu", 1, tres.cpus.into()),
        ("mem", 2, tres.mem.0 >> 20),
        ("node", 4, tres.nodes.into()),
        ("gres", 1001, tres.gpus.into()),
    ];
    let entry = |(kind, id, count): (&str, u32, u64)| json!({ "type": kind, "name": (kind == "gres").then_some("gpu"), "id": id, "count": count });
    amounts.into_iter().filter(|(.., count)| *count > 0).map(entry).collect()
}

fn step(record: &Record, step: &Step) -> Value {
    let largest = step.largest_task.iter().map(|(size, task, node)| json!({ "type": "mem", "name": null, "id": 2, "count": size.0, "task": task, "node": node }));
    json!({
        "step": { "job_id": record.row.raw_id(), "id": step.number.map_or_else(|| json!(step.id()), Value::from), "name": step.name },
        "state": step.state.0,
        "exit_code": exit(record.exit_code()),
        "nodes": { "count": step.allocated.nodes, "range": step.hosts, "list": xce_model::hostlist::expand(&step.hosts).unwrap_or_default() },
        "tasks": { "count": step.tasks },
        "time": time(record),
        "tres": { "allocated": tres(step.allocated), "requested": { "max": Value::from_iter(largest) } },
    })
}

/// A job, from its allocation's record and then its steps'.
pub fn job(record: &Record, steps: &[Record]) -> Value {
    let (row, job) = (&*record.row, &record.row.job);
    let mut time = time(record);
    time["submission"] = seconds(Some(job.submitted_at)).into();
    time["eligible"] = seconds(Some(row.eligible())).into();
    time["limit"] = job.time_limit.map(|limit| limit.as_secs().div_ceil(60)).into();
    json!({
        "job_id": row.raw_id(),
        "name": record.name(),
        "user": job.user,
        "group": row.owner().group,
        "account": row.account(),
        "cluster": CLUSTER_NAME,
        "partition": job.queue,
        "qos": row.qos(),
        "priority": job.priority,
        "constraints": row.label(Label::Constraint).unwrap_or_default(),
        "comment": { "job": row.options().comment().map(ToString::to_string) },
        "array": {
            "job_id": job.index.map_or(0, |_| job.id.0),
            "task_id": job.index.filter(|_| row.elements.is_none()),
            "task": row.elements.as_ref().and(row.indexes()),
        },
        "state": { "current": row.state.0, "reason": states::reason(job) },
        "exit_code": exit(record.exit_code()),
        "derived_exit_code": exit(derived_exit_code(row)),
        "nodes": row.host_list(),
        "allocation_nodes": row.allocated().nodes,
        "required": { "CPUs": row.requested().cpus },
        "time": time,
        "tres": { "allocated": tres(record.start().map(|_| row.allocated()).unwrap_or_default()), "requested": tres(row.requested()) },
        "working_directory": row.options().cwd().map(ToString::to_string),
        "steps": Value::from_iter(steps.iter().filter_map(|it| Some(step(it, it.step.as_ref()?)))),
    })
}
