//! `xcectl wait`, and its progress bar.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use indicatif::ProgressBar;
use xce_cli::{CommandResult, GlobalOptions, examples, format, print, status};
use xce_model::JobRef;
use xce_model::job::{Counts, JobInfo, JobState};
use xce_model::limits::PAGE_ROWS;
use xce_model::units::Span;
use xce_protocol::message::Filter;
use xceclient::{Client, JobPage, Pending, Waker};

/// How many jobs are waited for at once, which leaves the connection room for other requests.
const WINDOW: usize = PAGE_ROWS as usize;
const REDRAW_PERIOD: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(after_help = examples!("wait 12", "wait --timeout 10m 12 13_4"))]
pub struct Wait {
    /// Jobs, or array elements as ID_INDEX
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobRef>,
    /// Gives up after this long; the jobs go on
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
}

impl Wait {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let waited = for_jobs(&global.client()?, &self.ids, self.timeout)?;
        if global.json {
            print::array(&waited.ended)?;
        }
        Ok(waited.status())
    }
}

pub struct Waited {
    ended: Vec<JobInfo>,
    timed_out: bool,
}

impl Waited {
    pub fn status(&self) -> u8 {
        match self.timed_out {
            true => status::TIMEOUT,
            false => status::of(self.ended.iter().all(|job| job.state == JobState::Done)),
        }
    }
}

/// Waits for the jobs, and then reports on stderr those that did not succeed.
pub fn for_jobs(client: &Client, jobs: &[JobRef], timeout: Option<Span>) -> Result<Waited> {
    let deadline = timeout.map(|timeout| Instant::now() + timeout.0);
    let (mut ended, unanswered) = collect_ends(client, jobs, deadline)?;
    let mut live = None;
    for job in unanswered {
        let Some(info) = client.ended_already(job)? else {
            live = Some(job);
            break;
        };
        ended.push(info);
    }
    ended.sort_by_key(JobInfo::reference);
    let unsuccessful = ended.iter().filter(|job| job.state != JobState::Done);
    for job in unsuccessful {
        print::note(format::ending(job));
    }
    if let (Some(job), Some(timeout)) = (live, timeout) {
        print::note(format_args!("timed out: job {job} has not ended after {timeout}"));
    }
    Ok(Waited { ended, timed_out: live.is_some() })
}

/// Returns the jobs that ended before the deadline, and the ids of the others.
fn collect_ends(
    client: &Client,
    jobs: &[JobRef],
    deadline: Option<Instant>,
) -> Result<(Vec<JobInfo>, Vec<JobRef>)> {
    let waker = Waker::new()?;
    let mut progress = std::io::stderr().is_terminal().then(Progress::new);
    let (mut unasked, mut open, mut ended) = (jobs.iter().copied(), Vec::new(), Vec::new());
    loop {
        let more = unasked.by_ref().take(WINDOW - open.len());
        open.extend(more.map(|job| (job, client.ended(job).waking(&waker))));
        let open_jobs = open.iter().map(|(job, _)| *job);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if open.is_empty() || left == Some(Duration::ZERO) {
            return Ok((ended, open_jobs.chain(unasked).collect()));
        }
        if let Some(progress) = &mut progress {
            progress.update(client, open_jobs, &ended, unasked.len());
        }
        waker.wait(left.into_iter().chain(progress.as_ref().map(|_| REDRAW_PERIOD)).min());
        waker.clear();
        let mut answers = Vec::new();
        open.retain_mut(|(_, end)| match end.try_take() {
            Some(answer) => {
                answers.push(answer);
                false
            }
            None => true,
        });
        ended.extend(answers.into_iter().collect::<Result<Vec<_>, _>>()?);
    }
}

/// The progress bar. It appears only once the wait has lasted a moment, and never holds the wait
/// up.
struct Progress {
    bar: ProgressBar,
    next_redraw: Instant,
    /// The request that lists the open jobs, and the counts of all other jobs when it was sent.
    listing: Option<(Pending<JobPage>, Counts)>,
}

impl Progress {
    fn new() -> Self {
        let bar = xce_cli::progress::styled(ProgressBar::no_length());
        Self { bar, next_redraw: Instant::now() + REDRAW_PERIOD, listing: None }
    }

    fn update(
        &mut self,
        client: &Client,
        open: impl Iterator<Item = JobRef>,
        ended: &[JobInfo],
        unasked: usize,
    ) {
        if Instant::now() < self.next_redraw {
            return;
        }
        self.next_redraw = Instant::now() + REDRAW_PERIOD;
        if let Some((listing, others)) = &mut self.listing {
            let Some(answer) = listing.try_take() else { return };
            let others = *others;
            if let Ok(page) = answer {
                self.draw(&page.rows, others);
            }
        }
        let mut others = tally(Counts::default(), ended);
        others[JobState::Pending] += unasked as u64;
        let filter = Filter { jobs: open.collect(), ..Filter::default() };
        self.listing = Some((client.job_page(filter, None, PAGE_ROWS), others));
    }

    fn draw(&self, open: &[JobInfo], others: Counts) {
        let counts = tally(others, open);
        let reason = open.iter().find_map(|job| job.reason.as_ref());
        let reason = reason.filter(|_| counts[JobState::Running] == 0);
        let reason = format::or_empty(reason.map(|reason| format!("; {}", reason.text)));
        self.bar.set_length(counts.total());
        self.bar.set_position(counts.ended());
        self.bar.set_message(xce_model::text::printable(counts.to_string() + &reason));
    }
}

/// Adds these jobs' elements to `counts`.
fn tally(mut counts: Counts, jobs: &[JobInfo]) -> Counts {
    for job in jobs {
        match job.counts {
            Some(elements) => counts += elements,
            None => counts[job.state] += 1,
        }
    }
    counts
}
