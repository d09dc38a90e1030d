//! The arithmetic of one host's resources.

use std::collections::BTreeMap;

use xce_protocol::host::Offer;
use xce_protocol::schedule::{Activity, Allocation, Holding, Need};
use xce_protocol::units::Gpus;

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
        need: &'a Need,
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
    pub fn holding(&self, offer: &Offer, need: Need) -> Holding {
        let mut devices = Vec::new();
        if need.gpus.0 > 0 {
            let mut fitting: Vec<_> = self.devices_for(offer, need.gpus).collect();
            fitting.sort_by_key(|(load, _)| std::cmp::Reverse(*load));
            let wanted = need.gpus.devices() as usize;
            devices.extend(fitting.into_iter().take(wanted).map(|(_, id)| id.clone()));
        }
        Holding { need, devices }
    }

    pub fn take(&mut self, holding: &Holding) {
        self.cpus += holding.need.cpus;
        self.mem += holding.need.mem.0;
        self.disk += holding.need.disk.0;
        for id in &holding.devices {
            *self.gpus.entry(id.clone()).or_default() += holding.need.gpus.share();
        }
        for (name, count) in &holding.need.resources {
            *self.resources.entry(name.clone()).or_default() += count;
        }
    }

    pub fn give(&mut self, holding: &Holding) {
        self.cpus -= holding.need.cpus;
        self.mem -= holding.need.mem.0;
        self.disk -= holding.need.disk.0;
        for id in &holding.devices {
            subtract(&mut self.gpus, id, holding.need.gpus.share());
        }
        for (name, count) in &holding.need.resources {
            subtract(&mut self.resources, name, *count);
        }
    }

    pub fn add(&mut self, allocation: &Allocation) {
        self.take(&allocation.holding);
        self.cpus -= lent_cpus(allocation);
    }

    pub fn remove(&mut self, allocation: &Allocation) {
        self.cpus += lent_cpus(allocation);
        self.give(&allocation.holding);
    }
}

fn lent_cpus(allocation: &Allocation) -> u32 {
    match allocation.activity {
        Activity::Preempted => allocation.holding.need.cpus,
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
