//! The ways into a running job: `shell`, `alloc`, `forward`, and real OpenSSH.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;

use crate::containers::{mock_podman, worker};
use crate::harness::{
    Cluster, Ran, Terminal, assert_has, gate, is_alive, needs_root, signal, until, until_some,
};

/// A cluster whose first job runs on the hosts `a` and `b` until the test touches `over`.
fn with_a_job(options: &str) -> (Cluster, [crate::harness::Daemon; 2]) {
    let cluster = Cluster::without_workers("kill_grace = '10m'");
    let workers = ["a", "b"].map(|name| cluster.worker(name, "--cpus 2 --gpus 0,1"));
    cluster.submit(
        &format!("--nodes 2 {options}"),
        &format!("trap 'echo got' USR1; echo up; {}", gate("over")),
    );
    cluster.wait_for_lines("xce-1.out", 1);
    (cluster, workers)
}

#[track_caller]
fn exit_code(child: &mut Child) -> Option<i32> {
    until_some("the command exits", || child.try_wait().unwrap()).code()
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
}

#[test]
fn a_shell_is_a_terminal_with_the_jobs_variables_folder_and_gpus() {
    let (cluster, _workers) =
        with_a_job("--gpus 1 --env 'PS1=ready> ' --env SHELL=/bin/sh --env COLOUR=red");
    let mut terminal = Terminal::open();
    terminal.resize(31, 97);
    let before = terminal.modes();
    let mut shell = terminal
        .start(&cluster, &["env", "-C", "/", "COLOUR=blue", "xcectl", "shell", "1", "--host", "b"]);
    terminal.expect("ready> ");
    terminal.press("echo $XCE_JOB_ID $XCE_HOST $COLOUR $CUDA_VISIBLE_DEVICES $PWD $(stty size)\r");
    terminal.expect(&format!(
        "1 b red 0 {} 31 97\r\n",
        cluster.path("").canonicalize().unwrap().display()
    ));
    terminal.resize_interrupt_and_exit();
    assert_eq!((exit_code(&mut shell), terminal.modes()), (Some(5), before));
    assert_eq!(cluster.job(1)["state"], "running");
}

#[test]
fn a_session_neither_gets_the_jobs_signals_nor_outlasts_it() {
    let (cluster, _workers) = with_a_job("--env 'PS1=ready> ' --env SHELL=/bin/sh");
    let mut terminal = Terminal::open();
    let mut shell = terminal.start(&cluster, &["xcectl", "shell", "1"]);
    terminal.expect("ready> ");
    terminal.press("setsid sh -c 'trap \"\" HUP TERM; echo $$ > daemon; exec sleep 1000' &\r");
    let daemon = cluster.wait_for_lines("daemon", 1)[0].parse().unwrap();
    cluster.ok("signal USR1 1");
    until("the job has the signal", || cluster.read("xce-1.out").contains("got"));
    terminal.press("echo $((6 * 7))\r");
    terminal.expect("42\r\n");
    assert!(is_alive(daemon));

    // The grace period is far longer than the test's patience.
    cluster.touch("over");
    cluster.done(1);
    assert_ne!(exit_code(&mut shell), Some(0));
    assert!(!is_alive(daemon));
    assert!(!cluster.read("xce-1.out").contains("xce:"), "{}", cluster.read("xce-1.out"));
}

#[test]
fn only_the_owner_gets_into_a_job_and_only_while_it_runs() {
    let (cluster, _workers) = with_a_job("");
    let stranger = cluster.as_user("stranger");
    for command in ["shell 1 -- true", "forward 1 8888"] {
        assert_has(&cluster.fails(&format!("{stranger} {command}")), "who alone may");
    }
    assert_has(&cluster.fails("shell 1 --host c -- true"), "has no host \"c\"");
    assert_has(&cluster.fails("forward 1 8888 --host c"), "has no host \"c\"");
    let held = cluster.submit("--hold", "true");
    assert_has(&cluster.fails(&format!("shell {held}")), "is not running but held");
    let piped =
        Ran::of(cluster.command("sh").args(["-c", "echo hello | xcectl shell 1 -- tr a-z A-Z"]));
    assert_eq!(piped.ok(), "HELLO\n");
    assert_eq!(cluster.run("shell 1 -- sh -c 'exit 7'").code, Some(7));
    cluster.ok("suspend 1");
    cluster.wait_for_state(1, "suspended");
    assert_has(&cluster.fails("shell 1"), "is suspended");
}

