//! Who holds what now.

use xce_model::limits::SLOT_ROWS;
use xce_model::metrics::HostShare;
use xce_model::resources::Resources;
use xce_model::units::Gpus;

use crate::commit::LiveState;

pub(super) fn slots(live: &LiveState) -> Vec<HostShare> {
    let mut rows = Vec::<HostShare>::new();
    let allocations =
        live.state.allocations().hosts.iter().flat_map(|host| host.allocations.values());
    for held in allocations.filter(|held| !held.activity.is_preempted()) {
        let (job, is_full) = (held.attempt.job, rows.len() == SLOT_ROWS);
        let Resources { cpus, gpus, .. } = held.grant.resources;
        match rows.last_mut().filter(|last| last.job == job && last.host == held.host) {
            Some(row) => {
                row.cpus = row.cpus.saturating_add(cpus);
                row.gpus = Gpus(row.gpus.0.saturating_add(gpus.0));
            }
            None if is_full => break,
            None => {
                // The name is cut short, since a label needs no more and all the rows must fit one
                // frame.
                let name = live.state.job(job).map(|job| job.spec.name().iter().take(64).copied());
                let name = Vec::from_iter(name.into_iter().flatten()).into();
                let (host, user) = (held.host.clone(), held.shape.user.clone());
                rows.push(HostShare { host, job, name, user, cpus, gpus });
            }
        }
    }
    rows
}
