//! A run as one page of HTML that needs no other file, and no script.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use xce_cli::format::{counted, local_time, or_empty};
use xce_model::Timestamp;
use xce_model::job::JobInfo;
use xce_model::text::printable;
use xce_model::units::Span;

use crate::failure::StepFailure;
use crate::summary::{RunSummary, StepStatus};

const STYLE: &str = include_str!("report.css");

/// When a step was ready, started and ended, from the start of its run.
struct Times {
    ready: Option<Duration>,
    started: Option<Duration>,
    ended: Option<Duration>,
    /// The run's length, which is where whatever has not ended is drawn to.
    now: Duration,
}

impl Times {
    fn of(step: &JobInfo, summary: &RunSummary, now: Duration) -> Self {
        let since = |time: Timestamp| time.since(summary.flow.submitted_at());
        let (started, ended) = (step.started_at.map(since), step.ended_at.map(since));
        // A step that was cancelled before its turn was never ready.
        let ready =
            summary.flow.ready_at(step).map(since).filter(|&at| ended.is_none_or(|end| at <= end));
        Self { ready: ready.map(|at| at.min(started.unwrap_or(at))), started, ended, now }
    }

    fn waited(&self) -> Option<(Duration, Duration)> {
        Some((self.ready?, self.started.or(self.ended).unwrap_or(self.now)))
    }

    fn ran(&self) -> Option<(Duration, Duration)> {
        Some((self.started?, self.ended.unwrap_or(self.now)))
    }
}

fn length((from, to): (Duration, Duration)) -> Duration {
    to.saturating_sub(from)
}

pub fn render(summary: &RunSummary, failures: &[StepFailure]) -> String {
    let flow = &summary.flow;
    let (name, state) = (text(&flow.name), flow.counts().overall());
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{name}: {state}</title>\n<style>\n{STYLE}</style>\n<main>\n\
         <h1>{name} <span class=\"badge {state}\">{state}</span></h1>\n"
    );
    let Some(first) = flow.steps.first() else {
        return page + &format!("<p class=\"note\">{}.</p>\n</main>\n", text(summary.to_string()));
    };
    let (user, at) = (text(&first.user), local_time(first.submitted_at));
    let _ = writeln!(page, "<p class=\"note\">Run {}, submitted by {user} at {at}</p>", first.id);

    let now = summary.length();
    let critical = BTreeSet::from_iter(flow.critical_path());
    let mut rows: Vec<_> =
        flow.steps.iter().map(|step| (step, Times::of(step, summary, now))).collect();
    rows.sort_by_key(|(step, times)| (times.started.is_none(), times.started, step.id));
    let on_path = || rows.iter().filter(|(step, _)| critical.contains(&step.id));
    let ran: Duration = on_path().filter_map(|(_, times)| times.ran()).map(length).sum();
    let waited: Duration = on_path().filter_map(|(_, times)| times.waited()).map(length).sum();
    let work: Duration = rows.iter().filter_map(|(_, times)| times.ran()).map(length).sum();
    let hosts = BTreeSet::from_iter(flow.steps.iter().flat_map(|step| &step.hosts)).len();

    let counts =
        summary.counts().map(|(count, what)| format!("{count} {what}")).collect::<Vec<_>>();
    let total: usize = summary.counts().map(|(count, _)| count).sum();
    let at_once = work.div_duration_f64(now.max(Duration::from_micros(1)));
    page += "<dl>\n";
    for (label, figure, remark) in [
        (
            "Elapsed",
            short(now),
            flow.ended_at().map_or("so far".into(), |at| format!("until {}", local_time(at))),
        ),
        ("Steps", total.to_string(), counts.join(", ")),
        (
            "Work",
            short(work),
            format!("{at_once:.1} steps at a time, on {}", counted(hosts as u64, "host")),
        ),
        (
            "Critical path",
            counted(critical.len() as u64, "step"),
            format!("{} running, {} waiting", short(ran), short(waited)),
        ),
    ] {
        let _ = writeln!(page, "<div><dt>{label}</dt><dd><b>{figure}</b>{remark}</dd></div>");
    }
    page += "</dl>\n";
    for failure in failures.iter() {
        write_failure(&mut page, failure);
    }

    write_timeline_head(&mut page, summary, now);
    for (step, times) in &rows {
        write_row(&mut page, step, times, critical.contains(&step.id));
    }
    page + "</tbody>\n</table></div>\n</section>\n</main>\n"
}