#[test]
fn a_session_counts_against_the_jobs_memory() {
    let (cluster, _workers) = with_a_job("--mem 64M");
    cluster.run("shell 1 -- perl -e '$x = 1 x 200e6; sleep 1000'");
    assert_eq!(cluster.ended(1)["reason"]["code"], "out_of_memory");
}

#[test]
fn an_allocation_lasts_as_long_as_its_local_command() {
    let cluster = Cluster::without_workers("");
    let _workers = ["a", "b"].map(|name| cluster.worker(name, "--cpus 1"));
    let script = "echo $XCE_JOB_ID $XCE_HOSTS ${XCE_HOST:-here}; \
        xcectl tasks -- printenv XCE_HOST | sort; xcectl shell --host b -- printenv XCE_HOST; exit 3";
    let ran = Ran::of(cluster.xcectl("alloc --nodes 2 -- sh -c").arg(script));
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(3), "1 a,b here\na\nb\nb\n"), "{ran:?}");
    assert_eq!(cluster.job(1)["exit_code"], 3);

    let over = cluster.run("alloc --time 1s -- sleep 1000");
    assert_eq!(over.code, Some(129));
    assert_has(&over.stderr, "reached its time limit");
    assert_eq!(cluster.run("alloc -- no-such-program").code, Some(127));

    let mut waiting =
        cluster.xcectl("alloc --nodes 3 -- touch ran").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(waiting.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("job 4 is waiting")));
    signal(waiting.id(), Signal::INT);
    assert_eq!(exit_code(&mut waiting), Some(130));
    assert_eq!(cluster.job(4)["state"], "cancelled");
    assert!(!cluster.path("ran").exists());
}

/// Starts `xcectl forward`, and returns it with its address. Its messages go to `forward.err`.
fn forward(cluster: &Cluster, mut command: Command) -> (Child, String) {
    let errors = std::fs::File::create(cluster.path("forward.err")).unwrap();
    let mut child = command.stdout(Stdio::piped()).stderr(errors).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let answer: serde_json::Value = serde_json::from_str(&line).unwrap();
    (child, answer["address"].as_str().unwrap().into())
}

fn read_all(mut connection: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = connection.read_to_end(&mut bytes);
    bytes
}

#[test]
fn a_forwarded_connection_carries_every_byte_both_ways_through_a_crash() {
    let (mut cluster, _workers) = with_a_job("");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let (mut forwarding, address) =
        forward(&cluster, cluster.xcectl(&format!("forward 1 {port} --json")));
    let data = noise(6 << 20);

    // Each side sends all that it has before it reads anything, and the server closes its half first.
    let mut near = TcpStream::connect(&address).unwrap();
    let (far, _) = server.accept().unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            (&far).write_all(&data).unwrap();
            far.shutdown(Shutdown::Write).unwrap();
        });
        let received = threads.spawn(|| read_all(&far));
        near.write_all(&data).unwrap();
        cluster.crash_and_restart();
        assert!(read_all(&near) == data);
        near.write_all(b"end").unwrap();
        near.shutdown(Shutdown::Write).unwrap();
        assert!(received.join().unwrap() == [&data[..], b"end"].concat());
    });

    drop((server, far));
    assert_eq!(read_all(&TcpStream::connect(&address).unwrap()), b"");
    until("the cause is shown", || cluster.read("forward.err").contains("nothing listens on port"));
    cluster.touch("over");
    assert_eq!(exit_code(&mut forwarding), Some(0));
}

#[test]
fn neither_end_of_a_forwarded_port_is_open_to_other_users() {
    needs_root();
    let cluster = Cluster::with_cpus(1, "");
    let owner = cluster.enrol("nobody");
    let id = owner.submit("-- sleep 1000");
    cluster.wait_for_state(id, "running");
    let strangers_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = strangers_server.local_addr().unwrap().port();
    let (mut forwarding, address) =
        forward(&cluster, owner.shell(&format!("exec xcectl forward {id} {port} --json")));

    let _strangers_client = TcpStream::connect(&address).unwrap();
    until("the client is refused", || cluster.read("forward.err").contains("no process of yours"));
    owner.ok(&format!("bash -c 'cat < /dev/tcp/{}'", address.replace(':', "/")));
    until("the server is refused", || {
        cluster.read("forward.err").contains("belongs to another user")
    });
    strangers_server.set_nonblocking(true).unwrap();
    assert!(strangers_server.accept().is_err());
    cluster.ok(&format!("cancel {id}"));
    exit_code(&mut forwarding);
}

