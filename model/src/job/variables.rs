//! The environment variables that XCE sets for a job, and those that a job does not inherit.

use bstr::ByteSlice;

pub const JOB_ID: &str = "XCE_JOB_ID";
pub const ARRAY_INDEX: &str = "XCE_ARRAY_INDEX";
pub const QUEUE: &str = "XCE_QUEUE";
pub const ACCOUNT: &str = "XCE_ACCOUNT";
pub const ATTEMPT: &str = "XCE_ATTEMPT";
/// How many attempts ended without starting before the first that started. It is set only if any
/// did.
pub const UNSTARTED_ATTEMPTS: &str = "XCE_UNSTARTED_ATTEMPTS";
pub const CPUS: &str = "XCE_CPUS";
/// The memory limit on this host in bytes. It is set only if there is a limit.
pub const MEM: &str = "XCE_MEM";
pub const HOST: &str = "XCE_HOST";
pub const HOSTS: &str = "XCE_HOSTS";
pub const RANK: &str = "XCE_RANK";
pub const SIZE: &str = "XCE_SIZE";
pub const GENERATION: &str = "XCE_GENERATION";
/// The member's id. It and the two variables below are set only in parallel jobs.
pub const MEMBER: &str = "XCE_MEMBER";
pub const HOSTFILE: &str = "XCE_HOSTFILE";
pub const MEMBERS_FILE: &str = "XCE_MEMBERS_FILE";
/// The step's number. It and the variables down to `PMI_SIZE` are set only in a step's tasks.
pub const TASK_SET: &str = "XCE_TASK_SET";
pub const NODE_RANK: &str = "XCE_NODE_RANK";
pub const LOCAL_RANK: &str = "XCE_LOCAL_RANK";
pub const LOCAL_SIZE: &str = "XCE_LOCAL_SIZE";
pub const PMI_FD: &str = "PMI_FD";
pub const PMI_RANK: &str = "PMI_RANK";
pub const PMI_SIZE: &str = "PMI_SIZE";
/// Set in the processes of a session, such as `xcectl shell`, and in none of the job's own.
pub const SESSION: &str = "XCE_SESSION";
pub const CHECKPOINT_DIR: &str = "XCE_CHECKPOINT_DIR";
/// The file whose change counts as progress. It is set only under `--stall-after`.
pub const HEARTBEAT: &str = "XCE_HEARTBEAT";
/// For the site's stall command: the job's processes on this host, separated by spaces.
pub const PIDS: &str = "XCE_PIDS";
/// For a post-exec command: the job's exit code, or 128 plus its signal.
pub const EXIT_CODE: &str = "XCE_EXIT_CODE";
/// The access file that clients use. In a job it names the shared one of the job role.
pub const ACCESS: &str = "XCE_ACCESS";
/// The job's token, which together with the job role's access file makes the job's own
/// credential.
pub const JOB_TOKEN: &str = "XCE_JOB_TOKEN";
/// Marks a job's processes, so that they can be found if its shepherd dies.
pub const MARKER: &str = "XCE_MARKER";
/// Names the cluster, the host and the state folder of the worker that started a job, so that a
/// worker with another state folder can find the job's processes.
pub const WORKER: &str = "XCE_WORKER";
/// The runtime's name, in the processes that run inside the job's image.
pub const CONTAINER: &str = "XCE_CONTAINER";
pub const GPUS: &str = "CUDA_VISIBLE_DEVICES";
pub const TMPDIR: &str = "TMPDIR";

/// The variables that no job inherits from its submitter, who may be another job.
pub const NEVER_INHERITED: &[&str] = &[
    JOB_ID,
    ARRAY_INDEX,
    QUEUE,
    ACCOUNT,
    ATTEMPT,
    UNSTARTED_ATTEMPTS,
    CPUS,
    MEM,
    HOST,
    HOSTS,
    RANK,
    SIZE,
    GENERATION,
    MEMBER,
    HOSTFILE,
    MEMBERS_FILE,
    TASK_SET,
    NODE_RANK,
    LOCAL_RANK,
    LOCAL_SIZE,
    PMI_FD,
    PMI_RANK,
    PMI_SIZE,
    SESSION,
    CHECKPOINT_DIR,
    HEARTBEAT,
    EXIT_CODE,
    ACCESS,
    JOB_TOKEN,
    MARKER,
    WORKER,
    GPUS,
    TMPDIR,
];

