//! Translating the options with which `sbatch` and `srun` ask for a job into XCE's job options.

use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bstr::{BString, ByteSlice};
use xce_model::host::HostInfo;
use xce_model::job::{JobOption, Options, parse_option, variables};
use xce_model::units::Size;
use xce_model::{Invalid, invalid};
use xce_protocol::message::Filter;
use xce_system::host_name;
use xceclient::Client;

use crate::flags::{Flags, split_list};
use crate::sinfo::present_hosts;
use crate::{hostlist, job_helper, say, values};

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

/// How many tasks there are, and on how many hosts if that is fixed.
#[derive(Clone, Copy)]
struct JobShape {
    tasks: u32,
    nodes: Option<u32>,
    /// The job needs a fixed number of nodes, and its options name none.
    are_nodes_assumed: bool,
    cpus: u32,
    gpus: WholeGpus,
    /// The GPUs that the job asks for in all, if they are divided among its nodes.
    gpus_to_divide: Option<u32>,
}

#[derive(Clone, Copy)]
enum WholeGpus {
    PerTask(u32),
    PerNode(u32),
}

impl JobShape {
    const ONE_TASK: Self = Self {
        tasks: 1,
        nodes: None,
        are_nodes_assumed: false,
        cpus: 1,
        gpus: WholeGpus::PerTask(0),
        gpus_to_divide: None,
    };

    /// The fewest of these hosts that could hold the job, or a few more if that lets the job's GPUs
    /// divide evenly.
    fn nodes_needed(&self, hosts: &[HostInfo]) -> Option<u32> {
        let needs_gpus = !matches!(self.gpus, WholeGpus::PerTask(0) | WholeGpus::PerNode(0));
        let offers = hosts.iter().map(|host| &host.offer);
        let offers = Vec::from_iter(offers.filter(|offer| !needs_gpus || !offer.gpus.is_empty()));
        let most_tasks = offers.iter().map(|offer| offer.cpus).max()? / self.cpus;
        let for_cpus = self.tasks.div_ceil(Some(most_tasks).filter(|&most| most > 0)?);
        let Some(gpus) = self.gpus_to_divide else { return Some(for_cpus) };
        let most_gpus = offers.iter().map(|offer| offer.gpus.len() as u32).max()?;
        let least = for_cpus.max(gpus.div_ceil(most_gpus.max(1)));
        let mut possible = least..=self.tasks.min(offers.len() as u32);
        Some(possible.find(|&nodes| gpus.is_multiple_of(nodes)).unwrap_or(least))
    }
}

