//! The arithmetic of one host's resources.

use std::collections::BTreeMap;

use crate::host::Offer;
use crate::schedule::{Activity, Allocation, Grant, Resources};
use crate::units::Gpus;

/// What is in use on one host. It is kept apart from the offer, which can shrink below it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Used {
    pub cpus: u32,
    pub mem: u64,
    pub disk: u64,
    /// Thousandths, by device id.
    pub gpus: BTreeMap<String, u32>,
    /// Shared resources are listed here too, though their limit lies elsewhere.
    pub resources: BTreeMap<String, u64>,
}

/// The first resource of which a host has too little.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortage<'a> {
    Cpus,
    Mem,
    Disk,
    Gpus,
    Resource(&'a str),
}

impl Used {
    /// `is_local` picks the counted resources that this host must supply.
    pub fn shortage<'a>(
        &self,
        offer: &Offer,
        need: &'a Resources,
        is_local: impl Fn(&str) -> bool,
    ) -> Option<Shortage<'a>> {
        if need.cpus > offer.cpus.saturating_sub(self.cpus) {
            return Some(Shortage::Cpus);
        }
        if need.mem.0 > offer.mem.0.saturating_sub(self.mem) {
            return Some(Shortage::Mem);
        }
        if need.disk.0 > offer.disk.0.saturating_sub(self.disk) {
            return Some(Shortage::Disk);
        }
        if need.gpus.0 > 0
            && self.devices_for(offer, need.gpus).count() < need.gpus.devices() as usize
        {
            return Some(Shortage::Gpus);
        }
        let mut local = need.resources.iter().filter(|(name, _)| is_local(name));
        let lacking = local.find(|(name, count)| *count > self.free_resource(offer, name));
        lacking.map(|(name, _)| Shortage::Resource(name))
    }

    pub fn free_resource(&self, offer: &Offer, name: &str) -> u64 {
        let amount = |amounts: &BTreeMap<String, u64>| amounts.get(name).copied().unwrap_or(0);
        amount(&offer.resources).saturating_sub(amount(&self.resources))
    }

    /// The devices with room for a share of `gpus`, and the thousandths in use on each.
    pub fn devices_for<'a>(
        &self,
        offer: &'a Offer,
        gpus: Gpus,
    ) -> impl Iterator<Item = (u32, &'a String)> {
        let loads = offer.gpus.iter().map(|id| (self.gpus.get(id).copied().unwrap_or(0), id));
        loads.filter(move |(load, _)| load + gpus.share() <= Gpus::DEVICE)
    }

    /// Picks devices for a need that fits. A share goes to the fullest device with room for it,
    /// which keeps whole ones free.
    pub fn grant(&self, offer: &Offer, need: Resources) -> Grant {
        let mut devices = Vec::new();
        if need.gpus.0 > 0 {
            let mut fitting: Vec<_> = self.devices_for(offer, need.gpus).collect();
            fitting.sort_by_key(|(load, _)| std::cmp::Reverse(*load));
            let wanted = need.gpus.devices() as usize;
            devices.extend(fitting.into_iter().take(wanted).map(|(_, id)| id.clone()));
        }
        Grant { need, devices }
    }

    pub fn take(&mut self, grant: &Grant) {
        self.cpus += grant.need.cpus;
        self.mem += grant.need.mem.0;
        self.disk += grant.need.disk.0;
        for id in &grant.devices {
            *self.gpus.entry(id.clone()).or_default() += grant.need.gpus.share();
        }
        for (name, count) in &grant.need.resources {
            *self.resources.entry(name.clone()).or_default() += count;
        }
    }

    pub fn give(&mut self, grant: &Grant) {
        self.cpus -= grant.need.cpus;
        self.mem -= grant.need.mem.0;
        self.disk -= grant.need.disk.0;
        for id in &grant.devices {
            subtract(&mut self.gpus, id, grant.need.gpus.share());
        }
        for (name, count) in &grant.need.resources {
            subtract(&mut self.resources, name, *count);
        }
    }

    pub fn add(&mut self, allocation: &Allocation) {
        self.take(&allocation.grant);
        self.cpus -= lent_cpus(allocation);
    }

    pub fn remove(&mut self, allocation: &Allocation) {
        self.cpus += lent_cpus(allocation);
        self.give(&allocation.grant);
    }
}

fn lent_cpus(allocation: &Allocation) -> u32 {
    match allocation.activity {
        Activity::Preempted => allocation.grant.need.cpus,
        _ => 0,
    }
}

fn subtract<T>(amounts: &mut BTreeMap<String, T>, key: &str, amount: T)
where
    T: std::ops::SubAssign + Default + PartialEq,
{
    if let Some(left) = amounts.get_mut(key) {
        *left -= amount;
        if *left == T::default() {
            amounts.remove(key);
        }
    }
}
