//! Which steps of a workflow run again, and which never do.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::flows::{flow, ran, step};
use crate::harness::{Cluster, Ran, assert_has, gate, needs_root, until};

/// `in` is lower-cased into `mid`, which is copied to `out`.
fn chain() -> Cluster {
    let cluster = Cluster::with_cpus(2, "");
    cluster.write("in", "abc");
    write_chain(&cluster, "");
    assert_eq!(ran(&cluster, ""), ["lower", "copy"]);
    cluster
}

fn write_chain(cluster: &Cluster, more: &str) {
    flow(
        cluster,
        [
            step("copy", "cp mid out", "mid", "out"),
            step("lower", "tr A-Z a-z < in > mid", "in", "mid") + more,
        ],
    );
}

#[track_caller]
pub fn assert_idle(cluster: &Cluster, options: &str) {
    let summary = cluster.json(&format!("flow run f.toml {options}"));
    assert!(summary["id"].is_null(), "{summary:#}");
}

pub fn plan(cluster: &Cluster, options: &str) -> Vec<String> {
    let rows = cluster.rows(&format!("flow run f.toml --dry-run {options}"));
    let words = |row: &serde_json::Value| {
        ["step", "action", "reason"].map(|it| row[it].as_str().unwrap().to_owned())
    };
    rows.iter().filter(|row| row["action"] != "skip").map(|row| words(row).join(": ")).collect()
}

#[test]
fn only_a_change_of_content_reruns_anything() {
    let cluster = chain();
    assert_idle(&cluster, "");
    Ran::of(cluster.command("touch").args(["-d", "tomorrow", "in", "mid"])).ok();
    assert_idle(&cluster, "");

    cluster.write("in", "ABC");
    let expected = [
        "lower: run: its input in has changed",
        "copy: check: follows lower, and runs if its inputs change",
    ];
    assert_eq!(plan(&cluster, ""), expected);
    assert_eq!(ran(&cluster, ""), ["lower"]);
    let copy = cluster.rows("jobs --name copy").pop().unwrap();
    assert_eq!((&copy["reason"]["code"], &copy["exit_code"]), (&"cached".into(), &0.into()));

    cluster.write("in", "xyz");
    assert_eq!(ran(&cluster, ""), ["lower", "copy"]);
    cluster.write("in", "abc");
    assert_idle(&cluster, "");
    assert_eq!(cluster.read("out"), "abc");
}

#[test]
fn the_file_that_a_step_has_as_stdin_is_part_of_its_key() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.write("a", "1");
    cluster.write("b", "2");
    let read = |inputs: &str, stdin: &str| {
        let step = "[[step]]\nname = 'copy'\nrun = 'cat > out'\noutputs = 'out'";
        cluster.write("f.toml", format!("{step}\ninputs = {inputs}\nstdin = '{stdin}'\n"));
        cluster.json("flow run f.toml");
        cluster.read("out")
    };
    assert_eq!(read("['a', 'b']", "a"), "1");
    assert_eq!(read("['a', 'b']", "b"), "2");
    assert_eq!(read("[]", "a"), "1");
    cluster.write("a", "33");
    assert_eq!(read("[]", "a"), "33");
    for text in ["4", "55"] {
        cluster.write("copy.txt", text);
        assert_eq!(read("[]", "%x.txt"), text);
    }
}

#[test]
fn a_link_that_leads_into_an_output_folder_counts_before_the_folder_exists() {
    let cluster = Cluster::with_cpus(2, "");
    for (link, target) in [("link", "between"), ("between", "made/file")] {
        std::os::unix::fs::symlink(target, cluster.path(link)).unwrap();
    }
    cluster.write(
        "f.toml",
        "[[step]]\nname = 'use'\nstdin = 'link'\nrun = 'cat > out'\noutputs = 'out'\n\
         [[step]]\nname = 'make'\ninputs = 'in'\nrun = 'cp in made/file'\noutputs = 'made/'\n",
    );
    for text in ["1", "22", "333"] {
        cluster.write("in", text);
        cluster.json("flow run f.toml");
        assert_eq!(cluster.read("out"), text);
    }
}

#[test]
fn a_large_input_that_keeps_its_size_and_time_is_still_seen_to_change() {
    let cluster = chain();
    cluster.write("in", "a".repeat(1 << 20));
    ran(&cluster, "");
    until("its hash is remembered", || {
        assert_idle(&cluster, "");
        fs::read_dir(cluster.path(".xce-cache/hashes")).unwrap().count() == 3
    });
    let modified = cluster.path("in").metadata().unwrap().modified().unwrap();
    cluster.write("in", "b".repeat(1 << 20));
    fs::File::open(cluster.path("in")).unwrap().set_modified(modified).unwrap();
    assert_eq!(ran(&cluster, ""), ["lower", "copy"]);
}

