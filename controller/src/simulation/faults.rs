//! What goes wrong.

use std::time::Duration;

use fastrand::Rng;

use xce_protocol::codec::level::{FIRST_LEVEL, LEVEL};

use super::controller::state_of;
use super::{Event, Node, START, Simulation};
use crate::commit::{Input, Proposal, RaftRole};
use crate::state::{Command, HostConnection};
use crate::store::Position;

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// A controller's process is killed, or its machine loses power.
    Crash,
    /// All the controllers' machines lose power.
    Blackout,
    Restart,
    /// A controller's process is stopped for a while, as by SIGSTOP.
    Freeze,
    FullDisk,
    SlowDisk,
    Partition,
    Delay,
    Loss,
    BrokenLink,
    ClockStep,
    WorkerCrash,
    /// Some programs are of the first level, until a restart brings them the newest.
    Upgrade,
    /// Controllers are added, removed, and handed the lead.
    Members,
    /// An administrator takes one controller for the last survivor, while the others still run.
    Recovery,
}

impl Fault {
    pub fn choose(rng: &mut Rng) -> Vec<Self> {
        use Fault::*;
        let common = [
            Crash,
            Blackout,
            Restart,
            Freeze,
            FullDisk,
            SlowDisk,
            Partition,
            Delay,
            Loss,
            BrokenLink,
            ClockStep,
            WorkerCrash,
            Upgrade,
            Members,
        ];
        let mut faults: Vec<_> = common.into_iter().filter(|_| rng.bool()).collect();
        faults.extend((rng.u8(..6) == 0).then_some(Recovery));
        faults.extend(faults.is_empty().then_some(Crash));
        faults
    }
}

impl Simulation {
    pub fn strike(&mut self) {
        if self.is_calm {
            return;
        }
        let pause = self.span(0, 2000);
        self.after(pause, Event::Fault);
        let (count, most) = (self.controllers.len(), self.pick(&[300, 3000, 15_000]));
        let leader = self.controllers.iter().position(|one| one.leader_state().is_some());
        let (any, length) = (self.rng.usize(..count), self.span(0, most));
        let victim = leader.filter(|_| self.rng.bool()).unwrap_or(any);
        let (fault, coin) = (self.pick(&self.faults.clone()), self.rng.bool());
        match fault {
            Fault::Crash => self.kill_controller(victim, coin),
            Fault::Blackout => {
                for number in 0..count {
                    self.kill_controller(number, true);
                }
            }
            Fault::Restart => self.stop_controller(victim),
            Fault::Freeze => self.controllers[victim].stopped_until = self.now + length,
            Fault::FullDisk => self.controllers[victim].full_until = self.now + length,
            Fault::Partition => {
                self.partition(victim, length);
                // A proxy between the controllers may close the connections of a leader that lives on.
                if coin {
                    self.hang_up_on_peers(victim);
                }
            }
            Fault::BrokenLink => {
                if let Some(link) = self.rng.choice(self.network.links()) {
                    self.break_link(link);
                }
            }
            Fault::ClockStep => {
                let start_time = &mut self.controllers[victim].start_time;
                *start_time =
                    if *start_time > START + HOUR / 2 || (coin && *start_time > START - HOUR / 2) {
                        *start_time - HOUR
                    } else {
                        *start_time + HOUR
                    };
            }
            Fault::WorkerCrash => {
                let worker = self.rng.usize(..self.workers.len());
                self.kill_worker(worker, coin);
                if let Some(leader) = leader.filter(|&leader| coin && leader == victim) {
                    self.fence(leader, worker);
                }
            }
            Fault::Upgrade if coin => self.upgrade_controller(any),
            Fault::Upgrade => {
                let worker = self.rng.usize(..self.workers.len());
                self.upgrade_worker(worker);
            }
            Fault::Recovery if self.epoch == 0 => self.recover(any),
            // These faults act wherever a message or a write is made, and need no trigger.
            Fault::SlowDisk | Fault::Delay | Fault::Loss | Fault::Members | Fault::Recovery => {}
        }
    }

    /// Tells the leader that the worker's machine has lost power, as the site's fence command would.
    fn fence(&mut self, leader: usize, worker: usize) {
        let Some(live) = self.controllers[leader].leader_state() else { return };
        let host = format!("w{worker}");
        let (Some(record), &RaftRole::Leader { term, .. }) =
            (live.state.hosts().get(&host), &live.role)
        else {
            return;
        };
        let from = HostConnection { host, number: record.connection };
        drop(live);
        self.checks.count("hosts fenced");
        self.feed(leader, Input::proposing(Proposal::Command(Command::Fenced(from)), None, term));
    }

    /// The level of a program that is being installed.
    pub fn installed_level(&mut self) -> u16 {
        let is_old = !self.is_calm && self.faults.contains(&Fault::Upgrade) && !self.one_in(3);
        if is_old { FIRST_LEVEL } else { LEVEL }
    }

    fn upgrade_controller(&mut self, number: usize) {
        if self.controllers[number].level < LEVEL {
            self.kill_controller(number, false);
            self.controllers[number].level = LEVEL;
        }
    }

    fn upgrade_worker(&mut self, number: usize) {
        if self.workers[number].level < LEVEL {
            self.kill_worker(number, false);
            self.workers[number].level = LEVEL;
        }
    }

    /// Cuts the victim and some others off from the rest, in one direction or both.
    fn partition(&mut self, victim: usize, length: Duration) {
        let nodes = ((0..self.controllers.len()).map(Node::Controller))
            .chain((0..self.workers.len()).map(Node::Worker))
            .chain((0..self.clients.len()).map(Node::Client));
        let (inside, outside): (Vec<_>, Vec<_>) =
            nodes.partition(|&node| node == Node::Controller(victim) || self.one_in(3));
        let (outwards, inwards) =
            self.pick(&[(true, true), (true, true), (true, false), (false, true)]);
        for (one, other) in
            inside.iter().flat_map(|&one| outside.iter().map(move |&other| (one, other)))
        {
            for (from, to) in
                outwards.then_some((one, other)).into_iter().chain(inwards.then_some((other, one)))
            {
                self.network.cut(from, to);
                self.after(length, Event::Mend(from, to));
            }
        }
    }

    /// Does what `xced recover` does.
    fn recover(&mut self, number: usize) {
        self.kill_controller(number, false);
        let controller = &mut self.controllers[number];
        let (snapshot, stored, log) = controller.disk.load();
        let mut state = state_of(stored);
        let last = log.replay(snapshot, |_, record| drop(state.apply(record))).unwrap();
        let mut stored = state.snapshot();
        if controller.is_retired || !stored.cluster.members().by_id.contains_key(&controller.id) {
            return;
        }
        stored.refound(controller.id, 1000, START + self.now);
        let position = Position { index: last.index + 1, term: last.term + 1 };
        controller.disk.write_snapshot(position, &stored);
        (controller.epoch, self.epoch) = (stored.cluster.epoch(), stored.cluster.epoch());
        self.checks.note_recovery();
    }

    /// Ends all the faults, but leaves the clocks as they are.
    pub fn calm(&mut self) {
        self.is_calm = true;
        self.network.mend_all();
        for number in 0..self.controllers.len() {
            let controller = &mut self.controllers[number];
            (controller.stopped_until, controller.full_until) = Default::default();
            if controller.epoch != self.epoch {
                self.retire(number);
            }
            self.upgrade_controller(number);
        }
        for number in 0..self.workers.len() {
            self.upgrade_worker(number);
        }
    }
}
