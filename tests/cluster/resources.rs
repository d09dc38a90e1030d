//! What jobs take, where they are placed, and what they are told when it is not there.

use crate::harness::{Cluster, assert_has};
use crate::scenario::*;

#[test]
fn no_resource_of_a_host_is_over_committed() {
    let cluster = Cluster::without_workers("");
    let _n1 = cluster.worker("n1", "--cpus 4 --mem 4G --disk 4G --gpus 0,1,2,3 --resource fpga=4");
    for (three, one, text) in [
        ("--cpus 3", "--cpus 1", "needs 3 CPUs; the most free is 1, on n1"),
        ("--mem 3G", "--mem 1G", "needs 3G; the most free is 1G, on n1"),
        ("--disk 3G", "--disk 1G", "needs 3G of disk; the most free is 1G, on n1"),
        ("--gpus 3", "--gpus 1", "needs 3 GPUs; the most free is 1, on n1"),
        ("--resource fpga=3", "--resource fpga=1", "needs 3 fpga; the most free is 1, on n1"),
    ] {
        let holder = running(&cluster, three);
        cluster.done(quick(&cluster, one));
        let second = quick(&cluster, three);
        assert_eq!(waits_because(&cluster, second, "resources"), text);
        finish(&cluster, holder);
        cluster.done(second);
    }
}

#[test]
fn jobs_go_to_hosts_with_the_labels_that_they_require() {
    let cluster = Cluster::without_workers("");
    let _n1 = cluster.worker("n1", "--cpus 1 --label arch=x86");
    let _n2 = cluster.worker("n2", "--cpus 1 --label arch=arm");
    for (requirement, host) in [("arch=arm", "n2"), ("arch!=arm", "n1"), ("arch=arm,mips", "n2")] {
        let job = cluster.done(quick(&cluster, &format!("--require {requirement}")));
        assert_eq!(host_of(&job), host);
    }
    let id = quick(&cluster, "--require rack=7");
    let text = waits_because(&cluster, id, "no_host_with_label");
    assert_eq!(text, "requires rack=7, which no host has");
    cluster.ok("host label n2 rack=7");
    assert_eq!(host_of(&cluster.done(id)), "n2");
}

#[test]
fn an_exclusive_job_has_its_host_to_itself() {
    let cluster = Cluster::with_cpus(4, "");
    let earlier = running(&cluster, "");
    let exclusive = lasting(&cluster, "--exclusive");
    waits(&cluster, exclusive, "resources");
    finish(&cluster, earlier);
    cluster.wait_for_state(exclusive, "running");
    let later = quick(&cluster, "");
    waits(&cluster, later, "resources");
    finish(&cluster, exclusive);
    cluster.done(later);
}

#[test]
fn a_licence_is_shared_by_all_hosts_and_its_count_can_change() {
    let mut cluster = Cluster::without_workers("[[resource]]\nname = 'matlab'\ncount = 2");
    let _workers = ["n1", "n2", "n3"].map(|name| cluster.worker(name, "--cpus 1"));
    let [first, second] = [(); 2].map(|()| running(&cluster, "--resource matlab=1"));
    let third = lasting(&cluster, "--resource matlab=1");
    assert_has(
        &cluster.ok(&format!("why {third}")),
        &format!("waits for 1 of 2 matlab, held by jobs {first} and {second}"),
    );
    cluster.ok("resource set matlab 3");
    cluster.wait_for_state(third, "running");

    cluster.ok("resource set matlab 1");
    cluster.crash_and_restart();
    let licence = &cluster.rows("resources")[0];
    assert!(licence["count"] == 1 && licence["used"] == 3, "{licence}");
    let greedy = quick(&cluster, "--resource matlab=2");
    assert_eq!(
        waits_because(&cluster, greedy, "too_few_shared"),
        "needs 2 matlab; its hosts share 1"
    );
}

#[test]
fn each_host_group_has_its_own_count() {
    let site = |name| {
        format!(
            "[[host_group]]\nname = '{name}'\nmembers = ['{name}*']\n\
             [[resource]]\nname = 'cad'\ncount = 1\nhost_group = '{name}'\n"
        )
    };
    let cluster = Cluster::without_workers(&(site("east") + &site("west")));
    let _workers = ["east1", "west1", "other"].map(|name| cluster.worker(name, "--cpus 4"));
    let holders = [(); 2].map(|()| running(&cluster, "--resource cad=1"));
    let mut hosts = holders.map(|id| host_of(&cluster.job(id)));
    hosts.sort();
    assert_eq!(hosts, ["east1", "west1"]);
    let third = quick(&cluster, "--resource cad=1");
    waits(&cluster, third, "shared_resource");
    cluster.ok("resource set cad 2 --host-group west");
    assert_eq!(host_of(&cluster.done(third)), "west1");
}

#[test]
fn packing_fills_a_host_and_spreading_rotates() {
    let cluster = Cluster::without_workers(
        "[[queue]]\nname = 'pack'\n[[queue]]\nname = 'spread'\nplacement = 'spread'",
    );
    let names = ["n1", "n2", "n3"];
    let _workers = names.map(|name| cluster.worker(name, "--cpus 3 --mem 1G"));

    let visited = [(); 6].map(|()| host_of(&cluster.done(quick(&cluster, "--queue spread"))));
    let mut round = visited[..3].to_vec();
    assert_eq!(round, visited[3..]);
    round.sort();
    assert_eq!(round, names);

    let [a, b, c] = [(); 3].map(|()| host_of(&cluster.job(running(&cluster, "--queue pack"))));
    assert!(a == b && b == c, "{a} {b} {c}");
    let [d, e] = [(); 2].map(|()| host_of(&cluster.job(running(&cluster, "--queue spread"))));
    assert_ne!(d, e);
}

