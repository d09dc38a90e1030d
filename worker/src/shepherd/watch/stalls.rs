//! What the watch does about a job's `--stall-after`.

use std::time::Instant;

use super::{Phase, Watch};
use crate::account::privileged;
use crate::processes::{self, Process};
use crate::shepherd::part::Part;
use crate::shepherd::stall_watch::RankTicks;

impl Watch<'_, '_> {
    /// Looks for progress and inspects the job as far as is due, and returns when to go on.
    pub(super) fn follow_progress(&mut self, now: Instant) -> Option<Instant> {
        if !matches!(self.part, Part::Job { .. }) || self.phase != Phase::Running {
            return None;
        }
        let mut watch = self.control.stall.take()?;
        let mut notices = Vec::new();
        if watch.next_look <= now {
            let pumped = self.control.pump.as_ref().map_or(0, |pump| pump.output_bytes());
            let output = pumped.wrapping_add(self.control.steps.output_bytes());
            notices.extend(watch.look(output, self.control.clock.elapsed(now), now));
        }
        if watch.next_inspection(now).is_some_and(|due| due <= now) {
            let tree = privileged(processes::descendants).unwrap_or_default();
            notices.extend(watch.inspect(self.rank_ticks(&tree), &tree, now));
        }
        for notice in notices {
            self.control.tell(&notice);
        }
        let next = watch.next_inspection(now).into_iter().fold(watch.next_look, Instant::min);
        self.control.stall = Some(watch);
        Some(next)
    }

    /// A member that has processes but no tasks counts as one rank.
    fn rank_ticks(&self, tree: &[Process]) -> RankTicks {
        let mut ticks = self.control.steps.rank_ticks(tree);
        if ticks.is_empty() && !tree.is_empty() {
            ticks.push((self.control.rank, tree.iter().map(|it| it.cpu_ticks).sum()));
        }
        ticks
    }
}
