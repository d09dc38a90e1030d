//! The commit core's I/O in a real controller.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crossbeam_channel::Sender;
use xce_model::cluster::Timing;
use xce_model::event::EventKind;
use xce_model::job::Controlled;
use xce_model::text::printable;
use xce_model::user_policy::UsersConf;
use xce_model::{JobId, Timestamp};
use xce_protocol::message::{Answer, Fence, Order, Redirect, Reply, StepId, Welcome};

use super::history_writer::{MOST_UNWRITTEN_HISTORY, Task};
use super::scheduler::SchedulerThread;
use crate::commit::{Io, LiveState, PassOutcome, RaftRole, SharedScheduler};
use crate::net::{Call, PeerSenders};
use crate::replica::Envelope;
use crate::shared::{Event, Shared};
use crate::state::{Archived, Cluster, Delivery, Effects, HostConnection, Snapshot};
use crate::store::{LEAST_ROOM_BYTES, Position, Write, free_room};

pub struct ControllerIo {
    pub shared: Arc<Shared>,
    /// A write to the log, which the commit thread has yet to carry out.
    pub write: Option<Write>,
    peer_senders: PeerSenders,
    history_writer: Sender<Task>,
    scheduler_thread: SchedulerThread,
    has_room: bool,
    leads: bool,
    /// The timing, limits and addresses that the other threads were last told of.
    timing: Option<Timing>,
    limits: Option<UsersConf>,
    addresses: Vec<String>,
}

impl ControllerIo {
    pub fn new(shared: Arc<Shared>, history_writer: Sender<Task>) -> std::io::Result<Self> {
        Ok(Self {
            scheduler_thread: SchedulerThread::start(shared.clone())?,
            peer_senders: PeerSenders::new(shared.peer_client()),
            shared,
            write: None,
            history_writer,
            has_room: true,
            leads: false,
            timing: None,
            limits: None,
            addresses: Vec::new(),
        })
    }

    pub fn measure_room(&mut self) {
        let has_room = free_room(&self.shared.folder) >= LEAST_ROOM_BYTES
            && !self.shared.is_log_full.load(Ordering::Relaxed);
        let folder = self.shared.folder.display();
        match (std::mem::replace(&mut self.has_room, has_room), has_room) {
            (true, false) => tracing::error!("the disk of {folder} is full, so no job is taken"),
            (false, true) => tracing::info!("the disk of {folder} has room again"),
            _ => {}
        }
    }

    fn tell_changes(&mut self, cluster: &Cluster, has_revoked: bool) {
        let shared = &self.shared;
        let has_revoked = shared.follow_ca(&cluster.trust) || has_revoked;
        if self.limits.replace(cluster.conf().users) != Some(cluster.conf().users) || has_revoked {
            shared.event_loops.review_all(cluster.conf().users.idle_timeout.0);
            let _ = shared.daemon.send(Event::ClusterChanged);
        }
        if self.timing.replace(cluster.conf().timing) != Some(cluster.conf().timing) {
            shared.event_loops.set_timing(cluster.conf().timing);
        }
        // Controllers come and go one at a time, so any change shows in their number.
        if self.addresses.len() != cluster.members().by_id.len() {
            self.addresses = cluster.members().addresses();
            self.peer_senders.keep_only(&self.addresses);
            if self.leads {
                shared.event_loops.announce(Reply::Controllers(self.addresses.clone()));
            }
            let _ = shared.daemon.send(Event::ClusterChanged);
        }
    }
}

/// Writes audit records to the program's own log too, which a site may keep for longer than events.
fn log_audit_records(archive: &[Archived]) {
    for record in archive {
        if let Archived::Event(event) = record
            && let EventKind::Administered { user, action } = &event.kind
        {
            tracing::info!("{user} {}", printable(action));
        }
    }
}

impl Io for ControllerIo {
    type Caller = Call;

    fn answer(&mut self, caller: Call, answer: Answer) {
        self.shared.metrics.commit.stop(caller.taken_up);
        caller.answer(&answer);
    }

