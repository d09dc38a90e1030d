//! `squeue`.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use xce_cli::format::or_empty;
use xce_cli::{CommandResult, print, status};
use xce_model::job::JobOption;
use xce_model::job::slurm::{CLUSTER_NAME, Label};
use xce_model::text::split_list;
use xceclient::Client;

use crate::accounting::Record;
use crate::columns::{Field, Format, fields, lettered};
use crate::flags::{self, Flags};
use crate::listing::{JobRow, NULL, Selection, exit_code, or_null, recently, states};
use crate::values::{date_line, show_duration, show_moment};
use crate::{client, ids};

const OPTIONS: &str = "jobs|job/j= user|users/u= me name/n= partition/p= account|accounts/A= qos/q= nodelist|nodes/w= states|state/t=
    steps/s? array/r format/o= Format/O= long/l noheader/h sort/S= start clusters|cluster/M= all/a hide local noconvert only-job-state";
#[rustfmt::skip]
const VARIABLES: [(&str, &str); 9] = [
    ("account", "SQUEUE_ACCOUNT"), ("array", "SQUEUE_ARRAY"), ("name", "SQUEUE_NAMES"), ("partition", "SQUEUE_PARTITION"),
    ("qos", "SQUEUE_QOS"), ("sort", "SQUEUE_SORT"), ("states", "SQUEUE_STATES"), ("user", "SQUEUE_USERS"), ("clusters", "SLURM_CLUSTERS"),
];

const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const STEPS: &str = "%.15i %.8j %.9P %.8u %.9M %N";
/// Without `--sort`, a listing of more rows than this is printed as it comes, by rising id.
const MOST_SORTED: usize = 10_000;

