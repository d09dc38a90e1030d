//! What real pipelines need: sample sheets, products, captures, groups, stages, parameters, targets
//! and adoption.

use std::fs;

use crate::flow_cache::{assert_idle, plan};
use crate::flows::{flow, ran, states, step};
use crate::harness::{Cluster, Ran, assert_has, gate, until};

fn step_names(cluster: &Cluster, options: &str) -> Vec<String> {
    let rows = cluster.rows(&format!("flow run f.toml --dry-run {options}"));
    rows.iter().map(|row| row["step"].as_str().unwrap().into()).collect()
}

/// `split` makes a chunk of each line of `A.in` and `B.in`, which are doubled and merged again.
fn write_scatter(cluster: &Cluster, before_split: &str, more: &str) {
    flow(
        cluster,
        [
            step(
                "split",
                &format!("{before_split} split -l1 {{item}} {{output}}/"),
                "",
                "chunks/{s}/",
            ) + "each = '{s}.in'",
            step("double", "cat {item} {item} > {output}", "", "two/{s}.{c}")
                + "each = 'chunks/{s}/{c}'",
            step("merge", "cat {inputs} > {output}", "", "{s}.out") + "gather = 'double'\nby = 's'",
            step("count", "cat {inputs} | wc -l > n", "chunks/*/*", "n"),
            more.into(),
        ],
    );
}

#[test]
fn the_example_runs_as_its_comments_say() {
    let cluster = Cluster::with_cpus(2, "");
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/flow/kmers/.");
    Ran::of(cluster.command("cp").args(["-r", example, "."])).ok();
    let run = |arguments: &str| cluster.json(&format!("flow run kmers.toml {arguments}"));
    assert_eq!(
        states(&run("trim")),
        ["trim[liver,L1] done", "trim[liver,L2] done", "trim[heart,L1] done"]
    );
    run("kmers/liver.3.tsv");
    assert!(
        cluster.path("kmers/liver.3.tsv").exists() && !cluster.path("kmers/heart.3.tsv").exists()
    );

    let check = |sample: &str, k: usize, least: usize| {
        let mut expected = std::collections::BTreeMap::<String, usize>::new();
        for file in fs::read_dir(cluster.path("reads")).unwrap().flatten() {
            let (name, text) = (file.file_name(), fs::read_to_string(file.path()).unwrap());
            let reads = text.lines().skip(1).step_by(4).filter(|read| read.len() >= least);
            for read in reads.filter(|_| name.to_str().unwrap().starts_with(sample)) {
                for at in 0..=read.len() - k {
                    *expected.entry(read[at..at + k].into()).or_default() += 1;
                }
            }
        }
        let mut found = cluster.lines(&format!("kmers/{sample}.{k}.tsv"));
        found.sort();
        assert_eq!(
            found,
            Vec::from_iter(expected.iter().map(|(kmer, count)| format!("{kmer}\t{count}")))
        );
    };
    run("");
    check("liver", 3, 8);
    check("heart", 4, 8);
    assert_eq!(cluster.lines("summary.tsv").len(), 5);
    assert!(run("")["id"].is_null());
    run("--set k=2,5 --set min_length=10");
    check("liver", 5, 10);

    fs::remove_dir_all(cluster.path(".xce-cache")).unwrap();
    let adopted = run("--adopt --set k=2,5 --set min_length=10");
    assert!(adopted["id"].is_null() && adopted["adopted"].as_u64() > Some(10), "{adopted:#}");
}

