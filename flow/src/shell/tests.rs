use super::named::MentionKind;
use super::*;
use crate::language::placeholders::{Globals, PathList, Value, Values, spelt};

fn with_item<T>(item: &str, work: impl FnOnce(Scope) -> T) -> T {
    let globals = Globals::new(<_>::default(), ["sample".into()].into());
    let values = Values { named: vec![("item".into(), Value::Text(item.into()))], is_open: false };
    let inputs = PathList { all: ["a", "b c", "-n"].map(Into::into).into(), ..PathList::default() };
    work(Scope { globals: &globals, values: &values, files: Some([&inputs, &PathList::default()]) })
}

fn fill(template: &str, item: &str) -> Result<String, String> {
    with_item(item, |scope| CommandTemplate::new(template, None).fill(scope)).map_err(|why| why.0)
}

fn run(template: &str, item: &str) -> String {
    let command = fill(template, item).unwrap();
    let output = std::process::Command::new("bash").args(["-c", &command]).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_value_stays_one_word_in_any_quotes() {
    let items =
        ["plain", "", "a  b", "it's \"so\"", "$(echo no) `echo no` $HOME", "*", "a\nb; #", "é\\"];
    let templates = [
        "printf '<%s>' {item}",
        "printf '<%s>' \"{item}\"",
        "printf '<%s>' '{item}'",
        "printf %s $'\\x3c{item}\\x3e'",
        "printf %s \"$(printf '<%s>' {item})\"",
        "printf %s \"`printf '<%s>' {item}`\"",
        ": \\' \"'\" $((1 << 2)) ${#HOME} # it's\nprintf '<%s>' {item}",
        "cat <<END | head -c -1\n<{item}>\nEND\n",
        ": <<END\nit's\nEND\nprintf '<%s>' {item}",
        "unset v; printf '<%s>' $v{item}",
        "sh -c 'printf \"<%s>\" \"$1\"' sh {item}",
        "case x in x) printf '<%s>' {item};; esac",
    ];
    for (item, template) in items.into_iter().flat_map(|item| templates.map(|it| (item, it))) {
        assert_eq!(run(template, item), format!("<{item}>"), "{template}");
    }
    assert_eq!(run("cat <<'END'\n{item}\nEND", "it's $x"), "it's $x\n");
    for list in ["{inputs}", "\"{inputs}\"", "'{inputs}'"] {
        assert_eq!(run(&format!("printf '<%s>' {list}"), ""), "<a><b c><./-n>");
    }
}

#[test]
fn a_value_that_another_program_would_run_is_refused() {
    for template in [
        "sh -c 'wc {item}'",
        "timeout 5 /bin/bash -euo pipefail -c \"wc {item}\"",
        "ls | xargs -n1 sh -lc 'wc {item}'",
        "eval wc {item}",
        "ssh host wc {item}",
        "echo wc {item} | sh",
        "bash <<END\nwc {item}\nEND",
        "cat <<'END' > s.sh\nwc {item}\nEND\nsh s.sh",
        "f={item}; sh -c \"wc $f\"",
        "flock x -c 'wc {item}'",
        "python3 -c 'open(\"{item}\")'",
        "perl -ne 'print \"{item}\"'",
        "awk -v a=1 '{ print \"{item}\" }'",
        "echo $(( {item} ))",
        "#!/usr/bin/env python3\nopen('{item}')",
    ] {
        assert!(
            fill(template, "$(touch x)").is_err_and(|why| why.contains("as code")),
            "{template}"
        );
        assert!(fill(template, "data/a_1.fq").is_ok(), "{template}");
    }
    for template in [
        "python tool.py -c {item}",
        "bash tool.sh {item}",
        "awk -v f={item} '{ print f }' {item}",
        "awk -f x.awk {item}",
        "wc -c {item}",
        "echo {item} | python tool.py",
        "parallel gzip ::: {item}",
    ] {
        assert!(fill(template, "$(touch x)").is_ok(), "{template}");
    }
}

#[test]
fn a_misspelt_placeholder_is_refused_and_other_braces_are_left_alone() {
    for (template, hint) in [
        ("wc {itme}", "did you mean `{item}`?"),
        ("echo 'name: {ouptuts}'", "did you mean `{outputs}`?"),
        ("echo 'the {sample} here'", "no placeholder {sample}"),
        ("sort --parallel {threads}", "no placeholder {threads}"),
        ("wc \"{wildcards.x}\"", "no placeholder"),
        ("wc {inputs.r1}", "no input named r1"),
    ] {
        assert!(fill(template, "").is_err_and(|why| why.contains(hint)), "{template}");
    }
    let others =
        "awk '{print}' ${item} {a,b} {a..c} jq '{name}' '{{end}}' {fd}>x; xargs -I{x} cat {x} {";
    assert_eq!(fill(others, "").as_deref(), Ok(others));
    assert_eq!(
        fill("{{item}} {stem} {{threads}}", "d/a.tar.gz").unwrap(),
        "{item} a.tar {threads}"
    );
}

#[test]
fn files_are_found_wherever_a_command_names_them() {
    let variable = |name: &str| (name == "REF").then(|| "ref".into());
    for (template, path) in [
        ("python work.py", "work.py"),
        ("tool --config=conf/{item}.yml", "conf/x.yml"),
        ("bwa $REF/genome.fa", "ref/genome.fa"),
        ("d=bin; \"${d}/tool\"", "bin/tool"),
        ("cd sub && make -f rules.mk", "sub/rules.mk"),
        ("sh -c 'cat a.txt|wc'", "a.txt"),
        ("echo $(<version)", "version"),
        ("cat x.{a,b}", "x.b"),
        ("cat chr{08..11}.{fa,fai}", "chr09.fai"),
        ("for c in 1 {item}; do cat ref/chr$c.fa; done", "ref/chrx.fa"),
        ("for c in $(seq 1 22) X; do cat chr${c}.fa; done", "chr22.fa"),
        ("f=a.fa; cat ${f%.fa}.dict", "a.dict"),
        ("local f=a.b.c; cat ${f%.*}.d", "a.b.d"),
        ("cat ${DIR:-data}/a ${REF:-other}/b", "data/a"),
        ("cat ${DIR:-data}/a ${REF:-other}/b", "ref/b"),
        ("awk -fx.awk", "x.awk"),
        ("python3 -m tools.count", "tools/**/*.py"),
        ("python3 -c 'import os, work as w'", "work.py"),
        ("#!/usr/bin/env python3\nfrom work import main", "work.py"),
        ("cat ${LIST:-default.txt}", "default.txt"),
        ("Rscript - <<END\nsource(\"my lib.R\")\nEND", "my lib.R"),
        ("#!/usr/bin/perl\nrequire './lib.pl';", "./lib.pl"),
    ] {
        let mentions =
            with_item("x", |scope| CommandTemplate::new(template, None).mentions(scope, &variable));
        let is_it =
            |it: &Mention| it.kind != MentionKind::Written && spelt(&it.segments).unwrap() == path;
        assert!(mentions.iter().any(is_it), "{template}: {mentions:?}");
    }
}
