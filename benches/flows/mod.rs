//! Workflows beside GNU make and Snakemake on the same graph, and function tasks.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::ROUNDS;
use crate::common::harness::{Cluster, Ran};
use crate::common::load::spawn_loop;
use crate::common::{seconds, spread};

const HOPS: usize = 200;
const WIDTH: usize = 5000;
const CALLS: u32 = 500_000;
const SPAWNS: u32 = 10_000;

/// A program that makes the graph's outputs, in a folder of its own.
struct Tool {
    name: &'static str,
    program: PathBuf,
    arguments: &'static str,
}

fn tools() -> Vec<Tool> {
    let snakemake =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("target/slurm-clients/bin/snakemake");
    let mut tools = vec![
        Tool {
            name: "XCE",
            program: env!("CARGO_BIN_EXE_xcectl").into(),
            arguments: "flow run flow.toml",
        },
        Tool { name: "make", program: "make".into(), arguments: "-j2" },
    ];
    match snakemake.exists() {
        true => tools.push(Tool { name: "Snakemake", program: snakemake, arguments: "--cores 2" }),
        false => println!("Snakemake is left out; `make bench` installs it"),
    }
    tools
}

/// What a step runs, given its input and its output. Every output differs, so that none is in the
/// cache already.
type Run = fn(&str, &str) -> String;
const WITH_CAT: Run = |from, to| format!("exec > {to}; cat {from}; echo {to}");
const SHELL_ALONE: Run = |from, to| format!("test -s {from} && echo {to} > {to}");
const WITH_PIPE: Run = |from, to| format!("echo {to} | cat {from} - > {to}");

fn shell_rule(run: Run) -> String {
    format!("    shell: '{}'\n", run("{input}", "{output}"))
}

/// The steps are written out one by one, except for Snakemake's `rules`, which is far slower with a
/// rule for each.
fn prepare(folder: &Path, steps: &[(String, String)], run: Run, rules: &str) {
    let (mut flow, mut makefile) = (String::new(), String::from("all:"));
    steps.iter().for_each(|(_, to)| makefile += &format!(" {to}"));
    std::fs::create_dir(folder).unwrap();
    for (position, (from, to)) in steps.iter().enumerate() {
        let run = run(from, to);
        flow += &format!(
            "[[step]]\nname = 's{position}'\nrun = '{run}'\ninputs = ['{from}']\noutputs = ['{to}']\n"
        );
        makefile += &format!("\n{to}: {from}\n\t{run}");
    }
    for (name, text) in
        [("flow.toml", &*flow), ("Makefile", &makefile), ("Snakefile", rules), ("f0", "seed\n")]
    {
        std::fs::write(folder.join(name), text).unwrap();
    }
}

fn run(cluster: &Cluster, tool: &Tool, folder: &Path) -> f64 {
    let mut command = cluster.command(&tool.program);
    command.args(tool.arguments.split(' ')).current_dir(folder).env("HOME", folder);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    seconds(|| assert!(command.status().unwrap().success(), "{} failed", tool.name))
}

fn report(tools: &[Tool], samples: &[Vec<f64>], decimals: usize) {
    for (tool, own) in tools.iter().zip(samples) {
        let ratios: Vec<_> = own.iter().zip(&samples[0]).map(|(own, xce)| own / xce).collect();
        println!(
            "  {:<10} {:<28} {} times XCE's",
            tool.name,
            spread(own, decimals),
            spread(&ratios, 2)
        );
    }
}

pub fn chain() {
    chain_of("a shell alone", SHELL_ALONE);
    chain_of("a shell and cat", WITH_CAT);
    chain_of("a pipe, which takes Bash", WITH_PIPE);
}

fn chain_of(title: &str, step: Run) {
    let rule = shell_rule(step);
    let (cluster, tools) = (Cluster::with_cpus(2, ""), tools());
    let steps: Vec<_> = (0..HOPS).map(|hop| (format!("f{hop}"), format!("f{}", hop + 1))).collect();
    let mut rules =
        format!("import sys\nsys.setrecursionlimit(20000)\nrule all:\n    input: 'f{HOPS}'\n");
    for (from, to) in &steps {
        rules += &format!("rule {to}:\n    input: '{from}'\n    output: '{to}'\n{rule}");
    }
    let mut samples = vec![Vec::new(); tools.len()];
    for round in 0..ROUNDS {
        for (tool, samples) in tools.iter().zip(&mut samples) {
            let folder = cluster.path(format!("{}-{round}", tool.name));
            prepare(&folder, &steps, step, &rules);
            samples.push(1e3 * run(&cluster, tool, &folder) / HOPS as f64);
            let last = std::fs::read_to_string(folder.join(format!("f{HOPS}"))).unwrap();
            assert!(last.ends_with(&format!("f{HOPS}\n")));
        }
    }
    println!("A chain of {HOPS} steps that each run {title}, ms a hop");
    report(&tools, &samples, 2);
}

