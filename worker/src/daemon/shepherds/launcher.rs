//! Turning attempts that may start into launches on shepherds.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use xce_model::Timestamp;
use xce_model::job::{Ending, Outcome};

use super::pool::Pool;
use super::throttle;
use crate::account::{Accounts, Owner};
use crate::attempts::{AttemptTable, LaunchResult, Work};
use crate::channel::Launch;
use crate::daemon::folders::Folders;
use crate::daemon::relays::{StepRelays, StreamRelays};
use crate::journal::Journal;
use crate::shortage::is_shortage;

/// If this many shepherds in a row die before they do anything, the host is at fault.
const MOST_EARLY_DEATHS: u32 = 8;
/// How long a look-up that fails is repeated, before the jobs that wait for it go to other hosts.
const LOOK_UP_PATIENCE: Duration = Duration::from_secs(3);

/// The other parts of the daemon that a launch uses.
pub struct LaunchParts<'a> {
    pub pool: &'a mut Pool,
    pub journal: &'a mut Journal,
    pub folders: &'a mut Folders,
    pub streams: &'a StreamRelays,
    pub steps: &'a StepRelays,
}

/// The end of a look-up. Unless there is an error, the user's account is now in the cache.
pub struct LookedUp {
    user: String,
    error: Option<io::Error>,
}

pub struct Launcher {
    accounts: Accounts,
    /// The users whose accounts launches wait for, and those of them whose look-up has yet to start.
    awaited_users: HashSet<String>,
    users_to_look_up: Vec<String>,
    /// The users whose look-ups have just failed, each with the error.
    failed_look_ups: HashMap<String, io::Error>,
    /// Why the host could not launch an attempt.
    fault: Option<String>,
    /// When to try again the launches that had to wait.
    retry_at: Option<Instant>,
    /// How many shepherds in a row have died before they started their attempts.
    early_deaths: u32,
}

impl Launcher {
    pub fn new(accounts: Accounts) -> Self {
        Self {
            accounts,
            awaited_users: HashSet::new(),
            users_to_look_up: Vec::new(),
            failed_look_ups: HashMap::new(),
            fault: None,
            retry_at: None,
            early_deaths: 0,
        }
    }

    /// Gives a shepherd to each waiting attempt, as far as the host has room.
    pub fn launch_waiting(
        &mut self,
        attempts: &mut AttemptTable,
        mut parts: LaunchParts,
        now: Instant,
    ) {
        let (at, expects_next) = (Timestamp::now(), attempts.has_prefetched_work());
        let mut batches = attempts.assign_batches(|job| parts.folders.site().allows_batching(job));
        self.retry_at = None;
        attempts.launch_waiting(at, |attempt, work| {
            let batch = batches.remove(&attempt).unwrap_or_default();
            let launched = self.check_ready(work, &mut parts, now).and_then(|owner| {
                let segment = parts.journal.assign(attempt);
                let segment = segment.map_err(|error| {
                    failure("write the worker's journal", &error, parts.pool, now)
                })?;
                let assignment = work.assignment.clone();
                let (cpus, gpus) = Default::default();
                let inputs = work.inputs_of(batch.iter().chain([attempt.index]));
                let launch = Launch {
                    attempt,
                    assignment,
                    at,
                    segment,
                    cpus,
                    gpus,
                    expects_next,
                    batch,
                    inputs,
                };
                send_launch(launch, work, owner, &mut parts)
                    .map_err(|error| failure("start a shepherd", &error, parts.pool, now))
            });
            let mut result = launched.err().unwrap_or(LaunchResult::Launched);
            if let LaunchResult::Failed(Ending::HostFault(cause)) = result {
                self.fault = Some(cause);
                result = LaunchResult::Failed(Ending::NotStarted);
            }
            if matches!(result, LaunchResult::Full | LaunchResult::Later) {
                self.retry_at = Some(now + throttle::STEP);
            }
            result
        });
        attempts.reclaim_unlaunched(at);
        self.failed_look_ups.clear();
    }

