//! The C library, through real C programs: the examples, and those in `c/`.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::Signal;
use xce_protocol::net::AccessFile;

use crate::external_scheduler::{cluster_for_scheduler, wait_for_charge};
use crate::harness::{Cluster, Ran, assert_has, programs, until};
use crate::scenario::*;

const SONAME: &str = "libxceclient.so.0";
pub const C: [&str; 4] = ["cc", "-std=c99", "-x", "c"];
const CXX: [&str; 4] = ["c++", "-std=c++11", "-x", "c++"];
const VALGRIND: &str =
    "-q --error-exitcode=99 --leak-check=full --errors-for-leak-kinds=definite,indirect,possible";

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn library(extension: &str) -> PathBuf {
    programs().join("deps/libxceclient").with_extension(extension)
}

/// Makes `./NAME` in the cluster's folder, from `NAME.c`.
#[track_caller]
fn link(cluster: &Cluster, [compiler, flags @ ..]: [&str; 4], path: &Path, library: &Path) {
    let mut command = cluster.command(compiler);
    command.args(["-Wall", "-Wextra", "-Werror", "-pedantic", "-g", "-I"]).arg(source("include"));
    command.args(flags).arg(path).args(["-x", "none"]).arg(library);
    command.args(["-lpthread", "-ldl", "-lm", "-Wl,-rpath,$ORIGIN", "-o"]);
    Ran::of(command.arg(path.file_stem().unwrap())).ok();
}

/// Against the shared library, which the program finds by its soname.
#[track_caller]
pub fn build(cluster: &Cluster, language: [&str; 4], path: impl AsRef<Path>) {
    if !cluster.path(SONAME).exists() {
        std::os::unix::fs::symlink(library("so"), cluster.path(SONAME)).unwrap();
    }
    link(cluster, language, &source("").join(path), &cluster.path(SONAME));
}

/// Under valgrind a first handshake takes seconds of CPU time, and a controller allows it ten of
/// the clock's. So these programs run one at a time.
fn turn_at_valgrind() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// On a loaded machine that may not do. A client that knows several controllers tries again, so
/// this lists the one twice.
fn make_persistent(access: &Path) {
    let mut file = AccessFile::read(access).unwrap();
    file.controllers.extend_from_within(..);
    file.write(access).unwrap();
}

/// Runs a program under valgrind, and returns what it printed.
#[track_caller]
fn run_checked(cluster: &Cluster, command: &str, code: i32) -> String {
    let _turn = turn_at_valgrind();
    make_persistent(&cluster.admin_access());
    let mut program = cluster.daemon("valgrind", &format!("{VALGRIND} {command}"));
    assert_eq!(program.wait().code(), Some(code));
    program.log()
}

#[test]
fn the_shared_library_has_its_soname() {
    let dynamic = Ran::of(std::process::Command::new("readelf").arg("-d").arg(library("so"))).ok();
    assert_has(&dynamic, &format!("[{SONAME}]"));
}

#[test]
fn every_example_builds_as_c99_and_as_cxx() {
    let cluster = Cluster::with_cpus(1, "");
    for language in [C, CXX] {
        for example in std::fs::read_dir(source("examples/c")).unwrap() {
            build(&cluster, language, example.unwrap().path());
        }
        assert_has(&Ran::of(cluster.command("./submit").args(["echo", "hi"])).ok(), "hi\n");
    }
}

#[test]
fn the_static_library_needs_no_shared_one() {
    let cluster = Cluster::with_cpus(1, "");
    link(&cluster, C, &source("examples/c/submit.c"), &library("a"));
    assert_has(&Ran::of(cluster.command("./submit").args(["echo", "hi"])).ok(), "hi\n");
}

#[test]
fn the_submit_example_passes_output_and_exit_code_on() {
    let cluster = Cluster::with_cpus(1, "");
    build(&cluster, C, "examples/c/submit.c");
    let printed = run_checked(&cluster, "./submit sh -c 'echo from $XCE_HOST; exit 7'", 7);
    assert_has(&printed, "from local\njob 1 failed");
}

#[test]
fn attempts_tell_what_they_used() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("n1", "--gpus 0");
    build(&cluster, C, "tests/cluster/c/attempts.c");
    run_checked(&cluster, "./attempts", 0);
}

#[test]
fn exclusions_add_up() {
    let cluster = Cluster::without_workers("");
    build(&cluster, C, "tests/cluster/c/exclusions.c");
    run_checked(&cluster, "./exclusions", 0);
    assert_has(&cluster.ok("show 1"), "host!=n1,n2");
    assert_has(&cluster.ok("show 2"), "host!=n3,n4");
}

#[test]
fn the_graph_example_sorts() {
    let cluster = Cluster::with_cpus(2, "");
    build(&cluster, C, "examples/c/graph.c");
    assert_has(
        &run_checked(&cluster, "./graph", 0),
        r#"{"id":1,"name":"merge-sort","state":"done""#,
    );
    assert!(cluster.lines("sorted").into_iter().eq((1..=1000).map(|it| it.to_string())));
}

#[test]
fn the_calls_example_reads_every_result() {
    let cluster = Cluster::with_cpus(2, "");
    crate::functions::build_library(&cluster, "examples/functions/collatz.c");
    build(&cluster, C, "examples/c/calls.c");
    let printed = run_checked(&cluster, "./calls ./libf.so:collatz 0-20000", 0);
    assert_has(&printed, "20001 results; the largest is 278, from 17647");
    let printed = run_checked(&cluster, "./calls ./libf.so:collatz 1-3 6 27 9", 0);
    assert_has(&printed, "3 results; the largest is 111, from 2");
}

