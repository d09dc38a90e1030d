//! C programs that were built against the released header, run with today's library.
//!
//! The programs are the released ones too, since today's may use what that header lacks.

use std::process::Command;

use super::fixture;
use crate::harness::{Cluster, Ran, assert_has, programs};

const SONAME: &str = "libxceclient.so.0";

/// Builds `tests/fixtures/released/c/NAME.c` as `./NAME`.
fn build(cluster: &Cluster, name: &str) {
    if !cluster.path(SONAME).exists() {
        let library = programs().join("deps/libxceclient.so");
        std::os::unix::fs::symlink(library, cluster.path(SONAME)).unwrap();
    }
    let mut compiler = cluster.command("cc");
    compiler
        .args(["-std=c99", "-Wall", "-Wextra", "-Werror", "-I"])
        .arg(fixture("released/include"));
    compiler.arg(fixture(&format!("released/c/{name}.c"))).arg(cluster.path(SONAME));
    Ran::of(compiler.args(["-lpthread", "-Wl,-rpath,$ORIGIN", "-o", name])).ok();
}

/// Each of these programs checks the library's answers itself, and exits 1 at a wrong one.
#[track_caller]
fn build_and_run(cluster: &Cluster, name: &str) {
    build(cluster, name);
    Ran::of(&mut cluster.command(format!("./{name}"))).ok();
}

#[test]
fn every_function_takes_null() {
    build_and_run(&Cluster::without_workers(""), "nulls");
}

#[test]
fn threads_share_a_client() {
    build_and_run(&Cluster::with_cpus(4, ""), "threads");
}

#[test]
fn the_control_verbs_work() {
    let cluster = Cluster::without_workers("[[resource]]\nname = 'matlab'\ncount = 1");
    let _worker = cluster.worker("local", "--cpus 1");
    build_and_run(&cluster, "verbs");
}

#[test]
fn a_policy_sees_amounts() {
    let cluster = Cluster::without_workers("heartbeat_interval = '20s'");
    let _worker = cluster.worker("n1", "--cpus 4 --mem 4G --gpus 0,1");
    crate::scenario::running(&cluster, "--mem 1G --gpus 1");
    cluster.submit("--cpus 4 --mem 2G --gpus 0.5 --time 1m --priority 7 --array 1-3", "true");
    cluster.ok("access issue --role scheduler -o scheduler.access");
    build_and_run(&cluster, "view");
}

#[test]
fn tasks_members_and_resizing_work() {
    let (cluster, _workers) = crate::parallel::cluster_of("ab", "heartbeat_interval = '20s'");
    cluster.ok("access issue --role scheduler -o scheduler.access");
    build_and_run(&cluster, "parallel");
}

#[test]
fn events_arrive() {
    let cluster = Cluster::with_cpus(2, "");
    build(&cluster, "events");
    assert_has(&Ran::of(&mut cluster.command("./events")).ok(), "5 primes in 20 jobs");
}

#[test]
fn the_library_exports_its_symbols_and_no_others() {
    let library = programs().join("deps/libxceclient.so");
    let table = Ran::of(Command::new("readelf").args(["--dyn-syms", "--wide"]).arg(library)).ok();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let mut exported: Vec<_> = rows
        .filter_map(|row| match row[..] {
            [_, _, _, _, "GLOBAL", _, section, name] if section != "UND" => Some(name),
            _ => None,
        })
        .collect();
    exported.sort();
    let path = fixture("symbols-0.txt");
    if std::env::var_os("XCE_BLESS").is_some() {
        std::fs::write(&path, exported.join("\n") + "\n").unwrap();
    }
    let frozen = std::fs::read_to_string(path).unwrap();
    let lost: Vec<_> = frozen.lines().filter(|name| !exported.contains(name)).collect();
    assert!(lost.is_empty(), "programs that were linked before would miss {lost:?}");
    assert_eq!(exported, Vec::from_iter(frozen.lines()), "`make fixtures` adds new ones");
    assert!(
        exported.contains(&"xce_connect") && exported.iter().all(|name| name.starts_with("xce_"))
    );
}
