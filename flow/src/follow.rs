//! Watching a run until it is over. The run goes on whether or not anyone watches.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use xce_cache::Store;
use xce_cli::{format, print, progress};
use xce_model::event::EventKind;
use xce_model::job::{JobInfo, JobState, Reason};
use xce_model::limits::JOBS_PER_LIST;
use xce_model::text::printable;
use xce_model::units::Span;
use xce_model::{JobId, JobRef, Timestamp};
use xce_protocol::message::JobVerb;
use xceclient::{Client, Flow, Pending};

use crate::failure::StepFailure;
use crate::other_runs;

/// The time between two fetches of events. Asking for each event as it happens would slow a run of
/// short steps.
const PERIOD: Duration = Duration::from_millis(200);
/// After this long with nothing running, the reason is shown.
const EXPLAIN_AFTER: Duration = Duration::from_millis(1500);
/// How many failures are reported in full. Later failures get one line each.
pub const FAILURES_IN_FULL: usize = 5;

struct RunMonitor<'a> {
    client: &'a Client,
    flow: Flow,
    cursor: u64,
    /// This and `running` hold positions in the run's steps.
    unfinished: BTreeSet<usize>,
    running: BTreeSet<usize>,
    failures: usize,
    /// The progress bar, on a terminal. Without it each step's end gets a line.
    bar: Option<ProgressBar>,
    idle_since: Instant,
    wait_reason: Option<String>,
    /// A planner has ended since the run was last fetched.
    has_new_stage: bool,
}

/// Reports the run's progress, and returns the run once all of its steps have ended. Cancels the
/// run when `interrupted` is set.
pub fn follow(client: &Client, job: JobId, interrupted: &AtomicBool) -> Result<Flow> {
    let mut monitor = RunMonitor::new(client, job)?;
    let mut awaited: Option<(usize, Pending<JobInfo>)> = None;
    let (mut next_look, mut is_cancelled) = (Instant::now() + PERIOD, false);
    while let Some(&last) = monitor.unfinished.last() {
        let ask = || (last, client.ended(monitor.flow.steps[last].id.into()));
        let (position, end) = awaited.get_or_insert_with(ask);
        let (position, ended) =
            (*position, end.wait_timeout(next_look.saturating_duration_since(Instant::now())));
        monitor.catch_up()?;
        if let Some(ended) = ended.transpose()? {
            awaited = None;
            monitor.end(position, ended.state, ended.reason.as_ref(), ended.ended_at)?;
        }
        if std::mem::take(&mut monitor.has_new_stage) {
            monitor.add_steps(client.flow(job)?)?;
        }
        if interrupted.load(Ordering::Relaxed) && !is_cancelled {
            is_cancelled = true;
            monitor.say("cancelling the run; press Ctrl-C again to leave without waiting");
            cancel(client, job)?;
        }
        if next_look <= Instant::now() {
            monitor.draw()?;
            next_look = Instant::now() + PERIOD;
        }
    }
    drop(monitor);
    let flow = client.flow(job)?;
    wind_up(client, &flow)?;
    Ok(flow)
}

/// Waits until this host shows the run's results, and prints the notices that the steps' shepherds
/// left in the cache. It does neither unless this user can read the cache from here.
fn wind_up(client: &Client, flow: &Flow) -> Result<()> {
    let Some(files) = other_runs::files_of_run(client, flow.id.first)? else { return Ok(()) };
    let Ok(store) = Store::open(files.cache.as_ref()) else { return Ok(()) };
    other_runs::wind_up(&store, &files.run, flow);
    for step in flow.steps.iter().filter(|step| step.started_at.is_some()) {
        for notice in std::fs::read_to_string(store.notices(step.id)).unwrap_or_default().lines() {
            print::note(format_args!("step {}: {notice}", printable(&step.name)));
        }
    }
    Ok(())
}

/// Cancels the run's steps, and returns how many had not ended. A planner may add a stage until it
/// has been cancelled itself.
pub fn cancel(client: &Client, job: JobId) -> Result<u64> {
    let (mut seen, mut affected) = (0, 0);
    loop {
        let steps = client.flow(job)?.steps;
        if steps.len() <= seen {
            return Ok(affected);
        }
        affected += cancel_steps(client, &steps[seen..])?;
        seen = steps.len();
    }
}

fn cancel_steps(client: &Client, steps: &[JobInfo]) -> Result<u64> {
    let live = steps.iter().filter(|step| !step.state.has_ended());
    // The last step goes first, so that no step starts, or ends for a failed dependency, while the
    // others are being cancelled.
    let live: Vec<JobRef> = live.rev().map(JobInfo::reference).collect();
    let mut affected = 0;
    for some in live.chunks(JOBS_PER_LIST) {
        let done = client.control(JobVerb::Cancel, some.into(), Vec::new()).wait()?;
        let denial = done
            .refused
            .into_iter()
            .find(|(_, why)| why.kind == xce_model::fault::FaultKind::Denied);
        if let Some((_, why)) = denial {
            return Err(why.into());
        }
        affected += done.affected;
    }
    Ok(affected)
}

