//! XCE's placement policy: changes go in, decisions and pending reasons come out. It opens no
//! socket or file, reads no clock and draws no randomness.

pub mod books;
pub mod usage;

use std::collections::BTreeMap;

use books::Books;
use xce_protocol::job::{Explanation, Reason};
use xce_protocol::schedule::*;
use xce_protocol::{AttemptId, Timestamp};

#[derive(Default)]
pub struct Scheduler {
    books: Books,
    demands: BTreeMap<DemandId, Demand>,
}

impl Scheduler {
    pub fn handle(&mut self, change: &Change) {
        self.books.handle(change);
        match change {
            Change::Demand(demand) => drop(self.demands.insert(demand.id, demand.clone())),
            Change::DemandRemoved(id) => drop(self.demands.remove(id)),
            _ => {}
        }
    }

    pub fn pass(&mut self, now: Timestamp) -> Vec<Decision> {
        let mut demands: Vec<_> = self.demands.values().collect();
        demands.sort_by_key(|demand| std::cmp::Reverse(demand.shape.priority));
        place(self.books.clone(), &demands, now)
    }

    pub fn reconsider(&mut self) {}

    pub fn next_wakeup(&self) -> Option<Timestamp> {
        None
    }

    pub fn probe(
        &mut self,
        demand: &Demand,
        now: Timestamp,
    ) -> Result<Vec<(String, u32)>, Explanation> {
        let starts = place(self.books.clone(), &[demand], now).into_iter().filter_map(|decision| {
            match decision {
                Decision::Start { host, count, .. } => Some((host, count)),
                _ => None,
            }
        });
        let starts: Vec<_> = starts.collect();
        if starts.len() == demand.count as usize {
            Ok(starts)
        } else {
            Err(self.explain(demand, now))
        }
    }

    pub fn explain(&self, demand: &Demand, _: Timestamp) -> Explanation {
        self.misfit(&demand.shape)
            .unwrap_or(Reason::new("resources", "waits for free resources").into())
    }

    pub fn misfit(&self, shape: &Shape) -> Option<Explanation> {
        let fits = |host| {
            let need = self.books.need_on(shape, host);
            need.is_ok_and(|need| self.books.shortage(&Default::default(), host, &need).is_none())
        };
        (!self.books.hosts.iter().any(fits)).then(|| Reason::new("no_host", "fits no host").into())
    }
}

fn place(mut books: Books, demands: &[&Demand], now: Timestamp) -> Vec<Decision> {
    let mut decisions = Vec::new();
    for demand in demands {
        let mut left = demand.count;
        for id in 0..books.hosts.len() {
            while left > 0
                && let Ok(holding) = books.admit(&demand.shape, id, now)
            {
                let attempt =
                    AttemptId { job: demand.id.job, index: decisions.len() as u32, number: 0 };
                let (host, shape) = (books.hosts[id].name.clone(), demand.shape.clone());
                decisions.push(Decision::Start { demand: demand.id, host: host.clone(), count: 1 });
                let activity = Activity::Running;
                books.allocate(
                    id,
                    Allocation { attempt, host, shape, holding, since: now, activity },
                );
                left -= 1;
            }
        }
    }
    decisions
}
