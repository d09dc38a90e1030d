//! Keeps the runtime folder in existence, with the jobs' access file in it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use xce_protocol::message::Welcome;
use xce_protocol::net::AccessFile;

use super::Daemon;
use crate::scratch;

/// The job role's access file, which is useless without a job's token.
pub fn job_access(own: &AccessFile, welcome: Welcome) -> AccessFile {
    let (certificate, key) = (welcome.job_certificate, welcome.job_key);
    AccessFile { certificate, key, ca_key: None, candidacy: None, ..own.clone() }
}

pub fn ensure_runtime(parent: &Path, last: Option<&Path>) -> anyhow::Result<PathBuf> {
    scratch::ensure_runtime(parent, last)
        .with_context(|| format!("cannot make a folder for jobs in {}", parent.display()))
}

impl Daemon {
    /// Puts back what a cleaner of temporary files has removed. If that fails, so do launches.
    pub(super) fn mend_runtime(&mut self) {
        self.runtime_fault = self.try_to_mend_runtime().err();
    }

    fn try_to_mend_runtime(&mut self) -> anyhow::Result<()> {
        let runtime = ensure_runtime(&self.config.scratch_dir, Some(&self.site.runtime))?;
        if runtime != self.site.runtime {
            self.site.runtime = runtime.clone();
            self.pool.renew();
            self.identity.runtime = Some(runtime);
            self.site.state.save(&self.identity)?;
        }
        let path = scratch::access_file(&self.site.runtime);
        let text = self.job_access.as_ref().map(|access| {
            let controllers = access.controllers_with(self.identity.controllers.beside(access));
            AccessFile { controllers, ..access.clone() }.to_text()
        });
        match text {
            Some(text) if !std::fs::read(&path).is_ok_and(|found| found == text.as_bytes()) => {
                xce_system::write_atomically(&path, 0o644, text.as_bytes())
                    .with_context(|| format!("cannot write {}", path.display()))
            }
            _ => Ok(()),
        }
    }
}