#[test]
fn the_events_example_sees_every_end() {
    let cluster = Cluster::with_cpus(2, "");
    build(&cluster, C, "examples/c/events.c");
    assert_has(&run_checked(&cluster, "./events", 0), "5 primes in 20 jobs");
}

#[test]
fn the_checkpoint_example_resumes_where_it_was() {
    let cluster = Cluster::with_cpus(1, "");
    build(&cluster, C, "examples/c/checkpoint.c");
    let _turn = turn_at_valgrind();
    // The first attempt would never end by itself. The second is told to stop at once.
    let command =
        format!("exec valgrind {VALGRIND} ./checkpoint $((XCE_ATTEMPT == 1 ? 1000000 : 1))");
    let id = script(&cluster, "--checkpoint-signal USR1 --stdout out", &command);
    cluster.wait_for_lines("out", 1);
    until("it has saved a step", || {
        cluster.ok(&format!("checkpoint {id}"));
        cluster.job(id)["checkpoints"].as_u64() > Some(0)
    });
    cluster.ok(&format!("requeue {id}"));
    cluster.done(id);
    let output = cluster.read("out");
    let number = |label| output.rsplit(label).next()?.lines().next()?.parse::<u64>().ok();
    let step = number("starting at step ").unwrap();
    assert!(step > 0 && number("the sum is ") == Some(step * (step + 1) / 2), "{output}");
}

#[test]
fn the_policy_example_puts_small_jobs_first_and_outlives_a_restart() {
    let mut cluster = cluster_for_scheduler(5, "heartbeat_interval = '20s'");
    build(&cluster, C, "examples/c/smallest_first.c");
    let _turn = turn_at_valgrind();
    make_persistent(&cluster.path("scheduler.access"));
    let mut policy =
        cluster.daemon("valgrind", &format!("{VALGRIND} ./smallest_first scheduler.access"));
    wait_for_charge(&cluster, Some("smallest-first"));
    let blocker = running(&cluster, "--cpus 5");
    let [large, medium] = [5, 4].map(|cpus| quick(&cluster, &format!("--cpus {cpus}")));
    cluster.crash_and_restart();
    let small = quick(&cluster, "--cpus 3");
    assert_eq!(waits_because(&cluster, medium, "larger"), "waits for smaller jobs");
    cluster.ok(&format!("hold {small}"));
    waits(&cluster, medium, "resources");
    cluster.ok(&format!("release {small}"));
    finish(&cluster, blocker);
    assert_eq!(start_order(&cluster, &[large, medium, small]), [small, medium, large]);

    policy.signal(Signal::INT);
    assert_eq!(policy.wait().code(), Some(0));
    cluster.done(quick(&cluster, ""));
}

#[test]
fn a_policy_sees_amounts_and_is_told_why_a_dispatch_is_refused() {
    let cluster = Cluster::without_workers("heartbeat_interval = '20s'");
    let _n1 = cluster.worker("n1", "--cpus 4 --mem 4G --gpus 0,1");
    running(&cluster, "--mem 1G --gpus 1");
    quick(&cluster, "--cpus 4 --mem 2G --gpus 0.5 --time 1m --priority 7 --array 1-3");
    cluster.ok("access issue --role scheduler -o scheduler.access");
    build(&cluster, C, "tests/cluster/c/view.c");
    run_checked(&cluster, "./view", 0);
}

#[test]
fn null_is_safe_in_every_function() {
    let read = |path| std::fs::read_to_string(source(path)).unwrap();
    let (header, program) = (read("include/xce.h"), read("tests/cluster/c/nulls.c"));
    for (at, _) in header.match_indices('(') {
        let name = header[..at].rsplit([' ', '*']).next().unwrap();
        assert!(!name.starts_with("xce_") || program.contains(&format!("{name}(")), "{name}");
    }
    let cluster = Cluster::without_workers("");
    build(&cluster, C, "tests/cluster/c/nulls.c");
    run_checked(&cluster, "./nulls", 0);
}

#[test]
fn one_client_serves_many_threads() {
    let cluster = Cluster::with_cpus(4, "");
    build(&cluster, C, "tests/cluster/c/threads.c");
    Ran::of(&mut cluster.command("./threads")).ok();
    run_checked(&cluster, "./threads", 0);
}

#[test]
fn a_submit_queue_answers_each_job_in_order() {
    let cluster = Cluster::without_workers("");
    build(&cluster, C, "tests/cluster/c/submit_queue.c");
    run_checked(&cluster, "./submit_queue", 0);
    assert_eq!(cluster.rows("jobs").len(), 496);
}

#[test]
fn every_control_verb_works() {
    let cluster = Cluster::without_workers("[[resource]]\nname = 'matlab'\ncount = 1");
    let _worker = cluster.worker("local", "--cpus 1");
    build(&cluster, C, "tests/cluster/c/verbs.c");
    run_checked(&cluster, "./verbs", 0);
}

#[test]
fn tasks_members_and_resizing_work_from_c() {
    let (cluster, _workers) = crate::parallel::cluster_of("ab", "heartbeat_interval = '20s'");
    build(&cluster, C, "examples/c/tasks.c");
    let ran =
        cluster.run("run --nodes 2 -- ./tasks sh -c 'echo I am $XCE_RANK; exit $((XCE_RANK * 4))'");
    assert!(
        ran.code == Some(4)
            && ran.stdout.contains("I am 1\n")
            && ran.stdout.contains("ended with 0"),
        "{ran:#?}"
    );
    build(&cluster, C, "tests/cluster/c/parallel.c");
    cluster.ok("access issue --role scheduler -o scheduler.access");
    make_persistent(&cluster.path("scheduler.access"));
    run_checked(&cluster, "./parallel", 0);
}