/// The variables that describe the submitter's machine, session or job, and would mislead a job. A
/// name that ends in `*` is a prefix. Unlike XCE's own variables, these can be set with `--env`.
#[rustfmt::skip]
const OF_THE_SUBMITTER: &[&str] = &[
    // Devices.
    "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "GOMP_CPU_AFFINITY", "ONEAPI_DEVICE_SELECTOR",
    "CUDA_MPS_PIPE_DIRECTORY",
    // The machine, and the login session on it.
    "HOSTNAME", "XDG_RUNTIME_DIR", "XDG_SESSION_*", "XDG_SEAT*", "XDG_VTNR",
    "DBUS_SESSION_BUS_ADDRESS", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "SSH_AUTH_SOCK",
    "SSH_AGENT_PID", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "GPG_TTY", "TMUX", "TMUX_PANE", "STY",
    "GPG_AGENT_INFO", "TMP", "TEMP", "TEMPDIR", "SESSION_MANAGER", "WINDOWID", "VSCODE_IPC_HOOK_CLI",
    // A container.
    CONTAINER, "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER",
    // A run of make.
    "MAKELEVEL", "MFLAGS", "CARGO_MAKEFLAGS", "MAKE_TERM*",
    // A systemd service.
    "NOTIFY_SOCKET", "INVOCATION_ID", "JOURNAL_STREAM", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES",
    "WATCHDOG_PID", "WATCHDOG_USEC",
    // A rank of a parallel program.
    "PMI_ID", "PMI_PORT", "PMIX_ID", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_*",
    "PMIX_HOSTNAME", "PMIX_SECURITY_MODE", "PMIX_GDS_MODULE", "PMIX_BFROP_BUFFER_TYPE",
    "OMPI_MCA_schizo", OPEN_MPI_SHARED_MEMORY,
    "OMPI_COMM_WORLD_*", "OMPI_UNIVERSE_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
    "TORCHELASTIC_*", "MV2_COMM_WORLD_*", "PALS_*",
    // Another scheduler's job.
    "PBS_JOBID", "PBS_NODEFILE", "PBS_ENVIRONMENT", "PBS_ARRAY*", "LSB_JOBID",
    "LSB_JOBINDEX", "LSB_HOSTS", "LSB_MCPU_HOSTS", "LSB_DJOB_*", "SGE_TASK_ID", "PE_HOSTFILE",
    "NSLOTS", "FLUX_JOB_*", "FLUX_TASK_*", "_CONDOR_JOB_*", "_CONDOR_SCRATCH_DIR",
];

/// The variables with which `torchrun` and its like place a rank. Users set some of them by hand too,
/// for a rendezvous or as a parameter, so they describe only a submitter that is itself a rank.
#[rustfmt::skip]
const OF_A_RANK: &[&str] = &[
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK",
    "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID",
];
const KERBEROS_CACHE: &str = "KRB5CCNAME";
const MAKE_FLAGS: &str = "MAKEFLAGS";

/// The variables that describe one of Slurm's jobs or steps. Its other variables are a user's settings.
#[rustfmt::skip]
const OF_SLURMS_JOB: &[&str] = &[
    "SLURM_ARRAY_*", "SLURM_CLUSTER_NAME", "SLURM_CPUS_*", "SLURM_CPU_BIND_*", "SLURM_DISTRIBUTION",
    "SLURM_GPU*", "SLURM_GTIDS", "SLURM_HET_*", "SLURM_JOB*", "SLURM_LAUNCH_*", "SLURM_LOCALID",
    "SLURM_MEM_*", "SLURM_NNODES", "SLURM_NODE*", "SLURM_NPROCS", "SLURM_NTASKS*", "SLURM_OPEN_MODE",
    "SLURM_OVERCOMMIT", "SLURM_PMI*", "SLURM_PRIO_PROCESS", "SLURM_PROCID", "SLURM_PTY_*",
    "SLURM_RESTART_COUNT", "SLURM_SCRIPT_CONTEXT", "SLURM_SRUN_*", "SLURM_STEP*", "SLURM_SUBMIT_*",
    "SLURM_TASKS_PER_NODE", "SLURM_TASK_PID", "SLURM_THREADS_PER_CORE", "SLURM_TOPOLOGY_*",
    "SLURM_TRES_*", "SLURM_UMASK", "SLURM_WORKING_CLUSTER", "SLURMD_*",
];

