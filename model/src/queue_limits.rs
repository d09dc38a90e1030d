//! Applying a queue's defaults and limits to a job.

use std::fmt::Display;

use crate::cluster::QueueConf;
use crate::job::{JobOption, Layout, Options};
use crate::units::{Size, Span};
use crate::{Invalid, invalid};

impl QueueConf {
    /// Fills in the queue's defaults, and fails if the job is over one of the queue's limits. A job
    /// that asks for no time or memory gets the queue's default, or else its maximum.
    pub fn fit(&self, options: &mut Options) -> Result<(), Invalid> {
        if let (None, Some(time)) = (options.time(), self.default_time.or(self.max_time)) {
            options.set(JobOption::Time(time.0));
        }
        if let (None, Some(wait)) = (options.host_lost_after(), self.host_lost_after)
            && options.is_requeueable()
        {
            options.set(JobOption::HostLostAfter(wait.0));
        }
        let has_mem = |options: &Options| options.has_fixed_mem() || options.mem_auto().is_some();
        if let Some(mem) = self.default_mem.or(self.max_mem)
            && !has_mem(options)
            && options.task_type().is_none()
        {
            options.set(JobOption::Mem(mem));
        }
        if options.mem_growth().is_some() && !has_mem(options) {
            return Err(invalid!("--mem-growth needs --mem, the amount to grow from"));
        }
        let name = &self.name;
        if let Some(most) = self.max_cpus.filter(|_| options.has(JobOption::Exclusive)) {
            return Err(invalid!(
                "--exclusive takes all of a host's CPUs, and queue {name} allows {most}"
            ));
        }
        self.at_most("time", options.time().map(Span), self.max_time)?;
        self.at_most("mem", options.mem(), self.max_mem)?;
        let auto_bound = options.mem_auto().map(|auto| auto.most.unwrap_or(auto.least));
        self.at_most("mem", auto_bound, self.max_mem)?;
        self.at_most("cpus", options.cpus(), self.max_cpus)?;
        self.at_most("gpus", options.gpus(), self.max_gpus)?;
        self.check_whole_job(options, Layout::of(options)?.unwrap_or(Layout::Packed { tasks: 1 }))
    }

    /// The limits on CPUs and GPUs are for the whole job, and the limit on memory is for each task.
    fn check_whole_job(&self, options: &Options, layout: Layout) -> Result<(), Invalid> {
        let name = &self.name;
        match (options.mem_per_node(), self.max_mem) {
            (Some(None), Some(most)) => {
                return Err(invalid!(
                    "--mem-per-node all takes all of a host's memory, and queue {name} allows {most} for each task"
                ));
            }
            (Some(asked), Some(most)) => {
                let per_host = Size(most.0.saturating_mul(layout.least_per_host().into()));
                self.at_most("mem-per-node", asked, Some(per_host))?;
            }
            _ => {}
        }
        let least_gpus = || {
            options
                .resource_request()
                .total(layout.least_tasks(), layout.least_hosts().unwrap_or(1))
                .gpus
        };
        if let Some(least) = self.min_gpus.filter(|&least| least_gpus() < least) {
            return Err(invalid!(
                "queue {name} takes only jobs that ask for at least {least} GPU(s)"
            ));
        }
        let (tasks, hosts) = (layout.most_tasks(), layout.most_hosts());
        let total = options.resource_request().total(tasks, hosts);
        if let Some(most) = self.max_cpus.filter(|&most| total.cpus > most) {
            return Err(invalid!(
                "{tasks} tasks take {} CPUs, and queue {name} allows {most}",
                total.cpus
            ));
        }
        if let Some(most) = self.max_gpus.filter(|&most| total.gpus > most) {
            let takers = match options.gpus_per_node() {
                Some(_) => format!("up to {hosts} host(s)"),
                None => format!("{tasks} tasks"),
            };
            return Err(invalid!(
                "{takers} take {} GPUs, and queue {name} allows {most}",
                total.gpus
            ));
        }
        Ok(())
    }

    fn at_most<T: PartialOrd + Display>(
        &self,
        option: &str,
        asked: Option<T>,
        most: Option<T>,
    ) -> Result<(), Invalid> {
        match (asked, most) {
            (Some(asked), Some(most)) if asked > most => Err(invalid!(
                "--{option} {asked} is more than queue {} allows, which is {most}",
                self.name
            )),
            _ => Ok(()),
        }
    }
}