#[test]
fn a_queue_may_place_the_largest_first() {
    let cluster = Cluster::with_cpus(5, "[[queue]]\nname = 'normal'\nlargest_first = true");
    let blocker = running(&cluster, "--cpus 5");
    let [small, large, medium] = [3, 5, 4].map(|cpus| quick(&cluster, &format!("--cpus {cpus}")));
    finish(&cluster, blocker);
    assert_eq!(start_order(&cluster, &[small, large, medium]), [large, medium, small]);
}

#[test]
fn a_task_type_goes_to_hosts_that_serve_it_at_their_cost() {
    let cluster = Cluster::without_workers("");
    cluster.write("kept.conf", "types_only = true\n[types.render]\ncpus = 2");
    cluster.write("slow.conf", "[types.render]\ncpus = 3");
    let _kept = cluster.worker("kept", "--cpus 4 -c kept.conf");
    let untyped = quick(&cluster, "");
    assert_has(&waits_because(&cluster, untyped, "no_host_for_type"), "kept for theirs");
    let _plain = cluster.worker("plain", "--cpus 8");
    assert_eq!(host_of(&cluster.done(untyped)), "plain");

    let _slow = cluster.worker("slow", "--cpus 4 -c slow.conf");
    let jobs = [(); 3].map(|()| cluster.job(running(&cluster, "--type render")));
    let mut placed = jobs.map(|job| format!("{} {}", host_of(&job), job["cpus"]));
    placed.sort();
    assert_eq!(placed, ["kept 2", "kept 2", "slow 3"]);
    waits(&cluster, quick(&cluster, "--type render"), "resources");
    let unserved = waits_because(&cluster, quick(&cluster, "--type encode"), "no_host_for_type");
    assert_eq!(unserved, "needs a host that serves the type encode");
}

#[test]
fn ten_jobs_that_fit_no_host_say_what_they_lack_and_block_nobody() {
    for policy in ["fifo", "backfill", "responsive"] {
        let cluster =
            Cluster::without_workers(&format!("[[queue]]\nname = 'normal'\npolicy = '{policy}'"));
        let _n1 = cluster.worker("n1", "--cpus 1 --mem 16G");
        let _n3 = cluster.worker("n3", "--cpus 1 --mem 32G");
        let lack = "needs 64G; the largest open host, n3, has 32G";
        let misfits = [(); 10].map(|()| {
            let submitted = cluster.run("submit --mem 64G -- true");
            assert_has(&submitted.stderr, "warning");
            assert_has(&submitted.stderr, lack);
            submitted.ok().trim().to_owned()
        });
        cluster.done(quick(&cluster, ""));
        misfits.iter().for_each(|id| assert_has(&cluster.ok(&format!("why {id}")), lack));
        let facts = &waits(&cluster, &misfits[0], "too_large")["facts"];
        assert!(facts["needs"] == 64_u64 << 30 && facts["has"] == 32_u64 << 30, "{facts}");

        let _large = cluster.worker("large", "--cpus 1 --mem 64G");
        misfits.iter().for_each(|id| drop(cluster.done(id)));
    }
}

#[test]
fn now_starts_at_once_or_is_refused_and_leaves_nothing() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.wait_for_host("local", "ok");
    let id = lasting(&cluster, "--now");
    assert_eq!(cluster.job(id)["state"], "running");
    for (options, reason) in [
        ("--cpus 2".into(), "needs 2 CPUs; the most free is 1, on local"),
        ("--cpus 3".into(), "the largest open host, local, has 2"),
        ("--array 1-2".into(), "only 1 of its 2 elements"),
        (format!("--after-ok {id}"), "--now cannot go with"),
    ] {
        assert_has(&cluster.fails(&format!("submit --now {options} -- true")), reason);
    }
    assert_eq!(cluster.rows("jobs --all").len(), 1);
    assert_eq!(cluster.host("local")["cpus_used"], 1);
}

#[test]
fn a_dry_run_asks_without_submitting() {
    let cluster = Cluster::with_cpus(2, "");
    running(&cluster, "--time 1h");
    assert_eq!(cluster.ok("submit --dry-run -- true"), "would start now on local\n");
    let refused = cluster.run("submit --dry-run --cpus 2 -- true");
    assert_eq!(refused.code, Some(1));
    assert_has(&refused.stdout, "would wait: needs 2 CPUs; the most free is 1, on local");
    assert_eq!(cluster.rows("jobs --all").len(), 1);
}

#[test]
fn jobs_fill_in_before_maintenance() {
    let mut cluster = Cluster::with_cpus(2, "");
    cluster.wait_for_host("local", "ok");
    cluster.ok("host reserve local --name repair --begin +1h --time 2h");
    cluster.crash_and_restart();
    let [long, endless] = ["--time 90m", ""].map(|options| quick(&cluster, options));
    cluster.done(quick(&cluster, "--time 30m"));
    let end = &cluster.rows("reservations")[0]["end"];
    for id in [long, endless] {
        let why = waits(&cluster, id, "reserved");
        assert!(why["facts"]["reservation"] == "repair" && why["expected_start"] == *end, "{why}");
    }
    cluster.ok("host unreserve repair");
    [long, endless].iter().for_each(|id| drop(cluster.done(id)));
}

#[test]
fn a_reservation_serves_its_users_and_then_ends() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.wait_for_host("local", "ok");
    cluster.ok(&format!("host reserve local --name course --time 1h --user {}", own_user()));
    cluster.done(quick(&cluster, ""));

    cluster.ok("host reserve local --name course --time 1h --user someone-else");
    let outsider = quick(&cluster, "");
    waits(&cluster, outsider, "reserved");
    cluster.ok("host reserve local --name course --time 1s --user someone-else");
    cluster.done(outsider);
}
