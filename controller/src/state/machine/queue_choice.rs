//! Jobs that name several queues. Such a job waits in each that takes it, and settles in the first that starts it.

use std::sync::Arc;

use xce_model::JobId;
use xce_model::fault::Fault;
use xce_model::job::{JobOption, Options, QueueChoice};
use xce_model::scheduler_interface::{Change, DemandId};

use super::State;

impl State {
    /// Fills in the job's queue and that queue's defaults, and holds the job to the queue's limits. Of several
    /// queues, those that do not take the job are left out, and the job is refused only if none does.
    pub(super) fn fit_to_queues(&self, options: &mut Options, user: &str) -> Result<(), Fault> {
        options.retain(|option| !matches!(option, JobOption::OtherQueues(_)));
        let fit = |name: Option<&str>, options: &mut Options| {
            let queue = self.cluster.settings.accepting_queue(name, user)?;
            options.set(JobOption::Queue(queue.name.clone()));
            self.fit_to_cluster(options, queue, user)
        };
        let names = options.queue().map(String::from);
        let Some(names) = names.as_ref().filter(|names| names.contains(',')) else {
            return fit(names.as_deref(), options);
        };
        let (mut fitted, mut refusal) = (Vec::<Options>::new(), Ok(()));
        for name in names.split(',') {
            self.cluster.settings.queue(Some(name))?;
            let mut own = options.clone();
            match fit(Some(name), &mut own) {
                Ok(()) if fitted.iter().any(|it| it.queue() == Some(name)) => {}
                Ok(()) => fitted.push(own),
                Err(fault) => refusal = refusal.and(Err(fault)),
            }
        }
        let Some((first, others)) = fitted.split_first() else { return refusal };
        options.clone_from(first);
        if !others.is_empty() {
            options.set(JobOption::OtherQueues(others.iter().map(QueueChoice::of).collect()));
        }
        Ok(())
    }

    /// The job's `present` options with the `changes`, if each of its queues would accept that.
    pub(super) fn refit_to_queues(
        &self,
        present: &Options,
        changes: &Options,
        user: &str,
    ) -> Result<Options, Fault> {
        let refit = |choice: Option<&QueueChoice>| {
            let mut options = present.clone();
            if let Some(choice) = choice {
                choice.apply(&mut options);
            }
            options.amend(changes);
            if changes.queue().is_some() {
                self.fit_to_queues(&mut options, user)?;
            } else if let Some(queue) = options.queue().and_then(|name| self.conf().queue(name)) {
                self.fit_to_cluster(&mut options, queue, user)?;
            }
            Ok::<_, Fault>(options)
        };
        let mut options = refit(None)?;
        if let Some(others) = present.other_queues().filter(|_| changes.queue().is_none()) {
            let others =
                others.iter().map(|choice| refit(Some(choice)).map(|it| QueueChoice::of(&it)));
            options.set(JobOption::OtherQueues(others.collect::<Result<_, _>>()?));
        }
        Ok(options)
    }

    pub(super) fn settle_in_queue(&mut self, demand: DemandId) {
        let options = &self.jobs[demand.job].spec.options;
        let Some(others) = options.other_queues() else { return };
        let chosen =
            demand.queue_choice().checked_sub(1).and_then(|position| others.get(position).cloned());
        let chosen = chosen.unwrap_or_else(|| QueueChoice::of(options));
        self.withdraw_further_demands(demand.job);
        chosen.apply(&mut Arc::make_mut(&mut self.jobs.edit(demand.job).spec).options);
    }

    /// Call this before the job's other queues change. Those that remain get their demands again.
    pub(super) fn withdraw_further_demands(&mut self, job: JobId) {
        for demand in self.jobs[job].demand_ids().filter(|demand| demand.queue_choice() > 0) {
            self.out.change(Change::DemandRemoved(demand));
        }
    }
}
