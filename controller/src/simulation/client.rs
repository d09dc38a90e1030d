//! Clients. Each has one request at a time, and repeats it until a leader answers.

use std::time::Duration;

use xce_model::fault::FaultKind;
use xce_model::job::{Environment, JobOption, JobSpec, parse_option};
use xce_protocol::message::{
    ControllerControl, JobControl, JobSub, JobVerb, Query, Reply, Request, RequestKey,
};

use super::controller::{candidate, number_at};
use super::network::{End, LinkId, Packet};
use super::{Defect, Event, Fault, Node, Simulation};

/// The delay that some jobs ask for.
pub const BEGIN_DELAY: Duration = Duration::from_secs(4);
const MOST_CONTROLLERS: usize = 8;

#[derive(Default)]
pub struct Client {
    /// The open link, with the controller that it leads to.
    link: Option<(LinkId, usize)>,
    leader: Option<usize>,
    sequence: u64,
    request: Option<Request>,
    /// The newest event that anyone had read when the request was first sent.
    horizon: u64,
    is_waiting: bool,
}

impl Client {
    pub fn is_idle(&self) -> bool {
        self.request.is_none()
    }
}

impl Simulation {
    pub fn add_client(&mut self) {
        self.after(Duration::ZERO, Event::Wake(Node::Client(self.clients.len())));
        self.clients.push(Client::default());
    }

    pub fn wake_client(&mut self, number: usize) {
        if self.clients[number].is_idle() {
            if self.is_calm {
                return;
            }
            self.clients[number].sequence += 1;
            self.clients[number].request = Some(self.invent(number));
            self.clients[number].horizon = self.checks.newest_read(self.epoch);
        }
        // After a recovery, clients are given the new cluster's addresses alone.
        let is_known = |number: &usize| self.controllers[*number].epoch == self.epoch;
        let known: Vec<_> = (0..self.controllers.len()).filter(is_known).collect();
        let (any, client) = (self.pick(&known), &mut self.clients[number]);
        let (link, controller) = match client.link.filter(|(_, at)| known.contains(at)) {
            Some(open) => open,
            None => {
                let controller =
                    client.leader.take().filter(|at| known.contains(at)).unwrap_or(any);
                (self.dial(Node::Client(number), controller), controller)
            }
        };
        let client = &mut self.clients[number];
        client.link = Some((link, controller));
        let mut request = client.request.clone().unwrap();
        if let (Request::JobSub(again), Some(Defect::ForgetKeys)) = (&mut request, self.defect) {
            again.key.session = self.rng.u128(..);
        }
        self.send(link, End::Controller, Packet::Request(1, Box::new(request)));
        self.clients[number].is_waiting = true;
    }

    fn invent(&mut self, number: usize) -> Request {
        let sequence = self.clients[number].sequence;
        let key = RequestKey { session: number as u128, sequence, oldest_open: sequence };
        let recent = self.checks.recent_job(self.rng.usize(..4));
        let administers = number == 0 && self.faults.contains(&Fault::Members);
        match (self.rng.u8(..20), recent) {
            (0..=1, _) if administers => Request::ControllerControl(self.invent_change()),
            (2, Some(job)) => {
                let verb = self.pick(&[JobVerb::Cancel, JobVerb::Requeue]);
                Request::JobControl(JobControl {
                    key,
                    verb,
                    jobs: vec![job.into()],
                    only_states: Vec::new(),
                })
            }
            (3..=13, _) => Request::Get(Query::Events { after: None, wait: false }),
            _ => {
                let (name, other) =
                    (format!("{number}-{sequence}"), recent.map(|id| id.to_string()));
                let (none, begin) = (("comment", ""), format!("+{}s", BEGIN_DELAY.as_secs()));
                let after = other.as_deref().map_or(none, |id| ("after-any", id));
                let hosts = self.workers.len().to_string();
                let parallel = self.pick(&[("nodes", &*hosts), ("tasks", "2"), ("tasks", "2:4")]);
                let per_host = self.pick(&[("mem-per-node", "1M"), ("gpus-per-node", "1")]);
                let options = [
                    ("cwd", "/"),
                    ("name", &name),
                    self.pick(&[none, none, none, ("array", "1-24"), ("array", "1-6%2")]),
                    self.pick(&[
                        none,
                        none,
                        none,
                        ("cpus", "2"),
                        ("resource", "licence"),
                        parallel,
                        per_host,
                    ]),
                    self.pick(&[
                        none,
                        none,
                        ("retries", "1"),
                        ("no-requeue", ""),
                        ("begin", &begin),
                        after,
                    ]),
                ];
                let mut spec = JobSpec::command(["job"]).unwrap();
                let parse =
                    |(name, value): (_, &str)| parse_option(name, Some(value.as_bytes())).unwrap();
                spec.options.extend(options.map(parse));
                // One wait is shorter than the cluster's, and one is longer.
                let wait = [Some(2), None, Some(2), None, Some(8), None][sequence as usize % 6];
                spec.options.extend(wait.map(Duration::from_secs).map(JobOption::HostLostAfter));
                self.checks.note_submitted(name, self.now);
                Request::JobSub(JobSub {
                    key,
                    environment: Environment::default(),
                    jobs: vec![spec],
                    dry_run: false,
                })
            }
        }
    }

    fn invent_change(&mut self) -> ControllerControl {
        let count = self.controllers.len();
        let name = candidate(self.rng.usize(..count)).name;
        match self.rng.u8(..3) {
            0 if count < MOST_CONTROLLERS => ControllerControl::Add(candidate(count)),
            1 => ControllerControl::Remove { name },
            _ => ControllerControl::Lead { name },
        }
    }

    pub fn tell_client(&mut self, number: usize, link: LinkId, packet: Packet) {
        let client = &mut self.clients[number];
        let Some((_, controller)) = client.link.filter(|(open, _)| *open == link) else { return };
        let was_waiting = std::mem::take(&mut client.is_waiting);
        let pause = match packet {
            Packet::Answer(_, Err(fault))
                if matches!(fault.kind, FaultKind::Again | FaultKind::NoSpace) =>
            {
                50
            }
            Packet::Answer(_, Ok(Reply::Redirect(redirect))) => {
                (client.link, client.leader) = (None, redirect.leader.as_deref().map(number_at));
                20
            }
            Packet::Answer(_, answer) => {
                let (request, horizon) = (client.request.take().unwrap(), client.horizon);
                if let Ok(reply) = answer {
                    self.note_reply(controller, &request, reply, horizon);
                }
                400
            }
            _ => {
                client.link = None;
                20
            }
        };
        if was_waiting {
            let pause = self.span(0, pause);
            self.after(pause, Event::Wake(Node::Client(number)));
        }
    }

    fn note_reply(&mut self, controller: usize, request: &Request, reply: Reply, horizon: u64) {
        let epoch = self.controllers[controller].epoch;
        match (request, reply) {
            _ if epoch != self.epoch => {}
            (Request::JobSub(submission), Reply::Submitted(submitted)) => {
                self.checks.note_acknowledged(submitted.ids[0], submission.jobs[0].name());
            }
            (_, Reply::Events { newest, .. }) => self.checks.note_read(epoch, newest, horizon),
            (Request::ControllerControl(ControllerControl::Add(new)), _) => {
                let id = self.checks.member_named(epoch, &new.name);
                self.checks.count("controllers added");
                self.add_controller(id, self.checks.level(epoch));
            }
            _ => {}
        }
    }
}