#[test]
fn each_reads_sheets_products_and_captures() {
    let cluster = Cluster::unstarted("");
    cluster.write(
        "s.csv",
        "\u{feff}Run 7;;\r\nSample ID;Lane;Type\r\nA;1;x\r\nA;2;x\r\n;;\r\nB;1;y\r\n",
    );
    for name in ["A_1_R1.fq", "A_1_R2.fq", "B_x_R1.fq", "B_x_R2.fq"] {
        cluster.touch(name);
    }
    for (each, output, names) in [
        ("'s.csv'", "{sample_id}.{Lane}", "A,1 A,2 B,1"),
        ("{ sample_id = 's.csv', k = '8-9' }", "{sample_id}.{type}.{k}", "A,8 A,9 B,8 B,9"),
        ("{ type = 's.csv', lane = 's.csv' }", "{type}.{lane}", "x,1 x,2 y,1"),
        ("{ a = ['p', 'q'], b = [1] }", "{a}{b}", "p,1 q,1"),
        ("'{s}_R1.fq'", "{s}.bam", "A_1 B_x"),
        ("{ s = '{s}_{l}_R?.fq' }", "{s}.bam", "A B"),
        ("{ r = '*_R2.fq' }", "{r.stem}.bam", "A_1_R2.fq B_x_R2.fq"),
    ] {
        flow(&cluster, [step("a", "true", "", output) + &format!("each = {each}")]);
        assert_eq!(
            step_names(&cluster, ""),
            Vec::from_iter(names.split(' ').map(|it| format!("a[{it}]"))),
            "{each}"
        );
    }
    cluster.write("gaps.csv", "sample,r2\nA,x\nB,\n");
    for (each, output, message) in [
        ("'s.csv'", "{sample_id}", "is also an output of step a[A] (line 6) (the row is s.csv:4)"),
        (
            "'s.csv'",
            "{sample_id}.{lanes}",
            "has no column lanes, but sample_id, lane, type; did you mean `lane`?",
        ),
        (
            "{ sample_id = 's.csv' }",
            "{sample_id}.{lane}",
            "{lane}: it has several values for one sample_id",
        ),
        (
            "'gaps.csv'",
            "{sample}.{r2}",
            "{r2} is empty, and so cannot be in a path (the row is gaps.csv:3)",
        ),
        ("'t.csv'", "x", "t.csv is not a range, a glob or a sample sheet"),
    ] {
        flow(&cluster, [step("a", "true", "", output) + &format!("each = {each}")]);
        assert_has(&cluster.fails("flow run f.toml"), message);
    }
}

#[test]
fn steps_gather_by_sample_and_a_changed_row_reruns_only_its_own() {
    let cluster = Cluster::with_cpus(2, "");
    let sheet = "sample\tlane\tnote\nS1\t1\tit's $(x)\nS10\t1\t\nS1\t2\tb c\n";
    cluster.write("s.tsv", sheet);
    cluster.write(
        "f.toml",
        r#"
        [[step]]
        name = "align"
        each = "s.tsv"
        outputs = { bam = "{sample}.{lane}.bam", log = "{sample}.{lane}.log" }
        run = "echo {note} > {outputs.bam}; echo log > {outputs.log}"

        [[step]]
        name = "merge"
        gather = "align.bam"
        by = "sample"
        outputs = "{sample}.bam"
        run = "cat {inputs} > {output}"

        [[step]]
        name = "report"
        each = { sample = "s.tsv" }
        gather = ["align.log", "merge"]
        outputs = "{sample}.txt"
        run = "echo {inputs.merge} : {inputs.align.log} > {output}"
        "#,
    );
    cluster.ok("flow run f.toml");
    assert_eq!([cluster.read("S1.bam"), cluster.read("S10.bam")], ["it's $(x)\nb c\n", "\n"]);
    assert_eq!(cluster.read("S1.txt"), "S1.bam : S1.1.log S1.2.log\n");
    cluster.write("s.tsv", sheet.replace("S10\t1\t", "S10\t1\tnew"));
    assert_eq!(step_names(&cluster, "S10.txt"), ["align[S10,1]", "merge[S10]", "report[S10]"]);
    assert_eq!(states(&cluster.json("flow run f.toml")).len(), 3);
    let unnamed = step("x", "true", "", "") + "each = ['S1']\ngather = 'merge'";
    cluster.write("f.toml", cluster.read("f.toml") + &unnamed);
    assert_has(&cluster.fails("flow run f.toml"), "this would gather every sample");
}