pub fn up_to_date() {
    let (cluster, tools) = (Cluster::with_cpus(2, ""), tools());
    let pair = |number| {
        [("f0".into(), format!("a{number}")), (format!("a{number}"), format!("b{number}"))]
    };
    let steps: Vec<_> = (0..WIDTH).flat_map(pair).collect();
    let rule = shell_rule(WITH_CAT);
    let rules = format!(
        "rule all:\n    input: expand('b{{n}}', n=range({WIDTH}))\n\
         rule a:\n    input: 'f0'\n    output: 'a{{n}}'\n{rule}\
         rule b:\n    input: 'a{{n}}'\n    output: 'b{{n}}'\n{rule}"
    );
    // The other two go by the files' times, so XCE's outputs serve all three.
    let folder = cluster.path("wide");
    prepare(&folder, &steps, WITH_CAT, &rules);
    let first = run(&cluster, &tools[0], &folder);
    let made_at = || {
        Vec::from_iter(
            steps.iter().map(|(_, to)| folder.join(to).metadata().unwrap().modified().unwrap()),
        )
    };
    let before = made_at();
    let mut samples = vec![Vec::new(); tools.len()];
    for _ in 0..ROUNDS {
        tools
            .iter()
            .zip(&mut samples)
            .for_each(|(tool, own)| own.push(run(&cluster, tool, &folder)));
    }
    assert!(made_at() == before, "a step ran again");
    println!("{} steps that are up to date, s (XCE first ran them in {first:.1} s)", steps.len());
    report(&tools, &samples, 3);
}

/// Two steps for each row of a sample sheet, run from scratch and then found to be up to date.
pub fn sheet() {
    let sizes = std::env::var("XCE_SHEET_STEPS").unwrap_or("1000,10000".into());
    for steps in sizes.split(',') {
        sheet_of(steps.parse().expect("XCE_SHEET_STEPS is a list of numbers"));
    }
}

fn sheet_of(steps: usize) {
    const FLOW: &str = "\
        [[step]]\nname = 'trim'\neach = 'samples.csv'\ninputs = '{reads}'\noutputs = 'trimmed/{sample}'\n\
        run = 'tr a-z A-Z < {input} > {output}'\n\
        [[step]]\nname = 'count'\ngather = 'trim'\nby = 'sample'\noutputs = 'counts/{sample}'\n\
        run = 'cat {input} | rev > {output}'\n";
    const RULES: &str = "\
        import csv\nREADS = {row['sample']: row['reads'] for row in csv.DictReader(open('samples.csv'))}\n\
        rule all:\n    input: expand('counts/{sample}', sample=READS)\n\
        rule trim:\n    input: lambda it: READS[it.sample]\n    output: 'trimmed/{sample}'\n    \
        shell: 'tr a-z A-Z < {input} > {output}'\n\
        rule count:\n    input: 'trimmed/{sample}'\n    output: 'counts/{sample}'\n    \
        shell: 'cat {input} | rev > {output}'\n";
    let (cluster, mut tools, rows) = (Cluster::with_cpus(2, ""), tools(), steps / 2);
    tools.retain(|tool| tool.name != "make");
    let (mut first, mut again) = (vec![Vec::new(); tools.len()], vec![Vec::new(); tools.len()]);
    // Snakemake takes minutes over a large sheet, so that is run from scratch only once.
    let rounds = if steps > 1000 { 1 } else { ROUNDS };
    for round in 0..rounds {
        for (position, tool) in tools.iter().enumerate() {
            let folder = cluster.path(format!("{}-{round}", tool.name));
            std::fs::create_dir_all(folder.join("reads")).unwrap();
            let write = |name: &str, text: &str| std::fs::write(folder.join(name), text).unwrap();
            let mut sheet = "sample,reads\n".to_owned();
            for row in 0..rows {
                sheet += &format!("s{row},reads/{row}.fq\n");
                write(&format!("reads/{row}.fq"), &format!("acgt{row}\n"));
            }
            for (name, text) in
                [("samples.csv", &*sheet), ("flow.toml", FLOW), ("Snakefile", RULES)]
            {
                write(name, text);
            }
            first[position].push(run(&cluster, tool, &folder));
            for row in 0..rows {
                let made = std::fs::read_to_string(folder.join(format!("counts/s{row}"))).unwrap();
                assert!(made.trim_end().chars().rev().eq(format!("ACGT{row}").chars()));
            }
            again[position].extend((0..ROUNDS / rounds).map(|_| run(&cluster, tool, &folder)));
        }
    }
    println!("{steps} steps from a sample sheet, run from scratch, s");
    report(&tools, &first, 2);
    println!("The same steps when they are up to date, s");
    report(&tools, &again, 3);
}

pub fn functions() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.write("empty.c", "int empty(void *call) { return !call; }");
    Ran::of(cluster.command("cc").args("-shared -fPIC -O2 empty.c -o empty.so".split(' '))).ok();
    let (mut bare, mut xce) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        bare.push(f64::from(SPAWNS) / seconds(|| spawn_loop(&cluster.command(""), 2, SPAWNS)));
        let (mut id, submit) =
            (String::new(), format!("submit --wait --array 1-{CALLS} --function empty.so:empty"));
        xce.push(f64::from(CALLS) / seconds(|| id = cluster.ok(&submit)));
        assert_eq!(cluster.ok(&format!("results {id}")).len(), CALLS as usize);
    }
    let ratios: Vec<_> = xce.iter().zip(&bare).map(|(xce, bare)| xce / bare).collect();
    println!("An array of {CALLS} empty functions on 2 slots");
    println!("  posix_spawn loop, tasks/s   {}", spread(&bare, 0));
    println!("  XCE, tasks/s                {}", spread(&xce, 0));
    println!("  ratio                       {}", spread(&ratios, 2));
}
