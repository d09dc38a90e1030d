//! Random workflows under random edits, failures, interruptions and concurrent runs. After every run
//! that exits with 0 the outputs are those of a run from scratch, and nothing that the user wrote is
//! ever lost. `XCE_SEEDS=FROM..TO` runs other seeds.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::process::{Child, Stdio};

use fastrand::Rng;
use rustix::process::Signal;

use crate::flow_hosts::lagging_workers;
use crate::harness::{Cluster, Ran, signal, until};

/// Every step calls this halfway through its output. It fails or stalls when the test says so.
const TROUBLE: &str = r#"cd "$HOME"
if [ -e "stall-$1" ]; then echo $$ > stalled; while [ -e "stall-$1" ]; do sleep 0.01; done; fi
[ ! -e "fail-$1" ]"#;
const SOURCES: [&str; 3] = ["s0", "s1", "s2"];
const VALUES: [&str; 2] = ["p", "q"];

#[derive(Debug, Clone, Copy)]
enum Shape {
    /// One command, which names its second file without declaring it.
    Pipe,
    /// A step for each row of the sheet, and one that reads them all through a glob.
    Rows,
    /// A step that splits its input into lines, a step for each line, and one that gathers them.
    Scatter,
    Link,
}

#[derive(Debug)]
struct Node {
    shape: Shape,
    reads: [String; 2],
    uses_variable: bool,
    /// A number in the command, which an edit changes.
    salt: u32,
}

struct World<'a> {
    cluster: &'a Cluster,
    folder: String,
    random: Rng,
    /// Node `n` ends in the output `o{n}`.
    nodes: Vec<Node>,
    sources: BTreeMap<String, String>,
    rows: Vec<u32>,
    /// What the user has written at outputs.
    precious: Vec<String>,
}