#[test]
fn openssh_scp_and_rsync_enter_a_job() {
    let (cluster, _workers) = with_a_job("--gpus 1 --env 'SPACED=a b' --env 'QUOTED=\"'");
    let shell = |line: &str| Ran::of(cluster.command("sh").args(["-c", line]));
    std::fs::create_dir(cluster.path(".ssh")).unwrap();
    cluster.write(".ssh/config", "Host other\n    User someone\n");
    for _ in 0..2 {
        cluster.ok("ssh-config --install");
    }
    assert_eq!(cluster.lines(".ssh/config").len(), 3);

    // OpenSSH finds the home folder in the user database, and not in `HOME`.
    let ssh = "ssh -F .ssh/config";
    let entered = shell(&format!(
        "{ssh} b.1.xce 'echo $XCE_JOB_ID $XCE_HOST $CUDA_VISIBLE_DEVICES $SPACED; exit 4'"
    ));
    assert_eq!((entered.code, &*entered.stdout, &*entered.stderr), (Some(4), "1 b 0 a b\n", ""));
    let data = noise(3 << 20);
    cluster.write("sent", &data);
    shell(&format!(
        "scp -F .ssh/config sent 1.xce:$PWD/there && rsync -e '{ssh}' 1.xce:$PWD/there back"
    ))
    .ok();
    assert!(std::fs::read(cluster.path("back")).unwrap() == data);
    assert_has(&shell(&format!("{ssh} 9.xce true")).failed(), "job 9");

    let line = format!("exec {ssh} 1.xce \"echo \\$\\$ > $PWD/pid; exec sleep 1000\"");
    let mut staying =
        cluster.command("sh").args(["-c", &line]).stderr(Stdio::null()).spawn().unwrap();
    let pid = cluster.wait_for_lines("pid", 1)[0].parse().unwrap();
    cluster.touch("over");
    cluster.done(1);
    assert_eq!(exit_code(&mut staying), Some(255));
    assert!(!is_alive(pid));
}

#[test]
fn openssh_enters_a_jobs_image_and_copies_with_the_hosts_programs() {
    let cluster = Cluster::without_workers("");
    let _worker = worker(&cluster, "w", &mock_podman(&cluster), "--cpus 1");
    cluster.submit("--image tools", "echo up; exec sleep 1000");
    cluster.wait_for_lines("xce-1.out", 1);
    cluster.write("config", cluster.ok("ssh-config"));
    let shell = |line: &str| Ran::of(cluster.command("sh").args(["-c", line]));

    let entered = shell("ssh -F config 1.xce 'printenv XCE_CONTAINER; exit 4'");
    assert_eq!((entered.code, &*entered.stdout), (Some(4), "podman\n"), "{entered:?}");
    assert_eq!(shell("echo printenv XCE_CONTAINER | ssh -T -F config 1.xce").ok(), "podman\n");
    let data = noise(1 << 20);
    cluster.write("sent", &data);
    shell("scp -F config sent 1.xce:$PWD/there && rsync -e 'ssh -F config' 1.xce:$PWD/there back")
        .ok();
    assert!(std::fs::read(cluster.path("back")).unwrap() == data);
    assert_eq!(cluster.lines("calls").len(), 3);
    cluster.ok("cancel 1");
    cluster.ended(1);
}

#[test]
fn a_tunnel_says_that_its_job_is_ending() {
    let cluster = Cluster::with_cpus(1, "kill_grace = '10m'");
    cluster.submit("", &format!("trap '' TERM; echo up; {}", gate("over")));
    cluster.wait_for_lines("xce-1.out", 1);
    let mut proxy = cluster.xcectl("ssh-proxy --key /dev/null 1.xce");
    let mut proxy =
        proxy.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    proxy.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    cluster.ok("cancel 1");
    let said = std::io::read_to_string(proxy.stderr.take().unwrap()).unwrap();
    assert!(said.starts_with("xcectl: the job is ending"), "{said}");
    exit_code(&mut proxy);
    cluster.touch("over");
    cluster.ended(1);
}