pub fn describes_slurms_job(name: &[u8]) -> bool {
    name.starts_with(b"SLURM") && is_among(name, OF_SLURMS_JOB)
}

/// The variables that make MPI's launchers use a parallel job's hosts.
pub const FOR_LAUNCHERS: [(&str, ForLauncher); 18] = [
    ("HYDRA_HOST_FILE", ForLauncher::HostFile),
    // Hydra's proxies get their variables from XCE. If Hydra passed on its own, every host
    // would get the first host's GPUs.
    ("HYDRA_ENV", ForLauncher::Text("none")),
    ("HYDRA_LAUNCHER", ForLauncher::Text("rsh")),
    ("HYDRA_LAUNCHER_EXEC", ForLauncher::Rsh),
    // Intel MPI has a Hydra of its own.
    ("I_MPI_HYDRA_HOST_FILE", ForLauncher::HostFile),
    ("I_MPI_HYDRA_BOOTSTRAP", ForLauncher::Text("rsh")),
    ("I_MPI_HYDRA_BOOTSTRAP_EXEC", ForLauncher::Rsh),
    // That Hydra always passes its variables on, so a wrapper gives each rank its host's own back.
    ("I_MPI_GTOOL", ForLauncher::RankWrapper),
    // Open MPI 4.
    ("OMPI_MCA_orte_default_hostfile", ForLauncher::SlotsFile),
    ("OMPI_MCA_orte_keep_fqdn_hostnames", ForLauncher::Text("1")),
    ("OMPI_MCA_plm_rsh_agent", ForLauncher::Rsh),
    ("OMPI_MCA_plm_rsh_no_tree_spawn", ForLauncher::Text("1")),
    // The daemons get their own hosts' paths from XCE, and fail on those of the first host.
    ("OMPI_MCA_plm_rsh_pass_environ_mca_params", ForLauncher::Text("0")),
    // Open MPI 5, whose launcher is PRRTE.
    ("PRTE_MCA_prte_default_hostfile", ForLauncher::SlotsFile),
    ("PRTE_MCA_prte_keep_fqdn_hostnames", ForLauncher::Text("1")),
    ("PRTE_MCA_plm_ssh_agent", ForLauncher::Rsh),
    ("PRTE_MCA_plm_ssh_no_tree_spawn", ForLauncher::Text("1")),
    ("PRTE_MCA_plm_ssh_pass_environ_mca_params", ForLauncher::Text("0")),
];

/// Every job has these entries, unless `--env` gives others. Open MPI's launchers would bind ranks to
/// the host's first cores, whichever cores the job has.
pub const NO_BINDING: [&str; 2] =
    ["OMPI_MCA_hwloc_base_binding_policy=none", "PRTE_MCA_hwloc_default_binding_policy=none"];

/// The folder of Open MPI 4's shared memory.
pub const OPEN_MPI_SHARED_MEMORY: &str = "OMPI_MCA_btl_vader_backing_directory";

