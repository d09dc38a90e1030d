//! The shell script that makes any host a worker. It holds the worker's credential and settings, so
//! the host needs no file system in common with the controller.

use std::path::Path;
use std::time::Duration;

use xce_model::provision::{Backend, ProvisionerConf};

pub struct Script<'a> {
    pub conf: &'a ProvisionerConf,
    pub host: &'a str,
    pub access: &'a str,
    pub default_program: &'a Path,
    pub kill_grace: Duration,
    /// A file to remove if all goes well.
    pub log: Option<&'a str>,
}

/// One word for a shell, which cannot hold a NUL.
fn quote(text: &str) -> String {
    shlex::try_quote(&text.replace('\0', "")).unwrap_or_default().into()
}

impl Script<'_> {
    pub fn text(&self) -> String {
        let Self { conf, .. } = self;
        let default_program = self.default_program.to_string_lossy();
        let program = quote(conf.program.as_deref().unwrap_or(&default_program));
        let (host, access, settings) =
            (quote(self.host), quote(self.access), quote(&conf.worker_settings));
        // A site may grant less time than was asked for, so Slurm is asked.
        let end = match (&conf.backend, conf.time) {
            (Backend::Slurm { .. }, _) => {
                r#"end=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)"#.into()
            }
            (_, Some(time)) => format!("end=$(($(date +%s) + {}))", time.as_secs()),
            (_, None) => String::new(),
        };
        let notice = ProvisionerConf::notice(self.kill_grace).as_secs();
        let lifetime = conf.time.map(|_| format!(" --lifetime=$((end - $(date +%s) - {notice}))s"));
        let tidy = self.log.map(|log| format!("rm -f -- {}", quote(log)));
        let (setup, lifetime, tidy) =
            (&conf.setup, lifetime.unwrap_or_default(), tidy.unwrap_or_default());
        // It is one function, so that nothing in it can swallow the rest from standard input.
        format!(
            r#"#!/bin/sh
serve() {{
set -e
{end}
{setup}
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
(umask 77 && printf %s {access} > "$folder/access")
printf %s {settings} > "$folder/worker.conf"
{program} -c "$folder/worker.conf" --access "$folder/access" --state-dir "$folder/state" --name {host}{lifetime} &
worker=$!
trap 'signalled=yes; kill $worker' TERM INT
until signalled= && wait $worker; do [ "$signalled" ]; done
{tidy}
}}
serve < /dev/null
"#
        )
    }
}
