//! The Python package: its own tests under pytest, and its futures through the loss of a machine.

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Cluster, Group, Ran, programs, until};

fn package() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("python")
}

/// A Python that finds the package, with this build's module in it.
fn python(cluster: &Cluster) -> Command {
    let interpreter = programs().join("../python/bin/python");
    assert!(interpreter.exists(), "{interpreter:?} is missing; `make test` installs it");
    let site = cluster.path("site");
    std::fs::create_dir(&site).unwrap();
    Ran::of(Command::new("cp").arg("-r").args([package().join("xce"), site.clone()])).ok();
    let module = programs().join("deps/libxce_native.so");
    std::os::unix::fs::symlink(module, site.join("xce/_native.so")).unwrap();
    let mut command = cluster.command(interpreter);
    command.env("PYTHONPATH", site).env("LC_ALL", "C.UTF-8");
    command
}

fn pytest(file: &str) {
    let folder = Cluster::unstarted("");
    let mut command = python(&folder);
    command.args("-m pytest -q --timeout 120 -p no:cacheprovider --basetemp tests".split(' '));
    let output = command.arg(package().join("tests").join(file)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
fn the_client_does_what_xcectl_does() {
    pytest("test_client.py");
}

#[test]
fn the_executor_makes_calls() {
    pytest("test_executor.py");
}

#[test]
fn a_key_outlasts_its_process() {
    pytest("test_keys.py");
}

#[test]
fn futures_ride_out_a_failover_and_a_lost_host() {
    const PROGRAM: &str = r#"
import os, pathlib, time, xce

def square(n):
    if n % 1000 == 999 and not os.path.exists(f"gate{n // 1000}"):
        pathlib.Path(f"at{n // 1000}").write_text(os.environ["XCE_HOST"] + "\n")
        while not os.path.exists(f"gate{n // 1000}"):
            time.sleep(0.01)
    return n * n

with xce.Executor() as pool:
    futures = [pool.submit(square, n) for n in range(2000)]
    total = pool.submit(sum, futures)
    while not os.path.exists("killed"):
        time.sleep(0.01)
    assert list(pool.map(abs, range(5000))) == list(range(5000))
    assert [future.result() for future in futures] == [n * n for n in range(2000)]
    print(total.result())
"#;
    let mut group = Group::start("");
    let mut workers = ["a", "b"].map(|name| (name, group.worker(name, "--cpus 2")));
    let mut program =
        crate::harness::Daemon::spawn(python(&group).args(["-c", PROGRAM]), &group.path(""));
    let host = group.wait_for_lines("at0", 1).remove(0);
    group.kill_leader();
    group.touch("killed");

    let (_, worker) = workers.iter_mut().find(|(name, _)| *name == host).unwrap();
    worker.signal(Signal::KILL);
    worker.wait();
    until("the host is given up", || group.run(&format!("host down {host}")).code == Some(0));
    group.touch("gate0");
    group.touch("gate1");
    assert!(program.wait().success(), "{}", program.log());
    assert!(program.log().ends_with("2664667000\n"), "{}", program.log());
}