#[derive(Debug, Clone, Copy)]
pub enum ForLauncher {
    Text(&'static str),
    /// The path of a file of `host:slots` lines.
    HostFile,
    /// The path of a file of `host slots=N` lines.
    SlotsFile,
    /// The path of `xcectl` under the name [`RSH`].
    Rsh,
    /// The command [`ON_OWN_HOST`] of `xcectl`, as Intel MPI's tool for all ranks.
    RankWrapper,
}

/// The hidden command of `xcectl` that runs a program with the variables that XCE gave its parent.
pub const ON_OWN_HOST: &str = "on-own-host";

/// Under this name `xcectl` is `xcectl rsh`, since launchers take a program and no arguments.
pub const RSH: &str = "xce-rsh";

pub fn is_for_launchers(name: &[u8]) -> bool {
    FOR_LAUNCHERS.iter().any(|(known, _)| known.as_bytes() == name)
}

pub fn is_never_inherited(name: &[u8]) -> bool {
    NEVER_INHERITED.iter().any(|known| known.as_bytes() == name)
}

/// Whether some submitters' variable of this name reaches a job only if it is asked for by name.
pub fn may_describe_the_submitter(name: &[u8]) -> bool {
    always_describes_the_submitter(name)
        || is_among(name, OF_A_RANK)
        || is_among(name, &[KERBEROS_CACHE, MAKE_FLAGS])
}

fn always_describes_the_submitter(name: &[u8]) -> bool {
    is_among(name, OF_THE_SUBMITTER) || describes_slurms_job(name)
}

fn is_among(name: &[u8], patterns: &[&str]) -> bool {
    // Each of a job's variables meets each pattern, and the first letter settles most pairs.
    let mut patterns =
        patterns.iter().map(|it| it.as_bytes()).filter(|it| it.first() == name.first());
    patterns.any(|pattern| match pattern.strip_suffix(b"*") {
        Some(prefix) => name.starts_with(prefix),
        None => name == pattern,
    })
}

/// The process that submits a job, as far as its variables show it.
#[derive(Clone, Copy)]
pub struct Submitter {
    is_a_rank: bool,
}

impl Submitter {
    /// The submitter with these `NAME=value` entries.
    pub fn with<'a>(entries: impl Iterator<Item = &'a [u8]>) -> Self {
        let placing =
            entries.filter(|it| it.starts_with(b"RANK=") || it.starts_with(b"WORLD_SIZE="));
        Self { is_a_rank: placing.count() >= 2 }
    }

    /// Whether the entry reaches a job only if it is asked for by name.
    pub fn is_described_by(self, entry: &[u8]) -> bool {
        let (name, value) = entry.split_once_str("=").unwrap_or((entry, b""));
        if name == KERBEROS_CACHE.as_bytes() {
            is_local_cache(value)
        } else if name == MAKE_FLAGS.as_bytes() {
            // A running make names its own descriptors here, whereas a profile sets only `-j8`.
            value.contains_str("--jobserver")
        } else {
            always_describes_the_submitter(name) || (self.is_a_rank && is_among(name, OF_A_RANK))
        }
    }
}

/// Whether a Kerberos cache exists only on its own machine. Users put one in a shared folder for the
/// very purpose of using it in jobs.
fn is_local_cache(cache: &[u8]) -> bool {
    let path = [&b"FILE:"[..], b"DIR::", b"DIR:"].iter().find_map(|kind| cache.strip_prefix(*kind));
    let path = path.unwrap_or(cache);
    let is_local = ["/tmp/", "/var/", "/run/"].iter().any(|it| path.starts_with(it.as_bytes()));
    is_local || !path.starts_with(b"/")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inherited(entries: &str) -> String {
        let submitter = Submitter::with(entries.split(' ').map(str::as_bytes));
        let kept = entries.split(' ').filter(|entry| !submitter.is_described_by(entry.as_bytes()));
        Vec::from_iter(kept).join(" ")
    }

    #[test]
    fn what_a_user_has_chosen_is_inherited() {
        for chosen in [
            "RANK=8 MASTER_PORT=29501 MAKEFLAGS=-j8 KRB5CCNAME=FILE:/home/ann/cache",
            "WORLD_SIZE=8 MASTER_ADDR=n1 SLURM_MPI_TYPE=pmix TEMPERATURE=3",
        ] {
            assert_eq!(inherited(chosen), chosen);
        }
    }

    #[test]
    fn what_the_submitters_surroundings_have_set_is_not() {
        for set in [
            "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=n1 TORCHELASTIC_RESTART_COUNT=0",
            "MAKEFLAGS=--jobserver-auth=3,4 MAKELEVEL=1 TMP=/tmp/a TEMP=/tmp/a",
            "KRB5CCNAME=FILE:/tmp/krb5cc_1000_x KRB5CCNAME=KEYRING:session:x KRB5CCNAME=KCM:",
        ] {
            assert_eq!(inherited(set), "");
        }
    }
}
