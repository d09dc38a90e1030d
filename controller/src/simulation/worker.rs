//! A worker's machine: its processes and journal, and the daemon that drives the real attempt
//! table.

use std::collections::BTreeMap;
use std::time::Duration;

use xce_model::AttemptId;
use xce_model::gpu::Gpu;
use xce_model::host::Offer;
use xce_model::job::{Ending, Exit, Outcome, StopCause};
use xce_model::units::Size;
use xce_protocol::codec::level::FIRST_LEVEL;
use xce_protocol::message::{
    Action, Fence, Incarnation, Join, Order, Reply, Request, UpdateRequest, Welcome, WorkerJoin,
};
use xce_worker::attempts::{AttemptTable, LaunchResult, Urgency, Work};

use xce_worker::lease::{Lease, Term};

use super::controller::number_at;
use super::network::{End, LinkId, Packet};
use super::{Defect, Event, Node, START, Simulation};

const CPUS: u32 = 3;
/// The request id of an offer, which no batch of reports has.
const OFFER_ID: u32 = u32::MAX;
const LEASE_ID: u32 = u32::MAX - 1;

#[derive(Default)]
pub struct Worker {
    /// The level of the worker program that is installed.
    pub level: u16,
    boot: u128,
    /// The newest fence that was obeyed. It survives a reboot.
    fence: Option<Fence>,
    /// The starts, and the ends with their outcomes. A reboot clears the journal.
    journal: Vec<(AttemptId, Option<Outcome>)>,
    processes: BTreeMap<AttemptId, Process>,
    /// What the shepherds know of the lease.
    lease: Term,
    daemon: Option<Daemon>,
}

struct Process {
    cpus: u32,
    began: Duration,
    ending: Ending,
    /// The epoch that started it, if it may be run again elsewhere.
    requeueable_in: Option<u64>,
    own_lease: Option<Duration>,
}

#[derive(Default)]
struct Daemon {
    session: u128,
    joins: u64,
    attempts: AttemptTable,
    lease: Lease,
    /// When the lease will next be looked at.
    lease_timer: Option<Duration>,
    link: Option<LinkId>,
    is_joined: bool,
    leader: Option<usize>,
    last_id: u32,
}

/// Only a worker of a later level knows its level, and its GPU's model.
fn offer(level: u16) -> Offer {
    let mut offer =
        Offer { cpus: CPUS, mem: Size(1 << 30), gpus: vec![Gpu::named("0")], ..Offer::default() };
    if level > FIRST_LEVEL {
        offer.level = level;
        offer.gpus[0].model = "simulated".into();
    }
    offer
}

impl Worker {
    pub fn is_idle(&self) -> bool {
        self.processes.is_empty()
            && self.daemon.as_ref().is_some_and(|d| d.is_joined && d.attempts.holds_nothing())
    }
}

impl Simulation {
    pub fn add_worker(&mut self) {
        let level = self.installed_level();
        self.workers.push(Worker { level, ..Worker::default() });
        self.start_worker(self.workers.len() - 1);
    }

    pub fn start_worker(&mut self, number: usize) {
        let (worker, time) = (&mut self.workers[number], START + self.now);
        if worker.daemon.is_some() {
            return;
        }
        let mut attempts = AttemptTable::default();
        for (attempt, outcome) in worker.journal.clone() {
            match outcome {
                None => attempts.handle_adopted(attempt, time),
                Some(outcome) => attempts.handle_ended(attempt, outcome, None, time),
            }
        }
        worker.daemon = Some(Daemon { session: self.rng.u128(..), attempts, ..Daemon::default() });
        self.after(Duration::ZERO, Event::Wake(Node::Worker(number)));
    }

    /// Kills the daemon. Its jobs go on, unless the machine reboots.
    pub fn kill_worker(&mut self, number: usize, reboots: bool) {
        let worker = &mut self.workers[number];
        let link = worker.daemon.take().and_then(|daemon| daemon.link);
        if reboots {
            *worker = Worker {
                level: worker.level,
                boot: worker.boot + 1,
                fence: worker.fence,
                ..Worker::default()
            };
        }
        if let Some(link) = link {
            self.hang_up(link, End::Dialler);
        }
        let delay = self.span(0, 8000);
        self.after(delay, Event::Start(Node::Worker(number)));
    }

