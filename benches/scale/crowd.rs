//! Thousands of workers in one thread. Each has a TLS connection and a real worker's attempt table,
//! and its tasks end as soon as they start.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use rustix::process::{Resource, Rlimit};
use xce_model::Timestamp;
use xce_model::cluster::Timing;
use xce_model::host::Offer;
use xce_model::job::{Ending, Exit, Outcome};
use xce_protocol::message::{Hello, Incarnation, Join, Reply, Request, WorkerJoin};
use xce_protocol::net::{AccessFile, FrameKind, Link, LinkError, Outgoing, tls};
use xce_worker::attempts::{AttemptTable, LaunchResult};

const LONGEST_REDIAL_MS: u64 = 1000;
/// How many workers are served between two polls. It is small, since a real worker has a thread to
/// itself.
const WORKERS_PER_TURN: usize = 64;

#[derive(Default)]
struct Counters {
    joined: AtomicU32,
    tasks: AtomicU64,
    claimed_seconds: AtomicU64,
    is_over: AtomicBool,
}

pub struct Crowd {
    counters: Arc<Counters>,
    thread: Option<JoinHandle<()>>,
}

impl Crowd {
    pub fn start(access: &Path, hosts: u32) -> Self {
        let limit = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
            .unwrap();
        let (access, counters) = (AccessFile::read(access).unwrap(), Arc::<Counters>::default());
        let event_loop = EventLoop {
            address: access.resolve().unwrap()[0],
            tls: tls::client_config(&access).unwrap(),
            poll: Poll::new().unwrap(),
            counters: counters.clone(),
        };
        Self { counters, thread: Some(std::thread::spawn(move || event_loop.run(hosts as usize))) }
    }

    pub fn joined(&self) -> u32 {
        self.counters.joined.load(Relaxed)
    }

    /// Sets the run time that tasks report, which decides whether the controller prefetches more.
    pub fn claim_run_time(&self, seconds: u64) {
        self.counters.claimed_seconds.store(seconds, Relaxed);
    }

    pub fn tasks_run(&self) -> u64 {
        self.counters.tasks.load(Relaxed)
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.counters.is_over.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct EventLoop {
    address: SocketAddr,
    tls: Arc<tls::ClientConfig>,
    poll: Poll,
    counters: Arc<Counters>,
}

struct Worker {
    number: usize,
    link: Option<Link>,
    is_joined: bool,
    attempts: AttemptTable,
    last_id: u32,
    /// When the worker next dials, or sends a heartbeat unless it has sent something since.
    due: Instant,
}

impl EventLoop {
    fn run(mut self, hosts: usize) {
        let due = Instant::now();
        let worker = |number| Worker {
            number,
            link: None,
            is_joined: false,
            attempts: AttemptTable::default(),
            last_id: 0,
            due,
        };
        let mut workers = Vec::from_iter((0..hosts).map(worker));
        let mut timers = BTreeSet::from_iter((0..hosts).map(|number| (due, number)));
        let mut events = Events::with_capacity(WORKERS_PER_TURN);
        while !self.counters.is_over.load(Relaxed) {
            let wait = timers.first().map(|(at, _)| at.saturating_duration_since(Instant::now()));
            let _ = self.poll.poll(&mut events, wait);
            let now = Instant::now();
            let overdue = timers.iter().take_while(|(at, _)| *at <= now).take(WORKERS_PER_TURN);
            let numbers =
                overdue.map(|(_, number)| *number).chain(events.iter().map(|it| it.token().0));
            for number in Vec::from_iter(numbers) {
                let worker = &mut workers[number];
                timers.remove(&(worker.due, number));
                if worker.step(&self, now).is_err() {
                    self.counters
                        .joined
                        .fetch_sub(std::mem::take(&mut worker.is_joined).into(), Relaxed);
                    worker.link = None;
                    worker.due = now + Duration::from_millis(fastrand::u64(..LONGEST_REDIAL_MS));
                }
                timers.insert((worker.due, number));
            }
        }
    }
}

impl Worker {
    fn step(&mut self, event_loop: &EventLoop, now: Instant) -> Result<(), LinkError> {
        match (&self.link, self.due <= now) {
            (None, false) => return Ok(()),
            (None, true) => self.dial(event_loop, now)?,
            (Some(_), true) => self.send(&Request::Nop(()), now),
            (Some(_), false) => {}
        }
        while let Some(frame) = self.link().receive()? {
            if frame.kind != FrameKind::Answer {
                self.attempts.handle_order(frame.order().unwrap(), Timestamp::now());
                continue;
            }
            match frame.answer().unwrap() {
                Ok(Reply::Welcome(_)) => {
                    self.is_joined = true;
                    event_loop.counters.joined.fetch_add(1, Relaxed);
                }
                Ok(Reply::Redirect(_)) | Err(_) => return Err(LinkError::Closed),
                Ok(_) => {
                    self.attempts.handle_acknowledged(frame.id);
                }
            }
        }
        let run_time = Duration::from_secs(event_loop.counters.claimed_seconds.load(Relaxed));
        event_loop.counters.tasks.fetch_add(self.run_tasks(run_time), Relaxed);
        while self.is_joined
            && let Some(reports) = self.attempts.poll_reports(self.last_id + 1)
        {
            self.send(&Request::Notify(reports), now);
        }
        self.link().flush()
    }

    fn dial(&mut self, event_loop: &EventLoop, now: Instant) -> Result<(), LinkError> {
        let link = self.link.insert(Link::dial(event_loop.address, event_loop.tls.clone())?);
        link.register(event_loop.poll.registry(), Token(self.number))?;
        let join = WorkerJoin {
            name: format!("n{}", self.number),
            session: 1,
            incarnation: Incarnation { folder: self.number as u128, boot: 1 },
            offer: Offer { cpus: 1, ..Offer::default() },
            attempts: self.attempts.handle_join(),
            draining: false,
            unhealthy: None,
            release: "0".into(),
            unadopted: Vec::new(),
            sequence: 0,
        };
        self.send(&Request::Hello(Hello::new(None)), now);
        self.send(&Request::Join(Join::Worker(join)), now);
        Ok(())
    }

    /// Starts and ends every waiting task, and returns how many there were.
    fn run_tasks(&mut self, run_time: Duration) -> u64 {
        let (time, mut count) = (Timestamp::now(), 0);
        loop {
            let mut launched = Vec::new();
            self.attempts.launch_waiting(time, |attempt, _| {
                launched.push(attempt);
                LaunchResult::Launched
            });
            while self.attempts.poll_ended().is_some() {}
            if launched.is_empty() {
                return count;
            }
            for attempt in launched {
                let outcome = Outcome {
                    exit: Some(Exit::Code(0)),
                    run_time,
                    ..Outcome::bare(Ending::Finished, time)
                };
                self.attempts.handle_ended(attempt, outcome, None, time);
                count += 1;
            }
        }
    }

    fn send(&mut self, request: &Request, now: Instant) {
        self.last_id += 1;
        let frame = Outgoing::request(self.last_id, request).unwrap();
        self.link().send(&frame);
        self.due = now + Timing::default().heartbeat_period();
    }

    fn link(&mut self) -> &mut Link {
        self.link.as_mut().expect("it has dialled")
    }
}
