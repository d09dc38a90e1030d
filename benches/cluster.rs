//! What one controller and one worker take, and workflows and functions beside their peers.

mod common;
mod flows;

use common::harness::Cluster;
use common::load::cpu_ms;
use common::{is_wanted, seconds, spread};

const ROUNDS: usize = 5;

/// The sum of these fields of a process's `smaps_rollup`.
fn kib(pid: u32, fields: &[&str]) -> f64 {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let wanted = rollup
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(name, _)| fields.contains(name));
    wanted.map(|(_, value)| value.trim_end_matches("kB").trim().parse::<f64>().unwrap()).sum()
}

fn huge_array() {
    let (mut times, mut growths) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let cluster = Cluster::with_cpus(2, "");
        cluster.ok("queue inactivate normal");
        // The first submits make the threads' buffers, which are not the array's cost.
        (0..8).for_each(|_| drop(cluster.ok("submit -- /bin/true")));
        let before = kib(cluster.controller().pid(), &["Rss"]);
        times.push(1e3 * seconds(|| drop(cluster.ok("submit --array 1-1000000 -- /bin/true"))));
        growths.push(kib(cluster.controller().pid(), &["Rss"]) - before);
        assert!(cluster.ok("cluster").contains("1000008 pending"));
    }
    println!("A pending array of a million");
    println!("  xcectl submit, ms           {}", spread(&times, 1));
    println!("  controller's growth, KiB    {}", spread(&growths, 0));
}

fn footprint() {
    let cluster = Cluster::with_cpus(2, "");
    let parent = |pid: u32| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.rsplit_once(')').unwrap().1.split_whitespace().nth(1).unwrap().parse::<u32>().unwrap()
    };
    cluster.ok("submit --wait --array 1-1000 --stdout none -- /bin/true");
    cluster.write("parent.sh", "echo $PPID");
    let shepherd: u32 = cluster.ok("run -- sh parent.sh").trim().parse().unwrap();
    let worker = parent(shepherd);
    let before = cpu_ms(worker);
    std::thread::sleep(std::time::Duration::from_secs(10));
    println!("Idle, after 1,000 tasks");
    println!("  worker, resident KiB        {:.0}", kib(worker, &["Rss"]));
    println!("  worker, CPU ms in 10 s      {:.1}", cpu_ms(worker) - before);
    // A shepherd is not dumpable, so only root may look at it.
    if rustix::process::geteuid().is_root() {
        println!(
            "  shepherd, private KiB       {:.0}",
            kib(shepherd, &["Private_Clean", "Private_Dirty"])
        );
    }
    println!("  controller, resident KiB    {:.0}", kib(cluster.controller().pid(), &["Rss"]));
}

fn main() {
    common::begin(ROUNDS);
    let parts: [(&str, &dyn Fn()); 6] = [
        ("array", &huge_array),
        ("footprint", &footprint),
        ("chain", &flows::chain),
        ("up-to-date", &flows::up_to_date),
        ("sheet", &flows::sheet),
        ("functions", &flows::functions),
    ];
    parts.into_iter().filter(|(name, _)| is_wanted(name)).for_each(|(_, part)| part());
}
