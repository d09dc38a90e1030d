//! Translating the options with which `sbatch` and `srun` ask for a job into XCE's job options.

mod shape;

use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, anyhow, bail, ensure};
use bstr::{BString, ByteSlice};
use xce_model::hostlist;
use xce_model::job::{JobOption, Options, parse_option, variables};
use xce_model::text::split_list;
use xce_model::{Invalid, invalid};
use xce_protocol::message::Filter;
use xce_system::host_name;
use xceclient::Client;

use crate::flags::Flags;
use crate::sinfo::present_hosts;
use crate::{job_helper, say, values};
use shape::JobShape;

pub const OPTIONS: &str = "
    job-name/J= partition/p= account/A= comment= time/t= nice? hold/H begin/b= dependency/d= chdir|workdir/D=
    nodes/N= ntasks/n= ntasks-per-node|tasks-per-node= cpus-per-task/c= nodelist/w= exclude/x= constraint/C=
    mem= mem-per-cpu= mem-per-gpu= tmp= exclusive? licenses/L=
    gres= gpus/G= gpus-per-node= gpus-per-task= cpus-per-gpu= ntasks-per-gpu=
    distribution/m= hint= ntasks-per-core= threads-per-core=
    output/o= error/e= input/i= open-mode= export= signal= quiet/Q";

/// Options that are accepted and ignored, since they only label a job or ask for what XCE does
/// anyway.
pub const WITHOUT_EFFECT: &str = "
    wckey= qos/q= mail-type= mail-user= mcs-label= verbose/v profile= acctg-freq= propagate? get-user-env?
    kill-on-invalid-dep= wait-all-nodes= time-min= requeue";

pub struct JobRequest<'a> {
    flags: &'a Flags,
    pub options: Options,
    shape: JobShape,
}

/// Parses `--nodes`, taking the minimum of a range `MIN-MAX`.
pub fn node_count(text: &str) -> Result<u32, Invalid> {
    values::count(text.split('-').next().unwrap_or_default())
}

/// Parses `[MODEL:]N` into a GPU model, if one is named, and a count.
pub fn gpu_count(text: &str) -> Result<(Option<String>, u32), Invalid> {
    let (model, count) = text.rsplit_once(':').map_or((None, text), |(m, n)| (Some(m.into()), n));
    match count.parse() {
        Ok(count) => Ok((model, count)),
        Err(_) if model.is_none() && !count.is_empty() => Ok((Some(count.into()), 1)),
        Err(_) => Err(invalid!("{text:?} is not a number of GPUs")),
    }
}

/// The GPUs of `--gres`. Other kinds are refused.
pub fn gres(flags: &Flags) -> Result<Option<(Option<String>, u32)>> {
    let parse = |text: &str| match text.trim_start_matches("gres:").trim_start_matches("gres/") {
        "none" | "" => Ok(None),
        "gpu" => Ok(Some((None, 1))),
        other => match other.strip_prefix("gpu:").filter(|gpus| !gpus.contains(',')) {
            Some(gpus) => gpu_count(gpus).map(Some),
            None => Err(invalid!("only gpu[:MODEL][:N] is supported, not {text:?}")),
        },
    };
    Ok(flags.read("gres", parse)?.flatten())
}

impl<'a> JobRequest<'a> {
    /// Translates all options but the streams and `--export`, which are left to the caller.
    pub fn new(flags: &'a Flags, default_name: &[u8]) -> Result<Self> {
        let mut request = Self { flags, options: Options::default(), shape: JobShape::ONE_TASK };
        let name = flags.bytes("job-name").map_or(default_name, |name| name);
        request.set("job-name", "name", name)?;
        request.variable("SLURM_JOB_NAME", name);
        for (theirs, ours) in [
            ("partition", "queue"),
            ("account", "account"),
            ("comment", "comment"),
            ("chdir", "cwd"),
        ] {
            if let Some(value) = flags.bytes(theirs) {
                request.set(theirs, ours, value)?;
            }
        }
        if let Some(account) = flags.bytes("account") {
            request.variable("SLURM_JOB_ACCOUNT", account);
        }
        request.variable("SLURM_SUBMIT_DIR", std::env::current_dir()?.as_os_str().as_bytes());
        request.variable("SLURM_SUBMIT_HOST", host_name());
        request.export_by_name();
        request.timing()?;
        request.shape = request.shape(1)?;
        request.amounts()?;
        request.placement()?;
        Ok(request)
    }

    /// Sets XCE's option `ours`. An error names Slurm's option `theirs`, which the user wrote.
    pub fn set(&mut self, theirs: &str, ours: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let option = parse_option(ours, Some(value.as_ref()));
        let reword = |Invalid(cause)| anyhow!(cause.replacen(ours, theirs, 1));
        self.options.set(option.map_err(reword)?);
        Ok(())
    }

