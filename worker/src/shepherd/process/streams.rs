//! A job's standard streams, opened as its owner.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;
use xce_model::job::paths::{Destination, ElementPaths};
use xce_model::job::{Attach, Ending, Layout};
use xce_model::text::printable;

use super::appender::Appender;
use super::host_fault;
use super::prepared_job::as_path;
use super::pump::Pump;
use crate::channel::{Launch, is_first_start};
use crate::state_folder::StateFolder;

/// The job's ends of its streams. A missing one is `/dev/null`.
#[derive(Default)]
pub struct Streams {
    input: Option<OwnedFd>,
    outputs: [Option<OwnedFd>; 2],
    appenders: Vec<Appender>,
    shares_output: bool,
    pub has_terminal: bool,
    pub has_emptied_a_file: bool,
    /// The output files, if their growth counts as progress.
    pub watched: Vec<File>,
}

impl Streams {
    /// Opens the streams. An attached job also gets a pump, which holds the shepherd's ends.
    pub fn open(
        paths: ElementPaths,
        launch: &Launch,
        state: &StateFolder,
    ) -> Result<(Self, Option<Pump>), Ending> {
        let attempt = launch.attempt;
        let cannot_attach = |error| host_fault("cannot make a pipe or a terminal", &error);
        let attach = paths.spec.options.attach();
        let attached = attach.map(Pump::new).transpose().map_err(cannot_attach)?;
        let (mut pump, mut input) = attached.unzip();
        if let Some(path) = paths.stdin() {
            input = Some(
                open_input(as_path(&path))
                    .map_err(|error| cannot_use("read", &path, &error))?
                    .into(),
            );
        }
        let has_terminal = matches!(attach, Some(Attach::Pty(_)));
        // Each member of an elastic job has a file of its own, whichever attempt it belongs to.
        let is_first = is_first_start(attempt, &launch.assignment)
            || Layout::of(&paths.spec.options).is_ok_and(|it| it.is_some_and(Layout::is_elastic));
        let cwd = as_path(paths.spec.options.cwd().map_or(&b"/"[..], |cwd| cwd));
        let mut streams = Self { input, has_terminal, ..Self::default() };
        for (stream, destination) in paths.streams_of(launch.output_owner()).into_iter().enumerate()
        {
            streams.shares_output = destination == Destination::WithStdout;
            streams.outputs[stream] = match (destination, pump.as_mut().zip(streams.input.as_ref()))
            {
                (Destination::File { path, shared }, _) => {
                    let truncate = is_first && !shared;
                    streams.has_emptied_a_file |= truncate;
                    let file = open_output(as_path(&path), cwd, truncate);
                    if let (Ok(file), Some(_)) = (&file, paths.spec.options.stall_after()) {
                        streams.watched.extend(file.try_clone());
                    }
                    let opened = file.and_then(|file| match shared {
                        true => Appender::for_shared(file),
                        false => Ok((file.into(), None)),
                    });
                    let (end, appender) =
                        opened.map_err(|error| cannot_use("write", &path, &error))?;
                    streams.appenders.extend(appender);
                    Some(end)
                }
                (Destination::Client, Some((pump, input))) => {
                    let spool = state.spool(attempt, stream);
                    Some(pump.add_output(stream, spool, input).map_err(cannot_attach)?)
                }
                _ => None,
            };
        }
        Ok((streams, pump))
    }

    pub fn for_job<'a>(&'a self, null: &'a File) -> [BorrowedFd<'a>; 3] {
        let [input, output] =
            [&self.input, &self.outputs[0]].map(|it| it.as_ref().map(AsFd::as_fd));
        [input, output, self.errors()].map(|stream| stream.unwrap_or(null.as_fd()))
    }

    /// The job's error stream, unless that is discarded.
    pub fn errors(&self) -> Option<BorrowedFd<'_>> {
        self.outputs[usize::from(!self.shares_output)].as_ref().map(AsFd::as_fd)
    }

    /// A pre-exec or post-exec command writes where the job does, and takes none of its input.
    pub fn for_hook<'a>(&'a self, null: &'a File) -> [BorrowedFd<'a>; 3] {
        let [_, output, errors] = self.for_job(null);
        [null.as_fd(), output, errors]
    }
}

/// The ending for a job with a path that cannot be used.
pub fn cannot_use(verb: &str, path: &[u8], error: &io::Error) -> Ending {
    match crate::shortage::is_shortage(error) {
        true => Ending::NotStarted,
        false => Ending::LaunchFailed(format!("cannot {verb} {}: {error}", printable(path))),
    }
}

fn open_input(path: &Path) -> io::Result<File> {
    // Without `O_NONBLOCK`, a FIFO that nobody writes would hold the shepherd for ever.
    let file =
        OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file)
}

/// Opens an output file, and makes its folders if the working folder is there. That one may be
/// mistyped, or on a file system that is not mounted.
pub fn open_output(path: &Path, cwd: &Path, truncate: bool) -> io::Result<File> {
    // Without `O_NONBLOCK`, a FIFO that nobody reads would hold the shepherd for ever.
    let flags = libc::O_APPEND | libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(truncate).custom_flags(flags);
    let file = match (options.open(path), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            cwd.metadata()?;
            fs::create_dir_all(folder)?;
            options.open(path)?
        }
        (opened, _) => opened?,
    };
    rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rustix::fs::{CWD, Mode};

    use super::*;

    #[test]
    fn folders_are_made_and_only_a_first_attempt_truncates() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/dir/out");
        for (text, truncate) in [("old", false), ("a", true), ("b", false)] {
            open_output(&path, folder.path(), truncate)
                .unwrap()
                .write_all(text.as_bytes())
                .unwrap();
        }
        assert_eq!(fs::read(path).unwrap(), b"ab");
    }

    #[test]
    fn a_fifo_without_a_reader_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fifo");
        rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        assert_eq!(
            open_output(&path, folder.path(), true).unwrap_err().raw_os_error(),
            Some(libc::ENXIO)
        );
    }
}