#[test]
fn a_glob_is_read_after_the_step_that_makes_its_files_and_needs_no_client() {
    let mut cluster = Cluster::with_cpus(1, "");
    write_scatter(&cluster, &format!("{};", gate("go")), "");
    cluster.write("A.in", "1\n2\n");
    cluster.write("B.in", "x\n");
    assert_has(
        &plan(&cluster, "").join("\n"),
        "double[A,*]: plan: is planned once split[A] is done",
    );
    let id = cluster.ok("flow run f.toml --detach");
    // The run goes on with the file as it was.
    let text = cluster.read("f.toml");
    cluster.write("f.toml", "broken");
    cluster.crash_and_restart();
    cluster.touch("go");
    until("the last step has run", || cluster.read("n") == "3\n");
    cluster.ok(&format!("flow wait {id}"));
    assert_eq!([cluster.read("A.out"), cluster.read("B.out")], ["1\n1\n2\n2\n", "x\nx\n"]);
    let run = cluster.json("flow status 9");
    assert_eq!((run["id"].to_string(), states(&run).len()), (id.trim().into(), 9));
    assert_eq!(cluster.job(9)["flow"]["id"], run["id"]);

    cluster.write("f.toml", text);
    assert_idle(&cluster, "");
    for (lines, total) in [("1\n2\n3\n4\n", "5\n"), ("1\n", "2\n")] {
        cluster.write("A.in", lines);
        let steps = ran(&cluster, "");
        assert_eq!(steps.iter().filter(|it| *it == "double").count(), lines.len() / 4 / 2 * 2);
        assert_eq!((cluster.lines("A.out").len(), cluster.read("n")), (lines.len(), total.into()));
    }
    Ran::of(cluster.command("rm").args(["-r", "chunks", "two", "A.out"])).ok();
    assert_idle(&cluster, "");
    assert_eq!(cluster.read("A.out"), "1\n1\n");
}

#[test]
fn a_glob_waits_for_undeclared_files_and_a_step_can_make_the_sheet() {
    let cluster = Cluster::with_cpus(2, "");
    let split = "mkdir -p parts; split -l1 in parts/; touch done";
    for link in ["after = 'split'", "inputs = ['done']"] {
        let count = "\n[[step]]\nname = 'count'\neach = 'parts/*'\noutputs = 'c/{stem}'\nrun = 'cp {item} {output}'\n";
        flow(
            &cluster,
            [
                step("split", split, "in", "done"),
                format!("{count}{link}"),
                step("sheet", "{ echo name; cat {inputs}; } > s.csv", "", "s.csv")
                    + "gather = 'count'",
                step("row", "echo {name} > {output}", "", "r/{name}") + "each = 's.csv'",
                step("all", "cat {inputs} > all", "r/*", "all"),
            ],
        );
        for lines in ["a\nb\n", "a\nb\nc\nd\n"] {
            cluster.write("in", lines);
            cluster.ok("flow run f.toml");
            assert_eq!(cluster.read("all"), lines, "{link}");
        }
        assert_idle(&cluster, "");
        Ran::of(cluster.command("rm").args(["-r", "parts", "c", "r", ".xce-cache"])).ok();
    }
}

#[test]
fn a_fan_out_over_a_fan_out_goes_on_from_steps_that_are_up_to_date() {
    let cluster = Cluster::with_cpus(2, "");
    flow(
        &cluster,
        [
            step("halve", "split -l2 in c/", "in", "c/"),
            step("split", "split -l1 {item} {output}/", "", "d/{p}/") + "each = 'c/{p}'",
            step("copy", "cp {item} {output}", "", "e/{p}.{q}") + "each = 'd/{p}/{q}'",
            step("all", "cat e/* > all", "", "all"),
        ],
    );
    for lines in ["1\n2\n3\n", "1\n", "1\n2\n3\n4\n5\n"] {
        cluster.write("in", lines);
        cluster.ok("flow run f.toml halve");
        cluster.ok("flow run f.toml");
        assert_eq!(cluster.read("all"), lines);
    }
}

