//! Allocating on trial, so that each of several starts is judged with the earlier ones in place.

use super::HostId;
use crate::scheduler_interface::Allocation;
use crate::{AttemptId, JobId};

/// Anything that keeps allocations.
pub trait Allocator {
    /// Returns the allocation of the same attempt that this one replaces.
    fn allocate(&mut self, host: HostId, allocation: Allocation) -> Option<Allocation>;

    fn release(&mut self, host: HostId, attempt: AttemptId) -> Option<Allocation>;
}

/// Allocations that last until [`Trial::roll_back`].
#[derive(Default)]
#[must_use = "a trial must be rolled back"]
pub struct Trial {
    /// Each attempt that was allocated, with its earlier allocation.
    undo: Vec<(HostId, AttemptId, Option<Allocation>)>,
}

impl Trial {
    pub fn allocations_made(&self) -> usize {
        self.undo.len()
    }

    /// An id for a new attempt. No real attempt has the number 0.
    pub fn new_attempt(&self, job: JobId) -> AttemptId {
        AttemptId { job, index: self.undo.len() as u32, number: 0, member: 0 }
    }

    /// An id for a new member of a parallel job. Real members are numbered from the other end.
    pub fn new_member(&self, whole: AttemptId) -> AttemptId {
        AttemptId { member: u32::MAX - self.undo.len() as u32, ..whole }
    }

    pub fn allocate(&mut self, allocator: &mut impl Allocator, host: HostId, new: Allocation) {
        let attempt = new.attempt;
        self.undo.push((host, attempt, allocator.allocate(host, new)));
    }

    pub fn roll_back(&mut self, allocator: &mut impl Allocator) {
        while let Some((host, attempt, earlier)) = self.undo.pop() {
            match earlier {
                Some(earlier) => allocator.allocate(host, earlier),
                None => allocator.release(host, attempt),
            };
        }
    }
}
