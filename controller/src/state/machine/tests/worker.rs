//! A model of a worker, which does what it is told and reports it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use xce_model::job::{Ending, Exit, Outcome, Roster};
use xce_model::{AttemptId, IndexSet, Timestamp};
use xce_protocol::message::{Action, Order, Report};

use crate::state::HostConnection;

pub const CPUS: u32 = 3;

/// What decides whether one attempt may take over another's slot.
type Lane = (Holders, xce_protocol::message::Assignment);

/// A job's queue and account.
type Holders = (String, Option<xce_model::BString>);

fn holders(launch: &xce_protocol::message::JobLaunch) -> Holders {
    (launch.queue.clone(), launch.spec.options.account().cloned())
}

#[derive(Default)]
pub struct Worker {
    pub link: Option<HostConnection>,
    pub orders: VecDeque<Order>,
    pub reports: Vec<Report>,
    pub running: BTreeMap<AttemptId, Lane>,
    pub suspended: BTreeSet<AttemptId>,
    pub prefetched: VecDeque<(AttemptId, Lane)>,
    pub started: BTreeSet<AttemptId>,
    /// What each member has last been told.
    pub rosters: BTreeMap<AttemptId, Arc<Roster>>,
}

impl Worker {
    pub fn start(&mut self, id: AttemptId, lane: Lane, at: Timestamp) {
        if self.started.insert(id) {
            self.running.insert(id, lane);
            self.reports.push(Report::Started { attempt: id, at });
        }
        let awake = self.running.iter().filter(|(id, _)| !self.suspended.contains(id));
        assert!(
            awake.map(|(_, (_, grant))| grant.cpus).sum::<u32>() <= CPUS,
            "over-committed: {:?}",
            self.running
        );
    }

    pub fn end(&mut self, id: AttemptId, ending: Ending, code: u8, now: Timestamp) {
        let Some(lane) = self.running.remove(&id) else { return };
        let hands_on = !self.suspended.remove(&id) && ending == Ending::Finished;
        let outcome = Outcome {
            exit: Some(Exit::Code(code)),
            run_time: Duration::from_millis(30),
            ..Outcome::bare(ending, now)
        };
        self.reports.push(Report::Ended { attempt: id, outcome });
        if let Some((next, lane)) =
            self.prefetched.pop_front_if(|(_, next)| hands_on && *next == lane)
        {
            self.start(next, lane, now);
        }
    }

    pub fn give_back(&mut self, which: impl Fn(AttemptId) -> bool) {
        for (id, _) in self.prefetched.iter().filter(|(id, _)| which(*id)) {
            self.reports
                .push(Report::Returned { job: id.job, indexes: IndexSet::from([id.index]) });
        }
        self.prefetched.retain(|(id, _)| !which(*id));
    }

    pub fn obey(&mut self, order: Order, now: Timestamp) {
        match order {
            Order::Start { job_launch: plan, attempts, .. } => {
                for (id, grant) in attempts {
                    self.prefetched.retain(|(queued, _)| *queued != id);
                    if let Some(membership) = &grant.membership {
                        self.learn(id, &membership.roster);
                    }
                    self.start(id, (holders(&plan), grant), now);
                }
            }
            Order::Prefetch { job_launch: plan, assignment: grant, indexes, .. } => {
                let queued = |index| {
                    (
                        AttemptId { job: plan.job, index, number: 1, member: 0 },
                        (holders(&plan), grant.clone()),
                    )
                };
                self.prefetched.extend(indexes.into_iter().map(queued));
            }
            Order::Roster { attempts, roster } => {
                for id in attempts {
                    self.learn(id, &roster);
                }
            }
            Order::RevokePrefetch => self.give_back(|_| true),
            Order::Act { attempts, action } => {
                for id in attempts {
                    self.act(id, action, now);
                }
            }
            _ => {}
        }
    }

    pub fn learn(&mut self, id: AttemptId, roster: &Arc<Roster>) {
        let last = self.rosters.insert(id, roster.clone());
        assert!(last.is_none_or(|last| last.generation <= roster.generation), "{id} went back");
    }

    pub fn act(&mut self, attempt: AttemptId, action: Action, now: Timestamp) {
        match action {
            Action::Stop(cause) => {
                self.give_back(|id| id == attempt);
                self.end(attempt, Ending::Stopped(cause), 0, now);
            }
            Action::Suspend
                if self.running.contains_key(&attempt) && !self.suspended.contains(&attempt) =>
            {
                self.suspended.insert(attempt);
                self.reports.push(Report::Suspended { attempt });
            }
            Action::Resume if self.suspended.contains(&attempt) => {
                self.suspended.remove(&attempt);
                self.reports.push(Report::Resumed { attempt });
            }
            _ => {}
        }
    }
}
