//! `xce-scheduler`: the controller's own policy, in a process of its own.

mod reasons;

use std::convert::Infallible;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use xce_model::Timestamp;
use xce_model::fault::FaultKind;
use xce_model::limits::ELEMENTS_PER_DISPATCH;
use xce_model::scheduler_interface::{Change, Decision};
use xce_model::text::printable;
use xce_protocol::message::RELEASE;
use xce_scheduler::Scheduler;
use xceclient::{Client, Error, Result, SchedulerRole, SchedulerUpdate, Settings};

use self::reasons::Reasons;

/// How long a controller may be away before the log says so. The scheduler keeps trying after that.
const REPORT_ABSENCE_AFTER: Duration = Duration::from_secs(10);
/// How long to wait after a refused decision. The change that caused the refusal nearly always
/// arrives at once, and ends the wait.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(100);

const EPILOGUE: &str = "\
Examples:
  xcectl access issue --role scheduler -o scheduler.access
  xce-scheduler --access scheduler.access

It stands by while another scheduler is in charge, and waits for a controller that is away. When it
ends or hangs, the controller's built-in scheduler takes over.";

/// Places an XCE cluster's jobs from outside the controller, by the same policy.
#[derive(Parser)]
#[command(name = "xce-scheduler", version = RELEASE, max_term_width = 100, after_help = EPILOGUE)]
struct Arguments {
    /// A scheduler's access file [default: $XCE_ACCESS, ~/.config/xce/access, /etc/xce/access]
    #[arg(long, value_name = "FILE")]
    access: Option<PathBuf>,
    /// What `xcectl cluster` calls it, unless the access file has a name [default: the host's name]
    #[arg(long)]
    name: Option<String>,
}

/// The command line's definition, from which the man page and the completions are made.
pub fn command() -> clap::Command {
    <Arguments as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let mut log = StatusLog::default();
    let Err(error) = match Arguments::try_parse() {
        Ok(arguments) => serve(arguments, &mut log),
        Err(error) => return xce_cli::print::help_or_usage_error(&error).into(),
    };
    let advice = match error.is(FaultKind::Denied) {
        true => "; `xcectl access issue --role scheduler -o FILE` makes the access file for this",
        false => "",
    };
    log.say(format!("{error}{advice}"));
    ExitCode::FAILURE
}

/// Returns only with an error that waiting would not mend.
fn serve(arguments: Arguments, log: &mut StatusLog) -> Result<Infallible> {
    let settings = Settings {
        access: arguments.access,
        connect_timeout: Some(REPORT_ABSENCE_AFTER),
        ..Settings::default()
    };
    let mut role =
        Client::new(settings)?.scheduler(arguments.name.unwrap_or_else(xce_system::host_name));
    loop {
        let ended = match role.next(None) {
            Ok(update) => follow(&mut role, update, log),
            Err(error) => Err(error),
        };
        match ended {
            Ok(()) => {}
            Err(error) if is_transient(&error) => log.say(error.to_string()),
            Err(error) => return Err(error),
        }
    }
}

fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Unreachable(_) | Error::OutcomeUnknown(_)) || error.is(FaultKind::Again)
}

/// Schedules until another scheduler is in charge, or the feed breaks off.
fn follow(
    role: &mut SchedulerRole,
    mut update: SchedulerUpdate,
    log: &mut StatusLog,
) -> Result<()> {
    let mut session = Session::default();
    loop {
        match update {
            SchedulerUpdate::Standby(fault) => {
                log.say(format!("standing by: {fault}"));
                return Ok(());
            }
            SchedulerUpdate::Whole(changes) => {
                log.write("has taken charge".into());
                session = Session::default();
                session.apply(&changes);
            }
            SchedulerUpdate::Changes(changes) => session.apply(&changes),
        }
        let timeout = session.schedule(role)?;
        update = role.next(timeout)?;
    }
}

/// The scheduler's state during one unbroken period in charge.
#[derive(Default)]
struct Session {
    scheduler: Scheduler,
    reasons: Reasons,
}

impl Session {
    fn apply(&mut self, changes: &[Change]) {
        for change in changes {
            self.scheduler.handle(change);
            self.reasons.handle(change);
        }
    }

    /// Returns how long to wait for changes before acting again.
    fn schedule(&mut self, role: &mut SchedulerRole) -> Result<Option<Duration>> {
        let mut decisions = self.scheduler.pass(Timestamp::now());
        if decisions.is_empty() {
            let wakeup = self.scheduler.wakeup().map(|time| time.since(Timestamp::now()));
            return Ok(self.reasons.publish(&self.scheduler, role).into_iter().chain(wakeup).min());
        }
        for decision in &mut decisions {
            if let Decision::Prefetch { count, .. } = decision {
                *count = (*count).min(ELEMENTS_PER_DISPATCH as u32);
            }
        }
        match role.dispatch(&decisions) {
            Ok(refused) if refused.is_empty() => return Ok(Some(Duration::ZERO)),
            Ok(_) => {}
            // If this scheduler has lost charge, the next update says so.
            Err(error) if error.is(FaultKind::Conflict) || is_transient(&error) => {}
            Err(error) => return Err(error),
        }
        self.scheduler.reconsider();
        Ok(Some(PAUSE_AFTER_REFUSAL))
    }
}

#[derive(Default)]
struct StatusLog {
    last: String,
}

impl StatusLog {
    /// Writes a line unless it repeats the last, so that a lasting condition is reported once.
    fn say(&mut self, text: String) {
        if text != self.last {
            self.write(text);
        }
    }

    fn write(&mut self, text: String) {
        let _ =
            writeln!(std::io::stderr(), "{:.0} {}", Timestamp::now().to_jiff(), printable(&text));
        self.last = text;
    }
}
