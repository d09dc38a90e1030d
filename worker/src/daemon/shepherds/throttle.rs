//! How many shepherds there may be, on a host that is short of processes or descriptors.

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit};

/// How long nothing is launched after a shortage, and how often one more shepherd is then allowed.
pub const STEP: Duration = Duration::from_millis(100);

/// Descriptors that are kept for the controller's link, the journal, and whatever the background
/// threads open.
const RESERVED_DESCRIPTORS: u64 = 32;
/// A slot needs its shepherd, its job, and two more processes, so that a script can run a pipeline.
const PROCESSES_PER_SLOT: u64 = 4;

pub struct Throttle {
    ceiling: usize,
    /// When the last shortage was, and how many shepherds were allowed just after it.
    shortage: Option<(Instant, usize)>,
}

impl Throttle {
    /// Raises the limit on descriptors as far as it goes, and works out how many shepherds the
    /// limits allow.
    pub fn from_limits() -> Self {
        let files = getrlimit(Resource::Nofile);
        let _ = rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit { current: files.maximum, ..files },
        );
        let files = getrlimit(Resource::Nofile).current;
        let is_exempt = rustix::process::getuid().is_root();
        let processes = getrlimit(Resource::Nproc).current.filter(|_| !is_exempt);
        let processes = processes.into_iter().chain(crate::cgroup::process_limit());
        let ceilings = (processes.map(|limit| limit / PROCESSES_PER_SLOT))
            .chain(files.map(|limit| limit.saturating_sub(RESERVED_DESCRIPTORS)));
        let ceiling = ceilings.min().and_then(|least| least.try_into().ok()).unwrap_or(usize::MAX);
        Self { ceiling: ceiling.max(1), shortage: None }
    }

    pub fn ceiling(&self) -> usize {
        self.ceiling
    }

    pub fn handle_shortage(&mut self, running: usize, now: Instant) {
        self.shortage = Some((now, running / 2));
    }

    pub fn allowed(&self, now: Instant) -> usize {
        let Some((at, base)) = self.shortage else { return self.ceiling };
        match (now.saturating_duration_since(at).as_millis() / STEP.as_millis()) as usize {
            0 => 0,
            steps => self.ceiling.min(base + steps),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_pauses_halves_and_is_slowly_forgotten() {
        let (mut throttle, now) = (Throttle { ceiling: 100, shortage: None }, Instant::now());
        throttle.handle_shortage(20, now);
        let allowed = [0, 1, 5, 1000].map(|steps| throttle.allowed(now + STEP * steps));
        assert_eq!(allowed, [0, 11, 15, 100]);
    }
}
