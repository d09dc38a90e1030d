//! Carrying out a scheduler's decisions. Each is checked here, since the state may have moved on
//! and an external scheduler may be wrong.

use xce_model::allocations::HostId;

use xce_model::fault::Fault;

use super::{State, stale};
use crate::state::command::Dispatch;

use crate::state::user_records::Receipt;

impl State {
    pub(super) fn dispatch(&mut self, dispatches: Vec<Dispatch>) -> Receipt {
        let mut refused = Vec::new();
        for (position, dispatch) in (0..).zip(dispatches) {
            if let Err(fault) = self.dispatch_one(dispatch) {
                refused.push((position, fault));
            }
        }
        Receipt::Decided(refused)
    }

    fn dispatch_one(&mut self, dispatch: Dispatch) -> Result<(), Fault> {
        match dispatch {
            Dispatch::Start { demand, placements, falls_short } => {
                self.start(demand, placements)?;
                match falls_short {
                    true => Err(stale(format!("job {} has fewer elements ready", demand.job))),
                    false => Ok(()),
                }
            }
            Dispatch::Prefetch { demand, host, indexes } => self.prefetch(demand, &host, indexes),
            Dispatch::RevokePrefetch { host } => {
                self.host_id(&host)?;
                self.hosts.revoke_prefetch(&host, &mut self.out);
                Ok(())
            }
            Dispatch::Preempt { attempt, how } => self.preempt(attempt, how),
            Dispatch::Offload { attempt, room } => self.offload(attempt, room),
            Dispatch::Resume { attempt } => self.end_preemption(attempt),
            Dispatch::Grow { attempt, members } => self.grow(attempt, members),
            Dispatch::Shrink { member } => self.shrink(member),
            Dispatch::Reclaim { attempt, claim } => self.reclaim(attempt, claim),
            Dispatch::Refused(fault) => Err(fault),
        }
    }

    pub(super) fn host_id(&self, name: &str) -> Result<HostId, Fault> {
        let id = self.allocations().id(name).filter(|_| self.hosts.get(name).is_some());
        id.ok_or_else(|| stale(format!("there is no host {name:?}")))
    }
}
