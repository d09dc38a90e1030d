//! A job that keeps within its request is not killed, slowed, or given the wrong result.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::harness::{Cluster, Ran, gate, signal, skip, until};
use crate::parallel::cluster_of;
use crate::probes::{FOR_EVER, compile, of_attempts, own_cpus, pid_in};

fn peak_mem(cluster: &Cluster, id: u64) -> u64 {
    cluster.ended(id)["attempts"][0]["peak_mem"].as_u64().unwrap()
}

#[test]
fn a_child_of_vfork_is_not_counted_beside_its_parent() {
    let cluster = Cluster::with_cpus(1, "");
    compile(&cluster, "habits", &[]);
    let id = cluster.submit("--mem 60M", "./habits lend");
    cluster.done(id);
    assert!((40 << 20..50 << 20).contains(&peak_mem(&cluster, id)));
}

#[test]
fn the_pages_of_a_mapped_file_do_not_count() {
    const TMPFS_MAGIC: u64 = 0x0102_1994;
    let cluster = Cluster::with_cpus(1, "");
    if rustix::fs::statfs(cluster.path("")).unwrap().f_type as u64 == TMPFS_MAGIC {
        skip("the temporary folder is in memory");
    }
    compile(&cluster, "habits", &[]);
    cluster.write("data", vec![1; 64 << 20]);
    for script in ["exec ./habits map data", "./habits map data; true"] {
        let id = cluster.submit("--mem 32M", script);
        cluster.done(id);
        assert!(peak_mem(&cluster, id) < 32 << 20);
    }
}

#[test]
fn the_peak_of_a_tiny_job_is_not_its_shepherds() {
    let cluster = Cluster::with_cpus(1, "");
    let peak = peak_mem(&cluster, cluster.submit("", "exit 1"));
    assert!((1..2 << 20).contains(&peak), "{peak}");
}

#[test]
fn a_task_gets_its_callers_umask_and_limits() {
    let cluster = Cluster::with_cpus(1, "");
    let script = "umask 027; ulimit -Sn 77; ulimit -Ss 4000
        xcectl tasks --stdout made -- sh -c 'echo $(umask) $(ulimit -n) $(ulimit -s) $(stat -c %a made)'";
    cluster.done(cluster.submit("", script));
    assert_eq!(cluster.read("made"), "0027 77 4000 640\n");
}

#[test]
fn a_task_gets_a_tmpdir_that_was_asked_for_and_otherwise_its_hosts_own() {
    let (cluster, _workers) = cluster_of("ab", "");
    let script = "show='xcectl tasks --tasks-per-node 1'
        $show -- printenv TMPDIR > own
        $show --env TMPDIR=/named -- printenv TMPDIR > named
        TMPDIR=/exported $show -- printenv TMPDIR > exported";
    cluster.done(cluster.submit("--nodes 2", script));
    assert_eq!(BTreeSet::from_iter(cluster.lines("own")).len(), 2);
    assert_eq!(
        [cluster.lines("named"), cluster.lines("exported")],
        [["/named"; 2], ["/exported"; 2]]
    );

    cluster.done(cluster.submit("--nodes 2 --env TMPDIR=/job", script));
    assert_eq!([cluster.lines("own"), cluster.lines("named")], [["/job"; 2], ["/named"; 2]]);
}

#[test]
fn a_resumed_job_moves_off_a_cpu_that_another_job_has_taken() {
    if own_cpus().len() < 2 {
        skip("it needs two CPUs");
    }
    let cluster = Cluster::with_cpus(2, "");
    let start = |name: &str| {
        let id = cluster.submit("", &format!("sleep 1000 & echo $! > {name}; wait"));
        (id, pid_in(&cluster, name))
    };
    let cpus_of = |pid: u32| {
        rustix::thread::sched_getaffinity(rustix::process::Pid::from_raw(pid as i32)).unwrap()
    };
    let (paused, paused_pid) = start("paused");
    cluster.ok(&format!("suspend {paused}"));
    cluster.wait_for_state(paused, "suspended");
    let (_, late_pid) = start("late");
    assert_eq!(cpus_of(paused_pid), cpus_of(late_pid));
    cluster.ok(&format!("resume {paused}"));
    until("each job has a CPU", || cpus_of(paused_pid) != cpus_of(late_pid));
    assert_eq!(cpus_of(paused_pid).count(), 1);
}

