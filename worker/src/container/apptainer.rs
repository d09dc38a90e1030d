//! Apptainer's command line. It shares the host's network, processes and descriptors by itself.

use std::os::unix::ffi::OsStrExt;

use bstr::BString;

use super::{Container, Invocation, Variable, client, describes_the_host, joined};

pub fn invocation(container: &Container) -> Invocation {
    let mut arguments = Vec::from(["--silent", "exec", "--no-eval"].map(BString::from));
    arguments.push(joined(&[b"--pwd=", container.cwd.as_os_str().as_bytes()]));
    if !container.gpus.is_empty() {
        arguments.push("--nv".into());
    }
    arguments.extend(container.mount_arguments());
    arguments.push(container.image.into());

    let mut variables = Vec::new();
    for &Variable { name, value, is_chosen } in &container.variables {
        if !describes_the_host(name) {
            variables.push(joined(&[name, b"=", value]));
        }
        if is_chosen && can_be_forced(name) {
            variables.push(joined(&[b"APPTAINERENV_", name, b"=", value]));
        }
    }
    if container.variables.iter().all(|it| !it.name.ends_with(b"ENV_APPEND_PATH")) {
        variables.push(format!("APPTAINERENV_APPEND_PATH={}", client::programs()).into());
    }
    Invocation { arguments, variables }
}

/// Whether Apptainer sets the variable to describe the container that it has started. The next
/// Apptainer would read some of these as options.
pub fn describes_its_container(name: &[u8]) -> bool {
    [&b"_BIND"[..], b"_MOUNT", b"_CONTAINER", b"_NAME"]
        .iter()
        .any(|end| matches!(name.strip_suffix(*end), Some(b"APPTAINER" | b"SINGULARITY")))
}

/// A plain variable yields to the image's. One with the prefix does not, but is set by a shell, and
/// Apptainer refuses or reads some names itself.
fn can_be_forced(name: &[u8]) -> bool {
    let is_identifier = name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_apptainers = name.starts_with(b"APPTAINER") || name.starts_with(b"SINGULARITY");
    is_identifier && !is_apptainers && !matches!(name, b"HOME" | b"PWD" | b"UID" | b"GID" | b"_")
}
