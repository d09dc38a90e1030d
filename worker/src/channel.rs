//! What the daemon and a shepherd say to each other, and the socket that carries it.
//!
//! A new daemon adopts the shepherds of an older release, so the enums only grow at the end, and a
//! message that cannot be read is skipped. An adopted shepherd is never given another attempt, so
//! [`Setup`] and [`Launch`] are free to change.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xce_model::job::paths::Writer;
use xce_model::job::{Outcome, Roster, Sink};
use xce_model::{AttemptId, Timestamp};
use xce_protocol::codec;
use xce_protocol::message::{Action, Answer, Assignment, InputData, JobLaunch, StepRequest};

use crate::account::Owner;
use crate::folder::StateFolder;
use crate::journal::Segment;

pub const VERSION: u16 = 1;

const READ_BYTES: usize = 16 * 1024;

/// Random. It names the shepherd's socket, and is part of the name of all else that it makes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShepherdId(pub u64);

impl ShepherdId {
    pub fn random() -> Self {
        // Short enough to leave a job room for socket paths in its TMPDIR.
        Self(xce_system::random_id() as u64 >> 16)
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self)
    }

    /// The value of `XCE_MARKER` in an attempt's processes.
    pub fn marker(self, attempt: AttemptId) -> String {
        format!("{self}.{attempt}")
    }
}

impl fmt::Display for ShepherdId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Comes first, once.
    Setup(Box<Setup>),
    /// For all launches until the next one.
    JobLaunch(Arc<JobLaunch>),
    Launch(Launch),
    /// These three are for the attempt that is running, and are ignored between attempts.
    Act(Action),
    Input {
        ticket: u64,
        data: InputData,
    },
    /// The client has read this much of a spool.
    Consumed {
        stream: usize,
        offset: u64,
    },
    KillGrace(Duration),
    /// The daemon has heard of a successor. What it sent before this was for the last attempt.
    Proceed,
    /// These three are for the attempt that is running, as in the orders of their names.
    Roster(Arc<Roster>),
    StepRequest {
        ticket: u64,
        set: u32,
        errand: StepRequest,
    },
    Sets {
        made: u32,
        live: Vec<u32>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub id: ShepherdId,
    pub owner: Owner,
    pub site: Site,
}

/// What all of a daemon's shepherds have in common.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Site {
    pub host: String,
    pub state: StateFolder,
    pub runtime: PathBuf,
    /// The delegated subtree, if jobs go into cgroups.
    pub cgroups: Option<PathBuf>,
    pub prolog: Option<String>,
    pub epilog: Option<String>,
    pub script_timeout: Duration,
    pub kill_grace: Duration,
    /// The worker has a lifetime, so it runs in an allocation that may be taken away.
    pub is_borrowed: bool,
    /// With the path of each.
    pub containers: Vec<(xce_model::job::Runtime, PathBuf)>,
}

impl Site {
    /// Whether the plan is for a function, with nothing to run or to pump around each call.
    pub fn runs_calls_alone(&self, plan: &JobLaunch) -> bool {
        let options = &plan.spec.options;
        let scripts = [&self.prolog, &self.epilog, &plan.queue_pre_exec, &plan.queue_post_exec];
        options.function().is_some()
            && scripts.iter().all(|script| script.is_none())
            && options.pre_exec().or(options.post_exec()).is_none()
            && options.attach().is_none()
    }

    /// Whether calls can follow each other with no shepherd's work between them.
    pub fn allows_followers(&self, plan: &JobLaunch) -> bool {
        let is_for_one = |sink: &Sink| matches!(sink, Sink::File(path) if path.contains_str("%a"));
        let options = &plan.spec.options;
        self.runs_calls_alone(plan)
            && !options.stdout().into_iter().chain(options.stderr()).any(is_for_one)
            && options.files().is_none()
            && options.checkpoint_signal().is_none()
            // A run's first moments are not watched.
            && options.time().is_none_or(|limit| limit > 10 * crate::function::RUN_TIME)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub attempt: AttemptId,
    pub grant: Assignment,
    pub at: Timestamp,
    pub segment: Segment,
    /// The CPUs that it may use, or none to leave them as they are.
    pub cpus: Vec<usize>,
    /// Another element is likely to follow at once, so what this one leaves untouched is kept.
    pub followed: bool,
    /// For a function, the elements to go on to. See [`xce_model::job::Calls`].
    pub followers: xce_model::IndexSet,
}

impl Launch {
    /// Otherwise it is a member that only holds its slots for tasks.
    pub fn runs_command(&self) -> bool {
        self.grant.membership.as_ref().is_none_or(|membership| membership.runs_command)
    }

