//! Submitting and running jobs, and seeing what became of them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};
use xce_model::job::{JobOption, JobScript, JobSpec, parse_option};

use crate::harness::{Cluster, Ran, assert_has, gate, until};
use crate::scenario::client;

fn ids(rows: &[Value]) -> Vec<u64> {
    rows.iter().map(|row| row["id"].as_u64().unwrap()).collect()
}

#[test]
fn a_job_runs_with_its_submitters_folder_and_variables_and_its_own() {
    let cluster = Cluster::with_cpus(2, "");
    let script = "echo $PWD $GREETING $EXTRA $XCE_JOB_ID [$XCE_ARRAY_INDEX] $XCE_ATTEMPT $XCE_CPUS $XCE_HOST; echo oops >&2";
    let mut submit = cluster.xcectl("submit --name hello --cpus 2 --env EXTRA=there -- sh -c");
    assert_eq!(
        Ran::of(submit.arg(script).env("GREETING", "hi").env("XCE_ARRAY_INDEX", "9")).ok(),
        "1\n"
    );

    let job = cluster.done(1);
    let folder = cluster.path("").canonicalize().unwrap();
    assert_eq!(
        cluster.read("xce-1.out"),
        format!("{} hi there 1 [] 1 2 local\noops\n", folder.display())
    );
    let expected = json!({"id": 1, "index": null, "name": "hello", "queue": "normal", "exit_code": 0, "signal": null,
                          "attempt": 1, "hosts": ["local"], "counts": null});
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(field, value)| assert_eq!(&job[field], value, "{field}"));
    let times = ["submitted_at", "started_at", "ended_at"]
        .map(|field| job[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert!(times.is_sorted(), "{times:?}");
}

#[test]
fn jobs_start_by_priority_and_then_by_submission() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.wait_for_state(cluster.submit("--name blocker", &gate("go")), "running");
    let jobs = [("a", 0), ("b", 5), ("c", -1), ("d", 5), ("e", 0)];
    let ids = jobs.map(|(name, priority)| {
        cluster.submit(&format!("--priority {priority}"), &format!("echo {name} >> order"))
    });
    cluster.touch("go");
    ids.iter().for_each(|id| drop(cluster.done(id)));
    assert_eq!(cluster.lines("order"), ["b", "d", "a", "e", "c"]);
}

#[test]
fn short_elements_that_are_sent_ahead_keep_their_order() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.done(cluster.submit("--array 1-400 --stdout none", "echo $XCE_ARRAY_INDEX >> order"));
    assert_eq!(cluster.lines("order"), Vec::from_iter((1..=400).map(|index| index.to_string())));
}

#[test]
fn cpus_and_memory_bound_what_runs_at_once() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("n1", "--cpus 4 --mem 1G");
    for (options, running) in [("--cpus 2", 2), ("--mem 300M", 3), ("", 4)] {
        let id = cluster.submit(&format!("--array 1-6 {options}"), "sleep 600");
        let job = cluster.wait_for_state(id, "running");
        assert_eq!(
            (&job["counts"]["running"], &job["counts"]["pending"]),
            (&running.into(), &(6 - running).into())
        );
        cluster.ok(&format!("cancel {id}"));
        assert_eq!(cluster.ended(id)["counts"]["cancelled"], 6);
        assert_eq!(cluster.host("n1")["cpus_used"], 0);
    }
}

#[test]
fn an_array_is_one_row_with_the_highest_code() {
    let cluster = Cluster::with_cpus(2, "");
    let id =
        cluster.submit("--array 0-6:2,3", "echo element $XCE_ARRAY_INDEX; exit $XCE_ARRAY_INDEX");
    let job = cluster.ended(id);
    assert_eq!((&job["state"], &job["exit_code"]), (&"failed".into(), &6.into()));
    assert_eq!((&job["counts"]["done"], &job["counts"]["failed"]), (&1.into(), &4.into()));
    assert_eq!(cluster.rows("jobs").len(), 1);
    let elements = cluster.rows("jobs --elements");
    assert_eq!(
        Value::from_iter(elements.iter().map(|row| row["exit_code"].clone())),
        json!([0, 2, 3, 4, 6])
    );
    assert_eq!(cluster.read("xce-1_3.out"), "element 3\n");
    assert_eq!(cluster.ok("logs 1_4"), "element 4\n");
    assert_eq!([cluster.run("wait 1_0").code, cluster.run("wait 1_2").code], [Some(0), Some(1)]);
    assert_has(&cluster.fails("show 1_1"), "there is no job 1_1");
}

#[test]
fn wait_tells_done_from_failed_from_too_slow() {
    let cluster = Cluster::with_cpus(2, "");
    let [good, killed, held] = [("", "true"), ("", "kill -KILL $$"), ("--hold", "true")]
        .map(|(o, s)| cluster.submit(o, s));
    assert_eq!(cluster.run(&format!("wait {good}")).code, Some(0));
    assert_eq!(cluster.run(&format!("wait {good} {killed}")).code, Some(1));
    assert_eq!(cluster.run(&format!("wait --timeout 50ms {held}")).code, Some(124));
    assert_has(&cluster.fails("wait 99"), "there is no job 99");
    assert_eq!(cluster.run("wait twelve").code, Some(2));
    let job = cluster.job(killed);
    assert_eq!(
        (&job["exit_code"], &job["signal"], &job["reason"]["code"]),
        (&Value::Null, &9.into(), &"signal".into())
    );
}

