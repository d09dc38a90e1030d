//! The site's fence command, whose success proves that a silent host runs nothing any more.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use xce_model::cluster::HooksConf;
use xce_model::json::Value;

use super::Runner;
use crate::commit::{Clock, Proposal};
use crate::shared::Shared;
use crate::state::{Command, HostConnection, Presence, State};

/// A worker that is only being restarted is back sooner, and its host must not be switched off.
const DEFAULT_FENCE_AFTER: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_millis(500);
const LEAST_RETRY_PAUSE: Duration = Duration::from_secs(1);
const MOST_AT_ONCE: usize = 32;

/// The body of the thread that runs the command.
pub fn follow(shared: &Arc<Shared>, runner: &Runner) {
    let mut next_runs = BTreeMap::<HostConnection, Instant>::new();
    let mut running = BTreeMap::<String, JoinHandle<()>>::new();
    loop {
        let live = shared.live.read();
        let conf = live.state.conf().clone();
        let term = live.role.sure_term(Clock::read().uptime).filter(|_| conf.hooks.fence.is_some());
        let silent = term.map(|term| (term, silent_hosts_with_jobs(&live.state)));
        drop(live);
        let Some((term, silent)) = silent else {
            next_runs.clear();
            std::thread::sleep(IDLE_PAUSE);
            continue;
        };
        let (now, wait) = (Instant::now(), conf.hooks.fence_after.unwrap_or(DEFAULT_FENCE_AFTER));
        running.retain(|_, thread| !thread.is_finished());
        next_runs.retain(|from, _| silent.binary_search(from).is_ok());
        for from in silent {
            let next_run = next_runs.entry(from.clone()).or_insert(now + wait);
            if now < *next_run || running.len() == MOST_AT_ONCE || running.contains_key(&from.host)
            {
                continue;
            }
            *next_run = now + wait.max(LEAST_RETRY_PAUSE);
            let (host, shared, runner, conf) =
                (from.host.clone(), shared.clone(), runner.clone(), conf.clone());
            match crate::spawn("fence", move || run(&shared, &runner, &conf.hooks, from, term)) {
                Ok(thread) => {
                    running.insert(host, thread);
                }
                Err(error) => tracing::warn!("cannot fence {host}: {error}"),
            }
        }
        std::thread::sleep(PAUSE);
    }
}

/// The hosts are in the order of their names.
fn silent_hosts_with_jobs(state: &State) -> Vec<HostConnection> {
    let hosts = state.hosts().by_name().iter().filter(|(name, host)| {
        host.presence == Presence::Silent && state.own_waits_on(name).next().is_some()
    });
    hosts
        .map(|(name, host)| HostConnection { host: name.clone(), number: host.connection })
        .collect()
}

fn run(shared: &Shared, runner: &Runner, conf: &HooksConf, from: HostConnection, term: u64) {
    let Some(line) = &conf.fence else { return };
    let facts = Value::from_iter([("host", from.host.as_str())]);
    match runner.run(("fence", line), facts, conf.timeout) {
        Ok(_) => {
            tracing::info!("host {} has been fenced", from.host);
            shared.propose(Proposal::Command(Command::Fenced(from)), None, term);
        }
        Err(failure) => {
            tracing::warn!("{}", failure.of(&format!("the hook fence for {}", from.host)))
        }
    }
}
