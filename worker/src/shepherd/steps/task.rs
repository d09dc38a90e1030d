//! One running task, and the shepherd's ends of its streams.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use bstr::ByteSlice;
use rustix::event::PollFlags;
use rustix::io::Errno;
use xce_model::job::{Exit, ProcessUse, Runtime};
use xce_protocol::message::{Stream, TaskReport};

use super::pmi::{LINE_BYTES, Pmi, Response};
use super::reports::ReportLog;
use crate::container::helpers;
use crate::processes::{self, Pid, Process};
use crate::shepherd::process::appender::Appender;

/// The size of a pipe.
const READ_BYTES: usize = 64 * 1024;

/// A running task. Each descriptor is `None` once it is closed, or if the task never had it.
pub struct Task {
    pub rank: u32,
    /// The task's process, which leads a session and a process group.
    pub pid: Pid,
    pub outputs: [Option<OwnedFd>; 2],
    pub input: Option<OwnedFd>,
    pub unwritten: VecDeque<u8>,
    /// The master side of the task's terminal.
    pub terminal: Option<OwnedFd>,
    pub reports_end_of_output: bool,
    pub pmi: Option<OwnedFd>,
    /// The start of a PMI request whose line is not yet complete.
    pub request: Vec<u8>,
    pub is_in_barrier: bool,
    /// How and when the task's process exited, while others of its group have yet to.
    pub exited: Option<(Exit, Instant)>,
    /// The runtime and the name of the task's container. The task's process is then the runtime's.
    pub container: Option<(Runtime, String)>,
    pub used: ProcessUse,
    /// The CPUs that the task is bound to, if it is.
    pub cpus: Vec<usize>,
    pub files: OutputFiles,
}

/// What the shepherd keeps of the files that a task writes its output to.
#[derive(Default)]
pub struct OutputFiles {
    pub appenders: Vec<Appender>,
    /// The files, if their growth counts as progress.
    pub watched: Vec<File>,
}

#[derive(Clone, Copy)]
pub enum TaskFd {
    Output(Stream),
    Input,
    Pmi,
}

/// Reads once, and says whether anything came. At the end of the stream, the descriptor is closed.
fn read_more(source: &mut Option<OwnedFd>, bytes: &mut Vec<u8>) -> bool {
    let read = source
        .as_ref()
        .map(|source| rustix::io::read(source, rustix::buffer::spare_capacity(bytes)));
    if !matches!(read, Some(Ok(1..) | Err(Errno::AGAIN | Errno::INTR))) {
        *source = None;
    }
    matches!(read, Some(Ok(1..)))
}

impl Task {
    /// The processes of the task's session or of its container, and all that descend from those.
    pub fn processes_in(&self, table: &[Process]) -> Vec<Process> {
        let monitors = |process: &Process| {
            self.container.as_ref().is_some_and(|(_, name)| helpers::monitors(process, name))
        };
        processes::trees(table, |process| process.session == self.pid || monitors(process))
    }

    /// Signals each of the task's processes. Its container's helpers get only KILL.
    pub fn signal_tree(&self, table: &[Process], signal: libc::c_int) {
        let runtime = self.container.as_ref().map(|(runtime, _)| *runtime);
        let runtime = runtime.filter(|_| signal != libc::SIGKILL);
        for process in helpers::without_helpers(runtime, &self.processes_in(table)) {
            processes::signal(process.pid, signal);
        }
    }

    pub fn interests(
        &self,
        may_read: bool,
    ) -> impl Iterator<Item = (TaskFd, BorrowedFd<'_>, PollFlags)> {
        let [stdout, stderr] = &self.outputs;
        let ends = [
            (TaskFd::Output(Stream::Stdout), stdout, may_read, PollFlags::IN),
            (TaskFd::Output(Stream::Stderr), stderr, may_read, PollFlags::IN),
            (TaskFd::Input, &self.input, !self.unwritten.is_empty(), PollFlags::OUT),
            (TaskFd::Pmi, &self.pmi, true, PollFlags::IN),
        ];
        let wanted = ends.into_iter().filter(|(_, _, is_wanted, _)| *is_wanted);
        wanted.filter_map(|(end, fd, _, flags)| Some((end, fd.as_ref()?.as_fd(), flags)))
    }

    /// Moves one read of output to the log, and says whether there was any.
    pub fn read_output(&mut self, stream: Stream, log: &mut ReportLog) -> bool {
        let (source, mut bytes) =
            (&mut self.outputs[stream as usize], Vec::with_capacity(READ_BYTES));
        let was_open = source.is_some();
        let has_more = read_more(source, &mut bytes);
        if has_more || (self.reports_end_of_output && was_open && source.is_none()) {
            bytes.shrink_to_fit();
            log.push(TaskReport::Output { rank: self.rank, stream, bytes: bytes.into() });
        }
        has_more
    }

    pub fn write_input(&mut self) {
        match self
            .input
            .as_ref()
            .map(|input| rustix::io::write(input, self.unwritten.as_slices().0))
        {
            Some(Ok(written)) => {
                self.unwritten.drain(..written);
            }
            Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            _ => (self.input, self.unwritten) = (None, VecDeque::new()),
        }
    }

    pub fn serve_pmi(&mut self, pmi: &mut Pmi, log: &mut ReportLog) {
        self.request.reserve(LINE_BYTES);
        read_more(&mut self.pmi, &mut self.request);
        while let Some(end) = self.request.find_byte(b'\n') {
            match pmi.respond(&self.request[..end]) {
                Response::Line(line) => self.reply(&line),
                Response::EnterBarrier => self.is_in_barrier = true,
                Response::Abort(code) => log.push(TaskReport::Aborted { rank: self.rank, code }),
                Response::Nothing => {}
            }
            self.request.drain(..=end);
        }
        if self.request.len() > LINE_BYTES {
            self.pmi = None;
        }
    }

    /// Sends a PMI reply. A rank waits for each reply, so the socket has room unless the rank has
    /// broken the protocol.
    pub fn reply(&mut self, line: &[u8]) {
        if let Some(socket) = &self.pmi
            && rustix::io::write(socket, line) != Ok(line.len())
        {
            self.pmi = None;
        }
    }
}
