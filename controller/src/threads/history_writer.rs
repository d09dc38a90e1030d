//! The thread that writes and trims history, writes snapshots, and fetches the leader's snapshot.

use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, RecvTimeoutError};

use crate::commit::{Clock, LiveState};
use crate::shared::{Input, Shared};
use crate::state::Snapshot;
use crate::store::{Backup, Position, RetentionClock, snapshot};

/// If history falls this many records behind, commits wait for it. That bounds memory, and how long
/// a reader of history waits.
pub const MOST_UNWRITTEN_HISTORY: usize = 40_000;
const HISTORY_DELAY: Duration = Duration::from_millis(250);
/// While this many records come between two writes, history is written this often, so that it keeps up on
/// this thread and no vcpu has to write it.
const BUSY_BACKLOG: usize = 1000;
const BUSY_DELAY: Duration = Duration::from_millis(20);
/// The pause after a failed fetch, since each fetch costs the leader a copy of its history.
const FETCH_PAUSE: Duration = Duration::from_secs(1);

pub enum Task {
    Snapshot(Position, Box<Snapshot>),
    Fetch(String),
}

struct HistoryWriter<'a> {
    shared: &'a Shared,
    /// The index of the snapshot on disk, which an older one must never replace.
    written: u64,
    last_error: String,
    retention_clock: RetentionClock,
}

/// Runs until no more tasks can come.
pub fn run(shared: &Shared, tasks: &Receiver<Task>, written: u64) {
    let mut history_writer = HistoryWriter {
        shared,
        written,
        last_error: String::new(),
        retention_clock: RetentionClock::default(),
    };
    let mut sleep = HISTORY_DELAY;
    loop {
        let report = match tasks.recv_timeout(sleep) {
            Ok(Task::Snapshot(position, stored)) => {
                let size = history_writer.attempt(|it| it.write_snapshot(position, &stored));
                Input::Snapshotted(size.map(|size| (position, size)))
            }
            Ok(Task::Fetch(address)) => {
                let fetched = history_writer.attempt(|it| it.fetch(&address));
                if fetched.is_none() {
                    std::thread::sleep(FETCH_PAUSE);
                }
                Input::Fetched(fetched.map(Box::new))
            }
            Err(RecvTimeoutError::Timeout) => {
                let (backlog, began) = (shared.history.backlog(), Instant::now());
                let is_written = history_writer.attempt(|_| shared.history.flush()).is_some();
                sleep = match history_writer.attempt(|it| it.trim()) {
                    Some(true) => Duration::ZERO,
                    _ if is_written && backlog >= BUSY_BACKLOG => {
                        BUSY_DELAY.saturating_sub(began.elapsed())
                    }
                    _ => HISTORY_DELAY,
                };
                continue;
            }
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let _ = shared.reports.send(Ok(report));
    }
}

impl HistoryWriter<'_> {
    /// Logs a failure, and goes on. Nothing is lost, since the log keeps what would have been
    /// written.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> anyhow::Result<T>) -> Option<T> {
        let complaint = match work(self) {
            Ok(value) => return Some(value),
            Err(error) => format!("{error:#}"),
        };
        if complaint != self.last_error {
            tracing::error!("{complaint}");
            self.last_error = complaint;
        }
        None
    }

    fn trim(&mut self) -> anyhow::Result<bool> {
        let live = self.shared.live.read();
        // While the log is being replayed, the limits may be ones that have since been raised.
        if !live.is_settled() {
            return Ok(false);
        }
        let machine = Clock::read();
        let (limits, now) = (live.state.conf().history, live.now(machine));
        let jobs = live.state.jobs().table().clone();
        drop(live);
        self.shared.history.bill_old_attempts(&jobs)?;
        drop(jobs);
        let now = self.retention_clock.read(&self.shared.history, now, machine.uptime)?;
        self.shared.history.trim(limits, now)
    }

    fn write_snapshot(&mut self, position: Position, stored: &Snapshot) -> anyhow::Result<u64> {
        if position.index <= self.written {
            return Ok(0);
        }
        // The log may only be cut where history no longer needs it either.
        self.shared.history.sync()?;
        let size = snapshot::write(&self.shared.folder, position, stored)?;
        self.written = position.index;
        Ok(size)
    }

    fn fetch(&mut self, address: &str) -> anyhow::Result<LiveState> {
        tracing::info!("fetching the state and the history from {address}");
        let mut file = Backup::scratch_file(&self.shared.folder)?;
        (self.shared.peer_client().download(address, file.as_file_mut()))
            .with_context(|| format!("cannot fetch a snapshot from {address}"))?;
        let backup = Backup::open(file.path())?;
        let (position, stored) = backup.state()?;
        self.shared.history.replace_by(&backup)?;
        self.write_snapshot(position, &stored)?;
        tracing::info!("the snapshot from {address} reaches to entry {}", position.index);
        Ok(LiveState::load(stored, self.shared.keyring().tokens.clone(), position))
    }
}
