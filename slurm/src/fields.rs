//! The fields of a job that `squeue`, `sacct` and `scontrol` can show.

use std::time::Duration;

use bstr::ByteSlice;
use xce_cli::format::{joined, or_empty};
use xce_model::hostlist;
use xce_model::job::paths::Destination;
use xce_model::job::{Exit, JobOption, JobState, Layout, Outcome, Requirement};
use xce_model::units::Size;
use xce_model::{JobRef, Timestamp};

use crate::columns::Field;
use crate::listing::JobRow;
use crate::values::{raw_id, show_duration, show_moment, show_size};

const NULL: &str = "(null)";

macro_rules! fields {
    ($($names:literal $letter:literal $heading:literal $width:literal |$row:ident| $value:expr;)*) => {
        vec![$(Field { names: $names, letter: $letter, heading: $heading, width: $width, value: |$row: &JobRow| $value.to_string() },)*]
    };
}

/// The fields of `squeue`, by their names in `--Format` and their letters in `--format`.
#[rustfmt::skip]
pub fn queue_fields<'a>() -> Vec<Field<JobRow<'a>>> {
    fields! {
        "JobArrayID" 'i' "JOBID" 20 |row| row.id();
        "JobID" 'A' "JOBID" 20 |row| raw(row);
        "ArrayJobID" 'F' "ARRAY_JOB_ID" 20 |row| row.job.id;
        "ArrayTaskID" 'K' "ARRAY_TASK_ID" 20 |row| row.indexes().unwrap_or("N/A".into());
        "Name" 'j' "NAME" 20 |row| row.job.name;
        "UserName" 'u' "USER" 20 |row| row.job.user;
        "Partition" 'P' "PARTITION" 20 |row| row.job.queue;
        "State" 'T' "STATE" 20 |row| row.state().0;
        "StateCompact" 't' "ST" 20 |row| row.state().1;
        "Reason" 'r' "REASON" 20 |row| reason(row);
        "ReasonList" 'R' "NODELIST(REASON)" 20 |row| reason_or_hosts(row);
        "NodeList" 'N' "NODELIST" 20 |row| hosts(row);
        "BatchHost" 'B' "EXEC_HOST" 20 |row| row.job.hosts.first().filter(|_| !row.is_waiting()).map_or("n/a", |host| host);
        "NumNodes" 'D' "NODES" 20 |row| nodes(row);
        "NumCPUs" 'C' "CPUS" 20 |row| cpus(row);
        "NumTasks" ' ' "TASKS" 20 |row| tasks(row);
        "MinCpus cpus-per-task" 'c' "MIN_CPUS" 20 |row| cpus(row) / tasks(row);
        "MinMemory" 'm' "MIN_MEMORY" 20 |row| show_size(Size(memory(row) / nodes(row)));
        "tres-per-node" 'b' "TRES_PER_NODE" 20 |row| gres(row);
        "TimeUsed" 'M' "TIME" 20 |row| show_duration(elapsed(row), false);
        "TimeLimit" 'l' "TIME_LIMIT" 20 |row| limit(row, Duration::ZERO, false);
        "TimeLeft" 'L' "TIME_LEFT" 20 |row| limit(row, elapsed(row), false);
        "SubmitTime" 'V' "SUBMIT_TIME" 20 |row| show_moment(Some(row.job.submitted_at), "");
        "StartTime" 'S' "START_TIME" 20 |row| show_moment(start(row).or_else(|| row.expected_start()), "N/A");
        "EndTime" 'e' "END_TIME" 20 |row| show_moment(expected_end(row), "N/A");
        "PriorityLong Priority" 'Q' "PRIORITY" 20 |row| row.job.priority;
        "Account" 'a' "ACCOUNT" 20 |row| account(row).unwrap_or(NULL.into());
        "Comment" 'k' "COMMENT" 20 |row| comment(row).unwrap_or(NULL.into());
        "QOS" 'q' "QOS" 20 |_row| NULL;
        "WorkDir" 'Z' "WORK_DIR" 20 |row| folder(row);
        "Command" 'o' "COMMAND" 20 |row| command(row);
        "Dependency" 'E' "DEPENDENCY" 20 |row| dependencies(row);
        "StdOut" ' ' "STDOUT" 20 |row| stream(row, 0);
        "StdErr" ' ' "STDERR" 20 |row| stream(row, 1);
        "ReqNodes" 'n' "REQ_NODES" 20 |row| named_hosts(row, false);
        "ExcNodes" 'x' "EXC_NODES" 20 |row| named_hosts(row, true);
        "Nice" 'y' "NICE" 20 |row| row.job.priority.saturating_neg();
        "MinTmpDisk" 'd' "MIN_TMP_DISK" 20 |row| row.spec().and_then(|spec| spec.options.disk()).map_or("0".into(), show_size);
        "OverSubscribe" 'h' "OVER_SUBSCRIBE" 20 |row| if row.spec().is_some_and(|spec| spec.options.has(JobOption::Exclusive)) { "NO" } else { "OK" };
        "Contiguous" 'O' "CONTIGUOUS" 20 |_row| 0;
        "Reservation" 'v' "RESERVATION" 20 |_row| NULL;
        "SchedNodes" 'Y' "SCHEDNODES" 20 |_row| NULL;
        "tres-alloc" ' ' "TRES_ALLOC" 20 |row| resources(row);
        "exit_code" ' ' "EXIT_CODE" 20 |row| row.job.exit.and_then(Exit::code).unwrap_or(0);
        "RestartCnt" ' ' "RESTART_COUNT" 20 |row| row.job.attempt.saturating_sub(1);
    }
}

