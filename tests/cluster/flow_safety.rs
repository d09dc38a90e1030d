//! A workflow never takes a failure or a stale result for a success, and never destroys a file.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::flow_cache::{assert_idle, plan};
use crate::flows::{flow, ran, step};
use crate::harness::{Cluster, Ran, assert_has, gate, until};

/// A step that makes `out` by exactly this command.
fn only(cluster: &Cluster, command: &str, more: &str) {
    cluster.write(
        "f.toml",
        format!("[[step]]\nname = 'a'\noutputs = 'out'\nrun = '''{command}\n'''\n{more}"),
    );
}

/// The contents of the file that a run says it has set aside.
#[track_caller]
fn set_aside(cluster: &Cluster, said: &str, name: &str) -> String {
    let (_, notice) = said.split_once(&format!("moved {name}, ")).expect(said);
    let (_, place) = notice.lines().next().unwrap().split_once(" to ").unwrap();
    cluster.read(&format!("{place}/{name}"))
}

#[test]
fn any_failed_command_fails_the_step_and_is_named() {
    let cluster = Cluster::with_cpus(1, "");
    for (command, cause) in [
        ("gzip -dc f.toml | wc -l > out", "`gzip -dc f.toml` exited with code 1"),
        ("seq 3 |\n  grep 7 |\n  sort > out", "`grep 7` exited with code 1"),
        ("touch out\nls nothing\ntouch out", "`ls nothing` exited with code 2"),
        ("for n in 1 2; do ls $n; done 2> /dev/null; touch out", "`ls $n` exited with code 2"),
        ("echo $(ls nothing) > out", "`ls nothing` exited with code 2"),
        ("cat <(ls nothing) > out", "`ls nothing` exited with code 2"),
        ("echo > out; echo | tee >(sleep 0.2; ls nothing)", "`ls nothing` exited with code 2"),
        ("ls nothing > out & true & wait", "`ls nothing > out` exited with code 2"),
        ("ls nothing | cat > out &", "`ls nothing` exited with code 2"),
        ("ls nothing && true\ntouch out", "`ls nothing` exited with code 2"),
        ("ls nothing && true& touch out", "`ls nothing` exited with code 2"),
        ("ls nothing | grep . | gzip > x && mv x y; touch out", "`ls nothing` exited with code 2"),
        ("[[ -e f.toml && 1 ]] && ls nothing && :; touch out", "`ls nothing` exited with code 2"),
        ("ls nothing && for n in 1; do :; done; touch out", "`ls nothing` exited with code 2"),
        ("ls nothing && (:); touch out", "`ls nothing` exited with code 2"),
        ("{ ls nothing; echo; } > out && true", "`ls nothing` exited with code 2"),
        ("f() { ls nothing; echo; }; f && touch out", "`ls nothing` exited with code 2"),
        ("l=ls; $l nothing && true; touch out", "`$l nothing` exited with code 2"),
        ("for n in 1; do (ls nothing) & done; wait; touch out", "ls nothing"),
        ("(ls nothing && true) > out & wait", "`ls nothing` exited with code 2"),
        ("echo $UNSET > out", "UNSET: unbound variable"),
        (
            "yes | head -1 > out",
            "`yes` was ended by a broken pipe, because `head -1 > out` stopped",
        ),
    ] {
        only(&cluster, command, "");
        assert_has(&cluster.fails("flow run f.toml"), cause);
        assert!(!cluster.path("out").exists(), "{command}");
        assert_eq!(plan(&cluster, ""), ["a: run: has no result yet"]);
    }
}

