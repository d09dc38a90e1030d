//! Translating the options with which `sbatch`, `salloc` and `srun` ask for a job into XCE's own.

mod gpus;
mod placement;
mod shape;

use std::cell::OnceCell;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::unistd::{Gid, Group, Uid, User};
use xce_cli::format::{self, joined};
use xce_cli::print;
use xce_model::cluster::ClusterConf;
use xce_model::host::HostState;
use xce_model::job::slurm::{self, Label, SlurmJob};
use xce_model::job::{JobOption, JobSpec, Options, parse_option};
use xce_model::notify::{NotifyEvent, check_address};
use xce_model::shape::Shape;
use xce_model::text::split_list;
use xce_model::{Invalid, JobRef, invalid};
use xce_protocol::message::Filter;
use xceclient::Client;

pub use gpus::{GPU_OPTIONS, GpuRequest, Gres};
pub use placement::DEFAULT_QOS;
pub use shape::{NOT_CYCLIC, is_cyclic};

use crate::environment::entry;
use crate::flags::Flags;
use crate::{ids, values, warn};

/// The options whose values a job finds in variables, mostly so that its steps inherit them.
const PASSED_ON: [(&str, &str); 14] = [
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
    ("ntasks-per-core", "SLURM_NTASKS_PER_CORE"),
    ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
    ("threads-per-core", "SLURM_THREADS_PER_CORE"),
    ("gpus", "SLURM_GPUS"),
    ("gpus-per-node", "SLURM_GPUS_PER_NODE"),
    ("gpus-per-task", "SLURM_GPUS_PER_TASK"),
    ("gpu-bind", "SLURM_GPU_BIND"),
    ("distribution", "SLURM_DISTRIBUTION"),
    ("hint", "SLURM_HINT"),
    ("dependency", "SLURM_JOB_DEPENDENCY"),
    ("overcommit", "SLURM_OVERCOMMIT"),
];

/// The reasons for which a job would wait for ever.
const HOPELESS: [&str; 4] =
    ["too_large", "too_few_shared", "no_host_with_label", "no_host_with_gpu"];

pub struct JobRequest<'a> {
    flags: &'a Flags,
    client: &'a Client,
    /// The settings are fetched only for the options that need them.
    conf: OnceCell<ClusterConf>,
    pub options: Options,
    pub slurm: SlurmJob,
}

/// Refuses the values that XCE does not support, of the options that jobs and steps have in common.
pub fn check_values(flags: &Flags) -> Result<()> {
    flags.check_clusters()?;
    flags
        .allow_only("gres-flags", &["enforce-binding", "disable-binding", "allow-task-sharing"])?;
    flags.allow_only("hint", &["multithread", "nomultithread", "compute_bound"])?;
    flags.allow_only("kill-on-invalid-dep", &["yes"])?;
    flags.allow_only("mem-bind", &["none", "no"])?;
    flags.allow_only("no-kill", &["off"])?;
    flags.allow_only("open-mode", &["append", "truncate", "a", "t"])?;
    flags.allow_only("profile", &["none"])?;
    flags.read("gpu-bind", crate::srun::GpuBinding::parse)?;
    flags.read("time-min", values::time_limit)?;
    Ok(())
}

/// Whether each CPU that the options ask for is a whole core.
pub fn counts_cores(flags: &Flags) -> Result<bool> {
    let is_one = |name| anyhow::Ok(flags.read(name, values::count)? == Some(1));
    Ok(is_one("threads-per-core")?
        || is_one("ntasks-per-core")?
        || flags.text("hint").is_some_and(|hint| !hint.eq_ignore_ascii_case("multithread")))
}

impl<'a> JobRequest<'a> {
    /// Translates all options but the streams and those about what the job inherits.
    pub fn new(flags: &'a Flags, client: &'a Client, default_name: &[u8]) -> Result<Self> {
        check_values(flags)?;
        let (conf, options, slurm) = Default::default();
        let mut request = Self { flags, client, conf, options, slurm };
        request.add_labels(default_name)?;
        request.add_timing()?;
        request.add_dependencies()?;
        request.add_mail()?;
        request.add_group()?;
        if counts_cores(flags)? {
            request.options.set(JobOption::WholeCores);
        }
        let listed_hosts = request.add_placement()?;
        request.add_shape(listed_hosts)?;
        request.add_licences()?;
        Ok(request)
    }

    fn conf(&self) -> Result<&ClusterConf> {
        match self.conf.get() {
            Some(conf) => Ok(conf),
            None => Ok(self.client.conf().wait().map(|conf| self.conf.get_or_init(|| conf))?),
        }
    }

