//! What `top` shows, as lines of text. Users' text passes through [`cell`] or [`printable`].

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use console::{Alignment, Style, pad_str, strip_ansi_codes, style, truncate_str};
use xce_cli::format::{self, joined, or_empty};
use xce_model::JobId;
use xce_model::host::{HostInfo, HostState};
use xce_model::job::{JobDetail, JobInfo, JobState, Terminal};
use xce_model::text::printable;
use xce_model::units::{Size, Span};

use super::{Key, Snapshot};

const PLOT_WIDTH: usize = 40;
const BAR_WIDTH: usize = 20;
const QUEUES_SHOWN: usize = 4;
/// How late a snapshot may be before the screen says so.
const LATENESS: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum View {
    Jobs,
    Hosts,
    Job(JobId),
}

pub struct Screen {
    pub view: View,
    snapshot: Snapshot,
    taken_at: Instant,
    interval: Duration,
    /// CPUs in use and pending elements, oldest first.
    past: VecDeque<[u64; 2]>,
    /// The row of the cursor.
    chosen: usize,
}

impl Screen {
    pub fn new(snapshot: Snapshot, interval: Duration) -> Self {
        let past = [sample(&snapshot)].into();
        Self { view: View::Jobs, snapshot, taken_at: Instant::now(), interval, past, chosen: 0 }
    }

    pub fn update(&mut self, snapshot: Snapshot) {
        // Once it has been moved, the cursor stays with its job.
        let chosen = self
            .snapshot
            .jobs
            .get(self.chosen)
            .filter(|_| self.chosen > 0 && self.view != View::Hosts);
        let moved_to =
            chosen.and_then(|chosen| snapshot.jobs.iter().position(|job| job.id == chosen.id));
        self.chosen = moved_to.unwrap_or(self.chosen);
        if self.past.len() == PLOT_WIDTH {
            self.past.pop_front();
        }
        self.past.push_back(sample(&snapshot));
        (self.snapshot, self.taken_at) = (snapshot, Instant::now());
    }

    /// Whether to go on.
    pub fn press(&mut self, key: Key) -> bool {
        match (key, self.view) {
            (Key::Quit, _) => return false,
            (Key::Move(rows), View::Jobs | View::Hosts) => {
                let count = if self.view == View::Jobs {
                    self.snapshot.jobs.len()
                } else {
                    self.snapshot.hosts.len()
                };
                self.chosen = self.chosen.saturating_add_signed(rows).min(count.saturating_sub(1));
            }
            (Key::Open, View::Jobs) => {
                self.view =
                    self.snapshot.jobs.get(self.chosen).map_or(View::Jobs, |job| View::Job(job.id));
            }
            (Key::Open | Key::Back, View::Job(_)) => self.view = View::Jobs,
            (Key::Switch | Key::Back, View::Hosts) => (self.view, self.chosen) = (View::Jobs, 0),
            (Key::Switch, _) => (self.view, self.chosen) = (View::Hosts, 0),
            _ => {}
        }
        true
    }

    /// All of it once, for a pipe.
    pub fn plain(&self) -> String {
        let parts = [self.summary(), self.hosts(), vec![String::new()], self.jobs()];
        parts
            .concat()
            .iter()
            .map(|line| strip_ansi_codes(line).trim_end().to_owned() + "\n")
            .collect()
    }

    /// The bytes that paint the whole terminal.
    pub fn frame(&self, size: Terminal, now: Instant) -> String {
        let (rows, columns) = (usize::from(size.rows).saturating_sub(1), usize::from(size.columns));
        let mut lines = self.summary();
        let (mut body, keys) = match self.view {
            View::Jobs => (self.jobs(), "↑↓ move   Enter details   Tab hosts   q quit"),
            View::Hosts => (self.hosts(), "↑↓ move   Tab jobs   q quit"),
            View::Job(id) => {
                let job = self.snapshot.opened.as_ref().filter(|job| job.info.id == id);
                (job.map(details).unwrap_or_default(), "Esc back   q quit")
            }
        };
        if !matches!(self.view, View::Job(_)) && body.len() > 1 {
            let chosen = (self.chosen + 1).min(body.len() - 1);
            let plain = strip_ansi_codes(&body[chosen]).into_owned();
            body[chosen] =
                style(pad_str(&plain, columns, Alignment::Left, None)).reverse().to_string();
            let room = rows.saturating_sub(lines.len() + 1).max(1);
            body.drain(1..=chosen.saturating_sub(room));
        }
        lines.extend(body);
        lines.resize(rows, String::new());
        let age = now.saturating_duration_since(self.taken_at);
        lines.push(match age > self.interval + LATENESS {
            true => {
                let text = format!(
                    "No controller answers; this is {} old. q quits",
                    Span(Duration::from_secs(age.as_secs()))
                );
                style(text).red().reverse().to_string()
            }
            false => style(keys).dim().to_string(),
        });
        let painted =
            lines.iter().map(|line| format!("\x1b[2K{}\x1b[0m", truncate_str(line, columns, "")));
        format!("\x1b[H{}", joined(painted, "\r\n"))
    }

