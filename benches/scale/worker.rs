//! A stand-in for a worker. It has a real worker's attempt table, and its tasks start no process.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use xce_model::cluster::Timing;
use xce_model::host::Offer;
use xce_model::job::{Ending, Exit, Outcome};
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{
    Action, Hello, Incarnation, Join, Order, Relay, Reply, Request, StepRequest, TaskReport,
    WorkerJoin,
};
use xce_protocol::net::{Frame, FrameKind, LinkError, Outgoing};
use xce_worker::attempts::{AttemptTable, LaunchResult};
use xce_worker::lease::{RENEWALS, RETRY_PAUSE};

/// What all the workers of a crowd have done, and how their tasks behave.
#[derive(Default)]
pub struct Shared {
    pub joined: AtomicU32,
    pub started: AtomicU64,
    pub ended: AtomicU64,
    pub stopped: AtomicU64,
    pub refused_renewals: AtomicU64,
    /// The started members that run their job's command, of which each job has one.
    pub first_members: AtomicU64,
    /// The run time that tasks report, which decides whether the controller prefetches more.
    pub claimed_seconds: AtomicU64,
    /// Each task really lasts for a random time of up to this long.
    pub longest_micros: AtomicU64,
    pub exit_code: AtomicU8,
}

pub struct Worker {
    number: usize,
    offer: Offer,
    is_joined: bool,
    /// The controller has shown that it grants rests.
    may_rest: bool,
    attempts: AttemptTable,
    /// When each running task ends.
    ends: BTreeSet<(Instant, AttemptId)>,
    /// The ranks of each member's step, and the read that waits for their ends.
    steps: BTreeMap<AttemptId, (Range<u32>, Option<u64>)>,
    last_id: u32,
    /// When the next heartbeat is due, unless something is sent before.
    heartbeat_at: Instant,
    renewal_at: Option<Instant>,
    /// The id of the last request for a renewal.
    renewal_id: Option<u32>,
    /// A renewal waits for the end of a rest.
    rest_until: Instant,
    pub outgoing: Vec<Outgoing>,
}

impl Worker {
    pub fn new(number: usize, offer: Offer) -> Self {
        let (attempts, ends, steps, outgoing) = Default::default();
        let heartbeat_at = Instant::now();
        Self {
            number,
            offer,
            is_joined: false,
            may_rest: false,
            attempts,
            ends,
            steps,
            last_id: 0,
            heartbeat_at,
            renewal_at: None,
            renewal_id: None,
            rest_until: heartbeat_at,
            outgoing,
        }
    }

    pub fn join(&mut self, now: Instant) {
        let join = WorkerJoin {
            name: format!("n{}", self.number),
            session: 1,
            incarnation: Incarnation { folder: self.number as u128, boot: 1 },
            offer: self.offer.clone(),
            attempts: self.attempts.handle_join(),
            draining: false,
            unhealthy: None,
            release: "0".into(),
            unadopted: Vec::new(),
            sequence: 0,
        };
        self.send(&Request::Hello(Hello::new(None)), now);
        self.send(&Request::Join(Join::Worker(join)), now);
    }

    pub fn handle_disconnect(&mut self, shared: &Shared) {
        shared.joined.fetch_sub(std::mem::take(&mut self.is_joined).into(), Relaxed);
        (self.renewal_at, self.outgoing) = (None, Vec::new());
        // A rest ends with its connection.
        (self.heartbeat_at, self.rest_until) = (Instant::now(), Instant::now());
    }

    pub fn handle_frame(
        &mut self,
        frame: &Frame,
        shared: &Shared,
        now: Instant,
    ) -> Result<(), LinkError> {
        if frame.kind != FrameKind::Answer {
            self.heartbeat_at = self.heartbeat_at.min(now + Timing::default().heartbeat_period());
            self.rest_until = now;
            let order = self.attempts.handle_order(frame.order().unwrap(), Timestamp::now());
            if let Some(Order::StepRequest { relay, attempt, request, .. }) = order {
                self.handle_step_request(relay, attempt, request, now);
            }
            return Ok(());
        }
        match frame.answer().unwrap() {
            Ok(Reply::Welcome(_)) => {
                (self.is_joined, self.renewal_at) = (true, Some(now));
                shared.joined.fetch_add(1, Relaxed);
            }
            Ok(Reply::Rest(length)) => {
                (self.may_rest, self.rest_until) = (true, now + length);
                self.heartbeat_at = self.heartbeat_at.max(self.rest_until);
            }
            Err(_) if self.renewal_id == Some(frame.id) => {
                self.renewal_at = Some(now + RETRY_PAUSE);
                shared.refused_renewals.fetch_add(1, Relaxed);
            }
            Ok(Reply::Redirect(_)) | Err(_) => return Err(LinkError::Closed),
            Ok(_) => {
                self.attempts.handle_acknowledged(frame.id);
            }
        }
        Ok(())
    }

