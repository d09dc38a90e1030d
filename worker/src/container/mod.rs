//! Running a job's processes under Apptainer or Podman.
//!
//! The runtime is started as the process itself would be. So it runs as the job's owner, on the job's
//! CPUs and in its cgroup, and all of its processes are the shepherd's to count and to kill.

pub mod apptainer;
pub mod client;
pub mod helpers;
pub mod login;
pub mod podman;

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bstr::{BString, ByteSlice};
use rustix::fs::Access;
use rustix::process::Resource;
use xce_model::job::Runtime;

/// These variables describe the host's software, and the image has its own.
const HOST_VARIABLES: [&str; 6] =
    ["PATH", "HOME", "LD_LIBRARY_PATH", "LD_PRELOAD", "SHELL", "HOSTNAME"];

/// The defaults with which MPI works between the containers of a parallel job.
pub const MPI_DEFAULTS: [(&str, &str); 7] = [
    // Each rootless container has a user namespace of its own, so ranks on one host can neither open
    // each other's descriptors nor read each other's memory. Open MPI's own transport finds that out.
    ("UCX_POSIX_USE_PROC_LINK", "n"),
    ("UCX_TLS", "^cma"),
    ("FI_SHM_DISABLE_CMA", "1"),
    ("MPIR_CVAR_CH4_CMA_ENABLE", "0"),
    // Without `cma`, UCX would prefer TCP to shared memory for large messages.
    ("UCX_TCP_PUT_ENABLE", "n"),
    // A container ends with its first process, so the daemons of `mpirun` must not detach.
    ("OMPI_MCA_orte_leave_session_attached", "1"),
    ("PRTE_MCA_prte_leave_session_attached", "1"),
];

pub fn describes_the_host(name: &[u8]) -> bool {
    HOST_VARIABLES.iter().any(|known| known.as_bytes() == name)
}

/// Those of the `allowed` runtimes that are on the worker's `PATH`, the preferred one first.
pub fn detect(allowed: &[Runtime]) -> Vec<(Runtime, PathBuf)> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let find = |&runtime: &Runtime| {
        let candidates = std::env::split_paths(&path).map(|folder| folder.join(runtime.name()));
        let mut programs = candidates.filter(|it| it.is_absolute() && it.is_file());
        Some((runtime, programs.find(|it| rustix::fs::access(it, Access::EXEC_OK).is_ok())?))
    };
    allowed.iter().filter_map(find).collect()
}

/// A file or folder of the host, and its path in the container.
#[derive(Clone)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
}

impl Mount {
    /// A mount at the host's own path, with its dots resolved as the runtimes resolve them.
    pub fn in_place(path: &Path) -> Self {
        let mut target = PathBuf::new();
        for component in path.components() {
            if component == Component::ParentDir {
                target.pop();
            } else {
                target.push(component);
            }
        }
        Self { source: path.into(), target }
    }

    /// Both runtimes read a mount as a line of CSV.
    fn argument(&self) -> BString {
        let [source, target] =
            [&self.source, &self.target].map(|it| it.as_os_str().as_bytes().replace("\"", "\"\""));
        [b"--mount=type=bind,\"src=", &source[..], b"\",\"dst=", &target, b"\""].concat().into()
    }
}

/// A variable of the process in the container.
#[derive(Clone, Copy)]
pub struct Variable<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    /// The variable is not merely inherited from the submitter, so no value of the image may hide it.
    pub is_chosen: bool,
}

/// One process that is to run in a container of its own.
pub struct Container<'a> {
    pub image: &'a [u8],
    /// The folder that the runtime starts in, to which the image's path is relative.
    pub job_folder: &'a Path,
    /// The name that all of an attempt's containers have in common.
    pub attempt: &'a str,
    /// The container's name, which is unique among the user's containers.
    pub name: &'a str,
    pub cwd: &'a Path,
    pub mounts: Vec<Mount>,
    pub variables: Vec<Variable<'a>>,
    /// The GPUs that the job has on this host.
    pub gpus: &'a [String],
    /// The soft limits on open files and on processes, which Podman would otherwise raise.
    pub limits: [(Resource, Option<u64>); 2],
    pub has_terminal: bool,
    /// The process gets descriptor 3 as well as its standard streams.
    pub has_extra_descriptor: bool,
    pub is_root: bool,
    /// The job's cgroup, if the job's owner could make others beside it.
    pub writable_cgroup: Option<&'a Path>,
}