impl WholeGpus {
    /// A task's part of an amount that is asked for each GPU, on the node with the fewest tasks.
    fn part_of_task(self, per_gpu: u64, least_tasks_per_node: u32) -> u64 {
        match self {
            Self::PerTask(count) => per_gpu.saturating_mul(count.into()),
            Self::PerNode(count) => {
                per_gpu.saturating_mul(count.into()).div_ceil(least_tasks_per_node.into())
            }
        }
    }
}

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
            if (name == variables::TMPDIR || variables::describes_the_submitter(name.as_bytes()))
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

    /// Works out the tasks, nodes, CPUs and GPUs. A request by node is spread over `assumed` nodes,
    /// unless the options say how many.
    fn shape(&mut self, assumed: u32) -> Result<JobShape> {
        let flags = self.flags;
        let count = |name| flags.read(name, values::count);
        let (per_node, listed) =
            (count("ntasks-per-node")?, flags.read("nodelist", hostlist::expand)?);
        let (counted, listed) =
            (flags.read("nodes", node_count)?, listed.map(|hosts| hosts.len() as u32));
        ensure!(
            counted.zip(listed).is_none_or(|(counted, listed)| counted <= listed),
            "--nodelist: a job stays within its list in XCE, so it must have as many hosts as --nodes"
        );
        let mut nodes = counted.or(listed);
        let gres = gres(flags)?;
        let on_each_node = flags.read("gpus-per-node", gpu_count)?.or(gres);
        let (mut in_all, each) =
            (flags.read("gpus", gpu_count)?, flags.read("gpus-per-task", gpu_count)?);
        let implied = per_node.map(|each| each.saturating_mul(nodes.unwrap_or(1)));
        let per_gpu = count("ntasks-per-gpu")?;
        if let Some(per_gpu) = per_gpu {
            ensure!(each.is_none(), "--ntasks-per-gpu cannot go with --gpus-per-task");
            if in_all.is_none() && on_each_node.is_none() {
                let tasks = count("ntasks")?.or(implied);
                let tasks =
                    tasks.context("--ntasks-per-gpu needs --ntasks, or a number of GPUs")?;
                in_all = Some((None, tasks.div_ceil(per_gpu)));
            }
        }
        let all_gpus = |nodes: Option<u32>| match &on_each_node {
            Some((_, count)) => count.saturating_mul(nodes.unwrap_or(1)),
            None => in_all.as_ref().map_or(0, |(_, count)| *count),
        };

        let by_gpus = per_gpu.map(|each| each.saturating_mul(all_gpus(nodes)));
        let given = count("ntasks")?.or(implied).or(by_gpus);
        let tasks = given.or(nodes).unwrap_or(1).max(1);
        // What is asked by node, or does not divide among the tasks, needs a known number of nodes.
        let asks_by_node = on_each_node.is_some()
            || (each.is_none() && !all_gpus(nodes).is_multiple_of(tasks))
            || ["mem", "tmp", "exclusive"].iter().any(|name| flags.has(name));
        let are_nodes_assumed = asks_by_node && nodes.is_none() && per_node.is_none();
        nodes =
            nodes.or(per_node.map(|most| tasks.div_ceil(most))).or(asks_by_node.then_some(assumed));
        nodes = nodes.map(|nodes| nodes.min(tasks));
        ensure!(
            per_node.zip(nodes).is_none_or(|(most, nodes)| tasks.div_ceil(nodes) <= most),
            "--ntasks is more than --nodes and --ntasks-per-node allow"
        );

        let total = all_gpus(nodes);
        let gpus = match (&each, nodes) {
            (Some((_, count)), _) => WholeGpus::PerTask(*count),
            (None, Some(nodes)) if total.is_multiple_of(nodes) => WholeGpus::PerNode(total / nodes),
            (None, _) if total.is_multiple_of(tasks) => WholeGpus::PerTask(total / tasks),
            // All of a job's nodes have the same GPUs, and a share of one could go to another job.
            (None, _) => WholeGpus::PerNode(total.div_ceil(nodes.unwrap_or(1))),
        };
        let is_divided = on_each_node.is_none() && matches!(gpus, WholeGpus::PerNode(1..));
        let gpus_to_divide = is_divided.then_some(total);
        if let Some(model) =
            [each, on_each_node, in_all].into_iter().flatten().find_map(|(model, _)| model)
        {
            self.set("gpus", "require", format!("gpu={model}"))?;
        }
        let part = |each: u32| gpus.part_of_task(each.into(), tasks / nodes.unwrap_or(1));
        let for_gpus = count("cpus-per-gpu")?.map(|each| part(each).try_into().unwrap_or(u32::MAX));
        let cpus = count("cpus-per-task")?.or(for_gpus.filter(|&cpus| cpus > 0));

        for (name, value) in [
            ("NTASKS", given),
            ("NPROCS", given),
            ("NTASKS_PER_NODE", per_node),
            ("NTASKS_PER_GPU", per_gpu),
            ("CPUS_PER_TASK", cpus),
        ] {
            if let Some(value) = value {
                self.variable(&format!("SLURM_{name}"), value.to_string());
            }
        }
        let cpus = cpus.unwrap_or(1);
        Ok(JobShape { tasks, nodes, are_nodes_assumed, cpus, gpus, gpus_to_divide })
    }

    /// Sets the options for the job's shape, in place of those for an earlier shape.
    fn amounts(&mut self) -> Result<()> {
        use JobOption::{Gpus, GpusPerNode, Mem, MemPerNode};
        let (flags, JobShape { tasks, nodes, cpus, gpus, .. }) = (self.flags, self.shape);
        self.options.retain(|it| !matches!(it, Gpus(_) | GpusPerNode(_) | Mem(_) | MemPerNode(_)));
        if tasks > 1 {
            self.set("ntasks", "tasks", tasks.to_string())?;
            if let Some(nodes) = nodes {
                self.set("nodes", "nodes", nodes.to_string())?;
            }
        }
        self.options.set(JobOption::Cpus(cpus));
        match gpus {
            WholeGpus::PerTask(0) | WholeGpus::PerNode(0) => {}
            WholeGpus::PerTask(count) => self.set("gpus", "gpus", count.to_string())?,
            WholeGpus::PerNode(count) => self.set("gres", "gpus-per-node", count.to_string())?,
        }

        let size = |name| flags.read(name, values::mebibytes);
        let (by_node, by_cpu, by_gpu) = (size("mem")?, size("mem-per-cpu")?, size("mem-per-gpu")?);
        ensure!(
            [by_node, by_cpu, by_gpu].iter().flatten().count() < 2,
            "--mem, --mem-per-cpu and --mem-per-gpu exclude each other"
        );
        if let Some(mem) = by_node {
            self.variable("SLURM_MEM_PER_NODE", mem.to_string());
        }
        if let Some(mem) = by_cpu {
            self.variable("SLURM_MEM_PER_CPU", mem.to_string());
        }
        // The node with the fewest tasks must still get all that was asked for.
        let least_tasks = tasks / nodes.unwrap_or(1);
        let share = |on_node: u64| on_node.div_ceil(least_tasks.into());
        let bytes = |mebibytes: Option<u64>| {
            mebibytes.filter(|&m| m > 0).map(|m| Size(m.saturating_mul(1 << 20)))
        };
        let times = |each: Option<u64>, count: u32| bytes(Some(each?.saturating_mul(count.into())));
        self.options.extend(times(by_cpu, cpus).map(Mem));
        self.options.extend(match gpus {
            WholeGpus::PerTask(count) => times(by_gpu, count).map(Mem),
            WholeGpus::PerNode(count) => times(by_gpu, count).map(|mem| MemPerNode(Some(mem))),
        });
        if by_node.is_some() {
            // To Slurm, 0 is all of the node's memory.
            self.options.set(MemPerNode(bytes(by_node)));
        }
        self.options.extend(bytes(size("tmp")?.map(share)).map(JobOption::Disk));
        ensure!(
            flags.text("exclusive").is_none_or(|how| how.is_empty()),
            "--exclusive takes no value in XCE"
        );
        if flags.has("exclusive") {
            self.options.set(JobOption::Exclusive);
        }

        for licence in flags.list("licenses") {
            let (name, count) = licence.split_once([':', '*']).unwrap_or((&licence, "1"));
            let count = values::count(count).map_err(|cause| anyhow!("--licenses: {cause}"))?;
            self.set("licenses", "resource-per-job", format!("{name}={count}"))?;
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