    pub fn variable(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.options.set(JobOption::Env([name.as_bytes(), b"=", value.as_ref()].concat().into()));
    }

    /// Sets the variables that `--export` names and that a job would not inherit.
    fn export_by_name(&mut self) {
        let list = self.flags.text("export").unwrap_or_default();
        for item in list.split(',') {
            let (name, value) = match item.split_once('=') {
                Some((name, value)) => (name, Some(value.into())),
                None => (item, std::env::var_os(item)),
            };
            if (name == variables::TMPDIR || variables::may_describe_the_submitter(name.as_bytes()))
                && let Some(value) = value
            {
                self.variable(name, value.as_bytes());
            }
        }
    }

    fn timing(&mut self) -> Result<()> {
        let flags = self.flags;
        let nice = |text: &str| match text {
            "" => Ok(100),
            _ => text.parse::<i32>().map_err(|_| invalid!("{text:?} is not a number")),
        };
        self.options.extend(flags.read("time", values::time_limit)?.flatten().map(JobOption::Time));
        self.options
            .extend(flags.read("begin", |text| values::moment(text, true))?.map(JobOption::Begin));
        self.options.extend(
            flags.read("nice", nice)?.map(|nice| JobOption::Priority(nice.saturating_neg())),
        );
        if flags.has("hold") {
            self.options.set(JobOption::Hold);
        }
        if let Some(alarm) = flags.read("signal", |text| {
            text.parse::<job_helper::TimeLimitSignal>().map(|_| text.to_owned())
        })? {
            self.variable(job_helper::ALARM, alarm);
        }
        Ok(())
    }

    /// Refuses the topology options, except with values that describe what XCE does anyway.
    fn check_topology(&self) -> Result<()> {
        let is_block = |levels: String| levels.split(':').all(|it| matches!(it, "block" | "*"));
        ensure!(
            self.flags.text("distribution").is_none_or(is_block),
            "--distribution: only block is supported"
        );
        let asks_for_cores = [
            ("hint", self.flags.text("hint").is_some_and(|hint| hint != "multithread")),
            ("ntasks-per-core", self.flags.has("ntasks-per-core")),
            ("threads-per-core", self.flags.has("threads-per-core")),
        ];
        match asks_for_cores.into_iter().find(|(_, is_given)| *is_given) {
            Some((name, _)) => bail!(
                "--{name} is not supported for asking for whole cores, as a CPU of XCE's is one \
                 hardware thread; raise --cpus-per-task"
            ),
            None => Ok(()),
        }
    }

    fn placement(&mut self) -> Result<()> {
        self.check_topology()?;
        for (name, operator) in [("nodelist", "="), ("exclude", "!=")] {
            if let Some(hosts) =
                self.flags.read(name, hostlist::expand)?.filter(|hosts| !hosts.is_empty())
            {
                self.set(name, "require", format!("host{operator}{}", hosts.join(",")))?;
            }
        }
        let constraint = self.flags.text("constraint").unwrap_or_default();
        ensure!(
            !constraint.contains(['|', '[', '(', '*']),
            "--constraint: only features joined by & are supported"
        );
        for feature in constraint.split(['&', ',']).filter(|feature| !feature.is_empty()) {
            let label =
                if feature.contains('=') { feature.into() } else { format!("{feature}=true") };
            self.set("constraint", "require", label)?;
        }
        Ok(())
    }

    /// Completes the request with what only the controller knows: the default queue, the hosts'
    /// sizes, the shared resources and the singleton's jobs. Warnings start with `program`.
    pub fn complete(&mut self, client: &Client, program: &str) -> Result<()> {
        let queue = match self.options.queue() {
            Some(named) => named.into(),
            None => client
                .queues()
                .wait()?
                .first()
                .map(|queue| queue.conf.name.clone())
                .unwrap_or_default(),
        };
        self.variable("SLURM_JOB_PARTITION", queue);
        if self.shape.are_nodes_assumed
            && self.shape.tasks > 1
            && let Some(nodes) = self.shape.nodes_needed(&present_hosts(client)?)
        {
            self.shape = self.shape(nodes)?;
            self.amounts()?;
        }
        if let JobShape { gpus_to_divide: Some(asked), nodes: Some(nodes), .. } = self.shape
            && !asked.is_multiple_of(nodes)
        {
            let each = asked.div_ceil(nodes);
            let uneven = format!("{asked} GPU(s) do not divide among {nodes} nodes");
            say(program, format_args!("warning: {uneven}, so each node gets {each}"));
        }
        self.divide_local_licences(client)?;
        self.add_dependencies(client)
    }