impl<'a> World<'a> {
    fn new(cluster: &'a Cluster, seed: u64) -> Self {
        let (mut random, mut files) = (Rng::with_seed(seed), Vec::from(SOURCES.map(String::from)));
        let mut nodes = Vec::new();
        for number in 0..random.usize(3..6) {
            let shapes = [Shape::Pipe, Shape::Pipe, Shape::Rows, Shape::Scatter, Shape::Link];
            // The later files are likelier, which makes the graph deep.
            let reads = [(); 2].map(|()| {
                files[random.usize(..files.len()).max(random.usize(..files.len()))].clone()
            });
            nodes.push(Node {
                shape: random.choice(shapes).unwrap(),
                reads,
                uses_variable: random.bool(),
                salt: 0,
            });
            files.push(format!("o{number}"));
        }
        let folder = format!("shared/{seed}");
        fs::create_dir_all(cluster.path(&folder)).unwrap();
        let mut world = Self {
            cluster,
            folder,
            random,
            nodes,
            sources: BTreeMap::new(),
            rows: vec![1, 2],
            precious: Vec::new(),
        };
        for name in SOURCES {
            world.edit_source(name);
        }
        world.save();
        world
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    /// Contents recur, so that results are restored too.
    fn edit_source(&mut self, name: &str) {
        let text = format!("{name}.{}\n", self.random.u8(..2)).repeat(self.random.usize(1..3));
        self.cluster.write(&self.path(name), &text);
        self.sources.insert(name.into(), text);
    }

    fn save(&self) {
        let mut text = "[params]\nv = 'p'\n".to_owned();
        let mut add = |name: String, keys: String, run: String| {
            let _ = writeln!(text, "[[step]]\nname = '{name}'\n{keys}\nrun = '{run}'");
        };
        for (n, Node { shape, reads: [first, second], uses_variable, salt }) in
            self.nodes.iter().enumerate()
        {
            let tag = format!("{n}.{salt}{}", if *uses_variable { "$V" } else { "" });
            let trouble = format!("sh ../../trouble.sh {n}");
            let copy = |extra: &str| {
                format!("{{ echo {tag}{extra}; {trouble}; cat {{inputs}}; }} | cat > {{output}}")
            };
            let last = format!("outputs = 'o{n}'");
            match shape {
                Shape::Pipe => add(
                    format!("n{n}"),
                    format!("inputs = '{first}'\n{last}"),
                    copy("").replace("; }", &format!(" {second}; }}")),
                ),
                Shape::Link => add(
                    format!("n{n}"),
                    format!("inputs = '{first}'\n{last}"),
                    format!("ln -s {first} o{n}; {trouble}"),
                ),
                Shape::Rows => {
                    add(
                        format!("r{n}"),
                        format!("each = 'rows.csv'\ninputs = '{first}'\noutputs = 'd{n}/{{row}}'"),
                        copy("-{row}"),
                    );
                    add(
                        format!("n{n}"),
                        format!("inputs = 'd{n}/*'\n{last}"),
                        "cat {inputs} > {output}".into(),
                    );
                }
                Shape::Scatter => {
                    add(
                        format!("s{n}"),
                        format!("inputs = '{first}'\noutputs = 'd{n}/'"),
                        format!("tail -n 3 {{input}} | split -l1 - d{n}/; {trouble}"),
                    );
                    add(
                        format!("c{n}"),
                        format!("each = 'd{n}/{{part}}'\noutputs = 'e{n}/{{part}}'"),
                        copy(""),
                    );
                    add(
                        format!("n{n}"),
                        format!("gather = 'c{n}'\n{last}"),
                        "cat {inputs} > {output}".into(),
                    );
                }
            }
        }
        let all = Vec::from_iter((0..self.nodes.len()).map(|n| format!("o{n}")));
        add(
            "all".into(),
            format!("inputs = {all:?}\noutputs = 'all-{{v}}'"),
            "cat {inputs} > {output}".into(),
        );
        self.cluster.write(&self.path("f.toml"), text);
        self.cluster.write(
            &self.path("rows.csv"),
            self.rows.iter().fold("row\n".to_owned(), |text, row| format!("{text}{row}\n")),
        );
    }

    /// What a run from scratch makes, by path.
    fn expected(&self, value: &str) -> BTreeMap<String, String> {
        let (mut files, mut all) = (self.sources.clone(), String::new());
        for (n, node) in self.nodes.iter().enumerate() {
            let tag = format!("{n}.{}{}", node.salt, if node.uses_variable { value } else { "" });
            let [first, second] = node.reads.each_ref().map(|name| &files[name]);
            let lines = Vec::from_iter(first.lines());
            let text = match node.shape {
                Shape::Pipe => format!("{tag}\n{first}{second}"),
                Shape::Link => first.clone(),
                Shape::Rows => {
                    self.rows.iter().map(|row| format!("{tag}-{row}\n{first}")).collect()
                }
                Shape::Scatter => lines[lines.len().saturating_sub(3)..]
                    .iter()
                    .map(|line| format!("{tag}\n{line}\n"))
                    .collect(),
            };
            all += &text;
            files.insert(format!("o{n}"), text);
        }
        files.insert(format!("all-{value}"), all);
        files
    }

    fn edit(&mut self) {
        let n = self.random.usize(..self.nodes.len());
        let output =
            self.random.choice([format!("o{n}"), format!("d{n}/1"), format!("d{n}/aa")]).unwrap();
        let output = self.cluster.path(self.path(&output));
        let is_precious = fs::read_to_string(&output).is_ok_and(|it| self.precious.contains(&it));
        let choice = self.random.u8(..8);
        eprintln!("edit {choice} of node {n} or {}", output.display());
        match choice {
            0 | 1 => {
                let name = self.random.choice(SOURCES).unwrap();
                self.edit_source(name);
            }
            2 => self.nodes[n].salt = self.random.u32(..3),
            3 => self.rows = (1..=self.random.u32(1..4)).collect(),
            4 if !is_precious => drop(fs::remove_file(output)),
            // Only a step's output is replaced, as any other file would be a new input.
            5 | 6 if output.is_file() && !is_precious => {
                self.precious.push(format!("precious {}\n", self.precious.len()));
                fs::remove_file(&output).unwrap();
                fs::write(output, self.precious.last().unwrap()).unwrap();
            }
            7 => drop(self.cluster.run(&format!("flow gc {} --max-size 0", self.path("f.toml")))),
            _ => {}
        }
        self.save();
    }

    fn start(&self, value: &str, options: &str) -> Child {
        eprintln!("run with {value} {options}");
        let mut command = self
            .cluster
            .xcectl(&format!("flow run {} --set v={value} {options}", self.path("f.toml")));
        command.env("V", value).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Starts a run, and waits until one of its steps stalls or the run has ended.
    fn start_stalled(&self, value: &str, node: usize) -> Child {
        self.cluster.touch(&format!("stall-{node}"));
        let mut run = self.start(value, "");
        until("the run stalls or ends", || {
            self.cluster.read("stalled").ends_with('\n') || run.try_wait().unwrap().is_some()
        });
        run
    }

    fn release(&self, node: usize) {
        for name in [format!("stall-{node}"), format!("fail-{node}"), "stalled".into()] {
            let _ = fs::remove_file(self.cluster.path(name));
        }
    }

    fn check(&self, value: &str, is_wanted: impl Fn(&str) -> bool) {
        for (name, text) in self.expected(value).into_iter().filter(|(name, _)| is_wanted(name)) {
            assert_eq!(
                self.cluster.read(&self.path(&name)),
                text,
                "{name} of\n{}",
                self.cluster.read(&self.path("f.toml"))
            );
        }
    }

    fn round(&mut self) {
        for _ in 0..self.random.u8(..3) {
            self.edit();
        }
        let (value, node) =
            (self.random.choice(VALUES).unwrap(), self.random.usize(..self.nodes.len()));
        match self.random.u8(..7) {
            0 => {
                self.cluster.touch(&format!("fail-{node}"));
                let options = if self.random.bool() { "--keep-going" } else { "" };
                if succeeds(self.start(value, options)) {
                    self.check(value, |_| true);
                }
            }
            1 => {
                let run = self.start_stalled(value, node);
                if let Ok(step) = self.cluster.read("stalled").trim().parse() {
                    match self.random.u8(..3) {
                        0 => signal(run.id(), Signal::INT),
                        // The run goes on without its client, and the next one meets it.
                        1 => signal(run.id(), Signal::KILL),
                        _ => signal(step, Signal::KILL),
                    }
                }
                self.release(node);
                succeeds(run);
                assert!(succeeds(self.start(value, "")));
                self.check(value, |_| true);
            }
            2 => {
                let first = self.start_stalled(VALUES[0], node);
                assert!(succeeds(self.start(VALUES[1], "--detach")));
                self.release(node);
                assert!(succeeds(first) && succeeds(self.start(VALUES[1], "")));
                self.check(VALUES[0], |name| name.starts_with("all"));
                self.check(VALUES[1], |_| true);
            }
            3 => {
                let runs = VALUES.map(|value| self.start(value, ""));
                assert_eq!(runs.map(succeeds), [true; 2]);
                for value in VALUES {
                    self.check(value, |name| name.starts_with("all"));
                }
            }
            4 => {
                assert!(succeeds(self.start(value, "--drop-intermediates")));
                let exists = |name: &str| self.cluster.path(self.path(name)).exists();
                self.check(value, |name| name.starts_with("all") || exists(name));
            }
            _ => {
                assert!(succeeds(self.start(value, "")));
                self.check(value, |_| true);
            }
        }
        self.release(node);
        until("no job is left", || self.cluster.rows("jobs --state pending,running").is_empty());
        for text in &self.precious {
            let search = ["-rqxF", "--exclude-dir=objects", text.trim(), &self.folder];
            assert_eq!(
                Ran::of(self.cluster.command("grep").args(search)).code,
                Some(0),
                "{text} is lost"
            );
        }
    }
}

fn succeeds(run: Child) -> bool {
    let output = run.wait_with_output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    output.status.success()
}

fn explore(cluster: &Cluster, seeds: impl Iterator<Item = u64>, rounds: usize) {
    let given = std::env::var("XCE_SEEDS").ok().and_then(|text| {
        let (from, to) = text.split_once("..")?;
        Some(from.parse::<u64>().ok()?..to.parse().ok()?)
    });
    cluster.write("trouble.sh", TROUBLE);
    for seed in given.map_or_else(|| Vec::from_iter(seeds), Vec::from_iter) {
        eprintln!("seed {seed}");
        let mut world = World::new(cluster, seed);
        for _ in 0..rounds {
            world.round();
        }
    }
}

#[test]
fn on_one_host() {
    // The later seeds have each found a defect.
    explore(&Cluster::with_cpus(2, ""), (0..4).chain([52, 94]), 10);
}

#[test]
fn on_two_hosts_whose_views_lag() {
    let cluster = Cluster::without_workers("");
    let _workers = lagging_workers(&cluster, 0.3);
    explore(&cluster, 100..102, 8);
}