/// The fields of `sacct`. A negative width aligns to the left.
#[rustfmt::skip]
pub fn account_fields<'a>() -> Vec<Field<JobRow<'a>>> {
    fields! {
        "JobID" ' ' "JobID" -12 |row| row.id();
        "JobIDRaw" ' ' "JobIDRaw" -12 |row| raw(row);
        "JobName" ' ' "JobName" 10 |row| row.job.name;
        "User" ' ' "User" 9 |row| row.job.user;
        "Partition" ' ' "Partition" 10 |row| row.job.queue;
        "Account" ' ' "Account" 10 |row| or_empty(account(row));
        "Comment" ' ' "Comment" 14 |row| or_empty(comment(row));
        "Cluster" ' ' "Cluster" 10 |_row| "xce";
        "QOS" ' ' "QOS" 10 |_row| "";
        "State" ' ' "State" 10 |row| row.state().0;
        "Reason" ' ' "Reason" 22 |row| reason(row);
        "ExitCode" ' ' "ExitCode" 8 |row| exit_code(row);
        "DerivedExitCode" ' ' "DerivedExitCode" 15 |row| exit_code(row);
        "NodeList" ' ' "NodeList" 15 |row| Some(hosts(row)).filter(|list| !list.is_empty()).unwrap_or("None assigned".into());
        "NNodes" ' ' "NNodes" 8 |row| nodes(row);
        "AllocNodes" ' ' "AllocNodes" 10 |row| nodes(row);
        "NCPUS" ' ' "NCPUS" 10 |row| cpus(row);
        "AllocCPUS" ' ' "AllocCPUS" 10 |row| cpus(row);
        "ReqCPUS" ' ' "ReqCPUS" 8 |row| cpus(row);
        "NTasks" ' ' "NTasks" 8 |row| tasks(row);
        "ReqMem" ' ' "ReqMem" 10 |row| show_size(Size(memory(row)));
        "AllocTRES" ' ' "AllocTRES" 10 |row| resources(row);
        "ReqTRES" ' ' "ReqTRES" 10 |row| resources(row);
        "Submit" ' ' "Submit" 19 |row| show_moment(Some(row.job.submitted_at), "");
        "Start" ' ' "Start" 19 |row| show_moment(start(row), "Unknown");
        "End" ' ' "End" 19 |row| show_moment(row.job.ended_at, "Unknown");
        "Elapsed" ' ' "Elapsed" 10 |row| show_duration(elapsed(row), true);
        "ElapsedRaw" ' ' "ElapsedRaw" 10 |row| elapsed(row).as_secs();
        "Timelimit" ' ' "Timelimit" 10 |row| limit(row, Duration::ZERO, true);
        "CPUTime" ' ' "CPUTime" 10 |row| show_duration(Duration::from_secs(elapsed(row).as_secs() * cpus(row)), true);
        "CPUTimeRAW" ' ' "CPUTimeRAW" 10 |row| elapsed(row).as_secs() * cpus(row);
        "TotalCPU" ' ' "TotalCPU" 10 |row| show_duration(outcome(row).map(|it| it.cpu_time).unwrap_or_default(), true);
        "MaxRSS" ' ' "MaxRSS" 10 |row| or_empty(outcome(row).map(|it| format!("{}K", it.peak_mem.0 >> 10)));
        "WorkDir" ' ' "WorkDir" 20 |row| folder(row);
    }
}