#[rustfmt::skip]
pub const FIELDS: &[Field<JobRow>] = fields! { JobRow;
    "Account" 'a' "ACCOUNT" 20 |row| or_null(row.account());
    "ArrayJobID" 'F' "ARRAY_JOB_ID" 20 |row| row.job.id;
    "ArrayTaskID" 'K' "ARRAY_TASK_ID" 20 |row| row.indexes().unwrap_or("N/A".into());
    "BatchFlag" ' ' "BATCH_FLAG" 20 |row| u8::from(row.is_batch());
    "BatchHost" 'B' "EXEC_HOST" 20 |row| row.hosts().first().map_or("n/a", |host| host);
    "Cluster" ' ' "CLUSTER" 20 => CLUSTER_NAME;
    "Command" 'o' "COMMAND" 20 |row| row.command();
    "Comment" 'k' "COMMENT" 20 |row| or_null(row.options().comment());
    "Contiguous" 'O' "CONTIGUOUS" 20 => "0";
    "Cores" 'I' "CORES_PER_SOCKET" 20 => "*";
    "CoreSpec" 'X' "CORE_SPEC" 20 => "N/A";
    "cpus-per-task" ' ' "CPUS_PER_TASK" 20 |row| row.cpus_per_task();
    "Deadline" ' ' "DEADLINE" 20 => "N/A";
    "Dependency" 'E' "DEPENDENCY" 20 |row| row.dependencies();
    "EligibleTime" ' ' "ELIGIBLE_TIME" 20 |row| show_moment(Some(row.eligible()), "");
    "EndTime" 'e' "END_TIME" 20 |row| show_moment(row.expected_end(), "N/A");
    "ExcNodes" 'x' "EXC_NODES" 20 |row| row.named_hosts(true);
    "exit_code" ' ' "EXIT_CODE" 20 |row| wait_status(row);
    "Feature" 'f' "FEATURES" 20 |row| or_null(row.label(Label::Constraint));
    "GroupID" 'G' "GROUP" 20 |row| row.owner().gid;
    "GroupName" 'g' "GROUP" 20 |row| row.owner().group;
    "JobArrayID" 'i' "JOBID" 20 |row| row.id();
    "JobID" 'A' "JOBID" 20 |row| row.raw_id();
    "Licenses" 'W' "LICENSES" 20 |row| row.licences();
    "MCSLabel" ' ' "MCSLABEL" 20 |row| or_null(row.label(Label::Mcs));
    "MinCpus" 'c' "MIN_CPUS" 20 |row| row.cpus_per_task();
    "MinMemory" 'm' "MIN_MEMORY" 20 |row| row.least_memory().1;
    "MinTmpDisk" 'd' "MIN_TMP_DISK" 20 |row| row.listing.units.requested(row.options().disk().unwrap_or_default());
    "Name" 'j' "NAME" 20 |row| row.job.name;
    "Nice" 'y' "NICE" 20 |row| row.job.priority.saturating_neg();
    "NodeList" 'N' "NODELIST" 20 |row| row.host_list();
    "NumCPUs" 'C' "CPUS" 20 |row| row.allocated().cpus;
    "NumNodes" 'D' "NODES" 20 |row| row.allocated().nodes;
    "NumTasks" ' ' "TASKS" 20 |row| row.tasks();
    "OverSubscribe" 'h' "OVER_SUBSCRIBE" 20 |row| if row.options().has(JobOption::Exclusive) { "NO" } else { "OK" };
    "Partition" 'P' "PARTITION" 20 |row| row.job.queue;
    "PendingTime" ' ' "PENDING_TIME" 20 |row| row.start().unwrap_or_else(xce_model::Timestamp::now).since(row.job.submitted_at).as_secs();
    "Priority" 'p' "PRIORITY" 20 |row| row.job.priority;
    "PriorityLong" 'Q' "PRIORITY" 20 |row| row.job.priority;
    "QOS" 'q' "QOS" 20 |row| row.qos();
    "Reason" 'r' "REASON" 20 |row| states::reason(&row.job);
    "ReasonList" 'R' "NODELIST(REASON)" 20 |row| reason_or_hosts(row);
    "ReqNodes" 'n' "REQ_NODES" 20 |row| row.named_hosts(false);
    "Requeue" ' ' "REQUEUE" 20 |row| u8::from(row.options().is_requeueable());
    "Reservation" 'v' "RESERVATION" 20 |row| or_null(row.label(Label::Reservation));
    "RestartCnt" ' ' "RESTART_COUNT" 20 |row| row.restarts();
    "SchedNodes" 'Y' "SCHEDNODES" 20 => NULL;
    "SCT" 'z' "S:C:T" 20 => "*:*:*";
    "Sockets" 'H' "SOCKETS_PER_NODE" 20 => "*";
    "StartTime" 'S' "START_TIME" 20 |row| show_moment(row.expected_start(), "N/A");
    "State" 'T' "STATE" 20 |row| row.state.0;
    "StateCompact" 't' "ST" 20 |row| row.state.1;
    "StdErr" ' ' "STDERR" 20 |row| row.files()[2];
    "StdIn" ' ' "STDIN" 20 |row| row.files()[0];
    "StdOut" ' ' "STDOUT" 20 |row| row.files()[1];
    "SubmitTime" 'V' "SUBMIT_TIME" 20 |row| show_moment(Some(row.job.submitted_at), "");
    "Threads" 'J' "THREADS_PER_CORE" 20 => "*";
    "TimeLeft" 'L' "TIME_LEFT" 20 |row| row.limit(row.elapsed(), false);
    "TimeLimit" 'l' "TIME_LIMIT" 20 |row| row.limit(Duration::ZERO, false);
    "TimeUsed" 'M' "TIME" 20 |row| show_duration(row.elapsed(), false);
    "tres-alloc tres" ' ' "TRES_ALLOC" 20 |row| row.allocated().show(row.listing.units);
    "tres-per-node gres" 'b' "TRES_PER_NODE" 20 |row| row.gpus_per_node().unwrap_or("N/A".into());
    "UserName" 'u' "USER" 20 |row| row.job.user;
    "UserID" 'U' "UID" 20 |row| row.owner().uid;
    "WCKey" 'w' "WCKEY" 20 |row| or_null(row.label(Label::Wckey));
    "WorkDir" 'Z' "WORK_DIR" 20 |row| or_empty(row.options().cwd());
};

#[rustfmt::skip]
const STEP_FIELDS: &[Field<Record>] = fields! { Record;
    "NodeList Nodes" 'N' "NODELIST" 20 |it| it.host_list();
    "NumCPUs" ' ' "NUM_CPUS" 20 |it| it.allocated().cpus;
    "NumTasks" 'A' "TASKS" 20 |it| or_empty(it.step.as_ref().map(|step| step.tasks));
    "Partition" 'P' "PARTITION" 20 |it| it.row.job.queue;
    "StartTime" 'S' "START_TIME" 20 |it| show_moment(it.start(), "N/A");
    "StepID" 'i' "STEPID" 20 |it| it.id();
    "StepName" 'j' "NAME" 20 |it| it.name();
    "StepState" ' ' "STATE" 20 |it| it.state().0;
    "TimeUsed" 'M' "TIME" 20 |it| show_duration(it.elapsed(), false);
    "UserName" 'u' "USER" 20 |it| it.row.job.user;
    "UserID" 'U' "UID" 20 |it| it.row.owner().uid;
};

fn wait_status(row: &JobRow) -> u32 {
    let (code, signal) = exit_code(row.state, row.job.exit);
    u32::from(code) << 8 | u32::from(signal)
}