#[test]
fn wait_draws_a_progress_bar_on_a_terminal_only() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("--array 1-4", &format!("[ $XCE_ARRAY_INDEX = 1 ] || {}", gate("go")));
    let mut script = cluster.command("script");
    script.env("TERM", "xterm").args([
        "-qefc",
        &format!("stty cols 100; xcectl wait {id}"),
        "/dev/null",
    ]);
    let mut terminal = crate::harness::Daemon::spawn(&mut script, &cluster.path(""));
    terminal.wait_for_log("1/4");
    let mut piped = cluster.daemon("xcectl", &format!("wait {id}"));
    cluster.touch("go");
    assert!(terminal.wait().success() && piped.wait().success());
    assert_eq!(piped.log(), "");
}

#[test]
fn a_script_is_copied_and_its_directives_yield_to_the_command_line() {
    let cluster = Cluster::with_cpus(2, "");
    let clean = "#!/bin/bash\n#XCE --name from-script --cpus 2\n#XCE --hold\necho \"${BASH_VERSION:+bash} $1 $XCE_CPUS\"\n";
    for saved in [clean.into(), format!("\u{feff}{}", clean.replace('\n', "\r\n"))] {
        cluster.write("job.sh", saved);
        let id = cluster.ok("submit --cpus 1 job.sh --not-ours");
        cluster.write("job.sh", "exit 1");
        cluster.ok(&format!("release {id}"));
        assert_eq!(cluster.done(id.trim())["name"], "from-script");
        assert_eq!(cluster.ok(&format!("logs {id}")), "bash --not-ours 1\n");
    }
    cluster.write("job.sh", "#!/bin/sh\n\n#XCE --mem 4\n");
    assert_has(&cluster.fails("submit job.sh"), "job.sh:3: --mem: the size 4 has no unit");
}

#[test]
fn odd_bytes_reach_the_job_exactly_and_never_the_terminal() {
    let cluster = Cluster::with_cpus(1, "");
    let odd = OsStr::from_bytes(b"\xff\xfe \x1b[2J\x1b]0;x\x07 \xc2\x9b\n'\"");
    std::fs::create_dir(cluster.path(odd)).unwrap();
    let mut submit = cluster.xcectl("submit --wait --stdout ../out --name");
    submit.arg(odd).arg("--comment").arg(odd).args([
        "--",
        "sh",
        "-c",
        "printf '%s|%s|%s' \"$0\" \"$ODD\" \"${PWD##*/}\"",
    ]);
    Ran::of(submit.arg(odd).env("ODD", odd).current_dir(cluster.path(odd))).ok();
    assert_eq!(std::fs::read(cluster.path("out")).unwrap(), [odd.as_bytes(); 3].join(&b'|'));

    Ran::of(cluster.xcectl("submit --").arg(odd)).ok();
    cluster.ended(2);
    Ran::of(cluster.xcectl("host close local --reason").arg("\x1b[2J")).ok();
    for command in ["jobs", "show 1", "show 2", "why 2", "wait 2", "hosts", "events"] {
        for format in ["", "--json"] {
            let output = cluster.xcectl(&format!("{command} {format}")).output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(
                !text.is_empty() && !text.contains(|c: char| c.is_control() && c != '\n'),
                "{command}: {text:?}"
            );
        }
    }
    assert_eq!(cluster.job(1)["name"], *odd.to_string_lossy());
}

#[test]
fn an_output_folder_is_made_and_a_failed_launch_names_the_path_and_the_error() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.done(
        cluster.submit("--stdout new/dir/%j.out --stderr new/%x.err", "echo out; echo err >&2"),
    );
    assert_eq!([cluster.read("new/dir/1.out"), cluster.read("new/sh.err")], ["out\n", "err\n"]);

    cluster.touch("file");
    for (arguments, path, error) in [
        ("--stdout file/out -- true", "file", "Not a directory"),
        ("--stdout /proc/version/x -- true", "/proc/version", "Not a directory"),
        ("-- no-such-program", "no-such-program", "No such file or directory"),
        ("-- ./file", "./file", "Permission denied"),
        (
            "--cwd /no/such/folder --stdout none -- true",
            "/no/such/folder",
            "No such file or directory",
        ),
    ] {
        let job = cluster.ended(cluster.ok(&format!("submit {arguments}")).trim());
        assert_eq!(
            (&job["state"], &job["reason"]["code"]),
            (&"failed".into(), &"launch_failed".into()),
            "{job:#}"
        );
        [path, error]
            .into_iter()
            .for_each(|part| assert_has(job["reason"]["text"].as_str().unwrap(), part));
    }
    assert_eq!(cluster.host("local")["state"], "ok");
}

