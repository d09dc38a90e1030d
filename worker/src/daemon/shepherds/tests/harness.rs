//! A pool of real shepherds, driven by hand.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use tempfile::TempDir;
use xce_model::job::{JobOption, JobSpec, Outcome, parse_option};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_protocol::message::{Action, Assignment, JobLaunch};

use crate::account::Owner;
use crate::channel::{Command, Launch, Notice, SiteSettings};
use crate::daemon::shepherds::pool::{Pool, PoolEvent};
use crate::daemon::shepherds::sockets::Sockets;
use crate::daemon::shepherds::survivors;
use crate::daemon::shepherds::throttle::Throttle;
use crate::journal::{Entries, Journal};
use crate::lease::{LeaseFile, Term};
use crate::processes::{self, Pid};
use crate::runtime_folder;
use crate::state_folder::StateFolder;
use crate::worker_tag::WorkerTag;

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Harness {
    pub site: SiteSettings,
    pub owner: Owner,
    pub attempt: AttemptId,
    pub expects_next: bool,
    pub pool: Pool,
    poll: Poll,
    journal: Journal,
    events: VecDeque<PoolEvent>,
    root: TempDir,
}

impl Harness {
    pub fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let open_to_all = std::os::unix::fs::PermissionsExt::from_mode(0o777);
        std::fs::set_permissions(&root, open_to_all).unwrap();
        // The name is too long for the path of a socket.
        let state = StateFolder::prepare(&root.path().join("state".repeat(30))).unwrap();
        LeaseFile::create(&state.lease())
            .unwrap()
            .write(Term { end: Duration::from_secs(u32::MAX.into()), ..Term::default() })
            .unwrap();
        let poll = Poll::new().unwrap();
        Self {
            pool: new_pool(&poll, &state),
            journal: Journal::open(state.journal()).unwrap().0,
            site: SiteSettings {
                host: "h1".into(),
                tag: WorkerTag::new("", "h1", xce_system::random_id()),
                state,
                runtime: runtime_folder::ensure_runtime(root.path(), None).unwrap(),
                cgroups: None,
                containers: Vec::new(),
                prolog: None,
                epilog: None,
                health_check: None,
                on_stall: None,
                script_timeout: TIMEOUT,
                is_in_allocation: false,
                kill_grace: Duration::from_millis(100),
            },
            owner: None,
            attempt: AttemptId { job: JobId(1), index: 0, number: 1, member: 0 },
            expects_next: false,
            poll,
            events: VecDeque::new(),
            root,
        }
    }

    /// A job that runs in the harness's folder, and unless attached writes to `out` there.
    pub fn spec(&self, command: &[&str], options: &[(&str, &str)]) -> JobSpec {
        let mut spec = JobSpec::command(command).unwrap();
        let defaults = [("cwd", self.root.path().to_str().unwrap()), ("stdout", "out")];
        for (name, value) in defaults.iter().chain(options) {
            spec.options.set(parse_option(name, Some(value.as_bytes())).unwrap());
        }
        spec
    }

    pub fn launch(&mut self, mut spec: JobSpec) {
        let is_attached = spec.options.attach().is_some();
        spec.options.retain(|option| !is_attached || !matches!(option, JobOption::Stdout(_)));
        let (mem, time_limit) = (spec.options.mem(), spec.options.time());
        let (spec, environment) = (spec.into(), xce_system::capture_environment().into());
        let job_launch =
            Arc::new(JobLaunch { spec, environment, ..crate::attempts::tests::job_launch(1) });
        self.attempt.index += 1;
        let launch = Launch {
            inputs: Default::default(),
            attempt: self.attempt,
            assignment: Assignment {
                cpus: 1,
                mem,
                gpus: Vec::new(),
                time_limit,
                membership: None,
                unstarted_attempts: 0,
                gpu_shares: Vec::new(),
                lease: None,
            },
            at: Timestamp::now(),
            segment: self.journal.assign(self.attempt).unwrap(),
            cpus: Vec::new(),
            gpus: Default::default(),
            expects_next: self.expects_next,
            batch: Default::default(),
        };
        self.pool.launch(&self.site, self.owner.clone(), &job_launch, launch).unwrap();
    }

    pub fn shell(&mut self, script: &str, options: &[(&str, &str)]) {
        self.launch(self.spec(&["sh", "-c", script], options));
    }

    pub fn act(&mut self, action: Action) {
        self.pool.send(self.attempt, Command::Act(action));
    }

    pub fn next_event(&mut self) -> PoolEvent {
        let mut events = Events::with_capacity(8);
        loop {
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            if self.poll.poll(&mut events, Some(TIMEOUT)).is_ok() {
                assert!(!events.is_empty(), "no shepherd said anything");
            }
            for event in &events {
                self.events.extend(self.pool.handle_ready(
                    event.token(),
                    event.is_read_closed(),
                    Instant::now(),
                ));
            }
        }
    }

    pub fn end(&mut self) -> (Outcome, Option<String>) {
        loop {
            if let PoolEvent::Notice(_, Notice::Ended { outcome, fault, .. }) = self.next_event() {
                return (outcome, fault);
            }
        }
    }

    pub fn outcome(&mut self) -> Outcome {
        self.end().0
    }

    /// Drops every channel at once, as a killed daemon does, and adopts as the next daemon would.
    pub fn restart(&mut self) -> Entries {
        self.abandon();
        let sockets = Sockets::open(&self.site.state.sockets()).unwrap();
        let mut survivors = survivors::connect_all(&sockets).unwrap();
        let entries = self.entries();
        for (&attempt, entry) in entries.iter().filter(|(_, entry)| entry.outcome.is_none()) {
            let socket = survivors.remove(&entry.shepherd).flatten().unwrap();
            let token = self.pool.adopt(socket, attempt, entry).unwrap();
            self.events.extend(self.pool.handle_ready(token, true, Instant::now()));
        }
        entries
    }

    pub fn abandon(&mut self) {
        self.pool = new_pool(&self.poll, &self.site.state);
    }

    pub fn entries(&self) -> Entries {
        Journal::open(self.site.state.journal()).unwrap().1
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn output(&self) -> String {
        std::fs::read_to_string(self.path("out")).unwrap_or_default()
    }

    pub fn await_lines(&self, count: usize) {
        wait_until(|| self.output().matches('\n').count() >= count);
    }

    /// The numbers that the job has written.
    pub fn pids(&self) -> Vec<Pid> {
        let output = self.output();
        let own = output.lines().filter(|line| !line.starts_with("xce:"));
        own.flat_map(str::split_whitespace).filter_map(|word| word.parse().ok()).collect()
    }

    /// How many entries the runtime folder has, without the spare that a shepherd keeps between
    /// jobs.
    pub fn scratch_entries(&self) -> usize {
        let paths = std::fs::read_dir(&self.site.runtime).unwrap().flatten().map(|it| it.path());
        paths.filter(|path| path.extension().is_none_or(|kind| kind != "spare")).count()
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        self.pool.broadcast(Command::Act(Action::Stop(xce_model::job::StopCause::Superseded)));
        self.pool.close();
    }
}

fn new_pool(poll: &Poll, state: &StateFolder) -> Pool {
    let sockets = Sockets::open(&state.sockets()).unwrap();
    Pool::new(poll.registry().try_clone().unwrap(), 0, sockets, Throttle::from_limits())
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came to hold");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn are_gone(pids: &[Pid]) -> bool {
    processes::all().unwrap().iter().all(|process| process.is_dead || !pids.contains(&process.pid))
}
