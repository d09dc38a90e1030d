//! `xcectl top`. One thread asks the controller, so that keys work while it is away.

mod screen;

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::stdio::stdin;
use xce_cli::terminal::{self, RawMode};
use xce_cli::{Global, Outcome, examples, print, status};
use xce_model::cluster::{ClusterInfo, QueueInfo};
use xce_model::host::HostInfo;
use xce_model::job::{JobDetail, JobInfo, JobState};
use xce_model::units::Span;
use xce_model::{JobId, invalid};
use xce_protocol::message::Filter;
use xceclient::{Bell, Client};

use self::screen::{Screen, View};
use crate::jobs::Filters;

/// Of running jobs, and again of the newest.
const JOBS_FETCHED: u32 = 200;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// How soon it notices a new size of the terminal, or that the controller is silent.
const REDRAW: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
/// The other screen, no cursor and no wrapping; and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

#[derive(Args)]
#[command(after_help = examples!("top", "top --user ann --interval 5s"))]
pub struct Top {
    #[command(flatten)]
    filters: Filters,
    /// The time between two looks
    #[arg(long, value_name = "TIME", default_value = "1s")]
    interval: Span,
}

struct Snapshot {
    cluster: ClusterInfo,
    queues: Vec<QueueInfo>,
    hosts: Vec<HostInfo>,
    /// Those that run, and then the newest.
    jobs: Vec<JobInfo>,
    opened: Option<JobDetail>,
}

impl Snapshot {
    fn take(client: &Client, filter: &Filter, opened: Option<JobId>) -> xceclient::Result<Self> {
        let (cluster, queues) = (client.cluster(), client.queues());
        let page = |filter| client.job_page(filter, None, JOBS_FETCHED);
        let running = || {
            page(Filter { states: vec![JobState::Running], newest_first: false, ..filter.clone() })
        };
        let (running, newest) = (filter.states.is_empty().then(running), page(filter.clone()));
        let opened = opened.map(|id| client.job(id.into()));
        let mut jobs = newest.wait()?.rows;
        jobs.extend(
            running.map(|page| page.wait()).transpose()?.into_iter().flat_map(|page| page.rows),
        );
        jobs.sort_by_key(|job| std::cmp::Reverse(job.id));
        jobs.dedup_by_key(|job| job.id);
        jobs.sort_by_key(|job| (job.state != JobState::Running, job.state.has_ended()));
        let opened = opened.and_then(|job| job.wait().ok());
        Ok(Self {
            cluster: cluster.wait()?,
            queues: queues.wait()?,
            hosts: client.hosts()?,
            jobs,
            opened,
        })
    }
}

impl Top {
    pub fn execute(self, global: &Global) -> Outcome {
        if global.json {
            Err(invalid!("top has no JSON; `cluster`, `hosts` and `jobs` have"))?;
        }
        let (client, interval) = (global.client()?, self.interval.0.max(SHORTEST_INTERVAL));
        let filter = Filter { newest_first: true, ..self.filters.among(Vec::new()) };
        let mut screen = Screen::new(Snapshot::take(&client, &filter, None)?, interval);
        let Some(_raw) = std::io::stdout().is_terminal().then(RawMode::enter).flatten() else {
            return print::bytes(screen.plain()).map(|()| status::SUCCESS);
        };

        let (bell, (wishes, wished), (taken, snapshots)) =
            (Bell::new()?, mpsc::channel(), mpsc::channel());
        let ringer = bell.clone();
        std::thread::spawn(move || {
            let mut opened = None;
            loop {
                match wished.recv_timeout(interval) {
                    Ok(wish) => opened = wish,
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                }
                // The screen says by itself when its snapshot is old.
                if let Ok(snapshot) = Snapshot::take(&client, &filter, opened) {
                    let _ = taken.send(snapshot);
                    ringer.ring();
                }
            }
        });
        let is_stopped = Arc::new(AtomicBool::new(false));
        for signal in [libc::SIGTERM, libc::SIGHUP, libc::SIGINT] {
            signal_hook::flag::register(signal, is_stopped.clone())?;
        }

        print::bytes(ENTER)?;
        let mut shown = String::new();
        let mut turn = || {
            bell.clear();
            snapshots.try_iter().for_each(|snapshot| screen.update(snapshot));
            let frame = screen.frame(terminal::size(), Instant::now());
            if frame != shown {
                print::bytes(&frame)?;
                shown = frame;
            }
            let Some(keys) = read_keys(&bell) else { return anyhow::Ok(false) };
            let before = screen.view;
            let goes_on = keys.into_iter().all(|key| screen.press(key));
            if screen.view != before {
                let _ = wishes.send(if let View::Job(id) = screen.view { Some(id) } else { None });
            }
            Ok(goes_on && !is_stopped.load(Ordering::Relaxed))
        };
        let failure = std::iter::repeat_with(&mut turn).find(|turn| !matches!(turn, Ok(true)));
        print::bytes(LEAVE)?;
        failure.transpose().map(|_| status::SUCCESS)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Key {
    /// By this many rows.
    Move(isize),
    Open,
    Back,
    Switch,
    Quit,
}

/// Waits a moment for keys or the bell. `None` once the terminal has gone.
fn read_keys(bell: &Bell) -> Option<Vec<Key>> {
    let input = stdin();
    let mut sources = [PollFd::new(&input, PollFlags::IN), PollFd::new(bell, PollFlags::IN)];
    if poll(&mut sources, Some(&REDRAW)).is_err() || sources[0].revents().is_empty() {
        return Some(Vec::new());
    }
    let mut bytes = [0; 256];
    let read = rustix::io::read(input, &mut bytes).ok().filter(|&read| read > 0)?;
    Some(keys_in(&bytes[..read]))
}

fn keys_in(mut bytes: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    while !bytes.is_empty() {
        let key;
        (key, bytes) = match bytes {
            [0x1b, b'[' | b'O', b'A', rest @ ..] | [b'k', rest @ ..] => (Some(Key::Move(-1)), rest),
            [0x1b, b'[' | b'O', b'B', rest @ ..] | [b'j', rest @ ..] => (Some(Key::Move(1)), rest),
            [0x1b, b'[', b'5', b'~', rest @ ..] => (Some(Key::Move(-10)), rest),
            [0x1b, b'[', b'6', b'~', rest @ ..] => (Some(Key::Move(10)), rest),
            [0x1b, b'[' | b'O', _, rest @ ..] => (None, rest),
            [0x1b | 0x7f, rest @ ..] => (Some(Key::Back), rest),
            [b'\r' | b'\n', rest @ ..] => (Some(Key::Open), rest),
            [b'\t' | b'h', rest @ ..] => (Some(Key::Switch), rest),
            // Ctrl-C and Ctrl-D are only bytes in raw mode.
            [b'q' | 3 | 4, rest @ ..] => (Some(Key::Quit), rest),
            _ => (None, &bytes[1..]),
        };
        keys.extend(key);
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_arrive_together_are_told_apart() {
        let keys = keys_in(b"\x1b[Bx\x1b[C\x1b[5~\r\x1bq");
        assert_eq!(keys, [Key::Move(1), Key::Move(-10), Key::Open, Key::Back, Key::Quit]);
    }
}