    fn summary(&self) -> Vec<String> {
        let Snapshot { cluster, queues, hosts, .. } = &self.snapshot;
        let up = || {
            hosts.iter().filter(|host| !matches!(host.state, HostState::Unavail | HostState::Gone))
        };
        let sum = |amount: fn(&HostInfo) -> u64| up().map(amount).fold(0, u64::saturating_add);
        let (mem, mem_used) = (sum(|it| it.offer.mem.0), sum(|it| it.mem_used.0));
        let (gpus, gpus_used) = (
            sum(|it| it.offer.gpus.len() as u64),
            up().fold(0.0, |sum, it| sum + it.gpus_used.as_f64()),
        );
        let most_pending = self.past.iter().map(|it| it[1]).max().unwrap_or(0);
        let plot = |part: usize, most| style(plot(self.past.iter().map(|it| it[part]), most));
        let gauge = |label, used: f64, all: u64, text: String| {
            format!("{label:7}{} {text:14}", bar(used, all as f64))
        };
        let cpus = format!("{}/{}", cluster.cpus_used, cluster.cpus);
        let mut lines = vec![
            format!(
                "{}   leader {}   {} of {} ok",
                style(format!("XCE {}", printable(&cluster.version))).bold(),
                printable(&cluster.leader),
                cluster.hosts_ok,
                format::counted(cluster.hosts.into(), "host"),
            ),
            format!(
                "{} load  {}",
                gauge("CPUs", cluster.cpus_used as f64, cluster.cpus, cpus),
                plot(0, cluster.cpus).blue()
            ),
            format!(
                "{} queue {}",
                gauge("Memory", mem_used as f64, mem, format!("{}/{}", Size(mem_used), Size(mem))),
                plot(1, most_pending).yellow()
            ),
        ];
        lines.extend(
            (gpus > 0).then(|| gauge("GPUs", gpus_used, gpus, format!("{gpus_used}/{gpus}"))),
        );
        let mut busiest = Vec::from_iter(queues);
        busiest.sort_by_key(|queue| std::cmp::Reverse(queue.counts.total()));
        lines.extend(busiest.into_iter().take(QUEUES_SHOWN).map(|queue| {
            let flags = [(!queue.open).then_some("closed"), (!queue.active).then_some("inactive")];
            let flags = style(joined(flags.into_iter().flatten(), ", ")).yellow();
            let counts = if queue.counts.total() > 0 {
                format::counts(&queue.counts)
            } else {
                "empty".into()
            };
            format!("Queue  {} {counts}  {flags}", cell(&queue.conf.name, 12))
        }));
        lines.push(String::new());
        lines
    }

    fn jobs(&self) -> Vec<String> {
        let jobs = &self.snapshot.jobs;
        let width = jobs.iter().map(|job| job.id.to_string().len()).fold(2, usize::max);
        let line = |[id, name, user, state, cpus, time, detail]: [String; 7], colour: Style| {
            let (name, user, state) =
                (cell(&name, 20), cell(&user, 10), colour.apply_to(cell(&state, 9)));
            format!("{id:>width$} {name} {user} {state} {cpus:>4} {time:>8}  {}", printable(detail))
        };
        let headings = ["ID", "NAME", "USER", "STATE", "CPUS", "TIME", "DETAIL"].map(String::from);
        let rows = jobs.iter().map(|job| {
            let cells = [
                job.id.to_string(),
                printable(&job.name),
                job.user.clone(),
                job.state.to_string(),
                job.cpus.to_string(),
                or_empty(format::elapsed(job)),
                remark(job),
            ];
            line(cells, colour(job.state))
        });
        [style(line(headings, Style::new())).bold().to_string()].into_iter().chain(rows).collect()
    }

