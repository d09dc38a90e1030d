//! One peer's conversation: its greeting, its rights, and its requests that wait.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::Role;
use xce_model::users::UsersConf;
use xce_model::{JobId, Timestamp};
use xce_protocol::codec::DecodeError;
use xce_protocol::message::{
    Answer, Forward, Greeting, Hello, Opcode, RELEASE, Reply, Request, VERSION,
};
use xce_protocol::net::{Frame, FrameKind, version_mismatch};

use super::backup::Download;
use super::parked::Trigger;
use super::{Context, Handled, Shared, Step};
use crate::commit::{Clock, Proposal, Standing};
use crate::daemon::Event;
use crate::hooks::submit::{self, Screening};
use crate::net::{Call, Item, Peer, Place, WaitingRoom};
use crate::state::{Actor, Command};

/// Relays that one peer may have open. Each can come back with a chunk of output. A set
/// has one or two for each of its hosts, with smaller chunks, and is not held to this.
const MOST_RELAYS: usize = 256;

#[derive(Default)]
pub struct Session {
    is_greeted: bool,
    /// The term in which it was greeted. Nothing that it asks for is done in a later one.
    pub(super) term: u64,
    pub(super) download: Option<Download>,
    /// The user that it acts as, if it is a client or a job.
    actor: Option<Actor>,
    /// The job that it is, and must still be live.
    pub(super) job: Option<JobId>,
    /// A copy, so that a submission need not wait for the state's lock.
    pub(super) limits: UsersConf,
    /// The end of the latest certificate that it has, or has been sent.
    pub(super) renewed_until: Option<Timestamp>,
    /// Why it has been dismissed.
    refusal: Option<Fault>,
    /// It is over its user's rate by this much.
    pub(super) rest: Option<Duration>,
    waiting: BTreeMap<u32, Waiting>,
    relays: usize,
    /// For an API server, by user.
    waiting_rooms: BTreeMap<String, WaitingRoom>,
}

struct Waiting {
    call: Call,
    request: Request,
    on: Awaited,
    _place: Option<Place>,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    Trigger(Trigger),
    Relay(u64),
}

impl Session {
    pub(super) fn take(&mut self, shared: &Arc<Shared>, peer: &Arc<Peer>, item: Item) {
        let mut context = Context { shared, peer, session: self, request: 0, claims: None };
        match item {
            Item::Frame(frame) => context.receive(&frame),
            Item::Recheck(id) => {
                if let Some(waiting) = context.stop_waiting(id) {
                    context.run(waiting.call, waiting.request);
                }
            }
            Item::Relayed { id, relay, result } => {
                let current =
                    context.session.waiting.get(&id).is_some_and(|w| w.on == Awaited::Relay(relay));
                if let Some(waiting) = current.then(|| context.stop_waiting(id)).flatten() {
                    waiting.call.answer(&result);
                }
            }
            Item::Review => context.review(),
            Item::Closed => context.close(),
        }
    }
}