#[test]
fn stages_overlap_and_a_failure_or_a_cancellation_reaches_them_all() {
    let cluster = Cluster::with_cpus(2, "");
    let slow = step("slow", &format!("{}; test -e fine; touch s", gate("go")), "", "s");
    write_scatter(&cluster, "", &(slow + &step("last", "cat {inputs} > last", "s A.out", "last")));
    for (lines, verb) in [("1\n", "cancel"), ("2\n", "fail")] {
        cluster.write("A.in", lines);
        let id = cluster.ok("flow run f.toml --detach");
        until("the second stage has run beside the first", || {
            cluster.read("A.out") == lines.repeat(2)
        });
        match verb {
            "cancel" => drop(cluster.ok(&format!("flow cancel {id}"))),
            _ => cluster.touch("go"),
        }
        cluster.fails(&format!("flow wait {id}"));
        assert_eq!(
            states(&cluster.json(&format!("flow status {id}"))).last().unwrap(),
            "last cancelled"
        );
    }
}

#[test]
fn a_run_that_keeps_going_fans_out_over_the_samples_that_did_not_fail() {
    let cluster = Cluster::with_cpus(1, "");
    write_scatter(&cluster, "grep -q good {item};", "");
    cluster.write("A.in", "bad\n");
    cluster.write("B.in", "good\n");
    cluster.fails("flow run f.toml");
    assert!(!cluster.path("B.out").exists());
    cluster.fails("flow run f.toml --keep-going");
    assert_eq!(cluster.read("B.out"), "good\ngood\n");
    assert!(!cluster.path("A.out").exists() && !cluster.path("n").exists());
}

#[test]
fn parameters_and_targets_choose_what_runs() {
    let cluster = Cluster::with_cpus(1, "");
    flow(
        &cluster,
        [
            "[params]\nword = 'hi'\nfolder = 'out'\nnames = ['a', 'b']\nthreads = 1\n".into(),
            step("say", "echo {word} > {output}", "", "{folder}/{item}")
                + "each = '{names}'\ncpus = '{threads}'",
            step("other", "cp missing x", "missing", "x"),
        ],
    );
    assert_eq!(ran(&cluster, "out/b"), ["say"]);
    assert_eq!(ran(&cluster, "say --set 'word=a; b' --set names=c,d --set folder=new").len(), 2);
    assert_eq!(["out/a", "out/b", "new/d"].map(|it| cluster.read(it)), ["", "hi\n", "a; b\n"]);
    assert_eq!(step_names(&cluster, "out 'say[a]'"), ["say[a]", "say[b]"]);
    for (options, message) in [
        ("--set wrod=1", "did you mean `word`?"),
        ("--set word", "NAME=VALUE"),
        ("sya", "neither a step nor an output"),
        ("", "the input missing does not exist"),
    ] {
        assert_has(&cluster.fails(&format!("flow run f.toml {options}")), message);
    }
}

#[test]
fn existing_results_are_adopted_unless_they_are_known_to_be_outdated() {
    let cluster = Cluster::with_cpus(1, "");
    flow(
        &cluster,
        [
            step("a", "cp in a", "in", "a"),
            step("b", "cp a b", "a", "b"),
            step("c", "cp b c", "b", "c"),
        ],
    );
    for (name, text) in [("in", "1"), ("a", "by hand"), ("c", "stale")] {
        cluster.write(name, text);
    }
    assert_eq!(plan(&cluster, "--adopt")[0], "a: adopt: its outputs exist");
    assert_eq!(ran(&cluster, "--adopt"), ["b", "c"]);
    fs::remove_file(cluster.path("a")).unwrap();
    assert_idle(&cluster, "");
    assert_eq!([cluster.read("a"), cluster.read("c")], ["by hand"; 2]);
    cluster.write("in", "2");
    assert_eq!(ran(&cluster, "--adopt"), ["a", "b", "c"]);
}

#[test]
fn steps_that_do_not_fit_in_one_submission_follow_in_the_next() {
    let cluster = Cluster::with_cpus(2, "");
    let command = format!("echo {{item}} > {{output}} # {}", "x".repeat(1 << 20));
    flow(
        &cluster,
        [
            step("big", &command, "", "o/{item}") + "each = '1-20'",
            step("all", "cat {inputs} > all", "o/*", "all"),
        ],
    );
    assert!(states(&cluster.json("flow run f.toml")).contains(&"plan[f] done".into()));
    assert_eq!(cluster.lines("all").len(), 20);
}
