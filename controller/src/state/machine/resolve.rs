//! Turning a scheduler's decisions into what the log holds, by naming their elements and GPUs.
//!
//! Resolving runs on the leader alone, and changes no state. The chosen elements and GPUs are
//! checked again when the record is applied.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::allocations::HostId;
use xce_model::fault::Fault;
use xce_model::resources::Used;
use xce_model::scheduler_interface::{Decision, Demand, DemandId};
use xce_model::shape::Shape;
use xce_model::{AttemptId, IndexSet};

use super::{State, stale};
use crate::state::command::{Dispatch, ElementPlacement, MemberPlacement};

/// Remembers what the earlier decisions of a batch have taken.
struct Resolver<'a> {
    state: &'a State,
    /// Each demand's shape, and its ready elements that no decision has had yet.
    ready: BTreeMap<DemandId, (Arc<Shape>, IndexSet)>,
    /// What is in use on the hosts whose GPUs the batch has changed.
    used: BTreeMap<HostId, Used>,
}

impl State {
    fn resolver(&self) -> Resolver<'_> {
        Resolver { state: self, ready: BTreeMap::new(), used: BTreeMap::new() }
    }

    pub fn resolve(&self, decisions: Vec<Decision>) -> Vec<Dispatch> {
        let mut resolver = self.resolver();
        let resolve = |decision| resolver.resolve(decision).unwrap_or_else(Dispatch::Refused);
        decisions.into_iter().map(resolve).collect()
    }

    /// The placements of a job that is being submitted. Each of `hosts` has a number of the job's
    /// elements or, for a parallel job, a number of its tasks.
    pub fn resolve_new(
        &self,
        shape: &Shape,
        mut indexes: IndexSet,
        hosts: &[(String, u32)],
    ) -> Vec<ElementPlacement> {
        let mut resolver = self.resolver();
        match shape.layout {
            Some(_) => Vec::from_iter(resolver.parallel(shape, &mut indexes, hosts).ok().flatten()),
            None => hosts
                .iter()
                .flat_map(|(host, count)| resolver.elements(shape, &mut indexes, host, *count))
                .collect(),
        }
    }

    /// Resolves the start of a job's only element, which will be ready once the attempt `ending` is over.
    /// That attempt's end is being logged.
    pub fn resolve_successor(
        &self,
        (demand, index): (&Demand, u32),
        host: &str,
        ending: AttemptId,
    ) -> Dispatch {
        let mut resolver = self.resolver();
        if let Some((_, member)) = self.jobs.member(ending)
            && let Some(id) = self.allocations().id(&member.host)
        {
            resolver.used_on(id).remove(&member.grant);
        }
        let placements = resolver.elements(&demand.shape, &mut IndexSet::from([index]), host, 1);
        Dispatch::Start { demand: demand.id, placements, falls_short: false }
    }

    /// The shape of a demand that has elements which may start, and those elements.
    pub(super) fn demanded(&self, demand: DemandId) -> Result<(Arc<Shape>, IndexSet), Fault> {
        let job = self.job(demand.job).map(|job| (job, job.ready(demand.variant)));
        match job.filter(|(job, ready)| !ready.is_empty() && job.allowance() > 0) {
            Some((job, ready)) => Ok((Arc::new(job.shape(demand.variant)), ready)),
            None => Err(stale(format!("job {} has nothing that waits for resources", demand.job))),
        }
    }
}

/// Takes the lowest `count` indexes out of `ready`.
fn take_first(ready: &mut IndexSet, count: u32) -> IndexSet {
    let mut taken = ready.clone();
    taken.remove_biggest(ready.len().saturating_sub(count.into()));
    ready.remove_smallest(taken.len());
    taken
}