    pub fn writer(&self) -> Writer {
        let membership = self.grant.membership.as_ref();
        membership.map_or_else(Writer::default, |it| Writer {
            rank: it.rank,
            generation: it.generation,
            set: 0,
        })
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// To a daemon that has just connected: all that the last one asked for is in the journal.
    Adopted {
        version: u16,
    },
    /// An outcome of `NotStarted` hands the attempt back for want of processes or descriptors,
    /// and the shepherd exits to free its own.
    Ended {
        attempt: AttemptId,
        outcome: Outcome,
        fault: Option<String>,
    },
    Suspended(bool),
    /// A spool has grown.
    Output,
    /// The job has taken the input with this ticket.
    Taken(u64),
    /// The call is taking its time, so none of its followers will run.
    Unfollowed,
    /// To the errand with this ticket.
    Answered(u64, Box<Answer>),
}

/// Messages, each after its length, over a socket that never blocks.
pub struct Channel<In, Out> {
    socket: UnixStream,
    incoming: Vec<u8>,
    outgoing: VecDeque<u8>,
    messages: PhantomData<fn(Out) -> In>,
}

impl<In: DeserializeOwned, Out: Serialize> Channel<In, Out> {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, incoming: Vec::new(), outgoing: VecDeque::new(), messages: PhantomData })
    }

    /// Whether the other end is the worker's own user.
    pub fn is_trusted(&self) -> bool {
        let peer = rustix::net::sockopt::socket_peercred(&self.socket);
        peer.is_ok_and(|peer| peer.uid == rustix::process::getuid())
    }

    pub fn queue(&mut self, message: &Out) {
        let body = codec::encode(message);
        self.outgoing.extend((body.len() as u32).to_le_bytes());
        self.outgoing.extend(&body);
    }

    /// Writes as much as the socket takes. If the peer is gone, reading will say so.
    pub fn flush(&mut self) {
        while !self.outgoing.is_empty() {
            match self.socket.write(self.outgoing.make_contiguous()) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => self.outgoing.clear(),
            }
        }
        self.outgoing.shrink_to(READ_BYTES);
    }

    pub fn has_backlog(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Reads what has arrived, and says whether the peer is still there. A short read is taken as
    /// the last, which saves a call but can miss the end of the stream, unless `to_the_end`.
    pub fn fill(&mut self, to_the_end: bool) -> bool {
        loop {
            self.incoming.reserve(READ_BYTES);
            let room = self.incoming.capacity() - self.incoming.len();
            match rustix::io::read(&self.socket, rustix::buffer::spare_capacity(&mut self.incoming))
            {
                Ok(0) => return false,
                Ok(read) if read < room && !to_the_end => return true,
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return errno == Errno::AGAIN,
            }
        }
    }

    /// The next message among those that were read.
    pub fn pop(&mut self) -> Option<In> {
        loop {
            let (length, rest) = self.incoming.split_first_chunk()?;
            let body = rest.get(..u32::from_le_bytes(*length) as usize)?;
            let (message, used) = (codec::decode(body), length.len() + body.len());
            self.incoming.drain(..used);
            self.incoming.shrink_to(2 * READ_BYTES);
            if let Ok(message) = message {
                return Some(message);
            }
        }
    }
}

impl<In, Out> AsFd for Channel<In, Out> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair<A: Serialize, B: DeserializeOwned>() -> (Channel<(), A>, Channel<B, ()>) {
        let (near, far) = UnixStream::pair().unwrap();
        (Channel::new(near).unwrap(), Channel::new(far).unwrap())
    }

    #[test]
    fn a_message_larger_than_the_socket_arrives_whole() {
        let (mut sender, mut receiver) = pair::<String, String>();
        let large = "x".repeat(3 << 20);
        sender.queue(&large);
        while sender.has_backlog() {
            assert_eq!(receiver.pop(), None);
            sender.flush();
            assert!(receiver.fill(false));
        }
        // A process that another test is starting may hold a copy of the descriptor.
        sender.socket.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(!receiver.fill(true));
        assert_eq!(receiver.pop(), Some(large));
    }

    #[test]
    fn a_message_of_a_later_release_is_skipped() {
        let (mut sender, mut receiver) = pair::<(u8, u8), Notice>();
        sender.queue(&(200, 0));
        sender.queue(&(0, 1));
        sender.flush();
        receiver.fill(false);
        assert_eq!(receiver.pop(), Some(Notice::Adopted { version: 1 }));
    }
}