fn reason_or_hosts(row: &JobRow) -> String {
    match row.is_waiting() || states::FAILURES.contains(&row.state) {
        true => format!("({})", states::reason(&row.job)),
        false => row.host_list(),
    }
}

pub fn main(words: &[OsString]) -> CommandResult {
    let mut flags = flags::parse("squeue", OPTIONS, words)?;
    if !flags.has_any(&["format", "Format", "long", "start", "steps"]) {
        flags.default_from(&[("format", "SQUEUE_FORMAT"), ("Format", "SQUEUE_FORMAT2")]);
    }
    flags.default_from(&VARIABLES);
    let operands =
        Vec::from_iter(flags.operands.iter().map(|word| word.to_string_lossy().into_owned()));
    ensure!(
        operands.is_empty() || flags.has_any(&["jobs", "steps"]),
        "name jobs with --jobs, and commas between them"
    );
    let named = [flags.list("jobs"), flags.list("steps"), operands].concat();
    if !named.is_empty() {
        flags.set("jobs", named.join(","));
    }
    if !flags.has("states") {
        flags.set("states", if flags.has("start") { "PD" } else { "PD,R,S" });
    }
    let client = client()?;
    let selection = Selection { since: Some(recently()), ..Selection::of(&flags, &client)? };
    if flags.has("steps") {
        let format = Format::chosen(STEP_FIELDS, &flags, STEPS)?;
        format.print(&flags, &Record::running_steps(&client, selection, &flags.list("jobs"))?)?;
        return Ok(status::SUCCESS);
    }
    let default = [("start", START), ("long", LONG)].into_iter().find(|(name, _)| flags.has(name));
    let format = Format::chosen(FIELDS, &flags, default.map_or(USUAL, |(_, format)| format))?;
    if let [only] = &flags.list("jobs")[..]
        && ids::parse(only)?.len() == 1
    {
        check_is_known(&client, &selection)?;
    }
    if flags.has("long") && !flags.has("noheader") {
        print::line(date_line())?;
    }
    if flags.has("clusters") && !flags.has("noheader") {
        print::line(format_args!("CLUSTER: {CLUSTER_NAME}"))?;
    }
    print_jobs(&client, &selection, &flags, &format)?;
    Ok(status::SUCCESS)
}

/// Programs poll for one job until that fails, which it does once the job has been over for a while.
fn check_is_known(client: &Client, selection: &Selection) -> Result<()> {
    let job =
        selection.jobs.iter().flatten().next().map(|&job| client.ended_already(job)).transpose()?;
    match job.map(|ended| ended.and_then(|job| job.ended_at)) {
        Some(ended_at) if ended_at.is_none_or(|at| at >= recently()) => Ok(()),
        _ => bail!("Invalid job id specified"),
    }
}

fn print_jobs(
    client: &Client,
    selection: &Selection,
    flags: &Flags,
    format: &Format<JobRow>,
) -> Result<()> {
    let keys = flags.text("sort").unwrap_or("P,t,-p".into());
    sort(&mut [], &keys)?;
    format.print_headings(flags)?;
    let mut unsorted = Some(Vec::new());
    selection.for_each_page(client, |rows| {
        let Some(kept) = &mut unsorted else { return format.print_rows(&rows) };
        kept.extend(rows);
        if kept.len() > MOST_SORTED && !flags.has("sort") {
            format.print_rows(kept)?;
            unsorted = None;
        }
        Ok(())
    })?;
    let mut rows = unsorted.unwrap_or_default();
    sort(&mut rows, &keys)?;
    format.print_rows(&rows)
}

fn sort(rows: &mut [JobRow], keys: &str) -> Result<()> {
    for key in split_list(keys).iter().rev() {
        let field = lettered(FIELDS, key.chars().last().unwrap_or(' '))?;
        let rank = |row: &JobRow| match field.letter {
            'i' => (i128::from(row.job.id.0), String::new()),
            'M' => (row.elapsed().as_secs().into(), String::new()),
            'l' | 'L' => {
                let used = if field.letter == 'L' { row.elapsed() } else { Duration::ZERO };
                (
                    row.job
                        .time_limit
                        .unwrap_or(Duration::MAX)
                        .saturating_sub(used)
                        .as_secs()
                        .into(),
                    String::new(),
                )
            }
            'm' => (row.requested().mem.0.into(), String::new()),
            _ => {
                let text = field.of(row);
                (text.parse().unwrap_or(i128::MAX), text)
            }
        };
        match key.starts_with('-') {
            true => rows.sort_by_cached_key(|row| Reverse(rank(row))),
            false => rows.sort_by_cached_key(rank),
        }
    }
    Ok(())
}