    /// Sets XCE's option `ours`. An error names Slurm's option `theirs`, which the user wrote.
    pub fn set(&mut self, theirs: &str, ours: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let option = parse_option(ours, Some(value.as_ref()));
        let reword = |Invalid(cause)| anyhow!(cause.replacen(ours, theirs, 1));
        self.options.set(option.map_err(reword)?);
        Ok(())
    }

    pub fn variable(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.options.set(JobOption::Env(entry(name, value)));
    }

    fn add_labels(&mut self, default_name: &[u8]) -> Result<()> {
        let flags = self.flags;
        self.set(
            "job-name",
            "name",
            flags.bytes("job-name").filter(|it| !it.is_empty()).map_or(default_name, |name| name),
        )?;
        for (theirs, ours) in [("account", "account"), ("comment", "comment"), ("chdir", "cwd")] {
            if let Some(value) = flags.bytes(theirs).filter(|value| !value.is_empty()) {
                self.set(theirs, ours, value)?;
            }
        }
        for (name, label) in [
            ("qos", Label::Qos),
            ("reservation", Label::Reservation),
            ("constraint", Label::Constraint),
            ("wckey", Label::Wckey),
            ("mcs-label", Label::Mcs),
        ] {
            self.slurm
                .labels
                .extend(flags.text(name).filter(|text| !text.is_empty()).map(|text| (label, text)));
        }
        for (option, variable) in PASSED_ON {
            if let Some(value) = flags.text(option) {
                self.variable(variable, if option == "overcommit" { "1" } else { &value });
            }
        }
        self.variable("SLURM_SUBMIT_DIR", std::env::current_dir()?.as_os_str().as_bytes());
        self.variable("SLURM_SUBMIT_HOST", xce_system::host_name());
        Ok(())
    }

    fn add_timing(&mut self) -> Result<()> {
        let flags = self.flags;
        let number =
            |text: &str| text.parse::<i32>().map_err(|_| invalid!("{text:?} is not a number"));
        let nice =
            flags.read("nice", |text| if text.is_empty() { Ok(100) } else { number(text) })?;
        let options = [
            flags.read("time", values::time_limit)?.flatten().map(JobOption::Time),
            flags.read("begin", |text| values::moment(text, true))?.map(JobOption::Begin),
            flags
                .read("priority", number)?
                .or(nice.map(i32::saturating_neg))
                .map(JobOption::Priority),
            flags.has("hold").then_some(JobOption::Hold),
            flags.read("signal", slurm::warning)?.map(JobOption::Warn),
        ];
        self.options.extend(options.into_iter().flatten());
        Ok(())
    }

    fn add_dependencies(&mut self) -> Result<()> {
        let text = self.flags.text("dependency").unwrap_or_default();
        ensure!(!text.contains('?'), "--dependency: ? (any one of them) is not supported by XCE");
        ensure!(!text.contains('+'), "--dependency: a delay after + is not supported by XCE");
        // In `afterok:1,2` the second id is a dependency of its own, of the kind `afterany`.
        for item in split_list(&text) {
            let (kind, named) = item.split_once(':').unwrap_or(("afterany", &item));
            let ours = match &*kind.to_ascii_lowercase() {
                "after" => "after-start",
                "afterok" => "after-ok",
                "afterany" => "after-any",
                "afternotok" => "after-fail",
                "aftercorr" => "after-each",
                _ => bail!("--dependency: {kind} is not supported by XCE"),
            };
            let jobs = match item.eq_ignore_ascii_case("singleton") {
                true => self.jobs_of_same_name()?,
                false => ids::resolve(self.client, &Vec::from_iter(named.split(':')))
                    .context("--dependency")?
                    .all(),
            };
            if !jobs.is_empty() {
                self.set("dependency", ours, joined(jobs, ","))?;
            }
        }
        Ok(())
    }

    fn jobs_of_same_name(&self) -> Result<Vec<JobRef>> {
        let (name, user) =
            (self.options.name().cloned(), Some(self.client.greeting().wait()?.name));
        let pages = self
            .client
            .jobs(Filter { name, user, ..Filter::default() })
            .collect::<Result<Vec<_>, _>>()?;
        Ok(pages
            .iter()
            .flatten()
            .filter(|job| !job.state.has_ended())
            .map(|job| job.reference())
            .collect())
    }

