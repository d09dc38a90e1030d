//! The environment variables that XCE sets for a job.

pub const JOB_ID: &str = "XCE_JOB_ID";
pub const ARRAY_INDEX: &str = "XCE_ARRAY_INDEX";
pub const ATTEMPT: &str = "XCE_ATTEMPT";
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
pub const CHECKPOINT_DIR: &str = "XCE_CHECKPOINT_DIR";
/// For a post-exec command: the job's exit code, or 128 plus its signal.
pub const EXIT_CODE: &str = "XCE_EXIT_CODE";
/// The access file that clients use. In a job it names the shared one of the job role.
pub const ACCESS: &str = "XCE_ACCESS";
/// The job's token, which together with the job role's access file makes the job's own
/// credential.
pub const JOB_TOKEN: &str = "XCE_JOB_TOKEN";
/// Marks a job's processes, so that they can be found if its shepherd dies.
pub const MARKER: &str = "XCE_MARKER";
pub const GPUS: &str = "CUDA_VISIBLE_DEVICES";
pub const TMPDIR: &str = "TMPDIR";

/// The variables that no job inherits from its submitter, who may be another job.
pub const NEVER_INHERITED: &[&str] = &[
    JOB_ID,
    ARRAY_INDEX,
    ATTEMPT,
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
    CHECKPOINT_DIR,
    EXIT_CODE,
    ACCESS,
    JOB_TOKEN,
    MARKER,
    GPUS,
    TMPDIR,
];

/// The variables that make MPI's launchers use a parallel job's hosts.
pub const FOR_LAUNCHERS: [(&str, ForLauncher); 9] = [
    ("HYDRA_HOST_FILE", ForLauncher::HostFile),
    // Hydra's proxies get their variables from XCE. If Hydra passed on its own, every host
    // would get the first host's GPUs.
    ("HYDRA_ENV", ForLauncher::Text("none")),
    ("HYDRA_LAUNCHER", ForLauncher::Text("rsh")),
    ("HYDRA_LAUNCHER_EXEC", ForLauncher::Rsh),
    ("OMPI_MCA_orte_default_hostfile", ForLauncher::SlotsFile),
    ("OMPI_MCA_orte_keep_fqdn_hostnames", ForLauncher::Text("1")),
    ("OMPI_MCA_plm_rsh_agent", ForLauncher::Rsh),
    ("OMPI_MCA_plm_rsh_no_tree_spawn", ForLauncher::Text("1")),
    // Open MPI would bind to the host's first cores, whichever cores the job has.
    ("OMPI_MCA_hwloc_base_binding_policy", ForLauncher::Text("none")),
];

#[derive(Debug, Clone, Copy)]
pub enum ForLauncher {
    Text(&'static str),
    /// The path of a file of `host:slots` lines.
    HostFile,
    /// The path of a file of `host slots=N` lines.
    SlotsFile,
    /// The path of `xcectl` under the name [`RSH`].
    Rsh,
}

/// Under this name `xcectl` is `xcectl rsh`, since launchers take a program and no arguments.
pub const RSH: &str = "xce-rsh";

pub fn is_for_launchers(name: &[u8]) -> bool {
    FOR_LAUNCHERS.iter().any(|(known, _)| known.as_bytes() == name)
}

pub fn is_never_inherited(name: &[u8]) -> bool {
    NEVER_INHERITED.iter().any(|known| known.as_bytes() == name)
}
