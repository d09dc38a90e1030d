//! What must reach the disk, and the messages that may not leave before it has. One write is under
//! way at a time, and all that comes up meanwhile shares the next.

use std::time::Duration;

use raft::eraftpb::{Entry, HardState, Message};

use crate::store::{Position, Write};

#[derive(Default)]
pub struct Writes {
    next: Option<(Write, HeldMessages)>,
    /// The write in progress: when it began, the state that it stores, and the messages that wait
    /// for it.
    under_way: Option<(Duration, HardState, HeldMessages)>,
    /// The term, vote and commit index that are on disk.
    pub durable: HardState,
}

#[derive(Default)]
pub struct HeldMessages {
    /// The number of the last of Raft's `Ready`s that the write settles.
    pub ready: u64,
    pub messages: Vec<Message>,
}

impl Writes {
    /// Asks for a write, even one that only records the vote.
    pub fn add(&mut self, restarts_at: Option<Position>, entries: Vec<Entry>) {
        let (write, _) = self.next.get_or_insert_default();
        if restarts_at.is_some() {
            *write = Write { restarts_at, ..Write::default() };
        }
        if let Some(first) = entries.first() {
            write.entries.truncate(write.entries.partition_point(|old| old.index < first.index));
        }
        write.entries.extend(entries);
    }

    /// Holds the messages until all that has been added is durable, or returns them if it is.
    pub fn hold(&mut self, ready: u64, messages: Vec<Message>) -> Option<HeldMessages> {
        let next = self.next.as_mut().map(|(_, waiting)| waiting);
        let Some(waiting) = next.or(self.under_way.as_mut().map(|(.., waiting)| waiting)) else {
            return Some(HeldMessages { ready, messages });
        };
        waiting.ready = ready;
        waiting.messages.extend(messages);
        None
    }

    pub fn begin(&mut self, state: HardState, released: u64, now: Duration) -> Option<Write> {
        if self.under_way.is_some() {
            return None;
        }
        let (write, waiting) = self.next.take()?;
        self.under_way = Some((now, state.clone(), waiting));
        Some(Write { state, released, ..write })
    }

    pub fn finish(&mut self) -> Option<HeldMessages> {
        let (_, state, waiting) = self.under_way.take()?;
        self.durable = state;
        Some(waiting)
    }

    pub fn is_idle(&self) -> bool {
        self.next.is_none() && self.under_way.is_none()
    }

    /// How long the write that is under way has taken.
    pub fn delay(&self, now: Duration) -> Duration {
        self.under_way.as_ref().map_or(Duration::ZERO, |(began, ..)| now.saturating_sub(*began))
    }
}
