//! What the watch does about the attempt's GPUs.

use xce_model::gpu::GpuOffence;
use xce_model::job::{Ending, StopCause};
use xce_model::units::Size;
use xce_protocol::message::Action;

use super::{Phase, Watch};
use crate::channel::Notice;
use crate::shepherd::error_log::append_to_file;
use crate::shepherd::gpu_loan::LoanStep;
use crate::shepherd::part::Part;

impl Watch<'_, '_> {
    /// Acts on what the samples of the GPUs have shown, and takes a loan of them further.
    pub(super) fn follow_gpus(&mut self) {
        if matches!(self.part, Part::SiteScript { .. }) {
            return;
        }
        if let Some(ending) = self.control.gpus.verdict.take() {
            let is_idle = matches!(ending, Ending::GpuOffence(GpuOffence::Idle(_)));
            self.cut_short(ending);
            if is_idle { self.terminate() } else { self.kill() }
        }
        let Part::Job { cgroup, errors, .. } = self.part else { return };
        if let Some((errors, line)) = errors.zip(self.control.gpus.warning.take()) {
            append_to_file(errors, &line);
        }
        if let (Some(cgroup), Some(limit)) = (cgroup, self.control.mem_limit) {
            cgroup.raise_limit(Size(limit.0 + self.control.gpu_loan.room().unwrap_or_default().0));
        }
        while self.phase == Phase::Running
            && let steps @ [_, ..] =
                &self.control.gpu_loan.advance(&self.control.gpus, self.is_paused)[..]
        {
            for step in steps {
                self.take_loan_step(step);
            }
        }
    }

    fn take_loan_step(&mut self, step: &LoanStep) {
        let action = match step {
            LoanStep::Answer(answer) => {
                return self.control.tell(&Notice::Offloaded(answer.clone()));
            }
            LoanStep::Abandon => {
                self.cut_short(Ending::Stopped(StopCause::Preempted));
                return self.kill();
            }
            LoanStep::Suspend => Action::Suspend,
            LoanStep::Resume => Action::Resume,
        };
        self.control.record(action);
        self.act(action);
    }
}
