//! Pinning the pool's attempts to CPUs, and moving an attempt whose CPUs others have taken.

use xce_model::AttemptId;

use super::{Pool, Shepherd};
use crate::channel::{Command, ToShepherd};
use crate::daemon::host::Cpu;
use crate::daemon::shepherds::pinning::least_loaded;

impl Pool {
    pub fn set_pinnable(&mut self, cpus: Vec<Cpu>) {
        self.pinnable = cpus;
    }

    pub fn take_moves(&mut self) -> Vec<(AttemptId, Vec<usize>)> {
        std::mem::take(&mut self.moves)
    }

    /// The CPUs of the running attempts of the other shepherds.
    fn taken_by_others(&self, key: usize) -> impl Iterator<Item = usize> {
        let others = self
            .shepherds
            .iter()
            .filter(move |&(other, it)| other != key && it.running.is_some() && !it.is_suspended);
        others.flat_map(|(_, other)| other.cpus.iter().copied())
    }

    pub(super) fn choose_cpus(&self, key: usize, wanted: usize) -> Vec<usize> {
        let Shepherd { cpus, preferences, .. } = &self.shepherds[key];
        least_loaded(&self.pinnable, self.taken_by_others(key), cpus, wanted, preferences)
    }

    /// Moves a running attempt off the CPUs that others have taken.
    pub(super) fn move_if_crowded(&mut self, key: usize) {
        let Shepherd { running: Some((attempt, _)), is_suspended: false, cpus: from, .. } =
            &self.shepherds[key]
        else {
            return;
        };
        if self.taken_by_others(key).all(|cpu| from.binary_search(&cpu).is_err()) {
            return;
        }
        let (attempt, from, to) = (*attempt, from.clone(), self.choose_cpus(key, from.len()));
        if to == from || to.len() != from.len() {
            return;
        }
        // Between attempts the shepherd goes by the CPUs of its last launch, which no longer hold.
        (self.shepherds[key].cpus, self.shepherds[key].serves) = (to.clone(), None);
        self.moves.push((attempt, to.clone()));
        self.send_to(key, &ToShepherd::Command(Command::MoveToCpus { from, to }));
    }
}
