//! Forecasting for provisioners: how many new workers the waiting jobs would keep busy.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::Timestamp;
use xce_model::host::Offer;
use xce_model::provision::ProvisionerConf;
use xce_model::shape::Shape;
use xce_model::units::Span;

use crate::Scheduler;
use crate::distribution::Distributor;
use crate::reservation::Reservations;
use crate::shape_classes::Class;
use xce_model::allocations::{Allocations, Host};

/// Why a provisioner's workers could never run a shape, in words that follow "they".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("are not for this user")]
    User,
    #[error("{0}")]
    Mismatch(String),
    #[error("are too small")]
    Size,
    #[error("are too few")]
    Count,
    #[error("take time limits of up to {0}")]
    Time(Span),
}

/// What one element takes of a provisioner's workers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Fit {
    /// The number of workers, which is a fraction if several elements fit on one worker.
    workers: f64,
    tasks_per_worker: u32,
    /// How many elements the shared resources would allow now.
    allowed: u32,
}

/// What one element of the shape would take of the provisioner's workers.
pub fn fit(
    allocations: &Allocations,
    shape: &Shape,
    provisioner: &ProvisionerConf,
) -> Result<Fit, Unfit> {
    let ProvisionerConf { users, max_workers, max_workers_per_user, .. } = provisioner;
    if !users.is_empty() && !allocations.conf.lists_user(users, &shape.user) {
        return Err(Unfit::User);
    }
    // A provisioner starts the controller's own release of the worker.
    let offer = Offer { level: u16::MAX, ..provisioner.offer.clone() };
    let host = Host::idle(provisioner.host_name(0), Arc::new(offer));
    let request = allocations
        .request_on(shape, &host)
        .map_err(|mismatch| Unfit::Mismatch(mismatch.describe_hosts()))?;
    let longest = provisioner.longest_job(allocations.conf.timing.kill_grace);
    if let Some(longest) = longest.filter(|&longest| shape.time_limit > Some(longest)) {
        return Err(Unfit::Time(Span(longest)));
    }
    let (room, layout) = (allocations.room(&request, &host, &host.used), shape.tasks());
    let portions = || layout.portions(layout.least_tasks());
    if !allocations.fits_when_idle(&host, &request)
        || portions().any(|portion| portion.least > room)
    {
        return Err(Unfit::Size);
    }
    let hosts: u32 = portions().map(|it| it.tasks.div_ceil(it.most.min(room))).sum();
    if hosts > *max_workers.min(max_workers_per_user) {
        return Err(Unfit::Count);
    }
    Ok(Fit {
        workers: match hosts {
            1 if !shape.request.exclusive => 1.0 / f64::from(room / layout.least_tasks()),
            _ => hosts.into(),
        },
        tasks_per_worker: room.min(layout.most_per_host()),
        allowed: allocations.shared_room(
            &request,
            &host,
            &allocations.shared_used,
            &Default::default(),
        ) / layout.least_tasks(),
    })
}

/// What rounding may have added to a sum of fractions of a worker.
const SLACK: f64 = 1e-6;

impl Scheduler {
    /// For each user who waits, how many new workers of each provisioner that user's jobs would
    /// use. `most` gives the number of workers that the provisioner at a position could have on the
    /// way for a user. A job goes to the first provisioner that has room for it. `provided` names
    /// the workers that provisioners have supplied so far.
    pub fn forecast<'a>(
        &self,
        provided: impl Iterator<Item = &'a String>,
        most: impl Fn(usize, &str) -> u32,
        now: Timestamp,
    ) -> BTreeMap<&str, Vec<u32>> {
        let provisioners = &self.allocations.conf.provisioners;
        let provided = provided.filter_map(|name| self.allocations.host(name));
        let empty = Vec::from_iter(provided.filter(|host| host.allocations.is_empty()));
        let mut filled = BTreeMap::<&str, Vec<f64>>::new();
        for (_, class) in self.classes.all.iter().filter(|(_, class)| class.queue.is_some()) {
            let user = &class.shape.user;
            let filled = filled.entry(user).or_insert_with(|| vec![0.0; provisioners.len()]);
            let mut served = 0;
            for (position, filled) in filled.iter_mut().enumerate() {
                let Ok(fit) = fit(&self.allocations, &class.shape, &provisioners[position]) else {
                    continue;
                };
                let idle = self.idle_hosts_for(&class.shape, fit, &empty, now);
                let left = f64::from(most(position, user)) + idle - *filled;
                let room = ((left / fit.workers + SLACK) as u32).min(fit.allowed);
                let count = self.startable(class, served + u64::from(room), now) - served;
                *filled += (count as f64 * fit.workers - idle).max(0.0);
                served += count;
            }
        }
        let whole = |filled: Vec<f64>| filled.iter().map(|it| (it - SLACK).ceil() as u32).collect();
        filled.into_iter().map(|(user, filled)| (user, whole(filled))).collect()
    }

    /// Whether the host is open and empty, and no waiting job could use it.
    pub fn is_spare(&self, name: &str, now: Timestamp) -> bool {
        self.allocations.host(name).is_some_and(|host| {
            let suits = |class: &Class| {
                self.allocations.could_take(&class.shape, host, now).is_some()
                    && self.allocations.room_within_limits(&class.shape, now) > 0
            };
            host.takes_work()
                && host.allocations.is_empty()
                && !self.classes.all.iter().any(|(_, class)| suits(class))
        })
    }

    /// How many of the class's elements wait for nothing but hosts, counting no further than `most`.
    fn startable(&self, class: &Class, most: u64, now: Timestamp) -> u64 {
        let most = most.min(self.allocations.room_within_limits(&class.shape, now));
        let mut total = 0;
        for (_, entry) in class.waiting.iter() {
            total += u64::from(entry.count);
            if total >= most {
                return most;
            }
        }
        total
    }

    /// How many idle hosts the shape can already count on. For a job of several hosts, these are
    /// the hosts that stand empty while it waits for the rest. Otherwise they are the provided
    /// workers that have joined and have no job yet.
    fn idle_hosts_for(&self, shape: &Shape, fit: Fit, empty: &[&Host], now: Timestamp) -> f64 {
        if fit.workers <= 1.0 {
            let suits = |host: &&&Host| self.allocations.could_take(shape, host, now).is_some();
            return empty.iter().filter(suits).count() as f64;
        }
        let distributor = Distributor::new(&self.allocations, shape);
        let none = Reservations::default();
        let is_idle = |&id: &usize| distributor.room_now(id, &none, now) >= fit.tasks_per_worker;
        (0..self.allocations.hosts.len()).filter(is_idle).count() as f64
    }
}
