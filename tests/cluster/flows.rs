//! Workflows: their files, their graphs, and how a run is driven and shown.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cluster, Group, Ran, assert_has, gate, until};

/// A `[[step]]` that first adds its name to the file `log`. Paths are parted by spaces.
pub fn step(name: &str, command: &str, inputs: &str, outputs: &str) -> String {
    let [inputs, outputs] = [inputs, outputs].map(|paths| Vec::from_iter(paths.split_whitespace()));
    let run = format!("run = '''echo {name} >> log; {command} '''");
    format!("\n[[step]]\nname = '{name}'\n{run}\ninputs = {inputs:?}\noutputs = {outputs:?}\n")
}

pub fn flow(cluster: &Cluster, steps: impl IntoIterator<Item = String>) {
    cluster.write("f.toml", String::from_iter(steps));
}

/// Runs `f.toml`, and returns the steps whose commands ran.
#[track_caller]
pub fn ran(cluster: &Cluster, options: &str) -> Vec<String> {
    cluster.write("log", "");
    cluster.ok(&format!("flow run f.toml {options}"));
    cluster.lines("log")
}

pub fn states(run: &Value) -> Vec<String> {
    let steps = run["steps"].as_array().unwrap().iter();
    steps.map(|step| ["name", "state"].map(|it| step[it].as_str().unwrap()).join(" ")).collect()
}

#[test]
fn a_detached_run_goes_on_through_a_crash_of_the_controller() {
    let mut cluster = Cluster::with_cpus(2, "");
    flow(
        &cluster,
        [
            step("join", "cat slow quick > all", "slow quick", "all"),
            step("slow", &format!("{}; cp a slow", gate("go")), "a", "slow"),
            step("quick", "cp a quick", "a", "quick"),
            step("first", "echo a > a", "", "a") + "after = ['setup']",
            step("setup", "true", "", ""),
        ],
    );
    let id = cluster.ok("flow run f.toml --detach");
    let status = |cluster: &Cluster| cluster.json(&format!("flow status {id}"));
    let halfway = ["setup done", "first done", "slow running", "quick done", "join pending"];
    until("only one step runs", || states(&status(&cluster)) == halfway);
    cluster.crash_and_restart();
    cluster.touch("go");
    cluster.ok(&format!("flow wait {id}"));
    assert_eq!((cluster.read("all"), cluster.lines("log").len()), ("a\na\n".into(), 5));

    let run = status(&cluster);
    let steps = run["steps"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(steps.iter().map(|it| it["critical"] == true)),
        [true, true, true, false, true]
    );
    assert_eq!(steps[4]["ready_at"], steps[2]["ended_at"]);
    assert_eq!(
        cluster.job(5)["flow"],
        serde_json::json!({"id": 1, "name": "f", "steps": 5, "after": [3, 4]})
    );
    assert_eq!(ran(&cluster, ""), [""; 0]);
    let edges = "\"setup\" -> \"first\" [style=dashed];\n  \"slow\";\n  \"first\" -> \"slow\";";
    assert_has(&cluster.ok("flow graph f.toml"), edges);
}

#[test]
fn a_run_and_its_client_go_on_under_a_new_leader() {
    let mut group = Group::start("");
    let _workers = ["a", "b"].map(|name| group.worker(name, "--cpus 1"));
    let wide = step("wide", &format!("{}; echo $XCE_HOSTS > a", gate("go")), "", "a") + "nodes = 2";
    flow(&group, [wide, step("next", "cp a b", "a", "b")]);
    let mut client = group.daemon("xcectl", "flow run f.toml");
    group.wait_for_lines("log", 1);
    group.kill_leader();
    group.touch("go");
    assert!(client.wait().success(), "{}", client.log());
    assert_eq!(group.lines("log"), ["wide", "next"]);
    assert!(["a", "b"].iter().all(|host| group.read("b").contains(host)));
    assert_eq!(ran(&group, ""), [""; 0]);
}

