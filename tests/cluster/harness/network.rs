//! Machines for one test: network namespaces on a bridge, which nftables can cut off.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::thread::UnshareFlags;

use super::Ran;

pub struct Network {
    /// By name: the last number of its address, and a process that holds its namespace.
    machines: BTreeMap<String, (usize, Child)>,
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").args(["-ec", script]);
    command
}

impl Network {
    /// Runs `test` on a thread in a namespace of its own, from which it reaches all the machines,
    /// or without a network where namespaces are not allowed.
    pub fn with(machines: &[&str], test: impl FnOnce(Option<Self>) + Send) {
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                // SAFETY: only `FILES` could leave this thread with descriptors that others lack.
                let unshared = unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) };
                test(unshared.ok().map(|()| Self::build(machines)));
            });
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
    }

    fn build(names: &[&str]) -> Self {
        let hub =
            "ip link set lo up; ip link add hub up type bridge; ip addr add 10.9.0.254/24 dev hub";
        Ran::of(&mut shell(hub)).ok();
        let mut network = Self { machines: BTreeMap::new() };
        for (number, &name) in (1..).zip(names) {
            // It ends with its input, even if this process is killed.
            let mut holder = shell("exec unshare --net sh -c 'echo; exec cat'");
            let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
            let pid = holder.id();
            network.machines.insert(name.into(), (number, holder));
            let cable = format!(
                "ip link add to{number} up master hub type veth peer name eth0 netns {pid}"
            );
            Ran::of(&mut shell(&cable)).ok();
            let address = network.address(name);
            network.run(
                name,
                &format!(
                    "ip link set lo up; ip link set eth0 up; ip addr add {address}/24 dev eth0"
                ),
            );
        }
        network
    }

    pub fn address(&self, machine: &str) -> String {
        format!("10.9.0.{}", self.machines[machine].0)
    }

    /// The arguments of `nsenter` that run what follows them on a machine, under the same pid.
    pub fn entrance(&self, machine: &str) -> String {
        format!("--net --target {}", self.machines[machine].1.id())
    }

    fn run(&self, machine: &str, script: &str) {
        Ran::of(&mut shell(&format!("nsenter {} sh -ec '{script}'", self.entrance(machine)))).ok();
    }

    /// Drops all that reaches the machine from the others, or with none named from anywhere.
    pub fn deafen(&self, machine: &str, others: &[&str]) {
        let addresses: Vec<_> = others.iter().map(|other| self.address(other)).collect();
        let sources = if others.is_empty() { "10.9.0.0/24".into() } else { addresses.join(", ") };
        let chain = format!(
            "chain in {{ type filter hook input priority 0; ip saddr {{ {sources} }} drop; }}"
        );
        self.run(machine, &format!("nft \"table ip cut {{ {chain}; }}\""));
    }

    pub fn mend(&self, machine: &str) {
        self.run(machine, "nft flush ruleset");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.machines.values_mut().for_each(|(_, holder)| drop(holder.wait()));
    }
}
