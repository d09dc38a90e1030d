//! `xcectl jobs`, and the filters that it shares with the control verbs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::Args;
use xce_cli::format::{self, or_empty, shortened};
use xce_cli::print::JsonArray;
use xce_cli::table::Table;
use xce_cli::{CommandResult, GlobalOptions, examples, status};
use xce_model::JobRef;
use xce_model::job::{JobInfo, JobState};
use xce_protocol::message::Filter;

#[derive(Args, Default, PartialEq)]
pub struct Filters {
    /// Only jobs in these states, such as pending,running
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    pub states: Vec<JobState>,
    /// Only jobs in this queue
    #[arg(long)]
    pub queue: Option<String>,
    /// Only this user's jobs
    #[arg(long)]
    pub user: Option<String>,
    /// Only jobs of this name
    #[arg(long)]
    pub name: Option<OsString>,
}

impl Filters {
    pub fn among(self, jobs: Vec<JobRef>) -> Filter {
        let Self { states, queue, user, name } = self;
        let name = name.map(|name| name.into_vec().into());
        Filter { jobs, states, queue, user, name, ..Filter::default() }
    }
}

#[derive(Args)]
#[command(after_help = examples!(
    "jobs",
    "jobs --all --state failed --limit 20",
    "jobs 12 --elements --json",
))]
pub struct Jobs {
    /// Only these jobs, however old
    #[arg(value_name = "ID")]
    ids: Vec<JobRef>,
    /// Adds all history
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    filters: Filters,
    /// A row for each element of an array
    #[arg(long)]
    elements: bool,
    /// Only the newest N rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

impl Jobs {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let (all, elements, newest_first) = (self.all, self.elements, self.limit.is_some());
        let filter = Filter { all, elements, newest_first, ..self.filters.among(self.ids) };
        let pages = global.client()?.jobs(filter);
        match self.limit {
            None => print_pages(pages, global),
            Some(limit) => {
                let mut rows = pages.limit(limit).collect::<Result<Vec<_>, _>>()?.concat();
                rows.sort_by_key(JobInfo::reference);
                print_pages([Ok(rows)], global)
            }
        }
    }
}

fn print_pages(
    pages: impl IntoIterator<Item = xceclient::Result<Vec<JobInfo>>>,
    global: &GlobalOptions,
) -> CommandResult {
    let mut array = JsonArray::default();
    let mut table =
        Table::new(["ID", "NAME", "USER", "QUEUE", "STATE", "CPUS", "TIME", "HOSTS", "DETAIL"]);
    for page in pages {
        if global.json {
            array.extend(&page?)?;
        } else {
            for job in page?.iter() {
                table.push(cells(job));
            }
            table.print()?;
        }
    }
    if global.json { array.finish() } else { table.print() }?;
    Ok(status::SUCCESS)
}

fn cells(job: &JobInfo) -> [String; 9] {
    [
        job.reference().to_string(),
        shortened(xce_model::text::printable(&job.name), 40),
        job.user.clone(),
        job.queue.clone(),
        job.state.to_string(),
        job.cpus.to_string(),
        or_empty(format::elapsed(job)),
        shortened(job.hosts.join(","), 40),
        format::remarks(job),
    ]
}
