//! What a job inherits from the process that submitted it.

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};

use crate::limits::ENVIRONMENT_BYTES;
use crate::units::Size;
use crate::{Invalid, invalid};

/// The variables that XCE sets for a job.
pub mod variables {
    pub const JOB_ID: &str = "XCE_JOB_ID";
    pub const ARRAY_INDEX: &str = "XCE_ARRAY_INDEX";
    pub const ATTEMPT: &str = "XCE_ATTEMPT";
    pub const CPUS: &str = "XCE_CPUS";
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
}

/// Byte strings in one allocation, each ended by a NUL, as `execve` takes them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Words(BString);

impl Words {
    /// Fails if a word holds a NUL.
    pub fn new<W: AsRef<[u8]>>(words: impl IntoIterator<Item = W>) -> Result<Self, Invalid> {
        let mut joined = BString::default();
        for word in words {
            if word.as_ref().contains(&0) {
                return Err(invalid!("an argument or variable cannot hold a NUL byte"));
            }
            joined.extend_from_slice(word.as_ref());
            joined.push(0);
        }
        Ok(Self(joined))
    }

    pub fn iter(&self) -> impl Iterator<Item = &BStr> {
        self.c_strings().map(|word| word.to_bytes().as_bstr())
    }

    pub fn c_strings(&self) -> impl Iterator<Item = &std::ffi::CStr> {
        let words = self.0.split_inclusive(|&byte| byte == 0);
        words.filter_map(|word| std::ffi::CStr::from_bytes_with_nul(word).ok())
    }

    pub fn byte_len(&self) -> usize {
        self.0.len()
    }
}

/// A submitter's variables, umask and limits. The controller stores equal environments once.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// Each variable is written as `NAME=value`.
    pub variables: Words,
    /// Without a umask, the job gets the worker's.
    pub umask: Option<u32>,
    pub limits: Vec<ResourceLimit>,
}

/// A soft limit of the submitter's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceLimit {
    /// A position in `xce_system::INHERITED_LIMITS`, since Linux's numbers differ by processor.
    pub resource: u8,
    /// The soft limit, or `None` for unlimited.
    pub soft: Option<u64>,
}

impl Environment {
    pub fn check(&self) -> Result<(), Invalid> {
        let (size, most) = (self.variables.byte_len(), ENVIRONMENT_BYTES);
        if size > most {
            let (size, most) = (Size(size as u64), Size(most as u64));
            return Err(invalid!("the environment is {size}; the limit is {most}"));
        }
        match self.limits.len() > usize::from(u8::MAX) {
            true => Err(invalid!("the environment has too many resource limits")),
            false => Ok(()),
        }
    }
}

/// Environments hold secrets, which must not reach a log.
impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Environment({} bytes)", self.variables.byte_len())
    }
}