#[test]
fn tasks_get_each_of_their_jobs_signals_once() {
    let (cluster, _workers) = cluster_of("ab", "kill_grace = '60s'");
    compile(&cluster, "habits", &[]);
    let script = "exec xcectl tasks --stdout heard.%t -- ./habits listen";
    let id = cluster.submit("--nodes 2", script);
    let wait_for = |count| ["heard.0", "heard.1"].map(|file| cluster.wait_for_lines(file, count));
    wait_for(1);
    // The first signal reaches the tasks only through `xcectl tasks`.
    cluster.ok(&format!("signal --main USR1 {id}"));
    wait_for(2);
    cluster.ok(&format!("signal USR1 {id}"));
    wait_for(3);
    cluster.ok(&format!("cancel {id}"));
    cluster.ended(id);
    assert_eq!(wait_for(4), [["ready", "USR1", "USR1", "TERM"]; 2]);
}

#[test]
fn jobs_that_exit_0_on_the_term_that_stops_their_worker_run_again() {
    const JOBS: usize = 12;
    for reaches_shepherds in [false, true] {
        let cluster = Cluster::without_workers("");
        let mut worker = cluster.worker("a", &format!("--cpus {JOBS}"));
        let script = "[ $XCE_ATTEMPT = 1 ] || exit 0; trap 'exit 0' TERM
            echo $PPID >> shepherds; echo $$ >> jobs; read never <> fifo";
        Ran::of(cluster.command("mkfifo").arg("fifo")).ok();
        let id = cluster.submit(&format!("--array 1-{JOBS} --stdout none"), script);
        let pids = |file| {
            Vec::from_iter(
                cluster.wait_for_lines(file, JOBS).iter().map(|pid| pid.parse().unwrap()),
            )
        };
        let (jobs, shepherds): (Vec<u32>, _) = (pids("jobs"), pids("shepherds"));
        let order = match reaches_shepherds {
            true => [shepherds, jobs, vec![worker.pid()]].concat(),
            false => [vec![worker.pid()], jobs].concat(),
        };
        for pid in order {
            signal(pid, Signal::TERM);
        }
        worker.wait();
        let _next = cluster.worker("a", "");
        cluster.done(id);
        for index in 1..=JOBS {
            let codes = of_attempts(&cluster.job(format!("{id}_{index}")), "/reason/code");
            assert_eq!(codes[0], "host_lost", "element {index}");
        }
    }
}

#[test]
fn clearing_a_tmpdir_costs_about_as_much_as_filling_it() {
    let cluster = Cluster::with_cpus(1, "");
    let script = format!(
        "echo $PPID > shepherd; echo $TMPDIR > folder; (cd $TMPDIR; seq -f %g/x 10000 | xargs mkdir -p)
        echo > full; {}",
        gate("go")
    );
    let id = cluster.submit("", &script);
    cluster.wait_for_lines("full", 1);
    cluster.touch("go");
    let filling = cluster.done(id)["attempts"][0]["cpu_time"].as_f64().unwrap();
    assert!(!cluster.path(&cluster.lines("folder")[0]).exists());
    let ticks = |field| {
        crate::probes::stat_field(pid_in(&cluster, "shepherd"), field).parse::<f64>().unwrap()
    };
    let clearing = (ticks(14) + ticks(15)) / rustix::param::clock_ticks_per_second() as f64;
    assert!(clearing < 5.0 * filling + 1.0, "{clearing} s against {filling} s");
}

#[test]
fn a_process_that_forks_and_exits_in_a_loop_does_not_survive_its_shepherd() {
    let cluster = Cluster::with_cpus(1, "");
    compile(&cluster, "habits", &[]);
    cluster.touch("lock");
    for habit in ["hop", "hop-sessions"] {
        let script = format!("echo $PPID > {habit}; ./habits {habit} lock >> {habit} & {FOR_EVER}");
        let id = cluster.submit("", &script);
        signal(cluster.wait_for_lines(habit, 2)[0].parse().unwrap(), Signal::KILL);
        cluster.ended(id);
        let lock = std::fs::File::open(cluster.path("lock")).unwrap();
        // Removing the file ends a survivor, which the cluster's own clean-up could not catch.
        let is_free = lock.try_lock().is_ok();
        std::fs::remove_file(cluster.path("lock")).unwrap();
        assert!(is_free, "{habit} has survived");
        cluster.touch("lock");
    }
}
