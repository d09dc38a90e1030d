//! Judging one attempt by the samples of the host's GPUs.

use std::time::Duration;

use xce_model::gpu::{GpuOffence, GpuUse};
use xce_model::job::{Ending, StopCause};
use xce_model::units::{Gpus, Size, Span};

use crate::gpu::{GpuView, Sample};
use crate::processes::Pid;

#[derive(Default)]
pub struct GpuWatch {
    view: GpuView,
    idle_timeout: Option<Duration>,
    /// For how long all of the attempt's devices have been idle.
    idle: Duration,
    pub rounds: u64,
    pub used: Option<GpuUse>,
    /// The attempt's processes on its own devices in the latest round, with their memory on each.
    pub processes: Vec<(Pid, Size)>,
    /// In the latest round one of the attempt's devices had processes that may or may not be its own.
    pub has_untraced: bool,
    /// How the attempt must end.
    pub verdict: Option<Ending>,
    /// A line for the job's log.
    pub warning: Option<String>,
}

impl GpuWatch {
    pub fn new(view: &GpuView, idle_timeout: Option<Duration>) -> Self {
        let view = GpuView { own: view.own.clone(), hidden: Vec::new(), ..*view };
        Self { view, idle_timeout, ..Self::default() }
    }

    pub fn is_measured(&self) -> bool {
        self.view.is_measured
    }

    /// `is_running` is false while the attempt is suspended, and before its owner's commands begin.
    pub fn handle_samples(&mut self, samples: &[Sample], shepherd: Pid, is_running: bool) {
        self.rounds += 1;
        self.processes.clear();
        self.has_untraced = false;
        let (mut is_idle, mut interval) = (true, Duration::ZERO);
        for sample in samples {
            let id = &sample.reading.id;
            let ours =
                sample.processes.iter().filter(|process| process.ancestors.contains(&shepherd));
            let ours = Vec::from_iter(ours.map(|process| (process.pid, process.mem)));
            let Some(own) = self.view.own.iter().find(|own| own.id == *id).cloned() else {
                if is_running && !ours.is_empty() {
                    self.convict(GpuOffence::Trespass(id.clone()));
                }
                continue;
            };
            if sample.has_failed {
                self.verdict.get_or_insert(Ending::Stopped(StopCause::GpuFailed));
            }
            let held = Size(ours.iter().map(|(_, mem)| mem.0).sum());
            if let Some(limit) = own.mem_limit.filter(|&limit| held > limit) {
                self.convict(GpuOffence::OverShare(limit));
            }
            let is_untraced =
                ours.is_empty() && sample.processes.iter().any(|it| it.ancestors.is_empty());
            self.has_untraced |= is_untraced;
            // A driver does not say which of the processes on a shared device keep it busy.
            let may_be_ours = own.share.0 == Gpus::DEVICE || !ours.is_empty() || is_untraced;
            let utilisation = if may_be_ours { sample.reading.utilisation } else { Some(0) };
            self.processes.extend(ours);
            if is_running {
                *self.used.get_or_insert_default() += use_in(sample, own.share, utilisation, held);
                is_idle &= utilisation.map_or(held.0 == 0 && !is_untraced, |percent| percent == 0);
                interval = sample.interval;
            }
        }
        if !interval.is_zero() {
            self.count_idle_time(if is_idle { self.idle + interval } else { Duration::ZERO });
        }
    }

    fn convict(&mut self, offence: GpuOffence) {
        if self.view.is_enforced {
            self.verdict.get_or_insert(Ending::GpuOffence(offence));
        }
    }

    fn count_idle_time(&mut self, idle: Duration) {
        let before = std::mem::replace(&mut self.idle, idle);
        let Some(timeout) = self.idle_timeout else { return };
        if before < timeout / 2 && idle >= timeout / 2 {
            let (half, all) = (Span(timeout / 2), Span(timeout));
            self.warning = Some(format!(
                "xce: the job's GPUs have been idle for {half}, and its queue ends it at {all}\n"
            ));
        }
        if before < timeout && idle >= timeout {
            self.verdict.get_or_insert(Ending::GpuOffence(GpuOffence::Idle(timeout)));
        }
    }
}

/// What one sample adds to the use of an attempt that has this share of the device.
fn use_in(sample: &Sample, share: Gpus, utilisation: Option<u8>, held: Size) -> GpuUse {
    let measured = utilisation.map_or(Duration::ZERO, |_| sample.interval.mul_f64(share.as_f64()));
    GpuUse {
        measured,
        busy: measured * u32::from(utilisation.unwrap_or(0)) / 100,
        peak_mem: held,
        millijoules: (sample.millijoules as f64 * share.as_f64()) as u64,
    }
}