#[test]
fn a_failure_stops_what_has_not_started_unless_the_run_keeps_going() {
    let cluster = Cluster::with_cpus(1, "");
    let noise = "seq 100 >&2; printf '<i>\\033[2J' >&2; echo chatter";
    flow(
        &cluster,
        [
            step("bad", &format!("{noise}; test -e fixed || exit 3; touch a"), "", "a"),
            step("needy", "cp a b", "a", "b"),
            step("apart", "touch c", "", "c"),
        ],
    );
    let said = cluster.fails("flow run f.toml --report r.html");
    for part in [
        "step bad failed: exited with code 3",
        "host:    local",
        "command: echo bad",
        "| 100\n      | <i>\\u{1b}[2J\n",
    ] {
        assert_has(&said, part);
    }
    assert!(!said.contains("| 50\n") && !said.contains("| chatter"), "{said}");
    assert_eq!(
        states(&cluster.json("flow status 2")),
        ["bad failed", "needy cancelled", "apart cancelled"]
    );
    let page = cluster.read("r.html");
    assert!(page.contains("100\n&lt;i&gt;") && page == cluster.ok("flow report 1"), "{page}");

    assert_has(&cluster.fails("flow run f.toml --keep-going"), "1 ran, 1 failed, 1 cancelled");
    cluster.touch("fixed");
    assert_eq!(ran(&cluster, ""), ["bad", "needy"]);
}

#[test]
fn ctrl_c_cancels_a_run_and_a_killed_client_does_not() {
    let cluster = Cluster::with_cpus(1, "");
    flow(
        &cluster,
        [
            step("wait", &format!("touch a; {}", gate("go")), "", "a"),
            step("next", "cp a b", "a", "b"),
        ],
    );
    let stop = |signal| {
        let mut client = cluster.daemon("xcectl", "flow run f.toml");
        until("the step has begun", || cluster.path("a").exists());
        client.signal(signal);
        client.wait().code()
    };
    assert_eq!(stop(Signal::INT), Some(130));
    assert!(!cluster.path("a").exists());
    assert_eq!(states(&cluster.json("flow status 1")), ["wait cancelled", "next cancelled"]);
    stop(Signal::KILL);
    assert_has(
        &cluster.fails(&format!("flow cancel 3 {}", cluster.as_user("other"))),
        "belongs to",
    );
    cluster.touch("go");
    cluster.done(4);
}

#[test]
fn a_step_that_cannot_start_says_why_and_one_that_is_refused_submits_nothing() {
    let cluster = Cluster::with_cpus(1, "");
    let write = |option| {
        flow(&cluster, [step("small", "touch a", "", "a"), step("big", "true", "a", "") + option])
    };
    write("queue = 'nosuch'");
    assert_has(&cluster.fails("flow run f.toml"), "nosuch");
    assert_eq!(cluster.rows("jobs --all").len(), 0);
    write("cpus = 64");
    let mut client = cluster.daemon("xcectl", "flow run f.toml");
    client.wait_for_log("step big is waiting: ");
    cluster.ok("flow cancel 1");
    assert_eq!(client.wait().code(), Some(1));
}

