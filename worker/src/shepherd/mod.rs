//! A shepherd: the parent of one job at a time, and the subreaper of all that the job starts.
//!
//! A shepherd acts as one user for its whole life. It is a single thread, apart from those that
//! append to shared files. The daemon starts it with a connected socket as standard input, and with
//! a listening socket for later daemons as standard output. Given a command as its argument, a
//! shepherd runs that as a [`health`] check instead.

mod affinity;
mod async_io;
mod attempt;
mod control;
mod control_socket;
mod dead_mans_switch;
mod error_log;
mod flow_step;
mod foreign_ranks;
mod freezer;
mod function_call;
mod function_process;
mod gpu_loan;
mod gpu_watch;
pub mod health;
mod hooks;
mod in_container;
mod last_line;
mod lease_check;
mod member_files;
mod memory;
mod memory_files;
mod part;
mod periodic;
pub mod process;
mod runner;
mod sandbox;
mod stall_watch;
pub mod steps;
mod watch;

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rustix::process::DumpableBehavior;
use xce_model::job::{Ending, Outcome};
use xce_model::{IndexSet, Timestamp};

use crate::account::Account;
use crate::channel::{self, Command, Launch, Notice, Setup, ToShepherd};
use crate::device_masks::DeviceMasks;
use crate::journal::{self, Record};
use crate::lease::LeaseFile;
use crate::runtime_folder::Spare;
use crate::shepherd_id::{LABEL_FLAG, NAME};
use attempt::Attempt;
use control_socket::ControlSocket;
use dead_mans_switch::DeadMansSwitch;
use process::prepared_job::PreparedJob;
use process::spawn::{self, Spawner};
use sandbox::Sandbox;

/// How long a sandbox is kept for an element that was expected to follow. It outlasts the delays of
/// a busy daemon, as a new cgroup for each element would make the host busier still.
const SUCCESSOR_WAIT: Duration = Duration::from_millis(200);
/// How long a function's library stays loaded for another call.
const FUNCTION_PROCESS_WAIT: Duration = Duration::from_secs(5);
/// How long a call goes unwatched while the daemon has yet to hear that it is under way.
const PROCEED_WAIT: Duration = Duration::from_secs(1);
/// The shepherd's umask is open, since a job may read its cgroup. Whatever is private is made with
/// a mode of its own.
const UMASK: u32 = 0o022;
const JOURNAL_RETRY: Duration = Duration::from_secs(1);

pub fn is_requested() -> bool {
    std::env::args_os().next().is_some_and(|name| name == NAME)
}