/// The lines of `scontrol show job`.
#[rustfmt::skip]
pub fn description(row: &JobRow) -> Vec<String> {
    let job = &row.job;
    let array = row.indexes().map(|indexes| format!(" ArrayJobId={} ArrayTaskId={indexes}", job.id));
    let null = |text: String| if text.is_empty() { NULL.into() } else { text };
    vec![
        format!("JobId={}{} JobName={}", raw(row), or_empty(array), job.name),
        format!("UserId={} Priority={} Account={}", job.user, job.priority, null(or_empty(account(row)))),
        format!("JobState={} Reason={} Dependency={}", row.state().0, reason(row), dependencies(row)),
        format!("Restarts={} ExitCode={}", job.attempt.saturating_sub(1), exit_code(row)),
        format!("RunTime={} TimeLimit={}", show_duration(elapsed(row), true), limit(row, Duration::ZERO, true)),
        format!("SubmitTime={}", show_moment(Some(job.submitted_at), "")),
        format!("StartTime={} EndTime={}", show_moment(start(row), "Unknown"), show_moment(expected_end(row), "Unknown")),
        format!("Partition={}", job.queue),
        format!("NodeList={}", null(hosts(row))),
        format!("NumNodes={} NumCPUs={} NumTasks={} CPUs/Task={}", nodes(row), cpus(row), tasks(row), cpus(row) / tasks(row)),
        format!("TRES={}", resources(row)),
        format!("Command={}", command(row)),
        format!("WorkDir={}", folder(row)),
        format!("Comment={}", null(or_empty(comment(row)))),
        format!("StdErr={}", stream(row, 1)),
        format!("StdOut={}", stream(row, 0)),
    ]
}

fn raw(row: &JobRow) -> String {
    raw_id(if row.elements.is_some() { JobRef::from(row.job.id) } else { row.job.reference() })
}

/// The nearest of Slurm's reasons. No other word is used, since some programs refuse unknown ones.
fn reason(row: &JobRow) -> &'static str {
    match (row.job.state, row.code()) {
        (JobState::Held, _) => "JobHeldUser",
        (JobState::Pending, "dependency") => "Dependency",
        (JobState::Pending, "begin" | "retry_delay") => "BeginTime",
        (JobState::Pending, "throttle") => "JobArrayTaskLimit",
        (JobState::Pending, "queue_inactive") => "PartitionInactive",
        (JobState::Pending, "behind" | "would_delay") => "Priority",
        (JobState::Pending, "reserved") => "Reservation",
        (JobState::Pending, _) => "Resources",
        (JobState::Failed, "time_limit") => "TimeLimit",
        (JobState::Failed, "host_lost") => "NodeDown",
        (JobState::Failed, "launch_failed") => "JobLaunchFailure",
        (JobState::Failed, _) => "NonZeroExitCode",
        (JobState::Cancelled, "dependency_failed") => "DependencyNeverSatisfied",
        _ => "None",
    }
}

fn reason_or_hosts(row: &JobRow) -> String {
    match row.is_waiting() || row.job.state == JobState::Failed {
        true => format!("({})", reason(row)),
        false => hosts(row),
    }
}

fn hosts(row: &JobRow) -> String {
    if row.is_waiting() { String::new() } else { hostlist::compress(&row.job.hosts) }
}

/// The hosts of `--nodelist`, or with `negated` those of `--exclude`.
fn named_hosts(row: &JobRow, negated: bool) -> String {
    let mut all = row.spec().into_iter().flat_map(|spec| spec.options.requirements());
    let named = all.find(|it| it.label == Requirement::HOST_LABEL && it.negated == negated);
    or_empty(named.map(|named| hostlist::compress(&named.values)))
}

