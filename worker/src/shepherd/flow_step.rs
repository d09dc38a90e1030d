//! What a workflow's step adds to an attempt: the cache before it, and its outputs afterwards.
//!
//! The shepherd does this work itself, as the job's owner, since a program around each step would
//! double the step's cost.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::{BString, ByteSlice};
use xce_cache::{Commit, ContentHasher, LAG_LIMIT, OutputClaim, Store};
use xce_model::job::{Ending, Exit, Files, FlowId, variables};
use xce_model::limits::FUNCTION_INPUT_BYTES;
use xce_model::text::printable;
use xce_model::units::Size;
use xce_model::{AttemptId, JobId};

use super::error_log::append_to_file;
use super::process::prepared_job::{PreparedJob, as_path, value_in};
use super::process::spawn::with_umask;
use super::process::streams::cannot_use;
use super::runner::Runner;

/// How long to wait for outputs that another run holds, and how often to ask. After that the step
/// gives its resources back, and waits in the queue.
const CLAIM_WAIT: Duration = Duration::from_millis(250);
const CLAIM_RETRY: Duration = Duration::from_millis(25);
/// The most that is read of the line in which the step's shell reports a failed command.
const REPORT_BYTES: u64 = 1000;

/// A workflow step that has to run. Unless the step is committed, dropping it sets aside what it
/// has made.
pub struct FlowStep<'a> {
    prepared: &'a PreparedJob,
    files: &'a Files,
    folder: &'a Path,
    job: JobId,
    stage: FlowId,
    store: Store,
    claim: OutputClaim<'a>,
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
        let options = &prepared.job_launch.spec.options;
        let Some(files) = options.files() else { return Ok(None) };
        let (folder, root) = (as_path(prepared.cwd.to_bytes()), Path::new(&files.cache));
        let failed = |error: xce_cache::Error| Ending::LaunchFailed(error.0);
        // The working folder is checked first, or a host that does not share it would create it for
        // the outputs.
        folder
            .metadata()
            .map_err(|it| cannot_use("enter the folder", prepared.cwd.to_bytes(), &it))?;
        let store = if root.exists() { Store::open(root) } else { Store::create(root) };
        let store = store.map_err(failed)?;
        if attempt.number == 1 {
            // Another cluster may have had a job with this id.
            let _ = std::fs::remove_file(store.notices(attempt.job));
        }
        let patience = Instant::now() + CLAIM_WAIT;
        let claim = loop {
            match OutputClaim::take(&store, files, folder).map_err(failed)? {
                Ok(claim) => break claim,
                Err(why) if patience <= Instant::now() => {
                    return Err(Ending::Postponed(format!("was put back, as {why}")));
                }
                Err(_) => runner.control.idle(Some(Instant::now() + CLAIM_RETRY)),
            }
            runner.await_runnable()?;
        };
        let (job, stage) = (attempt.job, options.step().map(|it| it.flow).unwrap_or_default());
        let mut step =
            Self { prepared, files, folder, job, stage, store, claim, is_unfinished: false };
        let is_cached = step.with_hasher(runner, |claim, hasher| claim.reuse(hasher, stage));
        runner.await_runnable()?;
        if is_cached.map_err(failed)? {
            step.conclude(runner).map_err(failed)?;
            return Err(Ending::Cached);
        }
        step.with_hasher(runner, |claim, hasher| claim.clear(hasher)).map_err(failed)?;
        step.is_unfinished = true;
        Ok(Some(step))
    }

    /// Works on the outputs under the job's umask, and passes on the notices that this gives.
    fn with_hasher<T>(
        &mut self,
        runner: &mut Runner,
        work: impl FnOnce(&mut OutputClaim<'a>, &mut ContentHasher) -> T,
    ) -> T {
        let done = with_umask(self.prepared.umask, || {
            work(&mut self.claim, &mut ContentHasher::new(&self.store, &mut || must_stop(runner)))
        });
        self.report_moves();
        done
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

    /// Copies to `errors` the line in which the step's shell has reported a failed command, and
    /// returns the line. The shell reports even a failure that leaves its own exit code at 0, such
    /// as one in `<(...)`.
    pub fn failed_command(&self, own: &[CString], errors: BorrowedFd) -> Option<String> {
        let value = |name: &str| {
            value_in(
                self.prepared.common_variables().chain(own.iter().map(CString::as_c_str)),
                name,
            )
        };
        let path = [value(variables::TMPDIR)?, b"/.", value(variables::MARKER)?].concat();
        let (path, mut report) = (self.folder.join(as_path(&path)), Vec::new());
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path).ok()?;
        let _ = file.take(REPORT_BYTES).read_to_end(&mut report);
        let _ = std::fs::remove_file(path);
        // A command that met a broken pipe may only be the victim of a later one.
        let line = printable(report.lines().min_by_key(|line| line.contains_str("status 141:"))?);
        append_to_file(errors, &format!("xce: {line}\n"));
        Some(line)
    }

    /// Checks the outputs after the job has succeeded. A function's `result` becomes the first
    /// output.
    pub fn verify(&self, result: Option<&BString>) -> Result<(), Ending> {
        if let Some((result, output)) = result.zip(self.files.outputs.first()) {
            let write = || std::fs::write(self.folder.join(&output.path), result);
            with_umask(self.prepared.umask, write).map_err(|error| {
                Ending::BadOutput(format!("cannot write {}: {error}", printable(&output.path)))
            })?;
        }
        self.claim.verify().map_err(|error| Ending::BadOutput(error.0))
    }

    /// Caches the outputs, unless the step's post-exec command has failed.
    pub fn commit(
        mut self,
        post_exec: Option<Exit>,
        errors: BorrowedFd,
        runner: &mut Runner,
    ) -> Result<(), Ending> {
        let failed = |runner: &Runner, why: String| {
            runner.control.stop.map_or(Ending::BadOutput(why), Ending::Stopped)
        };
        if self.prepared.job_launch.spec.options.post_exec().is_some()
            && post_exec != Some(Exit::Code(0))
        {
            let how = post_exec.map_or("did not end".into(), |exit| exit.to_string());
            return Err(failed(runner, format!("its post-exec command {how}")));
        }
        let commit = self.with_hasher(runner, |claim, hasher| claim.commit(hasher));
        if let Commit::NotCached(why) = commit.map_err(|error| failed(runner, error.0))? {
            append_to_file(errors, &format!("xce: not cached: {why}\n"));
            self.leave_notice(&format!("not cached: {why}"));
        }
        self.is_unfinished = false;
        self.conclude(runner).map_err(|error| Ending::BadOutput(error.0))
    }

    /// Leaves the receipt of a step that has succeeded, and drops the files that it was the last to
    /// need.
    fn conclude(&mut self, runner: &mut Runner) -> xce_cache::Result<()> {
        self.claim.leave_receipt(&self.store, self.job)?;
        let (must_stop, deadline) = (&mut || must_stop(runner), Instant::now() + LAG_LIMIT);
        let readers = self.files.spent_by.iter().map(|step| step.job(self.stage));
        let receipts =
            readers.map(|job| self.store.await_receipt(&self.files.run, job, deadline, must_stop));
        // A file that is not dropped only takes up room.
        let Some(receipts) = receipts.collect::<Option<Vec<_>>>() else { return Ok(()) };
        for output in &self.files.spent {
            let path = self.folder.join(&output.path);
            let place = path.parent().and_then(|parent| parent.canonicalize().ok());
            let Some(place) = place.zip(path.file_name()).map(|(it, name)| it.join(name)) else {
                continue;
            };
            if !receipts.iter().any(|receipt| receipt.links_to(&place))
                && let Ok(Some(notice)) =
                    ContentHasher::new(&self.store, must_stop).drop_output(self.folder, output)
            {
                self.leave_notice(&notice);
            }
        }
        Ok(())
    }

    fn report_moves(&mut self) {
        for notice in std::mem::take(&mut self.claim.notices) {
            self.leave_notice(&notice);
        }
    }

    /// Leaves a line for the client. A failure to do so is not worth failing the step for.
    fn leave_notice(&self, notice: &str) {
        let file = File::options().append(true).create(true).open(self.store.notices(self.job));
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
            self.claim.discard(&self.store);
            self.report_moves();
            // Nothing waits for the receipt of a step that has failed.
            let _ = self.claim.leave_receipt(&self.store, self.job);
        }
    }
}

fn must_stop(runner: &mut Runner) -> bool {
    runner.control.idle(Some(Instant::now()));
    runner.await_runnable().is_err()
}
