//! One peer's conversation: its greeting, its rights, and its requests that wait.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::Role;
use xce_model::user_policy::UsersConf;
use xce_model::{JobId, Timestamp};
use xce_protocol::codec::DecodeError;
use xce_protocol::message::{
    Answer, Forward, Greeting, Hello, Opcode, RELEASE, Reply, Report, Request, VERSION,
};
use xce_protocol::net::{Frame, FrameKind, version_mismatch};

use super::backup::Download;
use super::{Action, Context, Handled, VcpuPool};
use crate::commit::{Clock, Proposal, RaftRole};
use crate::hooks::submit::QueuedSubmission;
use crate::net::{Call, Item, Peer, WaitLimit, WaitPermit};
use crate::shared::{Event, Trigger};
use crate::state::{Actor, Command};

/// The most relays that one peer may have open, since each can come back with a chunk of output.
/// Steps are exempt: they need one or two for each host, with smaller chunks.
const MOST_RELAYS: usize = 256;

#[derive(Default)]
pub struct Session {
    is_greeted: bool,
    /// The term in which the peer was greeted. No request of this session is carried out in a later
    /// term.
    pub(super) term: u64,
    pub(super) download: Option<Download>,
    /// The user that the peer acts as, if it is a client or a job.
    actor: Option<Actor>,
    /// The job whose token the peer has shown. That job must still be live at each request.
    pub(super) job: Option<JobId>,
    /// A copy of the users' limits, so that a submission need not wait for the state's lock.
    pub(super) limits: UsersConf,
    /// The expiry of the latest certificate that the peer has, or has been sent.
    pub(super) renewed_until: Option<Timestamp>,
    /// The peer has asked for a new CA, and must hear the answer although its credential then ends.
    pub(super) has_replaced_ca: bool,
    /// Why the peer has been told to go, if it has.
    refusal: Option<Fault>,
    /// How long the peer must pause, because its user is over the request rate.
    pub(super) pause: Option<Duration>,
    waiting: BTreeMap<u32, Waiting>,
    relays: usize,
    /// The peer has closed, and all that it held has been given back.
    pub(super) is_over: bool,
    /// On an API server's connection, the requests that each user has waiting.
    wait_limits: BTreeMap<String, WaitLimit>,
}

struct Waiting {
    call: Call,
    request: Request,
    on: Awaited,
    _permit: Option<WaitPermit>,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    Trigger(Trigger),
    Relay(u64),
}

impl Session {
    pub(super) fn take(&mut self, pool: &VcpuPool, peer: &Arc<Peer>, item: Item) {
        let VcpuPool { shared, submit_hook, .. } = pool;
        let mut context =
            Context { shared, submit_hook, peer, session: self, request: 0, token: None };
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
                if current && let Some(waiting) = context.stop_waiting(id) {
                    waiting.call.answer(&result);
                }
            }
            Item::Review => context.review(),
            Item::Unsendable(order, cause) => context.fail_order(*order, &cause),
            Item::Closed => context.close(),
        }
    }
}

