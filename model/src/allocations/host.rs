//! One host, and the allocations on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::gpu::GpuStatus;
use crate::host::{HostState, Offer};
use crate::resources::Used;
use crate::scheduler_interface::{Allocation, PrefetchQueue};
use crate::shape::Shape;
use crate::{AttemptId, Timestamp};

/// A position in [`super::Allocations::hosts`]. A removed host keeps its position until a new host
/// takes it over.
pub type HostId = usize;

#[derive(Debug, Clone, PartialEq)]
pub struct Host {
    pub name: String,
    pub offer: Arc<Offer>,
    pub state: HostState,
    pub connected: bool,
    pub used: Used,
    pub allocations: BTreeMap<AttemptId, Allocation>,
    pub prefetch: Option<PrefetchQueue>,
}

impl Host {
    /// An idle host that takes work.
    pub fn idle(name: String, offer: Arc<Offer>) -> Self {
        let (used, allocations, prefetch) = Default::default();
        Self { name, offer, state: HostState::Ok, connected: true, used, allocations, prefetch }
    }

    pub fn takes_work(&self) -> bool {
        self.state == HostState::Ok && self.connected
    }

    /// The time at which the host leaves, if that is before the time limit of an element that
    /// starts at `start`. An element with no limit may start regardless.
    pub fn leaves_before_end(&self, shape: &Shape, start: Timestamp) -> Option<Timestamp> {
        let end = start + shape.time_limit?;
        self.offer.leaves_at.filter(|&leaves_at| leaves_at < end)
    }

    /// The host's values of these labels of the topology, which together name its domain.
    pub fn domain(&self, levels: &[String]) -> Vec<Option<&str>> {
        levels.iter().map(|level| self.offer.labels.get(level).map(String::as_str)).collect()
    }

    pub fn free_cpus(&self) -> u32 {
        self.offer.cpus.saturating_sub(self.used.resources.cpus)
    }

    /// Who holds this GPU, without a reading.
    pub fn gpu_status(&self, id: &str) -> GpuStatus {
        let mut status = GpuStatus::default();
        for allocation in self.allocations.values() {
            for gpu in allocation.held().gpus.iter().filter(|gpu| gpu.id == id) {
                status.held.0 += gpu.share.0;
                status.jobs.push(allocation.attempt.job);
            }
        }
        status.jobs.dedup();
        status
    }

    /// How many more of the attempt's tasks its layout allows here.
    pub fn tasks_allowed(&self, shape: &Shape, whole: AttemptId) -> u32 {
        let Some(layout) = shape.layout else { return 1 };
        let members = self.allocations.range(whole..=AttemptId { member: u32::MAX, ..whole });
        let each = layout.member_tasks().unwrap_or(layout.most_per_host());
        layout.most_per_host().saturating_sub(each.saturating_mul(members.count() as u32))
    }
}

impl Used {
    pub fn add_allocation(&mut self, allocation: &Allocation) {
        self.add(&allocation.held());
    }

    pub fn remove_allocation(&mut self, allocation: &Allocation) {
        self.remove(&allocation.held());
    }
}
