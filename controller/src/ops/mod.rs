//! The opcode handlers. They run on the vcpus: they decode, authorise and validate, answer reads
//! themselves, and hand changes to the commit thread.

mod admin;
mod apiservers;
mod attempts;
mod audit;
mod backup;
mod ca;
mod credentials;
mod external_scheduler;
mod function_calls;
mod jobs;
mod list;
mod output;
mod query;
mod resubmit;
mod row_details;
mod session;
mod slots;
mod steps;
mod usage;
mod workers;

use std::collections::HashMap;
use std::sync::Arc;

use crossbeam_channel::Receiver;
use parking_lot::Mutex;
use xce_model::fault::{Fault, FaultKind};

use xce_protocol::message::{Join, Order, Reply, Request};

use crate::commit::Proposal;
use crate::hooks::submit::{HookRequest, SubmitHook};
use crate::net::{EndpointId, Peer};
use crate::shared::{Shared, Trigger};
use crate::state::{Audited, Command};
use crate::tokens::OpenedToken;
use session::Session;

/// Items of one peer that a vcpu handles before the next peer has its turn.
const ITEMS_PER_TURN: usize = 32;

/// What a handler wants done with its request.
#[allow(clippy::large_enum_variant, reason = "it is only ever returned, never stored")]
enum Action {
    Reply(Reply),
    Propose(Proposal),
    /// Propose this user's request once the submit hook has accepted it.
    RunSubmitHook(String, HookRequest),
    /// Log the audit record, and send the reply once that is committed.
    Record(Audited, Reply),
    /// Run the request again when the trigger fires. The handler has seen the state up to the log
    /// index `seen`.
    Park {
        trigger: Trigger,
        seen: u64,
    },
    /// Ask a worker. The order is made from the relay's number.
    Relay {
        host: String,
        order: Box<dyn FnOnce(u64) -> Order>,
    },
}

type Handled = Result<Action, Fault>;

impl From<Command> for Action {
    fn from(command: Command) -> Self {
        Self::Propose(Proposal::Command(command))
    }
}

/// What the vcpu threads have in common.
pub struct VcpuPool {
    shared: Arc<Shared>,
    submit_hook: Arc<SubmitHook>,
    /// The sessions of the peers that no vcpu has at the moment.
    sessions: Mutex<HashMap<EndpointId, Box<Session>>>,
}

impl VcpuPool {
    pub fn new(shared: Arc<Shared>, submit_hook: Arc<SubmitHook>) -> Self {
        Self { shared, submit_hook, sessions: Mutex::default() }
    }

    /// The body of one vcpu thread.
    pub fn run(&self, peers: &Receiver<Arc<Peer>>) {
        for peer in peers {
            self.take_turn(&peer);
        }
    }

    fn take_turn(&self, peer: &Arc<Peer>) {
        let mut session = self.sessions.lock().remove(&peer.id).unwrap_or_default();
        let has_quota = || peer.quota.get().is_some();
        let has_lane = has_quota();
        for item in std::iter::from_fn(|| peer.next_item()).take(ITEMS_PER_TURN) {
            session.take(self, peer, item);
            // A peer that has just been greeted as a user may go on only in one of that user's lanes.
            if session.pause.is_some() || has_quota() != has_lane {
                break;
            }
        }
        let pause = session.pause.take();
        if !session.is_over {
            self.sessions.lock().insert(peer.id, session);
        }
        match pause {
            Some(time) => peer.pause(time),
            None => peer.end_turn(has_lane),
        }
    }
}

/// One request of one peer.
struct Context<'a> {
    shared: &'a Arc<Shared>,
    submit_hook: &'a Arc<SubmitHook>,
    peer: &'a Arc<Peer>,
    session: &'a mut Session,
    /// The id of the request that is being handled.
    request: u32,
    /// The request's token, if an API server has forwarded the request.
    token: Option<OpenedToken>,
}

impl Context<'_> {
    fn handle(&mut self, request: Request) -> Handled {
        match request {
            Request::Hello(hello) => self.hello(&hello),
            Request::Nop(()) | Request::Rest(()) => Ok(Action::Reply(Reply::Done)),
            Request::Withdraw(id) => self.withdraw(id),
            Request::Join(Join::Worker(join)) => self.join_as_worker(join),
            Request::Join(Join::Scheduler { name }) => self.join_as_scheduler(name),
            Request::Join(Join::Apiserver { url }) => self.join_as_apiserver(url),
            Request::JobDispatch(decisions) => self.dispatch(decisions),
            Request::SetPReason(reasons) => self.set_reasons(reasons),
            Request::ClrPReason(jobs) => self.clear_reasons(&jobs),
            Request::Notify(reports) => {
                Ok(Command::Reports { from: self.connection()?, reports }.into())
            }
            Request::RenewLease(left) => self.renew_lease(left),
            Request::Refuse(refused) => self.take_back_order(&refused),
            Request::Relay(relay) => self.relayed(relay),
            Request::JobSub(submission) => self.submit(submission),
            Request::Resubmit(request) => self.resubmit(request),
            Request::JobControl(control) => self.control(control),
            Request::Get(query) => self.query(query),
            Request::RunTasks(request) => self.run_tasks(request),
            Request::Output(read) => self.read_output(&read),
            Request::Input(input) => self.write_input(input),
            Request::Update(update) => self.update(update),
            Request::QueueControl(control) => {
                self.as_admin()?;
                self.recorded(audit::of_queue(&control), Command::Queue(control))
            }
            Request::HostControl(control) => self.control_hosts(control),
            Request::ClusterConf(conf) => self.cluster_conf(conf),
            Request::Access(access) => self.access(access),
            Request::ControllerStatus(()) => self.status(),
            Request::Forward(_) => Err(FaultKind::Internal.because("the session unwraps these")),
            Request::Shutdown(()) => self.shutdown(),
            Request::Backup(offset) => self.backup(offset),
            Request::ControllerControl(control) => self.control_controllers(control),
            Request::Raft(_) => Err(FaultKind::Internal.because("the event loop takes these")),
        }
    }
}
