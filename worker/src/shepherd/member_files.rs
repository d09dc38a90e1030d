//! The files that tell a parallel job's processes about its members, and let launchers reach them.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use xce_model::job::variables::ForLauncher;
use xce_model::job::{Roster, variables};
use xce_model::json;

use super::process::prepared_job::{PreparedJob, as_path, name_of, variable};
use crate::account::privileged;

const HOSTS: &str = "hosts";
const SLOTS: &str = "slots";
const MEMBERS: &str = "members.json";

/// A folder that the job can read and not change, which is removed on drop.
pub struct MemberFiles {
    pub folder: PathBuf,
    member: u32,
}

impl MemberFiles {
    /// Makes the folder and its files. The folder's name must start with the shepherd's id, by
    /// which a sweep finds it.
    pub fn create(
        folder: PathBuf,
        member: u32,
        roster: &Roster,
        prepared: &PreparedJob,
    ) -> io::Result<Self> {
        privileged(|| fs::create_dir_all(&folder))?;
        let files = Self { folder, member };
        files.write(roster)?;
        let beside = privileged(std::env::current_exe).map(|own| own.with_file_name("xcectl"));
        let on_path =
            || prepared.search(c"xcectl").ok().map(|found| as_path(found.to_bytes()).into());
        // Without `xcectl` only the launchers fail, and they name the missing file.
        if let Some(xcectl) = beside.ok().filter(|path| path.is_file()).or_else(on_path) {
            privileged(|| std::os::unix::fs::symlink(xcectl, files.folder.join(variables::RSH)))?;
        }
        Ok(files)
    }

    /// Replaces each file whole. None is synced, as none outlives a reboot.
    pub fn write(&self, roster: &Roster) -> io::Result<()> {
        let members = json::compact(&json::GenerationView::new(roster, Some(self.member))) + "\n";
        let files = [
            (HOSTS, roster.host_lines(":")),
            (SLOTS, roster.host_lines(" slots=")),
            (MEMBERS, members),
        ];
        let draft = self.folder.join("draft");
        files.into_iter().try_for_each(|(name, text)| {
            privileged(|| {
                fs::write(&draft, text).and_then(|()| fs::rename(&draft, self.folder.join(name)))
            })
        })
    }

    /// The variables that name the files. The job's `--env` overrides those that are meant for
    /// launchers.
    pub fn variables(&self, prepared: &PreparedJob) -> Vec<CString> {
        let path =
            |name: &str, file: &str| variable(name, self.folder.join(file).as_os_str().as_bytes());
        let is_given = |name: &str| {
            prepared
                .job_launch
                .spec
                .options
                .variables()
                .any(|entry| name_of(entry) == name.as_bytes())
        };
        let for_launchers =
            variables::FOR_LAUNCHERS.into_iter().filter(|(name, _)| !is_given(name));
        let for_launchers = for_launchers.map(|(name, value)| match value {
            ForLauncher::Text(text) => variable(name, text),
            ForLauncher::HostFile => path(name, HOSTS),
            ForLauncher::SlotsFile => path(name, SLOTS),
            ForLauncher::Rsh => path(name, variables::RSH),
            ForLauncher::RankWrapper => {
                // The value goes to other hosts, which do not have this folder.
                let xcectl =
                    fs::read_link(self.folder.join(variables::RSH)).unwrap_or("xcectl".into());
                variable(name, format!("{} {}:all", xcectl.display(), variables::ON_OWN_HOST))
            }
        });
        for_launchers
            .chain([path(variables::HOSTFILE, HOSTS), path(variables::MEMBERS_FILE, MEMBERS)])
            .collect()
    }
}

impl Drop for MemberFiles {
    fn drop(&mut self) {
        let _ = privileged(|| fs::remove_dir_all(&self.folder));
    }
}
