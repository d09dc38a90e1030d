//! What a controller has made durable. Writes that are under way are events, which a crash drops.

use raft::eraftpb::{Entry, HardState};

use crate::state::Snapshot;
use crate::store::{Loaded, Position, Write, snapshot};

#[derive(Default)]
pub struct Disk {
    snapshot: Option<(Position, Vec<u8>)>,
    state: HardState,
    entries: Vec<Entry>,
}

impl Disk {
    pub fn write(&mut self, write: Write) {
        let replaced = write.restarts_at.map(|snapshot| snapshot.index);
        let replaced = replaced.or(write.entries.first().map(|first| first.index));
        let is_kept = |index| index > write.released && replaced.is_none_or(|first| index < first);
        self.entries.retain(|entry| is_kept(entry.index));
        self.entries.extend(write.entries);
        self.state = write.state;
    }

    /// An older snapshot never replaces a newer one.
    pub fn write_snapshot(&mut self, position: Position, stored: &Snapshot) {
        if self.snapshot.as_ref().is_none_or(|(old, _)| old.index < position.index) {
            self.snapshot = Some((position, snapshot::encode(position, stored)));
        }
    }

    pub fn load(&mut self) -> (Position, Snapshot, Loaded) {
        let decoded = self.snapshot.as_ref().map(|(_, bytes)| snapshot::decode(bytes).unwrap());
        let (position, stored) = decoded.unwrap_or_default();
        let is_overruled =
            |entry: &Entry| entry.index == position.index && entry.term != position.term;
        if self.entries.iter().any(is_overruled) {
            self.entries.retain(|entry| entry.index < position.index);
        }
        let entries: Vec<_> =
            self.entries.iter().filter(|entry| entry.index > position.index).cloned().collect();
        let has_no_gap = (position.index + 1..).zip(&entries).all(|(index, e)| e.index == index);
        assert!(has_no_gap, "the log does not follow on from the snapshot at {position:?}");
        (position, stored, Loaded { state: self.state.clone(), entries })
    }
}
