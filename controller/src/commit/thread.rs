//! The commit thread, and the scribe beside it that writes the log.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Select, Sender};
use parking_lot::Mutex;
use xce_protocol::codec;
use xce_protocol::message::{Opcode, Request};

use super::wiring::Wiring;
use super::{Clock, Core, Ending};
use crate::net::Call;
use crate::store::{Log, Write, is_full};

/// What may wait in each of the thread's bounded queues, and the most that one round takes.
pub const QUEUE_LENGTH: usize = 4096;
const FULL_DISK_RETRY: Duration = Duration::from_millis(100);
/// How soon it looks again whether history has caught up.
const BACK_PRESSURE_POLL: Duration = Duration::from_millis(10);

pub type Input = super::Input<Call>;

pub struct Queues {
    /// It is left alone while the core wants no more, which slows the senders down.
    pub proposals: Receiver<Input>,
    /// The bodies of the other controllers' frames.
    pub mail: Receiver<Vec<u8>>,
    /// From this controller's own threads, each of which waits for its last to be taken up.
    pub reports: Receiver<anyhow::Result<Input>>,
}

/// Runs until the core ends, or cannot go on.
pub fn run(
    mut core: Core<Wiring>,
    log: Log,
    queues: &Queues,
    archivist: JoinHandle<()>,
) -> anyhow::Result<Ending> {
    let shared = core.outside.shared.clone();
    let log = Arc::new(Mutex::new(log));
    let (writes, queue) = crossbeam_channel::unbounded();
    let (scribe_log, reports) = (log.clone(), shared.reports.clone());
    crate::spawn("scribe", move || scribe(&scribe_log, &queue, &reports))?;

    let ending = loop {
        core.outside.measure_room();
        take_inputs(&mut core, queues)?;
        let rest = core.advance(Clock::read())?;
        if let Some(write) = core.outside.write.take() {
            // With no heartbeats to keep up, waiting here saves two hops between threads.
            let is_lone = core.replica.members().is_lone();
            match is_lone.then(|| log.lock().write(&write)) {
                Some(Ok(())) => {
                    core.handle(Input::Written, Clock::read())?;
                    continue;
                }
                Some(Err(error)) if !is_full(&error) => return Err(error),
                _ => drop(writes.send(write)),
            }
        }
        if let Some(ending) = core.ending() {
            break ending;
        }
        wait(queues, core.wants_proposals(), rest);
    };
    core.snapshot();
    drop(core);
    let _ = archivist.join();
    Ok(ending)
}

/// Proposals come last, so that they reach Raft together.
fn take_inputs(core: &mut Core<Wiring>, queues: &Queues) -> anyhow::Result<()> {
    for body in queues.mail.try_iter().take(QUEUE_LENGTH) {
        let Ok(Request::Raft(letter)) = Request::decode(Opcode::Raft, &body) else { continue };
        match codec::decode(&letter) {
            Ok(envelope) => core.handle(Input::Envelope(envelope), Clock::read())?,
            Err(error) => tracing::warn!("cannot read another controller's message: {error}"),
        }
    }
    for report in queues.reports.try_iter() {
        core.handle(report?, Clock::read())?;
    }
    for _ in 0..QUEUE_LENGTH {
        let proposal = core.wants_proposals().then(|| queues.proposals.try_recv().ok());
        let Some(proposal) = proposal.flatten() else { break };
        core.handle(proposal, Clock::read())?;
    }
    Ok(())
}

fn wait(queues: &Queues, wants_proposals: bool, rest: Duration) {
    let mut select = Select::new();
    select.recv(&queues.mail);
    select.recv(&queues.reports);
    wants_proposals.then(|| select.recv(&queues.proposals));
    let _ = select.ready_timeout(if wants_proposals { rest } else { rest.min(BACK_PRESSURE_POLL) });
}

/// A full disk is waited out. After any other failure the file's state is unknown, and only a
/// restart can find it out.
fn scribe(log: &Mutex<Log>, writes: &Receiver<Write>, reports: &Sender<anyhow::Result<Input>>) {
    for write in writes {
        let written = loop {
            match log.lock().write(&write) {
                Err(error) if is_full(&error) => std::thread::sleep(FULL_DISK_RETRY),
                result => break result,
            }
        };
        let _ = reports.send(written.map(|()| Input::Written));
    }
}
