//! `xcectl jobs`, and the filters that it shares with the control verbs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::Args;
use xce_cli::format::{self, local_time, or_empty, shortened};
use xce_cli::print::JsonArray;
use xce_cli::{Columns, CommandResult, GlobalOptions, examples, print, status};
use xce_model::job::{JobInfo, JobState};
use xce_model::limits::PAGE_ROWS;
use xce_model::text::{printable, suggestion};
use xce_model::units::Span;
use xce_model::{JobRef, hostlist};
use xce_protocol::message::Filter;
use xceclient::{Client, PastTime};

#[derive(Args, Default, PartialEq)]
pub struct Filters {
    /// Only jobs in these states, such as pending,running
    #[arg(short, long = "state", value_name = "STATE", value_delimiter = ',')]
    pub states: Vec<JobState>,
    /// Only jobs in this queue
    #[arg(short, long)]
    pub queue: Option<String>,
    /// Only this user's jobs
    #[arg(short, long)]
    pub user: Option<String>,
    /// Only jobs of this name
    #[arg(short = 'J', long)]
    pub name: Option<OsString>,
}

impl Filters {
    pub fn among(self, jobs: Vec<JobRef>) -> Filter {
        let Self { states, queue, user, name } = self;
        let name = name.map(|name| name.into_vec().into());
        Filter { jobs, states, queue, user, name, ..Filter::default() }
    }
}

/// For a filter that has matched nothing, the words on a queue, user or name that looks misspelt.
/// History may hold names that are no longer in use, so none of these is an error by itself.
pub fn misspelling(client: &Client, filter: &Filter) -> xceclient::Result<Option<String>> {
    if let Some(name) = &filter.queue {
        let queues = client.queues().wait()?;
        let known = || queues.iter().map(|queue| queue.conf.name.as_str());
        if known().all(|it| it != name) {
            return Ok(Some(format!("there is no queue {name:?}{}", suggestion(name, known()))));
        }
    }
    if filter.user.is_none() && filter.name.is_none() {
        return Ok(None);
    }
    let newest = Filter { all: filter.all, newest_first: true, ..Filter::default() };
    let jobs = client.job_page(newest, None, PAGE_ROWS).wait()?.rows;
    let near = |what: &str, wanted: String, known: Vec<String>| {
        let near = suggestion(&wanted, known.iter().map(String::as_str));
        (!near.is_empty() && !known.contains(&wanted))
            .then(|| format!("no recent job has the {what} {wanted:?}{near}"))
    };
    let (users, names) = jobs.into_iter().map(|job| (job.user, printable(job.name))).unzip();
    let name = filter.name.as_ref().and_then(|name| near("name", printable(name), names));
    Ok(name.or_else(|| near("user", filter.user.clone()?, users)))
}

#[derive(Args)]
#[command(after_help = examples!(
    "jobs",
    "jobs --all --state failed --limit 20",
    "jobs --since 2d -u ann -o +mem,ended",
    "jobs 12 --elements --json",
))]
pub struct Jobs {
    /// Only these jobs, however old
    #[arg(value_name = "ID")]
    ids: Vec<JobRef>,
    /// Adds all history
    #[arg(short, long)]
    all: bool,
    /// Adds the jobs that have ended since a date, a time, or this long ago
    #[arg(long, value_name = "WHEN")]
    since: Option<PastTime>,
    #[command(flatten)]
    filters: Filters,
    /// A row for each element of an array
    #[arg(long)]
    elements: bool,
    /// Only the newest N rows
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    columns: Columns,
}

impl Jobs {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let Self { ids, all, since, filters, elements, limit, columns } = self;
        let (chosen, mut table) = columns.choose(global, &COLUMNS.map(|it| it.0), USUAL_COLUMNS)?;
        let (since, newest_first) = (since.map(|time| time.0), limit.is_some());
        let all = all || since.is_some();
        let filter = Filter { all, since, elements, newest_first, ..filters.among(ids) };
        let client = global.client()?;
        let (mut array, mut is_empty) = (JsonArray::default(), true);
        let mut print_page = |page: &[JobInfo]| {
            is_empty &= page.is_empty();
            if global.json {
                return array.extend(page);
            }
            for job in page {
                table.push(chosen.iter().map(|&column| COLUMNS[column].1(job)));
            }
            table.print()
        };
        let mut pages = client.jobs(filter.clone());
        match limit {
            None => pages.try_for_each(|page| print_page(&page?))?,
            Some(limit) => {
                let mut rows = pages.limit(limit).collect::<Result<Vec<_>, _>>()?.concat();
                rows.sort_by_key(JobInfo::reference);
                print_page(&rows)?;
            }
        }
        if global.json { array.finish() } else { table.print() }?;
        if is_empty && let Some(hint) = misspelling(&client, &filter)? {
            print::note(hint);
        }
        Ok(status::SUCCESS)
    }
}

type Column = (&'static str, fn(&JobInfo) -> String);

const CELL_WIDTH: usize = 40;
/// How many of the first columns are printed by default.
const USUAL_COLUMNS: usize = 9;
const COLUMNS: [Column; 22] = [
    ("ID", |job| job.reference().to_string()),
    ("NAME", |job| shortened(printable(&job.name), CELL_WIDTH)),
    ("USER", |job| job.user.clone()),
    ("QUEUE", |job| job.queue.clone()),
    ("STATE", |job| job.state.to_string()),
    ("CPUS", |job| job.cpus.to_string()),
    ("TIME", |job| or_empty(format::elapsed(job))),
    ("HOSTS", hosts),
    ("DETAIL", format::remarks),
    ("MEM", |job| or_empty(job.mem)),
    ("GPUS", |job| job.gpus.to_string()),
    ("TIME_LIMIT", |job| or_empty(job.time_limit.map(Span))),
    ("PRIORITY", |job| job.priority.to_string()),
    ("SUBMITTED", |job| local_time(job.submitted_at)),
    ("STARTED", |job| or_empty(job.started_at.map(local_time))),
    ("ENDED", |job| or_empty(job.ended_at.map(local_time))),
    ("WAIT", |job| or_empty(job.started_at.map(|start| Span(start.since(job.submitted_at))))),
    ("ATTEMPT", |job| job.attempt.to_string()),
    ("EXIT_CODE", |job| or_empty(xce_model::json::own_exit_code(job.exit, job.reason.as_ref()))),
    ("REASON", |job| or_empty(job.reason.as_ref().map(|reason| &reason.code))),
    ("WORKFLOW", |job| or_empty(job.step.as_ref().map(|step| printable(&step.flow_name)))),
    ("FULL_NAME", |job| printable(&job.name)),
];

/// The job's hosts, with ranges if the plain list would be cut short.
fn hosts(job: &JobInfo) -> String {
    let plain = job.hosts.join(",");
    if plain.len() <= CELL_WIDTH {
        plain
    } else {
        shortened(hostlist::compress(&job.hosts), CELL_WIDTH)
    }
}