    fn add_mail(&mut self) -> Result<()> {
        use NotifyEvent::{End, Fail, Requeue, Start, Timeout};
        let mut events = Vec::new();
        for kind in self.flags.list("mail-type") {
            events.extend(match &*kind.to_ascii_uppercase() {
                "NONE" => &[][..],
                "BEGIN" => &[Start],
                "END" => &[End],
                // A job whose dependency fails is cancelled, which counts as a failure.
                "FAIL" | "INVALID_DEPEND" => &[Fail],
                "REQUEUE" => &[Requeue],
                "TIME_LIMIT" => &[Timeout],
                "ALL" => &[Start, End, Fail, Requeue],
                _ => bail!("--mail-type={kind} is not supported by XCE"),
            });
        }
        if events.is_empty() {
            return Ok(());
        }
        self.set("mail-type", "notify", NotifyEvent::format_list(&events))?;
        let mut addresses = self.flags.list("mail-user");
        if !addresses.is_empty() {
            let (conf, user) = (&self.conf()?.notify, self.client.greeting().wait()?.name);
            for address in
                addresses.extract_if(.., |it| check_address(it).is_err() || !conf.allows(&user, it))
            {
                warn(format_args!(
                    "--mail-user: the site has not allowed {address}, so mail goes to your own address"
                ));
            }
        }
        match addresses.is_empty() {
            true => Ok(()),
            false => self.set("mail-user", "notify-to", addresses.join(",")),
        }
    }

    /// A job has the group of the process that submits it, as under `sg` or `newgrp`.
    fn add_group(&mut self) -> Result<()> {
        let name_of = |gid: Gid| Some(Group::from_gid(gid).ok()??.name);
        let own = || {
            let usual = User::from_uid(Uid::effective()).ok()??.gid;
            name_of(Some(Gid::effective()).filter(|&gid| gid != usual)?)
        };
        let named = self.flags.text("gid").map(|text| {
            text.parse().ok().and_then(|gid| name_of(Gid::from_raw(gid))).unwrap_or(text)
        });
        self.options.extend(named.or_else(own).map(JobOption::Group));
        Ok(())
    }

    /// A parallel job can take only a shared resource once for all of its tasks, so each task takes its
    /// part of a licence that is the hosts' own.
    fn add_licences(&mut self) -> Result<()> {
        let tasks = Shape::of("", &self.options).tasks().least_tasks();
        for licence in self.flags.list("licenses") {
            let (name, count) = licence.split_once([':', '*']).unwrap_or((&licence, "1"));
            let count = values::count(count).context("--licenses")?;
            if tasks == 1 || self.conf()?.resources.iter().any(|shared| shared.name == name) {
                self.set("licenses", "resource-per-job", format!("{name}={count}"))?;
                continue;
            }
            ensure!(
                count.is_multiple_of(tasks),
                "--licenses: {name} is not a resource that the cluster's hosts share, so {count} must be a multiple of the {tasks} tasks"
            );
            self.set("licenses", "resource", format!("{name}={}", count / tasks))?;
        }
        Ok(())
    }

    /// The job's options, unless the cluster could never run the job.
    pub fn finish(mut self) -> Result<Options> {
        let shape = Shape::of("", &self.options);
        let is_modest = shape.layout.is_none()
            && shape.requirements.is_empty()
            && shape.request == Options::default().resource_request();
        // A host that is away or closed may be the one that the job needs, and a provisioner may bring one.
        if !is_modest
            && let Ok(Err(why)) = self.client.dry_run(self.trial()?).wait()
            && HOPELESS.contains(&why.reason.code.as_str())
            && self.client.hosts()?.iter().all(|host| host.state == HostState::Ok)
        {
            bail!("Requested node configuration is not available: the job {}", why.reason.text);
        }
        self.options.set(JobOption::Slurm(Box::new(self.slurm)));
        Ok(self.options)
    }

    /// A job with these resources, that waits for nothing else.
    fn trial(&self) -> Result<JobSpec> {
        let mut job = JobSpec { options: self.options.clone(), ..JobSpec::command(["true"])? };
        job.options.retain(|it| {
            !matches!(
                it,
                JobOption::Hold | JobOption::After(_) | JobOption::Begin(_) | JobOption::Array(_)
            )
        });
        Ok(job)
    }
}

/// What `--test-only` does.
pub fn say_when_it_would_start(client: &Client, job: JobSpec) -> Result<()> {
    match client.dry_run(job).wait()? {
        Ok(hosts) => print::note(format_args!("the job would start now on {}", hosts.join(","))),
        Err(why) => print::note(format_args!("the job would wait: {}", format::explanation(&why))),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_means_the_same_in_any_letter_case() {
        for (hint, expected) in [("MultiThread", false), ("NoMultiThread", true)] {
            let mut flags = Flags::default();
            flags.set("hint", hint);
            assert_eq!(counts_cores(&flags).unwrap(), expected, "{hint}");
        }
    }
}
