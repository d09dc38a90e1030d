//! A step's PMIx port, and the shepherd's link to the [server](crate::pmix) behind it.

use std::collections::VecDeque;
use std::ffi::CString;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use bstr::BString;
use rustix::event::{PollFd, PollFlags, Timespec};
use xce_model::limits::PMI_BYTES;
use xce_protocol::message::{Puts, Stream, TaskReport};

use super::reports::ReportLog;
use super::start::LaunchContext;
use crate::channel::Channel;
use crate::pmix::{self, FromServer, LocalRanks, ToServer};
use crate::shepherd::process::oom_score::OomScore;
use crate::shepherd::process::prepared_job::{c_string, variable};
use crate::shepherd::process::spawn::{ProcessImage, Spawner};

/// Each release of PMIx looks for the server's address under its own suffix.
const ADDRESS_SUFFIXES: [&str; 5] = ["2", "21", "3", "4", "41"];
/// The ranks get their data over the socket, since shared files would not reach into a container.
const DATA_STORE: &str = "hash";

pub struct Pmix {
    ranks: LocalRanks,
    port: u16,
    stage: Stage,
    /// What the server has brought to each barrier that is not over, with the oldest first.
    barriers: VecDeque<BString>,
}

enum Stage {
    Listening(TcpListener),
    /// A task has connected, and the server starts once the attempt may start processes.
    Wanted(TcpListener),
    Serving(Channel<FromServer, ToServer>),
    /// The port stays open, so that the tasks wait there until they are stopped.
    Failed {
        _port: Option<TcpListener>,
    },
}

impl Pmix {
    pub fn listen(ranks: LocalRanks) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        // All of the tasks connect at once.
        rustix::net::listen(&listener, i32::MAX)?;
        let port = listener.local_addr()?.port();
        Ok(Self { ranks, port, stage: Stage::Listening(listener), barriers: VecDeque::new() })
    }

    /// The variables that lead a rank to the server.
    pub fn variables(&self, rank: u32) -> impl Iterator<Item = CString> {
        let address = format!("{}.0;tcp4://{}:{}", pmix::NAME, Ipv4Addr::LOCALHOST, self.port);
        let addresses =
            ADDRESS_SUFFIXES.map(|suffix| variable(&format!("PMIX_SERVER_URI{suffix}"), &address));
        addresses.into_iter().chain([
            variable("PMIX_NAMESPACE", &self.ranks.namespace),
            variable("PMIX_RANK", rank.to_string()),
            variable("PMIX_HOSTNAME", &self.ranks.host),
            variable("PMIX_SECURITY_MODE", "native"),
            variable("PMIX_GDS_MODULE", DATA_STORE),
            variable("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC"),
            // This component of Open MPI 4 makes a rank run alone under a launcher that it does not know.
            variable("OMPI_MCA_schizo", "^orte"),
        ])
    }

    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        match &self.stage {
            Stage::Listening(listener) => Some((listener.as_fd(), PollFlags::IN)),
            Stage::Serving(link) if link.has_backlog() => {
                Some((link.as_fd(), PollFlags::IN | PollFlags::OUT))
            }
            Stage::Serving(link) => Some((link.as_fd(), PollFlags::IN)),
            Stage::Wanted(_) | Stage::Failed { .. } => None,
        }
    }

    /// Notices a task's first connection, and takes the server's messages.
    pub fn advance(&mut self, log: &mut ReportLog) {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Failed { _port: None }) {
            Stage::Listening(listener) if is_readable(&listener) => Stage::Wanted(listener),
            Stage::Serving(mut link) => {
                link.flush();
                let is_open = link.fill(true);
                while let Some(message) = link.pop() {
                    self.handle(message, log);
                }
                if !is_open {
                    return self.report_failure("its server has died", log);
                }
                Stage::Serving(link)
            }
            unchanged => unchanged,
        };
    }

    fn handle(&mut self, message: FromServer, log: &mut ReportLog) {
        match message {
            FromServer::Gather(bytes) if bytes.len() > PMI_BYTES => {
                self.report_failure(&format!("the tasks have put over {PMI_BYTES} bytes"), log);
            }
            FromServer::Gather(bytes) => self.barriers.push_back(bytes),
            FromServer::Aborted { rank, code } => log.push(TaskReport::Aborted { rank, code }),
            FromServer::Failed(cause) => self.report_failure(&cause, log),
        }
    }

    fn report_failure(&self, cause: &str, log: &mut ReportLog) {
        let LocalRanks { host, first: rank, .. } = &self.ranks;
        let line = format!("xce: the tasks on {host} need PMIx, which has failed: {cause}\n");
        log.push(TaskReport::Output { rank: *rank, stream: Stream::Stderr, bytes: line.into() });
        log.push(TaskReport::Aborted { rank: *rank, code: 1 });
    }

    /// Starts the server, as one of the job's processes, if a task has connected.
    pub fn start_if_wanted(
        &mut self,
        context: &LaunchContext,
        cgroup: Option<BorrowedFd>,
        log: &mut ReportLog,
    ) {
        let Stage::Wanted(listener) = &self.stage else { return };
        self.stage = match start_server(context, cgroup, listener) {
            Ok(mut link) => {
                link.queue(&ToServer::Serve(self.ranks.clone()));
                Stage::Serving(link)
            }
            Err(error) => {
                self.report_failure(&format!("its server cannot start: {error}"), log);
                Stage::Failed { _port: listener.try_clone().ok() }
            }
        };
    }

    /// What the server brings to the next barrier, if it has entered one.
    pub fn puts(&self) -> Option<Puts> {
        Some(vec![(self.ranks.first.to_string(), self.barriers.front()?.clone())])
    }

    /// Ends the barrier, and says whether the server was in it.
    pub fn release(&mut self, puts: &Puts) -> bool {
        let was_in_barrier = self.barriers.pop_front().is_some();
        if was_in_barrier && let Stage::Serving(link) = &mut self.stage {
            link.queue(&ToServer::Gathered(puts.clone()));
        }
        was_in_barrier
    }
}

fn is_readable(listener: &TcpListener) -> bool {
    let mut polled = [PollFd::new(listener, PollFlags::IN)];
    rustix::event::poll(&mut polled, Some(&Timespec::default())) == Ok(1)
}

fn start_server(
    context: &LaunchContext,
    cgroup: Option<BorrowedFd>,
    listener: &TcpListener,
) -> io::Result<Channel<FromServer, ToServer>> {
    let LaunchContext { setup, prepared, null, variables, .. } = context;
    let (ours, theirs) = UnixStream::pair()?;
    let (name, data_store) = (c_string(pmix::NAME), variable("PMIX_MCA_gds", DATA_STORE));
    let own = [&data_store].into_iter().chain(variables).map(CString::as_c_str);
    let image = ProcessImage {
        program: c"/proc/self/exe",
        arguments: vec![&name],
        variables: own.chain(prepared.common_variables()).collect(),
        cwd: c"/",
        stdio: [theirs.as_fd(), listener.as_fd(), null.as_fd()],
        has_terminal: false,
        umask: prepared.umask,
        limits: &[],
        account: setup.owner.as_ref(),
        cgroup,
        extra_descriptor: None,
        oom_score: OomScore::of_job(context.launch.assignment.mem),
    };
    Spawner::new().spawn(&image).map_err(|failure| failure.errno)?;
    Channel::new(ours)
}
