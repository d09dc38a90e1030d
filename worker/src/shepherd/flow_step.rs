//! What a workflow's step adds to an attempt: the cache before it, and its outputs afterwards.
//!
//! The shepherd does this work itself, as the job's owner, since a program around each step would
//! double the step's cost.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::BString;
use xce_cache::{ContentHasher, OutputClaim, Store};
use xce_model::AttemptId;
use xce_model::job::{Ending, Files};
use xce_model::limits::FUNCTION_INPUT_BYTES;
use xce_model::text::printable;
use xce_model::units::Size;

use super::process::prepared_job::{PreparedJob, as_path};
use super::process::spawn::with_umask;
use super::process::streams::cannot_use;
use super::runner::Runner;

/// How often to ask for outputs that another run is making.
const CLAIM_RETRY: Duration = Duration::from_millis(50);

/// A workflow step that has to run. Unless the step is finished, dropping it removes what it has
/// made.
pub struct FlowStep<'a> {
    files: &'a Files,
    folder: &'a Path,
    umask: u32,
    store: Store,
    claim: OutputClaim<'a>,
    notices: PathBuf,
    is_unfinished: bool,
}

impl<'a> FlowStep<'a> {
    /// Claims the step's outputs, or returns `None` for a job that is no workflow step. The ending
    /// is [`Ending::Cached`] if the step need not run.
    pub fn begin(
        prepared: &'a PreparedJob,
        attempt: AttemptId,
        runner: &mut Runner,
    ) -> Result<Option<Self>, Ending> {
        let Some(files) = prepared.job_launch.spec.options.files() else { return Ok(None) };
        let (folder, root) = (as_path(prepared.cwd.to_bytes()), Path::new(&files.cache));
        let failed = |error: xce_cache::Error| Ending::LaunchFailed(error.0);
        // The working folder is checked first, or a host that does not share it would create it for
        // the outputs.
        folder
            .metadata()
            .map_err(|it| cannot_use("enter the folder", prepared.cwd.to_bytes(), &it))?;
        let store = if root.exists() { Store::open(root) } else { Store::create(root) };
        let store = store.map_err(failed)?;
        let notices = store.notices(attempt.job);
        if attempt.number == 1 {
            // Another cluster may have had a job with this id.
            let _ = std::fs::remove_file(&notices);
        }
        let claim = loop {
            match OutputClaim::take(&store, files, folder).map_err(failed)? {
                Some(claim) => break claim,
                None => runner.control.idle(Some(Instant::now() + CLAIM_RETRY)),
            }
            runner.await_runnable()?;
        };
        let umask = prepared.umask;
        let mut step = Self { files, folder, umask, store, claim, notices, is_unfinished: false };
        let is_cached = with_umask(umask, || {
            step.claim.reuse(&mut ContentHasher::new(&step.store, &mut || must_stop(runner)))
        });
        step.report_moves();
        runner.await_runnable()?;
        if is_cached.map_err(failed)? {
            step.drop_spent();
            return Err(Ending::Cached);
        }
        let cleared = with_umask(umask, || step.claim.clear(&step.store));
        step.report_moves();
        cleared.map_err(failed)?;
        step.is_unfinished = true;
        Ok(Some(step))
    }

    /// A function's input: the contents of the step's input files, one after another.
    pub fn bytes_in(&self) -> Result<BString, Ending> {
        let mut bytes = Vec::new();
        for input in self.files.inputs.iter().take(self.files.fed as usize) {
            let room = FUNCTION_INPUT_BYTES + 1 - bytes.len();
            let read = |file: File| file.take(room as u64).read_to_end(&mut bytes);
            let path = self.folder.join(input);
            let opened = match path.is_file() {
                true => File::open(path),
                false => Err(io::Error::other("it is not a plain file")),
            };
            opened.and_then(read).map_err(|error| cannot_use("read", input.as_bytes(), &error))?;
            if bytes.len() > FUNCTION_INPUT_BYTES {
                let most = Size(FUNCTION_INPUT_BYTES as u64);
                return Err(Ending::LaunchFailed(format!(
                    "a function takes at most {most} of input"
                )));
            }
        }
        Ok(bytes.into())
    }

    /// Verifies and caches the outputs after the job has succeeded. A function's `result` becomes
    /// the first output.
    pub fn finish(
        mut self,
        result: Option<&BString>,
        errors: BorrowedFd,
        runner: &mut Runner,
    ) -> Result<(), Ending> {
        if let Some((result, output)) = result.zip(self.files.outputs.first()) {
            let write = || std::fs::write(self.folder.join(&output.path), result);
            with_umask(self.umask, write).map_err(|error| {
                Ending::BadOutput(format!("cannot write {}: {error}", printable(&output.path)))
            })?;
        }
        self.claim.verify().map_err(|error| Ending::BadOutput(error.0))?;
        self.is_unfinished = false;
        match self.claim.commit(&mut ContentHasher::new(&self.store, &mut || must_stop(runner))) {
            Ok(()) => self.drop_spent(),
            Err(why) => {
                let _ = rustix::io::write(errors, format!("xce: not cached: {why}\n").as_bytes());
                self.leave_notice(&format!("not cached: {why}"));
            }
        }
        Ok(())
    }

    fn drop_spent(&self) {
        // A file that cannot be removed only takes up room.
        let vacated =
            self.files.spent.iter().map(|file| self.store.remove_output(self.folder, file));
        vacated.flatten().flatten().for_each(|notice| self.leave_notice(&notice));
    }

    fn report_moves(&mut self) {
        std::mem::take(&mut self.claim.notices).iter().for_each(|notice| self.leave_notice(notice));
    }

    /// Leaves a line for the client. A failure to do so is not worth failing the step for.
    fn leave_notice(&self, notice: &str) {
        let file = File::options().append(true).create(true).open(&self.notices);
        let _ = file.and_then(|mut file| writeln!(file, "{notice}"));
    }
}

/// What a step's container needs besides its folder: the declared inputs that lie elsewhere, and
/// the folders that such outputs go in.
pub fn paths_outside(files: &Files, folder: &Path) -> BTreeSet<PathBuf> {
    let inputs = files.inputs.iter().take(files.fed as usize).map(Path::new);
    let outputs = files.outputs.iter().filter_map(|output| match Path::new(&output.path) {
        path if output.is_folder => Some(path),
        path => path.parent(),
    });
    // A link in the folder is mounted with the folder, so only its target has to be added.
    let place = |path: &Path| match path.is_absolute() {
        true => Some(path.into()),
        false => folder.join(path).canonicalize().ok(),
    };
    inputs.chain(outputs).filter_map(place).filter(|path| !path.starts_with(folder)).collect()
}

impl Drop for FlowStep<'_> {
    fn drop(&mut self) {
        if self.is_unfinished {
            self.claim.discard();
        }
    }
}

fn must_stop(runner: &mut Runner) -> bool {
    runner.control.idle(Some(Instant::now()));
    runner.await_runnable().is_err()
}
