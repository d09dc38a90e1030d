//! The commit thread, and the archivist beside it that writes history and snapshots.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use xce_protocol::cluster::Timing;
use xce_protocol::message::{Answer, Fence, Order, Reply, Welcome};
use xce_protocol::{JobId, Timestamp};

use super::{Clock, Core, Outside, Proposal, World};
use crate::net::Call;
use crate::ops::Shared;
use crate::state::{Connection, Effects, Stored};
use crate::store::{History, Position, SqliteLog, snapshot};

/// Proposals that may wait for this thread, and the most that share one sync.
pub const QUEUE_LENGTH: usize = 4096;
/// A snapshot is due once the log has grown by this much, and by the size of the last snapshot.
const SNAPSHOT_AFTER_BYTES: u64 = 4 << 20;
const HISTORY_DELAY: Duration = Duration::from_millis(250);
/// If history falls this many records behind, commits wait for it.
const MOST_UNWRITTEN_HISTORY: usize = 500_000;

pub enum Input {
    Propose(Box<Proposal>, Option<Call>),
    /// The archivist is done with a snapshot: its position and size, if it was written.
    Snapshotted(Option<(Position, u64)>),
    Stop,
}

/// The real world, as the core sees it.
pub struct Wiring {
    shared: Arc<Shared>,
    timing: Option<Timing>,
}

impl Wiring {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, timing: None }
    }
}

impl Outside for Wiring {
    type Caller = Call;

    fn answer(&mut self, caller: Call, answer: Answer) {
        caller.answer(&answer);
    }

    fn welcome(&mut self, caller: Call, connection: &Connection, world: &World) -> bool {
        let shared = &self.shared;
        let fence = Fence {
            cluster: shared.authority.cluster_id(),
            epoch: world.state.stored().epoch,
            term: world.applied.term,
        };
        let (job_certificate, job_key) = shared.job_credentials.clone();
        let peer = caller.peer().clone();
        caller.answer(&Ok(Reply::Welcome(Welcome { fence, job_certificate, job_key })));
        tracing::info!("host {} has joined from {}", connection.host, peer.address);
        shared.workers.attach(connection, peer)
    }

    fn order(&mut self, host: &str, order: Order) {
        self.shared.workers.order(host, &order);
    }

    fn applied(&mut self, world: &World, Effects { archive, changes, jobs, .. }: Effects) {
        let shared = &self.shared;
        shared.history.add(world.applied.index, archive);
        if shared.history.backlog() > MOST_UNWRITTEN_HISTORY {
            report(shared.history.flush());
        }
        shared.external.feed(changes, &jobs);
        shared.parked.wake(world.applied.index, &jobs);
        let timing = world.state.stored().conf.timing;
        if self.timing.replace(timing) != Some(timing) {
            shared.outbox.set_silence_limit(timing.silence_limit());
        }
    }

    fn is_delegated(&self) -> bool {
        self.shared.external.is_in_charge()
    }

    fn replayed(&mut self, index: u64) {
        self.shared.history.resume_at(index);
    }

    fn is_attended(&self, set: xce_protocol::message::SetId) -> bool {
        self.shared.parked.is_attended(set)
    }

    fn is_awaited(&self, job: JobId) -> bool {
        self.shared.parked.is_awaited(job)
    }
}

pub fn clock(started: Instant) -> Clock {
    Clock { wall: Timestamp::now(), uptime: started.elapsed() }
}

/// Runs until it is told to stop, or the log cannot be written.
pub fn run(
    mut core: Core<SqliteLog, Wiring>,
    inputs: &Receiver<Input>,
    folder: PathBuf,
    started: Instant,
) -> anyhow::Result<()> {
    let shared = core.outside.shared.clone();
    let (snapshots, requests) = crossbeam_channel::bounded(1);
    let archivist = {
        let (shared, folder) = (shared.clone(), folder.clone());
        crate::spawn("archivist", move || archive(&shared, &requests, &folder))?
    };
    // None while a snapshot is being written.
    let mut snapshot_after = Some(SNAPSHOT_AFTER_BYTES);
    let mut rest = Duration::ZERO;
    'running: loop {
        let first = inputs.recv_timeout(rest).ok();
        let now = clock(started);
        for input in first.into_iter().chain(inputs.try_iter()).take(QUEUE_LENGTH) {
            match input {
                Input::Propose(proposal, caller) => core.propose(*proposal, caller, now)?,
                Input::Snapshotted(written) => {
                    written.inspect(|(position, _)| core.replica.release(position.index));
                    snapshot_after =
                        Some(written.map_or(0, |(_, size)| size).max(SNAPSHOT_AFTER_BYTES));
                }
                Input::Stop => break 'running,
            }
        }
        rest = core.advance(now)?;
        if snapshot_after.take_if(|bytes| core.replica.growth >= *bytes).is_some() {
            core.replica.growth = 0;
            request_snapshot(&shared, &snapshots);
        }
    }
    core.commit_all(clock(started))?;
    request_snapshot(&shared, &snapshots);
    drop(snapshots);
    // Requests may still be arriving, and must not keep the archivist from reporting back.
    while !archivist.is_finished() {
        let _ = inputs.recv_timeout(Duration::from_millis(1));
    }
    Ok(())
}

fn request_snapshot(shared: &Shared, snapshots: &Sender<(Position, Stored)>) {
    let world = shared.world.read();
    let copy = (world.applied, world.state.stored().clone());
    drop(world);
    let _ = snapshots.send(copy);
}

fn archive(shared: &Shared, snapshots: &Receiver<(Position, Stored)>, folder: &std::path::Path) {
    let history: &History = &shared.history;
    loop {
        match snapshots.recv_timeout(HISTORY_DELAY) {
            Ok((position, stored)) => {
                // The log may only be cut where history no longer needs it either.
                let written =
                    history.sync().and_then(|()| snapshot::write(folder, position, &stored));
                let _ = shared
                    .commits
                    .send(Input::Snapshotted(report(written).map(|size| (position, size))));
            }
            Err(RecvTimeoutError::Timeout) => report(history.flush()).unwrap_or_default(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let conf = shared.world.read().state.stored().conf.history;
        report(history.trim(conf, Timestamp::now()));
    }
}

/// These failures lose nothing, since the log keeps what they would have written.
fn report<T>(result: anyhow::Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::error!("{error:#}")).ok()
}