#[test]
fn the_key_has_the_command_and_declared_variables_and_not_the_resources() {
    let cluster = chain();
    write_chain(&cluster, "cpus = 2\ntime = '1h'\nenv = ['MODE']");
    assert_idle(&cluster, "");
    let with = |name| Ran::of(cluster.xcectl("flow run f.toml --dry-run").env(name, "1")).ok();
    assert_eq!(with("OTHER"), "");
    assert_has(&with("MODE"), "its variable MODE has changed");
    cluster.write("f.toml", cluster.read("f.toml").replace("A-Z a-z", "a-z A-Z"));
    assert_eq!(plan(&cluster, "")[0], "lower: run: its command has changed");
    assert_eq!(ran(&cluster, ""), ["lower", "copy"]);

    assert_eq!(ran(&cluster, "--force lower"), ["lower"]);
    assert_has(&cluster.fails("flow run f.toml --force lowr"), "did you mean `lower`?");
    write_chain(&cluster, "cache = false");
    assert_eq!([ran(&cluster, ""), ran(&cluster, "")], [["lower"], ["lower"]]);
}

#[test]
fn a_deleted_or_altered_output_is_restored_or_else_rebuilt() {
    let cluster = chain();
    let spoil = || {
        fs::remove_file(cluster.path("mid")).unwrap();
        cluster.write("out", "xyz");
    };
    spoil();
    let expected =
        ["lower: restore: its output mid is missing", "copy: restore: its output out was altered"];
    assert_eq!(plan(&cluster, ""), expected);
    assert_eq!(cluster.read("out"), "xyz");
    assert_idle(&cluster, "");
    assert_eq!([cluster.read("mid"), cluster.read("out")], ["abc"; 2]);

    cluster.ok("flow gc --max-size 0");
    assert_idle(&cluster, "");
    spoil();
    // The two outputs are equal, so the first step's new copy serves the second too.
    assert_eq!(ran(&cluster, ""), ["lower"]);
    assert_eq!(cluster.read("out"), "abc");
}

#[test]
fn a_step_that_does_not_succeed_leaves_nothing_to_take_for_a_result() {
    let cluster = Cluster::with_cpus(1, "");
    for (ending, options, cause) in [
        ("echo half > a; exit 3", "", "exited with code 3"),
        ("echo half > a; kill -9 $$", "", "SIGKILL"),
        ("echo half > a; sleep 100", "time = '200ms'", "time limit"),
        ("true", "", "did not make its output a"),
        ("mkdir a.d; ln -s a.d a", "", "made a a folder"),
    ] {
        flow(&cluster, [step("make", ending, "", "a") + options, step("use", "cp a b", "a", "b")]);
        cluster.write("a", "stale");
        assert_has(&cluster.fails("flow run f.toml"), cause);
        assert!(!cluster.path("a").exists() && !cluster.path("b").exists(), "{ending}");
        assert_eq!(plan(&cluster, "")[0], "make: run: has no result yet");
    }
}

#[test]
fn two_runs_at_once_make_each_output_once() {
    let cluster = Cluster::with_cpus(4, "");
    let slow = format!("echo first > a; {}; echo second >> a", gate("go"));
    flow(&cluster, [step("make", &slow, "", "a"), step("use", "cp a b", "a", "b")]);
    let runs = [(); 2].map(|()| cluster.ok("flow run f.toml --detach"));
    cluster.wait_for_state(&runs[0], "running");
    assert_eq!(cluster.job(&runs[1])["reason"]["code"], "dependency");
    cluster.touch("go");
    runs.iter().for_each(|id| drop(cluster.ok(&format!("flow wait {id}"))));
    assert_eq!(cluster.lines("log"), ["make", "use"]);
    fs::remove_file(cluster.path("b")).unwrap();
    assert_idle(&cluster, "");
    assert_eq!(cluster.lines("b"), ["first", "second"]);
}

