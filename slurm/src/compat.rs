//! `xcectl compat`: the folder of links that are Slurm's commands.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use xce_cli::{CommandResult, examples, print, status};
use xce_model::text::printable;

use crate::PROGRAMS;

#[derive(Args)]
#[command(after_help = examples!("compat /opt/xce/slurm"))]
pub struct Compat {
    /// The folder for sbatch, srun, squeue and the rest
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Compat {
    pub fn execute(self) -> CommandResult {
        let own = xce_system::xcectl_path().context("cannot find this program's own path")?;
        let folder = std::path::absolute(&self.folder)?;
        let links = PROGRAMS.map(|(name, _)| folder.join(name));
        let is_ours =
            |link: &Path| link.read_link().is_ok_and(|to| to.file_name() == own.file_name());
        if let Some(other) =
            links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link))
        {
            anyhow::bail!("{} is another program; name a folder of its own", other.display());
        }
        std::fs::create_dir_all(&folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;
        for link in links {
            let _ = std::fs::remove_file(&link);
            std::os::unix::fs::symlink(&own, &link)
                .with_context(|| format!("cannot make {}", link.display()))?;
        }
        let quoted = shlex::bytes::try_quote(folder.as_os_str().as_bytes())?;
        print::note(format_args!("to use them: export PATH={}:\"$PATH\"", printable(quoted)));
        Ok(status::SUCCESS)
    }
}

/// The folder from which this look-alike was started.
pub fn own_folder() -> Option<PathBuf> {
    let called = PathBuf::from(std::env::args_os().next()?);
    let folder = match called.parent().filter(|parent| !parent.as_os_str().is_empty()) {
        Some(folder) => folder.into(),
        None => find_on_path(&called)?.parent()?.to_owned(),
    };
    std::path::absolute(folder).ok()
}

pub fn find_on_path(program: &Path) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH")?;
    std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())
}
