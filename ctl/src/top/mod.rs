//! `xcectl top`. A second thread asks the controller, so that keys work while it is away.

mod content;
mod keys;
mod screen;
mod snapshot;

use std::io::{BufWriter, IsTerminal, stdout};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use clap::Args;
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::execute;
use ratatui::crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen};
use xce_cli::terminal::RawMode;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::units::Span;
use xce_model::{JobId, invalid};
use xce_protocol::message::Filter;
use xceclient::{Client, Waker};

use self::keys::{Key, read_keys};
use self::screen::Screen;
use self::snapshot::Snapshot;
use crate::jobs::Filters;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = examples!("top", "top --user ann --interval 5s"))]
pub struct Top {
    #[command(flatten)]
    filters: Filters,
    /// The time between two looks
    #[arg(long, value_name = "TIME", default_value = "1s")]
    interval: Span,
}

impl Top {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        if global.json {
            Err(invalid!("top has no JSON; `cluster`, `hosts` and `jobs` have"))?;
        }
        let (client, interval) = (global.client()?, self.interval.0.max(SHORTEST_INTERVAL));
        let filter = Filter { newest_first: true, ..self.filters.among(Vec::new()) };
        let snapshot = Snapshot::take(&client, &filter, None)?;
        let raw_mode = if stdout().is_terminal() { RawMode::enter() } else { None };
        if raw_mode.is_none() {
            content::print_once(&snapshot)?;
            return Ok(status::SUCCESS);
        }

        let poller = Poller::start(client, filter, interval)?;
        let is_stopped = Arc::new(AtomicBool::new(false));
        for signal in [libc::SIGTERM, libc::SIGHUP, libc::SIGINT] {
            signal_hook::flag::register(signal, is_stopped.clone())?;
        }
        execute!(stdout(), EnterAlternateScreen).map_err(print::write_failure)?;
        let ended = interact(Screen::new(snapshot, interval), &poller, &is_stopped);
        execute!(stdout(), LeaveAlternateScreen).and(ended).map_err(print::write_failure)?;
        Ok(status::SUCCESS)
    }
}

/// Draws and takes keys until the user quits, a signal arrives or the terminal goes away.
fn interact(mut screen: Screen, poller: &Poller, is_stopped: &AtomicBool) -> std::io::Result<()> {
    let mut terminal = Terminal::new(CrosstermBackend::new(BufWriter::new(stdout())))?;
    while !is_stopped.load(Ordering::Relaxed) {
        poller.waker.clear();
        for snapshot in poller.snapshots.try_iter() {
            screen.update(snapshot);
        }
        terminal.draw(|frame| screen.draw(frame, Instant::now()))?;
        let Some(keys) = read_keys(&poller.waker).filter(|keys| !keys.contains(&Key::Quit)) else {
            break;
        };
        let opened = screen.opened_job();
        for key in keys {
            screen.press(key);
        }
        if screen.opened_job() != opened {
            let _ = poller.opened_job.send(screen.opened_job());
        }
    }
    Ok(())
}

/// The thread that takes a snapshot at each interval. It ends when this handle is dropped.
struct Poller {
    snapshots: mpsc::Receiver<Snapshot>,
    /// Readable when a snapshot has arrived.
    waker: Waker,
    /// Asks for a snapshot at once, and names the job whose details it should include from now on.
    opened_job: mpsc::Sender<Option<JobId>>,
}

impl Poller {
    fn start(client: Client, filter: Filter, interval: Duration) -> xceclient::Result<Self> {
        let ((opened_job, requests), (sender, snapshots)) = (mpsc::channel(), mpsc::channel());
        let waker = Waker::new()?;
        let poller = Self { snapshots, waker: waker.clone(), opened_job };
        std::thread::spawn(move || {
            let mut opened = None;
            loop {
                match requests.recv_timeout(interval) {
                    Ok(job) => opened = job,
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                }
                // A failure needs no report, because the screen says when its snapshot is old.
                if let Ok(snapshot) = Snapshot::take(&client, &filter, opened) {
                    let _ = sender.send(snapshot);
                    waker.wake();
                }
            }
        });
        Ok(poller)
    }
}