impl Resolver<'_> {
    fn resolve(&mut self, decision: Decision) -> Result<Dispatch, Fault> {
        Ok(match decision {
            Decision::Start { demand, host, count } => {
                self.with_ready(demand, |it, shape, ready| {
                    if shape.layout.is_some() {
                        return Err(stale(xce_model::allocations::AdmissionRefusal::Parallel));
                    }
                    let placements = it.elements(shape, ready, &host, count);
                    Ok(Dispatch::Start {
                        demand,
                        falls_short: placements.len() < count as usize,
                        placements,
                    })
                })?
            }
            Decision::StartParallel { demand, placements } => {
                self.with_ready(demand, |it, shape, ready| {
                    if shape.layout.is_none() {
                        return Err(stale(format!("job {} is not parallel", demand.job)));
                    }
                    let placement = it.parallel(shape, ready, &placements);
                    let placement =
                        placement.map_err(|needs| stale(format!("job {} {needs}", demand.job)))?;
                    let falls_short = placement.is_none();
                    Ok(Dispatch::Start {
                        demand,
                        placements: Vec::from_iter(placement),
                        falls_short,
                    })
                })?
            }
            Decision::Prefetch { demand, host, count } => {
                self.with_ready(demand, |it, _, ready| {
                    let job = &it.state.jobs[demand.job];
                    let untried = ready.iter().take_while(|&index| job.attempts_made(index) == 0);
                    let count = untried.take(count as usize).count() as u32;
                    let mut indexes = take_first(ready, count);
                    indexes.optimize();
                    Ok(Dispatch::Prefetch { demand, host, indexes })
                })?
            }
            Decision::Grow { attempt, placements } => {
                let shape = self.state.jobs.attempt(attempt).map(|it| &it.shape);
                let shape = shape.filter(|shape| shape.tasks().allows_shares(&placements));
                let shape = shape
                    .ok_or_else(|| stale(format!("attempt {attempt} cannot grow like that")))?;
                Dispatch::Grow { attempt, members: self.members(shape, &placements) }
            }
            Decision::RevokePrefetch { host } => Dispatch::RevokePrefetch { host },
            Decision::Preempt { attempt, how } => Dispatch::Preempt { attempt, how },
            Decision::Offload { attempt, room } => Dispatch::Offload { attempt, room },
            Decision::Reclaim { attempt, claim } => Dispatch::Reclaim { attempt, claim },
            Decision::Resume { attempt } => Dispatch::Resume { attempt },
            Decision::Shrink { member } => Dispatch::Shrink { member },
        })
    }

    fn with_ready(
        &mut self,
        demand: DemandId,
        resolve: impl FnOnce(&mut Self, &Shape, &mut IndexSet) -> Result<Dispatch, Fault>,
    ) -> Result<Dispatch, Fault> {
        // An earlier decision may yet be refused, so elements are named again once all are taken.
        let rest = self.ready.remove(&demand).filter(|(_, ready)| !ready.is_empty());
        let (shape, mut ready) = rest.map_or_else(|| self.state.demanded(demand), Ok)?;
        let dispatch = resolve(self, &shape, &mut ready);
        self.ready.insert(demand, (shape, ready));
        dispatch
    }

    /// Up to `count` elements of an ordinary job, all on one host.
    fn elements(
        &mut self,
        shape: &Shape,
        ready: &mut IndexSet,
        host: &str,
        count: u32,
    ) -> Vec<ElementPlacement> {
        let indexes = Vec::from_iter(ready.iter().take(count as usize));
        ready.remove_smallest(indexes.len() as u64);
        let place = |index| ElementPlacement { index, members: vec![self.member(shape, host, 1)] };
        indexes.into_iter().map(place).collect()
    }

    /// The first ready element of a parallel job. The error is in words that follow the job's id.
    fn parallel(
        &mut self,
        shape: &Shape,
        ready: &mut IndexSet,
        hosts: &[(String, u32)],
    ) -> Result<Option<ElementPlacement>, String> {
        if !shape.tasks().allows_start(hosts) {
            return Err(format!("needs {}", shape.tasks()));
        }
        let index = ready.min();
        ready.remove_smallest(1);
        Ok(index.map(|index| ElementPlacement { index, members: self.members(shape, hosts) }))
    }

    fn members(&mut self, shape: &Shape, hosts: &[(String, u32)]) -> Vec<MemberPlacement> {
        let mut members = Vec::new();
        for (host, tasks) in hosts {
            members
                .extend(shape.tasks().members(*tasks).map(|each| self.member(shape, host, each)));
        }
        members
    }

    fn member(&mut self, shape: &Shape, name: &str, tasks: u32) -> MemberPlacement {
        let allocations = self.state.allocations();
        let mut gpus = Vec::new();
        if let Some(id) = allocations.id(name)
            && let host = &allocations.hosts[id]
            && !host.offer.gpus.is_empty()
            && let Ok(request) = allocations.request_on(shape, host)
        {
            let used = self.used_on(id);
            gpus = used.choose_gpus(&*host.offer, &request, tasks);
            used.add(&request.grant(tasks, &*host.offer, gpus.clone()));
        }
        MemberPlacement { host: name.into(), tasks, gpus }
    }

    fn used_on(&mut self, id: HostId) -> &mut Used {
        self.used.entry(id).or_insert_with(|| self.state.allocations().hosts[id].used.clone())
    }
}