#[test]
fn a_failure_that_the_command_expects_is_none() {
    let cluster = Cluster::with_cpus(1, "");
    for (command, more) in [
        ("{ yes ok || test $? = 141; } | head -1 > out", ""),
        ("x=$(false) || echo ok > out; if false; then :; fi; [ -e no ] && exit 1; true", ""),
        ("grep -q x /dev/null && exit 1\nf() { false; }; f && exit 1; echo ok > out", ""),
        ("if (ls no && true); then exit 1; fi; { ls no && true; } || echo ok > out", ""),
        ("x='o&k'; true && cat <<E > out # a comment\n${x/&/}\nE\n: ${x/&/}", ""),
        ("ls no && { exit 1; } || ls no && for n in 1; do exit 1; done || echo ok > out", ""),
        (
            "set +e; ls no && exit 1; set -e; ! ls no | cat && mkdir -p d && cd $_; echo ok > ../out",
            "",
        ),
        (
            "([ -e a ] || [ -e b ]) && exit 1; [[ a && ( b && -e c ) && d ]] && exit 1; echo ok > out",
            "",
        ),
        (
            "function f { [ -e a ] && exit 1; :; }; f; n=false; $n && exit 1; ((0)) && exit 1; echo ok > out",
            "",
        ),
        ("a=(o k); case x in (y) : & ;; x) if true; then echo ${a[0]}${a[1]}; fi > out & esac", ""),
        ("ls no && true & wait $! || echo ok > out", ""),
        ("set +e; false; echo $(false)ok > out", ""),
        ("sleep 100 & kill $!; echo ok > out", ""),
        ("for n in 1; do echo ok > out & done; wait", ""),
        ("echo -e 'o\\x6b' > out", ""),
        ("false; false | echo ok > out", "shell = 'sh'"),
        ("#!/bin/sh\nfalse; echo ok > {output}", ""),
        ("\n  #!/usr/bin/env perl\n  open(F, '>{output}'); print F \"ok\\n\";", ""),
        ("open(F, '>{output}'); print F qq(ok\\n);", "shell = 'perl -w'"),
    ] {
        only(&cluster, command, more);
        cluster.ok("flow run f.toml");
        assert_eq!(cluster.read("out"), "ok\n", "{command}");
    }
    only(&cluster, "false | cat > out", "shell = 'bash -e -o pipefail'");
    cluster.fails("flow run f.toml");
}

#[test]
fn a_step_lasts_until_all_of_its_processes_have_ended() {
    let cluster = Cluster::with_cpus(2, "");
    let slow = "{ echo a; sleep 1.5; echo b; }";
    flow(
        &cluster,
        [
            step("sh", &format!("{slow} > x &"), "", "x") + "shell = 'sh'",
            step("bash", &format!("echo | tee >({slow} > y)"), "", "y"),
        ],
    );
    cluster.ok("flow run f.toml");
    assert_eq!([cluster.read("x"), cluster.read("y")], ["a\nb\n"; 2]);
    only(&cluster, "{ echo half; sleep 100; } > out &", "time = '300ms'");
    assert_has(&cluster.fails("flow run f.toml"), "time limit");
    assert!(!cluster.path("out").exists());
}

#[test]
fn a_failed_post_exec_check_fails_the_step() {
    let cluster = Cluster::with_cpus(1, "");
    only(&cluster, "echo bad > out", "post-exec = 'grep -q good {output}'");
    for _ in 0..2 {
        let said = cluster.fails("flow run f.toml");
        assert_has(&said, "its post-exec command exited with code 1");
        assert_eq!(set_aside(&cluster, &said, "out"), "bad\n");
    }
    only(&cluster, "echo bad > out", "post-exec = 'grep -q bad {output}'");
    cluster.ok("flow run f.toml");
    assert_idle(&cluster, "");
}

#[test]
fn a_variable_that_the_command_mentions_is_part_of_the_key() {
    let mut cluster = Cluster::with_cpus(1, "");
    for command in [
        "echo ${MINQ:-none} > out",
        "sh -c 'echo $MINQ' > out",
        "perl -le 'print $ENV{MINQ}' > out",
    ] {
        only(&cluster, command, "");
        for value in ["20", "30", "20"] {
            cluster.variables = vec![("MINQ", value.into()), ("OTHER", "1".into())];
            cluster.ok("flow run f.toml");
            assert_eq!(cluster.read("out").trim(), value, "{command}");
        }
    }
    cluster.variables = vec![("MINQ", "20".into()), ("OTHER", "2".into())];
    assert_idle(&cluster, "");
    cluster.variables.clear();
    assert_eq!(plan(&cluster, ""), ["a: run: its variable MINQ has changed"]);
}

