//! The I/O of a simulated controller's core: its sessions, and a list of what it wants done.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::job::Controlled;
use xce_model::{JobId, Timestamp};
use xce_protocol::message::{
    Answer, Fence, JobControl, JobSub, Join, Order, Reply, Request, StepId, UpdateRequest, Welcome,
};

use super::checks::Applied;
use super::network::{LinkId, Packet};
use crate::commit::{Io, LiveState, PassOutcome, Proposal, RaftRole, SharedScheduler};
use crate::replica::Envelope;
use crate::state::{
    Actor, Command, ControlCommand, Delivery, Digest, Effects, FromHistory, HostConnection,
    Snapshot, SubmitCommand,
};
use crate::store::{Position, Write};

#[allow(clippy::large_enum_variant, reason = "few of them exist at a time")]
pub enum Output {
    Packet(LinkId, Packet),
    Close(LinkId),
    Envelope(String, Envelope),
    Write(Write),
    Snapshot(Position, Box<Snapshot>),
    Fetch(String),
    Pass(Arc<SharedScheduler>, Timestamp),
    Applied(Applied),
}

pub struct Session {
    pub term: u64,
    pub worker: Option<HostConnection>,
}

#[derive(Default)]
pub struct SimulatedIo {
    pub outputs: Vec<Output>,
    pub sessions: BTreeMap<LinkId, Session>,
    pub is_full: bool,
    passes: u64,
}

impl SimulatedIo {
    fn link_of(&self, host: &str) -> Option<LinkId> {
        let is_its = |session: &Session| session.worker.as_ref().is_some_and(|w| w.host == host);
        self.sessions.iter().find(|(_, session)| is_its(session)).map(|(&link, _)| link)
    }

    /// What the vcpus would make of a request that changes something.
    pub fn proposal(&self, link: LinkId, request: Request, live: &LiveState) -> Proposal {
        let user = "ann".to_owned();
        // There is no history here, so a job that has left memory is one that has been purged.
        let look_up_evicted = |ids: Vec<JobId>| FromHistory {
            jobs: ids
                .into_iter()
                .filter(|&id| live.state.job(id).is_none())
                .map(|id| (id, None))
                .collect(),
            ..FromHistory::default()
        };
        Proposal::Command(match request {
            Request::ControllerControl(control) => return Proposal::Controllers(control),
            Request::Join(Join::Worker(join)) => Command::Join(join),
            Request::Notify(reports) => {
                Command::Reports { from: self.sessions[&link].worker.clone().unwrap(), reports }
            }
            Request::Update(UpdateRequest::Offer(offer)) => {
                Command::Offer { from: self.sessions[&link].worker.clone().unwrap(), offer }
            }
            Request::JobSub(JobSub { key, environment, jobs, .. }) => {
                Command::Submit(SubmitCommand {
                    affiliation: Default::default(),
                    user,
                    key,
                    environment_id: Digest::of(&environment),
                    environment: Arc::new(environment),
                    from_history: look_up_evicted(
                        jobs[0].options.dependencies().map(|(_, on)| on.job).collect(),
                    ),
                    jobs: jobs.into_iter().map(Arc::new).collect(),
                    placements: Vec::new(),
                    unamended: Default::default(),
                })
            }
            Request::JobControl(JobControl { key, verb, jobs, only_states }) => {
                let from_history = look_up_evicted(jobs.iter().map(|target| target.job).collect());
                let (actor, key) = (Actor { user, admin: true }, Some(key));
                Command::Control(ControlCommand {
                    affiliation: Default::default(),
                    reviews: Default::default(),
                    actor,
                    key,
                    verb,
                    jobs,
                    only_states,
                    from_history,
                })
            }
            other => unreachable!("nobody sends {other:?}"),
        })
    }
}

impl Io for SimulatedIo {
    type Caller = (LinkId, u32);

    fn answer(&mut self, (link, id): Self::Caller, answer: Answer) {
        self.outputs.push(Output::Packet(link, Packet::Answer(id, answer)));
    }

    fn welcome(
        &mut self,
        caller: Self::Caller,
        connection: &HostConnection,
        live: &LiveState,
    ) -> bool {
        let fence =
            Fence { cluster: 1, epoch: live.state.cluster().epoch(), term: live.applied.term };
        let (job_certificate, job_key) = Default::default();
        self.answer(caller, Ok(Reply::Welcome(Welcome { fence, job_certificate, job_key })));
        self.hang_up(&connection.host);
        let session = self.sessions.get_mut(&caller.0);
        session.map(|session| session.worker = Some(connection.clone())).is_some()
    }

    fn order(&mut self, host: &str, order: Order, _: &LiveState) {
        let packet = |to| Output::Packet(to, Packet::Order(order));
        self.outputs.extend(self.link_of(host).map(packet));
    }

    fn hang_up(&mut self, host: &str) {
        if let Some(link) = self.link_of(host) {
            self.sessions.remove(&link);
            self.outputs.push(Output::Close(link));
        }
    }

    fn answer_once_confirmed(
        &mut self,
        caller: Self::Caller,
        controlled: Controlled,
        _: Vec<Delivery>,
    ) {
        self.answer(caller, Ok(Reply::Controlled(controlled)));
    }

    fn applied(&mut self, live: &LiveState, effects: &mut Effects) {
        self.outputs.push(Output::Applied(Applied::new(live, effects)));
    }

    fn role_changed(&mut self, live: &LiveState) {
        if matches!(live.role, RaftRole::Follower(_)) {
            self.outputs.extend(std::mem::take(&mut self.sessions).into_keys().map(Output::Close));
        }
    }

    fn elected(&mut self, _: u64) {}

    fn send(&mut self, address: &str, envelope: Envelope) {
        self.outputs.push(Output::Envelope(address.into(), envelope));
    }

    fn write(&mut self, write: Write) {
        self.outputs.push(Output::Write(write));
    }

    fn snapshot(&mut self, position: Position, stored: Snapshot) {
        self.outputs.push(Output::Snapshot(position, stored.into()));
    }

    fn fetch(&mut self, address: String) {
        self.outputs.push(Output::Fetch(address));
    }

    /// Every third pass is made as if by another thread.
    fn pass(&mut self, scheduler: &Arc<SharedScheduler>, now: Timestamp) -> Option<PassOutcome> {
        self.passes += 1;
        if !self.passes.is_multiple_of(3) {
            return Some(scheduler.pass(now));
        }
        self.outputs.push(Output::Pass(scheduler.clone(), now));
        None
    }

    fn has_external_scheduler(&self) -> bool {
        false
    }

    fn is_awaited(&self, _: JobId) -> bool {
        true
    }

    fn is_attended(&self, _: StepId) -> bool {
        true
    }

    fn has_room(&self) -> bool {
        !self.is_full
    }

    fn is_history_behind(&self) -> bool {
        false
    }
}
