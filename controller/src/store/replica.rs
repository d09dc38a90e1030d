//! This controller's member of the Raft group: records go in, and come out committed.

use anyhow::Context;
use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::storage::MemStorage;
use raft::{RawNode, StateRole};
use serde::{Deserialize, Serialize};

use super::{seal, unseal};
use crate::state::Record;

const NODE_ID: u64 = 1;
/// One round applies about this many bytes of entries, which keeps it short.
const ROUND_BYTES: u64 = 4 << 20;

/// An entry's place in the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub index: u64,
    pub term: u64,
}

/// Durable storage for Raft's entries and votes.
pub trait Log {
    /// The entries after `snapshot`, with no gap. Damage is an error that names the place.
    fn load(&mut self, snapshot: Position) -> anyhow::Result<(HardState, Vec<Entry>)>;

    /// Replaces everything from the first of `entries` on, and returns once that is durable.
    fn append(&mut self, entries: &[Entry], state: &HardState) -> anyhow::Result<()>;

    /// Allows the entries up to `index` to be dropped, as a durable snapshot covers them.
    fn release(&mut self, index: u64);

    /// Where the log is, for messages.
    fn name(&self) -> String;
}

pub struct Replica<L> {
    /// Its storage is only a window on the log: what has not yet been applied.
    node: RawNode<MemStorage>,
    log: L,
    applied: Position,
    /// Bytes of entries applied since this was last reset, which decides when a snapshot is due.
    pub growth: u64,
}

impl<L: Log> Replica<L> {
    /// The entries after the snapshot come out of [`Replica::drive`] like any others.
    pub fn open(mut log: L, snapshot: Position) -> anyhow::Result<Self> {
        let (mut state, entries) = log.load(snapshot)?;
        let voters = ConfState::from(([NODE_ID], []));
        let window = MemStorage::new_with_conf_state(voters.clone());
        if snapshot.index > 0 {
            let mut base = Snapshot::default();
            let metadata = base.mut_metadata();
            (metadata.index, metadata.term) = (snapshot.index, snapshot.term);
            metadata.set_conf_state(voters);
            window.wl().apply_snapshot(base)?;
        }
        window.wl().append(&entries)?;
        state.commit = state.commit.max(snapshot.index);
        window.wl().set_hardstate(state);

        let config = raft::Config {
            id: NODE_ID,
            applied: snapshot.index,
            pre_vote: true,
            check_quorum: true,
            max_committed_size_per_ready: ROUND_BYTES,
            ..raft::Config::default()
        };
        let mut node =
            RawNode::new(&config, window, &slog::Logger::root(slog::Discard, slog::o!()))?;
        // The only voter need not wait for an election timeout.
        node.campaign()?;
        Ok(Self { node, log, applied: snapshot, growth: 0 })
    }

    pub fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub fn applied(&self) -> Position {
        self.applied
    }

    /// The position at which the record will come out of [`Replica::drive`], if it is committed.
    pub fn propose(&mut self, record: &Record) -> anyhow::Result<Position> {
        self.node.propose(Vec::new(), seal(record))?;
        Ok(Position { index: self.node.raft.raft_log.last_index(), term: self.node.raft.term })
    }

    pub fn has_work(&self) -> bool {
        self.node.has_ready()
    }

    /// Makes all proposals durable with one sync, and returns newly committed records in order.
    pub fn drive(&mut self) -> anyhow::Result<Vec<(Position, Record)>> {
        if !self.node.has_ready() {
            return Ok(Vec::new());
        }
        let mut ready = self.node.ready();
        let mut committed = ready.take_committed_entries();
        if ready.must_sync() {
            self.log.append(ready.entries(), &self.node.raft.hard_state())?;
            self.node.store().wl().append(ready.entries())?;
        }
        committed.extend(self.node.advance(ready).take_committed_entries());
        self.node.advance_apply();

        let mut records = Vec::with_capacity(committed.len());
        for entry in committed {
            self.applied = Position { index: entry.index, term: entry.term };
            self.growth += entry.data.len() as u64;
            // Raft opens each term with an empty entry.
            if !entry.data.is_empty() {
                let place = || format!("cannot read entry {} of {}", entry.index, self.log.name());
                records.push((self.applied, unseal(&entry.data).with_context(place)?));
            }
        }
        self.node.store().wl().compact(self.applied.index)?;
        Ok(records)
    }

    pub fn release(&mut self, index: u64) {
        self.log.release(index);
    }
}