impl<'a> RunMonitor<'a> {
    fn new(client: &'a Client, job: JobId) -> Result<Self> {
        let cursor = client.event_page(None, false).wait()?.cursor;
        let flow = client.flow(job)?;
        let mut monitor = Self {
            client,
            flow: Flow { steps: Vec::new(), name: flow.name.clone(), ..flow },
            cursor,
            unfinished: BTreeSet::new(),
            running: BTreeSet::new(),
            failures: 0,
            bar: std::io::stderr().is_terminal().then(|| progress::styled(ProgressBar::new(0))),
            idle_since: Instant::now(),
            wait_reason: None,
            has_new_stage: false,
        };
        monitor.add_steps(flow)?;
        Ok(monitor)
    }

    /// Starts to watch the steps of the stages that are new.
    fn add_steps(&mut self, flow: Flow) -> Result<()> {
        let new = self.flow.steps.len()..flow.steps.len();
        self.flow.steps.extend(flow.steps.into_iter().skip(new.start));
        self.unfinished.extend(new.clone());
        if let Some(bar) = &self.bar {
            bar.set_length(new.end as u64);
        }
        for position in new {
            let JobInfo { state, ref reason, ended_at, .. } = self.flow.steps[position];
            if state.has_ended() {
                self.end(position, state, reason.clone().as_ref(), ended_at)?;
            } else if state == JobState::Running {
                self.running.insert(position);
            }
        }
        Ok(())
    }

    fn catch_up(&mut self) -> Result<()> {
        let mut newest = None;
        while newest.is_none_or(|newest| self.cursor < newest) {
            let page = self.client.event_page(Some(self.cursor), false).wait()?;
            (self.cursor, newest) = (page.cursor, newest.or(Some(page.newest)));
            for event in page.events {
                let whole_job = event.kind.job().filter(|job| job.index.is_none());
                let Some(position) = whole_job.and_then(|it| self.flow.position(it.job)) else {
                    continue;
                };
                match event.kind {
                    EventKind::Started { .. } if self.unfinished.contains(&position) => {
                        self.flow.steps[position].started_at = Some(event.at);
                        self.running.insert(position);
                    }
                    EventKind::Requeued { reason, .. } => {
                        self.running.remove(&position);
                        self.say(format_args!(
                            "step {} {}, and will run again",
                            self.name(position),
                            reason.text
                        ));
                    }
                    EventKind::Ended { state, reason, .. } => {
                        self.end(position, state, Some(&reason), Some(event.at))?
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn end(
        &mut self,
        position: usize,
        state: JobState,
        reason: Option<&Reason>,
        at: Option<Timestamp>,
    ) -> Result<()> {
        if !self.unfinished.remove(&position) {
            return Ok(());
        }
        self.running.remove(&position);
        (self.idle_since, self.wait_reason) = (Instant::now(), None);
        let (step, name) = (&self.flow.steps[position], self.name(position));
        self.has_new_stage |= step.step.as_ref().is_some_and(|it| it.is_planner);
        self.failures += usize::from(state == JobState::Failed);
        match state {
            JobState::Failed if self.failures <= FAILURES_IN_FULL => {
                self.say(StepFailure::fetch(self.client, step.id)?)
            }
            JobState::Failed => {
                let why = format::or_empty(reason.map(|reason| &reason.text));
                self.say(format_args!("step {name} (job {}) failed: {why}", step.id));
            }
            JobState::Done if self.bar.is_none() => {
                let how = match (reason, step.started_at.zip(at)) {
                    (Some(reason), _) if reason.code == "cached" => "was cached".into(),
                    (_, Some((from, to))) => format!("ran in {}", Span(to.since(from))),
                    _ => "ran".into(),
                };
                let total = self.flow.steps.len();
                self.say(format_args!("[{}/{total}] {name} {how}", total - self.unfinished.len()));
            }
            _ => {}
        }
        Ok(())
    }

    fn draw(&mut self) -> Result<()> {
        const NAMED: usize = 8;
        let is_stalled = self.running.is_empty() && self.idle_since.elapsed() > EXPLAIN_AFTER;
        // The first unfinished step waits for no other step, so its reason is the run's.
        if let Some(&first) = self.unfinished.first().filter(|_| is_stalled) {
            let (state, why) = self.client.why(self.flow.steps[first].id.into()).wait()?;
            let text = format!("step {} is waiting: {}", self.name(first), why.reason.text);
            let is_waiting = matches!(state, JobState::Pending | JobState::Held);
            if is_waiting && self.wait_reason.replace(text.clone()).is_none() && self.bar.is_none()
            {
                self.say(text);
            }
            self.idle_since = Instant::now();
        }
        let Some(bar) = &self.bar else { return Ok(()) };
        let names = format::joined(self.running.iter().take(NAMED).map(|&it| self.name(it)), ", ");
        let failed =
            format::or_empty((self.failures > 0).then(|| format!("{} failed; ", self.failures)));
        bar.set_position((self.flow.steps.len() - self.unfinished.len()) as u64);
        bar.set_message(match self.running.len() {
            0 => failed + &printable(self.wait_reason.as_deref().unwrap_or_default()),
            count => format!("{failed}{count} running: {names}"),
        });
        Ok(())
    }

    fn name(&self, position: usize) -> String {
        printable(&self.flow.steps[position].name)
    }

    fn say(&self, text: impl std::fmt::Display) {
        match &self.bar {
            Some(bar) => bar.suspend(|| print::note(text)),
            None => print::note(text),
        }
    }
}