    /// Dials, or sends the reports that have been gathered.
    pub fn wake_worker(&mut self, number: usize) {
        let any = self.rng.usize(..self.controllers.len());
        let worker = &mut self.workers[number];
        let Some(daemon) = &mut worker.daemon else { return };
        if daemon.link.is_some() {
            return self.notify(number);
        }
        daemon.joins += 1;
        let join = WorkerJoin {
            name: format!("w{number}"),
            session: daemon.session,
            incarnation: Incarnation { folder: number as u128, boot: worker.boot },
            offer: offer(worker.level),
            attempts: daemon.attempts.handle_join(),
            draining: false,
            unhealthy: None,
            release: String::new(),
            unadopted: Vec::new(),
            sequence: daemon.joins,
        };
        let controller = daemon.leader.take().unwrap_or(any);
        let link = self.dial(Node::Worker(number), controller);
        self.daemon(number).link = Some(link);
        self.send(
            link,
            End::Controller,
            Packet::Request(0, Box::new(Request::Join(Join::Worker(join)))),
        );
    }

    fn daemon(&mut self, number: usize) -> &mut Daemon {
        self.workers[number].daemon.as_mut().unwrap()
    }

    fn notify(&mut self, number: usize) {
        while let Daemon { link: Some(link), is_joined: true, attempts, last_id, .. } =
            self.daemon(number)
            && let Some(reports) = attempts.poll_reports(*last_id + 1)
        {
            *last_id += 1;
            let (link, packet) =
                (*link, Packet::Request(*last_id, Box::new(Request::Notify(reports))));
            self.send(link, End::Controller, packet);
        }
    }

    pub fn tell_worker(&mut self, number: usize, link: LinkId, packet: Packet) {
        let worker = &mut self.workers[number];
        let Some(daemon) = worker.daemon.as_mut().filter(|daemon| daemon.link == Some(link)) else {
            return;
        };
        let is_careless = self.defect == Some(Defect::IgnoreFence);
        match packet {
            Packet::Answer(_, Ok(Reply::Welcome(Welcome { fence, .. })))
                if is_careless || !worker.fence.is_some_and(|last| fence.is_behind(last)) =>
            {
                (worker.fence, daemon.is_joined) = (Some(fence), true);
                daemon.lease.handle_joined(self.now);
            }
            Packet::Answer(LEASE_ID, Ok(Reply::Lease(length))) => {
                daemon.lease.handle_granted(length, None)
            }
            Packet::Answer(LEASE_ID, Ok(Reply::OwnLeases { length, shortest })) => {
                daemon.lease.handle_granted(length, Some(shortest))
            }
            Packet::Answer(LEASE_ID, Err(_)) => daemon.lease.handle_refused(self.now),
            Packet::Order(Order::ExtendLease) => daemon.lease.handle_extended(self.now),
            Packet::Answer(OFFER_ID, Ok(Reply::Done)) => {}
            Packet::Answer(id, Ok(Reply::Done)) => {
                let settled = daemon.attempts.handle_acknowledged(id);
                worker.journal.retain(|(attempt, _)| !settled.contains(attempt));
            }
            Packet::Order(Order::ResendOffer) => {
                let request = Request::Update(UpdateRequest::Offer(offer(worker.level)));
                self.send(link, End::Controller, Packet::Request(OFFER_ID, Box::new(request)));
            }
            Packet::Order(order) => {
                self.checks.note_sent(Node::Worker(number), worker.level, &order);
                self.checks.note_order(number, worker.fence.unwrap());
                daemon.lease.handle_order(&order);
                daemon.attempts.handle_order(order, START + self.now);
            }
            other => {
                if let Packet::Answer(_, Ok(Reply::Redirect(elsewhere))) = other {
                    daemon.leader = elsewhere.leader.as_deref().map(number_at);
                }
                (daemon.link, daemon.is_joined) = (None, false);
                daemon.lease.handle_disconnect();
                self.hang_up(link, End::Dialler);
                let pause = self.span(1, 200);
                return self.after(pause, Event::Wake(Node::Worker(number)));
            }
        }
        self.drive(number);
    }

    fn renew_lease(&mut self, number: usize) {
        let now = self.now;
        let Worker { daemon: Some(daemon), lease, .. } = &mut self.workers[number] else {
            return;
        };
        *lease = daemon.lease.poll_term().unwrap_or(*lease);
        let (renewal, due) =
            (daemon.lease.poll_renewal(now).zip(daemon.link), daemon.lease.deadline());
        let new_timer = due.filter(|_| std::mem::replace(&mut daemon.lease_timer, due) != due);
        if let Some((left, link)) = renewal {
            self.send(
                link,
                End::Controller,
                Packet::Request(LEASE_ID, Box::new(Request::RenewLease(left))),
            );
        }
        if let Some(due) = new_timer {
            self.after(due - now, Event::RenewLease(number));
        }
    }

