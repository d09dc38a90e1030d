//! Thousands of workers in one thread, each with a TLS connection.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use rustix::process::{Resource, Rlimit};
use xce_model::host::Offer;
use xce_protocol::net::{AccessFile, Link, LinkError, tls};

use crate::common::harness::Cluster;
use crate::worker::{Shared, Worker};

const LONGEST_REDIAL_MS: u64 = 1000;
/// How many workers are served between two polls. It is small, since a real worker has a thread to
/// itself.
const WORKERS_PER_TURN: usize = 64;
/// How many workers may be between their dial and their welcome. One thread makes all their handshakes, and with more of
/// them it would miss the heartbeats of those that have joined.
const MOST_JOINING: usize = 256;
const LONGEST_PAUSE_MS: u64 = 500;
const LONGEST_POLL: Duration = Duration::from_millis(100);

pub struct Crowd {
    shared: Arc<Shared>,
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Crowd {
    /// Workers of one CPU, whose tasks end as soon as they start.
    pub fn start(cluster: &Cluster, hosts: u32) -> Self {
        Self::offering(
            cluster,
            vec![Offer { cpus: 1, ..Offer::default() }; hosts as usize],
            Shared::default(),
        )
    }

    pub fn offering(cluster: &Cluster, offers: Vec<Offer>, shared: Shared) -> Self {
        let limit = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
            .unwrap();
        let access = worker_access(cluster);
        let (shared, is_over) = (Arc::new(shared), Arc::<AtomicBool>::default());
        let event_loop = EventLoop {
            address: access.resolve().unwrap()[0],
            tls: tls::client_config(&access).unwrap(),
            poll: Poll::new().unwrap(),
            shared: shared.clone(),
            is_over: is_over.clone(),
        };
        Self { shared, is_over, thread: Some(std::thread::spawn(move || event_loop.run(offers))) }
    }

    pub fn joined(&self) -> u32 {
        self.joined.load(Relaxed)
    }

    pub fn tasks_run(&self) -> u64 {
        self.ended.load(Relaxed)
    }
}

pub fn worker_access(cluster: &Cluster) -> AccessFile {
    cluster.ok("access issue --role worker -o workers.access --force");
    AccessFile::read(&cluster.path("workers.access")).unwrap()
}

impl Deref for Crowd {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct EventLoop {
    address: SocketAddr,
    tls: Arc<tls::ClientConfig>,
    poll: Poll,
    shared: Arc<Shared>,
    is_over: Arc<AtomicBool>,
}

struct Endpoint {
    worker: Worker,
    link: Option<Link>,
    /// When the worker next dials, or has something else to do.
    due: Instant,
}

impl EventLoop {
    fn run(mut self, offers: Vec<Offer>) {
        let due = Instant::now();
        let endpoint =
            |(number, offer)| Endpoint { worker: Worker::new(number, offer), link: None, due };
        let mut endpoints = Vec::from_iter(offers.into_iter().enumerate().map(endpoint));
        let mut timers = BTreeSet::from_iter((0..endpoints.len()).map(|number| (due, number)));
        let mut events = Events::with_capacity(WORKERS_PER_TURN);
        let mut joining = BTreeSet::new();
        while !self.is_over.load(Relaxed) {
            let wait = timers.first().map(|(at, _)| at.saturating_duration_since(Instant::now()));
            let _ = self.poll.poll(&mut events, wait.map(|wait| wait.min(LONGEST_POLL)));
            let now = Instant::now();
            let overdue = timers.iter().take_while(|(at, _)| *at <= now).take(WORKERS_PER_TURN);
            let numbers =
                overdue.map(|(_, number)| *number).chain(events.iter().map(|it| it.token().0));
            for number in Vec::from_iter(numbers) {
                let endpoint = &mut endpoints[number];
                timers.remove(&(endpoint.due, number));
                if endpoint.link.is_none() && joining.len() >= MOST_JOINING {
                    endpoint.due = now + Duration::from_millis(fastrand::u64(1..LONGEST_PAUSE_MS));
                } else if self.serve(number, endpoint, now).is_err() {
                    endpoint.worker.handle_disconnect(&self.shared);
                    endpoint.link = None;
                    endpoint.due = now + Duration::from_millis(fastrand::u64(..LONGEST_REDIAL_MS));
                }
                timers.insert((endpoint.due, number));
                if endpoint.link.is_some() && !endpoint.worker.is_joined() {
                    joining.insert(number);
                } else {
                    joining.remove(&number);
                }
            }
        }
    }

    fn serve(
        &self,
        number: usize,
        Endpoint { worker, link, due }: &mut Endpoint,
        now: Instant,
    ) -> Result<(), LinkError> {
        let link = match link {
            Some(link) => link,
            None if *due > now => return Ok(()),
            None => {
                let link = link.insert(Link::dial(self.address, self.tls.clone())?);
                link.register(self.poll.registry(), Token(number))?;
                worker.join(now);
                link
            }
        };
        while let Some(frame) = link.receive()? {
            worker.handle_frame(&frame, &self.shared, now)?;
        }
        worker.advance(&self.shared, now);
        worker.send_heartbeat_if_due(now);
        for frame in worker.outgoing.drain(..) {
            link.send(&frame);
        }
        *due = worker.deadline().into_iter().fold(worker.next_heartbeat(), Instant::min);
        link.flush()
    }
}