fn write_failure(page: &mut String, failure: &StepFailure) {
    let StepFailure { id, step, reason, host, .. } = failure;
    let block = |lines: &[String]| lines.iter().map(text).collect::<Vec<_>>().join("\n");
    let place = or_empty((!host.is_empty()).then(|| format!(" on {}", text(host))));
    let _ = write!(page, "<section class=\"failure\"><h2>{} failed</h2>", text(step));
    let _ = write!(
        page,
        "<p>Job {id}{place}: {}</p><h3>Command</h3><pre>{}</pre>",
        text(reason),
        block(&failure.command)
    );
    if let Some(cause) = &failure.cause {
        let _ = write!(page, "<h3>Cause</h3><pre>{}</pre>", text(cause));
    }
    if !failure.result.is_empty() {
        let _ = write!(page, "<h3>Its result</h3><pre>{}</pre>", block(&failure.result));
    }
    if !failure.stderr_tail.is_empty() {
        let _ = write!(
            page,
            "<h3>The end of its stderr</h3><pre>{}</pre>",
            block(&failure.stderr_tail)
        );
    }
    *page += "</section>\n";
}

fn write_timeline_head(page: &mut String, summary: &RunSummary, now: Duration) {
    let step = tick_step(now);
    let grid = 100.0 * step.div_duration_f64(now.max(step));
    let _ = write!(
        page,
        "<section class=\"timeline\" style=\"--grid:{grid:.4}%\">\n<header><h2>Timeline</h2><ul>"
    );
    *page += "<li><i class=\"wait\"></i>ready, waiting for a slot";
    let drawn = || summary.flow.steps.iter().filter(|step| step.started_at.is_some());
    for status in StepStatus::ALL
        .into_iter()
        .filter(|&status| drawn().any(|step| StepStatus::of(step) == status))
    {
        let _ = write!(page, "<li><i class=\"bar {0}\"></i>{0}", status.name());
    }
    *page += "<li><i class=\"bar path\"></i>critical path</ul>\
              <label><input type=\"checkbox\" id=\"only\"> Critical path only</label></header>\n\
              <div class=\"scroll\"><table>\n<thead><tr><th class=\"name\">Step<th class=\"axis\"><div>";
    let ticks = (0..).map(|count| step * count).take_while(|&tick| percent(tick, now) < 94.0);
    for tick in ticks.take(20) {
        let _ =
            write!(page, "<span style=\"left:{:.3}%\">{}</span>", percent(tick, now), Span(tick));
    }
    *page += "</div><th class=\"n\">Ready<th class=\"n\">Started<th class=\"n\">Ended<th class=\"n\">Took\
              <th class=\"fate\">Result<th class=\"host\">Host</thead>\n<tbody>\n";
}

fn write_row(page: &mut String, step: &JobInfo, times: &Times, is_critical: bool) {
    let (name, status) = (text(&step.name), StepStatus::of(step).name());
    let class = if is_critical { " class=\"critical\"" } else { "" };
    let _ = write!(
        page,
        "<tr{class}><th title=\"{name} (job {})\">{name}<td class=\"track\"><div>",
        step.id
    );
    let bar = format!("bar {status}");
    for (class, verb, span) in [("wait", "waited", times.waited()), (&bar, "took", times.ran())] {
        let Some(span) = span else { continue };
        let (left, width) = (percent(span.0, times.now), percent(length(span), times.now));
        let title = format!("{verb} {}", short(length(span)));
        let _ = write!(
            page,
            "<i class=\"{class}\" style=\"left:{left:.3}%;width:{width:.3}%\" title=\"{title}\"></i>"
        );
    }
    *page += "</div>";
    let ended = times.ended.filter(|_| times.started.is_some());
    for time in [times.ready, times.started, ended, times.ran().map(length)] {
        let _ = write!(page, "<td class=\"n\">{}", or_empty(time.map(short)));
    }
    let reason = or_empty(step.reason.as_ref().map(|reason| text(&reason.text)));
    let _ = writeln!(
        page,
        "<td class=\"fate {status}\" title=\"{reason}\">{status}<td>{}",
        text(step.hosts.join(", "))
    );
}

fn percent(time: Duration, whole: Duration) -> f64 {
    100.0 * time.div_duration_f64(whole.max(Duration::from_micros(1)))
}

/// A round time that divides the axis into at most eight parts.
fn tick_step(whole: Duration) -> Duration {
    let millis = [1, 2, 5, 10, 20, 50, 100, 200, 500].map(Duration::from_millis);
    let seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200];
    let days = (0..20).map(|doublings| 86_400 << doublings);
    let mut steps =
        millis.into_iter().chain(seconds.into_iter().chain(days).map(Duration::from_secs));
    steps.find(|&step| step * 8 >= whole).unwrap_or(whole)
}

/// Formats a duration to about three digits.
fn short(time: Duration) -> String {
    match time.as_secs_f64() {
        0.0 => "0s".into(),
        seconds @ ..0.01 => format!("{:.1}ms", seconds * 1e3),
        seconds @ ..1.0 => format!("{:.0}ms", seconds * 1e3),
        seconds @ ..10.0 => format!("{seconds:.2}s"),
        seconds @ ..60.0 => format!("{seconds:.1}s"),
        _ => Span(time).to_string(),
    }
}

/// Escapes text for use between HTML tags or in an attribute.
fn text(bytes: impl AsRef<[u8]>) -> String {
    printable(bytes)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}