#[test]
fn a_fan_out_keeps_each_name_one_word_in_a_file_saved_on_windows() {
    let cluster = Cluster::with_cpus(2, "");
    let folder = "my [big] 100% projét";
    std::fs::create_dir_all(cluster.path(folder).join("in put")).unwrap();
    let names =
        ["$(touch hacked)", "*", "-n", "a b", "it's \"é\"", "line\nend; touch hacked", "{item}"];
    names.iter().for_each(|name| cluster.write(&format!("{folder}/in put/{name}.txt"), name));
    let text = r#"
        [[step]]
        name = "copy"
        each = "in put/*.txt"
        run = """
        cat {item} > {outputs}
        printf '|%s|' "{stem}" >> 'out/{stem}.copy'
        """
        outputs = ["out/{stem}.copy"]

        [[step]]
        name = "all"
        inputs = ["./out/*.copy"]
        run = "cat {inputs}"
        stdout = "tous été"
        outputs = ["tous été"]
    "#;
    let file = format!("{folder}/f.toml");
    let run = || cluster.json(&format!("flow run '{file}'"));
    cluster.write(&file, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(run()["counts"]["done"], names.len() + 1);
    assert_eq!(
        cluster.read(&format!("{folder}/tous été")),
        names.map(|name| format!("{name}|{name}|")).concat()
    );
    assert!(!cluster.path(folder).join("hacked").exists());

    cluster.write(&file, text);
    assert_eq!(run()["up_to_date"], names.len() + 1);
    cluster.write(&format!("{folder}/in put/new.txt"), "");
    assert_eq!(states(&run()), ["copy[in put/new.txt] done", "all done"]);
}

#[test]
fn lists_ranges_folders_and_the_outputs_of_a_fan_out_feed_further_steps() {
    let cluster = Cluster::with_cpus(2, "");
    let long = "x".repeat(240);
    flow(
        &cluster,
        [
            // Together their paths are too long for one argument of `sh -c`.
            step("number", "echo {item} > {outputs}", "", &format!("{long}/{long}/{{item}}.n"))
                + "each = '1-300'",
            step(
                "sum",
                "cat {inputs} > all; awk '{s += $1} END {print s}' all > sum",
                "",
                "sum all",
            ) + "gather = ['number']",
            step("word", "printf $W > {outputs}", "", "w/{item}.w")
                + "each = ['b', 7]\nenv = { W = '{item}' }",
            step("twice", "cat {item} {item} > {outputs}", "", "w/{stem}.2") + "each = 'w/*.w'",
            step("pack", "cat w/* > box/f", "w", "box/"),
            step("unpack", "cp box/f end", "box/f", "end"),
        ],
    );
    assert_eq!(ran(&cluster, "").len(), 307);
    assert_eq!([cluster.read("sum"), cluster.read("end")], ["45150\n", "777bbb"]);
    assert!(cluster.lines("all").into_iter().eq((1..=300).map(|it| it.to_string())));
    Ran::of(cluster.command("rm").args(["-r", "w", "box", "end"])).ok();
    assert_eq!(ran(&cluster, "--force 'word[b]'"), ["word"]);
    assert_eq!(cluster.read("end"), "777bbb");
}

#[test]
fn mistakes_are_refused_by_name_and_line_with_no_cluster() {
    let cluster = Cluster::unstarted("");
    // The first step's lines are 2 to 6, and the second's 8 to 12.
    let a = |inputs, outputs| step("a", "true", inputs, outputs);
    let b = |inputs, outputs| step("b", "true", inputs, outputs);
    #[rustfmt::skip]
    let cases = [
        (a("y", "x") + &b("x", "y"), ":3: there is a cycle: step a needs b (line 9), which needs a"),
        (a("", "") + "after = ['a']", ":3: there is a cycle: step a needs a"),
        (a("x", "x"), ":5: step a: its input x overlaps its output x"),
        (a("", "data") + &b("date", ""), ":11: step b: the input date does not exist"),
        (a("", "data") + &b("date", ""), "no step makes it; did you mean `data`?"),
        (a("*.csv", ""), ":5: step a: the input *.csv matches no file"),
        (a("", "x") + &b("", "./d/../x"), ":12: step b: the output x is also an output of step a"),
        (a("", "d/x") + &b("", "d/"), ":12: step b: the output d overlaps d/x, an output of step a"),
        (a("", "x") + "each = [1, 2]", "step a[2]: the output x is also an output of step a[1]"),
        (a("", "./"), ":6: step a: the output ./ would overwrite the workflow file"),
        (a("", "~/res.txt"), ":6: step a: the ~ in ~/res.txt is not expanded"),
        (a("", "") + &a("", ""), ":9: there is already a step a (line 3)"),
        (a("", "") + "ouputs = []", "f.toml:7: unknown key `ouputs`; did you mean `outputs`?"),
        (a("", "") + "after = ['c']", ":7: step a: there is no step c"),
        (a("", "") + "mem = 4", ":7: step a: mem: the size 4 has no unit"),
        (a("", "") + "array = '1-3'", ":7: a step cannot have `array`; use `each`"),
        (a("", "") + "each = '1-9999999'", "at most 25000 steps"),
        (a("", "{item}"), ":6: step a: {item} needs `each`"),
        (a("", "{stem}.o") + "each = '*.toml'" + &b("", "z.toml"), "an output of the later step b"),
        ("[[step]]\nname = 'a'".into(), ":2: step a has neither `run` nor `function`"),
        ("[step]\nname = 'a'".into(), ":1: write each step under [[step]]"),
        ("\n[[step]\n".into(), "f.toml:2: "),
        (String::new(), "f.toml has no [[step]]"),
    ];
    for (text, message) in cases {
        cluster.write("f.toml", text);
        let refused = cluster.run("flow run f.toml");
        assert_has(&refused.stderr, message);
        assert_eq!(refused.code, Some(2));
    }
    assert!(!cluster.path("log").exists() && !cluster.path(".xce-cache").exists());
}

#[test]
fn a_link_does_not_hide_that_two_paths_are_one() {
    let cluster = Cluster::with_cpus(1, "");
    std::fs::create_dir(cluster.path("data")).unwrap();
    cluster.write("data/raw", "precious");
    for (target, link) in [("data", "lnk"), ("data/raw", "alias"), (".", "here")] {
        std::os::unix::fs::symlink(target, cluster.path(link)).unwrap();
    }
    for (inputs, outputs, message) in [
        ("lnk/raw", "data/raw", "its input lnk/raw overlaps its output data/raw"),
        ("data/raw", "lnk/raw", "its input data/raw overlaps its output lnk/raw"),
        ("lnk", "data/raw", "its input lnk overlaps"),
        ("alias", "data/", "its input alias overlaps"),
        ("", "data/new/x lnk/new/x", "the output lnk/new/x overlaps data/new/x"),
        ("", "here/f.toml", "would overwrite the workflow file"),
    ] {
        flow(&cluster, [step("a", "true", inputs, outputs)]);
        assert_has(&cluster.fails("flow run f.toml"), message);
    }
    assert_eq!(cluster.read("data/raw"), "precious");
    flow(
        &cluster,
        [step("use", "cp lnk/x y", "lnk/x", "y"), step("make", "touch data/x", "", "data/x")],
    );
    assert_eq!(ran(&cluster, ""), ["make", "use"]);
}

#[test]
fn a_range_keeps_its_padding() {
    let cluster = Cluster::unstarted("");
    for (range, items) in [("08-10", ["08", "09", "10"]), ("0-10:05", ["0", "5", "10"])] {
        flow(&cluster, [step("a", "true", "", "") + &format!("each = '{range}'")]);
        let rows = cluster.rows("flow run f.toml --dry-run");
        let names = Vec::from_iter(rows.iter().map(|row| row["step"].as_str().unwrap()));
        assert_eq!(names, items.map(|item| format!("a[{item}]")));
    }
}

#[test]
fn a_report_that_cannot_be_written_is_refused_before_the_run() {
    let cluster = Cluster::with_cpus(1, "");
    flow(&cluster, [step("a", "touch out/a", "", "out/a")]);
    for path in ["nodir/r.html", ".", "f.toml/r.html"] {
        assert_has(&cluster.fails(&format!("flow run f.toml --report {path}")), "cannot write");
    }
    assert_eq!(ran(&cluster, "--report out/r.html"), ["a"]);
    assert_has(&cluster.read("out/r.html"), "Timeline");
}

#[test]
fn the_demo_runs() {
    let cluster = Cluster::with_cpus(2, "");
    let demo = Ran::of(
        cluster.command("sh").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/demo-flow.sh")),
    );
    assert_has(&demo.stderr, "words has nothing to run");
    assert_has(&demo.stderr, "1 ran, 2 cached");
    demo.ok();
}
