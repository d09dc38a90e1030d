//! `run --pty`, from a real terminal.

use crate::harness::{Cluster, Terminal, until, until_some};

#[test]
fn a_shell_gets_keys_job_control_and_the_windows_size() {
    let cluster = Cluster::with_cpus(1, "");
    let mut terminal = Terminal::open();
    terminal.resize(31, 97);
    let before = terminal.modes();
    let mut run =
        terminal.start(&cluster, &["xcectl", "run", "--pty", "--env", "PS1=ready> ", "--", "sh"]);

    terminal.expect("ready> ");
    until("keys are passed on as they are", || terminal.modes() != before);
    terminal.press("test -t 0 -a -t 1 -a -t 2 && stty size < /dev/tty\r");
    terminal.expect("31 97\r\n");
    terminal.resize_interrupt_and_exit();
    assert_eq!(until_some("run exits", || run.try_wait().unwrap()).code(), Some(5));
    assert_eq!(terminal.modes(), before);
}