    /// The fault of the host for which attempts have been sent back to the controller, if any have.
    pub fn take_fault(&mut self) -> Option<String> {
        self.fault.take()
    }

    /// A look-up that a launch waits for. It may block, and its result goes to
    /// [`Self::handle_looked_up`].
    pub fn poll_look_up(&mut self) -> Option<impl FnOnce() -> LookedUp + use<>> {
        let (user, accounts) = (self.users_to_look_up.pop()?, self.accounts.clone());
        Some(move || {
            let deadline = Instant::now() + LOOK_UP_PATIENCE;
            loop {
                let error = accounts.look_up(&user).err();
                if error.is_none() || Instant::now() >= deadline {
                    return LookedUp { user, error };
                }
                std::thread::sleep(throttle::STEP);
            }
        })
    }

    /// After a mere shortage, the launch asks for another look-up.
    pub fn handle_looked_up(&mut self, LookedUp { user, error }: LookedUp) {
        self.awaited_users.remove(&user);
        if let Some(error) = error.filter(|error| !is_shortage(error)) {
            self.failed_look_ups.insert(user, error);
        }
    }

    /// A shepherd has reported an attempt's end, so shepherds work on this host.
    pub fn handle_reported_end(&mut self) {
        self.early_deaths = 0;
    }

    /// Returns the outcome for an attempt whose shepherd died before starting it, and the host's
    /// fault if that keeps happening.
    pub fn handle_early_death(&mut self) -> (Outcome, Option<String>) {
        self.early_deaths += 1;
        let is_hosts_fault = self.early_deaths > MOST_EARLY_DEATHS;
        let fault = is_hosts_fault.then(|| "shepherds die as soon as they start".into());
        (Outcome::bare(Ending::NotStarted, Timestamp::now()), fault)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Returns the job's owner if the launch can go ahead, and otherwise why it cannot.
    fn check_ready(
        &mut self,
        work: &Work,
        parts: &mut LaunchParts,
        now: Instant,
    ) -> Result<Owner, LaunchResult> {
        if !parts.pool.has_room(now) {
            return Err(LaunchResult::Full);
        }
        let user = &work.job_launch.user;
        let Some(found) = self.accounts.cached(user) else {
            if let Some(error) = self.failed_look_ups.get(user) {
                let cause = format!("cannot look up the user {user}: {error}");
                return Err(LaunchResult::Failed(Ending::HostFault(cause)));
            }
            if self.awaited_users.insert(user.clone()) {
                self.users_to_look_up.push(user.clone());
            }
            return Err(LaunchResult::Later);
        };
        let owner = found.map_err(|why| LaunchResult::Failed(Ending::LaunchFailed(why)))?;
        if parts.folders.runtime_fault().is_some() {
            parts.folders.repair_runtime();
        }
        match parts.folders.runtime_fault() {
            None => Ok(owner),
            Some(fault) if fault.downcast_ref().is_some_and(is_shortage) => Err(LaunchResult::Full),
            Some(fault) => Err(LaunchResult::Failed(Ending::HostFault(format!("{fault:#}")))),
        }
    }
}

/// Sends a launch to a shepherd, and then the commands that were waiting for the attempt to have one.
fn send_launch(
    launch: Launch,
    work: &Work,
    owner: Owner,
    parts: &mut LaunchParts,
) -> io::Result<()> {
    if parts.folders.take_runtime_moved() {
        parts.pool.retire_all();
    }
    let attempt = launch.attempt;
    parts.pool.launch(parts.folders.site(), owner, &work.job_launch, launch)?;
    for command in parts.streams.waiting_input(attempt).chain(parts.steps.waiting(attempt)) {
        parts.pool.send(attempt, command);
    }
    Ok(())
}

/// A shortage slows launches down, and any other error is the host's fault.
fn failure(action: &str, error: &io::Error, pool: &mut Pool, now: Instant) -> LaunchResult {
    if is_shortage(error) {
        pool.handle_shortage(now);
        return LaunchResult::Full;
    }
    LaunchResult::Failed(Ending::HostFault(format!("cannot {action}: {error}")))
}
