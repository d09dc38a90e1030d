//! The text that `top` shows, both on the screen and in a pipe.
//!
//! Whatever a user or a host chose passes through [`printable`].

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use xce_cli::format::{self, joined, or_empty, shortened};
use xce_cli::print;
use xce_cli::table::Table;
use xce_model::host::{HostInfo, HostState};
use xce_model::job::{JobDetail, JobInfo, JobState};
use xce_model::text::printable;
use xce_model::units::{self, Size};

use super::snapshot::Snapshot;

pub const JOB_HEADINGS: [&str; 7] = ["ID", "NAME", "USER", "STATE", "CPUS", "TIME", "DETAIL"];
pub const HOST_HEADINGS: [&str; 8] =
    ["HOST", "STATE", "SLOTS", "CPUS", "MEM", "GPUS", "JOBS", "DETAIL"];
const BAR_WIDTH: usize = 20;
const QUEUES_SHOWN: usize = 4;

pub fn print_once(snapshot: &Snapshot) -> anyhow::Result<()> {
    for line in summary(snapshot) {
        print::line(line.to_string().trim_end())?;
    }
    let mut hosts = Table::new(HOST_HEADINGS);
    for host in &snapshot.hosts {
        hosts.push(host_cells(host).map(|cell| cell.to_string()));
    }
    let mut jobs = Table::new(JOB_HEADINGS);
    for job in &snapshot.jobs {
        jobs.push(job_cells(job).map(|cell| cell.to_string()));
    }
    hosts.print()?;
    print::line("")?;
    jobs.print()
}

/// The lines above the list: the leader, a gauge for each resource, and the busiest queues.
pub fn summary(Snapshot { cluster, queues, hosts, .. }: &Snapshot) -> Vec<Line<'static>> {
    let up =
        || hosts.iter().filter(|host| !matches!(host.state, HostState::Unavail | HostState::Gone));
    let sum = |amount: fn(&HostInfo) -> u64| up().map(amount).fold(0, u64::saturating_add);
    let (mem, mem_used) = (sum(|host| host.offer.mem.0), sum(|host| host.mem_used.0));
    let gpus = sum(|host| host.offer.gpus_in_service().count() as u64);
    let gpus_used = up().fold(0.0, |sum, host| sum + host.gpus_used.as_f64());
    let health = format!(
        "   leader {}   {} of {} ok",
        printable(&cluster.leader),
        cluster.hosts_ok,
        format::counted(cluster.hosts.into(), "host"),
    );
    let cpus = format!("{}/{}", cluster.cpus_used, cluster.cpus);
    let mut lines = vec![
        format!("XCE {}", printable(&cluster.version)).bold() + Span::raw(health),
        gauge("CPUs", cluster.cpus_used as f64, cluster.cpus, cpus),
        gauge("Memory", mem_used as f64, mem, format!("{}/{}", Size(mem_used), Size(mem))),
    ];
    if gpus > 0 {
        lines.push(gauge("GPUs", gpus_used, gpus, format!("{gpus_used}/{gpus}")));
    }
    let mut busiest = Vec::from_iter(queues);
    busiest.sort_by_key(|queue| std::cmp::Reverse(queue.counts.total()));
    for queue in busiest.into_iter().take(QUEUES_SHOWN) {
        let flags = [(!queue.open).then_some("closed"), (!queue.active).then_some("inactive")];
        let counts =
            if queue.counts.total() > 0 { queue.counts.to_string() } else { "empty".into() };
        let text = format!("Queue  {:12} {counts}  ", name(&queue.conf.name, 12));
        lines.push(Span::raw(text) + joined(flags.into_iter().flatten(), ", ").yellow());
    }
    lines.push(Line::default());
    lines
}

pub fn job_cells(job: &JobInfo) -> [Line<'static>; 7] {
    [
        Line::raw(job.id.to_string()).right_aligned(),
        name(&job.name, 20).into(),
        name(&job.user, 10).into(),
        Line::styled(job.state.name(), colour(job.state)),
        Line::raw(job.cpus.to_string()).right_aligned(),
        Line::raw(or_empty(format::elapsed(job))).right_aligned(),
        printable(remark(job)).into(),
    ]
}