fn layout(row: &JobRow) -> Option<Layout> {
    // A job with one CPU has one task, so its details need not be fetched.
    Layout::of(&Some(row).filter(|row| row.job.cpus > 1)?.spec()?.options).ok()?
}

fn tasks(row: &JobRow) -> u64 {
    layout(row).map_or(1, |layout| layout.least_tasks().into())
}

fn nodes(row: &JobRow) -> u64 {
    match row.is_waiting() {
        true => layout(row).and_then(Layout::least_hosts).map_or(1, u64::from),
        false => row.job.hosts.len().max(1) as u64,
    }
}

fn cpus(row: &JobRow) -> u64 {
    row.job.cpus.into()
}

fn memory(row: &JobRow) -> u64 {
    row.job.mem.map_or(0, |all| all.0)
}

fn gpus(row: &JobRow) -> u64 {
    row.job.gpus.as_f64().ceil() as u64
}

fn gres(row: &JobRow) -> String {
    if gpus(row) == 0 {
        "N/A".into()
    } else {
        format!("gres:gpu:{}", gpus(row).div_ceil(nodes(row)))
    }
}

fn resources(row: &JobRow) -> String {
    let gpus = (gpus(row) > 0).then(|| format!(",gres/gpu={}", gpus(row)));
    let memory = (memory(row) > 0).then(|| format!(",mem={}", show_size(Size(memory(row)))));
    format!("cpu={}{}{},node={}", cpus(row), or_empty(gpus), or_empty(memory), nodes(row))
}

fn start(row: &JobRow) -> Option<Timestamp> {
    row.job.started_at.filter(|_| !row.is_waiting())
}

fn elapsed(row: &JobRow) -> Duration {
    let end = row.job.ended_at.unwrap_or_else(Timestamp::now);
    start(row).map_or(Duration::ZERO, |start| end.since(start))
}

fn expected_end(row: &JobRow) -> Option<Timestamp> {
    row.job.ended_at.or_else(|| Some(start(row)? + row.job.time_limit?))
}

fn limit(row: &JobRow, used: Duration, is_padded: bool) -> String {
    let left = row.job.time_limit.map(|limit| limit.saturating_sub(used));
    left.map_or("UNLIMITED".into(), |left| show_duration(left, is_padded))
}

fn exit_code(row: &JobRow) -> String {
    let (code, signal) = (row.job.exit.and_then(Exit::code), row.job.exit.and_then(Exit::signal));
    format!("{}:{}", code.unwrap_or(0), signal.map_or(0, |signal| signal.0))
}

fn outcome<'a>(row: &'a JobRow) -> Option<&'a Outcome> {
    row.detail()?.attempts.last()?.outcome.as_ref()
}

fn account(row: &JobRow) -> Option<String> {
    Some(row.spec()?.options.account()?.to_string())
}

fn comment(row: &JobRow) -> Option<String> {
    Some(row.spec()?.options.comment()?.to_string())
}

fn folder(row: &JobRow) -> String {
    or_empty(row.spec().and_then(|spec| spec.options.cwd()))
}

fn command(row: &JobRow) -> String {
    row.spec().map_or(NULL.into(), |spec| joined(spec.command.iter(), " "))
}

fn dependencies(row: &JobRow) -> String {
    use xce_model::job::Condition::{Any, Each, Fail, Ok, Post};
    let all = row
        .spec()
        .filter(|_| row.is_waiting())
        .into_iter()
        .flat_map(|spec| spec.options.dependencies());
    let each = all.map(|(condition, job)| match condition {
        Ok | Post => format!("afterok:{job}"),
        Any => format!("afterany:{job}"),
        Fail => format!("afternotok:{job}"),
        Each => format!("aftercorr:{job}"),
    });
    Some(joined(each, ",")).filter(|list| !list.is_empty()).unwrap_or(NULL.into())
}

fn stream(row: &JobRow, number: usize) -> String {
    match row.detail().and_then(|detail| detail.output.as_ref()).map(|streams| &streams[number]) {
        Some(Destination::File { path, .. }) => path.to_str_lossy().into(),
        Some(Destination::WithStdout) => stream(row, 0),
        _ => NULL.into(),
    }
}
