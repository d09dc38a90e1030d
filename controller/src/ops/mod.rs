//! The opcode handlers. They run on the vcpus: they decode, authorise and validate, answer reads
//! themselves, and hand changes to the commit thread.

mod admin;
mod apiservers;
mod backup;
mod calls;
mod credentials;
mod deeds;
mod external;
mod jobs;
mod list;
mod output;
mod parked;
mod query;
mod session;
mod tasks;
mod usage;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use parking_lot::RwLock;
use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::Claims;
use xce_protocol::message::{JobSub, Join, Order, Reply, Request};
use xce_protocol::net::AccessFile;

pub use apiservers::Apiservers;
pub use external::External;
pub use parked::Parked;
pub use session::Session;
pub use workers::Workers;

use crate::authority::Authority;
use crate::commit::thread::Input;
use crate::commit::{Proposal, World};
use crate::daemon::{Event, Reloader};
use crate::hooks;
use crate::meters::Meters;
use crate::net::{Call, Dialler, Outbox, Peer, Shares};
use crate::state::{Audited, Command};
use crate::store::{History, HistoryReader};
use crate::tokens::TokenMint;
use parked::Trigger;

/// Items of one peer that a vcpu handles before the next peer has its turn.
const ITEMS_PER_TURN: usize = 32;

/// What the controller's threads share.
pub struct Shared {
    pub folder: PathBuf,
    pub own_access: AccessFile,
    pub world: Arc<RwLock<World>>,
    pub history: History,
    pub authority: Authority,
    pub tokens: TokenMint,
    /// The certificate and key of the job role.
    pub job_credentials: (String, String),
    pub reloader: Reloader,
    pub parked: Parked,
    pub workers: Workers,
    pub external: External,
    pub hooks: hooks::Runner,
    pub lanes: hooks::submit::Lanes,
    pub apiservers: Apiservers,
    pub shares: Shares,
    pub meters: Arc<Meters>,
    pub proposals: Sender<Input>,
    pub reports: Sender<anyhow::Result<Input>>,
    pub dialler: Dialler,
    pub outbox: Outbox,
    pub daemon: Sender<Event>,
}

/// What a handler wants done with its request.
#[allow(clippy::large_enum_variant, reason = "it is only ever returned, never stored")]
enum Step {
    Reply(Reply),
    Propose(Proposal),
    /// Propose this user's jobs once the submit hook has passed them.
    Screen(String, JobSub),
    /// The reply is sent once the deed is in the log.
    Record(Audited, Reply),
    /// Run it again when this happens. It has seen the state up to the log index `seen`.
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

type Handled = Result<Step, Fault>;

impl From<Command> for Step {
    fn from(command: Command) -> Self {
        Self::Propose(Proposal::Command(command))
    }
}

impl Shared {
    /// Waits if the commit thread's queue is full, which is what slows a sender down.
    pub fn propose(&self, proposal: Proposal, caller: Option<Call>, term: u64) {
        let _ = self.proposals.send(Input::Propose { proposal: Box::new(proposal), caller, term });
    }

    fn read_history<T>(
        &self,
        read: impl FnOnce(HistoryReader) -> anyhow::Result<T>,
    ) -> Result<T, Fault> {
        self.history.read(read).map_err(internal)
    }
}

fn internal(error: anyhow::Error) -> Fault {
    tracing::error!("{error:#}");
    FaultKind::Internal.because(format!("{error:#}"))
}

/// The body of one vcpu thread.
pub fn vcpu(shared: &Arc<Shared>, peers: &Receiver<Arc<Peer>>) {
    for peer in peers {
        let is_seated = || peer.seat.get().is_some();
        let (mut session, has_lane) = (peer.session.lock(), is_seated());
        for item in std::iter::from_fn(|| peer.next_item()).take(ITEMS_PER_TURN) {
            session.take(shared, &peer, item);
            // One that has just been greeted as a user goes on only in one of that user's lanes.
            if session.rest.is_some() || is_seated() != has_lane {
                break;
            }
        }
        let rest = session.rest.take();
        drop(session);
        rest.map_or_else(|| peer.end_turn(has_lane), |time| peer.rest(time));
    }
}

/// One request of one peer.
struct Context<'a> {
    shared: &'a Arc<Shared>,
    peer: &'a Arc<Peer>,
    session: &'a mut Session,
    /// The id of the request that is being handled.
    request: u32,
    /// What its token says, if it was forwarded.
    claims: Option<Claims>,
}

impl Context<'_> {
    fn handle(&mut self, request: Request) -> Handled {
        match request {
            Request::Hello(hello) => self.hello(&hello),
            Request::Nop(()) => Ok(Step::Reply(Reply::Done)),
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
            Request::Refuse(refused) => self.take_back_order(&refused),
            Request::Relay(relay) => self.relayed(relay),
            Request::JobSub(submission) => self.submit(submission),
            Request::JobControl(control) => self.control(control),
            Request::Get(query) => self.query(query),
            Request::RunTasks(request) => self.run_tasks(request),
            Request::Output(read) => self.read_output(&read),
            Request::Input(input) => self.write_input(input),
            Request::Update(update) => self.update(update),
            Request::QueueControl(control) => {
                self.as_admin()?;
                self.recorded(deeds::of_queue(&control), Command::Queue(control))
            }
            Request::HostControl(control) => self.control_hosts(control),
            Request::ClusterConf(conf) => self.cluster_conf(conf),
            Request::Access(access) => self.access(access),
            Request::ControllerStatus(()) => self.vitals(),
            Request::Forward(_) => Err(FaultKind::Internal.because("the session unwraps these")),
            Request::Shutdown(()) => self.shutdown(),
            Request::Backup(offset) => self.backup(offset),
            Request::ControllerControl(control) => self.control_controllers(control),
            Request::Raft(_) => Err(FaultKind::Internal.because("the event loop takes these")),
        }
    }
}
