//! The recent part of the log, in memory. Raft reads nothing else: a follower that needs more gets
//! a snapshot.

use std::collections::VecDeque;

use raft::eraftpb::{Entry, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

use crate::store::{Position, record_in};

pub struct LogWindow {
    initial: RaftState,
    /// The last entry that has been dropped from the window.
    base: Position,
    entries: VecDeque<Entry>,
    bytes: u64,
}

/// About how many bytes an entry takes in memory.
pub fn entry_bytes(entry: &Entry) -> u64 {
    (size_of::<Entry>() + record_in(entry).len()) as u64
}

impl LogWindow {
    pub fn new(initial: RaftState, base: Position) -> Self {
        Self { initial, base, entries: VecDeque::new(), bytes: 0 }
    }

    /// Replaces everything from the first of `entries` on.
    pub fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        while let Some(replaced) = self.entries.pop_back_if(|old| old.index >= first.index) {
            self.bytes -= entry_bytes(&replaced);
        }
        self.bytes += entries.iter().map(entry_bytes).sum::<u64>();
        self.entries.extend(entries.iter().cloned());
    }

    pub fn restart_at(&mut self, base: Position) {
        (self.base, self.entries, self.bytes) = (base, VecDeque::new(), 0);
    }

    /// Drops entries up to `index`, for as long as the window holds more than `bytes`.
    pub fn trim(&mut self, index: u64, bytes: u64) {
        while self.bytes > bytes
            && let Some(old) = self.entries.pop_front_if(|old| old.index <= index)
        {
            self.base = Position::of(&old);
            self.bytes -= entry_bytes(&old);
        }
    }

    fn offset(&self, index: u64) -> raft::Result<usize> {
        let offset = index.checked_sub(self.base.index + 1).ok_or(StorageError::Compacted)?;
        Ok(offset as usize)
    }
}

impl Storage for LogWindow {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let (most, mut size) = (max_size.into().unwrap_or(u64::MAX), 0);
        let mut entries = Vec::new();
        for entry in self.entries.range(self.offset(low)?..self.offset(high)?) {
            size += entry_bytes(entry);
            if entry.index != low && size > most {
                break;
            }
            entries.push(entry.clone());
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index == self.base.index {
            return Ok(self.base.term);
        }
        Ok(self.entries.get(self.offset(index)?).ok_or(StorageError::Unavailable)?.term)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.base.index + self.entries.len() as u64)
    }

    /// Returns a snapshot without data, which only tells the follower to fetch a real one.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Ok(super::snapshot_at(self.base, Default::default()))
    }
}
