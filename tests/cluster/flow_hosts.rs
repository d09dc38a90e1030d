//! Workflows with several runs at once, and on hosts whose view of the folder lags.

use crate::flows::{flow, step};
use crate::harness::{Cluster, Daemon, Ran, assert_has, gate, needs_root, skip, until};

/// Starts the workers `a` and `b`. Each sees the folder `shared` through a mount of its own, whose
/// kernel caches attributes and missing names for this many seconds, as an NFS client does.
pub fn lagging_workers(cluster: &Cluster, lag: f32) -> [Daemon; 2] {
    needs_root();
    std::fs::create_dir(cluster.path("shared")).unwrap();
    let mount = format!(
        "bindfs -o attr_timeout={lag},entry_timeout={lag},negative_timeout={lag} shared shared"
    );
    let probe = Ran::of(cluster.command("unshare").args([
        "-m",
        "sh",
        "-c",
        &format!("{mount} && umount shared"),
    ]));
    if probe.code != Some(0) {
        skip("bindfs cannot mount here");
    }
    cluster.ok("access issue --role worker -o workers.access");
    ["a", "b"].map(|name| {
        let worker = format!(
            "xce-worker --access workers.access --name {name} --state-dir {name}.state --cpus 1"
        );
        let mut daemon = cluster.daemon("unshare", &format!("-m sh -c '{mount} && exec {worker}'"));
        daemon.wait_for_log("joined");
        daemon
    })
}

#[test]
fn a_step_waits_until_its_host_shows_what_another_host_has_made() {
    let cluster = Cluster::without_workers("");
    let _workers = lagging_workers(&cluster, 1.5);
    let on = |host| format!("require = 'host={host}'");
    // `peek` makes host b cache the old attributes of `mid`, or that it does not exist.
    let peek = step("peek", "stat $(echo mi)d || true", "", "") + "cache = false\n" + &on("b");
    let make = step("make", "cp in mid", "in", "mid") + "after = 'peek'\n" + &on("a");
    cluster
        .write("shared/f.toml", peek + &make + &step("use", "cp mid out", "mid", "out") + &on("b"));
    for size in [20_000, 30_000, 25_000] {
        cluster.write("shared/in", "x".repeat(size));
        cluster.ok("flow run shared/f.toml");
        assert_eq!(cluster.read("shared/out").len(), size);
    }
}

#[test]
fn two_runs_with_different_variables_each_get_their_own_result() {
    let cluster = Cluster::with_cpus(4, "");
    flow(
        &cluster,
        [
            "[params]\nto = 'out'\n".into(),
            step("make", "echo $V > mid", "", "mid"),
            step("use", &format!("{}; cp mid {{output}}", gate("go")), "mid", "{to}"),
        ],
    );
    let start = |value: &str| {
        Ran::of(
            cluster.xcectl(&format!("flow run f.toml --detach --set to={value}")).env("V", value),
        )
        .ok()
    };
    let mut runs = vec![start("x")];
    cluster.wait_for_lines("log", 2);
    runs.extend(["y", "z"].map(start));
    assert_eq!(cluster.rows("jobs --state running").len(), 1);
    cluster.touch("go");
    for id in runs {
        cluster.ok(&format!("flow wait {id}"));
    }
    assert_eq!(["x", "y", "z", "mid"].map(|it| cluster.read(it)), ["x\n", "y\n", "z\n", "z\n"]);
}

#[test]
fn runs_that_write_different_files_do_not_wait_for_each_other() {
    let cluster = Cluster::with_cpus(2, "");
    let own = step("own", &format!("cp base {{output}}; {}", gate("go")), "base", "{to}");
    flow(&cluster, ["[params]\nto = 'x'\n".into(), step("base", "touch base", "", "base"), own]);
    cluster.ok("flow run f.toml base");
    for to in ["x", "y"] {
        cluster.ok(&format!("flow run f.toml --detach --set to={to}"));
    }
    until("both run", || cluster.path("x").exists() && cluster.path("y").exists());
}

#[test]
fn a_step_whose_outputs_another_cluster_holds_waits_in_the_queue() {
    let [first, second] = [(); 2].map(|()| Cluster::with_cpus(1, ""));
    flow(&first, [step("make", &format!("{}; echo 1 > a", gate("go")), "", "a")]);
    first.ok("flow run f.toml --detach");
    first.wait_for_lines("log", 1);
    second.ok(&format!("flow run {} --detach", first.path("f.toml").display()));
    until("the step has been put back", || second.ok("why 1").contains("another run's outputs"));
    first.touch("go");
    second.ok("flow wait 1");
    assert_eq!(first.read("a"), "1\n");
}

#[test]
fn a_run_within_a_step_never_waits_for_that_step() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.write("inner.toml", step("inner", "cp a b", "a", "b"));
    for (options, is_refused) in [("", true), ("--cache inner", false)] {
        let outer = step("outer", &format!("xcectl flow run inner.toml {options}"), "a", "b");
        flow(&cluster, [step("first", "echo 1 > a", "", "a"), outer]);
        let run = cluster.run("flow run f.toml");
        assert_eq!(run.code, Some(is_refused.into()), "{run:?}");
        if is_refused {
            assert_has(&run.stderr, "holds b until the run ends");
        }
    }
    assert_eq!(cluster.read("b"), "1\n");
}

#[test]
fn a_step_fails_rather_than_read_an_intermediate_that_was_changed_under_it() {
    let cluster = Cluster::with_cpus(1, "");
    let late = step("use", "cp mid out", "mid", "out") + "hold = true";
    flow(&cluster, [step("make", "echo 1 > mid", "", "mid"), late]);
    cluster.ok("flow run f.toml --detach");
    cluster.done(1);
    let made_at = cluster.path("mid").metadata().unwrap().modified().unwrap();
    until("the edit is later than the file", || {
        cluster.write("mid", "edited");
        cluster.path("mid").metadata().unwrap().modified().unwrap() > made_at
    });
    cluster.ok("release 2");
    assert_has(
        &cluster.fails("flow wait 1"),
        "the input mid was changed after its step had made it",
    );
}
