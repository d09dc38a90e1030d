//! Where a job may run: its partition and quality of service, its reservation, and its hosts.

use anyhow::{Context, Result, bail, ensure};
use xce_model::Timestamp;
use xce_model::cluster::QueueConf;
use xce_model::host::{HostInfo, Offer};
use xce_model::job::{JobOption, Requirement};
use xce_model::text::suggestion;
use xce_model::time::When;

use super::JobRequest;
use crate::sinfo::present_hosts;
use crate::values;

/// The quality of service that every job has unless it names another.
pub const DEFAULT_QOS: &str = "normal";

impl JobRequest<'_> {
    /// Returns the number of hosts in `--nodelist`, if there is one.
    pub(super) fn add_placement(&mut self) -> Result<Option<u32>> {
        self.add_queues()?;
        self.add_constraint()?;
        let excluded = self.flags.read("exclude", values::hosts)?.unwrap_or_default();
        if !excluded.is_empty() {
            self.set("exclude", "require", format!("host!={}", excluded.join(",")))?;
        }
        self.add_reservation()?;
        let listed = self
            .flags
            .read("nodelist", values::hosts)?
            .or(self.flags.read("nodefile", values::hosts_in_file)?);
        let Some(listed) = listed.filter(|hosts| !hosts.is_empty()) else { return Ok(None) };
        let reserved = self
            .options
            .requirements()
            .find(|it| it.label == Requirement::HOST_LABEL && !it.negated);
        if let Some(reserved) = reserved {
            let conf = self.conf()?;
            ensure!(
                listed.iter().all(|host| conf.lists_host(&reserved.values, host)),
                "--nodelist names a host outside the reservation"
            );
        }
        self.set("nodelist", "require", format!("host={}", listed.join(",")))?;
        Ok(Some(listed.len() as u32))
    }

    /// A quality of service sets a job's priority and limits, which in XCE a queue does.
    fn add_queues(&mut self) -> Result<()> {
        let mut queues = self
            .flags
            .text("partition")
            .map(|list| xce_model::text::split_list(&list))
            .unwrap_or_default();
        if let Some(qos) = self.flags.text("qos").filter(|qos| !qos.is_empty()) {
            let (conf, is_named) = (self.conf()?, !queues.is_empty());
            if !is_named {
                queues.extend(conf.queues.first().map(|queue| queue.name.clone()));
            }
            for partition in &mut queues {
                let combined = format!("{partition}-{qos}");
                if conf.queue(&combined).is_some() {
                    *partition = combined;
                } else if !is_named && qos != DEFAULT_QOS && conf.queue(&qos).is_some() {
                    partition.clone_from(&qos);
                } else if qos != DEFAULT_QOS && qos != *partition {
                    bail!(
                        "--qos: Invalid qos specification. In XCE it chooses the queue {combined}, which the cluster does not have"
                    );
                }
            }
        }
        match queues.is_empty() {
            true => Ok(()),
            false => self.set("partition", "queue", queues.join(",")),
        }
    }

    fn add_constraint(&mut self) -> Result<()> {
        let text = self.flags.text("constraint").unwrap_or_default();
        let terms =
            Vec::from_iter(text.split(['&', ',']).map(str::trim).filter(|term| !term.is_empty()));
        for term in &terms {
            let enclosed = term.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
            let features = enclosed.unwrap_or(term);
            let is_plain = !features.contains(['(', ')', '[', ']', '*', '!']);
            ensure!(
                is_plain && (enclosed.is_some() || terms.len() == 1 || !features.contains('|')),
                "--constraint: only features joined by & are supported, of which each may be alternatives such as (a|b)"
            );
            let label =
                if features.contains('=') { features.into() } else { format!("{features}=true") };
            self.set("constraint", "require", label)?;
        }
        Ok(())
    }

    fn add_reservation(&mut self) -> Result<()> {
        let Some(name) = self.flags.text("reservation").filter(|name| !name.is_empty()) else {
            return Ok(());
        };
        let all = self.client.reservations().wait()?;
        let near = || suggestion(&name, all.iter().map(|it| it.name.as_str()));
        let reservation = all.iter().find(|it| it.name == name);
        let reservation = reservation.with_context(|| {
            format!("--reservation: there is no reservation {name:?}{}", near())
        })?;
        let user = self.client.greeting().wait()?.name;
        ensure!(
            self.conf()?.lists_user(&reservation.users, &user),
            "--reservation: {name} is not for {user}"
        );
        self.set("reservation", "require", format!("host={}", reservation.hosts.join(",")))?;
        let now = Timestamp::now();
        if self.options.begin().map_or(now, |when| when.resolve(now)) < reservation.start {
            self.options.set(JobOption::Begin(When::At(reservation.start)));
        }
        self.variable("SLURM_JOB_RESERVATION", name);
        Ok(())
    }

    pub(super) fn first_queue(&self) -> Result<&QueueConf> {
        let conf = self.conf()?;
        let named = self.options.queue_names().next();
        named
            .map_or(conf.queues.first(), |name| conf.queue(name))
            .context("--partition: Invalid partition name specified")
    }

    /// What the hosts offer that the job's queues and requirements allow. In a job of whole cores, the
    /// CPUs are counted in those.
    pub(super) fn possible_offers(&self) -> Result<Vec<Offer>> {
        let conf = self.conf()?;
        let mut queues = Vec::from_iter(self.options.queue_names());
        if queues.is_empty() {
            queues.push(&self.first_queue()?.name);
        }
        let is_possible = |host: &HostInfo| {
            let is_met = |wanted: &Requirement| conf.host_meets(wanted, &host.name, &host.offer);
            queues.iter().any(|queue| conf.queue_uses(queue, &host.name))
                && self.options.requirements().all(is_met)
        };
        let mut offers = Vec::from_iter(
            present_hosts(self.client)?.into_iter().filter(is_possible).map(|host| host.offer),
        );
        for offer in offers.iter_mut().filter(|_| self.options.has(JobOption::WholeCores)) {
            offer.cpus /= offer.threads_per_core.max(1);
        }
        Ok(offers)
    }
}
