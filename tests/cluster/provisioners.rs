//! Workers that the cluster obtains for itself: with a site's commands, and from a real Slurm.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::{
    Cluster, Ran, WITH_REAL_SLURM, assert_has, gate, needs_root, signal, until, until_some,
};

/// Runs each worker on this machine, once the file `boot` exists, and notes what it is asked to do.
fn site(settings: &str) -> String {
    format!(
        r#"kill_grace = '1s'
host_lost_after = '1s'
[[provisioner]]
name = 'cloud'
start = '''
echo $XCE_WORKER_NAME $XCE_WORKER_USER >> asked
[ ! -e broken ] || {{ echo 'quota exceeded' >&2; exit 3; }}
cat > $XCE_WORKER_NAME.sh
sh $XCE_WORKER_NAME.sh > $XCE_WORKER_NAME.log 2>&1 &
echo $! > $XCE_WORKER_NAME.pid'''
stop = 'echo $XCE_WORKER_NAME >> stopped; kill $(cat $XCE_WORKER_NAME.pid) || true'
setup = '{}'
{settings}"#,
        gate("boot")
    )
}

fn asked(cluster: &Cluster) -> Vec<String> {
    let mut hosts: Vec<_> =
        cluster.lines("asked").iter().map(|line| line.split(' ').next().unwrap().into()).collect();
    hosts.sort();
    hosts
}

fn waits_for(cluster: &Cluster, job: u64, words: &str) -> serde_json::Value {
    until_some(&format!("job {job} says {words:?}"), || {
        let why = cluster.json(&format!("why {job}"));
        why["reason"]["text"].as_str()?.contains(words).then_some(why)
    })
}

#[test]
fn workers_come_up_to_the_limit_survive_a_crash_undoubled_and_leave() {
    let mut cluster =
        Cluster::without_workers(&site("cpus = 2\nmax_workers = 3\nidle_timeout = '2s'"));
    let script = format!("echo $XCE_HOST >> ran; {}; echo said", gate("go"));
    let submitted = Ran::of(cluster.xcectl("submit --array 1-20 -- sh -c").arg(script));
    assert_eq!((&*submitted.stdout, &*submitted.stderr), ("1\n", ""));
    assert_eq!(waits_for(&cluster, 1, "3 workers")["reason"]["code"], "provisioning");
    cluster.wait_for_lines("asked", 3);
    cluster.crash_and_restart();
    waits_for(&cluster, 1, "3 workers");
    cluster.touch("boot");
    cluster.wait_for_lines("ran", 6);
    cluster.crash_and_restart();
    cluster.touch("go");
    cluster.done(1);

    cluster.wait_for_lines("stopped", 3);
    until("the hosts are forgotten", || cluster.rows("hosts").is_empty());
    assert_eq!(asked(&cluster), ["cloud-1", "cloud-2", "cloud-3"]);
    assert_eq!(cluster.lines("ran").len(), 20);
    assert_eq!(cluster.ok("logs 1_7"), "said\n");
    let is_left =
        |entry: std::io::Result<std::fs::DirEntry>| entry.unwrap().path().join("access").exists();
    until("no credential is left", || {
        !std::fs::read_dir(cluster.path("tmp")).unwrap().any(is_left)
    });
}

#[test]
fn only_what_the_waiting_jobs_would_use_is_asked_for() {
    let settings = "cpus = 4\nmem = '4G'\nmax_workers = 9\ntime = '1h'\nidle_timeout = '1s'";
    let cluster = Cluster::without_workers(&site(settings));
    for (options, excuse) in [
        ("--cpus 5", "are too small"),
        ("--require rack=7", "lack rack=7"),
        ("--time 1h", "take time limits of up to 58m57s"),
        ("--nodes 10", "are too few"),
    ] {
        let submitted = cluster.run(&format!("submit {options} -- true"));
        assert_has(&submitted.stderr, &format!("the workers of provisioner cloud {excuse}"));
        waits_for(&cluster, submitted.ok().trim().parse().unwrap(), excuse);
    }
    cluster.submit("--hold --array 1-50", "true");
    let throttled = cluster.submit("--array 1-50%3 --mem 2G", "true");
    waits_for(&cluster, throttled, "2 workers");
    let parallel = cluster.submit("--nodes 3", "true");
    waits_for(&cluster, parallel, "5 workers");

    cluster.ok(&format!("cancel {throttled} {parallel}"));
    cluster.wait_for_lines("stopped", 5);
    assert_eq!(asked(&cluster).len(), 5);
}