pub fn main() -> ExitCode {
    // An error is not printed, since only the daemon could hear of it, and the daemon notices the
    // exit.
    let served = match std::env::args_os().nth(1) {
        Some(check) if check != LABEL_FLAG => health::supervise(&check),
        _ => Shepherd::start().map(Shepherd::serve),
    };
    match served {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

struct Shepherd {
    setup: Setup,
    /// The worker's own user, for the site's scripts.
    worker: Account,
    worker_umask: u32,
    null: File,
    socket: ControlSocket,
    switch: DeadMansSwitch,
    journal: journal::Writer,
    lease: LeaseFile,
    spawner: Spawner,
    pinned_to: Vec<usize>,
    masks: DeviceMasks,
    kept: Option<Sandbox>,
    /// This field is dropped after `kept`, whose folder may become the spare as it is dropped.
    spare: Spare,
}

impl Shepherd {
    fn start() -> io::Result<Self> {
        rustix::process::setsid()?;
        rustix::thread::set_name(&CString::new(NAME)?)?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        close_inherited_descriptors()?;
        process::oom_score::open();
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let [link, listener] = take_sockets(&null)?;
        let mut socket = ControlSocket::new(link.into(), listener.into())?;
        let setup = loop {
            match socket.next_message() {
                Some(ToShepherd::Setup(setup)) => break *setup,
                _ if socket.is_disconnected() => return Err(io::ErrorKind::UnexpectedEof.into()),
                _ => socket.wait(None, None),
            }
        };
        if let Some(subtree) = &setup.site.cgroups {
            // If the scope is gone, the attempt finds that out and reports it as the host's fault.
            let _ = subtree.enter();
        }
        let worker = Account::current()?;
        let lease = LeaseFile::open(&setup.site.state.lease())?;
        setup.owner.as_ref().map_or(Ok(()), Account::assume)?;
        Ok(Self {
            worker,
            worker_umask: spawn::set_umask(UMASK),
            null,
            socket,
            switch: DeadMansSwitch::new()?,
            journal: journal::Writer::new(setup.site.state.journal()),
            lease,
            spawner: Spawner::new(),
            pinned_to: Vec::new(),
            masks: DeviceMasks::default(),
            kept: None,
            spare: Spare::new(&setup.site.runtime, setup.id),
            setup,
        })
    }

    /// Runs attempts for as long as the daemon that started this shepherd sends them, or until TERM
    /// comes between two of them.
    fn serve(mut self) {
        let mut prepared = None;
        loop {
            match self.socket.next_message() {
                Some(ToShepherd::Job(job_launch)) => {
                    prepared =
                        Some(PreparedJob::new(job_launch, &self.setup.site, self.worker_umask));
                }
                Some(ToShepherd::Launch(launch)) => {
                    if !prepared.as_ref().is_some_and(|prepared| self.run(prepared, launch)) {
                        return;
                    }
                }
                Some(ToShepherd::Command(Command::KillGrace(grace))) => {
                    self.setup.site.kill_grace = grace
                }
                Some(_) => {}
                // The daemon hands a launch that has crossed this exit to another shepherd.
                None if self.socket.is_disconnected() || self.socket.take_term() => return,
                None => {
                    let wait = self.kept.as_ref().and_then(|kept| match &kept.function_process {
                        // The daemon lets the shepherd go when it has been idle for long.
                        Some(helper) if helper.is_pooled => None,
                        Some(_) => Some(FUNCTION_PROCESS_WAIT),
                        None => Some(SUCCESSOR_WAIT),
                    });
                    let until = wait.map(|wait| Instant::now() + wait);
                    self.socket.wait(until, None);
                    if until.is_some_and(|until| until <= Instant::now()) {
                        self.kept = None;
                    }
                }
            }
        }
    }

    /// Sees one attempt through, and its successor if it has one. Says whether to stay for another.
    fn run(&mut self, prepared: &PreparedJob, launch: Launch) -> bool {
        let started = self.record_start(&launch);
        let (outcome, fault) = self.attempt(prepared, &launch, &started);
        let Some(attempt) = outcome.successor_of(launch.attempt) else {
            return self.conclude(&launch, started.is_ok(), outcome, fault);
        };
        let successor = Launch {
            attempt,
            batch: IndexSet::new(),
            // The successor starts just after the end, since a later daemon orders the two by time.
            at: outcome.ended_at + Duration::from_micros(1),
            ..launch.clone()
        };
        // The successor's start is recorded before the first attempt's end, so that the journal
        // never lacks a call that is under way.
        let started = self.record_start(&successor);
        self.conclude(&launch, true, outcome, fault);
        let until = Instant::now() + PROCEED_WAIT;
        loop {
            match self.socket.next_command() {
                Some(Command::Proceed) => break,
                Some(Command::KillGrace(grace)) => self.setup.site.kill_grace = grace,
                Some(_) => {}
                None if self.socket.is_disconnected() || until <= Instant::now() => break,
                None => self.socket.wait(Some(until), None),
            }
        }
        let (outcome, fault) = self.attempt(prepared, &successor, &Ok(()));
        // A successor that was stopped while it waited for the lease has not taken its call over.
        // The call must end here, or the next attempt would take the call's result for its own.
        if self.kept.as_ref().is_some_and(Sandbox::has_call_under_way) {
            self.kept = None;
        }
        self.conclude(&successor, started.is_ok(), outcome, fault)
    }

    fn record_start(&mut self, launch: &Launch) -> io::Result<()> {
        let Launch { attempt, at, segment, .. } = *launch;
        let (shepherd, cpus, channel) = (self.setup.id, launch.cpus.clone(), channel::VERSION);
        let claim = launch.assignment.mem.map_or(0, |mem| mem.0);
        let started = Record::Started { attempt, at, shepherd, cpus, channel, claim };
        self.journal.append(segment, &started)?;
        if !launch.batch.is_empty() {
            let indexes = launch.batch.clone();
            self.journal.append(segment, &Record::Batch { attempt, indexes })?;
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        prepared: &PreparedJob,
        launch: &Launch,
        started: &io::Result<()>,
    ) -> (Outcome, Option<String>) {
        match started {
            Ok(()) => {
                self.pin(&launch.cpus);
                match prepared.job_launch.spec.options.group() {
                    Some(group) => self.attempt_in_group(group, prepared, launch),
                    None => Attempt::new(self, prepared, launch).run(),
                }
            }
            Err(error) => {
                let mut ending = process::host_fault("cannot write the worker's journal", error);
                let fault = process::take_passing_fault(&mut ending);
                (Outcome::bare(ending, Timestamp::now()), fault)
            }
        }
    }

    /// The shepherd takes the group too, since it makes the job's output files.
    fn attempt_in_group(
        &mut self,
        group: &str,
        prepared: &PreparedJob,
        launch: &Launch,
    ) -> (Outcome, Option<String>) {
        let usual = self.setup.owner.clone().unwrap_or_else(|| self.worker.clone());
        let member = match usual.in_group(group) {
            Ok(member) if member == usual => return Attempt::new(self, prepared, launch).run(),
            Ok(member) => member,
            Err(why) => return (Outcome::bare(Ending::LaunchFailed(why), Timestamp::now()), None),
        };
        let owner = self.setup.owner.replace(member.clone());
        let ran = member.act(|| Ok(Attempt::new(self, prepared, launch).run()));
        self.setup.owner = owner;
        // The next job may have another group. But a call that is under way would be killed with its
        // sandbox, and then made a second time.
        if !self.kept.as_ref().is_some_and(Sandbox::has_call_under_way) {
            self.kept = None;
        }
        ran.unwrap_or_else(|error| {
            let ending = process::host_fault("cannot change groups", &error);
            (Outcome::bare(ending, Timestamp::now()), None)
        })
    }

    /// Records and reports an attempt's end, and says whether to stay for another.
    fn conclude(
        &mut self,
        &Launch { attempt, segment, .. }: &Launch,
        is_in_journal: bool,
        outcome: Outcome,
        fault: Option<String>,
    ) -> bool {
        let is_handed_back = outcome.ending == Ending::NotStarted;
        let ended = Record::Ended { attempt, outcome: outcome.clone(), fault: fault.clone() };
        // With a full disk and no daemon, the only copy of the result is here.
        while is_in_journal
            && self.journal.append(segment, &ended).is_err()
            && self.socket.is_disconnected()
        {
            self.socket.wait(Some(Instant::now() + JOURNAL_RETRY), None);
        }
        self.socket.send(&Notice::Ended { attempt, outcome, fault });
        !is_handed_back && !self.socket.was_adopted()
    }

    /// Pins the shepherd itself. The job inherits the CPUs, which spares each new process a
    /// migration.
    fn pin(&mut self, cpus: &[usize]) {
        if !cpus.is_empty() && self.pinned_to != cpus {
            affinity::pin(cpus);
            self.pinned_to = cpus.into();
        }
    }
}

/// Whoever started the worker may have left descriptors open, which no job should get.
fn close_inherited_descriptors() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<libc::c_int> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet. The listing's own is in the list
        // and is closed already, so closing it again only fails.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

fn take_sockets(null: &File) -> io::Result<[OwnedFd; 2]> {
    let link = io::stdin().as_fd().try_clone_to_owned()?;
    let listener = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(null)?;
    rustix::stdio::dup2_stdout(null)?;
    Ok([link, listener])
}