    /// Asks for each task's part of the licences that are the hosts' own resources, since a
    /// parallel job can take only a shared resource once for all of its tasks.
    fn divide_local_licences(&mut self, client: &Client) -> Result<()> {
        let tasks = u64::from(self.shape.tasks);
        let mut licences = Vec::from_iter(self.options.job_resources().cloned());
        if tasks == 1 || licences.is_empty() {
            return Ok(());
        }
        let shared = client.resources().wait()?;
        licences.retain(|(name, _)| shared.iter().all(|resource| resource.conf.name != *name));
        for (name, count) in licences {
            ensure!(
                count.is_multiple_of(tasks),
                "--licenses: {name} is not a resource that the cluster's hosts share, so {count} \
                 must be a multiple of the {tasks} tasks"
            );
            let for_each_task = JobOption::Resource(Box::new((name, count / tasks)));
            self.options.amend(&Options::from_iter([for_each_task]));
        }
        Ok(())
    }

    fn add_dependencies(&mut self, client: &Client) -> Result<()> {
        let text = self.flags.text("dependency").unwrap_or_default();
        ensure!(!text.contains('?'), "--dependency: ? (any one of them) is not supported");
        for item in split_list(&text) {
            let (kind, ids) = item.split_once(':').unwrap_or(("afterany", &item));
            let ours = match &*kind.to_ascii_lowercase() {
                "afterok" => "after-ok",
                "afterany" => "after-any",
                "afternotok" => "after-fail",
                "aftercorr" => "after-each",
                _ => bail!(
                    "--dependency: {kind} is not supported; there are afterok, afterany, afternotok, aftercorr and singleton"
                ),
            };
            let jobs = match item.eq_ignore_ascii_case("singleton") {
                true => self.jobs_of_same_name(client)?,
                false => values::all_job_ids(&Vec::from_iter(ids.split(':').map(Into::into)))?,
            };
            if !jobs.is_empty() {
                self.set("dependency", ours, xce_cli::format::joined(jobs, ","))?;
            }
        }
        Ok(())
    }

    fn jobs_of_same_name(&self, client: &Client) -> Result<Vec<xce_model::JobRef>> {
        let (name, user) = (self.options.name().cloned(), Some(client.greeting().wait()?.name));
        let rows = client
            .jobs(Filter { name, user, ..Filter::default() })
            .collect::<Result<Vec<_>, _>>()?;
        Ok(rows
            .iter()
            .flatten()
            .filter(|job| !job.state.has_ended())
            .map(|job| job.reference())
            .collect())
    }
}

/// Makes this process's variables those that a job or its tasks should inherit, by `--export`.
/// A new job does not inherit another's place in the cluster.
///
/// # Safety
/// No other thread may exist yet.
pub unsafe fn export(flags: &Flags, is_new_job: bool) {
    let value = flags.bytes("export").cloned().unwrap_or("ALL".into());
    let items: Vec<_> = value.split_str(",").collect();
    let keeps_all = items.iter().any(|item| item.eq_ignore_ascii_case(b"ALL"));
    for (name, _) in std::env::vars_os() {
        let bytes = name.as_bytes();
        let is_placement = bytes.starts_with(b"SLURM")
            && !variables::SLURM_SETTINGS.iter().any(|kept| kept.as_bytes() == bytes);
        // Slurm would fill these in from a login shell.
        let is_basic = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "XDG_CONFIG_HOME"]
            .iter()
            .any(|basic| *basic == name);
        let is_needed = is_basic || is_placement || variables::is_never_inherited(bytes);
        if (is_new_job && is_placement) || !(keeps_all || is_needed || items.contains(&bytes)) {
            // SAFETY: the caller has made sure that no other thread can be reading them.
            unsafe { std::env::remove_var(name) };
        }
    }
    let is_valid = |(name, value): &(&[u8], &[u8])| {
        !name.is_empty() && !name.contains(&0) && !value.contains(&0)
    };
    for (name, value) in items.iter().filter_map(|item| item.split_once_str("=")).filter(is_valid) {
        let [name, value] = [name, value].map(std::ffi::OsStr::from_bytes);
        // SAFETY: as above.
        unsafe { std::env::set_var(name, value) };
    }
}

/// The variables that tell the helper inside the job to open the streams that the worker will not.
pub fn redirections(flags: &Flags, streams: [Option<&BString>; 3]) -> Result<Vec<BString>> {
    let appends = match flags.text("open-mode").as_deref() {
        None | Some("truncate") => false,
        Some("append") => true,
        Some(other) => bail!("--open-mode: write append or truncate, not {other:?}"),
    };
    let named = job_helper::STREAMS
        .iter()
        .zip(streams)
        .filter_map(|(name, pattern)| Some([name.as_bytes(), b"=", pattern?].concat().into()));
    Ok(named.chain(appends.then(|| format!("{}=1", job_helper::APPEND).into())).collect())
}
