//! What a job or a step inherits, by `--export`, `--get-user-env` and `--propagate`.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use bstr::{BString, ByteSlice};
use xce_model::job::{Environment, Words, variables};

use crate::compat::own_folder;
use crate::flags::Flags;
use crate::{variable, warn};

/// The variables that are kept even if nothing is exported.
const OF_THE_USER: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "XDG_CONFIG_HOME"];
/// Slurm's names for [`xce_system::INHERITED_LIMITS`].
const LIMITS: [&str; 10] =
    ["CPU", "FSIZE", "DATA", "STACK", "CORE", "RSS", "NPROC", "NOFILE", "MEMLOCK", "AS"];

pub type Variables = BTreeMap<BString, BString>;

pub struct Inheritance {
    pub environment: Environment,
    /// The entries that `--export` names. They hold even if they describe the submitter.
    pub named: Vec<BString>,
}

pub fn entry(name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> BString {
    [name.as_ref(), b"=", value.as_ref()].concat().into()
}

fn parse_entries<'a>(entries: impl Iterator<Item = &'a [u8]>) -> Variables {
    entries
        .filter_map(|entry| entry.split_once_str("="))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Splits the value of `--export` at the commas that are outside quotes.
fn export_items(text: &[u8]) -> Vec<BString> {
    let (mut items, mut item, mut quote) = (Vec::new(), BString::default(), None);
    for &byte in text {
        match (byte, quote) {
            (b'\'' | b'"', None) => quote = Some(byte),
            _ if quote == Some(byte) => quote = None,
            (b',', None) => items.push(std::mem::take(&mut item)),
            _ => item.push(byte),
        }
    }
    items.push(item);
    items
}

impl Inheritance {
    /// Slurm's variables for this process's own job are left out. `is_for_script` says that a login's
    /// variables take the place of those that are not exported.
    pub fn of(flags: &Flags, is_for_script: bool) -> Result<Self> {
        let mut environment = xce_system::capture_environment();
        let mut all = parse_entries(environment.variables.iter().map(|entry| entry.as_bytes()));
        all.retain(|name, _| !variables::describes_slurms_job(name));
        let mut items = export_items(flags.bytes("export").map_or(b"ALL", |it| it));
        let exports_all = items.iter().any(|item| item.eq_ignore_ascii_case(b"ALL"));
        items.retain(|item| {
            !["ALL", "NONE", ""].iter().any(|word| item.eq_ignore_ascii_case(word.as_bytes()))
        });

        let mut named = Vec::new();
        for item in &items {
            let own =
                || std::env::var_os(item.to_os_str().ok()?).map(|value| value.as_bytes().to_vec());
            let (name, value) = item
                .split_once_str("=")
                .map_or_else(|| (&item[..], own()), |(name, value)| (name, Some(value.into())));
            let is_ours = variables::describes_slurms_job(name)
                || (variables::is_never_inherited(name) && name != b"TMPDIR");
            named.extend(value.filter(|_| !is_ours).map(|value| entry(name, value)));
        }
        if !exports_all {
            all.retain(|name, _| {
                name.starts_with(b"SLURM") || OF_THE_USER.iter().any(|kept| name == kept)
            });
        }
        if is_for_script && (!exports_all || flags.has("get-user-env")) {
            for (name, value) in login_variables() {
                if !exports_all || !all.contains_key(&name) {
                    all.insert(name, value);
                }
            }
        }
        if is_for_script {
            put_own_folder_on_path(&mut all);
        }
        environment.variables = Words::new(all.iter().map(|(name, value)| entry(name, value)))?;
        keep_propagated_limits(flags, &mut environment)?;
        Ok(Self { environment, named })
    }
}

/// The variables that the user's profile sets, which Slurm would read on the job's first node.
fn login_variables() -> Variables {
    const MARK: &str = "the variables follow";
    let mut login = Command::new("timeout");
    login.args([
        "8",
        &variable("SHELL").unwrap_or("/bin/sh".into()),
        "-l",
        "-c",
        &format!("echo {MARK}; exec env -0"),
    ]);
    login.env_clear().envs(OF_THE_USER.iter().filter_map(|name| Some((name, variable(name)?))));
    let printed = login
        .env("PATH", "/usr/local/bin:/usr/bin:/bin")
        .stdin(Stdio::null())
        .output()
        .map(|it| it.stdout)
        .unwrap_or_default();
    match printed.split_once_str(&format!("{MARK}\n")) {
        Some((_, entries)) => parse_entries(entries.split_str("\0")),
        None => {
            warn(
                "your login shell has given no variables, so the job has only those that are exported",
            );
            Variables::new()
        }
    }
}

/// A script must find the `srun` that goes with the `sbatch` that has submitted it.
fn put_own_folder_on_path(all: &mut Variables) {
    let Some(folder) = own_folder() else { return };
    let (folder, path) =
        (folder.as_os_str().as_bytes(), all.entry("PATH".into()).or_insert("/usr/bin:/bin".into()));
    let has_srun = |entry: &&[u8]| entry.to_path().is_ok_and(|it| it.join("srun").exists());
    if path.split_str(":").find(has_srun) != Some(folder) {
        *path = [folder, b":", path].concat().into();
    }
}

fn keep_propagated_limits(flags: &Flags, environment: &mut Environment) -> Result<()> {
    let names =
        Vec::from_iter(flags.list("propagate").iter().map(|name| name.to_ascii_uppercase()));
    if let Some(unknown) =
        names.iter().find(|name| !LIMITS.iter().chain(&["ALL", "NONE"]).any(|known| known == name))
    {
        bail!("--propagate: {unknown} is not a resource limit");
    }
    if !names.is_empty() && names.iter().all(|name| name != "ALL") {
        environment.limits.retain(|limit| {
            names.iter().any(|name| LIMITS.get(usize::from(limit.resource)) == Some(&name.as_str()))
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quoted_value_may_hold_commas() {
        assert_eq!(
            super::export_items(b"ALL,A='1,2',B=\"it's\",C"),
            ["ALL", "A=1,2", "B=it's", "C"]
        );
    }
}
