//! A real terminal, with the test as the person at it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use super::{Cluster, until_some};

pub struct Terminal {
    master: File,
    slave: File,
    unread: String,
}

impl Terminal {
    pub fn open() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        Self { master: master.into(), slave: slave.into(), unread: String::new() }
    }

    /// Starts a program in the terminal's foreground.
    pub fn start(&self, cluster: &Cluster, words: &[&str]) -> Child {
        let (mut command, stream) = (cluster.command("setsid"), || self.slave.try_clone().unwrap());
        command
            .arg("--ctty")
            .args(words)
            .stdin(stream())
            .stdout(stream())
            .stderr(stream())
            .spawn()
            .unwrap()
    }

    pub fn modes(&self) -> LocalModes {
        termios::tcgetattr(&self.slave).unwrap().local_modes
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&self.master, size).unwrap();
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Checks that the shell at this terminal, whose prompt is `ready> `, gets the window's new size
    /// and Ctrl-C, and then has it exit with 5.
    pub fn resize_interrupt_and_exit(&mut self) {
        self.resize(40, 120);
        self.press("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.02; done; echo $((6 * 7))\r");
        self.expect("42\r\n");
        // Ctrl-C ends the shell's foreground command, and not the shell.
        self.press("sh -c 'echo $((7 * 8)); exec sleep 1000'\r");
        self.expect("56\r\n");
        self.press("\x03");
        self.expect("ready> ");
        self.press("exit 5\r");
    }

    /// Reads on to the end of `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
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
