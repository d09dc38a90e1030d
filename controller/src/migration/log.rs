//! Converting the entries of a log of format 1.
//!
//! Format 1 entries did not name elements or GPUs, so the log is replayed to find out which were
//! meant. The result depends on the entries alone, so every controller of a cluster gets the same.
//! The conversion relies on the resolver choosing as format 1 did, which the released fixtures
//! test.

use anyhow::Context;
use raft::eraftpb::EntryType;
use xce_model::{AttemptId, Timestamp};

use super::format1::{CommandV1, NewStepV1, RecordV1, SubmitV1};
use super::{OLD_FORMAT, read_old};
use crate::state::{
    Audited, Command, LogRecord, Preview, Snapshot, StartStep, State, StepAllocation, SubmitCommand,
};
use crate::store::{Loaded, Log, Position, Write, entry_of, record_in, seal};
use crate::tokens::TokenMint;

/// Rewrites all the entries after the snapshot in one transaction, committed or not.
pub fn convert(log: &mut Log, position: Position, snapshot: Snapshot) -> anyhow::Result<()> {
    let Loaded { state: vote, mut entries } = log.load(position)?;
    if !entries.iter().any(|entry| record_in(entry).starts_with(&[OLD_FORMAT])) {
        return Ok(());
    }
    // The mint needs no secret, because only orders hold tokens and no order is sent.
    let mut state = State::new(snapshot, TokenMint::new(&[]));
    for entry in entries.iter_mut().filter(|entry| !record_in(entry).is_empty()) {
        let old = read_old(record_in(entry));
        let old = old.with_context(|| format!("cannot read entry {} of the log", entry.index))?;
        let changes_members = entry.entry_type == EntryType::EntryConfChange;
        *entry = entry_of(Position::of(entry), changes_members, seal(&replay(&mut state, old)));
    }
    log.write(&Write { entries, state: vote, ..Write::default() })
}

/// Applies an old record, and returns the new record that has the same effect.
fn replay(state: &mut State, RecordV1 { at, command }: RecordV1) -> LogRecord {
    let CommandV1::Decide(decisions) = command else {
        let record = LogRecord { at, command: translate(state, at, command) };
        // A refusal is replayed as faithfully as a success.
        let _ = state.apply(record.clone());
        return record;
    };
    // Each decision took whatever the earlier ones, some of which may have failed, had left.
    let mut dispatches = Vec::new();
    for decision in decisions {
        let resolved = state.resolve(vec![decision]);
        let _ = state.execute_at(at, Command::Dispatch(resolved.clone()));
        dispatches.extend(resolved);
    }
    state.settle();
    LogRecord { at, command: Command::Dispatch(dispatches) }
}

fn translate(state: &State, at: Timestamp, command: CommandV1) -> Command {
    match command {
        CommandV1::Submit(submit) => Command::Submit(translate_submit(state, at, submit)),
        CommandV1::Control(control) => Command::Control(control.into()),
        CommandV1::Decide(decisions) => Command::Dispatch(state.resolve(decisions)),
        CommandV1::ReserveSet(request) => translate_step(state, &request),
        CommandV1::Deed { by, action, command } => {
            let command = command.map(|inner| Box::new(translate(state, at, *inner)));
            Command::Audited(Audited { by, action, command })
        }
        CommandV1::Lead { name } => Command::Lead { name },
        CommandV1::Configure(conf) => Command::Configure(conf),
        CommandV1::Tick => Command::Tick,
        CommandV1::Evict { count } => Command::Evict { count },
        CommandV1::ExpireKeys { sessions_before, named_before } => {
            Command::ExpireKeys { sessions_before, named_before }
        }
        CommandV1::Join(join) => Command::Join(join.into()),
        CommandV1::Reports { from, reports } => Command::Reports { from, reports },
        CommandV1::Offer { from, offer } => Command::Offer { from, offer },
        CommandV1::Disconnected(from) => Command::Disconnected(from),
        CommandV1::Lost(from) => Command::Lost(from),
        CommandV1::Hosts(control) => Command::Hosts(control),
        CommandV1::Queue(control) => Command::Queue(control),
        CommandV1::SetResource { name, host_group, count } => {
            Command::SetResource { name, host_group, count }
        }
        CommandV1::FinishSets(steps) => Command::FinishSteps(steps),
        CommandV1::Member(change) => Command::Member(change),
        CommandV1::Trust(change) => Command::Trust(change),
        CommandV1::Provision(change) => Command::Provision(change),
        CommandV1::Hooked { event } => Command::Hooked { event },
    }
}

fn translate_submit(state: &State, at: Timestamp, old: SubmitV1) -> SubmitCommand {
    let SubmitV1 { user, key, environment_id, environment, jobs, from_history, hosts, unamended } =
        old;
    let (from_history, placements) = (from_history.into(), Vec::new());
    let mut submit = SubmitCommand {
        affiliation: Default::default(),
        user,
        key,
        environment_id,
        environment,
        jobs: jobs.into_iter().map(super::sbatch::without_helper).collect(),
        from_history,
        placements,
        unamended,
    };
    if !hosts.is_empty()
        && let Ok(Preview::Demands(demand, indexes)) = state.preview(&submit, at.max(state.now()))
    {
        submit.placements = state.resolve_new(&demand.shape, indexes, &hosts);
    }
    submit
}

/// The step's client spoke the old protocol, and is gone. Only the step's number is worth keeping,
/// because output files are named after it.
fn translate_step(state: &State, NewStepV1 { job, key, .. }: &NewStepV1) -> Command {
    let index = job.index.unwrap_or(0);
    match state.job(job.job).and_then(|record| record.attempt(index)) {
        Some(attempt) => Command::StartStep(StartStep {
            attempt: AttemptId { job: job.job, index, number: attempt.number, member: 0 },
            generation: attempt.generation(),
            step: StepAllocation { key: *key, members: Vec::new(), record: None },
        }),
        None => Command::FinishSteps(Vec::new()),
    }
}