impl Context<'_> {
    fn receive(&mut self, frame: &Frame) {
        let call = Call::new(self.peer, frame);
        let rate = self.session.limits.max_request_rate;
        self.session.rest = self.peer.seat.get().and_then(|seat| seat.charge(rate));
        match self.decode(frame) {
            Ok(request) => self.run(call, request),
            Err(fault) if !self.session.is_greeted => self.turn_away(call, &Err(fault)),
            Err(fault) => call.answer(&Err(fault)),
        }
    }

    fn turn_away(&self, call: Call, why: &Answer) {
        call.answer(why);
        self.peer.dismiss(why);
    }

    fn decode(&self, frame: &Frame) -> Result<Request, Fault> {
        if frame.version != VERSION {
            return Err(version_mismatch(frame.version, VERSION));
        }
        let FrameKind::Request(number) = frame.kind else {
            return Err(FaultKind::Invalid.because("only requests can be sent to a controller"));
        };
        let opcode = Opcode::from_number(number).ok_or_else(|| {
            FaultKind::Unsupported.because(format!("opcode {number} is unknown to XCE {RELEASE}"))
        })?;
        let (name, role) = (opcode.name(), self.peer.identity.role);
        if !self.session.is_greeted && !matches!(opcode, Opcode::Hello | Opcode::ControllerStatus) {
            return Err(FaultKind::Invalid.because(format!("{name} came before hello")));
        }
        if !opcode.allows(role) {
            return Err(FaultKind::Denied.because(format!("the {role} role may not send {name}")));
        }
        if self.session.waiting.contains_key(&frame.id) {
            return Err(FaultKind::Invalid.because(format!("request {} is still open", frame.id)));
        }
        Request::decode(opcode, &frame.body).map_err(|error| undecodable(opcode, &error))
    }

    /// Gives the session the rights of a forwarded request's token, for that request alone.
    fn unwrap(&mut self, forward: &Forward) -> Result<Request, Fault> {
        let claims = self.claims.insert(self.check_token(&forward.token)?);
        if !claims.admin {
            self.shared.shares.admit(&claims.user, self.session.limits.max_request_rate)?;
        }
        self.session.actor = Some(Actor { user: claims.user.clone(), admin: claims.admin });
        super::apiservers::unwrap(forward)
    }

    fn run(&mut self, call: Call, request: Request) {
        let Request::Forward(forward) = &request else {
            return self.carry_out(call, request, None);
        };
        match self.unwrap(forward) {
            Ok(inner) => self.carry_out(call, inner, Some(request)),
            Err(fault) => call.answer(&Err(fault)),
        }
        (self.session.actor, self.claims) = (None, None);
    }

    /// A request that waits is kept in its `wrapper`, so that its token is checked again.
    fn carry_out(&mut self, mut call: Call, request: Request, wrapper: Option<Request>) {
        let kept = request.may_wait().then(|| wrapper.unwrap_or_else(|| request.clone()));
        let opcode = request.opcode();
        self.request = call.id();
        let step = catch_unwind(AssertUnwindSafe(|| {
            self.session.refusal.clone().map_or(Ok(()), Err)?;
            self.check_lease(opcode)?;
            self.check_job()?;
            self.handle(request)
        }));
        let step = step.unwrap_or_else(|_| {
            Err(FaultKind::Internal.because("the request hit a bug in the controller"))
        });
        let mut place = None;
        let step = step.and_then(|step| {
            if matches!(step, Step::Park { .. } | Step::Relay { .. }) {
                place = self.place_to_wait()?;
            }
            Ok(step)
        });
        match (step, kept) {
            (Err(fault), _) if !self.session.is_greeted => self.turn_away(call, &Err(fault)),
            (Ok(Step::Reply(reply)), _) if !self.session.is_greeted => {
                self.turn_away(call, &Ok(reply))
            }
            (Err(fault), _) => call.answer(&Err(fault)),
            (Ok(Step::Reply(reply)), _) => {
                call.answer(&Ok(reply));
                if opcode == Opcode::Shutdown {
                    let _ = self.shared.daemon.send(Event::Shutdown);
                }
            }
            (Ok(Step::Propose(proposal)), _) => {
                self.shared.propose(proposal, Some(call), self.session.term);
            }
            (Ok(Step::Screen(user, submission)), _) => {
                let screening = Screening { submission, call, term: self.session.term };
                submit::enqueue(self.shared, user, screening);
            }
            (Ok(Step::Record(deed, reply)), _) => {
                call.prepared = Some(reply.into());
                self.shared.propose(
                    Proposal::Command(Command::Audited(deed)),
                    Some(call),
                    self.session.term,
                );
            }
            (Ok(Step::Park { trigger, seen }), Some(request)) => {
                self.shared.parked.park(trigger, seen, self.peer, call.id());
                self.session.waiting.insert(
                    call.id(),
                    Waiting { call, request, on: Awaited::Trigger(trigger), _place: place },
                );
            }
            (Ok(Step::Relay { host, order }), Some(request))
                if self.session.relays < MOST_RELAYS || opcode == Opcode::RunTasks =>
            {
                let relay = self.shared.workers.relay(&host, self.peer, call.id(), order);
                self.session.relays += 1;
                self.session.waiting.insert(
                    call.id(),
                    Waiting { call, request, on: Awaited::Relay(relay), _place: place },
                );
            }
            (Ok(Step::Park { .. } | Step::Relay { .. }), _) => {
                call.answer(&Err(
                    FaultKind::Again.because("too many requests are waiting for output")
                ));
            }
        }
    }

    /// On an API server's connection, one user must leave relays for the others.
    fn place_to_wait(&mut self) -> Result<Option<Place>, Fault> {
        let Some(claims) = self.claims.as_ref().filter(|claims| !claims.admin) else {
            return self.peer.seat.get().map(|seat| seat.place_to_wait()).transpose();
        };
        let room = self.session.waiting_rooms.entry(claims.user.clone()).or_default();
        room.enter(MOST_RELAYS / 2).map(Some)
    }

    fn stop_waiting(&mut self, id: u32) -> Option<Waiting> {
        let waiting = self.session.waiting.remove(&id)?;
        match waiting.on {
            Awaited::Trigger(trigger) => self.shared.parked.remove(trigger, self.peer, id),
            Awaited::Relay(relay) => {
                self.session.relays -= 1;
                self.shared.workers.abandon(relay);
            }
        }
        Some(waiting)
    }

    pub(super) fn withdraw(&mut self, id: u32) -> Handled {
        if let Some(waiting) = self.stop_waiting(id) {
            waiting.call.answer(&Err(FaultKind::Withdrawn.because("the request was withdrawn")));
        }
        Ok(Step::Reply(Reply::Done))
    }

    fn review(&mut self) {
        if !self.session.is_greeted || self.session.refusal.is_some() {
            return;
        }
        let world = self.shared.world.read();
        self.session.limits = world.state.conf().users;
        self.session.refusal = self.check_standing(&world).err();
        drop(world);
        if let Some(fault) = &self.session.refusal {
            tracing::info!("closing the connection from {}: {fault}", self.peer.address);
            return self.peer.dismiss(&Err(fault.clone()));
        }
        self.renew_if_due();
        let lapsed =
            self.session.waiting.iter().filter_map(|(&id, waiting)| match &waiting.request {
                Request::Forward(forward) => Some((id, self.check_token(&forward.token).err()?)),
                _ => None,
            });
        for (id, fault) in lapsed.collect::<Vec<_>>() {
            self.stop_waiting(id).into_iter().for_each(|it| it.call.answer(&Err(fault.clone())));
        }
    }

    fn close(&mut self) {
        while let Some(&id) = self.session.waiting.keys().next() {
            self.stop_waiting(id);
        }
        self.shared.apiservers.detach(self.peer);
        if let Some(name) = self.shared.external.detach(self.peer) {
            tracing::info!("the scheduler {name} has left, and the built-in one takes over");
            self.shared.propose(Proposal::Command(Command::Tick), None, self.session.term);
        }
        if let Some(connection) = self.shared.workers.detach(self.peer) {
            tracing::info!("host {} has disconnected", connection.host);
            let command = Command::Disconnected(connection);
            self.shared.propose(Proposal::Command(command), None, self.session.term);
        }
    }

    pub(super) fn hello(&mut self, hello: &Hello) -> Handled {
        if self.session.is_greeted {
            return Err(FaultKind::Invalid.because("hello came twice"));
        }
        self.peer.set_level(hello.level);
        let identity = &self.peer.identity;
        let world = self.shared.world.read();
        // A lone controller may be reached by addresses of which it knows nothing.
        let members = world.state.cluster().members();
        if members.by_id.len() > 1 {
            self.peer.tell(&Ok(Reply::Controllers(members.addresses())));
        }
        self.session.term = match &world.standing {
            Standing::Leads { term, .. } => *term,
            // A new leader may need this one to catch up before it can commit anything.
            Standing::Follows(_) if identity.role == Role::Controller => 0,
            Standing::Follows(elsewhere) => {
                return Ok(Step::Reply(Reply::Redirect(elsewhere.clone())));
            }
        };
        let mut name = identity.name.clone().unwrap_or_default();
        if identity.role == Role::Job {
            world.check_current(Clock::read().uptime)?;
            let token = hello.token.filter(|&token| self.shared.tokens.is_genuine(token));
            let denied = || {
                FaultKind::Denied
                    .because("this access file works only in a job, with its XCE_JOB_TOKEN")
            };
            let id = token.ok_or_else(denied)?.job;
            name = world
                .state
                .job(id)
                .filter(|job| job.ended_at.is_none())
                .ok_or_else(|| job_over(id))?
                .user
                .to_string();
            self.session.job = Some(id);
        }
        let (role, admin) = (identity.role, identity.admin && identity.role == Role::Client);
        self.check_standing(&world)?;
        let (timing, limits) = (world.state.conf().timing, world.state.conf().users);
        drop(world);
        let is_user = matches!(role, Role::Client | Role::Job);
        if is_user && !admin {
            let _ = self.peer.seat.set(self.shared.shares.seat(&name, limits.max_connections)?);
        }
        self.session.actor = is_user.then(|| Actor { user: name.clone(), admin });
        (self.session.is_greeted, self.session.limits) = (true, limits);
        self.renew_if_due();
        Ok(Step::Reply(Reply::Hello(Greeting { role, name, admin, timing })))
    }

    /// A controller that may have been deposed answers nothing from its state.
    fn check_lease(&self, opcode: Opcode) -> Result<(), Fault> {
        match opcode.needs_lease(self.peer.identity.role) {
            true => self.shared.world.read().check_current(Clock::read().uptime),
            false => Ok(()),
        }
    }

    fn check_job(&self) -> Result<(), Fault> {
        let is_live =
            |id| self.shared.world.read().state.job(id).is_some_and(|job| job.ended_at.is_none());
        self.session.job.filter(|&id| !is_live(id)).map_or(Ok(()), |id| Err(job_over(id)))
    }

    pub(super) fn actor(&self) -> Result<&Actor, Fault> {
        let role = self.peer.identity.role;
        self.session
            .actor
            .as_ref()
            .ok_or_else(|| FaultKind::Denied.because(format!("the {role} role acts for no user")))
    }

    pub(super) fn as_admin(&self) -> Result<(), Fault> {
        match self.actor()?.admin {
            true => Ok(()),
            false => Err(FaultKind::Denied.because("only an administrator may do that")),
        }
    }
}

/// A request from a newer program is refused whole, since skipping a part would change its meaning.
pub(super) fn undecodable(opcode: Opcode, error: &DecodeError) -> Fault {
    let name = opcode.name();
    match error {
        DecodeError::Unknown(..) => FaultKind::Unsupported.because(format!(
            "the request uses something that this controller (XCE {RELEASE}) is too old for; \
             upgrade the controllers ({error})"
        )),
        DecodeError::Malformed(_) => {
            FaultKind::Invalid.because(format!("cannot decode {name}: {error}"))
        }
    }
}

fn job_over(id: JobId) -> Fault {
    FaultKind::Denied.because(format!("job {id} has ended, and its credential with it"))
}