#[test]
fn a_file_that_the_command_names_is_part_of_the_key() {
    let mut cluster = Cluster::with_cpus(1, "");
    cluster.variables =
        vec![("PATH", format!("bin:{}:/usr/bin:/bin", crate::harness::programs().display()))];
    for (command, file) in [
        ("sh work.sh > out", "work.sh"),
        ("cd sub && . ./lib.sh > ../out", "sub/lib.sh"),
        ("cat parts/*.sh | sh > out", "parts/1.sh"),
        ("find kit -type f | xargs sh > out", "kit/x.sh"),
        ("tool > out", "bin/tool"),
        ("touch touched.sh; sh touched.sh > out", "touched.sh"),
        ("timeout 60 launched > out", "bin/launched"),
        ("sh -c 'nested' > out", "bin/nested"),
        ("export PATH=$PWD/own:$PATH; tool > out", "own/tool"),
        ("PATH=$(pwd)/more:$PATH tool > out", "more/tool"),
        ("sh -c 'cat inner/*.sh' | sh > out", "inner/1.sh"),
        ("printf '%s ' listed/*.sh > $TMPDIR/l; xargs sh < $TMPDIR/l > out", "listed/1.sh"),
        ("find . -name '*.found' | xargs sh > out", "deep/1.found"),
        ("f() { sh $2.1; }; f -x index/genome > out", "index/genome.1"),
    ] {
        fs::create_dir_all(cluster.path(file).parent().unwrap()).unwrap();
        only(&cluster, command, "");
        for value in ["1", "2"] {
            cluster.write(file, format!("echo {value}"));
            fs::set_permissions(cluster.path(file), PermissionsExt::from_mode(0o755)).unwrap();
            if value == "2" {
                assert_has(&plan(&cluster, "")[0], "which its command names, has changed");
            }
            cluster.ok("flow run f.toml");
            assert_eq!(cluster.read("out").trim(), value, "{command}");
            assert_idle(&cluster, "");
        }
    }
}

#[test]
fn the_files_that_a_step_leaves_alone_count_in_a_folder_that_it_changes() {
    let cluster = Cluster::with_cpus(1, "");
    fs::create_dir(cluster.path("ref")).unwrap();
    cluster.write("tool.sh", "cat $1/genome; date +%N > $1/index");
    only(&cluster, "sh tool.sh ref > out", "");
    for genome in ["1", "2", "3", "4"] {
        cluster.write("ref/genome", genome);
        cluster.ok("flow run f.toml");
        assert_eq!(cluster.read("out"), genome);
    }
    assert_idle(&cluster, "");
    cluster.write("ref/genome", "5");
    assert_eq!(plan(&cluster, ""), ["a: run: ref/genome, which its command names, has changed"]);
}

#[test]
fn a_moved_workflow_still_passes_over_the_outputs_of_a_removed_item() {
    let cluster = Cluster::with_cpus(1, "");
    let text = "[params]\nsamples = ['a', 'b']\n\
        [[step]]\nname = 'make'\neach = '{samples}'\noutputs = ['d/{item}/', 'f/{item}']\n\
        run = 'echo {item} | tee d/{item}/x > f/{item}'\n\
        [[step]]\nname = 'all'\ninputs = ['d/*/x', 'f/*']\noutputs = 'all'\n\
        run = 'cat {inputs} > all'";
    fs::create_dir(cluster.path("old")).unwrap();
    cluster.write("old/f.toml", text);
    cluster.ok("flow run old/f.toml");
    fs::rename(cluster.path("old"), cluster.path("new")).unwrap();
    cluster.ok("flow run new/f.toml --set samples=a");
    assert_eq!(cluster.read("new/all"), "a\na\n");
}

#[test]
fn a_file_that_the_step_changes_itself_does_not_count_but_an_edit_meanwhile_does() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.write("tool.sh", "date +%N >> $1");
    only(&cluster, "sh tool.sh run.log; cp in out", "inputs = 'in'");
    for input in ["1", "2"] {
        cluster.write("in", input);
        cluster.ok("flow run f.toml");
        assert_idle(&cluster, "");
    }
    cluster.touch("shared");
    only(&cluster, "sh tool.sh run.log; set -- --log-file shared; sh tool.sh $2; touch out", "");
    cluster.ok("flow run f.toml");
    assert_idle(&cluster, "");
    // The old command wrote the log, and the new one reads it.
    only(&cluster, "wc -l run.log > out", "");
    for lines in ["1\n", "1\n2\n"] {
        cluster.write("run.log", lines);
        cluster.ok("flow run f.toml");
        assert_eq!(cluster.read("out"), format!("{} run.log\n", lines.len() / 2));
    }

    cluster.write("conf", "old");
    cluster.write("hold.sh", format!("touch begun; {}", gate("go")));
    only(&cluster, "cp conf out; sh hold.sh", "");
    let id = cluster.ok("flow run f.toml --detach");
    until("the step has read the file", || cluster.path("begun").exists());
    cluster.write("conf", "newer");
    cluster.touch("go");
    assert_has(&cluster.run(&format!("flow wait {id}")).stderr, "conf changed while the step ran");
    cluster.ok("flow run f.toml");
    assert_eq!(cluster.read("out"), "newer");
}