    /// A step's tasks start at once, and run until they are signalled.
    fn handle_step_request(
        &mut self,
        relay: u64,
        member: AttemptId,
        request: StepRequest,
        now: Instant,
    ) {
        let answer = |relay, reply| Request::Relay(Relay { relay, result: Ok(reply) });
        let ended =
            |rank| TaskReport::Ended { rank, exit: Exit::Code(0), used: Default::default() };
        match request {
            StepRequest::Launch(launch) => {
                let ranks = launch.first_rank..launch.first_rank + launch.tasks.len() as u32;
                let started = ranks.clone().map(|rank| TaskReport::Started { rank, pid: 1 });
                self.send(&answer(relay, Reply::Tasks(started.collect())), now);
                self.steps.insert(member, (ranks, None));
            }
            // The read and the signal may come in either order, and the second of them ends the tasks.
            StepRequest::Read { .. } | StepRequest::Signal { .. } => {
                let is_read = matches!(request, StepRequest::Read { .. });
                if !is_read {
                    self.send(&answer(relay, Reply::Done), now);
                }
                let (ranks, first) = self.steps.get_mut(&member).unwrap();
                if let Some(first) = first.replace(relay) {
                    let reports = Reply::Tasks(ranks.clone().map(ended).collect());
                    self.send(&answer(if is_read { relay } else { first }, reports), now);
                }
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    /// Starts and ends the tasks that are due, and puts what must be sent in `outgoing`.
    pub fn advance(&mut self, shared: &Shared, now: Instant) {
        while self.run_tasks(shared, now) {}
        while self.is_joined
            && let Some(reports) = self.attempts.poll_reports(self.last_id + 1)
        {
            self.send(&Request::Notify(reports), now);
        }
        while let Some(relay) = self.attempts.poll_confirmation() {
            self.send(&Request::Relay(Relay { relay, result: Ok(Reply::Done) }), now);
        }
        if self.next_renewal().is_some_and(|at| at <= now) {
            self.renewal_at = Some(now + Timing::default().lease() / RENEWALS);
            // The renewal does not stand in for the heartbeat that asks for the next rest.
            let heartbeat_at = self.heartbeat_at;
            self.send(&Request::RenewLease(None), now);
            (self.heartbeat_at, self.renewal_id) = (heartbeat_at, Some(self.last_id));
        }
    }

    pub fn send_heartbeat_if_due(&mut self, now: Instant) {
        if self.heartbeat_at <= now {
            let is_idle = self.may_rest && self.attempts.holds_nothing();
            self.send(&if is_idle { Request::Rest(()) } else { Request::Nop(()) }, now);
        }
    }

    pub fn is_joined(&self) -> bool {
        self.is_joined
    }

    pub fn next_heartbeat(&self) -> Instant {
        self.heartbeat_at
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.ends.first().map(|(at, _)| *at).into_iter().chain(self.next_renewal()).min()
    }

    fn next_renewal(&self) -> Option<Instant> {
        self.renewal_at.map(|at| at.max(self.rest_until))
    }

    /// Returns whether a task has ended, which may let a prefetched one start.
    fn run_tasks(&mut self, shared: &Shared, now: Instant) -> bool {
        let (time, longest) = (Timestamp::now(), shared.longest_micros.load(Relaxed));
        self.attempts.launch_waiting(time, |attempt, work| {
            // A member that only holds its slots lasts until it is stopped.
            if work.assignment.membership.as_ref().is_none_or(|it| it.runs_command) {
                self.ends.insert((now + Duration::from_micros(fastrand::u64(..=longest)), attempt));
                shared.first_members.fetch_add(1, Relaxed);
            }
            shared.started.fetch_add(1, Relaxed);
            LaunchResult::Launched
        });
        let mut over = Vec::new();
        while let Some((attempt, action)) = self.attempts.poll_action() {
            // A member may be stopped for a second cause before its end is reported.
            if let Action::Stop(cause) = action
                && over.iter().all(|(other, _)| *other != attempt)
            {
                self.ends.retain(|(_, other)| *other != attempt);
                shared.stopped.fetch_add(1, Relaxed);
                over.push((attempt, Ending::Stopped(cause)));
            }
        }
        while self.ends.first().is_some_and(|(at, _)| *at <= now) {
            over.extend(self.ends.pop_first().map(|(_, attempt)| (attempt, Ending::Finished)));
        }
        let (count, exit) = (over.len(), Some(Exit::Code(shared.exit_code.load(Relaxed))));
        let run_time = Duration::from_secs(shared.claimed_seconds.load(Relaxed));
        for (attempt, ending) in over {
            self.attempts.handle_ended(
                attempt,
                Outcome { exit, run_time, ..Outcome::bare(ending, time) },
                None,
                time,
            );
        }
        while self.attempts.poll_ended().is_some() {}
        shared.ended.fetch_add(count as u64, Relaxed);
        count > 0
    }

    fn send(&mut self, request: &Request, now: Instant) {
        self.last_id += 1;
        self.outgoing.push(Outgoing::request(self.last_id, request).unwrap());
        self.heartbeat_at = self.heartbeat_at.max(now + Timing::default().heartbeat_period());
    }
}
