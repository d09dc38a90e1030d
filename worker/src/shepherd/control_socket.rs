//! A shepherd's connection to whichever daemon is alive, and the one place where the shepherd
//! waits.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Instant;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::process::pump::Pump;
use crate::channel::{self, Channel, Command, Notice, ToShepherd};

pub struct ControlSocket {
    link: Option<Channel<ToShepherd, Notice>>,
    listener: UnixListener,
    /// Reports CHLD and TERM.
    signals: SignalFd,
    messages: VecDeque<ToShepherd>,
    was_adopted: bool,
    has_child_event: bool,
    has_had_term: bool,
}

impl ControlSocket {
    pub fn new(link: UnixStream, listener: UnixListener) -> io::Result<Self> {
        // With every signal blocked and none ignored or caught, only KILL ends a busy shepherd,
        // and a child has nothing to reset but its mask.
        SigSet::all().thread_block()?;
        (1..=libc::SIGRTMAX()).for_each(reset_disposition);
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        listener.set_nonblocking(true)?;
        Ok(Self {
            link: Some(Channel::new(link)?),
            listener,
            signals: SignalFd::with_flags(&(Signal::SIGCHLD | Signal::SIGTERM), flags)?,
            messages: VecDeque::new(),
            was_adopted: false,
            has_child_event: false,
            has_had_term: false,
        })
    }

    pub fn is_disconnected(&self) -> bool {
        self.link.is_none()
    }

    pub fn was_adopted(&self) -> bool {
        self.was_adopted
    }

    pub fn next_message(&mut self) -> Option<ToShepherd> {
        self.messages.pop_front()
    }

    /// The next message during an attempt, when the daemon sends nothing but commands.
    pub fn next_command(&mut self) -> Option<Command> {
        loop {
            if let ToShepherd::Command(command) = self.next_message()? {
                return Some(command);
            }
        }
    }

    /// Whether a child may have ended since the last call.
    pub fn take_child_event(&mut self) -> bool {
        std::mem::take(&mut self.has_child_event)
    }

    /// Whether the shepherd itself has been sent TERM since the last call.
    pub fn take_term(&mut self) -> bool {
        std::mem::take(&mut self.has_had_term)
    }

    pub fn send(&mut self, notice: &Notice) {
        if let Some(link) = &mut self.link {
            link.queue(notice);
            link.flush();
        }
    }

    /// Sleeps until something happens, and meanwhile moves the job's input and output.
    pub fn wait(&mut self, until: Option<Instant>, pump: Option<&mut Pump>) {
        self.wait_also_for([], until, pump);
    }

    pub fn wait_also_for<'a>(
        &mut self,
        others: impl IntoIterator<Item = (BorrowedFd<'a>, PollFlags)>,
        until: Option<Instant>,
        pump: Option<&mut Pump>,
    ) {
        if !self.messages.is_empty() {
            return;
        }
        let until = until.into_iter().chain(pump.as_deref().and_then(Pump::retry_at)).min();
        let [has_child_event, has_daemon_event] = self.poll(others, until, pump.as_deref());
        if has_child_event {
            let signal = self.signals.read_signal().ok().flatten();
            self.has_had_term |= signal.is_some_and(|info| info.ssi_signo == libc::SIGTERM as u32);
            self.has_child_event = true;
        }
        if has_daemon_event {
            self.serve_daemon();
        }
        for notice in pump.map(Pump::advance).unwrap_or_default() {
            // A daemon that is behind will look at the spool anyway, and gets another offer later.
            let can_wait = matches!(notice, Notice::Output | Notice::Unspooled { .. });
            if !can_wait || !self.link.as_ref().is_some_and(Channel::has_backlog) {
                self.send(&notice);
            }
        }
    }

    fn poll<'a>(
        &self,
        others: impl IntoIterator<Item = (BorrowedFd<'a>, PollFlags)>,
        until: Option<Instant>,
        pump: Option<&Pump>,
    ) -> [bool; 2] {
        // A new daemon is accepted only after all of the last one's messages are read, so that a
        // launch that was on its way is in the journal by the time the new daemon reads the
        // journal.
        let daemon = match &self.link {
            Some(link) if link.has_backlog() => (link.as_fd(), PollFlags::IN | PollFlags::OUT),
            Some(link) => (link.as_fd(), PollFlags::IN),
            None => (self.listener.as_fd(), PollFlags::IN),
        };
        let wanted = [(self.signals.as_fd(), PollFlags::IN), daemon].into_iter();
        let wanted = wanted.chain(pump.into_iter().flat_map(Pump::interests));
        let mut polled: Vec<_> =
            wanted.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        polled.extend(others.into_iter().map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)));
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // After a failed poll nothing is ready, and the caller polls again.
        let _ = rustix::event::poll(&mut polled, timeout.as_ref());
        [0, 1].map(|position| !polled[position].revents().is_empty())
    }

    fn serve_daemon(&mut self) {
        let Some(link) = &mut self.link else {
            let accepted = self.listener.accept().ok().map(|(socket, _)| socket);
            self.link = accepted.filter(channel::is_trusted).and_then(|it| Channel::new(it).ok());
            self.was_adopted |= self.link.is_some();
            return self.send(&Notice::Adopted);
        };
        link.flush();
        let is_open = link.fill(false);
        self.messages.extend(std::iter::from_fn(|| link.pop()));
        if !is_open {
            self.link = None;
        }
    }
}

/// Restores a signal's default action with a raw system call. The C library refuses to do so for
/// its own two signals, which `posix_spawn` leaves ignored.
fn reset_disposition(signal: libc::c_int) {
    let (default, old) = ([0_u64; 8], std::ptr::null_mut::<libc::c_void>());
    let set_bytes = libc::SIGRTMAX() as usize / 8;
    // SAFETY: on every processor, zeros are the kernel's default action, and these are enough.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default, old, set_bytes) };
}
