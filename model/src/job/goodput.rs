//! How much of a job's time was useful, and where the rest went.

use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::Span;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Goodput {
    pub useful: Duration,
    /// The job was in its queue or suspended, and no fault was the cause.
    pub waiting: Duration,
    /// From a fault until the next attempt's start.
    pub restarting: Duration,
    /// The work since the last checkpoint, in attempts that did not succeed.
    pub lost_work: Duration,
}

impl Goodput {
    /// The parts in the order of the fields.
    pub fn parts(self) -> [Duration; 4] {
        [self.useful, self.waiting, self.restarting, self.lost_work]
    }

    /// The useful share of the time, unless no time has passed.
    pub fn share(self) -> Option<f64> {
        let total: Duration = self.parts().into_iter().sum();
        (!total.is_zero()).then(|| self.useful.div_duration_f64(total))
    }
}

impl AddAssign for Goodput {
    fn add_assign(&mut self, more: Self) {
        self.useful += more.useful;
        self.waiting += more.waiting;
        self.restarting += more.restarting;
        self.lost_work += more.lost_work;
    }
}

impl fmt::Display for Goodput {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [useful, waiting, restarting, lost_work] = self.parts().map(Span);
        write!(
            f,
            "{:.1}%: {useful} useful, {waiting} waiting, {restarting} restarting, {lost_work} of work lost",
            self.share().unwrap_or(0.0) * 100.0
        )
    }
}
