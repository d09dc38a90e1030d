//! `run --pty`, from a real terminal.

use std::fs::File;
use std::io::{Read, Write};

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::harness::{Cluster, until, until_some};

/// The side of a terminal that a person has.
struct Terminal {
    master: File,
    unread: String,
}

impl Terminal {
    /// Also returns the side for programs.
    fn open() -> (Self, File) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        (Self { master: master.into(), unread: String::new() }, slave.into())
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&self.master, size).unwrap();
    }

    fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads on to the end of `text`.
    #[track_caller]
    fn expect(&mut self, text: &str) {
        let start = until_some(&format!("the terminal shows {text:?}"), || {
            let mut bytes = Vec::new();
            let _ = self.master.read_to_end(&mut bytes);
            print!("{}", bytes.escape_ascii());
            self.unread += &String::from_utf8_lossy(&bytes);
            self.unread.find(text)
        });
        self.unread.drain(..start + text.len());
    }
}

#[test]
fn a_shell_gets_keys_job_control_and_the_windows_size() {
    let cluster = Cluster::with_cpus(1, "");
    let (mut terminal, slave) = Terminal::open();
    terminal.resize(31, 97);
    let modes = || termios::tcgetattr(&slave).unwrap().local_modes;
    let (before, stream) = (modes(), || slave.try_clone().unwrap());
    let mut command = cluster.command("setsid");
    command.args(["--ctty", "xcectl", "run", "--pty", "--env", "PS1=ready> ", "--", "sh"]);
    let mut run = command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();

    terminal.expect("ready> ");
    until("keys are passed on as they are", || modes() != before);
    terminal.press("test -t 0 -a -t 1 -a -t 2 && stty size < /dev/tty\r");
    terminal.expect("31 97\r\n");
    terminal.resize(40, 120);
    terminal.press("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.02; done; echo $((6 * 7))\r");
    terminal.expect("42\r\n");

    // Ctrl-C ends the shell's foreground command, and not the job.
    terminal.press("sh -c 'echo $((7 * 8)); exec sleep 1000'\r");
    terminal.expect("56\r\n");
    terminal.press("\x03");
    terminal.expect("ready> ");
    terminal.press("exit 5\r");
    assert_eq!(until_some("run exits", || run.try_wait().unwrap()).code(), Some(5));
    assert_eq!(modes(), before);
}