#[test]
fn short_jobs_that_follow_each_other_run_their_own_script_in_an_empty_tmpdir() {
    let cluster = Cluster::with_cpus(1, "");
    let job = |number: u32| {
        let litter = if number.is_multiple_of(7) { ": > $TMPDIR/file" } else { "" };
        let text =
            format!("test -O $TMPDIR -a ! -e $TMPDIR/file && echo {number} >> ran\n{litter}");
        let mut job = match number % 5 {
            0 | 1 => JobSpec::script(JobScript::read("job", text.as_bytes()).unwrap(), ["job"]),
            _ => JobSpec::command(["/bin/sh", "-c", &text]),
        }
        .unwrap();
        // Namesakes are sent ahead.
        let folder = cluster.path("");
        let options = [("name", "same"), ("stdout", "none"), ("cwd", folder.to_str().unwrap())];
        job.options
            .extend(options.map(|(name, it)| parse_option(name, Some(it.as_bytes())).unwrap()));
        job
    };
    let client = client(&cluster, "state/admin.access");
    cluster.done(client.submit((0..200).map(job).collect()).wait().unwrap().ids[199]);
    assert_eq!(cluster.lines("ran"), Vec::from_iter((0..200).map(|number| number.to_string())));
}

#[test]
fn listings_filter_and_page_over_memory_and_history() {
    let cluster = Cluster::without_workers("");
    let client = client(&cluster, "state/admin.access");
    let named = |name: &str| {
        let mut job = JobSpec::command([name]).unwrap();
        job.options.set(JobOption::Hold);
        job
    };
    client.submit(vec![named("old"); 1200]).wait().unwrap();
    client.submit(vec![named("live"); 3]).wait().unwrap();
    client.submit(vec![named("new"); 10_000]).wait().unwrap();
    cluster.ok("cancel --name old");
    cluster.ok("cancel --name new");
    until("the oldest have left memory", || cluster.rows("jobs --name old").is_empty());

    assert_eq!(ids(&cluster.rows("jobs --all")), Vec::from_iter(1..=11_203));
    assert_eq!(
        ids(&cluster.rows("jobs --all --name old --limit 1100")),
        Vec::from_iter(101..=1200)
    );
    assert_eq!(ids(&cluster.rows("jobs --all --state held")), [1201, 1202, 1203]);
    assert_eq!(ids(&cluster.rows("jobs 1202 7")), [7, 1202]);
    assert!(cluster.rows("jobs --all --user nobody-at-all").is_empty());
    assert_eq!(cluster.job(7)["state"], "cancelled");

    let array = cluster.submit("--array 1-2500 --hold", "true");
    let elements = cluster.rows(&format!("jobs {array} --elements"));
    assert!(elements.iter().map(|row| row["index"].as_u64().unwrap()).eq(1..=2500));
}

#[test]
fn events_tell_a_jobs_life_in_order() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.ended(cluster.submit("", "exit 3"));
    let events: Vec<Value> = cluster
        .ok("events --json")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let of_job: Vec<_> = events.iter().filter(|event| event["id"] == 1).collect();
    assert_eq!(
        Value::from_iter(of_job.iter().map(|event| event["kind"].clone())),
        json!(["submitted", "started", "ended"])
    );
    assert_eq!(of_job[2]["exit_code"], 3);
}

#[test]
fn suspending_an_array_of_short_elements_stops_all_of_it() {
    let cluster = Cluster::with_cpus(2, "");
    let id = cluster.submit("--array 1-1000000 --stdout none", "echo >> runs");
    cluster.wait_for_lines("runs", 200);
    until("some element is there to suspend", || {
        cluster.run(&format!("suspend {id}")).code == Some(0)
    });
    let reason = || cluster.job(format!("{id}_1000000"))["reason"]["code"].clone();
    assert_eq!(reason(), "suspended");
    until("nothing runs", || cluster.job(id)["counts"]["running"] == 0);

    cluster.ok(&format!("resume {id}"));
    cluster.wait_for_lines("runs", cluster.lines("runs").len() + 200);
    assert_ne!(reason(), "suspended");
}

#[test]
fn a_job_says_that_it_is_being_stopped_and_is_not_continued_behind_our_back() {
    let cluster = Cluster::with_cpus(1, "kill_grace = '10m'");
    let id = cluster.submit("", &format!("trap '' TERM; echo >> ready; {}", gate("go")));
    cluster.wait_for_lines("ready", 1);
    cluster.ok(&format!("suspend {id}"));
    assert_has(&cluster.fails(&format!("signal CONT {id}")), "use `resume`");
    cluster.ok(&format!("resume {id}"));
    cluster.ok(&format!("cancel {id}"));
    until("it says so", || cluster.rows("jobs")[0]["reason"]["code"] == "stopping");
    assert_has(&cluster.fails(&format!("suspend {id}")), "is being stopped");
    cluster.touch("go");
    assert_eq!(cluster.ended(id)["state"], "cancelled");
}