    fn is_frozen(&self, worker: &Worker, process: &Process) -> bool {
        let own = process.own_lease.filter(|_| self.defect != Some(Defect::IgnoreOwnLease));
        let has_no_lease =
            worker.lease.end_for(own) <= self.now && self.defect != Some(Defect::NeverFreeze);
        has_no_lease && process.requeueable_in.is_some()
    }

    /// A process that has been given up is killed at once, though it is reaped only later.
    fn check_one_copy(&mut self) {
        let (mut numbers, mut clash) = (BTreeMap::new(), None);
        for worker in &self.workers {
            for (id, process) in &worker.processes {
                let is_dead = process.ending == Ending::Stopped(StopCause::Superseded);
                if let Some(epoch) =
                    process.requeueable_in.filter(|_| !is_dead && !self.is_frozen(worker, process))
                    && *numbers.entry((epoch, id.job, id.index)).or_insert(id.number) != id.number
                {
                    clash = Some(*id);
                }
            }
        }
        if let Some(id) = clash {
            self.checks.fail(format!("attempt {id} and another of its element run at once"));
        }
    }

    pub fn drive(&mut self, number: usize) {
        let (worker, now) = (&mut self.workers[number], self.now);
        let Some(Daemon { attempts, .. }) = &mut worker.daemon else { return };
        let mut exits = Vec::new();
        while let Some((attempt, action)) = attempts.poll_action() {
            if let (Action::Stop(cause), Some(process)) =
                (action, worker.processes.get_mut(&attempt))
                && process.ending != Ending::Stopped(StopCause::Superseded)
            {
                process.ending = Ending::Stopped(cause);
                exits.push((attempt, 200));
            }
        }
        attempts.launch_waiting(START + now, |attempt, Work { job_launch, assignment, .. }| {
            let requeueable_in =
                job_launch.spec.options.is_requeueable().then(|| worker.fence.unwrap().epoch);
            let process = Process {
                cpus: assignment.cpus,
                began: now,
                ending: Ending::Finished,
                requeueable_in,
                own_lease: assignment.lease,
            };
            worker.processes.insert(attempt, process);
            worker.journal.push((attempt, None));
            let used = worker.processes.values().map(|process| process.cpus).sum();
            self.checks.note_start(
                attempt,
                job_launch,
                worker.fence.unwrap().epoch,
                (used, CPUS),
                now,
            );
            // A member that only holds slots lasts until it is stopped.
            if assignment.membership.as_ref().is_none_or(|membership| membership.runs_command) {
                let longest = match job_launch.spec.options.array() {
                    Some(_) => 20,
                    // These outlast a lease.
                    None if attempt.job.0 % 8 == 0 && attempt.number == 1 => 12_000,
                    None => 1500,
                };
                exits.push((attempt, longest));
            }
            LaunchResult::Launched
        });
        while attempts.poll_ended().is_some() {}
        match attempts.urgency() {
            Some(Urgency::Now) => self.notify(number),
            Some(Urgency::Within(time))
                if worker.daemon.as_ref().is_some_and(|daemon| daemon.is_joined) =>
            {
                self.after(time, Event::Wake(Node::Worker(number)));
            }
            _ => {}
        }
        self.renew_lease(number);
        self.check_one_copy();
        for (attempt, longest) in exits {
            let delay = self.span(1, longest);
            self.after(delay, Event::Exit { worker: number, attempt });
        }
    }

    pub fn exit(&mut self, number: usize, attempt: AttemptId) {
        let worker = &self.workers[number];
        if worker
            .processes
            .get(&attempt)
            .is_some_and(|it| it.ending == Ending::Finished && self.is_frozen(worker, it))
        {
            let has_common_lease = self.now < worker.lease.end;
            self.checks.count(if has_common_lease {
                "jobs frozen by their own leases"
            } else {
                "jobs frozen"
            });
            return self.after(Duration::from_millis(500), Event::Exit { worker: number, attempt });
        }
        let (code, time) = (u8::from(self.one_in(10)), START + self.now);
        let worker = &mut self.workers[number];
        let Some(Process { began, ending, .. }) = worker.processes.remove(&attempt) else { return };
        let (exit, run_time) = (Some(Exit::Code(code)), self.now - began);
        let outcome = Outcome { exit, run_time, ..Outcome::bare(ending, time) };
        worker.journal.push((attempt, Some(outcome.clone())));
        if let Some(daemon) = &mut worker.daemon {
            daemon.attempts.handle_ended(attempt, outcome, None, time);
        }
        self.drive(number);
    }
}