impl Context<'_> {
    fn receive(&mut self, frame: &Frame) {
        let call = Call::new(self.peer, frame);
        let rate = self.session.limits.max_request_rate;
        self.session.pause = self.peer.quota.get().and_then(|quota| quota.charge(rate));
        match self.decode(frame) {
            Ok(request) => self.run(call, request),
            Err(fault) if !self.session.is_greeted => self.reject(call, &Err(fault)),
            Err(fault) => call.answer(&Err(fault)),
        }
    }

    fn reject(&self, call: Call, why: &Answer) {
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
    fn unwrap_forwarded(&mut self, forward: &Forward) -> Result<Request, Fault> {
        let claims = &self.token.insert(self.check_token(&forward.token)?).claims;
        if !claims.admin {
            self.shared.quotas.admit(&claims.user, self.session.limits.max_request_rate)?;
        }
        self.session.actor = Some(Actor { user: claims.user.clone(), admin: claims.admin });
        decode_forwarded(forward)
    }

    fn run(&mut self, call: Call, request: Request) {
        let Request::Forward(forward) = &request else {
            return self.carry_out(call, request, None);
        };
        match self.unwrap_forwarded(forward) {
            Ok(inner) => self.carry_out(call, inner, Some(request)),
            Err(fault) => call.answer(&Err(fault)),
        }
        (self.session.actor, self.token) = (None, None);
    }

    /// A request that waits is kept in its `wrapper`, so that its token is checked again.
    fn carry_out(&mut self, mut call: Call, request: Request, wrapper: Option<Request>) {
        let kept = request.may_wait().then(|| wrapper.unwrap_or_else(|| request.clone()));
        let opcode = request.opcode();
        self.request = call.id();
        // The acknowledgement of an end can travel with the order that fills the slot again.
        call.may_be_delayed =
            matches!(&request, Request::Notify(reports) if reports.iter().all(Report::is_routine));
        let action = catch_unwind(AssertUnwindSafe(|| {
            if let Some(refusal) = &self.session.refusal {
                return Err(refusal.clone());
            }
            self.check_lease(opcode)?;
            self.check_job()?;
            self.handle(request)
        }));
        let action = action.unwrap_or_else(|_| {
            Err(FaultKind::Internal.because("the request hit a bug in the controller"))
        });
        let mut permit = None;
        let action = action.and_then(|action| {
            if matches!(action, Action::Park { .. } | Action::Relay { .. }) {
                permit = self.wait_permit()?;
            }
            Ok(action)
        });
        match (action, kept) {
            (Err(fault), _) if !self.session.is_greeted => self.reject(call, &Err(fault)),
            (Ok(Action::Reply(reply)), _) if !self.session.is_greeted => {
                self.reject(call, &Ok(reply))
            }
            (Err(fault), _) => call.answer(&Err(fault)),
            (Ok(Action::Reply(reply)), _) => {
                call.answer(&Ok(reply));
                if opcode == Opcode::Shutdown {
                    let _ = self.shared.daemon.send(Event::Shutdown);
                }
            }
            (Ok(Action::Propose(proposal)), _) => {
                self.propose(proposal, Some(call));
            }
            (Ok(Action::RunSubmitHook(user, request)), _) => {
                let queued = QueuedSubmission { request, call, term: self.session.term };
                self.submit_hook.enqueue(user, queued);
            }
            (Ok(Action::Record(audit_record, reply)), _) => {
                call.prepared = Some(reply.into());
                self.propose(Proposal::Command(Command::Audited(audit_record)), Some(call));
            }
            (Ok(Action::Park { trigger, seen }), Some(request)) => {
                self.shared.parked.park(trigger, seen, self.peer, call.id());
                self.session.waiting.insert(
                    call.id(),
                    Waiting { call, request, on: Awaited::Trigger(trigger), _permit: permit },
                );
            }
            (Ok(Action::Relay { host, order }), Some(request))
                if self.session.relays < MOST_RELAYS || opcode == Opcode::RunTasks =>
            {
                let relay = self.shared.workers.relay(&host, self.peer, call.id(), order);
                self.session.relays += 1;
                self.session.waiting.insert(
                    call.id(),
                    Waiting { call, request, on: Awaited::Relay(relay), _permit: permit },
                );
            }
            (Ok(Action::Park { .. } | Action::Relay { .. }), _) => {
                call.answer(&Err(
                    FaultKind::Again.because("too many requests are waiting for output")
                ));
            }
        }
    }

    /// All of one peer's proposals go through one queue, which keeps them in order.
    pub(super) fn propose(&self, proposal: Proposal, caller: Option<Call>) {
        match self.peer.identity.role {
            Role::Worker => self.shared.propose_for_worker(proposal, caller, self.session.term),
            _ => self.shared.propose(proposal, caller, self.session.term),
        }
    }

    /// On an API server's connection, one user must leave relays for the others.
    fn wait_permit(&mut self) -> Result<Option<WaitPermit>, Fault> {
        let Some(claims) =
            self.token.as_ref().map(|token| &token.claims).filter(|claims| !claims.admin)
        else {
            return self.peer.quota.get().map(|quota| quota.wait_permit()).transpose();
        };
        let room = self.session.wait_limits.entry(claims.user.clone()).or_default();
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
        Ok(Action::Reply(Reply::Done))
    }

    fn review(&mut self) {
        if !self.session.is_greeted || self.session.refusal.is_some() {
            return;
        }
        let live = self.shared.live.read();
        self.session.limits = live.state.conf().users;
        self.session.refusal = self.check_credential(&live).err();
        drop(live);
        if let Some(fault) = &self.session.refusal {
            if self.session.has_replaced_ca {
                return;
            }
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
            if let Some(waiting) = self.stop_waiting(id) {
                waiting.call.answer(&Err(fault));
            }
        }
    }

    fn close(&mut self) {
        self.session.is_over = true;
        while let Some(&id) = self.session.waiting.keys().next() {
            self.stop_waiting(id);
        }
        self.shared.apiservers.detach(self.peer);
        if let Some(name) = self.shared.external.detach(self.peer) {
            tracing::info!("the scheduler {name} has left, and the built-in one takes over");
            self.propose(Proposal::Command(Command::Tick), None);
        }
        if let Some(connection) = self.shared.workers.detach(self.peer) {
            tracing::info!("host {} has disconnected", connection.host);
            self.propose(Proposal::Command(Command::Disconnected(connection)), None);
        }
    }

    pub(super) fn hello(&mut self, hello: &Hello) -> Handled {
        if self.session.is_greeted {
            return Err(FaultKind::Invalid.because("hello came twice"));
        }
        self.peer.set_level(hello.level);
        let identity = &self.peer.identity;
        let live = self.shared.live.read();
        // A lone controller names no addresses, since it may be reached by ones that it does not
        // know.
        let members = live.state.cluster().members();
        if members.by_id.len() > 1 {
            self.peer.tell(&Ok(Reply::Controllers(members.addresses())));
        }
        self.session.term = match &live.role {
            RaftRole::Leader { term, .. } => *term,
            // Another controller is let in, since a new leader may need it to catch up before
            // anything can be committed.
            RaftRole::Follower(_) if identity.role == Role::Controller => 0,
            RaftRole::Follower(redirect) => {
                return Ok(Action::Reply(Reply::Redirect(redirect.clone())));
            }
        };
        let mut name = identity.name.clone().unwrap_or_default();
        if identity.role == Role::Job {
            live.check_current(Clock::read().uptime)?;
            let token = hello.token.filter(|&token| self.is_genuine(token, &live));
            let denied = || {
                FaultKind::Denied
                    .because("this access file works only in a job, with its XCE_JOB_TOKEN")
            };
            let id = token.ok_or_else(denied)?.job;
            name = live
                .state
                .job(id)
                .filter(|job| job.ended_at.is_none())
                .ok_or_else(|| job_over(id))?
                .user
                .to_string();
            self.session.job = Some(id);
        }
        let (role, admin) = (identity.role, identity.admin && identity.role == Role::Client);
        self.check_credential(&live)?;
        let (timing, limits) = (live.state.conf().timing, live.state.conf().users);
        drop(live);
        let is_user = matches!(role, Role::Client | Role::Job);
        if is_user && !admin {
            let _ = self.peer.quota.set(self.shared.quotas.quota(&name, limits.max_connections)?);
        }
        self.session.actor = is_user.then(|| Actor { user: name.clone(), admin });
        (self.session.is_greeted, self.session.limits) = (true, limits);
        self.renew_if_due();
        Ok(Action::Reply(Reply::Hello(Greeting { role, name, admin, timing })))
    }

    /// A controller that may have been deposed answers nothing from its state.
    fn check_lease(&self, opcode: Opcode) -> Result<(), Fault> {
        match opcode.needs_lease(self.peer.identity.role) {
            true => self.shared.live.read().check_current(Clock::read().uptime),
            false => Ok(()),
        }
    }

    fn check_job(&self) -> Result<(), Fault> {
        let is_live =
            |id| self.shared.live.read().state.job(id).is_some_and(|job| job.ended_at.is_none());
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
        self.check_ca()?;
        match self.actor()?.admin {
            true => Ok(()),
            false => Err(FaultKind::Denied.because("only an administrator may do that")),
        }
    }
}

/// Decodes the request that an API server has forwarded.
fn decode_forwarded(Forward { opcode, body, .. }: &Forward) -> Result<Request, Fault> {
    let opcode = Opcode::from_number(*opcode)
        .filter(|opcode| opcode.may_be_forwarded())
        .ok_or_else(|| FaultKind::Denied.because(format!("opcode {opcode} cannot be forwarded")))?;
    Request::decode(opcode, body).map_err(|error| undecodable(opcode, &error))
}

/// A request from a newer program is refused whole, since skipping a part would change its meaning.
fn undecodable(opcode: Opcode, error: &DecodeError) -> Fault {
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
