//! The command lines that run a job under Apptainer or Podman.
//!
//! The runtime is started as the job itself would be. So it runs as the job's owner, on the job's
//! CPUs and in its cgroup, and all of its processes are the shepherd's to count and to kill.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use rustix::fs::Access;
use rustix::process::Resource;
use xce_model::job::{ImageKind, Runtime, variables};

/// These variables describe the host's software, and the image has its own.
const HOST_VARIABLES: [&str; 6] =
    ["PATH", "HOME", "LD_LIBRARY_PATH", "LD_PRELOAD", "SHELL", "HOSTNAME"];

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

/// What is to be carried into a container.
pub struct Container<'a> {
    pub image: &'a [u8],
    /// The container's name, which is unique among the user's containers.
    pub name: &'a str,
    pub cwd: &'a Path,
    /// Further files and folders to mount, each at its own path.
    pub mounts: Vec<&'a Path>,
    /// The names of the variables that the runtime is started with.
    pub variables: Vec<&'a [u8]>,
    pub gpus: &'a [String],
    /// The soft limits on open files and on processes, which Podman would otherwise raise.
    pub limits: [(Resource, Option<u64>); 2],
    pub has_terminal: bool,
    pub is_root: bool,
}

impl Container<'_> {
    /// What goes between the runtime's program and the job's command.
    pub fn arguments(&self, runtime: Runtime) -> Vec<BString> {
        let mut words = match runtime {
            Runtime::Apptainer => self.for_apptainer(),
            Runtime::Podman => self.for_podman(),
        };
        for path in [self.cwd]
            .into_iter()
            .chain(self.mounts.iter().copied())
            .filter(|it| *it != Path::new("/"))
        {
            // Both runtimes read a mount as a line of CSV.
            let path = path.as_os_str().as_bytes().replace("\"", "\"\"");
            words.push(
                [b"--mount=type=bind,\"src=", &path[..], b"\",\"dst=", &path, b"\""]
                    .concat()
                    .into(),
            );
        }
        words.extend(match (runtime, ImageKind::of(self.image)) {
            // With `:O` the container's writes go to a layer of its own.
            (Runtime::Podman, ImageKind::Folder) => {
                let root = self.cwd.join(std::ffi::OsStr::from_bytes(self.image));
                vec!["--rootfs".into(), [root.as_os_str().as_bytes(), b":O"].concat().into()]
            }
            _ => vec![self.image.into()],
        });
        words
    }

    /// Apptainer passes the variables on by itself, and shares the host's network and processes.
    fn for_apptainer(&self) -> Vec<BString> {
        let mut words = Vec::from(["--silent", "exec", "--no-eval"].map(BString::from));
        words.push([b"--pwd=", self.cwd.as_os_str().as_bytes()].concat().into());
        words.extend((!self.gpus.is_empty()).then(|| "--nv".into()));
        words
    }

    fn for_podman(&self) -> Vec<BString> {
        let fixed = [
            "run",
            "--rm",
            "--interactive",
            "--quiet",
            "--cgroups=disabled",
            "--network=host",
            "--ipc=host",
            "--log-driver=none",
            "--security-opt=label=disable",
            "--entrypoint=",
        ];
        let mut words = Vec::from(fixed.map(BString::from));
        words.push(format!("--name={}", self.name).into());
        words.push([b"--workdir=", self.cwd.as_os_str().as_bytes()].concat().into());
        words.extend(self.has_terminal.then(|| "--tty".into()));
        words.extend((!self.is_root).then(|| "--userns=keep-id".into()));
        for (resource, soft) in self.limits {
            let name = if resource == Resource::Nofile { "nofile" } else { "nproc" };
            let soft = soft.map_or("-1".into(), |soft| soft.to_string());
            words.push(format!("--ulimit={name}={soft}:{soft}").into());
        }
        // Variables are passed by name only, as values may be secrets and anybody can read a
        // command line.
        let is_passed = |name: &&&[u8]| {
            let is_plain = !name.is_empty() && !name.ends_with(b"*");
            is_plain
                && !HOST_VARIABLES
                    .into_iter()
                    .chain([variables::GPUS])
                    .any(|it| it.as_bytes() == **name)
        };
        words.extend(
            self.variables.iter().filter(is_passed).map(|name| [b"--env=", *name].concat().into()),
        );
        // The container has only its own GPUs, so they are numbered afresh.
        words.extend(self.gpus.iter().map(|id| format!("--device=nvidia.com/gpu={id}").into()));
        let visible: Vec<_> = (0..self.gpus.len()).map(|number| number.to_string()).collect();
        words.push(format!("--env={}={}", variables::GPUS, visible.join(",")).into());
        words
    }
}

/// The arguments that remove what a runtime keeps of a container that was killed, if it keeps any.
pub fn removal(runtime: Runtime, name: &str) -> Option<Vec<BString>> {
    let words = ["rm", "--force", "--ignore", "--time=0", name];
    (runtime == Runtime::Podman).then(|| words.map(BString::from).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(runtime: Runtime, image: &str, gpus: &[String]) -> String {
        let container = Container {
            image: image.as_bytes(),
            name: "xce-1",
            cwd: Path::new("/a,b\"c"),
            mounts: vec![Path::new("/tmp/t")],
            variables: vec![b"SECRET", b"PATH", b"CUDA_VISIBLE_DEVICES"],
            gpus,
            limits: [(Resource::Nofile, Some(64)), (Resource::Nproc, None)],
            has_terminal: false,
            is_root: false,
        };
        bstr::join(" ", container.arguments(runtime)).to_str().unwrap().into()
    }

    #[test]
    fn only_the_granted_gpus_are_carried_in() {
        let gpus = ["3".into(), "5".into()];
        assert!(line(Runtime::Apptainer, "a.sif", &gpus).contains(" --nv "));
        assert!(!line(Runtime::Apptainer, "a.sif", &[]).contains("--nv"));
        let devices =
            "--device=nvidia.com/gpu=3 --device=nvidia.com/gpu=5 --env=CUDA_VISIBLE_DEVICES=0,1 ";
        assert!(line(Runtime::Podman, "tools", &gpus).contains(devices));
    }

    #[test]
    fn podman_gets_the_folder_the_limits_and_the_names_of_variables() {
        let line = line(Runtime::Podman, "/images/root", &[]);
        for part in [
            r#" --mount=type=bind,"src=/a,b""c","dst=/a,b""c" "#,
            " --ulimit=nofile=64:64 --ulimit=nproc=-1:-1 --env=SECRET --env=CUDA_VISIBLE_DEVICES= ",
        ] {
            assert!(line.contains(part), "{line}");
        }
        assert!(line.ends_with(" --rootfs /images/root:O"), "{line}");
    }
}