    fn hosts(&self) -> Vec<String> {
        let line = |[name, state, bar, cpus, mem, gpus, jobs, reason]: [String; 8]| {
            format!(
                "{} {state:8} {bar:BAR_WIDTH$} {cpus:>7} {mem:>13} {gpus:>5} {jobs:>4}  {}",
                cell(&name, 14),
                printable(reason)
            )
        };
        let headings =
            ["HOST", "STATE", "SLOTS", "CPUS", "MEM", "GPUS", "JOBS", "DETAIL"].map(String::from);
        let rows = self.snapshot.hosts.iter().map(|host| {
            let (offer, colour) = (&host.offer, Style::new());
            let colour = if host.state == HostState::Ok { colour.green() } else { colour.red() };
            line([
                host.name.clone(),
                colour.apply_to(cell(host.state.name(), 8)).to_string(),
                bar(host.cpus_used.into(), offer.cpus.into()),
                format!("{}/{}", host.cpus_used, offer.cpus),
                format!("{}/{}", host.mem_used, offer.mem),
                or_empty(
                    (!offer.gpus.is_empty())
                        .then(|| format!("{}/{}", host.gpus_used, offer.gpus.len())),
                ),
                host.jobs.to_string(),
                or_empty(host.reason.as_ref()),
            ])
        });
        [style(line(headings)).bold().to_string()].into_iter().chain(rows).collect()
    }
}

fn sample(snapshot: &Snapshot) -> [u64; 2] {
    [snapshot.cluster.cpus_used, snapshot.cluster.counts[JobState::Pending]]
}

fn remark(job: &JobInfo) -> String {
    let share =
        job.counts.map(|counts| format!("{}%: ", counts.ended() * 100 / counts.total().max(1)));
    let remarks = format::remarks(job);
    or_empty(share) + &if remarks.is_empty() { job.hosts.join(",") } else { remarks }
}

fn details(job: &JobDetail) -> Vec<String> {
    let info = &job.info;
    let asked = [
        Some(format::counted(info.cpus.into(), "CPU")),
        info.mem.map(|mem| mem.to_string()),
        (info.gpus.0 > 0).then(|| format!("{} GPUs", info.gpus)),
        info.time_limit.map(|limit| Span(limit).to_string()),
    ];
    let fields = [
        ("Owner", format!("{} in {}", info.user, info.queue)),
        (
            "Command",
            or_empty(job.spec.as_ref().map(|spec| joined(spec.command.iter().map(printable), " "))),
        ),
        ("Request", joined(asked.into_iter().flatten(), ", ")),
        ("Submitted", format::local_time(info.submitted_at)),
        ("Elements", or_empty(info.counts.as_ref().map(format::counts))),
        ("Reason", or_empty(info.reason.as_ref().map(|reason| &reason.text))),
    ];
    let attempts = job.attempts.iter().rev().map(|attempt| {
        let result = match attempt.outcome.as_ref().zip(attempt.reason.as_ref()) {
            Some((used, reason)) => {
                format!(
                    "{} after {}; CPU time {}, peak memory {}",
                    reason.text,
                    Span(used.run_time),
                    Span(used.cpu_time),
                    used.peak_mem
                )
            }
            None => format!("since {}", format::local_time(attempt.started_at)),
        };
        let element = or_empty(attempt.index.map(|index| format!(" of element {index}")));
        ("Attempt", format!("{}{element} on {}: {result}", attempt.number, attempt.host))
    });
    let title = format!(
        "{} {}",
        style(format!("Job {} {}", info.id, printable(&info.name))).bold(),
        colour(info.state).apply_to(info.state)
    );
    let lines = fields.into_iter().chain(attempts).filter(|(_, text)| !text.is_empty());
    [title]
        .into_iter()
        .chain(lines.map(|(label, text)| format!("{label:10} {}", printable(text))))
        .collect()
}

fn colour(state: JobState) -> Style {
    match state {
        JobState::Running => Style::new().blue(),
        JobState::Pending => Style::new().yellow(),
        JobState::Held | JobState::Suspended => Style::new().magenta(),
        JobState::Done => Style::new().green(),
        JobState::Failed => Style::new().red(),
        JobState::Cancelled => Style::new().dim(),
    }
}

/// Inert, and exactly that many columns wide.
fn cell(text: &str, width: usize) -> String {
    let text = printable(text);
    pad_str(&truncate_str(&text, width, "…"), width, Alignment::Left, None).into()
}

fn bar(used: f64, all: f64) -> String {
    let full = ((used / all * BAR_WIDTH as f64).ceil() as usize).min(BAR_WIDTH);
    format!("{}{}", style("█".repeat(full)).blue(), style("░".repeat(BAR_WIDTH - full)).dim())
}

fn plot(values: impl Iterator<Item = u64>, most: u64) -> String {
    const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    values.map(|value| LEVELS[(value * 7).div_ceil(most.max(1)).min(7) as usize]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_has_its_width_and_nothing_that_acts() {
        assert_eq!(cell("\x1b[2J", 12), "\\u{1b}[2J   ");
        assert_eq!(cell("日本語の名前", 6), "日本… ");
    }

    #[test]
    fn a_plot_tells_a_little_from_nothing() {
        assert_eq!(plot([0, 1, 50, 100].into_iter(), 100), "▁▂▅█");
    }
}