#[test]
fn failed_starts_back_off_show_in_why_and_fall_to_the_next_provisioner() {
    let first = site("cpus = 1\nmax_workers = 1\nretry_delay = '200ms'\nstart_timeout = '2s'");
    let cluster = Cluster::without_workers(&first);
    cluster.touch("broken");
    let job = cluster.submit("", "true");
    let why = waits_for(&cluster, job, "has failed 3 times");
    assert_eq!(why["reason"]["code"], "provisioner_failed");
    assert_has(&why.to_string(), "the start command failed (exit status: 3): quota exceeded");
    let warnings = cluster.controller().log();
    let times = warnings.lines().filter(|line| line.contains("giving up"));
    let times: Vec<jiff::Timestamp> = times
        .map(|line| line.split([' ', '\u{1b}']).find_map(|it| it.parse().ok()).unwrap())
        .collect();
    assert!(times[2].duration_since(times[1]).as_millis() >= 400, "{warnings}");

    std::fs::remove_file(cluster.path("broken")).unwrap();
    waits_for(&cluster, job, "did not join within 2s");

    let second = "[[provisioner]]\nname = 'spare'\ncpus = 1\nmax_workers = 1\n\
                  start = 'cat > spare.sh; sh spare.sh &'\nstop = 'true'";
    cluster.touch("broken");
    cluster.configure(&format!("{first}\n{second}\n[local_worker]\nenabled = false"));
    cluster.ok("reload");
    assert_has(&cluster.done(job)["hosts"].to_string(), "spare-");
}

#[test]
fn a_worker_that_vanishes_is_stopped_and_replaced() {
    let cluster =
        Cluster::without_workers(&site("cpus = 1\nmax_workers = 1\nretry_delay = '50ms'"));
    cluster.touch("boot");
    let job = cluster.submit("", &format!("echo $XCE_HOST >> ran; {}", gate("go")));
    cluster.wait_for_lines("ran", 1);
    let script = cluster.wait_for_lines("cloud-1.pid", 1).remove(0);
    let worker = std::fs::read_to_string(format!("/proc/{script}/task/{script}/children")).unwrap();
    signal(worker.trim().parse().unwrap(), Signal::KILL);
    assert_eq!(cluster.wait_for_lines("ran", 2), ["cloud-1", "cloud-2"]);
    assert_eq!(cluster.lines("stopped"), ["cloud-1"]);
    cluster.touch("go");
    cluster.done(job);
}

#[test]
fn an_idle_worker_makes_way_for_one_that_is_needed() {
    needs_root();
    let cluster = Cluster::without_workers(&site("cpus = 1\nmax_workers = 1\nidle_timeout = '1h'"));
    cluster.touch("boot");
    for (user, host) in [("nobody", "cloud-1\n"), ("daemon", "cloud-2\n")] {
        let job =
            cluster.ok(&format!("{} submit -- sh -c 'echo $XCE_HOST'", cluster.as_user(user)));
        cluster.done(job.trim());
        assert_eq!(cluster.ok(&format!("logs {job}")), host);
    }
    assert_eq!(cluster.lines("stopped"), ["cloud-1"]);
}

#[test]
fn a_job_that_outlasts_every_allocation_fails_in_the_end() {
    let cluster = Cluster::without_workers("");
    let job = cluster.submit("", "echo >> began; sleep 1000");
    for round in 1..=5 {
        let mut worker = cluster.worker("n1", "--cpus 1 --lifetime 1h");
        cluster.wait_for_lines("began", round);
        worker.signal(Signal::TERM);
        worker.wait();
    }
    assert_eq!(cluster.ended(job)["reason"]["code"], "host_lost");
}

#[test]
fn each_user_gets_workers_of_their_own() {
    needs_root();
    let cluster =
        Cluster::without_workers(&site("cpus = 8\nmax_workers = 4\nusers = ['nobody', 'daemon']"));
    cluster.touch("boot");
    for user in ["nobody", "daemon"] {
        let said = cluster
            .ok(&format!("{} run -- sh -c 'echo $XCE_HOST $(id -un)'", cluster.as_user(user)));
        assert_eq!(cluster.lines("asked").last().unwrap(), said.trim());
        assert!(said.trim().ends_with(user), "{said}");
    }
    assert_has(&cluster.run("submit -- true").stderr, "are not for this user");
}

#[test]
fn a_worker_takes_no_job_that_would_outlast_it_and_gives_back_what_still_runs() {
    let cluster = Cluster::without_workers("");
    let _long_lived = cluster.worker("hour", "--cpus 2 --lifetime 1h");
    let long = cluster.submit("--time 2h", "true");
    cluster.done(cluster.submit("--time 50m", "true"));
    assert_eq!(waits_for(&cluster, long, "would outlast hour")["reason"]["code"], "host_leaves");

    let endless = cluster.submit("--require brief=yes", "echo >> began; sleep 1000");
    let mut brief = cluster.worker("brief", "--cpus 1 --label brief=yes --lifetime 5s");
    assert!(brief.wait().success());
    assert_eq!(cluster.lines("began").len(), 1);
    cluster.wait_for_state(endless, "pending");
    cluster.wait_for_host("brief", "gone");
}

