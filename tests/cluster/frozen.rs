//! What every later release must still open and keep.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use xce_protocol::net::AccessFile;

use crate::harness::{Cluster, Ran, assert_has, needs_root, programs};

const SETTINGS: &str = "[history]\nmax_age = '3650d'\n[[queue]]\nname = 'normal'\n[[queue]]\nname = 'shut'\n\
                        [[resource]]\nname = 'licence'\ncount = 1\n";
const NO_WORKER: &str = "[local_worker]\nenabled = false";
const LISTINGS: [&str; 4] = ["jobs --all --elements", "show 2", "queues", "resources"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn is_blessing() -> bool {
    std::env::var_os("XCE_BLESS").is_some()
}

/// A later release may add fields.
#[track_caller]
fn assert_keeps(now: &Value, then: &Value) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(name, value)| assert_keeps(&now[name], value));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_keeps(now, then));
        }
        _ => assert_eq!(now, then),
    }
}

fn open_state(from_backup: bool) -> Cluster {
    let mut cluster = Cluster::unstarted(&format!("{SETTINGS}{NO_WORKER}"));
    Ran::of(cluster.command("tar").arg("-xzf").arg(fixture("state-1.tar.gz"))).ok();
    // It holds the port of that day, which another test may be about to use.
    std::fs::remove_file(cluster.admin_access()).unwrap();
    if from_backup {
        std::fs::remove_dir_all(cluster.path("state")).unwrap();
        Ran::of(cluster.command("xced").args(["restore", "all.backup", "--state-dir", "state"]))
            .ok();
    }
    cluster.start_controller();
    let controllers = AccessFile::read(&cluster.admin_access()).unwrap().controllers;
    for path in ["kept.access", "revoked.access"].map(|name| cluster.path(name)) {
        let old = AccessFile::read(&path).unwrap();
        AccessFile { controllers: controllers.clone(), ..old }.write(&path).unwrap();
    }
    assert_has(&cluster.fails("--access revoked.access jobs"), "was revoked");

    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let listings = LISTINGS.map(|it| cluster.json(&format!("--access kept.access {it}")));
    assert_keeps(&json!(listings), &parse(&cluster.read("listings.json")));
    let (now, then) = (cluster.ok("events --json --after 0"), cluster.lines("events.json"));
    assert!(now.lines().count() > then.len());
    now.lines().zip(then).for_each(|(now, then)| assert_keeps(&parse(now), &parse(&then)));
    assert!(cluster.submit("--hold", "true") > 4);
    cluster
}

#[test]
fn a_small_state_folder_and_its_backup_open() {
    open_state(false);
    open_state(true);
}

#[test]
fn the_jobs_of_a_small_state_folder_and_of_its_backup_run() {
    needs_root();
    for from_backup in [false, true] {
        let cluster = open_state(from_backup);
        let _worker = cluster.worker("n1", "--cpus 2");
        cluster.ok("release 3");
        cluster.done(4);
    }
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
    if is_blessing() {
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
