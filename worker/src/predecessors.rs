//! Ending the jobs that an earlier worker of this host has left behind in another state folder.
//!
//! The controller gives those jobs up as soon as this worker joins, and hands their resources out
//! again. So they are killed before the join. Their journal may be gone, and they are found through
//! `/proc` instead: a shepherd has its worker's tag among its arguments, and a job has it in a
//! variable. Nothing is done to the jobs of another cluster or of another host name. If the earlier
//! worker is still running, perhaps stalled, this one must not join at all.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use xce_model::job::variables;

use crate::channel::SiteSettings;
use crate::processes::{self, Process};
use crate::runtime_folder;
use crate::shepherd_id::{LABEL_FLAG, NAME, ShepherdId};
use crate::sweep::{self, Search};
use crate::worker_tag::WorkerTag;

const SHORTAGE_RETRY: Duration = Duration::from_millis(100);

/// The arguments for a new shepherd.
pub fn label(site: &SiteSettings, id: ShepherdId) -> [OsString; 4] {
    [
        LABEL_FLAG.into(),
        site.tag.as_str().into(),
        id.to_string().into(),
        site.runtime.clone().into(),
    ]
}

/// What a shepherd's arguments say of it.
struct Label {
    tag: WorkerTag,
    id: ShepherdId,
    runtime: PathBuf,
}

impl Label {
    /// Anybody can choose a process's arguments, so only those of the worker's own user count.
    fn of(process: &Process) -> Option<Self> {
        let arguments = process.arguments();
        let [name, flag, tag, id, runtime, ..] = &arguments[..] else { return None };
        let is_shepherd = name == NAME.as_bytes()
            && flag == LABEL_FLAG.as_bytes()
            && process.real_user() == Some(rustix::process::getuid().as_raw());
        let label = Self {
            tag: WorkerTag(String::from_utf8_lossy(tag).into()),
            id: ShepherdId::parse(str::from_utf8(id).ok()?)?,
            runtime: OsStr::from_bytes(runtime).into(),
        };
        is_shepherd.then_some(label)
    }
}

fn tag_of(process: &Process) -> Option<WorkerTag> {
    let own = Label::of(process).map(|label| label.tag);
    own.or_else(|| process.variable(variables::WORKER).map(WorkerTag))
}

/// Kills the jobs of this host's earlier state folders, and blocks until they are gone.
pub fn end_their_jobs(site: &SiteSettings) -> anyhow::Result<()> {
    let table = loop {
        match processes::all() {
            Ok(table) => break table,
            Err(_) => thread::sleep(SHORTAGE_RETRY),
        }
    };
    let mut replaced: BTreeSet<_> = table.iter().filter_map(tag_of).collect();
    replaced.retain(|tag| site.tag.is_replacing(tag));
    anyhow::ensure!(
        !replaced.iter().any(WorkerTag::is_running),
        "another worker is running under the name {} on this machine. Stop it, or give this one \
         another name with --name",
        site.host
    );
    if replaced.is_empty() {
        return Ok(());
    }
    tracing::warn!("ending the jobs that a worker with another state folder has left on this host");
    let mut shepherds: Vec<_> = table.iter().filter_map(Label::of).collect();
    shepherds.retain(|label| replaced.contains(&label.tag));
    let is_marked = |process: &Process| tag_of(process).is_some_and(|tag| replaced.contains(&tag));
    Search::new(&is_marked).kill_until(|| true);
    for Label { id, runtime, .. } in shepherds {
        sweep::remove_leftovers(&SiteSettings { runtime: runtime.clone(), ..site.clone() }, id);
        if runtime != site.runtime {
            runtime_folder::remove_runtime(&runtime);
        }
    }
    Ok(())
}