#[test]
fn an_output_that_a_command_names_is_an_input_unless_that_makes_a_cycle() {
    let cluster = Cluster::with_cpus(2, "");
    flow(&cluster, [step("use", "cp mid end", "", "end"), step("make", "cp in mid", "in", "mid")]);
    for input in ["1", "2"] {
        cluster.write("in", input);
        assert_eq!(ran(&cluster, ""), ["make", "use"]);
        assert_eq!(cluster.read("end"), input);
    }
    flow(
        &cluster,
        [step("make", "cp in mid; : end", "in", "mid"), step("use", "cp mid end", "mid", "end")],
    );
    assert_eq!(ran(&cluster, ""), ["make"]);
    assert_idle(&cluster, "");
}

#[test]
fn links_hide_neither_a_change_nor_a_missing_sample() {
    let cluster = Cluster::with_cpus(1, "");
    for folder in ["data", "far"] {
        fs::create_dir(cluster.path(folder)).unwrap();
    }
    symlink("../far", cluster.path("data/linked")).unwrap();
    only(&cluster, "find -L {input} -type f | xargs cat > out", "inputs = 'data'");
    for text in ["1", "2"] {
        cluster.write("far/a.fq", text);
        cluster.ok("flow run f.toml");
        assert_eq!(cluster.read("out"), text);
    }
    symlink("gone.fq", cluster.path("far/b.fq")).unwrap();
    symlink("unmounted", cluster.path("data/lost")).unwrap();
    for (glob, link) in
        [("far/*.fq", "far/b.fq"), ("data/*/a.fq", "data/lost"), ("data/**/a.fq", "data/lost")]
    {
        only(&cluster, "cat {inputs} > out", &format!("inputs = '{glob}'"));
        assert_has(&cluster.fails("flow run f.toml"), &format!("{link} is a link to "));
    }
}

#[test]
fn the_outputs_of_removed_items_reach_no_later_step() {
    let cluster = Cluster::with_cpus(2, "");
    let write = |items: &str| {
        flow(
            &cluster,
            [
                step("one", "echo {item} > {output}", "", "qc/{item}/n")
                    + &format!("each = {items}"),
                step("glob", "cat {inputs} > g", "qc/*/n", "g"),
                step("folder", "ls qc > f", "qc", "f"),
            ],
        );
    };
    write("['a', 'b']");
    cluster.ok("flow run f.toml");
    write("['a']");
    assert_has(
        &cluster.run("flow run f.toml glob").stderr,
        "no step makes any longer, such as qc/b/n",
    );
    assert_eq!([cluster.read("g"), cluster.read("qc/b/n")], ["a\n", "b\n"]);
    assert_has(&plan(&cluster, "")[0], "qc/b/n, which no step makes any longer, is set aside");
    let said = cluster.run("flow run f.toml").stderr;
    assert_eq!([set_aside(&cluster, &said, "qc/b/n"), cluster.read("f")], ["b\n", "a\n"]);
}

#[test]
fn a_step_s_output_for_a_removed_item_does_not_become_an_item() {
    let cluster = Cluster::with_cpus(1, "");
    let up = step("up", "cp {item} {output}", "", "{stem}.up.txt") + "each = '*.txt'";
    flow(&cluster, [up, step("all", "cat {inputs} > all", "", "all") + "gather = 'up'"]);
    for name in ["a", "b"] {
        cluster.write(&format!("{name}.txt"), name);
    }
    cluster.ok("flow run f.toml");
    fs::remove_file(cluster.path("b.txt")).unwrap();
    cluster.ok("flow run f.toml");
    assert_eq!(cluster.read("all"), "a");
}

#[test]
fn what_the_cache_could_not_bring_back_is_set_aside_and_named() {
    let cluster = Cluster::with_cpus(1, "");
    let said = || cluster.run("flow run f.toml").stderr;
    cluster.write("out", "from last year");
    only(&cluster, "ehco 1 > out", "");
    assert_eq!(set_aside(&cluster, &said(), "out"), "from last year");
    for command in ["echo 1 > out", "echo 1 > out", "echo 2 > out"] {
        cluster.write("out", "edited");
        only(&cluster, command, "");
        assert_eq!(set_aside(&cluster, &said(), "out"), "edited");
    }
    only(&cluster, "echo 3 > out", "");
    assert!(!said().contains("moved"));

    only(&cluster, "echo 4 > out", "cache = false");
    assert!(!(said() + &said()).contains("moved"));
    only(&cluster, "false", "cache = false");
    assert_eq!(set_aside(&cluster, &said(), "out"), "4\n");

    cluster.write("raw", "the only copy");
    only(&cluster, "mv raw out && false", "inputs = 'raw'");
    assert_eq!(set_aside(&cluster, &said(), "out"), "the only copy");
}