    fn welcome(&mut self, caller: Call, connection: &HostConnection, live: &LiveState) -> bool {
        let (shared, keyring) = (&self.shared, self.shared.keyring());
        let fence = Fence {
            cluster: keyring.authority.cluster_id(),
            epoch: live.state.cluster().epoch(),
            term: live.applied.term,
        };
        let (job_certificate, job_key) =
            (keyring.job_access.certificate.clone(), keyring.job_access.key.clone());
        let peer = caller.peer().clone();
        let welcome = Reply::Welcome(Welcome { fence, job_certificate, job_key });
        tracing::info!("host {} has joined from {}", connection.host, peer.address);
        shared.workers.attach(connection, peer, || caller.answer(&Ok(welcome)))
    }

    fn order(&mut self, host: &str, mut order: Order, live: &LiveState) {
        if let Order::Start { job_launch, .. } = &mut order {
            self.shared.add_dependency_results(&live.state, job_launch);
        }
        self.shared.workers.order(host, order);
    }

    fn hang_up(&mut self, host: &str) {
        if let Some(peer) = self.shared.workers.peer_of(host) {
            peer.close();
        }
    }

    fn answer_once_confirmed(
        &mut self,
        caller: Call,
        controlled: Controlled,
        deliveries: Vec<Delivery>,
    ) {
        self.shared.metrics.commit.stop(caller.taken_up);
        self.shared.workers.confirm(caller, controlled, deliveries);
    }

    fn applied(&mut self, live: &LiveState, effects: &mut Effects) {
        let (archive, jobs) = (std::mem::take(&mut effects.archive), &effects.jobs);
        let shared = &self.shared;
        if self.leads {
            log_audit_records(&archive);
            shared.metrics.count(&live.state, &archive);
        }
        shared.history.add(live.applied.index, archive);
        shared.external.feed(&effects.changes, jobs);
        shared.parked.wake(live.applied.index, jobs);
        self.tell_changes(live.state.cluster(), effects.has_revoked);
    }

    fn role_changed(&mut self, live: &LiveState) {
        let is_lone = live.state.cluster().members().is_lone();
        let leads = matches!(live.role, RaftRole::Leader { .. });
        match &live.role {
            RaftRole::Follower(redirect) if self.leads => {
                tracing::info!("this controller no longer leads");
                self.shared.event_loops.dismiss_all(Reply::Redirect(redirect.clone()));
            }
            _ if is_lone => {}
            RaftRole::Leader { term, .. } => {
                tracing::info!("this controller leads, in term {term}")
            }
            RaftRole::Follower(Redirect { why, .. }) => tracing::info!("{why}"),
        }
        self.leads = leads;
        let _ = self.shared.daemon.send(Event::ClusterChanged);
    }

    fn elected(&mut self, last_index: u64) {
        self.shared.history.rewind_to(last_index);
    }

    fn send(&mut self, address: &str, envelope: Envelope) {
        self.peer_senders.send(address, envelope);
    }

    fn write(&mut self, write: Write) {
        self.write = Some(write);
    }

    fn snapshot(&mut self, position: Position, stored: Snapshot) {
        let _ = self.history_writer.send(Task::Snapshot(position, Box::new(stored)));
    }

    fn fetch(&mut self, address: String) {
        let _ = self.history_writer.send(Task::Fetch(address));
    }

    fn has_external_scheduler(&self) -> bool {
        self.shared.external.is_in_charge()
    }

    fn is_awaited(&self, job: JobId) -> bool {
        self.shared.parked.is_awaited(job)
    }

    fn is_attended(&self, step: StepId) -> bool {
        self.shared.parked.is_attended(step)
    }

    fn pass(&mut self, scheduler: &Arc<SharedScheduler>, now: Timestamp) -> Option<PassOutcome> {
        self.scheduler_thread.pass(scheduler, now)
    }

    fn has_room(&self) -> bool {
        self.has_room
    }

    fn is_history_behind(&self) -> bool {
        // On a full disk history cannot catch up, and submissions must get as far as their refusal.
        self.has_room && self.shared.history.backlog() > MOST_UNWRITTEN_HISTORY
    }
}
