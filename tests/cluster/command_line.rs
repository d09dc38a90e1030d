//! What makes `xcectl` quick to type: short flags, columns, lists of hosts, and guesses at names.

use serde_json::json;

use crate::harness::{Cluster, assert_has, gate};

#[test]
fn the_help_groups_the_commands_however_it_is_asked_for() {
    let cluster = Cluster::unstarted("");
    for help in [cluster.ok("--help"), cluster.ok("help"), cluster.fails("")] {
        assert_has(&help, "Start jobs:\n  submit ");
        assert_has(&help, "--connect-timeout");
    }
    assert_has(&cluster.ok("host --help"), "Commands:\n  open ");
}

#[test]
fn short_flags_and_columns() {
    let cluster = Cluster::without_workers("[[queue]]\nname = 'a'\n[[queue]]\nname = 'b'");
    cluster.submit("-J first -q b -c 2 -m 1G -g 1 -t 2h -a 1-3", "true");
    cluster.submit("-J second", "true");
    cluster.ok("update -a -t 3h");
    assert_eq!(
        cluster.ok("jobs -q b -o name,CPUS,mem,gpus,time-limit --no-headings"),
        "first  2  1G  1  3h\n"
    );
    assert_eq!(cluster.ok("jobs -s pending -n 1 -o id"), "ID\n2\n");
    assert_eq!(cluster.ok("queues -o name --no-headings"), "a\nb\n");
    let wider = cluster.ok("jobs -J first -o +mem,priority");
    let headings = Vec::from_iter(wider.lines().next().unwrap().split_whitespace());
    assert_eq!(headings[7..], ["HOSTS", "MEM", "PRIORITY", "DETAIL"]);
    assert_has(&cluster.fails("jobs -o id,stat"), "did you mean `state`?");
    assert_has(&cluster.fails("--json hosts -o name"), "cannot go with --json");
}

#[test]
fn since_adds_the_jobs_that_have_ended_since() {
    let mut cluster = Cluster::with_cpus(1, "");
    let held = cluster.submit("--hold", "true");
    let old = cluster.done(cluster.submit("", "true"));
    let new = cluster.done(cluster.submit("", "true"));
    cluster.crash_and_restart();
    let ids = |options: &str| {
        json!(Vec::from_iter(cluster.rows(&format!("jobs {options}")).iter().map(|job| &job["id"])))
    };
    assert_eq!(ids("--since 1h"), json!([held, old["id"], new["id"]]));
    assert_eq!(ids(&format!("--since {}", new["submitted_at"])), json!([held, new["id"]]));
    assert_eq!(ids(&format!("--since {} -n 5 -s done", new["submitted_at"])), json!([new["id"]]));
    assert_eq!(ids("--since 2999-01-01"), json!([held]));
}

#[test]
fn ranges_and_groups_name_hosts_everywhere() {
    let cluster = Cluster::without_workers(
        "[[queue]]\nname = 'all'\nhosts = ['n[1-3]']\n[[host_group]]\nname = 'east'\nmembers = ['n[2-3]']",
    );
    let _workers = ["n1", "n2", "n3"].map(|name| cluster.worker(name, "--cpus 1"));
    let states = || cluster.ok("hosts -o state --no-headings").replace('\n', " ");
    cluster.ok("host close n[1,3]");
    assert_eq!(states(), "closed ok closed ");
    cluster.ok("host open @east");
    assert_eq!(states(), "closed ok ok ");
    assert_has(&cluster.fails("host close n[2-4]"), "there is no host \"n4\"");
    assert_eq!(states(), "closed ok ok ");
    cluster.ok("host open n*");
    cluster.ok("host label n[1-2] rack=7");
    assert_eq!(cluster.ok("hosts n[1,2] -o labels --no-headings").matches("rack=7").count(), 2);
    assert_eq!(cluster.ok("hosts @east -o name --no-headings"), "n2\nn3\n");

    for (wanted, host) in
        [("host=n[3-9]", "n3"), ("host!=@east", "n1"), ("host=@east --require rack=7", "n2")]
    {
        assert_eq!(
            cluster.done(cluster.submit(&format!("--require {wanted}"), "true"))["hosts"],
            json!([host])
        );
    }
    assert_has(&cluster.fails("submit --require host!=@eats -- true"), "did you mean `east`?");

    let wide = cluster.submit("-N 3", &gate("end"));
    cluster.wait_for_state(wide, "running");
    for hosts in ["n[2-3]", "@east"] {
        let printed =
            cluster.ok(&format!("tasks --job {wide} --host {hosts} -- printenv XCE_HOST"));
        assert!(["n2\nn3\n", "n3\nn2\n"].contains(&&*printed), "{printed}");
    }
    cluster.ok("host reserve n[1] @east --name repairs --begin +1h --time 1h");
    assert_eq!(cluster.host("n3")["reservations"], json!(["repairs"]));
    assert_has(&cluster.ok("hosts n1"), "reserved as repairs from ");
}

#[test]
fn a_name_that_matches_nothing_gets_the_nearest() {
    let cluster = Cluster::without_workers("[[resource]]\nname = 'matlab'\ncount = 1");
    cluster.write(
        "n1.conf",
        "labels = { disk = 'ssd' }\nresources = { scratch = 1 }\n[types.render]\ncpus = 1\n\
         [[gpu]]\nid = '0'\nmodel = 'NVIDIA H100 80GB HBM3'",
    );
    let _worker = cluster.worker("node1", "-c n1.conf");
    for (option, meant) in [
        ("--resource matlba", "matlab"),
        ("--resource scrach", "scratch"),
        ("--gpu-model h10", "H100"),
        ("--type rendre", "render"),
        ("--require dsik=ssd", "disk"),
        ("--require disk=sdd", "ssd"),
        ("--require host=nod1", "node1"),
    ] {
        let hint = format!("did you mean `{meant}`?");
        let submitted = cluster.run(&format!("submit -J sweep {option} -- true"));
        assert_has(&submitted.stderr, &hint);
        assert_has(&cluster.ok(&format!("why {}", submitted.stdout)), &hint);
        assert_has(&cluster.run(&format!("submit --dry-run {option} -- true")).stdout, &hint);
    }
    assert!(!cluster.run("submit --resource matlab=2 -- true").stderr.contains("did you mean"));
    cluster.ok("host reserve node1 --name repairs --time 1h");
    for (command, meant) in [
        ("jobs -q norml", "normal"),
        ("cancel -q norml", "normal"),
        ("cancel -J swep", "sweep"),
        ("gpus nod1", "node1"),
        ("host unreserve repair", "repairs"),
        ("resubmit 1 --state faild", "failed"),
    ] {
        assert_has(&cluster.run(command).stderr, meant);
    }
}