/// How to start a runtime.
#[derive(Default)]
pub struct Invocation {
    /// What goes between the runtime's program and the process's command.
    pub arguments: Vec<BString>,
    /// The entries of the runtime's environment, apart from those that describe the host.
    pub variables: Vec<BString>,
}

impl Container<'_> {
    pub fn invocation(&self, runtime: Runtime) -> Invocation {
        match runtime {
            Runtime::Apptainer => apptainer::invocation(self),
            Runtime::Podman => podman::invocation(self),
        }
    }

    /// Each target is mounted once, and after the folders above it.
    fn mount_arguments(&self) -> impl Iterator<Item = BString> {
        let mut mounts =
            Vec::from_iter(self.mounts.iter().filter(|it| it.target.parent().is_some()));
        mounts.sort_by_key(|mount| &mount.target);
        mounts.dedup_by_key(|mount| &mount.target);
        mounts.into_iter().map(Mount::argument)
    }
}

fn joined(parts: &[&[u8]]) -> BString {
    parts.concat().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The arguments and the variables, each joined by spaces.
    fn lines(runtime: Runtime, image: &str, gpus: &[String]) -> [String; 2] {
        let variable = |name: &'static str, value: &'static str, is_chosen| Variable {
            name: name.as_bytes(),
            value: value.as_bytes(),
            is_chosen,
        };
        let container = Container {
            image: image.as_bytes(),
            job_folder: Path::new("/"),
            attempt: "xce-1",
            name: "xce-1.0",
            cwd: Path::new("/a"),
            mounts: ["/a,b\"c", "/a,b\"c/.", "/a,b\"c/d/..", "/"]
                .map(|path| Mount::in_place(Path::new(path)))
                .into(),
            variables: vec![
                variable("SECRET", "hush", true),
                variable("LANG", "C", false),
                variable("CUDA_VISIBLE_DEVICES", "5", true),
            ],
            gpus,
            limits: [(Resource::Nofile, Some(64)), (Resource::Nproc, None)],
            has_terminal: false,
            has_extra_descriptor: false,
            is_root: false,
            writable_cgroup: None,
        };
        let Invocation { arguments, variables } = container.invocation(runtime);
        [arguments, variables].map(|words| bstr::join(" ", words).to_str().unwrap().into())
    }

    #[test]
    fn only_the_granted_gpus_are_carried_in() {
        let gpus = ["3".into(), "5".into()];
        assert!(lines(Runtime::Apptainer, "a.sif", &gpus)[0].contains(" --nv "));
        assert!(!lines(Runtime::Apptainer, "a.sif", &[])[0].contains("--nv"));
        let [line, _] = lines(Runtime::Podman, "tools", &gpus);
        assert!(line.contains("--device=nvidia.com/gpu=3 --device=nvidia.com/gpu=5 "), "{line}");
        assert!(line.contains(" --env=CUDA_VISIBLE_DEVICES=1 "), "{line}");
    }

    #[test]
    fn podman_gets_each_folder_once_and_only_the_names_of_variables() {
        let [line, variables] = lines(Runtime::Podman, "/images/root", &[]);
        assert!(line.contains(r#" --mount=type=bind,"src=/a,b""c","dst=/a,b""c" "#), "{line}");
        assert_eq!(line.matches("--mount").count(), 1, "{line}");
        assert!(line.contains(" --ulimit=nofile=64:64 --ulimit=nproc=-1:-1 "), "{line}");
        assert!(line.contains(" --env=SECRET ") && !line.contains("hush"), "{line}");
        assert!(line.ends_with(" --rootfs /images/root:O") && variables.contains("SECRET=hush"));
    }
}
