//! Keeping each device's id while others go and come back.
//!
//! A driver numbers the devices that it has, so the later ones move up when one falls off the bus.
//! Jobs hold devices by their ids, which therefore must not move.

use std::collections::BTreeMap;

use super::Device;

pub const LOST: &str = "it has been lost, and needs a reset";

/// Gives the devices that a driver has `listed` the ids that they had in the `last` result, and adds
/// those that have gone missing.
pub fn keep_ids(last: &[Device], mut listed: Vec<Device>) -> Vec<Device> {
    let is_whole = |device: &Device| device.parent.is_none();
    // The number of a device's own file does not move. A GPU's instances have that file too.
    let is_same = |one: &Device, other: &Device| {
        one.files.first().is_some_and(|file| other.files.first() == Some(file))
    };
    let is_listed = |known: &Device| listed.iter().any(|device| is_same(device, known));
    let missing = last.iter().filter(|it| is_whole(it) && !it.files.is_empty() && !is_listed(it));
    let missing = Vec::from_iter(missing.cloned());
    let mut taken = Vec::from_iter(missing.iter().map(|device| device.gpu.id.clone()));
    let mut missing = missing.into_iter();

    let mut ids = BTreeMap::new();
    let mut new = Vec::new();
    for device in listed.iter_mut().filter(|device| is_whole(device)) {
        let number = device.gpu.id.clone();
        if let Some(known) = last.iter().find(|known| is_whole(known) && is_same(known, device)) {
            ids.insert(number, known.gpu.id.clone());
        } else if device.gpu.fault.is_some()
            && let Some(mut known) = missing.next()
        {
            // The driver counts this device and cannot say which it is.
            ids.insert(number.clone(), std::mem::replace(&mut known.gpu.id, number));
            known.gpu.fault = device.gpu.fault.take();
            *device = Device { links: BTreeMap::new(), ..known };
        } else {
            new.push(number);
        }
    }
    taken.extend(ids.values().cloned());
    for number in new {
        let spare = (0..).map(|it: u32| it.to_string());
        let id = [number.clone()].into_iter().chain(spare).find(|id| !taken.contains(id));
        taken.extend(id.clone());
        ids.extend(id.map(|id| (number, id)));
    }

    let id_of = |number: &String| ids.get(number).unwrap_or(number).clone();
    for device in &mut listed {
        let id = id_of(&device.gpu.id);
        device.drivers_id = Some(std::mem::replace(&mut device.gpu.id, id));
        device.parent = device.parent.as_ref().map(id_of);
        device.links = device.links.iter().map(|(peer, &count)| (id_of(peer), count)).collect();
    }
    for mut device in missing {
        (device.drivers_id, device.gpu.fault) = (None, Some(LOST.into()));
        listed.push(device);
    }
    listed
}