#[test]
fn intermediates_go_when_their_readers_are_done_and_come_back_when_needed() {
    let cluster = Cluster::with_cpus(2, "");
    let write = |right: &str| {
        flow(
            &cluster,
            [
                step("source", "seq 3 > raw", "", "raw"),
                step("left", "tac raw > half", "raw", "half"),
                step("right", right, "raw", "r"),
                step("last", "cp half l", "half", "l"),
            ],
        );
    };
    write(&format!("{}; head -1 raw > r", gate("go")));
    let id = cluster.ok("flow run f.toml --drop-intermediates --detach");
    until("half has been used and dropped", || {
        cluster.path("l").exists() && !cluster.path("half").exists()
    });
    assert!(cluster.path("raw").exists());
    cluster.touch("go");
    cluster.ok(&format!("flow wait {id}"));
    assert!(!cluster.path("raw").exists());
    assert_eq!(fs::read_dir(cluster.path(".xce-cache/objects")).unwrap().count(), 2);
    assert_idle(&cluster, "--drop-intermediates");

    write("tail -1 raw > r");
    assert_eq!(
        plan(&cluster, "--drop-intermediates")[0],
        "source: run: its output raw was dropped, and right needs it"
    );
    cluster.ok("flow run f.toml --drop-intermediates");
    assert_eq!((cluster.read("r"), cluster.path("raw").exists()), ("3\n".into(), false));
}

#[test]
fn gc_keeps_what_is_current_unless_told_otherwise() {
    let cluster = chain();
    cluster.write("in", "newer");
    ran(&cluster, "");
    for options in ["--dry-run", "f.toml"] {
        let trimmed = cluster.json(&format!("flow gc {options}"));
        assert_eq!(
            [&trimmed["results_removed"], &trimmed["results_kept"], &trimmed["bytes_kept"]],
            [2, 2, 5]
        );
    }
    fs::remove_file(cluster.path("out")).unwrap();
    assert_idle(&cluster, "");
    cluster.ok("flow gc --older-than 0s");
    assert_eq!(ran(&cluster, ""), ["lower", "copy"]);
    assert_has(&cluster.fails("flow gc --cache state --older-than 0s"), "holds other files");
}

#[test]
fn a_copy_of_the_project_shares_results_through_one_cache() {
    let cluster = chain();
    fs::create_dir(cluster.path("copy")).unwrap();
    Ran::of(cluster.command("cp").args(["f.toml", "in", "copy"])).ok();
    assert_eq!(cluster.json("flow run copy/f.toml --cache .xce-cache")["restored"], 2);
    assert_eq!(cluster.read("copy/out"), "abc");
}

#[test]
fn the_cache_is_private() {
    let cluster = chain();
    assert_eq!(cluster.path(".xce-cache").metadata().unwrap().mode() & 0o777, 0o700);
}

#[test]
fn a_worker_uses_the_cache_only_as_the_owner() {
    needs_root();
    let cluster = chain();
    let refusal =
        cluster.fails(&format!("flow run f.toml --force lower {}", cluster.as_user("nobody")));
    assert_has(&refusal, "belongs to another user");
    assert_eq!(cluster.read("mid"), "abc");
}

#[test]
fn files_in_an_output_folder_that_its_step_did_not_make_are_set_aside() {
    let cluster = Cluster::with_cpus(1, "");
    let make = step("make", "ls results > seen; echo 1 > results/n", "", "results/");
    let said = |options: &str| {
        let ran = cluster.run(&format!("flow run f.toml {options}"));
        assert_eq!(ran.code, Some(0), "{ran:?}");
        ran.stderr
    };
    let assert_saved = |name: &str, options: &str| {
        cluster.write(name, "precious");
        let said = said(options);
        let (_, notice) = said.split_once(&format!("moved {name}, ")).expect(&said);
        let (_, place) = notice.lines().next().unwrap().split_once(" to ").unwrap();
        cluster.ok("flow gc");
        assert_eq!(cluster.read(&format!("{place}/{name}")), "precious");
    };
    flow(&cluster, [make.clone()]);
    fs::create_dir_all(cluster.path("results/deep")).unwrap();
    assert_saved("results/deep/old.csv", "");
    assert_eq!([cluster.read("seen"), cluster.read("results/n")], ["", "1\n"]);
    assert_saved("results/added", "");
    assert_saved("results/n", "--force make");

    // Its own files go without a word, whether or not they are cached.
    flow(&cluster, [make.clone() + "cache = false"]);
    assert!(!(said("") + &said("")).contains("moved"));

    flow(&cluster, [make, step("use", "cp results/n out", "results", "out")]);
    said("");
    assert_saved("results/late", "--drop-intermediates");
    assert!(!cluster.path("results").exists());
    cluster.ok("flow gc --older-than 0s");
    assert_eq!(fs::read_dir(cluster.path(".xce-cache/aside")).unwrap().count(), 4);
}

#[test]
fn the_client_says_that_an_input_changed_while_its_step_ran() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.write("in", "1");
    flow(&cluster, [step("copy", "cp in out; echo more >> in", "in", "out")]);
    for command in ["flow run f.toml", "flow wait 1"] {
        let notice = "step copy: not cached: an input changed while the step ran";
        assert_has(&cluster.run(command).stderr, notice);
    }
}