pub fn host_cells(host: &HostInfo) -> [Line<'static>; 8] {
    let (offer, state) = (&host.offer, Line::raw(host.state.name()));
    let busy = or_empty(host.gpu_utilisation().map(|percent| format!(", {percent}% busy")));
    let in_service = offer.gpus_in_service().count();
    let gpus = (!offer.gpus.is_empty()).then(|| format!("{}/{in_service}{busy}", host.gpus_used));
    [
        name(&host.name, 14).into(),
        if host.state == HostState::Ok { state.green() } else { state.red() },
        Line::from_iter(bar(host.cpus_used.into(), offer.cpus.into())),
        Line::raw(format!("{}/{}", host.cpus_used, offer.cpus)).right_aligned(),
        Line::raw(format!("{}/{}", host.mem_used, offer.mem)).right_aligned(),
        Line::raw(or_empty(gpus)).right_aligned(),
        Line::raw(host.jobs.to_string()).right_aligned(),
        printable(or_empty(host.reason.as_ref())).into(),
    ]
}

fn remark(job: &JobInfo) -> String {
    let share =
        job.counts.map(|counts| format!("{}%: ", counts.ended() * 100 / counts.total().max(1)));
    let remarks = format::remarks(job);
    or_empty(share) + &if remarks.is_empty() { job.hosts.join(",") } else { remarks }
}

pub fn details(job: &JobDetail) -> Vec<Line<'static>> {
    let info = &job.info;
    let asked = [
        Some(format::counted(info.cpus.into(), "CPU")),
        info.mem.map(|mem| mem.to_string()),
        (info.gpus.0 > 0).then(|| format!("{} GPUs", info.gpus)),
        info.time_limit.map(|limit| units::Span(limit).to_string()),
    ];
    let fields = [
        ("Owner", format!("{} in {}", info.user, info.queue)),
        (
            "Command",
            or_empty(job.spec.as_ref().map(|spec| joined(spec.command.iter().map(printable), " "))),
        ),
        ("Request", joined(asked.into_iter().flatten(), ", ")),
        ("Submitted", format::local_time(info.submitted_at)),
        ("Elements", or_empty(info.counts.map(|counts| counts.to_string()))),
        ("Reason", or_empty(info.reason.as_ref().map(|reason| &reason.text))),
    ];
    let attempts = job.attempts.iter().rev().map(|attempt| {
        let result = match attempt.outcome.as_ref().zip(attempt.reason.as_ref()) {
            Some((used, reason)) => {
                format!(
                    "{} after {}; CPU time {}, peak memory {}{}",
                    reason.text,
                    units::Span(used.run_time),
                    units::Span(used.cpu_time),
                    used.peak_mem,
                    or_empty(used.gpu_use.as_ref().map(|gpus| format!("; GPUs {gpus}")))
                )
            }
            None => format!("since {}", format::local_time(attempt.started_at)),
        };
        let element = or_empty(attempt.index.map(|index| format!(" of element {index}")));
        ("Attempt", format!("{}{element} on {}: {result}", attempt.number, attempt.host))
    });
    let title = format!("Job {} {} ", info.id, printable(&info.name)).bold();
    let mut lines = vec![title + Span::styled(info.state.name(), colour(info.state))];
    for (label, text) in fields.into_iter().chain(attempts).filter(|(_, text)| !text.is_empty()) {
        lines.push(format!("{label:10} {}", printable(text)).into());
    }
    lines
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

fn name(bytes: impl AsRef<[u8]>, width: usize) -> String {
    shortened(printable(bytes), width)
}

fn gauge(label: &str, used: f64, total: u64, text: String) -> Line<'static> {
    let [full, empty] = bar(used, total as f64);
    Span::raw(format!("{label:7}")) + full + empty + Span::raw(format!(" {text}"))
}

/// The used and the free part of a bar. It is text, because a table's cell cannot hold a widget.
fn bar(used: f64, total: f64) -> [Span<'static>; 2] {
    let full = ((used / total * BAR_WIDTH as f64).ceil() as usize).min(BAR_WIDTH);
    ["█".repeat(full).blue(), "░".repeat(BAR_WIDTH - full).dim()]
}
