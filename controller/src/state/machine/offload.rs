//! Lending a preempted job's GPUs, whose contents wait in the host's memory meanwhile.

use xce_model::AttemptId;
use xce_model::fault::Fault;
use xce_model::job::StopCause;
use xce_model::resources::Resource;
use xce_model::units::Size;
use xce_protocol::message::Action;

use super::{State, stale};
use crate::state::jobs::{Offload, Pause};

impl State {
    /// Sets host memory aside, and asks the worker to move the contents of the job's GPUs there.
    pub(super) fn offload(&mut self, id: AttemptId, room: Size) -> Result<(), Fault> {
        let able = self.jobs.member(id).filter(|(attempt, member)| {
            attempt.may_pause()
                && attempt.offload.is_none()
                && attempt.gang.is_none()
                && !attempt.is_ending()
                && !member.grant.gpus.is_empty()
        });
        let (_, member) = able.ok_or_else(|| stale(format!("attempt {id} cannot lend GPUs")))?;
        let host = &self.allocations().hosts[self.host_id(&member.host)?];
        if !host.offer.offloads_gpus || host.used.free(&*host.offer, Resource::Mem) < room.0 {
            return Err(stale(format!("{} cannot take {room} from its GPUs", host.name)));
        }
        self.jobs.edit_attempt(id).offload = Some(Offload::Ordered(room));
        self.tell(id, Action::Offload(room));
        self.publish_member(id);
        Ok(())
    }

    pub(super) fn offloaded(&mut self, id: AttemptId, result: Result<Size, String>) {
        let attempt = self.jobs.edit_attempt(id);
        let Some(Offload::Ordered(room)) = attempt.offload else { return };
        match result {
            Ok(size) => {
                attempt.offload = Some(Offload::Done(size.min(room)));
                self.pause(id, Pause::preemption(self.out.now));
            }
            Err(_) => {
                attempt.offload = Some(Offload::Failed);
                self.publish_member(id);
            }
        }
    }

    /// Stops the jobs that have lent a GPU which is no longer there to be given back.
    pub(super) fn stop_stranded_lenders(&mut self, name: &str) {
        let Some(host) = self.allocations().host(name) else { return };
        let is_in_service = |id: &String| host.offer.gpus_in_service().any(|gpu| gpu.id == *id);
        let lenders = host.allocations.values().filter(|it| it.activity.is_preempted());
        let stranded =
            lenders.filter(|it| !it.lent().gpus.iter().all(|gpu| is_in_service(&gpu.id)));
        for id in Vec::from_iter(stranded.map(|allocation| allocation.attempt)) {
            if self.jobs.attempt(id).is_some_and(|attempt| !attempt.is_ending()) {
                self.stop(id, StopCause::GpuFailed);
            }
        }
    }
}
