//! Where a step's input comes from, and where its output goes.
//!
//! A file for each task or node is written by the workers. Any other file is opened here in place of
//! this process's own stream, so that it has whole lines, with their labels.

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bstr::BString;
use xce_model::job::Sink;
use xce_model::job::paths::{OutputOwner, uses_any};
use xce_model::job::slurm::file_pattern;
use xce_protocol::message::TaskInput;
use xceclient::TaskSpec;

use super::RunningJob;
use crate::flags::Flags;

/// The patterns of the files that this process opens, for input, output and errors.
pub struct OwnFiles {
    patterns: [Option<BString>; 3],
    folder: PathBuf,
    empties: bool,
}

/// Sets the streams that the tasks open, and returns the others.
pub fn plan(spec: &mut TaskSpec, job: &RunningJob, flags: &Flags) -> Result<OwnFiles> {
    let named = |name| flags.bytes(name).filter(|it| !it.eq_ignore_ascii_case(b"all"));
    let translate = |pattern| file_pattern(pattern, job.id.index.is_some(), true);
    let is_for_some_tasks = |pattern: &[u8]| uses_any(pattern, b"tnh");
    let mut patterns = [None, None, None];
    spec.empties_outputs = !job.has_run_before
        && !flags.text("open-mode").is_some_and(|mode| mode.starts_with(['a', 'A']));
    spec.input = match (named("input"), flags.text("input").and_then(|rank| rank.parse().ok())) {
        (_, Some(rank)) => TaskInput::Rank(rank),
        (Some(name), _) if name.eq_ignore_ascii_case(b"none") => TaskInput::None,
        (pattern, _) => {
            patterns[0] = pattern.map(|it| translate(it));
            ensure!(
                !patterns[0].as_ref().is_some_and(|it| is_for_some_tasks(it)),
                "--input: a file for each task is not supported by XCE"
            );
            TaskInput::All
        }
    };
    let outputs =
        [named("output"), if flags.has("error") { named("error") } else { named("output") }];
    for (stream, name) in outputs.into_iter().enumerate() {
        let Some(name) = name else { continue };
        ensure!(
            !name.iter().all(u8::is_ascii_digit),
            "a rank in place of an output file is not supported by XCE"
        );
        match translate(name) {
            _ if name.eq_ignore_ascii_case(b"none") => spec.outputs[stream] = Some(Sink::Discard),
            pattern if is_for_some_tasks(&pattern) => {
                ensure!(
                    !flags.has("label"),
                    "--label is not supported by XCE with a file for each task or node"
                );
                spec.outputs[stream] = Some(Sink::File(pattern));
            }
            pattern => patterns[stream + 1] = Some(pattern),
        }
    }
    let folder = std::path::absolute(Path::new(".").join(OsStr::from_bytes(&spec.cwd)))?;
    Ok(OwnFiles { patterns, folder, empties: spec.empties_outputs })
}

impl OwnFiles {
    /// Opens the files once the step has its number, which their names may hold.
    pub fn open(&self, job: &RunningJob, step: u32) -> Result<()> {
        let owner = OutputOwner { step, ..OutputOwner::default() };
        for (stream, pattern) in self.patterns.iter().enumerate() {
            let Some(pattern) = pattern else { continue };
            let name = job.paths().task_file(self.folder.as_os_str().as_bytes(), pattern, owner);
            let path = Path::new(OsStr::from_bytes(&name));
            let redirect = || match stream {
                0 => anyhow::Ok(rustix::stdio::dup2_stdin(File::open(path)?)?),
                1 => Ok(rustix::stdio::dup2_stdout(self.create(path)?)?),
                _ => Ok(rustix::stdio::dup2_stderr(self.create(path)?)?),
            };
            redirect().with_context(|| format!("cannot open {}", path.display()))?;
        }
        Ok(())
    }

    fn create(&self, path: &Path) -> std::io::Result<File> {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let file = OpenOptions::new().create(true).append(true).open(path)?;
        // A name such as `/dev/stdout` leads to a file that others have written.
        let is_own = !xce_model::job::paths::names_a_descriptor(path.as_os_str().as_bytes());
        if self.empties && is_own && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        Ok(file)
    }
}
