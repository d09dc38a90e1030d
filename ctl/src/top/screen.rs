//! The state of `top`'s screen, and its layout.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Row, Sparkline, Table, TableState};
use xce_model::JobId;
use xce_model::job::JobState;
use xce_model::units::Span;

use super::content::{self, HOST_HEADINGS, JOB_HEADINGS};
use super::keys::Key;
use super::snapshot::Snapshot;

/// The plots start in this column, to the right of the gauges.
const PLOT_COLUMN: u16 = 43;
const PLOT_WIDTH: u16 = 40;
/// How late a snapshot may be before the screen says so.
const LATENESS: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq)]
enum View {
    Jobs,
    Hosts,
    Job(JobId),
}

pub struct Screen {
    view: View,
    snapshot: Snapshot,
    taken_at: Instant,
    interval: Duration,
    /// The CPUs in use and the pending elements in each recent snapshot, oldest first.
    history: VecDeque<(u64, u64)>,
    /// The cursor's row and the scroll position, in the list that is shown.
    list: TableState,
}

impl Screen {
    pub fn new(snapshot: Snapshot, interval: Duration) -> Self {
        let (history, list) = ([sample(&snapshot)].into(), TableState::new());
        Self { view: View::Jobs, snapshot, taken_at: Instant::now(), interval, history, list }
    }

    pub fn opened_job(&self) -> Option<JobId> {
        if let View::Job(id) = self.view { Some(id) } else { None }
    }

    pub fn update(&mut self, snapshot: Snapshot) {
        // Once the user has moved the cursor, it stays with its job.
        if self.cursor() > 0
            && self.view != View::Hosts
            && let Some(selected) = self.snapshot.jobs.get(self.cursor())
            && let Some(row) = snapshot.jobs.iter().position(|job| job.id == selected.id)
        {
            self.list.select(Some(row));
        }
        if self.history.len() == usize::from(PLOT_WIDTH) {
            self.history.pop_front();
        }
        self.history.push_back(sample(&snapshot));
        (self.snapshot, self.taken_at) = (snapshot, Instant::now());
    }

    pub fn press(&mut self, key: Key) {
        match (key, self.view) {
            (Key::Move(rows), View::Jobs | View::Hosts) => {
                self.list.select(Some(self.cursor().saturating_add_signed(rows)));
            }
            (Key::Open, View::Jobs) => {
                if let Some(job) = self.snapshot.jobs.get(self.cursor()) {
                    self.view = View::Job(job.id);
                }
            }
            (Key::Open | Key::Back, View::Job(_)) => self.view = View::Jobs,
            (Key::Switch | Key::Back, View::Hosts) => {
                (self.view, self.list) = (View::Jobs, TableState::new())
            }
            (Key::Switch, _) => (self.view, self.list) = (View::Hosts, TableState::new()),
            _ => {}
        }
    }

    pub fn draw(&mut self, frame: &mut Frame, now: Instant) {
        let summary = content::summary(&self.snapshot);
        let layout = Layout::vertical([Length(summary.len() as u16), Fill(1), Length(1)]);
        let [top, body, bottom] = layout.areas(frame.area());
        frame.render_widget(Text::from(summary), top);
        self.draw_plots(frame, top);
        self.list.select(Some(self.cursor()));
        let help = match self.view {
            View::Jobs => {
                let rows = self.snapshot.jobs.iter().map(content::job_cells).collect();
                frame.render_stateful_widget(table(JOB_HEADINGS, rows), body, &mut self.list);
                "↑↓ move   Enter details   Tab hosts   q quit"
            }
            View::Hosts => {
                let rows = self.snapshot.hosts.iter().map(content::host_cells).collect();
                frame.render_stateful_widget(table(HOST_HEADINGS, rows), body, &mut self.list);
                "↑↓ move   Tab jobs   q quit"
            }
            View::Job(id) => {
                if let Some(job) = self.snapshot.opened.as_ref().filter(|job| job.info.id == id) {
                    frame.render_widget(Text::from(content::details(job)), body);
                }
                "Esc back   q quit"
            }
        };
        let age = now.saturating_duration_since(self.taken_at);
        if age > self.interval + LATENESS {
            let age = Span(Duration::from_secs(age.as_secs()));
            let warning = format!("No controller answers; this is {age} old. q quits");
            frame.render_widget(warning.red().reversed(), bottom);
        } else {
            frame.render_widget(help.dim(), bottom);
        }
    }

    /// The cursor's row, within the list as it is now.
    fn cursor(&self) -> usize {
        let Snapshot { jobs, hosts, .. } = &self.snapshot;
        let rows = if self.view == View::Hosts { hosts.len() } else { jobs.len() };
        self.list.selected().unwrap_or(0).min(rows.saturating_sub(1))
    }

    fn draw_plots(&self, frame: &mut Frame, summary: Rect) {
        let (load, pending): (Vec<_>, Vec<_>) = self.history.iter().copied().unzip();
        let most_pending = pending.iter().copied().max().unwrap_or(0);
        let plots = [
            ("load", sparkline(&load, self.snapshot.cluster.cpus).blue()),
            ("queue", sparkline(&pending, most_pending).yellow()),
        ];
        for (row, (label, plot)) in summary.rows().skip(1).zip(plots) {
            let place = |column, width| Rect::new(column, row.y, width, 1).intersection(row);
            frame.render_widget(label, place(PLOT_COLUMN, 6));
            frame.render_widget(plot, place(PLOT_COLUMN + 6, PLOT_WIDTH));
        }
    }
}

fn sample(snapshot: &Snapshot) -> (u64, u64) {
    (snapshot.cluster.cpus_used, snapshot.cluster.counts[JobState::Pending])
}

/// Zero gets the lowest of the eight bars, and anything more gets at least the second.
fn sparkline(values: &[u64], most: u64) -> Sparkline<'static> {
    let levels = values.iter().map(|value| 1 + value.saturating_mul(7).div_ceil(most.max(1)));
    Sparkline::default().data(levels).max(8)
}

/// Each column is as wide as its widest cell, and the last takes what is left.
fn table<const COLUMNS: usize>(
    headings: [&'static str; COLUMNS],
    rows: Vec<[Line<'static>; COLUMNS]>,
) -> Table<'static> {
    let width = |column: usize| {
        let widest =
            rows.iter().map(|row| row[column].width()).fold(headings[column].len(), usize::max);
        if column + 1 < COLUMNS { Length(widest as u16) } else { Fill(1) }
    };
    let widths: [_; COLUMNS] = std::array::from_fn(width);
    let aligned_as_cells = headings.into_iter().enumerate().map(|(column, heading)| Line {
        alignment: rows.first().and_then(|row| row[column].alignment),
        ..Line::raw(heading)
    });
    let header = Row::new(aligned_as_cells).bold();
    Table::new(rows.into_iter().map(Row::new), widths)
        .header(header)
        .column_spacing(2)
        .row_highlight_style(Style::new().reversed())
}

#[cfg(test)]
mod tests {
    use ratatui::buffer::Buffer;
    use ratatui::widgets::Widget;

    use super::*;

    #[test]
    fn a_plot_tells_a_little_from_nothing() {
        let mut buffer = Buffer::empty(Rect::new(0, 0, 4, 1));
        sparkline(&[0, 1, 50, 100], 100).render(buffer.area, &mut buffer);
        assert_eq!(buffer, Buffer::with_lines(["▁▂▅█"]));
    }
}
