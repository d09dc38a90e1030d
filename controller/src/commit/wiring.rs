//! The real world, as the core sees it.

use std::sync::Arc;

use crossbeam_channel::Sender;
use xce_model::JobId;
use xce_model::cluster::Timing;
use xce_model::event::EventKind;
use xce_model::text::printable;
use xce_model::users::UsersConf;
use xce_protocol::message::{Answer, Fence, Order, Redirect, Reply, StepId, Welcome};

use super::archivist::{MOST_UNWRITTEN_HISTORY, Task};
use super::{Outside, Standing, World};
use crate::daemon::Event;
use crate::net::{Call, Couriers};
use crate::ops::Shared;
use crate::replica::Envelope;
use crate::state::{Archived, Cluster, Connection, Effects, Snapshot};
use crate::store::{Position, Write};

/// With less free space than this no job is taken, so that running ones can still be recorded.
pub const LEAST_ROOM_BYTES: u64 = 32 << 20;

pub fn free_room(folder: &std::path::Path) -> u64 {
    rustix::fs::statvfs(folder).map_or(0, |disk| disk.f_bavail * disk.f_frsize)
}

pub struct Wiring {
    pub shared: Arc<Shared>,
    /// For the thread that runs the core to carry out.
    pub write: Option<Write>,
    couriers: Couriers,
    archivist: Sender<Task>,
    has_room: bool,
    leads: bool,
    /// What the rest of the controller was last told.
    timing: Option<Timing>,
    limits: Option<UsersConf>,
    addresses: Vec<String>,
}

impl Wiring {
    pub fn new(shared: Arc<Shared>, archivist: Sender<Task>) -> Self {
        Self {
            couriers: Couriers::new(shared.dialler.clone()),
            shared,
            write: None,
            archivist,
            has_room: true,
            leads: false,
            timing: None,
            limits: None,
            addresses: Vec::new(),
        }
    }

    pub fn measure_room(&mut self) {
        let has_room = free_room(&self.shared.folder) >= LEAST_ROOM_BYTES;
        let folder = self.shared.folder.display();
        match (std::mem::replace(&mut self.has_room, has_room), has_room) {
            (true, false) => tracing::error!("the disk of {folder} is full, so no job is taken"),
            (false, true) => tracing::info!("the disk of {folder} has room again"),
            _ => {}
        }
    }

    fn tell_changes(&mut self, cluster: &Cluster, has_revoked: bool) {
        let shared = &self.shared;
        if self.limits.replace(cluster.conf().users) != Some(cluster.conf().users) || has_revoked {
            shared.outbox.review_all(cluster.conf().users.idle_timeout.0);
            let _ = shared.daemon.send(Event::ClusterChanged);
        }
        if self.timing.replace(cluster.conf().timing) != Some(cluster.conf().timing) {
            shared.outbox.set_silence_limit(cluster.conf().timing.silence_limit());
        }
        // Members come and go one at a time.
        if self.addresses.len() != cluster.members().by_id.len() {
            self.addresses = cluster.members().addresses();
            self.couriers.keep_only(&self.addresses);
            if self.leads {
                shared.outbox.announce(Reply::Controllers(self.addresses.clone()));
            }
            let _ = shared.daemon.send(Event::ClusterChanged);
        }
    }
}

/// Events are trimmed in the end, and a site may keep its logs for longer.
fn log_deeds(archive: &[Archived]) {
    for record in archive {
        if let Archived::Event(event) = record
            && let EventKind::Administered { user, action } = &event.kind
        {
            tracing::info!("{user} {}", printable(action));
        }
    }
}

impl Outside for Wiring {
    type Caller = Call;

    fn answer(&mut self, caller: Call, answer: Answer) {
        self.shared.meters.commit.stop(caller.taken_up);
        caller.answer(&answer);
    }

    fn welcome(&mut self, caller: Call, connection: &Connection, world: &World) -> bool {
        let shared = &self.shared;
        let fence = Fence {
            cluster: shared.authority.cluster_id(),
            epoch: world.state.cluster().epoch(),
            term: world.applied.term,
        };
        let (job_certificate, job_key) = shared.job_credentials.clone();
        let peer = caller.peer().clone();
        let welcome = Reply::Welcome(Welcome { fence, job_certificate, job_key });
        tracing::info!("host {} has joined from {}", connection.host, peer.address);
        shared.workers.attach(connection, peer, || caller.answer(&Ok(welcome)))
    }

    fn order(&mut self, host: &str, order: Order) {
        self.shared.workers.order(host, &order);
    }

    fn applied(&mut self, world: &World, effects: Effects) {
        let Effects { archive, changes, jobs, has_revoked, .. } = effects;
        self.leads.then(|| log_deeds(&archive));
        let shared = &self.shared;
        if self.leads {
            shared.meters.count(&world.state, &archive);
        }
        shared.history.add(world.applied.index, archive);
        shared.external.feed(changes, &jobs);
        shared.parked.wake(world.applied.index, &jobs);
        self.tell_changes(world.state.cluster(), has_revoked);
    }

    fn stands(&mut self, world: &World) {
        let is_lone = world.state.cluster().members().is_lone();
        let leads = matches!(world.standing, Standing::Leads { .. });
        match &world.standing {
            Standing::Follows(elsewhere) if self.leads => {
                tracing::info!("this controller no longer leads");
                self.shared.outbox.dismiss_all(Reply::Redirect(elsewhere.clone()));
            }
            _ if is_lone => {}
            Standing::Leads { term, .. } => tracing::info!("this controller leads, in term {term}"),
            Standing::Follows(Redirect { why, .. }) => tracing::info!("{why}"),
        }
        self.leads = leads;
        let _ = self.shared.daemon.send(Event::ClusterChanged);
    }

    fn elected(&mut self, last_index: u64) {
        self.shared.history.rewind_to(last_index);
    }

    fn send(&mut self, address: &str, envelope: Envelope) {
        self.couriers.send(address, envelope);
    }

    fn write(&mut self, write: Write) {
        self.write = Some(write);
    }

    fn snapshot(&mut self, position: Position, stored: Snapshot) {
        let _ = self.archivist.send(Task::Snapshot(position, Box::new(stored)));
    }

    fn fetch(&mut self, address: String) {
        let _ = self.archivist.send(Task::Fetch(address));
    }

    fn is_delegated(&self) -> bool {
        self.shared.external.is_in_charge()
    }

    fn is_awaited(&self, job: JobId) -> bool {
        self.shared.parked.is_awaited(job)
    }

    fn is_attended(&self, set: StepId) -> bool {
        self.shared.parked.is_attended(set)
    }

    fn time_pass<T>(&self, pass: impl FnOnce() -> T) -> T {
        let (started, decisions) = (std::time::Instant::now(), pass());
        self.shared.meters.scheduling.stop(started);
        decisions
    }

    fn has_room(&self) -> bool {
        self.has_room
    }

    fn is_history_behind(&self) -> bool {
        // On a full disk it cannot catch up, and submissions must get as far as their refusal.
        self.has_room && self.shared.history.backlog() > MOST_UNWRITTEN_HISTORY
    }
}