#[test]
fn dropping_intermediates_leaves_results_usable_and_a_dry_run_lists_each_removal() {
    let cluster = Cluster::with_cpus(2, "");
    flow(
        &cluster,
        [
            step(
                "make",
                "for f in plain linked shared a.bam; do echo $f > $f; done",
                "",
                "plain linked shared a.bam",
            ),
            step("copy", "cat plain shared > copy", "plain shared", "copy"),
            step("link", "ln -s linked link; ln -s ../shared box/s", "linked shared", "link box/"),
            step("index", "wc a.bam > a.bam.bai", "a.bam", "a.bam.bai"),
        ],
    );
    let dropped = || {
        Vec::from_iter(
            plan(&cluster, "--drop-intermediates").into_iter().filter(|it| it.contains(": drop: ")),
        )
    };
    assert_eq!(dropped().len(), 3);
    for _ in 0..2 {
        cluster.ok("flow run f.toml --drop-intermediates");
        assert_eq!(
            ["plain", "link", "box/s", "a.bam"].map(|it| cluster.read(it)),
            ["", "linked\n", "shared\n", "a.bam\n"]
        );
    }
    cluster.ok("flow run f.toml");
    assert_eq!(dropped(), ["make: drop: its output plain is removed"]);
}

#[test]
fn a_restore_keeps_links_and_leaves_no_file_newer_than_its_index() {
    let cluster = Cluster::with_cpus(1, "");
    flow(
        &cluster,
        [
            step("sort", "echo 1 > a.bam; ln -s a.bam link", "", "a.bam link"),
            step("index", "wc a.bam > a.bai", "a.bam", "a.bai"),
        ],
    );
    cluster.ok("flow run f.toml");
    let modified = |name| cluster.path(name).metadata().unwrap().modified().unwrap();
    for (removed, options) in
        [("a.bam link", ""), ("a.bam", "--force sort"), ("a.bam a.bai link", "")]
    {
        Ran::of(cluster.command("rm").args(removed.split(' '))).ok();
        assert!(!ran(&cluster, options).contains(&"index".into()));
        assert!(modified("a.bam") <= modified("a.bai"), "{removed}");
        assert_eq!(fs::read_link(cluster.path("link")).unwrap().to_str(), Some("a.bam"));
    }
}

#[test]
fn a_name_that_a_nested_shell_would_run_or_a_misspelt_placeholder_is_refused() {
    let cluster = Cluster::unstarted("");
    cluster.touch("$(touch hacked).txt");
    for (command, message) in [
        ("sh -c 'wc {item}' > out", "sh would read as code"),
        ("wc {itme} > out", "did you mean `{item}`?"),
    ] {
        only(&cluster, command, "each = '*.txt'");
        assert_has(&cluster.fails("flow run f.toml"), message);
    }
}

#[test]
fn a_small_file_cannot_expand_beyond_the_limit() {
    let cluster = Cluster::unstarted("");
    let many = step("many", "true", "", "{item}") + "each = '1-10000'\n";
    let variables = String::from_iter((0..4000).map(|number| format!("V{number} = 1\n")));
    for text in [
        step("a", &"x".repeat(120_000), "", "") + "each = '1-20000'",
        many.clone() + &step("all", &"{inputs} ".repeat(12_000), "", "") + "gather = 'many'",
        many.clone()
            + &step("all", "true", "", "")
            + &format!("gather = [{}]", "'many',".repeat(15_000)),
        format!("{many}[defaults.env]\n{variables}"),
        step("a", "true", "", "") + "each = { a = '1-20000', b = '1-20000', c = '1-20000' }",
    ] {
        cluster.write("f.toml", text);
        let limited = ["-c", "ulimit -d 1500000; exec xcectl flow run f.toml --dry-run"];
        let refused = Ran::of(cluster.command("sh").args(limited));
        assert_has(&refused.stderr, " at most ");
        assert_eq!(refused.code, Some(2));
    }
}