#[test]
fn mistakes_in_a_provisioner_are_named() {
    let cluster = Cluster::unstarted("");
    for (keys, cause) in [
        ("start = 'x'", ":4: give either `sbatch`"),
        ("sbatch = []", "need a `time`"),
        ("sbatch = []\ntime = '5s'", ":8: this leaves no time for jobs"),
        ("sbatch = []\ntime = '1h'\nworker.cpus = 3", ":9: the provisioner sets this"),
        ("sbatch = []\ntime = '1h'\nusers = ['@lab']", "no [[user_group]] named"),
    ] {
        cluster
            .configure(&format!("[[provisioner]]\nname = 'p'\ncpus = 1\nmax_workers = 1\n{keys}"));
        let checked = Ran::of(cluster.command("xced").args(["-c", "controller.conf", "--check"]));
        assert_has(&checked.failed(), cause);
    }
}

/// Runs the calling test again beside Debian's Slurm. Returns `slurm.conf` in that second run.
fn beside_real_slurm() -> Option<String> {
    if std::env::var_os("SLURM_SANDBOX").is_some() {
        return std::env::var("SLURM_CONF").ok();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    needs_root();
    let mut again = Command::new(WITH_REAL_SLURM);
    again.arg(std::env::current_exe().unwrap()).args(["--exact", &test]);
    assert_has(&Ran::of(&mut again).ok(), "1 passed");
    None
}

fn on_slurm(slurm_conf: &str, settings: &str) -> Cluster {
    let mut cluster = Cluster::unstarted(&format!(
        "kill_grace = '1s'\n[local_worker]\nenabled = false\n[[provisioner]]\nname = 'hpc'\ncpus = 4\n\
         time = '10m'\nlog_dir = '.'\nretry_delay = '200ms'\ncheck_interval = '200ms'\n{settings}"
    ));
    cluster.variables.push(("SLURM_CONF", slurm_conf.into()));
    cluster.start_controller();
    cluster
}

fn slurm(arguments: &str) -> Vec<String> {
    Ran::of(Command::new("sh").args(["-c", arguments])).ok().lines().map(Into::into).collect()
}

#[test]
fn an_empty_cluster_runs_5000_tasks_on_workers_from_slurm_and_gives_them_back() {
    let Some(conf) = beside_real_slurm() else { return };
    // Slurm has room for two, so the third waits in its queue and must be withdrawn.
    let mut cluster =
        on_slurm(&conf, "sbatch = ['--partition=normal']\nmax_workers = 3\nidle_timeout = '2s'");
    let script = format!("{}; echo $XCE_ARRAY_INDEX >> ran", gate("go"));
    let job = cluster.submit("--array 1-5000 --stdout none", &script);
    until("two run and one waits", || {
        slurm("squeue -h -o %T -S i") == ["RUNNING", "RUNNING", "PENDING"]
    });
    until("both have joined", || cluster.rows("hosts").len() == 2);
    cluster.crash_and_restart();
    cluster.touch("go");
    cluster.done(job);
    let mut ran: Vec<u32> = cluster.lines("ran").iter().map(|it| it.parse().unwrap()).collect();
    ran.sort();
    assert_eq!(ran, Vec::from_iter(1..=5000));

    until("Slurm has nothing left", || slurm("squeue -h").is_empty());
    until("the hosts are forgotten", || cluster.rows("hosts").is_empty());
    let ended = slurm("squeue -h -t all -o %T -S i");
    assert_eq!((ended.len(), &ended[..2]), (3, &["COMPLETED".to_owned(), "COMPLETED".into()][..]));
}

#[test]
fn slurms_refusals_time_limits_and_cancellations_reach_the_jobs() {
    let Some(conf) = beside_real_slurm() else { return };
    let cluster = on_slurm(&conf, "sbatch = ['--partition=nowhere']\nmax_workers = 1");
    let user = cluster.as_user("nobody");
    let submit = |options: &str| -> u64 {
        let script = format!("'echo $XCE_HOST >> ran; {}'", gate("go"));
        cluster.ok(&format!("{user} submit {options} -- sh -c {script}")).trim().parse().unwrap()
    };
    let job = submit("");
    waits_for(&cluster, job, "invalid partition specified: nowhere");

    let change = |old: &str, new: &str| {
        cluster.write("controller.conf", cluster.read("controller.conf").replace(old, new));
        cluster.ok("reload");
    };
    change("'--partition=nowhere']", "'--time=3']\nsetup = 'no-such-module'");
    waits_for(&cluster, job, "no-such-module: not found");
    // The worker must serve a user who cannot reach the build folder.
    std::fs::copy(env!("CARGO_BIN_EXE_xce-worker"), cluster.path("worker")).unwrap();
    change("setup = 'no-such-module'", &format!("program = {:?}", cluster.path("worker")));
    cluster.wait_for_lines("ran", 1);
    assert_eq!(slurm("squeue -h -t running -o %u"), ["nobody"]);
    // Slurm has granted three minutes of the ten.
    let long = submit("--time 5m");
    waits_for(&cluster, long, "for jobs, where `time` promises 8m57s");
    cluster.ok(&format!("cancel {long}"));

    slurm("scancel --user nobody");
    let hosts = cluster.wait_for_lines("ran", 2);
    assert_ne!(hosts[0], hosts[1]);
    cluster.touch("go");
    cluster.done(job);
}
