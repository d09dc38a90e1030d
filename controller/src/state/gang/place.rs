//! Giving a parallel job members: on all of the hosts that were chosen, or on none.

use std::sync::Arc;
use std::time::Duration;

use xce_model::fault::Fault;
use xce_model::job::Layout;
use xce_model::schedule::{Change, DemandId, Grant, Resources, Shape};
use xce_model::units::{Gpus, Size};
use xce_model::{AttemptId, JobId};

use super::{Gang, Member};
use crate::state::dispatch::stale;
use crate::state::{Phase, State};

/// What a new member is to hold.
pub struct Berth {
    host: String,
    slots: u32,
    grant: Grant,
}

impl State {
    /// What a new element's members would hold, if it can start as placed. Changes nothing.
    pub(in crate::state) fn berths_for_start(
        &mut self,
        job: JobId,
        shape: &Arc<Shape>,
        placements: &[(String, u32)],
    ) -> Result<Vec<Berth>, Fault> {
        let layout = shape.layout.ok_or_else(|| stale(format!("job {job} is not parallel")))?;
        if !layout.allows_start(placements) {
            return Err(stale(format!("job {job} needs {layout}")));
        }
        self.allocations.admit_gang(shape).map_err(stale)?;
        // No real attempt has the number 0.
        self.berths(AttemptId { job, index: 0, number: 0, member: 0 }, shape, layout, placements)
    }

    /// Books each for a moment, since they may draw on the same host or shared resource.
    fn berths(
        &mut self,
        whole: AttemptId,
        shape: &Arc<Shape>,
        layout: Layout,
        placements: &[(String, u32)],
    ) -> Result<Vec<Berth>, Fault> {
        let mut members = placements.iter().flat_map(|(host, tasks)| {
            let slots = layout.member_tasks().unwrap_or(*tasks).max(1);
            std::iter::repeat_n((host, slots), (tasks / slots) as usize)
        });
        let (mut berths, mut trial) = (Vec::new(), Vec::new());
        let admitted = members.try_for_each(|(host, slots)| {
            let host_id = self.host_id(host)?;
            let grant =
                self.allocations.admit_member(shape, whole, host_id, slots, self.stored.now);
            let grant = grant.map_err(|refusal| stale(format!("on {host}, {refusal}")))?;
            let id = AttemptId { member: u32::MAX - trial.len() as u32, ..whole };
            let attempt = self.new_attempt(0, host, shape, grant.clone(), Phase::Assigned);
            self.allocations.allocate(host_id, attempt.allocation(id));
            trial.push((host_id, id));
            berths.push(Berth { host: host.clone(), slots, grant });
            Ok(())
        });
        trial.into_iter().for_each(|(host_id, id)| drop(self.allocations.release(host_id, id)));
        admitted.map(|()| berths)
    }

    pub(in crate::state) fn start_parallel(
        &mut self,
        demand: DemandId,
        placements: &[(String, u32)],
    ) -> Result<(), Fault> {
        let (_, shape, ready) = self.wanted(demand)?;
        let berths = self.berths_for_start(demand.job, &shape, placements)?;
        let (Some(index), Some(layout), Some(first)) = (ready.min(), shape.layout, berths.first())
        else {
            return Ok(());
        };
        let nothing = Grant { need: Resources::default(), devices: Vec::new() };
        let whole = self.place(demand.job, index, &first.host, &shape, nothing, Phase::Assigned);
        let gang = Gang {
            layout,
            members: Default::default(),
            last_member: 0,
            roster: Arc::default(),
            departed: Default::default(),
            target: layout.range().map_or(0, |(_, max)| max),
            replaced: 0,
            is_finishing: false,
            shortfall: None,
            verdict: None,
            cpu_time: Duration::ZERO,
            peak_mem: Size(0),
        };
        self.edit_attempt(whole, |attempt| attempt.gang = Some(Box::new(gang)));
        self.occupy(whole);
        self.enrol(whole, berths);
        self.settle_gang(whole);
        Ok(())
    }

    pub(in crate::state) fn grow(
        &mut self,
        whole: AttemptId,
        placements: &[(String, u32)],
    ) -> Result<(), Fault> {
        let bounds = self.attempt(whole).and_then(|attempt| attempt.bounds());
        let bounds = bounds.ok_or_else(|| stale(format!("attempt {whole} is not elastic")))?;
        let layout = bounds.shape.layout.filter(|layout| layout.allows_shares(placements));
        let layout =
            layout.ok_or_else(|| stale(format!("attempt {whole} cannot grow like that")))?;
        let tasks: u32 = placements.iter().map(|(_, tasks)| tasks).sum();
        let count = tasks / layout.member_tasks().unwrap_or(1);
        if !(bounds.missing.max(1)..=bounds.room).contains(&count) {
            return Err(stale(format!("attempt {whole} cannot take {count} more members")));
        }
        let berths = self.berths(whole, &bounds.shape, layout, placements)?;
        self.enrol(whole, berths);
        self.settle_gang(whole);
        Ok(())
    }

    /// Starts a member where one has just failed, and says whether that was possible.
    pub(super) fn replace_member(&mut self, whole: AttemptId, failed: &Member) -> bool {
        let Some(attempt) = self.attempt(whole).filter(|attempt| attempt.pause.is_none()) else {
            return false;
        };
        let (shape, placements) =
            (attempt.shape.clone(), [(failed.attempt.host.clone(), failed.slots)]);
        let berths =
            shape.layout.and_then(|layout| self.berths(whole, &shape, layout, &placements).ok());
        berths.map(|berths| self.enrol(whole, berths)).is_some()
    }

    fn enrol(&mut self, whole: AttemptId, berths: Vec<Berth>) {
        let Some(attempt) = self.attempt(whole) else { return };
        let (late, mut shape) = (attempt.elapsed(self.stored.now), attempt.shape.clone());
        if let Some(limit) = shape.time_limit.filter(|_| !late.is_zero()) {
            Arc::make_mut(&mut shape).time_limit = Some(limit.saturating_sub(late));
        }
        let mut newcomers = Vec::new();
        for Berth { host, slots, grant } in berths {
            let attempt = self.new_attempt(whole.number, &host, &shape, grant, Phase::Assigned);
            let gang = self.gang_mut(whole);
            gang.last_member += 1;
            let id = AttemptId { member: gang.last_member, ..whole };
            let allocation = attempt.allocation(id);
            // Announcing it settles these.
            let (rank, size, generation) = (0, 0, 0);
            let member = Member { attempt, slots, rank, size, generation, late, is_leaving: false };
            gang.members.insert(id.member, member);
            self.publish(Change::Allocated(allocation));
            newcomers.push(id);
        }
        // For `xcectl show`, the whole remembers the most that its members have held together.
        self.edit_attempt(whole, |attempt| {
            let held = attempt.held();
            attempt.grant.need = std::mem::take(&mut attempt.grant.need).max(held);
        });
        self.announce(whole, &newcomers);
    }
}

impl crate::state::Attempt {
    /// The CPUs, memory and GPUs of all of its parts.
    pub fn held(&self) -> Resources {
        let Some(gang) = &self.gang else { return self.grant.need.clone() };
        gang.members.values().fold(Resources::default(), |sum, member| {
            let (need, gpus) = (&member.attempt.grant.need, member.attempt.grant.gpus());
            Resources {
                cpus: sum.cpus.saturating_add(need.cpus),
                mem: Size(sum.mem.0.saturating_add(need.mem.0)),
                gpus: Gpus(sum.gpus.0.saturating_add(gpus.0)),
                ..sum
            }
        })
    }
}
