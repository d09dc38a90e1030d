//! The commit thread, and the thread beside it that writes the log.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Select};
use parking_lot::Mutex;
use xce_protocol::codec;
use xce_protocol::message::{Opcode, Request};

use super::io::ControllerIo;
use crate::commit::{Clock, Core, Ending};
use crate::net::FromController;
use crate::shared::{Input, Shared};
use crate::store::{Log, Write, is_full};

/// The capacity of each of the thread's bounded queues, and the most items that one round takes
/// from a queue.
pub const QUEUE_LENGTH: usize = 4096;
/// The most proposals of workers that one round takes. A user's proposal may have to wait for that many to
/// be applied.
const WORKER_PROPOSALS_PER_ROUND: usize = 128;
const FULL_DISK_RETRY: Duration = Duration::from_millis(100);
/// How soon the thread checks again whether history has caught up.
const BACK_PRESSURE_POLL: Duration = Duration::from_millis(10);

pub struct Queues {
    /// The queues of proposals are not read while the core wants no more, which slows their senders
    /// down.
    pub proposals: Receiver<Input>,
    pub worker_proposals: Receiver<Input>,
    pub raft_messages: Receiver<FromController>,
    /// Inputs from this controller's own threads. Each thread has at most one in the queue.
    pub reports: Receiver<anyhow::Result<Input>>,
}

/// Runs until the core ends, or cannot go on.
pub fn run(
    mut core: Core<ControllerIo>,
    log: Log,
    queues: &Queues,
    history_writer: JoinHandle<()>,
) -> anyhow::Result<Ending> {
    let shared = core.io.shared.clone();
    let log = Arc::new(Mutex::new(log));
    let (writes, queue) = crossbeam_channel::unbounded();
    let writer_log = log.clone();
    crate::spawn("log-writer", move || write_log(&writer_log, &queue, &shared))?;

    let ending = loop {
        core.io.measure_room();
        take_inputs(&mut core, queues)?;
        let sleep = core.advance(Clock::read())?;
        if let Some(write) = core.io.write.take() {
            // A lone controller sends no heartbeats, so it can wait for the disk here and save two
            // hops between threads, unless it has other work.
            if core.is_lone() && queues.worker_proposals.is_empty() {
                let written = log.lock().write(&write);
                match written {
                    Ok(()) => {
                        core.handle(Input::Written, Clock::read())?;
                        continue;
                    }
                    Err(error) if !is_full(&error) => return Err(error),
                    Err(_) => {}
                }
            }
            writes.send(write)?;
        }
        if let Some(ending) = core.ending() {
            break ending;
        }
        wait(queues, core.wants_proposals(), sleep);
    };
    core.snapshot();
    drop(core);
    let _ = history_writer.join();
    Ok(ending)
}

/// Proposals come last, so that they reach Raft together.
fn take_inputs(core: &mut Core<ControllerIo>, queues: &Queues) -> anyhow::Result<()> {
    for message in queues.raft_messages.try_iter().take(QUEUE_LENGTH) {
        let FromController::Frame(body) = message else {
            core.handle(Input::HungUp, Clock::read())?;
            continue;
        };
        let Ok(Request::Raft(bytes)) = Request::decode(Opcode::Raft, &body) else { continue };
        match codec::decode(&bytes) {
            Ok(envelope) => core.handle(Input::Envelope(envelope), Clock::read())?,
            Err(error) => tracing::warn!("cannot read another controller's message: {error}"),
        }
    }
    for report in queues.reports.try_iter() {
        core.handle(report?, Clock::read())?;
    }
    if !core.wants_proposals() {
        return Ok(());
    }
    for _ in 0..QUEUE_LENGTH {
        let Ok(proposal) = queues.proposals.try_recv() else { break };
        core.handle(proposal, Clock::read())?;
        if !core.wants_proposals() {
            break;
        }
    }
    // Workers get their share even if users have just taken all the room, or a flood of submissions would keep
    // every end and every join out.
    for proposal in queues.worker_proposals.try_iter().take(WORKER_PROPOSALS_PER_ROUND) {
        core.handle(proposal, Clock::read())?;
    }
    Ok(())
}

fn wait(queues: &Queues, wants_proposals: bool, sleep: Duration) {
    let mut select = Select::new();
    select.recv(&queues.raft_messages);
    select.recv(&queues.reports);
    if wants_proposals {
        select.recv(&queues.proposals);
        select.recv(&queues.worker_proposals);
    }
    let _ =
        select.ready_timeout(if wants_proposals { sleep } else { sleep.min(BACK_PRESSURE_POLL) });
}

/// A full disk is waited out. After any other failure the file's state is unknown, and only a
/// restart can find it out.
fn write_log(log: &Mutex<Log>, writes: &Receiver<Write>, shared: &Shared) {
    for write in writes {
        let written = loop {
            match log.lock().write(&write) {
                Err(error) if is_full(&error) => {
                    if !shared.is_log_full.swap(true, Ordering::Relaxed) {
                        tracing::error!("{error:#}; waiting for room");
                    }
                    std::thread::sleep(FULL_DISK_RETRY);
                }
                result => break result,
            }
        };
        shared.is_log_full.store(false, Ordering::Relaxed);
        let _ = shared.reports.send(written.map(|()| Input::Written));
    }
}
